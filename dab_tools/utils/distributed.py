"""Communication among the processes that torchrun starts. Without torchrun there is one."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor, distributed, nn

RANK = int(os.getenv("RANK", "0"))  # only rank 0 prints and writes files
WORLD_SIZE = int(os.getenv("WORLD_SIZE", "1"))


@contextmanager
def init_distributed(device: str) -> Iterator[None]:
    if WORLD_SIZE > 1:
        distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    yield
    if WORLD_SIZE > 1:
        distributed.destroy_process_group()


def all_gather[T](value: T) -> list[T]:
    """Return every process's `value`, in order of rank. This is also a barrier."""
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        distributed.all_gather_object(values, value)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    if WORLD_SIZE > 1:
        distributed.all_reduce(values)
    return values


def sync_gradients(model: nn.Module, enabled: bool) -> AbstractContextManager[None]:
    """Return a context in which backward passes all-reduce their gradients only if `enabled`."""
    if isinstance(model, nn.parallel.DistributedDataParallel) and not enabled:
        return model.no_sync()
    return nullcontext()
