"""Attention: product, scale, mask, softmax, dropout and product become one flash call, where the mask allows it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import heads, masks, scores
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.heads import Operand, arrange, as_heads
from mfuse.fusion.patterns.masks import Mask, MaskRecipe, Verdict
from mfuse.fusion.patterns.scores import Step
from mfuse.ops import flash, masked_softmax

_NO_MASK = Mask(None, 0.0, None)
_COARSE_BIAS = "its bias is more precise than the dtype that flash attention would round it to"


class _Recipes:
    """Layers of one graph that apply the same mask share its verdict."""

    def __init__(self) -> None:
        self._recipes: dict[tuple[Any, ...], MaskRecipe] = {}

    def of(self, steps: list[Step]) -> MaskRecipe | None:
        operands = [step.operand for step in steps if step.operand is not None]
        key = tuple(step[:3] for step in steps)
        if operands and key not in self._recipes:
            self._recipes[key] = MaskRecipe(operands)
        return self._recipes.get(key)


def _sizes(context: Context, before: Node, sizes: Any) -> Any:
    return context.splice(before, lambda: tuple(context.size(size) for size in sizes))


def _why_not_flash(context: Context, softmax: Node, read: scores.Scores, after: scores.Probabilities) -> None:
    """Reports a softmax that sits in attention but cannot be joined with both products."""
    last = after.chain[-1]
    has_product = scores.leads_to_product(read.source)
    feeds_product = any(op(user).name in scores.PRODUCTS for user in last.users)
    enters = read.source.op == "placeholder" and nodes.rank(softmax) >= 3
    if (has_product or enters) and not feeds_product and context.cut("attention", softmax, last):
        return
    if enters and feeds_product and context.cut("attention", softmax, read.source):
        return
    if not (has_product and (feeds_product or len(last.users) > 1 or scores.reaches_product(last))):
        return
    if len(last.users) > 1:
        reason = "its probabilities are used elsewhere, as with output_attentions=True"
    elif len(read.source.users) > 1:
        reason = "its scores are used elsewhere"
    elif op(read.source).name not in scores.PRODUCTS:
        reason = f"its scores pass through {op(read.source).name or 'an op'}, which flash attention does not compute"
    else:
        reason = "its probabilities are changed before they meet the values, or a product has an unusual form"
    context.skip("attention", softmax, reason)


def _fuse_written_out(context: Context, softmax: Node, recipes: _Recipes) -> bool:
    read = scores.read_scores(softmax, for_attention=True)
    after = scores.read_probabilities(softmax, for_attention=True)
    result = nodes.only_user(after.chain[-1])
    first = heads.read_product(read.source) if len(read.source.users) == 1 else None
    second = heads.read_product(result) if result else None
    if first is None or second is None or result is None or op(result).name == "baddbmm":
        return False

    batch, row, column = first.axes[:-2], first.axes[-2], first.axes[-1]
    query, key = first[:2] if row in first.left.axes else first[1::-1]
    weights, values = second[:2] if second.left.node is after.chain[-1] else second[1::-1]
    (inner,), outer = set(query.axes) - set(first.axes), set(values.axes) - set(weights.axes)
    value_batch, out_row, summed = weights.axes[:-2], weights.axes[-2], weights.axes[-1]
    if column in query.axes or row in key.axes or values.node is weights.node or len(outer) != 1:
        return False
    if out_row in values.axes or summed in second.axes:
        return False
    if not nodes.same_shape([shape(result)[second.axes.index(a)] for a in value_batch], shape(weights.node)[:-2]):
        return False  # the values would broadcast the probabilities
    out_axes = value_batch + out_row + outer.pop()

    steps, factors = read.steps, [step for step in read.steps if step.kind in scores.FACTORS]
    if op(read.source).name == "baddbmm":
        call = op(read.source)
        if not isinstance(call.alpha, int | float) or not isinstance(call.beta, int | float):
            return False
        steps = [
            Step("scale", call.alpha),
            *[Step("add", call.beta, call.bias, read.source)] * (call.beta != 0),
            *steps,
        ]
    widest = max([*read.chain, *after.chain], key=nodes.rank)
    unreshaped = all(nodes.same_shape(shape(node), shape(widest)) for node in (*read.chain, *after.chain))
    if not all(context.can_compute(shape(node)) for node in (*read.chain, *after.chain)):
        return False
    if factors and not unreshaped:
        return False

    grouped = unreshaped and len(batch) == 2
    query, query_factor = heads.trace_back(query, None, scales=True)
    key, key_factor = heads.trace_back(key, batch[1] if grouped else None, scales=True)
    values, _ = heads.trace_back(values, value_batch[1] if grouped else None, scales=False)
    scale, dtype, p = masks.total_scale(steps) * query_factor * key_factor, nodes.dtype(result), after.dropout_p
    query_axes, key_axes, value_axes = batch + row + inner, batch + column + inner, value_batch + summed + out_axes[-1]
    # Factors go onto the query, and onto a mask only if they follow it.
    steps = list(itertools.dropwhile(lambda step: step.kind not in ("fill", "add"), steps))
    recipe = recipes.of(steps)
    masking = [step for step in steps if step.operand is not None]
    bias_rounds = any(s.kind == "add" and s.node and nodes.dtype(s.node).itemsize > dtype.itemsize for s in masking)
    # Where the model rounds the biased scores anyway, a rounded bias loses nothing more.
    bias_rounds = bias_rounds and not any(nodes.dtype(n) == dtype for n in read.chain[1:-1] if n > masking[-1].node)  # type: ignore[operator]
    divides = [step.kind == "over" for step in factors]
    parts = ["product", *["mask"] * bool(masking), "softmax", *["dropout"] * after.has_dropout, "product"]
    flash_site = context.site("attention", " + ".join(parts), softmax)
    softmax_site = context.site("softmax", " + ".join(parts[1:-1]), softmax)
    given_axes = query.axes, key.axes, values.axes
    result_axes = second.axes

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, factors: Any, leads: Any, sources: Any) -> Tensor:
        leading, score_lead, value_lead, *mask_leads = leads
        q = arrange(q, given_axes[0], query_axes)
        for factor, divide in zip(factors, divides, strict=True):
            q = q / factor if divide else q * factor
        q = as_heads(q.to(dtype), score_lead, leading)
        k = as_heads(arrange(k.to(dtype), given_axes[1], key_axes), score_lead, leading)
        v = as_heads(arrange(v.to(dtype), given_axes[2], value_axes), value_lead, leading)
        head_count = math.prod(leading) // q.shape[0] if q.shape[0] else q.shape[1]
        q = flash.repeat_heads(q, head_count)

        device = q.device

        def build(sources: Sequence[Any]) -> Mask:
            if recipe is None:
                return _NO_MASK
            operands = (
                t if isinstance(t, Tensor) else torch.full((), t, device=device) for t in recipe.operands(*sources)
            )
            pairs = zip(operands, mask_leads, strict=True)
            return masks.combine(steps, [as_heads(operand, own, leading, broadcasts=True) for operand, own in pairs])

        verdict = recipe.verdict(sources, q, k, build) if recipe else Verdict.NOTHING_HIDDEN
        reason = _COARSE_BIAS if verdict is Verdict.BIAS and bias_rounds else verdict.value
        if isinstance(reason, str):
            flash_site.skip(reason)
            out = _explicit(q, k, v, build(sources), scale, p, softmax_site.ran)
        else:
            out = flash.attend(
                q, k, v, _flash_mask(verdict, lambda: build(sources), dtype), p, verdict is Verdict.CAUSAL, scale
            )
            flash_site.ran()
        return arrange(out if len(value_lead) == 2 else out.reshape(*value_lead, *out.shape[2:]), out_axes, result_axes)

    owners = [widest, read.source, weights.node, *(step.node for step in masking if step.node)]
    leads = tuple(_sizes(context, result, shape(owner)[:-2]) for owner in owners)
    operands = (query.node, key.node, values.node)
    arguments = (*operands, [step.operand for step in factors], leads, recipe.sources if recipe else [])
    casts = dict.fromkeys(operands[bool(divides) :], dtype)
    context.replace_fused(result, context.call(result, fused_attention, arguments, value(result), casts))
    return True


def _flash_mask(verdict: Verdict, build: Callable[[], Mask], dtype: torch.dtype) -> Tensor | None:
    if verdict in (Verdict.NOTHING_HIDDEN, Verdict.CAUSAL):
        return None
    mask = build()
    if verdict is Verdict.BIAS:
        return mask.on_zeros().to(dtype)
    return ~mask.hidden if mask.hidden is not None and mask.bias is None else mask.on_zeros() == 0


def _explicit(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, p: float, ran: Callable[[], None]) -> Tensor:
    with torch._C._DisableAutocast():
        products = q @ flash.repeat_heads(k, q.shape[1]).mT
        weights = masked_softmax.softmax(
            products, scale=scale, mask=mask.hidden, fill=mask.fill, bias=mask.bias, dropout_p=p
        )
        ran()
        return weights @ flash.repeat_heads(v, q.shape[1])


def _refine_sdpa(context: Context, node: Node, recipes: _Recipes) -> None:
    """An existing SDPA call still gains: grouped heads need no copies, and a causal mask need not be read."""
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
    inspects = call.attn_mask is not None and not causal and not value(call.attn_mask).requires_grad
    recipe = recipes.of([Step("sdpa", None, call.attn_mask)]) if inspects else None
    site = context.site("attention", "scaled_dot_product_attention", node)

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sources: Any) -> Tensor:
        k, v, is_causal = arrange(k, key_axes, "bhtd"), arrange(v, value_axes, "bhtd"), causal
        if recipe is not None:

            def build(sources: Sequence[Any]) -> Mask:
                (given,) = recipe.operands(*sources)
                return Mask(~given, -math.inf, None) if given.dtype == torch.bool else Mask(None, 0.0, given)

            verdict = recipe.verdict(sources, q, k, build)
            is_causal = verdict is Verdict.CAUSAL
            mask = None if is_causal or verdict is Verdict.NOTHING_HIDDEN else recipe.operands(*sources)[0]
        out = flash.attend(q.to(dtype), k.to(dtype), v.to(dtype), mask, p, is_causal, scale)
        site.ran()
        return out

    operands = (call.query, key.node, values.node)
    arguments = (*operands, None, recipe.sources) if recipe else (*operands, call.attn_mask, [])
    context.replace_fused(
        node, context.call(node, fused_attention, arguments, value(node), dict.fromkeys(operands, dtype))
    )


def fuse_attention(context: Context) -> None:
    recipes = _Recipes()
    for node in context.each("softmax", "scaled_dot_product_attention"):
        if op(node).name != "softmax":
            _refine_sdpa(context, node, recipes)
        elif nodes.rank(node) < 2 or not nodes.is_last_axis(op(node).dim, node):
            if nodes.rank(node) >= 3 and scores.leads_to_product(op(node).x):
                context.skip("attention", node, "its softmax is not over the last axis")
        elif not _fuse_written_out(context, node, recipes):
            read = scores.read_scores(node, for_attention=True)
            _why_not_flash(context, node, read, scores.read_probabilities(node, for_attention=True))
