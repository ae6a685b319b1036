"""LayerNorm and RMSNorm, as a call or written out, with the dropout and residual add that feed them."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import evaluate, formulas, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import norm_formula, qk_norm
from mfuse.fusion.patterns.adaptive_norm import fuse_adaptive_norm, fuse_gated_residuals
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.residual import read_residual
from mfuse.ops import norm

_CALLS = ("layer_norm", "rms_norm")


def _stays_in_its_row(node: Node, x: Node) -> bool:
    """Whether each row of the result depends on the same row of its operands alone."""
    call = op(node)
    if call.name in _CALLS:
        is_plain = len(call.shape) == 1 and isinstance(call.eps, int | float | None)
        return is_plain and nodes.same_shape(shape(call.x), shape(x))
    if call.name in formulas.ROW_REDUCTIONS:
        is_euclidean = getattr(call, "p", 2) in (2, "fro")
        return is_euclidean and nodes.is_last_axis(call.dim, call.x) and nodes.same_shape(shape(call.x), shape(x))
    if call.name in ("unsqueeze", "getitem"):
        appends = nodes.is_last_axis(call.dim, node) if call.name == "unsqueeze" else call.index == (..., None)
        return appends and nodes.rank(node) == nodes.rank(x)
    if call.name in ("clamp", "clamp_min"):
        return getattr(call, "max", None) is None and not nodes.same_shape(shape(node), shape(x))
    return call.name != "to" or nodes.is_cast(node)


def _row_closure(x: Node) -> list[Node]:
    """What is computed from the rows of `x`, constants and per-column vectors."""
    members = [x]
    for node in nodes.reachable([x], lambda n: (u for u in n.users if op(u).name in formulas.RULES))[1:]:
        inner = [source for source in node.all_input_nodes if source in members]
        outer = [source for source in node.all_input_nodes if source not in members]
        if not inner or not nodes.is_float(node) or not _stays_in_its_row(node, x):
            continue
        # A statistic without its last axis would broadcast along the wrong one.
        aligned = op(node).name not in evaluate.ELEMENTWISE or all(nodes.rank(s) == nodes.rank(node) for s in inner)
        has_columns = nodes.rank(node) == nodes.rank(x) and all(nodes.rank(s) == nodes.rank(x) for s in inner)
        if aligned and all(evaluate.scalar(s) is not None or (has_columns and nodes.is_vector(s, x)) for s in outer):
            members.append(node)
    return members


def _peel(vector: Node | None, ends: tuple[torch.dtype, ...], *, offsets: bool) -> tuple[Node | None, float]:
    """The parameter behind `1 + parameter.float()`, and the offset. A cast that is lossier than `ends` stays."""
    offset = 0.0
    while vector is not None and not evaluate.is_lossier(nodes.dtype(vector), *ends):
        call = op(vector)
        if nodes.is_cast(vector) and nodes.dtype(call.x) != torch.float64:
            vector = call.x
        elif offsets and call.name == "add" and call.alpha == 1 and len(vector.all_input_nodes) == 1:
            inner = vector.all_input_nodes[0]
            added = evaluate.scalar(call.other if call.x is inner else call.x)
            if (
                added is None
                or offset
                or not nodes.is_float(inner)
                or not nodes.same_shape(shape(inner), shape(vector))
            ):
                break
            vector, offset = inner, added
        else:
            break
    return vector, offset


def _replace(context: Context, x: Node, region: list[Node], fit: norm_formula.Fit) -> None:
    result = region[-1]
    ends = nodes.dtype(x), nodes.dtype(result)
    (weight, offset), (bias, _) = _peel(fit.weight, ends, offsets=True), _peel(fit.bias, ends, offsets=False)
    outside = [user for user in x.users if user not in region]
    residual = read_residual(x)
    if residual is not None and not context.hoist([weight, bias], x):
        residual = None
    # Without an add, the op hands `x` on to the later residual adds, and so receives their gradient too.
    later_adds = [] if residual else [user for user in outside if user > result and read_residual(user)]

    dtype, returns_sum = nodes.needed_dtype(result), bool(outside if residual else later_adds)
    p = residual.dropout_p if residual else 0.0
    spec = norm.Spec(fit.formula._replace(weight_offset=offset), p, nodes.dtype(x), dtype, returns_sum)
    name = "LayerNorm" if fit.formula.kind == norm.LAYER_NORM else "RMSNorm"
    anchor = next(node for node in region if op(node).name in formulas.ROW_REDUCTIONS)
    sites = [context.site("norm", " + ".join([*(residual.parts if residual else ()), name]), anchor)]
    if residual and residual.dropout:
        sites.append(context.site("dropout-add", "inside the norm that follows", x))

    def fused_norm(*inputs: Any) -> tuple[Tensor, Tensor]:
        out, total, choice = norm.add_norm(*inputs, spec)  # type: ignore[call-arg]
        for site in sites:
            site.ran(choice)
        return out, total

    position = x if residual else result
    vectors = [
        vector if vector is None or nodes.rank(vector) == 1 else context.splice(position, lambda v: v.flatten(), vector)
        for vector in (weight, bias)
    ]
    inputs = (residual.branch, residual.take_bias(), residual.stream) if residual else (x, None, None)
    fused = context.call(
        position, fused_norm, (*inputs, *vectors), (value(result).to(dtype), value(x)), module=sites[0].module
    )
    fused.meta[nodes.ROW_WISE] = nodes.RowWise((0, 2))
    fused.meta[nodes.SAVES] = list(filter(None, (None if residual else x, weight)))
    if p:
        fused.meta[nodes.WITHOUT_DROPOUT] = lambda *given: norm.add_norm(*given, spec._replace(dropout_p=0.0))[:2]  # type: ignore[call-arg]
    else:
        fused.meta[nodes.PLAIN_FORM] = nodes.PlainForm(lambda *given: norm.reference(*given, spec), sites[0])  # type: ignore[call-arg]
    if not residual and not returns_sum and bias is None:
        fused.meta[qk_norm.OFFER] = qk_norm.LoneNorm(spec.formula, sites[0])
    total = context.item(fused, 1) if returns_sum else None
    context.replace_fused(result, context.item(fused, 0))
    if total is not None and residual:
        context.replace_fused(x, total)
    elif total is not None:
        context.redirect(x, total, later_adds)


def _fuse_from(context: Context, x: Node) -> bool:
    members = _row_closure(x)
    reduced = nodes.reachable(
        [node for node in members[1:] if op(node).name in formulas.ROW_REDUCTIONS],
        lambda node: (user for user in node.users if user in members),
    )
    for result in reversed([node for node in reduced if nodes.same_shape(shape(node), shape(x))]):
        region = nodes.between(x, result, members)
        if not nodes.is_private(region) or evaluate.adds_rounding(x, region):
            continue
        inputs = {source: None for node in region for source in node.all_input_nodes if source not in members}
        vectors = [source for source in inputs if evaluate.scalar(source) is None]
        if fit := norm_formula.fit(x, region, vectors, int(shape(x)[-1])):
            if not fuse_adaptive_norm(context, x, region, fit):
                _replace(context, x, region, fit)
            return True
    return False


def _report_leftovers(context: Context) -> None:
    for node in context.each(*_CALLS):
        context.skip("norm", node, "it normalises over several axes, or with an eps that is not a constant")
    for node in context.each("mean", "var", "std"):
        call = op(node)
        spread = call.name != "mean" or op(call.x).name in ("pow", "square", "mul")
        if not spread or not nodes.is_float(call.x) or nodes.rank(call.x) < 3 or call.dim is None:
            continue
        if not any(context.cut("norm", node, edge) for edge in (node, *node.users)):
            reason = "it is not a LayerNorm or RMSNorm over the last axis, or a value inside it is used elsewhere"
            context.skip("norm", node, reason)


def fuse_norms(context: Context) -> None:
    pending = list(context.each())
    while pending:
        x = pending.pop(0)
        if _torch.fx.is_erased(x) or not nodes.is_float(x) or nodes.rank(x) < 2:
            continue
        before = set(context.graph.nodes) if any(op(user).name in formulas.RULES for user in x.users) else None
        if before and _fuse_from(context, x):
            # A parallel block norms one tensor twice, and a fused result may feed the next norm.
            pending[:0] = [x, *(node for node in context.graph.nodes if node not in before)]
    fuse_gated_residuals(context)
    _report_leftovers(context)
