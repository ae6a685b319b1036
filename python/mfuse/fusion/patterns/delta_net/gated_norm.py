"""`rms_norm(x) * weight * silu(gate)` over heads, in any order and spelling."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import algebra, evaluate, formulas, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.spellings import RESHAPES
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.delta_net.operands import is_plain
from mfuse.ops import norm
from mfuse.ops.delta import gated_norm

_GATE, _WEIGHT = algebra.variable("gate"), algebra.variable("weight")
_SILU = _GATE * algebra.sigmoid(_GATE)
_MEAN_SQUARE = algebra.mean(formulas.X**2)
_LEAST_EPS = 1e-30  # the kernels work in fp32


class _Match(NamedTuple):
    gate: Node
    weight: Node
    formula: norm.Formula
    region: list[Node]


def _is_rowwise(node: Node, x: Node) -> bool:
    """Whether `formulas.read` has it right: it works on elements, or on whole rows like those of `x`."""
    call = op(node)
    if call.name in evaluate.ELEMENTWISE:
        return nodes.is_float(node) and (call.name != "to" or nodes.is_cast(node))
    if call.name not in ("mean", "sum", "rms_norm") or not nodes.same_shape(shape(call.x), shape(x)):
        return False
    if call.name == "rms_norm":
        return len(call.shape) == 1 and isinstance(call.eps, int | float | None)
    return bool(call.keepdim) and nodes.is_last_axis(call.dim, x)


def _fit(found: algebra.Formula, allowed: float) -> norm.Formula | None:
    """Takes the constants from the formula, and proves the rest equal."""
    roots = {
        atom for powers in found.terms for atom, exponent in powers if (atom.function, exponent) == ("group", -0.5)
    }
    eps = roots.pop().operand.constant if len(roots) == 1 else 0.0
    if eps < _LEAST_EPS:
        return None
    unweighted = formulas.X * (_MEAN_SQUARE + eps) ** -0.5 * _SILU
    offsets = (each for each in (0.0, 1.0) if algebra.same(found, unweighted * (_WEIGHT + each), allowed))
    return next((norm.Formula(norm.RMS_NORM, eps, weight_offset=offset) for offset in offsets), None)


def _read(x: Node, result: Node) -> _Match | None:
    def is_inside(node: Node) -> bool:
        return node is not x and _is_rowwise(node, x)

    found = nodes.reachable([result], lambda node: node.all_input_nodes if is_inside(node) else ())
    found = [node for node in found if node is not x and evaluate.scalar(node) is None]
    region, leaves = list(filter(is_inside, found)), list(itertools.filterfalse(is_inside, found))
    if len(leaves) != 2 or not is_plain(x, *found) or not nodes.is_private(region):
        return None
    weight, gate = sorted(leaves, key=nodes.rank)
    if nodes.rank(weight) != 1 or not nodes.is_vector(weight, x) or not nodes.same_shape(shape(gate), shape(x)):
        return None
    if evaluate.adds_rounding(x, region):
        return None
    formula = formulas.read(region, {x: formulas.X, gate: _GATE, weight: _WEIGHT})
    fit = formula and _fit(formula, formulas.tolerance(x, result))
    return _Match(gate, weight, fit, region) if fit else None


def _before_reshapes(gate: Node) -> Node:
    """A strided view of a projection has to be copied to become a matrix of heads, and the kernel needs no matrix."""
    source, width = gate, shape(gate)[-1]
    while op(source).name in RESHAPES and nodes.rank(op(source).x) and nodes.equal(shape(op(source).x)[-1] % width, 0):
        source = op(source).x
    return source


def _replace(context: Context, x: Node, match: _Match, dtype: torch.dtype) -> None:
    result, formula, width = match.region[-1], match.formula, int(shape(x)[-1])
    out_dtype = nodes.needed_dtype(result)
    anchor = next(node for node in match.region if op(node).name in formulas.ROW_REDUCTIONS)
    site = context.site("norm", "RMSNorm + gated silu", anchor)

    def fused_gated_norm(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        heads = gate.to(dtype).reshape(-1, gate.shape[-1] // width, width)
        out, choice = gated_norm.gated_norm(x.to(dtype).reshape(heads.shape), heads, weight, formula)
        site.ran(choice)
        return out.reshape(x.shape).to(out_dtype)

    example = value(result).new_empty(shape(result), dtype=out_dtype)
    inputs = x, _before_reshapes(match.gate), match.weight
    context.replace_fused(result, context.call(result, fused_gated_norm, inputs, example, module=site.module))


def _fuse_from(context: Context, x: Node) -> None:
    later: Any = nodes.reachable([x], lambda node: (user for user in node.users if _is_rowwise(user, x)))
    for result in reversed([node for node in later[1:] if nodes.same_shape(shape(node), shape(x))]):
        if match := _read(x, result):
            dtype = torch.promote_types(nodes.dtype(x), nodes.dtype(match.gate))
            dtype = torch.promote_types(dtype, nodes.needed_dtype(result))
            if gated_norm.takes(dtype, int(shape(x)[-1]), match.formula):
                _replace(context, x, match, dtype)
            return


def fuse_gated_norm(context: Context, out: Node) -> None:
    """`out` is the rule's result. The patterns for norms and activations get whatever this leaves."""
    for x in nodes.reachable([out], lambda node: (user for user in node.users if op(user).name in RESHAPES)):
        if x.users and nodes.rank(x) >= 2:
            _fuse_from(context, x)
