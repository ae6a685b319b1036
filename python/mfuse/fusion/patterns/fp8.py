"""Moves the blocks' large linear layers to FP8, once other patterns have joined them, and accounts for the rest."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime import abi, backend, limits
from mfuse._runtime.launch import DTYPE_CODES
from mfuse.fusion.explain.fusion_log import FP8, Site
from mfuse.fusion.graph import nodes, spellings
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import linear
from mfuse.fusion.patterns.context import Context
from mfuse.ops import lora, projection
from mfuse.ops.fp8.projection import project
from mfuse.ops.linear import fp8_gemm

IN_FP8 = "mfuse_in_fp8"  # in a fused node's meta: its result has FP8's rounding
_LAYERS = "mfuse_fp8_layers"  # in a weight's meta: each `_Layer` that uses it and has no verdict yet

MIN_SIDE = limits.FP8_MIN_SIDE  # layers that share an input count together
_NARROW = 16  # times less than that: such a layer, often a gate, does not take on the precision of those beside it
_CHOICES = ("topk", "sort", "argsort", "argmax", "multinomial")
_FEW_ROWS = 64  # times fewer than the block's other layers have, as in a layer that takes one row for each sample


class _Layer(NamedTuple):
    site: Site
    obstacle: str | None


def refusal(device: torch.device) -> str | None:
    """The error for a device on which there will be no FP8."""
    reason = fp8_gemm.lack(device) or (device.type == "cuda" and backend.device_choice(device).fallback_reason)
    return f'precision="fp8" cannot be used: {reason}' if reason else None


def _rows(layer: Node) -> int:
    return math.prod(_torch.fake.hint(size) or 0 for size in shape(layer)[:-1])


def _sides(layer: Node) -> str:
    return " x ".join(map(str, shape(spellings.read(layer).weight)))


def _is_router(layer: Node) -> bool:
    """Whether something is chosen by its result, with no other GEMM in between."""

    def is_passed(node: Node) -> bool:
        return op(node).name not in (*spellings.MATMULS, "scaled_dot_product_attention")

    return any(
        nodes.name_of(each) in _CHOICES for each in nodes.reachable([layer], lambda n: filter(is_passed, n.users))
    )


def _too_small(layer: Node) -> str:
    return f"its weight is {_sides(layer)}, and a side under {MIN_SIDE} gains nothing"


def _own_obstacle(context: Context, layer: Node) -> str | None:
    """One that holds whichever layers share its input."""
    if nodes.FROZEN in layer.meta:
        return layer.meta[nodes.FROZEN] or "it is the output head"
    if not linear.is_linear(layer):
        return "its weight is no matrix, or its bias no vector"
    sides, operands = shape(op(layer).weight), list(map(value, layer.all_input_nodes))
    if context.surroundings.runs_once or any(nodes.equal(sides[0], n) for n in context.surroundings.vocab_sizes or ()):
        return "it is outside the blocks"
    if any(type(each) is not _torch.fake.FakeTensor or each.layout != torch.strided for each in operands):
        return "one of its tensors is sparse, or of a subclass such as DTensor"
    if any(each.dtype not in DTYPE_CODES for each in operands):
        return "one of its tensors is not in bf16, fp16 or fp32"
    if any(type(side) is not int for side in sides):
        return "its weight's size varies"
    if _is_router(layer):
        return "it is a router"
    if sides[1] < MIN_SIDE or sides[0] * _NARROW < MIN_SIDE:
        return _too_small(layer)
    if any(side % abi.FP8_MULTIPLE for side in sides):
        return f"a side of its weight is no multiple of {abi.FP8_MULTIPLE}"
    return None


def note_linear_layers(context: Context) -> None:
    """Comes first, while each layer is still a node of its own."""
    layers = [node for node in context.each() if spellings.read(node).name == "linear" and nodes.is_float(node)]
    obstacles = {layer: _own_obstacle(context, layer) for layer in layers}
    most_rows, heights = max(map(_rows, layers), default=0), collections.Counter[Node]()  # by input
    for layer in layers:
        heights[spellings.read(layer).x] += 0 if obstacles[layer] else shape(layer)[-1]
    for layer, reason in obstacles.items():
        call, site = spellings.read(layer), context.site(FP8, _sides(layer), layer)
        # The graphs for other lengths must decide alike: one may recompute what another has computed.
        key, has_few_rows = (FP8, site.module, site.source), 0 < _rows(layer) * _FEW_ROWS <= most_rows
        if heights[call.x] < MIN_SIDE:
            reason = reason or _too_small(layer)
        elif reason:  # joined with the others, it would hold them back
            layer.meta[linear.APART] = True
        if context.surroundings.verdicts.setdefault(key, has_few_rows):
            reason = reason or "it takes too few rows to repay casting its weight"
        call.weight.meta.setdefault(_LAYERS, []).append(_Layer(site, reason))
    for layer in context.each():
        if nodes.QUANTIZED in layer.meta:
            context.skips.append((context.site(FP8, "", layer), "its weight is quantised"))


def gains(weights: Sequence[Node]) -> bool:
    """Whether the one GEMM of these weights is to run in FP8."""
    return all((layers := weight.meta.get(_LAYERS)) and not layers[0].obstacle for weight in weights)


def claim(weights: Sequence[Node]) -> Callable[[Tensor], None]:
    """For layers that gain. Their op must call the result with its input, for `explain`."""
    sites = [weight.meta[_LAYERS].pop(0).site for weight in weights]

    def ran(x: Tensor) -> None:
        for site in sites:
            site.ran(backend.device_choice(x.device))

    return ran


def _move(context: Context, fused: Node, weights: Sequence[Node], function: Callable[..., Any]) -> None:
    if not gains(weights):
        return
    ran = claim(weights)

    def in_fp8(x: Tensor, *arguments: Any) -> Any:
        ran(x)
        return function(x, *arguments)

    fused.target, fused.meta[IN_FP8] = in_fp8, True


def move_to_fp8(context: Context) -> None:
    for layer in filter(linear.is_linear, context.each("linear")):
        if gains([op(layer).weight]):
            context.replace(layer, linear.project(context, [layer], [int(shape(layer)[-1])])[0])
    for node in context.each():
        arguments: Any = node.args
        if node.target is projection.project:
            _move(context, node, arguments[4 : 4 + arguments[3]], project)
        elif node.target is lora.adapted:
            _move(context, node, arguments[4::4], functools.partial(lora.adapted, in_fp8=True))
    for weight in context.each():
        for site, reason in weight.meta.pop(_LAYERS, ()):
            context.skips.append((site, reason or "it is a part of another fused op, such as the output head's loss"))
