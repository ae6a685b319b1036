"""A frozen linear layer with a packed weight, and the second GEMM of its low-rank adapter.

Each pass dequantises the weight, uses it in one GEMM and frees it. Only the packed tensors are saved, so a tape keeps
no more either. One GEMM accumulates onto the other's result, and no pass over the output only casts, scales or adds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.ops import linear
from mfuse.ops._autograd import fast_apply, keep_none_grads, only_wanted, with_pytorch_backward
from mfuse.ops._layout import as_dtype, even_rows, without_autocast
from mfuse.ops._split_backward import splittable


class Format(Protocol):
    """How some tensors stand for a weight."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def dequantized(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor: ...

    def for_backward(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor: ...

    def own_gemm(self, tensors: Sequence[Tensor], rows: Tensor, bias: Tensor | None) -> Tensor | None:
        """`rows @ weight.T + bias`, unless it is as fast to dequantise first."""


class Spec(NamedTuple):
    format: Format
    dtype: torch.dtype  # of the GEMMs and the result
    scale: float = 1.0  # the adapter's


def _scaled(low_rank: Tensor, scale: float) -> Tensor:
    return low_rank if scale == 1 else low_rank * scale


def _backward_in_pytorch(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (low_rank, up, *tensors), spec = ctx.saved_tensors, ctx.spec
    x_grad = grad @ spec.format.for_backward(tensors, spec.dtype) if ctx.needs_input_grad[0] else None
    if up is None:
        return only_wanted(ctx, x_grad, None, grad)
    up_grad = grad.reshape(-1, len(up)).t() @ (low_rank.reshape(-1, up.shape[1]).to(spec.dtype) * spec.scale)
    return only_wanted(ctx, x_grad, None, grad, grad @ up.to(spec.dtype) * spec.scale, up_grad)


@splittable
class _Quantized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, spec: Spec, bias: Any, low_rank: Any, up: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        keep_none_grads(ctx)
        form, dtype, scale = spec
        ctx.spec, ctx.x_shape, ctx.bias_dtype = spec, x.shape, None if bias is None else bias.dtype
        ctx.save_for_backward(low_rank, up, *(tensors if ctx.needs_input_grad[0] else ()))
        rows, bias = even_rows(as_dtype(x, dtype)), as_dtype(bias, dtype)
        with without_autocast(x):
            out = form.own_gemm(tensors, rows, bias)
            if up is not None:
                factors = _scaled(even_rows(as_dtype(low_rank, dtype)), scale), as_dtype(up, dtype).t()
                if out is None:  # the large GEMM hides the extra read
                    out = linear.add_gemm(linear.gemm(*factors, bias), rows, form.dequantized(tensors, dtype).t())
                else:
                    out = linear.add_gemm(out, *factors)
            elif out is None:
                out = linear.gemm(rows, form.dequantized(tensors, dtype).t(), bias)
        result: Tensor = _torch.aten.unsafe_view(out, (*x.shape[:-1], form.shape[0]))
        return result

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (low_rank, up, *tensors), (form, dtype, scale) = ctx.saved_tensors, ctx.spec
        wants_x, _, wants_bias, wants_low_rank, wants_up = ctx.needs_input_grad[:5]
        grad = even_rows(out_grad)
        x_grad = bias_grad = low_rank_grad = up_grad = None
        with without_autocast(grad):
            if wants_up:
                up_grad = linear.weight_grad(grad, _scaled(even_rows(as_dtype(low_rank, dtype)), scale), up.dtype)
            if wants_low_rank:
                low_rank_grad = _scaled(linear.gemm(grad, as_dtype(up, dtype)), scale).view(low_rank.shape)
            if wants_bias:
                bias_grad = grad.sum(0, dtype=ctx.bias_dtype)
            if wants_x:
                x_grad = linear.gemm(grad, form.for_backward(tensors, dtype)).view(ctx.x_shape)
        return only_wanted(ctx, x_grad, None, bias_grad, low_rank_grad, up_grad)


_apply = fast_apply(_Quantized)


def quantized_linear(
    x: Tensor, spec: Spec, bias: Tensor | None, low_rank: Tensor | None, up: Tensor | None, *tensors: Tensor
) -> Tensor:
    """`linear(x, weight, bias) + linear(low_rank, up) * scale`. `tensors` are the weight's."""
    return _apply(x, spec, bias, low_rank, up, *tensors)  # type: ignore[no-any-return]
