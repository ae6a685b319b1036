"""A causal window for SDPA, which computes every score under a mask: each block of queries gets only two of keys."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import by_size
from mfuse._runtime.backend import Choice
from mfuse.ops.attention import masks

_TILE = 128  # positions, in SDPA's kernels


def _block_length(window: int) -> int:
    return -(-max(window - 1, 1) // _TILE) * _TILE


def _is_long_enough(positions: int, copied: int, window: int) -> bool:
    return positions >= max(copied + 2 * _block_length(window), 4 * _block_length(window))


def applies(query: Tensor, key: Tensor, value: Tensor, causal: bool, window: int) -> bool:
    """Where it halves the scores, and the copies of the keys and values take less memory than the mask saves."""
    positions, copied = query.shape[2], 2 * (key.shape[1] * key.shape[3] + value.shape[1] * value.shape[3])
    fits = causal and window > 0 and key.shape[2] == positions and query.numel() > 0
    return fits and by_size.branch(_is_long_enough, positions, copied, window)


def attend(
    sdpa: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Choice]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
) -> tuple[Tensor, Choice]:
    """`sdpa` takes the three operands, and a mask of the visible keys."""
    (batch, _, positions, _), length = query.shape, _block_length(window)
    count, padding = -(-positions // length), -positions % length

    def blocks(operand: Tensor) -> Tensor:
        """[batch, block, position, head, column]. No real query sees the padding, which comes last."""
        rows = operand.transpose(1, 2)
        return torch.unflatten(F.pad(rows, (0, 0, 0, 0, 0, padding)) if padding else rows, 1, (count, length))

    def with_the_one_before(own: Tensor) -> Tensor:
        return torch.cat((own.roll(1, 1), own), 2)

    rows = torch.arange(count * length, device=query.device).view(count, length)
    first, end = masks.band(rows, count * length, True, window)
    first_key = rows[:, :1] - length
    visible = masks.between(first - first_key, end - first_key, 2 * length).repeat(batch, 1, 1)[:, None]
    operands = blocks(query), with_the_one_before(blocks(key)), with_the_one_before(blocks(value))
    query, key, value = (each.flatten(0, 1).transpose(1, 2) for each in operands)
    out, choice = sdpa(query, key, value, visible)
    out = out.transpose(1, 2).reshape(batch, count * length, out.shape[1], out.shape[3])
    return (out[:, :positions] if padding else out).transpose(1, 2), choice
