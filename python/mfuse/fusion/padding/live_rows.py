"""The rows that may matter in the rest of a backward pass. They travel from block to block on the gradient."""

import collections
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch

_ATTRIBUTE = "_mfuse_live_rows"
ROW_MULTIPLE = 128  # a GEMM's tile
MOST_LIVE = 0.85  # of the rows. Packing and unpacking cost about what skipping the rest would save


class Packing(NamedTuple):
    """Its last row is a dead one, which stands in for all that are left out."""

    places: Tensor  # [1, packed rows]: where each is in the batch
    slots: Tensor  # [batch, positions]: where each is among the packed rows


class LiveRows:
    def __init__(self, is_live: Tensor, masks: list[tuple[Tensor, int]]) -> None:
        """`is_live` has each key that one of the `masks` shows. These come with their versions."""
        self._is_live, self._masks = is_live, masks
        self._count = is_live.sum().to("cpu", non_blocking=True)
        self._counted = torch.cuda.current_stream(is_live.device).record_event() if is_live.is_cuda else None

    def __reduce__(self) -> tuple[Any, ...]:
        """The caller may save or copy a marked gradient. That gets a blank, which `torch.load` admits."""
        return collections.OrderedDict, ()

    @classmethod
    def found(cls, grad: Tensor, mask: Tensor) -> "LiveRows":
        """For a block that is given these two. It does not wait for the GPU."""
        known = cls.of(grad)
        is_live = grad.any(-1) if known is None else known._is_live
        masks = [*(() if known is None else known._masks), (mask, _torch.tensors.version(mask))]
        return cls(is_live | mask.any((1, 2)), masks)

    @staticmethod
    def of(grad: Tensor) -> "LiveRows | None":
        """Autograd adds to a gradient in place, or makes another. So this one is still as its block left it."""
        rows, version = getattr(grad, _ATTRIBUTE, (None, None))
        return rows if rows and version == _torch.tensors.version(grad) else None

    def mark(self, grad: Tensor) -> None:
        """Says that its dead rows are zero."""
        setattr(grad, _ATTRIBUTE, (self, _torch.tensors.version(grad)))

    def hold_under(self, mask: Tensor) -> bool:
        return any(mask is known and _torch.tensors.version(mask) == version for known, version in self._masks)

    @functools.cached_property
    def packing(self) -> Packing | None:
        """None if too few rows are dead. It waits for the count, behind which the GPU has a block's work to do."""
        if self._counted is not None:
            self._counted.synchronize()
        rows = (int(self._count) // ROW_MULTIPLE + 1) * ROW_MULTIPLE
        if rows > MOST_LIVE * self._is_live.numel():
            return None
        order = self._is_live.flatten().logical_not().argsort(stable=True)
        return Packing(order[None, :rows].clone(), order.argsort().clamp_(max=rows - 1).view(self._is_live.shape))
