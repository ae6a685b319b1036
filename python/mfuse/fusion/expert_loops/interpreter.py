"""Runs a loop over experts on values that stand for any routing, and collects what its writes add."""

import ast
import collections
import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mfuse.fusion.capture.assumptions import is_literal
from mfuse.fusion.delta_rule import interpreter as base
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops.outside import LISTS, Outside
from mfuse.fusion.expert_loops.proof import Term, term_of
from mfuse.fusion.expert_loops.statements import stored_names
from mfuse.fusion.expert_loops.tensor_ops import TensorOps
from mfuse.fusion.expert_loops.values import Count, Hit, Hits, IsEmpty, Selection, Symbolic

_STALE = object()  # what an earlier iteration may or may not have set
_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "T", "mT")
_SIZES = (int, torch.SymInt)


class _Continue(Exception):
    pass


def _only_continues(block: Sequence[ast.stmt]) -> bool:
    return len(block) == 1 and isinstance(block[0], ast.Continue)


def _rebinding_add(node: ast.AST) -> tuple[ast.Name, ast.Call] | None:
    """For `out = out.index_add(...)`."""
    match node:
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name() as owner, "index_add")) as call):
            return (owner, call) if name == owner.id else None
    return None


def _temporaries(loop: ast.For) -> set[str]:
    sums = stored_names(node for node in ast.walk(loop) if _rebinding_add(node))
    others = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    counts = collections.Counter(node.id for node in others)
    return {name for name, count in counts.items() if name not in sums or count > 1}


