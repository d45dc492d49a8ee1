"""Checks for boxes in another coordinate convention than their format's. Units are pixels."""

import numpy as np

from dab_tools.utils.console import log_message

MAX_OVERHANG = 0.1  # of a side: more than this is not an imprecise annotation
PIXEL_TOLERANCE = 1
MAX_OUTLIER_FRACTION = 0.05
MIN_XYXY_WARNING_COUNT = 50  # this many boxes are unlikely to be valid xyxy by chance
MIN_SHIFTED_COUNT = 4

IS_XYXY = "boxes that look like two corners, not [x, y, width, height]"
IS_CENTERED = (
    "boxes that exceed the image, although all fit if x and y are centers (subtract half of the "
    "width from x and half of the height from y; if they are correct, clip them)"
)
IS_TOP_LEFT = (
    "boxes that exceed the image, although all fit if x and y are top-left corners (YOLO needs "
    "centers: add half of the width to x and half of the height to y)"
)


def fits_image(boxes_xywh: np.ndarray, sizes: np.ndarray) -> bool:
    """Return True if no box clearly exceeds the right or bottom edge of its image."""
    return bool((boxes_xywh[:, :2] + boxes_xywh[:, 2:] < (1 + MAX_OVERHANG / 2) * sizes).all())


def check_convention(
    name: str, boxes_xywh: np.ndarray, areas: np.ndarray, sizes: np.ndarray, is_yolo: bool
) -> tuple[str, np.ndarray]:
    """Return a problem, and a mask of the boxes that are evidence of it (all False if none)."""
    corners, sides = boxes_xywh[:, :2], boxes_xywh[:, 2:]
    if is_yolo:
        return IS_TOP_LEFT, find_shifted_boxes(corners, sides, sizes, sides / 2)
    if (is_evidence := find_xyxy_boxes(name, corners, sides, sizes, areas)).any():
        return IS_XYXY, is_evidence
    return IS_CENTERED, find_shifted_boxes(corners, sides, sizes, -sides / 2)


def find_xyxy_boxes(
    name: str, starts: np.ndarray, ends: np.ndarray, sizes: np.ndarray, areas: np.ndarray
) -> np.ndarray:
    """Return the boxes that are invalid as xywh, if nearly all boxes are valid as xyxy."""
    is_valid_xyxy = ((starts < ends) & (ends <= (1 + MAX_OVERHANG) * sizes)).all(axis=1)
    has_xyxy_area = abs(areas - (ends - starts).prod(axis=1)) < PIXEL_TOLERANCE
    has_xyxy_area &= (areas > 0) & (ends.prod(axis=1) - areas > PIXEL_TOLERANCE)
    exceeds_image = (starts + ends > (1 + MAX_OVERHANG) * sizes).any(axis=1)
    is_evidence = is_valid_xyxy & (has_xyxy_area | exceeds_image)

    max_outlier_count = MAX_OUTLIER_FRACTION * len(starts)
    if (~is_valid_xyxy).sum() < max_outlier_count < is_evidence.sum():
        return is_evidence
    if is_valid_xyxy.all() and len(starts) > MIN_XYXY_WARNING_COUNT:
        log_message(f"Every box in {name} is also valid as two corners. Check labels.jpg.")
    return np.zeros_like(is_evidence)


def find_shifted_boxes(
    corners: np.ndarray, sides: np.ndarray, sizes: np.ndarray, shift: np.ndarray
) -> np.ndarray:
    """Return the boxes that exceed the image, if nearly all boxes fit after adding `shift`.

    Imprecise boxes do not qualify: they exceed every edge, so a shift moves some further out.
    """

    def exceeds_image(starts: np.ndarray, margin: np.ndarray | float) -> np.ndarray:
        return (np.maximum(-starts, starts + sides - sizes) > margin).any(axis=1)

    exceeds_after = exceeds_image(corners + shift, PIXEL_TOLERANCE)
    exceeds_before = exceeds_image(corners, PIXEL_TOLERANCE + MAX_OVERHANG * abs(sides))
    is_evidence = exceeds_before & ~exceeds_after
    count = is_evidence.sum()
    is_conclusive = (
        count >= MIN_SHIFTED_COUNT and exceeds_after.sum() <= MAX_OUTLIER_FRACTION * count
    )
    return is_evidence & is_conclusive
