"""The 4-bit layers of bitsandbytes, whose public `matmul_4bit` is a linear layer with a frozen, packed weight.

Their values come only from its registered operators. On CUDA these launch through ctypes, which a tape would not see
from inside; but each returns a new tensor and writes nothing else, so a tape can hold it as one call.
"""

import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ARGUMENTS = ("A", "B", "quant_state", "out", "bias")  # of `matmul_4bit`
GEMM_NAMES = ("gemm_4bit",)  # of its operators
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_NESTED_BLOCK = 256
_MOST_ROWS_FOR_ITS_GEMM = 1536  # beyond these, it too dequantises first on every GPU


class Format(NamedTuple):
    """Of a weight. Its tensors are the packed values and their scales, or those and what dequantises the scales."""

    shape: tuple[int, int]
    block: int
    kind: str
    dtype: torch.dtype  # before it was quantised

    def dequantized(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        packed, scales, *nested = tensors
        if nested:
            outer, code, offset = nested
            scales = torch.ops.bitsandbytes.dequantize_blockwise.default(
                scales, outer, code, _NESTED_BLOCK, torch.float32
            )
            scales = scales + offset
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(
            packed, scales, self.block, self.kind, self.shape, dtype
        )
        return weight

    def for_backward(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Only this pass rounds the weight to the dtype that it once had."""
        return self.dequantized(tensors, dtype if self.dtype == torch.float32 else self.dtype).to(dtype)

    def own_gemm(self, tensors: Sequence[Tensor], rows: Tensor, bias: Tensor | None) -> Tensor | None:
        """For few rows, where it may have a kernel that reads the packed values."""
        if len(rows) > _MOST_ROWS_FOR_ITS_GEMM:
            return None
        packed, scales, *nested = tensors
        outer, inner = (nested[0], (scales, *nested[1:])) if nested else (scales, ())
        out: Tensor = torch.ops.bitsandbytes.gemm_4bit.default(
            rows, packed, self.shape, outer, self.block, self.kind, bias, *inner
        )
        return out


def is_matmul(function: Any) -> bool:
    """Releases without `gemm_4bit` take the weight transposed."""
    if type(function) is not FunctionType or function.__code__.co_name != "matmul_4bit":
        return False
    is_theirs = function.__globals__.get("__name__") == "bitsandbytes.autograd._functions"
    code = function.__code__
    return is_theirs and code.co_varnames[: code.co_argcount] == ARGUMENTS and "gemm_4bit" in code.co_names


def read_state(
    state: Any, attribute: Callable[[Any, str], Any], constant: Callable[[Any], Any]
) -> tuple[Format, list[Any]] | None:
    """A traced `QuantState`: its format, and its tensors. `attribute` gives a traced None for one that is absent."""
    shape, block, kind, dtype, is_nested, is_for_cpu_inference = (
        constant(attribute(state, name))
        for name in ("shape", "blocksize", "quant_type", "dtype", "nested", "packing_format_for_cpu")
    )
    is_matrix = isinstance(shape, tuple) and len(shape) == 2
    if is_for_cpu_inference or not is_matrix or type(block) is not int:
        return None
    if kind not in ("nf4", "fp4") or dtype not in _DTYPES or type(is_nested) is not bool:
        return None
    tensors = [attribute(state, "absmax")]
    if is_nested:
        outer = attribute(state, "state2")
        if constant(attribute(outer, "blocksize")) != _NESTED_BLOCK:
            return None
        tensors += attribute(outer, "absmax"), attribute(outer, "code"), attribute(state, "offset")
    return Format((shape[0], shape[1]), block, kind, dtype), tensors


def takes(form: Format, x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor]) -> bool:
    """Whether `matmul_4bit` is a plain linear layer on these, on every device."""
    packed, scales, *nested = tensors
    if x.dtype not in _DTYPES or x.dim() < 2 or x.shape[-1] != form.shape[1] or 0 in x.shape:
        return False
    if bias is not None and (bias.dtype != x.dtype or bias.shape != form.shape[:1]):
        return False
    if any(each.requires_grad or each.device != x.device or not each.is_contiguous() for each in tensors):
        return False
    return packed.shape[1:] == (1,) and all(each.dtype == torch.float32 for each in nested or [scales])


def is_4_bit(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("bitsandbytes.nn"), "Linear4bit", None)
    return kind is not None and type(module).forward is kind.forward


def with_a_dense_weight(layer: Any, x: Tensor) -> Tensor:
    """The matmul of a 4-bit layer whose weight has been replaced by a matrix."""
    dtype = layer.compute_dtype or x.dtype
    return nn.functional.linear(x.to(dtype), layer.weight.to(dtype)).to(x.dtype)


def cast_biases(module: nn.Module) -> bool:
    """Does what a layer's first call is about to do, and what would break the graph for good. True if any was cast."""
    layers: list[Any] = list(filter(is_4_bit, module.modules()))
    stale = [
        each
        for each in layers
        if type(each.bias) is nn.Parameter  # a DTensor's dtype cannot be changed so
        if each.compute_type_is_set and each.compute_dtype not in (None, each.bias.dtype)
    ]
    for each in stale:
        each.bias.data = each.bias.data.to(each.compute_dtype)
    return bool(stale)
