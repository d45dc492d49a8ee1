"""A split's box metrics, computed from its detections: COCO's AP and AR, and the error analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from dab_tools.data.records import Split
from dab_tools.evaluation.average_precision import (
    IOU_50,
    IOU_75,
    SIZES,
    PrecisionRecall,
    compute_mean_percent,
    compute_precision_recall,
)
from dab_tools.evaluation.error_analysis import (
    IGNORED,
    OUTCOME_KEYS,
    TRUE_POSITIVE,
    MatchResult,
    ThresholdSweep,
    count_outcomes,
    match_detections,
    sweep_thresholds,
)
from dab_tools.evaluation.matching import (
    NO_LABEL,
    ImageDetections,
    concatenate_targets,
    make_box_predictions,
    map_labels,
)

MetricByName = dict[str, float | None]


@dataclass
class DetectionMetrics:
    """Metrics in percent, or None where undefined. docs/evaluation.md describes each one."""

    ap: float
    ap50: float
    ap75: float
    class_ap: MetricByName
    outcomes: dict[str, int]
    best_f1: float
    best_threshold: float
    ms_per_image: float
    size_ap: MetricByName = field(repr=False)
    ar: MetricByName = field(repr=False)  # by maximum number of detections
    size_ar: MetricByName = field(repr=False)
    class_ap50: MetricByName = field(repr=False)
    class_boxes: dict[str, int] = field(repr=False)
    class_precision: MetricByName = field(repr=False)
    class_recall: MetricByName = field(repr=False)

    # The inputs of the plots, which are neither compared nor logged.
    curves: PrecisionRecall = field(repr=False, compare=False)
    sweep: ThresholdSweep = field(repr=False, compare=False)
    matches: MatchResult = field(repr=False, compare=False)  # with score >= threshold


LOGGED_METRICS = tuple(metric.name for metric in fields(DetectionMetrics) if metric.compare)


def compute_metrics(
    data: Split,
    detections: Sequence[ImageDetections],
    model_classes: Sequence[str],
    threshold: float,
    ms_per_image: float = 0,
) -> DetectionMetrics:
    """Evaluate `detections`, one for each record of `data`. `threshold` does not affect AP."""
    label_map = map_labels(model_classes, data.classes)
    images = list(zip(data.records, detections, strict=True))

    top_k = [make_box_predictions(record, image.top_k, label_map) for record, image in images]
    curves = compute_precision_recall(data, top_k)
    precision = curves.precision[0]  # (T, R, C), for objects of all sizes

    targets = concatenate_targets(data.records)
    per_query = [
        make_box_predictions(record, image.per_query, label_map) for record, image in images
    ]
    matches = match_detections(per_query, targets)
    sweep = sweep_thresholds(matches, targets)
    matches = matches.select(matches.scores >= threshold)
    outcome_counts = count_outcomes(matches, targets, len(data)).sum(axis=0)

    def count_by_class(labels: np.ndarray) -> list[int]:
        return np.bincount(labels[labels != NO_LABEL], minlength=len(data.classes)).tolist()

    box_counts = count_by_class(targets.labels[~targets.is_crowd])
    detection_counts = count_by_class(matches.labels[matches.outcomes != IGNORED])
    true_positive_counts = count_by_class(matches.labels[matches.outcomes == TRUE_POSITIVE])

    return DetectionMetrics(
        ap=compute_mean_percent(precision) or 0.0,
        ap50=compute_mean_percent(precision[IOU_50]) or 0.0,
        ap75=compute_mean_percent(precision[IOU_75]) or 0.0,
        class_ap=compute_means(data.classes, np.moveaxis(precision, -1, 0)),
        outcomes=dict(zip(OUTCOME_KEYS, outcome_counts.tolist())),
        best_f1=float(sweep.f1.max()),
        best_threshold=sweep.best_threshold,
        ms_per_image=ms_per_image,
        size_ap=compute_means(SIZES, curves.precision[1:]),
        ar=compute_means([str(limit) for limit in curves.max_detections], curves.recall[0].T),
        size_ar=compute_means(SIZES, curves.recall[1:, ..., -1]),
        class_ap50=compute_means(data.classes, precision[IOU_50].T),
        class_boxes=dict(zip(data.classes, box_counts)),
        class_precision=compute_percentages(data.classes, true_positive_counts, detection_counts),
        class_recall=compute_percentages(data.classes, true_positive_counts, box_counts),
        curves=curves,
        sweep=sweep,
        matches=matches,
    )


def compute_means(names: Sequence[str], values: np.ndarray) -> MetricByName:
    """Average `values` over all axes but the first, which `names` labels."""
    return dict(zip(names, map(compute_mean_percent, values), strict=True))


def compute_percentages(names: Sequence[str], counts: list[int], totals: list[int]) -> MetricByName:
    rows = zip(names, counts, totals, strict=True)
    return {name: 100 * count / total if total else None for name, count, total in rows}
