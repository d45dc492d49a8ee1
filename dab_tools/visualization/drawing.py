"""Drawing boxes, masks and image grids with Pillow."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from torch import Tensor

from dab_detr import ImageInput, InputError, TensorDict, as_picture, write_atomically, xyxy
from dab_tools.data.images import OUTPUT_SIGNATURE, ImageSize, open_image
from dab_tools.data.records import Record

# Sizes in pixels.
DRAWING_LONG_SIDE = 1024  # of one image with its detections
GRID_WIDTH = 1600
MAX_ROW_HEIGHT = 640
TILE_SPACING = 6
LINE_WIDTH = 2
FONT_SIZE = 14
LABEL_PADDING = 2
LABEL_HEIGHT = FONT_SIZE + 2 * LABEL_PADDING

MAX_NAME_LENGTH = 24  # characters
MAX_LABEL_LENGTH = 72
MAX_LABEL_COVERAGE = 0.12  # the fraction of an image that text labels may cover
TEXT_CACHE_SIZE = 1024
MASK_OPACITY = 0.55
JPEG_QUALITY = 90
FONTS = ("DejaVuSans.ttf", "LiberationSans-Regular.ttf", "Arial.ttf", "arial.ttf")
# Light enough for black text, and ordered for contrast between consecutive classes.
COLORS = [
    "#ff4d4d",
    "#33dd55",
    "#55aaff",
    "#ffe119",
    "#ff66ff",
    "#33ffff",
    "#ff9922",
    "#ffffff",
    "#aa88ff",
    "#b08850",
    "#c8ffb0",
    "#ffb8c8",
    "#22a090",
    "#a0a0a0",
]
GOLDEN_ANGLE = 137.5  # the hue step, in degrees, for classes beyond COLORS
LIGHTNESS_PERCENTAGES = (55, 65, 75)


class Box(NamedTuple):
    xyxy: np.ndarray  # in 0..1
    label: int  # the class index, which selects the color
    text: str
    line: int = LINE_WIDTH  # the outline's width in pixels


class Tile(NamedTuple):
    image: Image.Image
    boxes: list[Box]
    title: str = ""


# ---- Colors and text labels ----


def get_color(label: int) -> str:
    if label < len(COLORS):
        return COLORS[label]
    hue = label * GOLDEN_ANGLE % 360
    lightness = LIGHTNESS_PERCENTAGES[label % len(LIGHTNESS_PERCENTAGES)]
    return f"hsl({hue:.0f}, 90%, {lightness}%)"


def get_class_name(label: int, classes: Sequence[str]) -> str:
    return classes[label] if label < len(classes) else str(label)


@cache
def load_system_font() -> ImageFont.FreeTypeFont | None:
    for name in FONTS:
        try:
            return ImageFont.truetype(name, FONT_SIZE)
        except OSError:
            continue
    return None


def format_label(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return `text`, which may come from a dataset, as one printable line of limited length."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    text = "".join(character if character.isprintable() else "?" for character in text)
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[: half - 1]}…{text[-half:]}"


@lru_cache(TEXT_CACHE_SIZE)
def render_text_mask(text: str) -> Image.Image:
    font = load_system_font() or ImageFont.load_default(FONT_SIZE)
    if not load_system_font():  # Pillow's default font has no accented glyphs, so strip accents
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in decomposed if not unicodedata.combining(char))
    mask = Image.new("L", (math.ceil(font.getlength(text)), LABEL_HEIGHT))
    ImageDraw.Draw(mask).text((0, LABEL_HEIGHT / 2), text, "white", font, anchor="lm")
    return mask


def render_label(text: str, background: str) -> Image.Image:
    """Render black `text` on the color `background`."""
    # Rasterizing text is slow and holds the GIL, so a name and its score are cached separately.
    parts = re.split(r"(?= \d\.\d\d$)", format_label(text, MAX_LABEL_LENGTH))
    masks = [render_text_mask(part) for part in parts]
    width = sum(mask.width for mask in masks) + 2 * LABEL_PADDING
    patch = Image.new("RGB", (width, LABEL_HEIGHT), background)
    left = LABEL_PADDING
    for mask in masks:
        patch.paste("black", (left, 0), mask)
        left += mask.width
    return patch


# ---- One image ----


def make_target_boxes(
    boxes_xyxy: np.ndarray, labels: np.ndarray, classes: Sequence[str]
) -> list[Box]:
    """`boxes_xyxy` is in 0..1."""
    pairs = zip(boxes_xyxy, labels.tolist())
    return [Box(box_xyxy, label, format_label(classes[label])) for box_xyxy, label in pairs]


def make_detection_boxes(
    detections: TensorDict, size: ImageSize, classes: Sequence[str]
) -> list[Box]:
    """`detections` is in pixels of an image of `size`."""
    boxes_xyxy = detections["boxes"].numpy(force=True) / (size * 2)
    labels, scores = detections["labels"].tolist(), detections["scores"].tolist()
    return [
        Box(box_xyxy, label, f"{format_label(get_class_name(label, classes))} {score:.2f}")
        for box_xyxy, label, score in zip(boxes_xyxy, labels, scores)
    ]


def draw_labels(image: Image.Image, boxes: list[Box], pixel_boxes: list[list[int]]) -> None:
    """Draw the text of `boxes` in place, without overlaps, up to MAX_LABEL_COVERAGE.

    The first box of each class has priority, so that every color is identified.
    """
    labels = [box.label for box in boxes]
    first_indices = {labels.index(label) for label in set(labels)}
    is_covered = np.zeros((image.height, image.width), dtype=bool)
    remaining_area = MAX_LABEL_COVERAGE * is_covered.size
    for index in sorted(range(len(boxes)), key=lambda index: index not in first_indices):
        if remaining_area <= 0:
            break
        left, top, _, bottom = pixel_boxes[index]
        patch = render_label(boxes[index].text, get_color(labels[index]))
        x = max(min(left, image.width - patch.width), 0)
        for y in (top - LABEL_HEIGHT, top, bottom, bottom - LABEL_HEIGHT):
            y = max(min(y, image.height - LABEL_HEIGHT), 0)
            region = is_covered[y : y + LABEL_HEIGHT, x : x + patch.width]
            if not region.any():
                image.paste(patch, (x, y))
                region.fill(True)
                remaining_area -= region.size
                break


def draw_tile(tile: Tile, size: ImageSize) -> Image.Image:
    """Return the tile's image resized to `size`, with its boxes. The first box is topmost."""
    image = tile.image.resize(size, Image.Resampling.BILINEAR)
    boxes = [box for box in tile.boxes if np.isfinite(box.xyxy).all()]
    max_coordinates = np.array(size * 2) - 1
    pixel_boxes = [
        (box.xyxy.clip(0, 1) * max_coordinates).round().astype(int).tolist() for box in boxes
    ]
    draw = ImageDraw.Draw(image)
    for box, pixel_box in zip(reversed(boxes), reversed(pixel_boxes)):
        draw.rectangle(pixel_box, outline=get_color(box.label), width=box.line)
    draw_labels(image, boxes, pixel_boxes)
    return image


