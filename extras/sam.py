"""SAM-DETR (Zhang et al., arXiv 2203.06883): resample each query from the encoded image.

    python extras/sam.py --coco DIR [any flag of train.py]

Cross-attention matches queries with keys, which initially lie in unrelated embedding spaces. So
RoIAlign first extracts the anchor's region of the encoder's output, and each head predicts a
salient point in it. The feature and the position at that point become the head's query. Queries and
keys then share a space from step 0, and a head attends near its point and to similar features.

Unlike in the paper, every layer updates the anchors, the RoI is 5 x 5 and not 7 x 7, queries and
keys share their projections, and content and position are concatenated as in Eq. 4.
"""

import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    Config,
    Memory,
    PositionalQuery,
    apply_attention,
    concat_per_head,
    disable_autocast,
    init_constant_output,
    make_linear,
    make_position_projection,
    sine_encoding,
    xyxy,
)
from dab_quick import apply_per_head, get_cell_centers, get_cell_size

ROI_SIZE = 5  # bins along each side
ROI_CHANNELS = 16  # of each bin, after the projection from which the points are predicted
POSITION_GAIN = 2.5  # equal to Eq. 6's initial w_ref / w with Config.anchored


def extract_rois(memory: Memory, anchors: Tensor) -> Tensor:
    """Apply RoIAlign to the tokens under each anchor: (B * Q, D, ROI_SIZE, ROI_SIZE)."""
    feature_map = memory.tokens.float().mT.unflatten(-1, memory.valid.shape[1:])
    boxes_in_cells = xyxy(anchors).clamp(0, 1) / get_cell_size(memory.valid).repeat(1, 1, 2)
    return roi_align(feature_map, list(boxes_in_cells), ROI_SIZE, sampling_ratio=1, aligned=True)


class AlignedAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.config = config
        self.squeeze = make_linear(width, ROI_CHANNELS)
        self.choose = nn.Linear(ROI_CHANNELS * ROI_SIZE**2, config.heads * 2)  # the salient points
        self.gate = make_linear(width, width)  # the previous content reweights the new query
        self.what = make_linear(width, width)  # the content projection of queries and keys
        self.place = make_linear(width, width, zero_bias=True)  # their position projection
        self.value = make_linear(width, width)
        self.out = make_linear(width, width, zero_bias=True)
        self.norm = nn.LayerNorm(width)

        # Initially the points lie on a circle, and each head's positional score peaks at its point.
        init_constant_output(self.choose, 0)
        angles = 2 * math.pi * torch.arange(config.heads) / config.heads
        self.choose.bias.data = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten()
        self.place.weight.data = make_position_projection(config)

    def sample_salient_points(self, anchors: Tensor, memory: Memory) -> tuple[Tensor, Tensor]:
        """Return each head's point (x, y), (B, Q, heads, 2), and its feature, (B, Q, heads, D)."""
        with disable_autocast(anchors):
            rois = extract_rois(memory, anchors.detach())
            hidden = self.squeeze(rois.flatten(2).mT).relu().flatten(1)
            roi_points = self.choose(hidden).tanh().unflatten(-1, (1, -1, 2))  # in -1..1
            features = F.grid_sample(rois, roi_points, padding_mode="border", align_corners=False)

        query_shape = anchors.shape[:2]
        top_left, bottom_right = xyxy(anchors).clamp(0, 1)[:, :, None].chunk(2, dim=-1)
        fractions = (roi_points[:, 0].unflatten(0, query_shape) + 1) / 2  # in 0..1
        points = top_left.lerp(bottom_right, fractions)
        return points, features[:, :, 0].mT.unflatten(0, query_shape)

    def encode_points(self, xy: Tensor) -> Tensor:
        return sine_encoding(xy.flip(-1), self.config.width, self.config.temperature)

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        heads = self.config.heads
        points, features = self.sample_salient_points(positional_query.anchors, memory)
        q_content = apply_per_head(self.what, features) * self.gate(content).sigmoid()  # (B, Q, D)
        q_position = apply_per_head(self.place, POSITION_GAIN * self.encode_points(points))
        k_content = self.what(memory.tokens)  # (B, S, D)
        k_position = self.place(self.encode_points(get_cell_centers(memory.valid)))

        q = concat_per_head(q_content, q_position, heads)
        k = concat_per_head(k_content, k_position, heads)
        attn_output = apply_attention(q, k, self.value(memory.tokens), heads, memory.mask)
        return self.norm(content + self.out(attn_output))


class SAMDETR(DABDETR):
    uses_centre = False  # Eq. 4 and Eq. 6 are not used
    limits = {"sides": (False,), "modulate": (False,)}

    def make_cross_attention(self, first: bool) -> nn.Module:
        return AlignedAttention(self.config)


if __name__ == "__main__":
    train.main(kind=SAMDETR)
