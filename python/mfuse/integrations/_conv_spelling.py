"""How a library spells the short causal convolution. Its first arguments are `x`, `weight` and `bias`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_SILU = ("silu", "swish")


class ConvSpelling(NamedTuple):
    title: str
    time_axis: int  # of x and the result; the weight is [channels, taps]
    documents: str  # the argument that keeps packed documents apart
    has_an_id_for_each_token: bool  # in that argument, which otherwise has the boundaries of one row's documents
    hints: tuple[str, ...]  # arguments that change no result
    is_pair: bool  # of the result and a final state
    is_compiled_on_first_use: bool

    @property
    def operands(self) -> tuple[str, ...]:
        return "x", "weight", "bias", self.documents

    @staticmethod
    def has_silu(arguments: Mapping[str, Any]) -> bool:
        return arguments.get("activation") in _SILU

    def unknown_option(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> str | None:
        """The first of these arguments that asks for more than a convolution and a SiLU."""
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        for name, each in arguments.items():
            is_idle = each is None or each is defaults.get(name)
            if not (is_idle or name in (*self.operands, *self.hints) or (name == "activation" and each in _SILU)):
                return name
        return None
