"""Attention within each piece of a row: as the model writes it, and as one launch that does not wait for the GPU."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls.packed_attention import PackedAttention

_WRONG_LENGTHS = (
    "the lengths by which attention's operands are split must not be negative, and must sum to their tokens"
)


class PiecewiseAttention(NamedTuple):
    """Its tensors are [heads, tokens, width], with or without a batch axis before those."""

    is_causal: bool
    scale: float | None
    enable_gqa: bool

    def as_written(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        if this_thread.recorder is not None:  # a tape would keep these lengths
            this_thread.recorder.is_replayable = False
        sizes = lengths.tolist()
        pieces = zip(*(each.split(sizes, -2) for each in (q, k, v)), strict=True)
        outs = [F.scaled_dot_product_attention(*each, **self._asdict()).transpose(-2, -3) for each in pieces]
        return torch.cat(outs, -3).contiguous().transpose(-2, -3)

    def as_target(self) -> Callable[..., Tensor]:
        def attention_for_each_piece(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
            return self.as_written(q, k, v, lengths)

        return attention_for_each_piece

    def packed(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> tuple[Tensor, Choice]:
        """For a batch of one."""
        tokens = q.shape[-2]
        boundaries = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        _torch.aten.assert_async((boundaries[-1] == tokens) & (lengths.min() >= 0), _WRONG_LENGTHS)
        attention = PackedAttention(None, 0 if self.is_causal else None, self.scale, 0.0, False)
        operands = [(each.squeeze(0) if each.dim() == 4 else each).transpose(0, 1) for each in (q, k, v)]
        out, choice = attention.run(operands, [boundaries.to(q.device)], 0.0)
        out = out.transpose(0, 1)
        return out.unsqueeze(0) if q.dim() == 4 else out, choice
