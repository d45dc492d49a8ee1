"""Cross-attention maps: the weights of Eq. 4, recomputed because the model does not store them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from dab_detr import (
    DABDETR,
    CrossAttention,
    ImageInput,
    InputError,
    Memory,
    Output,
    PositionalQuery,
    detect,
    split_heads,
)


class AttentionMaps(NamedTuple):
    """Weights of shape (L, K, rows, columns) for K queries, averaged over heads. Each sums to 1."""

    by_content: Tensor  # the softmax of Eq. 4's content term alone
    by_position: Tensor  # the softmax of its positional term alone
    by_both: Tensor  # the softmax of their sum, which the model uses
    queries: Tensor  # (K,) query indices


@torch.no_grad()
def attention_maps(
    model: DABDETR, image: ImageInput, queries: Sequence[int] | None = None
) -> AttentionMaps:
    """Return the cross-attention weights of `queries`, by default all in descending score order."""
    attentions = [module for module in model.modules() if isinstance(module, CrossAttention)]
    if not attentions:
        raise InputError(f"model ({type(model).__name__}) has no CrossAttention module.")

    calls: list[tuple] = []  # (module, inputs) of each cross-attention call
    outputs: list[Output] = []
    with ExitStack() as hooks:
        for attention in attentions:
            hook = attention.register_forward_pre_hook(lambda *call: calls.append(call))
            hooks.enter_context(hook)
        hooks.enter_context(model.register_forward_hook(lambda *call: outputs.append(call[-1])))
        detect(model, [image])

    scores = outputs[0].logits[-1, 0].cpu().sigmoid().amax(dim=-1)
    if queries is None:
        indices = scores.argsort(descending=True, stable=True)
    else:
        indices = torch.as_tensor(queries, dtype=torch.long).view(-1)
    if ((indices < 0) | (indices >= len(scores))).any():
        raise InputError(f"queries must be in 0..{len(scores) - 1}, got {indices.tolist()}.")

    layers = [compute_layer_maps(attention, indices, *inputs) for attention, inputs in calls]
    by_content, by_position, by_both = torch.stack(layers, dim=1).cpu()
    return AttentionMaps(by_content, by_position, by_both, indices)


def compute_layer_maps(
    attention: CrossAttention,
    query_indices: Tensor,
    content: Tensor,
    positional_query: PositionalQuery,
    memory: Memory,
) -> Tensor:
    """Return one layer's weights by content, by position and by both: (3, K, rows, columns)."""
    q, k = attention.queries_and_keys(content, positional_query, memory)
    [q] = split_heads(q[:, query_indices].float(), attention.heads)  # (heads, K, 2D / heads)
    [k] = split_heads(k.float(), attention.heads)  # (heads, S, 2D / heads)
    q_content, q_position = (q / q.shape[-1] ** 0.5).chunk(2, dim=-1)
    k_content, k_position = k.chunk(2, dim=-1)

    content_logits = q_content @ k_content.mT  # (heads, K, S)
    position_logits = q_position @ k_position.mT
    logits = torch.stack([content_logits, position_logits, content_logits + position_logits])
    return logits.softmax(dim=-1).mean(dim=1).unflatten(-1, memory.valid.shape[1:])
