"""A fused activation between linear layers that serve it alone, which can move into their GEMMs' epilogues.

This comes after the patterns that take the down projection's bias, so it finds the activations already fused.
"""

import itertools
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from mfuse.fusion.calls.profiler_ranges import entered
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import fp8
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.linear import is_linear
from mfuse.fusion.patterns.residual import dropout_probability
from mfuse.ops import _adapters, activation, lora, lora_mlp, mlp, projection
from mfuse.ops.fp8 import mlp as fp8_mlp
from mfuse.ops.linear import mlp_epilogue

ACTIVATION = "mfuse_activation"  # the key, in a node's meta, of a `FusedActivation`


class FusedActivation(NamedTuple):
    """Its node's arguments are x, x_bias, up and up_bias."""

    name: str
    packing: int
    site: Site


def _gemm_behind(node: Node) -> tuple[Node, list[Node]] | None:
    """The input and the weights, if `node` is their GEMM and has no other use."""
    if len(node.users) != 1:
        return None
    if is_linear(node):
        return (op(node).x, [op(node).weight]) if op(node).bias is None else None
    joined: Any = op(node).x if op(node).name == "getitem" else None
    if joined is None or joined.target is not projection.project:
        return None
    x, _, widths, count, *parameters = joined.args
    return (x, parameters) if len(widths) == 1 and len(parameters) == count == 2 else None


def _up_projections(fused: Node) -> tuple[Node, list[Node]] | None:
    factors: Any = fused.args[::2]
    gate, up = factors
    if gate is up or any(each is not None and nodes.dtype(each) != nodes.dtype(fused) for each in factors):
        return None
    first = _gemm_behind(gate)
    if first is None or up is None:
        return first
    second = _gemm_behind(up)
    if second is None or second[0] is not first[0] or nodes.dtype(second[1][0]) != nodes.dtype(first[1][0]):
        return None
    # Their gradients would be one GEMM, which a frozen one has no part in.
    alike = value(first[1][0]).requires_grad == value(second[1][0]).requires_grad
    return (first[0], first[1] + second[1]) if alike else None


def _next_op(fused: Node) -> tuple[Node, Node | None]:
    """The hidden values after any ops that leave them as they are, and their only user."""
    hidden = fused
    while user := nodes.only_user(hidden):
        keeps_values = nodes.is_cast(user) and nodes.dtype(user) == nodes.dtype(fused)
        if not keeps_values and dropout_probability(user) != 0:
            break
        hidden = user
    return hidden, user


def _down_projection(fused: Node) -> Node | None:
    hidden, user = _next_op(fused)
    is_input = user is not None and is_linear(user) and op(user).x is hidden and op(user).weight is not hidden
    return user if user and is_input and nodes.dtype(user) == nodes.dtype(fused) else None


def _replace(context: Context, fused: Node, x: Node, weights: list[Node], down: Node) -> None:
    name, packing, site = fused.meta[ACTIVATION]
    spec = mlp.Spec(nodes.dtype(fused), name, activation.GATE_FIRST if len(weights) == 2 else packing)
    out_width = int(shape(op(down).weight)[0])

    def fused_up_proj(x: Tensor, bias: Tensor | None, up_bias: Tensor | None, *weights: Tensor) -> mlp.Hidden:
        hidden, choice = mlp.up_proj(x, spec, out_width, bias, up_bias, *weights, between=lambda: entered(site.module))
        site.ran(choice)
        return hidden

    gate: Any = fused.args[0]
    module = context.module_of(gate) if len(weights) == 1 else site.module  # in a profile, the GEMM is what counts
    arguments = (x, *fused.args[1::2], *weights)
    hidden = context.call(fused, fused_up_proj, arguments, (value(fused),), {x: spec.dtype}, module=module)
    arguments = hidden, op(down).weight, op(down).bias
    out = context.call(down, mlp.down_proj, arguments, value(down), module=context.module_of(down))
    hidden.meta[nodes.ROW_WISE] = out.meta[nodes.ROW_WISE] = nodes.RowWise()
    context.replace(down, out)
    _prune(context, fused)


