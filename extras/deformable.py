"""Deformable attention (Zhu et al., arXiv 2010.04159): sample a few points, not the whole image.

    python extras/deformable.py --coco DIR [any flag of train.py]

There are no keys. A query predicts sampling offsets around its anchor, and a weight for each
sample. Distant tokens cannot affect it, and its cost is independent of the image size, so it can
also use the backbone's high-resolution feature maps.

Unlike in the paper, only the decoder is deformable. The encoder uses full attention on the
coarsest feature map, and there are three levels, not four. Offsets scale with the anchor's w and h.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    RESNETS,
    Backbone,
    Config,
    Memory,
    PositionalQuery,
    check_minimum,
    disable_autocast,
    init_constant_output,
    make_linear,
)

MAX_LEVELS = 3


@dataclass
class DeformableConfig(Config):
    samples: Annotated[int, "sampling points for each head and feature level"] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum(1, self, "samples")


class Level(NamedTuple):
    feature_map: Tensor  # (B, rows, columns, D)
    valid: Tensor  # (B, rows, columns)


class MultiScaleMemory(NamedTuple):
    """The fields of Memory, followed by the feature levels, finest first."""

    tokens: Tensor
    position: Tensor
    mask: Tensor | None
    valid: Tensor
    levels: list[Level]


def sample_levels(levels: list[Level], points: Tensor, weights: Tensor) -> Tensor:
    """Return each head's weighted sum of its own channels at its own points: (B, Q, D).

    `weights` is (B, Q, heads, levels, samples). `points` adds an axis of (x, y), relative to the
    unpadded image.
    """
    heads = points.shape[2]
    attn_output = torch.zeros((), device=points.device)
    for index, (feature_map, valid) in enumerate(levels):
        feature_map = feature_map.float().masked_fill(~valid[..., None], 0)  # as outside the image
        valid_ratio_x = valid[:, 0].float().mean(dim=1)
        valid_ratio_y = valid[:, :, 0].float().mean(dim=1)
        valid_ratios = torch.stack([valid_ratio_x, valid_ratio_y], dim=-1)
        padded_points = points[:, :, :, index] * valid_ratios[:, None, None, None]

        # Heads are folded into the batch dimension, and grid_sample expects coordinates in -1..1.
        values = feature_map.permute(0, 3, 1, 2).unflatten(1, (heads, -1)).flatten(0, 1)
        coordinates = 2 * padded_points.transpose(1, 2).flatten(0, 1) - 1
        sampled = F.grid_sample(values, coordinates, align_corners=False)
        sampled = sampled.unflatten(0, (-1, heads))  # (B, heads, D / heads, Q, samples)
        level_weights = weights[:, :, :, index].transpose(1, 2)  # (B, heads, Q, samples)
        attn_output = attn_output + (sampled * level_weights[:, :, None]).sum(dim=-1)
    return attn_output.flatten(1, 2).mT


class DeformableAttention(nn.Module):
    def __init__(self, config: DeformableConfig) -> None:
        super().__init__()
        width = config.width
        self.layout = (config.heads, min(MAX_LEVELS, config.stages), config.samples)
        self.offsets = nn.Linear(width, math.prod(self.layout) * 2)  # in units of w / 2, h / 2
        self.weights = nn.Linear(width, math.prod(self.layout))
        self.value = make_linear(width, width)
        self.out = make_linear(width, width, zero_bias=True)
        self.norm = nn.LayerNorm(width)

        # Initially a head's points have equal weights, and lie on a ray from the center to an edge.
        init_constant_output(self.weights, 0)
        init_constant_output(self.offsets, 0)
        angles = 2 * math.pi * torch.arange(config.heads) / config.heads
        rays = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf)
        radii = torch.arange(1, config.samples + 1) / config.samples
        self.offsets.bias.data.view(*self.layout, 2).copy_(rays[:, None, None] * radii[:, None])

    def forward(
        self, content: Tensor, positional_query: PositionalQuery, memory: MultiScaleMemory
    ) -> Tensor:
        query = content + positional_query.position
        with disable_autocast(query):
            offsets = self.offsets(query).unflatten(-1, (*self.layout, 2))
            scores = self.weights(query).unflatten(-1, self.layout)
        weights = scores.flatten(-2).softmax(dim=-1).view_as(scores)  # over a head's points
        center, size = positional_query.anchors[:, :, None, None, None].chunk(2, dim=-1)

        values = [Level(self.value(level.feature_map), level.valid) for level in memory.levels]
        attn_output = sample_levels(values, center + offsets * size / 2, weights)
        return self.norm(content + self.out(attn_output))


class Deformable(DABDETR):
    config_class = DeformableConfig
    config: DeformableConfig
    uses_centre = False  # Eq. 4 and Eq. 6 are not used
    limits = {"sides": (False,), "modulate": (False,), "backbone": RESNETS}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        assert isinstance(self.backbone, Backbone)
        self.finer = nn.ModuleDict()
        for stage in range(max(config.stages - MAX_LEVELS, 0) + 1, config.stages):
            channels = self.backbone.channels // 2 ** (config.stages - stage)
            projection = make_linear(channels, config.width)
            self.finer[f"layer{stage}"] = nn.Sequential(projection, nn.LayerNorm(config.width))

    def make_cross_attention(self, first: bool) -> nn.Module:
        return DeformableAttention(self.config)

    def encode(self, images: Tensor, valid: Tensor | None) -> Memory:
        pixel_mask = torch.ones_like(images[:, :1]) if valid is None else valid[:, None].byte()
        levels = []
        feature_map = images
        for name, stage in self.backbone.named_children():
            feature_map = stage(feature_map)
            if name in self.finer:
                level_valid = F.interpolate(pixel_mask, feature_map.shape[2:])[:, 0].bool()
                levels.append(Level(self.finer[name](feature_map.movedim(1, -1)), level_valid))

        memory = self.encoder(feature_map, valid)
        levels.append(Level(memory.tokens.unflatten(1, feature_map.shape[2:]), memory.valid))
        return MultiScaleMemory(*memory, levels)  # type: ignore[return-value, call-arg]


if __name__ == "__main__":
    train.main(kind=Deformable)
