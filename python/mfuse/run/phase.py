"""A stretch of steps, before fusing or after: some warm up, some are timed without a profiler, and two are recorded."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mfuse._runtime import exception_origin
from mfuse._runtime.annotation import in_backward
from mfuse.profiling import counters, files
from mfuse.profiling.modules import ModuleAnnotations, OnResult
from mfuse.profiling.recording import Recording, gpu_of
from mfuse.run.peak_memory import PeakMemory
from mfuse.run.recomputation import Estimate, Recomputations, watch_checkpoints
from mfuse.run.sample import Sampler
from mfuse.run.steps import Timing, TrainingStep, memory_figures

_RECORDED = 2
_MAX_ATTEMPTS = 4
# A recording grows with the model's calls. Beyond these many in a step, it gives up:
_CALLS_FOR_TWO_STEPS = 4
_CALLS_FOR_STACKS = 16
_CALLS_FOR_A_STAND_IN = 8
_NO_COUNTERS_YET = "they are not sampled in so early a step"


class Plan(NamedTuple):
    """Steps are counted as they end, so the first one's number is 1."""

    start: int  # the phase begins when this step has ended
    warmup: int
    timed: int
    has_stand_in: bool  # records its first step too, for a script that ends early
    may_overrun: bool  # to replace a recording that was spoilt; ranks that must switch together cannot
    has_counters: bool
    measures_memory: bool
    keeps_a_sample: bool  # in the step between timing and recording

    @property
    def timing_end(self) -> int:
        return self.start + self.warmup + self.timed

    @property
    def end(self) -> int:
        """The step between timing and recording lets ranks catch up whose profilers took longer to prepare."""
        return self.timing_end + 1 + _RECORDED


