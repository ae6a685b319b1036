"""The public `chunk_gated_delta_rule` of flash-linear-attention, whose Triton kernels are faster than our op."""

from types import FunctionType
from typing import Any

BOUNDARIES = "cu_seqlens"
KEPT = "it calls flash-linear-attention's chunk_gated_delta_rule, which keeps its own kernels"


def _is_within(function: Any, package: str) -> bool:
    # `functools.wraps` gives a script's wrapper fla's name and module, but not its globals.
    return type(function) is FunctionType and f"{function.__globals__.get('__name__')}.".startswith(f"{package}.")


def is_wrapper(function: Any) -> bool:
    """One of its own decorators, such as that which chooses a backend."""
    return _is_within(function, "fla") and hasattr(function, "__wrapped__")


def is_the_rule(function: FunctionType) -> bool:
    return _is_within(function, "fla.ops.gated_delta_rule") and function.__code__.co_name == "chunk_gated_delta_rule"
