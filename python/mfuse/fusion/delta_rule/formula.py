"""The ops of one trace. Each is checked as it comes, on fake tensors, and all can be run again in fp64."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse.fusion.capture.assumptions import is_literal
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.ops.delta.l2_norm import L2_EPSILON

MAX_OPS = 1200
_FIXED_CASTS = frozenset(["float", "double", "half", "bfloat16"])
_CASTS = _FIXED_CASTS | {"to", "type_as"}
_COPIES = frozenset(["clone", "cat", "concat", "stack", "repeat", "repeat_interleave", "tril", "triu", "masked_fill"])
_MOVES = frozenset(
    """getitem setitem copy view reshape view_as reshape_as flatten unflatten transpose swapaxes permute movedim mT
    squeeze unsqueeze expand expand_as contiguous unbind split chunk select pad where rearrange""".split()  # noqa: SIM905
)
_BLANKS = frozenset(
    """zeros ones empty full eye arange zeros_like ones_like empty_like full_like new_zeros new_ones new_empty
    new_full""".split()  # noqa: SIM905
)
_ROOTS = frozenset(["sqrt", "rsqrt"])
_ARITHMETIC = _ROOTS | frozenset(
    """add sub mul div truediv neg reciprocal square pow exp sum cumsum matmul bmm baddbmm addcmul einsum
    solve_triangular""".split()  # noqa: SIM905
)
_ON_MASKS = frozenset(["lt", "le", "gt", "ge", "eq", "ne", "invert", "logical_not", "and", "or", "bool"])
NAMES = _CASTS | _COPIES | _MOVES | _BLANKS | _ARITHMETIC | _ON_MASKS
_FUNCTIONS = {
    id(function): name
    for home in (torch, torch.linalg)
    for name in NAMES
    if callable(function := getattr(home, name, None))
} | {id(F.pad): "pad"}
_OWN_NORM = "normalise the queries and keys before the call"


def name_of(function: Any) -> str | None:
    """For one of PyTorch's functions that a formula may have."""
    return _FUNCTIONS.get(id(function))


class _Value(NamedTuple):
    position: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # positional and keyword, with a `_Value` for each tensor
    changes_dtype: bool  # and so makes a copy, as in fp64 it would not
    is_blank: bool


class _Maker(NamedTuple):
    """The arithmetic that gave a tensor its values."""

    name: str = ""
    arguments: Sequence[Any] = ()
    iteration: int = 0


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {name: _mapped(function, each) for name, each in tree.items()}
    return type(tree)(_mapped(function, each) for each in tree) if type(tree) in (tuple, list) else function(tree)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, tree)
    return found


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(tree) if isinstance(leaf, Tensor)]


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is slice:
        return is_literal((leaf.start, leaf.stop, leaf.step))
    return leaf is Ellipsis or is_literal(leaf) or isinstance(leaf, Tensor | torch.Size | torch.memory_format)


