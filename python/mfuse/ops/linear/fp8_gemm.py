"""GEMMs of FP8 operands: a cuBLASLt plan, which a tape replays as a launch, or else PyTorch's own."""

from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, annotation, kernels
from mfuse._runtime.context import this_thread
from mfuse.ops._layout import as_dtype, without_autocast
from mfuse.ops.linear import cublaslt
from mfuse.ops.linear.fp8_cast import E4M3, Quantized

_LEAST_CAPABILITY = 8, 9


def lack(device: torch.device) -> str | None:
    """Why FP8 cannot be used on the device, if it cannot. A CPU emulates it."""
    if device.type in ("cpu", "meta"):
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA GPU, and the model is on {device}"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= _LEAST_CAPABILITY:
        return None
    name = torch.cuda.get_device_name(device)
    return f"it needs a GPU of compute capability 8.9 or later (Ada, Hopper), and {name} has {major}.{minor}"


class _PlannedGemm(kernels.CublasltGemm):
    """A tape keeps the kernel of each launch alive, and so the plan that its arguments point to."""

    def __init__(self, plan: cublaslt.Plan) -> None:
        super().__init__(annotation.Label("fp8_mm"), aligned=True)
        self.plan = plan


def _launch(
    plan: cublaslt.Plan, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, *scales: Tensor, accumulate: bool
) -> None:
    if this_thread.recorder is not None and this_thread.recorder.times_gemms and plan.is_untimed:
        with _torch.modes.without_dispatch_modes():
            plan.choose_fastest(a, b, bias, torch.empty_like(out) if accumulate else out, *scales)
    flops = 2 * out.numel() * a.shape[1]
    is_recomputed = a.dtype == b.dtype == E4M3 and this_thread.recorder is None and annotation.in_backward()
    _PlannedGemm(plan)(
        out,
        plan=plan.handle,
        a=a,
        b=b,
        bias=bias,
        out=out,
        workspace=out.new_empty((1, plan.workspace_bytes), dtype=torch.uint8) if plan.workspace_bytes else None,
        algorithm=plan.chosen,
        accumulate=accumulate,
        alpha=1.0,
        a_scale=scales[0],
        b_scale=scales[1],
        moved_bytes=annotation.bytes_of((a, b, out)),
        flops=(flops, 0 if is_recomputed else flops),
    )


def _in_pytorch(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, *scales: Tensor) -> Tensor:
    if a.is_cuda:
        is_fast = cublaslt.accumulates_fast(a.dtype, b.dtype)
        out: Tensor = _torch.aten.scaled_mm(a, b, *scales, bias=bias, out_dtype=dtype, use_fast_accum=is_fast)
        return out
    with without_autocast(a):
        out = (a.float() @ b.float()) * (scales[0] * scales[1])
    return as_dtype(out if bias is None else out + bias, dtype)


def gemm(
    left: Quantized, right: Quantized, dtype: torch.dtype, bias: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    """`left @ right + bias + total` in `dtype`, which the last two have. `total` is dense, and may be overwritten."""
    if bias is not None and dtype == torch.float32:  # cuBLASLt would take only a bias in bf16
        return gemm(left, right, dtype, None, total) + bias
    assert left.rows is not None
    assert right.columns is not None
    a, b, scales = left.rows, right.columns.t(), (left.scale, right.scale)
    if bias is not None and (bias.stride(0) != 1 or bias.data_ptr() % abi.CUBLASLT_ALIGNMENT):
        bias = bias.clone(memory_format=torch.contiguous_format)
    plan = None
    # A dispatch mode, such as selective checkpointing, is owed the op.
    if this_thread.recorder is not None or not _torch.modes.dispatch_depth():
        given: list[Any] = [
            t if t is None else cublaslt.Matrix(tuple(t.shape), t.stride(), t.dtype) for t in (a, b, bias)
        ]
        result = cublaslt.Matrix((a.shape[0], b.shape[1]), (b.shape[1], 1), dtype)
        plan = cublaslt.plan_for(a.device, given[0], given[1], given[2], result)
    if plan is None:
        out = _in_pytorch(a, b, bias, dtype, *scales)
        return out if total is None else total + out
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype) if total is None else total
    _launch(plan, a, b, bias, out, *scales, accumulate=total is not None)
    return out
