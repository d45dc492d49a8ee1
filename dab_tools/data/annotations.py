"""Validating a split of any format: its images are inspected, and its boxes become records."""

import math
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from dab_detr import InputError, estimate_white_level
from dab_tools.data.checks import PIXEL_TOLERANCE, check_convention, fits_image
from dab_tools.data.images import (
    OUTPUT_SIGNATURE,
    ImageSize,
    check_unreadable_count,
    decode_image,
    has_swapped_axes,
    open_image_file,
    read_plain_jpeg_size,
)
from dab_tools.data.inventory import Inventory
from dab_tools.data.masks import convert_to_rle
from dab_tools.data.raw import RawImage, RawSplit
from dab_tools.data.records import Id, Record
from dab_tools.utils.console import log_message

CHECKED_FIRST = 2000  # images of a split that are decoded now; the others when they are first used
CHECK_SCALE = 0.1  # a JPEG decodes faster at a small scale, which still detects truncation
MAX_BOXES_PER_IMAGE = 2500  # the time and memory of matching grow faster than the box count
# Rarer duplicate boxes are kept, so that a benchmark like COCO is evaluated as it was published.
NEGLIGIBLE_DUPLICATE_FRACTION = 1 / 10_000
DUPLICATE_DECIMALS = 1  # two boxes are duplicates if they agree to 0.1 px

WRONG_SIZE = (
    "images whose size differs from the labeled size (if they were resized, use the originals; "
    "if only the labeled sizes are wrong, set them to 0)"
)
AMBIGUOUS_ORIENTATION = (
    "images with an EXIF rotation whose boxes may refer to the unrotated pixels (if so, remove "
    "the EXIF tags; if not, swap width and height in the labels)"
)
NO_MASK = 'boxes without a mask (this model needs COCO JSON with a "segmentation" for each box)'
TOO_MANY_BOXES = f"images with more than {MAX_BOXES_PER_IMAGE:,} boxes (cut them into tiles)"


class ImageInfo(NamedTuple):
    size: ImageSize  # after the EXIF transpose
    has_swapped_axes: bool = False
    white: float = 0  # of a grayscale image with more than 8 bits
    error: str = ""


class CleanSplit(NamedTuple):
    records: list[Record]
    category_ids: dict[str, Id]
    unreadable: dict[str, str]  # errors by path
    white: float
    is_annotated: bool


def clean_split(raw: RawSplit, inventory: Inventory, masks: bool) -> CleanSplit:
    oversized = [image.path for image in raw.images if len(image.annotations) > MAX_BOXES_PER_IMAGE]
    if oversized:
        inventory.add_error(raw.name, TOO_MANY_BOXES, *map(inventory.get_name, oversized))
        inventory.raise_errors()
    path_counts = Counter(image.path for image in raw.images)
    repeated = [inventory.get_name(path) for path, count in path_counts.items() if count > 1]
    inventory.add_error(raw.name, "images that are listed twice", *repeated)

    infos = inspect_images(raw.images)
    unreadable = {image.path: info.error for image, info in zip(raw.images, infos) if info.error}
    if not inventory.errors:  # otherwise images may be missing, and the total is wrong
        check_unreadable_count(unreadable.values(), len(infos))
    check_image_sizes(raw, infos, inventory)

    with np.errstate(invalid="ignore", over="ignore"):  # non-finite boxes are dropped
        records = build_records(raw, [info.size for info in infos], inventory, masks)
    white = max((info.white for info in infos), default=0)
    return CleanSplit(records, raw.category_ids, unreadable, white, raw.has_annotations())


# ---- Images ----


