"""Tells the passes of a non-reentrant checkpoint by its saved-tensor hooks, and makes the second follow the first."""

import contextlib
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

from torch import Tensor

from mfuse import _torch
from mfuse._torch.checkpoint import Pass, checkpoint_of, pass_under
from mfuse.fusion.capture.recompiles import kind_of_call
from mfuse.fusion.checkpointing.layouts import Layout, layout_of

_affirmed: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()  # by checkpoint
_graphs: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[set[object], set[Layout]]]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def hooks_put_aside() -> Iterator[list[Any]]:
    """Nothing that is saved in here counts as a checkpoint's. Gives the pack hooks, innermost first."""
    suspended = []
    while hooks := _torch.autograd.top_saved_tensors_hooks(True):
        suspended.append(hooks)
        _torch.autograd.pop_saved_tensors_hooks()
    try:
        yield [pack for pack, _ in suspended]
    finally:
        for hooks in reversed(suspended):
            _torch.autograd.push_saved_tensors_hooks(*hooks)


def as_in_first_pass(question: Hashable, answer: bool) -> bool:
    """`answer`, except that a recomputation gets the answer that its first pass got, and so saves the same tensors."""
    if not answer and not _affirmed:
        return False
    starting = []
    with hooks_put_aside() as pack_hooks:
        for hook in pack_hooks:
            if pass_under(hook) is Pass.RECOMPUTED:
                answer = question in _affirmed.get(checkpoint_of(hook), ())
                break
            if pass_under(hook) is Pass.CHECKPOINTED:
                starting.append(checkpoint_of(hook))
    for checkpoint in starting if answer else ():
        _affirmed.setdefault(checkpoint, set()).add(question)
    return answer


class Graphs:
    """The graphs that one call of a module runs.

    Dynamo tries its newest graph first, so one for any length takes over from an older one for a single length. The two
    compute the same, but may save other tensors. So a recomputation takes only those that its first pass took.
    """

    def __init__(self, taken: set[object] | None, *, is_closed: bool, layout: Layout | None = None) -> None:
        self._taken, self._is_closed = taken, is_closed
        self.owed: Collection[Any] = taken if is_closed and taken else ()  # to a recomputation
        self.layout = layout  # that the arguments need for those, if they have another

    def add(self, graph: object) -> None:
        if self._taken is not None:
            self._taken.add(graph)

    def take(self, graph: object) -> bool:
        """Whether the call may run this graph, whose guards have passed."""
        if self._is_closed:
            return graph in (self._taken or ())
        self.add(graph)
        return True


ANY_GRAPHS, NO_GRAPHS = Graphs(None, is_closed=False), Graphs(None, is_closed=True)


def graphs_of_call(layer: Hashable, arguments: Sequence[Any]) -> Graphs:
    hooks = _torch.autograd.top_saved_tensors_hooks(True)
    current = hooks and pass_under(hooks[0])
    if not current:
        return ANY_GRAPHS
    shapes = [each.shape for each in arguments if isinstance(each, Tensor) and not each.is_nested]
    calls, key = _graphs.setdefault(checkpoint_of(hooks[0]), {}), (layer, kind_of_call(arguments), *shapes)
    if current is Pass.CHECKPOINTED:
        taken, layouts = calls.setdefault(key, (set(), set()))
        layouts.add(layout_of(arguments))
        return Graphs(taken, is_closed=False)
    if key not in calls:
        return ANY_GRAPHS
    taken, layouts = calls[key]
    has_changed = taken and len(layouts) == 1 and layout_of(arguments) not in layouts
    return Graphs(taken, is_closed=True, layout=next(iter(layouts)) if has_changed else None)


def has_run_graphs() -> bool:
    """Whether the checkpoint that is being recomputed ran any in its first pass."""
    with hooks_put_aside() as pack_hooks:
        return any(pass_under(hook) is Pass.RECOMPUTED and checkpoint_of(hook) in _graphs for hook in pack_hooks)
