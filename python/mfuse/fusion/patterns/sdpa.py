"""An existing SDPA call still gains: our kernel, no copies of grouped heads, and no dense mask if it has a shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime.backend import Choice
from mfuse.fusion.calls import masked_attention
from mfuse.fusion.calls.mask_shapes import Mask
from mfuse.fusion.calls.masked_attention import NO_MASK
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import attention_axes
from mfuse.fusion.patterns.attention_axes import Operand, arrange
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.masks import MaskRecipe, Recipes
from mfuse.fusion.patterns.scores import ScoreOp
from mfuse.ops.attention import flash
from mfuse.ops.attention.masks import KeyRanges


def _refine(context: Context, node: Node, recipes: Recipes) -> None:
    call = op(node)
    constants = call.dropout_p, call.is_causal, call.scale
    if any(nodes.rank(n) != 4 for n in (call.query, call.key, call.value)) or any(
        isinstance(c, Node) for c in constants
    ):
        return
    if not all(nodes.equal(shape(n)[0], shape(node)[0]) for n in (call.query, call.key, call.value)):
        return
    if not nodes.equal(shape(call.query)[1], shape(node)[1]):
        return
    key, values = (attention_axes.trace_back(Operand(n, "bhtd"), "h", scales=False)[0] for n in (call.key, call.value))
    p, causal, scale = constants
    dtype, key_axes, value_axes = nodes.dtype(node), key.axes, values.axes
    is_learned = call.attn_mask is not None and nodes.may_learn(call.attn_mask)
    inspects = call.attn_mask is not None and not causal and not is_learned and (scale is None or scale > 0)
    is_boolean = inspects and nodes.dtype(call.attn_mask) == torch.bool
    recipe = recipes.of([ScoreOp("sdpa", None, call.attn_mask)]) if inspects else None
    site = context.site("attention", "scaled_dot_product_attention", node)

    def build(sources: Sequence[Any]) -> Mask:
        assert recipe is not None
        (given,) = recipe.operands(*sources)
        return Mask(~given, -math.inf, None) if given.dtype == torch.bool else Mask(None, 0.0, given)

    def under_its_mask(
        recipe: MaskRecipe, q: Tensor, k: Tensor, v: Tensor, sources: Any, p: float
    ) -> tuple[Tensor, Choice]:
        how = p, max(q.shape[3], 1) ** -0.5 if scale is None else scale, 0.0
        planned = masked_attention.plan(recipe, sources, build, (q, k, v), how)
        if not planned.is_sparse:
            return flash.through_sdpa(q, k, v, recipe.operands(*sources)[0], p, causal, scale)
        if planned.is_guarded and is_boolean:
            return planned.run(q, k, v, NO_MASK, recipe.operands(*sources)[0])
        return planned.run(q, k, v, build(sources) if planned.needs_mask else NO_MASK)

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sources: Any, *, p: float = p) -> Tensor:
        q, k, v = q.to(dtype), arrange(k, key_axes, "bhtd").to(dtype), arrange(v, value_axes, "bhtd").to(dtype)
        if recipe is not None:
            out, choice = under_its_mask(recipe, q, k, v, sources, p)
        elif mask is None:
            out, choice = flash.attend(q, k, v, KeyRanges(causal), p, scale)
        else:
            out, choice = flash.through_sdpa(q, k, v, mask, p, causal, scale)
        site.ran(choice)
        return out

    operands = (call.query, key.node, values.node)
    arguments = (*operands, None, recipe.sources) if recipe else (*operands, call.attn_mask, [])
    casts = dict.fromkeys(operands, dtype)
    fused = context.call(node, fused_attention, arguments, value(node), casts, module=site.module)
    if is_boolean:
        fused.meta[nodes.MASKED_ATTENTION] = nodes.MaskedAttention(key_axes, value_axes, call.attn_mask, site)
    if p:
        fused.meta[nodes.WITHOUT_DROPOUT] = lambda *given: fused_attention(*given, p=nodes.NEGLIGIBLE_P)
    context.replace_fused(node, fused)


def refine_sdpa_calls(context: Context) -> None:
    recipes = Recipes(empty_row_is_zero=True)
    for node in context.each("scaled_dot_product_attention"):
        _refine(context, node, recipes)
