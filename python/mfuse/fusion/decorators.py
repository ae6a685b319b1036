"""Gets inside the decorators of a `forward`, so that they run as written and only the function itself is captured.

A decorator may log, or open a checkpoint, as that of Transformers' layers does. The checkpoint then calls the fused
function in both of its passes, just as one that stands outside the module does.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from mfuse import _torch

Function = Callable[..., Any]


def _holds(cell: types.CellType, function: Function) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # a variable that has no value yet
        return False


def _inner(function: Any) -> Function | None:
    """What a decorator made with `functools.wraps` calls. PyTorch's compiler has to see its own."""
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, types.FunctionType) or not isinstance(inner, types.FunctionType):
        return None
    is_torchs = function.__globals__.get("__name__", "").partition(".")[0] == "torch"
    return inner if not is_torchs and any(_holds(cell, inner) for cell in function.__closure__ or ()) else None


@functools.lru_cache(maxsize=1024)
def undecorated(function: Function) -> Function:
    inner = _inner(function)
    return function if inner is None else undecorated(inner)


class _Replacement:
    """It passes for the function, whose name, code or signature a decorator may look at in each call."""

    def __init__(self, function: Function, replacement: Function) -> None:
        self.__wrapped__, self._replacement = function, replacement

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)


def redecorated(function: Any, replacement: Function) -> Function:
    """A copy of the function's decorators, around `replacement`. It shares all their other variables."""
    inner = _inner(function)
    if inner is None:
        return _Replacement(function, replacement)
    cells = [types.CellType(redecorated(inner, replacement)) if _holds(c, inner) else c for c in function.__closure__]
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function, updated=["__dict__"])


_torch.dynamo.never_compile(_Replacement.__call__.__code__)
