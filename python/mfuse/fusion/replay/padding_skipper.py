"""Moves a checkpointed block's recomputation into its backward pass, which knows the live rows.

The block saves one empty tensor. In the checkpoint's recomputation, the block's inputs are hung on that tensor, and
PyTorch stops there, as all is saved.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse._torch.checkpoint import Pass
from mfuse.fusion.checkpointing import reentrant
from mfuse.fusion.checkpointing.non_reentrant import as_in_first_pass
from mfuse.fusion.checkpointing.recompute_state import RecomputeState, can_be_kept
from mfuse.fusion.padding.live_rows import LiveRows, Packing
from mfuse.fusion.padding.packed_graph import PackedGraph
from mfuse.fusion.replay.program import Program, as_recorded
from mfuse.fusion.replay.saved_copies import real_copy
from mfuse.fusion.replay.tape import Call, View, is_random
from mfuse.ops._autograd import edge_of, gradients_by_rerun, kernels_can_take, with_edge
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks

_INPUTS = "_mfuse_inputs"
_MAX_LOOKS = 3  # in one backward pass: one for each kind of mask, or for a gradient that something has added to
_MAX_PAUSE = 64  # backward passes without a look, after those that found too little padding


@dataclasses.dataclass
class _Shapes:
    """What goes with one program for all rows."""

    state: RecomputeState
    packed: tuple[int, Program | None] = (0, None)  # the latest number of packed rows, and its program


class _Call(NamedTuple):
    owner: "PaddingSkipper"
    program: Program
    shapes: _Shapes
    token: Tensor
    is_recomputed: bool


class _Looks:
    """Rations the waits for the GPU."""

    def __init__(self) -> None:
        self._task, self._left, self._pause, self._paused_for = -1, 0, 0, 0

    def may_look(self) -> bool:
        if (task := _torch.autograd.graph_task_id()) != self._task:
            self._task, self._paused_for = task, self._paused_for + 1
            self._left = _MAX_LOOKS if self._paused_for > self._pause else 0
        self._left -= 1
        return self._left >= 0

    def note(self, has_gained: bool) -> None:
        if self._paused_for:
            self._pause, self._paused_for = 0 if has_gained else min(2 * self._pause + 1, _MAX_PAUSE), 0


def _draws(program: Program) -> bool:
    """SDPA's kernels count as random also without dropout. With it, they are among the `dropout_ops`."""
    names = (entry.function.__name__ for entry in program.tape.entries if isinstance(entry, Call) and is_random(entry))
    return bool(program.dropout_ops) or any(not name.startswith(_torch.aten.SDPA_PREFIX) for name in names)


def _copied(tensor: Tensor) -> Tensor:
    """A packed program may be recorded on it, and gives gradients only where they are required."""
    return real_copy(tensor.detach()).requires_grad_(tensor.requires_grad) if type(tensor) is Tensor else tensor


def _laid_out(given: Any, view: View | None) -> Any:
    if view is None or given.stride() == view.stride:
        return given
    return as_recorded(given.detach(), view).requires_grad_(given.requires_grad)


