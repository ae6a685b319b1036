"""Linear layers that share an input, as one cuBLAS GEMM.

Beside autocast's own path this saves two passes: weight gradients leave the GEMM in the weights' dtype, and the
outputs' gradients are joined and summed for the biases by one kernel, unless they were written side by side.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.launch import DTYPE_CODES, launcher, workspace_for
from mfuse.ops import linear
from mfuse.ops._autograd import edge_of, fast_apply, keep_none_grads, only_wanted, with_edge, with_pytorch_backward
from mfuse.ops._joint_gradient import JointGradient
from mfuse.ops._layout import as_dtype, empty_vector, even_rows, without_autocast
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks

CAST = kernels.Cast(Label("cast"))
_JOIN = kernels.JoinColumns(Label("join_columns"))
MAX_OUTPUTS = len(_JOIN.layout.fields["widths"])


@launcher("(Tensor[] parts, ScalarType? sums_dtype) -> (Tensor?, Tensor?)")
def join_columns(parts: list[Tensor], sums_dtype: torch.dtype | None) -> tuple[Tensor | None, Tensor | None]:
    """The matrices side by side (None for a single one), and the sums of the columns if a dtype is given."""
    widths = [part.shape[1] for part in parts]
    joined = parts[0].new_empty((parts[0].shape[0], sum(widths))) if len(parts) > 1 else None
    whole = parts[0] if joined is None else joined
    sums = empty_vector(whole, sums_dtype)
    _JOIN(whole, parts=parts, out=joined, sums=sums, workspace=workspace_for(whole), widths=widths)
    return joined, sums


def copy_columns(parts: Sequence[Tensor], into: Tensor) -> None:
    """Writes the matrices side by side."""
    _JOIN(into, parts=parts, out=into, sums=None, workspace=None, widths=[part.shape[1] for part in parts])


def _joined(
    parts: list[Tensor], joint: JointGradient | None, sums_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """The outputs' gradients as one matrix, and the sums of its columns if a dtype is given."""
    if joint is not None and (found := joint.take(parts)) is not None:
        whole, missing = found
        for part, slot in missing:
            copy_columns([part], slot)
        parts = [whole]
    joined, sums = join_columns(parts, sums_dtype) if len(parts) > 1 or sums_dtype else (None, None)
    return parts[0] if joined is None else joined, sums


def _casts_in_one_launch(parts: Sequence[Tensor], stacked: Tensor) -> bool:
    """A tape, which is a dispatch mode, merges all of a block's casts itself."""
    if torch.compiler.is_compiling() or _torch.modes.dispatch_depth() or _torch.profiler.is_recording():
        return False
    is_dense_fp32 = all(part.dtype == torch.float32 and part.is_contiguous() for part in parts)
    fits = len(parts) <= abi.MOST_CASTS and stacked.element_size() == 2 and type(stacked) is Tensor
    return is_dense_fp32 and fits and not torch.is_grad_enabled()


