"""Attention in PyTorch's own ops, which can be differentiated any number of times."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge

from mfuse import _torch
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._layout import without_autocast, working_dtype
from mfuse.ops.attention.dropout_mask import keeps_from_gradients


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def scores(query: Tensor, key: Tensor, scale: float, cap: float, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or working_dtype(query.dtype)
    with without_autocast(query):
        logits = query.to(dtype) @ repeat_heads(key, query.shape[1]).to(dtype).mT * scale
    return (logits / cap).tanh() * cap if cap else logits


def softmax(logits: Tensor, mask: Tensor | None, sinks: Tensor | None = None) -> Tensor:
    """`mask` is SDPA's: additive, or true where a key is visible. A query that sees no key gets zeros."""
    if sinks is not None:
        if mask is not None:
            mask = F.pad(mask.expand(*mask.shape[:-1], logits.shape[-1]), (0, 1), value=mask.dtype == torch.bool)
        return softmax(torch.cat((logits, sinks.to(logits.dtype)), -1), mask)[..., :-1]
    if mask is None:
        return logits.softmax(-1)
    hidden = mask == -math.inf if mask.is_floating_point() else ~mask
    logits = logits + mask.masked_fill(hidden, 0) if mask.is_floating_point() else logits
    return logits.masked_fill(hidden & ~hidden.all(-1, keepdim=True), -math.inf).softmax(-1).masked_fill(hidden, 0)


def dropped(weights: Tensor, p: float, keeps: Tensor | None) -> Tensor:
    """Without `keeps`, the mask is drawn now."""
    return F.dropout(weights, p) if keeps is None else weights * keeps * (1 / (1 - p) if p < 1 else 0)


def mixed(weights: Tensor, value: Tensor) -> Tensor:
    with without_autocast(value):
        return (weights @ repeat_heads(value, weights.shape[1]).to(weights.dtype)).to(value.dtype)


def gradients(
    operands: Sequence[Any], wanted: Sequence[bool], out_grad: Tensor, keeps: Tensor | None, how: Sequence[float]
) -> list[Tensor | None]:
    """Of the query, key, value, sinks and SDPA's mask. `how` is the dropout's probability, the scale and the cap."""
    p, scale, cap = how

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None) -> list[Tensor]:
        return [mixed(dropped(softmax(scores(query, key, scale, cap), mask, sinks), p, keeps), value)]

    return gradients_by_rerun(attend, operands, wanted, [out_grad])


def _nothing_for_sdpa(ctx: Any) -> Tensor:
    """Given no gradient, cuDNN's backward pass still runs, and returns garbage. So it gets zeros, and is ignored."""
    task, (size, stride, dtype, device) = _torch.autograd.graph_task_id(), ctx.out_layout
    ctx.next_functions[0][0].register_hook(
        lambda grads, _: (None,) * len(grads) if _torch.autograd.graph_task_id() == task else None
    )
    return torch.empty_strided(size, stride, dtype=dtype, device=device).zero_()


def _past_sdpa(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, mask = ctx.saved_tensors
    p, causal, scale = ctx.settings
    if causal:
        past = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
        mask = past if mask is None else mask.masked_fill(~past, -math.inf if mask.is_floating_point() else False)
    keeps = None
    if p:
        out_edge, _, _, value_edge = (GradientEdge(*edge) for edge in ctx.next_functions[:4])
        keeps = keeps_from_gradients(out_edge, value_edge, query, value)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    wanted = *ctx.needs_input_grad[1:4], False, ctx.needs_input_grad[4]
    *found, _, mask_grad = gradients((query, key, value, None, mask), wanted, out_grad, keeps, (p, scale, 0))
    return _nothing_for_sdpa(ctx), *found, mask_grad, None


@with_pytorch_backward(_past_sdpa)
def _into_sdpa(_ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    return out_grad, None, None, None, None, None


class SdpaDoubleBackward(torch.autograd.Function):
    """Follows one of SDPA's kernels, which have no second derivative, and takes its place where one is wanted.

    With dropout, the value must want a gradient, and be an alias that nothing else uses.
    """

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Any
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.settings, ctx.out_layout = settings, (out.shape, out.stride(), out.dtype, out.device)
        keep_none_grads(ctx)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (_nothing_for_sdpa(ctx), *[None] * 5) if out_grad is None else _into_sdpa(ctx, out_grad)


with_double_backward = fast_apply(SdpaDoubleBackward)
