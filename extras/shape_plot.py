"""Plot dense.py's anchor shapes before and after training."""

from pathlib import Path

import numpy as np

from dab_tools.visualization.figure import open_figure

MAX_POINTS = 3000
TICKS = (0.03, 0.1, 0.3, 1)


def draw_anchor_shapes(
    box_sizes: np.ndarray, initial: np.ndarray, final: np.ndarray, path: Path
) -> None:
    """Each array holds (w, h) relative to the image, of the ground-truth boxes or the shapes."""
    with open_figure(path, []) as (figure, _):
        figure.set_size_inches(10, 3.6)
        before, after, size_axes = figure.subplots(1, 3)
        for axes, shapes, title in ((before, initial, "before"), (after, final, "after")):
            for w, h in shapes / 2:
                axes.plot([-w, w, w, -w, -w], [-h, -h, h, h, -h])
            axes.set(title=f"Shapes {title} training", xlim=(-0.5, 0.5), ylim=(-0.5, 0.5))
            axes.set(xticks=[], yticks=[], aspect="equal")
            axes.spines[:].set_visible(True)  # the frame represents the image

        subset = box_sizes[:: len(box_sizes) // MAX_POINTS + 1]
        size_axes.scatter(*subset.T, s=3, color="0.75", label="ground-truth boxes")
        for index, (start, end) in enumerate(zip(initial, final)):
            size_axes.plot(*np.transpose([start, end]), color=f"C{index}")
            size_axes.plot(*start, "o", color=f"C{index}", markerfacecolor="white")
            size_axes.plot(*end, "o", color=f"C{index}")
        size_axes.set(title="Initial (hollow) and final (filled) shapes", xlabel="w", ylabel="h")
        size_axes.set(xscale="log", yscale="log")
        size_axes.minorticks_off()
        for axis in (size_axes.xaxis, size_axes.yaxis):  # default log labels require mathtext
            axis.set_ticks(TICKS, [str(tick) for tick in TICKS])
        size_axes.legend()
