"""The summary, the plots and detections.jpg."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.text import Text

from dab_detr import apply_attention, load
from dab_tools.data.records import Split
from dab_tools.evaluation import outputs
from dab_tools.evaluation.report import (
    EvaluationContext,
    EvaluationReport,
    add_model_cost,
    count_flops,
)
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.output_directory import read_log
from dab_tools.visualization import plots
from dab_tools.visualization.figure import open_figure
from tests.detections import BIRD, CAT, DOG, EMPTY_REGION, evaluate_detections, make_detections
from tests.helpers import CPU_FLAGS, ROOT, get_cli_error, make_record, make_tiny_model, run_cli


@pytest.fixture
def figures(monkeypatch):
    """The list of saved figures."""
    saved = []
    savefig = Figure.savefig

    def record_figure(figure, *args, **kwargs):
        saved.append(figure)
        savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved


def get_texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def write_plots(data, detections):
    outputs.write_plots(Path(), data, evaluate_detections(data, [detections]), 0.3)


# ---- The summary ----


def test_eval_prints_the_coco_summary_once_and_logs_the_model_cost(finished_run, shapes, capsys):
    run_cli(*CPU_FLAGS, "--eval", "--weights", finished_run, "--coco", shapes, "--out=output")
    stdout = capsys.readouterr().out
    assert stdout.count("Average Precision") == stdout.count("Average Recall") == 6

    model = load(finished_run)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    gflops = count_flops(model, torch.zeros(1, 3, 48, 48)) / 1e9
    assert read_log("output")[0]["model_cost"] == {
        "parameters": parameter_count,
        "trainable_parameters": parameter_count,
        "gflops": gflops,
        "input_height": 48,
        "input_width": 48,
        "precision": "fp32",
        "peak_gpu_memory_gb": None,
    }
    assert re.search(rf"{parameter_count:,} parameters.* {gflops:.2f} GFLOPs at 48x48", stdout)


def test_attention_is_counted_as_two_matrix_products(device):
    tokens = torch.randn(1, 50, 32, device=device)
    flops = count_flops(lambda x: apply_attention(x, x, x, 2, None), tokens)
    assert flops == 2 * (2 * 50 * 50 * 32)


def test_flops_are_counted_for_a_view_of_a_parameter_which_stays_trainable():
    model = make_tiny_model()
    head = model.decoder.class_head

    def predict(images):
        return head(head.weight.expand(1, -1, -1))

    context = EvaluationContext(Split([make_record()], ["cat"]), DeviceConfig(), 0.3, final=True)
    report = add_model_cost(EvaluationReport({}, print), model, predict, context)
    assert report.metrics["model_cost"]["gflops"] == 2 * 3 * 32 * 3 / 1e9
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_eval_does_not_overwrite_an_existing_plot(finished_run, shapes):
    Path("output").mkdir()
    Path("output/confusion.png").touch()
    flags = ["--eval", "--weights", finished_run, "--coco", shapes, "--out=output"]
    assert re.search("confusion.png.* exists", get_cli_error(*CPU_FLAGS, *flags))


def test_a_run_reports_that_best_pt_is_from_an_earlier_epoch(finished_run, capsys):
    log_path = shutil.copytree(finished_run, Path("run")) / "log.jsonl"
    log_path.write_text(re.sub(r'"ap": [^,]+', '"ap": 99', log_path.read_text(), count=1))
    run_cli("--resume=run", "--epochs=4")
    assert re.search(r"best\.pt .*AP 99\.00", capsys.readouterr().out)


# ---- Plots ----


def test_curves_has_a_panel_for_each_metric_and_loss_and_no_other(finished_run, figures):
    plots.draw_curves([finished_run], Path("curves.png"))
    keys = {"AP": "ap", "AP50": "ap50", "learning rate": "lr", "total loss": "loss"}
    keys |= {f"{key} loss": key for key in ("class", "l1", "giou", "one_to_many")}
    keys |= {f"{key} loss": key for key in ("proposal_class", "proposal_box")}
    log = read_log(finished_run)
    curves = {axes.get_title(): axes.lines[0].get_ydata().tolist() for axes in figures[0].axes}
    assert curves == {title: [record[key] for record in log] for title, key in keys.items()}


@pytest.mark.plots
@pytest.mark.filterwarnings("error")
def test_class_names_are_rendered_literally(figures, caplog):
    literal_names = ["$\\frac{$", "_hidden", "a_b^c", "кошка", "background"]
    classes = [*literal_names, "猫", "a\0b\n\x1b", "\ud800", "long" * 99]
    labels = list(range(len(classes)))
    boxes = [[10 * label, 0, 10 * label + 9, 9] for label in labels]
    write_plots(Split([make_record(boxes, labels)], classes), make_detections(boxes, labels))
    assert {path.name for path in Path().glob("*.png")} == {"confusion.png", "precision_recall.png"}
    assert set(literal_names) <= get_texts(figures[0])
    assert {f"{name}: 100.0" for name in literal_names} <= get_texts(figures[1])
    assert not caplog.records


@pytest.mark.filterwarnings("error")
def test_a_character_uses_a_fallback_font_or_else_its_name_is_numbered():
    only_in_stix = "\N{MATHEMATICAL FRAKTUR CAPITAL A}"
    in_no_font = "\N{CYPRO-MINOAN SIGN CM001}"
    with open_figure(Path("names.png"), [only_in_stix, in_no_font]) as (figure, names):
        figure.suptitle(" ".join(names))
    assert names == [only_in_stix, "#1 ?"]


@pytest.mark.plots
def test_classes_beyond_the_limit_are_summed_into_one_column(figures, monkeypatch):
    monkeypatch.setattr(plots, "MAX_CLASS_COUNT", 1)
    data = Split([make_record([CAT, DOG, BIRD], [0, 1, 1])], ["cat", "dog"])
    write_plots(data, make_detections([DOG], [0]))
    [axes] = figures[0].axes
    column_names = [text.get_text() for text in axes.get_xticklabels()]
    assert column_names == ["dog", "other class", "undetected"]
    assert [text.get_text() for text in axes.texts] == ["1", "1"]


@pytest.mark.plots
@pytest.mark.filterwarnings("error")
def test_a_split_with_no_boxes_can_be_plotted(figures):
    write_plots(Split([make_record()], ["cat"]), make_detections([], []))
    assert "All classes: best F1 0.0 at 0.50" in get_texts(figures[1])


def test_imports_are_lazy_and_plotting_does_not_change_matplotlibs_state(finished_run):
    program = f"""
