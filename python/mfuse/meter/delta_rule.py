"""Finds a delta rule that is computed in chunks, whose matmuls say more about the chunk size than about the model.

Its mark is one unit triangular system for each chunk, which is solved twice: for the values, and for the keys.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse._runtime.limits import DELTA_FLOPS_PER_ELEMENT


class Rule(NamedTuple):
    flops: int  # forward
    operands: tuple[Tensor, ...]
    sizes: frozenset[int]  # of a chunk, a key and a value; its matmuls have no others


class RuleFinder:
    """For one call of a module."""

    def __init__(self) -> None:
        self._unpadded: dict[int, int] = {}  # numbers of elements
        self._solves: dict[torch.UntypedStorage, list[tuple[Tensor, Tensor]]] = {}

    def padded(self, before: Tensor, after: Tensor) -> None:
        self._unpadded[after.numel()] = before.numel()

    def solved(self, system: Tensor, right_side: Tensor) -> None:
        self._solves.setdefault(system.untyped_storage(), []).append((system, right_side))

    def rules(self) -> Iterator[Rule]:
        for solves in self._solves.values():
            if len(solves) == 2:
                (system, values), (_, keys) = solves
                elements = self._unpadded.get(values.numel(), values.numel()) * keys.shape[-1]
                sizes = frozenset((*values.shape[-2:], keys.shape[-1]))
                yield Rule(DELTA_FLOPS_PER_ELEMENT * elements, (system, values, keys), sizes)
