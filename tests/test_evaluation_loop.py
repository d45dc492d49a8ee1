"""The evaluation loop, and --eval's log record and results.json."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import train
from dab_detr import DABDETR, InputError, Output, filter_detections, load, postprocess
from dab_tools import score_model
from dab_tools.data.records import Split
from dab_tools.evaluation.evaluator import (
    InferenceResult,
    detect_split,
    evaluate,
    select_detections,
    unbatch_detections,
)
from dab_tools.evaluation.report import report_detections
from dab_tools.hooks import EvaluationContext, Hooks
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.output_directory import read_log
from tests.detections import make_detections
from tests.helpers import (
    CPU_FLAGS,
    edit_json,
    get_cli_error,
    make_random_output,
    make_record,
    make_tiny_model,
    run_cli,
    truncate_file,
)


@pytest.mark.parametrize("query_count", [5, 120, 400])
def test_batched_postprocessing_equals_the_per_image_functions(query_count, device):
    output = make_random_output(1, 2, query_count, device)
    output.boxes[..., 2:] *= 3  # so that some boxes need clipping
    records = [make_record(size=(640, 480)), make_record(size=(30, 70))]
    sizes = [record.size[::-1] for record in records]

    images = unbatch_detections(records, select_detections(output.logits[-1], output.boxes[-1]))
    expected_images = zip(postprocess(output, sizes), filter_detections(output, sizes, 0))
    for image, expected_image in zip(images, expected_images, strict=True):
        for detections, expected in zip(image, expected_image, strict=True):
            for values, key in zip(detections, ("boxes", "scores", "labels")):
                np.testing.assert_allclose(values, expected[key].cpu(), rtol=1e-6)


def test_batches_of_mixed_shapes_keep_each_images_detections(device):
    records = []
    for index, size in enumerate([(64, 48), (48, 48), (64, 48), (48, 64), (128, 96)]):
        pixels = np.random.default_rng(index).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"{index}.png")
        records.append(make_record(path=f"{index}.png", size=size))
    data = Split(records, ["a", "b", "c"])
    model = make_tiny_model(classes=("a", "b", "c")).to(device)

    inference = detect_split(model, data, DeviceConfig(device, workers=2))
    assert inference.ms_per_image > 0
    for record, image in zip(records, inference.results, strict=True):
        [expected] = detect_split(model, replace(data, records=[record]), DeviceConfig(device))[1]
        np.testing.assert_allclose(image.top_k.scores, expected.top_k.scores, atol=1e-6)
        box_sums = [each.top_k.boxes_xyxy.sum(axis=0) for each in (image, expected)]
        np.testing.assert_allclose(*box_sums, atol=1e-2)


def test_an_unreadable_image_is_reported_and_excluded(dataset_copy, capsys):
    _, data = train.read_coco(dataset_copy)
    truncate_file(Path(data.records[2].path))
    model = make_tiny_model(classes=tuple(data.classes))
    metrics = evaluate(model, data, DeviceConfig(micro_batch=1), 0.3)
    expected_count = sum(len(record.labels) for record in data.records[:2] + data.records[3:])
    assert sum(metrics.class_boxes.values()) == expected_count
    assert data.records[2].path in capsys.readouterr().out


def test_outcomes_count_a_querys_top_class_and_ap_counts_every_class():
    class ConstantModel(DABDETR):
        def forward(self, images):
            boxes = torch.tensor([[[[0.5, 0.5, 0.5, 0.5]]]])
            return Output(torch.tensor([[[[0.6, 0.9]]]]).logit(), boxes, boxes)

    Image.new("RGB", (100, 100)).save("card.png")
    data = Split([make_record([[25, 25, 75, 75]], path="card.png")], ["nine", "ten"])
    model = make_tiny_model(ConstantModel, num_classes=2, classes=("nine", "ten"))
    metrics = evaluate(model, data, DeviceConfig(), 0.3)
    assert metrics.ap == pytest.approx(100) and metrics.best_f1 == 0
    assert (metrics.outcomes["right"], metrics.outcomes["wrong_class"]) == (0, 1)


def test_pycocotools_reproduces_the_log_record_from_results_json(dataset_copy):
    def use_sparse_ids_and_crowds(content):
        for entry in content["categories"] + content["images"]:
            entry["id"] = 7 * entry["id"] + 3
        for index, annotation in enumerate(content["annotations"]):
            annotation["image_id"] = 7 * annotation["image_id"] + 3
            annotation["category_id"] = 7 * annotation["category_id"] + 3
            annotation.update(iscrowd=int(index % 4 == 0), area=annotation["area"] / 2)

    edit_json(dataset_copy / "val.json", use_sparse_ids_and_crowds)
    _, data = train.read_coco(dataset_copy)
    model = make_tiny_model(num_classes=4, classes=("N/A", *data.classes))
    rng = np.random.default_rng(0)
    detections = []
    for record in data.records:
        boxes = np.vstack([record.boxes_xyxy, record.boxes_xyxy, [0, 0, 9, 9]])
        boxes += rng.uniform(-3, 3, boxes.shape)
        labels = [*(record.labels + 1).tolist() * 2, 0]
        detections.append(make_detections(boxes, labels, rng.random(len(labels))))
    context = EvaluationContext(data, DeviceConfig(), 0.3, Path(), final=True)
    logged = report_detections(model, InferenceResult(data, detections, 0), context).metrics

    ground_truth = COCO(dataset_copy / "val.json")
    evaluator = COCOeval(ground_truth, ground_truth.loadRes("results.json"), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    expected = [None if value < 0 else pytest.approx(100 * value) for value in evaluator.stats]
    values = [logged["ap"], logged["ap50"], logged["ap75"]]
    values += [value for key in ("size_ap", "ar", "size_ar") for value in logged[key].values()]
    assert values == expected and 10 < logged["ap"] < 90


def test_eval_reproduces_the_run_and_matches_classes_by_name(finished_run, dataset_copy):
    edit_json(dataset_copy / "val.json", lambda content: content["categories"].reverse())
    shutil.rmtree(dataset_copy / "train")  # evaluation must not need the training images
    flags = ["--weights", finished_run / "last.pt", "--coco", dataset_copy, "--out=output"]
    run_cli(*CPU_FLAGS, "--eval", *flags)
    expected = read_log(finished_run)[-1]["class_ap"]
    assert read_log("output")[0]["class_ap"] == pytest.approx(expected)
    assert Path("output/results.json").read_text() == (finished_run / "results.json").read_text()


def test_eval_rejects_a_dataset_with_no_class_in_common(finished_run, dataset_copy):
    def rename_classes(content):
        for category in content["categories"]:
            category["name"] = f"other {category['id']}"

    for name in ("train.json", "val.json"):
        edit_json(dataset_copy / name, rename_classes)
    flags = ["--weights", finished_run, "--coco", dataset_copy, "--out=output"]
    assert "has none of other" in get_cli_error(*CPU_FLAGS, "--eval", *flags)
    assert not Path("output").exists()


def test_an_unannotated_split_gets_results_json_and_no_metrics(finished_run, shapes):
    data = replace(train.read_coco(shapes)[1], is_annotated=False)
    context = EvaluationContext(data, DeviceConfig(), 0.3, Path("output"), final=True)
    report = Hooks().score(load(finished_run), context)
    assert report.metrics.keys() == {"ms_per_image", "model_cost"}
    assert [path.name for path in Path("output").iterdir()] == ["results.json"]
    results = json.loads(Path("output/results.json").read_text())
    assert {result["image_id"] for result in results} == {record.id for record in data.records}


def test_score_model_rejects_an_unannotated_split(finished_run, shapes):
    with pytest.raises(InputError, match="no annotations"):
        score_model(load(finished_run), replace(train.read_coco(shapes)[1], is_annotated=False))
