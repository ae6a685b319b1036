"""Lets a partial RoPE overwrite its projection's output, so that the columns which it leaves alone are never moved."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.graph.spellings import PERMUTATIONS, RESHAPES
from mfuse.fusion.patterns.context import Context
from mfuse.ops import head_parts, projection
from mfuse.ops._joint_gradient import grad_slot_of

OFFER = "mfuse_rope_in_place"  # in the meta of a fused node whose function takes `may_overwrite`


def _views_of_gemm(x: Any) -> list[Node] | None:
    """The nodes that show the memory of `x`, if a GEMM of this graph has made it and only one path leads from there."""
    views = []
    while len(x.users) == 1:
        views.append(x)
        call = op(x)
        if call.name == "linear" or (call.name == "getitem" and call.x.target is projection.project):
            # A weight of a tensor subclass has a GEMM of its own, which may keep its result.
            operands = filter(nodes.is_tensor, (x if call.name == "linear" else call.x).all_input_nodes)
            return views if all(type(nodes.value(each)) is _torch.fake.FakeTensor for each in operands) else None
        if call.name == "getitem" and call.x.target is head_parts.split_heads:
            x = call.x.args[0]
        elif call.name in RESHAPES | PERMUTATIONS:
            x = call.x
        else:
            break
    return None


def _goes_to_attention(rope: Node) -> bool:
    """That neither hands its operand on, nor the operand's gradient to anything else."""
    users = [user for user, _ in nodes.consumers(rope, nodes.is_rearrangement)]
    return len(users) == 1 and nodes.CASTS in users[0].meta and nodes.name_of(users[0]) == "fused_attention"


def _overwriting(rope: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def fused_rope_in_place(x: Tensor, *tables: Tensor) -> Tensor:
        if grad_slot_of(x) is None:  # a GEMM's only output gets one as the single part of a cut
            (x,) = head_parts.split_heads(x, x.shape[-1:])
        return rope(x, *tables, may_overwrite=True)

    return fused_rope_in_place


def rotate_in_place(context: Context) -> None:
    for rope in context.each():
        if OFFER in rope.meta and _goes_to_attention(rope) and (views := _views_of_gemm(rope.args[0])):
            rope.target = _overwriting(rope.target)  # type: ignore[arg-type]
            rope.meta.pop(nodes.PLAIN_FORM, None)
            context.forget_originals(views)
