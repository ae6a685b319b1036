"""Joins a fused RMSNorm of queries or keys with the fused rotation before or after it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import limits
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.patterns.context import Context
from mfuse.ops import norm, qk_norm_rope, rotary

OFFER = "mfuse_head_norm"  # the key in a fused node's meta


class LoneNorm(NamedTuple):
    """A norm with no bias or add. Its node's arguments are those of `add_norm`."""

    formula: norm.Formula
    site: Site


class SharedRope(NamedTuple):
    """A rotation by the same angles in all heads. Its node's arguments are x, of four axes, and the model's tables."""

    pairs: rotary.Pairs
    cos_and_sin: Callable[..., tuple[Tensor, Tensor]]  # from those tables
    table_width: int
    heads: int  # their axis
    site: Site


def _before_moves(node: Node) -> tuple[Node, list[list[int]]]:
    """Steps back over transposes that leave the columns last, and whose results have no other use."""
    moves: list[list[int]] = []
    while len(node.users) == 1 and (order := nodes.permutation(node)) and order[-1] == 3:
        node, moves = op(node).x, [order, *moves]
    return node, moves


def _moved(x: Tensor, moves: list[list[int]]) -> Tensor:
    for order in moves:
        x = x.permute(order)
    return x


def _join(context: Context, first: Node, between: Node, moves: list[list[int]], second: Node, result: Node) -> None:
    """`between` is the result of the `first` op, and `result` that of the `second`."""
    rotates_first = isinstance(first.meta[OFFER], SharedRope)
    rope, normed = (first, second) if rotates_first else (second, first)
    rotation, lone = rope.meta[OFFER], normed.meta[OFFER]
    x: Any = first.args[0]
    spec, dtype = qk_norm_rope.Spec(lone.formula, rotation.pairs, rotates_first), nodes.dtype(x)
    if dtype not in limits.QK_NORM_DTYPES or nodes.dtype(result) != dtype:
        return
    if nodes.dtype(between) not in (dtype, torch.float32):
        return
    if not qk_norm_rope.takes(spec, int(shape(x)[-1]), rotation.table_width):
        return
    swap = [[0, 2, 1, 3]] if rotation.heads == 2 else []
    before, after = (swap, swap + moves) if rotates_first else (moves + swap, swap)

    def fused_normed_rope(x: Tensor, weight: Tensor | None, *tables: Tensor) -> Tensor:
        cos, sin = (_moved(t[(None,) * (4 - t.dim())], swap) if swap else t for t in rotation.cos_and_sin(*tables))
        out, choice = qk_norm_rope.qk_norm_rope(_moved(x, before), weight, cos, sin, spec)
        lone.site.ran(choice)
        rotation.site.ran(choice)
        return _moved(out, after)

    arguments = x, normed.args[3], *rope.args[1:]
    fused = context.call(second, fused_normed_rope, arguments, nodes.value(result), module=rotation.site.module)
    order = functools.reduce(lambda axes, move: [axes[at] for at in move], before + after, [0, 1, 2, 3])
    fused.meta[nodes.ROW_WISE] = nodes.RowWise(ignores_positions=False, order=order)
    context.replace(result, fused)
    context.prune(second)
    context.prune(first)


def _sole_result(node: Node) -> Node | None:
    """Of a fused norm or rotation that has made an offer."""
    offer = node.meta.get(OFFER)
    return None if offer is None else nodes.only_user(node) if isinstance(offer, LoneNorm) else node


def fuse_qk_norms(context: Context) -> None:
    for second in context.each():
        if (result := _sole_result(second)) is None:
            continue
        between, moves = _before_moves(second.all_input_nodes[0])
        first = op(between).x if op(between).name == "getitem" else between
        if len(between.users) != 1 or _sole_result(first) is not between:
            continue
        if type(first.meta[OFFER]) is not type(second.meta[OFFER]):
            _join(context, first, between, moves, second, result)
