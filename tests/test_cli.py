"""The command line: flags, error messages, and what each command returns and writes."""

import sys
from pathlib import Path

import pytest
import torch

import train
from dab_detr import DABDETR, Config, save
from dab_tools import __version__
from dab_tools.cli import parse_command, run_command
from dab_tools.data.records import compute_image_keys
from dab_tools.utils.output_directory import read_log
from tests.helpers import CPU_FLAGS, TINY_FLAGS, get_cli_error, make_tiny_model, run_cli
from train import Settings


def run_with_result(*argv, fit=None):
    return run_command([str(argument) for argument in argv], None, DABDETR, Settings, fit)


def get_output(capsys, flag):
    with pytest.raises(SystemExit, match="0"):
        run_cli(flag)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "flag, expected",
    [
        ("--epochs=0", "Error: --epochs must be >= 1, got 0."),
        ("--smallest=1.1", "Error: --smallest must be in [0, 1], got 1.1."),
        ("--crops=nan", "Error: --crops must be in [0, 1], got nan."),
        ("--batch-size=0", "Error: --batch-size must be >= 1, got 0."),
        ("--temperature=0", "Error: --temperature"),
        ("--lr=nan", "Error: --lr"),
        ("--device=CPU", "--device"),
        ("--device=0", "--device"),
    ],
)
def test_an_invalid_value_is_reported_with_its_flag(shapes, flag, expected):
    assert expected in get_cli_error(*TINY_FLAGS, "--coco", shapes, flag)
    assert not Path("runs").exists()


def test_a_flag_that_the_mode_does_not_use_is_rejected():
    flags = ["--weights=run", "--coco=data"]
    assert "--eval does not use --epochs" in get_cli_error("--eval", *flags, "--epochs=2")
    assert "--predict does not use --coco" in get_cli_error("--predict=images", *flags)


def test_a_tilde_in_a_path_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    command = parse_command(["--predict=~/image.jpg", "--weights=~/run"], None, Settings)
    assert Path(command.paths[0]) == tmp_path / "image.jpg"
    assert Path(command.cli_args["weights"]) == tmp_path / "run"


def test_help_lists_every_setting(capsys):
    text = get_output(capsys, "--help")
    names = (vars(Settings()) | vars(Config())).keys() - {"classes", "num_classes", "white"}
    assert [name for name in names if f"--{name.replace('_', '-')}" not in text] == []


def test_help_shows_the_name_of_the_installed_command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/usr/bin/dab-detr"])
    text = get_output(capsys, "--help")
    assert "dab-detr --demo" in text and "python train.py" not in text


def test_version_prints_the_package_version(capsys):
    assert get_output(capsys, "--version") == f"dab-detr {__version__}\n"


def test_a_bug_in_a_variant_keeps_its_traceback(shapes):
    class Buggy(DABDETR):
        def queries(self, batch):
            content, anchors = super().queries(batch)[:1]

    with pytest.raises(ValueError, match="unpack"):
        train.main([*TINY_FLAGS, f"--coco={shapes}"], kind=Buggy)


def test_each_command_returns_its_record_and_names_its_default_directory(shapes, finished_run):
    assert run_with_result(*TINY_FLAGS, "--data", shapes, fit=lambda _: {"ap": 1}) == {"ap": 1}
    flags = [*CPU_FLAGS, "--weights", finished_run]
    assert run_with_result(*flags, "--predict", shapes / "val/0.png") is None
    record = run_with_result(*flags, "--eval", "--data", shapes)

    directories = {path.name.split("-")[0]: path for path in Path("runs").iterdir()}
    assert directories.keys() == {"train", "eval", "predict"}
    assert read_log(directories["eval"]) == [record]
    assert (directories["eval"] / "dataset.json").is_file()


@pytest.mark.parametrize("expected", [None, 0, 2])
def test_eval_counts_the_images_that_the_checkpoint_was_trained_on(shapes, expected, capsys):
    train_set, val_set = train.read_coco(shapes)
    train_set.records += val_set.records[: expected or 0]
    keys = torch.from_numpy(compute_image_keys(train_set))
    extra = {} if expected is None else {"training_images": keys}
    save(make_tiny_model(classes=tuple(train_set.classes)), "model.pt", **extra)

    record = run_with_result(*CPU_FLAGS, "--eval", "--weights=model.pt", "--data", shapes)
    assert record["training_image_count"] == expected
    warning = f"{expected} of the 5 evaluated images are training images"
    assert (warning in capsys.readouterr().out) == bool(expected)
