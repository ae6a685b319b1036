"""Makes attention right whatever its mask holds, though its kernel was chosen from an earlier look at that mask.

In every call, a kernel tests the mask against what was assumed, and derives its intervals. Where the test fails, slow
kernels overwrite the result and the gradients; otherwise they return at once. The host waits for none of this, so it
holds in a CUDA graph too, and for writes that PyTorch does not see. src/kernels/mask_guard has the kernels.
"""

import ctypes
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse._runtime import abi, backend, kernels
from mfuse._runtime.annotation import Label, bytes_of
from mfuse._runtime.backend import Choice
from mfuse._runtime.dropout_seeds import new_seed
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._layout import strided_rows
from mfuse.ops.attention import unfused
from mfuse.ops.attention.dropout_mask import keeps_from_seed
from mfuse.ops.attention.sm90 import Settings

_LABEL = Label("mask_check", "attention")
_CHECK = kernels.MaskCheck(_LABEL)
_FORWARD, _BACKWARD = kernels.AttentionRepairForward(_LABEL), kernels.AttentionRepairBackward(_LABEL)
_alarm_memory: list[Tensor] = []  # never freed: a kernel that is queued, or part of a CUDA graph, may write to it

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None], tuple[Tensor, Choice]]


class Form(enum.IntEnum):
    BAND = abi.MASK_BAND
    SPANS = abi.MASK_SPANS
    BOOLEAN = abi.MASK_BOOLEAN
    BIAS = abi.MASK_BIAS


class Assumption(NamedTuple):
    form: Form
    bounds_scores: bool  # keys are hidden by a number that large scores could outweigh
    alarm: int  # the address of a word that is set where the assumption fails


class Masking(NamedTuple):
    """What the model does with its mask: `softmax((hidden ? fill : scores) + bias)`."""

    fill: float
    mask_shows: bool = False  # the mask is true where a key is visible, and not where it is hidden
    blind_is_zero: bool = False
    zeroes_hidden: bool = False


