"""Plot the paper's figures from a trained model, and training curves from run directories.

python extras/figures.py --weights SOURCE --image FILE --out DIR [--model FILE.py:CLASS]
python extras/figures.py --weights SOURCE SOURCE ... --image FILE --out DIR    (compares them)
python extras/figures.py --runs RUN ... --out DIR
"""

import argparse
import math
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dab_detr
from dab_detr import DABDETR, CrossAttention, InputError, Output
from dab_tools import attention_maps, draw_detections
from dab_tools.data.images import open_image
from dab_tools.utils.console import exit_on_input_error, log_message
from dab_tools.visualization.drawing import DRAWING_LONG_SIDE, fit_size
from dab_tools.visualization.plots import draw_curves
from extras.model_classes import load_model

plt.rcParams["text.parse_math"] = False  # a class or directory name may contain a $

SCORE_THRESHOLD = 0.4  # for a query to be plotted
MAX_QUERY_COUNT = 8
MAX_PATTERN_POINTS = 3
PRIOR_GRID_SIZE = 101
PANEL_PIXELS = 320

# ---- Recording a forward pass ----


class Trace(NamedTuple):
    """A forward pass on one image, with the tensors of the last cross-attention, if any."""

    model: DABDETR
    image: Image.Image
    output: Output
    scores: Tensor  # (Q,): of the last layer
    boxes: Tensor  # (Q, 4)
    values: list[Tensor]  # for each feature map: (1, rows, columns, D) or (1, S, D)
    attn_outputs: list[Tensor]  # the last is (1, Q, D)
    grid_shape: tuple[int, ...]  # the rows and columns of the S tokens
    uses_equation_4: bool


def trace_model(model: DABDETR, image: Image.Image) -> Trace:
    attentions = [module for name, module in model.named_modules() if name.endswith(".cross_attn")]
    attention = attentions[-1] if attentions else None
    value_projection = getattr(attention, "value", None) or getattr(attention, "v", None)

    values: list[Tensor] = []
    attn_outputs: list[Tensor] = []
    decoder_inputs: list = []
    with ExitStack() as hooks:
        hook = model.decoder.register_forward_pre_hook(lambda _, args: decoder_inputs.extend(args))
        hooks.enter_context(hook)
        if attention and value_projection:
            hook = attention.register_forward_hook(lambda *call: attn_outputs.append(call[-1]))
            hooks.enter_context(hook)
            hook = value_projection.register_forward_hook(lambda *call: values.append(call[-1]))
            hooks.enter_context(hook)
        pixels = dab_detr.resize(image, dab_detr.input_shape(image.size, model.config))
        output = model(dab_detr.normalise(pixels))

    memory = decoder_inputs[:3][-1]  # it follows the content and the anchors, if those are passed
    grid_shape = memory.valid.shape[1:]
    scores = output.logits[-1, 0].detach().sigmoid().amax(dim=-1)
    boxes = output.boxes[-1, 0].detach()
    is_eq_4 = isinstance(attention, CrossAttention)
    return Trace(model, image, output, scores, boxes, values, attn_outputs, grid_shape, is_eq_4)


def compute_gradient_map(trace: Trace, query: int) -> Tensor:
    """Return the gradient norm of a query's output at each cell's value: (rows, columns).

    The output is a weighted sum of the values, so this recovers the weights of any attention type.
    """
    attn_output = trace.attn_outputs[-1][0, query]
    direction = torch.randn(len(attn_output), generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(attn_output @ direction, trace.values, retain_graph=True)
    norms = [gradient.norm(dim=-1) for gradient in gradients]
    norms = [norm if norm.ndim == 3 else norm.unflatten(1, trace.grid_shape) for norm in norms]
    finest_shape = max(norm.shape[1:] for norm in norms)
    return torch.stack([F.interpolate(norm[None], finest_shape)[0, 0] for norm in norms]).sum(dim=0)


# ---- Layout ----


def make_panels(name: str, title: str, count: int, columns: int, aspect: float = 1) -> list[Axes]:
    """Return `count` axes of NAME.png, in rows, with coordinates in 0..1 from the top left."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    size = (max(2.8 * columns, 5), 2.8 * aspect * rows + 0.8)
    figure = plt.figure(name, size, clear=True, layout="constrained")
    figure.suptitle(title)
    frame = dict(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], box_aspect=aspect)
    return [figure.add_subplot(rows, columns, index + 1, **frame) for index in range(count)]


def plot_boxes(
    axes: Axes, image: ArrayLike, boxes: ArrayLike, color: str = "", points: bool = False
) -> None:
    """Plot cxcywh `boxes`, or only their centers, over `image`. By default, colors vary."""
    axes.imshow(np.asarray(image), extent=(0, 1, 1, 0), aspect="auto")
    for index, (x, y, w, h) in enumerate(np.asarray(boxes)):
        box_color = color or f"C{index}"
        axes.plot(x, y, ".", color=box_color)
        if not points:
            corner = (x - w / 2, y - h / 2)
            axes.add_patch(Rectangle(corner, w, h, fill=False, color=box_color, lw=1.8))


def get_aspect(image: np.ndarray) -> float:
    return image.shape[0] / image.shape[1]


# ---- Anchors ----


def plot_learned_anchors(model: DABDETR) -> None:
    _, [initial_anchors] = model.queries(1)
    anchors = initial_anchors[: model.config.anchors].detach().numpy()
    left, right = make_panels("anchors", "Learned initial anchors (as in Fig. 10)", 2, 2)
    left.scatter(anchors[:, 0], anchors[:, 1], s=8)
    left.set_title(f"all {len(anchors)} centers")
    plot_boxes(right, np.ones((1, 1, 3)), anchors[:20], points=model.config.points)
    right.set_title(f"the first {len(anchors[:20])} anchors")


def plot_patterns(image: np.ndarray, trace: Trace) -> None:
    """Plot every pattern's box, at the anchors whose second-best pattern scores highest."""
    config = trace.model.config
    scores = trace.scores.view(config.patterns, config.anchors)
    boxes = trace.boxes.view(config.patterns, config.anchors, 4)
    second_best = scores.topk(2, dim=0).values[-1]
    points = second_best.topk(min(MAX_PATTERN_POINTS, config.anchors)).indices.tolist()
    title = "Boxes and scores of the patterns at one anchor (+)"
    panels = make_panels("patterns", title, len(points), len(points), get_aspect(image))
    for axes, point in zip(panels, points):
        plot_boxes(axes, image, boxes[:, point])
        axes.plot(*trace.output.anchors[0, 0, point, :2].tolist(), "k+", markersize=12)
        for pattern, (score, box) in enumerate(zip(scores[:, point], axes.patches)):
            box.set(label=f"{pattern}: {score:.2f}", ls="-" if score > SCORE_THRESHOLD else ":")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, fontsize="x-small")


