"""What a run starts with: its splits, its frozen parameters and its output directory."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from dab_detr import DABDETR, save
from dab_tools.cli import run_command
from dab_tools.data.shapes import draw_shapes
from dab_tools.hooks import Hooks, WithHooks
from tests.helpers import TINY_FLAGS, get_cli_error, make_tiny_model
from train import Settings


def prepare_run(*argv, model_class=DABDETR):
    """Return the TrainingSetup of a command, without training."""
    argv = [str(argument) for argument in argv]
    return run_command(argv, None, model_class, Settings, lambda setup: setup)


def get_frozen_names(model):
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def get_backbone_names(model):
    return {name for name, _ in model.backbone.named_parameters("backbone")}


def test_the_test_split_is_not_used_for_validation():
    draw_shapes(Path("data"), train=4, val=5)
    content = json.loads(Path("data/val.json").read_text())
    Path("data/test").mkdir()
    for split, image_ids in (("val", {0, 1}), ("test", {2, 3, 4})):
        images = [image for image in content["images"] if image["id"] in image_ids]
        annotations = [each for each in content["annotations"] if each["image_id"] in image_ids]
        subset = content | {"images": images, "annotations": annotations}
        Path(f"data/{split}.json").write_text(json.dumps(subset))
        for image in images:
            Path("data/val", image["file_name"]).rename(Path("data", split, image["file_name"]))

    setup = prepare_run(*TINY_FLAGS, "--data=data", "--split=test")
    assert [len(setup.train_set), len(setup.val_set), len(setup.test_set)] == [4, 2, 3]
    assert prepare_run(*TINY_FLAGS, "--data=data").test_set is None


def test_a_test_split_that_consists_of_validation_images_is_rejected(shapes):
    error = get_cli_error(*TINY_FLAGS, "--data", shapes, "--split=test", "--val-json=val.json")
    assert "5 of the 5 test images are training or validation images" in error


def test_a_backbone_share_of_zero_freezes_the_backbone(shapes):
    model = prepare_run(*TINY_FLAGS, "--data", shapes, "--backbone-share=0").model
    assert get_frozen_names(model) == get_backbone_names(model)


def test_a_backbone_share_of_zero_freezes_the_backbone_on_resume(finished_run):
    path = shutil.copytree(finished_run, Path("run")) / "last.pt"
    content = torch.load(path, weights_only=True)
    content["settings"]["backbone_share"] = 0.0
    torch.save(content, path)
    model = prepare_run("--resume=run").model
    assert get_frozen_names(model) == get_backbone_names(model)


def test_fine_tuning_does_not_inherit_a_backbone_share_of_zero(shapes):
    model = make_tiny_model()
    model.backbone.requires_grad_(False)
    save(model, "frozen.pt")
    assert not get_frozen_names(
        prepare_run(*TINY_FLAGS, "--data", shapes, "--weights=frozen.pt").model
    )


def test_the_dataset_report_is_written_and_is_replaced_on_resume(finished_run):
    path = shutil.copytree(finished_run, Path("run")) / "dataset.json"
    report = json.loads(path.read_text())
    path.write_text(json.dumps(dict.fromkeys(report)))
    setup = prepare_run("--resume=run")
    assert report == json.loads(path.read_text()) == json.loads(json.dumps(setup.train_set.report))


def test_resuming_does_not_replace_labels_named_dataset_json(finished_run, shapes):
    path = shutil.copytree(finished_run, Path("run")) / "dataset.json"
    shutil.copy(shapes / "val.json", path)
    assert "is not a dataset report" in get_cli_error("--resume=run")
    assert path.read_bytes() == (shapes / "val.json").read_bytes()


@pytest.mark.parametrize(
    "mode", [TINY_FLAGS, ["--eval", "--weights=model.pt"]], ids=["train", "eval"]
)
def test_a_variants_output_files_are_not_overwritten(shapes, mode):
    class Variant(WithHooks):
        hooks = Hooks()
        hooks.output_files = ("extra.png",)

    save(make_tiny_model(Variant), "model.pt")
    Path("out").mkdir()
    Path("out/extra.png").touch()
    with pytest.raises(SystemExit, match="extra.png exists"):
        prepare_run(*mode, "--data", shapes, "--out=out", model_class=Variant)


def test_the_demo_generates_a_dataset_and_uses_learned_anchors(monkeypatch):
    monkeypatch.setattr(draw_shapes, "__defaults__", (8, 2))
    setup = prepare_run("--demo", "--out=run")
    assert len(setup.train_set) == 8 and len(setup.model.centres) == 30
    assert Path(setup.settings.coco) == Path("run/shapes").absolute()


def test_more_boxes_than_queries_give_a_warning(shapes, capsys):
    prepare_run(*TINY_FLAGS, "--data", shapes, "--anchors=2")
    assert "an image has 4 boxes, but the model has 2 queries" in capsys.readouterr().out
