"""What has been done to deferred logits since the head, in the terms that the fused loss understands."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse.fusion.logits.lazy_uses import functions_named

aten = torch.ops.aten

# Importing this must not fail, and an op that PyTorch lacks is never met.
_UNSAFE_VIEW = getattr(_torch.aten, "unsafe_view", None)
_TO_COPY = getattr(_torch.aten, "to_copy", None)
_LOG_SOFTMAX = getattr(_torch.aten, "log_softmax", None)
_RESHAPES = (aten.view.default, _UNSAFE_VIEW, aten.reshape.default)
_UNIT_AXES = (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default)
_IDENTITIES = (aten.clone.default, aten.alias.default, aten.detach.default)
_FACTORS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
ADD, INDEX = aten.add.Tensor, aten.index.Tensor
OPS = frozenset((
    *_RESHAPES, *_UNIT_AXES, *_IDENTITIES, *_FACTORS, _TO_COPY, aten.tanh.default, aten.neg.default,
    _LOG_SOFTMAX, aten.transpose.int, aten.t.default, aten.permute.default, aten.slice.Tensor,
    aten.select.int, INDEX, ADD,
))  # fmt: skip
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# Those that may come down to these ops.
FUNCTIONS = functions_named(
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone",
    "transpose", "swapaxes", "swapdims", "t", "T", "mT", "permute", "movedim", "moveaxis", "__getitem__", "narrow",
    "select", "to", "type", "type_as", "float", "half", "bfloat16", "cpu", "cuda", "mul", "multiply", "__mul__",
    "__rmul__", "div", "divide", "true_divide", "__truediv__", "neg", "negative", "__neg__", "tanh", "log_softmax",
    "split", "split_with_sizes", "chunk", "unbind",
) | {torch.special.log_softmax}  # fmt: skip
# A bias up to this size is rounded, with its logit, by no more than a 16-bit logit of the usual size is anyway.
_LARGEST_ROUNDED_BIAS = 2.0


@dataclass(frozen=True)
class PendingOps:
    """The tensor is `sign * log_softmax(cap * tanh(scale * (logits + bias)[..., :classes]))`, with tanh only if there
    is a cap, and log_softmax only if there is a sign. `moves` rearrange the hidden states as the logits were."""

    class_axis: int
    classes: int
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    scale: float = 1.0
    cap: float = 0.0
    sign: float = 0.0
    bias: Tensor | None = None
    sum_dtype: torch.dtype | None = None  # of the logits and that bias
    is_rounded: bool = False  # again since the head, which can make unequal logits equal

    def why_bias_is_inexact(self, hidden: Tensor) -> str | None:
        """The fused loss adds a bias in the dtype of the head's GEMM. For a wider sum, this waits for the GPU."""
        if self.bias is None or self.sum_dtype == hidden.dtype:
            return None
        can_look = not (hidden.is_cuda and torch.cuda.is_current_stream_capturing())
        if can_look and self.bias.detach().abs().max().item() <= _LARGEST_ROUNDED_BIAS:
            return None
        return f"a vector is added to the logits in {self.sum_dtype}, and may be too large to add in {hidden.dtype}"

    def moved(self, class_axis: int, move: Callable[[Tensor], Tensor]) -> "PendingOps":
        return dataclasses.replace(self, class_axis=class_axis, moves=(*self.moves, move))

    def scaled(self, factor: float) -> "PendingOps":
        name = "sign" if self.sign else "cap" if self.cap else "scale"
        return dataclasses.replace(self, **{name: getattr(self, name) * factor}, is_rounded=True)

    def rows(self, hidden: Tensor) -> Tensor:
        """The hidden state behind each row of logits, along the last axis."""
        for move in self.moves:
            hidden = move(hidden)
        return hidden.movedim(self.class_axis, -1)


def _reshaped(pending: PendingOps, before: torch.Size, after: torch.Size) -> PendingOps | None:
    outer = math.prod(before[: pending.class_axis])
    for axis, size in enumerate(after):
        if size == pending.classes and math.prod(after[:axis]) == outer:
            return pending.moved(axis, operator.methodcaller("reshape", (*after[:axis], -1, *after[axis + 1 :])))
    return None


def _indexed(
    pending: PendingOps, func: Any, args: tuple[Any, ...], before: torch.Size, after: torch.Size
) -> PendingOps | None:
    axis = (args[0] if args else 0) % len(before)
    if axis != pending.class_axis:
        removed = func is aten.select.int and axis < pending.class_axis
        return pending.moved(pending.class_axis - removed, lambda hidden: func(hidden, *args))
    # Dropping the padding of a vocabulary.
    if func is not aten.slice.Tensor:
        return None
    is_prefix = not any(args[1:2]) and args[3:] in ((), (1,)) and (not pending.sign or after == before)
    return dataclasses.replace(pending, classes=after[axis]) if is_prefix else None


