"""Gives any call that Dynamo is about to trace another result, as fusion/pieces does."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import constrain_range, statically_known_true

from .names import Reads, find
from .opaque_calls import InTrace, PythonCall
from .tracing import TracedCall, field_of, is_a_tensor, replaced

_WRAP = "torch._dynamo.variables.builder:wrap_fx_proxy"
_TUPLE = "torch._dynamo.variables.lists:TupleVariable"
_SEQUENCE = "torch._dynamo.variables.lists:BaseListVariable"
_NEW_SCOPE = "torch._dynamo.current_scope_id:enter_new_scope"
_EFFECTS = "torch._dynamo.side_effects:SideEffects"

READS: Reads = {
    "AnyCall": [
        _WRAP,
        _TUPLE,
        _SEQUENCE,
        _NEW_SCOPE,
        f"{_EFFECTS}.store_attr",
        f"{_EFFECTS}.check_allowed_side_effect",
    ],
}


class AnyCall(InTrace):
    """Its arguments are Dynamo's variables. A tensor whose method is called is the first."""

    is_tensor, example = staticmethod(PythonCall.is_tensor), staticmethod(PythonCall.example)

    def __init__(self, call: TracedCall) -> None:
        self._call, (self._translator, callee, args, kwargs) = call, call.parts
        receiver = field_of(callee, "obj")
        self.has_a_tensor_as_receiver = is_a_tensor(receiver)
        self.args: list[Any] = [receiver] * self.has_a_tensor_as_receiver + list(args)
        self.kwargs: dict[str, Any] = dict(kwargs)
        self.graph: fx.Graph = call.graph

    @property
    def end(self) -> tuple[int | None, int | None]:
        """Its line and column in the source. Python 3.10 does not tell."""
        positions = self._translator.current_instruction.positions
        return getattr(positions, "end_lineno", None), getattr(positions, "end_col_offset", None)

    @property
    def function_around(self) -> tuple[types.CodeType, dict[str, Any]]:
        """Its code and its globals. A comprehension counts as a part of the function that runs it."""
        translator = self._translator
        while translator.f_code.co_name in ("<listcomp>", "<genexpr>") and getattr(translator, "parent", None):
            translator = translator.parent
        return translator.f_code, translator.f_globals

    @staticmethod
    def node(variable: Any) -> fx.Node:
        return variable.as_proxy().node  # type: ignore[no-any-return]

    @staticmethod
    def items(variable: Any) -> list[Any]:
        """Of a list or a tuple."""
        return list(variable.items) if isinstance(variable.realize(), find(_SEQUENCE)) else []

    def settled(self, variable: Any) -> Any:
        """A constant, or True for a comparison of sizes that always holds."""
        example = self.example(variable) if PythonCall.is_computed(variable) else None
        is_true = isinstance(example, torch.SymBool) and statically_known_true(example)
        return is_true or self.constant(variable)

    def unknown_size(self, at_least: int) -> Any:
        """The trace fails if the code decides anything else from it. No node that is kept may have it."""
        shapes = self._translator.output.shape_env
        with shapes.ignore_fresh_unbacked_symbols():
            size = shapes.create_unbacked_symint()
        constrain_range(size, min=at_least)
        return size

    @staticmethod
    @contextlib.contextmanager
    def refusing_side_effects() -> Iterator[None]:
        """In it, the trace fails if the code changes a Python object from before."""

        def store_attr(theirs: Any, effects: Any, item: Any, *others: Any, **options: Any) -> None:
            effects.check_allowed_side_effect(item)  # newer releases put this off, if the value is a constant
            theirs(effects, item, *others, **options)

        with find(_NEW_SCOPE)(), replaced(find(_EFFECTS), "store_attr", store_attr):
            yield

    def opaque(self, target: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        """The variable for `target(*tensors)`, which is one node."""
        proxies = tuple(each.as_proxy() for each in tensors)
        proxy = self._translator.output.create_proxy("call_function", lambda *given: target(*given), proxies, {})
        return find(_WRAP)(self._translator, proxy)

    def give(self, variable: Any) -> None:
        self._translator.push(variable)
        self._call.is_done = True

    def give_tuple(self, variables: Sequence[Any]) -> None:
        self.give(find(_TUPLE)(list(variables)))

    def give_contiguous(self, tensor: Any) -> None:
        self.give(tensor.call_method(self._translator, "contiguous", [], {}))
