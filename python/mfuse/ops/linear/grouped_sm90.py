"""The grouped GEMMs of a layer of experts, in our kernels for Hopper. include/mfuse/experts.h defines each.

`ends` is int32, and rows after the last end are neither read nor written. With `tokens`, row r of the first operand is
the one at `tokens[r]`. Weights are [experts, outputs, inputs], and are read where they lie, whichever axis is adjacent.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mfuse._runtime import abi, annotation, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.context import this_thread
from mfuse._runtime.launch import Flops, launcher
from mfuse.ops._layout import aligned_rows

_LABEL = Label("experts_mm", "experts")
_UP = kernels.ExpertsUp(_LABEL, aligned=True)
_LINEAR = kernels.ExpertsLinear(_LABEL, aligned=True)
_HIDDEN_GRAD = kernels.ExpertsHiddenGrad(_LABEL, aligned=True)
_WEIGHT_GRAD = kernels.ExpertsWeightGrad(_LABEL, aligned=True)
_SUMS = kernels.ExpertSums(Label("expert_sums", "experts"), aligned=True)
_CLEAR_PADDING = kernels.ClearPadding(Label("clear_padding", "experts"), aligned=True)

# How the first GEMMs' results hold the gate and `up`: as one tensor each, or as these parts of one.
UNPACKED, HALVES, INTERLEAVED = range(3)


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(1) < weight.stride(2)


def _stored(weight: Tensor | None, transposed: bool) -> Tensor | None:
    return None if weight is None else aligned_rows(weight.mT if transposed else weight)


def _gate_and_up(tensors: Sequence[Tensor | None], packing: int) -> Sequence[Tensor | None]:
    """Splits along axis 1, which has the outputs in a weight, a bias and a result alike."""
    if packing == HALVES and tensors and tensors[0] is not None:
        return tensors[0].tensor_split(2, 1)
    return [*tensors, None, None][:2]


def _gating(activation: int, packing: int, limit_has_gradient: bool, numbers: Sequence[float]) -> Sequence[float]:
    return activation, packing == INTERLEAVED, limit_has_gradient, *numbers


def _workspace(like: Tensor) -> Tensor:
    return like.new_empty(abi.EXPERTS_WORKSPACE, dtype=torch.uint8)


def _flops(rows: int, weights: Sequence[Tensor], is_forward: bool = False) -> Flops:
    """Only the device knows how many rows are other ranks', so all count."""
    flops = 2 * rows * sum(weight.shape[1] * weight.shape[2] for weight in weights)
    is_recomputed = is_forward and this_thread.recorder is None and annotation.in_backward()
    return flops, 0 if is_recomputed else flops


