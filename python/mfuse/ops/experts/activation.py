"""What lies between an expert's GEMMs, and its derivative. Both compute in at least fp32.

The derivative is written out because torch.compile cannot trace autograd inside a backward pass.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse.ops._layout import working_dtype
from mfuse.ops.activation import FUNCTIONS

PACKINGS = ("halves", "interleaved")

# From the result's gradient and the argument.
_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gelu": lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "quick_gelu": lambda grad, x: torch.ops.aten.silu_backward(grad, 1.702 * x),
    "silu": lambda grad, x: torch.ops.aten.silu_backward(grad, x),
    "relu": lambda grad, x: grad.masked_fill(x <= 0, 0),
    "relu_squared": lambda grad, x: 2 * x.relu() * grad,
}
# Torch 2.14 changed the gradient of `clamp` at its bound from 1 to 0. In bf16, values often hit the bound exactly.
BOUND_HAS_GRADIENT = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14)


class Activation(NamedTuple):
    """Its pre-activations are one tensor for each of the first GEMMs."""

    name: str
    packing: str | None
    limit: float | None
    alpha: float
    up_offset: float

    def forward(self, pre_activations: Sequence[Tensor]) -> Tensor:
        gate, up = self._unpack(pre_activations)
        hidden = self._activate(self._clamp_gate(gate))
        return (hidden if up is None else hidden * self._factor(up)).to(pre_activations[0].dtype)

    def backward(self, grad: Tensor, pre_activations: Sequence[Tensor]) -> list[Tensor]:
        (gate, up), dtype = self._unpack(pre_activations), pre_activations[0].dtype
        clamped = self._clamp_gate(gate)
        argument = clamped if self.alpha == 1 else self.alpha * clamped
        gate_grad = _BACKWARDS[self.name](grad if up is None else grad * self._factor(up), argument)
        gate_grad = self._clamp_backward(gate_grad, gate).to(dtype)
        if up is None:
            return [gate_grad]
        up_grad = self._clamp_backward(grad * self._activate(clamped), up.abs()).to(dtype)
        if self.packing is None:
            return [gate_grad, up_grad]
        return [torch.stack([gate_grad, up_grad], 1 if self.packing == "halves" else 2).flatten(1)]

    def _unpack(self, pre_activations: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        first, *others = [each.to(working_dtype(each.dtype)) for each in pre_activations]
        if self.packing is None:
            return first, others[0] if others else None
        width = first.shape[1] // 2
        return (first[:, :width], first[:, width:]) if self.packing == "halves" else (first[:, ::2], first[:, 1::2])

    def _activate(self, gate: Tensor) -> Tensor:
        return FUNCTIONS[self.name](gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)

    def _clamp_gate(self, gate: Tensor) -> Tensor:
        return gate if self.limit is None else gate.clamp(max=self.limit)

    def _factor(self, up: Tensor) -> Tensor:
        up = up if self.limit is None else up.clamp(-self.limit, self.limit)
        return up + self.up_offset if self.up_offset else up

    def _clamp_backward(self, grad: Tensor, x: Tensor) -> Tensor:
        if self.limit is None:
            return grad
        return grad.where(x <= self.limit if BOUND_HAS_GRADIENT else x < self.limit, 0)
