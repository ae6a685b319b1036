"""Every GEMM that the fused ops compute. A new number format or a new kind of GEMM is added here, and nowhere else.

| Way | Used for | Runs in |
|---|---|---|
| `gemm`, `weight_grad`, `add_gemm` and their kin | projections, MLPs and LoRA | ATen, where a tape records it |
| `linear` | a layer with nothing to fuse | ATen, under PyTorch's autograd |
| `gemm_into` | the loss's chunks, which no tape holds | a cuBLASLt plan if it is large, else ATen |
| mlp_epilogue.py, lm_head_epilogue.py | GEMMs that also do an activation or a softmax | our kernels, on Hopper |
| fp8_gemm.py, fp8_cast.py | `precision="fp8"` (ops/fp8) | a cuBLASLt plan, after our casts |
| grouped_sm90.py | experts | our kernels, on Hopper |
| grouped.py | experts anywhere else | ATen's grouped GEMM, or a loop |

A replay turns the ATen calls on its tape into launches of the same plans (cublaslt.py). Operands are matrices of one
dtype, and the caller has turned autocast off. The references and the second derivatives stay in plain PyTorch, so that
they are independent of this package.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import by_size
from mfuse._runtime.context import this_thread
from mfuse.ops.linear import cublaslt

_MOST_ELEMENTS = 2**31  # of an operand. With more, and an odd number of rows, cuBLAS has lost one in its sum


def gemm(a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """`a @ b + addend`."""
    return torch.mm(a, b) if addend is None else torch.addmm(addend, a, b)


def gemm_as(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b`, straight from the accumulator into fp32 if `dtype` asks for it."""
    if dtype == torch.float32 and a.dtype != dtype:
        return torch.mm(a, b, out_dtype=dtype)
    return torch.mm(a, b)


def _is_huge(*element_counts: int) -> bool:
    return max(element_counts) > _MOST_ELEMENTS


def weight_grad(out_grad: Tensor, x: Tensor, dtype: torch.dtype, transposed: bool = False) -> Tensor:
    """A linear layer's, laid out as its weight is: column-major if that is `transposed`."""
    if dtype == torch.float32 != x.dtype and by_size.branch(_is_huge, out_grad.numel(), x.numel()) and len(x) > 1:
        halves = zip(out_grad.chunk(2), x.chunk(2), strict=True)
        return torch.add(*(weight_grad(*each, dtype, transposed) for each in halves))
    return gemm_as(x.t(), out_grad, dtype).t() if transposed else gemm_as(out_grad.t(), x, dtype)


def _may_write_in_place() -> bool:
    """Selective checkpointing may be keeping a GEMM's result."""
    return not _torch.modes.dispatch_depth() or this_thread.recorder is not None


def add_gemm(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total + a @ b`, in the memory of `total` where that is safe."""
    return torch.addmm(total, a, b, out=total) if _may_write_in_place() else torch.addmm(total, a, b)


def gemms_side_by_side(lefts: Sequence[Tensor], rights: Sequence[Tensor], alpha: float) -> Tensor:
    """`alpha * cat([a @ b, ...], 1)`. Each GEMM scales its result and writes it to its place."""
    widths = [b.shape[1] for b in rights]
    joined = lefts[0].new_empty((len(lefts[0]), sum(widths)))
    triples = zip(joined.split_with_sizes(widths, 1), lefts, rights, strict=True)
    if not _may_write_in_place():
        return torch.cat([torch.addmm(part, a, b, beta=0, alpha=alpha) for part, a, b in triples], 1)
    for part, a, b in triples:
        torch.addmm(part, a, b, beta=0, alpha=alpha, out=part)
    return joined


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Differentiable, in the dtype of `x`, which may have any leading axes."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def gemm_into(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, *, accumulate: bool = False) -> None:
    """`out = a @ b + bias`, or `out += a @ b`. `out` may be fp32 where the rest is not."""
    if out.is_cuda and out.get_device() != _torch.cuda.current_device():
        with torch.cuda.device(out.device):
            gemm_into(out, a, b, bias, accumulate=accumulate)
        return
    # A dispatch mode, such as a FLOP counter, is owed the op.
    plan = None if _torch.modes.dispatch_depth() else cublaslt.plan_for_large(a, b, bias, out)
    if plan is None:
        options: dict[str, Any] = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
        if (addend := out if accumulate else bias) is None:
            torch.mm(a, b, out=out, **options)
        elif options and _torch.modes.dispatch_depth():  # PyTorch's FLOP counter fails on this form of addmm
            torch.add(addend, torch.mm(a, b, **options), out=out)
        else:
            torch.addmm(addend, a, b, out=out, **options)
        return
    plan.calls += not accumulate
    if plan.calls > 2 and not accumulate:  # a shape that does not come again is not worth timing
        plan.choose_fastest(a, b, bias, out)
    plan.launch(a, b, bias, out, accumulate=accumulate)
