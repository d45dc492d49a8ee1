"""DAB-DETR (Liu et al., ICLR 2022, arXiv 2201.12329): the model, its loss and its weights.

A ResNet and a transformer encoder turn an image into tokens. The decoder attends to them with Q
queries, each of which predicts one object or background. DETR's queries are free embeddings that
take 500 epochs to learn where to attend. Here a query is an anchor box (x, y, w, h): its center
sets where to attend, its size sets how widely, and every layer moves it closer to an object.

Start at DABDETR.forward, and then read Decoder, which is the paper's contribution.

    Eq. 1, 2       an anchor becomes a positional query    Decoder.locate
    Eq. 3          queries attend to each other            SelfAttention
    Eq. 4, 5       queries attend to the image             CrossAttention
    Eq. 6, 7       an anchor's size modulates attention    modulate, Decoder.locate
    Sec. 4.3       each layer updates the anchor           Decoder.move
    Eq. 8          the sinusoid and its temperature        sine_encoding
    App. A         matching and loss                       hungarian_match, set_loss

Part 1 builds and trains the model, and needs nothing below it. Part 2 has `collate_fn`, `detect`,
`save` and `load`.

Shapes: B images of H x W pixels, S tokens, D channels, Q queries, L decoder layers, C classes,
N target boxes, padded over a batch. A box is (center x, center y, w, h) in 0..1 unless its name
states another format. Only the final detections are xyxy in pixels.
We compute what the released weights compute; "PAPER vs CODE" marks where the paper differs.
"""

# Python 3.15 imports these on first use, which saves seconds in a program that never uses them.
__lazy_modules__ = ["scipy.optimize", "torchvision.models", "torchvision.ops"]

import json
import math
import os
import pickle
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import batched
from pathlib import Path
from typing import IO, Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, ImageStat
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.models import get_model
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

# ==================================================================================================
# Part 1: the paper
# ==================================================================================================

TensorDict = dict[str, Tensor]
Targets = list[TensorDict]  # for each image, {"labels": (N,), "boxes": (N, 4)}
ModuleFactory = Callable[[], nn.Module]

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101")
RESNET_STAGES = 4  # each halves the resolution and doubles the channels


@dataclass
class Config:
    """The defaults are the paper's R50 model. Each annotated field is also a flag of train.py."""

    num_classes: int = 91
    classes: tuple[str, ...] = ()  # the class names, if known; they also set `num_classes`
    white: float = 0  # the white level of a dataset's grayscale images, if they exceed 8 bits
    size: Annotated[int, "short side of an image at evaluation; training scales follow it"] = 800

    backbone: Annotated[str, "resnet18, 34, 50 or 101; or detr (not the paper)"] = "resnet50"
    stages: Annotated[int, "ResNet stages to keep: 4 gives stride 32, 3 gives stride 16"] = 4
    dc5: Annotated[bool, "dilate the fourth stage to keep stride 16 (Table 2)"] = False
    imagenet: Annotated[bool, "train.py starts from a pretrained backbone"] = True

    width: Annotated[int, "hidden dimension of the transformer, D"] = 256
    heads: Annotated[int, "number of attention heads"] = 8
    feedforward: Annotated[int, "hidden dimension of a feed-forward block"] = 2048
    encoder_layers: Annotated[int, "number of encoder layers"] = 6
    decoder_layers: Annotated[int, "number of decoder layers (Table 7)"] = 6

    anchors: Annotated[int, "number of anchor boxes; must exceed an image's object count"] = 300
    patterns: Annotated[int, "queries that share an anchor, or 0 for none (Table 2)"] = 0
    temperature: Annotated[float, "T of Eq. 8; anchors keep 10000 unless --anchored"] = 20.0
    points: Annotated[bool, "anchors are points, not boxes (Table 3)"] = False
    update: Annotated[bool, "each layer updates the anchors (Table 3)"] = True
    modulate: Annotated[bool, "an anchor's w and h modulate its attention (Table 3)"] = True
    fixed_xy: Annotated[bool, "freeze the initial anchors at random centers (Table 8)"] = False

    # Not the paper. This file implements the first two, and dab_quick.py the others.
    anchored: Annotated[bool, "initialize attention to peak at the anchor (not the paper)"] = False
    iou_aware: Annotated[bool, "train scores toward the box's IoU (not the paper)"] = False
    proposals: Annotated[bool, "initial anchors are encoder proposals (not the paper)"] = False
    sides: Annotated[bool, "each head attends to one side of the anchor (not the paper)"] = False
    one_to_many: Annotated[bool, "add a one-to-many box loss (not the paper)"] = False
    fine: Annotated[bool, "propose and refine boxes on an FPN level (not the paper)"] = False
    context: Annotated[bool, "add COCO-trained DETR's frozen features (not the paper)"] = False

    def __post_init__(self) -> None:
        if self.classes and self.num_classes == Config.num_classes:
            self.num_classes = len(self.classes)
        check_config(self)

    @property
    def uses_extensions(self) -> bool:
        """True if DABDETR cannot build this config. `fine` and `context` imply `proposals`."""
        return self.proposals or self.sides or self.one_to_many or self.backbone == "detr"


class Memory(NamedTuple):
    """The encoder's output. A token is one cell of the feature map: S = rows * columns."""

    tokens: Tensor  # (B, S, D): each cell's content
    position: Tensor  # (B, S, D): its position encoding, PE(y, x)
    mask: Tensor | None  # (B, 1, 1, S): `valid` as an attention mask; None without padding
    valid: Tensor  # (B, rows, columns): False on padding


class PositionalQuery(NamedTuple):
    """The positional part of one decoder layer's queries."""

    anchors: Tensor  # (B, Q, 4)
    position: Tensor  # (B, Q, D): Eq. 1's P, an embedding of the whole box, for Eq. 3
    centre: Tensor  # (B, Q, D): the encoding of its center, scaled by Eq. 4 and 6, for Eq. 4


class Output(NamedTuple):
    """Every decoder layer's predictions. All are trained, and the last is used for detection."""

    logits: Tensor  # (L, B, Q, C)
    boxes: Tensor  # (L, B, Q, 4)
    anchors: Tensor  # (L, B, Q, 4): each layer's input anchors


# ---- Position encoding and backbone ----


def sine_encoding(coordinates: Tensor, width: int, temperature: float) -> Tensor:
    """Eq. 8: PE. Each of K coordinates in 0..1 becomes D/2 numbers: (..., K) -> (..., K * D/2).

    The dot product of two encodings is a sum of cosines of their distance, so it peaks where the
    coordinates agree. A lower temperature means higher frequencies and a narrower peak (Fig. 7).
    """
    # PAPER vs CODE: coordinates are multiplied by 2 pi, and the exponent is 2i / (D/2).
    half = width // 2
    exponent = torch.arange(0, half, 2, device=coordinates.device) / half
    angle = 2 * math.pi * coordinates[..., None] / temperature**exponent  # (..., K, D/4)
    return torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(-3)


class ConvFrozenBatchNorm(nn.Module):
    """A convolution and the frozen BatchNorm after it, which is only `x * scale + shift`."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight = conv.weight
        self.scale = nn.Buffer(torch.ones(conv.out_channels))
        self.shift = nn.Buffer(torch.zeros(conv.out_channels))
        self.stride = conv.stride
        self.padding = conv.padding
        self.dilation = conv.dilation

    def forward(self, x: Tensor) -> Tensor:
        # Scaling the small kernel is cheaper than scaling the large output.
        kernel = self.weight * self.scale.view(-1, 1, 1, 1)
        return F.conv2d(x, kernel, self.shift, self.stride, self.padding, self.dilation)


class Backbone(nn.Sequential):
    """A ResNet without its classifier: (B, 3, H, W) -> (B, channels, H/32, W/32)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.backbone not in RESNETS:
            raise InputError(f"`backbone` must be in {RESNETS} or detr, got {config.backbone}.")
        resnet = get_model(
            config.backbone,
            norm_layer=nn.Identity,
            replace_stride_with_dilation=[False, False, config.dc5],
        )
        for name, module in list(resnet.named_modules()):
            if isinstance(module, nn.Conv2d):
                resnet.set_submodule(name, ConvFrozenBatchNorm(module))

        # Pooling before the ReLU gives the same values with a quarter of the ReLU's work.
        stem = ["conv1", "maxpool", "relu"]
        stages = ["layer1", "layer2", "layer3", "layer4"][: config.stages]
        for name in stem + stages:
            self.add_module(name, getattr(resnet, name))
        self.name = config.backbone
        self.channels = resnet.fc.in_features // 2 ** (RESNET_STAGES - config.stages)

    def load_pretrained(self) -> None:
        """Load torchvision's ImageNet weights, and freeze the stem and layer1 as the authors do."""
        weights = read_weights(f"timm/{self.name}.tv_in1k")
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.get_submodule("conv1").requires_grad_(False)
        self.get_submodule("layer1").requires_grad_(False)


