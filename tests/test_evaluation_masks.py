"""Masks: reading, augmentation, metrics, and the two segmentation models."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train
from dab_detr import Config, load
from dab_tools import draw_detections
from dab_tools.data.batches import load_batch
from dab_tools.data.masks import decode_mask, encode_mask
from dab_tools.data.shapes import draw_shapes
from dab_tools.data.transforms import (
    TransformParams,
    get_eval_transform,
    transform_boxes,
    transform_image,
    transform_masks,
)
from dab_tools.evaluation.evaluator import evaluate
from dab_tools.evaluation.mask_metrics import (
    PanopticQuality,
    compute_class_iou,
    count_intersections,
    make_target_segment_map,
)
from dab_tools.hooks import EvaluationContext
from dab_tools.segmenting import ClassHooks, ObjectHooks, segment
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.output_directory import read_log
from extras.masks import MaskDETR, compute_mask_losses, merge_panoptic
from extras.segmenter import IGNORE_INDEX, Segmenter, make_label_map
from tests.helpers import (
    CPU_FLAGS,
    TINY_CONFIG,
    TINY_FLAGS,
    edit_json,
    get_cli_error,
    make_model_inputs,
    make_record,
    make_tiny_model,
    run_cli,
)

VIT_FLAGS = [flag for flag in TINY_FLAGS if not flag.startswith(("--backbone", "--stages"))]


@pytest.fixture
def data(shapes):
    return train.read_coco(shapes, masks=True)[0]


def load_inputs(transforms):
    return make_model_inputs(load_batch(transforms).samples, "cpu")


def set_first_segmentation(dataset_root, segmentation):
    edit_json(
        dataset_root / "train.json",
        lambda content: content["annotations"][0].update(segmentation=segmentation),
    )


# ---- Reading ----


def test_masks_are_read_only_on_request(shapes):
    assert train.read_coco(shapes)[0].records[0].masks is None


def test_the_demos_polygons_cover_its_shapes(data):
    for record in data.records:
        is_drawn = np.asarray(Image.open(record.path)).min(axis=-1) >= 80
        is_labeled = make_target_segment_map(record) >= 0
        assert (is_drawn & is_labeled).sum() / (is_drawn | is_labeled).sum() > 0.9


@pytest.mark.parametrize("format_name", ["polygons", "flat polygon", "RLE", "compressed RLE"])
def test_each_coco_format_gives_the_same_mask(dataset_copy, format_name):
    mask = np.zeros((128, 128), dtype=bool)
    mask[10:30, 5:7] = True
    polygon = [5, 10, 7, 10, 7, 30, 5, 30]
    segmentations = {
        "polygons": [polygon, [1, 1]],
        "flat polygon": polygon,
        "RLE": {"size": [128, 128], "counts": [650, 20, 108, 20, 128 * 128 - 798]},
        "compressed RLE": encode_mask(mask),
    }
    set_first_segmentation(dataset_copy, segmentations[format_name])
    record = train.read_coco(dataset_copy, masks=True)[0].records[0]
    assert (decode_mask(record.masks[0]) == mask).all()


@pytest.mark.parametrize(
    "segmentation, cause",
    [
        ([], "boxes without a mask"),
        ([[]], "boxes without a mask"),
        ({"size": [5, 5], "counts": [25]}, "invalid masks"),
        ({"size": [128, 128], "counts": [10**6]}, "invalid masks"),
        ([[0, 0, 9, 9, 0, float("nan")]], "invalid masks"),
    ],
)
def test_a_missing_or_invalid_mask_is_rejected_with_its_image(dataset_copy, segmentation, cause):
    set_first_segmentation(dataset_copy, segmentation)
    message = get_cli_error(*TINY_FLAGS, "--coco", dataset_copy, kind=MaskDETR)
    assert cause in message and "0.png" in message


# ---- Augmentation ----


@pytest.mark.parametrize("seed", range(20))
def test_masks_follow_crops_and_flips_exactly(seed):
    rng = random.Random(seed)
    mask = np.random.default_rng(seed).random((40, 60)) > 0.5
    Image.fromarray(mask).convert("RGB").save("noise.png")
    record = make_record([[0, 0, 60, 40]], path="noise.png", size=(60, 40))
    record = record._replace(masks=(encode_mask(mask),))
    x, y, w, h = rng.randrange(20), rng.randrange(10), rng.randint(9, 40), rng.randint(9, 30)
    zoom = rng.choice([1, 3])
    transform = TransformParams(record, (x, y, w, h), (zoom * h, zoom * w), flip=seed % 2 == 1)

    [transformed], _ = transform_masks(transform)
    expected = (transform_image(transform)[0, 0] > 127).numpy()
    centers = slice(zoom // 2, None, zoom)  # the pixels that resizing does not interpolate
    assert (transformed == expected)[centers, centers].all()


def test_each_box_keeps_its_own_mask_when_a_crop_drops_others(data):
    dropped_count = 0
    for record in data.records:
        transform = TransformParams(record, (60, 0, 68, 128), (128, 68), flip=True)
        boxes, _ = transform_boxes(transform)
        masks, _ = transform_masks(transform)
        dropped_count += len(record.labels) - len(boxes)
        for (x, y, w, h), mask in zip(boxes * (68, 128, 68, 128), masks, strict=True):
            rows, columns = mask.nonzero()
            assert (abs(columns + 0.5 - x) <= w / 2).all() and (abs(rows + 0.5 - y) <= h / 2).all()
    assert dropped_count


def test_training_and_evaluation_agree_on_each_pixels_class(data):
    for record in data.records:
        _, _, [target] = load_inputs([get_eval_transform(record, Config(size=128))])
        expected = np.append(record.labels, 3)[make_target_segment_map(record)]
        assert (make_label_map(target, background_label=3).numpy() == expected).all()


def test_padding_and_crowds_get_the_ignore_index(data):
    record = data.records[0]._replace(is_crowd=np.ones_like(data.records[0].is_crowd))
    _, _, [target] = load_inputs([TransformParams(record, (0, 0, 128, 120), (120, 128), False)])
    is_ignored = (make_label_map(target, background_label=3) == IGNORE_INDEX).numpy()
    assert is_ignored[120:].all()
    assert (is_ignored == (make_target_segment_map(record) >= 0))[:120].all()


# ---- Metrics ----


def test_class_iou_is_undefined_for_an_absent_class():
    pixel_counts = np.array([[3, 1, 0, 0], [0, 2, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]])
    np.testing.assert_allclose(compute_class_iou(pixel_counts), [60, 200 / 3, np.nan, 50])


def compute_pq(target_row, target_labels, predicted_row, predicted_labels, is_crowd=None):
    """Each row is an image one pixel high, in which a digit is a segment and a dot background."""

    def parse_masks(row, labels):
        return np.array([[[pixel == str(index) for pixel in row]] for index in range(len(labels))])

    boxes = [[0, 0, 1, 1]] * len(target_labels)
    record = make_record(boxes, target_labels, is_crowd, size=(len(target_row), 1))
    record = record._replace(masks=tuple(map(encode_mask, parse_masks(target_row, target_labels))))
    masks = torch.tensor(parse_masks(predicted_row, predicted_labels))
    quality = PanopticQuality(2)
    quality.update(record, count_intersections(record, masks), np.array(predicted_labels))
    return quality.compute_by_class()


def test_panoptic_quality_follows_its_formula():
    # Class 0 has matches with IoU 3/4 and 1, and a false positive. Class 1 has a false negative.
    by_class = compute_pq("0000.11.22..", [0, 0, 1], "000..11...22", [0, 0, 0])
    np.testing.assert_allclose(by_class, [100 * (3 / 4 + 1) / (2 + 1 / 2), 0])


def test_a_segment_matches_only_in_its_class_and_above_half_iou():
    assert compute_pq("0000", [0], "0000", [1]).tolist() == [0, 0]
    assert compute_pq("0000", [0], "00..", [0])[0] == 0


def test_a_segment_inside_a_crowd_is_ignored():
    assert compute_pq("00.1111", [0, 0], "00..11.", [0, 0], [False, True])[0] == 100


class Oracle(MaskDETR):
    """Predicts the target masks of `self.records`, with its classes in reverse order."""

    def segment(self, image, threshold):
        record = next(self.records)
        masks = torch.tensor(np.array([decode_mask(rle) for rle in record.masks]))
        visible_masks = make_target_segment_map(record) == np.arange(len(masks))[:, None, None]
        labels, scores = torch.tensor(2 - record.labels), torch.ones(len(masks))
        segments = {"labels": labels, "scores": scores, "masks": torch.tensor(visible_masks)}
        segments |= {"all_labels": labels, "all_scores": scores, "all_logits": masks.float() - 0.5}
        return super().segment(image, threshold) | segments


@pytest.mark.parametrize("hooks, keys", [(ObjectHooks, ["mask_ap", "pq"]), (ClassHooks, ["miou"])])
def test_the_target_masks_score_100(data, hooks, keys):
    model = Oracle(Config(3, tuple(reversed(data.classes)), **TINY_CONFIG))
    model.records = iter(data.records)
    metrics = hooks().score(model, EvaluationContext(data, DeviceConfig(), 0.3)).metrics
    assert [metrics[key] for key in keys] == pytest.approx([100] * len(keys))


def test_one_pass_over_the_split_gives_mask_and_box_metrics(data):
    model = make_tiny_model(MaskDETR, classes=(*data.classes[:2], "not in the dataset"))
    expected = evaluate(model, data, DeviceConfig(micro_batch=1), 0)
    batch_sizes = []
    model.encoder.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    metrics = model.hooks.score(model, EvaluationContext(data, DeviceConfig(), 0)).metrics
    assert sum(batch_sizes) == len(data) and "mask_ap" in metrics
    assert (metrics["outcomes"], metrics["ap"]) == (expected.outcomes, expected.ap)


# ---- Models ----


def test_the_panoptic_merge_assigns_a_pixel_to_its_highest_positive_logit():
    logits = torch.tensor([[[3.0, 1.0, -1.0, -2.0]], [[2.0, 4.0, 1.0, -1.0]]])
    assert merge_panoptic(logits).int().tolist() == [[[1, 0, 0, 0]], [[0, 1, 1, 0]]]


def test_mask_losses_are_0_for_the_target_and_high_for_its_inverse():
    target = (torch.rand(1, 400) > 0.5).float()
    assert sum(compute_mask_losses(40 * target - 20, target).values()) < 1e-4
    assert compute_mask_losses(20 - 40 * target, target)["dice"] > 0.99


def test_a_query_is_trained_on_the_mask_of_its_matched_box(data):
    transforms = [get_eval_transform(record, Config(size=64)) for record in data.records[:3]]
    images, valid, targets = load_inputs(transforms)
    model = make_tiny_model(MaskDETR)
    output = model(images, valid, targets)
    is_last_layer = output.match.layer == 1
    pairs = zip(output.match.image[is_last_layer], output.match.box[is_last_layer])
    output.mask_logits = torch.stack([40.0 * targets[i]["masks"][box] - 20 for i, box in pairs])
    assert model.loss(output, targets)["dice"] < 1e-4


def test_a_mask_output_keeps_its_masks_through_replace(data):
    images, valid, targets = load_inputs([get_eval_transform(data.records[0], Config(size=64))])
    model = make_tiny_model(MaskDETR)
    output = model(images, valid, targets)
    copy = output._replace(logits=output.logits.clone())
    assert model.loss(copy, targets) == model.loss(output, targets)


@pytest.mark.parametrize(
    "model_class, flags, metric",
    [
        pytest.param(MaskDETR, TINY_FLAGS, "mask_ap", marks=pytest.mark.plots),
        (MaskDETR, [*TINY_FLAGS, "--precision=bf16", "--stages=3"], "mask_ap"),
        pytest.param(Segmenter, VIT_FLAGS, "miou", marks=pytest.mark.plots),
        (Segmenter, [*VIT_FLAGS, "--linear"], "miou"),
    ],
)
def test_a_model_trains_resumes_evaluates_and_predicts(model_class, flags, metric):
    draw_shapes(Path("shapes"), 3, 2)
    run_cli(*flags, "--coco=shapes", "--epochs=1", "--size=32", "--out=run", kind=model_class)
    run_cli("--resume=run", "--epochs=2", kind=model_class)
    assert Path("run/masks.jpg").exists()

    flags = ["--weights=run", *CPU_FLAGS]
    run_cli("--eval", *flags, "--coco=shapes", "--out=evaluation", kind=model_class)
    expected = max(record[metric] for record in read_log("run"))
    assert read_log("evaluation")[0][metric] == pytest.approx(expected, abs=0.5)

    image_path = "shapes/val/0.png"
    run_cli("--predict", image_path, *flags, "--threshold=0", "--out=predicted", kind=model_class)
    masks = segment(load("run", model_class), image_path, threshold=0)["masks"]
    assert len(json.loads(Path("predicted/detections.json").read_text())) == len(masks)
    assert masks.sum(dim=0).max() <= 1


def test_a_segment_is_boxed_and_drawn_in_the_images_coordinates():
    masks = torch.zeros(1, 10, 20, dtype=torch.bool)
    masks[0, 5:, 10:] = True
    model = make_tiny_model(MaskDETR)
    model.segment = lambda *_: dict(masks=masks, labels=torch.tensor([0]), scores=torch.ones(1))
    image = Image.new("RGB", (200, 100))
    segments = segment(model, image)
    assert segments["boxes"].tolist() == [[100, 50, 200, 100]]
    drawing = draw_detections(image, segments, long_side=200)
    assert drawing.getpixel((150, 85))[0] > 100 and drawing.getpixel((50, 85)) == (0, 0, 0)
