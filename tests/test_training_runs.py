"""Whole runs: the run directory, stopping, resuming, and failures along the way."""

import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import train
from dab_detr import DABDETR
from dab_tools import hooks
from dab_tools.data import annotations
from dab_tools.data.shapes import draw_shapes
from dab_tools.training.runner import PendingStep
from dab_tools.utils import output_directory
from dab_tools.utils.output_directory import read_log
from dab_tools.utils.signals import STOP_SIGNALS
from tests.helpers import (
    CPU_FLAGS,
    ROOT,
    TINY_FLAGS,
    assert_same_run,
    edit_json,
    get_cli_error,
    load_weights,
    requires_posix,
    run_cli,
    truncate_file,
)


@pytest.fixture
def run_copy(finished_run):
    """A copy of the finished run, which a higher --epochs continues."""
    return Path(shutil.copytree(finished_run, "run"))


@pytest.fixture
def late_results(monkeypatch):
    """Make each step's result arrive as late as it can on a GPU."""
    monkeypatch.setattr(PendingStep, "is_ready", lambda self: False)


def override_scores(monkeypatch, scores):
    """Replace each evaluation's AP. Return a list of each call's image count and one weight."""
    score = hooks.Hooks.score
    scores = iter(scores)
    calls = []

    def score_with_override(self, model, context):
        calls.append((len(context.data), model.decoder.norm.bias[0].item()))
        report = score(self, model, context)
        return report._replace(metrics=report.metrics | {"ap": next(scores)})

    monkeypatch.setattr(hooks.Hooks, "score", score_with_override)
    return calls


def test_run_directory_has_its_files_and_log(finished_run):
    assert sorted(os.listdir(finished_run)) == sorted(
        output_directory.RUN_FILES + output_directory.EVALUATION_FILES
    )
    log = read_log(finished_run)
    assert [record["epoch"] for record in log] == [1, 2, 3] and log[-1]["step"] == 12
    assert log[0].keys() >= {"ap", "ap50", "class_ap", "images_per_s", "seconds"}
    terms = ("class", "l1", "giou", "proposal_class", "proposal_box", "one_to_many")
    assert log[0]["loss"] == pytest.approx(sum(log[0][name] for name in terms))
    assert log[0]["lr"] > log[-1]["lr"] > 0

    settings = json.loads((finished_run / "settings.json").read_text())
    assert settings.keys() >= vars(train.Settings()).keys() | vars(train.Config()).keys()
    assert settings["workers"] == 0 and settings["proposals"]


def test_out_never_replaces_a_run_or_a_users_file(run_copy, dataset_copy):
    eval_flags = [*CPU_FLAGS, "--eval", "--weights", run_copy, "--coco", dataset_copy]
    Path("labels").mkdir()
    Path("labels/results.json").write_text("mine")
    for out in (run_copy, "labels"):
        assert "exists" in get_cli_error(*TINY_FLAGS, "--coco", dataset_copy, "--out", out)
        assert "exists" in get_cli_error(*eval_flags, "--out", out)
    assert Path("labels/results.json").read_text() == "mine" and len(read_log(run_copy)) == 3

    for _ in range(2):
        run_cli(*eval_flags, "--out=scores")
    assert len(read_log("scores")) == 2


def test_two_runs_never_share_a_directory(shapes, monkeypatch):
    monkeypatch.setattr(output_directory, "LOCK_TIMEOUT_SECONDS", 0)
    with (
        output_directory.lock_output_directory("run"),
        output_directory.lock_output_directory("") as first,
        output_directory.lock_output_directory("") as second,
    ):
        assert first != second
        assert "Another run" in get_cli_error(*TINY_FLAGS, "--coco", shapes, "--out=run")


def test_main_works_in_a_thread(shapes, finished_run):
    thread = threading.Thread(
        target=run_cli, args=[*TINY_FLAGS, "--coco", shapes, "--epochs=3", "--out=run"]
    )
    thread.start()
    thread.join()
    assert_same_run("run", finished_run)


# ---- Stopping and resuming ----


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
@pytest.mark.usefixtures("late_results")
def test_signal_saves_and_resuming_is_exact(finished_run, shapes, number, monkeypatch, request):
    train_step = train.train_step
    calls = itertools.count(1)

    def step_with_signal(*args):
        if next(calls) == 5:
            signal.raise_signal(number)
        return train_step(*args)

    before = signal.signal(number, signal.SIG_DFL)  # the tests themselves may be under nohup
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(train, "train_step", step_with_signal)
    assert re.search(
        "Saved step 5", get_cli_error(*TINY_FLAGS, "--coco", shapes, "--epochs=3", "--out=run")
    )
    run_cli("--resume=run/last.pt")
    assert_same_run("run", finished_run)


