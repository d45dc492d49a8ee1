"""extras/ablate.py: its rows are comparable, and its table never reports a stale run."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dab_detr import InputError, load, save
from dab_tools.data.shapes import draw_shapes
from dab_tools.utils.output_directory import read_log
from extras import ablate, figures
from tests.helpers import TINY_FLAGS, edit_json, make_tiny_model

VARIANT_SOURCE = """
from dab_detr import DABDETR
from my_weight import WEIGHT

class Mine(DABDETR):
    def loss(self, output, *rest):
        return super().loss(output, *rest) | {"mine": WEIGHT + 0 * output.boxes.sum()}
"""
SHARED_FLAGS = [*TINY_FLAGS, "--coco=shapes", "--epochs=1", "--out=table", "--seeds", "0"]


@pytest.fixture(autouse=True)
def write_inputs(monkeypatch):
    draw_shapes(Path("shapes"), train=4, val=2)
    Path("mine.py").write_text(VARIANT_SOURCE)
    Path("my_weight.py").write_text("WEIGHT = 1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_weight", None)


@pytest.fixture
def run_jobs_in_process(monkeypatch):
    """Spawning a worker process takes longer than these runs."""
    monkeypatch.setattr(ablate, "run_jobs", lambda jobs, _: list(map(ablate.run_job, jobs)))


def replace_in_file(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def read_table():
    header, _, *lines = Path("table/table.md").read_text("utf-8").splitlines()
    names = [cell.strip() for cell in header.split("|")]
    rows = [dict(zip(names, map(str.strip, line.split("|")))) for line in lines]
    return {row["Variant"]: row for row in rows}


def get_changed_settings(row, *flags):
    shared, data, _ = ablate.parse_shared_command(["--coco=shapes", *flags], Path("table"))
    baseline = ablate.resolve_row_settings("dab", shared, data)
    values = ablate.resolve_row_settings(row, shared, data)
    return {name: values[name] for name in baseline if values[name] != baseline[name]}


def make_fingerprint(*flags):
    shared, *splits = ablate.parse_shared_command(
        ["--coco=shapes", *TINY_FLAGS, *flags], Path("table")
    )
    values = ablate.resolve_row_settings("mine.py:Mine", shared, splits[0])
    return ablate.fingerprint_row("mine.py:Mine", values) | ablate.fingerprint_dataset(*splits)


def test_ablation_runs_every_row_and_resumes(run_jobs_in_process, monkeypatch):
    monkeypatch.setattr(ablate, "TIMED_IMAGE_COUNT", 1)
    flags = [*SHARED_FLAGS, "--epochs=2"]
    ablate.main(flags)
    assert list(read_table()) == [variant.title for variant in ablate.ROWS.values()]
    losses = {read_log(f"table/{row}-0")[-1]["loss"] for row in ablate.ROWS}
    assert len(losses) == len(ablate.ROWS)  # no two rows train the same model

    before = read_log("table/dab-0")
    ablate.main([*flags, "--rows", "dab", "--seeds", "0", "1"])
    assert read_log("table/dab-0") == before and "±" in read_table()["DAB-DETR"]["AP, seeds [0, 1]"]

    run_directories = [
        f"table/{row}-0" for row in ("dab", "detr", "denoising", "smca", "deformable", "sam", "vit")
    ]
    figures.main(["--weights", *run_directories, "--image=shapes/val/0.png", "--out=family"])
    figures.main(["--weights=table/detr-0", "--image=shapes/val/0.png", "--out=family"])
    assert {"compare.png", "attention.png"} <= {path.name for path in Path("family").iterdir()}


def test_table_reports_differences_from_the_baseline_per_seed():
    def make_result(*final_ap):
        return ablate.Result(ablate.Variant("x"), "", np.array(final_ap)[:, None], 1, 1, 1)

    text = ablate.format_table(
        {"dab": make_result(10.0, 50.0), "points": make_result(12.0, 49.0)}, [0, 1]
    )
    assert "| +2.0, -1.0 |" in text


def test_flag_rows_report_parameter_count_and_latency(run_jobs_in_process):
    ablate.main(
        [*SHARED_FLAGS, "--rows", "dab", "--no-update", "--decoder-layers 1", "--lr", "0.002"]
    )
    rows = read_table()
    assert list(rows) == ["DAB-DETR", "--no-update", "--decoder-layers 1"]
    assert [row["Changes from `dab`"] for row in rows.values()] == ["", *list(rows)[1:]]

    [directory] = Path("table").glob("decoder_layers_1*-0")
    model = load(directory)
    assert (model.config.decoder_layers, model.config.update) == (1, True)
    assert json.loads((directory / "settings.json").read_text())["lr"] == 0.002
    parameters = sum(parameter.numel() for parameter in model.parameters())
    assert rows["--decoder-layers 1"]["Parameters"] == f"{parameters:,}"
    assert float(rows["--decoder-layers 1"]["Latency (ms)"]) > 0


@pytest.mark.parametrize(
    "row, flags, expected",
    [
        ("no-update", ["--preset=paper"], {"update": False}),
        ("uniform", ["--preset=paper"], {}),
        ("denoising", ["--preset=paper", "--anchored"], {}),
        ("detr", ["--preset=paper", "--anchors=9"], {"temperature": 10000}),
        ("--width 256", [], {"width": 256}),  # the preset alone would also lower lr
        ("--backbone detr", [], {"backbone": "detr"}),
        ("--backbone resnet34", ["--preset=quick"], {"backbone": "resnet34"}),
        ("--decoder-layers 2", ["--demo"], {"decoder_layers": 2}),
        ("no-update --anchors 7", ["--anchors=9"], {"update": False, "anchors": 7}),
        ("smca", ["--modulate"], {"modulate": False}),
    ],
)
def test_row_changes_only_the_settings_that_it_specifies(row, flags, expected):
    assert get_changed_settings(row, *flags) == expected


def test_model_class_keeps_its_config_defaults():
    Path("custom.py").write_text(
        "import dataclasses, dab_detr\n"
        "@dataclasses.dataclass\n"
        "class CustomConfig(dab_detr.Config): temperature: float = 5.0\n"
        "class Custom(dab_detr.DABDETR): config_class = CustomConfig\n"
    )
    assert get_changed_settings("custom.py:Custom") == {"temperature": 5}


def test_row_can_select_another_preset():
    assert get_changed_settings("--preset quick")["proposals"]


@pytest.mark.parametrize(
    "row, cause",
    [
        ("mine.py:Mine", "requires --preset small"),
        ("--seed 3", "all rows share"),
        ("detr --anchored", "cannot build --anchored"),
        ("dba", "dba is not"),
    ],
)
def test_invalid_row_is_rejected_before_training(row, cause):
    with pytest.raises(SystemExit, match=cause):
        ablate.main([*SHARED_FLAGS, "--preset=quick", "--rows", "dab", row])
    assert not Path("table").exists()


def test_only_the_edited_variant_is_archived_and_retrained(run_jobs_in_process, capsys):
    command = [*SHARED_FLAGS, "--rows", "dab", "mine.py:Mine"]
    ablate.main(command)
    baseline = read_log("table/dab-0")
    old_table = Path("table/table.md").read_bytes()

    replace_in_file("mine.py", "WEIGHT + 0", "WEIGHT + 10 + 0")
    ablate.main(command)
    [directory] = Path("table").glob("Mine*-0")
    assert "mine.py changed" in capsys.readouterr().out
    assert read_log(directory)[-1]["mine"] == 11 and read_log("table/dab-0") == baseline
    assert read_log(f"table/old/1/{directory.name}")[-1]["mine"] == 1
    assert Path("table/old/1/table.md").read_bytes() == old_table


def test_changed_flag_or_missing_fingerprint_retrains(run_jobs_in_process):
    command = [*SHARED_FLAGS, "--rows", "dab"]
    ablate.main(command)
    ablate.main([*command, "--epochs=2"])
    Path("table/dab-0/stamp.json").unlink()
    ablate.main([*command, "--epochs=2"])
    directories = ["table/old/1/dab-0", "table/old/2/dab-0", "table/dab-0"]
    assert [len(read_log(directory)) for directory in directories] == [1, 2, 2]


def shrink_first_box(data):
    data["annotations"][0]["bbox"][2] -= 1


@pytest.mark.parametrize(
    "change, expected",
    [
        (lambda: replace_in_file("my_weight.py", "1", "2"), "my_weight.py changed"),
        (lambda: edit_json(Path("shapes/val.json"), shrink_first_box), "labels changed"),
        (lambda: Image.new("RGB", (128, 128)).save("shapes/train/0.png"), "images changed"),
        (lambda: save(make_tiny_model(), "initial.pt"), "--weights changed"),
        (lambda: replace_in_file("mine.py", "class", "# a comment\nclass"), ""),
    ],
)
def test_fingerprint_detects_changed_inputs(change, expected):
    save(make_tiny_model(), "initial.pt")
    before = make_fingerprint("--weights=initial.pt")
    change()
    assert ablate.describe_changes(before, make_fingerprint("--weights=initial.pt")) == expected


def test_fingerprint_covers_the_code_but_not_the_dataset_path():
    shutil.copytree("shapes", "moved")
    assert make_fingerprint() == make_fingerprint("--coco=moved", "--micro-batch=1")
    assert {"dab_detr.py", "dab_quick.py", "train.py", "muon.py"} <= dict(make_fingerprint()).keys()


def test_source_edit_during_the_ablation_is_an_error():
    shared, data, _ = ablate.parse_shared_command(["--coco=shapes", *TINY_FLAGS], Path("table"))
    values = ablate.resolve_row_settings("mine.py:Mine", shared, data)
    job = ablate.Job(Path("table/mine-0"), "mine.py:Mine", 0, values, make_fingerprint())
    replace_in_file("mine.py", "WEIGHT + 0", "WEIGHT + 10 + 0")
    with pytest.raises(InputError, match="mine.py changed during"):
        ablate.run_job(job)
