"""Use a model from timm (github.com/huggingface/pytorch-image-models) as the backbone.

    pip install timm
    python extras/timm_backbone.py --coco DIR --backbone convnext_tiny [any flag of train.py]

`--backbone` is a name from `timm.list_models()`, with an optional pretrained tag, such as
resnet18.a1_in1k. The detector uses one feature map: the last whose stride is at most 16 with
`--stages 3`, or 32 with `--stages 4`. For a plain ViT that is the last block's output.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from huggingface_hub.errors import HTTPError
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import DABDETR, IMAGENET_MEAN, IMAGENET_STD, Config, InputError, wrap_errors

# The timm modules whose models accept other input sizes only with dynamic_img_size=True.
DYNAMIC_SIZE_MODULES = ["vision_transformer", "vision_transformer_hybrid", "deit", "eva"]
DYNAMIC_SIZE_MODULES += ["swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr"]
DRY_RUN_SHAPE = (1, 3, 112, 176)  # not square, and not a multiple of 32


@dataclass
class TimmConfig(Config):
    backbone: Annotated[str, "a timm model name, such as convnext_tiny"] = "resnet18.a1_in1k"


def create_feature_extractor(name: str, **options: Any) -> Any:
    with wrap_errors("This backbone requires `pip install timm`", ModuleNotFoundError):
        import timm

    # This also rejects timm's hf-hub: and local-dir: sources, which a checkpoint could name.
    if not timm.is_model(name):
        raise InputError(f"`backbone` must be a name from timm.list_models(), got {name!r}.")
    if timm.models.is_model_in_modules(name, DYNAMIC_SIZE_MODULES):
        options["dynamic_img_size"] = True
    with wrap_errors(f"timm cannot load `backbone` {name}", RuntimeError, OSError, HTTPError):
        return timm.create_model(name, features_only=True, **options)


class TimmBackbone(nn.Module):
    """(B, 3, H, W) -> (B, channels, H / stride, W / stride)"""

    @torch.inference_mode(False)  # check_forward needs gradients, in any context
    @torch.enable_grad()
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.name = config.backbone.removeprefix("timm/")
        self.freeze_batch_norm = config.imagenet

        with torch.device("meta"):  # reads the metadata without allocating weights
            levels = create_feature_extractor(self.name).feature_info.info
        max_stride = 2 ** (config.stages + 1)
        indices = [index for index, level in enumerate(levels) if level["reduction"] <= max_stride]
        if not indices:
            raise InputError(f"{self.name} has no stride <= {max_stride}; increase `stages`.")
        self.out_indices = indices[-1:]
        self.model = create_feature_extractor(self.name, out_indices=self.out_indices)
        [self.stride] = self.model.feature_info.reduction()
        [self.channels] = self.model.feature_info.channels()
        # The features of pre-norm models, such as ViT, Swin and ConvNeXt, have an arbitrary scale.
        self.norm = nn.LayerNorm(self.channels)

        # Images arrive normalized with ImageNet's statistics. Convert them to this model's.
        mean = torch.tensor(self.model.pretrained_cfg["mean"])
        std = torch.tensor(self.model.pretrained_cfg["std"])
        self.input_scale = nn.Buffer((torch.tensor(IMAGENET_STD) / std).view(3, 1, 1))
        self.input_shift = nn.Buffer(((torch.tensor(IMAGENET_MEAN) - mean) / std).view(3, 1, 1))
        self.check_forward()

    def check_forward(self) -> None:
        """Reject a fixed input size, and freeze unused parameters, which DDP does not accept."""
        self.eval()
        context = f"`backbone` {self.name} does not accept images of variable size"
        with wrap_errors(context, AssertionError, RuntimeError):
            feature_map = self(torch.zeros(DRY_RUN_SHAPE))
        feature_map.sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        self.zero_grad()
        self.train()

    def load_pretrained(self) -> None:
        source = create_feature_extractor(self.name, out_indices=self.out_indices, pretrained=True)
        self.model.load_state_dict(source.state_dict())

    def train(self, mode: bool = True) -> Self:
        """Keep pretrained BatchNorm statistics: those of a small, padded batch are too noisy."""
        super().train(mode)
        for module in self.modules():
            if self.freeze_batch_norm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        # Stretch to a whole number of patches. Boxes are relative, so they are unaffected.
        shape = tuple(math.ceil(side / self.stride) * self.stride for side in images.shape[2:])
        if shape != images.shape[2:]:
            images = F.interpolate(images, shape, mode="bilinear")

        [feature_map] = self.model(images * self.input_scale + self.input_shift)
        if getattr(self.model, "output_fmt", "NCHW") == "NCHW":  # Swin's format is NHWC
            feature_map = feature_map.movedim(1, -1)
        return self.norm(feature_map).movedim(-1, 1)


class TimmDETR(DABDETR):
    config_class = TimmConfig
    default_preset = "quick"  # with proposals, but without `fine`, which requires our own ResNet
    preset = {"backbone": TimmConfig.backbone}
    limits = {"dc5": (False,)}

    def make_backbone(self) -> tuple[nn.Module, int]:
        backbone = TimmBackbone(self.config)
        return backbone, backbone.channels


if __name__ == "__main__":
    train.main(kind=TimmDETR)
