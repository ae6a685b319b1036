"""Finds the class that a call such as `Subclass(lazy)` or `Tensor._make_subclass(cls, lazy)` asks for.

PyTorch's C++ takes an alias of the tensor, and wraps that in the class. It raises if the alias already has another
class, as any result of `__torch_dispatch__` has. Nothing passes the class on, so it is read from the caller's code.
"""

import dis
import functools
import gc
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor

_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_HOLDERS = (map, itertools.starmap, functools.partial, list, tuple, dict)
_MAX_DEPTH = 3


def _instructions_of_call(caller: FrameType) -> list[dis.Instruction]:
    """Those that have computed the running call's function and arguments. Python 3.10 tells only their line."""
    earlier = [each for each in dis.get_instructions(caller.f_code) if each.offset <= caller.f_lasti]
    if (call := getattr(earlier[-1], "positions", None)) is None:
        line_start = max(offset for offset, _ in dis.findlinestarts(caller.f_code) if offset <= caller.f_lasti)
        return [each for each in earlier if each.offset >= line_start]
    starts: list[Any] = [each.positions for each in earlier]
    first = call.lineno, call.col_offset or 0
    return [each for each, at in zip(earlier, starts, strict=True) if (at.lineno or 0, at.col_offset or 0) >= first]


def _named_values(caller: FrameType) -> Iterator[Any]:
    """Of the call's names, such as `cls` and `module.Subclass`."""
    variables, value = caller.f_globals | dict(caller.f_locals), None
    for each in _instructions_of_call(caller):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = inspect.getattr_static(value, each.argval, None)
            continue
        for name in each.argval if each.opname.startswith(_VARIABLES) and type(each.argval) is tuple else [each.argval]:
            yield value
            value = variables.get(name) if each.opname.startswith(_VARIABLES) else None
    yield value


def _held_by(value: Any) -> list[Any]:
    """What a call of it, or of one of its items, may go on to call."""
    return gc.get_referents(value) if type(value) in _HOLDERS else []


def requested_class(caller: FrameType, lazy_class: type) -> type[Tensor] | None:
    """A class that the call names comes before one that it only leads to."""
    values = list(_named_values(caller))
    if any(each.argval in ("type", "__class__") for each in _instructions_of_call(caller)):
        values += [type(each) for each in values]
    for _ in range(_MAX_DEPTH):
        kinds = (each for each in values if isinstance(each, type) and issubclass(each, Tensor))
        if found := next((kind for kind in kinds if kind is not Tensor and not issubclass(kind, lazy_class)), None):
            return found
        values = [held for each in values for held in _held_by(each)]
    return None
