"""Small models, random boxes, and shortcuts for running the trainer."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import train
from dab_detr import DABDETR, Config, Output, built_for
from dab_tools.data.batches import collate, list_targets, load_batch, prepare_images
from dab_tools.data.records import Record
from dab_tools.data.transforms import get_eval_transform
from dab_tools.training.runner import StepRunner
from dab_tools.training.updater import Updater
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.output_directory import read_log

ROOT = Path(__file__).parent.parent
SIZES = dict(backbone="resnet18", stages=2, width=32, heads=2, feedforward=32, size=48)
SIZES |= dict(encoder_layers=1, decoder_layers=2, anchors=6)
TINY_CONFIG = SIZES | {"imagenet": False}
CPU_FLAGS = ["--device=cpu", "--precision=fp32"]
TINY_FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in SIZES.items()]
TINY_FLAGS += ["--no-imagenet", *CPU_FLAGS]
COARSE_QUICK_CONFIG = dict(anchored=True, iou_aware=True, proposals=True, one_to_many=True)
FINE_QUICK_CONFIG = COARSE_QUICK_CONFIG | {"sides": False, "fine": True}
COARSE_QUICK_CONFIG |= {"sides": True}
VARIANTS = [
    {},
    dict(points=True, modulate=False),
    dict(points=True, modulate=False, update=False, patterns=3, anchored=True),
    dict(update=False),
    dict(modulate=False),
    dict(patterns=2),
    dict(fixed_xy=True),
    dict(anchored=True, iou_aware=True, temperature=10000.0),
    dict(sides=True, one_to_many=True),
    COARSE_QUICK_CONFIG,
    FINE_QUICK_CONFIG,
]
requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_tiny_model(kind=DABDETR, **changes):
    """A small model in which no branch is disabled by a zero initialization."""
    num_classes = len(changes.get("classes", "abc"))
    config = Config(**{"num_classes": num_classes} | TINY_CONFIG | changes)
    model = built_for(kind, config)(config)
    torch.nn.init.normal_(model.decoder.box_head[-1].weight, std=0.1)
    return model


def make_updater(model, device="cpu", precision="fp32", micro_batch=0, **settings):
    device_config = DeviceConfig(device, precision, micro_batch=micro_batch)
    model = device_config.prepare(model)
    optimizers = train.make_optimizers(model, train.Settings(**settings), device_config.dtype)
    return Updater(model, optimizers, device_config)


def run_train_step(updater, batch, lr=1e-4):
    return StepRunner(train.train_step, updater, compile=False).run(batch, lr).wait()


def load_eval_batch(directory, config, count, **options):
    records = train.read_coco(directory)[0].records[:count]
    return load_batch([get_eval_transform(record, config) for record in records], **options)


def make_model_inputs(samples, device="cpu"):
    """Return the `images`, `valid` and `targets` that the trainer passes to a variant."""
    tensors = collate(samples).to(device)
    statistics = make_updater(make_tiny_model(), device).statistics
    images, valid = prepare_images(tensors.pixels, tensors.sizes, statistics)
    return images, valid, list_targets(samples, valid.shape[1:], device)


def make_random_boxes(*shape):
    return torch.cat([torch.rand(*shape, 2) / 2 + 0.25, torch.rand(*shape, 2) * 0.4 + 0.05], -1)


def make_random_targets(counts, device="cpu"):
    return [
        {"labels": torch.randint(3, (n,)).to(device), "boxes": make_random_boxes(n).to(device)}
        for n in counts
    ]


def make_random_output(layers, images, queries, device="cpu"):
    logits = torch.randn(layers, images, queries, 3)
    return Output(logits.to(device), make_random_boxes(layers, images, queries).to(device), None)


def make_record(boxes=(), labels=None, crowds=None, path="", size=(100, 100), id=0):
    boxes = np.array(boxes, dtype=float).reshape(-1, 4)
    labels = np.array(labels or [0] * len(boxes), dtype=int)
    crowds = np.array(crowds or [False] * len(boxes), dtype=bool)
    return Record(id, path, size, boxes, labels, (boxes[:, 2:] - boxes[:, :2]).prod(1), crowds)


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:200])


def run_cli(*argv, kind=DABDETR, **options):
    return train.main([str(argument) for argument in argv], kind, **options)


def get_cli_error(*argv, kind=DABDETR, **options):
    """Return the one-line message with which the command exits."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*argv, kind=kind, **options)
    message = exit_info.value.code
    assert isinstance(message, str) and "\n" not in message
    return message


def load_weights(directory, name="last.pt"):
    return torch.load(Path(directory, name), weights_only=True)["weights"]


def assert_same_run(first, second):
    def read_results(run):
        return [(record["step"], record["loss"], record["ap"]) for record in read_log(run)]

    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=0)
    assert read_results(first) == read_results(second) != []


def create_hub_snapshot(model_id):
    """Return an empty directory in the test's Hub cache, from which `model_id` is read."""
    repository = Path(os.environ["HF_HUB_CACHE"], "models--" + model_id.replace("/", "--"))
    commit = "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    return snapshot