def inspect_image(image: RawImage, decode: bool = True) -> ImageInfo:
    if not decode and (size := read_plain_jpeg_size(image.path)):
        return ImageInfo(size)
    try:
        with open_image_file(image.path) as file:
            if file.info.get("comment") == OUTPUT_SIGNATURE:
                raise InputError("it is an output of --predict")
            # Pillow would decode a PNG to search it for EXIF data.
            has_exif = decode or file.format != "PNG" or "exif" in file.info
            is_swapped = has_exif and has_swapped_axes(file)
            size = (file.height, file.width) if is_swapped else file.size
            white = 0.0
            if decode:
                white = estimate_white_level(file) if file.mode.startswith(("I", "F")) else 0
                decode_image(file, CHECK_SCALE, white)
        return ImageInfo(size, is_swapped, white)
    except InputError as error:
        return ImageInfo(image.size, error=str(error))


def inspect_images(images: list[RawImage]) -> list[ImageInfo]:
    """Decode the first images. If their labeled sizes are correct, trust those of the others."""
    others = images[CHECKED_FIRST:]
    # catch_warnings restores the filters, which concurrent threads can leave changed.
    with warnings.catch_warnings(), ThreadPoolExecutor() as pool:
        infos = list(pool.map(inspect_image, images[:CHECKED_FIRST]))
        if any(info.white for info in infos):  # the white level depends on every image
            return infos + list(pool.map(inspect_image, others))

    are_correct = all(info.size == im.size for im, info in zip(images, infos) if all(im.size))
    return infos + [
        ImageInfo(image.size) if are_correct and all(image.size) else inspect_image(image, False)
        for image in others
    ]


def check_image_sizes(raw: RawSplit, infos: list[ImageInfo], inventory: Inventory) -> None:
    swapped = []
    for image, info in zip(raw.images, infos):
        if info.has_swapped_axes and image.size == info.size[::-1] != info.size:
            swapped.append(image)
        elif all(image.size) and image.size != info.size:
            example = f"{inventory.get_name(image.path)} is {info.size}, not {image.size}"
            inventory.add_error(raw.name, WRONG_SIZE, example)

    # These labels have the stored size. Some such tools apply the EXIF rotation and some do not,
    # so the boxes must fit the rotated image, and only that.
    rows = np.array([(*box[:4], *image.size) for image in swapped for box in image.annotations])
    if len(rows):
        boxes_xywh, sizes = rows[:, :4], rows[:, 4:]
        if fits_image(boxes_xywh, sizes) or not fits_image(boxes_xywh, sizes[:, ::-1]):
            names = [inventory.get_name(image.path) for image in swapped]
            inventory.add_error(raw.name, AMBIGUOUS_ORIENTATION, *names)


# ---- Boxes. Each array has a row for each of the split's annotations. ----


