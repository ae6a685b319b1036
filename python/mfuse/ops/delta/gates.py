"""The delta rule's gates, `-exp(log_rate) * softplus(a + a_bias)` and `sigmoid(b)`, as one kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import workspace_for
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._fallback import plus
from mfuse.ops._joint_gradient import claim, grad_slot_of
from mfuse.ops._layout import dtypes_of, empty_rows, empty_vector, grad_dtypes, strided_rows, working_dtype
from mfuse.ops._split_backward import splittable

_LABEL = Label("decay_gates", "linear-attention")
_FORWARD, _BACKWARD = kernels.DecayGatesForward(_LABEL), kernels.DecayGatesBackward(_LABEL)


def reference(
    a: Tensor, a_bias: Tensor | None, log_rate: Tensor, b: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    wide = working_dtype(dtype)
    g = (-log_rate.to(wide).exp() * F.softplus(plus(a.to(wide), a_bias))).to(dtype)
    return (g,) if b is None else (g, b.sigmoid())


def _operands(*tensors: Tensor | None) -> dict[str, Any]:
    return {name: strided_rows(each) for name, each in zip(("a", "a_bias", "log_rate", "b"), tensors, strict=True)}


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(gradients_by_rerun(reference, (*ctx.saved_tensors, ctx.dtype), ctx.needs_input_grad, out_grads))


@splittable
class _DecayGates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, a_bias: Tensor | None, log_rate: Tensor, b: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(a, a_bias, log_rate, b)
        keep_none_grads(ctx)
        ctx.dtype, ctx.grad_slots = dtype, [None if each is None else grad_slot_of(each) for each in (a, b)]
        g, beta = a.new_empty(a.shape, dtype=dtype), empty_rows(a, None if b is None else b.dtype)
        _FORWARD(a, g=g, beta=beta, **_operands(a, a_bias, log_rate, b))
        return (g,) if beta is None else (g, beta)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(grad is None for grad in out_grads):  # the other gate's weights must get none either
            return _backward_in_pytorch(ctx, *out_grads)
        a, a_bias, log_rate, b = ctx.saved_tensors
        a_grad, b_grad = (
            slot if (slot := claim(place)) is not None else empty_rows(a, dtype)
            for place, dtype in zip(ctx.grad_slots, dtypes_of(a, b), strict=True)
        )
        wanted = grad_dtypes(ctx.needs_input_grad[1:], dtypes_of(a_bias, log_rate))
        a_bias_grad, log_rate_grad = (empty_vector(a, dtype) for dtype in wanted)
        _BACKWARD(
            a,
            g_grad=strided_rows(out_grads[0]),
            beta_grad=None if b is None else strided_rows(out_grads[1]),
            a_grad=a_grad,
            a_bias_grad=a_bias_grad,
            log_rate_grad=log_rate_grad,
            b_grad=b_grad,
            workspace=workspace_for(a) if any(wanted) else None,
            **_operands(a, a_bias, log_rate, b),
        )
        return a_grad, a_bias_grad, log_rate_grad, b_grad, None


_apply = fast_apply(_DecayGates)


def decay_gates(
    a: Tensor, a_bias: Tensor | None, log_rate: Tensor, b: Tensor | None, dtype: torch.dtype
) -> tuple[tuple[Tensor, ...], Choice]:
    """g in `dtype`, and beta if `b` is given. `a` and `b` are [batch, length, heads], and the others [heads]."""
    choice = backend.choose_for("decay_gates", a, a_bias, log_rate, b)
    run: Any = _apply if choice.backend == "cuda" else reference
    return run(a, a_bias, log_rate, b, dtype), choice
