"""Puts the op in the place of each Python loop that the capture has proved to be a layer of experts (expert_loops/)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.expert_loops.loop import Loop, Stack
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.experts.call import Call, as_result

_FINEST = 2.0**-10  # TF32's


def _gap(dtype: torch.dtype, written: Callable[..., Tensor], got: Tensor, *operands: Any) -> tuple[float, float, float]:
    """The error against the loop itself, and one rounding. An MLP does not amplify that."""
    expected = written(*operands)
    counts = expected.isfinite()
    difference, expected = (each.where(counts, 0).float() for each in (got - expected, expected))
    size = float(expected.norm()) + torch.finfo(dtype).tiny * expected.numel() ** 0.5
    error = float(difference.norm().nan_to_num(nan=torch.inf, posinf=torch.inf))
    return error / size, max(torch.finfo(dtype).eps, torch.finfo(got.dtype).eps, _FINEST), 0


def _total(loop: Loop, site: Site, operands: Sequence[Any], inputs: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    stacks, members = {}, {}
    for name, place in loop.parameters.items():
        if isinstance(place, Stack):
            stack = operands[place.position]
            stack = stack if stack.shape == place.shape else stack.reshape(place.shape)
        else:
            members[name] = [operands[at] for at in place]
            stack = members[name][0].detach().expand(len(place), *members[name][0].shape)
        stacks[name] = stack.mT if name in loop.transposed else stack
    call = Call(site, loop.dtype, loop.activation, stacks, {})
    return call.listed(inputs, members, loop.transposed, loop.skips_empty) if members else call.routed(*inputs)


def _has_expert(loop: Loop, ids: Tensor) -> Tensor:
    return (ids >= 0) & (ids < len(loop.experts))


def _skips_all(loop: Loop, ids: Tensor) -> bool:
    """This waits for the GPU, as the loop did. With `nonzero`, a tape sees that the host reads values."""
    return loop.may_skip_all and torch.is_grad_enabled() and not len(_has_expert(loop, ids).nonzero())


def fuse_loop(context: Context, node: Node, loop: Loop) -> None:
    site, dtype = context.site("experts", f"routing + {loop.detail}", node), nodes.dtype(node)
    is_overwritten = nodes.FROZEN in node.meta

    def fused_experts(*operands: Any) -> Tensor:
        x, (ids, weights) = operands[loop.x].reshape(-1, loop.width), loop.routing(operands)
        if is_overwritten:  # the op saves them, where the loop saved copies
            x, weights = x.clone(), weights.clone()
        total = _total(loop, site, operands, (x, ids, weights))
        total = total.detach() if _skips_all(loop, ids) else total
        if loop.target is not None:
            start = operands[loop.target].view(total.shape)
            has_expert = _has_expert(loop, ids) if loop.overwrites else None
            total = start + total if has_expert is None else total.to(dtype).where(has_expert, start)
        return as_result(total, dtype, operands[-1])

    sizes = context.splice(node, lambda: [context.size(size) for size in nodes.shape(node)])
    fused = context.call(node, fused_experts, (*node.args, sizes), nodes.value(node), module=site.module)
    if is_overwritten:
        fused.meta[nodes.FROZEN] = node.meta[nodes.FROZEN]
    written: Any = node.target
    fused.meta[nodes.GAP] = functools.partial(_gap, loop.dtype, lambda *given: written(*given[:-1])), site.source
    context.replace(node, fused)
