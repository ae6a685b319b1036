"""Puts `ops.gated_delta_rule` in the place of each call that the capture has found to be that rule (delta_rule/)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import backend
from mfuse.fusion.delta_rule.swap import KIND, SWAP, Swap
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.context import Context
from mfuse.ops._layout import working_dtype

_CHOICE = backend.Choice("reference", note="on PyTorch's kernels")
_TOKENS = 133  # two chunks and a part of a third
_FINEST = 2.0**-10  # TF32's; in fp32, a difference of running sums of strong decays is not much finer


def _gap(swap: Swap, written: Callable[..., Any], got: Any, *tensors: Tensor) -> tuple[float, float, float]:
    """On the first sequence's first tokens: the error, one rounding, and what such roundings of the operands do."""
    got = (got[0] if swap.results.is_pair else got)[:1, :_TOKENS]
    resolution, noise = max(torch.finfo(got.dtype).eps, _FINEST), torch.Generator().manual_seed(0)

    def as_written(disturbance: float) -> Tensor:
        parts = list(tensors)
        for role, at in enumerate(swap.options.order):
            if at is not None:
                part = (parts[at][:1, :_TOKENS] if role < 5 else parts[at][:1]).to(working_dtype(parts[at].dtype))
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


def _fuse(context: Context, call: Node, swap: Swap) -> None:
    site, is_overwritten = context.site(KIND, "gated delta rule", call), nodes.FROZEN in call.meta

    def gated_delta_rule(*tensors: Tensor) -> Any:
        site.ran(_CHOICE)
        # The op saves its operands, where the function may have saved copies.
        return swap.with_the_op(*(map(Tensor.clone, tensors) if is_overwritten else tensors))

    fused = context.call(call, gated_delta_rule, call.args, nodes.value(call), module=site.module)
    if is_overwritten:
        fused.meta[nodes.FROZEN] = call.meta[nodes.FROZEN]
    written: Any = call.target
    fused.meta[nodes.GAP] = functools.partial(_gap, swap, written), site.source
    context.replace(call, fused)


def fuse_delta_rules(context: Context) -> None:
    for node in context.each():
        if SWAP in node.meta:
            _fuse(context, node, node.meta[SWAP])
