"""The baseline of benchmark.py: transformers' DAB-DETR, with every optimization that it accepts."""

from functools import cache
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import train
from dab_detr import MAX_DETECTIONS, MAX_SIDE_RATIO, Config, get_model_file
from dab_tools.data.batches import Batch
from dab_tools.training.compilation import compile_method
from dab_tools.training.updater import Updater
from dab_tools.utils.device import DeviceConfig

COMPILED_BLOCKS = ("Bottleneck", "DabDetrEncoderLayer", "DabDetrDecoderLayer")


def make_model(device_config: DeviceConfig, compile: bool = False) -> nn.Module:
    """Follow the paper's recipe: auxiliary losses, no dropout, ImageNet weights, a frozen stem."""
    config = transformers.DabDetrConfig(auxiliary_loss=True, dropout=0.0, num_labels=91)
    model = transformers.DabDetrForObjectDetection(config)
    resnet = model.model.backbone.conv_encoder.model._backbone
    imagenet = load_file(get_model_file("timm/resnet50.tv_in1k", "model.safetensors"))
    resnet.load_state_dict({name: imagenet[name] for name in resnet.state_dict()})
    for name, parameter in resnet.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    if compile:  # block by block, as ours is
        for module in model.modules():
            if type(module).__name__ in COMPILED_BLOCKS:
                compile_method(module, "forward")
    return model.to(device_config.device, memory_format=torch.channels_last).train()


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, updater: Updater, batch: Batch
) -> None:
    """`updater` is our model's, and only supplies the same micro-batches, on the device."""
    counts = (len(sample.target["labels"]) for sample in batch.samples)
    for images, valid, targets in updater.iterate_micro_batches(batch):
        labels = [
            {"class_labels": image_labels[:count], "boxes": boxes[:count]}
            for image_labels, boxes, count in zip(targets[0], targets[1], counts)  # type: ignore[index]
        ]
        with updater.device_config.autocast():
            loss = model(pixel_values=images, pixel_mask=valid, labels=labels).loss
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), train.MAX_GRADIENT_NORM)
    optimizer.step()
    optimizer.zero_grad()


@cache
def get_processor(short_side: int) -> Any:
    size = {"shortest_edge": short_side, "longest_edge": round(short_side * MAX_SIDE_RATIO)}
    return transformers.ConditionalDetrImageProcessor(size=size)


@torch.no_grad()
def detect(model: nn.Module, paths: list[str], batch_size: int, config: Config) -> None:
    """From files to boxes on the host. A batch is padded, which is how its processor batches."""
    processor = get_processor(config.size)
    for start in range(0, len(paths), batch_size):
        images = [Image.open(path).convert("RGB") for path in paths[start : start + batch_size]]
        inputs = processor(images, return_tensors="pt", device=model.device)
        output = model.eval()(**inputs)
        sizes = [(image.height, image.width) for image in images]
        for result in processor.post_process_object_detection(output, 0.3, sizes, MAX_DETECTIONS):
            result["boxes"].tolist()
