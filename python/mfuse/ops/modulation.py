"""The adaptive norm and gated residual of diffusion Transformers, together or either alone.

    total = residual + gate * (x + x_bias)
    out = norm(total) * (offset + scale) + shift

`x` and `residual` are [*samples, *tokens, width]. `gate`, `scale` and `shift` are [*samples, 1, ..., 1, width], or have
one row for all samples. The gate's gradient needs `x`, and an earlier norm has usually saved `residual`. So with a
gate, the backward pass computes `total` again from those two, which reads no more than a saved one would.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, backend, by_size, kernels, library
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import last_error, launcher
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, only_wanted, with_pytorch_backward
from mfuse.ops._layout import as_dtype, dtypes_of, empty_rows, empty_vector, grad_dtypes, strided_rows, working_dtype
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks
from mfuse.ops.norm import LAYER_NORM, NO_NORM, RMS_NORM, Formula, normalize

# By whether there is a norm. They differ only in how a profile shows them.
_LABELS = Label("gated_add", "dropout-add"), Label("modulated_norm", "norm")
_FORWARD = [kernels.ModulationForward(label) for label in _LABELS]
_BACKWARD = [kernels.ModulationBackward(label) for label in _LABELS]


class Spec(NamedTuple):
    formula: Formula  # its `weight_offset` is the scale's
    sample_axes: int
    sum_dtype: torch.dtype
    out_dtype: torch.dtype
    returns_sum: bool


def is_fast(branch: torch.dtype, stream: torch.dtype) -> bool:
    """Whether the vectorised kernels take `x` and `out` in the first dtype, with a sum in the second."""
    return branch == stream or (branch.itemsize == 2 and stream == torch.float32)


def _factor(scale: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    """Rounded as the model's `1 + scale` is."""
    return (scale + offset if offset else scale).to(dtype)


