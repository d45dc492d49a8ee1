"""A YOLOv2-style one-stage detector (Redmon and Farhadi, arXiv 1612.08242), the design that DETR
replaced, with Anchor Box Optimization (Zhong et al., arXiv 1812.00469).

    python extras/dense.py --coco DIR [--shapes uniform] [--no-learn-shapes] [any flag of train.py]

There is no decoder. Every cell of the encoder's feature map predicts a box for each of five anchor
shapes. Targets are assigned by a rule, not by matching. Neighboring anchors then predict
duplicates, which NMS removes; `--anchors` is the number of boxes before NMS.

The shapes are hyperparameters unless they are learned. A run plots them in shapes.png.
Unlike in the papers, objectness has a focal loss, and the warm-up is a fraction of the run.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_iou, sigmoid_focal_loss

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    PRIOR_LOGIT,
    AnyTargets,
    Config,
    InputError,
    Memory,
    Output,
    TensorDict,
    disable_autocast,
    prepare_targets,
    xyxy,
)
from dab_quick import ExtendedOutput, get_cell_centers, get_cell_size
from dab_tools.data.records import Split
from dab_tools.hooks import Hooks, WithHooks
from extras.detr import NO_ANCHORS
from extras.shape_plot import draw_anchor_shapes

# The paper's initial shapes, as (w, h) in cells of a 13 x 13 feature map.
INITIAL_SHAPES = {"identical": [(5, 5)] * 5, "uniform": [(3, 3), (3, 9), (9, 9), (9, 3), (6, 6)]}
YOLO_MAP_SIZE = 13
NUM_SHAPES = 5
SHAPE_GAIN = 20  # scales the learned log sizes, since Adam moves a weight by only about lr a step
INITIAL_OFFSET_STD = 0.1  # of the log size offsets; BatchNorm's default of 1 would hide the shapes
WARMUP_FRACTION = 0.25  # of the run
INITIAL_TEMPERATURE = 2  # of the soft assignment
MIN_TEMPERATURE = 1e-3  # below this, the assignment is hard
BOX_WEIGHT = 5
IGNORE_IOU_THRESHOLD = 0.6  # a prediction with a higher IoU is not trained as background
NMS_IOU_THRESHOLD = 0.5
PLOT_FILE = "shapes.png"


@dataclass
class DenseConfig(Config):
    shapes: Annotated[Literal["identical", "uniform", "k-means"], "initial shapes"] = "k-means"
    learn_shapes: Annotated[bool, "learn the shapes by Anchor Box Optimization"] = True


class DenseOutput(ExtendedOutput):
    """The class logits and boxes of all S * 5 anchors, before NMS."""

    objectness: Tensor  # (B, S, 5), as logits
    valid: Tensor  # (B, rows, columns)


class DenseHead(nn.Module):
    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        width = config.width
        self.hidden = nn.Sequential(nn.Conv2d(width, width, kernel_size=3, padding=1), nn.ReLU())
        self.per_shape = nn.Sequential(nn.Linear(width, NUM_SHAPES * width // 2), nn.ReLU())
        self.class_head = nn.Linear(width // 2, config.num_classes)
        self.object_head = nn.Linear(width // 2, 1)
        self.box_head = nn.Linear(width // 2, 4)
        nn.init.constant_(self.object_head.bias, PRIOR_LOGIT)

        # With k-means, ShapeHooks overwrites the initial shapes when the dataset has been read.
        initial_shapes = INITIAL_SHAPES.get(config.shapes, INITIAL_SHAPES["uniform"])
        self.first_shapes = nn.Buffer(torch.tensor(initial_shapes) / YOLO_MAP_SIZE)
        self.growth = nn.Parameter(torch.zeros(NUM_SHAPES, 2), requires_grad=config.learn_shapes)
        self.norm = nn.BatchNorm1d(NUM_SHAPES * 2) if config.learn_shapes else None
        if self.norm:
            # With a zero bias the size offsets have mean 0, so the shapes must fit the mean size.
            self.norm.bias.requires_grad_(False)
            nn.init.constant_(self.norm.weight, INITIAL_OFFSET_STD)

    def get_log_shapes(self) -> Tensor:
        """Return each shape's (log w, log h): (5, 2)."""
        return self.first_shapes.log() + SHAPE_GAIN * self.growth

    def forward(self, memory: Memory) -> DenseOutput:
        valid = memory.valid
        feature_map = memory.tokens.mT.unflatten(-1, valid.shape[1:]) * valid[:, None]
        hidden = self.hidden(feature_map).flatten(2).mT  # (B, S, D)
        features = self.per_shape(hidden).unflatten(-1, (NUM_SHAPES, -1)).float()  # (B, S, 5, D/2)
        with disable_autocast(features):
            logits = self.class_head(features)
            objectness = self.object_head(features)[..., 0]
            shift, log_scale = self.box_head(features).chunk(2, dim=-1)
            if self.norm:
                log_scale = self.norm(log_scale.flatten(2).mT).mT.view_as(shift)

        # A box's center stays in its cell, and its size is relative to its anchor shape.
        cell_offsets = (shift.sigmoid() - 0.5) * get_cell_size(valid)[:, None]
        centers = get_cell_centers(valid)[:, :, None] + cell_offsets
        sizes = (self.get_log_shapes() + log_scale).exp()
        boxes = torch.cat([centers, sizes], dim=-1).flatten(1, 2)[None]
        output = DenseOutput(logits.flatten(1, 2)[None], boxes, anchors=boxes[:0])
        output.objectness = objectness
        output.valid = valid
        return output


