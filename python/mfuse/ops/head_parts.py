"""Cuts and joins along the columns of heads, whose gradients PyTorch would concatenate, sum and copy in turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse._runtime import backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.launch import ALIGNMENT
from mfuse.ops._autograd import fast_apply, keep_none_grads, only_wanted, with_pytorch_backward
from mfuse.ops._joint_gradient import JointGradient, claim, grad_slot_of, is_dense
from mfuse.ops._layout import aligned_rows

_LABEL = Label("join_heads")
_FORWARD = kernels.JoinHeadsForward(_LABEL, aligned=True)
_BACKWARD = kernels.JoinHeadsBackward(_LABEL, aligned=True)


def _with_zeros(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor]:
    like = next(grad for grad in grads if grad is not None)
    return [
        torch.zeros((*like.shape[:-1], width), dtype=like.dtype, device=like.device) if grad is None else grad
        for grad, width in zip(grads, ctx.joint.widths, strict=True)
    ]


def _split_backward_in_pytorch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    ctx.joint.drop()
    return torch.cat(_with_zeros(ctx, grads), -1), None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
        keep_none_grads(ctx)
        whole = x.detach()  # a base of their own tells the parts from other views of x
        ctx.joint = JointGradient(whole, widths, grad_slot_of(x))
        return tuple(whole.split_with_sizes(widths, -1))

    @staticmethod
    @with_pytorch_backward(_split_backward_in_pytorch)
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = _with_zeros(ctx, grads)
        if (found := ctx.joint.take(parts)) is None:
            return parts[0] if len(parts) == 1 else torch.cat(parts, -1), None
        whole, missing = found
        for part, slot in missing:
            slot.copy_(part)
        return whole, None


_split = fast_apply(_Split)


def split_heads(x: Tensor, widths: Sequence[int]) -> tuple[Tensor, ...]:
    """`x.split(widths, -1)`, which offers the parts a joint gradient. They must not be modified in place."""
    # A slot must have its part's strides and alignment.
    is_plain = backend.choose(x).backend == "cuda" and x.stride(-1) == 1 and x.data_ptr() % ALIGNMENT == 0
    if is_plain and (is_dense(x) or grad_slot_of(x) is not None):
        return _split(x, widths)  # type: ignore[no-any-return]
    return tuple(x.split_with_sizes(widths, -1))


def join_reference(own: Tensor, shared: Tensor, shared_first: bool) -> Tensor:
    parts = [own, shared.expand(*own.shape[:-1], -1)]
    return torch.cat(parts[::-1] if shared_first else parts, -1)


def _empty_heads(like: Tensor, heads: int, width: int) -> Tensor:
    return like.new_empty((like.shape[0], like.shape[2], heads, width)).transpose(1, 2)


def _join_backward_in_pytorch(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    order = -1 if ctx.shared_first else 1
    own, shared = grad.split_with_sizes(ctx.widths[::order], -1)[::order]
    return only_wanted(ctx, own, shared.sum(1, keepdim=True))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, shared: Tensor, shared_first: bool) -> Tensor:
        keep_none_grads(ctx)
        ctx.widths, ctx.shared_first = (own.shape[3], shared.shape[3]), shared_first
        parts = [aligned_rows(own), aligned_rows(shared)]
        ctx.grad_slots = [grad_slot_of(part) for part in parts]
        joined = _empty_heads(own, own.shape[1], sum(ctx.widths))
        _FORWARD(
            joined, own=parts[0], shared=parts[1], joined=joined, shared_width=ctx.widths[1], shared_first=shared_first
        )
        return joined

    @staticmethod
    @with_pytorch_backward(_join_backward_in_pytorch)
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = aligned_rows(grad)
        own, shared = (
            _empty_heads(grad, heads, width) if slot is None else slot
            for slot, heads, width in zip(map(claim, ctx.grad_slots), (grad.shape[1], 1), ctx.widths, strict=True)
        )
        _BACKWARD(grad, own=own, shared=shared, joined=grad, shared_width=ctx.widths[1], shared_first=ctx.shared_first)
        return only_wanted(ctx, own, shared)


_join = fast_apply(_Join)


def can_join(widths: Sequence[int], dtype: torch.dtype) -> bool:
    return all(width > 0 and width * dtype.itemsize % ALIGNMENT == 0 for width in widths)


def join_heads(own: Tensor, shared: Tensor, shared_first: bool) -> Tensor:
    """Each head of `own`, `[batch, heads, positions, columns]`, beside the one head of `shared`.

    They have one dtype, and widths that it `can_join`.
    """
    has_kernel = backend.choose_for("join_heads", own, shared).backend == "cuda"
    return (_join if has_kernel else join_reference)(own, shared, shared_first)