def build_records(
    raw: RawSplit, image_sizes: list[ImageSize], inventory: Inventory, masks: bool
) -> list[Record]:
    annotations = [annotation for image in raw.images for annotation in image.annotations]
    table = np.fromiter(chain.from_iterable(a[:9] for a in annotations), float).reshape(-1, 9)
    boxes_xywh = table[:, :4]
    labels, is_crowd, is_difficult, areas, rotations = table[:, 4:].T
    image_index = np.arange(len(raw.images)).repeat([len(im.annotations) for im in raw.images])
    sizes = np.array(image_sizes, dtype=float).reshape(-1, 2)[image_index]
    if raw.is_normalized:
        boxes_xywh = boxes_xywh * np.tile(sizes, 2)

    def add_error(problem: str, indices: np.ndarray) -> None:
        names = (inventory.get_name(raw.images[index].path) for index in indices.tolist())
        inventory.add_error(raw.name, problem, *names)

    has_size = sizes.all(axis=1)  # False only for an unreadable image
    problem, is_evidence = check_convention(
        raw.name, boxes_xywh[has_size], areas[has_size], sizes[has_size], raw.is_normalized
    )
    add_error(problem, image_index[has_size][is_evidence])

    boxes_xyxy = convert_to_clipped_xyxy(boxes_xywh, rotations, sizes)
    sides = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]
    kept = np.flatnonzero((sides > 0).all(axis=1))
    kept = kept[mark_unique(np.column_stack([image_index, labels, is_crowd, boxes_xyxy])[kept])]
    if len(kept) < len(table):
        log_message(f"{raw.name}: dropped {len(table) - len(kept):,} empty or duplicate boxes.")
    targets = kept[is_crowd[kept] == 0]
    if len(annotations) and not len(targets):
        add_error("boxes that are all empty, crowd or ignore regions", image_index)
    elif len(targets) and sides[targets].max() <= 1:
        add_error("boxes that are not in pixels", image_index[targets])

    # Keep a labeled area only if a mask inside the box could have it. Some tools write the image's.
    w, h = abs(boxes_xywh[:, 2:]).T
    is_plausible = (areas > 1) & (areas <= (w + PIXEL_TOLERANCE) * (h + PIXEL_TOLERANCE))
    areas = np.where(is_plausible, areas, w * h)

    rles = []
    for index in kept.tolist() if masks else ():
        x0, y0, x1, y1 = boxes_xyxy[index].tolist()
        default = [x0, y0, x1, y0, x1, y1, x0, y1] if is_crowd[index] else [[]]
        try:
            size = image_sizes[image_index[index]]
            rles.append(convert_to_rle(annotations[index].segmentation or default, size) or {})
            add_error(NO_MASK, image_index[[] if rles[-1] else [index]])
        except (ValueError, TypeError, KeyError) as error:
            example = f"{inventory.get_name(raw.images[image_index[index]].path)}: {error}"
            inventory.add_error(raw.name, "invalid masks", example)

    columns = boxes_xyxy[kept], labels[kept].astype(np.int64), areas[kept], is_crowd[kept] > 0
    is_difficult = is_difficult[kept] > 0
    offsets = np.searchsorted(image_index[kept], np.arange(len(raw.images) + 1)).tolist()
    records = []
    for image, size, (start, end) in zip(raw.images, image_sizes, pairwise(offsets)):
        record = Record(image.id, image.path, size, *(column[start:end] for column in columns))
        if masks:
            record = record._replace(masks=tuple(rles[start:end]))
        if is_difficult[start:end].any():
            record = record._replace(is_difficult=is_difficult[start:end])
        records.append(record)
    return records


def convert_to_clipped_xyxy(
    boxes_xywh: np.ndarray, rotations: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Return the axis-aligned corners of boxes that may be rotated or have negative sides."""
    starts, ends = boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]
    boxes_xyxy = np.hstack([np.minimum(starts, ends), np.maximum(starts, ends)])
    for index in np.flatnonzero(rotations):
        x0, y0, x1, y1 = boxes_xyxy[index]
        angle = math.radians(rotations[index])
        cos, sin = abs(np.cos(angle)), abs(np.sin(angle))
        half_w = (cos * (x1 - x0) + sin * (y1 - y0)) / 2
        half_h = (sin * (x1 - x0) + cos * (y1 - y0)) / 2
        x, y = (x0 + x1) / 2, (y0 + y1) / 2
        boxes_xyxy[index] = x - half_w, y - half_h, x + half_w, y + half_h

    # COCO evaluates a box with a subpixel overhang unclipped.
    overhangs = np.maximum(-boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - sizes).max(axis=1, keepdims=True)
    return np.where(overhangs > PIXEL_TOLERANCE, boxes_xyxy.clip(0, np.tile(sizes, 2)), boxes_xyxy)


def mark_unique(rows: np.ndarray) -> np.ndarray:
    """Mark the first of each set of equal rows. A duplicate box would count as a false negative."""
    rows = rows.round(DUPLICATE_DECIMALS)
    order = np.lexsort(rows.T)  # stable
    duplicates = order[1:][(rows[order[1:]] == rows[order[:-1]]).all(axis=1)]
    is_unique = np.ones(len(rows), dtype=bool)
    if len(duplicates) > NEGLIGIBLE_DUPLICATE_FRACTION * len(rows):
        is_unique[duplicates] = False
    return is_unique
