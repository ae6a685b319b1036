"""A whole MLP on Hopper, with the activation and its derivative in the epilogues of our own GEMMs.

`up_proj` computes the hidden values. In place of the activation's arguments it saves `act_grad`, the hidden values'
derivative by them. `down_proj` applies the down projection, and its backward GEMM multiplies by `act_grad`. So the
hidden values' gradient never exists: to autograd, `act_grad` stands for the pre-activations, and it is their gradient
that `down_proj` hands to `up_proj`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend, by_size
from mfuse._runtime.backend import Choice
from mfuse.ops import _checks, linear, norm
from mfuse.ops._autograd import (
    edge_of,
    fast_apply,
    gradients_by_rerun,
    keep_none_grads,
    only_wanted,
    with_edge,
    with_pytorch_backward,
)
from mfuse.ops._fallback import lacks_kernels
from mfuse.ops._layout import dtypes_of, even_rows, gemm_dtype, grad_dtypes, without_autocast
from mfuse.ops._own_activation import is_stale
from mfuse.ops._split_backward import splittable
from mfuse.ops.activation import CODES, FUNCTIONS, GATE_FIRST, UNPACKED, activate
from mfuse.ops.activation import reference as activated
from mfuse.ops.linear import mlp_epilogue
from mfuse.ops.projection import _stacked, input_to_save, join_columns, linear_gradients, project


class Spec(NamedTuple):
    dtype: torch.dtype
    activation: str
    packing: int  # of the weights, once they are stacked


class Operands(NamedTuple):
    """Those of the first GEMMs. The activation's gradient alone does not give a second derivative."""

    tensors: Sequence[Tensor | None] = ()  # the input, or the arguments of the norm that made it; then the weights
    norm_spec: norm.Spec | None = None


class Hidden(NamedTuple):
    values: Tensor
    act_grad: Tensor | None  # None if autograd reaches the first GEMMs through `values`, or need not reach them
    spec: Spec
    bias: Tensor | None = None
    up_bias: Tensor | None = None
    operands: Operands = Operands()


