"""--window: training on crops of each image, at about the scale at which it is evaluated.

Small objects need a high resolution, at which most of the image is background. A window's cost
does not depend on the image size, and it can be positioned on objects. This is not in the paper.
"""

import math
import random

import numpy as np

from dab_detr import SIZE_DIVISOR, Config, input_shape
from dab_tools.data.records import Record
from dab_tools.data.transforms import TransformParams

OBJECT_PROBABILITY = 0.8  # the other windows are positioned uniformly, to sample the background
MIN_VISIBILITY = 0.25  # a box with a smaller fraction of its area in the window is not a target
WINDOW_TO_BOX_RATIO = 1.5  # a window grows to this multiple of the longest box in its image
GROWN_SIZE_DIVISOR = 128


def sample_window(
    record: Record, config: Config, window: int, min_zoom: float, rng: random.Random
) -> TransformParams:
    """Sample a crop at the evaluation scale, zoomed by a factor in [min_zoom, 1 / min_zoom]."""
    zoom = min_zoom ** rng.uniform(-1, 1)
    eval_height, eval_width = input_shape(record.size, config)
    width, height = record.size
    boxes_xyxy = record.boxes_xyxy[~record.is_crowd]
    box_width, box_height = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).max(axis=0, initial=0)
    window_width = grow_window(window, box_width * eval_width / width, zoom * eval_width)
    window_height = grow_window(window, box_height * eval_height / height, zoom * eval_height)

    point_x, point_y = sample_point(record, rng)
    x, w, output_width = sample_interval(width, zoom * eval_width, window_width, point_x, rng)
    y, h, output_height = sample_interval(height, zoom * eval_height, window_height, point_y, rng)
    return TransformParams(
        record, (x, y, w, h), (output_height, output_width), False, MIN_VISIBILITY
    )


def grow_window(window: int, box_side: float, resized_side: float) -> int:
    """Return the window's length along an axis on which the image's longest box is `box_side`.

    A window inside a large object would label it as background, and never show its whole box.
    Both limits are rounded coarsely, because each distinct batch shape has a cost on a GPU.
    """
    box_limit = math.ceil(WINDOW_TO_BOX_RATIO * box_side / window) * window
    image_limit = int(resized_side) // GROWN_SIZE_DIVISOR * GROWN_SIZE_DIVISOR
    return max(min(box_limit, image_limit), window)


def sample_point(record: Record, rng: random.Random) -> tuple[float, float]:
    """Sample an (x, y) for the window to contain. Classes have equal weight, as in AP."""
    labels = record.labels[~record.is_crowd]
    if not len(labels) or rng.random() > OBJECT_PROBABILITY:
        width, height = record.size
        return rng.uniform(0, width), rng.uniform(0, height)
    label = rng.choice(np.unique(labels).tolist())
    x0, y0, x1, y1 = rng.choice(record.boxes_xyxy[~record.is_crowd][labels == label].tolist())
    return (x0 + x1) / 2, (y0 + y1) / 2


def sample_interval(
    side: int, resized_side: float, window: int, point: float, rng: random.Random
) -> tuple[int, int, int]:
    """Return a crop's start and length along one axis of the image, and its length once resized."""
    output_length = max(round(min(resized_side, window) / SIZE_DIVISOR), 1) * SIZE_DIVISOR
    length = max(round(side * min(window / resized_side, 1)), 1)
    start = round(point - length * rng.uniform(0.1, 0.9))
    return min(max(start, 0), side - length), length, output_length