def fold_affine(
    weight: Tensor | None, bias: Tensor | None, scale: Tensor, offset: float, shift: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The scale, with no offset, and the shift that stand for a norm's own weight and bias and the modulation too."""
    factor = _factor(scale, offset, working_dtype(scale.dtype))
    if bias is not None:
        shift = factor * bias if shift is None else torch.addcmul(shift, factor, bias)
    return factor if weight is None else factor * weight, shift


def _branch(x: Tensor, x_bias: Tensor | None) -> Tensor:
    wide = x.to(working_dtype(x.dtype))
    return wide if x_bias is None else wide + x_bias


def _total(x: Tensor, x_bias: Tensor | None, gate: Tensor | None, residual: Tensor, dtype: torch.dtype) -> Tensor:
    branch = _branch(x, x_bias)
    return (residual + (branch if gate is None else gate * branch)).to(dtype)


def reference(
    x: Tensor | None,
    x_bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    spec: Spec,
) -> tuple[Tensor | None, Tensor]:
    total = residual if x is None else _total(x, x_bias, gate, residual, spec.sum_dtype)
    if scale is None:
        return None, total
    dtype = working_dtype(spec.sum_dtype)
    out = normalize(total.to(dtype), spec.formula) * _factor(scale, spec.formula.weight_offset, dtype)
    return (out if shift is None else out + shift).to(spec.out_dtype), total


def _by_sample(tensor: Any, sample_axes: int) -> Any:
    """As [samples, tokens, width], if it is there."""
    if tensor is not None and tensor.dim() > 3:
        tensor = tensor.flatten(sample_axes, -2).flatten(0, -3)
    return strided_rows(tensor)


def _is_shared(shape: Sequence[int], like: Tensor, sample_axes: int) -> bool:
    return len(shape) != like.dim() or tuple(shape[:sample_axes]) != like.shape[:sample_axes]


def _vectors(vectors: Tensor | None, like: Tensor, sample_axes: int) -> Tensor | None:
    """With a stride of 0 from sample to sample, if they share it."""
    if vectors is not None and _is_shared(vectors.shape, like, sample_axes):
        return strided_rows(vectors.flatten())
    return _by_sample(vectors, sample_axes)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _workspace_bytes(device: torch.device, shape: torch.Size) -> int:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        size: int = library.load().mfuse_modulation_workspace_bytes(*shape)
    if size < 0:
        raise RuntimeError(f"mfuse_modulation_workspace_bytes: {last_error()}")
    return size


def _are_too_many(samples: int) -> bool:
    return samples > abi.MOST_SAMPLES


def _workspace_for(rows: Tensor) -> Tensor | None:
    if isinstance(rows, _torch.fake.FakeTensor):
        return None
    return by_size.workspace(rows, _workspace_bytes, rows.device, rows.shape)


@launcher(
    "(Tensor? x, Tensor? x_bias, Tensor? gate, Tensor residual, Tensor? scale, Tensor? shift, int sample_axes,"
    " int kind, float[] constants, ScalarType? out_dtype) -> (Tensor?, Tensor?, Tensor?)"
)
def _modulation_forward(
    x: Tensor | None,
    x_bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    sample_axes: int,
    kind: int,
    constants: list[float],
    out_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    total, out = empty_rows(residual, None if x is None else residual.dtype), empty_rows(residual, out_dtype)
    statistics = None if kind == NO_NORM else residual.new_empty((*residual.shape[:-1], 2), dtype=torch.float32)
    rows = _by_sample(residual, sample_axes)
    _FORWARD[kind != NO_NORM](
        rows,
        x=_by_sample(x, sample_axes),
        x_bias=strided_rows(x_bias),
        gate=_vectors(gate, residual, sample_axes),
        residual=rows,
        scale=_vectors(scale, residual, sample_axes),
        shift=_vectors(shift, residual, sample_axes),
        sum=_by_sample(total, sample_axes),
        out=_by_sample(out, sample_axes),
        statistics=statistics,
        formula=(kind, *constants),
    )
    return out, total, statistics


def _empty_grad(
    shape: Sequence[int] | None, like: Tensor, sample_axes: int, dtype: torch.dtype | None
) -> Tensor | None:
    """A shared one is allocated as a vector: only of those does a replay know that they may be summed late."""
    if shape is None or dtype is None:
        return None
    if _is_shared(shape, like, sample_axes):
        return like.new_empty(like.shape[-1], dtype=dtype).view(shape)
    return like.new_empty(shape, dtype=dtype)


@launcher(
    "(Tensor? out_grad, Tensor? sum_grad, Tensor? x, Tensor? x_bias, Tensor? gate, Tensor? residual, Tensor? scale,"
    " Tensor? statistics, SymInt[]? shift_shape, int sample_axes, int kind, float[] constants, ScalarType? x_dtype,"
    " ScalarType? x_bias_dtype, ScalarType? gate_dtype, ScalarType? residual_dtype, ScalarType? scale_dtype,"
    " ScalarType? shift_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
)
def _modulation_backward(
    out_grad: Tensor | None,
    sum_grad: Tensor | None,
    x: Tensor | None,
    x_bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    statistics: Tensor | None,
    shift_shape: Sequence[int] | None,
    sample_axes: int,
    kind: int,
    constants: list[float],
    *dtypes: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    like = sum_grad if out_grad is None else out_grad
    assert like is not None
    x_dtype, x_bias_dtype, gate_dtype, residual_dtype, scale_dtype, shift_dtype = dtypes
    x_grad, residual_grad = empty_rows(like, x_dtype), empty_rows(like, residual_dtype)
    x_bias_grad = empty_vector(like, x_bias_dtype)
    gate_grad = _empty_grad(None if gate is None else gate.shape, like, sample_axes, gate_dtype)
    scale_grad = _empty_grad(None if scale is None else scale.shape, like, sample_axes, scale_dtype)
    shift_grad = _empty_grad(shift_shape, like, sample_axes, shift_dtype)
    rows = _by_sample(like, sample_axes)
    _BACKWARD[kind != NO_NORM](
        rows,
        out_grad=None if out_grad is None else rows,
        sum_grad=rows if out_grad is None else _by_sample(sum_grad, sample_axes),
        x=_by_sample(x, sample_axes),
        x_bias=strided_rows(x_bias),
        gate=_vectors(gate, like, sample_axes),
        residual=_by_sample(residual, sample_axes),
        scale=_vectors(scale, like, sample_axes),
        x_grad=_by_sample(x_grad, sample_axes),
        x_bias_grad=x_bias_grad,
        gate_grad=_vectors(gate_grad, like, sample_axes),
        residual_grad=_by_sample(residual_grad, sample_axes),
        scale_grad=_vectors(scale_grad, like, sample_axes),
        shift_grad=_vectors(shift_grad, like, sample_axes),
        statistics=statistics,
        workspace=_workspace_for(rows),
        formula=(kind, *constants),
    )
    return x_grad, x_bias_grad, gate_grad, residual_grad, scale_grad, shift_grad


def _backward_in_pytorch(ctx: Any, out_grad: Any, sum_grad: Any) -> tuple[Tensor | None, ...]:
    x, x_bias, gate, stream, scale, _ = ctx.saved_tensors
    formula, grad, scale_grad, shift_grad = ctx.spec.formula, sum_grad, None, None

    def normed(rows: Tensor, scale: Tensor) -> tuple[Tensor | None, Tensor]:
        # PyTorch's layer_norm has a wrong third derivative.
        centred = rows - rows.mean(-1, keepdim=True) if formula.kind == LAYER_NORM else rows
        spec = ctx.spec._replace(formula=formula._replace(kind=RMS_NORM))
        return reference(None, None, None, centred, scale, None, spec)[0], rows.to(spec.sum_dtype)

    if out_grad is not None:
        total = stream if gate is None else _total(x, x_bias, gate, stream, ctx.spec.sum_dtype)
        wanted = True, ctx.needs_input_grad[4]
        grad, scale_grad = gradients_by_rerun(normed, (total.float(), scale), wanted, (out_grad, sum_grad))
        shift_grad = out_grad.float()
    x_grad = grad.float() if gate is None else grad.float() * gate
    gate_grad = grad * _branch(x, x_bias) if ctx.needs_input_grad[2] else None
    return skip_unused_hooks(ctx, only_wanted(ctx, x_grad, x_grad, gate_grad, grad, scale_grad, shift_grad))


@splittable
class _Modulation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        x_bias: Tensor | None,
        gate: Tensor | None,
        residual: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        spec: Spec,
    ) -> tuple[Tensor | None, Tensor | None]:
        kind, *constants = spec.formula
        out_dtype = None if kind == NO_NORM else spec.out_dtype
        out, total, statistics = _modulation_forward(
            x, x_bias, gate, residual, scale, shift, spec.sample_axes, kind, constants, out_dtype
        )
        if x is None:
            # Handing it back lets the backward kernel add the stream's gradient, which saves autograd a pass.
            total = residual
        if gate is None:
            ctx.save_for_backward(None, None, None, total, scale, statistics)
        else:
            ctx.save_for_backward(x, x_bias, gate, None if kind == NO_NORM else residual, scale, statistics)
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.dtypes = spec, dtypes_of(x, x_bias, gate, residual, scale, shift)
        ctx.shift_shape = None if shift is None else shift.shape
        # Only as a result does a saved sum lead back to the inputs.
        saves_sum = x is not None and gate is None and not torch.compiler.is_compiling()
        return out, total if spec.returns_sum or saves_sum else None

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor | None, sum_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, x_bias, gate, stream, scale, statistics = ctx.saved_tensors
        kind, *constants = ctx.spec.formula
        dtypes = grad_dtypes(ctx.needs_input_grad, ctx.dtypes)
        if out_grad is None and gate is None:
            return _backward_in_pytorch(ctx, None, sum_grad)
        # Where a gradient would be a copy of another tensor, it is that tensor.
        passes_through = out_grad is None and dtypes[3] is not None
        x_is_like_residual = gate is None and dtypes[0] is not None and dtypes[0] == dtypes[3]
        if out_grad is None:
            kind, stream, scale, statistics, dtypes[3:] = NO_NORM, None, None, None, (None, None, None)
        if x_is_like_residual:
            dtypes[0] = None
        layout = ctx.shift_shape, ctx.spec.sample_axes
        grads = list(
            _modulation_backward(
                out_grad, sum_grad, x, x_bias, gate, stream, scale, statistics, *layout, kind, constants, *dtypes
            )
        )
        if passes_through:
            grads[3] = sum_grad
        if x_is_like_residual:
            grads[0] = grads[3]
        return (*grads, None) if kind == ctx.spec.formula.kind else skip_unused_hooks(ctx, (*grads, None))


_apply = fast_apply(_Modulation)


def modulate(
    x: Tensor | None,
    x_bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    spec: Spec,
) -> tuple[Tensor, Tensor, Choice]:
    """The norm's output and the sum, from checked arguments. What `spec` does not ask for may be None.

    A norm needs a `scale`, and without a norm there must be a `gate`. Without `x`, the sum is `residual`.
    """
    choice = backend.choose(residual, x, x_bias, gate, scale, shift)
    if choice.backend == "cuda" and by_size.branch(_are_too_many, math.prod(residual.shape[: spec.sample_axes])):
        choice = Choice("reference", f"the kernels take at most {abi.MOST_SAMPLES} samples")
    if backend.counted("modulation", choice).backend == "cuda":
        out, total = _apply(x, x_bias, gate, as_dtype(residual, spec.sum_dtype), scale, shift, spec)
    else:
        out, total = reference(x, x_bias, gate, residual, scale, shift, spec)
    return out, total, choice