@launcher(
    "(Tensor x, Tensor? tokens, Tensor ends, Tensor[] weights, Tensor? bias, Tensor? up_bias, int activation,"
    " int packing, float[] numbers, bool for_backward) -> (Tensor, Tensor[])"
)
def experts_up(
    x: Tensor,
    tokens: Tensor | None,
    ends: Tensor,
    weights: list[Tensor],
    bias: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
    packing: int,
    numbers: Sequence[float],
    for_backward: bool,
) -> tuple[Tensor, list[Tensor]]:
    """The hidden values, and each weight's pre-activations. `numbers` are the gating's alpha, limit and up_offset."""
    rows, (experts, outputs, depth) = (x if tokens is None else tokens).shape[0], weights[0].shape
    hidden = x.new_empty((rows, outputs if packing == UNPACKED else outputs // 2))
    saved = [x.new_empty((rows, outputs)) for _ in weights] if for_backward else []
    transposed = is_transposed(weights[0])
    weight, up_weight = (_stored(each, transposed) for each in _gate_and_up(weights, packing))
    bias, up_bias = (aligned_rows(each) for each in _gate_and_up([bias, up_bias], packing))
    gate, up = _gate_and_up(saved, packing)
    _UP(
        hidden,
        x=aligned_rows(x),
        weight=weight,
        bias=bias,
        up_weight=up_weight,
        up_bias=up_bias,
        gate=gate,
        up=up,
        hidden=hidden,
        ends=ends,
        tokens=tokens,
        workspace=_workspace(x),
        gating=_gating(activation, packing, False, numbers),
        experts=experts,
        depth=depth,
        transposed=transposed,
        flops=_flops(rows, weights, True),
    )
    return hidden, saved


@launcher("(Tensor[] xs, Tensor ends, Tensor[] weights, Tensor? bias, bool clears_padding, bool is_forward) -> Tensor")
def experts_linear(
    xs: list[Tensor], ends: Tensor, weights: list[Tensor], bias: Tensor | None, clears_padding: bool, is_forward: bool
) -> Tensor:
    """The sum of one or two products `x @ weight[expert].t()`, plus `bias[expert]`."""
    rows, (experts, outputs, depth) = xs[0].shape[0], weights[0].shape
    out, transposed = xs[0].new_empty((rows, outputs)), is_transposed(weights[0])
    _LINEAR(
        out,
        x=aligned_rows(xs[0]),
        weight=_stored(weights[0], transposed),
        second_x=aligned_rows(xs[1]) if len(xs) == 2 else None,
        second_weight=_stored(weights[1], transposed) if len(xs) == 2 else None,
        bias=aligned_rows(bias),
        out=out,
        ends=ends,
        workspace=_workspace(out),
        experts=experts,
        depth=depth,
        transposed=transposed,
        flops=_flops(rows, weights, is_forward),
    )
    if clears_padding:
        _CLEAR_PADDING(out, rows=out, ends=ends, experts=experts, moved_bytes=1)
    return out


@launcher(
    "(Tensor out_grad, Tensor? tokens, Tensor ends, Tensor? row_weights, Tensor down_weight, Tensor[] saved,"
    " int activation, int packing, bool limit_has_gradient, float[] numbers, bool[] wanted)"
    " -> (Tensor[], Tensor?, Tensor?)"
)
def experts_hidden_grad(
    out_grad: Tensor,
    tokens: Tensor | None,
    ends: Tensor,
    row_weights: Tensor | None,
    down_weight: Tensor,
    saved: list[Tensor],
    activation: int,
    packing: int,
    limit_has_gradient: bool,
    numbers: Sequence[float],
    wanted: Sequence[bool],
) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """Each only if `wanted`: the pre-activations' gradients, the weighted hidden values, and the partial sums."""
    rows, (experts, depth, width) = saved[0].shape[0], down_weight.shape
    grads = [each.new_empty(each.shape) for each in saved] if wanted[0] else []
    weighted_hidden = out_grad.new_empty((rows, width)) if wanted[1] else None
    parts = -(-width // abi.EXPERTS_PARTIAL_COLUMNS)
    partials = out_grad.new_empty((parts, rows), dtype=torch.float32) if wanted[2] else None
    gate, up = (aligned_rows(each) for each in _gate_and_up(saved, packing))
    gate_grad, up_grad = _gate_and_up(grads, packing)
    transposed = not is_transposed(down_weight)
    _HIDDEN_GRAD(
        saved[0][:, :width],
        out_grad=aligned_rows(out_grad),
        down_weight=_stored(down_weight.mT, transposed),
        gate=gate,
        up=up,
        gate_grad=gate_grad,
        up_grad=up_grad,
        weighted_hidden=weighted_hidden,
        ends=ends,
        tokens=tokens,
        row_weights=row_weights,
        partials=partials,
        workspace=_workspace(out_grad),
        gating=_gating(activation, packing, limit_has_gradient, numbers),
        experts=experts,
        depth=depth,
        transposed=transposed,
        flops=_flops(rows, [down_weight]),
    )
    return grads, weighted_hidden, partials


@launcher("(Tensor x, Tensor? tokens, Tensor ends, Tensor rows, bool transposed) -> Tensor")
def experts_weight_grad(x: Tensor, tokens: Tensor | None, ends: Tensor, rows: Tensor, transposed: bool) -> Tensor:
    """Each expert's `rows.t() @ x`, column-major if `transposed`."""
    experts, outputs, depth = ends.shape[0], rows.shape[1], x.shape[1]
    strides = (outputs * depth, 1, outputs) if transposed else (outputs * depth, depth, 1)
    grad = rows.new_empty_strided((experts, outputs, depth), strides)
    _WEIGHT_GRAD(
        rows,
        rows=aligned_rows(rows),
        x=aligned_rows(x),
        grad=grad.mT if transposed else grad,
        ends=ends,
        tokens=tokens,
        workspace=_workspace(rows),
        experts=experts,
        depth=depth,
        transposed=transposed,
        flops=_flops(rows.shape[0], [grad]),
    )
    return grad


@launcher("(Tensor x, Tensor? tokens, Tensor ends, Tensor? row_weights) -> Tensor")
def expert_sums(x: Tensor, tokens: Tensor | None, ends: Tensor, row_weights: Tensor | None) -> Tensor:
    """The sum of each expert's rows, each times its weight."""
    sums = x.new_empty((ends.shape[0], x.shape[1]))
    like = x if tokens is None else x[:1].expand(tokens.shape[0], -1)
    _SUMS(like, source=aligned_rows(x), sums=sums, ends=ends, tokens=tokens, row_weights=row_weights, experts=len(sums))
    return sums
