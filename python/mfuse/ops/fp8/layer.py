"""The steps of one FP8 linear layer, of which the autograd functions are made."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse.ops._autograd import edge_of, with_edge, zeros_without_memory
from mfuse.ops._layout import as_dtype, even_rows
from mfuse.ops.linear import fp8_cast
from mfuse.ops.linear.fp8_cast import E4M3, E5M2, Layouts, Quantized
from mfuse.ops.linear.fp8_gemm import gemm


class Input(NamedTuple):
    """What a backward pass in PyTorch's ops must know of an input, whose values may not have been saved."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    edge: Tensor | None

    @staticmethod
    def of(x: Tensor | None) -> "Input | None":
        return None if x is None else Input(x.shape, x.dtype, x.device, edge_of(x))

    def restored(self, values: Tensor | None) -> Tensor:
        """Without `values`, no gradient that is wanted depends on them."""
        if values is None:
            return with_edge(zeros_without_memory(self.shape, self.dtype, self.device).detach(), self.edge)
        return with_edge(values.reshape(self.shape).to(self.dtype), self.edge)


class Layer(NamedTuple):
    """`linear(x, cat(weights), bias)`. Its saved tensors are those that `forward` gives."""

    dtype: torch.dtype
    heights: list[int]
    is_column_major: bool
    input_learns: bool
    weight_grad_dtype: torch.dtype | None
    bias_grad_dtype: torch.dtype | None

    @staticmethod
    def of(
        dtype: torch.dtype,
        weights: Sequence[Tensor],
        input_learns: bool,
        weights_learn: bool,
        bias_grad_dtype: torch.dtype | None,
    ) -> "Layer":
        heights, weight_grad_dtype = [len(each) for each in weights], weights[0].dtype if weights_learn else None
        is_column_major = fp8_cast.is_column_major(weights)
        return Layer(dtype, heights, is_column_major, input_learns, weight_grad_dtype, bias_grad_dtype)

    @property
    def grad_layouts(self) -> Layouts:
        return Layouts(self.input_learns, self.weight_grad_dtype is not None)

    def cast_input(self, x: Tensor) -> Quantized:
        layouts = Layouts(True, self.weight_grad_dtype is not None)
        return fp8_cast.cast(as_dtype(even_rows(x), self.dtype), E4M3, layouts)[0]

    def cast_grad(self, grad: Tensor) -> tuple[Quantized, Tensor | None]:
        """Also gives the bias's gradient."""
        return fp8_cast.cast(grad, E5M2, self.grad_layouts, self.bias_grad_dtype)

    def forward(
        self, x: Quantized, weights: Sequence[Tensor], bias: Tensor | None, total: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The result plus `total`, and what to save of the weights: where PyTorch would save a copy, so do we."""
        saves_a_copy = self.input_learns and weights[0].dtype != self.dtype
        weight = fp8_cast.cast_weights(weights, Layouts(True, saves_a_copy))
        kept = weights if weight.columns is None else [weight.columns]
        out = gemm(x, weight.t(), self.dtype, as_dtype(bias, self.dtype), total)
        return out, [weight.scale, *kept] if self.input_learns else []

    def input_grad(self, grad: Quantized, saved: Sequence[Tensor], total: Tensor | None = None) -> Tensor:
        scale, *weights = saved
        if weights[0].dtype == E4M3:
            return gemm(grad, Quantized(None, weights[0], scale), self.dtype, total=total)
        return gemm(grad, fp8_cast.cast_weights(weights, Layouts(False, True), scale), self.dtype, total=total)

    def weight_grads(self, grad: Quantized, x: Quantized) -> Sequence[Tensor | None]:
        """Laid out as the weights are."""
        if (dtype := self.weight_grad_dtype) is None:
            return [None] * len(self.heights)
        stacked = gemm(x.t(), grad, dtype).t() if self.is_column_major else gemm(grad.t(), x, dtype)
        return [stacked] if len(self.heights) == 1 else stacked.split_with_sizes(self.heights)

    def weight_values(self, saved: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if not saved:
            return [None] * len(self.heights)
        scale, *weights = saved
        if weights[0].dtype != E4M3:
            return weights
        return fp8_cast.from_columns(weights[0], scale, sum(self.heights)).split_with_sizes(self.heights)


def input_values(columns: Tensor | None, scale: Tensor, shape: torch.Size) -> Tensor | None:
    return None if columns is None else fp8_cast.from_columns(columns, scale, shape[:-1].numel())


def restored(inputs: Sequence[Input | None], values: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else each.restored(own) for each, own in zip(inputs, values, strict=True)]
