"""Runs a function's source on fake tensors, for the part of Python that has no side effects.

Unlike a trace of a real call, this sees each read of a global, and each decision that is made from a size.
"""

import ast
import collections
import contextlib
import inspect
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import exception_origin
from mfuse.fusion.capture.assumptions import is_literal
from mfuse.fusion.delta_rule import formula
from mfuse.fusion.delta_rule.decisions import Decisions, Kind
from mfuse.fusion.delta_rule.formula import TooLong, Tracer
from mfuse.fusion.delta_rule.reads import Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.delta_rule.source import Definition, definition_of
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.graph.einops_calls import name_in_einops

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitAnd: "and", ast.BitOr: "or"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.USub: "neg", ast.Invert: "invert"},
}
_TENSOR_FIELDS = ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu")
_METHODS = {
    Tensor: ("size", "dim", "numel"),
    list: ("append", "extend"),
    dict: ("get", "pop"),
}
_ROUNDINGS = (int, math.ceil, math.floor)
_QUESTIONS = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting)
_SEQUENCES = (list, tuple, torch.Size, range)
_NUMBERS = (int, float)


class Unread:
    """A tensor that is none of the rule's operands. The code may only pass it on."""


class Frame(NamedTuple):
    function: Any  # whose globals and closure the code sees
    variables: collections.ChainMap[str, Any]
    calls: tuple[Hashable, ...]

    def inner(self) -> "Frame":
        return self._replace(variables=self.variables.new_child())


class _Closure(NamedTuple):
    definition: Definition
    frame: Frame
    defaults: dict[str, Any]


class Method(NamedTuple):
    owner: Any
    name: str


class _Autocast(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]


class _Return(Exception):
    pass


def _is_among(value: Any, others: Sequence[Any]) -> bool:
    return any(value is each for each in others)


def _is_constant(value: Any) -> bool:
    return is_literal(value, (tuple, list, torch.Size))


