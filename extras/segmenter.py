"""Segmenter (Strudel et al., arXiv 2105.05633): semantic segmentation from a ViT's patches.

    python extras/segmenter.py --demo | --coco DIR [--linear] [any flag of train.py]

DETR has a query for each object, and Segmenter a token for each class. The class tokens pass
through a transformer together with the patches, and a class's mask is the dot product of its token
with each patch. There is no matching, because a token always represents the same class, so all
objects of a class share one mask. `--linear` is the paper's baseline, a linear patch classifier.

Unlike in the paper, the ViT is DINOv2's and is frozen unless `--tuned-blocks` is set, and the mask
transformer uses DAB-DETR's encoder layers. Background is an additional class.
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
    AnyTargets,
    Config,
    EncoderLayer,
    InputError,
    Output,
    TensorDict,
    disable_autocast,
)
from dab_tools.segmenting import ClassHooks, Segmenting
from extras import vit
from extras.detr import NO_ANCHORS

IGNORE_INDEX = -100  # the label of padding and of crowds


@dataclass
class SegmenterConfig(vit.ViTConfig):
    linear: Annotated[bool, "use one linear layer instead of the mask transformer"] = False


class LinearDecoder(nn.Module):
    """Patches (B, S, 384) -> logits (B, S, C + 1), with the background last."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.classes = nn.Linear(vit.WIDTH, config.num_classes)
        self.background = nn.Linear(vit.WIDTH, 1)  # separate, so that fine-tuning keeps it

    def forward(self, patches: Tensor, valid: Tensor) -> Tensor:
        return torch.cat([self.classes(patches), self.background(patches)], dim=-1)


class MaskTransformer(nn.Module):
    """Like LinearDecoder, but the class embeddings and the patches attend to each other first."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.projection = nn.Linear(vit.WIDTH, config.width)
        self.classes = nn.Parameter(torch.randn(config.num_classes, config.width))
        self.background = nn.Parameter(torch.randn(1, config.width))
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.decoder_layers))

    def forward(self, patches: Tensor, valid: Tensor) -> Tensor:
        classes = torch.cat([self.classes, self.background])  # (C + 1, D)
        tokens = torch.cat([self.projection(patches), classes.expand(len(patches), -1, -1)], dim=1)
        attn_mask = F.pad(valid, (0, len(classes)), value=True)[:, None, None]
        position = tokens.new_zeros(())  # the ViT's patches already encode their positions
        for layer in self.layers:
            tokens = layer(tokens, position, attn_mask)

        patches, classes = tokens.float().split([patches.shape[1], len(classes)], dim=1)
        with disable_autocast(tokens):
            return F.normalize(patches, dim=-1) @ classes.mT


def make_label_map(target: TensorDict, background_label: int) -> Tensor:
    """Return each pixel's label, (H, W). Where masks overlap, the smaller box is in front."""
    labels = torch.full_like(target["ignored"], background_label, dtype=torch.long)
    labels = labels.masked_fill(target["ignored"], IGNORE_INDEX)
    areas = target["boxes"][:, 2:].prod(dim=-1)
    for index in areas.argsort(descending=True, stable=True).tolist():
        labels = torch.where(target["masks"][index], target["labels"][index], labels)
    return labels


class Segmenter(Segmenting):
    config_class = SegmenterConfig
    config: SegmenterConfig
    hooks = ClassHooks()
    # size=224 upsamples the demo's images, because the patch size limits a mask's resolution.
    preset = {"imagenet": True, "size": 224, "decoder_layers": 2}
    limits = NO_ANCHORS | vit.ViTDETR.limits

    def make_backbone(self) -> tuple[nn.Module, int]:
        return vit.ViT(self.config.tuned_blocks), vit.WIDTH

    def make_encoder(self, channels: int) -> nn.Module:
        return nn.Identity()  # the ViT is the encoder

    def make_decoder(self) -> nn.Module:
        return LinearDecoder(self.config) if self.config.linear else MaskTransformer(self.config)

    def init_queries(self) -> None:
        """There are no anchors; the class tokens belong to the decoder."""

    def predict_logits(self, images: Tensor, valid: Tensor) -> Tensor:
        """Return class logits (B, C + 1, rows, columns)."""
        feature_map = self.backbone(images)
        valid = F.interpolate(valid[:, None].byte(), feature_map.shape[2:]).flatten(1).bool()
        logits = self.decoder(feature_map.flatten(2).mT, valid).float()
        return logits.mT.unflatten(-1, feature_map.shape[2:])

    def forward(
        self, images: Tensor, valid: Tensor | None = None, targets: AnyTargets | None = None
    ) -> Output:
        if valid is None or targets is None:
            raise InputError("A Segmenter predicts no boxes. Call dab_tools.segmenting.segment.")
        return Output(self.predict_logits(images, valid), boxes=images[:0], anchors=images[:0])

    def loss(
        self,
        output: Output,
        targets: AnyTargets,
        num_boxes: float | Tensor | None = None,
        num_images: int | None = None,
    ) -> TensorDict:
        assert isinstance(targets, list), 'targets must be dicts with "masks"'
        labels = torch.stack(
            [make_label_map(target, self.config.num_classes) for target in targets]
        )
        logits = F.interpolate(output.logits, labels.shape[1:], mode="bilinear")
        pixel_losses = F.cross_entropy(logits, labels, ignore_index=IGNORE_INDEX, reduction="none")
        pixel_counts = (labels != IGNORE_INDEX).sum(dim=(1, 2)).clamp(min=1)
        image_losses = pixel_losses.sum(dim=(1, 2)) / pixel_counts
        return {"pixels": image_losses.sum() / (num_images or len(targets))}

    def segment(self, image: Tensor, threshold: float) -> TensorDict:
        """Return one mask for each predicted class. `threshold` has no effect."""
        logits = self.predict_logits(image, torch.ones_like(image[:, 0], dtype=torch.bool))
        [logits] = F.interpolate(logits, image.shape[2:], mode="bilinear")
        confidence, label_map = logits.softmax(dim=0).max(dim=0)
        labels = label_map[label_map < self.config.num_classes].unique()
        masks = label_map == labels[:, None, None]
        scores = (confidence * masks).sum(dim=(1, 2)) / masks.sum(dim=(1, 2))
        return {"labels": labels, "scores": scores, "masks": masks}


if __name__ == "__main__":
    train.main(kind=Segmenter)
