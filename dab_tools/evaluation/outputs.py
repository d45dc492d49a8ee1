"""An evaluation's output files: results.json, detections.jpg and the two plots."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from dab_detr import write_atomically
from dab_tools.data.records import Record, Split
from dab_tools.evaluation.average_precision import IOU_50
from dab_tools.evaluation.coco_metrics import DetectionMetrics
from dab_tools.evaluation.error_analysis import (
    BACKGROUND,
    DUPLICATE,
    SCORE_THRESHOLDS,
    TRUE_POSITIVE,
    WRONG_CLASS,
    MatchResult,
    compute_confusion_matrix,
    count_outcomes,
    find_false_negatives,
)
from dab_tools.evaluation.matching import (
    MIN_IOU,
    Detections,
    ImageDetections,
    concatenate_targets,
    convert_to_xywh,
)
from dab_tools.visualization import plots
from dab_tools.visualization.drawing import (
    Box,
    Tile,
    draw_grid,
    load_thumbnail,
    make_detection_boxes,
    make_target_boxes,
)

FIXED_IMAGE_COUNT = 4  # the same images in every epoch and run, so that they can be compared
WORST_IMAGE_COUNT = 4
TILES_PER_ROW = 4  # two for each image
CORRECT_LINE_WIDTH = 1
ERROR_LINE_WIDTH = 3
ERROR_NAMES = {DUPLICATE: "duplicate", WRONG_CLASS: "wrong class", BACKGROUND: "FP"}


def write_results(
    path: Path, data: Split, detections: Sequence[ImageDetections], model_classes: Sequence[str]
) -> None:
    """Write COCO's results format, with the dataset's own ids, one image at a time."""
    categories = {
        label: {"class": name, "category_id": data.category_ids[name]}
        for label, name in enumerate(model_classes)
        if name in data.category_ids
    }
    with write_atomically(path) as file:
        file.write(b"[")
        separator = b""
        for record, image in zip(data.records, detections, strict=True):
            boxes_xyxy, scores, labels = image.top_k
            rows = zip(convert_to_xywh(boxes_xyxy).tolist(), scores.tolist(), labels.tolist())
            results = [
                {"image_id": record.id, **categories[label], "score": score, "bbox": box}
                for box, score, label in rows
                if label in categories
            ]
            if results:
                file.write(separator + json.dumps(results)[1:-1].encode())
                separator = b",\n"
        file.write(b"]\n")


def write_plots(
    output_directory: Path, data: Split, metrics: DetectionMetrics, threshold: float
) -> None:
    targets = concatenate_targets(data.records)
    box_counts = np.array(list(metrics.class_boxes.values()))
    matrix = compute_confusion_matrix(metrics.matches, targets, len(data.classes))
    title = f"Score >= {threshold}, IoU >= {MIN_IOU}"
    plots.draw_confusion(
        matrix, data.classes, box_counts, title, output_directory / "confusion.png"
    )

    plots.draw_precision_recall(
        100 * metrics.curves.precision[0, IOU_50].T,
        data.classes,
        box_counts,
        np.stack([SCORE_THRESHOLDS, *metrics.sweep]),
        (metrics.best_threshold, metrics.best_f1),
        output_directory / "precision_recall.png",
    )


def draw_comparison(
    data: Split,
    detections: Sequence[ImageDetections],
    matches: MatchResult,
    model_classes: Sequence[str],
) -> Image.Image:
    """Draw targets beside detections, for the first images and for those with the most errors."""
    targets = concatenate_targets(data.records)
    is_false_negative = find_false_negatives(matches, targets)
    counts = count_outcomes(matches, targets, len(data))
    error_counts = counts.sum(axis=1) - counts[:, TRUE_POSITIVE]
    indices = range(len(data))
    worst = sorted(indices[FIXED_IMAGE_COUNT:], key=lambda index: -error_counts[index])

    tiles = []
    for index in [*indices[:FIXED_IMAGE_COUNT], *worst[:WORST_IMAGE_COUNT]]:
        record = data.records[index]
        image = load_thumbnail(record)
        is_undetected = is_false_negative[targets.image_indices == index]
        boxes = mark_targets(record, is_undetected, data.classes, model_classes)
        suffix = " (most errors)" if index >= FIXED_IMAGE_COUNT and error_counts[index] else ""
        tiles.append(Tile(image, boxes, f"ground truth{suffix}: {Path(record.path).name}"))

        outcomes = matches.outcomes[matches.image_indices == index]
        boxes = mark_detections(record, detections[index].per_query, outcomes, model_classes)
        true_positives, *false_positives, false_negatives = counts[index]
        title = f"TP {true_positives}, FP {sum(false_positives)}, FN {false_negatives}"
        tiles.append(Tile(image, boxes, title))
    return draw_grid(tiles, TILES_PER_ROW)


def mark_targets(
    record: Record,
    is_false_negative: np.ndarray,
    dataset_classes: Sequence[str],
    model_classes: Sequence[str],
) -> list[Box]:
    is_object = ~record.is_crowd
    # Use the model's labels, so that a class has the same color in both tiles.
    classes = [*model_classes, *dataset_classes]
    labels = np.array([classes.index(dataset_classes[label]) for label in record.labels[is_object]])
    boxes = make_target_boxes(record.boxes_xyxy[is_object] / (record.size * 2), labels, classes)
    return mark_errors(boxes, np.where(is_false_negative[is_object], "FN", "").tolist())


def mark_detections(
    record: Record, detections: Detections, outcomes: np.ndarray, model_classes: Sequence[str]
) -> list[Box]:
    """`outcomes` covers the first detections, whose scores reach the threshold."""
    boxes_xyxy, scores, labels = (torch.tensor(values[: len(outcomes)]) for values in detections)
    visible = {"boxes": boxes_xyxy, "scores": scores, "labels": labels}
    boxes = make_detection_boxes(visible, record.size, model_classes)
    return mark_errors(boxes, [ERROR_NAMES.get(outcome, "") for outcome in outcomes])


def mark_errors(boxes: list[Box], error_names: list[str]) -> list[Box]:
    """Highlight each box that has an error name, and move it first so that it keeps its caption."""
    errors = []
    others = []
    for box, error_name in zip(boxes, error_names, strict=True):
        if error_name:
            errors.append(box._replace(text=f"{error_name}: {box.text}", line=ERROR_LINE_WIDTH))
        else:
            others.append(box._replace(line=CORRECT_LINE_WIDTH))
    return errors + others
