"""Gets inside the decorators of a `forward`, so that they run as written and only the function itself is captured.

A decorator may log, or open a checkpoint, as that of Transformers' layers does. The checkpoint then calls the fused
function in both of its passes, just as one that stands outside the module does.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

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


def redecorated(function: Any, replacement: Function) -> Function:
    """A copy of the function's decorators, around `replacement`. It shares all their other variables."""
    inner = _inner(function)
    if inner is None:
        return replacement
    cells = [types.CellType(redecorated(inner, replacement)) if _holds(c, inner) else c for c in function.__closure__]
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function, updated=["__dict__"])
