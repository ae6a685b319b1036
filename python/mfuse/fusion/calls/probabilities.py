"""Attention probabilities that a block returns, though flash attention never formed them.

Most callers drop them, so they are a lazy tensor, computed from flash attention's own operands and dropout mask. In the
backward pass they lie beside flash attention, as a second way from the result to the queries and keys:

    query, key -> flash attention ------> _Switch -> result
              \\-> _Form -> probabilities -/

Once anything has used them, `_Switch` sends the result's gradient the lower way, past any hook. No call depends on an
earlier one, so both passes of a checkpoint run alike.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse.fusion.calls.mask_shapes import Mask, MaskKind
from mfuse.fusion.calls.masked_attention import MaskedAttention
from mfuse.fusion.checkpointing.recompute_state import RecomputeState, can_be_kept
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.logits import lazy
from mfuse.ops._autograd import gradients_by_rerun
from mfuse.ops.attention import dropout_mask, unfused

_USED = "its probabilities are read, as with output_attentions=True, so they are computed beside flash attention"


@dataclass
class Returned:
    """The form in which the graph returns the probabilities."""

    dtype: torch.dtype
    is_dropped: bool
    is_used: bool  # the result is computed from this very tensor
    is_lazy: bool = True  # which changes neither what is saved nor what is drawn


@dataclass
class FlashCall:
    """One call of flash attention, without the tensors that a checkpoint would want to free."""

    attention: MaskedAttention
    fill: float  # of its mask, whose tensors are among the operands
    before_dropout: RecomputeState | None  # just before the call, if it has dropout
    form: Returned
    shape: tuple[int, ...]
    scope: Scope | None
    site: Site
    is_widened: bool  # by a first query and a first key, which stand for sinks (patterns/sinks.py)
    is_wanted: bool = False
    _keeps: Tensor | None = None

    def want(self) -> None:
        if not self.is_wanted:
            self.is_wanted = True
            if self.scope is not None:
                self.scope.note(self.site, _USED)

    def _dropped(self, weights: Tensor, q: Tensor, k: Tensor, v: Tensor, hidden: Any, bias: Any) -> Tensor:
        if self.before_dropout is None:
            return weights
        if self._keeps is None:
            with self.before_dropout.restored(), _torch.modes.without_autocast():
                mask = Mask(hidden, self.fill, bias)
                if self.attention.info.kind is MaskKind.BIAS:
                    added = mask.on_zeros()
                    mask = Mask(None, 0.0, torch.zeros_like(added, requires_grad=added.requires_grad))
                self._keeps = dropout_mask.dropout_keeps(lambda q, k, v: self.attention.run(q, k, v, mask)[0], q, k, v)
        return unfused.dropped(weights, self.attention.dropout_p, self._keeps)

    def probabilities(self, q: Tensor, k: Tensor, v: Tensor, hidden: Any, bias: Any, sinks: Tensor | None) -> Tensor:
        with _torch.modes.without_autocast():
            weights = self.attention.weights(q, k, Mask(hidden, self.fill, bias), sinks)
        weights = self._dropped(weights, q, k, v, hidden, bias) if self.form.is_dropped else weights
        weights = weights[..., 1:, 1:] if self.is_widened else weights
        return weights.reshape(self.shape).to(self.form.dtype)

    def result(self, probabilities: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Any) -> Tensor:
        added = int(self.is_widened)
        weights = probabilities.reshape(*q.shape[:2], q.shape[2] - added, k.shape[2] - added)
        weights = F.pad(weights, (1, 0, 1, 0)) if added else weights
        weights = weights if self.form.is_dropped else self._dropped(weights, q, k, v, *mask)
        return unfused.mixed(weights.to(v.dtype), v)


class _Probabilities(lazy.LazyTensor):
    _flash_call: FlashCall

    def gradient_is_wanted(self) -> None:
        self._flash_call.want()

    def cannot_be_lazy(self) -> None:
        self._flash_call.form.is_lazy = False


def _read(flash_call: FlashCall, operands: list[Any]) -> Tensor:
    flash_call.want()
    return flash_call.probabilities(*operands)


class _MakeProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flash_call: FlashCall, snapshots: list[Any], *operands: Any) -> Tensor:
        ctx.flash_call, ctx.is_second_pass = flash_call, annotation.in_backward()
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        if not flash_call.form.is_lazy:
            with _torch.modes.without_dispatch_modes():  # a selective checkpoint counts the ops of its passes
                return _read(flash_call, snapshots).detach()
        like = torch.empty(flash_call.shape, dtype=flash_call.form.dtype, device="meta")
        result = _Probabilities._shaped(like, operands[0].device, functools.partial(_read, flash_call, snapshots))
        result._flash_call = flash_call
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        # A reentrant checkpoint hands zeros to the results that got no gradient.
        if grad is None or (ctx.is_second_pass and can_be_kept(grad.device) and not grad.any()):
            return (None,) * len(ctx.needs_input_grad)
        ctx.flash_call.want()

        def form(*operands: Any) -> list[Tensor]:
            return [ctx.flash_call.probabilities(*operands)]

        return None, None, *gradients_by_rerun(form, ctx.saved_tensors, ctx.needs_input_grad[2:], [grad])


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flash_call: FlashCall, operands: Any, result: Tensor, _probabilities: Tensor, _v: Tensor
    ) -> Any:
        ctx.flash_call = flash_call
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        flash_call = ctx.flash_call
        if grad is None or not flash_call.is_wanted:
            return None, None, grad, None, None
        q, k, v, *mask, sinks = ctx.saved_tensors

        def mix(probabilities: Tensor, values: Tensor) -> list[Tensor]:
            return [flash_call.result(probabilities, q, k, values, *mask)]

        inputs = flash_call.probabilities(q, k, v, *mask, sinks), v
        return None, None, None, *gradients_by_rerun(mix, inputs, ctx.needs_input_grad[3:], [grad])


def with_probabilities(
    flash_call: FlashCall, result: Tensor, operands: tuple[Any, ...], snapshots: list[Any]
) -> tuple[Tensor, Tensor]:
    """Flash attention's result, and its probabilities.

    `operands` are the query, key, value, the mask's two parts and the sinks. `snapshots` are the same, in memory that
    nobody will write to.
    """
    probabilities = _MakeProbabilities.apply(flash_call, snapshots, *operands)  # type: ignore[no-untyped-call]
    if flash_call.form.is_used and result.requires_grad:
        result = _Switch.apply(flash_call, operands, result, probabilities, operands[2])  # type: ignore[no-untyped-call]
    return result, probabilities
