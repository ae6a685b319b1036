"""Adaptive LayerNorm or RMSNorm, and the gated residual before it or on its own, as in diffusion Transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import abi
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import formulas, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import norm_formula
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.modulation import (
    Addition,
    read_gated_addition,
    read_modulation,
    read_plain_addition,
    sample_axes,
    split_offset,
)
from mfuse.ops import modulation, norm
from mfuse.ops._layout import working_dtype


class _Norm(NamedTuple):
    region: list[Node]  # with the modulation, if there is one
    formula: norm.Formula  # its `weight_offset` is the scale's
    scale: Node
    shift: Node | None
    weight: Node | None = None  # the norm's own, before a modulation
    bias: Node | None = None
    widens_scale: bool = False
    is_modulated: bool = False

    @property
    def vectors(self) -> tuple[Node | None, ...]:
        return self.scale, self.shift, self.weight, self.bias


def _stays_transposed(stream: Node) -> bool:
    """A patch embedding may leave the tokens adjacent in memory. If adds hand that on, every op would have to copy."""

    def is_transposed(node: Node) -> bool:
        is_like = nodes.is_float(node) and nodes.same_shape(shape(node), shape(stream))
        return is_like and not nodes.equal(value(node).stride(-1), 1)

    return is_transposed(stream) and any(map(is_transposed, stream.graph.output_node().all_input_nodes))


def _has_fast_kernel(total: Node, *branch_dtypes: torch.dtype, widest: int = abi.WIDEST_MODULATION) -> bool:
    """Otherwise the other norm kernels or Inductor do better."""
    width = shape(total)[-1]
    if not isinstance(width, int) or width > widest or len(set(branch_dtypes)) > 1:
        return False
    return modulation.is_fast(branch_dtypes[0], nodes.dtype(total)) and not _stays_transposed(total)


def _call(
    context: Context,
    position: Node,
    compute: Callable[..., Any],
    arguments: tuple[Node | None, ...],
    example: Any,
    site: Site,
) -> Node:
    """`compute` takes the op or its reference, and then the arguments."""

    def run_op(*inputs: Any) -> tuple[Tensor, Tensor]:
        out, total, choice = modulation.modulate(*inputs)
        site.ran(choice)
        return out, total

    def fused_modulation(*inputs: Any) -> Any:
        return compute(run_op, *inputs)

    fused = context.call(position, fused_modulation, arguments, example, module=site.module)
    fused.meta[nodes.PLAIN_FORM] = nodes.PlainForm(lambda *inputs: compute(modulation.reference, *inputs), site)
    return fused


def _fuse_gated_addition(context: Context, total: Node, found: Addition) -> None:
    axes, dtype = sample_axes(total, [found.gate]), nodes.dtype(total)
    assert axes is not None
    spec = modulation.Spec(norm.Formula(), axes, dtype, dtype, True)
    site = context.site("dropout-add", " + ".join(found.parts), total)
    arguments = found.branch, found.take_bias(), found.gate, found.stream
    fused = _call(context, total, lambda run, *inputs: run(*inputs, None, None, spec)[1], arguments, value(total), site)
    fused.meta[nodes.SAVES] = [found.branch, found.gate]
    context.replace_fused(total, fused)


def _read_norm(x: Node, region: list[Node], fit: norm_formula.Fit) -> _Norm | None:
    """Also one that has only a weight, which can share a kernel with the gate before it."""
    if found := read_modulation(x, region[-1]):
        formula = fit.formula._replace(weight_offset=found.offset)
        own = fit.weight, fit.bias
        return _Norm([*region, *found.region], formula, found.scale, found.shift, *own, found.widens_scale, True)
    if fit.weight is None:
        return None
    scale, offset = split_offset(fit.weight)
    return _Norm(region, fit.formula._replace(weight_offset=offset), scale, fit.bias)


def _place_together(context: Context, x: Node, addition: Addition, found: _Norm) -> Node | None:
    """Where one op can do both: the sum can wait for the vectors, but only until its first other use."""
    result = found.region[-1]
    widest = abi.WIDEST_MODULATION if addition.gate is None else abi.WIDEST_GATED_NORM
    if not _has_fast_kernel(x, nodes.dtype(addition.branch), nodes.needed_dtype(result), widest=widest):
        return None
    if sample_axes(x, [addition.gate, *found.vectors]) is None:
        return None
    if x in nodes.reachable(filter(None, found.vectors), lambda node: node.all_input_nodes):
        return None
    position = min([result, *(user for user in x.users if user not in found.region)])
    return position if context.hoist(found.vectors, position) else None


def _fuse_norm(context: Context, x: Node, addition: Addition | None, found: _Norm, position: Node) -> None:
    result, offset = found.region[-1], found.formula.weight_offset
    outside = [user for user in x.users if user not in found.region]
    # Without an add, the op hands `x` on to the later residual adds, and so receives their gradient too.
    later_adds = [] if addition else [user for user in outside if user > result and _feeds_an_addition(user)]
    folds = found.weight is not None or found.bias is not None
    axes = sample_axes(x, [addition.gate if addition else None, *found.vectors])
    assert axes is not None
    formula = found.formula._replace(weight_offset=0.0) if folds else found.formula
    dtype, returns_sum = nodes.needed_dtype(result), bool(outside if addition else later_adds)
    spec = modulation.Spec(formula, axes, nodes.dtype(x), dtype, returns_sum)
    widens_scale = found.widens_scale

    def compute(run: Callable[..., Any], *inputs: Any) -> Any:
        *summed, scale, shift, weight, bias = inputs
        if widens_scale:
            scale = scale.to(working_dtype(scale.dtype))
        if folds:
            scale, shift = modulation.fold_affine(weight, bias, scale, offset, shift)
        return run(*summed, scale, shift, spec)

    name = "LayerNorm" if formula.kind == norm.LAYER_NORM else "RMSNorm"
    parts = [*(addition.parts if addition else ()), name, *["modulation"] * found.is_modulated]
    anchor = next(node for node in found.region if op(node).name in formulas.ROW_REDUCTIONS)
    site = context.site("norm", " + ".join(parts), anchor)
    summed = (addition.branch, addition.take_bias(), addition.gate, addition.stream) if addition else (*[None] * 3, x)
    fused = _call(context, position, compute, (*summed, *found.vectors), (value(result).to(dtype), value(x)), site)
    saves_summands = addition is None or addition.gate is not None
    fused.meta[nodes.SAVES] = [*filter(None, summed if saves_summands else ()), found.scale]
    total = context.item(fused, 1) if returns_sum else None
    context.replace_fused(result, context.item(fused, 0))
    if total is not None and addition:
        context.replace_fused(x, total)
    elif total is not None:
        context.redirect(x, total, later_adds)


def _feeds_an_addition(user: Node) -> bool:
    end = nodes.only_user(user) if nodes.is_cast(user) else user
    return op(end).name in ("add", "addcmul")


def fuse_adaptive_norm(context: Context, x: Node, region: list[Node], fit: norm_formula.Fit) -> bool:
    """For a norm of `x` that `fit` describes. False if it is left to the plain norm's kernels.

    It may fuse only the gated residual before the norm, which then has a new input and must be read again.
    """
    found, gated = _read_norm(x, region, fit), read_gated_addition(x)
    addition = gated or (read_plain_addition(x) if found and found.is_modulated else None)
    if found and addition and (position := _place_together(context, x, addition, found)):
        _fuse_norm(context, x, addition, found, position)
    elif gated and _has_fast_kernel(x, nodes.dtype(gated.branch)):
        _fuse_gated_addition(context, x, gated)
    elif found and found.is_modulated and _has_fast_kernel(x, nodes.needed_dtype(found.region[-1])):
        _fuse_norm(context, x, None, found, found.region[-1])
    else:
        return False
    return True


def fuse_gated_residuals(context: Context) -> None:
    """Those that no norm follows."""
    for addition in context.each("add", "addcmul"):
        cast = nodes.only_user(addition)
        for total in (cast, addition) if cast and nodes.is_cast(cast) else (addition,):
            if (found := read_gated_addition(total)) and _has_fast_kernel(total, nodes.dtype(found.branch)):
                _fuse_gated_addition(context, total, found)
                break
