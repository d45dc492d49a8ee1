"""Fixtures for all tests. Each test runs seeded, in an empty directory, with the Hub offline."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import train
from dab_tools.data.shapes import draw_shapes
from dab_tools.training import validator
from dab_tools.visualization import plots
from tests.helpers import TINY_FLAGS


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))  # for subprocesses


@pytest.fixture(autouse=True)
def disable_plots_unless_marked(request, monkeypatch):
    """A run's three plots take longer than a tiny run does."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr(validator, "draw_curves", lambda *_: None)
        monkeypatch.setattr(plots, "draw_confusion", lambda *_: None)
        monkeypatch.setattr(plots, "draw_precision_recall", lambda *_: None)


@pytest.fixture(params=["cpu"] + ["cuda"] * torch.cuda.is_available())
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A dataset that no test may modify."""
    directory = tmp_path_factory.mktemp("shapes")
    draw_shapes(directory, 13, 5)
    return directory


@pytest.fixture
def dataset_copy(shapes, tmp_path):
    """A copy that a test may modify."""
    return Path(shutil.copytree(shapes, tmp_path / "export"))


@pytest.fixture(scope="session")
def finished_run(shapes, tmp_path_factory):
    """A run of 3 epochs, with 4 steps in each."""
    output_directory = tmp_path_factory.mktemp("finished")
    train.main([*TINY_FLAGS, f"--coco={shapes}", f"--out={output_directory}", "--epochs=3"])
    return output_directory
