"""Which shapes of a graph have programs. Recording costs as much as many runs op by op, so few are recorded."""

import collections
import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

from mfuse.fusion.replay.program import Program

FIRST_SHAPES = 4  # are recorded at once
CALLS_TO_EARN_A_TAPE = 128
_PATIENCE_WITH_A_FAMILY = 8  # times as many calls, where a tape of its own would only add the timing of its GEMMs
_MAX_SHAPES = 64
_MAX_COUNTED = 4096


@dataclasses.dataclass
class Variants:
    """The programs for one set of shapes, which differ in their decisions."""

    is_frequent: bool  # then they are recorded, and their GEMMs timed
    programs: list[Program] = dataclasses.field(default_factory=list)
    calls: int = 0


class ProgramCache:
    def __init__(self) -> None:
        self._variants: collections.OrderedDict[Hashable, Variants] = collections.OrderedDict()
        self._calls: collections.Counter[Hashable] = collections.Counter()
        # By the pack hook of a checkpoint, which lives until its backward pass.
        self._pinned: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()

    def pin(self, shapes: Hashable, pack_hook: Any) -> None:
        """These shapes neither gain nor lose a tape before the checkpoint has recomputed them in the same way."""
        self._pinned.setdefault(pack_hook, set()).add(shapes)

    def is_pinned(self, shapes: Hashable) -> bool:
        return any(shapes in pinned for pinned in self._pinned.values())

    def admit(self, shapes: Hashable, *, is_frequent: bool) -> Variants:
        if len(self._variants) >= _MAX_SHAPES and shapes not in self._variants:
            self._variants.pop(next((old for old in self._variants if not self.is_pinned(old)), None), None)
        self._calls.pop(shapes, None)
        self._variants[shapes] = Variants(is_frequent)
        return self._variants[shapes]

    def variants_for(self, shapes: Hashable, is_recomputed: bool) -> Variants | None:
        """To which the caller adds programs. None for shapes that are rare, and that it has not admitted."""
        variants = self._variants.get(shapes)
        if variants is not None:
            self._variants.move_to_end(shapes)
            if variants.is_frequent:
                return variants
            variants.calls += 1
            has_earned = variants.calls >= CALLS_TO_EARN_A_TAPE * _PATIENCE_WITH_A_FAMILY and not self.is_pinned(shapes)
            return self.admit(shapes, is_frequent=True) if has_earned else variants
        # Then the first pass ran on the graph for one fixed shape that this one has since replaced, and had a tape.
        follows_another_graph = is_recomputed and not self.is_pinned(shapes)
        if len(self._variants) >= FIRST_SHAPES and not follows_another_graph:
            if len(self._calls) == _MAX_COUNTED:
                self._calls.clear()
            self._calls[shapes] += 1
            if self._calls[shapes] < CALLS_TO_EARN_A_TAPE or self.is_pinned(shapes):
                return None
        return self.admit(shapes, is_frequent=True)
