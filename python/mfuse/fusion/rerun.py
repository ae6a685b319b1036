"""Gradients from running a function again under PyTorch's autograd, which can differentiate them once more."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch

Function = Callable[..., Sequence[Tensor]]


def under_autocast(function: Function, device_type: str, dtype: torch.dtype | None) -> Function:
    """With no `dtype`, autocast is off."""

    def run(*inputs: Any) -> Sequence[Tensor]:
        with torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False):
            return function(*inputs)

    return run


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def gradients_by_rerun(
    function: Function, inputs: Sequence[Any], wanted: Sequence[bool], out_grads: Iterable[Tensor | None]
) -> list[Tensor | None]:
    """One for each input. They are differentiable if gradients are on."""
    is_nested = torch.is_grad_enabled()

    def start(x: Tensor) -> Tensor:
        # A view stops the gradient here, though one input may have been computed from another.
        return x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        inputs = [start(each) if is_wanted else each for each, is_wanted in zip(inputs, wanted, strict=True)]
        pairs = zip(function(*inputs), out_grads, strict=True)
    ends = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
    if not ends:
        return [None] * len(inputs)
    starts = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    outs, given = zip(*ends, strict=True)
    with _torch.modes.without_autocast():
        grads = iter(torch.autograd.grad(outs, starts, given, create_graph=is_nested, allow_unused=True))
    return [next(grads) if is_wanted else None for is_wanted in wanted]
