"""What every model class in extras/ must do: train, detect, and accept or reject each flag."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

import dab_quick
from dab_detr import DABDETR, Config, Decoder, InputError, detect, load, pad_targets
from dab_tools.data.shapes import draw_shapes
from dab_tools.segmenting import segment
from dab_tools.utils.output_directory import read_log
from extras.anchor_detr import AnchorDETR
from extras.conditional import ConditionalDETR
from extras.deformable import Deformable
from extras.denoising import DenoisingDETR
from extras.dense import Dense
from extras.detr import DETR
from extras.masks import MaskDETR
from extras.sam import SAMDETR
from extras.segmenter import Segmenter
from extras.smca import SMCA
from extras.timm_backbone import TimmDETR
from extras.vit import ViT, ViTDETR
from tests.helpers import (
    CPU_FLAGS,
    TINY_CONFIG,
    TINY_FLAGS,
    get_cli_error,
    make_random_targets,
    run_cli,
)

WITHOUT_ANCHOR_BOXES = [DETR, ConditionalDETR, AnchorDETR, Dense]
CUSTOM_CROSS_ATTENTION = [SMCA, Deformable, SAMDETR]
VARIANTS = [*WITHOUT_ANCHOR_BOXES, *CUSTOM_CROSS_ATTENTION, DenoisingDETR, ViTDETR, MaskDETR]
DETECTORS = [*VARIANTS, TimmDETR]
REJECTED_BY = {
    "--preset=paper": [],
    "--preset=small": [],
    "--preset=quick": [],
    "--proposals": [*WITHOUT_ANCHOR_BOXES, DenoisingDETR, MaskDETR],
    "--sides": [*WITHOUT_ANCHOR_BOXES, *CUSTOM_CROSS_ATTENTION, MaskDETR],
    "--backbone=detr": [Deformable, ViTDETR, MaskDETR],
}
REJECTED = [(flag, model_class) for flag in REJECTED_BY for model_class in REJECTED_BY[flag]]
ACCEPTED = [
    (flag, model_class)
    for flag in REJECTED_BY
    for model_class in [DABDETR, *VARIANTS]
    if model_class not in REJECTED_BY[flag]
]


def prepare_one_step_run(model_class):
    """Write a dataset of one batch, and return the flags of a tiny run on it."""
    draw_shapes(Path("data"), 2, 1)
    flags = [*TINY_FLAGS, "--coco=data", "--epochs=1", "--size=32", "--out=run"]
    if model_class in (ViTDETR, Segmenter):
        return [flag for flag in flags if not flag.startswith(("--backbone", "--stages"))]
    return flags


def make_model(model_class):
    if model_class is TimmDETR:
        pytest.importorskip("timm")
    supported = {name: values[0] for name, values in model_class.limits.items()}
    return model_class(Config(3, **TINY_CONFIG | supported))


# ---- On every device ----


@pytest.mark.parametrize("model_class", [*DETECTORS, Segmenter])
@pytest.mark.parametrize("box_counts", [[2, 0], [0, 0]])
def test_every_trainable_parameter_gets_a_finite_gradient(model_class, box_counts, device):
    model = make_model(model_class).to(device)
    targets = make_random_targets(box_counts, device)
    for target in targets:
        target["masks"] = torch.rand(len(target["labels"]), 64, 64, device=device) > 0.5
        target["ignored"] = torch.zeros(64, 64, dtype=torch.bool, device=device)
    valid = torch.ones(2, 64, 64, dtype=torch.bool, device=device)
    valid[1, :, 48:] = False

    output = model(torch.randn(2, 3, 64, 64, device=device), valid, targets)
    sum(model.loss(output, targets).values()).backward()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert all(parameter.grad.isfinite().all() for parameter in trainable)


@pytest.mark.parametrize("model_class", [*DETECTORS, Segmenter])
def test_the_trainer_takes_a_step(model_class, device):
    if model_class is TimmDETR:
        pytest.importorskip("timm")
    precision = "bf16" if device == "cuda" else "fp32"  # many CPUs only emulate bf16, slowly
    flags = [f"--device={device}", f"--precision={precision}"]
    run_cli(*prepare_one_step_run(model_class), *flags, kind=model_class)
    [record] = read_log("run")
    assert record["step"] == 1 and 0 < record["loss"] < torch.inf


@pytest.mark.parametrize("model_class", CUSTOM_CROSS_ATTENTION)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_custom_cross_attention_trains_in_half_precision(model_class, precision, device):
    flags = [f"--device={device}", f"--precision={precision}", "--proposals", "--size=16"]
    run_cli(*prepare_one_step_run(model_class), *flags, kind=model_class)
    assert 0 < read_log("run")[0]["loss"] < torch.inf


@pytest.mark.parametrize("model_class", DETECTORS)
def test_detect_returns_one_box_for_each_query(model_class, shapes, device):
    model = make_model(model_class)
    [on_cpu] = detect(model, [shapes / "val/0.png"], threshold=0)
    [detections] = detect(model.to(device), [shapes / "val/0.png"], threshold=0)
    boxes = detections["boxes"]
    assert boxes.shape == (6, 4) and (boxes[:, 2:] > boxes[:, :2]).all()
    assert detections["scores"][0] > 0
    torch.testing.assert_close(detections["scores"], on_cpu["scores"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_class", [MaskDETR, Segmenter])
def test_segment_returns_masks_at_the_input_resolution(model_class, shapes, device):
    segments = segment(make_model(model_class).to(device), shapes / "val/0.png", threshold=0)
    assert segments["masks"].shape == (len(segments["labels"]), 48, 48)
    assert segments["masks"].any()


# ---- The loss ----


@pytest.mark.parametrize("model_class", [DETR, ConditionalDETR, Dense, DenoisingDETR])
def test_a_custom_loss_is_equal_for_padded_and_listed_targets(model_class):
    model = make_model(model_class)
    targets = make_random_targets([3, 1])
    output = model(torch.randn(2, 3, 48, 48), None, targets)
    expected = model.loss(output, targets, num_boxes=4, num_images=2)
    torch.testing.assert_close(model.loss(output._replace(), pad_targets(targets)), expected)


@pytest.mark.parametrize("model_class", [DETR, Dense])
def test_a_custom_loss_rejects_a_label_equal_to_num_classes(model_class):
    model = make_model(model_class)
    targets = make_random_targets([1])
    targets[0]["labels"][0] = 3
    with pytest.raises(InputError, match=r"labels must be in 0\.\.2, got 3"):
        model.loss(model(torch.randn(1, 3, 48, 48), None, targets), targets)


# ---- Flags and commands ----


@pytest.mark.parametrize(("flag", "model_class"), REJECTED)
def test_an_unsupported_flag_is_rejected(flag, model_class):
    error = get_cli_error(*prepare_one_step_run(model_class), flag, kind=model_class)
    assert f"{model_class.__name__} cannot build {flag.replace('=', ' ')}" in error


@pytest.mark.parametrize(("flag", "model_class"), ACCEPTED)
def test_a_supported_flag_builds_the_model_in_settings_json(flag, model_class, monkeypatch):
    small_detr_config = partial(Config, backbone="resnet18", encoder_layers=1)
    monkeypatch.setattr(dab_quick, "Config", small_detr_config)  # for DETRFeatures
    run_cli(*prepare_one_step_run(model_class), flag, kind=model_class)

    settings = json.loads(Path("run/settings.json").read_text())
    name, _, value = flag.removeprefix("--").partition("=")
    if flag == "--preset=quick" and model_class not in (DABDETR, ViTDETR):
        value = "small"
    assert settings[name] == (value or True)

    model = load("run", model_class)
    module_types = {type(module) for module in model.modules()}
    assert settings["sides"] == (dab_quick.SideAttention in module_types)
    assert settings["proposals"] == (dab_quick.ProposalHead in module_types)
    assert (settings["backbone"] == "detr") == (dab_quick.DETRFeatures in module_types)
    assert (settings["backbone"] == "dinov2") == (ViT in module_types)
    assert settings["backbone"] == model.backbone_name
    if isinstance(model.decoder, Decoder):
        assert settings["modulate"] == bool(model.decoder.size_head)


@pytest.mark.parametrize("model_class", [ConditionalDETR, AnchorDETR, Dense])
def test_a_run_can_be_resumed_evaluated_and_used_to_predict(model_class, shapes):
    run = partial(run_cli, kind=model_class)
    run(*TINY_FLAGS, "--coco", shapes, "--epochs=1", "--batch-size=8", "--out=run")
    run("--resume=run", "--epochs=2")
    run("--eval", "--weights=run", "--coco", shapes, *CPU_FLAGS, "--out=evaluation")
    run("--predict", shapes / "val/0.png", "--weights=run", "--threshold=0", "--out=predictions")

    log = read_log("run")
    assert len(log) == 2
    assert read_log("evaluation")[0]["ap"] == max(record["ap"] for record in log)
    assert json.loads(Path("predictions/detections.json").read_text())
