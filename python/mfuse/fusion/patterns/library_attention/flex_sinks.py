"""Attention sinks, which FlexAttention's callers apply afterwards: they scale each row by its keys' share of the sum.

out * sigmoid(lse - sink)        out * exp(lse - logaddexp(lse, sink))        the latter with logsumexp of a cat
"""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.spellings import RESHAPES
from mfuse.fusion.patterns.library_attention.kept import Kept


class Sinks(NamedTuple):
    logits: Node  # one for each head, among axes of size 1
    steps: list[Node]  # from the call's first two results; the last gives attention with sinks


def _source(node: Any) -> Any:
    """Before casts, and before a last axis of size 1 was added or taken away."""
    while nodes.is_float(node) and nodes.is_tensor(getattr(op(node), "x", None)):
        source = op(node).x
        is_view = op(node).name in RESHAPES or (op(node).name == "getitem" and nodes.is_rearrangement(node))
        sizes = [(*shape(each), 1)[:4] for each in (node, source) if nodes.rank(each) in (3, 4)]
        if not (nodes.is_cast(node) or (is_view and len(sizes) == 2 and nodes.same_shape(*sizes))):
            break
        node = source
    return node


class _Reader:
    def __init__(self, log_sums: Node) -> None:
        self._log_sums, self._rows = log_sums, tuple(shape(log_sums))

    def is_for_each_row(self, node: Any, rank: int) -> bool:
        return nodes.is_float(node) and nodes.same_shape(shape(node), (*self._rows, 1)[:rank])

    def _is_log_sum(self, node: Any, rank: int) -> bool:
        """The call's own is to the base 2."""
        call = op(_source(node))
        is_natural = call.name == "mul" and call.x is self._log_sums and call.other == math.log(2)
        return is_natural and self.is_for_each_row(node, rank)

    def _beside_log_sum(self, log_sum: Any, sinks: Any, rank: int) -> Node | None:
        while op(sinks).name == "expand" or nodes.is_cast(sinks):
            if nodes.is_cast(sinks) and nodes.dtype(sinks).itemsize <= nodes.dtype(op(sinks).x).itemsize:
                break
            sinks = op(sinks).x
        if not self._is_log_sum(log_sum, rank) or not nodes.is_float(sinks) or nodes.rank(sinks) > rank:
            return None
        sizes = (1, 1, 1, *shape(sinks))[-rank:]
        return sinks if nodes.same_shape(sizes, (1, self._rows[1], 1, 1)[:rank]) else None

    def _in_total(self, total: Node) -> Node | None:
        """The sinks in `log(exp(lse) + exp(sinks))`."""
        call, rank = op(total), nodes.rank(total)
        parts: Any = ()
        if nodes.is_native(total) and nodes.name_of(total) == "logaddexp" and nodes.FROZEN not in total.meta:
            parts = total.args
        elif call.name == "logsumexp" and (joined := op(call.x)).name == "cat":
            is_last = all(nodes.is_last_axis(each.dim, call.x) for each in (call, joined))
            parts, rank = joined.parts if is_last and nodes.equal(shape(call.x)[-1], 2) else (), 4
        orders = (parts, parts[::-1]) if len(parts) == 2 else ()
        return next(filter(None, (self._beside_log_sum(first, second, rank) for first, second in orders)), None)

    def sinks_in(self, factor: Node) -> Node | None:
        share = op(_source(factor))
        if not self.is_for_each_row(factor, 4) or share.name not in ("sigmoid", "exp"):
            return None
        difference, rank = op(_source(share.x)), nodes.rank(_source(share.x))
        if difference.name != "sub" or difference.alpha != 1:
            return None
        if share.name == "sigmoid":
            return self._beside_log_sum(difference.x, difference.other, rank)
        is_share = self._is_log_sum(difference.x, rank) and self.is_for_each_row(difference.other, rank)
        return self._in_total(_source(difference.other)) if is_share else None


def read_sinks(out: Node, log_sums: Node) -> Sinks:
    """From a call's first two results."""
    scaled, result = out, nodes.only_user(out)
    if result is not None and nodes.is_cast(result) and nodes.dtype(result).itemsize > nodes.dtype(out).itemsize:
        scaled, result = result, nodes.only_user(result)
    factors = [each for each in result.all_input_nodes if each is not scaled] if result else []
    logits = _Reader(log_sums).sinks_in(factors[0]) if op(result).name == "mul" and len(factors) == 1 else None
    if result is not None and logits is not None:
        if (cast := nodes.only_user(result)) is not None and nodes.is_cast(cast):
            result = cast
        after = set(nodes.reachable([out, log_sums], lambda node: (user for user in node.users if user <= result)))
        steps = nodes.reachable([result], lambda node: (each for each in node.all_input_nodes if each in after))
        if logits not in after and nodes.is_private(steps):
            return Sinks(logits, [each for each in steps if each not in (out, log_sums)])
    raise Kept("its log-sum-exp is used, and not only to apply a sink for each head")
