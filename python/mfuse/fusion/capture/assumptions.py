"""What a trace has taken for granted and Dynamo does not guard: classes, their functions' code, and folded calls.

Every class that the trace has met is covered, for every name that the traced code mentions. So nothing here depends on
which of them a release of Dynamo overlooks. The check runs at each call of a block, in a few loops of C.
"""

import copy
import operator
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from mfuse.fusion.capture.backward_state import BackwardState

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LITERALS = (bool, int, float, str, bytes, types.NoneType, torch.dtype, torch.device)
_code_of = operator.attrgetter("__code__")


def is_literal(value: Any, containers: tuple[type, ...] = (tuple,)) -> bool:
    if type(value) in containers:
        return all(is_literal(each, containers) for each in (value.items() if type(value) is dict else value))
    return type(value) in _LITERALS


def can_change(kind: type) -> bool:
    is_mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    is_pythons = kind.__module__ in ("abc", "collections.abc", "contextlib", "enum", "functools", "typing")
    return is_mutable and not (is_pythons or issubclass(kind, torch.Tensor) or kind.__module__.startswith("torch._"))


def _function_in(attribute: Any) -> Any:
    if type(attribute) in (staticmethod, classmethod):
        return attribute.__func__
    return attribute.fget if type(attribute) is property else attribute


def _remembered(value: Any) -> Any:
    return copy.deepcopy(value) if is_literal(value, (tuple, list, dict, set)) else value


class TraceAssumptions:
    def __init__(self) -> None:
        self._classes: dict[int, Mapping[str, Any]] = {}  # their attributes, by the class's id
        self._modules: dict[int, Mapping[str, Any]] = {}
        self._globals: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._names = {"forward", "__call__", "__getattr__", "__getattribute__"}
        self._traced: set[types.CodeType] = set()
        self._calls: list[tuple[Callable[[], Any], Any]] = []
        self.backward_states: list[BackwardState] = []

    def add_names(self, *names: str) -> None:
        self._names.update(names)

    def add_code(self, code: types.CodeType) -> bool:
        """False if it has been added before."""
        if code in self._traced:
            return False
        self._traced.add(code)
        self._names.update((code.co_name, *code.co_names))
        return True

    def add_object(self, value: Any) -> None:
        kind = type(value)
        if kind is types.ModuleType:
            if not value.__name__.startswith("torch"):
                self._modules[id(value)] = vars(value)
            return
        for each in (*kind.__mro__, *(value.__mro__ if issubclass(kind, type) else ())):
            if id(each) not in self._classes and can_change(each):
                self._classes[id(each)] = vars(each)

    def add_global(self, space: Mapping[str, Any], name: str) -> None:
        self._globals[id(space), name] = space, name, space[name]

    def add_call(self, call: Callable[[], Any], result: Any) -> None:
        self._calls.append((call, result))

    def add_backward_state(self, state: "BackwardState") -> None:
        self.backward_states.append(state)
        self.add_call(state.is_stale, False)

    def seal(self) -> None:
        """Call when the trace has ended."""
        # Tensors and arrays are inputs of the graph, which Dynamo fetches at each call.
        found = [
            (space, name, value)
            for space in self._classes.values()
            for name, value in space.items()
            if name in self._names and name != "__dict__" and not hasattr(type(value), "__array__")
        ]
        found += self._globals.values()
        self._owners, self._keys = [space for space, _, _ in found], [name for _, name, _ in found]
        self._values = [_remembered(value) for _, _, value in found]
        inner = map(_function_in, self._values)
        self._functions = [each for each in inner if type(each) is types.FunctionType and each.__code__ in self._traced]
        self._codes = list(map(_code_of, self._functions))
        self._spaces = [*self._classes.values(), *self._modules.values()]
        self._present = list(map(frozenset, self._spaces))
        self._sizes = list(map(len, self._spaces))

    def _nothing_that_matters_is_new(self) -> bool:
        for space, present in zip(self._spaces, self._present, strict=True):
            if not self._names.isdisjoint(space.keys() - present):
                return False
        self._sizes = list(map(len, self._spaces))
        return True

    def hold(self) -> bool:
        try:
            return (
                list(map(operator.getitem, self._owners, self._keys)) == self._values
                and all(map(operator.is_, map(_code_of, self._functions), self._codes))
                and (list(map(len, self._spaces)) == self._sizes or self._nothing_that_matters_is_new())
                and (not self._calls or all(call() == result for call, result in self._calls))
            )
        except Exception:  # an attribute is gone, or its new value cannot be compared with the old
            return False
