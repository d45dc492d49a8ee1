"""Saving, loading and fine-tuning. Models of the Hub are read from an offline cache."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file

from dab_detr import DABDETR, Config, InputError, load, save
from dab_quick import Quick
from dab_tools.utils.output_directory import read_log
from tests.helpers import (
    CPU_FLAGS,
    TINY_CONFIG,
    TINY_FLAGS,
    create_hub_snapshot,
    edit_json,
    get_cli_error,
    load_weights,
    make_tiny_model,
    run_cli,
)


@pytest.fixture
def imagenet():
    resnet = torchvision.models.resnet18().eval()
    for norm in (m for m in resnet.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.3, 1)
    save_file(
        resnet.state_dict(), create_hub_snapshot("timm/resnet18.tv_in1k") / "model.safetensors"
    )
    return resnet


def get_frozen_modules(model):
    return {".".join(n.split(".")[:2]) for n, p in model.named_parameters() if not p.requires_grad}


def test_folded_backbone_equals_one_with_batch_norm(imagenet, device):
    model = make_tiny_model(stages=4).load_imagenet().to(device)
    images = torch.randn(2, 3, 64, 64, device=device)
    expected = torch.nn.Sequential(*list(imagenet.to(device).children())[:-2])(images)
    assert (model.backbone(images) - expected).norm() < 1e-4 * expected.norm()


def test_checkpoint_records_that_only_pretrained_layers_are_frozen(imagenet):
    save(make_tiny_model(imagenet=True), "random.pt")
    save(make_tiny_model().load_imagenet(), "pretrained.pt")
    assert get_frozen_modules(load("random.pt")) == set()
    assert get_frozen_modules(load("pretrained.pt")) == {"backbone.conv1", "backbone.layer1"}


def test_model_without_class_names_loads_and_predicts(shapes):
    model = make_tiny_model(proposals=True, sides=True)
    save(model, "new/model.pt")
    torch.testing.assert_close(load("new/model.pt").state_dict(), model.state_dict())
    run_cli(
        *CPU_FLAGS,
        "--weights=new/model.pt",
        "--predict",
        shapes / "val/0.png",
        "--out=predictions",
        "--threshold=0",
    )
    assert re.search('"class": "[012]"', Path("predictions/detections.json").read_text())
    assert "config.classes is empty" in get_cli_error(
        *CPU_FLAGS, "--weights=new/model.pt", "--eval", "--coco", shapes
    )


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("timm")
    torch.manual_seed(0)
    sizes = dict(encoder_layers=1, decoder_layers=2, num_queries=5, num_patterns=2, num_labels=3)
    config = transformers.DabDetrConfig(backbone="resnet18", init_std=0.05, **sizes)
    baseline = transformers.DabDetrForObjectDetection(config)
    torch.nn.init.normal_(baseline.bbox_predictor.layers[-1].weight, std=0.05)
    directory = tmp_path_factory.mktemp("baseline")
    baseline.save_pretrained(directory)
    return baseline.eval(), directory


def test_outputs_equal_transformers(published, device):
    baseline, directory = published
    images = torch.randn(2, 3, 96, 128, device=device)
    valid = torch.ones(2, 96, 128, dtype=torch.bool, device=device)
    valid[1, 60:] = False
    valid[1, :, 90:] = False
    ours = load(directory).to(device)(images, valid)
    theirs = baseline.to(device)(images, valid.long())
    torch.testing.assert_close(ours.logits[-1], theirs.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.boxes[-1], theirs.pred_boxes, atol=1e-4, rtol=1e-4)


def test_loading_from_the_hub_is_strict(published):
    directory = shutil.copytree(published[1], create_hub_snapshot("some/model"), dirs_exist_ok=True)
    assert load("some/model").config.patterns == 2

    tensors = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
    for broken, expected in [
        ({"unexpected": torch.ones(1)}, "unexpected"),
        ({"class_embed.bias": None}, "bias"),
    ]:
        kept = {key: value for key, value in (tensors | broken).items() if value is not None}
        save_file(kept, directory / "model.safetensors")
        with pytest.raises(InputError, match=expected):
            load(directory)
    edit_json(directory / "config.json", lambda config: config.update(keep_query_pos=True))
    with pytest.raises(InputError, match="keep_query_pos"):
        load(directory)
    edit_json(directory / "config.json", lambda config: config.update(model_type="detr"))
    assert "extras/detr.py" in get_cli_error("--weights=some/model", "--predict=.")


def test_published_weights_can_be_fine_tuned(published, shapes):
    run_cli(
        *CPU_FLAGS,
        "--weights",
        published[1],
        "--coco",
        shapes,
        "--size=32",
        "--epochs=1",
        "--out=run",
    )
    model = load("run")
    assert model.config.patterns == 2 and not model.config.proposals
    assert get_frozen_modules(model) == {"backbone.conv1", "backbone.layer1"}


def test_unavailable_or_damaged_pretrained_weights_are_named(shapes):
    flags = [*CPU_FLAGS, "--coco", shapes, "--backbone=resnet18"]
    assert re.search("resnet18.tv_in1k.*model.safetensors failed", get_cli_error(*flags))
    (create_hub_snapshot("timm/resnet18.tv_in1k") / "model.safetensors").write_text("truncated")
    assert re.search("Cannot read .*model.safetensors", get_cli_error(*flags))


def test_checkpoint_with_fewer_names_than_classes_loads():
    model = make_tiny_model()
    model.config.classes = ("a", "b")
    save(model, "model.pt")
    assert load("model.pt").config.classes == ("a", "b", "2")


@pytest.mark.parametrize("source", ["runs/mien", "models/mien", "mien"])
def test_mistyped_path_is_not_treated_as_a_hub_id(source):
    Path("models").mkdir()
    assert f"{source} is missing" in get_cli_error("--predict=.", "--weights", source)


def test_foreign_and_future_checkpoints_are_rejected(finished_run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    future = torch.load(finished_run / "best.pt", weights_only=True) | {"version": 99}
    for content, expected in [(Payload(), "bad.pt"), (future, "99")]:
        torch.save(content, "bad.pt")
        with pytest.raises(InputError, match=expected):
            load("bad.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoint_of_each_released_version_loads(version):
    """Its tensor names and config keys are written out, so that a rename cannot pass unnoticed."""
    config = dict(num_classes=1, classes=("a",), size=48, backbone="resnet18", stages=1, dc5=False)
    config |= dict(imagenet=False, width=4, heads=1, feedforward=4, encoder_layers=1, anchors=2)
    config |= dict(decoder_layers=2, patterns=1, temperature=20.0, points=False, update=True)
    config |= dict(modulate=True, fixed_xy=False, anchored=False, iou_aware=False)
    convs = ["conv1", *(f"layer1.{block}.conv{i}" for block in (0, 1) for i in (1, 2))]
    names = [f"backbone.{conv}.{part}" for conv in convs for part in ("weight", "scale", "shift")]
    common = "out norm query_content key_content key_pos value"
    blocks = {
        "encoder": "input_projection query_scale.0 query_scale.2",
        "encoder.layers.0.self_attn": "out norm q k v",
        "decoder": "position_head.0 position_head.2 query_scale.0 query_scale.2 size_head.0 "
        "size_head.2 norm class_head box_head.0 box_head.2 box_head.4",
        "decoder.layers.0.cross_attn": f"{common} query_pos_sine query_pos",
        "decoder.layers.1.cross_attn": f"{common} query_pos_sine",
    } | {f"decoder.layers.{i}.self_attn": f"{common} query_pos" for i in (0, 1)}
    header = {"version": version}
    if version == 1:
        names += ["centres", "sizes", "patterns.weight"]
    else:
        header |= {"kind": "DABDETR", "frozen": []}
        config |= dict(patterns=0, proposals=True, sides=True, one_to_many=True)
        blocks["proposer"] = "class_head distance_head.0 distance_head.2"
        blocks["decoder.layers"] = "0.cross_attn.readout 1.cross_attn.readout"

    for layer in ("encoder.layers.0", "decoder.layers.0", "decoder.layers.1"):
        blocks[f"{layer}.feedforward"] = "fc1 fc2 norm"
        names.append(f"{layer}.feedforward.activation.weight")
    for block, parts in blocks.items():
        names += [f"{block}.{part}.{end}" for part in parts.split() for end in ("weight", "bias")]
    initial = Quick(Config(**config)).state_dict()
    torch.save(dict(header, config=config, weights={n: initial[n] for n in names}), "old.pt")
    torch.testing.assert_close(load("old.pt").state_dict(), initial)


class Variant(DABDETR):
    """Its tensors are the plain model's."""