def assign_shapes(log_shapes: Tensor, target_sizes: Tensor, temperature: float) -> Tensor:
    """Return each target's weights for the shapes of its cell: (N, 5).

    At temperature 0, the shape with the highest IoU has weight 1. A badly initialized shape would
    then never be trained, so the assignment is soft during the warm-up.
    """
    shapes = log_shapes.detach().exp()
    intersection = torch.minimum(target_sizes[:, None], shapes).prod(dim=-1)  # with equal centers
    union = target_sizes.prod(dim=-1, keepdim=True) + shapes.prod(dim=-1) - intersection
    iou = intersection / union
    if temperature < MIN_TEMPERATURE:
        return F.one_hot(iou.argmax(dim=-1), NUM_SHAPES).float()
    return (iou.log() / temperature).softmax(dim=-1)


def apply_nms(output: DenseOutput, count: int) -> Output:
    """Return each image's top `count` boxes. Those that NMS suppresses get a score of 0."""
    objectness = output.objectness.sigmoid() * output.valid.flatten(1)[..., None]
    class_scores = output.logits[0].softmax(dim=-1) * objectness.flatten(1)[..., None]
    scores, labels = class_scores.max(dim=-1)  # (B, S * 5) each
    scores, top_indices = scores.topk(min(count, scores.shape[1]))
    boxes = output.boxes[0].take_along_dim(top_indices[..., None], dim=1)
    labels = labels.gather(1, top_indices)

    logits = torch.full_like(class_scores[:, : scores.shape[1]], -torch.inf)
    for image in range(len(boxes)):
        keep = batched_nms(xyxy(boxes[image]), scores[image], labels[image], NMS_IOU_THRESHOLD)
        logits[image, keep, labels[image, keep]] = scores[image, keep].logit()
    return Output(logits[None], boxes[None], anchors=boxes[None][:0])


def get_box_sizes(split: Split) -> np.ndarray:
    """Return every ground-truth box's (w, h), relative to its image."""
    sizes = []
    for record in split.records:
        boxes_xyxy = record.boxes_xyxy[~record.is_crowd]
        sizes.append((boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]) / record.size)
    return np.vstack(sizes)


class ShapeHooks(Hooks["Dense"]):
    output_files = (PLOT_FILE,)

    def before_training(self, model: "Dense", train_set: Split) -> None:
        if model.config.shapes == "k-means":
            log_sizes = np.log(get_box_sizes(train_set))
            centroids, _ = kmeans(log_sizes, min(NUM_SHAPES, len(log_sizes)), rng=0)
            shapes = np.resize(np.exp(centroids), (NUM_SHAPES, 2))  # repeated if there are too few
            model.decoder.first_shapes.copy_(torch.from_numpy(shapes))

    def before_step(self, model: "Dense", progress: float) -> None:
        if model.config.learn_shapes:
            model.warmup_weight = max(1 - progress / WARMUP_FRACTION, 0)

    def after_training(self, model: "Dense", train_set: Split, output_directory: Path) -> None:
        initial = model.decoder.first_shapes.numpy(force=True)
        final = model.decoder.get_log_shapes().exp().numpy(force=True)
        draw_anchor_shapes(get_box_sizes(train_set), initial, final, output_directory / PLOT_FILE)


