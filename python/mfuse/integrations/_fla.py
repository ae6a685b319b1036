"""flash-linear-attention's `chunk_gated_delta_rule` and `causal_conv1d`, whose arguments say what they compute."""

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from mfuse.integrations._conv_spelling import ConvSpelling

BOUNDARIES = "cu_seqlens"
OPERANDS = ("q", "k", "v", "g", "beta", "initial_state")
_SHARED = (*OPERANDS, BOUNDARIES, "scale", "output_final_state", "use_qk_l2norm_in_kernel")  # with our op
TENSOR_HINTS = ("cu_seqlens_cpu", "chunk_indices")
_HINTS = (*TENSOR_HINTS, "disable_recompute", "chunk_size")  # they change no result
CONVOLUTION = ConvSpelling(
    "flash-linear-attention's causal_conv1d",
    time_axis=1,
    documents=BOUNDARIES,
    has_an_id_for_each_token=False,
    hints=(*TENSOR_HINTS, "backend"),
    is_pair=True,
    is_compiled_on_first_use=True,
)


def _is_within(function: Any, package: str) -> bool:
    # `functools.wraps` gives a script's wrapper fla's name and module, but not its globals.
    return type(function) is FunctionType and f"{function.__globals__.get('__name__')}.".startswith(f"{package}.")


def is_wrapper(function: Any) -> bool:
    """One of its own decorators, such as that which chooses a backend."""
    return _is_within(function, "fla") and hasattr(function, "__wrapped__")


def is_the_rule(function: FunctionType) -> bool:
    return _is_within(function, "fla.ops.gated_delta_rule") and function.__code__.co_name == "chunk_gated_delta_rule"


def is_the_convolution(function: Any) -> bool:
    """Its `ShortConvolution` calls it too."""
    while is_wrapper(function):
        function = function.__wrapped__
    return _is_within(function, "fla.modules") and function.__code__.co_name == "causal_conv1d"


def read_arguments(function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | str:
    """Those that our op has too, by name. Or what else the call asks for."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"it is called wrongly: {error}"
    bound.apply_defaults()
    others = []
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:  # it ignores the keywords that its code does not name
            others += [key for key, each in value.items() if key in function.__code__.co_consts and each]
        elif name not in _SHARED and value != parameter.default:
            others.append(name)
    if unknown := [name for name in others if name not in _HINTS]:
        return f"our op has no {unknown[0]}"
    return {name: bound.arguments.get(name) for name in _SHARED}
