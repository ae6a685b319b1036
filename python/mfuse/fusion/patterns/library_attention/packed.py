"""A call of `varlen_attn`, or of one of flash_attn's functions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse.fusion.calls.packed_attention import PackedAttention, unpacked
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import shape, value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.library_attention import kept
from mfuse.fusion.patterns.library_attention.kept import Kept
from mfuse.integrations import _flash_attn

_VARLEN_EXTRAS = ("seqused_k", "block_table", "num_splits")


def _shapes(operands: Sequence[Node], boundaries: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Of Q, K and V, as [batch, heads, positions, width]."""
    examples = unpacked(list(map(value, operands)))
    if not all(nodes.is_tensor(each) and nodes.dtype(each) == torch.int32 for each in boundaries):
        raise Kept("its cu_seqlens are not int32 tensors")
    if not all(
        nodes.rank(each) == 1 and nodes.guard_same_shape(shape(each), shape(boundaries[0])) for each in boundaries
    ):
        raise Kept("its queries and keys have different numbers of sequences")
    if any(each.dim() != 4 - bool(boundaries) or each.dtype != examples[0].dtype for each in examples):
        raise Kept("its query, key and value differ in their dtype or their number of axes")
    shapes = [(1, *nodes.settled(each.shape))[-4:] for each in examples]
    return [(batch, heads, positions, width) for batch, positions, heads, width in shapes]


def _fused(
    context: Context, call: Node, name: str, tensors: tuple[list[Node], list[Any]], settings: Sequence[Any]
) -> Node:
    """`tensors` are the operands, and the boundaries of the queries and the keys, once if they are the same."""
    (operands, boundaries), (causal, window, scale, cap, dropout_p, deterministic) = tensors, settings
    if any(isinstance(each, Node) for each in (*settings, *window)):
        raise Kept("its window or its scale is not a constant")
    if not 0 <= (dropout_p or 0) < 1 or len(window) != 2 or (scale is not None and not scale > 0):
        raise Kept("its dropout, window or scale is out of range")
    shapes, query = _shapes(operands, boundaries), value(operands[0])
    left, right = (None if each < 0 else each for each in (window[0], 0 if causal else window[1]))
    # FlashAttention-2 takes the number of keys for no bound, which differs only where there are more queries.
    if right != 0 and (left, right) != (None, None) and not nodes.equal(shapes[0][2], shapes[1][2]):
        raise Kept("it has a window that is not causal, and not as many queries as keys")
    kept.check_tensors(call, [*operands, *boundaries], query.device)
    kept.check_kernel(shapes, query.dtype, query.device)
    if context.surroundings.is_selective():
        raise Kept("selective checkpointing may keep its result, and would compute ours twice")
    attention = PackedAttention(left, right, scale, max(cap or 0.0, 0.0), bool(deterministic))
    site = context.site("attention", name, call)

    def fused_attention(operands: list[Tensor], boundaries: list[Tensor], *, p: float = dropout_p or 0.0) -> Tensor:
        out, choice = attention.run(operands, boundaries, p)
        site.ran(choice)
        return out

    example = value(call) if nodes.is_tensor(call) else value(call)[0]
    arguments, casts = (operands, list(dict.fromkeys(boundaries))), dict.fromkeys(operands, query.dtype)
    fused = context.call(call, fused_attention, arguments, example, casts, module=site.module)
    if dropout_p:
        fused.meta[nodes.WITHOUT_DROPOUT] = lambda *given: fused_attention(*given, p=nodes.NEGLIGIBLE_P)
    return fused


def fuse_varlen_attn(context: Context, call: Node, given: Mapping[str, Any]) -> None:
    if extras := [name for name in _VARLEN_EXTRAS if given.get(name) is not None]:
        raise Kept(f"it is given {extras[0]}")
    if (used := kept.results_used(call)).keys() != {0}:
        raise Kept("its log-sum-exp is used")
    tensors = [given[name] for name in ("query", "key", "value")], [given["cu_seq_q"], given["cu_seq_k"]]
    settings = given["is_causal"], given["window_size"] or (-1, -1), given["scale"], 0.0, 0.0, False
    kept.replace_call(context, call, used[0], _fused(context, call, "varlen_attn", tensors, settings))


def _gap(
    function: Any, given: Mapping[str, Any], count: int, got: Tensor, operands: list[Tensor], boundaries: list[Tensor]
) -> tuple[float, float, float]:
    """Only its name says what the function computes, so a first call asks it. It takes `count` boundaries."""
    expected = function(**_flash_attn.for_comparison(given, operands, [*boundaries, *boundaries][:count]))
    rows = slice(int(boundaries[0][0]), int(boundaries[0][-1])) if boundaries else slice(None)  # it writes no others
    got, expected = got[rows].float(), expected[rows].float()
    limits, counts = torch.finfo(operands[0].dtype), expected.isfinite()
    error, size = (float(each.where(counts, 0).norm()) for each in (got - expected, expected))
    return error / (size + limits.tiny * expected.numel() ** 0.5), limits.eps, 0.0


def fuse_flash_attn(context: Context, call: Node) -> None:
    """capture/ has made one node of the call, with all its arguments by name."""
    function: Any = call.target
    found = _flash_attn.read(function, call.kwargs)
    if found.extras:
        raise Kept(f"it is given {found.extras[0]}")
    fused = _fused(context, call, function.__name__, (found.operands, found.boundaries), found.settings)
    constants = fx.node.map_arg(call.kwargs, lambda _: None)
    fused.meta[nodes.GAP] = functools.partial(_gap, function, constants, len(found.boundaries)), context.source_of(call)
    context.replace_fused(call, fused)
