"""DETR's mask head (Carion et al., arXiv 2005.12872, Sec. 4.4) on DAB-DETR's queries.

    python extras/masks.py --demo | --coco DIR [any flag of train.py]

A query that detects an object attends to it, so its per-head attention maps are a coarse mask. A
small feature pyramid upsamples them with the ResNet's higher-resolution stages. The panoptic merge
then assigns each pixel to at most one query, so that the masks are disjoint.

Unlike DETR's, these queries have boxes, and the head uses them: its attention is Eq. 4 at the
predicted box, and the pyramid receives each cell's coordinates relative to that box. Boxes and
masks are trained jointly. There are no "stuff" classes, so an unassigned pixel is background.

Shapes: as in dab_detr.py, and M selected queries.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    FOCAL_ALPHA,
    FOCAL_GAMMA,
    RESNETS,
    AnyTargets,
    Config,
    CrossAttention,
    Decoder,
    Encoder,
    Match,
    Memory,
    Output,
    PositionalQuery,
    TensorDict,
    count_boxes,
    hungarian_match,
    make_linear,
    set_loss,
    split_heads,
)
from dab_quick import ExtendedOutput, get_cell_centers
from dab_tools.segmenting import ObjectHooks, Segmenting
from extras.detr import QUICK_OFF

MIN_CHANNELS = 16  # each pyramid level halves the channels, down to this
NORM_GROUPS = 4  # GroupNorm normalizes each query independently
MAX_RELATIVE_OFFSET = 1  # from a box's center, in units of its size
MAX_MASKS = 100  # per image, as in COCO's evaluation
MASK_WEIGHT = 2


class MaskFeatures(NamedTuple):
    """The inputs of the mask head."""

    memory: Memory
    stages: list[Tensor]  # the ResNet's feature maps from stride 4, without the last
    content: Tensor  # (B, Q, D), from the last layer
    boxes: Tensor  # (B, Q, 4)


class MaskOutput(ExtendedOutput):
    content: Tensor  # (B, Q, D)
    # Only in training:
    match: Match
    mask_logits: Tensor  # (M, H/4, W/4), for the last layer's matched queries


class MaskAttention(CrossAttention):
    """Eq. 4's attention weights. It has only the projections that `queries_and_keys` uses."""

    def __init__(self, config: Config) -> None:
        nn.Module.__init__(self)
        self.heads = config.heads
        self.query_content = make_linear(config.width, config.width)
        self.key_content = make_linear(config.width, config.width)
        self.key_pos = make_linear(config.width, config.width)
        self.query_pos_sine = make_linear(config.width, config.width)
        self.query_pos = None

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        """Return attention maps (B, Q, heads, rows, columns), scaled to a mean of 1."""
        q, k = self.queries_and_keys(content, positional_query, memory)
        q, k = split_heads(q, self.heads), split_heads(k, self.heads)
        scores = q @ k.mT / q.shape[-1] ** 0.5  # (B, heads, Q, S)
        valid = memory.valid.flatten(1)[:, None, None]
        weights = scores.masked_fill(~valid, -torch.inf).softmax(dim=-1)
        weights = weights * valid.sum(dim=-1, keepdim=True)
        return weights.transpose(1, 2).unflatten(-1, memory.valid.shape[1:])


class MaskDecoder(Decoder):
    def __init__(self, config: Config, make_cross_attention: Callable[[bool], nn.Module]) -> None:
        super().__init__(config, make_cross_attention)
        self.mask_attention = MaskAttention(config)

    def predict(self, content: Tensor, anchors: Tensor) -> Output:
        output = MaskOutput(*super().predict(content, anchors))
        output.content = content[-1]
        return output


class PyramidLevel(nn.Module):
    """Upsample the queries' features, and add the image's features and box-relative coordinates."""

    def __init__(self, in_channels: int, image_channels: int, out_channels: int) -> None:
        super().__init__()
        self.from_coarser = nn.Conv2d(in_channels, out_channels, kernel_size=1)
        self.from_image = nn.Conv2d(image_channels, out_channels, kernel_size=1)
        self.from_place = nn.Linear(2, out_channels)  # projects the coordinates
        self.blend = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, kernel_size=3, padding=1),
            nn.GroupNorm(NORM_GROUPS, out_channels),
            nn.ReLU(),
        )

    def forward(
        self, x: Tensor, feature_map: Tensor, image_indices: Tensor, coordinates: Tensor
    ) -> Tensor:
        x = F.interpolate(self.from_coarser(x), feature_map.shape[2:], mode="bilinear")
        position = self.from_place(coordinates).movedim(-1, 1)
        return self.blend(x + self.from_image(feature_map)[image_indices] + position)


def get_relative_coordinates(boxes: Tensor, valid: Tensor) -> Tensor:
    """Return each cell's (x, y), which runs from -1 to 1 across its box: (M, rows, columns, 2)."""
    center, size = boxes[:, None].chunk(2, dim=-1)
    offsets = (get_cell_centers(valid) - center) / size
    offsets = offsets.clamp(-MAX_RELATIVE_OFFSET, MAX_RELATIVE_OFFSET)
    return 2 * offsets.unflatten(1, valid.shape[1:])


def merge_panoptic(logits: Tensor) -> Tensor:
    """Assign each pixel to its highest positive logit: logits (K, H, W) -> masks (K, H, W)."""
    background = logits.new_zeros(1, *logits.shape[1:])  # a probability of 0.5
    segment_map = torch.cat([logits, background]).argmax(dim=0)
    return segment_map == torch.arange(len(logits), device=logits.device)[:, None, None]


