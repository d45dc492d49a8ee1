"""Conversions between COCO segmentations (polygons or RLE) and binary masks."""

from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from dab_tools.data.images import ImageSize

RLE = dict[str, Any]  # pycocotools' run-length encoding: "size" and "counts"

MIN_POLYGON_LENGTH = 6  # coordinates
MAX_POLYGON_EXTENT = 10  # in image sides; pycocotools rasterizes the whole of each edge


def convert_to_rle(segmentation: RLE | list, size: ImageSize) -> RLE | None:
    """Convert an annotation's "segmentation". Return None if it has no valid polygon."""
    width, height = size
    if isinstance(segmentation, dict):
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"RLE size is {segmentation['size']}, expected {[height, width]}")
        if isinstance(segmentation["counts"], list):
            if sum(segmentation["counts"]) != height * width:
                raise ValueError("RLE counts do not add up to the image area")
            return coco_mask.frPyObjects(segmentation, height, width)
        decode_mask(segmentation)  # raises if it is damaged
        return segmentation

    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [list(map(float, each)) for each in polygons if len(each) >= MIN_POLYGON_LENGTH]
    if not all(abs(value) < MAX_POLYGON_EXTENT * max(size) for each in polygons for value in each):
        raise ValueError("a polygon extends far outside the image")
    return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width)) if polygons else None


def decode_mask(rle: RLE) -> np.ndarray:
    """Return a (height, width) array that is True on the object."""
    return coco_mask.decode(rle).astype(bool)


def encode_mask(mask: np.ndarray) -> RLE:
    """Return a JSON-serializable RLE."""
    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}
