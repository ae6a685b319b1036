"""Makes one node of a call that Dynamo would trace into."""

import contextlib
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .names import Reads, find
from .tracing import UNKNOWN, TracedCall, field_of, is_a_tensor, object_of

_WRAP = "torch._dynamo.variables.builder:wrap_fx_proxy"
_SYMBOL = "torch._dynamo.variables.tensor:SymNodeVariable"
_PARTIAL = "torch._dynamo.variables.functions:FunctoolsPartialVariable"
_BUILD = "torch._dynamo.variables.base:VariableTracker.build"

READS: Reads = {"PythonCall": [_WRAP, _SYMBOL, _PARTIAL, _BUILD]}


class InTrace:
    """What a call and a statement both ask of Dynamo's translator."""

    _translator: Any

    @staticmethod
    def constant(variable: Any) -> Any:
        return variable.as_python_constant() if variable.is_python_constant() else UNKNOWN

    @property
    def module_id(self) -> int:
        """That of the innermost submodule that is running, or 0."""
        with contextlib.suppress(StopIteration, ValueError):
            return int(next(reversed(self._translator.nn_module_stack)).partition("@")[0])
        return 0

    def _guard(self, source: Any, method: Callable[[Any], bool]) -> None:
        """The graph holds while `method` is true of the source, and its object lives. Dynamo never frees a guard."""
        reference = weakref.WeakMethod(method)

        def holds(root: Any) -> bool:
            return (alive := reference()) is not None and alive(root)

        def add(builder: Any, guard: Any) -> None:
            builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{guard.name} computes the same"], None)

        self._translator.output.guards.add(source.make_guard(add))


class PythonCall(InTrace):
    """Of a Python function or method. Its arguments are Dynamo's variables, which the methods here can read."""

    def __init__(self, call: TracedCall, function: Any, receiver: Any, source: Any, args: Any, kwargs: Any) -> None:
        self._call, self._translator, self._source = call, call.parts[0], source
        self.function: types.FunctionType = function
        self.receiver = receiver  # None for a function
        self.root = function if receiver is None else receiver  # what a guard can be put on
        self.args: list[Any] = args
        self.kwargs: dict[str, Any] = kwargs

    @classmethod
    def of(cls, call: TracedCall, tensors: int) -> "PythonCall | None":
        """None unless it has so many tensors, and Dynamo can fetch its root again."""
        _, callee, args, kwargs = call.parts
        while type(callee) is find(_PARTIAL):
            callee, args, kwargs = callee.func.realize(), [*callee.args, *args], {**callee.keywords, **kwargs}
        if len(args) + len(kwargs) < tensors or sum(map(cls.is_tensor, (*args, *kwargs.values()))) < tensors:
            return None
        owner, inner = field_of(callee, "obj", "im_self"), field_of(callee, "im_func")
        function = object_of(callee if inner is UNKNOWN else inner)
        if type(function) is not types.FunctionType:
            return None
        receiver, source = (None, callee.source) if owner is UNKNOWN else (object_of(owner), owner.source)
        if receiver is UNKNOWN or source is None:
            return None
        return cls(call, function, receiver, source, list(args), dict(kwargs))

    @staticmethod
    def is_tensor(variable: Any) -> bool:
        return is_a_tensor(variable) or isinstance(object_of(variable), torch.Tensor)

    @staticmethod
    def is_computed(variable: Any) -> bool:
        """A tensor, or a number that changes from call to call. Asking puts guards on it."""
        variable = variable.realize()
        return is_a_tensor(variable) or type(variable) is find(_SYMBOL)

    @staticmethod
    def example(variable: Any) -> Any:
        return variable.as_proxy().node.meta.get("example_value")

    def attribute(self, variable: Any, name: str) -> Any:
        """Traces `getattr(variable, name, None)`, guards included."""
        function, *constants = (find(_BUILD)(self._translator, each) for each in (getattr, name, None))
        return function.call_function(self._translator, [variable, *constants], {}).realize()

    def guard_callee(self) -> None:
        """As tracing it would."""
        self._call.parts[1].realize()
        self._call.guard_function()

    def guard_root(self, method: Callable[[Any], bool]) -> None:
        self._guard(self._source, method)

    def make_opaque(self, target: Callable[..., Any], tensors: Sequence[Any]) -> fx.Node:
        """Makes `target(*tensors)` the call's result."""
        proxies = tuple(each.as_proxy() for each in tensors)
        proxy = self._translator.output.create_proxy("call_function", lambda *given: target(*given), proxies, {})
        self._translator.push(find(_WRAP)(self._translator, proxy))
        self._call.is_done = True
        node: fx.Node = proxy.node
        return node
