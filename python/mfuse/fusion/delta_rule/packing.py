"""Tells a user whose rows hold several documents that their rule or convolution does not keep those apart."""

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
CONVOLUTION_LEAK = (
    "this batch packs several documents in a row, and the gated delta rule is given their boundaries, but its "
    "convolution is not. So each document's first tokens see the last ones of the one before, with or without mfuse. "
    "Pass seq_idx to causal_conv1d_fn, or cu_seqlens to fla's causal_conv1d or mfuse.ops.causal_conv. In Transformers "
    "that needs causal-conv1d, and a collator that returns seq_idx"
)
_MOST_PADDING = 8  # tokens before a row, for a short convolution


def is_over_the_row(convolved: int, length: int) -> bool:
    """Code that keeps documents apart by itself convolves shorter pieces."""
    return 0 <= convolved - length <= _MOST_PADDING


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