def plot_layers(image: np.ndarray, stages: Tensor, points: bool) -> None:
    """`stages` (L + 1, K, 4) holds each layer's input anchors, and then the prediction."""
    title = "Anchors, layer by layer (as in Fig. 11)"
    for layer, axes in enumerate(make_panels("layers", title, len(stages), 5, get_aspect(image))):
        plot_boxes(axes, image, stages[layer], points=points and layer + 1 < len(stages))
        axes.set_title(f"after layer {layer}" if layer else "initial anchors")


def animate_layers(image: np.ndarray, stages: Tensor, path: Path) -> None:
    """Write `stages` as a GIF, with interpolated frames between the layers."""
    figure, axes = plt.subplots(figsize=(4, 4 * get_aspect(image) + 0.3), layout="tight")
    depth = len(stages) - 1

    def draw_frame(time: float) -> list:
        layer = min(int(time), depth - 1)
        axes.clear()
        plot_boxes(axes, image, stages[layer].lerp(stages[layer + 1], time - layer))
        title = f"decoder layer {math.ceil(time)}" if time else "initial anchors"
        axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], title=title)
        return []

    times = [0.0] * 4 + np.linspace(0, depth, 4 * depth + 1).tolist() + [depth] * 8
    FuncAnimation(figure, draw_frame, times).save(path, writer="pillow", fps=6, dpi=80)


# ---- Attention ----


def compute_last_layer_maps(trace: Trace, query: int) -> dict[str, Tensor]:
    if not trace.uses_equation_4:
        return {"gradient norm": compute_gradient_map(trace, query)}
    content, position, both, _ = attention_maps(trace.model, trace.image, [query])
    return {"position": position[-1, 0], "content": content[-1, 0], "sum": both[-1, 0]}


def draw_prediction(trace: Trace, query: int) -> np.ndarray:
    scores, labels = trace.output.logits[-1, 0, [query]].sigmoid().max(dim=-1)
    boxes = dab_detr.xyxy(trace.boxes[[query]]) * torch.tensor(trace.image.size * 2)
    detections = {"boxes": boxes, "scores": scores, "labels": labels}
    classes = trace.model.config.classes
    return np.asarray(draw_detections(trace.image, detections, classes, PANEL_PIXELS))


def plot_attention(image: np.ndarray, trace: Trace, queries: list[int]) -> None:
    maps = [compute_last_layer_maps(trace, query) for query in queries]
    columns = 1 + len(maps[0])
    title = "Cross-attention in the last layer, mean of the heads (as in Fig. 4)"
    panels = make_panels("attention", title, len(queries) * columns, columns, get_aspect(image))
    for index, query in enumerate(queries):
        first, *others = panels[index * columns : (index + 1) * columns]
        plot_boxes(first, draw_prediction(trace, query), [])
        first.set_ylabel(f"query {query}")
        for axes, weights in zip(others, maps[index].values()):
            plot_boxes(axes, weights, trace.boxes[query, None], "red")
    for axes, heading in zip(panels, ["prediction", *maps[0]]):
        axes.set_title(heading)


