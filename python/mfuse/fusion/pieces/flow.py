"""Follows the result of a `tolist()` through a function's source, to the `cat` of what is made of the pieces."""

import ast
import enum
import functools
from collections.abc import Iterator

from mfuse.fusion.delta_rule.source import Definition

End = tuple[int | None, int | None]  # of a call in the source: its line and its column
_OPERANDS = 3


class Step(enum.Enum):
    SPLIT = ("split", "split_with_sizes")
    ZIP = ("zip",)
    CAT = ("cat", "concat", "concatenate")


class _Holds(enum.Enum):
    LENGTHS = enum.auto()
    PIECES = enum.auto()  # of one tensor
    GROUP = enum.auto()  # the pieces of each of several tensors
    TRIPLES = enum.auto()
    RESULTS = enum.auto()


class _OtherUse(Exception):
    pass


def _end(call: ast.Call) -> End:
    return call.end_lineno, call.end_col_offset


def _called(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


class _Flow:
    def __init__(self, definition: Definition) -> None:
        self._nodes = list(ast.walk(definition))
        self._parents = {child: parent for parent in self._nodes for child in ast.iter_child_nodes(parent)}
        self.steps: dict[End, Step] = {}

    def _reads(self, target: ast.AST) -> list[ast.Name]:
        """Of a local that is set once."""
        if not isinstance(target, ast.Name):
            raise _OtherUse
        names = [each for each in self._nodes if isinstance(each, ast.Name) and each.id == target.id]
        is_shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in self._nodes)
        if is_shared or any(each is not target and not isinstance(each.ctx, ast.Load) for each in names):
            raise _OtherUse
        return [each for each in names if each is not target]

    def _through(self, step: Step, node: ast.AST) -> ast.Call:
        """The call of which `node` is an argument."""
        call = self._parents[node]
        call = self._parents[call] if isinstance(call, ast.keyword) else call
        if not isinstance(call, ast.Call) or _called(call) not in step.value:
            raise _OtherUse
        self.steps[_end(call)] = step
        return call

    def _uses(self, node: ast.AST, holds: _Holds) -> Iterator[tuple[ast.AST, _Holds]]:
        parent = self._parents[node]
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            (target,) = parent.targets
            if holds is _Holds.GROUP and isinstance(target, ast.Tuple):
                yield from ((each, _Holds.PIECES) for name in target.elts for each in self._reads(name))
            else:
                yield from ((each, holds) for each in self._reads(target))
        elif holds is _Holds.LENGTHS:
            yield self._through(Step.SPLIT, node), _Holds.PIECES
        elif holds is _Holds.PIECES and isinstance(parent, ast.ListComp | ast.GeneratorExp | ast.List | ast.Tuple):
            yield parent, _Holds.GROUP
        elif holds is _Holds.PIECES or (holds is _Holds.GROUP and isinstance(parent, ast.Starred)):
            yield self._through(Step.ZIP, node if holds is _Holds.PIECES else parent), _Holds.TRIPLES
        elif holds is _Holds.TRIPLES and isinstance(parent, ast.comprehension) and not parent.ifs:
            loop = self._parents[parent]
            is_plain = isinstance(loop, ast.ListComp) and len(loop.generators) == 1
            if not is_plain or any(isinstance(each, ast.NamedExpr) for each in ast.walk(loop)):
                raise _OtherUse
            if isinstance(parent.target, ast.Tuple) and len(parent.target.elts) != _OPERANDS:  # as over experts
                raise _OtherUse
            yield loop, _Holds.RESULTS
        elif holds is _Holds.RESULTS:
            self._through(Step.CAT, node)
        else:
            raise _OtherUse

    def follow(self, node: ast.AST, holds: _Holds) -> None:
        for use in self._uses(node, holds):
            self.follow(*use)


@functools.lru_cache(maxsize=64)
def steps_after(definition: Definition, end: End) -> dict[End, Step]:
    """The calls that the lengths from the `tolist()` which ends there lead to. None at all if they have another use."""
    calls = (each for each in ast.walk(definition) if isinstance(each, ast.Call) and _called(each) == "tolist")
    call, flow = next((each for each in calls if _end(each) == end), None), _Flow(definition)
    try:
        if call is not None:
            flow.follow(call, _Holds.LENGTHS)
    except _OtherUse:
        return {}
    steps = list(flow.steps.values())
    return flow.steps if steps.count(Step.ZIP) == steps.count(Step.CAT) == 1 else {}
