"""Casts to FP8, with one scale for a matrix, taken from its own largest magnitude.

Only finite elements count towards the scale, and the others become NaN. So an overflow reaches the same rows and
columns of a GEMM's result as in 16 bits, and spares the rest.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import abi, backend, by_size, kernels
from mfuse._runtime.annotation import Label, bytes_of
from mfuse.ops._layout import aligned_rows
from mfuse.ops.activation import CODES, UNPACKED, halves
from mfuse.ops.linear.cublaslt import FP8_CODES

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2  # for values, and for gradients
_LEAST_MAXIMUM = 2.0**-100

_MAXIMA = kernels.Fp8Maxima(Label("fp8_maxima"), aligned=True)
_SCALE = kernels.Fp8Scale(Label("fp8_scale"))
_CAST = kernels.Fp8Cast(Label("fp8_cast"), aligned=True)


class Quantized(NamedTuple):
    """A matrix divided by `scale`. A GEMM needs the `rows` of its left operand, and the `columns` of its right one."""

    rows: Tensor | None
    columns: Tensor | None  # the transpose, with zeros up to a multiple of 16 columns
    scale: Tensor

    def t(self) -> "Quantized":
        return Quantized(self.columns, self.rows, self.scale)


class Layouts(NamedTuple):
    """Those that are wanted."""

    rows: bool
    columns: bool


class _Source(NamedTuple):
    """What both passes read. include/mfuse/fp8.h says which matrices that makes."""

    x: Tensor
    up: Tensor | None = None
    out_grad: Tensor | None = None
    activation: str | None = None

    @property
    def tiles(self) -> tuple[int, int]:
        rows, width = self.x.shape
        return by_size.branch(_count_of, abi.FP8_TILE, rows), _count_of(abi.FP8_TILE, width)

    def _arguments(self) -> dict[str, Any]:
        code = 0 if self.activation is None else CODES[self.activation]
        tensors = {"x": self.x, "up": self.up, "out_grad": self.out_grad}
        return {**tensors, "is_activated": self.activation is not None, "activation": code}

    def write_maxima(self, maxima: Tensor, sums: Sequence[Tensor | None] = ()) -> None:
        unused: dict[str, Any] = {"rows_stride": 0, "columns_stride": 0, "format": 0}
        _MAXIMA(self.x, **self._arguments(), maxima=maxima, sums=sums, sums_stride=_stride(sums), **unused)

    def write(self, fp8: torch.dtype, *targets: Quantized) -> None:
        rows, columns, scales = zip(*targets, strict=True)
        _CAST(
            self.x,
            **self._arguments(),
            sums_stride=0,
            scales=scales,
            rows=rows,
            columns=columns,
            rows_stride=_stride(rows),
            columns_stride=_stride(columns),
            format=FP8_CODES[fp8],
            moved_bytes=bytes_of((*self[:3], *rows, *columns)),
        )


def _stride(matrices: Sequence[Tensor | None]) -> int:
    """They all have the same."""
    return next((each.stride(0) for each in matrices if each is not None), 0)


def _count_of(step: int, length: int) -> int:
    return -(-length // step)


def _padded(rows: int) -> int:
    return by_size.branch(_count_of, abi.FP8_MULTIPLE, rows) * abi.FP8_MULTIPLE


def _empty(rows: int, width: int, fp8: torch.dtype, layouts: Layouts, scale: Tensor) -> Quantized:
    shapes = (rows, width), (width, _padded(rows))
    made = [
        scale.new_empty(shape, dtype=fp8) if wanted else None for shape, wanted in zip(shapes, layouts, strict=True)
    ]
    return Quantized(made[0], made[1], scale)


def _scale_of(sources: Sequence[_Source], fp8: torch.dtype, sums: Sequence[Tensor | None] = ()) -> Tensor:
    counts = [each.tiles[0] * each.tiles[1] for each in sources]
    maxima = sources[0].x.new_empty(sum(counts), dtype=torch.float32)
    for source, own in zip(sources, maxima.split_with_sizes(counts), strict=True):
        source.write_maxima(own, sums)
    scale = maxima.new_empty(1)
    _SCALE(scale, maxima=maxima, scale=scale, count=len(maxima), format=FP8_CODES[fp8])
    return scale


def reference(x: Tensor, fp8: torch.dtype, layouts: Layouts, scale: Tensor | None = None) -> Quantized:
    """Gives the kernels' bits."""
    values, largest = x.detach().float().nan_to_num(torch.nan, torch.nan, torch.nan), torch.finfo(fp8).max
    if scale is None:
        scale = values.abs().nan_to_num(0).amax().clamp(min=_LEAST_MAXIMUM).reshape(1) * (1 / largest)
    values = (values * scale.reciprocal()).clamp(-largest, largest)
    transposed = F.pad(values.t(), (0, _padded(len(x)) - len(x))) if layouts.columns else None
    made = [
        None if each is None else each.contiguous().to(fp8) for each in (values if layouts.rows else None, transposed)
    ]
    return Quantized(made[0], made[1], scale)


