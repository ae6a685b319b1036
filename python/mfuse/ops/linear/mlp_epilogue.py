"""The two GEMMs of an MLP whose results have its hidden width, with the activation in their epilogues, on Hopper."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation, backend, by_size, kernels, launch, limits
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse._runtime.launch import launcher
from mfuse.ops._layout import aligned_rows, strided_rows
from mfuse.ops.activation import GATE_SECOND, UNPACKED, halves

IN_EPILOGUE = Choice("cuda", note="in the GEMMs' epilogues")

_FORWARD = kernels.MlpForward(Label("mlp_mm", "mlp"), aligned=True)
_BACKWARD = kernels.MlpBackward(Label("mlp_mm", "mlp"), aligned=True)


class Lora(NamedTuple):
    """A product that goes into a GEMM's accumulator."""

    low_rank: Tensor  # its left side: with two weights, the columns for each in turn
    adapters: Sequence[Tensor]  # one for each weight, and laid out as that is given, though with any strides


def can_run(device: torch.device, dtype: torch.dtype, widths: Sequence[int]) -> bool:
    """`widths` are those of the input, the hidden values and the output."""
    fits = all(width > 0 and width % limits.GEMM_WIDTH_MULTIPLE == 0 for width in widths)
    return fits and dtype in limits.MLP_EPILOGUE_DTYPES and backend.has_hopper_kernels(device)


@_torch.dynamo.mark_constant
def _tiles_per_wave() -> int:
    sms = torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else limits.HOPPER_SMS
    return int(sms) // limits.GEMM_SMS_PER_TILE


def is_faster(rows: int, depth: int, width: int) -> bool:
    """Whether the epilogues save more than the last wave wastes. benchmarks/kernels/mlp.py --shapes checks this."""
    tile, per_wave = limits.GEMM_TILE, _tiles_per_wave()
    tiles = -(-rows // tile) * -(-width // tile)
    room = -(-tiles // per_wave) * per_wave * tile**2
    elements = rows * width
    return (
        elements >= limits.MLP_EPILOGUE_MIN_ELEMENTS
        and elements * (depth + limits.MLP_EPILOGUE_SAVED_DEPTH) >= room * depth
    )


def is_transposed(weight: Tensor) -> bool:
    return weight.stride(0) == 1


def _stored(weight: Tensor | None, transposed: bool) -> Tensor | None:
    return None if weight is None else aligned_rows(weight.t() if transposed else weight)


def _workspace(hidden: Tensor, sums_biases: bool) -> Tensor | None:
    if isinstance(hidden, _torch.fake.FakeTensor):
        return None
    return by_size.workspace(hidden, launch.workspace_bytes, "mlp", *hidden.shape, sums_biases)


def _gate_and_up(weights: Sequence[Tensor], packing: int) -> Sequence[Any]:
    parts = weights if len(weights) == 2 or packing == UNPACKED else weights[0].tensor_split(2)
    return (parts[0], None) if packing == UNPACKED else parts[::-1] if packing == GATE_SECOND else parts


def adapted_forward(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    up_bias: Tensor | None,
    code: int,
    packing: int,
    for_backward: bool,
    lora: Lora | None,
) -> tuple[Tensor, Tensor | None]:
    (rows, depth), columns = x.shape, sum(weight.shape[0] for weight in weights)
    gate, up = _gate_and_up(weights, packing)
    adapter, up_adapter = (None, None) if lora is None else _gate_and_up(lora.adapters, packing)
    rank = 0 if adapter is None else adapter.shape[1]
    hidden, act_grad = x.new_empty((rows, gate.shape[0])), x.new_empty((rows, columns)) if for_backward else None
    transposed, flops = is_transposed(gate), 2 * rows * (depth + rank) * columns
    is_recomputed = this_thread.recorder is None and annotation.in_backward()
    gate_part, up_part = (None, None) if act_grad is None else halves(act_grad, None, packing)
    _FORWARD(
        hidden,
        x=aligned_rows(x),
        weight=_stored(gate, transposed),
        bias=strided_rows(bias),
        up_weight=_stored(up, transposed),
        up_bias=strided_rows(up_bias),
        hidden=hidden,
        slope=gate_part,
        up_slope=up_part,
        workspace=_workspace(hidden, False),
        depth=depth,
        transposed=transposed,
        activation=code,
        low_rank=None if lora is None else aligned_rows(lora.low_rank),
        adapter=_stored(adapter, transposed),
        up_adapter=_stored(up_adapter, transposed),
        rank=rank,
        up_start=rank * (len(weights) - 1),
        flops=(flops, 0 if is_recomputed else flops),
    )
    return hidden, act_grad


@launcher(
    "(Tensor x, Tensor[] weights, Tensor? bias, Tensor? up_bias, int code, int packing, bool for_backward)"
    " -> (Tensor, Tensor?)"
)
def mlp_forward(
    x: Tensor,
    weights: list[Tensor],
    bias: Tensor | None,
    up_bias: Tensor | None,
    code: int,
    packing: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor | None]:
    return adapted_forward(x, weights, bias, up_bias, code, packing, for_backward, None)


def _backward(
    out_grad: Tensor,
    weight: Tensor,
    act_grad: Tensor,
    packing: int,
    bias_dtypes: Sequence[torch.dtype | None],
    lora: Lora | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (depth, width), grads, transposed = weight.shape, act_grad.new_empty(act_grad.shape), not is_transposed(weight)
    bias_grad, up_bias_grad = (act_grad.new_empty(width, dtype=dtype) if dtype else None for dtype in bias_dtypes)
    rank = 0 if lora is None else lora.low_rank.shape[1]
    (grad, up_grad), flops = halves(grads, None, packing), 2 * out_grad.shape[0] * (depth + rank) * width
    gate_part, up_part = halves(aligned_rows(act_grad), None, packing)
    _BACKWARD(
        grad,
        out_grad=aligned_rows(out_grad),
        down_weight=_stored(weight.t(), transposed),
        slope=gate_part,
        up_slope=up_part,
        grad=grad,
        bias_grad=bias_grad,
        up_grad=up_grad,
        up_bias_grad=up_bias_grad,
        workspace=_workspace(grad, any(bias_dtypes)),
        depth=depth,
        transposed=transposed,
        low_rank=None if lora is None else aligned_rows(lora.low_rank),
        adapter=None if lora is None else _stored(lora.adapters[0].t(), transposed),
        rank=rank,
        flops=(flops, flops),
    )
    return grads, bias_grad, up_bias_grad


def adapted_backward(out_grad: Tensor, weight: Tensor, act_grad: Tensor, packing: int, lora: Lora) -> Tensor:
    return _backward(out_grad, weight, act_grad, packing, (None, None), lora)[0]


@launcher(
    "(Tensor out_grad, Tensor weight, Tensor act_grad, int packing, ScalarType? bias_dtype, ScalarType? up_bias_dtype)"
    " -> (Tensor, Tensor?, Tensor?)"
)
def mlp_backward(
    out_grad: Tensor,
    weight: Tensor,
    act_grad: Tensor,
    packing: int,
    bias_dtype: torch.dtype | None,
    up_bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return _backward(out_grad, weight, act_grad, packing, (bias_dtype, up_bias_dtype), None)
