"""The two GEMMs of an MLP whose results have its hidden width, with the activation in their epilogues, on Hopper."""

from collections.abc import Sequence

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
    (rows, depth), columns = x.shape, sum(weight.shape[0] for weight in weights)
    parts = weights if len(weights) == 2 or packing == UNPACKED else weights[0].tensor_split(2)
    gate, up = (parts[0], None) if packing == UNPACKED else parts[::-1] if packing == GATE_SECOND else parts
    hidden, act_grad = x.new_empty((rows, gate.shape[0])), x.new_empty((rows, columns)) if for_backward else None
    transposed, flops = is_transposed(gate), 2 * rows * depth * columns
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
        flops=(flops, 0 if is_recomputed else flops),
    )
    return hidden, act_grad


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
    (depth, width), grads, transposed = weight.shape, act_grad.new_empty(act_grad.shape), not is_transposed(weight)
    bias_grad, up_bias_grad = (act_grad.new_empty(width, dtype=d) if d else None for d in (bias_dtype, up_bias_dtype))
    (grad, up_grad), flops = halves(grads, None, packing), 2 * out_grad.shape[0] * depth * width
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
        workspace=_workspace(grad, bool(bias_dtype or up_bias_dtype)),
        depth=depth,
        transposed=transposed,
        flops=(flops, flops),
    )
    return grads, bias_grad, up_bias_grad
