"""Sends a call of a library's attention to our kernel. Where that would not run, or not compute the same, it stays.

flex.py        FlexAttention
flex_sinks.py  the sinks that its caller applies to its result
score_mod.py   its score function, as a scale and a soft cap
mask_mod.py    its mask function, as conditions that give intervals of keys
mask_steps.py  the steps of that function, computed for all positions at once
packed.py      varlen_attn and flash_attn's functions
tracing.py     makes one node of a call of those functions
pieces.py      SDPA for each piece of a row
kept.py        why a call keeps its own kernel
"""

from mfuse import _torch
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.library_attention.flex import fuse_flex_attention, note_flex_subgraphs
from mfuse.fusion.patterns.library_attention.kept import WHY_KEPT, Kept
from mfuse.fusion.patterns.library_attention.packed import fuse_flash_attn, fuse_varlen_attn
from mfuse.fusion.patterns.library_attention.pieces import fuse_pieces
from mfuse.fusion.patterns.library_attention.tracing import take_flash_attn_call
from mfuse.fusion.pieces.proof import ATTENTION
from mfuse.integrations import _flash_attn

__all__ = ["WHY_KEPT", "fuse_library_attention", "note_flex_subgraphs", "take_flash_attn_call"]


def fuse_library_attention(context: Context) -> None:
    for node in context.each():
        try:
            if _torch.inductor.is_flex_attention(node.target):
                fuse_flex_attention(context, node)
            elif _flash_attn.is_public(node.target):
                fuse_flash_attn(context, node)
            elif ATTENTION in node.meta:
                fuse_pieces(context, node, node.meta[ATTENTION])
            elif (arguments := _torch.attention_calls.read_varlen(node)) is not None:
                fuse_varlen_attn(context, node, arguments)
        except Kept as why:
            node.meta[WHY_KEPT] = str(why)
