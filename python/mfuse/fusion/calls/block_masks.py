"""Finds each query's keys under a `BlockMask`: all of its full blocks, and what `mask_mod` leaves of the partial ones.

The tables need not have been made from `mask_mod`. They may cut a query's keys short, as a window of blocks does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.fusion.calls.key_intervals import Grid, Intervals
from mfuse.ops.attention import masks

_UNLISTED = 1 << 30  # sorts after every block
_GAPS = "under its mask, a query's keys are not one interval that is the same in all heads"
_STALE = "its mask_mod hides keys in blocks that its BlockMask lists as full"
_UNREADABLE = "its mask cannot be inspected while a CUDA graph is being captured"
_CHANGED = (
    "mfuse: in a CUDA graph, a BlockMask no longer gives each query one interval of keys. Warm up on a side stream,"
    " and the graph keeps FlexAttention"
)


class Form(NamedTuple):
    causal: bool = False
    window: int = 0
    has_spans: bool = False
    obstacle: str | None = None  # why flash attention cannot take the mask


form = functools.cache(Form)  # equal ones are one object, which is how a tape compares them


class Reading(NamedTuple):
    form: Form
    spans: Tensor | None = None


class _Blocks(NamedTuple):
    """In keys, for each row of blocks."""

    first: Tensor
    end: Tensor
    full_first: Tensor
    full_end: Tensor


def _listed(counts: Tensor, indexes: Tensor) -> tuple[Tensor, Tensor]:
    """The listed blocks, with `_UNLISTED` in the other places, and the end of the last."""
    is_listed = torch.arange(indexes.shape[-1], device=indexes.device) < counts.unsqueeze(-1)
    return torch.where(is_listed, indexes, _UNLISTED), ((indexes + 1) * is_listed).amax(-1)


def _blocks(tables: Sequence[Tensor], width: int, keys: int) -> tuple[_Blocks, Tensor]:
    """Those of the first head, and whether all heads list these same blocks, each once and with none left out."""
    (listed, end), count = _listed(*tables[:2]), tables[0]
    full_first, full_end = torch.full_like(end, _UNLISTED), torch.zeros_like(end)
    if tables[2:]:
        full, full_end = _listed(*tables[2:])
        listed, count, full_first = torch.cat((listed, full), -1), count + tables[2], full.amin(-1)
        end = torch.maximum(end, full_end)
    listed = listed.sort(-1).values
    in_sequence = (listed - torch.arange(listed.shape[-1], device=listed.device) == listed[..., :1]).sum(-1)
    bounds = (torch.stack((listed[..., 0], end, full_first, full_end)).long() * width).clamp(0, keys)
    is_whole = ((in_sequence == count) | (count == 0)) & (bounds[:2] == bounds[:2, :, :1]).all(0)
    return _Blocks(bounds[0, :, 0], bounds[1, :, 0], bounds[2].amin(1), bounds[3].amax(1)), is_whole.all()


class BlockMaskReader:
    """For one call of FlexAttention. Its `sources` are the tables, and then what `mask_mod` closes over."""

    def __init__(
        self,
        intervals: Callable[[Grid, Sequence[Any]], Intervals],
        tables: int,
        block_size: tuple[int, int],
        fingerprint: str,
    ) -> None:
        self._intervals, self.tables, self._block_size = intervals, tables, block_size
        self.key = fingerprint, tables, block_size  # equal for readers that find the same
        self.latest = form(obstacle=_UNREADABLE)
        self.has_met_a_side_stream = False  # outside a capture

    def _spans(self, grid: Grid, sources: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each query's first key and end, whether they say all, and whether `mask_mod` agrees with the full blocks."""
        (height, width), intervals = self._block_size, self._intervals(grid, sources[self.tables :])
        blocks, is_exact = _blocks(sources[: self.tables], width, grid.keys)
        block_rows = torch.arange(grid.queries, device=grid.device) // height
        blocks = _Blocks(*torch.stack(blocks).index_select(2, block_rows))
        first, end = grid.bounds(intervals)
        agrees = (blocks.full_first >= blocks.full_end) | ((first <= blocks.full_first) & (blocks.full_end <= end))
        first, end = torch.maximum(first, blocks.first), torch.minimum(end, blocks.end)
        sees = first < end
        if intervals.gaps is not None:
            is_exact = is_exact & ~(intervals.gaps & sees).any()
        return first * sees, end * sees, is_exact, agrees.all()

    def read(self, grid: Grid, sources: Sequence[Any]) -> Reading:
        """Waits for the GPU once."""
        first, end, is_exact, agrees = self._spans(grid, sources)
        spans, rows = masks.as_spans(first, end), torch.arange(grid.queries, device=grid.device)
        causal, window = (end <= rows + 1).all(), torch.maximum(rows + 1 - first, end - rows).max()
        band_first, band_end = masks.band(rows, grid.keys, causal, window)
        is_band = ((first == band_first) & (end == band_end)).all()
        facts = torch.stack((is_exact, agrees, is_band, causal, window)).tolist()
        self.latest = _form(facts, grid)
        return Reading(self.latest, spans if self.latest.has_spans else None)

    def read_without_waiting(self, grid: Grid, sources: Sequence[Any]) -> Reading:
        """For a CUDA graph without a warm-up on a side stream, which goes the way of the latest step.

        Each replay finds the spans anew.
        """
        if self.latest.obstacle:
            return Reading(self.latest)
        first, end, is_exact, agrees = self._spans(grid, sources)
        _torch.aten.assert_async(is_exact & agrees, _CHANGED)
        return Reading(form(False, 0, True), masks.as_spans(first, end))


def _form(facts: list[int], grid: Grid) -> Form:
    is_exact, agrees, is_band, causal, window = facts
    if not (is_exact and agrees):
        return form(obstacle=_STALE if is_exact else _GAPS)
    hides_nothing = window >= (grid.queries if causal else max(grid.queries, grid.keys))
    return form(bool(causal), window if is_band and not hides_nothing else 0, not is_band)
