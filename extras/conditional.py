"""Conditional DETR (Meng et al., arXiv 2108.06152): a query embedding predicts a reference point.

    python extras/conditional.py --coco DIR [any flag of train.py]

The query is still DETR's free embedding, but an MLP maps it to a point. The point's sine encoding
is compared with the tokens' positions separately from the content, so the content no longer has to
learn localization. DAB-DETR adopted that cross-attention as its Eq. 4, so this file reuses its
layers. The point has no size and is never updated. `--anchors` is the number of queries.

Unlike the paper's recipe, ours has no dropout.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    DETR_TEMPERATURE,
    HUB_KEY_RENAMES,
    AnyTargets,
    Config,
    CrossAttention,
    Decoder,
    Output,
    PositionalQuery,
    TensorDict,
    disable_autocast,
    get_anchor_temperature,
    make_mlp,
    read_weights,
    sine_encoding,
)
from dab_quick import make_detr_encoder
from extras.detr import QUICK_OFF, read_detr_config

CLASS_WEIGHT = 2  # in both the loss and the matching cost; DAB-DETR's loss uses 1
NEUTRAL_SIZE = 0.5  # its logit is 0, so the box head predicts w and h directly
KEY_RENAMES = {
    r"\.sa_": ".self_attn.",
    r"\.(ca_|encoder_attn[._])": ".cross_attn.",
    r"\.q(content|pos)": r".query_\1",
    r"\.k(content|pos)": r".key_\1",
    r"(decoder\..*)\.v_proj": r"\1.value",
    r"ref_point_head\.layers\.0": "point_head.0",
    r"ref_point_head\.layers\.1": "point_head.2",
}


class ConditionalDecoder(Decoder):
    """DAB-DETR's decoder, whose `anchors` argument holds the query embeddings (B, Q, D)."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, lambda first: CrossAttention(config, first), activation=nn.ReLU)
        self.point_head = make_mlp(config.width, config.width, 2)

    def make_position_head(self) -> nn.Module:
        return nn.Identity()  # the embedding is itself the positional query

    def compute_anchors(self, embeddings: Tensor) -> Tensor:
        with disable_autocast(embeddings):
            points = self.point_head(embeddings).sigmoid()  # (x, y)
        return torch.cat([points, torch.full_like(points, NEUTRAL_SIZE)], dim=-1)

    def locate(self, embeddings: Tensor, content: Tensor, first: bool) -> PositionalQuery:
        anchors = self.compute_anchors(embeddings)
        yx = anchors[..., :2].flip(-1)
        center = sine_encoding(yx, self.config.width, get_anchor_temperature(self.config))
        if self.query_scale and not first:
            # The conditional spatial query: the content scales the point's encoding, which lets
            # each head shift its attention from the point to one of the object's edges.
            center = center * self.query_scale(content)
        return PositionalQuery(anchors, self.position_head(embeddings), center)

    def predict(self, content: Tensor, embeddings: Tensor) -> Output:
        """Every layer predicts its box relative to the same reference point."""
        return super().predict(content, self.compute_anchors(embeddings))


class ConditionalDETR(DABDETR):
    preset = {"temperature": float(DETR_TEMPERATURE)}
    limits = QUICK_OFF | {
        "points": (True,),
        "update": (False,),
        "modulate": (False,),
        "patterns": (0,),
        "fixed_xy": (False,),
    }

    def init_queries(self) -> None:
        config = self.config
        self.query_position_embeddings = nn.Embedding(config.anchors, config.width)

    def make_encoder(self, channels: int) -> nn.Module:
        return make_detr_encoder(self.config, channels)

    def make_decoder(self) -> nn.Module:
        return ConditionalDecoder(self.config)

    def queries(self, batch_size: int) -> tuple[Tensor, Tensor]:
        embeddings = self.query_position_embeddings.weight.repeat(batch_size, 1, 1)
        return torch.zeros_like(embeddings), embeddings

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        losses = super().loss(output, targets, num_boxes, num_images)
        if self.config.iou_aware:  # that loss has its own weight
            return losses
        return losses | {"class": CLASS_WEIGHT * losses["class"]}

    @staticmethod
    def from_transformers(source: str | Path) -> tuple[Config, TensorDict]:
        config = read_detr_config(source, "conditional_detr")
        config = replace(config, points=True, update=False, modulate=False)
        return config, read_weights(source, KEY_RENAMES | HUB_KEY_RENAMES)


if __name__ == "__main__":
    train.main(kind=ConditionalDETR)
