"""Rotary position embedding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse._runtime.launch import launcher
from mfuse.ops import _checks
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._fallback import lacks_kernels
from mfuse.ops._joint_gradient import claim, grad_slot_of, is_in_slot
from mfuse.ops._layout import strided_rows, working_dtype

_LABEL = Label("rope", "rope")
_ROPE, _PARTIAL_ROPE = kernels.Rope(_LABEL), kernels.PartialRope(_LABEL)


class Pairs(NamedTuple):
    """Which columns are rotated, and how."""

    width: int
    interleaved: bool = False
    clockwise: bool = False
    start: int = 0
    regroups: bool = False  # they are neighbours in the input, and half-split in the output and in the tables


def _among_the_rest(rotated: Tensor, x: Tensor, pairs: Pairs) -> Tensor:
    if pairs.width == x.shape[-1]:
        return rotated
    return torch.cat((x[..., : pairs.start], rotated, x[..., pairs.start + pairs.width :]), -1)


def reference(x: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs) -> Tensor:
    width, interleaved, clockwise, start, regroups = pairs

    def members(columns: Tensor, are_neighbours: bool = interleaved) -> tuple[Tensor, Tensor]:
        if columns.shape[-1] != width:
            return columns, columns
        if are_neighbours:
            return columns[..., 0::2], columns[..., 1::2]
        return columns[..., : width // 2], columns[..., width // 2 :]

    first, second = members(x[..., start : start + width].to(working_dtype(x.dtype)), interleaved or regroups)
    (first_cos, second_cos), (first_sin, second_sin) = members(cos), members(-sin if clockwise else sin)
    rotated = (first * first_cos - second * first_sin, second * second_cos + first * second_sin)
    joined = torch.stack(rotated, -1).flatten(-2) if interleaved else torch.cat(rotated, -1)
    return _among_the_rest(joined.to(x.dtype), x, pairs)


def in_pytorch(x: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs) -> Tensor:
    width, interleaved, clockwise, start, regroups = pairs

    def joined(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack((first, second), -1).flatten(-2) if interleaved else torch.cat((first, second), -1)

    if cos.shape[-1] != width:
        cos, sin = joined(cos, cos), joined(sin, sin)
    is_whole = width == x.shape[-1]
    before, turned, after = (
        (x, x, x) if is_whole else x.split_with_sizes([start, width, x.shape[-1] - start - width], -1)
    )
    are_neighbours = interleaved or regroups
    first, second = turned.unflatten(-1, (width // 2, 2)).unbind(-1) if are_neighbours else turned.chunk(2, -1)
    partners = joined(second, -first) if clockwise else joined(-second, first)
    out = ((joined(first, second) if regroups else turned) * cos + partners * sin).to(x.dtype)
    return out if is_whole else torch.cat((before, out, after), -1)


def _by_position(table: Tensor, rows: Tensor) -> Tensor:
    """Broadcast and transposed in one step, to the [batch, position, head] of `rows`."""
    steps = [0 if size == 1 else step for size, step in zip(table.shape, table.stride(), strict=True)]
    batch, head, position = [0, 0, 0, *steps][-4:-1]
    return table.as_strided((*rows.shape[:3], table.shape[-1]), (batch, position, head, 1))


@launcher(
    "(Tensor x, Tensor cos, Tensor sin, int width, bool interleaved, bool clockwise, int start, bool regroups,"
    " bool transpose) -> Tensor"
)
def _rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    width: int,
    interleaved: bool,
    clockwise: bool,
    start: int,
    regroups: bool,
    transpose: bool,
    *,
    into: Tensor | None = None,
) -> Tensor:
    if x.dim() > 4 or x.stride(-1) != 1:
        x = x.contiguous()
    # Keeps the order of the axes in memory: heads are mostly a transposed view of [batch, position, head, column].
    out = torch.empty_like(x) if into is None else into
    if out.stride(-1) != 1:
        out = x.new_empty(x.shape)
    cos, sin = (table if table.stride(-1) == 1 else table.contiguous() for table in (cos, sin))
    if x.dim() == 4 and out.stride(1) < out.stride(2):  # the kernel walks the axes in order
        rows = x.transpose(1, 2)
        cos, sin, out_rows = _by_position(cos, rows), _by_position(sin, rows), out.transpose(1, 2)
    else:
        rows, out_rows = strided_rows(x), strided_rows(out)
        cos, sin = (strided_rows(table.expand(*x.shape[:-1], -1)) for table in (cos, sin))
    kernel: Callable[..., None] = _ROPE
    if start or regroups or out is x:
        kernel = functools.partial(_PARTIAL_ROPE, rotary_start=start, regroups=regroups)
    kernel(
        rows,
        x=rows,
        cos=cos,
        sin=sin,
        out=out_rows,
        rotary_width=width,
        table_width=cos.shape[-1],
        interleaved=interleaved,
        clockwise=clockwise,
        transpose=transpose,
    )
    return out


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    x = torch.zeros(out_grad.shape, dtype=out_grad.dtype, device=out_grad.device)  # the gradient is the same for any
    inputs = x, *ctx.saved_tensors, ctx.pairs, None
    return tuple(gradients_by_rerun(lambda *given: [reference(*given[:4])], inputs, ctx.needs_input_grad, [out_grad]))


def _can_work_in_place(pairs: Pairs) -> bool:
    """A dispatch mode other than a tape may have kept the GEMM's result, as selective checkpointing does."""
    if pairs.regroups and (pairs.width.bit_count() != 1 or pairs.width > abi.WIDEST_REGROUPING_IN_PLACE):
        return False
    return bool(_torch.modes.dispatch_depth() == (this_thread.recorder is not None))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs, may_overwrite: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        keep_none_grads(ctx)
        ctx.pairs, ctx.grad_slot = pairs, grad_slot_of(x)
        # The version of x stays: the other parts of its joint output share it, and are saved.
        ctx.in_place = may_overwrite and ctx.grad_slot is not None and _can_work_in_place(pairs)
        return _rope(x, cos, sin, *pairs, False, into=x if ctx.in_place else None)

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        into = out_grad if ctx.in_place and is_in_slot(out_grad, ctx.grad_slot) else claim(ctx.grad_slot)
        pairs: Pairs = ctx.pairs
        return _rope(out_grad, cos, sin, *pairs, True, into=into), None, None, None, None


