"""A layer of experts that is written with grouped or batched GEMMs.

A row is one token's visit to one expert. The proof has three parts, and none of them looks at a value:

    layer.py       two or three GEMMs with the same offsets, and a known activation (activation.py), form an MLP
    sorted_ids.py  the offsets count some ids, and the biases and masks go by those same ids in sorted order
    routing.py     the rows are gathered in that order, put back, weighted, and summed for each token

With all three, the layer becomes `ops.experts`. With only the first, the MLP becomes `ops.sorted_experts`, and what
moves its rows runs as written. dense.py proves the routing of batched GEMMs instead, and loop.py takes the Python
loops that the capture has proved. The router is never touched.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime import backend
from mfuse.fusion.expert_loops.loop import LOOP
from mfuse.fusion.graph import nodes, routing_ops
from mfuse.fusion.graph.low_rank import LowRankSum, low_rank_sum
from mfuse.fusion.graph.nodes import value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.experts.call import Call, as_result
from mfuse.fusion.patterns.experts.dense import match_dense
from mfuse.fusion.patterns.experts.layer import Layer, match_grouped
from mfuse.fusion.patterns.experts.loop import fuse_loop
from mfuse.fusion.patterns.experts.near_miss import IN_FP32, WHY_UNFUSED, NearMiss
from mfuse.fusion.patterns.experts.routing import match_routing
from mfuse.fusion.patterns.experts.sorted_ids import SortedIds
from mfuse.ops.experts.layer import fits_own_gemms
from mfuse.ops.experts.lora import Adapter

_NO_GAIN = (
    "mfuse is known to be faster only in bf16 or fp16, with widths that are multiples of 8, and without selective"
    " checkpointing"
)
_NOT_HOPPER = "on this GPU, mfuse is not known to be faster"
_FORMED = "its LoRA adapters are added to the weights in each pass, as only mfuse's GEMMs for Hopper take them apart"
# Whether other GPUs than Hopper get our routing around PyTorch's grouped GEMM. benchmarks/kernels/experts.py times it.
ROUTES_ON_OTHER_GPUS = True


def _sizes(layer: Layer) -> tuple[int, list[int]]:
    (experts, *down), (_, *up) = (nodes.shape(layer.parameters[name]) for name in ("down_weight", "weight"))
    return int(experts), [*map(int, down + up)]


def why_no_gain(device: torch.device, layer: Layer, is_selective: Callable[[], bool]) -> str | None:
    """None if our ops beat the model's own GEMMs, with compiled regions between them. The CPU runs every rewrite."""
    if device.type == "cpu":
        return None
    # PyTorch's grouped GEMM may wait for the GPU, which batched GEMMs never do.
    is_grouped = routing_ops.read(layer.gemms[-1]).name == "grouped_mm"
    if not backend.has_hopper_kernels(device) and not (ROUTES_ON_OTHER_GPUS and is_grouped):
        return _NOT_HOPPER
    return None if fits_own_gemms(layer.dtype, *_sizes(layer)) and not is_selective() else _NO_GAIN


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


def _check_plain(operands: Iterable[Node], down: Node) -> None:
    for each in map(value, operands):
        if not isinstance(each, _torch.fake.FakeTensor):
            raise NearMiss(f"an operand is a {type(each).__name__}, and mfuse takes only plain tensors")
        if each.device != value(down).device:
            raise NearMiss(f"an operand is on {each.device}, and the experts are not")


def _check_runnable(context: Context, layer: Layer) -> None:
    down = layer.gemms[-1]
    _check_plain((layer.rows, *layer.parameters.values()), down)
    if layer.dtype == torch.float32 and _is_under_autocast(down):
        raise NearMiss(IN_FP32)
    if reason := why_no_gain(value(down).device, layer, context.surroundings.is_selective):
        raise NearMiss(reason)


def _adapted(context: Context, layer: Layer) -> dict[str, LowRankSum]:
    """The weights that are W + BA, and need not be formed."""
    sums = {name: low_rank_sum(each) for name, each in layer.parameters.items() if name.endswith("weight")}
    found = {name: each for name, each in sums.items() if each and len(layer.parameters[name].users) == 1}
    device = value(layer.result).device
    if found and device.type != "cpu" and not backend.has_hopper_kernels(device):
        context.skips.append((context.site("experts", "", *layer.gemms), _FORMED))
        return {}
    return found


def _adapter(left: Tensor, right: Tensor, scale: float, is_transposed: bool) -> Adapter:
    return Adapter(left.mT, right.mT * scale) if is_transposed else Adapter(right, left * scale)


