"""RMSNorm of each head and its rotary embedding, in either order, as one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import workspace_for
from mfuse.ops import norm, rotary
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import claim, grad_slot_of
from mfuse.ops._layout import aligned_rows, empty_heads, empty_vector, working_dtype
from mfuse.ops._split_backward import splittable

_LABEL = Label("normed_rope", "rope")
_FORWARD = kernels.QkNormForward(_LABEL, aligned=True)
_BACKWARD = kernels.QkNormBackward(_LABEL, aligned=True)
_PACK = 8  # the columns of a thread


class Spec(NamedTuple):
    formula: norm.Formula
    pairs: rotary.Pairs
    rotates_first: bool = False


def takes(spec: Spec, head_size: int, table_width: int) -> bool:
    formula, pairs, _ = spec
    if formula.eps <= 0 or formula != norm.Formula(norm.RMS_NORM, formula.eps, weight_offset=formula.weight_offset):
        return False
    are_whole_packs = head_size % _PACK == table_width % _PACK == 0
    return are_whole_packs and head_size <= abi.WIDEST_NORMED_HEAD and not pairs.start and not pairs.regroups


def reference(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, spec: Spec) -> Tensor:
    def normed(heads: Tensor) -> Tensor:
        heads = norm.normalize(heads, spec.formula)
        return heads if weight is None else heads * (weight.to(heads.dtype) + spec.formula.weight_offset)

    wide = x.to(working_dtype(x.dtype))
    if spec.rotates_first:
        return normed(rotary.reference(wide, cos, sin, spec.pairs)).to(x.dtype)
    return rotary.reference(normed(wide), cos, sin, spec.pairs).to(x.dtype)


def _fields(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, spec: Spec) -> dict[str, Any]:
    """Those that both passes share."""
    cos, sin = (aligned_rows(table[None] if table.dim() == 1 else table) for table in (cos, sin))
    return {
        "x": aligned_rows(x),
        "weight": None if weight is None else aligned_rows(weight[None]),
        "cos": cos.expand(*x.shape[:-1], -1),
        "sin": sin.expand(*x.shape[:-1], -1),
        "eps": spec.formula.eps,
        "weight_offset": spec.formula.weight_offset,
        "rotary_width": spec.pairs.width,
        "table_width": cos.shape[-1],
        "interleaved": spec.pairs.interleaved,
        "clockwise": spec.pairs.clockwise,
        "rotates_first": spec.rotates_first,
    }


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = *ctx.saved_tensors, ctx.spec
    return tuple(gradients_by_rerun(lambda *given: [reference(*given)], inputs, ctx.needs_input_grad, [out_grad]))


@splittable
class _NormedRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, spec: Spec) -> Tensor:
        ctx.save_for_backward(x, weight, cos, sin)
        keep_none_grads(ctx)
        ctx.spec, out, fields = spec, empty_heads(x), _fields(x, weight, cos, sin, spec)
        ctx.grad_slot = grad_slot_of(fields["x"]) if ctx.needs_input_grad[0] else None
        _FORWARD(x, out=out, **fields)
        return out

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cos, sin = ctx.saved_tensors
        x_grad = slot if (slot := claim(ctx.grad_slot)) is not None else empty_heads(x)
        weight_grad = empty_vector(x, weight.dtype if ctx.needs_input_grad[1] else None)
        _BACKWARD(
            x,
            out_grad=aligned_rows(out_grad),
            x_grad=x_grad,
            weight_grad=weight_grad,
            workspace=None if weight_grad is None else workspace_for(x),
            **_fields(x, weight, cos, sin, ctx.spec),
        )
        return x_grad, weight_grad, None, None, None


_apply = fast_apply(_NormedRope)


def qk_norm_rope(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, spec: Spec) -> tuple[Tensor, Choice]:
    """For 16-bit heads, `[batch, heads, positions, head_dim]`, and a spec that it `takes`.

    The tables are the same for all heads, and need no gradient.
    """
    choice = backend.choose_for("qk_norm_rope", x, weight, cos, sin)
    return (_apply if choice.backend == "cuda" else reference)(x, weight, cos, sin, spec), choice
