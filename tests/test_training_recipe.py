"""train.py's augmentation and schedule, and the arguments and flags for experiments."""

import json
import math
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import train
from dab_detr import Config, load, xyxy
from dab_tools.data.batches import get_padded_shape, load_batch
from dab_tools.data.records import Split
from dab_tools.data.transforms import get_eval_transform
from dab_tools.training.ema import ExponentialMovingAverage
from dab_tools.utils.output_directory import read_log
from tests.helpers import (
    CPU_FLAGS,
    ROOT,
    TINY_FLAGS,
    assert_same_run,
    get_cli_error,
    load_weights,
    make_record,
    make_tiny_model,
    requires_posix,
    run_cli,
)
from train import Settings

# ---- Augmentation ----


def make_box_record(name, size):
    """Write a black image with one white box, and return its record, which also has a crowd."""
    x0, y0, x1, y1 = box = [round(n) for n in np.multiply([0.1, 0.3, 0.5, 0.7], size * 2)]
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle([x0, y0, x1 - 1, y1 - 1], "white")
    image.save(name)
    return make_record([box, [0, 0, 50, 50]], crowds=[False, True], path=name, size=size)


def assert_box_covers_white_pixels(sample):
    is_white = sample.pixels[0, 0] > 127
    expected = masks_to_boxes(is_white[None]) + torch.tensor([0, 0, 1, 1])
    actual = xyxy(sample.target["boxes"]) * torch.tensor(is_white.shape[::-1] * 2)
    torch.testing.assert_close(actual, expected, atol=1.5, rtol=0)


@pytest.mark.parametrize("name, size", [("small.png", (90, 150)), ("large.jpg", (1601, 1203))])
@pytest.mark.parametrize("proposals, window", [(False, 0), (True, 0), (True, 96)])
def test_boxes_follow_the_pixels(name, size, proposals, window):
    record = make_box_record(name, size)
    config = Config(size=128, proposals=proposals)
    for seed in range(20):
        params = train.sample_transform(
            record, config, Settings(window=window), random.Random(seed)
        )
        [sample] = load_batch([params]).samples
        white_count = (sample.pixels[0, 0] > 127).sum()
        assert sample.pixels.shape[2:] == params.shape
        if window and not len(sample.target["boxes"]):  # under a quarter of the box is visible
            zoom = math.prod(params.shape) / math.prod(params.crop_xywh[2:])
            assert white_count / (zoom * record.areas[0]) < 0.27
        elif white_count:
            assert_box_covers_white_pixels(sample)


def test_epoch_has_the_papers_augmentation_and_little_padding():
    sizes = [(640, 480), (640, 427), (480, 640), (500, 375), (612, 612), (640, 200)]
    data = Split([make_record(id=i, size=sizes[i % 6]) for i in range(12_003)], [])
    batches, repeated, next_epoch = (
        train.make_epoch_batches(data, Config(), Settings(), epoch) for epoch in (0, 0, 1)
    )
    all_params = [params for batch in batches for params in batch]

    assert sorted(params.record.id for params in all_params) == list(range(12_003))
    assert np.mean([params.flip for params in all_params]) == pytest.approx(0.5, abs=0.02)
    is_cropped = [params.crop_xywh[2:] != params.record.size for params in all_params]
    assert np.mean(is_cropped) == pytest.approx(0.5, abs=0.02)
    assert max(max(params.shape) for params in all_params) == 1333
    sides = Counter(min(params.shape) for params in all_params if params.record.size != (640, 200))
    assert all(abs(sides[side] / sides.total() - 1 / 11) < 0.012 for side in range(480, 801, 32))

    assert abs(np.corrcoef(range(len(batches)), [min(b[0].shape) for b in batches])[0, 1]) < 0.12
    orders = [
        [(p.record.id, p.shape) for p in epoch[0]] for epoch in (batches, repeated, next_epoch)
    ]
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize(
    "changes, padding_range, uniform_range",
    [
        ({}, (1.1, 1.3), (0, 0.1)),
        ({"grouping": "none"}, (1.9, 2.3), (0, 0.02)),
        ({"grouping": "shape"}, (1, 1.1), (0.5, 1)),
    ],
)
def test_only_grouping_by_shape_separates_crops(changes, padding_range, uniform_range):
    sizes = [(640, 480), (640, 427), (480, 640), (500, 375), (612, 612)]
    data = Split([make_record(size=size) for size in sizes] * 1600, [])
    batches = train.make_epoch_batches(data, Config(), Settings(**changes), 0)

    padded = sum(len(b) * math.prod(get_padded_shape([p.shape for p in b])) for b in batches)
    pixel_count = sum(math.prod(params.shape) for batch in batches for params in batch)
    assert padding_range[0] <= padded / pixel_count <= padding_range[1]
    crop_counts = [sum(p.crop_xywh[2:] != p.record.size for p in batch) for batch in batches]
    uniform_fraction = np.mean([count <= 2 or count >= 14 for count in crop_counts])
    assert uniform_range[0] <= uniform_fraction <= uniform_range[1]


