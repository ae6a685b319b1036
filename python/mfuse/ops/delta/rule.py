"""The gated delta rule: our kernels on Hopper, and elsewhere PyTorch's ops.

Those are one operator for each pass, so that no graph holds the loop over chunks. The forward pass keeps only its
inputs. The backward pass runs it again, under autograd.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.ops import _checks
from mfuse.ops._autograd import gradients_by_rerun, has_address, is_transformed
from mfuse.ops._layout import without_autocast, working_dtype
from mfuse.ops.delta import sm90
from mfuse.ops.delta.chunked import FAST, PLAIN, Parts, chunked_rule
from mfuse.ops.delta.l2_norm import L2_EPSILON
from mfuse.ops.norm import rms_norm

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial, Tensor? cu_seqlens, float? scale, "
    "bool normalize, bool wants_final"
)
_LEARNED = 6  # the leading inputs, which can have gradients


def _run(parts: Parts, *inputs: Any) -> tuple[Tensor, Tensor]:
    q, cu_seqlens = inputs[0], inputs[_LEARNED]
    if cu_seqlens is not None:
        inputs = *inputs[:_LEARNED], _checked_boundaries(cu_seqlens, q), *inputs[_LEARNED + 1 :]
    with without_autocast(q):
        return chunked_rule(parts, *inputs)


def _checked_boundaries(cu_seqlens: Tensor, q: Tensor) -> Tensor:
    length = q.shape[1]
    is_valid = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length) & (cu_seqlens.diff() >= 0).all()
    message = f"cu_seqlens must run from 0 to {length}, the length of q, and never decrease"
    if not cu_seqlens.is_cpu:
        _torch.aten.assert_async(is_valid, message)
    elif not is_valid:
        raise ValueError(message)
    return cu_seqlens.to(q.device, non_blocking=q.is_cuda)


_plain = functools.partial(_run, PLAIN)


@torch.library.custom_op("mfuse::gated_delta_rule", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)")
def _forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, final = _run(FAST, *inputs)
    return out.detach(), final.detach()  # as views, they could not be changed in place


@_forward.register_fake
def _fake_forward(*inputs: Any) -> tuple[Tensor, Tensor]:
    q, _, v, *_, cu_seqlens, _, _, wants_final = inputs
    shape = _state_shape(q, v, cu_seqlens) if wants_final else (0,)
    return q.new_empty(v.shape), q.new_empty(shape, dtype=working_dtype(q.dtype))


@torch.library.custom_op(
    "mfuse::gated_delta_rule_backward",
    mutates_args=(),
    schema=f"(Tensor? out_grad, Tensor? final_grad, bool[] wanted, {_INPUTS}) -> Tensor[]",
)
def _backward(out_grad: Tensor | None, final_grad: Tensor | None, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    """The gradients that are `wanted`."""
    with torch.inference_mode(False), torch.enable_grad():  # the first turns autograd back on inside an operator
        pairs = zip(inputs, wanted, strict=True)
        detached = [x.detach().requires_grad_(is_wanted) if isinstance(x, Tensor) else x for x, is_wanted in pairs]
        ends = zip(_run(FAST, *detached), (out_grad, final_grad), strict=True)
        used = [(end, grad) for end, grad in ends if grad is not None and end.requires_grad]
        results, result_grads = zip(*used, strict=True)
        # The graph is not retained, so each intermediate is freed as soon as the pass is through with it.
        with without_autocast(inputs[0]):
            grads = torch.autograd.grad(results, list(itertools.compress(detached, wanted)), result_grads)
    return [grad.contiguous() for grad in grads]


@_backward.register_fake
def _fake_backward(_out: Tensor | None, _final: Tensor | None, wanted: list[bool], *inputs: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[: _LEARNED + 1])
    ctx.options = inputs[_LEARNED + 1 :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_grad: Tensor | None, final_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    inputs, wanted = (*ctx.saved_tensors, *ctx.options), list(ctx.needs_input_grad)
    wanted[0] &= out_grad is not None  # the state does not depend on q
    final_grad = final_grad if inputs[-1] else None  # else it is that of an empty tensor
    if not any(wanted) or (out_grad is None and final_grad is None):
        return (None,) * len(inputs)
    # The tensors with which torch.compile traces have no address either, but are of other types.
    is_batched = any(type(grad) is Tensor and grad.numel() and not has_address(grad) for grad in (out_grad, final_grad))
    if torch.is_grad_enabled() or is_batched or is_transformed():
        return tuple(gradients_by_rerun(_plain, inputs, wanted, (out_grad, final_grad)))
    grads = iter(_backward(out_grad, final_grad, wanted, *inputs))
    return tuple(next(grads) if is_wanted else None for is_wanted in wanted)


_forward.register_autograd(_differentiate, setup_context=_save)


def _state_shape(q: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[int, ...]:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, v.shape[2], q.shape[3], v.shape[3]


def kernel_obstacle(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None) -> str | None:
    """Why our kernels will not run on these, if they will not."""
    if torch.compiler.is_compiling() or is_transformed():
        return "ours do not run under torch.compile or torch.func"
    return sm90.obstacle(q, k, v, g, beta, initial)


def _in_kernels(
    operands: Sequence[Any],
    cu_seqlens: Tensor | None,
    has_unit_keys: bool,
    scale: float | None,
    normalize: bool,
    wants_final: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, *others = operands
    width = q.shape[3]
    if normalize:  # an L2 norm is an RMS norm with a constant weight
        weight = q.new_full((width,), width**-0.5, dtype=torch.float32)
        q, k = (rms_norm(each, weight, eps=L2_EPSILON / width) for each in (q, k))
    boundaries = None if cu_seqlens is None else _checked_boundaries(cu_seqlens, q).int().contiguous()

    def plain(*given: Any) -> tuple[Tensor, Tensor]:
        return _plain(*given, boundaries, scale, False, wants_final)

    how = sm90.Settings(width**-0.5 if scale is None else float(scale), normalize or has_unit_keys)
    results: tuple[Tensor, Tensor | None] = sm90.delta_rule(plain, how, wants_final, q, k, *others, boundaries)
    return results


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet's recurrence, with the arguments of fla's `chunk_gated_delta_rule`. For each token and head:

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    q, k            [batch, length, key heads, K]; each head serves a run of consecutive value heads
    v               [batch, length, value heads, V]
    g, beta         [batch, length, value heads]; g is at most 0, and may be -inf
    scale           by default K ** -0.5
    initial_state   [batch or documents, value heads, K, V]; by default zeros
    cu_seqlens      [documents + 1], the boundaries in a batch of one row, from 0 to its length

    Returns the output, in the shape of `v` and the dtype of `q`, and the final state or None. The state is fp32, or
    fp64 if `q` is, also under autocast. So is the arithmetic, except that on Hopper bf16 inputs get GEMMs in bf16. Each
    document has a state of its own, but a NaN or an infinite value can spread to the others. Wrong boundaries on a GPU
    end in a device-side assertion.
    """
    options = scale, bool(use_qk_l2norm_in_kernel), bool(output_final_state)
    return apply_rule((q, k, v, g, beta, initial_state), options, cu_seqlens)


