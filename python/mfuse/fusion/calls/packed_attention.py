"""What runs in place of `varlen_attn` and flash_attn's functions. It neither waits for the GPU nor remembers a mask.

Their masks are aligned to the bottom right: in a sequence, the last query stands at the last key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.backend import Choice
from mfuse.ops.attention import flash, masks
from mfuse.ops.attention.masks import KeyRanges

_FARTHEST = 2**30 - 1


def unpacked(operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Q, K and V from themselves, from Q and KV, or from QKV."""
    return tuple(operands) if len(operands) == 3 else (*operands[:-1], *operands[-1].unbind(-3))


def _extents(boundaries: Tensor, sequences: Tensor) -> Tensor:
    """The first token and the end of each of these sequences. Those before the first and after the last are empty."""
    return F.pad(boundaries, (0, 1)).unfold(0, 2, 1)[sequences]


class PackedAttention(NamedTuple):
    left: int | None  # how many keys a query sees before its own position; None for all
    right: int | None
    scale: float | None
    cap: float  # 0 for none
    deterministic: bool

    def _key_ranges(self, queries: int, keys: int, device: torch.device, boundaries: Sequence[Tensor]) -> KeyRanges:
        """`boundaries` are the queries' and then the keys', unless those are the same."""
        left, right = (None if each is None else min(each, _FARTHEST) for each in (self.left, self.right))
        is_aligned = len(boundaries) == 1 or (not boundaries and queries == keys)
        is_band = (is_aligned and right in (0, left)) or (left is None and right is None)
        band = KeyRanges(right == 0, 0 if left is None else left + 1) if is_band else KeyRanges()
        if is_band and not boundaries:
            return band
        rows = torch.arange(queries, dtype=torch.int32, device=device)
        if boundaries:
            sequences = torch.searchsorted(boundaries[0].contiguous(), rows, right=True) - 1
            spans = _extents(boundaries[-1], sequences)
            if is_band:
                return band._replace(spans=spans[None])
            first, end = spans.unbind(1)
            own = rows if is_aligned else rows + end - _extents(boundaries[0], sequences)[:, 1]
        else:
            first, end, own = rows.new_zeros(1), rows.new_full((1,), keys), rows + (keys - queries)
        first = first if left is None else torch.maximum(first, own - left)
        end = end if right is None else torch.minimum(end, own + (right + 1))
        return KeyRanges(spans=masks.as_spans(first, end)[None])

    def run(self, operands: Sequence[Tensor], boundaries: Sequence[Tensor], dropout_p: float) -> tuple[Tensor, Choice]:
        """On [batch, positions, heads, width], or on [tokens, heads, width] if there are boundaries."""
        q, k, v = ((each.unsqueeze(0) if boundaries else each).transpose(1, 2) for each in unpacked(operands))
        key_ranges = self._key_ranges(q.shape[2], k.shape[2], q.device, boundaries)
        with _torch.modes.without_autocast():
            out, choice = flash.attend(q, k, v, key_ranges, dropout_p, self.scale, self.cap, self.deterministic)
        return out.transpose(1, 2).squeeze(0) if boundaries else out.transpose(1, 2), choice
