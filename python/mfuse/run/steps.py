"""What single steps took and held. Measuring them never waits for the GPU."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mfuse._runtime import sharding


def _tensors(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping) and depth:
        yield from _tensors([value.get("input_ids"), *value.values()], depth)
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from _tensors(item, depth - 1)


def gpu_event(gpu: int) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(gpu))
    return event


def now(gpu: int | None) -> Any:
    return time.perf_counter() if gpu is None else gpu_event(gpu)


def seconds_between(start: Any, end: Any) -> float:
    """Of two results of `now`."""
    if isinstance(end, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def allocator_bytes(gpu: int) -> tuple[int | None, int | None]:
    """All that has been allocated so far, and what still is. An allocator of the script's own keeps no such count."""
    try:
        counts = torch.cuda.memory_stats_as_nested_dict(gpu)["allocated_bytes"]["all"]
    except RuntimeError:
        return None, None
    return counts["allocated"], counts["current"]


def capacity_bytes(gpu: int) -> int:
    """What this process holds, and what is free."""
    held = 0
    with contextlib.suppress(RuntimeError):  # an allocator of the script's own
        held = torch.cuda.memory_reserved(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + held


class TrainingStep:
    """From the end of one optimizer step to the end of the next."""

    def __init__(self, gpu: int | None) -> None:
        self.passes = 0  # calls of the model that may be followed by a backward pass
        self.evaluations = 0  # its other calls
        self.input_size = 0  # elements in the passes' first inputs
        self.input_shape: tuple[int, ...] = ()  # of the largest
        self.is_disturbed = False
        self._gpu, self._start = gpu, now(gpu)
        self._end = self._start
        self.allocated_bytes = 0  # on the GPU, freed or not
        self._allocated_before = self._allocated_so_far()

    def note_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not torch.is_grad_enabled():
            self.evaluations += 1
            return
        self.passes += 1
        with contextlib.suppress(Exception):  # there is no tensor, or the script's containers are unlike others
            first = next(each for each in _tensors([*args, kwargs]) if each.dim() and not each.is_nested)
            self.input_size += first.numel()
            self.input_shape = max(self.input_shape, tuple(first.shape), key=lambda shape: torch.Size(shape).numel())

    def end(self) -> None:
        self._end = now(self._gpu)
        self.allocated_bytes = self._allocated_so_far() - self._allocated_before

    def seconds(self) -> float:
        return seconds_between(self._start, self._end)

    def outgrows(self, usual: "TrainingStep") -> bool:
        """By an evaluation, or by a whole step that a GradScaler has skipped."""
        return self.evaluations > usual.evaluations or self.passes >= 2 * usual.passes > 0

    def _allocated_so_far(self) -> int:
        return 0 if self._gpu is None else allocator_bytes(self._gpu)[0] or 0


class Timing:
    """The typical one of a few steps. The lower median passes over checkpoints and compilations in half of them."""

    def __init__(self, steps: Sequence[TrainingStep]) -> None:
        calm = [step for step in steps if not step.is_disturbed]
        self.is_disturbed = not calm
        self.usual = min(calm or steps, key=lambda step: (step.evaluations, step.passes))
        self.steps = [step for step in calm or steps if not step.outgrows(self.usual)]
        sizes = [step.input_size for step in self.steps]
        self.input_size = statistics.fmean(sizes) if all(sizes) else 0.0
        self.sizes_vary = len(set(sizes)) > 1
        self.seconds = statistics.median_low(
            step.seconds() * (self.input_size / step.input_size if self.input_size else 1) for step in self.steps
        )

    def seconds_at(self, input_size: float) -> float:
        """Of a step with inputs of another size, taking the time to be in proportion."""
        return self.seconds * input_size / self.input_size if input_size and self.input_size else self.seconds


def memory_figures(model: nn.Module, gpu: int) -> dict[str, int]:
    """At the end of an optimizer step, when the activations are gone."""
    gradients = (each.grad for each in model.parameters() if each.grad is not None)
    local = (each.to_local() if sharding.is_dtensor(each) else each for each in gradients)  # type: ignore[attr-defined]
    return {
        "resident_bytes": torch.cuda.memory_allocated(gpu),
        "gradient_bytes": sum(each.numel() * each.element_size() for each in local if each.is_cuda),
        "capacity_bytes": capacity_bytes(gpu),
    }