def apply_rule(
    operands: Sequence[Any],
    options: tuple[float | None, bool, bool],
    cu_seqlens: Tensor | None = None,
    *,
    has_unit_keys: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`options` are the scale, whether to normalise, and whether to give the final state.

    With `has_unit_keys`, an earlier op has done the normalising.
    """
    (q, k, v, g, beta, initial_state), (scale, _, output_final_state) = operands, options
    for name, value in (("q", q), ("v", v)):
        _checks.floats(name, value, q)
        if value.dim() != 4 or value.shape[2] == 0 or value.shape[3] == 0:
            raise ValueError(f"{name} must have shape [batch, length, heads > 0, size > 0], not {tuple(value.shape)}")
    if v.shape[:2] != q.shape[:2] or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"v must have the batch and length of q, {tuple(q.shape[:2])}, and a multiple of its {q.shape[2]} heads, "
            f"but has shape {tuple(v.shape)}"
        )
    for name, value, shape in (("k", k, q.shape), ("g", g, v.shape[:3]), ("beta", beta, v.shape[:3])):
        _checks.tensor(name, value)
        _checks.shaped(name, value, shape, q)
    if scale is not None:
        _checks.number("scale", scale)
    if cu_seqlens is not None:
        _checks.integers("cu_seqlens", cu_seqlens, {"documents + 1": None})
        if cu_seqlens.shape[0] < 2:
            raise ValueError(f"cu_seqlens must have at least 2 boundaries, not {cu_seqlens.shape[0]}")
        if q.shape[0] != 1:
            raise ValueError(f"cu_seqlens needs the documents in a batch of one row, but q has {q.shape[0]}")
    _checks.shaped("initial_state", initial_state, _state_shape(q, v, cu_seqlens), q)

    if not kernel_obstacle(q, k, v, g, beta, initial_state):
        return _in_kernels(operands, cu_seqlens, has_unit_keys, *options)
    out, final = (_plain if is_transformed() else _forward)(q, k, v, g, beta, initial_state, cu_seqlens, *options)
    return out, final if output_final_state else None
