"""Puts `ops.gated_delta_rule` in the place of each call that the capture has found to be that rule (delta_rule/).

The rest of such a layer is fused with it (delta_net/), before the patterns for norms and activations take it apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import backend
from mfuse.fusion.delta_rule.swap import KIND, SWAP, Swap
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.delta_net import conv, gated_norm, gates, library_conv, operands
from mfuse.ops._layout import working_dtype
from mfuse.ops.delta.l2_norm import L2_EPSILON
from mfuse.ops.delta.rule import kernel_obstacle

_TOKENS = 133  # two chunks and a part of a third
_FINEST = 2.0**-10  # TF32's; in fp32, a difference of running sums of strong decays is not much finer


def _gap(swap: Swap, written: Callable[..., Any], got: Any, *tensors: Tensor) -> tuple[float, float, float]:
    """On the first sequence's first tokens: the error, one rounding, and what such roundings of the operands do."""
    got = (got[0] if swap.results.is_pair else got)[:1, :_TOKENS]
    resolution, noise = max(torch.finfo(got.dtype).eps, _FINEST), torch.Generator().manual_seed(0)

    def as_written(disturbance: float) -> Tensor:
        parts, boundaries = list(tensors), swap.options.boundaries
        if boundaries is not None:
            parts[boundaries] = parts[boundaries].clamp(max=_TOKENS)
        for role, at in enumerate(swap.options.order):
            if at is not None:
                part = parts[at][:1, :_TOKENS] if role < 5 else parts[at][: 1 if boundaries is None else None]
                part = part.to(working_dtype(part.dtype))
                errors = torch.randn(part.shape, generator=noise, device="cpu").to(part) if disturbance else 0
                parts[at] = part * (1 + disturbance * errors)
        result = written(*parts)
        return (result[0] if swap.results.is_pair else result).double()  # type: ignore[no-any-return]

    expected = as_written(0)
    counts = expected.isfinite()

    def distance(other: Tensor) -> float:
        return float((other - expected)[counts].norm().nan_to_num(nan=torch.inf, posinf=torch.inf))

    size = float(expected[counts].norm()) + torch.finfo(got.dtype).tiny * expected.numel() ** 0.5
    error = distance(got) / size
    return error, resolution, distance(as_written(resolution)) / size if error > resolution else 0


def _before_norm(unit: Tensor) -> Tensor:
    """Heads whose L2 norm gives these. The shorter they were, the further its epsilon has left them from length 1."""
    shortfall = (1 - unit.square().sum(-1, keepdim=True)).clamp(min=L2_EPSILON)
    return unit * (L2_EPSILON / shortfall).sqrt()


def _given_prepared(written: Any, places: Sequence[int], repeats: int, is_normalized: bool, *tensors: Tensor) -> Any:
    """The function as written, on the operands that the op gets. `places` are those of q and k."""
    given = list(tensors)
    for at in places:
        heads = _before_norm(tensors[at]) if is_normalized else tensors[at]
        given[at] = heads.repeat_interleave(repeats, operands.HEAD_AXIS)
    return written(*given)


def _prepare(context: Context, call: Node, swap: Swap, convolutions: Sequence[conv.Convolution]) -> tuple[Swap, Any]:
    """Spares the rule repeated heads, and its L2 norms where a convolution can do them. Also gives `written`."""
    q, k, *_ = swap.options.operands(call.args)  # type: ignore[arg-type]
    if any(call.args.count(each) > 1 for each in (q, k)):
        return swap, call.target
    places, repeats = [call.args.index(each) for each in (q, k)], operands.repeated_heads(q, k)
    heads = [nodes.op(each).x if repeats > 1 else each for each in (q, k)]
    if repeats > 1:
        for at, repeated, source in zip(places, (q, k), heads, strict=True):
            call.update_arg(at, source)
            context.prune(repeated)
    is_normalized = swap.options.normalize and conv.take_over_norms(context, convolutions, heads)
    if is_normalized:
        swap = swap._replace(options=swap.options._replace(normalize=False, has_unit_keys=True))
    return swap, functools.partial(_given_prepared, call.target, places, repeats, is_normalized)


def _fuse(context: Context, call: Node, swap: Swap, convolutions: Sequence[conv.Convolution]) -> Node:
    site, is_overwritten = context.site(KIND, "gated delta rule", call), nodes.FROZEN in call.meta
    written: Any = call.target
    if not is_overwritten:
        swap, written = _prepare(context, call, swap, convolutions)

    def gated_delta_rule(*tensors: Tensor) -> Any:
        obstacle = kernel_obstacle(*swap.options.operands(tensors))
        site.ran(backend.Choice("reference", note=f"on PyTorch's kernels: {obstacle}") if obstacle else backend.KERNEL)
        # The op saves its operands, where the function may have saved copies.
        return swap.with_the_op(*(map(Tensor.clone, tensors) if is_overwritten else tensors))

    fused = context.call(call, gated_delta_rule, call.args, nodes.value(call), module=site.module)
    if is_overwritten:
        fused.meta[nodes.FROZEN] = call.meta[nodes.FROZEN]
    fused.meta[nodes.GAP] = functools.partial(_gap, swap, written), site.source
    context.replace(call, fused)
    return fused


def _has_kernels(node: Node) -> bool:
    """Or runs on the CPU. Elsewhere, our references would be slower than the model's own ops."""
    first = nodes.value(node.all_input_nodes[0])
    return backend.device_choice(first.device).fallback_reason is None


def _read_convolutions(context: Context, calls: Sequence[Node]) -> list[conv.Convolution]:
    """Those of other layers too, such as Mamba's. A near miss is reported if it is a library's, or a rule reads it."""
    found, feeding = [], set(nodes.reachable(calls, lambda node: node.all_input_nodes))
    for node in context.each():
        if (spelling := library_conv.spelling_of(node.target)) is None and node.target is not torch.conv1d:
            continue
        outcome = conv.read(node, feeds_a_rule=node in feeding) if _has_kernels(node) else None
        if isinstance(outcome, conv.Convolution):
            found.append(outcome)
        elif outcome is not None and spelling is not None:
            context.skip(conv.KIND, node, f"{spelling.title} keeps its own kernel: {outcome}")
        elif outcome is not None and node in feeding:
            context.skip(conv.KIND, node, outcome)
    return found


def _fuse_neighbours(context: Context, rule: Node, swap: Swap) -> None:
    gates.fuse_gates(context, rule, *swap.options.operands(rule.args)[3:5])  # type: ignore[arg-type]
    outs = [user for user in rule.users if nodes.op(user).name == "getitem" and nodes.op(user).index == 0]
    for out in outs if swap.results.is_pair else [rule]:
        gated_norm.fuse_gated_norm(context, out)


def fuse_delta_rules(context: Context) -> None:
    swaps: dict[Node, Swap] = {node: node.meta[SWAP] for node in context.each() if SWAP in node.meta}
    for call in swaps:
        if nodes.FROZEN not in call.meta:
            operands.drop_idle_cuts(context, call)
    convolutions = _read_convolutions(context, list(swaps))
    rules = [_fuse(context, call, swap, convolutions) for call, swap in swaps.items()]
    for each in convolutions:
        conv.replace(context, each)
    for rule, swap in zip(rules, swaps.values(), strict=True):
        if nodes.FROZEN not in rule.meta and _has_kernels(rule):
            _fuse_neighbours(context, rule, swap)
