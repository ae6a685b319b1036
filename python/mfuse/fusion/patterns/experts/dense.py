"""Proves that batched GEMMs, which give every token to every expert, need only compute the experts that it has chosen.

That holds where each copy of a token is first multiplied by its score, as in Llama 4, and the other experts' scores are
the constant 0. Without biases, an expert maps a row of zeros to zeros, and none of its weights gets a gradient from it.
"""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.routing_ops import read
from mfuse.fusion.patterns.experts.layer import Layer, Reader
from mfuse.fusion.patterns.experts.sorted_ids import keeps_order


class Dense(NamedTuple):
    layer: Layer
    x: Node  # [tokens, width]
    ids: Node  # [tokens, top_k]
    scores: Node  # [tokens, experts]


class _BatchedReader(Reader):
    def is_gemm(self, node: Node) -> bool:
        call = op(node)
        if call.name != "matmul" or (nodes.rank(call.x), nodes.rank(call.other)) != (3, 3):
            return False
        return nodes.equal(shape(call.x)[0], shape(call.other)[0])

    def weight_of(self, gemm: Node) -> Any:
        return op(gemm).other


def _before_reshapes(node: Node) -> Node:
    while keeps_order(node):
        node = op(node).x
    return node


def _before_casts(node: Node) -> Node:
    while nodes.is_cast(node):
        node = op(node).x
    return node


def _choice(scores: Node) -> Node | None:
    """The top-k ids, if all other scores are the sigmoid of minus infinity. No token has the same id twice."""
    sigmoid = op(_before_casts(scores))
    scatter = read(_before_casts(sigmoid.x) if sigmoid.name == "sigmoid" else None)
    if scatter.name != "scatter" or scatter.dim not in (1, -1):
        return None
    base, item = op(scatter.x), op(scatter.index)
    if base.name not in ("full", "full_like") or base.value != -math.inf or item.name != "getitem" or item.index != 1:
        return None
    is_top_k = read(item.x).name == "topk" and read(item.x).dim in (1, -1)
    return scatter.index if is_top_k and nodes.equal(shape(scatter.index)[0], shape(scores)[0]) else None


def _scaled_copies(rows: Node) -> tuple[Node, Node] | None:
    """(x, scores) if `rows[expert, token]` is `x[token] * scores[token, expert]`."""
    (experts, tokens, width), call = shape(rows), op(_before_reshapes(rows))
    if call.name != "mul" or not all(map(nodes.is_float, (call.x, call.other))):
        return None
    for copies, factor in ((call.x, call.other), (call.other, call.x)):
        if op(copies).name != "repeat" or nodes.permutation(by_expert := _before_reshapes(factor)) != [1, 0]:
            continue
        x, scores = op(copies).x, op(by_expert).x
        wanted = (tokens, width), (tokens, experts), (experts * tokens, width), (experts * tokens, 1)
        if all(map(nodes.same_shape, map(shape, (x, scores, copies, factor)), wanted)):
            return x, scores
    return None


def match_dense(total: Node) -> Dense | None:
    """`total` is a sum, which must be over the experts."""
    call = op(total)
    if call.dim != 0 or call.keepdim or call.dtype is not None or not nodes.is_float(total) or nodes.rank(total) != 2:
        return None
    down = call.x
    while len(down.users) == 1 and keeps_order(down):
        down = op(down).x
    reader = _BatchedReader(nodes.dtype(down))
    if len(down.users) != 1 or not reader.is_gemm(down) or not nodes.same_shape(shape(down), shape(call.x)):
        return None
    layer = reader.layer(down)
    found = _scaled_copies(layer.rows)
    ids = found and _choice(found[1])
    return Dense(layer, found[0], ids, found[1]) if found and ids else None
