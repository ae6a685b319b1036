"""Records what is computed from an expert's rows, as a graph that the patterns' readers can read."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops import selections
from mfuse.fusion.expert_loops.values import ROWS, Axis, Count, Given, Index, Mask, Selection, Symbolic
from mfuse.fusion.graph import nodes

ORIGIN = "mfuse_origin"  # in the meta of an input of the graph


class Gathered(NamedTuple):
    """The rows of `source`, with its leading axes flattened, at the selected positions' coordinates."""

    source: Given
    selection: Selection
    axis: Axis
    writes: int  # that had been made when it was read


class Member(NamedTuple):
    """`source[at]`, or all of it."""

    source: Given
    at: int | None


@dataclass(eq=False)
class Rows(Symbolic):
    """A value of the graph. An op in place gives it another node."""

    node: Node
    selection: Selection | None  # None for a weight
    iteration: object
    is_shared: bool = False  # with a view

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = nodes.shape(self.node)
        return tuple(Count(self.selection) if size == ROWS and self.selection else size for size in sizes)


def leading_index(source: Given, items: Sequence[Any]) -> tuple[Selection, Axis, int, int]:
    """Reads the masks and indexes that `items` start with. Also gives their number, and that of the axes they take."""
    selected: list[Selection] = []
    axes: list[Any] = []
    for item in items:
        is_mask = isinstance(item, Mask) and item.is_bool and item.expert is not None
        if not is_mask and not (isinstance(item, Index) and not item.is_matrix):
            break
        selected.append(item.selection)
        axes += item.axes
    sizes = source.example.shape
    if not selected or len(sizes) < len(axes) or any(a.size != size for a, size in zip(axes, sizes, strict=False)):
        raise Unproved("it indexes a tensor by something else than an expert's tokens")
    if not all(each.lines_up_with(selected[0]) and each.is_by_token == selected[0].is_by_token for each in selected):
        raise Unproved("it mixes the indexes of different experts")
    return selected[0], selections.merged(axes), len(selected), len(axes)


class Recorder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.iteration: object = None  # of the innermost loop

    def _input(self, origin: Gathered | Member, shape: Sequence[Any]) -> Node:
        like: Any = origin.source.example
        if self.iteration is None or not like.is_floating_point():
            raise Unproved("it computes something else than experts")
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        with like.fake_mode:
            example = torch.empty(list(map(int, shape)), dtype=like.dtype, device=like.device)
        node.meta.update({"example_value": example, ORIGIN: origin})
        return node

    def member(self, source: Given, index: int | None = None) -> Rows:
        shape = source.example.shape
        if source.column is not None or source.masked or not source.path or any(map(_torch.fake.is_symbolic, shape)):
            raise Unproved("it computes with all the tokens, and not only with an expert's")
        origin = Member(source, None if index is None else range(int(shape[0]))[index])
        return Rows(self._input(origin, shape[index is not None :]), None, self.iteration, is_shared=True)

    def gather(self, source: Given, items: Sequence[Any], writes: int) -> Any:
        added = next(at for at, each in enumerate(items) if each is not None)
        selection, axis, count, rank = leading_index(source, items[added:])
        node = self._input(Gathered(source, selection, axis, writes), (ROWS, *source.example.shape[rank:]))
        rows, index = Rows(node, selection, self.iteration), (*items[:added], slice(None), *items[added + count :])
        return (
            rows
            if all(each in (slice(None), Ellipsis) for each in index)
            else self.record(operator.getitem, (rows, index), {})
        )

    def _argument(self, each: Any, operands: list[Rows]) -> Any:
        if type(each) in (tuple, list):
            return type(each)(self._argument(item, operands) for item in each)
        each = self.member(each) if isinstance(each, Given) else each
        if isinstance(each, Rows):
            operands.append(each)
            return each.node
        if isinstance(each, Symbolic) and not isinstance(each, Count):
            raise Unproved("it computes with a mask or an index")
        return int(each) if isinstance(each, torch.SymInt) else each

    def _node(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Rows]) -> Node:
        if target in ("view", "reshape"):
            sizes = args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
            args = args[0], *(ROWS if isinstance(each, Count) else each for each in sizes)
        given = self._argument(tuple(args), operands)
        named = {name: self._argument(each, operands) for name, each in kwargs.items()}
        node = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, given, named
        )
        call = nodes.op(node)
        if not call.name or any(isinstance(each, Count) for each in _torch.pytree.leaves((given, named))):
            raise Unproved(f"it calls `{nodes.name_of(node)}` on an expert's rows")
        # For an expert with one row, it would do something else.
        if call.name == "squeeze" and (type(call.dim) is not int or nodes.shape(call.x)[call.dim] == ROWS):
            raise Unproved("it squeezes the axis of an expert's rows")
        return node

    def record(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`target` is a function, or the name of a method. It must be one that the patterns know, and so is pure."""
        operands: list[Rows] = []
        node = self._node(target, args, kwargs, operands)
        if (call := nodes.op(node)).name == "dropout":
            if call.p and call.training:
                raise Unproved("they have dropout")
            return operands[0]
        given, named = fx.node.map_arg((node.args, node.kwargs), nodes.value)
        run = getattr(given[0], target) if isinstance(target, str) else target
        example = node.meta["example_value"] = run(*given[isinstance(target, str) :], **named)
        if same := next((each for each in operands if nodes.value(each.node) is example), None):
            self.graph.erase_node(node)
            return same
        selection = next((each.selection for each in operands if each.selection), None)
        is_view = call.name != "clone" and (nodes.is_rearrangement(node) or call.name == "detach")
        operands[0].is_shared |= is_view
        if isinstance(example, Tensor):
            return Rows(node, selection, self.iteration, is_view)
        parts = [self.graph.call_function(operator.getitem, (node, at)) for at in range(len(example))]
        for part, each in zip(parts, example, strict=True):
            part.meta["example_value"] = each
        return tuple(Rows(part, selection, self.iteration, True) for part in parts)

    def record_in_place(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rows:
        """`target` is the op's functional form."""
        rows = args[0]
        if not isinstance(rows, Rows) or rows.is_shared or rows.iteration is not self.iteration:
            raise Unproved("it writes to another tensor than its result")
        result = self.record("to", (self.record(target, args, kwargs), nodes.dtype(rows.node)), {})
        if result.is_shared or nodes.shape(result.node) != nodes.shape(rows.node):
            raise Unproved("it changes a tensor's shape in place")
        rows.node = result.node
        return rows
