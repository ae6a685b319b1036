"""Finds out, on a mask's real values, in which form flash attention computes the same thing."""

import enum
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse.ops.attention import masks

# A score lowered this far has no weight. -10000, a common choice, is -9984 in bf16.
HIDDEN = -9000.0
_BEYOND_SCORES = -1e30  # hides a key however large its score is
_NO_WEIGHT = 30.0  # a logit this far below the largest is lost in fp32's rounding


class MaskKind(enum.Enum):
    PLAIN = enum.auto()  # it is causal, or hides nothing
    WINDOW = enum.auto()
    SPANS = enum.auto()  # each query sees one interval of keys, the same in all heads
    BOOLEAN = enum.auto()
    BIAS = enum.auto()
    EMPTY_ROW = "a row of its mask hides every key, and flash attention would change that row's result"
    MILD_FILL = f"it fills masked scores with a value above {HIDDEN:.0f}, so they keep some weight"
    OUTWEIGHED = "its scores are so large that the keys which it masks with a finite number may keep some weight"
    UNSTEADY = (
        "its mask keeps being rewritten where mfuse cannot foresee it, or its scores are so large that the"
        " keys which it masks with a finite number may keep some weight"
    )
    UNREADABLE = "its mask cannot be inspected while a CUDA graph is being captured"


class MaskInfo(NamedTuple):
    kind: MaskKind
    causal: bool
    window: int
    is_finite: bool  # it hides keys by a number that large scores could outweigh
    misses: int  # how often its mask has turned out not to be of the kind that was remembered

    @property
    def obstacle(self) -> str | None:
        """Why flash attention cannot take this mask, if it cannot."""
        return self.kind.value if isinstance(self.kind.value, str) else None

    @property
    def is_intervals(self) -> bool:
        return self.kind in (MaskKind.PLAIN, MaskKind.WINDOW, MaskKind.SPANS)


_interned = functools.cache(MaskInfo)


def mask_info(
    kind: MaskKind, causal: bool = False, window: int = 0, is_finite: bool = False, misses: int = 0
) -> MaskInfo:
    """Equal ones are one object, which is how a tape compares them."""
    return _interned(kind, causal, window, is_finite, misses)


class Mask(NamedTuple):
    """`(hidden ? fill : scores) + bias`: the form that the softmax kernel takes."""

    hidden: Tensor | None
    fill: float
    bias: Tensor | None

    def on_zeros(self) -> Tensor:
        """What it makes of scores of 0."""
        if self.hidden is None:
            assert self.bias is not None
            return self.bias
        filled = torch.where(self.hidden, self.fill, 0.0)
        return filled if self.bias is None else filled + self.bias


def _visible(mask: Mask, queries: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """[batch or 1, heads or 1, queries, keys], and what is added to the scores unless that is only the hiding."""
    if mask.hidden is not None and mask.bias is None and mask.fill <= HIDDEN:
        visible, added = ~mask.hidden, None
    else:
        added = mask.on_zeros()
        visible = ~(added <= HIDDEN)
    return visible.expand(*(1, 1, *visible.shape[:-2])[-2:], queries, keys), added


def _hull(visible: Tensor) -> tuple[Tensor, Tensor]:
    """The first key and the end of the keys that each query sees in the first head. 0 and 0 if there is none."""
    rows = visible[:, 0].view(torch.uint8)
    if rows.shape[-1] == 0:
        return (rows.sum(-1),) * 2
    sees, first = rows.max(-1)
    return first, (rows.shape[-1] - rows.flip(-1).argmax(-1)) * sees


@torch.no_grad()
def spans_of(mask: Mask, queries: int, keys: int) -> Tensor:
    return masks.as_spans(*_hull(_visible(mask, queries, keys)[0]))


@torch.no_grad()
def may_be_outweighed(mask: Mask, query: Tensor, key: Tensor, scale: float, cap: float) -> bool:
    """Whether a hidden key's score could make up for the mask. Waits for the GPU; `mask_guard` does not."""
    added = mask.on_zeros().double()
    hidden = added <= HIDDEN
    gap = added.masked_fill(hidden, -math.inf).amax(-1) - added.masked_fill(~hidden, -math.inf).amax(-1)
    norms = [torch.linalg.vector_norm(each, dim=-1, dtype=torch.float64).max() for each in (query, key)]
    bound = (norms[0] * norms[1] * scale).clamp(max=cap or math.inf)
    return bool((gap <= 2 * bound + _NO_WEIGHT).any())


@torch.no_grad()
def read(
    mask: Mask, queries: int, keys: int, *, learned: bool, empty_row_is_zero: bool, has_sinks: bool = False
) -> MaskInfo:
    """Waits for the GPU once."""
    visible, added = _visible(mask, queries, keys)
    first, end = _hull(visible)
    no = visible.new_zeros(())
    # A query that sees no key gets zeros from flash attention, and the mean of the values, or NaN, from a softmax.
    if has_sinks:  # they take such a row's weight, which the guard confirms
        empty_row = no
    elif not empty_row_is_zero:
        empty_row = ~visible.any(-1).all()
    elif added is None:
        empty_row = no if mask.fill == -math.inf else ~visible.any(-1).all()
    else:
        empty_row = (~visible.any(-1) & (added != -math.inf).any(-1)).any()
    mild = no if mask.hidden is None or added is None else (mask.hidden & visible).any()
    biased = no if added is None else (visible & (added != 0)).any()
    if added is None:
        is_finite = no if mask.fill <= _BEYOND_SCORES else ~no
    else:
        is_finite = (~visible & (added.float() > _BEYOND_SCORES)).any()
    has_gaps = (masks.between(first, end, keys)[:, None] != visible).any()

    rows = torch.arange(queries, device=visible.device)
    causal = (end <= rows + 1).all()
    window = torch.cat((torch.maximum(rows + 1 - first, end - rows).flatten(), rows.new_ones(1))).max()

    def is_band(causal: bool | Tensor, window: int | Tensor) -> Tensor:
        band_first, band_end = masks.band(rows, keys, causal, window)
        return ((first == band_first) & (end == band_end)).all()

    whole = queries + keys
    shapes = is_band(False, whole), is_band(True, whole), is_band(causal, window)
    facts = torch.stack((mild, empty_row, biased, has_gaps, *shapes, causal, window, is_finite)).tolist()
    kind, is_causal, width = _shape(facts[:-1], learned)
    is_handed_on = kind is MaskKind.BIAS and mask.hidden is None  # SDPA then adds the very same numbers
    return mask_info(kind, is_causal, width, bool(facts[-1]) and not is_handed_on)


def _shape(facts: list[int], learned: bool) -> tuple[MaskKind, bool, int]:
    mild, empty_row, biased, has_gaps, is_open, is_triangle, is_window, causal, window = facts
    if mild or empty_row:
        return MaskKind.MILD_FILL if mild else MaskKind.EMPTY_ROW, False, 0
    if learned or biased or has_gaps:
        return MaskKind.BIAS if learned or biased else MaskKind.BOOLEAN, False, 0
    if is_open or is_triangle:
        return MaskKind.PLAIN, not is_open, 0
    return (MaskKind.WINDOW, bool(causal), window) if is_window else (MaskKind.SPANS, bool(causal), 0)