def _replace_in_fp8(context: Context, fused: Node, x: Node, weights: list[Node], down: Node) -> None:
    name, packing, site = fused.meta[ACTIVATION]
    spec = mlp.Spec(nodes.dtype(fused), name, activation.GATE_FIRST if len(weights) == 2 else packing)
    ran = fp8.claim([*weights, op(down).weight])

    def feed_forward_in_fp8(x: Tensor, *parameters: Any) -> Tensor:
        out, choice = fp8_mlp.feed_forward(spec, x, *parameters)
        site.ran(choice)
        ran(x)
        return out

    arguments = x, *fused.args[1::2], op(down).weight, op(down).bias, *weights
    whole = context.call(down, feed_forward_in_fp8, arguments, value(down), {x: spec.dtype}, module=site.module)
    whole.meta[fp8.IN_FP8] = True
    context.replace(down, whole)
    _prune(context, fused)


def _adapted_layers(fused: Node) -> tuple[Node, Node, list[Any]] | None:
    """The calls of `lora.adapted` before and after it, and their parameters, with the gate's first."""
    factors: list[Any] = [each for each in fused.args[::2] if each is not None]
    if any(fused.args[1::2]) or not all(op(each).name == "getitem" and len(each.users) == 1 for each in factors):
        return None
    first, (hidden, last) = op(factors[0]).x, _next_op(fused)
    if last is None or not first.target is last.target is lora.adapted or first.args[1:4] != last.args[1:4]:
        return None
    if set(first.users) != set(factors) or len(value(first)) != len(factors) or len(value(last)) != 1:
        return None
    if hidden in last.args[1:] or nodes.dtype(fused) != first.args[1] or len(last.users) != 1:
        return None
    size = _adapters.PER_LAYER
    by_factor = (first.args[4 + size * op(each).index :][:size] for each in factors)
    return first, last, [*itertools.chain(*by_factor), *last.args[4:]]


def _replace_adapted(context: Context, fused: Node, first: Node, last: Node, parameters: list[Any]) -> None:
    name, packing, site = fused.meta[ACTIVATION]
    x, *settings = first.args[:4]
    is_pair = len(value(first)) == 2
    spec = lora_mlp.Spec(_adapters.Spec(*settings), name, activation.GATE_FIRST if is_pair else packing)  # type: ignore[arg-type]
    if not lora_mlp.can_run(value(fused).device, spec.adapters.dtype, list(map(value, parameters))):
        return

    def adapted_mlp(x: Tensor, *parameters: Any) -> Tensor:
        out, choice = lora_mlp.adapted_mlp(x, spec, *parameters)
        site.ran(choice)
        return out

    (result,) = last.users
    casts: dict[Any, Any] = {x: spec.adapters.dtype}
    whole = context.call(last, adapted_mlp, (x, *parameters), value(result), casts, module=site.module)
    whole.meta[nodes.ROW_WISE] = nodes.RowWise()
    context.replace(result, whole)
    for each in (last, fused, first):
        context.prune(each)


def _prune(context: Context, fused: Node) -> None:
    """Pruning stops at fused ops, whose effects it cannot know."""
    gemms = [op(source).x for source in fused.all_input_nodes if op(source).name == "getitem"]
    context.prune(fused)
    for joined in gemms:
        if joined.target is projection.project:
            context.prune(joined)


def fuse_feed_forwards(context: Context) -> None:
    for fused in context.each():
        if ACTIVATION not in fused.meta:
            continue
        if not context.surroundings.in_fp8 and (adapted := _adapted_layers(fused)):
            _replace_adapted(context, fused, *adapted)
            continue
        first, down = _up_projections(fused), _down_projection(fused)
        if first is None or down is None:
            continue
        gains = [fp8.gains(each) for each in (first[1], [op(down).weight]) if context.surroundings.in_fp8]
        if any(gains):
            if all(gains) and op(down).weight not in first[1]:
                _replace_in_fp8(context, fused, *first, down)
            continue
        widths = [int(size) for weight in (first[1][0], op(down).weight) for size in shape(weight)]
        # Each call decides whether the epilogues pay. A checkpoint may be recomputed by the graph for any length, which
        # must then save what the graph for its own length saved.
        if mlp_epilogue.can_run(value(fused).device, nodes.dtype(fused), widths):
            _replace(context, fused, *first, down)
