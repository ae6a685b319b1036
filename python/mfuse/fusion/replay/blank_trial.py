"""The trial graph of a program that was never recorded, made when a second derivative first asks for it.

Such a graph holds shapes and no values. So the forward pass runs once on zeros, with no kernel launched and each
decision as the tape has it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.fusion.checkpointing import reentrant
from mfuse.fusion.checkpointing.recompute_state import RecomputeState
from mfuse.fusion.replay.runs import span_of
from mfuse.fusion.replay.symbols import Sizes
from mfuse.fusion.replay.tape import ALLOCATIONS, Recorder, Tape, View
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
        self._buffers = tape.memory.buffers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # No kernel will fill it, and ATen may take it for indexes.
        return result.zero_() if func.overloadpacket in ALLOCATIONS else result

    def looked_up(self, sources: Sequence[Any], fetch: Callable[[Sequence[Any]], Tensor]) -> Tensor:
        return super().looked_up(sources, lambda _: _zeros(self._buffers[len(self.buffers)], self.device))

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
        tape: Tape = self._sizes.value_of(self._tape._replace(entries=[], backwards={}))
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