def new_alarm(device: torch.device) -> ctypes.c_int32:
    """A word that kernels can write, and that the host can read without a wait."""
    _alarm_memory.append(torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"))
    return ctypes.c_int32.from_address(_alarm_memory[-1].data_ptr())


def can_guard(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return backend.choose(query, key, value).backend == "cuda" and key.numel() > 0 and value.numel() > 0


class _Call(NamedTuple):
    assumption: Assumption
    masking: Masking
    how: Settings

    def _shared_fields(self, operands: Sequence[Any], findings: Tensor) -> dict[str, Any]:
        """What all three kernels take. `operands` are the query, key, value, sinks, mask and bias."""
        (assumption, masking, how), (query, key, value, sinks, mask, bias) = self, operands
        _, value_heads, keys, value_size = value.shape
        mask_batch, mask_heads, _, _ = (bias if mask is None else mask).shape
        return {
            "query": query,
            "key": key,
            "sinks": sinks,
            "mask": mask,
            "bias": bias,
            "findings": findings,
            "key_heads": key.shape[1],
            "value_heads": value_heads,
            "keys": keys,
            "value_size": value_size,
            "mask_batch": mask_batch,
            "mask_heads": mask_heads,
            "mask_shows": masking.mask_shows,
            "form": assumption.form,
            "causal": how.causal,
            "window": how.window,
            "bounds_scores": assumption.bounds_scores,
            "blind_is_zero": masking.blind_is_zero,
            "zeroes_hidden": masking.zeroes_hidden,
            "scale": how.scale,
            "cap": how.cap,
            "fill": masking.fill,
        }

    def check(self, operands: Sequence[Any], findings: Tensor, spans: Tensor | None) -> None:
        query, key, _, _, mask, bias = operands
        moved_bytes = bytes_of((mask, bias, *(query, key) * self.assumption.bounds_scores))
        _CHECK(query, spans=spans, moved_bytes=moved_bytes, **self._shared_fields(operands, findings))

    def repair_result(self, operands: Sequence[Any], findings: Tensor, seed: Tensor | None, out: Tensor) -> None:
        _FORWARD(
            operands[0],
            value=operands[2],
            out=out,
            alarm=self.assumption.alarm,
            dropout_seed=seed,
            dropout_p=0 if seed is None else self.how.dropout_p,
            moved_bytes=findings.nbytes,
            **self._shared_fields(operands, findings),
        )

    def repair_gradients(
        self,
        operands: Sequence[Any],
        findings: Tensor,
        seed: Tensor | None,
        out_grad: Tensor,
        grads: Sequence[Tensor | None],
    ) -> None:
        query_grad, key_grad, value_grad, sinks_grad = grads
        _BACKWARD(
            operands[0],
            value=operands[2],
            out_grad=out_grad,
            query_grad=query_grad,
            key_grad=key_grad,
            value_grad=value_grad,
            sinks_grad=sinks_grad,
            workspace=findings.new_empty((*out_grad.shape[:3], 3)),
            alarm=self.assumption.alarm,
            dropout_seed=seed,
            dropout_p=0 if seed is None else self.how.dropout_p,
            moved_bytes=findings.nbytes,
            **self._shared_fields(operands, findings),
        )


def _repaired(call: _Call, operands: Sequence[Any], findings: Tensor, seed: Tensor | None) -> Tensor | None:
    """The result of the repair, or None if the form holds. Waits for the GPU."""
    query, _, value, *_ = operands
    out, alarm = query.new_empty((*query.shape[:3], value.shape[3])), findings.new_zeros(1, dtype=torch.int32)
    call = call._replace(assumption=call.assumption._replace(alarm=alarm.data_ptr()))
    call.repair_result(operands, findings, seed, out)
    return out if alarm.item() else None


def weights_under(
    scores: Tensor, mask: Tensor | None, bias: Tensor | None, masking: Masking, sinks: Tensor | None = None
) -> Tensor:
    """The softmax that the guard makes sure of."""
    hidden = ~mask if mask is not None and masking.mask_shows else mask
    logits = scores if hidden is None else scores.masked_fill(hidden, masking.fill)
    logits = logits if bias is None else logits + bias
    weights = unfused.softmax(logits, logits != -torch.inf if masking.blind_is_zero else None, sinks)
    return weights.masked_fill(hidden, 0) if hidden is not None and masking.zeroes_hidden else weights


def _in_pytorch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *operands, findings, seed = map(strided_rows, ctx.saved_tensors)
    (query, key, value, sinks, mask, bias), out_grad, call = operands, ctx.out_grads.pop("latest", None), ctx.call
    if out_grad is None or _repaired(call, operands, findings, seed) is None:
        return None, None, *grads, None, None, None, None
    keeps = None
    if seed is not None:
        no_bias = _for_every_score([query.new_zeros(1)], query.shape[2], key.shape[2])
        no_gap = torch.zeros_like(findings)  # which no form passes

        def repair(*operands: Tensor) -> Any:
            return _repaired(call, (*operands, None, None, *no_bias), no_gap, seed)

        keeps = keeps_from_seed(repair, query, key, value)

    def attend(q: Tensor, k: Tensor, v: Tensor, logits: Tensor | None) -> list[Tensor]:
        weights = weights_under(unfused.scores(q, k, call.how.scale, call.how.cap), mask, bias, call.masking, logits)
        return [unfused.mixed(unfused.dropped(weights, call.how.dropout_p, keeps), v)]

    found = gradients_by_rerun(attend, (query, key, value, sinks), ctx.needs_input_grad[2:6], [out_grad])
    return None, None, *found, None, None, None, None


class _RepairedGradients(torch.autograd.Function):
    """Stands before the attention, so that its backward pass comes after the attention's."""

    @staticmethod
    def forward(ctx: Any, call: _Call, out_grads: dict[str, Tensor], *tensors: Any) -> tuple[Tensor | None, ...]:
        ctx.call, ctx.out_grads = call, out_grads
        ctx.save_for_backward(*tensors)
        keep_none_grads(ctx)
        views = tuple([None if each is None else each.view_as(each) for each in tensors[:4]])
        pairs = zip(views, tensors, strict=False)
        ctx.mark_non_differentiable(*(view for view, x in pairs if x is not None and not x.requires_grad))
        return views

    @staticmethod
    @with_pytorch_backward(_in_pytorch)
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        *others, sinks_grad = given
        grads = [*(strided_rows(each) for each in others), None if sinks_grad is None else sinks_grad.contiguous()]
        if (out_grad := strided_rows(ctx.out_grads.pop("latest", None))) is not None:  # a second derivative may lack it
            *operands, findings, seed = map(strided_rows, ctx.saved_tensors)
            ctx.call.repair_gradients(operands, findings, seed, out_grad, grads)
        return None, None, *grads, None, None, None, None


_with_repaired_gradients = fast_apply(_RepairedGradients)


def _for_every_score(parts: Sequence[Tensor | None], queries: int, keys: int) -> list[Tensor | None]:
    """Both with one shape, [batch or 1, heads or 1, queries, keys]."""
    leads = [(1, 1, *part.shape[:-2])[-2:] for part in parts if part is not None]
    shape = *map(max, zip(*leads, strict=True)), queries, keys
    # Widened first: making the last axis adjacent after broadcasting would copy it for every head.
    return [None if part is None else strided_rows(part.expand(*part.shape[:-1], keys)).expand(shape) for part in parts]


def guarded(
    attend: Attend,
    operands: Sequence[Any],
    mask: Tensor | None,
    bias: Tensor | None,
    assumption: Assumption,
    masking: Masking,
    how: Settings,
) -> tuple[Tensor, Choice]:
    """`attend(query, key, value, sinks, spans, seed)`, or the right result if the assumption does not hold.

    It gets the mask's spans if the form is that of spans, and a seed for our attention kernel if there is dropout.
    """
    query, key, value, sinks = *map(strided_rows, operands[:3]), operands[3]
    bias = bias.float() if bias is not None and bias.dtype == torch.float64 else bias
    parts = _for_every_score((mask, bias), query.shape[2], key.shape[2])
    call, findings = _Call(assumption, masking, how), query.new_empty(abi.MASK_FINDINGS, dtype=torch.float32)
    spans = None
    if assumption.form is Form.SPANS:
        rows = max(len(part) for part in parts if part is not None)
        spans = query.new_empty((rows, query.shape[2], 2), dtype=torch.int32)
    call.check((query, key, value, sinks, *parts), findings, spans)

    seed = new_seed("flash attention", query, how.dropout_p)
    out_grads: dict[str, Tensor] = {}
    inputs = _with_repaired_gradients(call, out_grads, query, key, value, sinks, *parts, findings, seed)
    out, choice = attend(inputs[0], inputs[1], inputs[2], inputs[3], spans, seed)
    out = strided_rows(out)
    call.repair_result((query, key, value, sinks, *parts), findings, seed, out)
    if out.grad_fn is not None:
        index = out.output_nr
        out.grad_fn.register_prehook(lambda grads: out_grads.update(latest=grads[index]))
    return out, choice
