"""`ops.projection.project` in FP8: linear layers that share an input also share its cast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.ops import projection
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import JointGradient
from mfuse.ops._layout import even_rows
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks
from mfuse.ops.fp8.layer import Input, Layer, input_values, restored
from mfuse.ops.linear import fp8_cast
from mfuse.ops.linear.fp8_cast import Quantized
from mfuse.ops.projection import _joined, _stacked, _unused_weights, _with_zeros


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (columns, scale, *saved), layer = ctx.saved_tensors, ctx.layer
    values = [input_values(columns, scale, ctx.inputs[0].shape), *layer.weight_values(saved), *[None] * ctx.bias_count]
    x, *parameters = restored(ctx.inputs, values)
    inputs = x, layer.dtype, ctx.widths, len(layer.heights), *parameters
    grads = gradients_by_rerun(projection.reference, inputs, ctx.needs_input_grad, out_grads)
    return skip_unused_hooks(ctx, tuple(grads))


def _side_by_side(grads: Sequence[Tensor], joint: JointGradient | None) -> Tensor:
    parts = [even_rows(grad) for grad in grads]
    return _joined(parts, joint, None)[0] if fp8_cast.has_kernels(parts[0]) else torch.cat(parts, 1)


@splittable
class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dtype: torch.dtype, widths: Sequence[int], count: int, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases, needs = parameters[:count], parameters[count:], ctx.needs_input_grad
        bias_grad_dtype = biases[0].dtype if any(needs[4 + count :]) else None
        layer = ctx.layer = Layer.of(dtype, weights, needs[0], any(needs[4 : 4 + count]), bias_grad_dtype)
        cast, has_kernels = layer.cast_input(x), fp8_cast.has_kernels(x)
        bias = None if not biases else _stacked(biases, dtype) if has_kernels else torch.cat(biases)
        out, saved = layer.forward(cast, weights, bias)
        ctx.save_for_backward(cast.columns, cast.scale, *saved)
        keep_none_grads(ctx)
        ctx.inputs = [Input.of(each) for each in (x, *parameters)]
        ctx.widths, ctx.heights, ctx.bias_count = widths, layer.heights, len(biases)
        # Not marked as a view, so that the caller may modify it in place, as with any linear layer's output.
        out = _torch.aten.unsafe_view(out, (*x.shape[:-1], out.shape[1]))
        ctx.joint = JointGradient(out, widths) if len(widths) > 1 and has_kernels else None
        return (out,) if len(widths) == 1 else tuple(out.split_with_sizes(widths, -1))

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor) -> tuple[Tensor | None, ...]:
        (columns, scale, *saved), layer = ctx.saved_tensors, ctx.layer
        grad, bias_grad = layer.cast_grad(_side_by_side(_with_zeros(ctx, out_grads), ctx.joint))
        grads = [*layer.weight_grads(grad, Quantized(None, columns, scale))]
        grads += [None] * ctx.bias_count if bias_grad is None else bias_grad.split_with_sizes(layer.heights)
        x_grad = layer.input_grad(grad, saved).view(ctx.inputs[0].shape) if layer.input_learns else None
        if all(each is not None for each in out_grads):
            return x_grad, None, None, None, *grads
        pairs = zip(grads, _unused_weights(ctx, out_grads) * 2, strict=False)
        return skip_unused_hooks(ctx, (x_grad, None, None, None, *(None if unused else each for each, unused in pairs)))


_apply = fast_apply(_Projection)


def project(
    x: Tensor, dtype: torch.dtype, widths: Sequence[int], count: int, *parameters: Tensor
) -> tuple[Tensor, ...]:
    """The tensors are plain and not fp64, and the weights' sides are multiples of 16."""
    run: Any = _apply if x.numel() else projection.reference
    if not torch.is_grad_enabled():  # an autograd function would still be told that gradients are needed
        x, parameters = x.detach(), tuple(each.detach() for each in parameters)
    return run(x, dtype, widths, count, *parameters)  # type: ignore[no-any-return]
