"""YOLO text: each row is a class index, then a box's normalized center, width and height."""

import math
import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from dab_detr import InputError
from dab_tools.data.files import read_bytes_without_nulls, read_text
from dab_tools.data.formats.declarations import DatasetConfig, read_class_file
from dab_tools.data.inventory import Inventory
from dab_tools.data.masks import MIN_POLYGON_LENGTH
from dab_tools.data.raw import (
    UNKNOWN_SIZE,
    AnnotationError,
    RawAnnotation,
    RawImage,
    RawSplit,
    compute_bounding_box,
)
from dab_tools.data.records import Id
from dab_tools.utils.console import log_message

NAME = "YOLO text"
SUFFIX = ".txt"
CLASS_FILE_ENDINGS = ("classes.txt", "labels.txt", ".names", "_darknet.labels")
ROW_START = re.compile(rb"\s*[^\s,;/\\]+([ \t,;]+[-+.\d][-+.\deE]*){4}")
SIGNATURE_SIZE = 256
BOX_LENGTH = 4
MAX_OVERHANG = 0.5  # a value further outside [0, 1] is not normalized
KEYPOINT_TOLERANCE = 0.02  # of the image size, by which a keypoint or its box may stick out
POSE_OR_POLYGON = (
    "rows that are valid both as a polygon and as a box with keypoints (add kpt_shape or "
    "`task: segment` to data.yaml)"
)


def is_label_file(path: str) -> bool:
    return bool(ROW_START.match(read_bytes_without_nulls(path, SIGNATURE_SIZE)))


def read_split(
    name: str, label_files: dict[str, str | None], config: DatasetConfig, inventory: Inventory
) -> RawSplit:
    """Read the images in `label_files`. An image without a label file is background."""
    directories = sorted({os.path.dirname(path) for path in label_files.values() if path})
    names_by_directory = find_class_names(directories, config, inventory)
    category_ids: dict[str, Id] = {}
    for names in [config.names, *{id(n): n for n in names_by_directory.values()}.values()]:
        if len(set(names.values())) < len(names):
            log_message(f"{name}: class indices that have the same name are merged into one class.")
        category_ids |= {class_name: index for index, class_name in names.items()}

    rows_by_image = defaultdict(list)
    polygons = []
    for image, path in label_files.items():
        if not path:
            continue
        names = names_by_directory[os.path.dirname(path)]
        for number, line in enumerate(read_text(path).splitlines(), start=1):
            try:
                if words := line.split():
                    class_name, values = parse_row(words, names, config.keypoint_value_count)
                    rows_by_image[image].append((class_name, values))
                    if len(values) > BOX_LENGTH:
                        polygons.append((values, f"{inventory.get_name(path)} line {number}"))
            except AnnotationError as error:
                example = f"{inventory.get_name(path)} line {number} ({line:.60})"
                inventory.add_error(name, str(error), example)
    if config.task not in ("segment", "obb") and len({len(row) for row, _ in polygons}) == 1:
        poses = [location for values, location in polygons if is_valid_pose(values)]
        if 2 * len(poses) > len(polygons):
            inventory.add_error(name, POSE_OR_POLYGON, *poses)

    if rows_by_image and not category_ids:
        log_message(f"{name} has no data.yaml or classes.txt, so classes are named by index.")
        indices = sorted({int(index) for rows in rows_by_image.values() for index, _ in rows})
        category_ids = {str(index): index for index in indices}
    labels = {class_name: inventory.get_label(class_name) for class_name in category_ids}
    images = []
    for path in label_files:
        boxes = [RawAnnotation(*convert_to_xywh(row), labels[n]) for n, row in rows_by_image[path]]
        images.append(RawImage(inventory.get_image_id(path), path, UNKNOWN_SIZE, boxes))
    return RawSplit(name, images, category_ids, is_normalized=True)