# ---- Transformer building blocks ----


def make_linear(in_features: int, out_features: int, zero_bias: bool = False) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.xavier_uniform_(layer.weight)
    if zero_bias:
        nn.init.zeros_(layer.bias)
    return layer


def make_mlp(in_features: int, hidden: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        make_linear(in_features, hidden), nn.ReLU(), make_linear(hidden, out_features)
    )


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, Q, D) -> (B, heads, Q, D / heads)"""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """(B, heads, Q, D / heads) -> (B, Q, D)"""
    return x.transpose(1, 2).flatten(2)


def apply_attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(d)) v in each head, excluding the keys where `mask` is False."""
    q, k, v = (split_heads(x, heads) for x in (q, k, v))
    return merge_heads(apply_fused_attention(q, k, v, mask))


class FeedForward(nn.Module):
    # PAPER vs CODE: each block has its own PReLU, norms follow the sums, and there is no dropout.
    def __init__(self, config: Config, activation: ModuleFactory = nn.PReLU) -> None:
        super().__init__()
        self.fc1 = make_linear(config.width, config.feedforward)
        self.activation = activation()
        self.fc2 = make_linear(config.feedforward, config.width)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.fc1(x))
        return self.norm(x + self.fc2(hidden))


# ---- Encoder: DETR's, in which every token attends to every other ----

# The authors initialize q, k and v as one (3 * D, D) matrix, which halves Xavier's variance.
QKV_INIT_GAIN = 0.5**0.5


class EncoderAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.out = make_linear(width, width, zero_bias=True)
        self.q = make_linear(width, width)
        self.k = make_linear(width, width)
        self.v = make_linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
        with_position = tokens + position  # position enters the queries and keys, not the values
        q, k, v = self.q(with_position), self.k(with_position), self.v(tokens)
        attn_output = apply_attention(q, k, v, self.heads, mask)
        return self.norm(tokens + self.out(attn_output))


class EncoderLayer(nn.Module):
    def __init__(self, config: Config, activation: ModuleFactory = nn.PReLU) -> None:
        super().__init__()
        self.self_attn = EncoderAttention(config)
        self.feedforward = FeedForward(config, activation)
        for projection in (self.self_attn.q, self.self_attn.k, self.self_attn.v):
            nn.init.xavier_uniform_(projection.weight, gain=QKV_INIT_GAIN)
            nn.init.zeros_(projection.bias)

    def forward(self, tokens: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
        return self.feedforward(self.self_attn(tokens, position, mask))


def get_cell_coordinates(valid: Tensor) -> Tensor:
    """Each cell's (y, x) in 0..1: (B, rows, columns) -> (B, S, 2).

    Positions, like boxes, are relative to the unpadded image. Otherwise an object's coordinates
    would depend on the other images in its batch.
    """
    # PAPER vs CODE: the order is y, x, and a cell's position is its index counted from 1.
    row = valid.cumsum(dim=1)
    column = valid.cumsum(dim=2)
    y = row / row[:, -1:, :].clamp(min=1)
    x = column / column[:, :, -1:].clamp(min=1)
    return torch.stack([y, x], dim=-1).flatten(1, 2)


class Encoder(nn.Module):
    def __init__(
        self,
        config: Config,
        channels: int,
        scale_position: bool = True,
        activation: ModuleFactory = nn.PReLU,
    ) -> None:
        super().__init__()
        width = config.width
        depth = config.encoder_layers
        self.config = config
        self.input_projection = nn.Conv2d(channels, width, kernel_size=1)
        self.query_scale = make_mlp(width, width, width) if scale_position else None
        self.layers = nn.ModuleList(EncoderLayer(config, activation) for _ in range(depth))

    def forward(self, feature_map: Tensor, valid: Tensor | None) -> Memory:
        """`feature_map` is (B, channels, rows, columns). `valid` (B, H, W) is False on padding."""
        tokens = self.input_projection(feature_map).flatten(2).mT  # (B, S, D)
        if valid is None:
            valid = torch.ones_like(feature_map[:, 0], dtype=torch.bool)
            mask = None
        else:
            valid = F.interpolate(valid[:, None].byte(), feature_map.shape[2:])[:, 0].bool()
            mask = valid.flatten(1)[:, None, None]

        yx = get_cell_coordinates(valid)
        position = sine_encoding(yx, self.config.width, self.config.temperature).type_as(tokens)
        for layer in self.layers:
            # PAPER vs CODE: an MLP of each layer's input scales the position encoding.
            scaled = position * self.query_scale(tokens) if self.query_scale else position
            tokens = layer(tokens, scaled, mask)
        return Memory(tokens, position, mask, valid)


# ---- Decoder: queries are anchor boxes ----
#
# A query has two parts. Its content (the paper's C) is a vector that accumulates image features.
# Its anchor (A) is the box that it attends to. Every layer updates both.

PRIOR_PROBABILITY = 0.01  # the initial score: almost every query is background
PRIOR_LOGIT = -math.log((1 - PRIOR_PROBABILITY) / PRIOR_PROBABILITY)
LOGIT_EPS = 1e-3  # keeps a coordinate of 0 or 1 from becoming an infinite logit
DETR_TEMPERATURE = 10000


def modulate(center: Tensor, size: Tensor, reference_size: Tensor) -> Tensor:
    """Eq. 6: give the positional attention the anchor's aspect ratio and scale.

    `center` is PE(y, x), (B, Q, D). `size` and `reference_size` are (w, h), (B, Q, 2).

    A query's positional score for a token is PE(y) . PE(y') + PE(x) . PE(x') (Eq. 5), which peaks
    at the anchor. Scaling the query's x half by w_ref / w scales the x term. For a wide anchor that
    factor is small, so scores fall slowly along x, and the softmax spreads that way (Fig. 6).
    Both encodings then pass through projections, which have to learn to preserve this.
    """
    y_encoding, x_encoding = center.chunk(2, dim=-1)  # (B, Q, D/2) each
    scale_x, scale_y = (reference_size / size).chunk(2, dim=-1)  # (B, Q, 1) each
    return torch.cat([y_encoding * scale_y, x_encoding * scale_x], dim=-1)


class SelfAttention(nn.Module):
    """Eq. 3. Queries attend to each other, which lets them suppress duplicate predictions."""

    # PAPER vs CODE: content and position each have their own projection, here and in Eq. 4.
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.out = make_linear(width, width, zero_bias=True)
        self.query_content = make_linear(width, width)
        self.key_content = make_linear(width, width)
        self.key_pos = make_linear(width, width)
        self.value = make_linear(width, width)
        self.query_pos = make_linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, content: Tensor, position: Tensor, attn_mask: Tensor | None) -> Tensor:
        q = self.query_content(content) + self.query_pos(position)  # (B, Q, D)
        k = self.key_content(content) + self.key_pos(position)  # (B, Q, D)
        v = self.value(content)  # (B, Q, D)
        attn_output = apply_attention(q, k, v, self.heads, attn_mask)
        return self.norm(content + self.out(attn_output))


