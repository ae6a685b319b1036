"""Gets inside the decorators of a `forward`, so that they run as written and only the function itself is captured.

A decorator may log, or open a checkpoint, as that of Transformers' layers does. The checkpoint then calls the fused
function in both of its passes, just as one that stands outside the module does.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from mfuse import _torch
from mfuse.integrations import _traceable

Function = Callable[..., Any]


def _holds(cell: types.CellType, function: Function) -> bool:
    try:
        return cell.cell_contents is function
    except ValueError:  # a variable that has no value yet
        return False


def _inner(function: Any) -> Function | None:
    """What a decorator made with `functools.wraps` calls.

    PyTorch's compiler has to see its own.
    """
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, types.FunctionType) or not isinstance(inner, types.FunctionType):
        return None
    home = function.__globals__.get("__name__", "")
    is_captured = home.partition(".")[0] == "torch" or home in _traceable.REDIRECTING_DECORATORS
    return inner if not is_captured and any(_holds(cell, inner) for cell in function.__closure__ or ()) else None


@functools.lru_cache(maxsize=1024)
def undecorated(function: Function) -> Function:
    inner = _inner(function)
    return function if inner is None else undecorated(inner)


class _Replacement:
    """It passes for the function, which a decorator may look at, look up, write to or bind in each call."""

    __slots__ = ("__wrapped__", "mfuse_replacement")

    def __init__(self, function: Function, replacement: Function) -> None:
        object.__setattr__(self, "__wrapped__", function)
        object.__setattr__(self, "mfuse_replacement", replacement)

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("__wrapped__", "mfuse_replacement", "__call__", "__get__")
        return object.__getattribute__(self, name) if is_own else getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __get__(self, instance: object, _owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not args:  # all arguments were bound by name, the module too
            args = (kwargs.pop(self.__wrapped__.__code__.co_varnames[0]),)
        return self.mfuse_replacement(*args, **kwargs)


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