def _resolution(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


class Formula(NamedTuple):
    steps: list[_Step]
    results: list[_Value]

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        """On the CPU, in fp64 throughout."""
        values = list(operands)

        def exact(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype):
                return torch.float64 if leaf.is_floating_point else leaf
            return (
                values[leaf.position] if isinstance(leaf, _Value) else "cpu" if isinstance(leaf, torch.device) else leaf
            )

        for function, arguments, changes_dtype, is_blank in self.steps:
            args, kwargs = _mapped(exact, arguments)
            returned = function(*args, **kwargs)
            results = _tensors(returned.clone() if changes_dtype else returned)
            values += [each.cpu().double() if is_blank and each.is_floating_point() else each for each in results]
        return [values[each.position] for each in self.results]


def _unset(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Memory that is read before it is written must not pass for zeros."""
    return lambda *args, **kwargs: function(*args, **kwargs).fill_(torch.nan)


class Tracer:
    def __init__(self, operands: Sequence[Tensor], working_dtype: torch.dtype) -> None:
        self._working, self._device = working_dtype, operands[0].device
        self._steps: list[_Step] = []
        self._values = list(operands)
        self._indexes = {id(each): index for index, each in enumerate(operands)}
        self._borrowed = set(self._indexes)  # with some strides, these are the caller's memory
        self._rounded: dict[int, torch.dtype] = {}  # by storage: the coarsest dtype that a cast has put it through
        self._makers: dict[int, _Maker] = {}
        self.iteration = 0  # counts those of all loops, and is 0 outside them

    def _described(self, leaf: Any) -> Any:
        return _Value(self._indexes[id(leaf)]) if isinstance(leaf, Tensor) else leaf

    def _rounding(self, tensor: Tensor) -> torch.dtype | None:
        return self._rounded.get(_torch.tensors.storage_of(tensor))

    def _maker(self, value: Any) -> _Maker:
        return self._makers.get(id(value), _Maker())

    def _is_a_sum_of_squares(self, value: Any) -> bool:
        if self._maker(value).name != "sum":
            return False
        name, (*factors,), _ = self._maker(self._maker(value).arguments[0])
        is_product = name == "mul" and factors[0] is factors[1]
        return name == "square" or is_product or (name == "pow" and factors[1] == 2)

    def _check_root(self, base: Any) -> None:
        """A root is analytic only away from zero. That of a square is an absolute value, which can spell a clamp."""
        name, terms, _ = self._maker(base)
        constants = [each for each in terms if type(each) is float]
        if name != "add" or len(terms) != 2 or not constants or not any(map(self._is_a_sum_of_squares, terms)):
            raise Unproved(f"it takes a root of something other than a sum of squares plus {L2_EPSILON}; {_OWN_NORM}")
        if constants[0] != L2_EPSILON:
            raise Unproved(f"its norm has an epsilon of {constants[0]}, and the op's is {L2_EPSILON}; {_OWN_NORM}")

    def _check_arithmetic(self, name: str, leaves: list[Any]) -> None:
        for operand in _tensors(leaves):
            if not operand.is_floating_point() and (name != "mul" or operand.dtype != torch.bool):
                raise Unproved("it computes with positions or other integer tensors")
            if (dtype := self._rounding(operand)) is not None:
                raise Unproved(f"it casts a value down to {dtype}, and computes on with it")
            is_carried = self.iteration and self._maker(operand).iteration not in (0, self.iteration)
            if is_carried and operand.dtype.itemsize < 4:
                raise Unproved(f"it keeps its state in {operand.dtype}, and the op keeps it in fp32")
        if name == "pow" and type(leaves[1]) not in (int, float):
            raise Unproved("it has a tensor as an exponent")
        if name in _ROOTS or (name == "pow" and leaves[1] % 1):
            self._check_root(leaves[0])

    def _check_operands(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        leaves = _leaves((args, kwargs))
        if name not in NAMES:
            raise Unproved(f"it calls {name}, which is no part of the rule")
        if not all(map(_is_plain, leaves)) or {"out", "rounding_mode", "requires_grad"} & kwargs.keys():
            raise Unproved(f"it gives {name} an argument that mfuse cannot follow")
        if name in _ARITHMETIC:
            self._check_arithmetic(name, leaves)
        elif name in _ON_MASKS and not all(isinstance(x, Tensor) and not x.is_floating_point() for x in leaves):
            raise Unproved("it compares a tensor's values")
        elif name in ("getitem", "setitem") and _tensors(args[1]):
            raise Unproved("it indexes with a tensor")
        elif name in ("tril", "triu") and any(type(each) is int and abs(each) > 1 for each in leaves):
            raise Unproved("it masks a window of tokens")
        elif name == "arange" and len(args) != 1:
            raise Unproved("it computes with positions or other integer tensors")
        elif name == "view" and any(isinstance(each, torch.dtype) for each in leaves):
            raise Unproved("it reads a tensor's bits as another dtype")

    def _check_result(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        has_floats = any(each.is_floating_point() for each in operands) and name not in _BLANKS
        if (has_floats and not result.is_floating_point()) or result.is_complex():
            raise Unproved(f"it casts a value to {result.dtype}")
        if result.is_floating_point() and name == "arange":
            raise Unproved("it computes with positions or other integer tensors")
        if result.is_floating_point() and result.dtype.itemsize > self._working.itemsize:
            raise Unproved(f"it computes in {result.dtype}, and the op would in {self._working}")
        if result.device != self._device:
            raise Unproved(f"it has a tensor on {result.device}")

    def _follow_rounding(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        sources = operands[:1] if name in _CASTS else operands
        is_narrower = any(_resolution(result.dtype) > _resolution(each.dtype) > 0 for each in sources)
        if dtypes := [*filter(None, map(self._rounding, sources)), *[result.dtype] * is_narrower]:
            self._rounded[_torch.tensors.storage_of(result)] = max(dtypes, key=_resolution)

    def run(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, writes: bool
    ) -> Any:
        """One that `writes` does so to its first argument."""
        if len(self._steps) == MAX_OPS:
            raise TooLong
        args = tuple(args)
        self._check_operands(name, args, kwargs)
        operands = _tensors((args, kwargs))
        if writes and id(args[0]) in self._borrowed:
            raise Unproved("it may write to one of its arguments")
        arguments = _mapped(self._described, (args, kwargs))
        returned = function(*args, **kwargs)
        results = _tensors(returned)
        changes_dtype = name in _CASTS and results[0].dtype != operands[0].dtype
        for result in [args[0]] if function is operator.setitem else results:
            self._check_result(name, operands, result)
            if name not in _BLANKS and (name not in _ARITHMETIC or writes or "dtype" in kwargs):
                self._follow_rounding(name, operands, result)
            if name in _CASTS | _MOVES and not (writes or changes_dtype) and id(operands[0]) in self._borrowed:
                self._borrowed.add(id(result))
            if name in _ARITHMETIC:
                self._makers[id(result)] = _Maker(name, _leaves((args, kwargs)), self.iteration)
            elif name in _CASTS or (name in _MOVES and len(operands) == 1):
                self._makers[id(result)] = self._maker(operands[0])
            else:
                self._makers.pop(id(result), None)
        for result in results:
            self._indexes[id(result)] = len(self._values)
            self._values.append(result)
        exact = Tensor.double if name in _FIXED_CASTS else _unset(function) if "empty" in name else function
        self._steps.append(_Step(exact, arguments, changes_dtype, name in _BLANKS))
        return returned

    def formula(self, results: Sequence[Tensor]) -> Formula:
        for result in results:
            if (dtype := self._rounding(result)) is not None and _resolution(dtype) > _resolution(result.dtype):
                raise Unproved(f"it rounds a result to {dtype} on the way")
        return Formula(self._steps, list(map(self._described, results)))


class TooLong(Exception):
    """The trace has more ops than a proof has time for."""
