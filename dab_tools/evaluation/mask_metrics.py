"""Mask metrics in percent: mask AP, panoptic quality (PQ) and mean IoU.

Shapes: N target segments and K predicted segments in an image, C classes.
"""

from collections.abc import Iterable

import numpy as np
import torch.nn.functional as F
from pycocotools import mask as coco_mask
from torch import Tensor

from dab_tools.data.masks import decode_mask, encode_mask
from dab_tools.data.records import Record
from dab_tools.evaluation.matching import Predictions, compute_ious

BACKGROUND_INDEX = -1
PQ_IOU_THRESHOLD = 0.5  # above it, a segment can match at most one other


def resize_to_image(mask: Tensor, record: Record, mode: str) -> Tensor:
    width, height = record.size
    return F.interpolate(mask[None, None].float(), (height, width), mode=mode)[0, 0]


def make_mask_predictions(
    record: Record, mask_logits: Tensor, scores: np.ndarray, labels: np.ndarray
) -> Predictions:
    """Return the input of mask AP for masks that are sorted by descending score."""
    masks = (resize_to_image(logits, record, "bilinear") > 0 for logits in mask_logits)
    rles = [encode_mask(mask.numpy()) for mask in masks]
    areas = np.array([coco_mask.area(rle) for rle in rles])
    return Predictions(scores, labels, areas, compute_ious(rles, list(record.masks or ()), record))


def make_segment_map(masks: Iterable[tuple[int, np.ndarray]], record: Record) -> np.ndarray:
    """Return each pixel's segment index from (index, mask) pairs. Later masks cover earlier."""
    width, height = record.size
    segment_map = np.full((height, width), BACKGROUND_INDEX, dtype=np.int32)
    for index, mask in masks:
        segment_map[mask] = index
    return segment_map


def make_target_segment_map(record: Record) -> np.ndarray:
    """Where target masks overlap, the smaller box is in front, and crowds are behind."""
    box_areas = (record.boxes_xyxy[:, 2:] - record.boxes_xyxy[:, :2]).prod(axis=1)
    order = np.lexsort([-box_areas, ~record.is_crowd]).tolist()
    rles = record.masks or ()
    return make_segment_map(((index, decode_mask(rles[index])) for index in order), record)


def count_intersections(record: Record, masks: Tensor) -> np.ndarray:
    """Count the pixels of each (target, predicted) pair: (N + 1, K + 1), background last."""
    resized = (resize_to_image(mask, record, "nearest-exact").bool().numpy() for mask in masks)
    predicted = make_segment_map(enumerate(resized), record)
    shape = (len(record.labels) + 1, len(masks) + 1)
    pairs = np.ravel_multi_index((make_target_segment_map(record), predicted), shape, mode="wrap")
    return np.bincount(pairs.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


def divide_percent(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """The result is NaN for a class that has neither a target nor a prediction."""
    return 100 * numerators / np.where(denominators > 0, denominators, np.nan)


def compute_class_iou(pixel_counts: np.ndarray) -> np.ndarray:
    """Return each class's IoU from a confusion matrix of pixels."""
    intersections = pixel_counts.diagonal()
    unions = pixel_counts.sum(axis=0) + pixel_counts.sum(axis=1) - intersections
    return divide_percent(intersections, unions)


class PanopticQuality:
    """PQ (Kirillov et al., arXiv 1801.00868) of things only.

    There is no VOID rule: unlabeled pixels are background. The result is therefore not comparable
    with published PQ.
    """

    def __init__(self, class_count: int) -> None:
        self.iou_sums = np.zeros(class_count)  # over the true positives
        self.segment_counts = np.zeros(class_count)  # 2 TP + FP + FN

    def update(self, record: Record, intersections: np.ndarray, labels: np.ndarray) -> None:
        """Add one image, given its `count_intersections` and its K predicted labels."""
        target_areas = intersections.sum(axis=1)[:-1]
        predicted_areas = intersections.sum(axis=0)[:-1]
        intersections = intersections[:-1, :-1] * (record.labels[:, None] == labels)
        unions = target_areas[:, None] + predicted_areas - intersections
        ious = intersections / np.maximum(unions, 1)
        is_match = (ious > PQ_IOU_THRESHOLD) & ~record.is_crowd[:, None]

        # An unmatched segment that lies mostly inside a crowd of its class is ignored.
        crowd_areas = intersections[record.is_crowd].sum(axis=0)
        is_ignored = ~is_match.any(axis=0) & (crowd_areas > PQ_IOU_THRESHOLD * predicted_areas)
        np.add.at(self.iou_sums, record.labels, (ious * is_match).sum(axis=1))
        np.add.at(self.segment_counts, record.labels, ~record.is_crowd & (target_areas > 0))
        np.add.at(self.segment_counts, labels, ~is_ignored & (predicted_areas > 0))

    def compute_by_class(self) -> np.ndarray:
        """Return sum(IoU) / (TP + FP / 2 + FN / 2) for each class."""
        return divide_percent(self.iou_sums, self.segment_counts / 2)
