"""A run's plots: curves.png, confusion.png and precision_recall.png. Lengths are in inches."""

import math
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dab_detr import InputError
from dab_tools.utils.output_directory import read_log
from dab_tools.visualization.figure import open_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CLASS_COUNT = 100  # in one plot


def add_panels(
    figure: "Figure", count: int, max_columns: int, panel_size: tuple[float, float]
) -> list["Axes"]:
    row_count, column_count = math.ceil(count / max_columns), min(count, max_columns)
    width, height = panel_size
    figure.set_size_inches(width * column_count, height * row_count)
    grid = figure.add_gridspec(row_count, column_count)
    return [figure.add_subplot(grid[index]) for index in range(count)]


def select_frequent_labels(box_counts: np.ndarray) -> list[int]:
    """Return the MAX_CLASS_COUNT labels with the most boxes, in ascending order."""
    return sorted(np.argsort(-box_counts, kind="stable")[:MAX_CLASS_COUNT].tolist())


# ---- curves.png ----

CURVE_PANEL_SIZE = (3.3, 2.8)
CURVE_COLUMNS = 4
MAX_TICK_INTERVALS = 4
METRIC_TITLES = {  # of the first panels, by key in log.jsonl
    "ap": "AP",
    "ap50": "AP50",
    "mask_ap": "mask AP",
    "mask_ap50": "mask AP50",
    "pq": "panoptic quality",
    "miou": "mean IoU",
    "lr": "learning rate",
    "loss": "total loss",
}
# Any other number at the top level of a log record is a loss term.
UNPLOTTED_KEYS = {"epoch", "step", "images_per_s", "seconds", "skipped_steps", "unreadable"}
UNPLOTTED_KEYS |= {"ap75", "best_f1", "best_threshold", "ms_per_image"}


def draw_curves(run_directories: Sequence[str | Path], path: Path) -> None:
    """Plot the metrics, the learning rate and each loss term by epoch, with a line for each run."""
    logs = [[record for record in read_log(run) if "epoch" in record] for run in run_directories]
    keys = []
    for run, log in zip(run_directories, logs):
        if not log:
            raise InputError(f"{run} has no log.jsonl with a completed epoch.")
        keys += [key for key, value in log[-1].items() if type(value) in (int, float)]
    titles = {key: title for key, title in METRIC_TITLES.items() if key in keys}
    titles |= {key: f"{key} loss" for key in keys if key not in UNPLOTTED_KEYS | titles.keys()}

    run_names = [Path(run).resolve().name for run in run_directories]
    with open_figure(path, run_names) as (figure, names):
        panels = add_panels(figure, len(titles), CURVE_COLUMNS, CURVE_PANEL_SIZE)
        for axes, (key, title) in zip(panels, titles.items()):
            for log in logs:
                values = np.array([record.get(key) for record in log], dtype=float)
                axes.plot([record["epoch"] for record in log], values, ".-")
            axes.set(title=title, xlabel="epoch")
            axes.locator_params("x", nbins=MAX_TICK_INTERVALS, integer=True, min_n_ticks=1)
            axes.locator_params("y", nbins=MAX_TICK_INTERVALS)
            axes.grid()
        if len(logs) > 1:
            panels[0].legend(panels[0].lines, names, fontsize="small")


# ---- confusion.png ----

EXTRA_ROWS = ("duplicate", "background")
EXTRA_COLUMNS = ("other class", "undetected")
MIN_MATRIX_SIDE = 4.2
MIN_CELL_SIDE = 0.2
LABEL_MARGIN = 2  # added to the figure's side for the class names
DIGIT_WIDTH = 0.64  # as a fraction of the font size
POINTS_PER_INCH = 72
MAX_FONT_SIZE = 10
MAX_ANNOTATED_CELLS = 1000  # the largest counts; rendering each takes a millisecond or two
WHITE_TEXT_INTENSITY = 0.55