def find_class_names(
    directories: list[str], config: DatasetConfig, inventory: Inventory
) -> dict[str, dict[int, str]]:
    """Return the names that apply in each label directory.

    These are the config's. Otherwise the class files in the directory and its parents apply, or
    else all class files of the dataset, and they must agree.
    """
    if config.names:
        return dict.fromkeys(directories, config.names)
    paired_files = set(inventory.label_files.values())
    all_paths = [
        path for path in inventory.get_files(CLASS_FILE_ENDINGS) if path not in paired_files
    ]
    paths_by_directory = defaultdict(list)
    for path in all_paths:
        paths_by_directory[Path(path).parent].append(path)

    @cache
    def read_names(*paths: str) -> dict[int, str]:
        paths = paths or tuple(all_paths)
        names = [read_class_file(path, inventory) for path in paths]
        for path, other_names in zip(paths, names):
            if other_names != names[0]:
                raise InputError(
                    f"{paths[0]} and {path} list different classes. Remove one, or write `names` "
                    "in a data.yaml."
                )
        return names[0] if names else {}

    result = {}
    for directory in directories:
        parents = (Path(directory), *Path(directory).parents)
        result[directory] = read_names(
            *(p for parent in parents for p in paths_by_directory[parent])
        )
    return result


def parse_row(
    words: list[str], names: dict[int, str], keypoint_value_count: int
) -> tuple[str, list[float]]:
    """Return the class name, and the values of a box or a polygon."""
    try:
        index, *values = map(float, words)
    except ValueError:
        raise AnnotationError("rows that are not numbers like 0 0.5 0.5 0.2 0.1") from None
    if keypoint_value_count:
        if len(values) not in (BOX_LENGTH, BOX_LENGTH + keypoint_value_count):
            raise AnnotationError("rows whose length does not match kpt_shape")
        values = values[:BOX_LENGTH]

    if len(values) == BOX_LENGTH + 1:
        raise AnnotationError("rows with a sixth number, such as a score or an angle (remove it)")
    if not math.isfinite(sum(values)):
        raise AnnotationError("rows with a number that is not finite")
    is_normalized = values and min(values) >= -MAX_OVERHANG and max(values) <= 1 + MAX_OVERHANG
    is_polygon = len(values) >= MIN_POLYGON_LENGTH and len(values) % 2 == 0 and is_normalized
    if len(values) != BOX_LENGTH and not is_polygon:
        raise AnnotationError(
            "rows that are neither a class and 4 numbers nor a class and a polygon in [0, 1] "
            "(for keypoints, add kpt_shape to data.yaml)"
        )
    if not is_normalized:
        raise AnnotationError("rows that seem to be in pixels (divide by the image size)")
    if index < 0 or not index.is_integer():
        raise AnnotationError("rows whose class index is not an integer >= 0")
    if names and int(index) not in names:
        raise AnnotationError(f"rows whose 0-based class index is not among the {len(names)} names")
    return names[int(index)] if names else str(int(index)), values


def is_valid_pose(values: list[float]) -> bool:
    """Return True if `values` is a box inside the image, followed by keypoints inside the box."""
    x, y, w, h, *rest = values
    is_closed = len(rest) > 2 and rest[-2:] == [x, y]
    is_parallelogram = len(rest) == BOX_LENGTH and abs(x - w + rest[0] - rest[2]) < 1 / 1000
    if is_closed or is_parallelogram:  # a polygon, or an oriented box
        return False
    if max(w / 2 + abs(x - 0.5), h / 2 + abs(y - 0.5)) > 0.5 + KEYPOINT_TOLERANCE:
        return False
    has_visibility = len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1}
    stride = 3 if has_visibility else 2
    return all(
        max(abs(u - x) - w / 2, abs(v - y) - h / 2) < KEYPOINT_TOLERANCE or max(u, v) <= 0
        for u, v in zip(rest[0::stride], rest[1::stride])  # an absent keypoint is (0, 0)
    )


def convert_to_xywh(values: list[float]) -> tuple[float, float, float, float]:
    if len(values) > BOX_LENGTH:
        return compute_bounding_box(values)
    x, y, w, h = values
    return x - w / 2, y - h / 2, w, h
