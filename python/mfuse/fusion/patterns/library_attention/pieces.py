"""SDPA for each piece of a row, of which the capture has made one node (fusion/pieces)."""

import functools

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.calls.piecewise_attention import PiecewiseAttention
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.library_attention import kept
from mfuse.fusion.patterns.library_attention.kept import Kept


def _gap(attention: PiecewiseAttention, got: Tensor, *given: Tensor) -> tuple[float, float, float]:
    *operands, lengths = given
    expected = attention.as_written(*(each.to(got.dtype) for each in operands), lengths).float()  # type: ignore[call-arg]
    limits, counts = torch.finfo(got.dtype), expected.isfinite()
    error, size = (float(each.where(counts, 0).norm()) for each in (got - expected, expected))
    return error / (size + limits.tiny * expected.numel() ** 0.5), limits.eps, 0.0


def fuse_pieces(context: Context, call: Node, attention: PiecewiseAttention) -> None:
    operands: list[Node] = list(call.args[:3])  # type: ignore[arg-type]
    example, shapes = nodes.value(call), [(1, *nodes.shape(each))[-4:] for each in operands]
    dtype = example.dtype
    if not nodes.equal(shapes[0][0], 1):
        raise Kept("its batch has several rows")
    kept.check_tensors(call, operands, example.device)
    kept.check_kernel(shapes, dtype, example.device)
    if context.surroundings.is_selective():
        raise Kept("selective checkpointing may keep its result, and would compute ours twice")
    site = context.site("attention", "SDPA for each piece, packed", call)

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        out, choice = attention.packed(q.to(dtype), k.to(dtype), v.to(dtype), lengths)
        site.ran(choice)
        return out

    fused = context.call(call, fused_attention, call.args, example, dict.fromkeys(operands, dtype), module=site.module)
    fused.meta[nodes.GAP] = functools.partial(_gap, attention), context.source_of(call)
    context.replace_fused(call, fused)