def _pending_after(
    pending: PendingOps, func: Any, args: tuple[Any, ...], before: Tensor, after: Tensor
) -> PendingOps | None:
    rank = before.dim()
    if not after.is_floating_point() or after.numel() == 0:
        return None
    if func in _IDENTITIES or func is _TO_COPY:
        if after.dtype == before.dtype or (before.dtype.itemsize, after.dtype.itemsize) == (2, 4):
            return pending
        return dataclasses.replace(pending, is_rounded=True) if after.dtype.itemsize in (2, 4) else None
    if func in _RESHAPES or func in _UNIT_AXES:
        return _reshaped(pending, before.shape, after.shape)
    if func in _FACTORS:
        is_number = isinstance(args[0], int | float) and args[0] != 0 and math.isfinite(args[0])
        return pending.scaled(float(args[0]) ** _FACTORS[func]) if is_number else None
    if func is aten.neg.default:
        return pending.scaled(-1)
    if func is aten.tanh.default:
        return None if pending.cap or pending.sign else dataclasses.replace(pending, cap=1.0)
    if func is _LOG_SOFTMAX:
        return (
            dataclasses.replace(pending, sign=1.0)
            if args[0] % rank == pending.class_axis and not pending.sign
            else None
        )
    if func in (aten.transpose.int, aten.t.default, aten.permute.default):
        order = [axis % rank for axis in args[0]] if func is aten.permute.default else list(range(rank))
        if func is not aten.permute.default:
            first, second = args or (0, -1)
            order[first], order[second] = order[second], order[first]
        return pending.moved(order.index(pending.class_axis), lambda hidden: hidden.permute(order))
    return _indexed(pending, func, args, before.shape, after.shape)


def _selected_rows(pending: PendingOps, like: Tensor, indexes: list[Tensor | None]) -> tuple[Tensor, PendingOps] | None:
    covered = sum(index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indexes)
    if pending.class_axis != like.dim() - 1 or covered >= like.dim():
        return None
    # How many rows a mask selects depends on its values.
    device = next(index for index in indexes if index is not None).device
    rows = aten.index.Tensor(torch.empty(1, device=device).expand(*like.shape[:-1], 1), indexes).shape[:-1]
    after = like.new_empty((*rows, pending.classes))
    return (
        (after, pending.moved(len(rows), lambda hidden: aten.index.Tensor(hidden, indexes))) if after.numel() else None
    )


def pieces(like: Tensor, func: Any, args: tuple[Any, ...]) -> list[tuple[Any, tuple[int, ...]]]:
    """For one of `SPLITS`, the op and the arguments that give each of its results."""
    results = func(like, *args)
    if func is aten.unbind.int:
        return [(aten.select.int, (args[0] if args else 0, index)) for index in range(len(results))]
    axis = args[1] if len(args) > 1 else 0
    edges = itertools.accumulate((each.shape[axis] for each in results), initial=0)
    return [(aten.slice.Tensor, (axis, *span)) for span in itertools.pairwise(edges)]


def is_bias(logits: Tensor, vector: Any, *others: Any) -> bool:
    if others or type(vector) not in PLAIN_TYPES or not vector.is_floating_point() or vector.layout != torch.strided:
        return False
    is_row = vector.shape[-1:] == logits.shape[-1:] and vector.numel() == logits.shape[-1]
    return bool(is_row and vector.dim() <= logits.dim() and vector.device == logits.device)


def biased(pending: PendingOps, like: Tensor, vector: Tensor, classes: int) -> tuple[Tensor, PendingOps] | None:
    """The meta tensor and the pending ops after adding what `is_bias` accepts to logits of so many classes."""
    dtype = torch.promote_types(like.dtype, vector.dtype)
    is_bare = (pending.class_axis, pending.classes, pending.scale, pending.cap, pending.sign) == (
        like.dim() - 1,
        classes,
        1,
        0,
        0,
    )
    if not is_bare or pending.bias is not None or (dtype.itemsize > 4 and dtype != like.dtype):
        return None
    return torch.empty_like(like, dtype=dtype), dataclasses.replace(pending, bias=vector, sum_dtype=dtype)


def follow(
    pending: PendingOps, like: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, PendingOps] | None:
    """The meta tensor and the pending ops after `func(like, *args)`, or None if the fused loss cannot express it."""
    if func is INDEX:
        return _selected_rows(pending, like, args[0])
    if any(isinstance(argument, Tensor) for argument in args):
        return None
    after = func(like, *args, **{key: item for key, item in kwargs.items() if key != "device"})
    followed = _pending_after(pending, func, args, like, after)
    return None if followed is None else (after, followed)
