"""extras/figures.py, and a user's variant in each script."""

from pathlib import Path

import pytest
import torch
from PIL import Image

from dab_detr import load
from dab_tools.data.shapes import draw_shapes
from dab_tools.utils.output_directory import read_log
from extras import ablate, figures
from extras.model_classes import import_model_class
from tests.helpers import CPU_FLAGS, TINY_FLAGS, make_tiny_model, run_cli

VARIANT_SOURCE = """
from dataclasses import dataclass
from torch import nn
from dab_detr import DABDETR, Config

@dataclass
class MyConfig(Config):
    patch: int = 8

class Pool(nn.Module):
    def forward(self, content, positional_query, memory):
        return content + memory.tokens.mean(1, keepdim=True)

class Mine(DABDETR):
    config_class = MyConfig
    def make_backbone(self):
        return nn.Conv2d(3, 24, self.config.patch, self.config.patch), 24
    def make_cross_attention(self, first):
        return Pool()
    def loss(self, output, *rest):
        return super().loss(output, *rest) | {"mine": output.boxes.mean()}
"""


TRAIN_FLAGS = [*TINY_FLAGS, "--coco=shapes", "--epochs=1"]
FIGURE_FLAGS = ["--weights=run", "--image=shapes/val/0.png", "--runs=run", "--out=figures"]


@pytest.fixture(autouse=True)
def write_inputs():
    draw_shapes(Path("shapes"), train=4, val=2)
    Path("mine.py").write_text(VARIANT_SOURCE)


def list_file_names(directory):
    return {path.name for path in Path(directory).iterdir()}


def test_user_variant_trains_resumes_evaluates_predicts_and_plots(capsys):
    model_class = import_model_class("mine.py:Mine")
    for argv in [
        [*TRAIN_FLAGS, "--imagenet", "--patch=4", "--out=run"],
        ["--resume=run", "--epochs=2"],
        [*CPU_FLAGS, "--weights=run", "--eval", "--coco=shapes", "--out=evaluation"],
        [*CPU_FLAGS, "--weights=run", "--predict=shapes/val", "--out=predictions"],
    ]:
        run_cli(*argv, kind=model_class)
    assert load("run", model_class).config.patch == 4
    assert read_log("run")[1]["mine"] > 0
    assert "detections.json" in list_file_names("predictions")

    with pytest.raises(SystemExit, match="--model FILE.py:Mine"):
        figures.main(FIGURE_FLAGS)
    figures.main([*FIGURE_FLAGS, "--model=mine.py:Mine"])
    assert list_file_names("figures") == {"curves.png", "anchors.png", "layers.png", "anchors.gif"}
    assert "Skipped attention.png" in capsys.readouterr().out


def test_user_variant_runs_in_an_ablation_worker_process():
    rows = ["--rows", "dab", "mine.py:Mine --patch 16"]
    ablate.main([*TRAIN_FLAGS, "--out=table", *rows, "--seeds", "0"])
    assert "| Mine --patch 16 |" in Path("table/table.md").read_text()
    [directory] = Path("table").glob("Mine*-0")
    assert load(directory, import_model_class("mine.py:Mine")).config.patch == 16
    assert not load("table/dab-0").config.proposals


@pytest.mark.parametrize(
    "flags, extra_names",
    [(["--points", "--no-modulate", "--patterns=2"], {"anchors", "patterns"}), ([], set())],
)
def test_figures_are_written(flags, extra_names):
    run_cli(*TRAIN_FLAGS, *flags, "--out=run")
    figures.main(FIGURE_FLAGS)
    names = {"attention", "curves", "layers", "modulation", "temperature"} | extra_names
    assert list_file_names("figures") == {f"{name}.png" for name in names} | {"anchors.gif"}
    assert Image.open("figures/anchors.gif").n_frames > 1


def test_wide_anchor_has_a_wide_prior():
    prior = figures.compute_prior(256, temperature=20, w=0.8, h=0.2)
    assert prior.argmax() == 101 * 50 + 50
    assert prior[50, 75] > 2 * prior[75, 50]


def test_lower_temperature_sharpens_the_prior():
    sharp, flat = (figures.compute_prior(256, temperature, 0.5, 0.5) for temperature in (1, 10000))
    assert sharp.max() > 2 * flat.max()


def test_gradient_map_is_proportional_to_the_attention_weights():
    image = Image.open("shapes/val/0.png").resize((90, 60))
    trace = figures.trace_model(make_tiny_model(heads=1), image)
    gradient_map = figures.compute_gradient_map(trace, query=2)
    expected = figures.compute_last_layer_maps(trace, query=2)["sum"]
    torch.testing.assert_close(gradient_map / gradient_map.sum(), expected)