def test_checkpoint_is_rejected_by_another_model_class(shapes, finished_run):
    save(Variant(Config(**TINY_CONFIG)), "variant.pt")
    with pytest.raises(InputError, match="Variant"):
        load("variant.pt")
    assert "Variant" in get_cli_error("--weights=variant.pt", "--coco", shapes)
    assert "holds a Quick" in get_cli_error(
        "--eval", "--weights", finished_run, "--coco", shapes, kind=Variant
    )

    run_cli(
        *CPU_FLAGS,
        "--weights",
        finished_run,
        "--coco",
        shapes,
        "--epochs=1",
        "--out=run",
        kind=Variant,
    )
    assert isinstance(load("run", Variant), Variant)


def test_fine_tuning_keeps_class_rows_by_name(finished_run, dataset_copy):
    def rename(data):
        data["categories"][0]["name"] = "oval"
        data["categories"].reverse()

    for name in ("train.json", "val.json"):
        edit_json(dataset_copy / name, rename)
    flags = [
        *CPU_FLAGS,
        f"--coco={dataset_copy}",
        f"--weights={finished_run}/last.pt",
        "--epochs=1",
        "--lr=0",
    ]
    run_cli(*flags, "--out=tuned")

    old, new = load_weights(finished_run), load_weights("tuned")
    assert load("tuned/last.pt").config.classes == ("triangle", "rectangle", "oval")
    for head in ("decoder.class_head.weight", "proposer.class_head.weight"):
        assert (
            torch.equal(new[head][:2], old[head][[2, 1]]) and (new[head][2] != old[head][0]).all()
        )
    assert torch.equal(new["decoder.norm.weight"], old["decoder.norm.weight"])
    assert read_log("tuned")[0]["step"] == 4
    assert "--width" in get_cli_error(*flags, "--width=64")


