"""Makes a checkpoint's recomputation run the very graph that its first pass ran.

Dynamo tries its newest graph first, so one for any length takes over from an older one for a single length. The two
compute the same, but may save other tensors, which a non-reentrant checkpoint would hand to the wrong backward pass.
So a graph that could take over while a recomputation is pending goes into another set of graphs. A layer stays with its
set until that happens, so layers that differ do not keep driving each other out.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from mfuse import _torch
from mfuse._torch.checkpoint import Pass, checkpoint_of, pass_under
from mfuse.fusion.recaptures import History, kind_of_call

Entry = Callable[..., Any]  # a function with graphs of its own


def _key(arguments: Sequence[Any]) -> tuple[Hashable, Hashable]:
    shapes = tuple([each.shape for each in arguments if isinstance(each, Tensor) and not each.is_nested])
    return kind_of_call(arguments), shapes


class GraphSets:
    """A layer is known by its history."""

    def __init__(self, new_entry: Callable[[], Entry]) -> None:
        self._new_entry, self._newest = new_entry, new_entry()
        self._entries: weakref.WeakKeyDictionary[History, Entry] = weakref.WeakKeyDictionary()
        self._pending: weakref.WeakKeyDictionary[Any, dict[tuple[History, Hashable, Hashable], Entry]]
        self._pending = weakref.WeakKeyDictionary()  # by checkpoint

    def entry_for(self, layer: History, arguments: Sequence[Any]) -> Entry:
        entry = self._entries.setdefault(layer, self._newest)
        hooks = _torch.autograd.top_saved_tensors_hooks(True)
        current = hooks and pass_under(hooks[0])
        if current is Pass.RECOMPUTED:
            return self._pending.get(checkpoint_of(hooks[0]), {}).get((layer, *_key(arguments)), entry)
        if current is Pass.CHECKPOINTED:
            self._pending.setdefault(checkpoint_of(hooks[0]), {})[(layer, *_key(arguments))] = entry
        return entry

    def make_room(self, layer: History, arguments: Sequence[Any]) -> bool:
        """Moves the layer to another set if a graph for these arguments needs that, and says whether it did."""
        kind, shapes = _key(arguments)
        calls = [call for each in self._pending.values() for call in each.items()]
        taken = [entry for (_, its_kind, its_shapes), entry in calls if its_kind == kind and its_shapes != shapes]
        if self._entries[layer] not in taken:
            return False
        # The newest set may have the graph already. If not, the layer will be back.
        if self._entries[layer] is self._newest:
            self._newest = self._new_entry()
        self._entries[layer] = self._newest
        return True
