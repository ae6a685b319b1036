"""A known activation that the model has written as an autograd function, whose backward pass it may yet change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mfuse.ops._autograd import fast_apply, gradients_by_rerun
from mfuse.ops._split_backward import splittable

Function = Callable[[Tensor], Tensor]


class OwnActivation(str):
    """The known activation's name. While it `is_stale`, only `as_written` has the right gradient."""

    known: Function
    as_written: Function
    is_stale: Callable[[], bool]

    def __call__(self, x: Tensor) -> Tensor:
        return _apply(x, self)  # type: ignore[no-any-return]


def is_stale(name: str) -> bool:
    return type(name) is OwnActivation and name.is_stale()


@splittable
class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: OwnActivation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return activation.known(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        function = ctx.activation.as_written if ctx.activation.is_stale() else ctx.activation.known
        return gradients_by_rerun(lambda x: [function(x)], ctx.saved_tensors, [True], [grad])[0], None


_apply = fast_apply(_Function)
