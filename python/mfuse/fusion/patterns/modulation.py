"""Reads the two halves of adaptive LayerNorm: `stream + gate * branch`, and `normed * (1 + scale) + shift`.

The gate, scale and shift have a row for each sample, which its tokens share. adaptive_norm.py fuses what is read here.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse.fusion.graph import algebra, evaluate, formulas, nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.patterns import linear
from mfuse.fusion.patterns.residual import dropout_probability, read_residual

_ARITHMETIC = ("add", "mul", "addcmul", "to")


class Addition(NamedTuple):
    """`stream + gate * branch`, in which the gate may be missing."""

    branch: Node
    gate: Node | None
    stream: Node
    takes_bias: bool
    added_bias: Node | None = None  # the bias, if it is not the linear layer's own

    @property
    def parts(self) -> list[str]:
        return ["bias"] * self.takes_bias + ["gate"] * (self.gate is not None) + ["add"]

    def take_bias(self) -> Node | None:
        return self.added_bias or (linear.take_bias(self.branch) if self.takes_bias else None)


class Modulation(NamedTuple):
    region: list[Node]  # from the norm's result, which it leaves out, to the modulated one
    scale: Node
    offset: float
    shift: Node | None
    widens_scale: bool  # the model adds the offset in no dtype of its own, as in `normed + normed * scale`


def sample_axes(like: Node, vectors: Iterable[Node | None]) -> int | None:
    """How many leading axes of `like` tell its samples apart, if each vector has a row for each, or one for all."""
    own = [shape(each) for each in vectors if each is not None and not nodes.is_vector(each, like)]
    *leading, width = shape(like)
    for count in range(1, len(leading)):
        has_tokens = not all(nodes.equal(size, 1) for size in leading[count:])
        expected = (*leading[:count], *[1] * (len(leading) - count), width)
        if has_tokens and all(nodes.same_shape(each, expected) for each in own):
            return count
    return None


def _is_by_sample(node: Any, like: Node) -> bool:
    """A parameter's one axis is too few: that is a layer's own weight or bias."""
    if not nodes.is_float(node) or nodes.rank(node) != nodes.rank(like):
        return False
    return nodes.value(node).device == nodes.value(like).device and sample_axes(like, [node]) is not None


def _is_idle(node: Node) -> bool:
    """A dropout of nothing, or a rescaling by 1."""
    call = op(node)
    if call.name in ("mul", "div"):
        return isinstance(call.other, int | float) and call.other == 1 and nodes.is_float(call.x)
    return dropout_probability(node) == 0


def _addition_of(branch: Node, gate: Node | None, stream: Node) -> Addition:
    branch = nodes.before_widening(branch)
    while len(branch.users) == 1 and _is_idle(branch):
        branch = nodes.before_widening(op(branch).x)
    return Addition(branch, gate, stream, len(branch.users) == 1 and linear.bias_of(branch) is not None)


def _terms(addition: Node) -> Iterable[tuple[Any, tuple[Any, Any], list[Node]]]:
    """The ways to read it as a term plus a product: the term, the factors, and the nodes that do it."""
    call = op(addition)
    if call.name == "addcmul" and call.value == 1:
        yield call.x, (call.tensor1, call.tensor2), [addition]
    if call.name == "add" and call.alpha == 1 and call.x is not call.other:
        for term, other in ((call.x, call.other), (call.other, call.x)):
            product = nodes.before_widening(other) if nodes.is_float(other) else None
            if product and op(product).name == "mul" and len(product.users) == 1:
                yield term, (op(product).x, op(product).other), [product, addition]


def read_gated_addition(total: Node) -> Addition | None:
    """`total` is the sum, or a cast of it."""
    if not nodes.is_float(total):
        return None
    addition = op(total).x if nodes.is_cast(total) and len(op(total).x.users) == 1 else total
    if addition is not total and nodes.dtype(addition).itemsize <= nodes.dtype(total).itemsize:
        return None
    for stream, factors, steps in _terms(addition):
        for gate, branch in (factors, factors[::-1]):
            are_rows = all(nodes.is_float(n) and nodes.same_shape(shape(n), shape(total)) for n in (stream, branch))
            if stream is branch or not are_rows or not _is_by_sample(gate, total):
                continue
            found, dtype = _addition_of(branch, gate, nodes.before_widening(stream)), nodes.dtype(total)
            holds_stream = torch.promote_types(nodes.dtype(found.stream), dtype) == dtype
            return found if holds_stream and not evaluate.adds_rounding(found.branch, [*steps, total]) else None
    return None


def read_plain_addition(total: Node) -> Addition | None:
    found = read_residual(total)
    if found is None or found.dropout_p or nodes.dtype(found.stream) != nodes.dtype(total):
        return None
    if found.takes_bias:
        return Addition(found.branch, None, found.stream, True, found.added_bias)
    readings = [_addition_of(found.branch, None, found.stream)]
    if found.dropout is None and nodes.dtype(found.branch) == nodes.dtype(total):
        readings.append(_addition_of(found.stream, None, found.branch))
    return max(readings, key=lambda each: each.takes_bias)


def split_offset(factor: Node) -> tuple[Node, float]:
    """`scale` and 1 for `1 + scale`. The kernels round the sum as the model does."""
    call = op(factor)
    for scale, added in ((call.x, call.other), (call.other, call.x)) if call.name == "add" and call.alpha == 1 else ():
        if isinstance(added, int | float) and added == 1 and nodes.is_float(scale):
            return scale, 1.0
    return factor, 0.0


def _closure(normed: Node) -> list[Node]:
    """What arithmetic makes of `normed`, constants and each sample's vectors."""
    members = [normed]
    for node in nodes.reachable([normed], lambda n: (user for user in n.users if op(user).name in _ARITHMETIC))[1:]:
        outer = [source for source in node.all_input_nodes if source not in members]
        is_known = all(evaluate.scalar(each) is not None or _is_by_sample(each, normed) for each in outer)
        is_inside = len(outer) < len(node.all_input_nodes) and (op(node).name != "to" or nodes.is_cast(node))
        if is_known and is_inside and nodes.is_float(node):
            members.append(node)
    return members


def _fit(normed: Node, region: list[Node], vectors: list[Node]) -> Modulation | None:
    found = formulas.read(region, {normed: formulas.X, **{each: algebra.variable(each) for each in vectors}})
    if found is None:
        return None
    for (scale, *shifts), offset in itertools.product(itertools.permutations(vectors), (0.0, 1.0)):
        expected = sum(map(algebra.variable, shifts), formulas.X * (algebra.variable(scale) + offset))
        if algebra.same(found, expected, 0.0):
            shift = shifts[0] if shifts else None
            if offset:
                return Modulation(region, scale, offset, shift, widens_scale=True)
            return Modulation(region, *split_offset(scale), shift, widens_scale=False)
    return None


def read_modulation(x: Node, normed: Node) -> Modulation | None:
    """What scales and shifts `normed`, the norm of `x`, if nothing else uses that."""
    members = _closure(normed)
    for end in reversed(members[1:]):
        region = nodes.between(normed, end, members)
        if not nodes.is_private([normed, *region]) or evaluate.adds_rounding(x, [normed, *region]):
            continue
        inputs = {source: None for node in region for source in node.all_input_nodes if source not in members}
        vectors = [source for source in inputs if evaluate.scalar(source) is None]
        if 1 <= len(vectors) <= 2 and sample_axes(x, vectors) and (found := _fit(normed, region, vectors)):
            return found
    return None
