"""An existing SDPA call still gains: our kernel, no copies of grouped heads, and no dense mask if it has a shape."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from mfuse.fusion import reentrant
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import heads
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.heads import Operand, arrange
from mfuse.fusion.patterns.mask_shapes import Mask, Verdict
from mfuse.fusion.patterns.masks import Recipes
from mfuse.fusion.patterns.scores import Step
from mfuse.ops import flash
from mfuse.ops.flash_masks import Sight

_STEADY_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    key, values = (heads.trace_back(Operand(n, "bhtd"), "h", scales=False)[0] for n in (call.key, call.value))
    p, causal, scale = constants
    dtype, key_axes, value_axes = nodes.dtype(node), key.axes, values.axes
    is_learned = call.attn_mask is not None and nodes.may_learn(call.attn_mask)
    inspects = call.attn_mask is not None and not causal and not is_learned
    recipe = recipes.of([Step("sdpa", None, call.attn_mask)]) if inspects else None
    site = context.site("attention", "scaled_dot_product_attention", node)

    def build(sources: Sequence[Any]) -> Mask:
        assert recipe is not None
        (given,) = recipe.operands(*sources)
        return Mask(~given, -math.inf, None) if given.dtype == torch.bool else Mask(None, 0.0, given)

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sources: Any) -> Tensor:
        q, k, v = q.to(dtype), arrange(k, key_axes, "bhtd").to(dtype), arrange(v, value_axes, "bhtd").to(dtype)
        sight = Sight(causal) if mask is None and recipe is None else None
        if recipe is not None:
            reading = recipe.read(sources, q, k, build)
            if reading.verdict is Verdict.PLAIN or (reading.is_intervals and not flash.kernel_obstacle(q, k, v)):
                sight = recipe.sight(reading, sources, q, k, build)
            else:
                (mask,) = recipe.operands(*sources)
        # For these, SDPA's choice of a kernel, and so of a dropout mask, can depend on whether gradients are wanted.
        may_change = p and (is_learned or q.shape[-1] > flash.WIDEST_COMMON_HEAD) and reentrant.in_either_pass()
        with sdpa_kernel(_STEADY_KERNELS) if may_change else contextlib.nullcontext():
            if sight is None:
                out = flash.through_sdpa(q, k, v, mask, p, causal, scale)
            else:
                out = flash.attend(q, k, v, sight, p, scale)
        site.ran()
        return out

    operands = (call.query, key.node, values.node)
    arguments = (*operands, None, recipe.sources) if recipe else (*operands, call.attn_mask, [])
    casts = dict.fromkeys(operands, dtype)
    context.replace_fused(node, context.call(node, fused_attention, arguments, value(node), casts, module=site.module))


def refine_sdpa_calls(context: Context) -> None:
    recipes = Recipes(blind_is_zero=True)
    for node in context.each("scaled_dot_product_attention"):
        _refine(context, node, recipes)
