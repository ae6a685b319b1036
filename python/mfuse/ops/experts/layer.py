"""The layer's autograd function, and the choice of its kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse._runtime import backend, limits
from mfuse._runtime.launch import launcher
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, is_transformed, keep_none_grads, with_pytorch_backward
from mfuse.ops._split_backward import splittable
from mfuse.ops.experts import sm90, unfused
from mfuse.ops.experts.activation import Activation
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing, can_route, route, route_in_pytorch

_SAVED_FROM = len(Operands._fields) + len(Routing._fields)
_FIRST_OPERAND = 2 + len(Routing._fields)  # among the function's arguments


def _is_aligned(width: int) -> bool:
    return width > 0 and width % limits.GEMM_WIDTH_MULTIPLE == 0


def _must_run_in_pytorch() -> bool:
    return not torch.compiler.is_compiling() and is_transformed()


def fits_own_gemms(dtype: torch.dtype, experts: int, widths: Sequence[int]) -> bool:
    """On Hopper, and as far as a layer's weights tell. A call can still be one that the kernels do not take."""
    return dtype in limits.EXPERTS_DTYPES and can_route(0, experts) and all(map(_is_aligned, widths))


def spec_for(dtype: torch.dtype, activation: Activation, given: Operands, rows: int) -> Spec:
    experts, out_width, hidden_width = given.down_weight.shape
    widths = given.x.shape[1], out_width
    routes = (
        not _must_run_in_pytorch()
        and backend.choose(*given).backend == "cuda"
        and can_route(rows, experts)
        and all(map(_is_aligned, widths))
    )
    multiplies = (
        routes
        and fits_own_gemms(dtype, experts, (*widths, hidden_width))
        and backend.has_hopper_kernels(given.x.device)
        and not backend.is_selectively_checkpointed()
    )
    return Spec(dtype, activation, routes, multiplies)


def routing_by_ids(spec: Spec, ids: Tensor, given: Operands) -> Routing:
    assert given.routing_weights is not None
    operands = ids, given.routing_weights, given.weight.shape[0]
    return route(*operands) if spec.routes_in_kernels else route_in_pytorch(*operands, spec.dtype)


def routing_by_counts(spec: Spec, counts: Tensor) -> Routing:
    return Routing(counts.cumsum(0, dtype=torch.int32 if spec.routes_in_kernels else None))


def _saved(ctx: Any) -> tuple[Operands, Routing, Sequence[Tensor]]:
    saved, count = ctx.saved_tensors, len(Operands._fields)
    return Operands(*saved[:count]), Routing(*saved[count:_SAVED_FROM]), saved[_SAVED_FROM:]


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    given, routing, _ = _saved(ctx)

    def rerun(*operands: Any) -> list[Tensor]:
        return [unfused.differentiable(ctx.spec, routing, Operands(*operands))]

    grads = gradients_by_rerun(rerun, given, ctx.needs_input_grad[_FIRST_OPERAND:], [out_grad])
    return *[None] * _FIRST_OPERAND, *grads


@splittable
class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: Spec, for_backward: bool, ends: Tensor, slots: Any, tokens: Any, row_weights: Any, *given: Any
    ) -> Tensor:
        routing = Routing(ends, slots, tokens, row_weights)
        if spec.gemms_in_kernels:
            out, pre_activations = sm90.forward(spec, routing, Operands(*given), for_backward)
        else:
            out, pre_activations = unfused.forward(spec, routing, Operands(*given))
        # Autocast's copies of the weights are made again: they would be the largest thing kept.
        ctx.save_for_backward(*given, *routing, *pre_activations)
        keep_none_grads(ctx)
        ctx.spec = spec
        return out

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        given, routing, pre_activations = _saved(ctx)
        needs = ctx.needs_input_grad[_FIRST_OPERAND:]
        wanted = [name for name, is_needed in zip(Operands._fields, needs, strict=True) if is_needed]
        backward = sm90.backward if ctx.spec.gemms_in_kernels else unfused.backward
        grads = backward(ctx.spec, routing, given, pre_activations, out_grad, wanted)
        return *[None] * _FIRST_OPERAND, *[grads.get(name) for name in Operands._fields]


_apply = fast_apply(_Experts)


@launcher("(Tensor out) -> Tensor")
def _first_order_only(out: Tensor) -> Tensor:
    """Dynamo traces a backward pass with gradients off. Run as traced, it would drop terms of a second derivative."""
    return out.clone()


def _refuse_create_graph(_ctx: Any, grad: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        raise RuntimeError("mfuse.ops.experts does not support create_graph=True under torch.compile")
    return grad


torch.library.register_autograd("mfuse::first_order_only", _refuse_create_graph)


def run(spec: Spec, routing: Routing, given: Operands) -> Tensor:
    if _must_run_in_pytorch():
        return unfused.differentiable(spec, routing, given)
    for_backward = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in given)
    out: Tensor = _apply(spec, for_backward, *routing, *given)
    return _first_order_only(out) if torch.compiler.is_compiling() else out
