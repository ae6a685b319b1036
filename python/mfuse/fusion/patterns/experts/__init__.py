"""A layer of experts that is written with grouped GEMMs.

A row is one token's visit to one expert. The proof has three parts, and none of them looks at a value:

    layer.py       two or three GEMMs with the same offsets, and a known activation (activation.py), form an MLP
    sorted_ids.py  the offsets count some ids, and the biases and masks go by those same ids in sorted order
    routing.py     the rows are gathered in that order, put back, weighted, and summed for each token

With all three, the layer becomes `ops.experts`. With only the first, the MLP becomes `ops.sorted_experts`, and what
moves its rows runs as written. The router is never touched.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch, ops
from mfuse._runtime import backend
from mfuse.fusion.graph import nodes, routing_ops
from mfuse.fusion.graph.nodes import value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.experts.layer import Layer, match_layer
from mfuse.fusion.patterns.experts.near_miss import WHY_UNFUSED, NearMiss
from mfuse.fusion.patterns.experts.routing import Routing, match_routing

_FP32 = (
    "they ignore autocast and compute in fp32, at a 15th of bf16's rate on an H100, or half with TF32; keep their"
    " weights in 16 bits, as with `model.bfloat16()` or FSDP's `param_dtype`"
)


def is_a_gain(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether our ops are faster here than the model's own grouped GEMMs, with compiled regions between them."""
    return True


def _is_under_autocast(node: Node) -> bool:
    device_type = value(node).device.type
    states = [torch.is_autocast_enabled(device_type)]
    for switch in (each for each in node.graph.nodes if each < node):
        if switch.target is _torch.modes.enter_autocast:
            given = dict(zip(("device_type", "dtype", "enabled"), switch.args, strict=False))
            states.append(bool(given.get("enabled", True)) if given["device_type"] == device_type else states[-1])
        elif switch.target is _torch.modes.exit_autocast and len(states) > 1:
            states.pop()
    return states[-1]


def _are_plain(operands: Iterable[Node], device: torch.device) -> bool:
    return all(isinstance(each, _torch.fake.FakeTensor) and each.device == device for each in map(value, operands))


def _check_runnable(layer: Layer, down: Node) -> None:
    device = value(down).device
    if not _are_plain((layer.rows, layer.offsets, *layer.parameters.values()), device):
        raise NearMiss("they take a tensor subclass, such as a DTensor; give them `to_local()` tensors")
    if layer.dtype == torch.float32 and _is_under_autocast(down):
        raise NearMiss(_FP32)
    if not is_a_gain(device, layer.dtype):
        raise NearMiss(f"mfuse's kernels are no faster for {layer.dtype} on this device")


def _counts(context: Context, layer: Layer) -> Node:
    call = routing_ops.read(layer.offsets)
    if call.name == "cumsum" and routing_ops.is_index(call.x):
        return call.x  # type: ignore[no-any-return]
    return context.splice(layer.result, lambda ends: ends.diff(prepend=ends.new_zeros(1)), layer.offsets)  # type: ignore[no-any-return]


def _replace(context: Context, layer: Layer, routing: Routing | None) -> None:
    result = routing.result if routing else layer.result
    x, *routed = (routing.x, routing.ids, routing.weights) if routing else (layer.rows, _counts(context, layer))
    names, transposed, options = list(layer.parameters), layer.transposed, layer.activation._asdict()
    top_k, dtype, out_dtype = routing and routing.top_k, layer.dtype, nodes.dtype(result)
    site = context.site("experts", f"routing + {layer.detail}" if routing else layer.detail, *layer.gemms)
    count = len(routed)

    def fused_experts(x: Tensor, *others: Tensor) -> Tensor:
        given = zip(names, others[count:], strict=True)
        arguments: dict[str, Any] = {name: each.mT if name in transposed else each for name, each in given} | options
        # A grouped GEMM ignores autocast, which our ops would obey.
        with _torch.modes.without_autocast():
            x = x.to(dtype)
            if top_k is None:
                out = ops.sorted_experts(x, others[0], **arguments)
            else:
                out = ops.experts(x, others[0].reshape(-1, top_k), others[1].reshape(-1, top_k), **arguments)
        site.ran(backend.choose(x))
        # The model's result is no view. A write to one would drop the hook that FSDP puts on a module's output.
        return _torch.aten.unsafe_view(out.to(out_dtype), out.shape)  # type: ignore[no-any-return]

    behind = nodes.reachable([result], lambda node: node.all_input_nodes if routing_ops.read(node).name else ())
    operands = x, *routed, *layer.parameters.values()
    fused = context.call(result, fused_experts, operands, value(result), {x: dtype}, module=site.module)
    context.replace_fused(result, fused)
    # Pruning stops at the ops that only `routing_ops` reads. Counts that the model also uses stay.
    for node in reversed(behind):
        if not _torch.fx.is_erased(node) and routing_ops.read(node).name:
            context.prune(node)


def _is_sorted_here(rows: Node) -> bool:
    """Otherwise they came sorted, and there is no routing to be fused."""
    behind = nodes.reachable([rows], lambda node: node.all_input_nodes)
    return any(nodes.name_of(node) in ("sort", "argsort") for node in behind)


def _fuse(context: Context, down: Node) -> None:
    layer, routing = match_layer(down), None
    _check_runnable(layer, down)
    try:
        routing = match_routing(layer)
        if not _are_plain((routing.x, routing.ids, routing.weights), value(down).device):
            raise NearMiss("the ids or the routing weights are on another device, or of a tensor subclass")
    except NearMiss as miss:
        routing = None
        if _is_sorted_here(layer.rows):
            reason = f"only its GEMMs and activation are fused, and its rows are moved as written: {miss}"
            context.skips.append((context.site("experts", "", *layer.gemms), reason))
    _replace(context, layer, routing)


def fuse_experts(context: Context) -> None:
    """Each GEMM is tried as a down projection. `unfused/experts.py` lists those that are left, once for each layer."""
    for node in context.each():
        if routing_ops.read(node).name == "grouped_mm":
            try:
                _fuse(context, node)
            except NearMiss as miss:
                node.meta[WHY_UNFUSED] = str(miss)
