"""AP, AR and the error analysis, computed from detections."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dab_tools.data.masks import encode_mask
from dab_tools.data.records import Split
from dab_tools.evaluation.average_precision import compute_precision_recall, format_summary
from dab_tools.evaluation.error_analysis import compute_confusion_matrix
from dab_tools.evaluation.mask_metrics import make_mask_predictions
from dab_tools.evaluation.matching import concatenate_targets, convert_to_xywh
from dab_tools.evaluation.report import log_metrics
from tests.detections import BIRD, CAT, DOG, EMPTY_REGION, evaluate_detections, make_detections
from tests.helpers import make_record

CLASSES = ["a", "b", "c", "no targets"]
SIDE = 192


def sample_boxes(rng, count):
    """A coarse grid makes IoUs tie, and puts IoUs and areas exactly on their thresholds."""
    top_left = 16 * rng.integers(3, size=(count, 2))
    return np.hstack([top_left, top_left + rng.choice([16, 32, 48, 64, 96, 128], (count, 2))])


def sample_split(seed, detection_counts):
    rng = np.random.default_rng(seed)
    records, detections = [], []
    for detection_count in rng.permutation(detection_counts):
        count = rng.choice([0, 1, 6, 15])
        labels, is_crowd = rng.integers(3, size=count), rng.random(count) < 0.15
        boxes = sample_boxes(rng, count)
        record = make_record(boxes, labels.tolist(), is_crowd.tolist(), size=(SIDE, SIDE))
        records.append(record._replace(areas=record.areas * rng.choice([0.5, 1], count)))

        labels = rng.choice(len(CLASSES), detection_count, p=[0.7, 0.15, 0.1, 0.05])
        scores = rng.integers(1, 20, detection_count) / 20
        detections.append(make_detections(sample_boxes(rng, detection_count), labels, scores))
    return Split(records, CLASSES), detections


def run_pycocotools(data, detections, target_regions, detected_regions, key):
    """The regions are each image's values of `key`, which is "bbox" or "segmentation"."""
    annotations, results = [], []
    for image_id, (record, image) in enumerate(zip(data.records, detections)):
        targets = zip(target_regions[image_id], record.labels, record.areas, record.is_crowd)
        for region, label, area, is_crowd in targets:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
            annotations.append(ids | {key: region, "area": area, "iscrowd": int(is_crowd)})
        for region, score, label in zip(detected_regions[image_id], *image.top_k[1:]):
            results.append(
                {"image_id": image_id, "category_id": label, key: region, "score": score}
            )

    ground_truth = COCO()
    ground_truth.dataset = {
        "images": [{"id": index, "width": SIDE, "height": SIDE} for index in range(len(data))],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": annotations,
    }
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), key[:4])
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def assert_curves_equal(curves, evaluator):
    precision = np.nan_to_num(curves.precision, nan=-1)
    recall = np.nan_to_num(curves.recall, nan=-1)
    expected_precision = evaluator.eval["precision"][..., -1].transpose(3, 0, 1, 2)
    np.testing.assert_array_equal(precision, expected_precision)
    np.testing.assert_array_equal(recall, evaluator.eval["recall"].transpose(2, 0, 1, 3))


@pytest.mark.parametrize("seed", range(12))
def test_box_curves_and_summary_equal_pycocotools(seed, capsys):
    data, detections = sample_split(seed, [0, 3, 20, 20, 40, 200][: 2 + seed])
    target_boxes = [convert_to_xywh(record.boxes_xyxy).tolist() for record in data.records]
    detected_boxes = [convert_to_xywh(image.top_k.boxes_xyxy).tolist() for image in detections]
    evaluator = run_pycocotools(data, detections, target_boxes, detected_boxes, "bbox")
    metrics = evaluate_detections(data, detections)
    assert_curves_equal(metrics.curves, evaluator)

    capsys.readouterr()
    evaluator.summarize()
    assert format_summary(metrics.curves) == capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("seed", range(3))
def test_mask_curves_equal_pycocotools(seed):
    def draw_triangles(boxes_xyxy):
        masks = np.zeros((len(boxes_xyxy), SIDE, SIDE), dtype=bool)
        for mask, (left, top, right, bottom) in zip(masks, boxes_xyxy.astype(int)):
            mask[top:bottom, left:right] = np.tri(bottom - top, right - left)
        return masks

    data, detections = sample_split(seed, [0, 3, 20, 20, 40])
    data.records = [
        record._replace(masks=tuple(map(encode_mask, draw_triangles(record.boxes_xyxy))))
        for record in data.records
    ]
    masks = [draw_triangles(image.top_k.boxes_xyxy) for image in detections]
    predictions = [
        make_mask_predictions(record, torch.tensor(image_masks - 0.5), *image.top_k[1:])
        for record, image_masks, image in zip(data.records, masks, detections)
    ]
    target_rles = [record.masks for record in data.records]
    detected_rles = [list(map(encode_mask, image_masks)) for image_masks in masks]
    evaluator = run_pycocotools(data, detections, target_rles, detected_rles, "segmentation")
    assert_curves_equal(compute_precision_recall(data, predictions), evaluator)


