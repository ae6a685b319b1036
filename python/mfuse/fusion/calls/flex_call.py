"""What runs in place of FlexAttention: flash attention if the mask's values allow it, else FlexAttention itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls.block_mask_readings import reading_of
from mfuse.fusion.calls.block_masks import BlockMaskReader, Reading
from mfuse.fusion.calls.key_intervals import Grid
from mfuse.fusion.explain.fusion_log import Site
from mfuse.ops.attention import flash
from mfuse.ops.attention.masks import KeyRanges

KEPT = "it calls FlexAttention, which keeps its own kernel"


def _part_of_reading(name: str, reader: BlockMaskReader, grid: Grid, sources: Sequence[Any]) -> Any:
    return getattr(reading_of(reader, grid, sources), name)


def _read(reader: BlockMaskReader, grid: Grid, sources: Sequence[Any]) -> Reading:
    if (recorder := this_thread.recorder) is None:
        return reading_of(reader, grid, sources)
    form = recorder.decided(sources, functools.partial(_part_of_reading, "form", reader, grid))
    if not form.has_spans:
        return Reading(form)
    return Reading(form, recorder.looked_up(sources, functools.partial(_part_of_reading, "spans", reader, grid)))


@dataclass
class FlexCall:
    reader: BlockMaskReader | None  # None if it has no mask
    has_mask_for_each_row: bool  # of the batch
    dtype: torch.dtype  # of flash attention's operands
    result_dtype: torch.dtype
    scale: float
    cap: float  # 0 for none
    as_written: Callable[..., Tensor] | None  # where there is a mask
    site: Site

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, sources: Sequence[Any], others: Sequence[Any]
    ) -> Tensor:
        """`sources` are the reader's. Only FlexAttention needs the `others`."""
        q, k, v = q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)
        obstacle, key_ranges = flash.kernel_obstacle(q, k, v), KeyRanges()
        if self.reader is not None and not obstacle:
            grid = Grid(len(q) if self.has_mask_for_each_row else 1, q.shape[2], k.shape[2], q.device)
            form, spans = _read(self.reader, grid, sources)
            obstacle, key_ranges = form.obstacle, KeyRanges(form.causal, form.window, spans)
        if obstacle and self.as_written is not None:
            self.site.skip(f"{KEPT}: {obstacle}")
            return self.as_written(q, k, v, *others)
        sinks = None if sinks is None else sinks.reshape(-1)
        with _torch.modes.without_autocast():
            out, choice = flash.attend(q, k, v, key_ranges, 0.0, self.scale, self.cap, sinks=sinks)
        self.site.ran(choice)
        return out.to(self.result_dtype)
