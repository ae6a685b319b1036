"""A whole MLP in FP8, whose casts compute the activation and its gradient themselves.

Neither the hidden values nor the gradient of the activation's arguments ever exist in 16 bits. Only those arguments are
saved, and the backward pass casts the hidden values again from them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend
from mfuse._runtime.backend import Choice
from mfuse.ops import activation
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._layout import even_rows
from mfuse.ops._own_activation import OwnActivation
from mfuse.ops._split_backward import splittable
from mfuse.ops.fp8.layer import Input, Layer, input_values, restored
from mfuse.ops.fp8.projection import project
from mfuse.ops.linear import fp8_cast
from mfuse.ops.linear.fp8_cast import Quantized
from mfuse.ops.mlp import Spec

IN_CASTS = Choice("cuda", note="in the FP8 casts")


def _saved(ctx: Any) -> tuple[Any, ...]:
    """The activation's arguments and its scale, the input, and what each layer has saved of its weights."""
    arguments, hidden_scale, columns, scale, down_scale, down, *up = ctx.saved_tensors
    return arguments, hidden_scale, Quantized(None, columns, scale), up, [down_scale, down]


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    (arguments, _, cast, up_saved, down_saved), (dtype, name, packing) = _saved(ctx), ctx.spec

    def reference(_: Spec, x: Tensor, bias: Any, down: Tensor, down_bias: Any, *weights: Tensor) -> list[Tensor]:
        again = F.linear(x.to(dtype), torch.cat(weights).to(dtype), None if bias is None else bias.to(dtype))
        given = arguments.view(again.shape) + (again - again.detach())
        hidden = activation.reference(given, None, None, None, name, packing)
        return [F.linear(hidden, down.to(dtype), None if down_bias is None else down_bias.to(dtype))]

    x = input_values(cast.columns, cast.scale, ctx.inputs[0].shape)
    values = [x, None, *ctx.down.weight_values(down_saved), None, *ctx.up.weight_values(up_saved)]
    inputs = ctx.spec, *restored(ctx.inputs, values)
    return tuple(gradients_by_rerun(reference, inputs, ctx.needs_input_grad, [out_grad]))


@splittable
class _FeedForward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: Spec, x: Tensor, bias: Any, down_weight: Tensor, down_bias: Any, *weights: Tensor
    ) -> Tensor:
        _, x_learns, bias_learns, down_learns, down_bias_learns, *weights_learn = ctx.needs_input_grad
        up = Layer.of(spec.dtype, weights, x_learns, any(weights_learn), bias.dtype if bias_learns else None)
        is_training = any(ctx.needs_input_grad)
        down = Layer.of(
            spec.dtype, [down_weight], is_training, down_learns, down_bias.dtype if down_bias_learns else None
        )
        cast = up.cast_input(x)
        arguments, up_saved = up.forward(cast, weights, bias)
        hidden = fp8_cast.cast_activation(arguments, spec.activation, spec.packing)
        out, down_saved = down.forward(hidden, [down_weight], down_bias)
        if is_training:
            ctx.save_for_backward(arguments, hidden.scale, cast.columns, cast.scale, *down_saved, *up_saved)
            keep_none_grads(ctx)
            ctx.spec, ctx.up, ctx.down = spec, up, down
            ctx.inputs = [Input.of(each) for each in (x, bias, down_weight, down_bias, *weights)]
        # Not marked as a view, so that the caller may modify it in place, as with any linear layer's output.
        result: Tensor = _torch.aten.unsafe_view(out, (*x.shape[:-1], out.shape[1]))
        return result

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (arguments, hidden_scale, x, up_saved, down_saved), up, down = _saved(ctx), ctx.up, ctx.down
        ctx.maybe_clear_saved_tensors()
        cast, down_bias_grad = down.cast_grad(even_rows(out_grad))
        hidden, grad, bias_grad = fp8_cast.cast_activation_grad(
            arguments,
            down.input_grad(cast, down_saved),
            ctx.spec.activation,
            ctx.spec.packing,
            hidden_scale,
            with_values=down.weight_grad_dtype is not None,
            layouts=up.grad_layouts,
            sums_dtype=up.bias_grad_dtype,
        )
        del arguments
        (down_grad,) = down.weight_grads(cast, hidden)
        del cast, hidden
        weight_grads = up.weight_grads(grad, x)
        x_grad = up.input_grad(grad, up_saved).view(ctx.inputs[0].shape) if up.input_learns else None
        return None, x_grad, bias_grad, down_grad, down_bias_grad, *weight_grads


_apply = fast_apply(_FeedForward)


def _stacked_bias(bias: Tensor | None, up_bias: Tensor | None, packing: int) -> Tensor | None:
    """For the first GEMM's epilogue."""
    given = up_bias if bias is None else bias
    if given is None or packing == activation.UNPACKED:
        return given
    parts = [torch.zeros_like(given) if each is None else each for each in (bias, up_bias)]
    return torch.cat(parts if packing == activation.GATE_FIRST else parts[::-1])


def _learns(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def feed_forward(
    spec: Spec,
    x: Tensor,
    bias: Tensor | None,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    *weights: Tensor,
) -> tuple[Tensor, Choice]:
    """Takes what `ops.mlp.up_proj` and `down_proj` do, and `project` can. Also gives how the activation ran."""
    dtype, name, packing = spec
    if (
        backend.choose(x).backend == "cuda"
        and dtype.itemsize == 2
        and type(name) is not OwnActivation  # whose backward pass may change
        and (_learns(x, bias, up_bias, *weights) or not _learns(down_weight, down_bias))
    ):
        given = [x, _stacked_bias(bias, up_bias, packing), down_weight, down_bias, *weights]
        if not torch.is_grad_enabled():  # an autograd function would still be told that gradients are needed
            given = [None if each is None else each.detach() for each in given]
        return _apply(spec, *given), IN_CASTS
    (arguments,) = project(x, dtype, (sum(map(len, weights)),), len(weights), *weights)
    hidden, choice = activation.activate(arguments, bias, None, up_bias, name, packing)
    biases = [] if down_bias is None else [down_bias]
    return project(hidden, dtype, (len(down_weight),), 1, down_weight, *biases)[0], choice
