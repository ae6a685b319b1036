"""A block's graph with its row-wise ops on the live rows alone, packed as one sequence."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse._runtime import log
from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.padding.row_axes import LEADING, Rows, row_wise, rows_of


class PackedGraph(NamedTuple):
    function: Callable[..., Any]  # takes the block's inputs, and then a `Packing`'s two tensors
    hidden: int  # these two are among the inputs
    mask: int
    site: Hashable  # where its attention is, which is the same in each graph of this code


def _taken(x: Tensor, rows: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).index_select(0, rows.view(-1)).view(*rows.shape, x.shape[-1])


class _Gather(torch.autograd.Function):
    """Packs or unpacks, and its backward pass does the other. That is right as a dead row's gradient is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return _taken(x, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _taken(grad, *ctx.saved_tensors), None, None


def gather(x: Tensor, rows: Tensor, back: Tensor) -> Tensor:
    return _Gather.apply(x, rows, back)  # type: ignore[no-any-return,no-untyped-call]


def _runs_packed(node: Node, rows: Rows, packed: set[Node]) -> bool:
    sources = [each for each in node.all_input_nodes if each in rows.axes]
    if not sources or node.op == "output":
        return False
    if not all(nodes.is_tensor(each) for each in sources):
        return sources[0] in packed  # it takes what has several results
    if not all(rows.axes[each] == LEADING and nodes.rank(each) == 3 for each in sources):
        return False
    if (found := row_wise(node)) is not None:
        return found.ignores_positions
    # What is cheap follows its operands.
    others = [each for each in node.all_input_nodes if each not in sources]
    is_alike = op(node).name in evaluate.ELEMENTWISE and all(
        nodes.is_tensor(each) and nodes.rank(each) < 2 for each in others
    )
    return is_alike and not packed.isdisjoint(sources)


def packed_graph_of(module: fx.GraphModule, graph: fx.Graph) -> PackedGraph | None:
    """`graph` is fused, and still has its examples."""
    rows = rows_of(graph)
    if rows is None:
        return None
    inputs, new = graph.find_nodes(op="placeholder"), fx.Graph()
    # A node's copy in each form, by whether that is the packed one.
    forms: dict[tuple[Node, bool], Node] = {(node, False): new.placeholder(node.name) for node in inputs}
    index, slots, packed = new.placeholder("live_index"), new.placeholder("live_slots"), set[Node]()

    def copy_of(node: Node, is_packed: bool) -> Node:
        is_packed &= node in rows.axes
        if (node, is_packed) not in forms:
            there_and_back = (index, slots) if is_packed else (slots, index)
            forms[node, is_packed] = new.call_function(gather, (forms[node, not is_packed], *there_and_back))
        return forms[node, is_packed]

    for node in [node for node in graph.nodes if node.op != "placeholder"]:
        is_packed = _runs_packed(node, rows, packed)
        packed |= {node} if is_packed else set()
        forms[node, is_packed] = new.node_copy(node, lambda each, is_packed=is_packed: copy_of(each, is_packed))  # type: ignore[misc]
        forms[node, is_packed].meta.clear()
    fused = fx.GraphModule(module, new)
    log.show("graph", "the fused graph without its padded rows", lambda: fused.code)
    site, (hidden, mask) = rows.attention.site, map(inputs.index, (rows.hidden, rows.attention.mask))
    return PackedGraph(fused.forward, hidden, mask, (site.module, site.source, site.ordinal))