def draw_masks(
    image: Image.Image, masks: Iterable[np.ndarray], labels: np.ndarray | Tensor
) -> Image.Image:
    """Return a copy of `image` with `masks`, of any resolution, blended in and outlined."""
    image = image.copy()
    for mask, label in zip(masks, labels.tolist()):
        alpha = Image.fromarray(mask).convert("L").resize(image.size, Image.Resampling.NEAREST)
        image.paste(get_color(label), mask=alpha.point(lambda level: round(MASK_OPACITY * level)))
        image.paste(get_color(label), mask=alpha.filter(ImageFilter.FIND_EDGES))
    return image


def overlay_detections(
    image: Image.Image, detections: TensorDict, size: ImageSize, classes: Sequence[str]
) -> Image.Image:
    """Return a copy of `image` with `detections`, which are in pixels of `size`, and any masks."""
    if "masks" in detections:
        image = draw_masks(image, detections["masks"].numpy(force=True), detections["labels"])
    return draw_tile(Tile(image, make_detection_boxes(detections, size, classes)), image.size)


def fit_size(size: ImageSize, long_side: int) -> ImageSize:
    """Scale `size` to `long_side`, preserving its aspect ratio."""
    width, height = (max(round(side * long_side / max(size)), 1) for side in size)
    return width, height


