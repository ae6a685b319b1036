"""Redirects a function that was made for one model, such as a closure that a trainer has set as its `forward`.

Others may hold it by then, as Accelerate's wrappers do. So the function object stays, and its code is exchanged.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_TARGET = "mfuse_target"


@functools.cache
def _relaying_code(variables: tuple[str, ...], switch: str) -> CodeType:
    """Code must have as many free variables as its function has cells."""
    source = f"""
def enclosing({", ".join(variables)}):
    def forward(*args, {switch}, {_TARGET}, **kwargs):
        if False:
            [{", ".join(variables)}]
        return {_TARGET}(*args, {switch}={switch}, **kwargs)
    return forward
"""
    names: dict[str, Any] = {}
    exec(compile(source, "<mfuse relay>", "exec"), names)
    code: CodeType = names["enclosing"](*variables).__code__
    return code


def copy_of(function: FunctionType, **other_globals: Any) -> FunctionType:
    """It shares the function's cells."""
    names = function.__globals__ | other_globals if other_globals else function.__globals__
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_redirected(function: FunctionType) -> bool:
    return _TARGET in (function.__kwdefaults__ or ())


def redirect(function: FunctionType, switch: str, target: Callable[..., Any]) -> None:
    """Its calls go to `target(the function as written, ...)`. It keeps `switch`, a keyword that it is known by."""
    original = copy_of(function)
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), _TARGET: functools.partial(target, original)}
    function.__code__ = _relaying_code(function.__code__.co_freevars, switch)


def restore(function: FunctionType) -> None:
    if is_redirected(function):
        (original,) = (function.__kwdefaults__ or {})[_TARGET].args
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
