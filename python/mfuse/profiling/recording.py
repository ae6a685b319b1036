"""One run of PyTorch's profiler over consecutive steps, with its module annotations and its counters."""

import contextlib
import gc
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.profiler import ProfilerActivity, record_function

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse.profiling import counters, cupti, host_memory
from mfuse.profiling.modules import ModuleAnnotations
from mfuse.profiling.sparsity import Sparsity

_running: list["Recording"] = []
# `mfuse run` gives up its own recording when the script wants one.
before_each: list[Callable[[], None]] = []


def _silence_forked_child() -> None:
    """A DataLoader's worker inherits the running profiler, and would collect events for as long as it lives."""
    if _running:
        _torch.profiler.enable_ranges(False)
        sys.setprofile(None)


os.register_at_fork(after_in_child=_silence_forked_child)


def is_profiler_free() -> bool:
    for make_way in list(before_each):
        make_way()
    return not _torch.profiler.is_attached()


def _end_open_ranges() -> None:
    """Call between two profilers. A range that began under one and ends under the next writes into freed memory.

    The optimizer's step is such a range, as is any of the script's around it. Ending one a second time does nothing.
    """
    with _torch.modes.without_torch_function():
        for each in gc.get_referrers(record_function, *record_function.__subclasses__()):
            if issubclass(type(each), record_function) and getattr(each, "record", None) is not None:
                _torch.profiler.end_record_function(each.record)


def gpu_of(model: nn.Module) -> int | None:
    """Offloaded weights are on the CPU while a GPU does the work."""
    for parameter in model.parameters():
        if parameter.is_cuda:
            return parameter.get_device()
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def wait_for(gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.synchronize(gpu)


class Recorded(NamedTuple):
    trace: Path  # as the profiler wrote it
    counters: counters.Sampled
    steps: list[int]
    unfinished_step: int | None
    seconds: float
    has_cut_stacks: bool
    sparsity: dict[str, Any]


class Recording:
    """Making one does the slow preparations. It starts with its first step, and must be closed."""

    def __init__(
        self,
        stem: Path,
        gpu: int | None,
        annotations: ModuleAnnotations,
        request: counters.Request | None,
        *,
        stacks: bool,
    ) -> None:
        if not is_profiler_free():
            raise RuntimeError("another profiler is running")
        self._stem, self._gpu, self._annotations = stem, gpu, annotations
        self.whole_steps: list[int] = []
        self.is_running = False
        self._open_step: int | None = None
        self._marker = annotation.Range()
        self._sparsity = Sparsity()
        self._is_stopped = False
        self._started = 0.0
        stacks = stacks and sys.getprofile() is None  # recording them would replace the script's own Python profiler
        self._has_stacks, self._has_cut_stacks = stacks, False

        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * torch.cuda.is_available()]
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True, with_stack=stacks)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on schedules, of which this has none
            self._profiler.prepare_trace()
        if gpu is not None:
            cupti.note_attached()
            torch.zeros(1, device=f"cuda:{gpu}")  # CUPTI sets up its buffers at the first launch
        self.sampler = counters.Sampler(gpu, request)

    def begin_step(self, number: int) -> None:
        if not self.is_running:
            _end_open_ranges()
            wait_for(self._gpu)
            self._annotations.install(self._sparsity.note_call)
            self._profiler.start_trace()
            self.is_running = True
            _running.append(self)
            _torch.dynamo.callbacks.register_start_callback(self._cut_stacks)
            self.sampler.start()
            self._started = time.perf_counter()
        self._open_step = number
        self._marker.switch(f"ProfilerStep#{number}")

    def end_step(self) -> None:
        self._marker.switch(None)
        assert self._open_step is not None
        self.whole_steps.append(self._open_step)
        self._open_step = None

    def stop(self) -> Recorded:
        self._marker.switch(None)
        wait_for(self._gpu)
        seconds = time.perf_counter() - self._started
        sampled = self.sampler.finish(self._stem.with_suffix(".csv"))
        self._stop_profiler()
        trace = self._stem.with_suffix(".json")
        self._profiler.export_chrome_trace(str(trace))
        sparsity = self._sparsity.read()
        return Recorded(trace, sampled, self.whole_steps, self._open_step, seconds, self._has_cut_stacks, sparsity)

    def _cut_stacks(self, *_arguments: object) -> None:
        """A compiler is starting, and its calls would take gigabytes. Their recording cannot be resumed."""
        if self._has_stacks:
            self._has_cut_stacks = True
            sys.setprofile(None)

    def _stop_profiler(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        if self.is_running:
            _running.remove(self)
            with contextlib.suppress(ValueError):  # torch.compiler.reset() has removed it
                _torch.dynamo.callbacks.remove_start_callback(self._cut_stacks)
        else:
            self._profiler.start_trace()  # the only way out of a prepared profiler
        try:
            self._profiler.stop_trace()
        finally:
            # After a device-side assertion PyTorch fails before it stops, and a running profiler aborts Python's exit.
            if _torch.profiler.is_attached():
                _torch.profiler.detach()
                _torch.profiler.announce_stop()
            _end_open_ranges()

    def _free_events(self) -> None:
        """The profiler refers to itself, so they would wait for a full garbage collection, which may never come."""
        self._profiler.profiler = None
        host_memory.give_back_free_pages()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            # Last to first, and each whatever befalls the others. The sampler has to outlast the profiler.
            stack.callback(self._free_events)
            stack.callback(self._sparsity.clear)
            stack.callback(self.sampler.close)
            stack.callback(self._stop_profiler)
            stack.callback(self._annotations.remove)
            self._marker.switch(None)
