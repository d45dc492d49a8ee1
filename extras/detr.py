"""DETR (Carion et al., arXiv 2005.12872), the baseline that DAB-DETR improves on.

    python extras/detr.py --coco DIR [any flag of train.py]
    python extras/detr.py --coco DIR --eval --weights facebook/detr-resnet-50

Only the decoder and the class loss are new here. A query is a free embedding with no spatial
prior, and `--anchors` is the number of queries. Unlike DETR's own recipe, ours has no dropout.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dab_detr
import train
from dab_detr import (
    DABDETR,
    DETR_TEMPERATURE,
    AnyTargets,
    Config,
    FeedForward,
    Memory,
    Output,
    TensorDict,
    apply_attention,
    make_linear,
)
from dab_quick import make_detr_encoder

NO_OBJECT_WEIGHT = 0.1
# For `limits`: disable the extensions of dab_quick.py, and the fields that require anchor boxes.
QUICK_OFF: dict[str, tuple] = dict.fromkeys(["proposals", "sides", "one_to_many"], (False,))
ANCHOR_FIELDS = ("points", "patterns", "update", "modulate", "fixed_xy", "anchored", "iou_aware")
NO_ANCHORS = QUICK_OFF | {name: (getattr(Config, name),) for name in ANCHOR_FIELDS}


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.out = make_linear(width, width, zero_bias=True)
        self.q = make_linear(width, width)
        self.k = make_linear(width, width)
        self.v = make_linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        attn_output = apply_attention(self.q(q), self.k(k), self.v(v), self.heads, mask)
        return self.norm(x + self.out(attn_output))


class DecoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.cross_attn = Attention(config)
        self.feedforward = FeedForward(config, nn.ReLU)

    def forward(self, content: Tensor, query_pos: Tensor, memory: Memory) -> Tensor:
        with_position = content + query_pos
        content = self.self_attn(content, with_position, with_position, content, None)
        # Content and position are added, whereas Eq. 4 concatenates them.
        keys = memory.tokens + memory.position
        content = self.cross_attn(content, content + query_pos, keys, memory.tokens, memory.mask)
        return self.feedforward(content)


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.class_head = nn.Linear(width, config.num_classes)
        self.no_object = nn.Linear(width, 1)  # separate, so that fine-tuning keeps it
        self.box_head = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 4),
        )

    def forward(self, content: Tensor, query_pos: Tensor, memory: Memory) -> Output:
        content_per_layer = []
        for layer in self.layers:
            content = layer(content, query_pos, memory)
            content_per_layer.append(content)

        hidden = self.norm(torch.stack(content_per_layer))
        with dab_detr.disable_autocast(hidden):
            logits = torch.cat([self.class_head(hidden), self.no_object(hidden)], dim=-1)
            boxes = self.box_head(hidden).sigmoid()
        return Output(logits, boxes, anchors=boxes[:0])  # DETR has no anchors


class DETR(DABDETR):
    preset = {"anchors": 100, "temperature": float(DETR_TEMPERATURE)}
    limits = NO_ANCHORS

    def init_queries(self) -> None:
        config = self.config
        self.query_position_embeddings = nn.Embedding(config.anchors, config.width)

    def make_encoder(self, channels: int) -> nn.Module:
        return make_detr_encoder(self.config, channels)

    def make_decoder(self) -> nn.Module:
        return Decoder(self.config)

    def queries(self, batch_size: int) -> tuple[Tensor, Tensor]:
        query_pos = self.query_position_embeddings.weight.repeat(batch_size, 1, 1)
        return torch.zeros_like(query_pos), query_pos

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        output = super().forward(images, valid)
        if targets is not None:
            return output

        # At inference, convert each query's top class to the sigmoid logit of `postprocess`.
        probabilities = output.logits.softmax(dim=-1)[..., :-1]  # without no-object
        scores, labels = probabilities.max(dim=-1, keepdim=True)
        logits = torch.full_like(probabilities, -torch.inf).scatter(-1, labels, scores.logit())
        return output._replace(logits=logits)

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        # The last logit is no-object, which is not a valid label.
        targets = dab_detr.prepare_targets(output._replace(logits=output.logits[..., :-1]), targets)
        if num_boxes is None:
            num_boxes = targets.counts.sum().clamp(min=1)
        labels = targets.labels[None]  # (1, B, N)
        class_cost = -output.logits.softmax(dim=-1).take_along_dim(labels[:, :, None], dim=-1)
        match = dab_detr.hungarian_match(output, targets, class_cost)

        target_classes = labels.take_along_dim(match.target_indices.clamp(min=0), dim=2)
        target_classes = target_classes.where(match.is_positive, self.config.num_classes)
        errors = F.cross_entropy(output.logits.movedim(-1, 1), target_classes, reduction="none")

        # A weighted mean over the whole batch's queries.
        weights = torch.where(match.is_positive, 1.0, NO_OBJECT_WEIGHT)  # (L, B, Q)
        num_queries = (num_images or len(targets.counts)) * self.config.anchors
        total_weight = (1 - NO_OBJECT_WEIGHT) * num_boxes + NO_OBJECT_WEIGHT * num_queries
        losses = dab_detr.set_loss(output, targets, num_boxes, match)
        return losses | {"class": (weights * errors).sum() / total_weight}

    @staticmethod
    def from_transformers(source: str | Path) -> tuple[Config, TensorDict]:
        config = read_detr_config(source, "detr")
        renames = {"encoder_attn": "cross_attn"} | dab_detr.HUB_KEY_RENAMES
        weights = dab_detr.read_weights(source, renames)
        for part in ("weight", "bias"):
            classes, no_object = weights[f"decoder.class_head.{part}"].split(config.num_classes)
            weights[f"decoder.class_head.{part}"] = classes
            weights[f"decoder.no_object.{part}"] = no_object
        return config, weights


def read_detr_config(source: str | Path, model_type: str) -> Config:
    """Convert the config.json that transformers writes for DETR or Conditional DETR."""
    hub_config = dab_detr.read_hub_config(source)
    dab_detr.check_hub_config(
        hub_config,
        model_type=model_type,
        activation_function="relu",
        position_embedding_type="sine",
        encoder_attention_heads=hub_config["decoder_attention_heads"],
    )
    return Config(
        classes=hub_config["classes"],
        backbone=hub_config["backbone"],
        dc5=hub_config["dc5"],
        width=hub_config["d_model"],
        heads=hub_config["decoder_attention_heads"],
        feedforward=hub_config["decoder_ffn_dim"],
        encoder_layers=hub_config["encoder_layers"],
        decoder_layers=hub_config["decoder_layers"],
        anchors=hub_config["num_queries"],
        temperature=float(DETR_TEMPERATURE),
    )


if __name__ == "__main__":
    train.main(kind=DETR)
