"""The frozen layers under LoRA adapters (ops/lora.py), whose FP8 GEMMs add onto the adapters' results.

A weight is cast anew in each pass. Kept, its two layouts would take as much memory again, and could go stale.
"""

from collections.abc import Sequence

from torch import Tensor

from mfuse.ops.fp8.layer import Layer
from mfuse.ops.fp8.projection import project
from mfuse.ops.linear import fp8_cast
from mfuse.ops.linear.fp8_cast import E4M3, Layouts


def _layer(weight: Tensor, input_learns: bool) -> Layer:
    return Layer.of(weight.dtype, [weight], input_learns, False, None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Differentiable."""
    return project(x, x.dtype, (len(weight),), 1, weight, *([] if bias is None else [bias]))[0]


class Forward:
    """For the layers that share one input, and its dtype."""

    def __init__(self, rows: Tensor, input_learns: bool) -> None:
        self._x, self._input_learns = fp8_cast.cast(rows, E4M3, Layouts(True, False))[0], input_learns
        self.scales: list[Tensor] = []  # of the weights, for the backward pass

    def add_to(self, total: Tensor, weight: Tensor) -> Tensor:
        out, saved = _layer(weight, self._input_learns).forward(self._x, [weight], None, total)
        self.scales += saved[:1]
        return out


def add_input_grad(total: Tensor, out_grads: Sequence[Tensor], saved: Sequence[Tensor]) -> Tensor:
    """`saved` are the weights, and then their scales."""
    for grad, weight, scale in zip(out_grads, saved[: len(out_grads)], saved[len(out_grads) :], strict=True):
        layer = _layer(weight, True)
        total = layer.input_grad(layer.cast_grad(grad)[0], [scale, weight], total)
    return total
