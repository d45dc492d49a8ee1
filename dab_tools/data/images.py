"""Opening and decoding image files, and the limit on unreadable ones."""

import math
import os
import struct
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from PIL import Image, ImageFile, UnidentifiedImageError

from dab_detr import IMAGE_ERRORS, InputError, convert_to_rgb, get_exif_orientation, wrap_errors
from dab_tools.utils.console import format_examples, log_message

ImageSize = tuple[int, int]  # width, height

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
IMAGE_SUFFIXES = (*JPEG_SUFFIXES, ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff")
OUTPUT_SIGNATURE = b"dab_detr"  # the JPEG comment of every image that this project writes
AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF
# This count or this fraction of the images may be unusable. More suggests an incomplete download.
MAX_UNUSABLE_COUNT = 3
MAX_UNUSABLE_FRACTION = 0.05
HEIC_SIGNATURES = (b"ftyphei", b"ftyphev", b"ftypmif")
HEADER_SIZE = 16
JPEG_START = b"\xff\xd8"
JPEG_SKIPPED_MARKERS = (0xFFE0, 0xFFE2, 0xFFDB, 0xFFC4)  # JFIF, ICC profile, and coding tables
JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC2)  # baseline and progressive


@contextmanager
def open_image_file(path: str) -> Iterator[Image.Image]:
    """Open an image without decoding it. Any error in the file becomes an InputError."""
    # Pillow warns above 89 megapixels, which phone cameras exceed. It still rejects twice that.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    with wrap_errors(path, *IMAGE_ERRORS), open(path, "rb") as file, parse_header(file) as image:
        is_16_bit_color = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile)
        if is_16_bit_color and not image.convert("RGB").point(lambda high: high // 16).getbbox():
            # Pillow keeps the high byte, which is nearly zero for 10-bit and 12-bit data.
            raise InputError("10-bit and 12-bit color is not supported; save it in 8 bits")
        yield image


def parse_header(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file)
    except UnidentifiedImageError as error:
        file.seek(0)
        header = file.read(HEADER_SIZE)
        if any(signature in header for signature in HEIC_SIGNATURES):
            raise InputError("HEIC is not supported; export it as JPEG") from error
        raise InputError("it is not an image, or its header is damaged") from error


def read_plain_jpeg_size(path: str) -> ImageSize | None:
    """Return the size of a JPEG without EXIF, XMP or a comment, much faster than Pillow does."""
    with suppress(OSError, struct.error), open(path, "rb") as file:
        if file.read(2) != JPEG_START:
            return None
        marker, length = struct.unpack(">HH", file.read(4))
        while marker in JPEG_SKIPPED_MARKERS and length >= 2:  # the length includes its own bytes
            file.seek(length - 2, os.SEEK_CUR)
            marker, length = struct.unpack(">HH", file.read(4))
        if marker in JPEG_FRAME_MARKERS:
            height, width = struct.unpack(">xHH", file.read(5))
            return width, height
    return None


def is_prediction_output(path: str) -> bool:
    with suppress(InputError), open_image_file(path) as image:
        return image.info.get("comment") == OUTPUT_SIGNATURE
    return False


def has_swapped_axes(image: Image.Image) -> bool:
    """Return True if the EXIF transpose swaps `image.size`. Pillow has done so for a TIFF."""
    return get_exif_orientation(image) in AXIS_SWAPPING_ORIENTATIONS and image.format != "TIFF"


def get_oriented_size(image: Image.Image) -> ImageSize:
    return (image.height, image.width) if has_swapped_axes(image) else image.size


def decode_image(image: Image.Image, scale: float, white: float = 0) -> Image.Image:
    """Return EXIF-transposed 8-bit RGB, at no less than `scale` times the full size."""
    # A JPEG decodes much faster at 1/2, 1/4 or 1/8 of its size.
    image.draft("RGB", (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    return convert_to_rgb(image, white)


def open_image(
    path: str, size: ImageSize | None = None, scale: float = 1, white: float = 0
) -> Image.Image:
    """Decode a file, which must have the `size` that its boxes refer to."""
    with open_image_file(path) as image:
        if size and size != get_oriented_size(image):
            raise InputError(f"its size is {get_oriented_size(image)}, but its labels say {size}")
        return decode_image(image, scale, white)


def is_tolerable(unusable_count: int, total: int) -> bool:
    limit = max(MAX_UNUSABLE_COUNT, MAX_UNUSABLE_FRACTION * total)
    return unusable_count <= min(limit, total / 2)


def check_unreadable_count(errors: Collection[str], total: int) -> None:
    if not is_tolerable(len(errors), total):
        examples = format_examples(list(errors))
        raise InputError(f"{len(errors):,} of {total:,} images cannot be read: {examples}")


def report_unreadable(errors: Collection[str], total: int, context: str) -> None:
    """Print the error of each unreadable image, or raise InputError if there are too many."""
    check_unreadable_count(errors, total)
    if errors:
        log_message(f"Skipped in {context}: {len(errors):,} of {total:,} images cannot be read.")
    for error in errors:
        log_message(f"  {error}")
