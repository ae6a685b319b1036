"""Attention sinks: one more logit in each row's softmax, whose probability is thrown away.

Our kernel takes the logit as an argument. SDPA computes it as one more key, whose value is zero. The logit then travels
in extra columns of the query, which only that key reads. One more query, dropped afterwards, keeps causality.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.calls.mask_shapes import Mask
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.scores import read_probabilities

_EXTRA_COLUMNS = 8  # SDPA's kernels want a multiple of 8


class Sink(NamedTuple):
    scores: Node
    logits: Node  # one for each row of the scores
    probabilities: Node  # without the sink's


def read_sink(softmax: Node) -> Sink | None:
    """`softmax(cat((scores, logits), -1))[..., :-1]`"""
    joined, kept = op(op(softmax).x), nodes.only_user(softmax)
    if joined.name != "cat" or isinstance(joined.parts, Node) or len(joined.parts) != 2 or len(op(softmax).x.users) > 1:
        return None
    if kept is None or op(kept).name != "getitem" or op(kept).index != (..., slice(None, -1)):
        return None
    scores, logits = joined.parts
    fits = nodes.is_last_axis(joined.dim, softmax) and nodes.is_float(logits) and nodes.equal(shape(logits)[-1], 1)
    return Sink(scores, logits, kept) if fits else None


def _sole_source(node: Any, name: str) -> Any:
    """The node behind any casts, if it is this op and has no other use."""
    source = nodes.skip_casts(node) if nodes.is_float(node) and len(node.users) == 1 else None
    return source if op(source).name == name else None


def _eps(node: Node) -> float:
    return torch.finfo(nodes.dtype(node)).eps


def _respell_gate(context: Context, product: Node, mixed: Any, gate: Any) -> bool:
    raised = _sole_source(gate, "unsqueeze")
    if raised and not nodes.is_last_axis(op(raised).dim, raised):
        return False
    sigmoid = _sole_source(op(raised).x if raised else gate, "sigmoid")
    difference = sigmoid and _sole_source(op(sigmoid).x, "sub")
    total = difference and _sole_source(op(difference).x, "logsumexp")
    if not total or op(difference).alpha != 1 or op(total).keepdim == bool(raised):
        return False
    scores, logits = op(total).x, op(difference).other
    softmax = next((user for user in scores.users if op(user).name == "softmax"), None)
    if softmax is None or not all(nodes.is_last_axis(op(node).dim, scores) for node in (softmax, total)):
        return False
    after = read_probabilities(softmax, for_attention=False)
    if mixed not in after.chain[-1].users or len(after.chain[-1].users) > 1 or op(mixed).name != "matmul":
        return False
    unchanged = nodes.same_shape(shape(difference), shape(total)) and nodes.dtype(product) == nodes.dtype(mixed)
    if op(mixed).other is after.chain[-1] or len(mixed.users) > 1 or not unchanged or not nodes.is_float(logits):
        return False
    gating = nodes.reachable([gate], lambda node: () if node is total else [op(node).x])
    if max(map(_eps, gating)) > max(_eps(mixed), _eps(scores)):
        return False  # the model rounds its gate on purpose
    if not context.can_compute(shape(total)) or not context.hoist([logits], softmax):
        return False

    def with_sink(scores: Any, logits: Any) -> Any:
        column = logits.expand([context.size(size) for size in shape(total)])
        joined = torch.cat((scores, column.unsqueeze(-1) if raised else column), -1)
        return joined.softmax(-1, dtype=nodes.dtype(softmax))[..., :-1]

    context.forget_originals([*after.chain, mixed])  # the gate now acts on the probabilities
    context.replace(softmax, context.splice(softmax, with_sink, scores, logits))
    context.replace(product, mixed)
    return True


def respell_gates(context: Context) -> None:
    """`(softmax(scores) @ values) * sigmoid(logsumexp(scores) - logit)` is a sink too."""
    for product in context.each("mul"):
        call = op(product)
        if not _respell_gate(context, product, call.x, call.other):
            _respell_gate(context, product, call.other, call.x)


def extend(q: Tensor, k: Tensor, v: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`logits` are [batch, heads, queries, 1], and not yet multiplied by the scale."""
    rounded = logits.to(q.dtype)
    remainder = (logits - rounded).detach().to(q.dtype)  # a second column keeps what 16 bits would lose
    sink_key = F.pad(k.new_ones(*k.shape[:2], 1, 2), (k.shape[-1], _EXTRA_COLUMNS - 2))
    return (
        F.pad(torch.cat((q, rounded, remainder), -1), (0, _EXTRA_COLUMNS - 2, 1, 0)),
        torch.cat((sink_key, F.pad(k, (0, _EXTRA_COLUMNS))), -2),
        F.pad(v, (0, _EXTRA_COLUMNS, 1, 0)),
    )


def extend_mask(mask: Mask, queries: int, keys: int) -> Mask:
    """Every query sees the sink. The added one sees the other keys as the first real one sees the last."""

    def extended(part: Tensor | None) -> Tensor | None:
        if part is None:
            return None
        part = part.expand(*part.shape[:-2], queries, keys)
        return F.pad(torch.cat((part[..., :1, -1:].expand(*part.shape[:-2], 1, keys), part), -2), (1, 0))

    return Mask(extended(mask.hidden), mask.fill, extended(mask.bias))


def trim(result: Tensor) -> Tensor:
    return result[..., 1:, :-_EXTRA_COLUMNS]