class LoopInterpreter(base.Interpreter):
    """Sizes are the trace's own, so whatever is decided from one becomes a guard."""

    def __init__(self, outside: Outside) -> None:
        self._reads = self._outside_values = outside
        self.terms = terms = list[Term]()
        self.tensors = TensorOps(outside, lambda write: terms.append(term_of(write)))
        self.variables: collections.ChainMap[str, Any] = collections.ChainMap({}, outside)  # type: ignore[arg-type]
        self._frame, self._node = base.Frame(outside.function, self.variables, ()), None
        self._last: ast.stmt | None = None  # of the innermost loop's body

    def _decide(self, *_: Any, **__: Any) -> None:
        pass

    def run_statements(self, statements: Sequence[ast.stmt]) -> None:
        with self._refusing():
            self._block(statements)

    # Expressions

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            test = self._as_test(self._value(node.operand))
            return replace(test, is_negated=not test.is_negated) if isinstance(test, IsEmpty) else not self._truth(test)
        if (value := super()._value(node)) is _STALE:
            raise Unproved("an iteration uses a value of an earlier one")
        return value

    @staticmethod
    def _as_test(value: Any) -> Any:
        return IsEmpty(value.selection, True) if isinstance(value, Count) else value

    def _truth(self, value: Any) -> bool:
        return bool(value) if isinstance(value, torch.SymInt | torch.SymBool) else super()._truth(value)

    def _items(self, iterable: Any) -> list[Any]:
        return self._outside_values.members(iterable) if type(iterable) in LISTS else super()._items(iterable)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Symbolic):
            return self.tensors.call(name, name, [owner], {}) if name in _ATTRIBUTES else base.Method(owner, name)
        if type(owner) is int and name == "item":  # an expert's number that came from a tensor
            return base.Method(owner, "__int__")
        if isinstance(owner, nn.Module):
            return self._outside(self._outside_values.of_module(owner, name))
        if type(owner) in (list, dict):
            raise Unproved(f"it uses {name} of a {type(owner).__name__}")
        return super()._attribute(owner, name)

    def _operate(self, symbol: ast.AST, operands: Sequence[Any], *, in_place: bool = False, part: int = 0) -> Any:
        if (name := base.OPERATORS.get(type(symbol))) is None:
            raise Unproved("it has an operator that mfuse does not follow")
        function = getattr(operator, f"__{name}__")
        if any(isinstance(each, Symbolic) for each in operands):
            in_place &= isinstance(operands[0], Symbolic)
            return self.tensors.call(name + "_" * in_place, function, operands, {})
        if not all(isinstance(each, _SIZES) or is_literal(each, (tuple, torch.Size)) for each in operands):
            raise Unproved("it computes with an object that mfuse cannot follow")
        return function(*operands)

    def _subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Symbolic):
            return self.tensors.call("getitem", operator.getitem, (owner, index), {})
        if type(index) is not int and not (type(index) is slice and type(owner) not in LISTS):
            raise Unproved(f"it indexes a {type(owner).__name__} by something else than a number")
        return self._items(owner)[index] if type(owner) in LISTS else super()._subscript(owner, index)

    def _call_method(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(owner, Symbolic):
            return getattr(owner, name)(*args, **kwargs)
        return self.tensors.call(name, name.removesuffix("_"), (owner, *args), kwargs)

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, nn.Module):
            forward = self._outside_values.forward_of(function)
            if type(function) is not nn.Sequential:
                return self._interpret(forward, (function, *args), kwargs)
            (result,) = args
            for member in self._items(function):
                result = self._call(member, [result], {})
            return result
        if type(function) is functools.partial:
            first, named = self._reads.read(function, ".args", lambda each: (each.args, tuple(each.keywords.items())))
            if not is_literal((first, named)):
                raise Unproved("it calls a partial function that holds an object")
            return self._call(self._reads.attribute(function, "func"), (*first, *args), dict(named) | kwargs)
        name = getattr(function, "__name__", "")
        if any(getattr(home, name, None) is function for home in (torch, F)) and not isinstance(function, type):
            return self.tensors.call(name, function, args, kwargs)
        if function is len and isinstance(args[0], Symbolic):
            return self.tensors.call("size", None, [args[0], 0], {})
        if function is int and isinstance(args[0], Symbolic):
            return self.tensors.call("item", None, args, kwargs)
        if function is len and type(args[0]) in LISTS:
            return len(self._items(args[0]))
        if function is range:
            return range(*(int(each) if isinstance(each, _SIZES) else each for each in args))
        if function is isinstance and isinstance(args[0], Symbolic):
            raise Unproved("it asks for a value's class")
        return super()._call(function, args, kwargs)

    # Statements

    def _store(self, owner: Any, index: Any, value: Any) -> None:
        self.tensors.store(owner, index, value)

    def _with(self, items: Sequence[ast.withitem], body: Sequence[ast.stmt]) -> None:
        match items:
            case [ast.withitem(ast.Call(function, [], []), None)] if self._value(function) is torch.no_grad:
                outer, self.tensors.takes_gradients = self.tensors.takes_gradients, False
                self._block(body)
                self.tensors.takes_gradients = outer
            case _:
                raise Unproved("it has a with block other than `torch.no_grad()`")

    def _iterations_of(self, iterable: Any) -> list[tuple[Any, list[Selection]]]:
        """Each item, and the selections that are not empty when it comes."""
        if not isinstance(iterable, Hits):
            return [(item, []) for item in self._items(iterable)]
        experts = range(iterable.classes)
        return [(Hit(each) if iterable.is_matrix else each, [Selection(iterable.ids, each)]) for each in experts]

    def _loop(self, loop: ast.For) -> None:
        """An iteration may not happen, or end early. So it must leave nothing behind but its writes."""
        tensors, stale = self.tensors, dict.fromkeys(_temporaries(loop), _STALE)
        iterations = self._iterations_of(self._value(loop.iter))
        outer = self._last, tensors.conditions, tensors.rows.iteration
        for item, conditions in iterations:
            self.variables.maps[0].update(stale)
            self._last, tensors.conditions, tensors.rows.iteration = loop.body[-1], outer[1] + conditions, object()
            self._assign(loop.target, item)
            try:
                self._block(loop.body)
            except _Continue:
                continue
        self.variables.maps[0].update(stale)
        self._last, tensors.conditions, tensors.rows.iteration = outer

    def _branch(self, node: ast.If) -> None:
        """A branch on an expert's having no tokens must end the iteration. The other one is followed."""
        test, self._node = self._as_test(self._value(node.test)), node
        if not isinstance(test, IsEmpty):
            self._block(node.body if self._truth(test) else node.orelse)
            return
        with_tokens, without = (node.body, node.orelse) if test.is_negated else (node.orelse, node.body)
        is_in_loop = self._last is not None and not self._frame.calls
        if not (_only_continues(without) or (not without and node is self._last)) or not is_in_loop:
            raise Unproved("it does something for an expert without tokens")
        self.tensors.conditions = [*self.tensors.conditions, test.selection]
        self._block(with_tokens)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            self._node, is_own = node, not self._frame.calls
            if isinstance(node, ast.For) and is_own and not node.orelse:
                self._loop(node)
            elif isinstance(node, ast.Continue) and is_own and self.tensors.takes_gradients:
                raise _Continue
            elif isinstance(node, ast.If):
                self._branch(node)
            elif is_own and (found := _rebinding_add(node)):
                owner, call = found
                given = self._values([owner, *call.args])
                self.tensors.index_add(*given, **self._keywords(call.keywords), rebinds=owner.id)
            elif isinstance(node, ast.Try | ast.Raise | ast.For) or (is_own and isinstance(node, ast.Return)):
                raise Unproved(f"it has a kind of statement that mfuse does not follow ({type(node).__name__})")
            else:
                super()._block([node])
