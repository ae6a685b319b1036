"""Frozen linear layers with low-rank adapters, which share an input.

An adapter's result is written first, and the frozen layer's GEMM accumulates onto it inside cuBLAS, where the extra
read hides behind the arithmetic. So no pass over an output or over the input's gradient only casts, scales or adds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend
from mfuse._runtime.dropout_seeds import new_seed
from mfuse.ops import linear, norm
from mfuse.ops._autograd import (
    edge_of,
    fast_apply,
    keep_none_grads,
    only_wanted,
    with_edge,
    with_pytorch_backward,
    zeros_at,
)
from mfuse.ops._layout import dtypes_of, even_rows, grad_dtypes, without_autocast
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks
from mfuse.ops.fp8 import frozen
from mfuse.ops.projection import _stacked, input_to_save

_PER_LAYER = 4  # parameters: the frozen weight, its bias or None, and the adapter's down and up weights


class Spec(NamedTuple):
    dtype: torch.dtype
    scale: float
    dropout_p: float
    in_fp8: bool = False  # the frozen layers, and not their adapters


def _by_role(parameters: Sequence[Any]) -> list[Sequence[Any]]:
    return [parameters[role::_PER_LAYER] for role in range(_PER_LAYER)]


def reference(x: Tensor, spec: Spec, *parameters: Any) -> tuple[Tensor, ...]:
    x, cast = x.to(spec.dtype), [None if each is None else each.to(spec.dtype) for each in parameters]
    base: Any = frozen.linear if spec.in_fp8 else F.linear
    with without_autocast(x):
        return tuple(
            base(x, weight, bias) + F.linear(F.linear(F.dropout(x, spec.dropout_p), down), up) * spec.scale
            for weight, bias, down, up in zip(*_by_role(cast), strict=True)
        )


def _dropped(rows: Tensor, seed: Tensor, p: float, plus: Tensor | None = None) -> Tensor:
    """The seed alone decides the mask, so this serves the backward pass too."""
    kind, *constants = norm.Formula()
    total = norm._norm_forward(rows, None, plus, None, None, seed, p, kind, constants, rows.dtype, None)[1]
    assert total is not None
    return total


def _saved(ctx: Any) -> list[Sequence[Tensor]]:
    """The low-rank values and stacked down weights; the up weights; the inputs; the seeds; the frozen weights.

    In FP8, those are followed by their scales.
    """
    saved, count = iter(ctx.saved_tensors), len(ctx.ranks)
    seed_count = count if ctx.spec.dropout_p else 0
    return [*([next(saved) for _ in range(each)] for each in (2, count, seed_count or 1, seed_count)), list(saved)]


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (_, downs), ups, inputs, seeds, weights = _saved(ctx)
    spec, count = ctx.spec, len(ctx.ranks)
    x_grad: Tensor | None = None
    results: list[Tensor | None] = []
    for index, (grad, down) in enumerate(zip(out_grads, downs.split_with_sizes(ctx.ranks), strict=True)):
        if grad is None:
            results += [None] * _PER_LAYER
            continue
        grad, rows = grad.reshape(-1, grad.shape[-1]), even_rows(inputs[index if seeds else 0])
        down, up = with_edge(down, ctx.edges[index]), with_edge(ups[index], ctx.edges[count + index])
        factors = norm.dropout_factors(rows.shape, seeds[index], spec.dropout_p) if seeds else 1
        if ctx.x_edge is not None and torch.is_grad_enabled():
            rows = rows.detach() + (zeros_at(ctx.x_edge).reshape(rows.shape) * factors).to(rows.dtype)
        low_rank_grad = grad @ up * spec.scale
        results += None, grad, low_rank_grad.t() @ rows, grad.t() @ (rows @ down.t() * spec.scale)
        if weights:
            share = (grad @ weights[index] + low_rank_grad @ down * factors).reshape(ctx.x_shape)
            x_grad = share if x_grad is None else x_grad + share
    return skip_unused_hooks(ctx, only_wanted(ctx, x_grad, None, *results))


@splittable
class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: Spec, *parameters: Any) -> tuple[Tensor, ...]:
        (weights, biases, downs, ups), dtype = _by_role(parameters), spec.dtype
        ctx.edges = [edge_of(each) for each in (*downs, *ups)]
        keep_none_grads(ctx)
        rows, down = x.reshape(-1, x.shape[-1]).to(dtype), _stacked(downs, dtype)
        weights, ups, ranks = [w.to(dtype) for w in weights], [up.to(dtype) for up in ups], [len(d) for d in downs]
        with without_autocast(x):
            # With dropout, each adapter has an input of its own.
            seeds: list[Any] = [new_seed("adapter", x, spec.dropout_p) for _ in downs if spec.dropout_p]
            inputs = [_dropped(rows, seed, spec.dropout_p) for seed in seeds] or [rows]
            parts = down.split_with_sizes(ranks) if seeds else [down]
            low_rank = linear.gemms_side_by_side(inputs, [part.t() for part in parts], spec.scale)
            outs, in_fp8 = [], frozen.Forward(rows, ctx.needs_input_grad[0]) if spec.in_fp8 else None
            for weight, bias, up, part in zip(weights, biases, ups, low_rank.split_with_sizes(ranks, 1), strict=True):
                out = linear.gemm(part, up.t(), None if bias is None else bias.to(dtype))
                out = linear.add_gemm(out, rows, weight.t()) if in_fp8 is None else in_fp8.add_to(out, weight)
                outs.append(_torch.aten.unsafe_view(out, (*x.shape[:-1], len(weight))))

        if seeds:
            ctx.x_edge = edge_of(x)
        else:
            inputs[0], ctx.x_edge = input_to_save(x, rows)
        kept = (*weights, *(in_fp8.scales if in_fp8 else ())) if ctx.needs_input_grad[0] else ()
        ctx.save_for_backward(low_rank, down, *ups, *inputs, *seeds, *kept)
        ctx.spec, ctx.ranks, ctx.x_shape, ctx.dtypes = spec, ranks, x.shape, dtypes_of(*parameters)
        return tuple(outs)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor) -> tuple[Tensor | None, ...]:
        if len(out_grads) > 1 and any(grad is None for grad in out_grads):
            with _torch.modes.without_autocast():
                return _backward_in_pytorch(ctx, *out_grads)
        spec, ranks = ctx.spec, ctx.ranks
        (low_rank, down), ups, inputs, seeds, weights = _saved(ctx)
        _, bias_dtypes, down_dtypes, up_dtypes = _by_role(grad_dtypes(ctx.needs_input_grad[2:], ctx.dtypes))
        grads = [even_rows(grad) for grad in out_grads]

        with without_autocast(low_rank):
            low_rank_grad = linear.gemms_side_by_side(grads, ups, spec.scale)
            part_grads = low_rank_grad.split_with_sizes(ranks, 1) if seeds else [low_rank_grad]
            down_grads: Sequence[Tensor | None] = [None] * len(ranks)
            if down_dtype := max(filter(None, down_dtypes), key=lambda each: each.itemsize, default=None):
                stacked = [
                    linear.weight_grad(a, even_rows(b), down_dtype) for a, b in zip(part_grads, inputs, strict=True)
                ]
                down_grads = stacked if seeds else stacked[0].split_with_sizes(ranks)
            results: list[Tensor | None] = []
            for index, (grad, part) in enumerate(zip(grads, low_rank.split_with_sizes(ranks, 1), strict=True)):
                bias_grad = grad.sum(0, dtype=bias_dtypes[index]) if bias_dtypes[index] else None
                up_grad = linear.weight_grad(grad, part, up_dtypes[index]) if up_dtypes[index] else None
                results += None, bias_grad, down_grads[index] if down_dtypes[index] else None, up_grad
            if not ctx.needs_input_grad[0]:
                return None, None, *results

            x_grad = None if seeds else linear.gemm(low_rank_grad, down)
            for part_grad, part, seed in zip(part_grads, down.split_with_sizes(ranks), seeds, strict=False):
                x_grad = _dropped(linear.gemm(part_grad, part), seed, spec.dropout_p, x_grad)
            assert x_grad is not None
            if spec.in_fp8:
                return frozen.add_input_grad(x_grad, grads, weights).view(ctx.x_shape), None, *results
            for grad, weight in zip(grads, weights, strict=True):
                x_grad = linear.add_gemm(x_grad, grad, weight)
        return x_grad.view(ctx.x_shape), None, *results


_apply = fast_apply(_Adapted)


def adapted(
    x: Tensor, dtype: torch.dtype, scale: float, dropout_p: float, *parameters: Any, in_fp8: bool = False
) -> tuple[Tensor, ...]:
    """`linear(x, weight, bias) + linear(linear(dropout(x), down), up) * scale` in `dtype`, for each four parameters."""
    run: Any = _apply if backend.choose_for("adapters", x, *parameters).backend == "cuda" else reference
    return run(x, Spec(dtype, scale, dropout_p, in_fp8), *parameters)  # type: ignore[no-any-return]
