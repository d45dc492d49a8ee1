"""Synthetic detections for the evaluation tests."""

import numpy as np

from dab_tools.evaluation.coco_metrics import compute_metrics
from dab_tools.evaluation.matching import Detections, ImageDetections

CAT, DOG, BIRD = [0, 0, 20, 20], [30, 0, 50, 20], [60, 0, 80, 20]
EMPTY_REGION = [0, 25, 20, 45]


def make_detections(boxes_xyxy, labels, scores=None):
    scores = np.array([0.9] * len(labels) if scores is None else scores, dtype=np.float32)
    order = np.argsort(-scores, kind="stable")
    boxes_xyxy = np.array(boxes_xyxy, dtype=np.float32).reshape(-1, 4)
    detections = Detections(boxes_xyxy[order], scores[order], np.array(labels, dtype=int)[order])
    return ImageDetections(detections, detections)


def evaluate_detections(data, detections, threshold=0, model_classes=None):
    return compute_metrics(data, detections, model_classes or data.classes, threshold)
