"""The layer's two passes on Hopper: six grouped GEMMs, and a sum over each token's rows in each direction."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from mfuse._runtime import limits
from mfuse.ops._layout import as_dtype
from mfuse.ops.activation import CODES
from mfuse.ops.experts.activation import BOUND_HAS_GRADIENT, Activation
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing, routing_weights_grad
from mfuse.ops.linear import grouped_sm90 as gemms

_PACKINGS = {None: gemms.UNPACKED, "halves": gemms.HALVES, "interleaved": gemms.INTERLEAVED}
AFTER_THE_ACTIVATION = ("routing_weights", "down_weight", "down_bias")


def _first_weights(given: Operands, dtype: torch.dtype) -> list[Tensor]:
    return [as_dtype(weight, dtype) for weight in (given.weight, given.up_weight) if weight is not None]


def _numbers(activation: Activation) -> list[float]:
    limit = math.inf if activation.limit is None else activation.limit
    return [float(activation.alpha), float(limit), float(activation.up_offset)]


def up(spec: Spec, routing: Routing, given: Operands, *, for_backward: bool) -> tuple[Tensor, list[Tensor]]:
    """The hidden values, and the pre-activations."""
    dtype, activation, ends = spec.dtype, spec.activation, routing.ends
    return gemms.experts_up(
        as_dtype(given.x, dtype),
        routing.tokens,
        ends,
        _first_weights(given, dtype),
        as_dtype(given.bias, dtype),
        as_dtype(given.up_bias, dtype),
        CODES[activation.name],
        _PACKINGS[activation.packing],
        _numbers(activation),
        for_backward,
    )


def _down_rows(spec: Spec, routing: Routing, given: Operands, hidden: Tensor) -> Tensor:
    weight, bias = as_dtype(given.down_weight, spec.dtype), as_dtype(given.down_bias, spec.dtype)
    return gemms.experts_linear([hidden], routing.ends, [weight], bias, routing.slots is None, True)


def down(spec: Spec, routing: Routing, given: Operands, hidden: Tensor) -> Tensor:
    return routing.combine(_down_rows(spec, routing, given, hidden), is_weighted=True)


def forward(spec: Spec, routing: Routing, given: Operands, for_backward: bool) -> tuple[Tensor, list[Tensor]]:
    """The result, and the pre-activations."""
    hidden, pre_activations = up(spec, routing, given, for_backward=for_backward)
    outs = _down_rows(spec, routing, given, hidden)
    del hidden
    return routing.combine(outs, is_weighted=True), pre_activations


def gathered_linear(x: Tensor, routing: Routing, weight: Tensor) -> Tensor:
    """Each row's token, times its expert's weight. Only the first GEMM's kernel can gather."""
    rest = None, None, CODES["relu"], gemms.UNPACKED, [1.0, math.inf, 0.0], True
    return gemms.experts_up(x, routing.tokens, routing.ends, [weight], *rest)[1][0]


def activate(spec: Spec, routing: Routing, given: Operands, pre_activations: list[Tensor]) -> Tensor:
    """The hidden values, which the backward pass's GEMM gives as it recomputes them. It multiplies next to nothing."""
    (experts, _, width), first, activation = given.down_weight.shape, pre_activations[0], spec.activation
    depth = limits.GEMM_WIDTH_MULTIPLE
    gating = CODES[activation.name], _PACKINGS[activation.packing], BOUND_HAS_GRADIENT, _numbers(activation)
    zeros, weight = first.new_zeros(len(first), depth), first.new_zeros(experts, depth, width)
    wanted = [False, True, False]
    hidden = gemms.experts_hidden_grad(zeros, None, routing.ends, None, weight, pre_activations, *gating, wanted)[1]
    assert hidden is not None
    return hidden


def down_backward(
    spec: Spec, routing: Routing, given: Operands, saved: Sequence[Tensor], out_grad: Tensor, wanted: Collection[str]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The pre-activations' gradients, if any is wanted that depends on them, and the gradients that end here."""
    (ends, slots, tokens, row_weights), activation, grads = routing, spec.activation, {}
    if "down_bias" in wanted:
        grads["down_bias"] = gemms.expert_sums(out_grad, tokens, ends, row_weights)
    if len(grads) == len(wanted):
        return [], grads
    goes_on = any(name not in AFTER_THE_ACTIVATION for name in wanted)
    pre_grads, weighted_hidden, partials = gemms.experts_hidden_grad(
        out_grad,
        tokens,
        ends,
        row_weights,
        as_dtype(given.down_weight, spec.dtype),
        list(saved),
        CODES[activation.name],
        _PACKINGS[activation.packing],
        BOUND_HAS_GRADIENT,
        _numbers(activation),
        [goes_on, "down_weight" in wanted, "routing_weights" in wanted],
    )
    if partials is not None and slots is not None and given.routing_weights is not None:
        bias, dtype = as_dtype(given.down_bias, spec.dtype), given.routing_weights.dtype
        grads["routing_weights"] = routing_weights_grad(partials, ends, slots, out_grad, bias, dtype)
    if weighted_hidden is not None:
        # The gathered operand is `out_grad` here, so the kernel's result is the transpose.
        transposed = not gemms.is_transposed(given.down_weight)
        grads["down_weight"] = gemms.experts_weight_grad(out_grad, tokens, ends, weighted_hidden, transposed).mT
    return pre_grads, grads


def up_backward(
    spec: Spec, routing: Routing, given: Operands, pre_grads: list[Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    grads = {}
    if "x" in wanted:  # first, so that its rows are freed before the weights' gradients are allocated
        weights = [weight.mT for weight in _first_weights(given, spec.dtype)]
        rows = gemms.experts_linear(pre_grads, routing.ends, weights, None, routing.slots is None, False)
        grads["x"] = routing.combine(rows, is_weighted=False)
        del weights, rows
    x = as_dtype(given.x, spec.dtype) if "weight" in wanted or "up_weight" in wanted else given.x
    for prefix, weight, grad in zip(("", "up_"), (given.weight, given.up_weight), pre_grads, strict=False):
        if prefix + "weight" in wanted and weight is not None:
            transposed = gemms.is_transposed(weight)
            grads[prefix + "weight"] = gemms.experts_weight_grad(x, routing.tokens, routing.ends, grad, transposed)
        if prefix + "bias" in wanted:
            grads[prefix + "bias"] = gemms.expert_sums(grad, None, routing.ends, None)
    return grads


def backward(
    spec: Spec, routing: Routing, given: Operands, saved: Sequence[Tensor], out_grad: Tensor, wanted: Collection[str]
) -> dict[str, Tensor]:
    pre_grads, grads = down_backward(spec, routing, given, saved, out_grad, wanted)
    return grads | up_backward(spec, routing, given, pre_grads, wanted)