def _up_proj_backward_in_pytorch(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, *weights = ctx.saved_tensors
    x_grad, weight_grads = linear_gradients(ctx, grad.split_with_sizes(ctx.heights, 1), rows, weights)
    return only_wanted(ctx, x_grad, None, None, None, None, *weight_grads)


def _down_proj_backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    act_grad, weight, _, bias, up_bias, *operands = ctx.saved_tensors
    with torch.no_grad():
        if ctx.norm_spec is not None:
            operands[:5] = [norm.reference(*operands[:5], ctx.norm_spec)[0]]  # type: ignore[call-arg]
        pre_activations = even_rows(operands[0]).to(ctx.spec.dtype) @ torch.cat(operands[1:]).t()

    def reference(pre_activations: Tensor, bias: Tensor | None, up_bias: Tensor | None, weight: Tensor) -> list[Tensor]:
        given = pre_activations.view(*out_grad.shape[:-1], pre_activations.shape[-1])
        return [activated(given, bias, None, up_bias, ctx.spec.activation, ctx.spec.packing) @ weight.t()]

    pre_activations = with_edge(pre_activations, act_grad if act_grad.requires_grad else None)
    inputs = pre_activations, bias, up_bias, with_edge(weight, ctx.weight_edge)
    grads = gradients_by_rerun(reference, inputs, ctx.needs_input_grad[:4], [out_grad])
    return only_wanted(ctx, *grads, out_grad.float())


@splittable
class _UpProj(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        spec: Spec,
        operands: list[Tensor] | None,
        bias: Tensor | None,
        up_bias: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Adds what it multiplies to `operands`."""
        rows, cast = x.reshape(-1, x.shape[-1]).to(spec.dtype), _cast(weights, spec.dtype)
        hidden, act_grad = mlp_epilogue.mlp_forward(
            rows, cast, bias, up_bias, CODES[spec.activation], spec.packing, True
        )
        assert act_grad is not None
        if operands is not None:
            operands += rows, *cast
        saved, ctx.x_edge = input_to_save(x, rows) if any(ctx.needs_input_grad[5:]) else (None, None)
        ctx.save_for_backward(saved, *cast * ctx.needs_input_grad[0])
        ctx.heights, ctx.weight_edges = [each.shape[0] for each in weights], [edge_of(each) for each in weights]
        ctx.x_shape, ctx.count, ctx.weight_dtype = x.shape, len(weights), weights[0].dtype
        ctx.transposed = len(weights) == 1 and mlp_epilogue.is_transposed(cast[0])
        ctx.mark_non_differentiable(hidden)
        keep_none_grads(ctx)
        return hidden, act_grad

    @staticmethod
    @with_pytorch_backward(_up_proj_backward_in_pytorch)
    def backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = None
        weight_grads: Sequence[Tensor | None] = [None] * ctx.count
        rows, *weights = ctx.saved_tensors
        with without_autocast(grad):
            if weights:
                first, *others = grad.tensor_split(len(weights), 1)
                x_grad = linear.gemm(first, weights[0])
                x_grad = (linear.gemm(others[0], weights[1], x_grad) if others else x_grad).view(ctx.x_shape)
            if rows is not None:
                stacked = linear.weight_grad(grad, even_rows(rows), ctx.weight_dtype, ctx.transposed)
                weight_grads = stacked.tensor_split(ctx.count)
        return x_grad, None, None, None, None, *weight_grads


@splittable
class _DownProj(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        act_grad: Tensor,
        bias: Tensor | None,
        up_bias: Tensor | None,
        weight: Tensor,
        down_bias: Tensor | None,
        hidden: Tensor,
        spec: Spec,
        operands: Operands,
    ) -> Tensor:
        rows, cast = hidden.view(-1, hidden.shape[-1]), weight.to(hidden.dtype)
        out = linear.gemm(rows, cast.t(), None if down_bias is None else down_bias.to(cast.dtype))
        ctx.save_for_backward(
            act_grad, cast, rows if ctx.needs_input_grad[3] else None, bias, up_bias, *operands.tensors
        )
        keep_none_grads(ctx)
        ctx.spec, ctx.norm_spec, ctx.weight_edge = spec, operands.norm_spec, edge_of(weight)
        ctx.dtypes = dtypes_of(act_grad, bias, up_bias, weight, down_bias)
        # Not marked as a view, so that the caller may modify it in place, as with any linear layer's output.
        result: Tensor = _torch.aten.unsafe_view(out, (*hidden.shape[:-1], weight.shape[0]))
        return result

    @staticmethod
    @with_pytorch_backward(_down_proj_backward_in_pytorch, also_if=lambda ctx: is_stale(ctx.spec.activation))
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        act_grad, weight, rows = ctx.saved_tensors[:3]
        _, bias_dtype, up_bias_dtype, weight_dtype, down_bias_dtype = grad_dtypes(ctx.needs_input_grad, ctx.dtypes)
        grad = even_rows(out_grad)
        down_bias_grad = join_columns([grad], down_bias_dtype)[1] if down_bias_dtype else None
        # First, so that the hidden values are freed before their width is needed again.
        with without_autocast(grad):
            weight_grad = (
                linear.weight_grad(grad, rows, weight_dtype, mlp_epilogue.is_transposed(weight))
                if weight_dtype
                else None
            )
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()
        del rows
        grads = mlp_epilogue.mlp_backward(grad, weight, act_grad, ctx.spec.packing, bias_dtype, up_bias_dtype)
        return *grads, weight_grad, down_bias_grad, None, None, None


_apply_up_proj = fast_apply(_UpProj)
_apply_down_proj = fast_apply(_DownProj)


def _cast(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Stacked if they must be copied anyway, which makes one GEMM of the input's gradient."""
    return list(weights) if weights[0].dtype == dtype else [_stacked(weights, dtype)]


def _linear(x: Tensor, dtype: torch.dtype, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == dtype:
        return linear.linear(x.to(dtype), weight, bias)
    return project(x, dtype, (weight.shape[0],), 1, weight, *([] if bias is None else [bias]))[0]


def _in_two_passes(
    x: Tensor,
    spec: Spec,
    bias: Tensor | None,
    up_bias: Tensor | None,
    *weights: Tensor,
    between: Callable[[], None] | None = None,
) -> tuple[Tensor, Choice]:
    (dtype, name, packing), up = spec, None
    if len(weights) == 1:
        gate = _linear(x, dtype, weights[0])
    elif weights[0].dtype == dtype and not weights[0].requires_grad:  # nothing would repay stacking them
        (gate, up), packing = (_linear(x, dtype, weight) for weight in weights), UNPACKED
    else:
        (gate,) = project(x, dtype, (2 * weights[0].shape[0],), 2, *weights)
    if between is not None:
        between()
    return activate(gate, bias, up, up_bias, name, packing)


def up_proj(
    x: Tensor,
    spec: Spec,
    out_width: int,
    bias: Tensor | None,
    up_bias: Tensor | None,
    *weights: Tensor,
    between: Callable[[], None] | None = None,
) -> tuple[Hidden, Choice]:
    """The first half of an MLP, from checked arguments. Its result must go to `down_proj`, and nowhere else.

    `weights` are one, or a gate's and its partner's of one dtype and shape, with the packing GATE_FIRST. `between` is
    called before an activation that is a pass of its own.
    """
    gated, depth = spec.packing != UNPACKED, x.shape[-1]
    width = weights[0].shape[0] // (2 if gated and len(weights) == 1 else 1)
    if (
        backend.choose(x, bias, up_bias, *weights).backend != "cuda"
        or not mlp_epilogue.can_run(x.device, spec.dtype, (depth, width, out_width))
        or not by_size.branch(mlp_epilogue.is_faster, x.numel() // depth, depth, width)
        or backend.is_selectively_checkpointed()
    ):
        values, choice = _in_two_passes(x, spec, bias, up_bias, *weights, between=between)
        return Hidden(values, None, spec), choice

    operands = Operands()
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, bias, up_bias, *weights)
    ):
        constants = [None if each is None else each.detach() for each in (bias, up_bias)]
        noted: list[Tensor] | None = None if torch.compiler.is_compiling() else []
        hidden, act_grad = _apply_up_proj(x, spec, noted, *constants, *weights)
        if noted:
            # Frozen weights need no input, so keeping it would cost memory.
            origin = None if weights[0].requires_grad else norm.origin_of(x)
            operands = Operands(noted) if origin is None else Operands((*origin[1], *noted[1:]), origin[0])
    else:
        rows, cast = x.reshape(-1, depth).to(spec.dtype), _cast(weights, spec.dtype)
        hidden, act_grad = mlp_epilogue.mlp_forward(
            rows, cast, bias, up_bias, CODES[spec.activation], spec.packing, False
        )
    return Hidden(hidden.view(*x.shape[:-1], width), act_grad, spec, bias, up_bias, operands), mlp_epilogue.IN_EPILOGUE


def down_proj(hidden: Hidden, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The down projection."""
    if hidden.act_grad is None:
        return _linear(hidden.values, hidden.values.dtype, weight, bias)
    arguments = hidden.act_grad, hidden.bias, hidden.up_bias, weight, bias, hidden.values, hidden.spec
    return _apply_down_proj(*arguments, hidden.operands)  # type: ignore[no-any-return]


def feed_forward(
    x: Tensor,
    weight: Tensor,
    down_weight: Tensor,
    activation: str,
    *,
    bias: Tensor | None = None,
    up_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """`linear(activation(linear(x, weight, bias)) * linear(x, up_weight, up_bias), down_weight, down_bias)`.

    Without `up_weight` there is no second factor. The GEMMs have autocast's dtype, or else that of `x`.
    """
    _checks.floats("x", x)
    _checks.one_of("activation", activation, FUNCTIONS)
    for name, matrix in (("weight", weight), ("down_weight", down_weight)):
        _checks.floats(name, matrix, x)
        if matrix.dim() != 2:
            raise ValueError(f"{name} must be a matrix, not of shape {tuple(matrix.shape)}")
    width, out_width = weight.shape[0], down_weight.shape[0]
    _checks.shaped("weight", weight, (width, x.shape[-1]), x)
    _checks.shaped("up_weight", up_weight, weight.shape, x)
    _checks.shaped("down_weight", down_weight, (out_width, width), x)
    _checks.shaped("bias", bias, (width,), x)
    _checks.shaped("up_bias", up_bias, (width,), x)
    _checks.shaped("down_bias", down_bias, (out_width,), x)
    if up_weight is None and up_bias is not None:
        raise ValueError("up_bias needs up_weight")
    if up_weight is not None and up_weight.dtype != weight.dtype:
        raise TypeError(f"up_weight must have the dtype of weight, {weight.dtype}, not {up_weight.dtype}")

    spec = Spec(gemm_dtype(x), activation, UNPACKED if up_weight is None else GATE_FIRST)
    weights = [weight] if up_weight is None else [weight, up_weight]
    if lacks_kernels(x):
        rows = x.to(spec.dtype)
        up = None if up_weight is None else linear.linear(rows, up_weight, up_bias)
        hidden, _ = activate(linear.linear(rows, weight, bias), None, up, None, activation, UNPACKED)
        return linear.linear(hidden, down_weight, down_bias)
    if backend.choose(down_weight, down_bias).backend != "cuda":
        return _linear(_in_two_passes(x, spec, bias, up_bias, *weights)[0], spec.dtype, down_weight, down_bias)
    return down_proj(up_proj(x, spec, out_width, bias, up_bias, *weights)[0], down_weight, down_bias)
