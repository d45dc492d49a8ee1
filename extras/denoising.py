"""Query denoising (DN-DETR, Li et al., arXiv 2203.01305): a worked example of extending the model.

    python extras/denoising.py --coco DIR [any flag of train.py]

Early in training the matching is unstable, so a query's target keeps changing. Here the decoder
also receives noised copies of the ground-truth boxes as anchors. Each has a known target and needs
no matching. They exist only in training, so inference costs the same as before.

To write a variant, do as this file does: subclass DABDETR, override what changes, and pass the
class to `train.main`, which provides flags, data loading, resuming, precision and evaluation.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import (
    DABDETR,
    UNMATCHED,
    AnyTargets,
    Config,
    Match,
    Output,
    PaddedTargets,
    TensorDict,
    check_minimum,
    pad_targets,
    prepare_targets,
    set_loss,
)

PADDING_LOGIT = -1e4  # its loss as background is 0
MIN_COORDINATE = 1e-3  # keeps a noised box's w and h positive


@dataclass
class DenoisingConfig(Config):
    """Each new field becomes a flag, and is saved in the checkpoints."""

    groups: Annotated[int, "noised copies of each ground-truth box"] = 5
    box_noise: Annotated[float, "maximum shift and scaling, as a fraction of the box size"] = 0.4
    label_noise: Annotated[float, "probability that a copy gets a random label"] = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum(1, self, "groups")
        check_minimum(0, self, "box_noise", "label_noise")


class DenoisingDETR(DABDETR):
    config_class = DenoisingConfig
    config: DenoisingConfig
    limits = {"proposals": (False,)}  # the noised queries are appended to the learned ones

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.class_embedding = nn.Embedding(config.num_classes, config.width - 1)

    def get_target_mask(self, targets: PaddedTargets) -> Tensor:
        """Return (B, groups * N): True for a noised query that holds a box, False for padding."""
        indices = torch.arange(targets.labels.shape[1], device=targets.labels.device)
        return (indices < targets.counts[:, None]).repeat(1, self.config.groups)

    def make_noised_queries(self, targets: PaddedTargets) -> tuple[Tensor, Tensor]:
        """Return their content (B, groups * N, D) and anchors (B, groups * N, 4)."""
        config = self.config
        is_target = self.get_target_mask(targets)
        boxes = targets.boxes.repeat(1, config.groups, 1).where(is_target[..., None], 0.5)
        size = boxes[..., 2:]
        noise_scale = torch.cat([size / 2, size], dim=-1)
        noise = (2 * torch.rand_like(boxes) - 1) * config.box_noise * noise_scale
        anchors = (boxes + noise).clamp(MIN_COORDINATE, 1)

        labels = targets.labels.repeat(1, config.groups)
        is_resampled = torch.rand_like(labels, dtype=torch.float) < config.label_noise
        labels = torch.randint_like(labels, config.num_classes).where(is_resampled, labels)
        content = F.pad(self.class_embedding(labels), (0, 1), value=1)  # 1 marks a noised query
        return content, anchors

    def make_attn_mask(self, num_matching: int, targets: PaddedTargets) -> Tensor:
        """Return (B, 1, Q, Q). A noised query leaks its target, so only its group attends to it."""
        group = torch.arange(1, self.config.groups + 1, device=targets.labels.device)
        group = group.repeat_interleave(targets.labels.shape[1])
        group = F.pad(group, (num_matching, 0))  # the matching queries are group 0
        is_target = F.pad(self.get_target_mask(targets), (num_matching, 0))[:, None, None]
        is_same_group = group[:, None] == group
        return (group == 0) | (is_same_group & is_target)

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        if targets is None:
            return super().forward(images, valid)

        targets = pad_targets(targets)
        noised_content, noised_anchors = self.make_noised_queries(targets)
        content, anchors = self.queries(len(images))
        attn_mask = self.make_attn_mask(content.shape[1], targets)
        content = torch.cat([content, noised_content], dim=1)
        anchors = torch.cat([anchors, noised_anchors], dim=1)
        return self.decoder(content, anchors, self.encode(images, valid), attn_mask)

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
        is_target = self.get_target_mask(targets)
        num_matching = output.logits.shape[2] - is_target.shape[1]
        matching = Output(*(tensor[:, :, :num_matching] for tensor in output))
        noised = Output(*(tensor[:, :, num_matching:] for tensor in output))
        noised = noised._replace(logits=noised.logits.where(is_target[..., None], PADDING_LOGIT))

        # The match is known: in every layer, noised query i reconstructs target i mod N.
        groups = self.config.groups
        indices = torch.arange(targets.labels.shape[1], device=is_target.device).repeat(groups)
        match = Match(indices.where(is_target, UNMATCHED).expand(len(noised.logits), -1, -1))
        denoising = set_loss(noised, targets, groups * num_boxes, match, self.config.iou_aware)

        losses = super().loss(matching, targets, num_boxes, num_images)
        return losses | {f"denoising_{name}": loss for name, loss in denoising.items()}


if __name__ == "__main__":
    train.main(kind=DenoisingDETR)