def has_kernels(x: Tensor) -> bool:
    return backend.device_choice(x.device).backend == "cuda"


def cast(
    x: Tensor, fp8: torch.dtype, layouts: Layouts, sums_dtype: torch.dtype | None = None
) -> tuple[Quantized, Tensor | None]:
    """A matrix whose width is a multiple of 16. Also gives the sums of its columns if a dtype is given."""
    if not has_kernels(x):
        return reference(x, fp8, layouts), x.sum(0, dtype=torch.float32).to(sums_dtype) if sums_dtype else None
    source = _Source(aligned_rows(x))
    sums = x.new_empty((source.tiles[0], x.shape[1]), dtype=torch.float32) if sums_dtype else None
    out = _empty(x.shape[0], x.shape[1], fp8, layouts, _scale_of([source], fp8, [sums]))
    if any(layouts):
        source.write(fp8, out)
    return out, None if sums is None else sums.sum(0).to(sums_dtype)


def is_column_major(weights: Sequence[Tensor]) -> bool:
    return len(weights) == 1 and weights[0].stride(0) == 1 != weights[0].stride(1)


def cast_weights(weights: Sequence[Tensor], layouts: Layouts, scale: Tensor | None = None) -> Quantized:
    """`cat(weights)` in E4M3. All their sides are multiples of 16. A `scale` must come from the same values."""
    if is_column_major(weights):
        return cast_weights([weights[0].t()], Layouts(layouts.columns, layouts.rows), scale).t()
    if not has_kernels(weights[0]):
        return reference(torch.cat(list(weights)), E4M3, layouts, scale)
    sources, heights = [_Source(aligned_rows(each)) for each in weights], [len(each) for each in weights]
    out = _empty(sum(heights), weights[0].shape[1], E4M3, layouts, _scale_of(sources, E4M3) if scale is None else scale)
    for source, start, height in zip(sources, itertools.accumulate(heights, initial=0), heights, strict=False):
        rows = None if out.rows is None else out.rows.narrow(0, start, height)
        columns = None if out.columns is None else out.columns.narrow(1, start, height)
        source.write(E4M3, Quantized(rows, columns, out.scale))
    return out


def cast_activation(arguments: Tensor, name: str, packing: int) -> Quantized:
    """The rows of an activation in E4M3, which never exists in 16 bits. Only in kernels, as is the next."""
    source = _Source(*halves(arguments, None, packing), activation=name)
    out = _empty(source.x.shape[0], source.x.shape[1], E4M3, Layouts(True, False), _scale_of([source], E4M3))
    source.write(E4M3, out)
    return out


class ActivationGrad(NamedTuple):
    values: Quantized  # the activation's again
    grad: Quantized  # of its arguments
    sums: Tensor | None  # of that gradient's columns


def cast_activation_grad(
    arguments: Tensor,
    out_grad: Tensor,
    name: str,
    packing: int,
    scale: Tensor,
    *,
    with_values: bool,
    layouts: Layouts,
    sums_dtype: torch.dtype | None,
) -> ActivationGrad:
    """`scale` is what `cast_activation` has found. `with_values`, the result has the activation's columns."""

    def parts(whole: Tensor | None, axis: int) -> list[Tensor | None]:
        if whole is None or packing == UNPACKED:
            return [whole, None]
        pair: Any = halves(whole.transpose(axis, 1), None, packing)
        return [each.transpose(axis, 1) for each in pair]

    gate, up = halves(arguments, None, packing)
    source, (rows, width) = _Source(gate, up, out_grad, name), arguments.shape
    sums = arguments.new_empty((source.tiles[0], width), dtype=torch.float32) if sums_dtype else None
    grad = _empty(rows, width, E5M2, layouts, _scale_of([source], E5M2, [None, *parts(sums, 1)]))
    values = _empty(rows, gate.shape[1], E4M3, Layouts(False, with_values), scale)
    pairs = zip(parts(grad.rows, 1), parts(grad.columns, 0), strict=True)
    source.write(E4M3, values, *(Quantized(*pair, grad.scale) for pair in pairs))
    return ActivationGrad(values, grad, None if sums is None else sums.sum(0).to(sums_dtype))


def from_columns(columns: Tensor, scale: Tensor, rows: int) -> Tensor:
    """The matrix in fp32."""
    return (columns.float() * scale)[:, :rows].t()