def draw_detections(
    image: ImageInput,
    detections: TensorDict,
    classes: Sequence[str] = (),
    long_side: int = DRAWING_LONG_SIDE,
    white: float = 0,
) -> Image.Image:
    """Return `image`, resized to `long_side`, with one element of `detect`'s result drawn on it.

    Without `classes`, labels are class indices. `white` is the white level of 16-bit grayscale.
    """
    if not isinstance(detections, dict):
        raise InputError(
            f"detections must be the dict of one image, got {type(detections).__name__}. "
            "Use: [detections] = detect(model, [image])"
        )
    original = as_picture(image, white)
    resized = original.resize(fit_size(original.size, long_side), Image.Resampling.BILINEAR)
    return overlay_detections(resized, detections, original.size, classes)


def write_jpeg(image: Image.Image, file: Path | IO[bytes]) -> None:
    """The comment is OUTPUT_SIGNATURE, so that a directory scan can skip the file."""
    # The default chroma subsampling would blur the box outlines.
    image.save(file, "JPEG", quality=JPEG_QUALITY, subsampling="4:4:4", comment=OUTPUT_SIGNATURE)


def save_image(image: Image.Image, path: Path) -> None:
    with write_atomically(path) as file:
        write_jpeg(image, file)


# ---- Grids ----


def load_thumbnail(record: Record) -> Image.Image:
    return open_image(record.path, scale=GRID_WIDTH / 2 / max(record.size), white=record.white)


def draw_grid(tiles: list[Tile], per_row: int) -> Image.Image:
    """Arrange `tiles` in rows of `per_row`, and scale each row to fill GRID_WIDTH."""
    row_pixels = []
    used_width = 0
    for start in range(0, len(tiles), per_row):
        row = tiles[start : start + per_row]
        aspect_ratios = [tile.image.width / tile.image.height for tile in row]
        height = (GRID_WIDTH - TILE_SPACING * (len(row) - 1)) / sum(aspect_ratios)
        height = max(min(int(height), MAX_ROW_HEIGHT), 1)
        title_height = LABEL_HEIGHT + LABEL_PADDING if row[0].title else 0
        row_image = Image.new(
            "RGB", (GRID_WIDTH, title_height + height + TILE_SPACING - 1), "white"
        )
        left = 0
        for tile, aspect_ratio in zip(row, aspect_ratios):
            width = max(int(height * aspect_ratio), 1)
            row_image.paste(draw_tile(tile, (width, height)), (left, title_height))
            if tile.title:
                title = render_label(tile.title, "white")
                title.thumbnail((width, LABEL_HEIGHT))  # shrink it to fit a narrow tile
                row_image.paste(title, (left, LABEL_HEIGHT - title.height))
            used_width = max(used_width, left + width)
            left += width + TILE_SPACING
        row_pixels.append(np.asarray(row_image))
    return Image.fromarray(np.vstack(row_pixels)[:, :used_width])


def draw_samples(
    samples: Sequence[tuple[Tensor, TensorDict]], classes: Sequence[str]
) -> Image.Image:
    """Draw a grid of (pixels, target) training samples.

    `pixels` is (1, 3, H, W) in uint8. `target` has "boxes" (cxcywh in 0..1), "labels", and
    optionally "masks" (N, H, W).
    """
    tiles = []
    for pixels, target in samples:
        image = Image.fromarray(pixels[0].permute(1, 2, 0).numpy(force=True))
        labels = target["labels"].numpy(force=True)
        if "masks" in target:
            image = draw_masks(image, target["masks"].numpy(force=True), labels)
        boxes_xyxy = xyxy(target["boxes"]).numpy(force=True)
        tiles.append(Tile(image, make_target_boxes(boxes_xyxy, labels, classes)))
    return draw_grid(tiles, per_row=4)