class CrossAttention(nn.Module):
    """Eq. 4. Queries attend to the image's tokens, by content and by position."""

    def __init__(self, config: Config, first: bool) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.out = make_linear(width, width, zero_bias=True)
        self.query_content = make_linear(width, width)
        self.key_content = make_linear(width, width)
        self.key_pos = make_linear(width, width)  # of a token's position encoding
        self.value = make_linear(width, width)
        self.query_pos_sine = make_linear(width, width)  # of an anchor's center encoding
        self.query_pos = make_linear(width, width) if first else None
        self.norm = nn.LayerNorm(width)

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        q, k = self.queries_and_keys(content, positional_query, memory)
        v = self.value(memory.tokens)  # (B, S, D)
        attn_output = apply_attention(q, k, v, self.heads, memory.mask)
        return self.norm(content + self.out(attn_output))

    def queries_and_keys(
        self, content: Tensor, positional_query: PositionalQuery, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Concatenate content and position into queries (B, Q, 2D) and keys (B, S, 2D)."""
        q_content = self.query_content(content)  # (B, Q, D)
        q_position = self.query_pos_sine(positional_query.centre)  # (B, Q, D)
        k_content = self.key_content(memory.tokens)  # (B, S, D); the tokens are the paper's F
        k_position = self.key_pos(memory.position)  # (B, S, D)
        if self.query_pos is not None:
            # PAPER vs CODE: layer 0's content is usually zeros, so its content half also gets
            # position, in both the query and the key, as in DETR.
            q_content = q_content + self.query_pos(positional_query.position)
            k_content = k_content + k_position

        # Concatenated, the score is q_content . k_content + q_position . k_position, whose second
        # term is Eq. 5. Added as in DETR, it would also have two content-position cross terms.
        q = concat_per_head(q_content, q_position, self.heads)
        k = concat_per_head(k_content, k_position, self.heads)
        return q, k


def concat_per_head(content: Tensor, position: Tensor, heads: int) -> Tensor:
    """2 x (B, Q, D) -> (B, Q, 2D). PAPER vs CODE: the halves are concatenated in each head."""
    content = content.unflatten(-1, (heads, -1))
    position = position.unflatten(-1, (heads, -1))
    return torch.cat([content, position], dim=-1).flatten(2)


class DecoderLayer(nn.Module):
    def __init__(self, self_attn: nn.Module, cross_attn: nn.Module, feedforward: nn.Module) -> None:
        super().__init__()
        self.self_attn = self_attn
        self.cross_attn = cross_attn
        self.feedforward = feedforward

    def forward(
        self,
        content: Tensor,
        positional_query: PositionalQuery,
        memory: Memory,
        attn_mask: Tensor | None,
    ) -> Tensor:
        content = self.self_attn(content, positional_query.position, attn_mask)
        content = self.cross_attn(content, positional_query, memory)
        return self.feedforward(content)


class Decoder(nn.Module):
    def __init__(
        self,
        config: Config,
        make_cross_attention: Callable[[bool], nn.Module],
        scale_center: bool = True,
        activation: ModuleFactory = nn.PReLU,
    ) -> None:
        super().__init__()
        width = config.width
        depth = config.decoder_layers
        self.config = config
        self.layers = nn.ModuleList()
        for index in range(depth):
            self_attn = SelfAttention(config)
            cross_attn = make_cross_attention(index == 0)
            self.layers.append(DecoderLayer(self_attn, cross_attn, FeedForward(config, activation)))

        # All layers share these heads.
        self.position_head = self.make_position_head()
        # Eq. 4's MLP_csq and Eq. 7's MLP. A variant with another cross-attention may need neither.
        self.query_scale = make_mlp(width, width, width) if scale_center and depth > 1 else None
        self.size_head = make_mlp(width, width, 2) if scale_center and config.modulate else None
        self.norm = nn.LayerNorm(width)
        self.class_head = nn.Linear(width, config.num_classes)
        self.box_head = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 4),
        )
        nn.init.constant_(self.class_head.bias, PRIOR_LOGIT)
        init_constant_output(self.box_head[-1], 0)  # so that a box starts as its anchor

    def make_position_head(self) -> nn.Module:
        """Eq. 1's MLP. Its input has D/2 channels for each coordinate."""
        width = self.config.width
        return make_mlp(width if self.config.points else 2 * width, width, width)

    def forward(
        self, content: Tensor, anchors: Tensor, memory: Memory, attn_mask: Tensor | None = None
    ) -> Output:
        """Refine `content` (B, Q, D) and `anchors` (B, Q, 4).

        Only variants pass `attn_mask`, which is True where one query may attend to another.
        """
        content_per_layer = []
        anchors_per_layer = [anchors]  # the initial anchors, and then each layer's update
        for index, layer in enumerate(self.layers):
            positional_query = self.locate(anchors, content, first=index == 0)
            content = layer(content, positional_query, memory, attn_mask)
            content_per_layer.append(content)

            if self.config.update:
                updated = self.update_anchors(anchors, content)
                anchors_per_layer.append(updated)
                # Detached, so that this offset gets no gradient through later layers' attention.
                # It is trained only through the next layer's box; see `predict`.
                anchors = updated.detach()
            else:
                anchors_per_layer.append(anchors)

        input_anchors = anchors_per_layer[:-1]
        return self.predict(torch.stack(content_per_layer), torch.stack(input_anchors))

    def locate(self, anchors: Tensor, content: Tensor, first: bool) -> PositionalQuery:
        """Compute each anchor's positional queries for the self- and cross-attention."""
        config = self.config
        x, y, w, h = anchors.chunk(4, dim=-1)

        # PAPER vs CODE: the order is y, x, w, h.
        coordinates = torch.cat([y, x] if config.points else [y, x, w, h], dim=-1)
        encoding = sine_encoding(coordinates, config.width, get_anchor_temperature(config))  # Eq. 2
        position = self.position_head(encoding)  # Eq. 1: (B, Q, 2D) -> (B, Q, D)

        center = encoding[..., : config.width]  # PE(y, x), to compare with the tokens' positions
        if self.query_scale and not first:  # PAPER vs CODE: layer 0 has no content yet
            center = center * self.query_scale(content)  # Eq. 4: (B, Q, D)

        if self.size_head:
            # (w_ref, h_ref) lets the content set how sharp the attention is. It has no target of
            # its own: the loss trains it through the attention.
            reference_logits = self.size_head(content)
            reference_size = reference_logits.float().sigmoid()  # Eq. 7
            size = clamp_for_fp16(anchors[..., 2:], reference_logits.dtype)
            center = modulate(center, size, reference_size)  # Eq. 6
        return PositionalQuery(anchors, position, center)

    def move(self, anchors: Tensor, content: Tensor) -> Tensor:
        """Sec. 4.3 and Fig. 5: add the offset (dx, dy, dw, dh) that the content predicts."""
        with disable_autocast(content):  # bf16 resolves only 5 pixels of a 1333-pixel side
            offset = self.box_head(content)
        # PAPER vs CODE: the offset is added in logit space, which keeps the box within 0..1.
        return (anchors.logit(eps=LOGIT_EPS) + offset).sigmoid()

    def update_anchors(self, anchors: Tensor, content: Tensor) -> Tensor:
        updated = self.move(anchors, content)
        if self.config.points:  # a point's w and h are only a fixed base for the box head
            return torch.cat([updated[..., :2], anchors[..., 2:]], dim=-1)
        return updated

    def predict(self, content: Tensor, anchors: Tensor) -> Output:
        """Predict from each layer's output (L, B, Q, D) and input anchors (L, B, Q, 4)."""
        # PAPER vs CODE: the box head runs twice for each layer. On the raw content it gave the next
        # anchor. Here, after a LayerNorm, it gives the prediction, so the two differ a little.
        # These anchors are not detached, so the loss also trains the anchor update.
        content = self.norm(content)
        with disable_autocast(content):  # in bf16, scores would often tie
            logits = self.class_head(content)
        boxes = self.move(anchors, content)
        return Output(logits, boxes, anchors)


def get_anchor_temperature(config: Config) -> float:
    # PAPER vs CODE: Sec. 4.5 has one temperature, but the released weights use it only for the
    # image, and encode anchors at 10000. The projections learn to align the two.
    return config.temperature if config.anchored else DETR_TEMPERATURE


def init_constant_output(layer: nn.Module, value: float) -> None:
    nn.init.zeros_(layer.get_parameter("weight"))
    nn.init.constant_(layer.get_parameter("bias"), value)


# ---- The model ----


class DABDETR(nn.Module):
    """To make a variant, subclass this and pass the class to `train.main`, as extras/ does."""

    # A variant may override these; docs/variants.md has examples.
    config_class: ClassVar[type[Config]] = Config  # a subclass, if it has settings of its own
    preset: ClassVar[dict[str, Any]] = {}  # its default settings, which flags override
    limits: ClassVar[dict[str, tuple]] = {}  # for a setting, the only values that it supports
    default_preset: ClassVar[str] = "small"  # on a small dataset
    uses_centre: ClassVar[bool] = True  # whether its cross-attention reads PositionalQuery.centre
    supports_extensions: ClassVar[bool] = False  # see Config.uses_extensions

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = convert_config(self, config)
        self.backbone, channels = self.make_backbone()
        self.encoder = self.make_encoder(channels)
        self.decoder = self.make_decoder()
        self.init_queries()
        if config.anchored:  # not the paper
            init_anchored_attention(self.decoder, config)

        # The check synchronizes with a GPU, so train.py disables it for its own batches.
        self.validate_inputs = True
        self.register_forward_pre_hook(check_forward_inputs, with_kwargs=True)

    def make_backbone(self) -> tuple[nn.Module, int]:
        """Return a module from images to a feature map, and that map's channel count."""
        backbone = Backbone(self.config)
        return backbone, backbone.channels

    def make_encoder(self, channels: int) -> nn.Module:
        """Return a module from (feature_map, valid) to a Memory."""
        return Encoder(self.config, channels)

    def make_decoder(self) -> nn.Module:
        """Return a module from (content, anchors, memory) to an Output."""
        return Decoder(self.config, self.make_cross_attention, self.uses_centre)

    def make_cross_attention(self, first: bool) -> nn.Module:
        """Return one layer's module from (content, positional_query, memory) to new content."""
        return CrossAttention(self.config, first)

    def init_queries(self) -> None:
        """Create the initial anchors, as logits. Fig. 10 shows them after training."""
        config = self.config
        centers = torch.randn(config.anchors, 2)
        sizes = torch.randn(config.anchors, 2)
        if config.fixed_xy or config.anchored:
            centers = sample_uniform_logits(config.anchors)
        if config.anchored:  # not the paper
            sizes = torch.full_like(sizes, INITIAL_ANCHOR_SIZE).logit()
        elif config.points:
            sizes = torch.zeros_like(sizes)
        self.centres = nn.Parameter(centers, requires_grad=not config.fixed_xy)
        self.sizes = nn.Parameter(sizes, requires_grad=not config.points)

        # Patterns give an anchor several queries, so that one position can hold several objects.
        self.patterns = nn.Embedding(config.patterns, config.width) if config.patterns else None

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: "AnyTargets | None" = None
    ) -> Output:
        """Fig. 5. `images` (B, 3, H, W) are normalized; `valid` (B, H, W) is False on padding.

        Only variants use `targets`, which are passed in training.
        """
        memory = self.encode(images, valid)
        content, anchors = self.queries(len(images))
        return self.decoder(content, anchors, memory)

    def encode(self, images: Tensor, valid: Tensor | None) -> Memory:
        return self.encoder(self.backbone(images), valid)

    def queries(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the initial content (B, Q, D) and anchors (B, Q, 4), equal for all images."""
        anchors = torch.cat([self.centres, self.sizes], dim=-1).sigmoid()
        content = anchors.new_zeros(len(anchors), self.config.width)
        if self.patterns:  # PAPER vs CODE: pattern embeddings replace the zero content.
            content = self.patterns.weight.repeat_interleave(len(anchors), dim=0)
            anchors = anchors.repeat(self.config.patterns, 1)
        return content.expand(batch_size, -1, -1), anchors.expand(batch_size, -1, -1)

    def loss(
        self,
        output: Output,
        targets: "AnyTargets",
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        """Return the weighted losses by name; their sum is the training objective.

        With gradient accumulation, the counts are those of the whole batch. Only variants need
        `num_images`.
        """
        return set_loss(output, targets, num_boxes, iou_aware=self.config.iou_aware)

    def load_imagenet(self) -> Self:
        """Load the backbone's pretrained weights, which are downloaded once."""
        load_pretrained = getattr(self.backbone, "load_pretrained", None)
        if load_pretrained:  # a variant's backbone may be pretrained already
            load_pretrained()
        return self

    @property
    def backbone_name(self) -> str:
        return getattr(self.backbone, "name", type(self.backbone).__name__)


def sample_uniform_logits(count: int) -> Tensor:
    """Return the logits of `count` centers that are uniform over the image."""
    return torch.rand(count, 2).logit(eps=LOGIT_EPS)


# ---- Matching and loss (App. A) ----
#
# The model predicts a set of Q boxes in no particular order. So each target is first matched with
# one query, which is trained on its box and class. Every other query is trained as background.

FOCAL_ALPHA = 0.25
FOCAL_GAMMA = 2
L1_WEIGHT = 5
GIOU_WEIGHT = 2
# The cost and the loss need not agree, since the match has no gradient. The authors weight the
# class term by 2 in the cost, and by 1 in the loss.
CLASS_COST_WEIGHT = 2
UNMATCHED = -1


class PaddedTargets(NamedTuple):
    """A batch's targets, padded with zeros to a common length N >= 1."""

    labels: Tensor  # (B, N)
    boxes: Tensor  # (B, N, 4)
    counts: Tensor  # (B,): each image's number of targets


AnyTargets = Targets | PaddedTargets


class Match(NamedTuple):
    """`layer`, `image`, `query` and `box` list the matched pairs; `box` is the target's index."""

    target_indices: Tensor  # (L, B, Q): each query's target, or UNMATCHED

    @property
    def is_positive(self) -> Tensor:
        return self.target_indices != UNMATCHED

    @property
    def layer(self) -> Tensor:
        return self.is_positive.nonzero()[:, 0]

    @property
    def image(self) -> Tensor:
        return self.is_positive.nonzero()[:, 1]

    @property
    def query(self) -> Tensor:
        return self.is_positive.nonzero()[:, 2]

    @property
    def box(self) -> Tensor:
        return self.target_indices[self.is_positive]


def xyxy(boxes: Tensor) -> Tensor:
    """Convert boxes from (center x, center y, w, h) to (left, top, right, bottom)."""
    return box_convert(boxes, "cxcywh", "xyxy")


def pad_targets(targets: AnyTargets) -> PaddedTargets:
    if isinstance(targets, PaddedTargets):
        return targets
    labels = pad_sequence([target["labels"] for target in targets], batch_first=True)
    boxes = pad_sequence([target["boxes"].reshape(-1, 4) for target in targets], batch_first=True)
    if labels.shape[1] == 0:
        labels = F.pad(labels, (0, 1))
        boxes = F.pad(boxes, (0, 0, 0, 1))
    counts = torch.tensor([len(target["labels"]) for target in targets])
    return PaddedTargets(labels.long(), boxes, counts.to(labels.device, non_blocking=True))


def count_boxes(targets: Targets) -> int:
    """Return the normalizer of the losses: the number of target boxes, and at least 1."""
    return max(sum(len(target["labels"]) for target in targets), 1)


@torch.no_grad()
def focal_cost(output: Output, targets: AnyTargets) -> Tensor:
    """Return the increase in class loss if a query is matched with a target: (L, B, Q, N)."""
    labels = prepare_targets(output, targets).labels  # (B, N)
    # Each query's logit for each target's class: (L, B, Q, C) -> (L, B, Q, N)
    logits = output.logits.take_along_dim(labels[None, :, None], dim=-1)
    positive = sigmoid_focal_loss(logits, torch.ones_like(logits), FOCAL_ALPHA, FOCAL_GAMMA)
    negative = sigmoid_focal_loss(logits, torch.zeros_like(logits), FOCAL_ALPHA, FOCAL_GAMMA)
    return positive - negative


def solve_assignment(cost: Tensor, target_counts: Tensor) -> Tensor:
    """Minimize the total `cost` (L, B, Q, N) in each layer and image, on the CPU: (L, B, Q)."""
    costs = cost.cpu().numpy()
    counts = target_counts.tolist()  # the columns after these are padding
    target_indices = np.full(costs.shape[:3], UNMATCHED)
    for layer, image in np.ndindex(costs.shape[:2]):
        queries, targets = linear_sum_assignment(costs[layer, image, :, : counts[image]])
        target_indices[layer, image, queries] = targets
    return torch.from_numpy(target_indices).to(cost.device, non_blocking=True)


@torch.no_grad()
def hungarian_match(output: Output, targets: AnyTargets, class_cost: Tensor | None = None) -> Match:
    """Match each target with its own query. If there are too few queries, some go unmatched."""
    targets = prepare_targets(output, targets)
    if class_cost is None:
        class_cost = CLASS_COST_WEIGHT * focal_cost(output, targets)

    # Every query against every target: (L, B, Q, 4) with (B, N, 4) -> (L, B, Q, N)
    l1 = (output.boxes[..., None, :] - targets.boxes[:, None]).abs().sum(dim=-1)
    giou = generalized_box_iou(xyxy(output.boxes), xyxy(targets.boxes))
    cost = class_cost + L1_WEIGHT * l1 - GIOU_WEIGHT * giou

    # The solver needs finite costs. A model that has diverged still gets a non-finite loss.
    return Match(solve_assignment(cost.nan_to_num(nan=0, posinf=0, neginf=0), targets.counts))


def set_loss(
    output: Output,
    targets: AnyTargets,
    num_boxes: float | Tensor | None = None,
    match: Match | None = None,
    iou_aware: bool = False,
) -> TensorDict:
    """Return the three weighted losses, summed over the layers and divided by `num_boxes`.

    This function does not read a model's config, so train a model through `model.loss`.
    """
    targets = prepare_targets(output, targets)
    if num_boxes is None:
        num_boxes = targets.counts.sum().clamp(min=1)
    if match is None:
        match = hungarian_match(output, targets)

    # Look up each query's target. An unmatched query gets a dummy box, and a weight of 0.
    is_positive = match.is_positive  # (L, B, Q)
    index = match.target_indices.clamp(min=0)
    target_labels = targets.labels[None].take_along_dim(index, dim=2)  # (L, B, Q)
    target_boxes = targets.boxes[None].take_along_dim(index[..., None], dim=2)  # (L, B, Q, 4)
    target_boxes = target_boxes.where(is_positive[..., None], 0.5)

    # L1 alone would neglect small boxes. GIoU is scale-invariant, and unlike IoU it has a
    # gradient when two boxes do not overlap.
    l1 = (output.boxes - target_boxes).abs().sum(dim=-1)
    giou = compute_elementwise_giou(xyxy(output.boxes), xyxy(target_boxes))

    # PAPER vs CODE: there is no no-object class. An unmatched query's target is 0 for all C
    # sigmoids, and the focal loss keeps those many easy negatives from dominating the positives.
    classes = torch.arange(output.logits.shape[-1], device=index.device)
    one_hot = (target_labels[..., None] == classes) & is_positive[..., None]  # (L, B, Q, C)
    if iou_aware:  # not the paper
        class_loss = iou_aware_loss(output.logits, one_hot, giou)
    else:
        class_loss = sigmoid_focal_loss(output.logits, one_hot.float(), FOCAL_ALPHA, FOCAL_GAMMA)

    losses = {
        "class": class_loss,
        "l1": L1_WEIGHT * l1 * is_positive,
        "giou": GIOU_WEIGHT * (1 - giou) * is_positive,
    }
    return {name: loss.sum() / num_boxes for name, loss in losses.items()}


def compute_elementwise_giou(first_xyxy: Tensor, second_xyxy: Tensor) -> Tensor:
    """Return the GIoU of corresponding boxes: 2 x (..., 4) -> (...)."""
    return generalized_box_iou(first_xyxy[..., None, :], second_xyxy[..., None, :])[..., 0, 0]


# ---- Detections ----

MAX_DETECTIONS = 300


@torch.no_grad()
def postprocess(output: Output, sizes: Iterable[tuple[int, int]]) -> list[TensorDict]:
    """Return each image's top (query, class) pairs, in xyxy pixels of its (height, width).

    There are 300 of them, or one for each query if that is more. There is no NMS: one-to-one
    matching has trained the model to give a duplicate a low score.
    """
    detections = []
    for logits, boxes, (height, width) in zip(output.logits[-1], output.boxes[-1], sizes):
        num_queries, num_classes = logits.shape
        count = min(max(MAX_DETECTIONS, num_queries), logits.numel())
        scores, top_indices = logits.flatten().sigmoid().topk(count)  # of Q * C pairs
        queries = top_indices // num_classes
        labels = top_indices % num_classes
        boxes_xyxy = xyxy(boxes[queries]) * boxes.new_tensor([width, height, width, height])
        detections.append({"boxes": boxes_xyxy, "scores": scores, "labels": labels})
    return detections


# The paper ends here. The rest of Part 1 supports the code above, and can be skipped on a first
# read: precision, ImageNet weights, two options for small datasets, and input validation.

# ---- Precision and fused attention ----

GPU_HEAD_DIM_MULTIPLE = 8
MIN_FP16_ANCHOR_SIZE = 1e-3


def disable_autocast(x: Tensor) -> torch.autocast:
    """Return a context in which fp32 inputs on the device of `x` stay in fp32."""
    return torch.autocast(x.device.type, enabled=False)


def clamp_for_fp16(size: Tensor, dtype: torch.dtype) -> Tensor:
    """In fp16, Eq. 6's w_ref / w would overflow for a very thin anchor."""
    return size.clamp(min=MIN_FP16_ANCHOR_SIZE) if dtype == torch.float16 else size


def apply_fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """PyTorch's attention, with the values padded to a width that its fused kernels accept."""
    value_width = v.shape[-1]
    if value_width < k.shape[-1] and (v.is_cpu or value_width % GPU_HEAD_DIM_MULTIPLE):
        # Eq. 4 doubles only the keys, and the CPU kernel requires values of the same width.
        v = F.pad(v, (0, k.shape[-1] - value_width))
    return F.scaled_dot_product_attention(q, k, v, mask)[..., :value_width]


# ---- Pretrained weights ----

BATCH_NORM_EPS = 1e-5


def get_model_file(source: str | Path, name: str) -> Path:
    """Return a file of a local directory, or of a model on the Hugging Face Hub, via its cache."""
    if Path(source).is_dir():
        return Path(source, name)

    from huggingface_hub import errors, hf_hub_download

    context = f"{source} is not a directory, and downloading its {name} failed"
    with wrap_errors(context, OSError, errors.HTTPError, errors.HFValidationError):
        return Path(hf_hub_download(str(source), name))


def read_weights(source: str | Path, renames: dict[str, str] | None = None) -> TensorDict:
    """Return published tensors under our names, with each BatchNorm as a scale and a shift."""
    import safetensors.torch

    path = get_model_file(source, "model.safetensors")
    with wrap_errors(f"Cannot read {path}; replace it", OSError, safetensors.SafetensorError):
        published = safetensors.torch.load_file(path)

    weights = {}
    for name, tensor in published.items():
        for pattern, replacement in (renames or {}).items():
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            weights[name] = tensor.float()

    norms = [name.removesuffix("running_var") for name in weights if "running_var" in name]
    for norm in norms:
        conv = norm.replace("bn", "conv").replace("downsample.1", "downsample.0")
        variance = weights.pop(norm + "running_var") + BATCH_NORM_EPS
        scale = weights.pop(norm + "weight") * variance.rsqrt()
        shift = weights.pop(norm + "bias") - weights.pop(norm + "running_mean") * scale
        weights[conv + "scale"] = scale
        weights[conv + "shift"] = shift
    return weights


# ---- Config.anchored: faster convergence on small datasets ----

INITIAL_ANCHOR_SIZE = 0.2  # w and h
INITIAL_REFERENCE_SIZE = 0.5  # w_ref and h_ref: sigmoid(0)
POSITION_PROJECTION_GAIN = 4  # multiplies both the positional query and the positional key
QUERY_INIT_DIVISOR = 10  # for layer 0's random content queries, whose scores would hide the peak


@torch.no_grad()
def init_anchored_attention(decoder: nn.Module, config: Config) -> None:
    """Make each query attend to its anchor from step 0. The paper's model has to learn that."""
    projection = make_position_projection(config)
    # Without Eq. 6, start as sharp as its initial w_ref / w would make the attention.
    gain = 1 if config.modulate else INITIAL_REFERENCE_SIZE / INITIAL_ANCHOR_SIZE

    for attention in decoder.modules():
        if isinstance(attention, CrossAttention):
            attention.query_pos_sine.weight.copy_(gain * projection)
            attention.query_pos_sine.bias.zero_()
            attention.key_pos.weight.copy_(projection)
            attention.key_pos.bias.zero_()
            if attention.query_pos:  # only the first layer has it
                attention.query_content.weight.div_(QUERY_INIT_DIVISOR)
                attention.query_pos.weight.div_(QUERY_INIT_DIVISOR)

    if isinstance(decoder, Decoder) and decoder.query_scale:
        init_constant_output(decoder.query_scale[-1], 1)  # MLP_csq = 1
    if isinstance(decoder, Decoder) and decoder.size_head:
        init_constant_output(decoder.size_head[-1], 0)  # w_ref = h_ref = sigmoid(0)


def make_position_projection(config: Config) -> Tensor:
    """Return a scaled (D, D) permutation that gives each head whole (sine, cosine) pairs.

    If both encodings pass through it, each head's dot product peaks where their positions agree.
    """
    head_indices = torch.arange(config.width) // 2 % config.heads
    return POSITION_PROJECTION_GAIN * torch.eye(config.width)[head_indices.argsort(stable=True)]


# ---- Config.iou_aware: from Align-DETR (Cai et al., arXiv 2304.07527) ----

GIOU_EXPONENT = 0.75
MIN_GIOU = 0.01  # so that every positive has a target above 0
IOU_AWARE_WEIGHT = 2


def iou_aware_loss(logits: Tensor, one_hot: Tensor, giou: Tensor) -> Tensor:
    """A positive's target is GIoU ** 0.75 * score ** 0.25, so high-IoU boxes rank first."""
    scores = logits.sigmoid()
    quality = giou[..., None].clamp(min=MIN_GIOU) ** GIOU_EXPONENT
    soft_targets = (quality * scores ** (1 - GIOU_EXPONENT)).detach() * one_hot
    focal_weight = torch.where(soft_targets > 0, 1, scores**FOCAL_GAMMA)
    weight = IOU_AWARE_WEIGHT * focal_weight
    return weight * F.binary_cross_entropy_with_logits(logits, soft_targets, reduction="none")


# ---- Input validation ----

MAX_NORMALIZED_COORDINATE = 2  # a value slightly over 1 is a box that crosses the image's edge
MAX_CAUSE_LENGTH = 600  # characters of another library's error message


class InputError(ValueError):
    """An invalid setting, argument or file. The message names it, and the expected form."""


@contextmanager
def wrap_errors(context: object, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise the `error_types` that bad input causes as a one-line InputError."""
    try:
        yield
    except error_types as error:
        cause = f"missing {error}" if isinstance(error, KeyError) else str(error) or repr(error)
        raise InputError(f"{context}: {' '.join(cause.split())[:MAX_CAUSE_LENGTH]}") from error


def check_minimum(minimum: int, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        if not minimum <= value < math.inf:  # NaN fails too
            raise InputError(f"`{name}` must be >= {minimum}, got {value}.")


def check_config(config: Config) -> None:
    check_minimum(1, config, "num_classes", "size", "stages", "width", "heads", "feedforward")
    check_minimum(1, config, "encoder_layers", "decoder_layers", "anchors")
    check_minimum(0, config, "patterns")
    if config.classes and len(config.classes) != config.num_classes:
        count = len(config.classes)
        raise InputError(f"`classes` has {count} names, but `num_classes` is {config.num_classes}.")
    if not 0 < config.temperature < math.inf:
        raise InputError(f"`temperature` must be > 0, got {config.temperature}.")
    if config.stages > RESNET_STAGES:
        raise InputError(f"`stages` must be <= {RESNET_STAGES}, got {config.stages}.")
    can_dilate = config.stages == RESNET_STAGES and config.backbone in ("resnet50", "resnet101")
    if config.dc5 and not can_dilate:
        raise InputError("`dc5` requires all 4 stages of resnet50 or resnet101.")
    if config.width % 4 or config.width % config.heads:
        raise InputError(f"`width` must be a multiple of 4 and of `heads`, got {config.width}.")
    if config.points and config.modulate:
        raise InputError("`points` have no width or height, so they require `modulate=False`.")
    if config.proposals and (config.points or config.patterns or config.fixed_xy):
        raise InputError("`points`, `patterns` and `fixed_xy` require `proposals=False`.")
    if config.fine and not (config.proposals and config.backbone in RESNETS and config.stages > 1):
        raise InputError("`fine` requires `proposals`, and a ResNet with `stages` >= 2.")
    if config.context and not config.fine:
        raise InputError("`context` requires `fine`.")


def convert_config(model: DABDETR, config: Config) -> Config:
    """Return `config` as the model's own config class, whose extra fields get their defaults."""
    if config.uses_extensions and not model.supports_extensions:
        raise InputError(
            "`proposals`, `sides`, `one_to_many` and the detr backbone need dab_quick.Quick. "
            f"Use or subclass it, or call built_for({type(model).__name__}, config)(config)."
        )
    return config if isinstance(config, model.config_class) else model.config_class(**vars(config))


def check_forward_inputs(model: DABDETR, args: tuple, kwargs: dict[str, Any]) -> None:
    valid = args[1] if len(args) > 1 else kwargs.get("valid")
    if valid is None or not model.validate_inputs or torch.compiler.is_compiling():
        return
    if not isinstance(valid, Tensor) or valid.ndim != 3:
        raise InputError("`valid` must be a (B, H, W) tensor: call model(images, valid, targets).")
    if not valid[:, 0, 0].all():
        raise InputError(
            "`valid` must be True on image pixels, and False on padding at the right and bottom. "
            "DETR's padding mask is the inverse: pass ~mask."
        )


def prepare_targets(output: Output, targets: AnyTargets) -> PaddedTargets:
    """Validate and pad `targets`. PaddedTargets pass unchecked, without synchronizing."""
    if isinstance(targets, PaddedTargets):
        return targets
    if output.logits.ndim != 4 or output.logits.shape[1] != len(targets):
        shape = tuple(output.logits.shape)
        raise InputError(f"`output.logits` must be (layers, {len(targets)}, Q, C), got {shape}.")

    box_error = "`targets` boxes must be (center x, center y, w, h) in 0..1, as from collate_fn"
    for target in targets:
        box_format = getattr(target["boxes"], "format", None)  # of torchvision's BoundingBoxes
        if box_format and box_format.name != "CXCYWH":
            raise InputError(f"{box_error}, got {box_format.name}.")
        if target["boxes"].numel() != 4 * len(target["labels"]):
            raise InputError("`targets` must have labels of (N,) and boxes of (N, 4).")

    labels, boxes, counts = pad_targets(targets)
    num_classes = output.logits.shape[-1]
    out_of_range = (labels < 0) | (labels >= num_classes)
    if out_of_range.any():
        label = labels[out_of_range][0]
        raise InputError(f"`targets` labels must be in 0..{num_classes - 1}, got {label}.")
    if (boxes > MAX_NORMALIZED_COORDINATE).any():
        raise InputError(f"{box_error}, got pixels.")
    return PaddedTargets(labels, boxes, counts)


# ==================================================================================================
# Part 2: using the model
# ==================================================================================================

# ---- Preprocessing ----

ImageInput = Image.Image | str | os.PathLike | np.ndarray

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIDE_RATIO = 1333 / 800  # the limit on the long side, as a multiple of Config.size
SIZE_DIVISOR = 32  # the largest backbone stride; a batch is padded to a multiple of it
ROUNDING_EPS = 1e-6  # so that a side of 1332.9999999 is not truncated to 1332
UINT8_MAX = 255
CAMERA_BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_NEGATIVE_NOISE = 0.1  # as a fraction of the white level
# What Pillow raises for a damaged file.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error)
IMAGE_ERRORS += (Image.DecompressionBombError,)  # type: ignore[assignment]


def input_shape(
    size_wh: tuple[int, int], config: Config, scale_factor: float = 1
) -> tuple[int, int]:
    """Return the (height, width) to which an image of this (width, height) is resized."""
    short, long = sorted(size_wh)
    scale = config.size * min(scale_factor / short, MAX_SIDE_RATIO / long)
    short = max(int(short * scale + 0.5), 1)  # rounded to the nearest
    long = max(int(long * scale + ROUNDING_EPS), short)  # rounded down, as the authors do
    if config.proposals or config.sides:  # their cell centers are exact only at such sizes
        short = round_to_stride(short, config)
        long = round_to_stride(long, config)
    width, height = size_wh
    return (long, short) if height > width else (short, long)


def round_to_stride(side: int, config: Config) -> int:
    stages = RESNET_STAGES if config.backbone == "detr" or config.context else config.stages
    stride = 2 ** (stages + 1)
    return max(round(side / stride), 1) * stride


def resize(image: Image.Image, shape: tuple[int, int]) -> Tensor:
    """Return an RGB image as (1, 3, height, width) in uint8, the fastest dtype to resize."""
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    return F.interpolate(pixels, shape, mode="bilinear", antialias=True)


def normalise(pixels: Tensor) -> Tensor:
    """Normalize pixels in 0..255, (..., 3, H, W), with ImageNet's mean and standard deviation."""
    statistics = UINT8_MAX * torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
    mean, std = statistics.to(pixels.device, non_blocking=True)
    return (pixels - mean).div_(std)


def collate_fn(samples: Sequence[tuple[Any, dict]]) -> tuple[Tensor, Tensor, Targets]:
    """Batch the (image, target) pairs of `transforms.v2` into `images`, `valid` and `targets`.

    A PIL or uint8 image is normalized here; a float image must be normalized already.
    A target has "labels", and "boxes" as BoundingBoxes in pixels, in any format.
    """
    from torchvision.transforms.v2 import functional as TF

    sources = [x.convert("RGB") if isinstance(x, Image.Image) else x for x, _ in samples]
    tensors = [TF.to_image(source).as_subclass(Tensor) for source in sources]
    height = math.ceil(max(image.shape[1] for image in tensors) / SIZE_DIVISOR) * SIZE_DIVISOR
    width = math.ceil(max(image.shape[2] for image in tensors) / SIZE_DIVISOR) * SIZE_DIVISOR
    images = torch.zeros(len(samples), 3, height, width)
    valid = torch.zeros(len(samples), height, width, dtype=torch.bool)
    for index, image in enumerate(tensors):
        _, h, w = image.shape
        images[index, :, :h, :w] = image if image.is_floating_point() else normalise(image)
        valid[index, :h, :w] = True
    return images, valid, [normalize_target(target) for _, target in samples]


def normalize_target(target: dict[str, Any]) -> TensorDict:
    """Return the "labels", and the "boxes" converted from BoundingBoxes to cxcywh in 0..1."""
    if isinstance(target, dict) and target.keys() <= {"image_id"}:  # an unannotated COCO image
        return {"labels": torch.zeros(0, dtype=torch.long), "boxes": torch.zeros(0, 4)}
    if not isinstance(target, dict) or not hasattr(target.get("boxes"), "canvas_size"):
        raise InputError('`target` must be a dict with "boxes" as tv_tensors.BoundingBoxes.')

    boxes = target["boxes"]
    height, width = boxes.canvas_size
    pixel_boxes = box_convert(boxes.data.float(), boxes.format.name.lower(), "cxcywh")
    scale = torch.tensor([width, height, width, height])
    return {"labels": torch.as_tensor(target["labels"]).long(), "boxes": pixel_boxes / scale}


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. Like a viewer, treat a missing or damaged tag as 1."""
    with suppress(KeyError, TypeError, *IMAGE_ERRORS):
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def estimate_white_level(image: Image.Image) -> float:
    """For grayscale of over 8 bits, return the smallest full scale that holds every pixel."""
    maximum = float(np.nan_to_num(np.asarray(image)).max())
    if image.mode == "F":
        return max(maximum, 1)
    return min((2**bits - 1 for bits in CAMERA_BIT_DEPTHS if maximum < 2**bits), default=maximum)


def convert_to_rgb(image: Image.Image, white: float = 0) -> Image.Image:
    """Return the image as a viewer displays it: EXIF-transposed, in 8-bit RGB.

    Files do not record the camera's bit depth, so `white` is the white level of a dataset's
    grayscale images of over 8 bits. If it is 0, it is estimated from this image.
    """
    image.load()  # this transposes a TIFF
    if (orientation := get_exif_orientation(image)) != 1:
        # exif_transpose rewrites the metadata, and fails on a damaged tag. Keep only this one.
        image = image.copy()
        image.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
        image.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(image, in_place=True)

    if image.mode.startswith(("I", "F")):  # over 8 bits, which `convert` would clip
        gray = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = white or estimate_white_level(image)
        if gray.min() < -MAX_NEGATIVE_NOISE * white:
            raise InputError(f"the minimum pixel value is {gray.min():g}; save it in 8 bits")
        image = Image.fromarray((gray * UINT8_MAX / white).round())

    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        if alpha.getbbox():  # composite a light foreground on black, and a dark one on white
            [brightness] = ImageStat.Stat(image.convert("L"), alpha).mean
            color = "black" if brightness > UINT8_MAX // 2 else "white"
            background = Image.new("RGB", image.size, color)
            background.paste(image, mask=alpha)
            return background
    return image if image.mode == "RGB" else image.convert("RGB")


def as_picture(source: ImageInput, white: float = 0) -> Image.Image:
    """Convert a path, an RGB array or a PIL image to an EXIF-transposed RGB image."""
    if isinstance(source, str | os.PathLike):
        with wrap_errors(source, *IMAGE_ERRORS), Image.open(source) as image:
            return convert_to_rgb(image, white)
    if isinstance(source, Image.Image):
        return convert_to_rgb(source, white)
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,):
        return Image.fromarray(source)
    raise InputError("An image must be a PIL image, a path, or a uint8 RGB array of (H, W, 3).")


# ---- Inference ----

DETECT_THRESHOLD = 0.3
DETECT_BATCH_SIZE = 4
MAX_BUFFERED_BATCHES = 8  # so that memory does not grow with the number of images


class ResizedImage(NamedTuple):
    pixels: Tensor
    size: tuple[int, int]  # (height, width) before resizing


def detect(
    model: DABDETR,
    images: Iterable[ImageInput],
    threshold: float = DETECT_THRESHOLD,
    batch_size: int = DETECT_BATCH_SIZE,
) -> list[TensorDict]:
    """Return each image's "boxes" (xyxy pixels), "scores" and "labels", by descending score.

    Unlike `postprocess`, this gives each box one class, and only scores >= `threshold`.
    """
    if batch_size < 1:
        raise InputError(f"`batch_size` must be >= 1, got {batch_size}.")
    is_one_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("`images` must be a list of images: [result] = detect(model, [image])")

    def preprocess(source: ImageInput) -> ResizedImage:
        image = as_picture(source, model.config.white)
        pixels = resize(image, input_shape(image.size, model.config))
        return ResizedImage(pixels, (image.height, image.width))

    detections = []
    was_training = model.training
    model.eval()
    try:
        for buffered in batched(map(preprocess, images), MAX_BUFFERED_BATCHES * batch_size):
            detections += detect_resized(model, buffered, threshold, batch_size)
    finally:
        model.train(was_training)
    return detections


def detect_resized(
    model: DABDETR, images: Sequence[ResizedImage], threshold: float, batch_size: int
) -> list[TensorDict]:
    indices_by_shape = defaultdict(list)  # padding would change the detections
    for index, image in enumerate(images):
        indices_by_shape[image.pixels.shape].append(index)

    detections: dict[int, TensorDict] = {}
    for indices in indices_by_shape.values():
        for batch in batched(indices, batch_size):
            output = predict_batch(model, [images[index].pixels for index in batch])
            sizes = [images[index].size for index in batch]
            detections.update(zip(batch, filter_detections(output, sizes, threshold)))
    return [detections[index] for index in range(len(images))]


@torch.no_grad()
def predict_batch(model: DABDETR, pixels: list[Tensor]) -> Output:
    """Return the last layer's output, on the CPU, for resized images of one shape."""
    device = next(model.parameters()).device
    batch = torch.cat(pixels).to(device, memory_format=torch.channels_last)
    output = model(normalise(batch))
    boxes = output.boxes[-1:].cpu()
    return Output(output.logits[-1:].cpu(), boxes, anchors=boxes[:0])  # anchors are not copied


def filter_detections(
    output: Output, sizes: Iterable[tuple[int, int]], threshold: float
) -> list[TensorDict]:
    """Like `postprocess`, but for display: one class for each box, clipped to the image."""
    detections = []
    for logits, boxes, (height, width) in zip(output.logits[-1], output.boxes[-1], sizes):
        scores, labels = logits.sigmoid().max(dim=-1)
        order = scores.argsort(descending=True, stable=True)
        keep = order[scores[order] >= threshold]
        scale = boxes.new_tensor([width, height, width, height])
        boxes_xyxy = xyxy(boxes[keep]).clamp(0, 1) * scale
        detections.append({"boxes": boxes_xyxy, "scores": scores[keep], "labels": labels[keep]})
    return detections


# ---- Checkpoints ----

VERSION = 2  # of the checkpoint format; docs/runs.md describes it
FROZEN_BACKBONE_PREFIXES = ("backbone.conv1.", "backbone.layer1.")
# What torch.load raises for a damaged file, or one that is not a checkpoint.
LOAD_ERRORS = (OSError, RuntimeError, ValueError, EOFError, LookupError, pickle.UnpicklingError)


class Checkpoint(NamedTuple):
    class_name: str | None  # of the model, if the file records it
    config: dict[str, Any]
    weights: TensorDict
    frozen: tuple[str, ...]  # name prefixes of the parameters that are not trained
    version: int = VERSION
    state: dict[str, Any] = {}  # the whole file, which in last.pt includes the training state


def save(model: DABDETR, path: str | Path, **extra: object) -> None:
    """Write the checkpoint that `load`, --weights and --predict open."""
    state = {
        "version": VERSION,
        "kind": type(model).__name__,
        "config": asdict(model.config),
        "weights": model.state_dict(),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
    }
    with write_atomically(Path(path)) as file:
        torch.save(state | extra, file)


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only when complete, so that a crash loses nothing."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    # torch.save reports a failed write as a RuntimeError.
    with wrap_errors(f"Cannot write {path}; is the disk full or read-only?", OSError, RuntimeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def load(source: str | Path | Checkpoint, model_class: type[DABDETR] = DABDETR) -> DABDETR:
    """Load a .pt file, a run's best.pt, a Hub model id or a transformers directory, for eval."""
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source, model_class)
    check_model_class(checkpoint, model_class)
    name = model_class.__name__
    unknown = sorted(
        checkpoint.config.keys() - model_class.config_class.__dataclass_fields__.keys()
    )
    if unknown:
        raise InputError(f"The checkpoint has config fields that {name} lacks: {unknown}")

    config = model_class.config_class(**checkpoint.config)
    model = built_for(model_class, config)(config)
    with wrap_errors(f"The weights do not match {name}", RuntimeError):
        model.load_state_dict(checkpoint.weights)
    for key, parameter in model.named_parameters():
        if key.startswith(checkpoint.frozen):
            parameter.requires_grad_(False)
    return model.eval()


def built_for(model_class: type[DABDETR], config: Config) -> type[DABDETR]:
    """Return `model_class`, combined with dab_quick.Quick if `config` requires that."""
    if not config.uses_extensions or model_class.supports_extensions:
        return model_class
    with wrap_errors("This config requires dab_quick.py beside dab_detr.py", ModuleNotFoundError):
        from dab_quick import add_extensions
    return add_extensions(model_class)  # type: ignore[arg-type]


def check_model_class(checkpoint: Checkpoint, model_class: type[DABDETR]) -> None:
    """A variant's tensors can fit another class, which would then silently predict wrongly."""
    fields = checkpoint.config.keys() & Config.__dataclass_fields__.keys()
    built_class = built_for(model_class, Config(**{key: checkpoint.config[key] for key in fields}))
    name = checkpoint.class_name
    if name and name not in [ancestor.__name__ for ancestor in built_class.__mro__]:
        raise InputError(
            f"The checkpoint's model class is {name}, not {model_class.__name__}. "
            f"Run the file that defines {name}, or call load(path, {name})."
        )


def read_checkpoint(source: str | Path, model_class: type[DABDETR]) -> Checkpoint:
    """Read `source`. A `model_class` with a `from_transformers` reads published weights itself."""
    path = Path(source)
    if (path / "best.pt").exists():
        path = path / "best.pt"
    elif (path / "last.pt").exists():
        path = path / "last.pt"

    # Treat `source` as a missing path, not a Hub id, if its parent directory exists or is runs/.
    if not path.exists() and (path.parent.is_dir() or path.parent == Path("runs")):
        raise InputError(f"{source} is missing: there is no such file or directory.")
    if not path.is_file() and path.suffix != ".pt":
        read_published = getattr(model_class, "from_transformers", read_dab_detr)
        with wrap_errors(f"Cannot load {source}", InputError, KeyError):
            config, weights = read_published(source)
        return Checkpoint(None, asdict(config), weights, FROZEN_BACKBONE_PREFIXES)

    with wrap_errors(f"Cannot load {source}", *LOAD_ERRORS):
        state = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(state, dict) or "version" not in state:
            raise InputError("it was not written by dab_detr.save")
        if state["version"] not in (1, VERSION):
            raise InputError(f"format version {state['version']} requires a newer release")
        return parse_checkpoint(state)


def parse_checkpoint(state: dict[str, Any]) -> Checkpoint:
    config = state["config"]
    if state["version"] == 1:  # only its last.pt records the class
        class_name = state.get("identity", [None])[0]
        frozen = FROZEN_BACKBONE_PREFIXES if config["imagenet"] else ()
    else:
        class_name = state["kind"]
        frozen = tuple(state["frozen"])

    if names := config.get("classes"):  # a file may have fewer or more names than classes
        count = config["num_classes"]
        config["classes"] = (*names[:count], *map(str, range(len(names), count)))
    return Checkpoint(class_name, config, state["weights"], frozen, state["version"], state)


# ---- Weights published in transformers' format ----

STRIDE = 32
DC5_STRIDE = 16
RELATED_MODEL_SCRIPTS = {"detr": "extras/detr.py", "conditional_detr": "extras/conditional.py"}

# Applied in order, these substitutions convert transformers' tensor names to ours.
HUB_KEY_RENAMES = {
    r"^model\.": "",
    r"conv_encoder\.model\.(_backbone\.)?": "",
    r"\.output_proj\.": ".out.",
    r"_proj\.": ".",
    r"activation_fn": "activation",
    r"^input_projection": "encoder.input_projection",
    r"^class_\w+": "decoder.class_head",
    r"^(decoder\.)?bbox_\w+": "decoder.box_head",
    r"ref_point": "position",
    r"ref_anchor": "size",
    r"(head|scale)\.layers\.0": r"\1.0",  # our MLPs number their ReLUs too
    r"(head|scale)\.layers\.1": r"\1.2",
    r"(head|scale)\.layers\.2": r"\1.4",
    r"(mlp\.)?(fc1|fc2|activation|final_layer_norm)": r"feedforward.\2",
    r"_attn(\.\w+_attn)?[._]": "_attn.",
    r"(final_)?layer_?norm": "norm",
}


def read_dab_detr(source: str | Path) -> tuple[Config, TensorDict]:
    """Convert a config.json and its tensors. Reject settings that we would compute differently."""
    hub_config = read_hub_config(source)
    if script := RELATED_MODEL_SCRIPTS.get(hub_config.get("model_type", "")):
        raise InputError(f"its model_type is {hub_config['model_type']}; load it with {script}")
    check_hub_config(
        hub_config,
        activation_function="prelu",
        query_dim=4,
        sine_position_embedding_scale=None,
        normalize_before=False,
        keep_query_pos=False,
        temperature_width=hub_config["temperature_height"],
        encoder_attention_heads=hub_config["decoder_attention_heads"],
    )
    config = Config(
        classes=hub_config["classes"],
        backbone=hub_config["backbone"],
        dc5=hub_config["dc5"],
        width=hub_config["hidden_size"],
        heads=hub_config["decoder_attention_heads"],
        feedforward=hub_config["decoder_ffn_dim"],
        encoder_layers=hub_config["encoder_layers"],
        decoder_layers=hub_config["decoder_layers"],
        anchors=hub_config["num_queries"],
        patterns=hub_config["num_patterns"],
        temperature=hub_config["temperature_height"],
        fixed_xy=hub_config["random_refpoints_xy"],
    )
    weights = read_weights(source, HUB_KEY_RENAMES)
    anchors = weights.pop("query_refpoint_embeddings.weight")
    weights["centres"], weights["sizes"] = anchors.chunk(2, dim=-1)
    return config, weights


def read_hub_config(source: str | Path) -> dict[str, Any]:
    """Return config.json, with the backbone's settings merged in and "classes" and "dc5" added."""
    path = get_model_file(source, "config.json")
    with wrap_errors(f"Cannot read {path}", OSError, ValueError):
        config = json.loads(path.read_bytes())
    classes = tuple(config["id2label"][str(index)] for index in range(len(config["id2label"])))
    backbone = (config.get("backbone_config") or {}) | (config.get("backbone_kwargs") or {})
    config |= {key: backbone[key] for key in ("backbone", "output_stride") if key in backbone}
    stride = config.get("output_stride") or (DC5_STRIDE if config.get("dilation") else STRIDE)
    if stride not in (DC5_STRIDE, STRIDE):
        raise InputError(f"output_stride = {stride} is not supported")
    return config | {"classes": classes, "dc5": stride == DC5_STRIDE}


def check_hub_config(hub_config: dict[str, Any], **expected: object) -> None:
    for key, value in expected.items():
        if hub_config.get(key, value) != value:
            raise InputError(f"{key} = {hub_config[key]} is not supported; expected {value}")
