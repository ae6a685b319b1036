"""One graph's forward and backward pass for one set of shapes, recorded on a trial run and then replayed."""

import functools
from collections.abc import Callable, Sequence
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse._runtime.context import this_thread
from mfuse._torch.checkpoint import Pass
from mfuse.fusion.checkpointing.layouts import with_strides
from mfuse.fusion.explain.fusion_log import Notes
from mfuse.fusion.replay.arena import arena_for
from mfuse.fusion.replay.codegen import Replay, bound, write_function
from mfuse.fusion.replay.gemms import as_launches, with_weight_grads_first
from mfuse.fusion.replay.recomputation import split_off_tail
from mfuse.fusion.replay.saved_copies import Copy, Writes
from mfuse.fusion.replay.symbols import Sizes
from mfuse.fusion.replay.tape import Backward, Tape, View, buffers_in
from mfuse.fusion.replay.trial_graph import Tensors, TrialGraph
from mfuse.ops._autograd import arrived, edge_of, kernels_can_take
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks


class Program:
    def __init__(self, tape: Tape, make_graph: Callable[[], TrialGraph]) -> None:
        """A tape with symbols gives a template, which runs only through `with_sizes`."""
        self.tape, self._make_graph, self._sizes = tape, make_graph, Sizes()
        self._memory = memory = tape.memory._replace(buffers=list(tape.memory.buffers))
        inputs, entries, self.outs, backwards = tape.inputs, tape.entries, tape.outs, tape.backwards
        self._given = [None if view is None else view.buffer for view in inputs]
        kept = buffers_in((list(backwards.values()), tape.saved)) & buffers_in((inputs, entries))
        self._needed = kept - memory.constants.keys()
        self._arena = arena = None
        if memory.has_kernels:
            passes = [*entries, *(entry for each in backwards.values() for entry in each.entries)]
            handed_out = buffers_in((tape.outs, [each.grads for each in backwards.values()]))
            self._arena = arena = arena_for(memory, as_launches(passes, memory), self._needed - handed_out)
        self.saved = self._holders(self._needed)
        self.saved_views = [tape.copies.get(buffer, memory.buffers[buffer]) for buffer in self.saved]
        self._saves_its_outs = not buffers_in(tape.outs).isdisjoint(self.saved)
        self.forward = write_function(memory, arena, entries, self._given, [*tape.outs, *self.saved_views])
        self.backwards = {
            sources: write_function(
                memory,
                arena,
                with_weight_grads_first(each.entries),
                [*self.saved, *(view.buffer for view in each.out_grads)],
                [None, *each.grads],
            )
            for sources, each in backwards.items()
        }
        self._template: Program | None = None
        self.learning = max(backwards, key=len, default=())
        self.decisions = tape.decisions
        self.notes = Notes()
        self.dropout_ops: list[str] = []
        self.stale_checks: Sequence[Callable[[], bool]] = ()  # see graph/live_backward.py
        self.key = object()  # stands for it where it must not be kept alive
        self.overwritable = [  # by their indexes among the saved tensors
            (self.saved_views.index(view), is_hidden)
            for index, is_hidden in tape.overwritable.items()
            if (view := inputs[index]) in self.saved_views
        ]
        self.saves_an_output = tape.saves_an_output
        self.writes: Writes | None = None  # if set, a replay outside a checkpoint copies the inputs among them

        def reached(backward: Backward) -> set[int]:
            return {index for index, grad in enumerate(backward.grads) if grad is not None}

        used = reached(backwards[self.learning]) if backwards else set()
        self.partial = {sources for sources, each in backwards.items() if reached(each) != used}
        self.wanting = [index for index, is_wanting in enumerate(tape.wants_gradient) if is_wanting]
        self._unused = [index for index in self.wanting if index not in used] if backwards else []
        # What leads to an input in a second derivative: itself, its saved tensor, or else an edge made for that.
        self.saved_at = {i: self.saved_views.index(inputs[i]) for i in used if inputs[i] in self.saved_views}  # type: ignore[arg-type]
        self.parameters = [index for index in used - self.saved_at.keys() if tape.is_parameter[index]]
        self.unsaved = [index for index in used - self.saved_at.keys() if not tape.is_parameter[index]]

    def for_tape(self, tape: Tape) -> "Program":
        """The program of another tape of its family."""
        program = Program(tape, self._make_graph)
        program.notes, program.dropout_ops = self.notes, self.dropout_ops
        program.stale_checks, program.writes = self.stale_checks, self.writes
        return program

    def with_sizes(self, sizes: Sizes, make_graph: Callable[[], TrialGraph]) -> "Program":
        """A template's program for one set of shapes. They share their code."""
        program = shallow_copy(self)
        vars(program).pop("_halves", None)
        program._template, program._sizes, program._make_graph = self, sizes, make_graph
        program.outs, program.saved_views, program.decisions = sizes.value_of(
            (self.outs, self.saved_views, self.decisions)
        )
        program.forward = bound(self.forward, sizes)
        program.backwards = {sources: bound(replay, sizes) for sources, replay in self.backwards.items()}
        return program

    @functools.cached_property
    def graph(self) -> TrialGraph:
        return self._make_graph()

    @property
    def inputs(self) -> list[View | None]:
        return self._sizes.value_of(self.tape.inputs)  # type: ignore[no-any-return]

    def _holders(self, buffers: set[int]) -> list[int]:
        return sorted(buffers if self._arena is None else set(map(self._arena.holder, buffers)))

    def applies_to(self, inputs: Sequence[Any]) -> bool:
        return not self.decisions or all(decide(inputs) is outcome for decide, outcome in self.decisions)

    def _apply(self, replay: Replay, is_checkpointed: bool, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        if self._unused:
            inputs = [each.detach() if index in self._unused else each for index, each in enumerate(inputs)]
        return _apply((self, replay, is_checkpointed), *inputs)  # type: ignore[no-any-return]

    def __call__(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        return self._apply(self.forward, False, inputs)

    def by_trial_graph(
        self, saved: Sequence[Tensor], edges: Sequence[Any], out_grads: Tensors, at: Sequence[Any] | None = None
    ) -> Tensors:
        """`edges` are those of the `parameters`, and then of the `unsaved` inputs."""
        by_input = dict(zip((*self.parameters, *self.unsaved), edges, strict=True))
        by_input |= {index: saved[at] for index, at in self.saved_at.items()}
        buffers = self._memory.constants | dict(zip(self.saved, saved, strict=True))
        if self._arena is not None:
            arena = self._sizes.value_of(self._arena)
            buffers |= arena.parts(buffers.pop(arena.whole.buffer), self._memory)
        return self.graph.gradients(buffers, [by_input.get(index) for index in self.wanting], out_grads, at)

    def gradients_op_by_op(self, saved: Sequence[Tensor], edges: Sequence[Any], out_grads: Tensors) -> Tensors:
        found = dict(zip(self.wanting, self.by_trial_graph(saved, edges, out_grads), strict=True))
        return [found.get(index) for index in range(len(self._given))]

    @functools.cached_property
    def _halves(self) -> tuple[Replay, Replay]:
        """The forward pass, cut where all that is saved exists. The first half returns what the second takes, last."""
        if self._template is not None:
            return bound(self._template._halves[0], self._sizes), bound(self._template._halves[1], self._sizes)
        inputs = {buffer for buffer in self._given if buffer is not None}
        head, tail = split_off_tail(self.tape.entries, inputs, buffers_in(self.saved_views) | self._needed)
        carried = self._holders(
            buffers_in((tail, self.outs)) & (inputs | buffers_in(head)) - self._memory.constants.keys()
        )
        handed_on = [*self.saved_views, *(self._memory.buffers[buffer] for buffer in carried)]
        return (
            write_function(self._memory, self._arena, head, self._given, handed_on),
            write_function(self._memory, self._arena, tail, carried, self.outs),
        )

    def results(self, inputs: Sequence[Any], block: str | None = None) -> tuple[Tensor, ...]:
        """Outside autograd. `block` is the path for a profile."""
        return _run(self.forward, list(inputs), block, is_forward=True)[: len(self.outs)]

    def recomputed_gradients(self, inputs: Sequence[Any], out_grad: Tensor, block: str | None) -> Tensors:
        """Those of the inputs, for a program with one result whose forward pass has kept nothing."""
        given = list(_run(self._halves[0], list(inputs), block, is_forward=True)[: len(self.saved)])
        given.append(out_grad.contiguous())
        return _run(self.backwards[0,], given, block, is_forward=False)[1:]

    def under_checkpoint(self, inputs: Sequence[Any], current: Pass) -> tuple[Tensor, ...]:
        """A recomputation is stopped, by an exception, once it has saved all it needs. So its outputs come last."""
        if current is not Pass.RECOMPUTED or not self.saved or self._saves_its_outs:
            return self._apply(self.forward, True, inputs)
        (head, tail), device = self._halves, self._memory.device
        carried: list[Tensor] = []

        def until_saved(given: list[Any], show: Any) -> tuple[Any, ...]:
            results = head(given, show)
            carried.extend(results[len(self.saved) :])
            blanks = (torch.empty(out.size, dtype=out.dtype, device=device) for out in self.outs)
            return *blanks, *results[: len(self.saved)]

        outs = self._apply(until_saved, True, inputs)
        with torch.no_grad(), _torch.modes.without_autocast():
            for out, values in zip(outs, tail(carried, None), strict=True):
                out.copy_(values)
        return outs


def _run_annotated(replay: Replay, given: list[Any], block: str | None, *, is_forward: bool) -> tuple[Any, ...]:
    backward = annotation.in_backward()
    with annotation.Range() as shown:

        def show(label: annotation.Label) -> None:
            if is_forward and backward and label.flops:  # a checkpoint recomputes it
                label = label._replace(model_flops=0)
            shown.switch(label.name(block, backward))

        return replay(given, show)


def as_recorded(tensor: Tensor, view: View) -> Tensor:
    """A recomputation from inputs that were offloaded may lay its tensors out differently."""
    return with_strides(tensor, view.stride)


def _run(replay: Replay, given: list[Any], block: str | None, *, is_forward: bool) -> tuple[Any, ...]:
    with _torch.modes.without_autocast():
        if _torch.profiler.is_recording():
            return _run_annotated(replay, given, block, is_forward=is_forward)
        return replay(given, None)


def _run_backward(ctx: Any, replay: Replay, given: list[Tensor]) -> tuple[Tensor | None, ...]:
    return _run(replay, given, getattr(ctx, "block", None), is_forward=False)


def _total(shares: Sequence[Tensor | None]) -> Tensor | None:
    present = [share for share in shares if share is not None]
    return functools.reduce(torch.add, present) if present else None


def _set_aside(program: Program, writes: Writes, saved: Sequence[Tensor]) -> tuple[Any, list[tuple[int, Copy]]]:
    """Takes the overwritable inputs out of what is saved. Hooks on saved tensors would cost several times as much."""
    rest: list[Tensor | None] = list(saved)
    copies = []
    _torch.autograd.set_grad_enabled(True)
    try:
        for at, is_hidden in program.overwritable:
            copies.append((at, Copy(writes, is_hidden, saved[at])))
            rest[at] = None
    finally:
        _torch.autograd.set_grad_enabled(False)
    return rest, copies


def _saved_by(ctx: Any) -> list[Tensor]:
    given = list(ctx.saved_tensors)
    if ctx.is_checkpointed:
        return list(map(as_recorded, given, ctx.program.saved_views))
    for at, copy in () if ctx.program.writes is None else ctx.copies:
        given[at] = copy.unpack()
    return given


def is_a_replay(node: Any) -> bool:
    return isinstance(getattr(node, "program", None), Program)


def attention_gradients(node: Any, out_grads: dict[int, Tensor | None], cached: Sequence[int]) -> Tensors:
    """For a replay's node, before it runs: the gradients of what attention has read in place of these results."""
    program = node.program
    at, given = [program.graph.kv_edges[index] for index in cached], map(out_grads.get, range(len(program.outs)))
    return program.by_trial_graph(_saved_by(node), node.edges, list(given), at)  # type: ignore[no-any-return]


@splittable
class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Replay, bool], *inputs: Any) -> tuple[Tensor, ...]:
        program, replay, ctx.is_checkpointed = call
        with _torch.modes.without_autocast():
            if _torch.profiler.is_recording():
                ctx.block = None if this_thread.scope is None else this_thread.scope.profiled_path
                results = _run_annotated(replay, list(inputs), ctx.block, is_forward=True)
            else:
                results = replay(list(inputs), None)
        count, ctx.program = len(program.outs), program
        ctx.edges = [inputs[index] for index in program.parameters]
        for index in program.unsaved:
            ctx.edges.append(edge_of(inputs[index]))
        saved = results[count:]
        if program.writes is not None and not ctx.is_checkpointed:
            saved, ctx.copies = _set_aside(program, program.writes, saved)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if count > len(program.learning):
            ctx.mark_non_differentiable(*(results[index] for index in range(count) if index not in program.learning))
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *out_grads: Any) -> tuple[Tensor | None, ...]:
        program = ctx.program
        sources = tuple([index for index in program.learning if out_grads[index] is not None])
        if not sources:
            return (None,) * len(ctx.needs_input_grad)
        given = _saved_by(ctx)
        ctx.maybe_clear_saved_tensors()
        if not _torch.autograd.keeps_graph():
            ctx.copies = ()
        is_plain = kernels_can_take(out_grads) or kernels_can_take(out_grads := tuple(arrived(out_grads)))
        if not is_plain or (program.stale_checks and any(is_stale() for is_stale in program.stale_checks)):
            return skip_unused_hooks(ctx, (None, *program.gradients_op_by_op(given, ctx.edges, out_grads)))
        if sources in program.backwards:
            given += [out_grads[index].contiguous() for index in sources]
            grads = _run_backward(ctx, program.backwards[sources], given)
            return skip_unused_hooks(ctx, grads) if sources in program.partial else grads
        # Zeros must not stand in for the other outputs' gradients: times an infinite derivative they would be NaN.
        shares = [_run_backward(ctx, program.backwards[i,], [*given, out_grads[i].contiguous()]) for i in sources]
        return skip_unused_hooks(ctx, tuple(map(_total, zip(*shares, strict=True))))


# Function.apply only adds support for torch.func, which never reaches a fused forward.
_apply = super(torch.autograd.Function, _Replay).apply
