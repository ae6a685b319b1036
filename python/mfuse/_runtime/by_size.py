"""How an op tells a tape what depends on its operands' sizes, other than as their sums and products.

A tape for changing shapes works out such polynomials by itself (fusion/replay/family.py). Whatever rounds a size, or
compares it with a limit, goes through one of these functions. They take pure functions of hashable arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mfuse._runtime.context import this_thread

Outcome = TypeVar("Outcome")


class Derived(int):
    """A number that knows how it was computed. Arithmetic on it gives a plain number, which does not."""

    function: Callable[..., int]
    arguments: tuple[Any, ...]


class Branch(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    outcome: Any


def _is_recorded() -> bool:
    return not torch.compiler.is_compiling() and this_thread.recorder is not None


def number(function: Callable[..., int], *arguments: Any) -> int:
    """For a launch's field."""
    value = function(*arguments)
    if _is_recorded():
        value = Derived(value)
        value.function, value.arguments = function, arguments
    return value


def branch(function: Callable[..., Outcome], *arguments: Any) -> Outcome:
    """For what the op goes on to act on. The tape holds only for sizes that give the same."""
    outcome = function(*arguments)
    if _is_recorded():
        this_thread.recorder.branches.append(Branch(function, arguments, outcome))  # type: ignore[union-attr]
    return outcome


def workspace(like: Tensor, bytes_for: Callable[..., int], *arguments: Any) -> Tensor:
    size = number(bytes_for, *arguments)
    tensor = like.new_empty(size, dtype=torch.uint8)
    if isinstance(size, Derived):
        this_thread.recorder.note_workspace(tensor, size)  # type: ignore[union-attr]
    return tensor
