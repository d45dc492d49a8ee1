"""SMCA (Gao et al., arXiv 2101.07448): modulate the cross-attention with a Gaussian prior.

    python extras/smca.py --coco DIR [any flag of train.py]

DAB-DETR's attention peaks at the anchor through the dot product of two sine encodings. SMCA makes
the peak explicit: it adds the log of a Gaussian to the attention logits, so the softmax multiplies
the content attention by that Gaussian. Each head predicts its own shift and scale.

Here the Gaussian is relative to the anchor box, which every layer updates. In the paper, a query
embedding predicts the center and the size, and the encoder is multi-scale.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    Config,
    InputError,
    Memory,
    PositionalQuery,
    apply_attention,
    disable_autocast,
    init_constant_output,
    make_linear,
)
from dab_quick import get_cell_centers

MIN_LOGIT = -1e4  # gives a weight of 0, and is within the range of fp16


@dataclass
class SMCAConfig(Config):
    spread: Annotated[float, "initial standard deviation, as a fraction of w and h"] = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.spread > 0:
            raise InputError(f"`spread` must be > 0, got {self.spread}.")


def compute_log_gaussian(mean: Tensor, std: Tensor, cell_centers: Tensor) -> Tensor:
    """Return the unnormalized log density at each token: (B, heads, Q, S).

    `mean` and `std` are (B, heads, Q, 2), and `cell_centers` is (B, S, 2), all as (x, y).
    """
    distance = (cell_centers[:, None, None] - mean[..., None, :]) / std[..., None, :]
    return -0.5 * distance.square().sum(dim=-1)


class GaussianAttention(nn.Module):
    def __init__(self, config: SMCAConfig) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.spread = config.spread
        self.query = make_linear(width, width)
        self.key = make_linear(width, width)
        self.value = make_linear(width, width)
        self.out = make_linear(width, width, zero_bias=True)
        self.norm = nn.LayerNorm(width)

        # Each head's shift (x, y) and log scale (x, y) relative to the anchor, initially 0.
        self.adjust = nn.Linear(width, config.heads * 4)
        init_constant_output(self.adjust, 0)

    def compute_log_prior(self, content: Tensor, anchors: Tensor, memory: Memory) -> Tensor:
        with disable_autocast(content):
            deltas = self.adjust(content).unflatten(-1, (self.heads, 4)).transpose(1, 2)
        shift, log_scale = deltas.chunk(2, dim=-1)  # (B, heads, Q, 2) each
        center, size = anchors[:, None].chunk(2, dim=-1)  # (B, 1, Q, 2) each
        std = self.spread * size * log_scale.exp()
        return compute_log_gaussian(center + shift * size, std, get_cell_centers(memory.valid))

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        log_prior = self.compute_log_prior(content, positional_query.anchors, memory)
        bias = log_prior.clamp(min=MIN_LOGIT)
        if memory.mask is not None:
            bias = bias.masked_fill(~memory.mask, -torch.inf)

        q = self.query(content + positional_query.position)  # added, as in DETR
        k = self.key(memory.tokens + memory.position)
        attn_output = apply_attention(q, k, self.value(memory.tokens), self.heads, bias)
        return self.norm(content + self.out(attn_output))


class SMCA(DABDETR):
    config_class = SMCAConfig
    config: SMCAConfig
    uses_centre = False  # Eq. 4 and Eq. 6 are not used
    limits = {"sides": (False,), "modulate": (False,)}

    def make_cross_attention(self, first: bool) -> nn.Module:
        return GaussianAttention(self.config)


if __name__ == "__main__":
    train.main(kind=SMCA)