def draw_confusion(
    matrix: np.ndarray, classes: Sequence[str], box_counts: np.ndarray, title: str, path: Path
) -> None:
    """Plot `matrix`, whose rows and columns are `classes` and then EXTRA_ROWS or EXTRA_COLUMNS."""
    class_count = len(classes)
    other, undetected = class_count, class_count + 1
    labels = select_frequent_labels(box_counts)
    labels = [label for label in labels if matrix[label].any() or matrix[:, label].any()]
    hidden_labels = sorted(set(range(class_count)) - set(labels))
    matrix = matrix.copy()
    matrix[:, other] += matrix[:, hidden_labels].sum(axis=1)
    rows = [*labels, *range(class_count, len(matrix))]
    columns = [*labels, other, undetected] if matrix[rows, other].any() else [*labels, undetected]
    if class_count > MAX_CLASS_COUNT:
        title += f", the {MAX_CLASS_COUNT} most frequent classes"

    with open_figure(path, classes) as (figure, names):
        side = max(MIN_MATRIX_SIDE, MIN_CELL_SIDE * len(rows))
        [axes] = add_panels(figure, 1, 1, (side + LABEL_MARGIN, side + LABEL_MARGIN))
        draw_counts(axes, matrix[np.ix_(rows, columns)], cell_side=side / len(rows))

        row_names, column_names = [*names, *EXTRA_ROWS], [*names, *EXTRA_COLUMNS]
        axes.set_xticks(range(len(columns)), [column_names[i] for i in columns], rotation=90)
        axes.set_yticks(range(len(rows)), [row_names[i] for i in rows])
        axes.axhline(len(labels) - 0.5, color="0.4", linewidth=1)
        axes.axvline(len(labels) - 0.5, color="0.4", linewidth=1)
        axes.set(title=title, xlabel="predicted class", ylabel="ground-truth class")


def draw_counts(axes: "Axes", counts: np.ndarray, cell_side: float) -> None:
    # The color shows a cell's fraction of its row. The square root keeps small fractions visible.
    intensities = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(min=1))
    y_edges, x_edges = (np.arange(length + 1) - 0.5 for length in counts.shape)
    axes.pcolormesh(x_edges, y_edges, intensities, cmap="Blues", vmin=0, vmax=1, ec="0.9", lw=0.3)
    axes.invert_yaxis()

    cells = sorted(zip(*counts.nonzero()), key=lambda cell: -counts[cell])
    for row, column in cells[:MAX_ANNOTATED_CELLS]:
        text = str(counts[row, column])
        size = min(POINTS_PER_INCH * cell_side / (DIGIT_WIDTH * max(len(text), 3)), MAX_FONT_SIZE)
        color = "white" if intensities[row, column] > WHITE_TEXT_INTENSITY else "black"
        axes.text(
            column, row, text, color=color, size=size, ha="center", va="center", in_layout=False
        )


# ---- precision_recall.png ----

CLASSES_PER_PANEL = 10  # the length of matplotlib's color cycle
PRECISION_PANEL_SIZE = (6, 4.2)  # with its legend
PRECISION_COLUMNS = 3
PERCENT_LIMITS = (-1, 102)  # so that a line at 0 or 100 is visible


def draw_precision_recall(
    precision: np.ndarray,
    classes: Sequence[str],
    box_counts: np.ndarray,
    sweep: np.ndarray,
    best_point: tuple[float, float],
    path: Path,
) -> None:
    """Plot each class's precision-recall curve, and then the metrics by score threshold.

    `precision` is (C, 101), at IoU 0.5 and recalls of 0 to 100. The rows of `sweep` are the
    thresholds, precision, recall and F1. `best_point` is (threshold, F1).
    """
    labels = [label for label in select_frequent_labels(box_counts) if box_counts[label]]
    labels.sort(key=lambda label: -precision[label].mean())
    groups = list(batched(labels, CLASSES_PER_PANEL))

    with open_figure(path, classes) as (figure, names):
        panels = add_panels(figure, len(groups) + 1, PRECISION_COLUMNS, PRECISION_PANEL_SIZE)
        for axes, group in zip(panels, groups):
            axes.plot(precision[list(group)].T)
            axes.set(title="By class, IoU >= 0.5", xlabel="recall", ylabel="precision")
            axes.set(xlim=PERCENT_LIMITS, ylim=PERCENT_LIMITS)
            entries = [f"{names[label]}: {precision[label].mean():.1f}" for label in group]
            add_grid_and_legend(axes, entries, "AP50")

        axes = panels[-1]
        thresholds, *curves = sweep
        for curve, line_style in zip(curves, ("--", ":", "-"), strict=True):
            axes.plot(thresholds, curve, line_style, color="black")
        best_threshold, best_f1 = best_point
        axes.plot(best_threshold, best_f1, "o", color="black")
        axes.set(title=f"All classes: best F1 {best_f1:.1f} at {best_threshold:.2f}")
        axes.set(xlabel="score threshold", xlim=(0, 1), ylim=PERCENT_LIMITS)
        add_grid_and_legend(axes, ["precision", "recall", "F1", "best F1"])


def add_grid_and_legend(axes: "Axes", entries: list[str], title: str = "") -> None:
    axes.grid()
    # Explicit entries may start with an underscore, which would hide a line's `label`.
    axes.legend(axes.lines, entries, title=title, loc="upper left", bbox_to_anchor=(1, 1))