class PaddingSkipper:
    def __init__(
        self, graph: Callable[..., Any], packed: PackedGraph, program_for: Callable[[Sequence[Any]], Program | str]
    ) -> None:
        """`program_for` is for the packed graph."""
        self.graph, self._packed, self._program_for, self._looks = graph, packed, program_for, _Looks()
        self._shapes: weakref.WeakKeyDictionary[Program, _Shapes | None] = weakref.WeakKeyDictionary()
        self._is_last_to_save = True

    def _shapes_of(self, program: Program, device: torch.device) -> _Shapes | None:
        """None if the packed graph could not stand in for it: a dropout mask depends on where its row is."""
        if program not in self._shapes:
            is_plain = program.learning == (0,) and not (program.stale_checks or _draws(program))
            self._shapes[program] = _Shapes(RecomputeState(device)) if is_plain else None
        return self._shapes[program]

    def run(self, program: Program, inputs: Sequence[Any], current: Pass) -> tuple[Tensor, ...] | None:
        """Under a checkpoint. None if the program is to run as usual."""
        device = inputs[self._packed.hidden].device
        may_defer = self._is_last_to_save and can_be_kept(device) and not _torch.checkpoint.watchers
        may_defer = may_defer and not inputs[self._packed.mask].is_inference()  # it would have no version
        question = this_thread.scope, self._packed.site  # another graph may recompute what this one has computed
        if not as_in_first_pass(question, may_defer) or (shapes := self._shapes_of(program, device)) is None:
            return None
        token, is_recomputed = torch.empty(0, device=device), current is Pass.RECOMPUTED
        if is_recomputed:
            kept = [each for each in inputs if isinstance(each, Tensor)]
            setattr(token.untyped_storage(), _INPUTS, (program, kept))
        outs: tuple[Tensor, ...] = _apply(_Call(self, program, shapes, token, is_recomputed), *inputs)
        if is_recomputed:  # PyTorch has not stopped, so the code that follows needs the result, and may write
            self._is_last_to_save = False
            kept[:] = map(_copied, kept)
            with torch.no_grad():
                outs[0].copy_(program.results(inputs)[0])
        return outs

    def _packed_program(self, shapes: _Shapes, inputs: Sequence[Any], packing: Packing) -> Program | None:
        if shapes.packed[0] != (rows := packing.places.shape[1]):
            with shapes.state.restored(), reentrant.answer_held(False):
                found = self._program_for([*inputs, *packing])
            shapes.packed = rows, None if isinstance(found, str) else found
        return shapes.packed[1]

    def gradients(self, ctx: Any, inputs: list[Any], grad: Tensor) -> Sequence[Tensor | None]:
        program, mask, rows, packing = ctx.program, inputs[self._packed.mask], LiveRows.of(grad), None
        if rows is not None and rows.hold_under(mask):
            self._looks.note((packing := rows.packing) is not None)
        else:
            rows = LiveRows.found(grad, mask) if self._looks.may_look() else None
        if packing is not None and (packed := self._packed_program(ctx.shapes, inputs, packing)):
            program, inputs = packed, [*inputs, *packing]
        grads: Sequence[Tensor | None] = program.recomputed_gradients(inputs, grad, ctx.block)[: len(ctx.edges)]
        if rows is not None and (handed_on := grads[self._packed.hidden]) is not None:
            rows.mark(handed_on)
        return grads


@splittable
class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.owner, ctx.program, ctx.shapes, token, is_recomputed = call
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        ctx.edges = [edge_of(each) if isinstance(each, Tensor) else None for each in inputs]
        ctx.numbers = [(at, each) for at, each in enumerate(inputs) if not isinstance(each, Tensor)]
        ctx.block = None if this_thread.scope is None else this_thread.scope.profiled_path
        if is_recomputed:
            (out,) = call.program.outs
            return (torch.empty(out.size, dtype=out.dtype, device=token.device),)
        return call.program.results(inputs, ctx.block)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        recomputing, kept = getattr(ctx.saved_tensors[0].untyped_storage(), _INPUTS)
        ctx.maybe_clear_saved_tensors()
        inputs = list(kept)
        for at, number in ctx.numbers:
            inputs.insert(at, number)
        if recomputing is not ctx.program:
            inputs = list(map(_laid_out, inputs, ctx.program.inputs))
        if kernels_can_take([grad]):
            return skip_unused_hooks(ctx, (None, *ctx.owner.gradients(ctx, inputs, grad)))
        return skip_unused_hooks(ctx, (None, *_by_rerun(ctx, inputs, grad)))


def _by_rerun(ctx: Any, inputs: list[Any], grad: Tensor) -> Sequence[Tensor | None]:
    """For a second derivative, a batched gradient and their like."""

    def rerun(*given: Any) -> Sequence[Tensor]:
        with reentrant.answer_held(False):
            return ctx.owner.graph(*given)  # type: ignore[no-any-return]

    def apart(*given: Any) -> Sequence[Tensor]:
        return ctx.shapes.state.run_apart(functools.partial(rerun, *given))  # type: ignore[no-any-return]

    pairs = zip(inputs, ctx.edges, strict=True)
    starts = [each if edge is None else with_edge(each.detach(), edge) for each, edge in pairs]
    return gradients_by_rerun(apart, starts, ctx.needs_input_grad[1:], [grad])


# Function.apply only adds support for torch.func, which never reaches a fused forward.
_apply: Any = super(torch.autograd.Function, _Deferred).apply
