"""RMSNorm of each head, times the SiLU of a gate, as one kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import ALIGNMENT, workspace_for
from mfuse.ops import norm
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import claim, grad_slot_of
from mfuse.ops._layout import aligned_rows, empty_vector, working_dtype
from mfuse.ops._split_backward import splittable

_LABEL = Label("gated_norm", "norm")
_FORWARD = kernels.GatedNormForward(_LABEL, aligned=True)
_BACKWARD = kernels.GatedNormBackward(_LABEL, aligned=True)


def takes(dtype: torch.dtype, width: int, formula: norm.Formula) -> bool:
    is_plain = formula == norm.Formula(norm.RMS_NORM, formula.eps, weight_offset=formula.weight_offset)
    size = width * dtype.itemsize
    return is_plain and formula.eps > 0 and size % ALIGNMENT == 0 and size <= abi.MOST_HEAD_BYTES


def reference(x: Tensor, gate: Tensor, weight: Tensor, formula: norm.Formula) -> Tensor:
    dtype = working_dtype(x.dtype)
    normed = norm.normalize(x.to(dtype), formula) * (weight.to(dtype) + formula.weight_offset)
    return (normed * F.silu(gate.to(dtype))).to(x.dtype)


def _operands(x: Tensor, gate: Tensor, weight: Tensor, formula: norm.Formula) -> dict[str, Any]:
    tensors = {"x": aligned_rows(x), "gate": aligned_rows(gate), "weight": weight.contiguous()}
    return {**tensors, "eps": formula.eps, "weight_offset": formula.weight_offset}


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = *ctx.saved_tensors, ctx.formula
    return tuple(gradients_by_rerun(lambda *given: [reference(*given)], inputs, ctx.needs_input_grad, [out_grad]))


@splittable
class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, formula: norm.Formula) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        keep_none_grads(ctx)
        operands, out = _operands(x, gate, weight, formula), x.new_empty(x.shape)
        ctx.formula = formula
        ctx.grad_slot = grad_slot_of(gate) if ctx.needs_input_grad[1] and operands["gate"] is gate else None
        _FORWARD(x, out=out, **operands)
        return out

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        x_grad = x.new_empty(x.shape)
        gate_grad = slot if (slot := claim(ctx.grad_slot)) is not None else x.new_empty(x.shape)
        weight_grad = empty_vector(x, weight.dtype if ctx.needs_input_grad[2] else None)
        _BACKWARD(
            x,
            out_grad=aligned_rows(out_grad),
            x_grad=x_grad,
            gate_grad=gate_grad,
            weight_grad=weight_grad,
            workspace=None if weight_grad is None else workspace_for(x),
            **_operands(x, gate, weight, ctx.formula),
        )
        return x_grad, gate_grad, weight_grad, None


_apply = fast_apply(_GatedNorm)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, formula: norm.Formula) -> tuple[Tensor, Choice]:
    """For what it `takes`. `x` and `gate` have one dtype, and one shape of two to four axes."""
    choice = backend.choose_for("gated_norm", x, gate, weight)
    run: Any = _apply if choice.backend == "cuda" else reference
    return run(x, gate, weight, formula), choice
