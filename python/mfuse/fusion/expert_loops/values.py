"""What the interpreter has in the place of tensors. A position is an index into the flattened ids."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Path = tuple[str, ...]  # a variable, and then attributes
ROWS = 1009  # stands for the number of an expert's rows in example values, and never reaches the model's code


class Symbolic:
    """Each subclass stands for a tensor, or for a number or a list that was read from one."""


@dataclass(frozen=True, eq=False)
class Given(Symbolic):
    """A tensor from before the statements, in any shape. Zeros that they make themselves have an empty path."""

    path: Path
    whole: Tensor  # fake, as are all examples
    example: Tensor
    column: int | None = None  # if it is `whole[..., column]`
    dtypes: tuple[torch.dtype, ...] = ()  # that it has been cast to
    masked: "Selection | None" = None  # if it is zero but at these positions
    is_summed: bool = False  # over each token's slots, after that


class Axis(NamedTuple):
    """The coordinate `position // stride % size`."""

    stride: Any
    size: Any


@dataclass(frozen=True, eq=False)
class Selection:
    """The positions that hold one id, in some order."""

    ids: Given
    expert: int
    order: tuple[Axis, ...] | None = None  # None if they ascend
    is_by_token: bool = False  # a token that has the id twice is there once

    def covers(self, other: "Selection") -> bool:
        is_same = self.ids.path == other.ids.path and self.expert == other.expert
        return is_same and self.ids.column in (None, other.ids.column)

    def lines_up_with(self, other: "Selection") -> bool:
        return self.covers(other) and other.covers(self) and self.order == other.order


@dataclass(frozen=True, eq=False)
class Mask(Symbolic):
    """`ids == expert`. Until the expert is chosen, it is one-hot along an axis that is None here."""

    ids: Given
    axes: tuple[Axis | None, ...]
    expert: int | None
    classes: int = 0
    is_bool: bool = True
    is_by_token: bool = False

    @property
    def selection(self) -> Selection:
        axes = tuple(each for each in self.axes if each is not None)
        assert self.expert is not None
        ascend = all(first.stride == then.stride * then.size for first, then in itertools.pairwise(axes))
        return Selection(self.ids, self.expert, None if ascend else axes, self.is_by_token)


@dataclass(frozen=True, eq=False)
class Index(Symbolic):
    """Coordinates of the selected positions: a vector, or the columns of what `nonzero` gives."""

    selection: Selection
    axes: tuple[Axis, ...]
    is_matrix: bool = False


@dataclass(frozen=True, eq=False)
class Count(Symbolic):
    selection: Selection


@dataclass(frozen=True, eq=False)
class IsEmpty(Symbolic):
    selection: Selection
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Counts(Symbolic):
    """Of each expert's positions, or whether there are any."""

    ids: Given
    classes: int
    has_all: bool = True  # false if there may be more than `classes`


@dataclass(frozen=True, eq=False)
class Hits(Symbolic):
    """The experts that have a position, ascending."""

    ids: Given
    classes: int
    is_matrix: bool


@dataclass(frozen=True, eq=False)
class Hit(Symbolic):
    """A row of that matrix."""

    expert: int
