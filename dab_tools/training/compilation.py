"""torch.compile for training. Blocks repeat, so they compile sooner than the whole model does."""

__lazy_modules__ = ["torchvision.models.resnet"]

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from dab_detr import Decoder, DecoderLayer, EncoderLayer

RECOMPILE_LIMIT = 64  # for one function; a ResNet-50 alone has eight block configurations
# Without this option, each image shape is compiled again.
INDUCTOR_OPTIONS: dict[str, Any] = {"force_layout_optimization": True}


def compile_model(model: nn.Module) -> ExitStack:
    """Replace the blocks' methods with compiled ones, until the returned stack is closed."""
    methods: list[tuple[nn.Module, str]] = []
    for module in model.modules():
        if isinstance(module, BasicBlock | Bottleneck | EncoderLayer | DecoderLayer):
            methods.append((module, "forward"))
        if isinstance(module, Decoder):
            methods.append((module, "locate"))

    stack = ExitStack()
    for module, name in methods:
        stack.callback(setattr, module, name, getattr(module, name))
        compile_method(module, name)
    return stack


def compile_method(module: nn.Module, name: str) -> None:
    """Compile a method for training mode only. Evaluation is too short to amortize that."""
    torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
    eager = getattr(module, name)
    compiled = torch.compile(eager, dynamic=True, options=INDUCTOR_OPTIONS)

    def dispatch(*args: object, **kwargs: object) -> object:
        return (compiled if module.training else eager)(*args, **kwargs)

    setattr(module, name, dispatch)