def start_script(shapes, *flags, patch="", source="script.py"):
    """Start a script with no `__main__` guard, from a file or from standard input."""
    Path("script.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import os, time, train\n"
        "from dab_tools import hooks\n"
        "from dab_tools.data import transforms\n"
        "from dab_tools.utils import console\n"
        f"{patch}\n"
        "train.main()\n"
    )
    command = [sys.executable, source, *TINY_FLAGS, f"--coco={shapes}", "--out=run", *flags]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("log", "w") as log, open("script.py") as script:
        return subprocess.Popen(
            command, stdin=script, stdout=log, stderr=log, env=env, start_new_session=True
        )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.05)


@requires_posix
def test_resuming_after_sigkill_is_exact(finished_run, shapes):
    patch = "hooks.Hooks.score = lambda *_: os.kill(os.getpid(), 9)"
    assert start_script(shapes, "--epochs=3", "--workers=1", patch=patch).wait() == -9
    run_cli("--resume=run", "--workers=0")
    assert_same_run("run", finished_run)


@requires_posix
@pytest.mark.parametrize("name, source", [("SIGHUP", "script.py"), ("SIGTERM", "-")])
def test_signal_to_the_process_group_saves_while_waiting_for_workers(shapes, name, source):
    patch = (
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "console.LOG_INTERVAL_SECONDS = 0\n"
        "decode = transforms.transform_image\n"
        "transforms.transform_image = lambda params: time.sleep(0.2) or decode(params)"
    )
    child = start_script(
        shapes, "--epochs=999", "--workers=2", "--batch-size=1", patch=patch, source=source
    )
    wait_until(lambda: "step 2" in Path("log").read_text())
    os.killpg(child.pid, getattr(signal, name))
    assert child.wait(timeout=60) == 1
    assert "Saved step" in Path("log").read_text() and "Traceback" not in Path("log").read_text()
    assert torch.load("run/last.pt", weights_only=True)["step"] >= 2


def test_flags_with_resume_are_applied_or_rejected(finished_run, run_copy, dataset_copy, capsys):
    run_cli("--resume=run")
    assert "has finished" in capsys.readouterr().out and len(read_log("run")) == 3
    for flag in ("--batch-size=2", "--seed=1", "--width=64", "--preset=paper", "--epochs=2"):
        assert flag.split("=")[0] in get_cli_error("--resume=run", flag)
    run_cli("--resume=run", "--epochs=4", "--lr=0", f"--coco={dataset_copy}")
    assert len(read_log("run")) == 4 and "changed" not in capsys.readouterr().out
    torch.testing.assert_close(load_weights("run"), load_weights(finished_run), rtol=0, atol=0)


def test_resuming_reports_changed_labels(run_copy, dataset_copy, capsys):
    edit_json(dataset_copy / "train.json", lambda data: data["annotations"].pop())
    run_cli("--resume=run", "--epochs=4", f"--coco={dataset_copy}")
    assert "labels have changed" in capsys.readouterr().out


def keep_images(data, selection):
    data["images"] = data["images"][selection]
    image_ids = {image["id"] for image in data["images"]}
    data["annotations"] = [row for row in data["annotations"] if row["image_id"] in image_ids]


def test_changed_image_count_resumes_at_the_same_fraction(run_copy, dataset_copy, capsys):
    edit_json(dataset_copy / "train.json", lambda data: keep_images(data, slice(8)))
    run_cli("--resume=run", "--epochs=4", f"--coco={dataset_copy}")
    assert "had 13 training images, and now has 8" in capsys.readouterr().out
    assert [(record["epoch"], record["step"]) for record in read_log("run")[2:]] == [
        (3, 12),
        (4, 8),
    ]


def test_test_split_is_evaluated_once_with_the_best_weights(dataset_copy, monkeypatch):
    draw_shapes(Path("other"), 1, 8)  # its first 5 validation images are those of `shapes`
    edit_json(Path("other/val.json"), lambda data: keep_images(data, slice(5, 8)))
    shutil.copytree("other/val", dataset_copy / "test")
    content = Path("other/val.json").read_text()
    (dataset_copy / "test.json").write_text(content.replace("val/", "test/"))
    calls = override_scores(monkeypatch, [9, 1, 5])

    flags = ["--coco", dataset_copy, "--split=test", "--epochs=2", "--out=run"]
    record = run_cli(*TINY_FLAGS, *flags)
    assert [image_count for image_count, _ in calls] == [5, 5, 3]
    assert calls[2][1] == calls[0][1] != calls[1][1]
    assert (record["ap"], record["test"]["ap"]) == (1, 5)


def test_version_1_run_resumes_with_its_optimizer_state(dataset_copy):
    (dataset_copy / "val.json").unlink()
    recipe = ["--preset=paper", "--batch-size=5", "--epochs=1", "--grouping=shape"]
    run_cli(*TINY_FLAGS, *recipe, "--coco", dataset_copy, "--out=new")
    new = torch.load("new/last.pt", weights_only=True)
    del new["settings"]["grouping"]  # which releases up to 0.4.0 do not save
    names = sorted(new["optimizer"], key=lambda name: name.startswith("backbone"))
    state = {index: new["optimizer"][name] for index, name in enumerate(names)}
    old = {key: new[key] for key in ("config", "weights", "settings", "step", "seconds", "scaler")}
    old |= dict(version=1, optimizer={"state": state}, momenta={}, recent=[(9.0, 1.0)] * 2)
    Path("old").mkdir()
    torch.save(old | {"identity": ["DABDETR", 10, *new["config"]["classes"]]}, "old/last.pt")

    run_cli("--resume=new", "--epochs=2")
    run_cli("--resume=old", "--epochs=2")
    torch.testing.assert_close(load_weights("old"), load_weights("new"), rtol=0, atol=0)