def plot_comparison(image: np.ndarray, traces: dict[str, Trace]) -> None:
    """Plot each model's query for one object: the first model's highest-scoring detection."""
    title = "Cross-attention of one query in the last layer (gradient norm)"
    first, *others = make_panels("compare", title, 1 + len(traces), 4, get_aspect(image))
    reference = next(iter(traces.values()))
    target_box = reference.boxes[reference.scores.argmax()]
    plot_boxes(first, image, target_box[None], "red")

    for axes, (name, trace) in zip(others, traces.items()):
        query = int(((trace.boxes - target_box).abs().sum(dim=-1) - trace.scores / 4).argmin())
        if trace.values:
            plot_boxes(axes, compute_gradient_map(trace, query), trace.boxes[query, None], "red")
        axes.set_title(name)


def compute_prior(width: int, temperature: float, w: float, h: float) -> Tensor:
    """Eq. 6 before any projection, for an anchor at the image's center and w_ref = h_ref = 0.5."""
    coordinates = torch.linspace(0, 1, PRIOR_GRID_SIZE)[:, None]
    encoding = dab_detr.sine_encoding(coordinates, width, temperature)
    product = encoding @ encoding[PRIOR_GRID_SIZE // 2] / width**0.5
    logits = product[:, None] * 0.5 / h + product * 0.5 / w
    return logits.flatten().softmax(dim=0).view_as(logits)


def plot_priors(name: str, title: str, width: int, cases: list[tuple[float, float, float]]) -> None:
    for axes, (temperature, w, h) in zip(make_panels(name, title, len(cases), len(cases)), cases):
        plot_boxes(axes, compute_prior(width, temperature, w, h), [(0.5, 0.5, w, h)], "red")
        axes.set_title(f"w = {w}, h = {h}, T = {temperature:g}")


# ---- The command line ----


def plot_model(image: np.ndarray, trace: Trace, queries: list[int], output_directory: Path) -> None:
    config = trace.model.config
    count = int((trace.scores > SCORE_THRESHOLD).sum().clamp(1, MAX_QUERY_COUNT))
    queries = queries or trace.scores.topk(count).indices.tolist()
    if not all(0 <= query < len(trace.scores) for query in queries):
        raise InputError(f"--queries must be in 0..{len(trace.scores) - 1}, got {queries}.")

    if trace.values:
        plot_attention(image, trace, queries[:4])
    else:
        log_message("Skipped attention.png: the last layer has no cross_attn with a `value` layer.")

    anchors = trace.output.anchors
    has_anchors = anchors is not None and anchors.numel() > 0
    if has_anchors:
        stages = torch.cat([anchors[:, 0], trace.boxes[None]]).detach()[:, queries]
        animate_layers(image, stages, output_directory / "anchors.gif")
        plot_layers(image, stages, config.points)
    else:
        log_message("Skipped layers.png and anchors.gif: this model has no anchors.")

    if has_anchors and not config.proposals:
        plot_learned_anchors(trace.model)
    else:
        log_message("Skipped anchors.png: this model has no learned anchors.")

    if config.patterns > 1:
        plot_patterns(image, trace)

    if trace.uses_equation_4:
        cases = [(config.temperature, w, h) for h in (0.2, 0.8) for w in (0.2, 0.8)]
        plot_priors("modulation", "Modulation by w and h (as in Fig. 6)", config.width, cases)
        cases = [(temperature, 0.5, 0.5) for temperature in (1, 10, 20, 100, 10000)]
        plot_priors("temperature", "Temperature (as in Fig. 7)", config.width, cases)
    else:
        log_message("Skipped modulation.png and temperature.png: this model does not use Eq. 4.")


def write_figures(args: argparse.Namespace) -> None:
    with dab_detr.wrap_errors(f"Cannot write to {args.out}", OSError):
        args.out.mkdir(parents=True, exist_ok=True)
    if args.runs:
        draw_curves(args.runs, args.out / "curves.png")
    if args.weights:
        image = open_image(args.image)
        traces = {name: trace_model(load_model(name, args.model), image) for name in args.weights}
        pixels = np.asarray(image.resize(fit_size(image.size, DRAWING_LONG_SIDE)))
        if len(traces) == 1:
            plot_model(pixels, traces[args.weights[0]], args.queries, args.out)
        else:
            plot_comparison(pixels, traces)
    for name in filter(None, plt.get_figlabels()):
        plt.figure(name).savefig(args.out / f"{name}.png", dpi=120)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--weights", nargs="+", help="run directories, .pt files or Hub model ids")
    parser.add_argument("--model", nargs="+", default=[], help="your variants, as FILE.py:CLASS")
    parser.add_argument("--image", help="input image for --weights")
    parser.add_argument("--queries", nargs="+", type=int, default=[], help="default: top scores")
    parser.add_argument("--runs", nargs="+", help="run directories whose curves to plot")
    parser.add_argument("--out", type=Path, required=True, help="output directory")
    args = parser.parse_args(argv)
    if bool(args.weights) != bool(args.image) or not (args.weights or args.runs):
        parser.error("pass --weights with --image, or --runs, or both")
    try:
        with exit_on_input_error():
            write_figures(args)
    finally:
        plt.close("all")
    log_message(f"Figures saved to {args.out}")


if __name__ == "__main__":
    main()
