"""COCO's AP and AR for boxes or masks, in NumPy. A property test compares them with pycocotools'.

pycocotools loops in Python over every (image, class, area range, IoU threshold, detection).
Here all images are matched at once, and only the pairs with IoU >= 0.5 take part.

Shapes: A area ranges, T IoU thresholds, C classes, R recall thresholds, M detection limits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dab_tools.data.records import Split
from dab_tools.evaluation.matching import (
    NO_LABEL,
    Predictions,
    Targets,
    concatenate_targets,
    find_candidates,
    get_image_indices,
    match_greedily,
    sort_candidates,
)

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50, IOU_75 = 0, 5  # indices into IOU_THRESHOLDS
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
SIZES = ("small", "medium", "large")
AREA_RANGES = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # all, then SIZES; inclusive
COCO_MAX_DETECTIONS = 100  # per image and class


class PrecisionRecall(NamedTuple):
    """In 0..1, and NaN where a class has no target in an area range."""

    precision: np.ndarray  # (A, T, R, C), at the last of `max_detections`
    recall: np.ndarray  # (A, T, C, M)
    max_detections: tuple[int, ...]  # (M,)


def compute_mean(values: np.ndarray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else None


def compute_mean_percent(fractions: np.ndarray) -> float | None:
    mean = compute_mean(fractions)
    return None if mean is None else 100 * mean


def compute_precision_recall(data: Split, predictions: Sequence[Predictions]) -> PrecisionRecall:
    """The equivalent of COCOeval's `evaluate` and `accumulate`."""
    class_count = len(data.classes)
    targets = concatenate_targets(data.records)
    scores = np.concatenate([prediction.scores for prediction in predictions])
    labels = np.concatenate([prediction.labels for prediction in predictions])
    areas = np.concatenate([prediction.areas for prediction in predictions])
    image_indices = get_image_indices([prediction.labels for prediction in predictions])

    limit = get_detection_limit(targets, predictions)
    max_detections = (1, 10, limit)
    ranks = rank_in_class(image_indices, labels)
    is_kept = (ranks < limit) & (labels != NO_LABEL) & (labels < class_count)  # dataset classes

    candidates = find_candidates(predictions)
    same_class = labels[candidates.detection_indices] == targets.labels[candidates.target_indices]
    candidates = candidates.select(same_class & is_kept[candidates.detection_indices])

    # Each class's detections by descending score. The sort is stable: ties stay in image order.
    order = np.flatnonzero(is_kept)
    order = order[np.lexsort((-scores[order], labels[order]))]
    class_starts = labels[order].searchsorted(np.arange(class_count + 1))
    positions = np.zeros_like(labels)  # the inverse of `order`
    positions[order] = np.arange(len(order))
    areas, ranks = areas[order], ranks[order]

    shape = (len(AREA_RANGES), len(IOU_THRESHOLDS))
    precision = np.full((*shape, len(RECALL_THRESHOLDS), class_count), np.nan)
    recall = np.full((*shape, class_count, len(max_detections)), np.nan)
    for area_index, (min_area, max_area) in enumerate(AREA_RANGES):
        is_ignored = targets.is_crowd | (targets.areas < min_area) | (targets.areas > max_area)
        target_counts = np.bincount(targets.labels[~is_ignored], minlength=class_count)
        is_out_of_range = (areas < min_area) | (areas > max_area)
        sorted_candidates = sort_candidates(candidates, is_ignored)

        for iou_index, iou_threshold in enumerate(IOU_THRESHOLDS):
            eligible = sorted_candidates.select(sorted_candidates.ious >= iou_threshold)
            detection_indices, target_indices = match_greedily(eligible, targets.is_crowd)
            is_true_positive = np.zeros(len(order), dtype=bool)
            is_true_positive[positions[detection_indices]] = ~is_ignored[target_indices]
            # A matched detection is ignored if its target is; an unmatched one, by its own area.
            is_counted = ~is_out_of_range
            is_counted[positions[detection_indices]] = ~is_ignored[target_indices]

            for label in np.flatnonzero(target_counts):
                rows = slice(class_starts[label], class_starts[label + 1])
                target_count = int(target_counts[label])
                outcomes = is_true_positive[rows][is_counted[rows]]
                precision[area_index, iou_index, :, label] = compute_curve(outcomes, target_count)
                is_within_limit = ranks[rows][is_true_positive[rows]][:, None] < max_detections
                recall[area_index, iou_index, label] = is_within_limit.sum(axis=0) / target_count
    return PrecisionRecall(precision, recall, max_detections)


def get_detection_limit(targets: Targets, predictions: Sequence[Predictions]) -> int:
    """Return COCO's limit, unless it would cap the recall of an image with more targets."""
    is_object = ~targets.is_crowd
    ranks = rank_in_class(targets.image_indices[is_object], targets.labels[is_object])
    if (ranks < COCO_MAX_DETECTIONS).all():
        return COCO_MAX_DETECTIONS
    return max(COCO_MAX_DETECTIONS, *(len(prediction.scores) for prediction in predictions))


def rank_in_class(image_indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each element, the number of earlier elements with its image and label."""
    group_ids = image_indices * (labels.max(initial=0) + 2) + labels  # labels start at NO_LABEL
    order = group_ids.argsort(kind="stable")
    sorted_ids = group_ids[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - sorted_ids.searchsorted(sorted_ids)
    return ranks


def compute_curve(is_true_positive: np.ndarray, target_count: int) -> np.ndarray:
    """Return the highest precision at or beyond each of RECALL_THRESHOLDS, or 0 if not reached."""
    detection_counts = np.flatnonzero(is_true_positive) + 1  # up to each true positive
    true_positive_counts = np.arange(len(detection_counts)) + 1
    precision = true_positive_counts / (detection_counts + np.spacing(1))  # pycocotools' epsilon
    precision = np.append(precision, 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[(true_positive_counts / target_count).searchsorted(RECALL_THRESHOLDS)]


def format_summary(curves: PrecisionRecall) -> list[str]:
    """Return the twelve lines of `COCOeval.summarize`, in which an undefined value is -1."""
    precision, recall, max_detections = curves
    ap, ar = "Average Precision  (AP)", "Average Recall     (AR)"
    all_ious = "0.50:0.95"
    limit = max_detections[-1]
    rows = [
        (ap, all_ious, "all", limit, precision[0]),
        (ap, "0.50", "all", limit, precision[0, IOU_50]),
        (ap, "0.75", "all", limit, precision[0, IOU_75]),
        *((ap, all_ious, size, limit, values) for size, values in zip(SIZES, precision[1:])),
        *(
            (ar, all_ious, "all", count, recall[0, ..., i])
            for i, count in enumerate(max_detections)
        ),
        *((ar, all_ious, size, limit, values) for size, values in zip(SIZES, recall[1:, ..., -1])),
    ]
    lines = []
    for title, ious, size, count, values in rows:
        mean = compute_mean(values)
        setting = f"IoU={ious:<9} | area={size:>6} | maxDets={count:>3}"
        lines.append(f" {title} @[ {setting} ] = {-1 if mean is None else mean:.3f}")
    return lines