@pytest.mark.parametrize("boxes, expected", [([CAT, DOG], 100), ([], 0)])
def test_perfect_detections_score_100_and_no_detections_score_0(boxes, expected):
    data = Split([make_record([CAT, DOG])], ["cat"])
    metrics = evaluate_detections(data, [make_detections(boxes, [0] * len(boxes))])
    values = [metrics.ap, metrics.ap50, metrics.ap75, metrics.ar["100"]]
    assert values == pytest.approx([expected] * 4)


def test_over_100_targets_of_a_class_raise_the_detection_limit(capsys):
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 100, 5) for y in range(0, 100, 5)]
    data = Split([make_record(boxes)], ["seed"])
    metrics = evaluate_detections(data, [make_detections(boxes, [0] * 400)])
    log_metrics(metrics, 0.3)
    assert metrics.ar == pytest.approx({"1": 0.25, "10": 2.5, "400": 100})
    assert metrics.ap == pytest.approx(100)
    assert "maxDets is 400" in capsys.readouterr().out


@pytest.mark.parametrize(
    "box, is_difficult, false_positive_count",
    [([10, 60, 30, 80], False, 0), ([10, 60, 30, 80], True, 2), ([0, 50, 100, 100], True, 0)],
    ids=["inside a crowd", "inside a difficult box", "on a difficult box"],
)
def test_a_difficult_box_ignores_detections_by_iou(box, is_difficult, false_positive_count):
    record = make_record([CAT, [0, 50, 100, 100]], [0, 0], [False, True])
    record = record._replace(is_difficult=np.array([False, is_difficult]))
    detections = make_detections([box, box, CAT], [0, 0, 0], [0.9, 0.8, 0.7])
    metrics = evaluate_detections(Split([record], ["cat"]), [detections])
    assert metrics.ap == pytest.approx(100 / (1 + false_positive_count))
    assert list(metrics.outcomes.values()) == [1, 0, 0, false_positive_count, 0]


def evaluate_each_outcome():
    crowd = [0, 50, 100, 100]
    record = make_record([CAT, DOG, BIRD, crowd], [0, 1, 1, 0], [False, False, False, True])
    boxes = [CAT, CAT, DOG, EMPTY_REGION, [10, 60, 30, 80], BIRD]
    detections = make_detections(boxes, [0, 0, 0, 0, 0, 1], [0.9, 0.8, 0.7, 0.6, 0.5, 0.1])
    return evaluate_detections(Split([record], ["cat", "dog", "fox"]), [detections], 0.3)


def test_each_detection_above_the_threshold_has_one_outcome():
    expected = {"right": 1, "duplicate": 1, "wrong_class": 1, "false": 1, "missed": 2}
    assert evaluate_each_outcome().outcomes == expected


def test_the_class_table_has_boxes_precision_recall_and_ap(capsys):
    log_metrics(evaluate_each_outcome(), 0.3)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[12:16]] == [
        ["class", "boxes", "precision", "recall", "AP50", "AP"],
        ["cat", "1", "25.0", "100.0", "100.0", "100.0"],
        ["dog", "2", "-", "0.0", "50.5", "50.5"],
        ["fox", "0", "-", "-", "-", "-"],
    ]


def test_the_confusion_matrix_counts_each_target_and_each_detection_once():
    data = Split([make_record([CAT, DOG, BIRD], [0, 1, 1])], ["cat", "dog"])
    boxes = [DOG, CAT, CAT, DOG, EMPTY_REGION, BIRD]
    detections = make_detections(boxes, [0, 0, 1, 0, 2, 1], [0.9, 0.8, 0.7, 0.6, 0.5, 0.2])
    matches = evaluate_detections(data, [detections], 0.3, ["cat", "dog", "fox"]).matches
    assert compute_confusion_matrix(matches, concatenate_targets(data.records), 2).tolist() == [
        # cat, dog, other class, undetected
        [1, 0, 0, 0],  # cat
        [1, 0, 0, 1],  # dog
        [1, 1, 0, 0],  # duplicate
        [0, 0, 1, 0],  # background
    ]


def test_the_best_threshold_reproduces_the_best_f1():
    rng = np.random.default_rng(0)
    data = Split([make_record([CAT, DOG, BIRD])] * 6, ["cat"])
    scores = (rng.random((6, 5)) * [1, 1, 1, 0.6, 0.6]).round(2)
    boxes = [CAT, DOG, BIRD, CAT, EMPTY_REGION]
    detections = [make_detections(boxes, [0] * 5, image_scores) for image_scores in scores]

    def compute_f1(threshold):
        counts = evaluate_detections(data, detections, threshold).outcomes
        return 200 * counts["right"] / (counts["right"] + sum(counts.values()))

    metrics = evaluate_detections(data, detections)
    assert metrics.best_f1 == pytest.approx(compute_f1(metrics.best_threshold))
    assert metrics.best_f1 == pytest.approx(max(map(compute_f1, np.unique(scores).tolist())))
