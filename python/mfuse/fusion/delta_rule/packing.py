"""Tells a user whose rows hold several documents that the rule, as their model calls it, does not keep those apart."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

LEAK = (
    "this batch packs several documents in a row, but the gated delta rule is not given their boundaries, so its state "
    "runs on from one document into the next, with or without mfuse. Pad the rows instead, or pass the boundaries to a "
    "rule that takes cu_seqlens. In Transformers that needs flash-linear-attention and causal-conv1d, and a collator "
    "that returns cu_seq_lens_q and seq_idx"
)


def is_packed(keywords: Mapping[str, Any]) -> bool:
    """From a block's keyword arguments. It waits for the GPU."""
    boundaries = (keywords.get(name) for name in ("cu_seqlens", "cu_seq_lens_q"))
    if any(type(each) is Tensor and each.numel() > 2 for each in boundaries):
        return True
    positions = keywords.get("position_ids")
    if type(positions) is not Tensor or positions.dim() == 0 or positions.shape[-1] < 3 or positions.is_meta:
        return False
    if positions.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    # Padding has positions of 0 or 1 throughout, so only a count that starts again and goes on is a document.
    before, first, second = (positions[..., at : positions.shape[-1] - 2 + at] for at in range(3))
    return bool(((before > 1) & (first == 0) & (second == 1)).any())