class Dense(WithHooks):
    config_class = DenseConfig
    config: DenseConfig
    decoder: DenseHead
    hooks = ShapeHooks()
    preset = {"anchors": 300}
    limits = NO_ANCHORS
    warmup_weight = 0.0  # ShapeHooks decays it from 1 to 0

    def init_queries(self) -> None:
        """A dense detector has no queries."""

    def make_decoder(self) -> nn.Module:
        return DenseHead(self.config)

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        output = self.decoder(self.encode(images, valid))
        return apply_nms(output, self.config.anchors) if targets is None else output

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        if not isinstance(output, DenseOutput):
            raise InputError("`output` must come from model(images, valid, targets).")
        labels, boxes, counts = prepare_targets(output, targets)
        if num_boxes is None:
            num_boxes = counts.sum().clamp(min=1)
        losses = [
            self.compute_image_loss(output, image, labels[image, :count], boxes[image, :count])
            for image, count in enumerate(counts.tolist())
        ]
        terms = {name: torch.stack([loss[name] for loss in losses]) for name in losses[0]}
        return {name: term.sum() / num_boxes for name, term in terms.items()}

    def compute_image_loss(
        self, output: DenseOutput, image: int, labels: Tensor, target_boxes: Tensor
    ) -> TensorDict:
        valid = output.valid[image]
        boxes = output.boxes[0, image].unflatten(0, (-1, NUM_SHAPES))  # (S, 5, 4)
        logits = output.logits[0, image].unflatten(0, (-1, NUM_SHAPES))  # (S, 5, C)
        target_centers, target_sizes = target_boxes.chunk(2, dim=-1)  # (N, 2) each

        # A target is assigned to the cell that contains its center, and there to a shape.
        cell_wh = get_cell_size(valid[None])[0]
        column, row = (target_centers / cell_wh).minimum(1 / cell_wh - 0.5).long().unbind(dim=-1)
        cell = row * valid.shape[1] + column  # (N,)
        log_shapes = self.decoder.get_log_shapes()
        weights = assign_shapes(log_shapes, target_sizes, INITIAL_TEMPERATURE * self.warmup_weight)

        # A log size is offset + log shape, so this loss has a gradient for the shapes too.
        centers, sizes = boxes[cell].chunk(2, dim=-1)  # (N, 5, 2) each
        target_log_sizes = target_sizes.log()[:, None]
        center_error = ((centers - target_centers[:, None]) / cell_wh).square().sum(dim=-1)
        size_error = (sizes.log() - target_log_sizes).square().sum(dim=-1)
        # Online clustering: during the warm-up, each shape is also regressed to its targets.
        shape_error = (log_shapes - target_log_sizes).square().sum(dim=-1)
        labels = labels[:, None].expand(-1, NUM_SHAPES)
        class_error = F.cross_entropy(logits[cell].mT, labels, reduction="none")

        object_targets = torch.zeros_like(boxes[..., 0]).index_add(0, cell, weights).clamp(max=1)
        iou = box_iou(xyxy(boxes.detach()), xyxy(target_boxes))  # (S, 5, N)
        is_ignored = (iou > IGNORE_IOU_THRESHOLD).any(dim=-1) & (object_targets == 0)
        has_loss = valid.flatten()[:, None] & ~is_ignored
        object_error = sigmoid_focal_loss(output.objectness[image], object_targets)
        return {
            "objectness": BOX_WEIGHT * (has_loss * object_error).sum(),
            "class": (weights * class_error).sum(),
            "box": BOX_WEIGHT * (weights * (center_error + size_error)).sum(),
            "clustering": self.warmup_weight * (weights * shape_error).sum() / 2,
        }


if __name__ == "__main__":
    train.main(kind=Dense)