@pytest.mark.parametrize(
    "changes, expected", [({}, 4), ({"mirror_for": 0.5}, 2), ({"mirror": False}, 0)]
)
def test_flipping_ends_after_mirror_for(changes, expected):
    data = Split([make_record()] * 40, [])
    for epoch in range(4):
        batches = train.make_epoch_batches(data, Config(), Settings(epochs=4, **changes), epoch)
        assert any(params.flip for batch in batches for params in batch) == (epoch < expected)


def test_learning_rate_drops_after_40_epochs():
    rates = [train.get_learning_rate(Settings(), epoch / 50) for epoch in (0.01, 39.99, 40.01)]
    assert rates == pytest.approx([1e-4, 1e-4, 1e-5])


# ---- transform= and --color-jitter ----


@pytest.mark.parametrize(
    "transform",
    [
        v2.RandomVerticalFlip(p=1),
        v2.RandomZoomOut(p=1),
        v2.Compose([v2.RandomCrop(70), v2.SanitizeBoundingBoxes()]),
        v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.ConvertBoundingBoxFormat("XYWH")]),
        v2.Compose([v2.ToPILImage(), v2.Grayscale()]),
    ],
    ids=["flip", "zoom out", "crop", "float and XYWH", "PIL grayscale"],
)
def test_boxes_follow_a_transform(transform):
    params = get_eval_transform(make_box_record("image.png", (90, 80)), Config(size=80))
    for seed in range(5):
        [sample] = load_batch([params], transform, seed).samples
        assert_box_covers_white_pixels(sample)


def test_box_that_a_transform_removes_is_not_a_target():
    params = get_eval_transform(make_box_record("image.png", (80, 80)), Config(size=80))
    batch = load_batch([params], v2.RandomAffine(0, scale=(40, 40), center=[79, 79]))
    assert batch.tensors.counts.tolist() == [0]


def test_transform_depends_on_its_seed_and_not_on_the_global_generator():
    params = get_eval_transform(make_box_record("image.png", (40, 40)), Config(size=40))
    transform = v2.Compose([v2.RandomPhotometricDistort(), v2.RandomIoUCrop(), v2.GaussianNoise()])
    state = torch.get_rng_state()
    first, same, other = (load_batch([params], transform, s).samples[0].pixels for s in (1, 1, 2))
    assert torch.equal(first, same) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_normalizing_transform_is_rejected(shapes):
    transform = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])])
    assert "do not normalize" in get_cli_error(*TINY_FLAGS, "--coco", shapes, transform=transform)


def test_labels_image_shows_the_transform(shapes):
    def fill_white(image, target):
        return image.fill_(255), target

    run_cli(*TINY_FLAGS, "--coco", shapes, "--epochs=1", "--out=run", transform=fill_white)
    assert np.median(Image.open("run/labels.jpg")) > 250


def test_jitter_and_ema_are_reproducible_across_workers_and_resuming(shapes, finished_run):
    flags = [*TINY_FLAGS, "--coco", shapes, "--epochs=3", "--color-jitter=0.4", "--ema=0.9"]
    run_cli(*flags, "--out=whole")
    run_cli(*flags, "--out=parts", "--workers=3", on_epoch_end=lambda _: True)
    run_cli("--resume=parts")

    assert_same_run("whole", "parts")
    whole, parts = (torch.load(f"{run}/last.pt", weights_only=True) for run in ("whole", "parts"))
    torch.testing.assert_close(whole["ema"], parts["ema"], rtol=0, atol=0)
    assert read_log("whole")[0]["loss"] != read_log(finished_run)[0]["loss"]


