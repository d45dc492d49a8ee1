"""extras/minimal_train.py, as a student copies it."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from dab_detr import Config, Output, collate_fn, load
from extras import minimal_train
from extras.minimal_train import CocoDataset, make_resize, make_train_transform
from tests.helpers import ROOT, create_hub_snapshot

ANNOTATIONS = [  # image 7 has none
    dict(category_id=3, bbox=[20, 10, 60, 40]),  # the white rectangle
    dict(category_id=1, bbox=[150, 50, 90, 25]),  # crosses the right edge
    dict(category_id=1, bbox=[0, 0, 90, 90], iscrowd=1),
    dict(category_id=1, bbox=[30, 30, 0, 10]),
    dict(category_id=1, bbox=[30, 30, -5, 10]),
    dict(category_id=1, bbox=[210, 30, 10, 10]),  # outside the image
]


def write_dataset(annotations):
    root = Path("coco")
    (root / "annotations").mkdir(parents=True)
    image = Image.new("RGB", (200, 100))
    ImageDraw.Draw(image).rectangle([20, 10, 79, 49], "white")
    content = {
        "images": [dict(id=id, file_name="a.png", width=200, height=100) for id in (5, 7)],
        "categories": [dict(id=1, name="cat"), dict(id=3, name="dog")],
        "annotations": [
            dict(id=id, image_id=5, area=100, iscrowd=0) | annotation
            for id, annotation in enumerate(annotations, start=1)
        ],
    }
    for split in ("train2017", "val2017"):
        (root / split).mkdir()
        image.save(root / split / "a.png")
        (root / f"annotations/instances_{split}.json").write_text(json.dumps(content))
    return root


def test_script_trains_beside_the_model_file_alone():
    root = write_dataset(ANNOTATIONS)
    Path("project").mkdir()
    shutil.copy(ROOT / "dab_detr.py", "project")
    shutil.copy(ROOT / "extras/minimal_train.py", "project")
    pretrained = torchvision.models.resnet50(zero_init_residual=True).state_dict()
    save_file(pretrained, create_hub_snapshot("timm/resnet50.tv_in1k") / "model.safetensors")

    flags = [f"--coco={root.resolve()}", "--out=model.pt", "--epochs=1", "--size=32", "--workers=0"]
    command = [sys.executable, "minimal_train.py", *flags]
    env = os.environ | {"PYTHONPATH": ""}
    assert "epoch 1/1: AP" in subprocess.check_output(command, cwd="project", env=env, text=True)

    model = load("project/model.pt")
    assert model.config == Config(classes=("N/A", "cat", "N/A", "dog"), size=32)
    assert model.decoder.box_head[-1].weight.any()  # it is initialized to zero
    assert torch.equal(model.backbone.conv1.weight, pretrained["conv1.weight"])


def test_existing_checkpoint_is_not_overwritten(monkeypatch, capsys):
    Path("model.pt").touch()
    monkeypatch.setattr(sys, "argv", ["minimal_train.py", "--coco=coco", "--out=model.pt"])
    with pytest.raises(SystemExit):
        minimal_train.main()
    assert "model.pt already exists" in capsys.readouterr().err


def test_boxes_are_clipped_and_crowds_and_empty_boxes_are_dropped():
    dataset = CocoDataset(write_dataset(ANNOTATIONS), "val2017", make_resize(100, scale=1))
    _, _, [annotated, background] = collate_fn([dataset[0], dataset[1]])
    expected = torch.tensor([[0.25, 0.3, 0.3, 0.4], [0.875, 0.625, 0.25, 0.25]])
    torch.testing.assert_close(annotated["boxes"], expected)
    assert annotated["labels"].tolist() == [3, 1]
    assert background["boxes"].shape == (0, 4)


def test_augmentation_keeps_a_box_on_its_object():
    random.seed(0)
    dataset = CocoDataset(write_dataset(ANNOTATIONS[:1]), "train2017", make_train_transform(0.2))
    box_counts = set()
    for _ in range(40):
        image, target = dataset[0]
        box_counts.add(len(target["labels"]))
        visible_box = image.point(lambda value: 255 * (value > 127)).getbbox()
        if visible_box:
            assert target["boxes"][0].tolist() == pytest.approx(visible_box, abs=1)
    assert box_counts == {0, 1}  # some crops exclude the object


def test_exact_predictions_have_an_ap_of_one():
    class ExactModel(torch.nn.Module):
        def forward(self, images, valid):
            logits = torch.tensor([-9.0, -9, -9, 9]).view(1, 1, 1, 4)
            return Output(logits, torch.tensor([0.25, 0.3, 0.3, 0.4]).view(1, 1, 1, 4), None)

    dataset = CocoDataset(write_dataset(ANNOTATIONS[:1]), "val2017", make_resize(48, scale=1))
    assert minimal_train.evaluate(ExactModel(), dataset, workers=0) == pytest.approx(1)
