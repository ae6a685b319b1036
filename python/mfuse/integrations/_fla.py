"""The public `chunk_gated_delta_rule` of flash-linear-attention, whose Triton kernels cannot be traced."""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

TENSORS = ("q", "k", "v", "g", "beta", "initial_state", "cu_seqlens")
SCALE, NORMALIZE, FINAL_STATE = "scale", "use_qk_l2norm_in_kernel", "output_final_state"
# These only save it work, or hold the other keywords.
_WITHOUT_EFFECT = ("cu_seqlens_cpu", "chunk_indices", "chunk_size", "kwargs")


def _is_within(function: Any, package: str) -> bool:
    # `functools.wraps` gives a script's wrapper fla's name and module, but not its globals.
    return type(function) is FunctionType and f"{function.__globals__.get('__name__')}.".startswith(f"{package}.")


def is_wrapper(function: Any) -> bool:
    """One of its own decorators, such as that which chooses a backend."""
    return _is_within(function, "fla") and hasattr(function, "__wrapped__")


def is_the_rule(function: FunctionType) -> bool:
    return _is_within(function, "fla.ops.gated_delta_rule") and function.__code__.co_name == "chunk_gated_delta_rule"


def unknown_option(arguments: Mapping[str, Any]) -> str | None:
    """One that is set and may change the formula or a layout, as `head_first` and `use_gate_in_kernel` do."""
    known = (*TENSORS, SCALE, NORMALIZE, FINAL_STATE, *_WITHOUT_EFFECT)
    return next((name for name, each in arguments.items() if name not in known and each not in (None, False)), None)
