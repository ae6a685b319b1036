"""Low-rank adapters on frozen linear layers: `linear(x, W) + linear(linear(dropout(x), A), B) * scale`."""

import collections
from typing import Any, NamedTuple

from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.linear import APART, is_linear
from mfuse.fusion.patterns.residual import dropout_probability
from mfuse.ops import lora
from mfuse.ops._adapters import Spec


class _Adapted(NamedTuple):
    total: Node
    base: Node
    parameters: tuple[Node | None, ...]  # W, its bias, A and B
    scale: float
    dropout_p: float


def _is_private_linear(node: Any, like: Node) -> bool:
    return is_linear(node) and len(node.users) == 1 and nodes.dtype(node) == nodes.dtype(like)


def _unscaled(node: Any) -> tuple[Any, float]:
    call = op(node)
    if call.name == "mul" and len(node.users) == 1:
        for tensor, factor in ((call.x, call.other), (call.other, call.x)):
            if isinstance(factor, int | float):
                return tensor, float(factor)
    return node, 1.0


def _unwidened(node: Node) -> Node:
    while nodes.is_cast(node) and nodes.dtype(op(node).x).itemsize < nodes.dtype(node).itemsize:
        node = op(node).x
    return node


def _is_frozen(weight: Node) -> bool:
    """With gradients on or off alike: both passes of a reentrant checkpoint must draw the same dropout masks."""
    sources = nodes.reachable([weight], lambda node: node.all_input_nodes)
    return not any(value(source).requires_grad for source in sources if nodes.is_tensor(source))


def _read(total: Node, base: Any, update: Any) -> _Adapted | None:
    up, scale = _unscaled(update)
    if not (_is_private_linear(base, total) and _is_private_linear(up, total) and _is_private_linear(op(up).x, total)):
        return None
    frozen, down = op(base), op(op(up).x)
    if not _is_frozen(frozen.weight) or op(up).bias is not None or down.bias is not None:
        return None
    p = dropout_probability(down.x) if len(down.x.users) == 1 else None
    if _unwidened(down.x if p is None else op(down.x).x) is not _unwidened(frozen.x):
        return None
    if not nodes.same_shape(shape(base), shape(up)):
        return None
    return _Adapted(total, base, (frozen.weight, frozen.bias, down.weight, op(up).weight), scale, p or 0.0)


def _replace(context: Context, layers: list[_Adapted]) -> None:
    first = layers[0]
    x, spec = op(first.base).x, Spec(nodes.dtype(first.total), first.scale, first.dropout_p)
    arguments = (
        x,
        spec.dtype,
        spec.scale,
        spec.dropout_p,
        *(parameter for layer in layers for parameter in layer.parameters),
    )
    examples, module = (
        tuple(value(layer.total) for layer in layers),
        context.module_of(*(each.total for each in layers)),
    )
    results = context.call(first.total, lora.adapted, arguments, examples, {x: spec.dtype}, module=module)
    for index, layer in enumerate(layers):
        context.replace(layer.total, context.item(results, index))


def fuse_lora(context: Context) -> None:
    families: dict[tuple[Any, ...], list[_Adapted]] = collections.defaultdict(list)
    for total in context.each("add"):
        call = op(total)
        if call.alpha == 1 and (layer := _read(total, call.x, call.other) or _read(total, call.other, call.x)):
            kind = nodes.dtype(total), layer.scale, layer.dropout_p, APART in layer.base.meta
            families[op(layer.base).x, kind].append(layer)
    for first, *others in families.values():
        joined = [layer for layer in others if context.hoist(layer.parameters, first.total)]
        _replace(context, [first, *joined])
        for layer in others:
            if layer not in joined:
                _replace(context, [layer])
