"""Solves each chunk's unit lower triangular system, from either side. Only what is below the diagonal is read.

A step has thousands of these small systems. PyTorch hands them to cuBLAS's `trsmBatched`, which may launch a kernel for
each. Batched matmuls with the inverse take a fixed number of launches.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Solver = Callable[[Tensor], Callable[..., Tensor]]  # of the system: a function of the right side, and of `left`


def plain_solver(system: Tensor) -> Callable[..., Tensor]:
    """For higher derivatives, forward mode and torch.func."""
    return functools.partial(torch.linalg.solve_triangular, system, upper=False, unitriangular=True)


def _inverse(lower: Tensor) -> Tensor:
    """Of `I + lower`, whose size is a power of two. Each round merges pairs of inverted diagonal blocks.

    This is substitution by blocks. A series in powers of `lower` would overflow where keys repeat.
    """
    size, matrices = lower.shape[-1], lower.flatten(0, -3)
    rows = torch.arange(size, device=lower.device)
    rounds = torch.arange(size.bit_length() - 1, device=lower.device)
    first, *later = ((rows[:, None] ^ rows) >> rounds[:, None, None] == 1).to(lower.dtype)  # between the two of a pair
    inverse = torch.eye(size, dtype=lower.dtype, device=lower.device).addcmul(matrices, first, value=-1)
    for between in later:
        inverse = inverse.baddbmm(inverse @ (matrices * between), inverse, alpha=-1)
    return inverse.view(lower.shape)


def _has_coarse_matmuls(x: Tensor) -> bool:
    """Whether the user lets them round their operands, as TF32 does."""
    library: Any = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return x.dtype == torch.float32 and library.matmul.fp32_precision in ("tf32", "bf16")


def _solution(lower: Tensor, inverse: Tensor, right_side: Tensor) -> Tensor:
    """Where keys repeat, the inverse amplifies TF32's rounding. One step of iterative refinement undoes that."""
    solution = inverse @ right_side
    if not _has_coarse_matmuls(lower):
        return solution
    # The residual has to be exact, and no matmul rounds a value that fits bf16.
    solution, leading = solution.bfloat16().float(), lower.bfloat16().float()
    residual = (right_side - solution).sub_(leading @ solution).sub_((lower - leading) @ solution)
    return solution.add_(inverse @ residual)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lower: Tensor, inverse: Tensor, right_side: Tensor) -> Tensor:
        solution = _solution(lower, inverse, right_side)
        ctx.save_for_backward(lower if _has_coarse_matmuls(lower) else None, inverse, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, solution_grad: Tensor) -> tuple[Tensor, None, Tensor]:
        lower, inverse, solution = ctx.saved_tensors
        grad = inverse.mT @ solution_grad if lower is None else _solution(lower.mT, inverse.mT, solution_grad)
        return (grad @ solution.mT).neg_(), None, grad


_solve: Callable[[Tensor, Tensor, Tensor], Tensor] = _Solve.apply


def fast_solver(system: Tensor) -> Callable[..., Tensor]:
    """Only for first derivatives, in reverse mode."""
    lower = system.tril(-1)
    inverse = _inverse(lower.detach())

    def solve(right_side: Tensor, *, left: bool) -> Tensor:
        return _solve(lower, inverse, right_side) if left else _solve(lower.mT, inverse.mT, right_side.mT).mT

    return solve
