"""Tells whether the lengths that were traced speak for all others.

A decision is any step at which a number turns into one of a few cases: a comparison, a quotient, a minimum, the count
of a loop. One whose operands were the same at each length and batch size does not depend on them. Any other must have
gone more than one way, or its other way may lie further on, as those of `length > 4096` and `token % 512` do.
"""

import collections
import dataclasses
import enum
from collections.abc import Hashable

Place = tuple[Hashable, ...]  # in the code, with the calls that lead there
_ITERATIONS = 3  # the first starts from no state, so only the third sees what the second has kept of one


class Kind(enum.Enum):
    CHOICE = enum.auto()
    COUNT = enum.auto()  # of iterations or of pieces
    LIMIT = enum.auto()  # the outcome is whether it lay beyond: a slice's end, or one size that should equal another


@dataclasses.dataclass
class _Decision:
    kind: Kind
    source: str
    operands: dict[int, set[Hashable]] = dataclasses.field(default_factory=lambda: collections.defaultdict(set))
    outcomes: set[Hashable] = dataclasses.field(default_factory=set)
    reach: float = 0  # the largest number that was compared

    def is_covered(self, traces: int, longest: int) -> bool:
        seen = list(self.operands.values())
        if len(seen) == traces and all(each == seen[0] for each in seen):
            return True
        if self.reach > longest:  # `token in (0, 512)` goes both ways in any sequence
            return False
        if self.kind is Kind.COUNT:
            return any(isinstance(count, int) and count >= _ITERATIONS for count in self.outcomes)
        return False in self.outcomes if self.kind is Kind.LIMIT else len(self.outcomes) > 1


class Decisions:
    def __init__(self) -> None:
        self._decisions: dict[tuple[Place, Kind], _Decision] = {}
        self._traces = self._longest = 0

    def start_trace(self, length: int) -> None:
        self._traces, self._longest = self._traces + 1, max(self._longest, length)

    def add(self, place: Place, source: str, kind: Kind, operands: Hashable, outcome: Hashable, reach: float) -> None:
        if (decision := self._decisions.get((place, kind))) is None:
            decision = self._decisions[place, kind] = _Decision(kind, source)
        decision.operands[self._traces].add(operands)
        decision.outcomes.add(outcome)
        decision.reach = max(decision.reach, reach)

    def uncovered(self) -> str | None:
        """The line of the first that may go another way at another size."""
        found = (each for each in self._decisions.values() if not each.is_covered(self._traces, self._longest))
        return next((each.source for each in found), None)
