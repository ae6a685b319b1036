"""`x * sigmoid(gate)` on attention's output, with a gate for each element or one for each head."""

from typing import Any

import torch
from torch import Tensor

from mfuse._runtime import backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import launcher
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import claim, grad_slot_of
from mfuse.ops._layout import empty_rows, strided_rows, working_dtype

_FORWARD = kernels.OutputGateForward(Label("output_gate", "mlp"))
_BACKWARD = kernels.OutputGateBackward(Label("output_gate", "mlp"))


def reference(x: Tensor, gate: Tensor) -> Tensor:
    dtype = working_dtype(x.dtype)
    return (x.to(dtype) * gate.to(dtype).sigmoid()).to(x.dtype)


def _gate_rows(gate: Any) -> Any:
    """A row of one element has no stride to speak of."""
    return gate if gate is None or gate.shape[-1] == 1 else strided_rows(gate)


@launcher("(Tensor x, Tensor gate) -> Tensor")
def _output_gate_forward(x: Tensor, gate: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    _FORWARD(x, x=strided_rows(x), gate=_gate_rows(gate), out=out, per_row=gate.shape[-1] == 1)
    return out


@launcher("(Tensor out_grad, Tensor x, Tensor gate, bool x_learns, bool gate_learns) -> (Tensor?, Tensor?)")
def _output_gate_backward(
    out_grad: Tensor, x: Tensor, gate: Tensor, x_learns: bool, gate_learns: bool, *, into: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    x_grad = empty_rows(x, x.dtype if x_learns else None)
    gate_grad = empty_rows(gate, gate.dtype if gate_learns else None) if into is None else into
    _BACKWARD(
        x,
        x=strided_rows(x),
        gate=_gate_rows(gate),
        out_grad=strided_rows(out_grad),
        x_grad=x_grad,
        gate_grad=gate_grad,
        per_row=gate.shape[-1] == 1,
    )
    return x_grad, gate_grad


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad
    return tuple(gradients_by_rerun(lambda *given: [reference(*given)], inputs, wanted, [out_grad]))


class _OutputGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        keep_none_grads(ctx)
        ctx.grad_slot = grad_slot_of(gate) if ctx.needs_input_grad[1] else None
        return _output_gate_forward(x, gate)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate), (x_learns, gate_learns) = ctx.saved_tensors, ctx.needs_input_grad
        return _output_gate_backward(out_grad, x, gate, x_learns, gate_learns, into=claim(ctx.grad_slot))


_apply = fast_apply(_OutputGate)


def gate_output(x: Tensor, gate: Tensor) -> tuple[Tensor, Choice]:
    """In the dtype of `x`, which has at most four axes. `gate` has its shape, or that with a last axis of 1."""
    choice = backend.choose_for("output_gate", x, gate)
    return _apply(x, gate) if choice.backend == "cuda" else reference(x, gate), choice
