"""Greedy matching of detections to ground-truth boxes, shared by AP and the error analysis.

Shapes: K detections and N targets (ground-truth boxes or masks), of one image or of all images.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from dab_tools.data.masks import RLE
from dab_tools.data.records import Record

MIN_IOU = 0.5  # COCO's lowest IoU threshold, and the threshold of the error analysis
NO_LABEL = -1  # the label of a model class that the dataset does not have


class Detections(NamedTuple):
    """One image's detections with the model's labels, sorted by descending score."""

    boxes_xyxy: np.ndarray  # (K, 4), in pixels
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,)


class ImageDetections(NamedTuple):
    top_k: Detections  # the highest-scoring (query, class) pairs, for AP
    per_query: Detections  # each query once with its top class, for the error analysis


class Predictions(NamedTuple):
    """One image's boxes or masks with the dataset's labels, sorted by descending score."""

    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,)
    areas: np.ndarray  # (K,)
    ious: np.ndarray  # (K, N)


class Targets(NamedTuple):
    """The targets of all images, concatenated."""

    image_indices: np.ndarray
    labels: np.ndarray
    areas: np.ndarray
    is_crowd: np.ndarray  # also True for VOC's `difficult`


class Candidates(NamedTuple):
    """(detection, target) pairs, as indices into the concatenation of all images."""

    detection_indices: np.ndarray
    target_indices: np.ndarray
    ious: np.ndarray

    def select(self, index: np.ndarray) -> "Candidates":
        return Candidates(*(values[index] for values in self))


def convert_to_xywh(boxes_xyxy: np.ndarray) -> np.ndarray:
    """The result is float64 and C-contiguous: pycocotools silently misreads another layout."""
    left, top, right, bottom = boxes_xyxy.T
    return np.array([left, top, right - left, bottom - top], dtype=float).T.copy()


def map_labels(model_classes: Sequence[str], dataset_classes: Sequence[str]) -> np.ndarray:
    """Return the dataset's label for each of the model's labels. Classes are matched by name."""
    label_by_name = {name: label for label, name in enumerate(dataset_classes)}
    return np.array([label_by_name.get(name, NO_LABEL) for name in model_classes])


def compute_ious(
    predicted: np.ndarray | list[RLE], targets: np.ndarray | list[RLE], record: Record
) -> np.ndarray:
    """Return the (K, N) IoUs of xywh boxes or of masks with those of `record`.

    For a crowd, COCO divides the intersection by the detection's area, so that any detection
    inside it matches. A `difficult` box is one object, and keeps the standard IoU.
    """
    is_crowd = record.is_crowd
    if record.is_difficult is not None:
        is_crowd = is_crowd & ~record.is_difficult
    ious = coco_mask.iou(predicted, targets, is_crowd.tolist())  # [] if either is empty
    return np.reshape(ious, (len(predicted), len(targets)))


def make_box_predictions(
    record: Record, detections: Detections, label_map: np.ndarray
) -> Predictions:
    boxes_xywh = convert_to_xywh(detections.boxes_xyxy)
    areas = boxes_xywh[:, 2] * boxes_xywh[:, 3]
    ious = compute_ious(boxes_xywh, convert_to_xywh(record.boxes_xyxy), record)
    return Predictions(detections.scores, label_map[detections.labels], areas, ious)


def get_image_indices(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Given an array for each image, return the image index of each concatenated element."""
    return np.repeat(np.arange(len(arrays)), [len(array) for array in arrays])


def concatenate_targets(records: Sequence[Record]) -> Targets:
    labels = [record.labels for record in records]
    return Targets(
        get_image_indices(labels),
        np.concatenate(labels),
        np.concatenate([record.areas for record in records]),
        np.concatenate([record.is_crowd for record in records]),
    )


def find_candidates(predictions: Sequence[Predictions]) -> Candidates:
    """Return the pairs with IoU >= MIN_IOU, whatever their classes, by descending IoU.

    On a tie the later target comes first, as in pycocotools.
    """
    per_image = []
    detection_offset = target_offset = 0
    for prediction in predictions:
        rows, columns = np.nonzero(prediction.ious >= MIN_IOU)
        ious = prediction.ious[rows, columns]
        order = ious.argsort(kind="stable")[::-1]
        pairs = (rows[order] + detection_offset, columns[order] + target_offset, ious[order])
        per_image.append(pairs)
        detection_offset += prediction.ious.shape[0]
        target_offset += prediction.ious.shape[1]
    return Candidates(*map(np.concatenate, zip(*per_image)))


def sort_candidates(candidates: Candidates, is_ignored: np.ndarray) -> Candidates:
    """Sort `find_candidates` by detection, and move each one's ignored targets last."""
    keys = 2 * candidates.detection_indices + is_ignored[candidates.target_indices]
    return candidates.select(keys.argsort(kind="stable"))


def match_greedily(candidates: Candidates, is_crowd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each detection in turn the first unmatched target of its sorted candidates.

    A crowd can be matched repeatedly. Returns the matched detection and target indices.

    Deferred acceptance gives that result without a loop over detections: every detection requests
    its first candidate, every target rejects all detections after its first requester, and repeat.
    """
    detections, targets, _ = candidates
    while True:
        is_request = np.diff(detections, prepend=-1) != 0
        first_requesters = np.full(len(is_crowd), np.iinfo(int).max)
        np.minimum.at(first_requesters, targets[is_request], detections[is_request])
        is_kept = (detections <= first_requesters[targets]) | is_crowd[targets]
        if is_kept.all():
            return detections[is_request], targets[is_request]
        detections, targets = detections[is_kept], targets[is_kept]
