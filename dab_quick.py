"""Quick: our own detector for datasets of a few hundred images. None of it is in the paper.

It is a variant like those in extras/: a subclass of DABDETR, whose decoder still refines anchors.
Each section below implements one field of Config, and the class at the end combines them. The
shape symbols are those of dab_detr.py.
"""

__lazy_modules__ = ["torchvision.ops"]

import math
from functools import cache
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, box_iou, nms

from dab_detr import (
    DABDETR,
    DETR_TEMPERATURE,
    GIOU_WEIGHT,
    HUB_KEY_RENAMES,
    L1_WEIGHT,
    PRIOR_LOGIT,
    AnyTargets,
    Backbone,
    Config,
    CrossAttention,
    Decoder,
    DecoderLayer,
    Encoder,
    InputError,
    Memory,
    Output,
    PaddedTargets,
    PositionalQuery,
    TensorDict,
    apply_attention,
    compute_elementwise_giou,
    disable_autocast,
    focal_cost,
    get_anchor_temperature,
    get_cell_coordinates,
    hungarian_match,
    init_constant_output,
    prepare_targets,
    read_weights,
    set_loss,
    sine_encoding,
    xyxy,
)

# ---- Shared with the variants in extras/ ----


class ExtendedOutput(Output):
    """An Output with extra attributes for its loss. `_replace` keeps them."""

    def _replace(self, **changes: Any) -> Self:  # type: ignore[misc, override]
        output = super()._replace(**changes)
        vars(output).update(vars(self))
        return output


def get_cell_size(valid: Tensor) -> Tensor:
    """Return a cell's (w, h) relative to its unpadded image: (B, rows, columns) -> (B, 1, 2)."""
    columns = valid[:, 0, :].sum(dim=1)
    rows = valid[:, :, 0].sum(dim=1)
    return 1 / torch.stack([columns, rows], dim=-1)[:, None]


def get_cell_centers(valid: Tensor) -> Tensor:
    """Return each cell's center (x, y), (B, S, 2). The paper encodes bottom-right corners."""
    return get_cell_coordinates(valid).flip(-1) - get_cell_size(valid) / 2


def make_detr_encoder(config: Config, channels: int) -> Encoder:
    """DETR's encoder adds the position encoding unscaled, and uses ReLU."""
    return Encoder(config, channels, scale_position=False, activation=nn.ReLU)


# ---- Config.sides: from Box-DETR (Liu et al., arXiv 2307.08353) ----
#
# To tighten a box, a query must locate the object's edges, which are far from its center. So each
# head attends to one side of the anchor. Our addition: a head also outputs the mean position of its
# attention, relative to that side.

SIDE_DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # left, right, top, bottom
SIDE_OFFSET = 0.4  # from the center, as a fraction of w or h: just inside the side
RESIDUAL_GAIN = 4  # a residual of a quarter of the anchor's size becomes 1
MAX_RESIDUAL = 3


def apply_per_head(layer: nn.Linear, x: Tensor) -> Tensor:
    """Compute each head's output channels from its own input: (B, Q, heads, D) -> (B, Q, D)."""
    weight = layer.weight.unflatten(0, (x.shape[2], -1))
    return torch.einsum("bqhd,hcd->bqhc", x, weight).flatten(2) + layer.bias


class PerHeadLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_per_head(self, x)


def shift_encoding(encoding: Tensor, shift: Tensor) -> Tensor:
    """Compute PE(a + b) from PE(a) and PE(b), by the angle addition formulas."""
    sin_a, cos_a = encoding.unflatten(-1, (-1, 2)).unbind(dim=-1)
    sin_b, cos_b = shift.unflatten(-1, (-1, 2)).unbind(dim=-1)
    pairs = [sin_a * cos_b + cos_a * sin_b, cos_a * cos_b - sin_a * sin_b]
    return torch.stack(pairs, dim=-1).flatten(-2)


