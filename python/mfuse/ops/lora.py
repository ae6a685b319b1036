"""Frozen linear layers with low-rank adapters, which share an input.

An adapter's result is written first, and the frozen layer's GEMM accumulates onto it inside cuBLAS, where the extra
read hides behind the arithmetic. So no pass over an output or over the input's gradient only casts, scales or adds.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend
from mfuse.ops import linear, norm
from mfuse.ops._adapters import PER_LAYER, Adapters, Spec, by_role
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
from mfuse.ops.projection import input_to_save


def reference(x: Tensor, spec: Spec, *parameters: Any) -> tuple[Tensor, ...]:
    x, cast = x.to(spec.dtype), [None if each is None else each.to(spec.dtype) for each in parameters]
    base: Any = frozen.linear if spec.in_fp8 else F.linear
    with without_autocast(x):
        return tuple(
            base(x, weight, bias) + F.linear(F.linear(F.dropout(x, spec.dropout_p), down), up) * spec.scale
            for weight, bias, down, up in zip(*by_role(cast), strict=True)
        )


def _saved(ctx: Any) -> tuple[Adapters, Tensor, list[Tensor], list[Tensor]]:
    """The adapters, the low-rank values, the inputs, and the frozen weights. In FP8, those are followed by scales."""
    rest = list(ctx.saved_tensors)
    adapters = Adapters.taken(ctx.spec, ctx.count, rest)
    end = 1 + (len(adapters.seeds) or 1)
    return adapters, rest[0], rest[1:end], rest[end:]


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    adapters, _, inputs, weights = _saved(ctx)
    (spec, downs, ups, seeds), count = adapters, ctx.count
    x_grad: Tensor | None = None
    results: list[Tensor | None] = []
    for index, (grad, down) in enumerate(zip(out_grads, adapters.parts(downs, 0), strict=True)):
        if grad is None:
            results += [None] * PER_LAYER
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
        (weights, biases, downs, ups), dtype = by_role(parameters), spec.dtype
        ctx.edges = [edge_of(each) for each in (*downs, *ups)]
        keep_none_grads(ctx)
        rows, weights = x.reshape(-1, x.shape[-1]).to(dtype), [weight.to(dtype) for weight in weights]
        with without_autocast(x):
            adapters = Adapters.drawn(x, spec, downs, ups)
            inputs = adapters.inputs(rows)
            low_rank = adapters.low_rank(inputs)
            outs, in_fp8 = [], frozen.Forward(rows, ctx.needs_input_grad[0]) if spec.in_fp8 else None
            for weight, bias, up, part in zip(weights, biases, adapters.ups, adapters.parts(low_rank), strict=True):
                out = linear.gemm(part, up.t(), None if bias is None else bias.to(dtype))
                out = linear.add_gemm(out, rows, weight.t()) if in_fp8 is None else in_fp8.add_to(out, weight)
                outs.append(_torch.aten.unsafe_view(out, (*x.shape[:-1], len(weight))))

        if adapters.seeds:
            ctx.x_edge = edge_of(x)
        else:
            inputs[0], ctx.x_edge = input_to_save(x, rows)
        kept = (*weights, *(in_fp8.scales if in_fp8 else ())) if ctx.needs_input_grad[0] else ()
        ctx.save_for_backward(*adapters.tensors(), low_rank, *inputs, *kept)
        ctx.spec, ctx.count, ctx.x_shape, ctx.dtypes = spec, len(ups), x.shape, dtypes_of(*parameters)
        return tuple(outs)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor) -> tuple[Tensor | None, ...]:
        if len(out_grads) > 1 and any(grad is None for grad in out_grads):
            with _torch.modes.without_autocast():
                return _backward_in_pytorch(ctx, *out_grads)
        adapters, low_rank, inputs, weights = _saved(ctx)
        _, bias_dtypes, down_dtypes, up_dtypes = by_role(grad_dtypes(ctx.needs_input_grad[2:], ctx.dtypes))
        grads = [even_rows(grad) for grad in out_grads]

        with without_autocast(low_rank):
            low_rank_grad = adapters.low_rank_grad(grads)
            by_layer = zip(
                [grad.sum(0, dtype=dtype) if dtype else None for grad, dtype in zip(grads, bias_dtypes, strict=True)],
                adapters.down_grads(low_rank_grad, inputs, down_dtypes),
                adapters.up_grads(grads, low_rank, up_dtypes),
                strict=True,
            )
            results = [each for layer in by_layer for each in (None, *layer)]
            if not ctx.needs_input_grad[0]:
                return None, None, *results

            x_grad = adapters.input_grad(low_rank_grad)
            if ctx.spec.in_fp8:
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
