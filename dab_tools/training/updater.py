"""The parts of train_step that depend on the device: precision, accumulation and torchrun.

A successful step reads no value from the device here, so the host can launch the next one early.
"""

import math
from collections.abc import Iterator
from itertools import batched

import torch
from torch import Tensor, nn

from dab_detr import DABDETR, IMAGENET_MEAN, IMAGENET_STD, UINT8_MAX, AnyTargets, Output, TensorDict
from dab_tools.data.batches import Batch, collate, list_targets, prepare_images
from dab_tools.training.variants import BUILT_IN_CLASSES
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.distributed import WORLD_SIZE, all_reduce_sum, sync_gradients


class Updater:
    """train_step calls the methods of this class in order. The model is on the device already."""

    def __init__(
        self, model: DABDETR, optimizers: list[torch.optim.Optimizer], device_config: DeviceConfig
    ) -> None:
        device = device_config.device
        self.model = model
        self.optimizers = optimizers
        self.device_config = device_config
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.wrapped_model: nn.Module = model
        if WORLD_SIZE > 1:
            self.wrapped_model = nn.parallel.DistributedDataParallel(model)
        self.statistics = UINT8_MAX * torch.tensor([IMAGENET_MEAN, IMAGENET_STD], device=device)

        # The loader's output is valid by construction. A variant's methods expect target dicts.
        model.validate_inputs = False
        self.uses_padded_targets = type(model) in BUILT_IN_CLASSES

        # fp16 has a narrow range, so the loss is scaled up, or small gradients would underflow.
        is_fp16 = device_config.precision == "fp16"
        self.scaler = torch.GradScaler(device_config.device_type, enabled=is_fp16)
        self.one = torch.ones((), device=device)
        self.scaler.scale(self.one)  # this allocates the scale

        is_automatic = not device_config.micro_batch
        self.max_pixels = (
            device_config.estimate_max_pixels(model.config) if is_automatic else math.inf
        )

        self.stop_vote = torch.zeros((), device=device)  # 1 once this process has had a signal

        # The state of the current step:
        self.loss_weight = 1.0
        self.losses: TensorDict = {}
        self.gradient_norm = torch.zeros(())
        self.is_updating = False

    def set_learning_rate(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]

    def get_micro_batch_size(self, batch: Batch) -> int:
        batch_size, height, width, _ = batch.tensors.pixels.shape
        limit = min(self.device_config.micro_batch or batch_size, batch_size)
        return max(int(min(limit, self.max_pixels / (height * width))), 1)

    def iterate_micro_batches(self, batch: Batch) -> Iterator[tuple[Tensor, Tensor, AnyTargets]]:
        """Yield `images`, `valid` and `targets` on the device, in parts that fit in memory."""
        device = self.device_config.device
        self.is_updating = False
        self.loss_weight = batch.weight
        self.losses = {}
        parts = list(batched(batch.samples, self.get_micro_batch_size(batch)))
        for samples in parts:
            is_whole = len(parts) == 1
            tensors = batch.tensors if is_whole else collate(samples, self.device_config.is_cuda)
            tensors = tensors.to(device)
            images, valid = prepare_images(tensors.pixels, tensors.sizes, self.statistics)
            targets: AnyTargets = tensors.targets
            if not self.uses_padded_targets:
                targets = list_targets(samples, valid.shape[1:], device)
            with sync_gradients(self.wrapped_model, enabled=samples is parts[-1]):
                yield images, valid, targets

    def forward(self, images: Tensor, valid: Tensor, targets: AnyTargets) -> Output:
        with self.device_config.autocast():
            return self.wrapped_model(images, valid, targets)

    def backward(self, losses: TensorDict) -> None:
        terms = self.loss_weight * torch.stack(list(losses.values()))
        self.scaler.scale(terms.sum() * WORLD_SIZE).backward()  # DDP averages; we need the sum
        for name, term in zip(losses, terms.detach()):
            self.losses[name] = self.losses[name] + term if name in self.losses else term

    def clip_gradients(self, max_norm: float) -> None:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        self.gradient_norm = nn.utils.clip_grad_norm_(self.parameters, max_norm)

    def update(self) -> Tensor:
        """Step the optimizers, unless the loss or the gradient is not finite.

        Return the loss scale, the stop votes, the gradient norm and the losses, on the device.
        """
        # After the sum, all processes agree on whether to skip this step and on whether to stop.
        values = torch.stack([self.stop_vote, self.gradient_norm, *self.losses.values()])
        values = all_reduce_sum(values)
        found_inf = (~values.isfinite().all()).float()

        self.is_updating = True
        for optimizer in self.optimizers:
            optimizer.found_inf = found_inf  # type: ignore[attr-defined]  # as GradScaler sets it
            optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()
        return torch.cat([self.scaler.scale(self.one)[None], values])

    def discard_step(self) -> None:
        """Reset the state of a step that raised an error before it changed any weight."""
        self.model.zero_grad()
        self.losses = {}
        self.is_updating = False
        self.scaler.update(self.scaler.get_scale())  # keeps the scale, and forgets `unscale_`
