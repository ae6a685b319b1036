"""The keys that each query sees under a condition, as an interval. Memory grows with the length, not with its square.

Every tensor here is [rows or 1, positions or 1], where a row is one sequence of the batch. Nothing waits for the GPU.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Intervals(NamedTuple):
    """Each query sees no key outside `first <= j < end`, and all inside unless it has `gaps`. None sets no bound."""

    first: Tensor | None = None
    end: Tensor | None = None
    gaps: Tensor | None = None


def _joined(join: Callable[[Tensor, Tensor], Tensor], *parts: Tensor | None) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return functools.reduce(join, present) if present else None


def intersection(ours: Intervals, theirs: Intervals) -> Intervals:
    return Intervals(*map(_joined, (torch.maximum, torch.minimum, operator.or_), ours, theirs))


def where_position(relation: str, bound: Tensor) -> Intervals:
    """The keys whose position is "lt", "le", "eq", "ge" or "gt" each query's bound."""
    first = bound + 1 if relation == "gt" else bound if relation in ("ge", "eq") else None
    return Intervals(first, bound if relation == "lt" else bound + 1 if relation in ("le", "eq") else None)


class Grid(NamedTuple):
    rows: int
    queries: int
    keys: int
    device: torch.device

    def _for_each_query(self, values: Tensor) -> Tensor:
        return values.expand(self.rows, self.queries).contiguous()

    def bounds(self, intervals: Intervals) -> tuple[Tensor, Tensor]:
        """Both [rows, queries], and from 0 to the number of keys."""
        first, end = (
            torch.full((1, 1), open_end, device=self.device) if bound is None else bound.clamp(0, self.keys)
            for bound, open_end in ((intervals.first, 0), (intervals.end, self.keys))
        )
        return self._for_each_query(first), self._for_each_query(end)

    def union(self, ours: Intervals, theirs: Intervals) -> Intervals:
        (first, end), (other_first, other_end) = self.bounds(ours), self.bounds(theirs)
        has_ours, has_theirs = first < end, other_first < other_end
        first, end = torch.where(has_ours, first, other_first), torch.where(has_ours, end, other_end)
        other_first, other_end = torch.where(has_theirs, other_first, first), torch.where(has_theirs, other_end, end)
        gaps = [(first > other_end) | (other_first > end)]
        gaps += [each.gaps & has for each, has in ((ours, has_ours), (theirs, has_theirs)) if each.gaps is not None]
        return Intervals(torch.minimum(first, other_first), torch.maximum(end, other_end), _joined(operator.or_, *gaps))

    def where_query(self, sees: Tensor) -> Intervals:
        return Intervals(end=sees * self.keys)

    def among(self, intervals: Intervals, is_seen: Tensor) -> Intervals:
        """Without the keys that no query sees."""
        before = F.pad(is_seen.expand(self.rows, self.keys).cumsum(1), (1, 0))  # how many are seen before each key
        low, high = (before.gather(1, bound) for bound in self.bounds(intervals))
        first, end = torch.searchsorted(before, low, right=True) - 1, torch.searchsorted(before, high)
        return Intervals(first, end, _joined(operator.or_, end - first != high - low, intervals.gaps))

    def where_value(self, values: Tensor, relation: str, bound: Tensor) -> Intervals:
        """As `where_position`, for an integer that each key has, such as its document's id."""
        if relation in ("ge", "gt"):
            values, bound = ~values, ~bound  # which reverses the order, and cannot overflow
        ordered, order = values.expand(self.rows, self.keys).contiguous().sort(dim=1, stable=True)
        bound = self._for_each_query(bound)
        count = torch.searchsorted(ordered, bound, right=relation not in ("lt", "gt"))
        at_last = (count - 1).clamp(min=0)
        if relation == "eq":
            below = torch.searchsorted(ordered, bound)
            first, last = order.gather(1, below.clamp(max=self.keys - 1)), order.gather(1, at_last)
            count = count - below
        else:
            first, last = order.cummin(1).values.gather(1, at_last), order.cummax(1).values.gather(1, at_last)
        end = torch.where(count > 0, last + 1, first)
        return Intervals(first, end, end - first != count)
