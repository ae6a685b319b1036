"""Makes a checkpoint's recomputation run the very graph that its first pass ran.

Dynamo tries its newest graph first, so one for any length takes over from an older one for a single length. The two
compute the same, but may save other tensors, which a non-reentrant checkpoint would hand to the wrong backward pass.
So a graph that could take over while a recomputation is pending goes into a new set of graphs.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from mfuse import _torch
from mfuse._torch.checkpoint import Pass, checkpoint_of, pass_under
from mfuse.fusion.recaptures import kind_of_call

Entry = Callable[..., Any]  # a function with graphs of its own


def _key(arguments: Sequence[Any]) -> tuple[Hashable, Hashable]:
    shapes = tuple([each.shape for each in arguments if type(each) is Tensor and not each.is_nested])
    return kind_of_call(arguments), shapes


class GraphSets:
    def __init__(self, new_entry: Callable[[], Entry]) -> None:
        self._new_entry, self._latest = new_entry, new_entry()
        self._pending: weakref.WeakKeyDictionary[Any, dict[tuple[Hashable, Hashable], Entry]]
        self._pending = weakref.WeakKeyDictionary()  # by checkpoint

    def entry_for(self, arguments: Sequence[Any]) -> Entry:
        hooks = _torch.autograd.top_saved_tensors_hooks(True)
        current = hooks and pass_under(hooks[0])
        if current is Pass.RECOMPUTED:
            return self._pending.get(checkpoint_of(hooks[0]), {}).get(_key(arguments), self._latest)
        if current is Pass.CHECKPOINTED:
            self._pending.setdefault(checkpoint_of(hooks[0]), {})[_key(arguments)] = self._latest
        return self._latest

    def make_room(self, arguments: Sequence[Any]) -> bool:
        """Starts a new set if a graph for these arguments needs one, and says whether it did."""
        kind, shapes = _key(arguments)
        pending = (key for calls in self._pending.values() for key, entry in calls.items() if entry is self._latest)
        if is_needed := any(other_kind == kind and other_shapes != shapes for other_kind, other_shapes in pending):
            self._latest = self._new_entry()
        return is_needed
