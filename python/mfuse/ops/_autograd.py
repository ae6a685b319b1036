"""What the autograd functions share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Backward = TypeVar("Backward", bound=Callable[..., Any])


def first_order(backward: Backward) -> Backward:
    """Refuses `create_graph=True`. PyTorch's `once_differentiable` would let a gradient penalty lose its gradient."""

    @functools.wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "mfuse's kernels have no second derivative, so create_graph=True needs mfuse.unfuse(model)"
            )
        return backward(*args)

    return cast(Backward, checked)