def compute_mask_losses(logits: Tensor, targets: Tensor) -> TensorDict:
    """Both inputs are (M, pixels). The dice loss, like GIoU, is independent of object size."""
    focal = sigmoid_focal_loss(logits, targets, FOCAL_ALPHA, FOCAL_GAMMA).mean(dim=1)
    masks = logits.sigmoid()
    dice = (2 * (masks * targets).sum(dim=1) + 1) / (masks.sum(dim=1) + targets.sum(dim=1) + 1)
    return {"mask": focal.sum(), "dice": (1 - dice).sum()}


class MaskDETR(Segmenting):
    encoder: Encoder
    decoder: MaskDecoder
    hooks = ObjectHooks()
    limits = QUICK_OFF | {"backbone": RESNETS, "stages": (3, 2, 4)}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pyramid = nn.ModuleList()
        in_channels = config.heads
        for level in range(config.stages):  # from the encoder's stride down to stride 4
            stage_channels = self.encoder.input_projection.in_channels // 2**level
            image_channels = stage_channels if level else config.width
            halved_channels = config.width // 2 ** (level + 1)
            out_channels = max(halved_channels // NORM_GROUPS * NORM_GROUPS, MIN_CHANNELS)
            self.pyramid.append(PyramidLevel(in_channels, image_channels, out_channels))
            in_channels = out_channels
        self.mask_head = nn.Conv2d(in_channels, 1, kernel_size=3, padding=1)

    def make_decoder(self) -> nn.Module:
        return MaskDecoder(self.config, self.make_cross_attention)

    def predict_boxes(
        self, images: Tensor, valid: Tensor | None
    ) -> tuple[MaskOutput, MaskFeatures]:
        """DABDETR.forward, which also returns the intermediate features."""
        feature_map = images
        stages = []
        for name, module in self.backbone.named_children():
            feature_map = module(feature_map)
            if name.startswith("layer"):
                stages.append(feature_map)
        memory = self.encoder(stages.pop(), valid)
        output = self.decoder(*self.queries(len(images)), memory)
        return output, MaskFeatures(memory, stages, output.content, output.boxes[-1].detach())

    def predict_masks(
        self, features: MaskFeatures, valid: Tensor, image_indices: Tensor, query_indices: Tensor
    ) -> Tensor:
        """Return logits (M, H/4, W/4) for the selected queries. All Q would be too expensive."""
        memory, stages, content, boxes = features
        positional_query = self.decoder.locate(boxes, content, first=False)
        attention_maps = self.decoder.mask_attention(content, positional_query, memory)
        x = attention_maps[image_indices, query_indices]  # (M, heads, rows, columns)
        boxes = boxes[image_indices, query_indices]

        encoded = memory.tokens.mT.unflatten(-1, memory.valid.shape[1:])
        for level, feature_map in zip(self.pyramid, [encoded, *reversed(stages)], strict=True):
            valid_cells = F.interpolate(valid[:, None].byte(), feature_map.shape[2:])[:, 0].bool()
            coordinates = get_relative_coordinates(boxes, valid_cells[image_indices])
            x = level(x, feature_map, image_indices, coordinates)
        return self.mask_head(x)[:, 0].float()

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        output, features = self.predict_boxes(images, valid)
        if targets is not None:
            if valid is None:
                valid = torch.ones_like(images[:, 0], dtype=torch.bool)
            output.match = hungarian_match(output, targets)
            matched = output.match.is_positive[-1].nonzero(as_tuple=True)
            output.mask_logits = self.predict_masks(features, valid, *matched)
        return output

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        assert isinstance(output, MaskOutput), "output must come from forward(..., targets)"
        assert isinstance(targets, list), 'targets must be dicts with "masks"'
        if num_boxes is None:
            num_boxes = count_boxes(targets)
        match = output.match
        per_image = zip(targets, match.target_indices[-1], match.is_positive[-1])
        target_masks = torch.cat(  # (M, H, W)
            [target["masks"][indices[is_positive]] for target, indices, is_positive in per_image]
        )

        logits = F.interpolate(output.mask_logits[:, None], target_masks.shape[1:], mode="bilinear")
        mask_losses = compute_mask_losses(logits.flatten(1), target_masks.flatten(1).float())
        losses = set_loss(output, targets, num_boxes, match, self.config.iou_aware)
        return losses | {name: MASK_WEIGHT * loss / num_boxes for name, loss in mask_losses.items()}

    def segment(self, image: Tensor, threshold: float) -> TensorDict:
        output, features = self.predict_boxes(image, None)
        scores, labels = output.logits[-1, 0].sigmoid().max(dim=-1)
        scores, query_indices = scores.topk(min(MAX_MASKS, len(scores)))
        labels = labels[query_indices]
        valid = torch.ones_like(image[:, 0], dtype=torch.bool)
        logits = self.predict_masks(features, valid, torch.zeros_like(query_indices), query_indices)

        is_confident = scores >= threshold
        upsampled = F.interpolate(logits[is_confident, None], image.shape[2:], mode="bilinear")
        masks = merge_panoptic(upsampled[:, 0])
        is_visible = masks.flatten(1).any(dim=1)
        return {
            "labels": labels[is_confident][is_visible],
            "scores": scores[is_confident][is_visible],
            "masks": masks[is_visible],
            "all_labels": labels,
            "all_scores": scores,
            "all_logits": logits,
            "query_logits": output.logits[-1],
            "query_boxes": output.boxes[-1],
        }


if __name__ == "__main__":
    train.main(kind=MaskDETR)
