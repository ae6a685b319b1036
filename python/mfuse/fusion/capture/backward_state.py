"""Tells which of the reads in an autograd function's backward pass may give another value than they did in the trace.

Guards run before the forward pass, and any file may assign to any global after it. So the only values that count as
fixed are code, what the forward pass has put on `ctx`, and the constants of libraries.
"""

import inspect
import linecache
import re
import types
from collections.abc import Collection
from typing import Any

import torch

from mfuse._torch.tracing import UNKNOWN, Load
from mfuse.fusion.capture.assumptions import is_literal

_HOMES_OF_CONSTANTS = ("math", "numpy")
_READERS = (
    *(getattr, hasattr, vars, globals),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype),
    *(torch.are_deterministic_algorithms_enabled, torch.get_float32_matmul_precision),
)


def is_a_setting(owner: Any, name: str, value: Any, libraries: Collection[str]) -> bool:
    """For an attribute."""
    if owner is UNKNOWN or is_literal(owner) or callable(value):
        return False
    if issubclass(type(owner), types.ModuleType):
        if owner.__name__.partition(".")[0] in (*libraries, *_HOMES_OF_CONSTANTS) or type(value) is types.ModuleType:
            return False
    elif issubclass(type(owner), torch.autograd.function.FunctionCtx | torch.Tensor):
        return False
    return not callable(inspect.getattr_static(owner, name, None))


def _is_reassigned(code: types.CodeType, name: str) -> bool:
    statement = re.compile(rf"\b(global|nonlocal)\s[\w\s,]*\b{re.escape(name)}\b")
    return any(map(statement.search, linecache.getlines(code.co_filename)))


def is_a_variable(code: types.CodeType, load: Load) -> bool:
    if (kind := load.kind()) is None:
        return False
    if issubclass(kind, dict | list | set):
        return True
    if not load.is_from_outside:
        return False
    is_code = issubclass(kind, types.ModuleType) or any("__call__" in vars(each) for each in kind.__mro__)
    return not is_code or _is_reassigned(code, load.name)


def reads_a_setting(function: Any) -> bool:
    return any(function is each for each in _READERS)
