"""The gated delta rule's kernels for Hopper: their launchers and their autograd function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse._runtime import abi, annotation, backend, by_size, held_back, kernels, launch, limits
from mfuse._runtime.context import this_thread
from mfuse._runtime.launch import Flops
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, only_wanted, with_pytorch_backward
from mfuse.ops._layout import tma_heads

_LABEL = annotation.Label("gated_delta_rule", "linear-attention")
_FORWARD = kernels.DeltaRuleForward(_LABEL, aligned=True)
_BACKWARD = kernels.DeltaRuleBackward(_LABEL, aligned=True)
_PACK = 8  # elements in 16 bytes

Plain = Callable[..., Sequence[Tensor | None]]  # the rule in PyTorch's ops, from q, k, v, g, beta and the state


class Settings(NamedTuple):
    scale: float
    has_unit_keys: bool  # but for their rounding


def obstacle_in_form(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """Why the kernels cannot take these shapes and dtypes on this device, if they cannot. The tensors may be fake."""
    fits = q.shape[3] <= abi.DELTA_MOST_KEY_COLUMNS and not (q.shape[3] | v.shape[3]) % _PACK
    if not (fits and q.dtype == k.dtype == v.dtype == torch.bfloat16):
        return "ours take bf16, heads in multiples of 8 columns, and keys of up to 128"
    return None if backend.has_hopper_kernels(q.device) else "ours need a Hopper GPU"


def obstacle(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None) -> str | None:
    return obstacle_in_form(q, k, v) or backend.choose(q, k, v, g, beta, initial).fallback_reason


def _workspace(v: Tensor, documents: int, backward: bool) -> Tensor:
    return by_size.workspace(v, launch.workspace_bytes, "delta_rule", *v.shape, documents, backward)


def _flops(k: Tensor, v: Tensor, backward: bool) -> Flops:
    """The recurrence's, as `Meter` counts them."""
    flops = limits.DELTA_FLOPS_PER_ELEMENT * v.numel() * k.shape[3] * (2 if backward else 1)
    is_recomputed = not backward and this_thread.recorder is None and annotation.in_backward()
    return flops, 0 if is_recomputed else flops


def _state(given: Tensor | None) -> Tensor | None:
    return None if given is None else given.float().contiguous()


def _shared_fields(operands: Sequence[Any], how: Settings, backward: bool) -> dict[str, Any]:
    q, k, v, g, beta, initial, boundaries = operands
    return {
        "q": tma_heads(q),
        "k": tma_heads(k),
        "v": tma_heads(v),
        "g": g[..., None],
        "beta": beta[..., None],
        "initial_state": _state(initial),
        "boundaries": boundaries,
        "key_heads": k.shape[2],
        "key_size": k.shape[3],
        "documents": 0 if boundaries is None else len(boundaries) - 1,
        "scale": how.scale,
        "unit_keys": how.has_unit_keys and held_back.allows(held_back.UNIT_KEYS, k.device),
        "flops": _flops(k, v, backward),
    }


def _in_pytorch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return (
        None,
        None,
        None,
        *gradients_by_rerun(ctx.plain, ctx.saved_tensors[:6], ctx.needs_input_grad[3:9], grads),
        None,
    )


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plain: Plain, how: Settings, wants_final: bool, *operands: Any
    ) -> tuple[Tensor, Tensor | None]:
        """`operands` are q, k, v, g, beta, the initial state or None, and the boundaries in int32 or None."""
        (_, k, v, *_), shared = operands, _shared_fields(operands, how, backward=False)
        out, chunks, final = v.new_empty(v.shape), _workspace(v, shared["documents"], False), None
        if wants_final:
            final = v.new_empty(
                (shared["documents"] or len(v), v.shape[2], k.shape[3], v.shape[3]), dtype=torch.float32
            )
        _FORWARD(v, out=out, final_state=final, chunks=chunks, **shared)
        ctx.save_for_backward(*operands, chunks)
        ctx.plain, ctx.how = plain, how
        keep_none_grads(ctx)
        return out, final

    @staticmethod
    @with_pytorch_backward(_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor | None, final_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        *operands, chunks = ctx.saved_tensors
        (_, _, v, _, _, initial, _), shared = operands, _shared_fields(operands, ctx.how, backward=True)
        q_grad, k_grad, v_grad, g_grad, beta_grad = (each.new_empty(each.shape) for each in operands[:5])
        initial_grad = initial.new_empty(initial.shape, dtype=torch.float32) if ctx.needs_input_grad[8] else None
        _BACKWARD(
            v,
            out_grad=v.new_zeros(v.shape) if out_grad is None else tma_heads(out_grad),
            final_state_grad=_state(final_grad),
            q_grad=q_grad,
            k_grad=k_grad,
            v_grad=v_grad,
            g_grad=g_grad[..., None],
            beta_grad=beta_grad[..., None],
            initial_state_grad=initial_grad,
            chunks=chunks,
            workspace=_workspace(v, shared["documents"], True),
            **shared,
        )
        grads = None if out_grad is None else q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad
        return only_wanted(ctx, None, None, None, *grads)


delta_rule = fast_apply(DeltaRule)