# ---- --ema and on_epoch_end= ----


def test_ema_ramps_up_to_its_decay():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    ema = ExponentialMovingAverage(model, 0.5)
    torch.nn.init.ones_(model.weight)
    ema.update(step=0)
    ema.update(step=100)
    with ema.apply_to_model():
        assert model.weight.item() == pytest.approx(1 - 0.1 * 0.5)
    assert model.weight.item() == 1


def test_evaluation_and_best_checkpoint_use_the_ema(shapes, device):
    flags = ["--coco", shapes, f"--device={device}"]
    run_cli(*TINY_FLAGS, *flags, "--epochs=1", "--ema=0.9", "--out=run")
    last = torch.load("run/last.pt", weights_only=True)
    torch.testing.assert_close(load_weights("run", "best.pt"), last["weights"] | last["ema"])
    assert not torch.equal(*(last[key]["decoder.norm.bias"] for key in ("weights", "ema")))

    run_cli(*CPU_FLAGS, *flags, "--eval", "--weights=run", "--out=evaluation")
    assert Path("evaluation/results.json").read_text() == Path("run/results.json").read_text()


@pytest.mark.plots
def test_callback_ends_the_run_with_all_its_files(shapes, finished_run):
    epochs = []

    def stop_at_epoch_2(record):
        epochs.append(record["epoch"])
        return record["epoch"] == 2

    flags = [*TINY_FLAGS, "--coco", shapes, "--epochs=3", "--out=run"]
    record = run_cli(*flags, on_epoch_end=stop_at_epoch_2)
    assert epochs == [1, 2] and json.loads(json.dumps(record)) == read_log("run")[-1]
    assert record.keys() == read_log(finished_run)[-1].keys()
    assert sorted(os.listdir("run")) == sorted(os.listdir(finished_run))


# ---- Precision and torchrun ----


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_trains_and_keeps_fixed_centers(shapes, precision, device):
    flags = [f"--coco={shapes}", f"--precision={precision}", f"--device={device}", "--fixed-xy"]
    run_cli(*TINY_FLAGS, *flags, "--epochs=3", "--size=16", "--out=run")
    torch.manual_seed(0)
    before = make_tiny_model(fixed_xy=True, anchored=True)
    after = load("run/last.pt")
    assert torch.equal(before.centres, after.centres) and not torch.equal(before.sizes, after.sizes)


def run_two_processes(script, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    interface = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": interface,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    subprocess.run([*launcher, script, *flags], check=True, env=environment, timeout=300)


@requires_posix
def test_two_processes_train_stop_and_evaluate_as_one(shapes):
    """Thirteen images in batches of four leave one process with no image in the last batch."""
    flags = [*TINY_FLAGS, f"--coco={shapes}", "--epochs=1", "--micro-batch=1", "--preset=paper"]
    flags += ["--batch-size=4", "--proposals", "--sides"]
    run_cli(*flags, "--out=one")
    # Rank 1 alone gets a signal in step 1, and reads its results as late as possible.
    Path("script.py").write_text(
        """
import os, signal, torch, train
from contextlib import nullcontext, suppress
from dab_tools import cli
from dab_tools.training.runner import PendingStep

torch.distributed.init_process_group("gloo")
cli.init_distributed = lambda device: nullcontext()
get_learning_rate = train.get_learning_rate
if os.environ["RANK"] == "1":
    PendingStep.is_ready = lambda self: False
    train.get_learning_rate = lambda *a: signal.raise_signal(15) or get_learning_rate(*a)
with suppress(SystemExit):
    train.main()
torch.distributed.barrier()
assert torch.load("two/last.pt", weights_only=True)["step"] == 3
train.get_learning_rate = get_learning_rate
train.main(["--resume=two"])
"""
    )
    run_two_processes("script.py", *flags, "--out=two")

    [one], [two] = read_log("one"), read_log("two")
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-4)
    torch.testing.assert_close(load_weights("two"), load_weights("one"), atol=1e-4, rtol=0)
    counts = Counter(row["image_id"] for row in json.loads(Path("two/results.json").read_text()))
    assert counts == dict.fromkeys(range(5), 18)