_apply = fast_apply(_Rope)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, pairs: Pairs, may_overwrite: bool = False) -> tuple[Tensor, Choice]:
    """`rope` from checked arguments.

    With `may_overwrite`, the caller vouches that nothing else reads `x`, and that the result and its gradient stay with
    our ops. A part of a joint projection is then rotated where it lies, and its other columns are not moved.
    """
    choice = backend.choose(x, cos, sin)
    if choice.backend == "cuda" and torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        choice = Choice("reference", "the kernel gives no gradient for cos and sin")
    backend.counted("rope", choice)
    if choice.backend == "cuda":
        return _apply(x, cos, sin, pairs, may_overwrite), choice
    return (in_pytorch if lacks_kernels(x) else reference)(x, cos, sin, pairs), choice


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False, rotary_dim: int | None = None) -> Tensor:
    """Rotates pairs `(a, b)` of the first `rotary_dim` columns (default: all) to `(a cos - b sin, b cos + a sin)`.

    Pairs are neighbours if `interleaved`, else `rotary_dim / 2` apart. The tables hold an entry for each rotated column
    or for each pair, and their other axes broadcast to those of `x`. The result has the dtype of `x`.
    """
    _checks.floats("x", x)
    _checks.floats("cos", cos, x)
    _checks.shaped("sin", sin, cos.shape, x)
    width = x.shape[-1] if rotary_dim is None else rotary_dim
    if not isinstance(width, int | torch.SymInt) or width <= 0 or width % 2 or width > x.shape[-1]:
        raise ValueError(f"rotary_dim must be even, positive and at most {x.shape[-1]}, the width of x, not {width}")
    if cos.shape[-1] not in (width, width // 2):
        raise ValueError(f"cos must have {width} or {width // 2} columns for rotary_dim={width}, not {cos.shape[-1]}")
    _checks.broadcasts("cos", cos, (*x.shape[:-1], cos.shape[-1]))
    return rotate(x, cos, sin, Pairs(width, bool(interleaved)))[0]