def _replace(
    context: Context, layer: Layer, result: Node, detail: str, compute: Callable[..., Tensor], inputs: Sequence[Node]
) -> Node:
    """`compute` takes a `Call`, and then the inputs."""
    names, transposed, dtype, activation = list(layer.parameters), layer.transposed, layer.dtype, layer.activation
    adapted, count, out_dtype = _adapted(context, layer), len(inputs), nodes.dtype(result)
    site = context.site("experts", detail + " + LoRA" * bool(adapted), *layer.gemms)
    scales = {name: each.scale for name, each in adapted.items()}

    def fused_experts(*operands: Tensor) -> Tensor:
        given, factors = zip(names, operands[count:], strict=False), iter(operands[count + len(names) :])
        parameters = {name: each.mT if name in transposed else each for name, each in given}
        adapters = {name: _adapter(next(factors), next(factors), by, name in transposed) for name, by in scales.items()}
        return as_result(compute(Call(site, dtype, activation, parameters, adapters), *operands[:count]), out_dtype)

    behind = nodes.reachable([result], lambda node: node.all_input_nodes if routing_ops.read(node).name else ())
    weights = (adapted[name].base if name in adapted else each for name, each in layer.parameters.items())
    operands = *inputs, *weights, *(factor for each in adapted.values() for factor in (each.left, each.right))
    fused = context.call(result, fused_experts, operands, value(result), module=site.module)
    context.replace_fused(result, fused)
    # Pruning stops at the ops that only `routing_ops` reads. Counts that the model also uses stay.
    for node in reversed(behind):
        if not _torch.fx.is_erased(node) and routing_ops.read(node).name:
            context.prune(node)
    return fused


def _fuse_routed(context: Context, layer: Layer, ids: SortedIds | None) -> None:
    routing = match_routing(layer, ids)
    inputs, top_k, dtype = (routing.x, routing.ids, routing.weights), routing.top_k, layer.dtype
    _check_plain(inputs, layer.result)

    def compute(call: Call, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return call.routed(x, ids.reshape(-1, top_k), weights.reshape(-1, top_k))

    fused = _replace(context, layer, routing.result, f"routing + {layer.detail}", compute, inputs)
    fused.meta[nodes.CASTS][routing.x] = dtype


def _fuse_sorted(context: Context, layer: Layer) -> None:
    ends, dtype = routing_ops.read(layer.gemms[-1]).offs, layer.dtype
    call = routing_ops.read(ends)
    has_counts = call.name == "cumsum" and routing_ops.is_index(call.x)
    counts = call.x if has_counts else context.splice(layer.result, lambda e: e.diff(prepend=e.new_zeros(1)), ends)

    fused = _replace(context, layer, layer.result, layer.detail, Call.sorted, (layer.rows, counts))
    fused.meta[nodes.CASTS][layer.rows] = dtype


def _is_sorted_here(rows: Node) -> bool:
    """Otherwise they came sorted, and there is no routing to be fused."""
    behind = nodes.reachable([rows], lambda node: node.all_input_nodes)
    return any(nodes.name_of(node) in ("sort", "argsort") for node in behind)


def _fuse_grouped(context: Context, down: Node) -> None:
    layer, ids = match_grouped(down)
    _check_runnable(context, layer)
    try:
        _fuse_routed(context, layer, ids)
    except NearMiss as miss:
        if _is_sorted_here(layer.rows):
            reason = f"only its GEMMs and activation are fused, and its rows are moved as written: {miss}"
            context.skips.append((context.site("experts", "", *layer.gemms), reason))
        _fuse_sorted(context, layer)


def _fuse_dense(context: Context, total: Node) -> None:
    if (found := match_dense(total)) is None:
        return
    layer, inputs = found.layer, (found.x, found.ids, found.scores)
    try:
        _check_runnable(context, layer)
        _check_plain(inputs, total)
    except NearMiss as miss:
        layer.gemms[-1].meta[WHY_UNFUSED] = str(miss)
        return
    dtype = layer.dtype

    def compute(call: Call, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Each scaled copy is a token with one expert."""
        rows, ids = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1), ids.reshape(-1, 1)
        out = call.routed(rows, ids, torch.ones_like(ids, dtype=dtype))
        return torch.unflatten(out, 0, (len(x), -1)).sum(1)

    _replace(context, layer, total, f"routing + {layer.detail}", compute, inputs)


def fuse_experts(context: Context) -> None:
    """Each GEMM is tried as a down projection. `unfused/experts.py` lists those that are left, once for each layer."""
    for node in context.each():
        if LOOP in node.meta:
            fuse_loop(context, node, node.meta[LOOP])
        elif routing_ops.read(node).name == "grouped_mm":
            try:
                _fuse_grouped(context, node)
            except NearMiss as miss:
                node.meta[WHY_UNFUSED] = str(miss)
    for total in context.each("sum"):
        with contextlib.suppress(NearMiss):
            _fuse_dense(context, total)
