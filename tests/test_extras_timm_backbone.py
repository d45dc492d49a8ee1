"""extras/timm_backbone.py, offline and with random weights."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from dab_detr import InputError, load, normalise, save
from extras.timm_backbone import TimmBackbone, TimmConfig, TimmDETR
from tests.helpers import TINY_CONFIG, TINY_FLAGS, create_hub_snapshot, get_cli_error, run_cli

timm = pytest.importorskip("timm")


def make_backbone(name, stages=3, **changes):
    return TimmBackbone(TimmConfig(backbone=name, stages=stages, **changes))


@pytest.mark.parametrize(
    ("name", "stages", "expected_shape"),
    [
        ("test_resnet", 3, (192, 4, 7)),
        ("test_resnet", 4, (96, 2, 4)),
        ("test_vit", 3, (64, 4, 7)),
        ("test_vit", 4, (64, 4, 7)),
        ("swin_tiny_patch4_window7_224", 2, (192, 7, 13)),
    ],
)
def test_the_feature_map_is_channels_first_and_covers_the_image(name, stages, expected_shape):
    backbone = make_backbone(name, stages)
    assert backbone(torch.randn(2, 3, 50, 100)).shape == (2, *expected_shape)
    assert backbone.channels == expected_shape[0]


def test_images_are_normalized_with_the_models_statistics():
    backbone = make_backbone("test_vit")  # its mean and standard deviation are 0.5
    pixels = 255 * torch.rand(1, 3, 32, 48)
    [feature_map] = backbone.model(pixels / 127.5 - 1)
    expected = F.layer_norm(feature_map.movedim(1, -1), (64,)).movedim(-1, 1)
    torch.testing.assert_close(backbone(normalise(pixels)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("imagenet", [True, False])
def test_batch_norm_statistics_are_frozen_only_if_pretrained(imagenet):
    backbone = make_backbone("test_resnet", imagenet=imagenet)
    assert not backbone.model.bn1.running_mean.any()
    backbone(torch.randn(2, 3, 32, 32))
    backbone.eval().train()(torch.randn(2, 3, 32, 32))
    assert backbone.model.bn1.running_mean.any() != imagenet


def test_exactly_the_parameters_that_get_a_gradient_are_trainable():
    with torch.inference_mode():  # as a user may wrap `load`
        backbone = make_backbone("test_efficientnet")  # timm keeps its unused last stage
    backbone(torch.randn(2, 3, 32, 32)).sum().backward()
    states = {(p.requires_grad, p.grad is not None) for p in backbone.parameters()}
    assert states == {(True, True), (False, False)}


def test_pretrained_weights_are_downloaded_by_load_imagenet_but_not_by_load():
    published = timm.create_model("test_resnet").state_dict()
    save_file(published, create_hub_snapshot("timm/test_resnet.r160_in1k") / "model.safetensors")
    config = TimmConfig(
        **TINY_CONFIG | {"backbone": "timm/test_resnet.r160_in1k", "imagenet": True}
    )
    save(TimmDETR(config).load_imagenet(), "model.pt")

    shutil.rmtree("hub")
    model = load("model.pt", TimmDETR)
    assert torch.equal(model.backbone.model.conv1[0].weight, published["conv1.0.weight"])
    with pytest.raises(InputError, match="timm cannot load `backbone` test_resnet"):
        model.load_imagenet()


def test_a_run_uses_proposals_and_reports_the_backbones_name(shapes, capsys):
    flags = [*TINY_FLAGS, "--coco", shapes, "--epochs=1", "--backbone=test_convnext", "--out=run"]
    run_cli(*flags, kind=TimmDETR)
    settings = json.loads(Path("run/settings.json").read_text())
    assert settings["backbone"] == "test_convnext"
    assert settings["preset"] == "quick" and settings["proposals"]
    printed = capsys.readouterr().out
    assert "test_convnext" in printed and "resnet18" not in printed


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet19", "must be a name from timm.list_models(), got 'resnet19'"),
        ("local-dir:weights", "must be a name from timm.list_models()"),
        ("resnet18.unknown", "Invalid pretrained tag"),
        ("test_vit", "has no stride <= 8; increase --stages"),
        ("maxvit_pico_rw_256", "does not accept images of variable size"),
    ],
)
def test_an_unsupported_name_is_rejected(shapes, name, message):
    flags = [*TINY_FLAGS, "--coco", shapes, f"--backbone={name}"]
    assert message in get_cli_error(*flags, kind=TimmDETR)


def test_a_missing_timm_is_reported_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        make_backbone("resnet18")
