"""Attention that is written out: matmul, scale, mask, softmax, dropout and matmul."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.calls.attention_call import AttentionCall, Axes
from mfuse.fusion.calls.probabilities import Returned
from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.spellings import BATCHED_MATMULS
from mfuse.fusion.patterns import as_written, attention_axes, masks, scores, sinks
from mfuse.fusion.patterns.attention_axes import Operand
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.scores import ScoreOp
from mfuse.fusion.patterns.softmax import read_softmax
from mfuse.fusion.patterns.unfused import calls
from mfuse.ops._fallback import lacks_kernels
from mfuse.ops.attention import sm90


class _Matmuls(NamedTuple):
    """The operands of both matmuls, each with its axes in the order [batch..., position, width]."""

    query: tuple[Operand, str]
    key: tuple[Operand, str]
    values: tuple[Operand, str]
    result_axes: Axes


def _read_matmuls(source: Node, probabilities: Node, result: Node) -> _Matmuls | None:
    first, second = attention_axes.read_matmul(source), attention_axes.read_matmul(result)
    if first is None or second is None or op(result).name == "baddbmm":
        return None
    batch, row, column = first.axes[:-2], first.axes[-2], first.axes[-1]
    query, key = (first.left, first.right) if row in first.left.axes else (first.right, first.left)
    if column in query.axes or row in key.axes:
        return None
    (inner,) = set(query.axes) - set(first.axes)

    weights, values = (second.left, second.right) if second.left.node is probabilities else (second.right, second.left)
    value_batch, out_row, summed = weights.axes[:-2], weights.axes[-2], weights.axes[-1]
    outer = "".join(set(values.axes) - set(weights.axes))
    if values.node is probabilities or len(outer) != 1 or out_row in values.axes or summed in second.axes:
        return None
    if not nodes.same_shape([shape(result)[second.axes.index(a)] for a in value_batch], shape(probabilities)[:-2]):
        return None  # the values would broadcast the probabilities
    return _Matmuls(
        (query, batch + row + inner),
        (key, batch + column + inner),
        (values, value_batch + summed + outer),
        Axes(value_batch + out_row + outer, second.axes),
    )


def _steps_inside(matmul: Node) -> list[ScoreOp] | None:
    """`baddbmm` scales and adds by itself."""
    call = op(matmul)
    if call.name != "baddbmm":
        return []
    if not isinstance(call.alpha, int | float) or not isinstance(call.beta, int | float):
        return None
    return [ScoreOp("scale", call.alpha), *[ScoreOp("add", call.beta, call.bias, matmul)] * (call.beta != 0)]


def _bias_would_round(masking: list[ScoreOp], chain: list[Node], dtype: torch.dtype) -> bool:
    """Where the model rounds the biased scores anyway, a rounded bias loses nothing more."""
    masking_nodes = [step.node for step in masking if step.node]
    adds_wider = any(s.kind == "add" and s.node and nodes.dtype(s.node).itemsize > dtype.itemsize for s in masking)
    return adds_wider and not any(nodes.dtype(node) == dtype for node in chain[1:-1] if node > masking_nodes[-1])


def _can_cap(matmuls: _Matmuls, dtype: torch.dtype) -> bool:
    """Only our kernel has a soft cap. Where it cannot run, the softmax pattern does as much as this one could."""
    widths = [shape(operand.node)[operand.axes.index(axes[-1])] for operand, axes in (matmuls.query, matmuls.values)]
    return all(isinstance(width, int) for width in widths) and sm90.takes(dtype, *widths)


def _moves_scales(operand: Operand, matmul: Node) -> bool:
    """Flash attention scales in fp32. But a wider operand may need its scale to fit into fp16 at all."""
    return nodes.dtype(matmul) != torch.float16 or nodes.dtype(operand.node) == torch.float16


def _flash_dtype(query: Node, key: Node, matmul: Node, result: Node, *, has_factors: bool) -> torch.dtype:
    """That of the result, unless rounding the query or the key to it would lose what the model keeps."""
    dtype, scores_dtype = nodes.dtype(result), nodes.dtype(matmul)
    if has_factors:  # they go onto the query, which they could take out of fp16's range
        is_enough = dtype == scores_dtype != torch.float16
    else:
        is_enough = dtype == scores_dtype or dtype == nodes.dtype(query) == nodes.dtype(key)
    return dtype if is_enough else torch.promote_types(torch.promote_types(dtype, scores_dtype), torch.float32)


def _may_be_written(context: Context, node: Node) -> bool:
    """Whether other code has its memory."""
    shared = (*context.graph.find_nodes(op="placeholder"), *context.graph.output_node().all_input_nodes)
    storages = {_torch.tensors.storage_of(value(each)) for each in shared if nodes.is_tensor(each)}
    return nodes.FROZEN in node.meta or _torch.tensors.storage_of(value(node)) in storages


def _fuse(
    context: Context, read: scores.Scores, after: scores.Probabilities, recipes: masks.Recipes, sink: Node | None = None
) -> bool:
    softmax, probabilities = after.chain[0], after.chain[-1]
    result, inside = after.consumer, _steps_inside(read.source)
    if result is None or inside is None or len(read.source.users) != 1:
        return False
    matmuls, chain = _read_matmuls(read.source, probabilities, result), read.chain + after.chain
    steps = inside + read.steps
    factors = [step for step in steps if step.kind in scores.FACTORS]
    widest = max(chain, key=nodes.rank)
    unreshaped = all(nodes.same_shape(shape(node), shape(widest)) for node in chain)
    if matmuls is None or not all(context.can_compute(shape(node)) for node in chain):
        return False
    if any(evaluate.is_lossier(nodes.dtype(node), nodes.dtype(read.source), nodes.dtype(result)) for node in chain):
        return False
    if (factors or sink) and not unreshaped:
        return False

    def head_axis(wanted: str) -> str | None:
        return wanted[1] if unreshaped and len(wanted) == 4 else None

    scaled = [_moves_scales(operand, read.source) for operand, _ in (matmuls.query, matmuls.key)]
    query, query_factor = attention_axes.trace_back(matmuls.query[0], None, scales=scaled[0])
    key, key_factor = attention_axes.trace_back(matmuls.key[0], head_axis(matmuls.key[1]), scales=scaled[1])
    values, _ = attention_axes.trace_back(matmuls.values[0], head_axis(matmuls.values[1]), scales=False)
    dtype = _flash_dtype(query.node, key.node, read.source, result, has_factors=bool(factors))
    cap = scores.soft_cap(steps)
    if cap is None or (cap and not _can_cap(matmuls, dtype)):
        return False
    # Factors go onto the query, and onto a mask only if they follow it.
    mask_steps = list(itertools.dropwhile(lambda step: step.kind not in ("fill", "add"), steps))
    masking = [step for step in mask_steps if step.operand is not None]
    before_softmax = ["matmul", *["cap"] * bool(cap), *["mask"] * bool(masking), *["sink"] * bool(sink)]
    parts = [*before_softmax, "softmax", *["dropout"] * after.has_dropout, "matmul"]
    recipe, operands = recipes.of(mask_steps), (query.node, key.node, values.node)
    sources, returned = recipe.sources if recipe else [], dict(after.returned)
    factor_nodes = [step.operand for step in factors if step.operand is not None]
    kernel = None if lacks_kernels(value(result)) else read_softmax(context, op(softmax).x if sink else softmax)
    given = [*factor_nodes, *sources, *([sink] if sink else [])]
    written = as_written.copy_out(operands, given, [result, *returned], kernel)
    call = AttentionCall(
        query_axes=Axes(query.axes, matmuls.query[1]),
        key_axes=Axes(key.axes, matmuls.key[1]),
        value_axes=Axes(values.axes, matmuls.values[1]),
        result_axes=matmuls.result_axes,
        dtype=dtype,
        result_dtype=nodes.dtype(result),
        scale=masks.total_scale(steps) * query_factor * key_factor,
        cap=cap,
        dropout_p=after.dropout_p,
        divides=[step.kind == "over" for step in factors],
        mask_steps=mask_steps,
        mask_dtype=scores.mask_dtype(steps, read.chain),
        recipe=recipe,
        bias_would_round=_bias_would_round(masking, read.chain, dtype),
        zeroes_hidden=after.zeroes_hidden,
        returned=[Returned(nodes.dtype(node), dropped, node in after.chain) for node, dropped in returned.items()],
        may_be_written=[bool(returned) and _may_be_written(context, node) for node in operands[:2]],
        as_written=written.function,
        flash_site=context.site("attention", " + ".join(parts), softmax),
    )

    def fused_attention(*arguments: Any) -> Any:
        return call.run(*arguments)

    owners = [widest, read.source, probabilities, *(step.node for step in masking if step.node)]
    leads = context.splice(result, lambda: [tuple(map(context.size, shape(owner)[:-2])) for owner in owners])
    shapes = context.splice(result, lambda: [tuple(map(context.size, shape(node))) for node in returned])
    arguments = (*operands, factor_nodes, leads, shapes, sources, sink, written.others)
    # An operand may come rounded only where the model's own matmul rounds it so.
    takes_rounded = not factors and dtype == nodes.dtype(read.source) == nodes.dtype(result)
    casts = dict.fromkeys(operands, dtype) if takes_rounded else {}
    examples = (value(result), *map(value, returned))
    results = context.call(
        result, fused_attention, arguments, examples, casts, module=context.module_of(softmax, result)
    )
    if after.dropout_p:
        undropped = dataclasses.replace(call, dropout_p=nodes.NEGLIGIBLE_P)
        results.meta[nodes.WITHOUT_DROPOUT] = lambda *given: undropped.run(*given)
    for index, node in enumerate(returned, start=1):
        context.redirect(node, context.item(results, index), [context.graph.output_node()])
        context.prune(node)
    context.replace_fused(result, context.item(results, 0))
    return True


def _why_not_flash(context: Context, softmax: Node, read: scores.Scores, after: scores.Probabilities) -> None:
    """Reports a softmax that sits in attention but cannot be joined with both matmuls."""
    last = after.chain[-1]
    has_matmul = scores.leads_to_matmul(read.source)
    feeds_matmul = any(op(user).name in BATCHED_MATMULS for user in last.users)
    enters = read.source.op == "placeholder" and nodes.rank(softmax) >= 3
    if (has_matmul or enters) and not feeds_matmul and context.cut("attention", softmax, last):
        return
    if enters and feeds_matmul and context.cut("attention", softmax, read.source):
        return
    if not (has_matmul and (feeds_matmul or len(last.users) > 1 or scores.reaches_matmul(last))):
        return
    if len(last.users) > 1:
        reason = "its probabilities are used elsewhere"
    elif len(read.source.users) > 1:
        reason = "its scores are used elsewhere"
    elif op(read.source).name == "tanh":
        reason = f"its scores pass through tanh; flash attention has only a soft cap, for {sm90.TAKES}"
    elif op(read.source).name not in BATCHED_MATMULS:
        reason = (
            f"its scores pass through {calls.title_of(read.source) or 'an op'}, which flash attention does not compute"
        )
    else:
        reason = "its probabilities are changed before they meet the values, or a matmul has an unusual layout"
    context.skip("attention", softmax, reason)


def _fuse_with_sink(context: Context, sink: sinks.Sink, recipes: masks.Recipes, may_return: bool) -> bool:
    read = scores.read_scores(sink.probabilities, for_attention=True, last=sink.scores)
    after = scores.read_probabilities(sink.probabilities, for_attention=True, may_return=may_return)
    return _fuse(context, read, after, recipes, sink.logits)


def fuse_attention(context: Context) -> None:
    recipes, sink_recipes = masks.Recipes(), masks.Recipes(has_sinks=True)
    # Many blocks return their probabilities to a caller that drops them. After a graph break they are needed.
    may_return = context.surroundings.break_after is None and context.surroundings.is_whole_forward
    sinks.respell_gates(context)
    for softmax in context.each("softmax"):
        if nodes.rank(softmax) >= 2 and nodes.is_last_axis(op(softmax).dim, softmax):
            if (sink := sinks.read_sink(softmax)) and _fuse_with_sink(context, sink, sink_recipes, may_return):
                continue
            read = scores.read_scores(softmax, for_attention=True)
            after = scores.read_probabilities(softmax, for_attention=True, may_return=may_return, steps=read.steps)
            if op(read.source).name == "tanh" and _fuse(
                context, scores.read_scores(softmax, for_attention=True, capped=True), after, recipes
            ):
                continue
            if not _fuse(context, read, after, recipes):
                _why_not_flash(context, softmax, read, scores.read_probabilities(softmax, for_attention=True))
        elif nodes.rank(softmax) >= 3 and scores.leads_to_matmul(op(softmax).x):
            context.skip("attention", softmax, "its softmax is not over the last axis")
