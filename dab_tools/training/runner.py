"""Executing train_step as fast as the device allows, and recovering when that fails."""

import gc
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from dab_detr import DABDETR
from dab_tools.data.batches import Batch
from dab_tools.training.compilation import compile_model
from dab_tools.training.cuda_graphs import CaptureError, GraphedModel
from dab_tools.training.updater import Updater
from dab_tools.utils.console import log_message
from dab_tools.utils.distributed import WORLD_SIZE

MIN_IMAGES_TO_COMPILE = 200_000  # in a whole run; docs/performance.md has the break-even point
MIN_FREE_BYTES_TO_COMPILE = 30e9
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED|ALLOCATION_FAILED")

TrainStep = Callable[[DABDETR, Updater, Batch], Tensor]


class StepResult(NamedTuple):
    losses: dict[str, float]
    is_finite: bool  # if False, the weights were not updated
    should_stop: bool  # whether any process has received a stop signal


class PendingStep:
    """A step that may still be running. Its values are copied to the host without waiting."""

    def __init__(self, values: Tensor, loss_names: list[str]) -> None:
        self.values = values.to("cpu", non_blocking=True)
        self.loss_names = loss_names
        self.event = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def is_ready(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> StepResult:
        if self.event:
            self.event.synchronize()
        loss_scale, stop_votes, gradient_norm, *losses = self.values.tolist()
        # In fp16 a gradient overflows occasionally by design, and the scaler then lowers its scale.
        is_finite = math.isfinite(sum(losses)) and (math.isfinite(gradient_norm) or loss_scale > 1)
        return StepResult(dict(zip(self.loss_names, losses)), is_finite, stop_votes > 0)


class StepRunner:
    def __init__(
        self, train_step: TrainStep, updater: Updater, compile: bool | None, image_count: int = 0
    ) -> None:
        """`compile` is the flag's value, and `image_count` the number of images in the run."""
        self.train_step = train_step
        self.updater = updater
        self.compiled_methods: ExitStack | None = None
        if compile or (compile is None and should_compile(updater, image_count)):
            log_message("Compiling during the first steps; --no-compile turns this off.")
            self.compiled_methods = compile_model(updater.model)
            if is_capturable(updater):
                updater.wrapped_model = GraphedModel(updater.model)

    def run(self, batch: Batch, lr: float) -> PendingStep:
        updater = self.updater
        updater.set_learning_rate(lr)
        while True:
            try:
                values = self.train_step(updater.model, updater, batch)
                return PendingStep(values, list(updater.losses))
            except RuntimeError as error:
                message = self.recover(error, batch)
                if not message:
                    raise
                log_message(message)

            # Outside the handler, whose traceback holds the failed step's activations.
            updater.discard_step()
            gc.collect()
            torch.cuda.empty_cache()

    def recover(self, error: RuntimeError, batch: Batch) -> str | None:
        """Change what caused `error` and describe the change, if the step can be repeated."""
        updater = self.updater
        cause = str(error).strip().partition("\n")[0]
        if self.compiled_methods and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            self.compiled_methods.close()
            self.compiled_methods = None
            return f"Continuing without torch.compile, after this error: {cause}"
        if WORLD_SIZE > 1 or updater.is_updating:  # other processes or some weights have advanced
            return None

        is_out_of_memory = OUT_OF_MEMORY.search(str(error))
        if isinstance(updater.wrapped_model, GraphedModel) and (
            is_out_of_memory or isinstance(error, CaptureError)
        ):
            updater.wrapped_model = updater.model
            return f"Continuing without CUDA graphs, after this error: {cause}"

        size = updater.get_micro_batch_size(batch)
        if is_out_of_memory and size > 1:
            new_size = math.ceil(size / 2)
            _, height, width, _ = batch.tensors.pixels.shape
            updater.max_pixels = new_size * height * width
            return (
                f"Out of memory. Micro-batches of {height} x {width} now have {new_size} images, "
                f"not {size}; the batch size is unchanged."
            )
        return None


def is_capturable(updater: Updater) -> bool:
    """A replay runs no Python, so it suits only a model that is known not to branch on data."""
    return updater.device_config.is_cuda and type(updater.model) is DABDETR and WORLD_SIZE == 1


def should_compile(updater: Updater, image_count: int) -> bool:
    """Return True if compiling is amortized. The gain comes from the graphs, which need memory."""
    if not is_capturable(updater) or image_count < MIN_IMAGES_TO_COMPILE:
        return False
    free_bytes, _ = torch.cuda.mem_get_info(updater.device_config.device)
    return free_bytes >= MIN_FREE_BYTES_TO_COMPILE