def test_better_best_checkpoint_is_kept_without_the_log(run_copy, monkeypatch):
    override_scores(monkeypatch, itertools.count(50, -1))
    best = (run_copy / "best.pt").read_bytes()
    (run_copy / "log.jsonl").unlink()
    run_cli("--resume=run", "--epochs=4")
    assert (run_copy / "best.pt").read_bytes() == best and read_log("run")[-1]["epoch"] == 4


def test_tie_goes_to_the_later_weights(shapes, monkeypatch):
    override_scores(monkeypatch, itertools.repeat(0.0))
    run_cli(*TINY_FLAGS, "--coco", shapes, "--epochs=2", "--out=run")
    torch.testing.assert_close(load_weights("run", "best.pt"), load_weights("run"), rtol=0, atol=0)


def test_damaged_run_directory_is_named(run_copy):
    truncate_file(run_copy / "log.jsonl")
    assert re.search("Line 1 of .*log.jsonl", get_cli_error("--resume=run"))
    shutil.copy(run_copy / "best.pt", run_copy / "last.pt")
    assert "no optimizer state" in get_cli_error("--resume=run")
    assert "missing" in get_cli_error("--resume=nowhere")


@requires_posix
def test_full_disk_keeps_the_last_checkpoint(finished_run, run_copy):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, before[1]))
    try:
        assert "last.pt" in get_cli_error("--resume=run", "--epochs=4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_same_run("run", finished_run)
    assert sorted(os.listdir("run")) == sorted(os.listdir(finished_run))


# ---- Non-finite steps and unreadable images ----


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.usefixtures("late_results")
def test_one_non_finite_step_is_skipped_and_counted(shapes, monkeypatch, precision):
    loss = DABDETR.loss
    calls = itertools.count(1)

    def loss_with_nan(*args):
        losses = loss(*args)
        return losses | {"l1": losses["l1"] * (math.nan if next(calls) == 6 else 1)}

    monkeypatch.setattr(DABDETR, "loss", loss_with_nan)
    flags = ["--preset=small", "--epochs=2", "--size=16", f"--precision={precision}"]
    run_cli(*TINY_FLAGS, "--coco", shapes, *flags, "--out=run")
    assert [record["skipped_steps"] for record in read_log("run")] == [0, 1]
    assert all(math.isfinite(record["loss"]) for record in read_log("run"))
    assert all(tensor.isfinite().all() for tensor in load_weights("run").values())


def test_fp16_gradient_that_stays_non_finite_stops_the_run(shapes):
    class NaNGradientDETR(DABDETR):
        def loss(self, output, *counts):
            return super().loss(output, *counts) | {"root": (0 * output.boxes.sum()).sqrt()}

    flags = ["--precision=fp16", "--size=16", "--batch-size=1", "--epochs=3"]
    assert "in a row" in get_cli_error(*TINY_FLAGS, "--coco", shapes, *flags, kind=NaNGradientDETR)


@pytest.mark.usefixtures("late_results")
def test_five_non_finite_steps_stop_the_run_and_reach_no_checkpoint(shapes):
    message = get_cli_error(
        *TINY_FLAGS, "--coco", shapes, "--lr=1e20", "--out=run", "--save-every=0"
    )
    assert re.search(r"5 times in a row.*step \d+.*run/last.pt", message)
    assert all(tensor.isfinite().all() for tensor in load_weights("run").values())


def test_images_that_fail_after_the_initial_check_are_skipped(dataset_copy, monkeypatch, capsys):
    monkeypatch.setattr(annotations, "CHECKED_FIRST", 2)
    truncate_file(dataset_copy / "train/7.png")
    truncate_file(dataset_copy / "val/4.png")
    flags = [*TINY_FLAGS, "--coco", dataset_copy, "--batch-size=1", "--epochs=1"]
    run_cli(*flags, "--out=run")
    assert re.search(r"(?s)training.*7\.png.*evaluation: 1 of 5.*4\.png", capsys.readouterr().out)
    assert read_log("run")[0]["unreadable"] == 1

    for index in (8, 9, 10):
        truncate_file(dataset_copy / f"train/{index}.png")
    assert "4 of 13 images cannot be read" in get_cli_error(*flags, "--out=many")
    assert torch.load("many/last.pt", weights_only=True)["step"] > 0


def test_image_damaged_after_a_stop_does_not_block_resuming(run_copy, dataset_copy):
    truncate_file(dataset_copy / "train/7.png")
    run_cli("--resume=run", "--epochs=4", "--coco", dataset_copy)
    assert [record["epoch"] for record in read_log("run")] == [1, 2, 3, 4]
