"""--ema: an exponential moving average of the trained parameters. It is not in the paper."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

WARMUP_STEPS = 10


class ExponentialMovingAverage:
    """With a `decay` of 0, it holds no tensors and does nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad and decay}
        self.parameters = [parameter.detach() for parameter in trained.values()]
        self.averages = {name: parameter.detach().clone() for name, parameter in trained.items()}

    def update(self, step: int) -> None:
        if self.decay:
            # The decay ramps up, as in timm, so that the initial weights are soon forgotten.
            decay = min(self.decay, (1 + step) / (WARMUP_STEPS + step))
            get_ema_multi_avg_fn(decay)(list(self.averages.values()), self.parameters, step)

    @contextmanager
    def apply_to_model(self) -> Iterator[None]:
        """Inside this block, the model holds the averages. Graphs need in-place copies."""
        backups = [parameter.clone() for parameter in self.parameters]
        self.overwrite_parameters(list(self.averages.values()))
        try:
            yield
        finally:
            self.overwrite_parameters(backups)

    def overwrite_parameters(self, values: list[torch.Tensor]) -> None:
        for parameter, value in zip(self.parameters, values):
            parameter.copy_(value)