def _defaults(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = reversed([*arguments.posonlyargs, *arguments.args])
    pairs = (
        *zip(positional, reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    )
    return {parameter.arg: default for parameter, default in pairs if default is not None}


def _signature(arguments: ast.arguments) -> inspect.Signature:
    kinds, optional = inspect.Parameter, _defaults(arguments)
    groups = (
        (arguments.posonlyargs, kinds.POSITIONAL_ONLY),
        (arguments.args, kinds.POSITIONAL_OR_KEYWORD),
        (filter(None, [arguments.vararg]), kinds.VAR_POSITIONAL),
        (arguments.kwonlyargs, kinds.KEYWORD_ONLY),
        (filter(None, [arguments.kwarg]), kinds.VAR_KEYWORD),
    )
    return inspect.Signature(
        [
            inspect.Parameter(each.arg, kind, default=None if each.arg in optional else kinds.empty)
            for group, kind in groups
            for each in group
        ]
    )


class Interpreter:
    """For one trace."""

    def __init__(self, tracer: Tracer, reads: Reads, decisions: Decisions) -> None:
        self._tracer, self._reads, self._decisions = tracer, reads, decisions
        self._iterations = 0
        self._frame: Frame
        self._node: ast.expr | ast.stmt | None = None  # the latest that has had an effect, or may fail

    def _source(self) -> str:
        return source_line([(self._frame.function.__code__.co_filename, self._node.lineno)]) if self._node else ""

    def _decide(
        self, kind: Kind, operands: Any, outcome: Hashable, part: int = 0, compared: Sequence[Any] = ()
    ) -> None:
        reach = max((abs(each) for each in compared if type(each) in _NUMBERS), default=0)
        place = *self._frame.calls, self._node, part
        self._decisions.add(place, self._source(), kind, repr(operands), outcome, reach)

    def run(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._frame = Frame(function, collections.ChainMap(), ())
        with self._refusing():
            return self._call(function, args, kwargs)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Turns any error into a refusal that has its line."""
        try:
            yield
            return
        except Exception as error:
            if isinstance(error, TooLong) or exception_origin.is_from_a_signal(error):
                raise
            cause = str(error) if isinstance(error, Unproved) else f"it fails with {exception_origin.headline(error)}"
        refusal = Unproved(cause)
        refusal.source = self._source()
        raise refusal

    # Calls

    def _enter(
        self, definition: Definition, frame: Frame, default: Callable[[str], Any], args: Any, kwargs: Any
    ) -> Any:
        bound = _signature(definition.args).bind(*args, **kwargs)
        missing = {name: default(name) for name in _defaults(definition.args) if name not in bound.arguments}
        bound.apply_defaults()
        frame.variables.update(bound.arguments, **missing)
        outer = self._frame, self._node
        self._frame, result = frame._replace(calls=(*self._frame.calls, self._node)), None
        if isinstance(definition, ast.Lambda):
            result = self._value(definition.body)
        else:
            try:
                self._block(definition.body)
            except _Return as returned:
                (result,) = returned.args
        self._frame, self._node = outer
        return result

    def _call_method(self, owner: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(owner) is dict and type(args[0]) is not str:
            raise Unproved("it looks a number up in a dict")
        if not isinstance(owner, Tensor) or name in _METHODS[Tensor]:
            return getattr(owner, name)(*args, **kwargs)

        def method(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        return self._op(name.removesuffix("_"), method, (owner, *args), kwargs, writes=name.endswith("_"))

    def _op(self, name: str, function: Any, args: Sequence[Any], kwargs: Any, *, writes: bool = False) -> Any:
        result = self._tracer.run(name, function, args, kwargs, writes=writes)
        if name == "split":
            axis = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            self._decide(Kind.COUNT, args[0].shape[axis], len(result))
        return result

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is zip:
            lengths = [len(self._items(each)) for each in args]
            self._decide(Kind.LIMIT, lengths, len(set(lengths)) > 1)
            return list(zip(*map(self._items, args), strict=False))
        if function is map and len(args) == 2:
            return [self._call(args[0], [each], {}) for each in self._items(args[1])]
        if _is_among(function, (list, tuple, enumerate, reversed)) and args:
            return (tuple if function is tuple else list)(function(self._items(args[0]), *args[1:], **kwargs))
        if _is_among(function, (len, isinstance, slice, list)):
            if args and not (isinstance(args[0], (Tensor, dict, *_SEQUENCES)) or is_literal(args[0])):
                raise Unproved("it looks at an object, or at a tensor that is none of the rule's operands")
            return function(*args)
        if function is bool:
            return self._truth(*args)
        if kwargs or not _is_among(function, (range, min, max, float, math.sqrt, *_ROUNDINGS)):
            raise Unproved(f"it calls {getattr(function, '__name__', 'an object')}, which mfuse does not follow")
        if not _is_constant(tuple(args)):
            raise Unproved("it reads a tensor's values")
        result = function(*args)
        if function is range:
            self._decide(Kind.COUNT, args, len(result))
        elif function is min or function is max:
            self._decide(Kind.CHOICE, args, list(args if len(args) > 1 else args[0]).index(result))
        elif _is_among(function, _ROUNDINGS):
            self._decide(Kind.CHOICE, args, result)
        return result

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name := formula.name_of(function) or name_in_einops(function):
            return self._op(name, function, args, kwargs)
        if _is_among(function, _QUESTIONS):
            return False
        if function is torch.autocast:
            return _Autocast(args, kwargs)
        if type(function) is Method:
            return self._call_method(*function, args, kwargs)
        if type(function) is _Closure:
            return self._enter(function.definition, function.frame.inner(), function.defaults.__getitem__, args, kwargs)
        if type(function) is MethodType:
            function, owner = self._reads.parts_of(function)
            return self._call(function, (owner, *args), kwargs)
        if _torch.dynamo.is_wrapper(function):
            return self._call(self._reads.attribute(function, "__wrapped__"), args, kwargs)
        if type(function) is not FunctionType or str(function.__globals__.get("__name__")).split(".")[0] == "torch":
            return self._call_builtin(function, args, kwargs)
        return self._interpret(function, args, kwargs)

    def _interpret(self, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        frame = Frame(function, collections.ChainMap(), ())
        return self._enter(
            definition_of(function),
            frame,
            lambda name: self._outside(self._reads.default(function, name)),
            args,
            kwargs,
        )

    # Expressions

    @staticmethod
    def _outside(value: Any) -> Any:
        """One that has been read, and is guarded only by its class unless it is a literal."""
        if not is_literal(value) and isinstance(value, Tensor | list | tuple | dict | set | range | slice):
            raise Unproved(f"it reads a {type(value).__name__} that is not one of its arguments")
        return value

    def _items(self, iterable: Any) -> list[Any]:
        if isinstance(iterable, Tensor):
            return list(self._op("unbind", torch.unbind, [iterable], {}))
        if type(iterable) not in _SEQUENCES:
            raise Unproved(f"it loops over a {type(iterable).__name__}")
        return list(iterable)

    def _truth(self, value: Any) -> bool:
        if type(value) in _NUMBERS or type(value) in (*_SEQUENCES, dict):
            self._decide(Kind.CHOICE, value if type(value) in _NUMBERS else len(value), bool(value), part=-1)
        elif not is_literal(value):
            raise Unproved("it branches on a tensor's values, or on an object")
        return bool(value)

    def _test(self, node: ast.expr) -> bool:
        value, self._node = self._value(node), node
        return self._truth(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Tensor):
            if name == "mT":
                return self._op(name, operator.attrgetter(name), [owner], {})
            if name not in _TENSOR_FIELDS and not inspect.isroutine(getattr(Tensor, name, None)):
                raise Unproved(f"it reads a tensor's {name}")
            return getattr(owner, name) if name in _TENSOR_FIELDS else Method(owner, name)
        if name in _METHODS.get(type(owner), ()):
            return Method(owner, name)
        if type(owner) is torch.device and name == "type":
            return owner.type
        if type(owner) is Unread:
            raise Unproved("it reads a tensor that is none of the rule's operands")
        if not self._reads.knows(owner):
            raise Unproved(f"it uses {name} of a {type(owner).__name__}")
        return self._outside(self._reads.attribute(owner, name))

    def _operate(self, symbol: ast.AST, operands: Sequence[Any], *, in_place: bool = False, part: int = 0) -> Any:
        if (name := OPERATORS.get(type(symbol))) is None:
            raise Unproved("it has an operator that is no part of the rule")
        function = getattr(operator, f"__{'i' * in_place}{name}__")
        if any(isinstance(each, Tensor) for each in operands):
            return self._op(name, function, operands, {}, writes=in_place and isinstance(operands[0], Tensor))
        is_join = name in ("add", "mul") and all(type(each) in (*_SEQUENCES, int) for each in operands)
        if not (is_join or _is_constant(tuple(operands))):
            raise Unproved("it computes with an object that mfuse cannot follow")
        result = function(*operands)
        if name in ("and", "or") and type(result) is not bool:
            raise Unproved("it computes with a number's bits")
        if name in ("floordiv", "mod"):
            self._decide(Kind.CHOICE, operands, operands[0] // operands[1])
        elif name in ("lt", "le", "gt", "ge"):
            self._decide(Kind.CHOICE, operands, result, part, compared=operands)
        elif name in ("eq", "ne"):  # two sizes that vary and are always equal are one size
            differ = operands[0] != operands[1]
            self._decide(Kind.LIMIT, operands, differ, part, compared=operands if differ else ())
        return result

    def _compare(self, node: ast.Compare) -> Any:
        left, result = self._value(node.left), True
        for part, (symbol, comparator) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if not self._truth(result):
                break
            right, self._node = self._value(comparator), node
            if isinstance(symbol, ast.Is | ast.IsNot) and any(
                each is None or type(each) is bool for each in (left, right)
            ):
                result = (left is right) == isinstance(symbol, ast.Is)
            elif isinstance(symbol, ast.In | ast.NotIn) and _is_constant((left, keys := self._keys(right))):
                result = (left in keys) == isinstance(symbol, ast.In)
                self._decide(Kind.CHOICE, (left, keys), result, part, compared=keys)
            else:
                result = self._operate(symbol, (left, right), part=part)
            left = right
        return result

    def _keys(self, container: Any) -> list[Any]:
        return list(container) if type(container) is dict else self._items(container)

    def _decide_slices(self, owner: Any, index: Any) -> None:
        """A slice that always ends past its tensor's end would cut a longer one."""
        items = [each for each in (index if type(index) is tuple else (index,)) if each is not None]
        sizes = owner.shape if isinstance(owner, Tensor) else [len(owner)]
        skip = next((at for at, each in enumerate(items) if each is Ellipsis), len(items))
        for at, item in enumerate(items):
            if type(item) is slice:
                size = sizes[at if at < skip else at - len(items)]
                ends = [abs(end) for end in (item.start, item.stop, item.step) if type(end) is int]
                if ends:
                    self._decide(Kind.LIMIT, (size, item), max(ends) > size, at)

    def _subscript(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Tensor):
            result = self._op("getitem", operator.getitem, (owner, index), {})
        elif type(owner) in _SEQUENCES or (type(owner) is dict and type(index) is str):
            result = owner[index]
        else:
            raise Unproved(f"it indexes a {type(owner).__name__}")
        self._decide_slices(owner, index)
        return result

    def _each(self, target: ast.expr, items: Sequence[Any]) -> Iterator[None]:
        self._node, outer = target, self._tracer.iteration
        self._decide(Kind.COUNT, len(items), len(items))
        for item in items:
            self._iterations += 1
            self._tracer.iteration = self._iterations
            self._assign(target, item)
            yield
        self._tracer.iteration = outer

    def _comprehension(self, element: ast.expr, loop: ast.comprehension) -> list[Any]:
        items, outer = self._items(self._value(loop.iter)), self._frame
        self._frame, results = outer.inner(), []
        for item in items:
            self._assign(loop.target, item)
            if all(map(self._test, loop.ifs)):
                results.append(self._value(element))
        self._frame = outer
        return results

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        return [
            value
            for node in nodes
            for value in (
                self._items(self._value(node.value)) if isinstance(node, ast.Starred) else [self._value(node)]
            )
        ]

    def _keywords(self, keywords: Sequence[ast.keyword]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for each in keywords:
            value = self._value(each.value)
            found = dict(**found, **(value if each.arg is None else {each.arg: value}))
        return found

    def _closure(self, definition: Definition) -> _Closure:
        defaults = {name: self._value(default) for name, default in _defaults(definition.args).items()}
        return _Closure(definition, self._frame, defaults)

    def _value(self, node: ast.expr) -> Any:
        self._node = node
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                variables, function = self._frame.variables, self._frame.function
                return variables[name] if name in variables else self._outside(self._reads.variable(function, name))
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(self._values(items))
            case ast.Slice(lower, upper, step):
                return slice(*(each and self._value(each) for each in (lower, upper, step)))
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Subscript(owner, index):
                operands, self._node = self._values((owner, index)), node
                return self._subscript(*operands)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._test(operand)
            case ast.UnaryOp(symbol, operand):
                operands, self._node = self._values([operand]), node
                return self._operate(symbol, operands)
            case ast.BinOp(left, symbol, right):
                operands, self._node = self._values((left, right)), node
                return self._operate(symbol, operands)
            case ast.Compare():
                return self._compare(node)
            case ast.BoolOp(symbol, [*leading, last]):
                for each in leading:
                    result, self._node = self._value(each), each
                    if self._truth(result) == isinstance(symbol, ast.Or):
                        return result
                return self._value(last)
            case ast.IfExp(test, chosen, other):
                return self._value(chosen if self._test(test) else other)
            case ast.ListComp(element, [loop]) | ast.GeneratorExp(element, [loop]):
                return self._comprehension(element, loop)
            case ast.Lambda():
                return self._closure(node)
            case ast.Call(function, args, keywords):
                call, self._node = (self._value(function), self._values(args), self._keywords(keywords)), node
                return self._call(*call)
        raise Unproved(f"it has a kind of expression that mfuse does not follow ({type(node).__name__})")

    # Statements

    def _store(self, owner: Any, index: Any, value: Any) -> None:
        if isinstance(owner, Tensor):
            self._op("setitem", operator.setitem, (owner, index, value), {}, writes=True)
            self._decide_slices(owner, index)
        elif type(owner) is list and type(index) is int:
            owner[index] = value
        else:
            raise Unproved(f"it writes to a {type(owner).__name__}")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._frame.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                items = self._items(value)
                for at, each in enumerate(targets):
                    if isinstance(each, ast.Starred):
                        stop = len(items) - (len(targets) - at - 1)
                        items[at:stop] = [items[at:stop]]
                for each, item in zip(targets, items, strict=True):
                    self._assign(each.value if isinstance(each, ast.Starred) else each, item)
            case ast.Subscript(owner, index):
                (container, key), self._node = self._values((owner, index)), target
                self._store(container, key, value)
            case _:
                raise Unproved("it sets an attribute")

    def _update(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Subscript):
            operands, self._node = self._values((node.target, node.value)), node
            self._assign(node.target, self._operate(node.op, operands, in_place=True))
            return
        (owner, index), self._node = self._values((node.target.value, node.target.slice)), node.target
        operands, self._node = [self._subscript(owner, index), self._value(node.value)], node
        self._store(owner, index, self._operate(node.op, operands, in_place=True))

    def _with(self, items: Sequence[ast.withitem], body: Sequence[ast.stmt]) -> None:
        with contextlib.ExitStack() as stack:
            for item in items:
                if type(manager := self._value(item.context_expr)) is not _Autocast or item.optional_vars:
                    raise Unproved("it has a with block other than autocast")
                stack.enter_context(torch.autocast(*manager.args, **manager.kwargs))
            self._block(body)

    def _import(self, name: str) -> ModuleType:
        module: ModuleType = self._reads.read(self._frame.function, f"import {name}", lambda _: sys.modules[name])
        return module

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            self._node = node
            match node:
                case ast.Pass() | ast.AnnAssign(value=None):
                    pass
                case ast.Expr(value):
                    self._value(value)
                case ast.Assign(targets, value):
                    result = self._value(value)
                    for target in targets:
                        self._assign(target, result)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value))
                case ast.AugAssign():
                    self._update(node)
                case ast.Return(returned):
                    raise _Return(returned and self._value(returned))
                case ast.If(test, body, others):
                    self._block(body if self._test(test) else others)
                case ast.For(target, iterable, body, []):
                    for _ in self._each(target, self._items(self._value(iterable))):
                        self._block(body)
                case ast.Assert(test):
                    if not self._test(test):
                        raise Unproved("it refuses some lengths or batch sizes")
                case ast.Raise():
                    raise Unproved("it refuses some lengths or batch sizes")
                case ast.With(items, body):
                    self._with(items, body)
                case ast.FunctionDef(name, decorator_list=[]):
                    self._frame.variables[name] = self._closure(node)
                case ast.Import([ast.alias(name, alias)]) if "." not in name:
                    self._frame.variables[alias or name] = self._import(name)
                case ast.Try(body, _, [], []):  # an error ends the proof, so no handler has a part in it
                    self._block(body)
                case _:
                    raise Unproved(f"it has a kind of statement that mfuse does not follow ({type(node).__name__})")