def _stacked(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return as_dtype(parts[0], dtype)
    sizes = [part.shape[0] for part in parts]
    stacked = parts[0].new_empty((sum(sizes), *parts[0].shape[1:]), dtype=dtype)
    if _casts_in_one_launch(parts, stacked):
        counts = [part.numel() for part in parts]
        starts = itertools.accumulate((count * dtype.itemsize for count in counts[:-1]), initial=stacked.data_ptr())
        CAST(stacked, sources=parts, targets=list(starts), counts=counts, dtype=DTYPE_CODES[dtype])
        return stacked
    for rows, part in zip(stacked.split_with_sizes(sizes), parts, strict=True):
        rows.copy_(part)
    return stacked


def _outputs_by_weight(widths: Sequence[int], heights: Sequence[int]) -> list[slice] | None:
    """None if an output spans two weights."""
    ends = list(itertools.accumulate(widths))
    edges = list(itertools.accumulate(heights))
    if not all(edge in ends for edge in edges):
        return None
    stops = [len(ends) - ends[::-1].index(edge) for edge in edges]
    return [slice(start, stop) for start, stop in zip([0, *stops[:-1]], stops, strict=True)]


def reference(
    x: Tensor, dtype: torch.dtype, widths: Sequence[int], count: int, *parameters: Tensor
) -> tuple[Tensor, ...]:
    weights, biases = parameters[:count], parameters[count:]
    if groups := _outputs_by_weight(widths, [weight.shape[0] for weight in weights]):
        # A GEMM each, so that an unused weight gets no gradient.
        x, cast = x.to(dtype), [each.to(dtype) for each in parameters]
        outs: list[Tensor] = []
        for index, group in enumerate(groups):
            out = F.linear(x, cast[index], cast[count + index] if biases else None)
            outs += [out] if len(widths[group]) == 1 else out.split_with_sizes(widths[group], -1)
        return tuple(outs)
    weight, bias = (torch.cat(parts).to(dtype) if parts else None for parts in (weights, biases))
    assert weight is not None
    out = F.linear(x.to(dtype), weight, bias)
    return (out,) if len(widths) == 1 else tuple(out.split_with_sizes(widths, -1))


def input_to_save(x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """For a GEMM that reads `x` as `rows`: what to save, and the edge that it needs."""
    return (x, None) if x.dtype == rows.dtype and x.is_contiguous() else (rows, edge_of(x))


def linear_gradients(
    ctx: Any, grads: Sequence[Tensor | None], rows: Tensor | None, weights: Sequence[Tensor]
) -> tuple[Tensor | None, list[Tensor | None]]:
    """In PyTorch's ops, those of the input and of each weight, from the matrix of gradients of each weight's output.

    `rows` and `weights` are as they were saved, if they were. `ctx` has `x_shape`, `x_edge` and `weight_edges`.
    """
    x_grad = None
    if weights:
        parts = weights if len(weights) == len(grads) else weights[0].split_with_sizes(ctx.heights)
        triples = zip(grads, parts, ctx.weight_edges, strict=True)
        shares = [grad @ with_edge(part, edge) for grad, part, edge in triples if grad is not None]
        x_grad = sum(shares[1:], shares[0]).reshape(ctx.x_shape)
    if rows is not None:
        rows = with_edge(rows, ctx.x_edge).reshape(-1, rows.shape[-1])
    return x_grad, [None if grad is None or rows is None else grad.t() @ rows for grad in grads]


def _with_zeros(ctx: Any, out_grads: Sequence[Any]) -> list[Tensor]:
    """For outputs that share a weight, which has a gradient if any of them has one."""
    like = next(grad for grad in out_grads if grad is not None)
    return [
        torch.zeros((*like.shape[:-1], width), dtype=like.dtype, device=like.device) if grad is None else grad
        for grad, width in zip(out_grads, ctx.widths, strict=True)
    ]


def _unused_weights(ctx: Any, out_grads: Sequence[Any]) -> list[bool]:
    groups = _outputs_by_weight(ctx.widths, ctx.heights)
    return (
        [all(grad is None for grad in out_grads[group]) for group in groups] if groups else [False] * len(ctx.heights)
    )


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    rows, *weights = ctx.saved_tensors
    if list(ctx.widths) != ctx.heights:
        by_weight = torch.cat(_with_zeros(ctx, out_grads), -1).split_with_sizes(ctx.heights, -1)
        pairs = zip(by_weight, _unused_weights(ctx, out_grads), strict=True)
        out_grads = tuple(None if is_unused else grad for grad, is_unused in pairs)
    grads = [None if grad is None else grad.reshape(-1, grad.shape[-1]) for grad in out_grads]
    x_grad, weight_grads = linear_gradients(ctx, grads, rows, weights)
    return skip_unused_hooks(ctx, only_wanted(ctx, x_grad, None, None, None, *weight_grads, *grads[: ctx.bias_count]))


@splittable
class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dtype: torch.dtype, widths: Sequence[int], count: int, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[:count], parameters[count:]
        rows, weight = as_dtype(x.reshape(-1, x.shape[-1]), dtype), _stacked(weights, dtype)
        out = linear.gemm(rows, weight.t(), _stacked(biases, dtype) if biases else None)

        ctx.weights_learn = any(ctx.needs_input_grad[4 : 4 + count])
        # Weights that needed no cast are kept as they are: a stacked copy would only add memory.
        kept = (weights if weights[0].dtype == dtype else (weight,)) if ctx.needs_input_grad[0] else ()
        saved, ctx.x_edge = input_to_save(x, rows) if ctx.weights_learn else (None, None)
        ctx.save_for_backward(saved, *kept)
        keep_none_grads(ctx)
        ctx.widths, ctx.weight_edges = widths, [edge_of(part) for part in weights]
        ctx.x_shape, ctx.heights = x.shape, [part.shape[0] for part in weights]
        ctx.weight_dtype, ctx.column_major = weights[0].dtype, weight.stride(0) == 1 and weight.stride(1) != 1
        ctx.bias_dtype = biases[0].dtype if any(ctx.needs_input_grad[4 + count :]) else None
        ctx.bias_count = len(biases)
        # Not marked as a view, so that the caller may modify it in place, as with any linear layer's output.
        out = _torch.aten.unsafe_view(out, (*x.shape[:-1], weight.shape[0]))
        ctx.joint = None if len(widths) == 1 or torch.compiler.is_compiling() else JointGradient(out, widths)
        return (out,) if len(widths) == 1 else tuple(out.split_with_sizes(widths, -1))

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor) -> tuple[Tensor | None, ...]:
        if len(out_grads) > 1 and any(grad is None for grad in out_grads):
            if any(_unused_weights(ctx, out_grads)):
                ctx.joint.drop()
                with _torch.modes.without_autocast():
                    return _backward_in_pytorch(ctx, *out_grads)
            out_grads = tuple(_with_zeros(ctx, out_grads))
        rows, *weights = ctx.saved_tensors
        rows = even_rows(rows)
        grad, bias_grad = _joined([even_rows(grad) for grad in out_grads], ctx.joint, ctx.bias_dtype)

        x_grad = weight_grad = None
        with without_autocast(grad):
            if weights:
                x_grad = linear.gemm(grad, _stacked(weights, grad.dtype)).view(ctx.x_shape)
            if ctx.weights_learn:
                weight_grad = linear.weight_grad(grad, rows, ctx.weight_dtype, ctx.column_major)

        def shares(stacked: Tensor | None, count: int) -> Sequence[Tensor | None]:
            return [stacked] * count if stacked is None or count == 1 else stacked.split_with_sizes(ctx.heights)

        return x_grad, None, None, None, *shares(weight_grad, len(ctx.heights)), *shares(bias_grad, ctx.bias_count)


_apply = fast_apply(_Projection)


def project(
    x: Tensor, dtype: torch.dtype, widths: Sequence[int], count: int, *parameters: Tensor
) -> tuple[Tensor, ...]:
    """`linear(x, cat(weights), cat(biases))` in `dtype`, split into `widths`.

    `parameters` are `count` weights of one dtype, then as many biases or none.
    """
    run: Any = _apply if backend.choose_for("projection", x, *parameters).backend == "cuda" else reference
    return run(x, dtype, widths, count, *parameters)  # type: ignore[no-any-return]