def test_fine_tuning_finds_class_rows_in_any_tensor(dataset_copy):
    class PrototypeDETR(DABDETR):
        def __init__(self, config):
            super().__init__(config)
            self.prototypes = torch.nn.Parameter(torch.randn(config.num_classes, 2))
            self.class_token = torch.nn.Parameter(torch.randn(3, 2))

    run_cli(*TINY_FLAGS, "--coco", dataset_copy, "--epochs=1", "--out=first", kind=PrototypeDETR)
    edit_json(dataset_copy / "train.json", lambda data: data["categories"].reverse())
    run_cli(
        *CPU_FLAGS,
        "--coco",
        dataset_copy,
        "--epochs=1",
        "--weights=first",
        "--out=second",
        kind=PrototypeDETR,
    )
    first, second = load_weights("first"), load_weights("second")
    assert torch.equal(second["prototypes"], first["prototypes"].flip(0))
    assert torch.equal(second["class_token"], first["class_token"])


def test_variant_inherits_from_quick_if_its_config_requires_that(shapes):
    run_cli(*TINY_FLAGS, "--coco", shapes, "--epochs=1", "--proposals", "--out=run", kind=Variant)
    model = load("run", Variant)
    assert isinstance(model, Variant) and isinstance(model, Quick) and model.config.sides


def test_quick_run_loads_as_quick_and_names_the_missing_file(finished_run, monkeypatch):
    assert type(load(finished_run)) is type(load(finished_run, Quick)) is Quick
    monkeypatch.setitem(sys.modules, "dab_quick", None)
    with pytest.raises(InputError, match="dab_quick.py"):
        load(finished_run)
