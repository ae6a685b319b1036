"""What activation checkpointing costs and saves in one step, and whether the model would fit without it.

A recomputation leaves allocated just what its first pass would have kept. So each one is timed, and the allocator is
read before and after it. That allocates nothing, changes no op, and waits for the GPU only after the step.

The memory errs on the high side: all that would be kept is added to the measured peak, which includes some of it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mfuse import _torch
from mfuse.run import steps

_USABLE_MEMORY = 0.9  # as in src/run/gain.cpp: the allocator's fragmentation takes the rest
_MIB, _GIB = 1 << 20, 1 << 30


class _Recomputation(NamedTuple):
    first_pass: int  # these two tell the order of events
    ended: int
    kept_bytes: int
    times: tuple[Any, Any]


class Estimate(NamedTuple):
    share: float  # of the step's time
    kept_bytes: int
    peak_bytes: int  # without checkpointing
    capacity_bytes: int
    input_shape: tuple[int, ...]  # the largest that was timed
    sizes_vary: bool

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= _USABLE_MEMORY * self.capacity_bytes

    def as_note(self, *, is_fused: bool) -> str:
        shape = " x ".join(map(str, self.input_shape))
        limit = f" That is for inputs of up to {shape}; longer ones need more." if self.sizes_vary else ""
        return (
            f"Estimate: the {'fused ' * is_fused}model would fit without activation checkpointing, and a step would "
            f"be {1 / (1 - self.share):.2f}x as fast. Recomputation takes {self.share:.0%} of the step. Keeping "
            f"{_as_memory(self.kept_bytes)} of activations would raise the peak to {_as_memory(self.peak_bytes)} of "
            f"the {_as_memory(self.capacity_bytes)} available.{limit}"
        )


def _as_memory(size: int) -> str:
    return f"{size / _GIB:.1f} GiB" if size >= _GIB else f"{size / _MIB:.0f} MiB"


def _elements(step: steps.TrainingStep) -> int:
    return math.prod(step.input_shape)


class Recomputations:
    """Those of the checkpoints that begin between now and `stop`."""

    def __init__(self, gpu: int) -> None:
        self._gpu, self._order = gpu, itertools.count()
        self._measured: list[_Recomputation] = []
        self._running: int | None = None  # the first pass of the one that runs now
        self._highest_bytes = 0
        self._undo: Any = _torch.checkpoint.watch_recomputations(self._on_first_pass)

    def stop(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def _on_first_pass(self) -> contextlib.AbstractContextManager[None]:
        # Without any checkpoint, an inner one's activations would be kept from the outer one's first pass on.
        return self._measuring(next(self._order) if self._running is None else self._running)

    @contextlib.contextmanager
    def _measuring(self, first_pass: int) -> Iterator[None]:
        before = None if self._undo is None or self._running is not None else steps.allocator_bytes(self._gpu)[1]
        if before is None:
            yield
            return
        self._running, start = first_pass, steps.now(self._gpu)
        try:
            yield
        finally:
            self._running = None
        end, after = steps.now(self._gpu), steps.allocator_bytes(self._gpu)[1] or 0
        self._highest_bytes = max(self._highest_bytes, after)
        self._measured.append(_Recomputation(first_pass, next(self._order), max(after - before, 0), (start, end)))

    def _kept_bytes(self) -> int:
        """The most at one time: accumulated passes take turns, while several losses may wait for one backward pass."""
        changes = [(each.first_pass, each.kept_bytes) for each in self._measured]
        changes += [(each.ended, -each.kept_bytes) for each in self._measured]
        return max(itertools.accumulate(change for _, change in sorted(changes)))

    def estimate(self, step: steps.TrainingStep, timing: steps.Timing, peak_bytes: int | None) -> Estimate | None:
        """`step` is the one that was watched. `peak_bytes` is that of the timed ones, if it is known."""
        if not self._measured or step.is_disturbed or step.outgrows(timing.usual):
            return None
        largest = max(timing.steps, key=_elements)
        sizes_vary = len({each.input_shape for each in (step, *timing.steps)}) > 1
        kept = round(self._kept_bytes() * max(_elements(largest) / (_elements(step) or 1), 1))
        peak = max(peak_bytes or torch.cuda.max_memory_allocated(self._gpu), self._highest_bytes)
        share = sum(steps.seconds_between(*each.times) for each in self._measured) / step.seconds()
        capacity = steps.capacity_bytes(self._gpu)
        return Estimate(share, kept, peak + kept, capacity, largest.input_shape, sizes_vary)


def watch_checkpoints(model: torch.nn.Module, gpu: int | None) -> Recomputations | None:
    """None unless one GPU holds all the activations."""
    is_replicated = any(isinstance(each, torch.nn.DataParallel) for each in model.modules())
    is_split = len({each.device for each in model.parameters() if each.is_cuda}) > 1
    return None if gpu is None or is_replicated or is_split else Recomputations(gpu)
