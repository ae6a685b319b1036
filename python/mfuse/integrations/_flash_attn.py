"""The public functions of flash_attn (FlashAttention-2) and of flash_attn_interface (FlashAttention-3).

Their tensors are [batch, positions, heads, width], or [tokens, heads, width] with `cu_seqlens`. A packed one has an
axis of 3 or 2 before the heads.
"""

import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple

_MODULES = ("flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn_3.flash_attn_interface")
_NAMES = frozenset(
    f"flash_attn_{varlen}{packed}func" for varlen in ("", "varlen_") for packed in ("", "kvpacked_", "qkvpacked_")
)
# Without the first, FlashAttention-2 may align a causal mask to the top left. Without the second, FlashAttention-3 may
# return a pair.
_RECENT = frozenset(("window_size", "return_attn_probs"))
_OPERANDS = ("q", "k", "v", "kv", "qkv")
_BOUNDARIES = ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k")
_LONGEST = ("max_seqlen", "max_seqlen_q", "max_seqlen_k")  # they only size a launch
_SETTINGS = ("causal", "window_size", "softmax_scale", "softcap", "dropout_p", "deterministic")


class Call(NamedTuple):
    operands: list[Any]
    boundaries: list[Any]
    settings: tuple[Any, ...]  # as `_SETTINGS` lists them; None for one that the function lacks
    extras: list[str]  # the other arguments that are given, such as alibi_slopes
    returns_more: bool  # than the result
    is_laid_out_like_query: bool  # its result, which is otherwise contiguous


def is_public(function: Any) -> bool:
    # `functools.wraps` gives a script's wrapper the name and the module, but not the globals.
    if type(function) is not FunctionType or function.__code__.co_name not in _NAMES:
        return False
    return function.__globals__.get("__name__") in _MODULES and set(function.__code__.co_varnames) >= _RECENT


def _is_same(given: Any, default: Any) -> bool:
    return type(given) is type(default) and bool(given == default)


def read(function: FunctionType, arguments: Mapping[str, Any]) -> Call:
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    given, known = defaults | dict(arguments), {*_OPERANDS, *_BOUNDARIES, *_LONGEST, *_SETTINGS}
    return Call(
        [given[name] for name in _OPERANDS if name in given],
        [given[name] for name in _BOUNDARIES if name in given],
        tuple(map(given.get, _SETTINGS)),
        [name for name, each in given.items() if name not in known and not _is_same(each, defaults[name])],
        given["return_attn_probs"] is not False,
        function.__globals__["__name__"] == _MODULES[0],
    )


def for_comparison(arguments: Mapping[str, Any], operands: list[Any], boundaries: list[Any]) -> dict[str, Any]:
    """The arguments of the same call without dropout, on these tensors."""
    names = [name for name in (*_OPERANDS, *_BOUNDARIES) if name in arguments]
    changed = dict.fromkeys(_LONGEST, max(map(len, operands))) | {"dropout_p": 0.0}
    changed |= dict(zip(names, [*operands, *boundaries], strict=True))
    return {name: changed.get(name, each) for name, each in arguments.items()}
