"""The cases of memory_bound.py: each op's inputs, the fewest bytes it must move, and its plain PyTorch spelling."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import harness
from mfuse import ops
from mfuse.ops import modulation, norm, output_gate

BF16, FP32 = torch.bfloat16, torch.float32
DROPOUT = 0.1
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """Inputs have the shape `(count, *unit)`. Bytes are per element of that shape.

    Weights, masks, tables and row statistics are not counted, so a figure errs on the low side.
    """

    name: str
    unit: Shape
    forward_bytes: int
    backward_bytes: int
    inputs: Callable[[Shape], Sequence[Tensor]]
    fused: Callable[..., Any]
    eager: Callable[..., Any]

    def shape(self, least_bytes: float) -> Shape:
        """The smallest shape at which both passes move that much."""
        unit_bytes = math.prod(self.unit) * min(self.forward_bytes, self.backward_bytes)
        return math.ceil(least_bytes / unit_bytes), *self.unit


def leaf(shape: Shape, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=harness.DEVICE, requires_grad=True)


def _label(dtype: torch.dtype) -> str:
    return "fp32" if dtype == FP32 else "bf16"


def _layer_norm(width: int, dtype: torch.dtype) -> Case:
    return Case(
        f"layer_norm {width} {_label(dtype)}",
        (width,),
        2 * dtype.itemsize,
        3 * dtype.itemsize,
        lambda shape: (leaf(shape, dtype), leaf((width,), dtype), leaf((width,), dtype)),
        ops.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias),
    )


def _rms_norm(name: str, unit: Shape, dtype: torch.dtype) -> Case:
    return Case(
        f"{name} {unit[-1]} {_label(dtype)}",
        unit,
        2 * dtype.itemsize,
        3 * dtype.itemsize,
        lambda shape: (leaf(shape, dtype), leaf(unit[-1:], dtype)),
        ops.rms_norm,
        lambda x, weight: F.rms_norm(x, unit[-1:], weight, 1e-6),
    )


def _add_norm(width: int, stream: torch.dtype) -> Case:
    """Bias + dropout + add + LayerNorm before a bf16 GEMM, as a pre-norm block has it."""

    def fused(x: Tensor, residual: Tensor, x_bias: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return ops.layer_norm(
            x, weight, bias, residual=residual, input_bias=x_bias, dropout_p=DROPOUT, out_dtype=BF16, prenorm=True
        )

    def eager(x: Tensor, residual: Tensor, x_bias: Tensor, weight: Tensor, bias: Tensor) -> Any:
        total = residual + F.dropout(x + x_bias, DROPOUT)
        return F.layer_norm(total, (width,), weight, bias).to(BF16), total

    def inputs(shape: Shape) -> Sequence[Tensor]:
        return leaf(shape), leaf(shape, stream), leaf((width,)), leaf((width,), stream), leaf((width,), stream)

    # Forward: x, out; residual, sum. Backward: the gradients of those four, and the sum.
    forward_bytes, backward_bytes = 4 + 2 * stream.itemsize, 4 + 3 * stream.itemsize
    return Case(f"add_norm {width} {_label(stream)}", (width,), forward_bytes, backward_bytes, inputs, fused, eager)


def _dropout_add(width: int, stream: torch.dtype) -> Case:
    return Case(
        f"dropout_add {width} {_label(stream)}",
        (width,),
        2 + 2 * stream.itemsize,
        2 + stream.itemsize,  # the residual's gradient is the sum's, and does not move
        lambda shape: (leaf(shape), leaf(shape, stream)),
        lambda x, residual: ops.dropout_add(x, residual, DROPOUT),
        lambda x, residual: residual + F.dropout(x, DROPOUT),
    )


def _adaptive_norm(width: int, stream: torch.dtype, *, gated: bool, normed: bool) -> Case:
    """The gated residual and the modulated LayerNorm of a diffusion Transformer, with 1024 tokens in a sample."""
    formula = norm.Formula(norm.LAYER_NORM, 1e-6, weight_offset=1.0) if normed else norm.Formula()
    spec = modulation.Spec(formula, 1, stream, BF16, returns_sum=True)

    def inputs(shape: Shape) -> Sequence[Tensor]:
        vectors = shape[0], 1, width
        branch = (leaf(shape), leaf((width,), stream), leaf(vectors)) if gated else ()
        return *branch, leaf(shape, stream), *((leaf(vectors), leaf(vectors)) if normed else ())

    def all_six(given: Sequence[Tensor]) -> tuple[Any, ...]:
        return *[None] * (0 if gated else 3), *given, *[None] * (0 if normed else 2)

    def results(out: Tensor, total: Tensor) -> Any:
        return (out, total) if gated and normed else out if normed else total

    def fused(*given: Tensor) -> Any:
        return results(*modulation.modulate(*all_six(given), spec)[:2])  # type: ignore[call-arg]

    def eager(*given: Tensor) -> Any:
        x, x_bias, gate, total, scale, shift = all_six(given)
        total = total + gate * (x + x_bias) if gated else total
        out = (F.layer_norm(total, (width,), eps=1e-6) * (1 + scale) + shift).to(BF16) if normed else total
        return results(out, total)

    name, forward_bytes, backward_bytes = {
        (True, True): ("gated_ada_norm", 4 + 2 * stream.itemsize, 6 + 3 * stream.itemsize),
        (False, True): ("ada_norm", 2 + stream.itemsize, 2 + 2 * stream.itemsize),
        (True, False): ("gated_add", 2 + 2 * stream.itemsize, 4 + stream.itemsize),
    }[gated, normed]
    return Case(f"{name} {width} {_label(stream)}", (1024, width), forward_bytes, backward_bytes, inputs, fused, eager)


def _bias_gelu(width: int, form: str) -> Case:
    return Case(
        f"bias_gelu {width} {'erf' if form == 'none' else form}",
        (width,),
        4,
        6,
        lambda shape: (leaf(shape), leaf((width,))),
        lambda x, bias: ops.bias_gelu(x, bias, form),
        lambda x, bias: F.gelu(x + bias, approximate=form),
    )


def _gated(width: int, fused: Callable[..., Tensor], activation: Callable[[Tensor], Tensor]) -> Case:
    return Case(
        f"{fused.__name__} {width}",
        (width,),
        6,
        10,
        lambda shape: (leaf(shape), leaf(shape)),
        fused,
        lambda gate, up: activation(gate) * up,
    )


def _output_gate(head_dim: int, *, per_head: bool) -> Case:
    return Case(
        f"output_gate {head_dim}{' per head' * per_head}",
        (8, head_dim),
        4 if per_head else 6,
        6 if per_head else 10,
        lambda shape: (leaf(shape), leaf((*shape[:-1], 1) if per_head else shape)),
        lambda x, gate: output_gate.gate_output(x, gate)[0],
        lambda x, gate: x * gate.sigmoid(),
    )


def _softmax(length: int, p: float) -> Case:
    return Case(
        f"softmax {length}{' dropout' if p else ''}",
        (length, length),
        4,
        6,
        lambda shape: (leaf(shape), torch.ones(length, length, dtype=torch.bool, device=harness.DEVICE).triu(1)),
        lambda scores, future: ops.softmax(scores, scale=0.125, mask=future, dropout_p=p),
        lambda scores, future: F.dropout((scores * 0.125).masked_fill(future, -math.inf).softmax(-1), p),
    )


def _rope(head_dim: int, interleaved: bool) -> Case:
    positions, heads = 2048, 2048 // head_dim

    def inputs(shape: Shape) -> Sequence[Tensor]:
        angles = 7 * torch.rand(positions, 1, head_dim // 2, device=harness.DEVICE)
        angles = angles if interleaved else angles.repeat(1, 1, 2)
        return leaf(shape), angles.cos().to(BF16), angles.sin().to(BF16)

    def halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    def neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)

    return Case(
        f"rope {head_dim} {'interleaved' if interleaved else 'half-split'}",
        (positions, heads, head_dim),
        4,
        4,
        inputs,
        functools.partial(ops.rope, interleaved=interleaved),
        neighbours if interleaved else halves,
    )


_NORM_SIZES = [*((width, BF16) for width in (768, 1024, 2048, 4096, 8192)), (4096, FP32)]
CASES = {
    case.name: case
    for case in (
        *(_layer_norm(width, dtype) for width, dtype in _NORM_SIZES),
        *(_rms_norm("rms_norm", (width,), dtype) for width, dtype in _NORM_SIZES),
        _rms_norm("head_norm", (16, 128), BF16),
        _add_norm(768, FP32),
        _add_norm(2048, FP32),
        _add_norm(4096, BF16),
        _dropout_add(2048, FP32),
        _dropout_add(4096, BF16),
        _adaptive_norm(1152, BF16, gated=False, normed=True),
        _adaptive_norm(1152, BF16, gated=True, normed=False),
        _adaptive_norm(1152, BF16, gated=True, normed=True),
        _adaptive_norm(3072, FP32, gated=True, normed=True),
        _bias_gelu(3072, "tanh"),
        _bias_gelu(8192, "tanh"),
        _bias_gelu(8192, "none"),
        _gated(8192, ops.swiglu, F.silu),
        _gated(8192, ops.geglu, F.gelu),
        _output_gate(256, per_head=False),
        _output_gate(128, per_head=True),
        *(_softmax(length, p) for length in (1024, 4096) for p in (0.0, DROPOUT)),
        _rope(64, interleaved=False),
        _rope(128, interleaved=False),
        _rope(128, interleaved=True),
    )
}
