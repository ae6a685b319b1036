"""What the autograd functions share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from mfuse import _torch

Backward = TypeVar("Backward", bound=Callable[..., Any])
_BATCHED = "mfuse's kernels take one gradient at a time, so is_grads_batched and vectorize need mfuse.unfuse(model)"


def first_order(backward: Backward) -> Backward:
    """Refuses `create_graph=True`. PyTorch's `once_differentiable` would let a gradient penalty lose its gradient."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "mfuse's kernels have no second derivative, so create_graph=True needs mfuse.unfuse(model)"
            )
        # Tensor parallelism hands on gradients that are still being summed, and have no address yet.
        ready = [arg.wait() if _torch.dtensor.is_in_flight(arg) else arg for arg in args]
        if torch.compiler.is_compiling():
            return backward(*ready)
        try:
            return backward(*ready)
        except RuntimeError as error:
            if any(isinstance(arg, torch.Tensor) and _torch.autograd.is_batched_gradient(arg) for arg in args):
                raise RuntimeError(_BATCHED) from error
            raise

    return cast(Backward, checked)
