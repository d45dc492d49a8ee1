"""From TransformParams to padded uint8 tensors on the host, and to model inputs on the device."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dab_detr import SIZE_DIVISOR, PaddedTargets, Targets
from dab_tools.data.transforms import (
    Sample,
    ThreadLocalRandom,
    Transform,
    TransformParams,
    apply_transform,
    load_images,
    make_target,
    transform_boxes,
)
from dab_tools.utils.distributed import RANK, WORLD_SIZE

Grouping = Literal["none", "scale", "shape"]


class BatchTensors(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) in uint8, padded at the bottom and right
    sizes: Tensor  # (B, 2): each image's height and width
    labels: Tensor  # this field and the next two are those of PaddedTargets
    boxes: Tensor
    counts: Tensor

    def to(self, device: str) -> "BatchTensors":
        return BatchTensors(*(tensor.to(device, non_blocking=True) for tensor in self))

    @property
    def targets(self) -> PaddedTargets:
        return PaddedTargets(self.labels, self.boxes, self.counts)


class Batch(NamedTuple):
    samples: list[Sample]  # this process's shard
    tensors: BatchTensors  # the same samples, collated
    num_boxes: float  # in the whole batch, over all processes
    num_images: int
    unreadable: list[str]  # the error messages of the images that were skipped
    weight: float = 1.0  # 0 for the placeholder of a process that has no readable image


def get_padded_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
    height, width = (math.ceil(max(sides) / SIZE_DIVISOR) * SIZE_DIVISOR for sides in zip(*shapes))
    return height, width


def group_by_shape(
    all_params: list[TransformParams], size: int, grouping: Grouping
) -> list[list[TransformParams]]:
    """Batch similar images, to reduce padding. docs/paper.md compares the three groupings."""

    def get_sort_key(params: TransformParams) -> tuple[int, ...]:
        height, width = params.shape
        short, long = sorted(get_padded_shape([params.shape]))
        if grouping == "shape":  # crops are squarer than whole images, so this separates the two
            return height > width, -short, -long
        return (height > width, short) if grouping == "scale" else ()

    return [list(group) for group in batched(sorted(all_params, key=get_sort_key), size)]


def collate(samples: Sequence[Sample], pin_memory: bool = False) -> BatchTensors:
    """Pad the samples. With `pin_memory`, copies to a GPU do not block."""
    sizes = [sample.pixels.shape[2:] for sample in samples]
    counts = [len(sample.target["labels"]) for sample in samples]
    target_count = max(*counts, 1)

    def allocate(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(len(samples), *shape, dtype=dtype, pin_memory=pin_memory)

    tensors = BatchTensors(
        pixels=allocate(torch.uint8, *get_padded_shape(sizes), 3),
        sizes=allocate(torch.long, 2),
        labels=allocate(torch.long, target_count),
        boxes=allocate(torch.float32, target_count, 4),
        counts=allocate(torch.long),
    )
    # Through NumPy, because torch would start an OpenMP thread pool in each worker thread.
    # The pixels' padding stays uninitialized: `prepare_images` masks it.
    pixels, all_sizes, labels, boxes, all_counts = (tensor.numpy() for tensor in tensors)
    all_sizes[:] = sizes
    all_counts[:] = counts
    labels.fill(0)
    boxes.fill(0)
    for index, (sample, (height, width), count) in enumerate(zip(samples, sizes, counts)):
        pixels[index, :height, :width] = sample.pixels[0].permute(1, 2, 0).numpy()
        labels[index, :count] = sample.target["labels"].numpy()
        boxes[index, :count] = sample.target["boxes"].numpy()
    return tensors


def load_samples(
    batch_params: list[TransformParams], transform: Transform | None = None, seed: int = 0
) -> tuple[list[Sample], list[str]]:
    """Return the samples, and the error messages of the images that cannot be decoded."""
    readable, images, unreadable = load_images(batch_params)
    samples = [Sample(pixels, make_target(params)) for params, pixels in zip(readable, images)]
    if transform:
        with ThreadLocalRandom(seed):
            samples = [apply_transform(transform, sample) for sample in samples]
    return samples, unreadable


def load_batch(
    batch_params: list[TransformParams],
    transform: Transform | None = None,
    seed: int = 0,
    pin_memory: bool = False,
) -> Batch:
    samples, unreadable = load_samples(batch_params[RANK::WORLD_SIZE], transform, seed)
    num_boxes = sum(len(sample.target["labels"]) for sample in samples)
    for index, params in enumerate(batch_params):
        if index % WORLD_SIZE != RANK:  # another process's image is counted without decoding it
            num_boxes += len(transform_boxes(params)[1])
    num_images = len(batch_params) - len(unreadable)

    weight = 1.0
    if not samples:  # every process must take part in every step
        blank = torch.zeros(1, 3, *batch_params[0].shape, dtype=torch.uint8)
        samples = [Sample(blank, make_target(batch_params[0]))]
        weight = 0.0
    tensors = collate(samples, pin_memory)
    return Batch(samples, tensors, max(num_boxes, 1), max(num_images, 1), unreadable, weight)


def prepare_images(pixels: Tensor, sizes: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """Return normalized `images`, channels-last and 0 on padding, and their `valid` mask."""
    _, height, width, _ = pixels.shape
    valid_rows = torch.arange(height, device=pixels.device) < sizes[:, :1]
    valid_columns = torch.arange(width, device=pixels.device) < sizes[:, 1:]
    valid = valid_rows[:, :, None] & valid_columns[:, None, :]
    mean, std = statistics
    images = (pixels - mean).div_(std).mul_(valid[..., None])
    return images.permute(0, 3, 1, 2), valid


def list_targets(samples: Sequence[Sample], shape: Sequence[int], device: str) -> Targets:
    """Return a dict for each image, as a variant expects, with masks padded to `shape`."""
    targets = []
    for pixels, target in samples:
        target = {key: value.to(device, non_blocking=True) for key, value in target.items()}
        if "masks" in target:
            padding = (0, shape[1] - pixels.shape[3], 0, shape[0] - pixels.shape[2])
            target["masks"] = F.pad(target["masks"], padding)
            target["ignored"] = F.pad(target["ignored"], padding, value=True)
        targets.append(target)
    return targets
