"""Lets the ops that read the parts of a joint projection write their gradients side by side, in one buffer.

The projection's backward GEMMs then need no copy that joins them. A slot is only an offer of memory. Each is handed
out once, and the projection checks where its gradients really lie, so whatever else autograd does to them stays right.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse import _torch

_ATTRIBUTE = "_mfuse_joint_gradient"


class JointGradient:
    """The gradient of one call's output. It holds memory only from the first claim until the call's node takes it."""

    def __init__(self, out: Tensor, widths: Sequence[int], outer: "GradSlot | None" = None) -> None:
        """The parts will be views of `out`, cut from its columns.

        The gradient has the strides of `out`. So either that is dense, or it is the part of another joint
        output whose slot is `outer`.
        """
        self.widths, self.size, self.stride = widths, out.shape, out.stride()
        self.starts = list(itertools.accumulate(widths[:-1], initial=int(out.storage_offset())))
        self._dtype, self._device, self._outer = out.dtype, out.device, outer
        self._buffer: Tensor | None = None
        self._claimed: set[int] = set()
        self._task = -1
        setattr(out, _ATTRIBUTE, self)

    def _current_buffer(self) -> Tensor | None:
        """A backward pass that stopped short of the projection leaves a buffer that is its caller's now."""
        return self._buffer if self._task == _torch.autograd.graph_task_id() else None

    def _new_buffer(self) -> Tensor | None:
        if self._outer is not None:
            return claim(self._outer)
        return torch.empty_strided(self.size, self.stride, dtype=self._dtype, device=self._device)

    def _offset(self, buffer: Tensor, part: int) -> int:
        return int(buffer.storage_offset()) + self.starts[part] - self.starts[0]

    def claim(self, part: int, size: Sequence[int], stride: Sequence[int]) -> Tensor | None:
        buffer = self._current_buffer()
        if buffer is None:
            buffer = self._buffer = self._new_buffer()
            self._claimed, self._task = set(), _torch.autograd.graph_task_id()
        if buffer is None or part in self._claimed:
            return None
        self._claimed.add(part)
        return buffer.as_strided(size, stride, self._offset(buffer, part))

    def holds(self, part: int, stride: Sequence[int], grad: Tensor) -> bool:
        """Whether `grad` is the part's claimed slot, with these strides."""
        buffer = self._current_buffer()
        if buffer is None or part not in self._claimed:
            return False
        return _lies_at(grad, buffer.as_strided(grad.shape, stride, self._offset(buffer, part)))

    def drop(self) -> None:
        """For a projection that has no use for the buffer."""
        self._buffer = None

    def take(self, grads: Sequence[Tensor]) -> tuple[Tensor, list[tuple[Tensor, Tensor]]] | None:
        """The buffer, and the (gradient, slot) pairs that are still to be copied, with the leading axes of `grads`.

        None if nothing was claimed, or if a claimed slot holds something else than its part's final gradient.
        """
        buffer, self._buffer = self._current_buffer(), None
        if buffer is None:
            return None
        buffer, missing = buffer.view(*grads[0].shape[:-1], self.size[-1]), []
        for part, (grad, slot) in enumerate(zip(grads, buffer.split_with_sizes(self.widths, -1), strict=True)):
            if part not in self._claimed:
                missing.append((grad, slot))
            elif not _lies_at(grad, slot):
                return None
        return buffer, missing


class GradSlot(NamedTuple):
    joint: JointGradient
    part: int
    size: Sequence[int]
    stride: Sequence[int]


def _lies_at(grad: Tensor, slot: Tensor) -> bool:
    axes = zip(grad.shape, grad.stride(), slot.stride(), strict=True)
    return grad.data_ptr() == slot.data_ptr() and all(length == 1 or own == other for length, own, other in axes)


@functools.lru_cache(maxsize=1024)
def _runs(size: Sequence[int], stride: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """The fewest (step, length) pairs that reach a view's elements. Views with the same have the same elements."""
    runs: list[tuple[int, int]] = []
    for step, length in sorted(pair for pair in zip(stride, size, strict=True) if pair[1] != 1):
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0], runs[-1][1] * length
        else:
            runs.append((step, length))
    return tuple(runs)


def is_dense(x: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, with the axes in any order."""
    return _runs(x.shape, x.stride()) == ((1, x.numel()),)


def grad_slot_of(x: Tensor) -> GradSlot | None:
    """For an op's forward pass: where the gradient of `x` belongs, if `x` is a view of one whole part."""
    joint = None if torch.compiler.is_compiling() else getattr(_torch.tensors.base(x), _ATTRIBUTE, None)
    if joint is None or x.stride(-1) != 1 or x.dim() > 4 or x.storage_offset() not in joint.starts:
        return None
    part, size, stride = joint.starts.index(x.storage_offset()), x.shape, x.stride()
    fits = _runs(size, stride) == _runs((*joint.size[:-1], joint.widths[part]), joint.stride)
    return GradSlot(joint, part, size, stride) if fits else None


def claim(slot: GradSlot | None) -> Tensor | None:
    """For its backward pass: memory for that gradient, with the shape, strides and dtype of `x`."""
    return None if slot is None else slot.joint.claim(slot.part, slot.size, slot.stride)


def is_in_slot(grad: Tensor, slot: GradSlot | None) -> bool:
    """For an op that worked in place: whether the next op has written its gradient to the slot that they share."""
    return slot is not None and slot.joint.holds(slot.part, slot.stride, grad)
