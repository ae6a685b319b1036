"""Linear layers: handing a bias to the op that follows, and joining the GEMMs that share an input."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import escapes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.spellings import RESHAPES
from mfuse.fusion.patterns import head_parts, rope_in_place
from mfuse.fusion.patterns.context import Context
from mfuse.ops import projection

_ALIGNMENT = 8  # columns; an output that starts elsewhere would lose its fast kernels
APART = "mfuse_apart"  # in a layer's meta: it is joined only with others that have this mark


def is_linear(node: Any) -> bool:
    """A linear layer that `project` can compute."""
    call = op(node)
    if call.name != "linear" or not nodes.is_float(node) or nodes.rank(call.weight) != 2:
        return False
    return call.bias is None or nodes.same_shape(shape(call.bias), shape(call.weight)[:1])


def bias_of(node: Node) -> Node | None:
    return op(node).bias if is_linear(node) else None


def take_bias(linear: Node) -> Node | None:
    """Removes and returns the bias, if any. The op that adds it instead sums its gradient in the same pass."""
    bias = bias_of(linear)
    if bias is not None:
        linear.args, linear.kwargs = (op(linear).x, op(linear).weight), {}
    return bias


def _family(linear: Node) -> tuple[Any, ...]:
    """Linear layers with the same key can be one GEMM."""
    call = op(linear)
    weight = value(call.weight)
    joinable = nodes.equal(weight.shape[0] % _ALIGNMENT, 0) and nodes.equal(weight.stride(1), 1)
    # Stacking weights that need no cast is a copy in each pass, which only a joined gradient GEMM repays.
    joinable = joinable and (weight.requires_grad or weight.dtype != nodes.dtype(linear))
    bias = None if call.bias is None else (nodes.dtype(call.bias), value(call.bias).requires_grad)
    kind = nodes.dtype(linear), weight.dtype, weight.requires_grad, bias, APART in linear.meta
    return call.x, *kind, None if joinable else linear


def can_join(context: Context, linears: Sequence[Node]) -> bool:
    parameters = [node for linear in linears for node in (op(linear).weight, op(linear).bias)]
    return len({_family(linear) for linear in linears}) == 1 and context.hoist(parameters, min(linears))


def project(context: Context, linears: Sequence[Node], widths: Sequence[int]) -> list[Node]:
    """Adds one GEMM for all of `linears`, cut into `widths`. The caller redirects their users."""
    calls, first = [op(linear) for linear in linears], min(linears)
    x, dtype = calls[0].x, nodes.dtype(first)
    parameters = [call.weight for call in calls] + [call.bias for call in calls if call.bias is not None]
    examples = tuple(value(first).new_empty((*shape(first)[:-1], width)) for width in widths)
    arguments = (x, dtype, tuple(widths), len(linears), *parameters)
    results = context.call(
        first, projection.project, arguments, examples, {x: dtype}, module=context.module_of(*linears)
    )
    return [context.item(results, index) for index in range(len(widths))]


def _split_stacked_output(context: Context, linear: Node) -> None:
    """Respells `view(batch, position, 3, heads, width)` + unbind as a cut of the columns."""
    stacked, axis = nodes.only_user(linear), nodes.rank(linear) - 1
    if stacked is None or op(stacked).name not in RESHAPES or nodes.rank(stacked) < axis + 2:
        return
    if not nodes.same_shape(shape(stacked)[:axis], shape(linear)[:-1]):
        return
    permuted = nodes.only_user(stacked)
    order = nodes.permutation(permuted) if permuted else None
    source = permuted if permuted and order else stacked
    order = order or list(range(nodes.rank(stacked)))
    position = order.index(axis)

    picks: dict[Node, Any] = {}
    for user in source.users:
        call = op(user)
        if call.name == "unbind" and call.dim % len(order) == position:
            picks.update({part: op(part).index if op(part).name == "getitem" else None for part in user.users})
        elif call.name == "getitem":
            *leading, last = call.index if isinstance(call.index, tuple) else (call.index,)
            picks[user] = last if leading == [slice(None)] * position else None
        else:
            return
    if not all(type(index) is int for index in picks.values()) or any(map(escapes, picks)):
        return
    count, inner = int(shape(stacked)[axis]), tuple(map(int, shape(stacked)[axis + 1 :]))
    remaining = [item - (item > axis) for item in order if item != axis]
    parts = context.splice(stacked, lambda whole: whole.chunk(count, -1), linear)
    for pick, index in picks.items():
        part = context.splice(pick, lambda cut, i=index: cut[i].unflatten(-1, inner).permute(remaining), parts)
        context.replace(pick, part)


def _outputs_of(linear: Node) -> list[Node]:
    """The pieces that it is cut into, if its GEMM can give them. Else the node itself."""
    parts = head_parts.column_parts(linear)
    return parts if parts and 1 < len(parts) <= projection.MAX_OUTPUTS and not any(map(escapes, parts)) else [linear]


def _first_to_join(family: list[Node], outputs: dict[Node, list[Node]]) -> list[Node]:
    joined: list[Node] = []
    for linear in family:
        fits = sum(len(outputs[each]) for each in (*joined, linear)) <= projection.MAX_OUTPUTS
        if fits and not escapes(linear):
            joined.append(linear)
    return joined


def fuse_projections(context: Context) -> None:
    families: dict[tuple[Any, ...], list[Node]] = collections.defaultdict(list)
    # A joined GEMM gives all its weights a gradient, so it must not take in one that would have had none.
    main_results = nodes.main_results(context.graph)
    for linear in filter(is_linear, context.each("linear")):
        _split_stacked_output(context, linear)
        families[_family(linear), main_results.get(linear, linear)].append(linear)

    for family in families.values():
        outputs = {linear: _outputs_of(linear) for linear in family}
        joined = _first_to_join(family, outputs)
        joined = joined if len(joined) > 1 and can_join(context, joined) else []
        for linears in [joined, *([linear] for linear in family if linear not in joined)]:
            outs = [out for linear in linears for out in outputs[linear]]
            # With one output, a GEMM gains only where autocast would round its weight's gradient and widen it again.
            if len(outs) > 1 or (outs and nodes.dtype(op(outs[0]).weight) == torch.float32 != nodes.dtype(outs[0])):
                widths = [int(shape(out)[-1]) for out in outs]
                for out, result in zip(outs, project(context, linears, widths), strict=True):
                    context.replace(out, result)
    head_parts.split_heads(context)
    rope_in_place.rotate_in_place(context)
