"""The steps of a traced `mask_mod`: which indexes each depends on, and its values for all positions at once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse.fusion.calls.key_intervals import Grid
from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.patterns.library_attention.kept import Kept

BATCH, HEAD, QUERY, KEY = INDEXES = "bhqk"
INTEGERS = (torch.int32, torch.int64)
COMPARISONS = frozenset(("lt", "le", "eq", "ne", "ge", "gt"))
_SYNONYMS = {"logical_not": "invert", "__abs__": "abs"} | {
    f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "xor")
}
# With a result that is no float, these are exact, and so the same here as in FlexAttention's kernel.
_ELEMENTWISE = COMPARISONS | {
    *("add", "sub", "mul", "neg", "abs", "div", "floordiv", "floor_divide", "mod", "remainder", "to", "where"),
    *("and", "or", "xor", "invert", "minimum", "maximum", "clamp", "clamp_min"),
}


def name_of(node: Node) -> str:
    name = op(node).name or (nodes.name_of(node) if nodes.is_native(node) else "")
    return _SYNONYMS.get(name, name)


def constant(node: Any) -> int | None:
    if not isinstance(node, Node):
        return int(node) if isinstance(node, int) else None
    if not nodes.is_tensor(node) or nodes.is_float(node) or nodes.rank(node):
        return None
    if node.op == "call_method" and node.target in ("new_ones", "new_zeros"):
        return int(node.target == "new_ones")
    number = evaluate.constant(node) if op(node).name in ("ones", "zeros", "full", "tensor") else None
    return None if number is None or abs(number) >= 2**53 else int(number)


def _lookup(node: Node) -> tuple[Node, list[Any]]:
    """The table and the indexes of `table[i, j]` or `table[i][j]`."""
    if op(node).name != "getitem":
        return node, []
    (table, earlier), index = _lookup(op(node).x), op(node).index
    return table, [*earlier, *(index if isinstance(index, tuple) else [index])]


def _is_index(index: Any) -> bool:
    if nodes.is_tensor(index):
        return nodes.dtype(index) in INTEGERS and not nodes.rank(index)
    return type(index) is int or isinstance(nodes.value(index), torch.SymInt)


def _is_readable(node: Node) -> bool:
    tensors = list(filter(nodes.is_tensor, node.all_input_nodes))
    if not nodes.is_tensor(node):
        return isinstance(nodes.value(node), torch.SymInt | int) and nodes.is_native(node) and not tensors
    if op(node).name == "getitem":
        table, indexes = _lookup(node)
        return table.op == "placeholder" and nodes.is_tensor(table) and all(map(_is_index, indexes))
    return name_of(node) in _ELEMENTWISE and not nodes.is_float(node) and not any(map(nodes.rank, tensors))


class Steps:
    def __init__(self, graph: fx.Graph) -> None:
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        arguments: Any = graph.output_node().args
        self.result: Node = arguments[0]
        self._axes = {node: frozenset(INDEXES[at : at + 1]) for at, node in enumerate(self.inputs)}
        if not nodes.is_tensor(self.result) or nodes.dtype(self.result) != torch.bool or nodes.rank(self.result):
            raise Kept("its mask_mod gives no boolean")
        # A write in place would show in no result's inputs.
        for node in graph.nodes:
            if node.op not in ("placeholder", "output") and constant(node) is None and not _is_readable(node):
                raise Kept(f"its mask_mod uses {nodes.name_of(node)} in a way that mfuse cannot read")
        if HEAD in self.axes(self.result):
            raise Kept("its mask_mod depends on the head")

    def axes(self, node: Any) -> frozenset[str]:
        """The indexes that it depends on."""
        if not isinstance(node, Node) or constant(node) is not None:
            return frozenset()
        if node not in self._axes:
            self._axes[node] = frozenset().union(*map(self.axes, node.all_input_nodes))
        return self._axes[node]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal where two graphs have traced the same function."""
        positions = {node: at for at, node in enumerate(self.result.graph.nodes)}
        steps = (node for node in positions if node.op != "placeholder")
        return repr([(n.target, fx.node.map_arg((n.args, n.kwargs), lambda each: [positions[each]])) for n in steps])


class Values:
    """Of steps that depend on the query or the key, but not on both. A tensor is [rows or 1, positions or 1]."""

    def __init__(self, steps: Steps, grid: Grid, closed_over: Sequence[Any]) -> None:
        self.grid, self._steps = grid, steps
        self._given = dict(zip(steps.inputs[len(INDEXES) :], closed_over, strict=True))
        self._known: dict[Node, Any] = {}

    def of(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if node not in self._known:
            found = self._computed(node)
            self._known[node] = found.reshape(1, 1) if isinstance(found, Tensor) and not found.dim() else found
        return self._known[node]

    def _computed(self, node: Node) -> Any:
        rows, queries, keys, device = self.grid
        if node in self._given:
            return self._given[node]
        if node.op == "placeholder":
            (axis,) = self._steps.axes(node)
            size = {BATCH: rows, QUERY: queries, KEY: keys}[axis]
            return torch.arange(size, dtype=nodes.dtype(node), device=device).unsqueeze(int(axis == BATCH))
        if (number := constant(node)) is not None:
            return torch.full((1, 1), number, dtype=nodes.dtype(node), device=device)
        if op(node).name == "getitem":
            source, indexes = _lookup(node)
            table = self._given[source]
            # FlexAttention looks up only the positions in its partial blocks, so others may be out of bounds.
            pairs = zip(map(self.of, indexes), table.shape, strict=True)
            return table[tuple(at.clamp(-size, size - 1) if isinstance(at, Tensor) else at for at, size in pairs)]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.of)
        target: Any = node.target
        return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)
