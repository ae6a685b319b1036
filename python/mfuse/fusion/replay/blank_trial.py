"""The trial graph of a program that was never recorded, made when a second derivative first asks for it.

Such a graph holds shapes and no values. So the forward pass runs once on zeros, with each decision as the tape has it.
Zeros may fail an assertion or give an index of -1, which on a GPU would end the process. So in place of the results
of kernels, compiled code and ATen's ops, it gets zeros in the tape's layouts.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.annotation import Label
from mfuse.fusion.checkpointing import reentrant
from mfuse.fusion.checkpointing.recompute_state import RecomputeState
from mfuse.fusion.replay.casts import may_be_merged
from mfuse.fusion.replay.runs import span_of
from mfuse.fusion.replay.symbols import Sizes
from mfuse.fusion.replay.tape import ALLOCATIONS, Call, Opaque, Recorder, Tape, View
from mfuse.fusion.replay.trial_graph import TrialGraph
from mfuse.fusion.replay.trials import trial


def _zeros(view: View, device: torch.device) -> Tensor:
    with _torch.modes.without_dispatch_modes():
        memory = torch.zeros(span_of(view.size, view.stride), dtype=view.dtype, device=device)
        return memory.as_strided(view.size, view.stride).detach()


class _BlankRecorder(Recorder):
    runs_kernels = False

    def __init__(self, tape: Tape, stand_ins: Sequence[Any]) -> None:
        super().__init__(stand_ins, stand_ins, tape.memory.device, times_gemms=False)
        self._outcomes = (decision.outcome for decision in tape.decisions)
        self._opaque = (entry for entry in tape.entries if isinstance(entry, Opaque))
        calls = (entry for entry in tape.entries if isinstance(entry, Call))
        self._calls = collections.deque(call for call in calls if not may_be_merged(call.function))

    def _result_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._calls or self._calls[0].function is not func:
            result = func(*args, **kwargs)
            return result.zero_() if func.overloadpacket in ALLOCATIONS else result  # no kernel will fill it
        call = self._calls.popleft()
        devices = {each.device for each in _torch.pytree.leaves(args) if isinstance(each, Tensor)}
        if not _torch.aten.schema(func).returns:
            return None
        # A tape does not know the devices of the other ops' results.
        if not call.is_single or self.device not in devices or kwargs.get("device") not in (None, self.device):
            return func(*args, **kwargs)
        return kwargs.get("out", args[0]) if call.results[0] is None else _zeros(call.results[0], self.device)

    def ran(self, function: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], label: Label) -> Any:
        views = next(self._opaque).results
        blanks = [_zeros(view, self.device) for view in views if view is not None]
        return super().ran((lambda _: blanks) if len(blanks) == len(views) else function, arguments, label)

    def looked_up(self, sources: Sequence[Any], fetch: Callable[[Sequence[Any]], Tensor]) -> Tensor:
        (view,) = next(self._opaque).results
        assert view is not None
        return super().looked_up(sources, lambda _: _zeros(view, self.device))

    def decided(self, sources: Sequence[Any], decide: Callable[[Sequence[Any]], Any]) -> Any:
        return next(self._outcomes)


class BlankTrial:
    def __init__(self, graph: Callable[..., Any], tape: Tape, sizes: Sizes, inputs: Sequence[Any]) -> None:
        """Call it in the forward pass, whose settings it keeps."""
        self._graph, self._tape, self._sizes = graph, tape, sizes
        self._numbers = [None if isinstance(each, Tensor) else each for each in inputs]
        self._state, self._is_reentrant = RecomputeState(tape.memory.device), reentrant.in_either_pass()

    def run(self) -> TrialGraph:
        return self._state.run_apart(self._run)

    def _run(self) -> TrialGraph:
        tape: Tape = self._sizes.value_of(self._tape._replace(backwards={}))
        device, trial_graph = tape.memory.device, TrialGraph()
        stand_ins = [
            number if view is None else _zeros(view, device).requires_grad_(learns)
            for view, number, learns in zip(tape.inputs, self._numbers, tape.wants_gradient, strict=True)
        ]
        recorder = _BlankRecorder(tape, stand_ins)
        recorder.take_inputs()
        with (
            reentrant.answer_held(self._is_reentrant),
            trial(device, uses_cpu=False),
            recorder,
            trial_graph.collecting(recorder),
        ):
            outs = self._graph(*stand_ins)
        assert trial_graph.saved_views == tape.saved, "a tape differs from what its family made of it"
        trial_graph.forget_saved(outs)
        trial_graph.forget_inputs(stand_ins)
        return trial_graph
