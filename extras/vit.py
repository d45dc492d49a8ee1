"""A vision transformer as the backbone (ViT, arXiv 2010.11929; DINOv2's weights, arXiv 2304.07193).

    python extras/vit.py --coco DIR [any flag of train.py]

A ViT splits the image into patches, projects each to a token, adds a learned position embedding,
and applies transformer blocks. Its tokens already form a feature map, so the rest of the detector
is unchanged. DINOv2 is self-supervised, and its features transfer without fine-tuning.

Only the last block's tokens are used. As with a ResNet, a batch's padding is not masked.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train
from dab_detr import DABDETR, Config, InputError, apply_attention, read_weights

# facebook/dinov2-small
WIDTH = 384
HEADS = 6
DEPTH = 12
PATCH_SIZE = 14
GRID_SIZE = 37  # the position embeddings are for 37 x 37 patches
NORM_EPS = 1e-6
MLP_WIDTH = 4 * WIDTH
INIT_STD = 0.02  # of the position embeddings, until the weights are loaded
STRIDE = 16  # images are resized by 14 / 16, so that the stride equals a ResNet's third stage's
KEY_RENAMES = {
    r"^embeddings\.(patch_embeddings\.)?": "",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.attention\.|mlp\.": "",
    r"attention\.output\.dense": "out",
    r"layer_scale(\d)\.lambda1": r"gain\1",
}


@dataclass
class ViTConfig(Config):
    tuned_blocks: Annotated[int, "number of final ViT blocks to fine-tune"] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.tuned_blocks <= DEPTH:
            raise InputError(f"`tuned_blocks` must be in 0..{DEPTH}, got {self.tuned_blocks}.")


class Block(nn.Module):
    """Unlike EncoderLayer, this block is pre-norm, and scales each residual (LayerScale)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, eps=NORM_EPS)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.gain1 = nn.Parameter(torch.ones(WIDTH))

        self.norm2 = nn.LayerNorm(WIDTH, eps=NORM_EPS)
        self.fc1 = nn.Linear(WIDTH, MLP_WIDTH)
        self.fc2 = nn.Linear(MLP_WIDTH, WIDTH)
        self.gain2 = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.norm1(tokens)
        attn_output = apply_attention(self.query(x), self.key(x), self.value(x), HEADS, None)
        tokens = tokens + self.gain1 * self.out(attn_output)
        hidden = F.gelu(self.fc1(self.norm2(tokens)))
        return tokens + self.gain2 * self.fc2(hidden)


class ViT(nn.Module):
    name = "dinov2"

    def __init__(self, tuned_blocks: int = 0) -> None:
        super().__init__()
        self.tuned_blocks = tuned_blocks
        self.projection = nn.Conv2d(3, WIDTH, kernel_size=PATCH_SIZE, stride=PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))  # aggregates the whole image
        embeddings = INIT_STD * torch.randn(1, 1 + GRID_SIZE**2, WIDTH)
        self.position_embeddings = nn.Parameter(embeddings)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.layernorm = nn.LayerNorm(WIDTH, eps=NORM_EPS)

    def load_pretrained(self) -> None:
        """Load DINOv2's weights, and freeze all but the last `tuned_blocks` blocks."""
        weights = read_weights("facebook/dinov2-small", KEY_RENAMES)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.requires_grad_(False)
        self.blocks[DEPTH - self.tuned_blocks :].requires_grad_(True)

    def interpolate_positions(self, rows: int, columns: int) -> Tensor:
        """Resize the position embeddings like an image: (1, 1 + rows * columns, WIDTH)."""
        cls_position, patch_positions = self.position_embeddings.split([1, GRID_SIZE**2], dim=1)
        position_map = patch_positions.mT.unflatten(-1, (GRID_SIZE, GRID_SIZE))
        position_map = F.interpolate(position_map, (rows, columns), mode="bicubic")
        return torch.cat([cls_position, position_map.flatten(2).mT], dim=1)

    def forward_features(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, WIDTH, H / PATCH_SIZE, W / PATCH_SIZE)"""
        patches = self.projection(images)
        rows, columns = patches.shape[2:]
        cls_tokens = self.cls_token.expand(len(images), -1, -1)
        tokens = torch.cat([cls_tokens, patches.flatten(2).mT], dim=1)
        tokens = tokens + self.interpolate_positions(rows, columns)
        tokens = self.layernorm(self.blocks(tokens))
        return tokens[:, 1:].mT.unflatten(-1, (rows, columns))

    def forward(self, images: Tensor) -> Tensor:
        shape = [math.ceil(side / STRIDE) * PATCH_SIZE for side in images.shape[2:]]
        return self.forward_features(F.interpolate(images, shape, mode="bilinear"))


class ViTDETR(DABDETR):
    config_class = ViTConfig
    config: ViTConfig
    default_preset = "quick"  # only the backbone changes, so proposals are supported
    limits = {"backbone": ("dinov2",), "stages": (3,), "dc5": (False,)}  # 3 stages: stride 16

    def make_backbone(self) -> tuple[nn.Module, int]:
        return ViT(self.config.tuned_blocks), WIDTH


if __name__ == "__main__":
    train.main(kind=ViTDETR)
