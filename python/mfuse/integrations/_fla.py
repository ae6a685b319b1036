"""flash-linear-attention's `chunk_gated_delta_rule` and `causal_conv1d`, whose arguments say what they compute."""

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from mfuse.integrations._conv_spelling import ConvSpelling

BOUNDARIES = "cu_seqlens"
OPERANDS = ("q", "k", "v", "g", "beta", "initial_state")
_SHARED = (*OPERANDS, BOUNDARIES, "scale", "output_final_state", "use_qk_l2norm_in_kernel")  # with our op
# With these, g and beta come before their activations, as in its own layer.
_GATES = ("use_gate_in_kernel", "A_log", "dt_bias", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
_TRANSPOSED = ("state_v_first", "transpose_state_layout")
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
    """Those that our op has too, by name, with the gates' `decay` and `beta_limit`. Or what else the call asks for."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"it is called wrongly: {error}"
    bound.apply_defaults()
    others: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:  # it ignores the keywords that its code does not name
            others |= {key: each for key, each in value.items() if key in function.__code__.co_consts and each}
        elif name not in _SHARED and value != parameter.default:
            others[name] = value
    shared = {name: bound.arguments.get(name) for name in _SHARED}
    has_states = shared["initial_state"] is not None or shared["output_final_state"]
    known = *_HINTS, *_GATES, *(() if has_states else _TRANSPOSED)
    if unknown := [name for name in others if name not in known]:
        return f"our op has no {unknown[0]}"
    has_decay, log_rate, bias, has_sigmoid, is_doubled = map(others.get, _GATES)
    if (has_decay and log_rate is None) or (is_doubled and not has_sigmoid):
        return "it is called wrongly"
    decay = [each for each in (log_rate, bias) if has_decay and each is not None]
    return shared | {"decay": decay, "beta_limit": (2 if is_doubled else 1) if has_sigmoid else 0}
