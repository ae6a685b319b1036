"""The short causal convolution before the delta rule, with its SiLU and the L2 norms of q and k, as one kernel."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import ALIGNMENT, launcher, workspace_for
from mfuse.ops import _checks
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, is_transformed, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import claim, grad_slot_of
from mfuse.ops._layout import aligned_rows, dtypes_of, empty_vector, even_rows, grad_dtypes, working_dtype
from mfuse.ops._split_backward import splittable
from mfuse.ops.delta.l2_norm import L2_EPSILON, plain_l2_norm

_LABEL = Label("causal_conv", "convolution")
_FORWARD = kernels.CausalConvForward(_LABEL, aligned=True)
_BACKWARD = kernels.CausalConvBackward(_LABEL, aligned=True)
_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? positions, int[] widths, int[] head_widths, bool silu"


class Spec(NamedTuple):
    widths: tuple[int, ...]  # of the parts that the result is cut into
    head_widths: tuple[int, ...]  # for each part, that of the heads which get an L2 norm, or 0
    silu: bool


def obstacle(dtype: torch.dtype, taps: int, widths: tuple[int, ...]) -> str | None:
    """Why the kernel cannot take these sizes, if it cannot."""
    if taps > abi.MOST_CONV_TAPS:
        return f"the convolution's kernel takes at most {abi.MOST_CONV_TAPS} taps"
    if any(width == 0 or width * dtype.itemsize % ALIGNMENT for width in widths):
        return f"the convolution's kernel takes channels that fill a multiple of {ALIGNMENT} bytes"
    return None


def can_normalize(dtype: torch.dtype, head_width: int) -> bool:
    return head_width.bit_count() == 1 and ALIGNMENT <= head_width * dtype.itemsize <= abi.MOST_HEAD_BYTES


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, spec: Spec
) -> tuple[Tensor, ...]:
    length, taps, dtype = x.shape[1], weight.shape[-1], working_dtype(x.dtype)
    padded, weight = F.pad(x.to(dtype), (0, 0, taps - 1, 0)), weight.reshape(-1, taps).to(dtype)
    out: Any = 0 if bias is None else bias.to(dtype)
    for tap in range(taps):
        shifted = padded[:, tap : tap + length]
        if positions is not None:
            shifted = shifted.where(positions[..., None] >= taps - 1 - tap, 0)
        out = out + shifted * weight[:, tap]
    return tuple(finish(F.silu(out) if spec.silu else out, spec, x.dtype))


def finish(activated: Tensor, spec: Spec, dtype: torch.dtype) -> list[Tensor]:
    """Cuts it into the parts, and normalises their heads."""
    pairs = zip(activated.split_with_sizes(spec.widths, -1), spec.head_widths, strict=True)
    parts = (plain_l2_norm(part.unflatten(-1, (-1, head)), 1).flatten(-2) if head else part for part, head in pairs)
    return [part.to(dtype, memory_format=torch.contiguous_format, copy=True) for part in parts]


def _rows(tensor: Tensor) -> Tensor:
    return aligned_rows(even_rows(tensor)).view(tensor.shape)


def _operands(
    weight: Tensor, bias: Tensor | None, positions: Tensor | None, widths: list[int], head_widths: list[int], silu: bool
) -> dict[str, Any]:
    tensors = {"weight": weight.contiguous().view(-1), "bias": bias if bias is None else bias.contiguous()}
    sizes = {"widths": widths, "head_widths": head_widths, "taps": weight.shape[-1]}
    return {**tensors, **sizes, "positions": positions, "silu": silu, "eps": L2_EPSILON}


@launcher(f"({_INPUTS}) -> Tensor[]")
def _causal_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    widths: list[int],
    head_widths: list[int],
    silu: bool,
) -> list[Tensor]:
    outs = [x.new_empty((*x.shape[:2], width)) for width in widths]
    _FORWARD(x, x=_rows(x), outs=outs, **_operands(weight, bias, positions, widths, head_widths, silu))
    return outs


@launcher(
    f"(Tensor[] out_grads, {_INPUTS}, ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor?, Tensor?)"
)
def _causal_conv_backward(
    out_grads: list[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    positions: Tensor | None,
    widths: list[int],
    head_widths: list[int],
    silu: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    *,
    slot: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, operands = _rows(x), _operands(weight, bias, positions, widths, head_widths, silu)
    # A slot has the layout of x, so it serves only if x did.
    is_usable = slot is not None and rows.data_ptr() == x.data_ptr()
    x_grad = slot if slot is not None and is_usable else x.new_empty(x.shape)
    weight_grad, bias_grad = empty_vector(operands["weight"], weight_dtype), empty_vector(x, bias_dtype)
    _BACKWARD(
        x,
        x=rows,
        out_grads=list(map(_rows, out_grads)),
        x_grad=x_grad,
        weight_grad=weight_grad,
        bias_grad=bias_grad,
        workspace=workspace_for(operands["weight"]) if weight_dtype or bias_dtype else None,
        **operands,
    )
    return x_grad, None if weight_grad is None else weight_grad.view(weight.shape), bias_grad


def _backward_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(gradients_by_rerun(reference, (*ctx.saved_tensors, ctx.spec), ctx.needs_input_grad, out_grads))


@splittable
class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, spec: Spec
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight, bias, positions)
        keep_none_grads(ctx)
        ctx.spec, ctx.grad_slot = spec, grad_slot_of(x) if ctx.needs_input_grad[0] else None
        return tuple(_causal_conv_forward(x, weight, bias, positions, [*spec.widths], [*spec.head_widths], spec.silu))

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight, bias, positions), (widths, head_widths, silu) = ctx.saved_tensors, ctx.spec
        pairs = zip(out_grads, widths, strict=True)
        given = [x.new_zeros((*x.shape[:2], width)) if grad is None else grad for grad, width in pairs]
        _, weight_dtype, bias_dtype = grad_dtypes(ctx.needs_input_grad, dtypes_of(x, weight, bias))
        inputs = x, weight, bias, positions, [*widths], [*head_widths], silu
        return *_causal_conv_backward(given, *inputs, weight_dtype, bias_dtype, slot=claim(ctx.grad_slot)), None, None


_apply = fast_apply(_CausalConv)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, spec: Spec
) -> tuple[tuple[Tensor, ...], Choice]:
    """From checked arguments, with heads that it `can_normalize`. Each part is a contiguous tensor of its own.

    `x` is [batch, length, channels], and `weight` is [channels, taps] or [channels, 1, taps]. `positions` are
    contiguous int32, [batch, length]: each token's in its document.
    """
    choice = backend.choose(x, weight, bias)
    if choice.backend == "cuda" and (reason := obstacle(x.dtype, weight.shape[-1], spec.widths)):
        choice = Choice("reference", reason)
    run: Any = _apply if choice.backend == "cuda" and not is_transformed() else reference
    return run(x, weight, bias, positions, spec), backend.counted("causal_conv", choice)


@torch.library.custom_op("mfuse::document_positions", mutates_args=())
def _positions(cu_seqlens: Tensor, length: int, device: torch.device) -> Tensor:
    """An operator, so that neither a graph nor the Meter meets the check of the values."""
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length) & (cu_seqlens.diff() >= 0).all()
    message = f"cu_seqlens must run from 0 to {length}, the length of x, and never decrease"
    if not cu_seqlens.is_cpu:
        _torch.aten.assert_async(is_valid, message)
    elif not is_valid:
        raise ValueError(message)
    starts = cu_seqlens.to(device, torch.int32, non_blocking=device.type == "cuda").contiguous()
    tokens = torch.arange(length, dtype=torch.int32, device=device)
    return tokens[None] - starts[torch.searchsorted(starts, tokens, right=True) - 1]


@_positions.register_fake
def _fake_positions(_cu_seqlens: Tensor, length: int, device: torch.device) -> Tensor:
    return torch.empty((1, length), dtype=torch.int32, device=device)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, cu_seqlens: Tensor | None = None
) -> Tensor:
    """A depthwise convolution over each token and those before it, and then SiLU if asked, in the dtype of `x`.

    x           [batch, length, channels]
    weight      [channels, taps]; the last tap is the token's own
    bias        [channels]
    cu_seqlens  [documents + 1], as for `gated_delta_rule`; no token then sees one of another document
    """
    _checks.floats("x", x)
    _checks.floats("weight", weight, x)
    if x.dim() != 3:
        raise ValueError(f"x must have shape [batch, length, channels], not {tuple(x.shape)}")
    if weight.dim() != 2 or weight.shape[0] != x.shape[2] or weight.shape[1] == 0:
        raise ValueError(f"weight must have shape [channels={x.shape[2]}, taps > 0], not {tuple(weight.shape)}")
    _checks.shaped("bias", bias, x.shape[2:], x)
    if cu_seqlens is not None:
        _checks.integers("cu_seqlens", cu_seqlens, {"documents + 1": None})
        if cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens must have at least 2 boundaries, not {cu_seqlens.shape[0]}")
        if x.shape[0] != 1:
            raise ValueError(f"cu_seqlens needs the documents in a batch of one row, but x has {x.shape[0]}")
    positions = None if cu_seqlens is None else _positions(cu_seqlens, x.shape[1], x.device)
    return convolve(x, weight, bias, positions, Spec((x.shape[2],), (0,), bool(silu)))[0][0]
