"""Anchor DETR (Wang et al., arXiv 2109.07107): a query is a learned anchor point and a pattern.

    python extras/anchor_detr.py --coco DIR [any flag of train.py]

One position can contain several objects, so each point has three queries. They differ in their
initial content: the pattern embeddings, which all points share. One MLP encodes the positions of
both points and tokens, so a query is similar to nearby keys. The cross-attention is row-column
decoupled attention (RCDA).

Unlike in the paper, the encoder uses full attention. `--anchors` is the number of points.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    DETR_TEMPERATURE,
    Config,
    Decoder,
    Memory,
    Output,
    PositionalQuery,
    make_linear,
    make_mlp,
    merge_heads,
    sample_uniform_logits,
    sine_encoding,
    split_heads,
)
from dab_quick import get_cell_centers, make_detr_encoder
from extras.detr import QUICK_OFF

ANCHORED_POSITION_GAIN = 8  # with Config.anchored, position initially dominates content


class AxisAttention(nn.Module):
    """Attention weights along one axis of the feature map."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = make_linear(config.width, config.width, zero_bias=True)
        self.key = make_linear(config.width, config.width, zero_bias=True)
        if config.anchored:  # not the paper: equal projections preserve dot-product similarity
            self.key.load_state_dict(self.query.state_dict())

    def forward(self, queries: Tensor, keys: Tensor, valid: Tensor) -> Tensor:
        """`queries` (B, Q, D), `keys` (B, K, D) and `valid` (B, K) -> (B, heads, Q, K)."""
        q = split_heads(self.query(queries), self.heads)
        k = split_heads(self.key(keys), self.heads)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return scores.masked_fill(~valid[:, None, None], -torch.inf).softmax(dim=-1)


class RowColumnAttention(nn.Module):
    """A cell's weight is its row's times its column's, so a query needs rows + columns weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.over_rows = AxisAttention(config)
        self.over_columns = AxisAttention(config)
        self.value = make_linear(width, width)
        self.out = make_linear(width, width, zero_bias=True)
        self.norm = nn.LayerNorm(width)

    def compute_weights(
        self, content: Tensor, positional_query: PositionalQuery, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Return the weights (B, heads, Q, rows) and (B, heads, Q, columns)."""
        valid = memory.valid  # (B, rows, columns)
        mask = valid[..., None]
        feature_map = memory.tokens.unflatten(1, valid.shape[1:]) * mask
        row_means = feature_map.sum(dim=2) / mask.sum(dim=2).clamp(min=1)  # (B, rows, D)
        column_means = feature_map.sum(dim=1) / mask.sum(dim=1).clamp(min=1)  # (B, columns, D)

        point_y, point_x = positional_query.centre.chunk(2, dim=-1)
        row_y, column_x = memory.position.split(list(valid.shape[1:]), dim=1)
        row_weights = self.over_rows(content + point_y, row_means + row_y, valid[:, :, 0])
        column_weights = self.over_columns(content + point_x, column_means + column_x, valid[:, 0])
        return row_weights, column_weights

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        row_weights, column_weights = self.compute_weights(content, positional_query, memory)
        values = split_heads(self.value(memory.tokens), self.heads)
        values = values.unflatten(2, memory.valid.shape[1:])  # (B, heads, rows, columns, D / heads)

        # Reduce over the columns, which leaves one value for each row, and then over the rows.
        row_values = torch.einsum("bhqc,bhrcd->bhqrd", column_weights, values)
        attn_output = (row_weights[..., None] * row_values).sum(dim=-2)
        return self.norm(content + self.out(merge_heads(attn_output)))


class AnchorDecoder(Decoder):
    def __init__(self, config: Config) -> None:
        super().__init__(
            config, lambda _: RowColumnAttention(config), scale_center=False, activation=nn.ReLU
        )
        self.coordinate_head = make_mlp(config.width, config.width, config.width)
        if config.anchored:
            self.coordinate_head[-1].get_parameter("weight").data *= ANCHORED_POSITION_GAIN

    def encode_coordinates(self, coordinates: Tensor) -> Tensor:
        """The position encoding that queries and keys share: (...) -> (..., D)."""
        width = self.config.width
        encoding = sine_encoding(coordinates[..., None], 2 * width, self.config.temperature)
        return self.coordinate_head(encoding)

    def forward(
        self, content: Tensor, anchors: Tensor, memory: Memory, attn_mask: Tensor | None = None
    ) -> Output:
        # The keys' positions are each row's y and then each column's x: (B, rows + columns, D).
        cell_centers = get_cell_centers(memory.valid).unflatten(1, memory.valid.shape[1:])
        coordinates = torch.cat([cell_centers[:, :, 0, 1], cell_centers[:, 0, :, 0]], dim=1)
        memory = memory._replace(position=self.encode_coordinates(coordinates))
        return super().forward(content, anchors, memory, attn_mask)

    def locate(self, anchors: Tensor, content: Tensor, first: bool) -> PositionalQuery:
        yx = anchors[:1, :, :2].flip(-1)  # the points are the same in every image
        positional_query = super().locate(anchors[:1], content, first)  # for the self-attention
        center = self.encode_coordinates(yx).flatten(2)  # (1, Q, 2D)
        return positional_query._replace(centre=center)


class AnchorDETR(DABDETR):
    preset = {"patterns": 3, "temperature": float(DETR_TEMPERATURE)}
    limits = QUICK_OFF | {"points": (True,), "update": (False,), "modulate": (False,)}

    def init_queries(self) -> None:
        super().init_queries()
        self.centres.data.copy_(sample_uniform_logits(self.config.anchors))  # uniform, not normal

    def make_encoder(self, channels: int) -> nn.Module:
        return make_detr_encoder(self.config, channels)

    def make_decoder(self) -> nn.Module:
        return AnchorDecoder(self.config)


if __name__ == "__main__":
    train.main(kind=AnchorDETR)
