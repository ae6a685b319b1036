"""Reads a stack of weights as W + scale * left @ right, which is how LoRA adapts experts."""

from typing import NamedTuple

from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.spellings import Op


class LowRankSum(NamedTuple):
    base: Node
    left: Node  # [experts, rows, rank]
    right: Node  # [experts, rank, columns]
    scale: float


def _scaled_product(node: Node) -> tuple[Node, Node, float] | None:
    call = op(node)
    if call.name == "matmul":
        return call.x, call.other, 1.0
    for product, factor in ((call.x, call.other), (call.other, call.x)) if call.name == "mul" else ():
        if (scale := evaluate.scalar(factor)) is not None and op(product).name == "matmul":
            return op(product).x, op(product).other, scale
    return None


def _terms(call: Op) -> LowRankSum | None:
    if call.name == "baddbmm":
        is_plain = call.beta == 1 and isinstance(call.alpha, int | float)
        return LowRankSum(call.bias, call.x, call.other, call.alpha) if is_plain else None
    for base, delta in ((call.x, call.other), (call.other, call.x)) if call.name == "add" and call.alpha == 1 else ():
        if product := _scaled_product(delta):
            return LowRankSum(base, *product)
    return None


def low_rank_sum(stack: Node) -> LowRankSum | None:
    """None too if the rank is so high that forming the sum is cheaper than two more GEMMs."""
    found = _terms(op(stack))
    if found is None or not all(nodes.is_float(each) and nodes.rank(each) == 3 for each in found[:3]):
        return None
    (experts, rows, columns), rank = shape(stack), shape(found.left)[2]
    wanted = shape(stack), (experts, rows, rank), (experts, rank, columns)
    is_whole = all(map(nodes.same_shape, map(shape, found[:3]), wanted))
    return found if is_whole and type(rank) is int and 0 < 2 * rank <= min(rows, columns) else None
