"""Proves that two or three GEMMs form one MLP for each expert."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes, routing_ops
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.routing_ops import read
from mfuse.fusion.graph.spellings import COPIES
from mfuse.fusion.patterns.experts.activation import Factor, match_activation
from mfuse.fusion.patterns.experts.near_miss import NearMiss
from mfuse.fusion.patterns.experts.sorted_ids import SortedIds, ids_counted_by
from mfuse.ops.experts.activation import Activation

_MAX_GEMMS = 3


class Layer(NamedTuple):
    rows: Node
    parameters: dict[str, Node]  # by the op's keywords
    transposed: frozenset[str]  # those that are [experts, inputs, outputs]
    activation: Activation
    dtype: torch.dtype
    gemms: list[Node]  # the down projection comes last
    result: Node

    @property
    def detail(self) -> str:
        is_gated = self.activation.packing is not None or "up_weight" in self.parameters
        words = ["bias +"] * any(name.endswith("bias") for name in self.parameters)
        words += ["clamped"] * (self.activation.limit is not None) + ["gated"] * is_gated
        return " ".join([*words, self.activation.name])


def keeps_values(node: Node, dtype: torch.dtype) -> bool:
    """Whether it is a copy, or a cast that rounds no more than a GEMM in `dtype` does."""
    return op(node).name in COPIES or (nodes.is_cast(node) and not evaluate.is_lossier(nodes.dtype(node), dtype))


def _columns(node: Node) -> tuple[Node, range]:
    """The matrix that the node is cut from, which may be itself, and the columns."""
    if cut := nodes.column_range(node):
        return cut[0], range(*cut[1:])
    call = op(node)
    if call.name == "getitem" and isinstance(call.index, tuple) and len(node.all_input_nodes) == 1:
        *leading, last = call.index or (None,)
        if leading in ([Ellipsis], [slice(None)] * (nodes.rank(call.x) - 1)) and isinstance(last, slice):
            return call.x, range(shape(call.x)[-1])[last]
    return node, range(shape(node)[-1])


def _why_not_taken(node: Node) -> str:
    if nodes.FROZEN in node.meta:
        return str(node.meta[nodes.FROZEN])
    if op(node).name == "exposed":
        return "a value between them is also returned"
    if node.op == "placeholder":
        return "a graph break, a parameter or another input comes between them"
    return (
        f"`{nodes.name_of(node)}` comes between them, where mfuse takes only a bias for each expert, a clamp and then"
        " an activation"
    )


class Reader:
    """Reads backwards from a down projection. Biases and masks are taken only if the rows' `ids` are known."""

    def __init__(self, dtype: torch.dtype, ids: SortedIds | None = None) -> None:
        self.dtype, self.ids = dtype, ids

    def is_gemm(self, node: Node) -> bool:
        """[rows, inputs] times [experts, inputs, outputs], all in one dtype."""
        call = read(node)
        if call.name != "grouped_mm" or call.bias is not None or not routing_ops.is_index(call.offs):
            return False
        is_alike = nodes.dtype(call.x) == nodes.dtype(call.weight) == nodes.dtype(node)
        return is_alike and (nodes.rank(call.x), nodes.rank(call.weight)) == (2, 3)

    def weight_of(self, gemm: Node) -> Any:
        return read(gemm).weight

    def stack_of(self, gemm: Node) -> tuple[Node, bool]:
        """Its weights as the model holds them, and whether their inputs come before their outputs."""
        return routing_ops.stack_of(self.weight_of(gemm), self.dtype)

    def unchanged(self, node: Node, *, masks: bool = True) -> Node:
        """The earliest node with the same values in the rows of this rank's experts."""
        while keeps_values(node, self.dtype) or (masks and self.ids is not None and self.ids.is_mask(node)):
            node = op(node).x
        return node

    def projection(self, node: Node) -> tuple[Node, Node | None] | None:
        """The GEMM and the biases whose sum it is."""
        node = self.unchanged(node)
        call = op(node)
        if call.name != "add":
            return (node, None) if self.is_gemm(node) else None
        if self.ids is None or call.alpha != 1 or not all(map(nodes.is_float, (call.x, call.other))):
            return None
        # A bias that is added after a mask would give other ranks' rows a value.
        terms = [self.unchanged(each, masks=False) for each in (call.x, call.other)]
        for gemm, rows in (terms, terms[::-1]):
            if self.is_gemm(gemm) and nodes.same_shape(shape(gemm), shape(rows)) and (bias := self.ids.bias_of(rows)):
                return gemm, bias
        return None

    def factor(self, node: Node) -> Factor | None:
        bounds: list[Any] = [None, None]
        node = self.unchanged(node)
        if (call := op(node)).name == "clamp":
            if not all(isinstance(each, int | float | None) for each in (call.min, call.max)):
                return None
            # As the clamp rounds them.
            bounds = [each and float(evaluate.probe(each).to(nodes.dtype(node))) for each in (call.min, call.max)]
            node = self.unchanged(call.x)
        if nodes.rank(node) < 2 or not isinstance(shape(node)[-1], int):
            return None
        whole, columns = _columns(node)
        found = self.projection(whole)
        return found and Factor(*found, columns, *bounds)

    def activation(self, hidden: Node) -> tuple[list[Node], dict[Node, Factor]]:
        """The elementwise ops that lead to `hidden`, and the factors that they start from."""
        factors: dict[Node, Factor] = {}

        def sources(node: Node) -> list[Node]:
            if factor := self.factor(node):
                factors[node] = factor
                return []
            if op(node).name not in evaluate.ELEMENTWISE or (op(node).name == "to" and not nodes.is_cast(node)):
                raise NearMiss(_why_not_taken(node))
            if evaluate.is_lossier(nodes.dtype(node), self.dtype):
                raise NearMiss(f"their activation rounds to {nodes.dtype(node)}")
            inputs = [each for each in node.all_input_nodes if evaluate.scalar(each) is None]
            if not all(map(nodes.is_float, inputs)):
                raise NearMiss(_why_not_taken(node))
            return inputs

        return [node for node in nodes.reachable([hidden], sources) if node not in factors], factors

    def layer(self, down: Node) -> Layer:
        activation, gate, up = match_activation(*self.activation(read(down).x))
        firsts = {"": gate} if up is None or activation.packing else {"": gate, "up_": up}
        gemms = [each.gemm for each in firsts.values()]
        if any(nodes.dtype(each) != self.dtype for each in gemms):
            raise NearMiss("they have different dtypes")
        rows, *other_rows = {self.unchanged(read(each).x) for each in gemms}
        if other_rows:
            raise NearMiss("the gate and `up` are computed from different rows")
        if not nodes.same_shape(shape(rows)[:-1], shape(down)[:-1]):
            raise NearMiss("they have different numbers of rows")
        inner = nodes.reachable(gemms, lambda node: () if node is down else node.users)
        if not set(inner) <= set(nodes.reachable([down], lambda node: () if node in gemms else node.all_input_nodes)):
            raise NearMiss("a value between them is used elsewhere")

        result, (_, down_bias) = down, self.projection(down) or (down, None)
        while (user := nodes.only_user(result)) and (found := self.projection(user)) and found[0] is down:
            result, down_bias = user, found[1]
        parameters, transposed = {}, set()
        projections = {prefix: (each.gemm, each.bias) for prefix, each in firsts.items()} | {"down_": (down, down_bias)}
        for prefix, (gemm, bias) in projections.items():
            parameters[f"{prefix}weight"], is_transposed = self.stack_of(gemm)
            transposed |= {f"{prefix}weight"} if is_transposed else set()
            parameters |= {} if bias is None else {f"{prefix}bias": bias}
        return Layer(rows, parameters, frozenset(transposed), activation, self.dtype, [*gemms, down], result)


def match_grouped(down: Node) -> tuple[Layer, SortedIds | None]:
    """Also gives the ids, if the offsets are known to count them."""
    call, reader = read(down), Reader(nodes.dtype(down))
    if not reader.is_gemm(down):
        raise NearMiss("mfuse takes only [rows, inputs] times [experts, inputs, outputs], with offsets, in one dtype")
    reader.ids = ids_counted_by(call.offs, int(shape(call.weight)[0]))
    try:
        layer = reader.layer(down)
    except NearMiss:
        if (count := sum(map(reader.is_gemm, call.offs.users))) <= _MAX_GEMMS:
            raise
        raise NearMiss(f"there are {count}, as with LoRA on the experts, and mfuse takes two or three") from None
    if not all(nodes.same_value(read(each).offs, call.offs) for each in layer.gemms):
        raise NearMiss("they have different offsets")
    return layer, reader.ids