class Phase:
    """`interrupt` is to call `make_way`, for a step that has more in it than the others."""

    def __init__(
        self, model: torch.nn.Module, plan: Plan, folder: Path, rank: int | None, interrupt: Callable[[str], None]
    ) -> None:
        self.plan, self._interrupt = plan, interrupt
        # The path of the module that a training pass calls first. A LightningModule, for one, is not called itself.
        self.entry: str | None = None
        self.timing: Timing | None = None
        self.trace: Path | None = None
        self.notes: list[str] = []
        self._model, self._folder, self._rank = model, folder, rank
        self._gpu = gpu_of(model)
        self._annotations = ModuleAnnotations(model, on_call=self._on_call)
        self._is_watching = False
        self._step = TrainingStep(None)
        self._timed: list[TrainingStep] = []
        self._memory: dict[str, int | None] = {}
        self._peak: PeakMemory | None = None
        self.sampler: Sampler | None = None
        self._is_sampling = False
        self._recomputations: Recomputations | None = None
        self.without_checkpointing: Estimate | None = None

        self._recording: Recording | None = None
        self._scratch = contextlib.ExitStack()
        self._recorded: list[TrainingStep] = []
        self._prepare_after, self._attempts = plan.timing_end, 1
        self._has_main_trace = self._has_compiled = False
        self._obstacle = ""  # why there is none

    @property
    def has_profiler(self) -> bool:
        return self._recording is not None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and self._recording.is_running

    def begin_step(self, ended: int, *, script_is_profiling: bool) -> None:
        if script_is_profiling:
            self._obstacle = self._obstacle or "the script's own profiler was in the way"
        else:
            with self._recorder_guard():
                self._steer_recording(ended)
            if not self._is_watching:
                self._watch(self.entry)
        if self._is_timed(ended + 1) and self._gpu is not None and self.plan.measures_memory:
            self._peak = self._peak or PeakMemory(self._gpu)
        if ended == self.plan.timing_end and self.plan.keeps_a_sample:
            self.sampler, self._is_sampling = Sampler(self._model), True
        if ended == self.plan.timing_end:
            self._recomputations = watch_checkpoints(self._model, self._gpu)
        self._step = TrainingStep(self._gpu)
        self._step.is_disturbed = script_is_profiling

    def end_step(self, number: int) -> bool:
        """Whether the phase is over."""
        self._step.end()
        self._stop_sampling()
        if (watched := self._stop_watching_checkpoints()) is not None and self.timing is not None:
            self.without_checkpointing = watched.estimate(self._step, self.timing, self._memory.get("peak_bytes"))
        if self._is_timed(number):
            self._timed.append(self._step)
        if number == self.plan.timing_end:
            self.timing = Timing(self._timed)
            if self._gpu is not None and self.plan.measures_memory:
                self._memory |= memory_figures(self._model, self._gpu)
            self._stop_measuring_memory()
        if self._recording is not None and self._recording.is_running:
            self._recording.end_step()
            self._recorded.append(self._step)
            if self.timing is None or len(self._recorded) == _RECORDED or self._calls() > _CALLS_FOR_TWO_STEPS:
                self._stop_recording()
        is_spoilt = number > self._prepare_after and self._recording is None and not self._has_main_trace
        if is_spoilt and self.plan.may_overrun and self._attempts < _MAX_ATTEMPTS:
            # The gaps differ, so that they cannot all fall in with the period of an evaluation.
            self._prepare_after, self._attempts = number + self._attempts, self._attempts + 1
        is_pending = self._recording is not None or number <= self._prepare_after
        return number >= self.plan.end and not is_pending

    def make_way(self, what: str) -> None:
        """Leaves the profiler and the model to the script, until the next step."""
        self._step.is_disturbed = True
        self._obstacle = f"{what} was in the way"
        self._stop_watching_checkpoints()
        self._stop_recording()
        self._unwatch()

    def close(self) -> None:
        self._stop_watching_checkpoints()
        self._stop_recording()
        self._unwatch()
        self._stop_sampling()
        with contextlib.suppress(RuntimeError):  # the GPU has failed
            self._stop_measuring_memory()
        if self.timing is None and self._timed:
            self.timing = Timing(self._timed)
        self.notes = []
        if self._obstacle and not self._has_main_trace:
            advice = "" if self._attempts > _MAX_ATTEMPTS else " Another --warmup moves the recording."
            steps = "The steps" if self.plan.start == 1 else "The fused steps"
            self.notes.append(f"{steps} were not recorded: {self._obstacle}.{advice}")
        if self._has_compiled:
            self.notes.append("A compiler ran in the recorded steps, and lengthened them. Try a larger --warmup.")
        if self.timing is not None and self.timing.is_disturbed:
            self.notes.append("The script's own profiler ran in the timed steps, and may have lengthened them.")

    def figures(self, input_size: float = 0) -> dict[str, Any]:
        """`input_size` is the one to give the time for, if not this phase's own."""
        figures: dict[str, Any] = {"trace": self.trace and f"{self._folder.name}/{self.trace.name}", **self._memory}
        figures["is_stand_in"] = self.trace is not None and not self._has_main_trace
        figures["without_checkpointing"] = self.without_checkpointing and self.without_checkpointing._asdict()
        if self.timing is not None:
            largest = max(self.timing.steps, key=lambda step: step.input_size)
            figures["step_us"] = self.timing.seconds_at(input_size) * 1e6
            figures["sizes_vary"] = self.timing.sizes_vary
            figures["batch"] = largest.input_shape[0] if largest.input_shape else None
        return figures

    def _is_timed(self, number: int) -> bool:
        return self.plan.start + self.plan.warmup < number <= self.plan.timing_end

    def _calls(self) -> int:
        step = self._step if self.timing is None else self.timing.usual
        return step.passes + step.evaluations

    def _watch(self, only: str | None) -> None:
        self._unwatch()
        self._annotations.only = only
        self._annotations.install()
        self._is_watching = True

    def _unwatch(self) -> None:
        self._annotations.remove()
        self._is_watching = False

    def _stop_measuring_memory(self) -> None:
        peak, self._peak = self._peak, None
        if peak is not None:
            self._memory["peak_bytes"] = peak.stop()

    def _stop_watching_checkpoints(self) -> Recomputations | None:
        watched, self._recomputations = self._recomputations, None
        if watched is not None:
            watched.stop()
        return watched

    def _stop_sampling(self) -> None:
        if self.sampler is not None:
            self.sampler.close()
        self._is_sampling = False

    def _on_call(self, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OnResult:
        if in_backward():
            return None
        self._count_call(path, args, kwargs)
        module = self._annotations.module_at(path) if self._is_sampling else None
        return None if self.sampler is None or module is None else self.sampler.on_call(module, args, kwargs)

    def _count_call(self, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.entry not in (None, path):
            return
        if self.entry is None:
            if not torch.is_grad_enabled() and path:
                return
            self.entry = path
        self._step.note_call(args, kwargs)
        if self.is_recording:
            usual = self.timing and self.timing.usual
            if self._step.outgrows(usual) if usual else self._calls() > _CALLS_FOR_A_STAND_IN:
                self._interrupt("an evaluation or a skipped step")

    def _steer_recording(self, ended: int) -> None:
        is_stand_in = ended == self.plan.start and self.plan.has_stand_in
        if is_stand_in or ended == self._prepare_after:
            self._prepare()
            # The annotations learn in this step which modules run outside compiled code.
            self._watch(None)
        if self._recording is not None and (is_stand_in or ended > self._prepare_after):
            if not self._recording.is_running:
                self._unwatch()
                self._annotations.only = None
            self._recording.begin_step(ended)
            self._is_watching = True

    def _prepare(self) -> None:
        request = None
        if self.timing is not None and self.plan.has_counters:
            steps = _RECORDED if self._calls() <= _CALLS_FOR_TWO_STEPS else 1
            request = counters.Request((), self.timing.seconds * steps)
        scratch = Path(self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="mfuse-")))
        # A compiler may still run in an early step, and its calls would fill the memory.
        stacks = self.timing is not None and self._calls() <= _CALLS_FOR_STACKS
        self._recording, self._recorded = (
            Recording(scratch / "steps", self._gpu, self._annotations, request, stacks=stacks),
            [],
        )

    def _stop_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        self._is_watching = False
        with self._recorder_guard(), self._scratch:
            with contextlib.closing(recording):
                if not recording.whole_steps:
                    return
                recorded = recording.stop()
            if recorded.has_cut_stacks:
                self._has_compiled = True
            step_s = None
            if self.timing is None:
                recorded = recorded._replace(counters=counters.Sampled(None, 0, _NO_COUNTERS_YET))
            elif not self.plan.has_counters:
                recorded = recorded._replace(counters=counters.Sampled(None, 0, "--no-counters was given"))
            if self.timing is not None and not self.timing.is_disturbed:
                step_s = self.timing.seconds_at(statistics.fmean(step.input_size for step in self._recorded))
            stand_in, self.trace = self.trace, files.publish(recorded, self._folder, self._rank, step_s)
            self._has_main_trace = self.timing is not None
            if stand_in is not None:
                stand_in.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _recorder_guard(self) -> Iterator[None]:
        """A failure costs the recording only. The steps are still counted, so that this rank stays with the others."""
        try:
            yield
        except Exception as error:
            self._stop_recording()
            self._scratch.close()
            if exception_origin.is_from_a_signal(error):
                raise
            self._obstacle, self._attempts = exception_origin.headline(error), _MAX_ATTEMPTS + 1
