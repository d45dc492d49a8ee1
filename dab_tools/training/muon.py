"""Muon (Jordan et al., 2024), an optimizer for hidden weight matrices. It is not in the paper.

A matrix's gradient is dominated by a few directions. Muon flattens the spectrum of the momentum, so
that the matrix also moves in the others. The original's five Newton-Schulz iterations bring most
singular values near 1. Our three are cheaper: they amplify small ones about 40 times, and keep all
below 1.21.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dab_detr import DABDETR
from dab_tools.training.variants import get_per_class_tensor_names

MOMENTUM = 0.9
UPDATE_SCALE = 0.6  # makes the update's magnitude suit AdamW's learning rate
ITERATION_COUNT = 3
A, B, C = 3.4445, -4.775, 2.0315  # each iteration maps a singular value s to A s + B s^3 + C s^5
MIN_DIMENSION = 32
EPS = 1e-12  # for a gradient of 0


def get_hidden_matrix_names(model: DABDETR) -> set[str]:
    """Exclude biases, norms, thin matrices and those with a row for each class."""
    matrices = {
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_DIMENSION
    }
    return matrices - get_per_class_tensor_names(model)


def orthogonalize(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iteration, which needs only matrix products and tolerates half precision."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    x = (wide / (matrix.norm() + EPS)).to(dtype)
    for _ in range(ITERATION_COUNT):
        gram = x @ x.T
        polynomial = gram.addmm(gram, gram, beta=B, alpha=C)
        x = x.addmm(polynomial, x, beta=A)
    return x.T if is_tall else x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(params, {"lr": lr})
        self.dtype = dtype
        self.found_inf = torch.zeros(())  # as in fused AdamW, 1 makes `step` change nothing

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        is_finite = 1 - self.found_inf
        momentum_weight = (1 - MOMENTUM) * is_finite
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                gradient = weight.grad.nan_to_num_(nan=0, posinf=0, neginf=0)  # NaN * 0 is NaN
                state["momentum"].lerp_(gradient, momentum_weight)
                nesterov = gradient.lerp(state["momentum"], MOMENTUM)

                update = orthogonalize(nesterov.flatten(1), self.dtype)  # a kernel is a matrix too
                step_size = UPDATE_SCALE * max(update.shape) ** 0.5 * group["lr"] * is_finite
                weight.addcmul_(update.reshape_as(weight), step_size, value=-1)
