"""Follows the batch and position axes from a block's hidden states to its result."""

import operator
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes, spellings
from mfuse.fusion.graph.nodes import MaskedAttention, RowWise, op, shape, value
from mfuse.fusion.patterns.linear import is_linear
from mfuse.ops import lora, projection

Axes = tuple[int, int]  # the batch's and the positions'
LEADING: Axes = (0, 1)
_BY_TARGET: dict[Any, RowWise] = dict.fromkeys((projection.project, lora.adapted, Tensor.contiguous), RowWise())


class Rows(NamedTuple):
    hidden: Node  # an input
    attention: MaskedAttention  # whose mask is another
    axes: dict[Node, Axes]  # of all that depends on `hidden`. Where a node has several results, of each


class _Mixes(Exception):
    """An op may mix rows."""


def row_wise(node: Node) -> RowWise | None:
    if op(node).name == "linear" or nodes.QUANTIZED in node.meta:
        # A bias may have a row for each position, and a weight that is a vector takes the last axis away.
        is_plain = nodes.QUANTIZED in node.meta or is_linear(node)
        return RowWise(ignores_positions=is_plain) if node.args else None
    return node.meta.get(nodes.ROW_WISE) or _BY_TARGET.get(node.target)


def _moved(axes: Axes, order: Any) -> Axes:
    return order.index(axes[0]), order.index(axes[1])


def _after_fused_op(node: Node, found: RowWise, known: dict[Node, Axes]) -> Axes:
    given: list[Any] = [node.args[at] for at in found.arguments if node.args[at] is not None]
    others = [each for at, each in enumerate(node.args) if at not in found.arguments]
    fx.node.map_arg((others, node.kwargs), lambda each: _require(each not in known))
    _require(all(each in known and known[each] == known[given[0]] for each in given))
    _require(not nodes.is_tensor(given[0]) or max(known[given[0]]) < nodes.rank(given[0]) - 1)
    return known[given[0]] if found.order is None else _moved(known[given[0]], found.order)


def _after_attention(node: Node, known: dict[Node, Axes]) -> Axes:
    found = node.meta[nodes.MASKED_ATTENTION]
    for each, letters in zip(node.args, ("bhtd", found.key_axes, found.value_axes), strict=False):
        _require(known.get(each) == (letters.find("b"), letters.find("t")))  # type: ignore[arg-type]
    return 0, 2


def _keeps_leading(node: Node, source: Node, axes: Axes) -> bool:
    """Whether the op leaves all axes up to the last of `axes` as they are."""
    call, end = op(node), max(axes) + 1
    if call.name in spellings.RESHAPES:
        return nodes.same_shape(shape(node)[:end], shape(source)[:end])
    if call.name in ("split", "chunk", "narrow", "cat"):
        return type(call.dim) is int and call.dim % nodes.rank(source) >= end
    if call.name == "getitem" and isinstance(call.index, tuple):
        return (
            len(call.index) == 2 and call.index[0] is ... and type(call.index[1]) is slice and end < nodes.rank(source)
        )
    return call.name in evaluate.ELEMENTWISE and nodes.rank(node) == nodes.rank(source)


def _require(condition: bool) -> None:
    if not condition:
        raise _Mixes


def _axes_of(node: Node, known: dict[Node, Axes]) -> Axes:
    sources = [each for each in node.all_input_nodes if each in known]
    if nodes.MASKED_ATTENTION in node.meta:
        return _after_attention(node, known)
    if found := row_wise(node):
        return _after_fused_op(node, found, known)
    axes = known[sources[0]]
    if not nodes.is_tensor(sources[0]):
        _require(node.target is operator.getitem and type(node.args[1]) is int)
    elif order := nodes.permutation(node):
        return _moved(axes, order)
    else:
        _require(
            all(known[each] == axes and nodes.is_tensor(each) and _keeps_leading(node, each, axes) for each in sources)
        )
    return axes


def rows_of(graph: fx.Graph) -> Rows | None:
    """None unless a row's gradient can reach other rows of the hidden states only as keys that the mask shows."""
    attentions, (results,) = (
        [node for node in graph.nodes if nodes.MASKED_ATTENTION in node.meta],
        graph.output_node().args,
    )
    if len(attentions) != 1 or not isinstance(results, list | tuple) or len(results) != 1:
        return None
    attention = attentions[0].meta[nodes.MASKED_ATTENTION]
    mask, inputs = attention.mask, graph.find_nodes(op="placeholder")
    hidden = next((each for each in inputs if nodes.is_float(each) and nodes.rank(each) == 3), None)
    if (
        hidden is None
        or mask not in inputs
        or nodes.rank(mask) != 4
        or not nodes.equal(shape(mask)[3], shape(hidden)[1])
    ):
        return None
    known = {hidden: LEADING}
    try:
        for node in graph.nodes:
            if node.op != "output" and any(each in known for each in node.all_input_nodes):
                known[node] = axes = _axes_of(node, known)
                if isinstance(value(node), Tensor):  # nothing has broadcast them
                    _require(nodes.same_shape([shape(node)[at] for at in axes], shape(hidden)[:2]))
    except _Mixes:
        return None
    result: Any = results[0]
    return Rows(hidden, attention, known) if known.get(result) == LEADING and nodes.rank(result) == 3 else None
