"""Splits a tape into its numbers and the rest, so that the tapes of different shapes can be compared."""

import enum
import functools
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from mfuse._runtime.by_size import Derived
from mfuse.fusion.replay.symbols import derive, mapped
from mfuse.fusion.replay.tape import Decision, Tape, View

# Anything else is compared by its identity, which a tensor or a closure must keep from tape to tape.
_BY_VALUE = (str, bool, enum.Enum, types.MethodType, torch.device, torch.dtype, torch.layout, torch.memory_format)


class Split(NamedTuple):
    skeleton: list[Any]  # valid for as long as the tape lives
    numbers: list[int]


def split(tape: Tape) -> Split:
    skeleton: list[Any] = []
    numbers: list[int] = []

    def visit(item: Any) -> None:
        if type(item) is int:
            numbers.append(item)
            return
        skeleton.append((len(numbers), type(item)))
        if isinstance(item, View):
            skeleton.append((item.buffer, item.dtype))
            parts: Iterable[Any] = item.offset, *item.size, *item.stride
        elif isinstance(item, Derived):
            parts = item.function, *item.arguments
        elif isinstance(item, Decision):
            skeleton.append(id(item.outcome))
            parts = (item.decide,)
        elif isinstance(item, functools.partial):
            parts = item.func, item.args, item.keywords
        elif isinstance(item, dict):
            skeleton.append(tuple(item))
            parts = item.values()
        elif isinstance(item, list | tuple):
            parts = item
        else:
            skeleton.append(
                item.hex() if isinstance(item, float) else item if isinstance(item, _BY_VALUE) else id(item)
            )
            return
        for part in parts:
            visit(part)
        skeleton.append(len(numbers))

    visit(tape)
    return Split(skeleton, numbers)


def with_numbers(tape: Tape, numbers: Iterable[Any]) -> Tape:
    """These take the places of those that `split` found. They may be symbols."""
    remaining = iter(numbers)

    def filled(item: Any) -> Any:
        if type(item) is int:
            return next(remaining)
        if isinstance(item, View):
            return View(item.buffer, filled(item.offset), filled(item.size), filled(item.stride), item.dtype)
        if isinstance(item, Derived):
            return derive(filled(item.function), *filled(item.arguments))
        if isinstance(item, Decision):
            return Decision(filled(item.decide), item.outcome)
        return mapped(filled, item)

    return filled(tape)  # type: ignore[no-any-return]
