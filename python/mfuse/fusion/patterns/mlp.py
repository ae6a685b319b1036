"""Bias + activation, plain or gated. An activation is recognised by its formula, so any spelling of it counts."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import algebra, evaluate, formulas, nodes
from mfuse.fusion.graph.custom_functions import OWN_ACTIVATION, OWN_BACKWARD
from mfuse.fusion.graph.live_backward import LIVE
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.spellings import MATMULS
from mfuse.fusion.patterns import linear
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.feed_forward import ACTIVATION, FusedActivation
from mfuse.fusion.patterns.residual import added_bias
from mfuse.ops import activation

_NONLINEAR = frozenset(["tanh", "sigmoid", "erf", "erfc", "exp", "relu", "silu", "gelu"])
_UP = algebra.variable("up")


class _Match(NamedTuple):
    name: str
    region: list[Node]
    up: Node | None


def _elementwise_closure(x: Node, given: Collection[Node] = ()) -> list[Node]:
    """What is computed from `x`, constants and the `given` inputs alone, an element at a time."""
    members = [x]
    for node in nodes.reachable([x], lambda n: (u for u in n.users if op(u).name in evaluate.ELEMENTWISE))[1:]:
        known = all(s in members or s in given or evaluate.scalar(s) is not None for s in node.all_input_nodes)
        if known and nodes.is_float(node) and (op(node).name != "to" or nodes.is_cast(node)):
            members.append(node)
    return members


def _identify(x: Node, region: list[Node], up: Node | None) -> str | None:
    if not any(op(node).name in _NONLINEAR for node in region) or evaluate.adds_rounding(x, region):
        return None
    found = formulas.read(region, {x: formulas.X} | ({} if up is None else {up: _UP}))
    return formulas.name_of_activation(found, formulas.tolerance(x, region[-1]), 1 if up is None else _UP)


def _gated_regions(x: Node, members: list[Node]) -> list[tuple[list[Node], Node]]:
    """Products of a member and one other tensor, with any further factors that are members: `up * x * sigmoid(x)`."""
    found = []
    for product in sorted({user for member in members for user in member.users if user not in members}):
        others = [source for source in product.all_input_nodes if source not in members]
        if op(product).name != "mul" or len(others) != 1 or not nodes.is_float(others[0]):
            continue
        if not nodes.same_shape(shape(others[0]), shape(x)):
            continue
        chain = [product]
        while (user := nodes.only_user(chain[-1])) and op(user).name == "mul" and op(user).x is not op(user).other:
            if not all(s is chain[-1] or s in members or evaluate.scalar(s) is not None for s in user.all_input_nodes):
                break
            chain.append(user)
        found += [(nodes.between(x, end, members + chain), others[0]) for end in reversed(chain)]
    return found


def _match(context: Context, x: Node) -> _Match | None:
    members = _elementwise_closure(x)
    if not any(op(node).name in _NONLINEAR for node in members[1:]):
        return None
    plain = [(nodes.between(x, end, members), None) for end in reversed(members[1:])]
    shared = None
    for region, up in [*_gated_regions(x, members), *plain]:
        name = _identify(x, region, up)
        if name and nodes.is_private(region):
            return _Match(name, region, up)
        shared = shared or (region if name and up is None else None)
    if shared:
        exposed = next(node for node in shared if not set(node.users) <= set(shared))
        if not context.cut("mlp", exposed, exposed):
            context.skip("mlp", exposed, "a value inside the activation is used elsewhere")
    return None


def _match_own(node: Node) -> _Match:
    """For an autograd function that has been proved to be an activation."""
    product = nodes.only_user(node)
    if product is not None and op(product).name == "mul":
        others = [each for each in product.all_input_nodes if each is not node]
        if len(others) == 1 and nodes.is_float(others[0]) and nodes.same_shape(shape(others[0]), shape(node)):
            return _Match(node.meta[OWN_ACTIVATION], [node, product], others[0])
    return _Match(node.meta[OWN_ACTIVATION], [node], None)


def _packed_source(gate: Node, up: Node) -> tuple[Node, int] | None:
    """The tensor whose halves they are, and which half gates."""
    first, second = nodes.column_range(gate), nodes.column_range(up)
    if first is None or second is None or first[0] is not second[0]:
        return None
    half = first[2] - first[1]
    halves = {first[1:], second[1:]} == {(0, half), (half, 2 * half)} and nodes.equal(shape(first[0])[-1], 2 * half)
    return (first[0], activation.GATE_FIRST if first[1] == 0 else activation.GATE_SECOND) if halves else None


def _without_bias(node: Node) -> tuple[Node, Node | None]:
    return added_bias(node) or (node, linear.take_bias(node))


def _replace(context: Context, x: Node, match: _Match, producer: Node) -> None:
    region, result = match.region, match.region[-1]
    up = match.up and nodes.before_widening(match.up)

    def is_private(node: Node) -> bool:
        # `up` may reach the region through casts, each of which has no other use.
        return set(node.users) <= set(region) or (node is up and up is not match.up and len(node.users) == 1)

    packing, packed = activation.UNPACKED, up and _packed_source(x, up)
    if packed:
        parts, (x, packing) = {x, up}, packed
        sole = all(u in region for part in parts if part for u in part.users)
        cuts = {op(part).x for part in parts} - {x}
        sole = sole and set(x.users) <= parts | cuts and all(set(cut.users) <= parts for cut in cuts)
        (x, bias), x_bias, up_bias, up = _without_bias(x) if sole else (x, None), None, None, None
        if bias is not None:
            halves = context.splice(result, lambda whole: (lambda cut: (cut[0], cut[1]))(whole.chunk(2)), bias)
            x_bias, up_bias = halves if packing == activation.GATE_FIRST else halves[::-1]
    else:
        private = [node is not None and is_private(node) for node in (x, up)]
        x, x_bias = _without_bias(x) if private[0] else (x, None)
        up, up_bias = _without_bias(up) if up and private[1] else (up, None)
        pair = [x, up] if up and all(private) and linear.is_linear(x) and linear.is_linear(up) else []
        if pair and linear.can_join(context, pair):
            x, up, packing = linear.project(context, pair, [2 * int(shape(x)[-1])])[0], None, activation.GATE_FIRST

    name, dtype = match.name, nodes.needed_dtype(result)
    # The kernel writes what it reads, so widen first where the result must be wider.
    working = torch.promote_types(
        dtype, nodes.dtype(x) if up is None else torch.promote_types(nodes.dtype(x), nodes.dtype(up))
    )
    parts_named = ["bias"] * (x_bias is not None) + [name if match.up is None else f"gated {name}"]
    anchor = next(node for node in region if op(node).name in _NONLINEAR or OWN_ACTIVATION in node.meta)
    site = context.site("mlp", " + ".join(parts_named), anchor, producer)

    def fused_activation(x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None) -> Tensor:
        x, up = x.to(working), up if up is None else up.to(working)
        out, choice = activation.activate(x, x_bias, up, up_bias, name, packing)
        site.ran(choice)
        return out.to(dtype)

    def plain_activation(x: Tensor, x_bias: Tensor | None, up: Tensor | None, up_bias: Tensor | None) -> Tensor:
        return activation.reference(x.to(working), x_bias, up, up_bias, name, packing).to(dtype)

    fused = context.call(
        result, fused_activation, (x, x_bias, up, up_bias), value(result).to(dtype), module=site.module
    )
    fused.meta[nodes.ROW_WISE] = nodes.RowWise((0, 2))
    fused.meta[ACTIVATION] = FusedActivation(name, packing, site)
    fused.meta[nodes.PLAIN_FORM] = nodes.PlainForm(plain_activation, site)
    context.replace_fused(result, fused)
    if OWN_ACTIVATION in anchor.meta:
        fused.meta[LIVE] = anchor.meta[LIVE]
        context.prune(anchor)


def _producer(x: Node) -> Node:
    """The op behind any views, casts, dropout, masking, clamping and bias."""
    while nodes.is_rearrangement(x) or nodes.is_cast(x) or op(x).name in ("add", "dropout", "masked_fill", "clamp"):
        call = op(x)
        bias_first = call.name == "add" and (not nodes.is_tensor(call.x) or nodes.is_vector(call.x, x))
        source = call.other if bias_first and nodes.is_tensor(call.other) else call.x
        if not isinstance(source, Node):
            break
        x = source
    return x


def _is_stack_of_weights(node: Node) -> bool:
    while nodes.permutation(node) or nodes.is_cast(node):
        node = op(node).x
    return isinstance(value(node), torch.nn.Parameter) and nodes.rank(node) == 3


def _is_gemm(node: Node) -> bool:
    """Also an op that we cannot read but that takes a stack of weights, as a grouped GEMM of experts does."""
    if op(node).name:
        return op(node).name in MATMULS
    if nodes.QUANTIZED in node.meta:
        return True
    return any(map(_is_stack_of_weights, node.all_input_nodes)) or node.target is torch.conv1d


def _report_near_misses(context: Context) -> None:
    """Functions of a linear layer's output that have an activation's shape: 0 far to the left, `x` far to the right."""
    ends = evaluate.probe([-50, 50])
    # Buffers and NumPy attributes, whose values may change. As 1, they still give an activation its shape.
    inputs = filter(nodes.is_float, context.graph.find_nodes(op="placeholder"))
    numbers = {node: evaluate.probe(1) for node in inputs if not nodes.rank(node) and not value(node).requires_grad}
    for x in filter(linear.is_linear, context.each("linear")):
        members = _elementwise_closure(x, numbers)
        for end in members[1:]:
            region = nodes.between(x, end, members)
            anchor = next((node for node in region if op(node).name in _NONLINEAR), None)
            if anchor is None or not evaluate.run(region, {x: ends, **numbers}).allclose(ends.relu(), atol=0.05):
                continue
            if any(source in numbers for node in region for source in node.all_input_nodes):
                context.skip("mlp", anchor, "its activation reads a tensor or NumPy scalar; use a Python float instead")
            elif _identify(x, region, None) is None:  # a known one that is left has been reported already
                context.skip("mlp", anchor, "its activation differs from every known one, in a constant or in rounding")
            break
    for node in context.each():
        if OWN_BACKWARD in node.meta:
            context.skip("mlp", node, "its activation is an autograd.Function whose backward may not be its derivative")


def fuse_mlps(context: Context) -> None:
    for node in context.each():
        if OWN_ACTIVATION in node.meta and nodes.FROZEN not in node.meta and nodes.rank(node) >= 2:
            (source,) = node.all_input_nodes
            producer = _producer(source)
            _replace(context, source, _match_own(node), node if producer.op == "placeholder" else producer)
    for x in context.each():
        if not nodes.is_float(x) or nodes.rank(x) < 2:
            continue
        producer = _producer(x)
        is_input = producer.op == "placeholder"
        if isinstance(value(producer), torch.nn.Parameter):
            continue
        if is_input or _is_gemm(producer):
            if match := _match(context, x):
                _replace(context, x, match, match.region[0] if is_input else producer)
        elif op(nodes.only_user(x)).name in ("gelu", "silu"):  # whatever made the gate, it may gate a GEMM's result
            match = _match(context, x)
            if match and match.up and _is_gemm(_producer(match.up)):
                _replace(context, x, match, _producer(match.up))
    _report_near_misses(context)
