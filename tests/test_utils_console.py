"""Progress lines without a terminal, and one-line errors."""

from types import SimpleNamespace

import pytest

from dab_detr import InputError
from dab_tools.utils import console


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_a_training_progress_line_gives_throughput_and_remaining_time(clock, capsys):
    bar = console.ProgressBar(10, 100, "")
    for _ in range(4):
        clock.seconds += 8
        bar.advance("epoch 1", 8, 16)
    assert capsys.readouterr().out == "step 14 of 100: epoch 1, 2.0 images/s, 11.5 min remaining\n"


def test_an_inference_progress_line_gives_throughput_and_remaining_time(clock, capsys):
    for _ in console.track_progress(range(4), 4, image_count=120):
        clock.seconds += 20
    assert capsys.readouterr().out == "inference: 50%, 1.5 images/s, 40 s remaining\n"


@pytest.mark.parametrize(
    "total_steps, expected", [(100, ""), (370_000, "Estimated training time: 64.2 days. Advice.\n")]
)
def test_only_a_long_run_prints_its_estimated_duration(clock, total_steps, expected, capsys):
    bar = console.ProgressBar(0, total_steps, "Advice.")
    for seconds in (500, 15, 15, 15):
        bar.advance("", seconds)
    assert capsys.readouterr().out == expected


def test_only_fields_that_are_flags_are_printed_as_flags():
    with pytest.raises(SystemExit) as error, console.exit_on_input_error({"fixed_xy", "fine"}):
        raise InputError("`fixed_xy` requires `fine=False` and `num_classes` > 0.")
    assert error.value.code == "Error: --fixed-xy requires --no-fine and `num_classes` > 0."
