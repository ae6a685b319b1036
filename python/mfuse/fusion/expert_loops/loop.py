"""A proved loop, as it stands in a captured graph. Its tensors are given by their positions among the node's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse.ops.experts.activation import Activation

LOOP = "mfuse_expert_loop"  # in the node's meta


class Stack(NamedTuple):
    position: int
    shape: tuple[int, ...]


def positions_of(parameters: dict[str, Any]) -> list[int]:
    return [at for each in parameters.values() for at in ([each.position] if isinstance(each, Stack) else each)]


class Scores(NamedTuple):
    """A matrix with a row for each token, in which the routing weights are."""

    position: int
    by: str  # what its columns stand for: "slot", "expert", or "token" if there is only one
    columns: int


class Loop(NamedTuple):
    x: int
    width: int
    ids: int
    slots: int  # the ids that each token has
    columns: range  # those of them that the loop takes
    experts: range  # the ids that it has an expert for
    scores: Scores | None
    parameters: dict[str, Any]  # by the op's keywords: a `Stack`, or a position for each expert
    transposed: frozenset[str]
    activation: Activation
    dtype: torch.dtype  # of the GEMMs
    detail: str
    target: int | None  # what the result starts from, if not from zeros
    overwrites: bool  # a token's row of it, and does not add to that
    skips_empty: bool  # experts, whose own parameters then get no gradient
    may_skip_all: bool  # as on a rank that is sent no token; nothing that the loop reads gets a gradient then

    def routing(self, operands: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """The ids, counted from the first expert, and the routing weights."""
        taken = slice(self.columns.start, self.columns.stop)
        ids = operands[self.ids].reshape(-1, self.slots)[:, taken]
        own_ids = ids - self.experts.start if self.experts.start else ids
        if self.scores is None:
            return own_ids, torch.ones_like(ids, dtype=self.dtype)
        position, by, columns = self.scores
        scores = operands[position].reshape(-1, columns)
        if by == "expert":
            return own_ids, scores.gather(1, ids.long().clamp(0, columns - 1))
        return own_ids, scores[:, taken] if by == "slot" else scores.expand(ids.shape)
