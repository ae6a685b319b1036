"""Proves that a layer's rows are its tokens, sorted by expert, and that each token sums its weighted rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.routing_ops import gathered_rows, is_index, read, scattered_rows
from mfuse.fusion.patterns.experts.layer import Layer, keeps_values
from mfuse.fusion.patterns.experts.near_miss import NearMiss
from mfuse.fusion.patterns.experts.sorted_ids import SortedIds, keeps_order, sort_behind

_ZEROS = ("zeros", "zeros_like", "new_zeros")


class Routing(NamedTuple):
    x: Node  # [tokens, width]
    ids: Node  # tokens x top_k elements, as has `weights`
    weights: Node
    top_k: int
    result: Node


def _tokens(index: Any) -> tuple[Node | None, int]:
    """(sort, top_k) if the index is each sorted row's token."""
    call = op(index)
    if call.name == "floordiv" and type(call.other) is int and call.other > 0:
        return sort_behind(call.x), call.other
    return sort_behind(index), 1


def _is_zero(node: Node) -> bool:
    """By its name too, since the example value of what is added to in place requires a gradient."""
    return op(node).name in _ZEROS or evaluate.constant(node) == 0


def _is_blank(node: Node) -> bool:
    """It reads no values and takes no gradient."""
    return op(node).name in ("empty_like", "new_empty") or node.target is torch.empty or _is_zero(node)


def _is_inverse(index: Node, sort: Node) -> bool:
    if again := sort_behind(index):
        return sort_behind(read(again).x) is sort
    if not (scattered := scattered_rows(index)):
        return False
    base, order, places = scattered
    counting = op(places)
    if counting.name != "arange" or counting.rest or not is_index(places):
        return False
    # With one argument, and as many elements as the order, it is 0, 1, 2 and so on.
    is_plain = not counting.keywords.keys() & {"start", "end", "step"}
    return is_plain and sort_behind(order) is sort and nodes.same_shape(shape(base), shape(places))


def _why_not_combined(node: Node) -> str:
    if nodes.FROZEN in node.meta:
        return str(node.meta[nodes.FROZEN])
    return f"`{nodes.name_of(node)}` follows the experts; mfuse takes only each token's weighted sum"


@dataclass
class _Combine:
    """Follows the experts' results forwards. They keep their columns, and change their order once."""

    layer: Layer
    ids: SortedIds
    sort: Node
    top_k: int
    tokens: Any
    is_sorted: bool = True
    weights: Node | None = None

    def _weigh(self, rows: Node, factor: Any) -> bool:
        if self.weights or not nodes.is_float(factor) or not nodes.same_shape(shape(factor), (*shape(rows)[:-1], 1)):
            return False
        while keeps_order(factor) or keeps_values(factor, self.layer.dtype):
            factor = op(factor).x
        if self.is_sorted:
            factor, order = gathered_rows(factor) or (None, None)
            if sort_behind(order) is not self.sort or not nodes.equal(shape(factor)[0], shape(self.layer.rows)[0]):
                raise NearMiss("the routing weights are not gathered in the order of the rows")
        self.weights = factor
        return True

    def _unsort(self, rows: Node, node: Node) -> bool:
        if not self.is_sorted or not nodes.same_shape(shape(node), shape(self.layer.result)):
            return False
        if (gathered := gathered_rows(node)) and gathered[0] is rows:
            is_undone = _is_inverse(gathered[1], self.sort)
        elif (scattered := scattered_rows(node)) and scattered[2] is rows:
            is_undone = _is_blank(scattered[0]) and sort_behind(scattered[1]) is self.sort
            is_undone = is_undone and not evaluate.is_lossier(nodes.dtype(node), self.layer.dtype)
        else:
            return False
        if not is_undone or nodes.rank(rows) != 2:
            raise NearMiss("the rows are not put back by the inverse of the permutation that sorted them")
        self.is_sorted = False
        return True

    def _passes(self, rows: Node, node: Node) -> bool:
        call = op(node)
        if call.name == "mul" and call.x is not call.other:
            return self._weigh(rows, call.other if call.x is rows else call.x)
        if keeps_order(node):
            return bool(nodes.rank(node)) and nodes.equal(shape(node)[-1], shape(rows)[-1])
        is_mask = self.is_sorted and self.ids.is_mask(node)
        return is_mask or keeps_values(node, self.layer.dtype) or self._unsort(rows, node)

    def _sums(self, rows: Node, node: Node) -> bool:
        call, width = read(node), shape(rows)[-1]
        if not nodes.is_float(node) or not nodes.same_shape(shape(node), (self.tokens, width)):
            return False
        if evaluate.is_lossier(nodes.dtype(node), self.layer.dtype):
            return False
        if call.name == "sum":
            is_by_token = not self.is_sorted and nodes.same_shape(shape(rows), (self.tokens, self.top_k, width))
            return is_by_token and call.dim in (1, -2)
        if call.name == "index_add" and (call.dim, call.alpha) == (0, 1) and _is_zero(call.x):
            return self.is_sorted and _tokens(call.index) == (self.sort, self.top_k)
        return False

    def result(self) -> tuple[Node, Node]:
        """The sum, and the routing weights."""
        rows = self.layer.result
        while True:
            users = [user for user in rows.users if not _is_blank(user)]
            if len(users) != 1:
                raise NearMiss("an expert's result is used more than once, as in a norm after the experts")
            if self._sums(rows, users[0]):
                break
            if not self._passes(rows, users[0]):
                raise NearMiss(_why_not_combined(users[0]))
            rows = users[0]
        if self.weights is None:
            raise NearMiss("the experts' results are summed without routing weights")
        total = users[0]
        if (user := nodes.only_user(total)) and nodes.is_cast(user):
            total = user
        return total, self.weights


def match_routing(layer: Layer, ids: SortedIds | None) -> Routing:
    if ids is None:
        raise NearMiss("mfuse cannot show that the offsets count the ids; use `histc` or `one_hot`, and `cumsum`")
    x, index = gathered_rows(layer.rows) or (None, None)
    if x is None:
        raise NearMiss("the tokens are changed after they are gathered, as by routing weights before the experts")
    sort, top_k = _tokens(index)
    if sort is None or not ids.is_sorted_by(sort):
        raise NearMiss("the tokens are not gathered by a sort of the ids that the offsets count")
    if nodes.rank(x) != 2 or not nodes.equal(shape(x)[0] * top_k, shape(layer.rows)[0]):
        raise NearMiss("the tokens do not all have the same number of ids")
    result, weights = _Combine(layer, ids, sort, top_k, shape(x)[0]).result()
    return Routing(x, read(sort).x, weights, top_k, result)
