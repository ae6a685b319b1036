"""`scale * x / sqrt(sum(x ** 2) + L2_EPSILON)`, over the last axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

L2_EPSILON = 1e-6  # as in fla and transformers


def plain_l2_norm(x: Tensor, scale: float) -> Tensor:
    return x * ((x.square().sum(-1, keepdim=True) + L2_EPSILON).rsqrt() * scale)


class _L2Norm(torch.autograd.Function):
    """Saves its result, which the rule keeps anyway, where autograd would keep `x` too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: float) -> Tensor:
        factor = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + L2_EPSILON).rsqrt() * scale
        out: Tensor = x * factor
        ctx.save_for_backward(out, factor)
        ctx.inverse_square = scale**-2 if scale else 0.0
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, None]:
        out, factor = ctx.saved_tensors
        along = (out * out_grad).sum(-1, keepdim=True)
        return out_grad.addcmul(out, along, value=-ctx.inverse_square).mul_(factor), None


fast_l2_norm: Callable[[Tensor, float], Tensor] = _L2Norm.apply  # only for first derivatives, in reverse mode
