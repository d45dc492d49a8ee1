"""The model's forward and backward passes as CUDA graphs, captured once for each image shape.

A step has thousands of kernels, and a fast GPU finishes most of them before Python can launch the
next. The matcher runs on the CPU between the two passes, so each pass is a separate graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dab_detr import DABDETR, AnyTargets, Output, disable_autocast


class CaptureError(RuntimeError):
    """Capturing a graph failed, for lack of memory or for another reason."""


@contextmanager
def capture_graph(pool: Any) -> Iterator[torch.cuda.CUDAGraph]:
    """Capture the block's kernels. An error also ends the capture, so the stream stays usable."""
    graph = torch.cuda.CUDAGraph()
    try:
        # "thread_local" lets the loader's threads allocate pinned memory meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()
    except RuntimeError as error:
        raise CaptureError(str(error)) from error


class CapturedPasses(NamedTuple):
    """A graph always reads and writes the same memory, so values are copied in and out."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]
    output_gradients: list[Tensor]
    weight_gradients: list[Tensor]


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: CapturedPasses, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        passes.forward.replay()
        return tuple(output.clone() for output in passes.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        torch._foreach_copy_(ctx.passes.output_gradients, gradients)
        ctx.passes.backward.replay()
        return None, *ctx.passes.weight_gradients


def compute_gradients(
    output: Output, output_gradients: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, ...]:
    """Backpropagate from the outputs that have a gradient. Frozen anchors have none."""
    pairs = [pair for pair in zip(output, output_gradients) if pair[0].requires_grad]
    tensors, gradients = zip(*pairs)
    with disable_autocast(output.logits):
        return torch.autograd.grad(tensors, weights, gradients)


class GraphedModel(nn.Module):
    """The paper's model in training. Each call's backward pass must precede the next call."""

    def __init__(self, model: DABDETR) -> None:
        super().__init__()
        self.model = model
        self.weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.passes: dict[torch.Size, CapturedPasses] = {}
        # There are hundreds of shapes, and one runs at a time, so all of them share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.static_buffers: dict[str, Tensor] = {}
        self.weight_gradients = [torch.empty_like(weight) for weight in self.weights.values()]

    def forward(self, images: Tensor, valid: Tensor, targets: AnyTargets) -> Output:
        if images.shape not in self.passes:
            self.passes[images.shape] = self.capture(images, valid)
        passes = self.passes[images.shape]
        for static, tensor in zip(passes.inputs, (images, valid)):
            static.copy_(tensor)
        return Output(*Replay.apply(passes, *self.weights.values()))

    def get_static_tensor(self, name: str, like: Tensor) -> Tensor:
        """Return a view shaped as `like` of the buffer that all graphs use for `name`."""
        buffer = self.static_buffers.get(name)
        if buffer is None or buffer.numel() < like.numel():
            buffer = self.static_buffers[name] = like.new_zeros(2 * like.numel())
        return buffer.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def capture(self, images: Tensor, valid: Tensor) -> CapturedPasses:
        inputs = [
            self.get_static_tensor("images", images).copy_(images),
            self.get_static_tensor("valid", valid).copy_(valid),
        ]
        # Autograd ties a weight to the stream that first used it, so the graphs get aliases.
        aliases: dict[str, Tensor] = {
            name: nn.Parameter(weight.data) for name, weight in self.weights.items()
        }
        weights = list(aliases.values())

        def run_forward() -> Output:
            torch.clear_autocast_cache()  # a graph must cast the current weights in each replay
            return torch.func.functional_call(self.model, aliases, tuple(inputs))

        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            # A warm-up pass compiles and selects the kernels, which a graph cannot do.
            output = run_forward()
            fields = output._asdict().items()
            outputs = [self.get_static_tensor(name, tensor) for name, tensor in fields]
            gradients = [self.get_static_tensor(f"{name}.grad", tensor) for name, tensor in fields]
            compute_gradients(output, gradients, weights)
            torch.cuda.empty_cache()  # the graphs cannot use the warm-up's memory

            with capture_graph(self.pool) as forward:
                output = run_forward()
                torch._foreach_copy_(outputs, [tensor.detach() for tensor in output])
            with capture_graph(self.pool) as backward:
                weight_gradients = compute_gradients(output, gradients, weights)
                torch._foreach_copy_(self.weight_gradients, weight_gradients)
        torch.clear_autocast_cache()
        torch.cuda.synchronize()
        return CapturedPasses(forward, backward, inputs, outputs, gradients, self.weight_gradients)