class SideAttention(CrossAttention):
    def __init__(self, config: Config, first: bool) -> None:
        super().__init__(config, first)
        self.config = config
        self.query_pos_sine = PerHeadLinear(config.width, config.width)
        self.readout = nn.Linear(2 * config.heads, config.width)
        directions = [SIDE_DIRECTIONS[head % len(SIDE_DIRECTIONS)] for head in range(config.heads)]
        self.offsets = nn.Buffer(SIDE_OFFSET * torch.tensor(directions), persistent=False)

    def queries_and_keys(
        self, content: Tensor, positional_query: PositionalQuery, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Eq. 4, with each head's PE shifted from the anchor's center to its side."""
        config = self.config
        size = positional_query.anchors[:, :, None, 2:]
        # The keys encode their cells' bottom-right corners, so shift by another half cell.
        shift = self.offsets * size + get_cell_size(memory.valid)[:, None] / 2  # (B, Q, heads, 2)
        encoded_shift = sine_encoding(shift.flip(-1), config.width, get_anchor_temperature(config))
        # Eq. 4 and 6 have scaled the encoding, and shifting it still moves its peak.
        centers = shift_encoding(positional_query.centre[:, :, None], encoded_shift)
        return super().queries_and_keys(content, positional_query._replace(centre=centers), memory)

    def forward(self, content: Tensor, positional_query: PositionalQuery, memory: Memory) -> Tensor:
        q, k = self.queries_and_keys(content, positional_query, memory)
        # Each token's (x, y) is appended to its value, so that attention averages that too.
        values = self.value(memory.tokens).unflatten(-1, (self.heads, -1))
        cell_centers = get_cell_centers(memory.valid)[:, :, None].expand(-1, -1, self.heads, -1)
        v = torch.cat([values.float(), cell_centers], dim=-1).flatten(2)
        with disable_autocast(v):
            attn_output = apply_attention(q.float(), k.float(), v, self.heads, memory.mask)
        per_head = attn_output.unflatten(-1, (self.heads, -1))
        features, mean_position = per_head.split([values.shape[-1], 2], dim=-1)

        center, size = positional_query.anchors[:, :, None].chunk(2, dim=-1)
        residual = (mean_position - center) / size - self.offsets  # (B, Q, heads, 2)
        residual = (RESIDUAL_GAIN * residual).clamp(-MAX_RESIDUAL, MAX_RESIDUAL).flatten(2)
        return self.norm(content + self.out(features.flatten(2)) + self.readout(residual))


# ---- Config.proposals: from two-stage Deformable DETR (2010.04159) and DDQ (2303.12776) ----
#
# Learned anchors are the same for every image, so several fall near one object, and the matching
# takes long to stabilize. Here every token proposes a box, and the best ones after NMS become the
# anchors. The decoder is unchanged, and its detections still need no NMS.

NMS_IOU_THRESHOLD = 0.5  # for suppression, and for box voting
CROSS_CLASS_NMS_IOU_THRESHOLD = 0.8  # higher, so that a vest does not suppress its wearer
EXTRA_PEAK_COUNT = 200  # NMS candidates beyond Config.anchors, since a large object has several
CENTER_SAMPLING_RATIO = 0.7  # of a target's w and h: tokens in that region are its positives
INITIAL_DISTANCE = 0.1  # from a token to each side of its box
INITIAL_DISTANCE_IN_CELLS = 3  # the same, with Config.fine
MAX_LOG_DISTANCE = 0.5  # reaches past the image's edge from any token, and keeps `exp` finite
MIN_VOTE_WEIGHT = 1e-30  # avoids a division by 0
ANCHOR_RANGE = (0.002, 0.99)  # within which a sigmoid does not saturate
PROPOSAL_WEIGHT = 4
EMPTY_IMAGE_WEIGHT = 0.1  # as for an image with one target and ten positives
PROPOSAL_CLASS_COST_WEIGHT = 8  # so that the highest-scoring query keeps its target


class Proposals(NamedTuple):
    logits: Tensor  # (B, S, C)
    boxes_xyxy: Tensor  # (B, S, 4)
    valid: Tensor  # (B, rows, columns)
    indices: Tensor  # (B, Q): the tokens that become queries
    anchors: Tensor  # (B, Q, 4): their boxes, after box voting


class ProposedOutput(ExtendedOutput):
    proposals: Proposals


class ProposalHead(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.count = config.anchors
        self.fine = config.fine
        self.class_head = nn.Linear(config.width, config.num_classes)
        self.distance_head = nn.Sequential(
            nn.Linear(config.width, config.width),
            nn.ReLU(),
            nn.Linear(config.width, 4),  # log distances to the left, top, right and bottom
        )
        nn.init.constant_(self.class_head.bias, PRIOR_LOGIT)
        initial_distance = INITIAL_DISTANCE_IN_CELLS if config.fine else INITIAL_DISTANCE
        init_constant_output(self.distance_head[-1], math.log(initial_distance))

    def forward(self, tokens: Tensor, valid: Tensor) -> Proposals:
        """`tokens` (B, S, D) are in fp32, and `valid` is their mask, (B, rows, columns)."""
        with disable_autocast(tokens):
            logits = self.class_head(tokens)
            log_distances = self.distance_head(tokens)
        if self.fine:  # in cells, an object has the same size in a window and in the whole image
            log_distances = log_distances + get_cell_size(valid).repeat(1, 1, 2).log()
        distances = log_distances.clamp(max=MAX_LOG_DISTANCE).exp()
        to_top_left, to_bottom_right = distances.chunk(2, dim=-1)
        centers = get_cell_centers(valid)
        boxes_xyxy = torch.cat([centers - to_top_left, centers + to_bottom_right], dim=-1)

        with torch.no_grad():
            class_scores = logits.sigmoid() * valid.flatten(1)[..., None]  # (B, S, C)
            scores = class_scores.amax(dim=-1)
            if self.fine:
                keep = get_peak_mask(class_scores, boxes_xyxy, valid, self.count)
            else:
                keep = get_nms_mask(scores, boxes_xyxy)
            indices = select_topk_proposals(scores, keep, self.count)
            anchors_xyxy = apply_box_voting(indices, scores, boxes_xyxy).clamp(0, 1)
            anchors = box_convert(anchors_xyxy, "xyxy", "cxcywh").clamp(*ANCHOR_RANGE)
        return Proposals(logits, boxes_xyxy, valid, indices, anchors)


def get_nms_mask(scores: Tensor, boxes_xyxy: Tensor) -> Tensor:
    """Return (B, S): True for the boxes that survive NMS."""
    keep = torch.zeros_like(scores, dtype=torch.bool)
    for image, (image_scores, boxes) in enumerate(zip(scores, boxes_xyxy)):
        indices = nms(boxes, image_scores, NMS_IOU_THRESHOLD)  # this waits for the GPU
        keep[image].index_fill_(0, indices, True)
    return keep


def get_peak_mask(class_scores: Tensor, boxes_xyxy: Tensor, valid: Tensor, count: int) -> Tensor:
    """Return (B, S). NMS over a fine feature map is slow, so run Fast NMS on its local maxima."""
    score_maps = class_scores.mT.unflatten(-1, valid.shape[1:])  # (B, C, rows, columns)
    local_max = F.max_pool2d(score_maps, kernel_size=3, stride=1, padding=1).flatten(2).mT
    scores, labels = class_scores.max(dim=-1)  # (B, S) each
    is_peak = scores == local_max.gather(-1, labels[..., None])[..., 0]  # in its own best class
    peaks = scores * is_peak
    top_scores, top_indices = peaks.topk(min(count + EXTRA_PEAK_COUNT, peaks.shape[1]))  # (B, K)

    boxes = boxes_xyxy.take_along_dim(top_indices[..., None], dim=1)
    labels = labels.gather(1, top_indices)
    is_same_class = labels[:, :, None] == labels[:, None]
    threshold = torch.where(is_same_class, NMS_IOU_THRESHOLD, CROSS_CLASS_NMS_IOU_THRESHOLD)
    is_suppressed = (box_iou(boxes, boxes) > threshold).triu(diagonal=1).any(dim=1)
    keep = ~is_suppressed & (top_scores > 0)
    return torch.zeros_like(peaks, dtype=torch.bool).scatter(1, top_indices, keep)


def select_topk_proposals(scores: Tensor, keep: Tensor, count: int) -> Tensor:
    """Return the indices (B, Q) of the highest-scoring proposals in `keep`.

    If fewer than `count` survive NMS, pad with the lowest-scoring suppressed ones, since the
    highest would be duplicates.
    """
    ranks = torch.where(keep, 1 + scores, 1 - scores)
    ranks = ranks.where(scores > 0, -1)  # padding comes last
    return ranks.topk(min(count, ranks.shape[1])).indices


def apply_box_voting(indices: Tensor, scores: Tensor, boxes_xyxy: Tensor) -> Tensor:
    """Average each selected box with its overlaps (Gidaris and Komodakis, arXiv 1505.01749)."""
    selected = boxes_xyxy.take_along_dim(indices[..., None], dim=1)
    iou = box_iou(selected, boxes_xyxy)  # (B, Q, S)
    weights = scores[:, None] * iou.square() * (iou > NMS_IOU_THRESHOLD)
    with disable_autocast(weights):
        total = weights.sum(dim=-1, keepdim=True).clamp(min=MIN_VOTE_WEIGHT)
        return weights @ boxes_xyxy / total


def compute_positive_weights(is_positive: Tensor, matched_target: Tensor, count: int) -> Tensor:
    """Return weights (B, S) that sum to 1 over the positives of each of `count` targets."""
    weights = is_positive.float()
    positive_counts = weights.new_zeros(len(weights), count).scatter_add(1, matched_target, weights)
    return weights / positive_counts.gather(1, matched_target).clamp(min=1)


def proposal_loss(proposals: Proposals, targets: PaddedTargets) -> TensorDict:
    """Train every token near a target's center on that box, and on a score equal to its GIoU."""
    is_target = targets.boxes[..., 2] > 0  # (B, N): False on padding
    valid = proposals.valid.flatten(1)  # (B, S)
    centers, sizes = targets.boxes[:, None].chunk(2, dim=-1)
    offsets = get_cell_centers(proposals.valid)[:, :, None] - centers  # (B, S, N, 2)
    is_valid_pair = valid[:, :, None] & is_target[:, None]
    is_central = is_valid_pair & (2 * offsets.abs() < CENTER_SAMPLING_RATIO * sizes).all(dim=-1)

    # A target whose center region contains no token gets the nearest one.
    distances = offsets.square().sum(dim=-1).where(is_valid_pair, math.inf)
    is_nearest = is_valid_pair & (distances == distances.amin(dim=1, keepdim=True))
    is_candidate = is_central | (is_nearest & ~is_central.any(dim=1, keepdim=True))

    # A token inside several targets is assigned to the smallest, as in FCOS.
    area, matched_target = sizes.prod(dim=-1).where(is_candidate, math.inf).min(dim=-1)  # (B, S)
    is_positive = area.isfinite()
    target_boxes = targets.boxes.take_along_dim(matched_target[..., None], dim=1)  # (B, S, 4)
    giou = compute_elementwise_giou(proposals.boxes_xyxy, xyxy(target_boxes))
    box_weights = compute_positive_weights(is_positive, matched_target, is_target.shape[1])

    # The quality focal loss (Li et al., arXiv 2006.04388), scaled by targets over positives.
    logits = proposals.logits
    labels = targets.labels.gather(1, matched_target)
    quality = giou.detach().clamp(min=0) * is_positive
    soft_targets = torch.zeros_like(logits).scatter(-1, labels[..., None], quality[..., None])
    errors = F.binary_cross_entropy_with_logits(logits, soft_targets, reduction="none")
    errors = errors * (logits.sigmoid() - soft_targets).square() * valid[..., None]
    num_boxes = is_target.sum(dim=1)  # (B,)
    image_weights = (num_boxes / is_positive.sum(dim=1)).where(num_boxes > 0, EMPTY_IMAGE_WEIGHT)
    class_loss = errors.sum(dim=(1, 2)) * image_weights
    box_loss = (1 - giou) * box_weights
    return {
        "proposal_class": PROPOSAL_WEIGHT * class_loss,
        "proposal_box": PROPOSAL_WEIGHT * box_loss,
    }


# ---- Config.one_to_many: after Hybrid Matching (Jia et al., arXiv 2207.13080) ----

ONE_TO_MANY_IOU_THRESHOLD = 0.3


def one_to_many_loss(output: Output, targets: PaddedTargets) -> Tensor:
    """Train the box of every query whose initial anchor overlaps a target, matched or not."""
    initial_anchors = output.anchors[0].detach()
    iou, matched_target = box_iou(xyxy(initial_anchors), xyxy(targets.boxes)).max(dim=-1)
    target_boxes = targets.boxes.take_along_dim(matched_target[..., None], dim=1)  # (B, Q, 4)
    l1 = (output.boxes - target_boxes).abs().sum(dim=-1)
    giou = compute_elementwise_giou(xyxy(output.boxes), xyxy(target_boxes))
    errors = L1_WEIGHT * l1 + GIOU_WEIGHT * (1 - giou)  # (L, B, Q)
    is_positive = iou > ONE_TO_MANY_IOU_THRESHOLD
    return errors * compute_positive_weights(is_positive, matched_target, targets.boxes.shape[1])


# ---- Config.context and backbone = "detr": DETR's features (Carion et al., arXiv 2005.12872) ----
#
# As context they are added to the trained ResNet's feature map. As the backbone they replace it.


class DETRFeatures(nn.Module):
    """For large objects: the frozen ResNet and encoder of COCO-trained DETR, at stride 16.

    The encoder's tokens already separate object instances, which a few hundred images cannot
    teach. They have stride 32, so the ResNet's third stage adds the resolution.
    """

    name = "detr"

    def __init__(self, width: int) -> None:
        super().__init__()
        detr = Config(temperature=DETR_TEMPERATURE)
        self.backbone = Backbone(detr)
        self.encoder = make_detr_encoder(detr, self.backbone.channels)
        self.fine = nn.Sequential(
            nn.Linear(self.backbone.channels // 2, width), nn.LayerNorm(width)
        )
        self.coarse = nn.Sequential(nn.Linear(detr.width, width), nn.LayerNorm(width))
        self.blend = nn.Sequential(
            nn.Conv2d(width, width, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(width, width, kernel_size=1),
        )

    def load_pretrained(self) -> None:
        weights = read_weights("facebook/detr-resnet-50", HUB_KEY_RENAMES)
        pretrained = nn.ModuleDict({"backbone": self.backbone, "encoder": self.encoder})
        pretrained.load_state_dict({name: weights[name] for name in pretrained.state_dict()})
        pretrained.requires_grad_(False)

    def forward(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        fine_map, coarse_map = compute_last_two_stages(self.backbone, images)
        memory = self.encoder(coarse_map, valid)

        fine = self.fine(fine_map.movedim(1, -1)).movedim(-1, 1)  # (B, D, H/16, W/16)
        coarse = self.coarse(memory.tokens).mT.unflatten(-1, memory.valid.shape[1:])
        feature_map = fine + F.interpolate(coarse, fine.shape[2:], mode="bilinear")
        return feature_map + self.blend(feature_map)


def compute_last_two_stages(backbone: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    *earlier_stages, last_stage = backbone.children()
    feature_map = images
    for stage in earlier_stages:
        feature_map = stage(feature_map)
    return feature_map, last_stage(feature_map)


# ---- Config.fine: one design for objects of every size ----
#
# The encoder runs on a coarse feature map, where attention is cheap. Its output is upsampled to an
# FPN level of twice the resolution, which gives the proposals and each query's RoI features. All
# distances are relative to cells or anchors, never to the image. So the model can be trained on
# windows of a large image, and then applied to the whole.

ROI_SIZE = 7  # sampling points along each side
ROI_EXTENT = 0.7  # from the center, as a fraction of w or h: beyond the anchor's sides
BOX_DELTA_SCALE = 0.25  # of an anchor's size, for an offset of 1
MAX_LOG_SCALE = 2  # of the change in size in one layer


class FineMemory(NamedTuple):
    """The fields of Memory, followed by the FPN level."""

    tokens: Tensor
    position: Tensor
    mask: Tensor | None
    valid: Tensor
    fine_tokens: Tensor  # (B, 4 * S, D)
    fine_valid: Tensor  # (B, 2 * rows, 2 * columns)
    roi_feature_map: Tensor  # (B, D/2, 2 * rows, 2 * columns)


class FPNLevel(nn.Module):
    """One level of a feature pyramid (Lin et al., arXiv 1612.03144)."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.lateral = nn.Sequential(nn.Linear(channels, width), nn.LayerNorm(width))
        self.blend = nn.Sequential(nn.Conv2d(width, width, kernel_size=3, padding=1), nn.GELU())
        self.norm = nn.LayerNorm(width)
        self.thin = nn.Linear(width, width // 2)  # halves the channels of the RoI features

    def forward(self, memory: Memory, fine_map: Tensor) -> FineMemory:
        shape = fine_map.shape[2:]
        valid = F.interpolate(memory.valid[:, None].float(), shape)  # (B, 1, rows, columns)
        coarse = memory.tokens.unflatten(1, memory.valid.shape[1:]).movedim(-1, 1)
        lateral = self.lateral(fine_map.movedim(1, -1)).movedim(-1, 1)
        x = (lateral + F.interpolate(coarse, shape, mode="bilinear")) * valid
        x = self.norm((x + self.blend(x)).movedim(1, -1))  # (B, rows, columns, D)
        roi_feature_map = (self.thin(x).movedim(-1, 1) * valid).contiguous()
        return FineMemory(*memory, x.flatten(1, 2), valid[:, 0].bool(), roi_feature_map)


def sample_roi_features(feature_map: Tensor, valid: Tensor, anchors: Tensor) -> Tensor:
    """Sample a regular grid over each anchor, as RoIAlign does: (B, Q, channels * ROI_SIZE**2)."""
    steps = torch.linspace(-ROI_EXTENT, ROI_EXTENT, ROI_SIZE, device=anchors.device)
    offsets = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).flatten(0, 1)
    center, size = anchors[:, :, None].chunk(2, dim=-1)
    points = center + offsets * size  # (B, Q, ROI_SIZE**2, 2), relative to the unpadded image
    valid_ratio_x = valid[:, 0, :].float().mean(dim=1)
    valid_ratio_y = valid[:, :, 0].float().mean(dim=1)
    valid_ratios = torch.stack([valid_ratio_x, valid_ratio_y], dim=-1)
    coordinates = 2 * points * valid_ratios[:, None, None] - 1  # grid_sample expects -1..1
    return F.grid_sample(feature_map, coordinates, align_corners=False).transpose(1, 2).flatten(2)


class RoIDecoderLayer(DecoderLayer):
    """The paper's layer, preceded by RoI features: Eq. 4's peak is too wide for a small object."""

    def __init__(self, layer: DecoderLayer, width: int) -> None:
        super().__init__(layer.self_attn, layer.cross_attn, layer.feedforward)
        self.read = nn.Linear(width // 2 * ROI_SIZE**2, width)  # projects the RoI features
        self.norm = nn.LayerNorm(width)

    def forward(  # type: ignore[override]
        self,
        content: Tensor,
        positional_query: PositionalQuery,
        memory: FineMemory,
        attn_mask: Tensor | None,
    ) -> Tensor:
        anchors = positional_query.anchors
        roi_features = sample_roi_features(memory.roi_feature_map, memory.fine_valid, anchors)
        content = self.norm(content + self.read(roi_features))
        return super().forward(content, positional_query, memory, attn_mask)  # type: ignore[arg-type]


class FineDecoder(Decoder):
    def move(self, anchors: Tensor, content: Tensor) -> Tensor:
        """Sec. 4.3 with R-CNN's box deltas. An offset in logits is too coarse for a small box."""
        with disable_autocast(content):
            shift, log_scale = (BOX_DELTA_SCALE * self.box_head(content)).chunk(2, dim=-1)
        center, size = anchors.chunk(2, dim=-1)
        log_scale = log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return torch.cat([center + shift * size, size * log_scale.exp()], dim=-1)


# ---- The model ----


class Quick(DABDETR):
    """With all of its Config fields off, this is the paper's model."""

    default_preset = "quick"
    supports_extensions = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.proposals:
            self.proposer = ProposalHead(config)
        if config.fine:
            if not isinstance(self.backbone, Backbone):
                raise InputError(f"{type(self).__name__} has its own backbone; set `fine=False`.")
            self.fine_grid = FPNLevel(self.backbone.channels // 2, config.width)
        if config.context:
            self.context = DETRFeatures(config.width)
            self.join_context = nn.Conv2d(config.width, self.backbone.channels, 1)  # type: ignore[arg-type]

    def init_queries(self) -> None:
        if not self.config.proposals:
            super().init_queries()

    def load_imagenet(self) -> Self:
        if self.config.context:
            self.context.load_pretrained()
        return super().load_imagenet()

    def make_backbone(self) -> tuple[nn.Module, int]:
        if self.config.backbone == "detr":
            return DETRFeatures(self.config.width), self.config.width
        return super().make_backbone()

    def make_decoder(self) -> nn.Module:
        if not self.config.fine:
            return super().make_decoder()
        decoder = FineDecoder(self.config, self.make_cross_attention, self.uses_centre)
        for index, layer in enumerate(decoder.layers):
            assert isinstance(layer, DecoderLayer)
            decoder.layers[index] = RoIDecoderLayer(layer, self.config.width)
        return decoder

    def make_cross_attention(self, first: bool) -> nn.Module:
        if self.config.sides:
            return SideAttention(self.config, first)
        return super().make_cross_attention(first)

    def encode(self, images: Tensor, valid: Tensor | None) -> Memory:
        if isinstance(self.backbone, DETRFeatures):
            return self.encoder(self.backbone(images, valid), valid)
        if not self.config.fine:
            return super().encode(images, valid)

        fine_map, coarse_map = compute_last_two_stages(self.backbone, images)
        if self.config.context:
            context = self.join_context(self.context(images, valid))
            coarse_map = coarse_map + F.interpolate(context, coarse_map.shape[2:])
        return self.fine_grid(self.encoder(coarse_map, valid), fine_map)

    def queries(self, batch_size: int) -> tuple[Tensor, Tensor]:
        if self.config.proposals:
            raise InputError(f"{type(self).__name__} uses learned anchors; set `proposals=False`.")
        return super().queries(batch_size)

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        if not self.config.proposals:
            return super().forward(images, valid, targets)

        memory = self.encode(images, valid)
        if isinstance(memory, FineMemory):
            tokens, token_valid = memory.fine_tokens.float(), memory.fine_valid
        elif self.config.fine:
            raise InputError(f"{type(self).__name__} has its own encode method; set `fine=False`.")
        else:
            tokens, token_valid = memory.tokens.float(), memory.valid
        proposals = self.proposer(tokens, token_valid)

        # A selected token is the query's content, and its box is the anchor.
        indices = proposals.indices[..., None]
        refined = self.decoder(tokens.take_along_dim(indices, dim=1), proposals.anchors, memory)

        # The decoder predicts a residual on the proposal's logits, as it does on its box.
        proposal_logits = proposals.logits.detach().take_along_dim(indices, dim=1)
        logits = refined.logits + proposal_logits - PRIOR_LOGIT
        output = ProposedOutput(logits, refined.boxes, refined.anchors)
        output.proposals = proposals
        return output

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        targets = prepare_targets(output, targets)
        if num_boxes is None:
            num_boxes = targets.counts.sum().clamp(min=1)

        extra: TensorDict = {}
        class_cost = None
        if self.config.proposals:
            if not isinstance(output, ProposedOutput):
                raise InputError("`output` must come from this model's forward, or its _replace.")
            extra |= proposal_loss(output.proposals, targets)
            class_cost = PROPOSAL_CLASS_COST_WEIGHT * focal_cost(output, targets)
        if self.config.one_to_many:
            extra["one_to_many"] = one_to_many_loss(output, targets)

        match = hungarian_match(output, targets, class_cost)
        losses = set_loss(output, targets, num_boxes, match, self.config.iou_aware)
        return losses | {name: loss.sum() / num_boxes for name, loss in extra.items()}


@cache
def add_extensions(model_class: type[DABDETR]) -> type[DABDETR]:
    """Return a class that inherits from `model_class` and then Quick, for dab_detr.built_for."""
    if model_class is DABDETR:
        return Quick

    def reduce(model: DABDETR) -> tuple:  # pickle cannot find a generated class by its name
        return allocate_extended_model, (model_class,), model.__getstate__()

    return type(model_class.__name__, (model_class, Quick), {"__reduce__": reduce})


def allocate_extended_model(model_class: type[DABDETR]) -> DABDETR:
    return object.__new__(add_extensions(model_class))  # type: ignore[arg-type]