import sys, pathlib
import dab_tools
assert "torch" not in sys.modules or sys.version_info < (3, 15)  # which has lazy imports
import train
assert not {{"matplotlib", "av"}} & sys.modules.keys()
import matplotlib
from dab_tools.visualization.plots import draw_curves
matplotlib.rcParams.update({{"text.usetex": True, "backend": "svg"}})
before = dict(matplotlib.rcParams)
draw_curves([{str(finished_run)!r}], pathlib.Path("curves.png"))
assert dict(matplotlib.rcParams) == before and "matplotlib.pyplot" not in sys.modules
"""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)


# ---- detections.jpg ----


def test_the_image_with_the_most_errors_follows_the_fixed_ones_with_errors_marked(monkeypatch):
    monkeypatch.setattr(outputs, "load_thumbnail", lambda record: None)
    monkeypatch.setattr(outputs, "draw_grid", lambda tiles, per_row: tiles)
    data = Split([make_record([CAT, DOG], path=f"{index}.png") for index in range(12)], ["cat"])
    detections = [make_detections([CAT, DOG], [0, 0])] * 12
    detections[10] = make_detections([CAT, EMPTY_REGION, DOG], [0, 0, 0], [0.9, 0.8, 0.1])
    matches = evaluate_detections(data, detections, 0.3).matches

    tiles = outputs.draw_comparison(data, detections, matches, data.classes)
    target_tile, detection_tile = tiles[2 * outputs.FIXED_IMAGE_COUNT :][:2]
    assert target_tile.title == "ground truth (most errors): 10.png"
    assert detection_tile.title == "TP 1, FP 1, FN 1"
    assert [box.text for box in target_tile.boxes] == ["FN: cat", "cat"]
    assert [box.text for box in detection_tile.boxes] == ["FP: cat 0.80", "cat 0.90"]
