"""What runs in place of written-out attention: flash attention if the mask allows it, else the model's own ops."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend, dropout_seeds
from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import masked_attention, probabilities
from mfuse.fusion.calls.mask_shapes import Mask, MaskInfo, MaskKind
from mfuse.fusion.calls.masked_attention import NO_MASK, MaskedAttention
from mfuse.fusion.calls.probabilities import Returned
from mfuse.fusion.checkpointing import recompute_state
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.patterns import masks, scores, sinks
from mfuse.fusion.patterns.attention_axes import arrange, as_heads
from mfuse.fusion.patterns.masks import MaskRecipe
from mfuse.fusion.patterns.scores import ScoreOp
from mfuse.ops._layout import working_dtype
from mfuse.ops.attention import flash

_SEVERAL_FORMS = "it returns its probabilities in more than one form"
_MASK_IS_LOST = "it returns its probabilities, whose dropout mask could not be drawn again in a CUDA graph"
_COARSE_BIAS = "its bias is more precise than the dtype that flash attention would round it to"


class Axes(NamedTuple):
    """A tensor's axes as letters: as they are, and as they are needed."""

    given: str
    wanted: str


def _with_sink(build: masks.Build, queries: int, keys: int, sources: Sequence[Any]) -> Mask:
    return sinks.extend_mask(build(sources), queries, keys)


def _why_no_cap(info: MaskInfo, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not info.is_intervals:
        return "its scores are soft-capped, which flash attention computes only if each query's keys are contiguous"
    is_reference = backend.device_choice(q.device) == backend.CPU_REFERENCE
    why = None if is_reference else flash.kernel_obstacle(q, k, v)
    return why and f"its scores are soft-capped, and {why}"


@dataclass
class AttentionCall:
    query_axes: Axes
    key_axes: Axes
    value_axes: Axes
    result_axes: Axes
    dtype: torch.dtype  # of flash attention's operands
    result_dtype: torch.dtype
    scale: float
    cap: float  # 0 for none
    dropout_p: float
    divides: list[bool]  # for each factor that is not a constant
    mask_steps: list[ScoreOp]
    mask_dtype: torch.dtype | None
    recipe: MaskRecipe | None
    bias_would_round: bool
    zeroes_hidden: bool
    returned: list[Returned]
    may_be_written: list[bool]  # the query and the key, before the returned probabilities are read
    as_written: Callable[..., list[Tensor]]
    flash_site: Site

    @property
    def _scale(self) -> float:
        return abs(self.scale) or 1.0

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        factors: Sequence[Any],
        leads: Any,
        shapes: Any,
        sources: Sequence[Any],
        sink: Tensor | None,
        others: Sequence[Any],
    ) -> tuple[Tensor, ...]:
        """`leads` are leading sizes: the most detailed, those at each matmul, and those at each mask.

        Returns the result, then the returned probabilities, which have these `shapes`. Only the model's own ops
        need the `others`.
        """
        leading, score_lead, value_lead, *mask_leads = leads
        given = q, k, v
        q = arrange(q.to(self.dtype) if factors and self.dtype.itemsize > 2 else q, *self.query_axes)
        for factor, divide in zip(factors, self.divides, strict=True):
            q = q / factor if divide else q * factor
        if self.scale <= 0:  # SDPA's causal kernels need a positive scale
            q = -q if self.scale else q * 0
        q = as_heads(q.to(self.dtype), score_lead, leading)
        q = flash.repeat_heads(q, math.prod(leading) // q.shape[0] if q.shape[0] else q.shape[1])
        k = as_heads(arrange(k.to(self.dtype), *self.key_axes), score_lead, leading)
        v = as_heads(arrange(v.to(self.dtype), *self.value_axes), value_lead, leading)

        build: masks.Build = functools.partial(self._mask, q.device, leading, mask_leads)
        logits = None if sink is None else sink.to(working_dtype(q.dtype)).reshape(*q.shape[:-1], 1)
        is_widened = logits is not None and not self._takes_sinks(sources, build, q, k, v)
        if logits is not None and is_widened:
            build = functools.partial(_with_sink, build, q.shape[-2], k.shape[-2])
            (q, k, v), logits = sinks.extend(q, k, v, logits / self._scale), None
        planned = self._plan(sources, build, q, k, v)
        if obstacle := self._obstacle(planned.info, q, k, v):
            self.flash_site.skip(obstacle)
            return tuple(self.as_written(*given, *factors, *sources, *([] if sink is None else [sink]), *others))
        mask = build(sources) if planned.needs_mask else NO_MASK
        returned: list[Tensor] = []
        with _torch.modes.without_autocast():
            if self.returned:
                out, *returned, choice = self._with_probabilities(
                    planned, (q, k, v), mask, logits, is_widened, sources, *shapes
                )
            else:
                out, choice = planned.run(q, k, v, mask, sinks=logits)
        self.flash_site.ran(choice)
        out = sinks.trim(out) if is_widened else out
        out = out if self.dtype == self.result_dtype else out.to(self.result_dtype)
        out = out if len(value_lead) == 2 else out.reshape(*value_lead, *out.shape[2:])
        return arrange(out, *self.result_axes), *returned

    def _plan(self, sources: Sequence[Any], build: masks.Build, *operands: Tensor) -> MaskedAttention:
        how = self.dropout_p, self._scale, self.cap
        return masked_attention.plan(self.recipe, sources, build, operands, how, zeroes_hidden=self.zeroes_hidden)

    def _takes_sinks(self, sources: Sequence[Any], build: masks.Build, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Whether our kernel will run. SDPA's have no sinks."""
        return not flash.kernel_obstacle(q, k, v) and self._plan(sources, build, q, k, v).is_sparse

    def _obstacle(self, info: MaskInfo, q: Tensor, k: Tensor, v: Tensor) -> str | None:
        """It must not depend on whether gradients are on, or two passes from one seed would draw different masks."""
        if info.obstacle:
            return info.obstacle
        if info.kind is MaskKind.BIAS and self.bias_would_round:
            return _COARSE_BIAS
        if len(self.returned) > 1:
            return _SEVERAL_FORMS
        if self.returned and self.dropout_p and not recompute_state.can_be_kept(q.device):
            return _MASK_IS_LOST
        return _why_no_cap(info, q, k, v) if self.cap else None

    def _with_probabilities(
        self,
        planned: MaskedAttention,
        heads: Sequence[Tensor],
        mask: Mask,
        logits: Tensor | None,
        is_widened: bool,
        sources: Sequence[Any],
        shape: Any,
    ) -> tuple[Tensor, Tensor, Choice]:
        q, k, v = heads
        just_before = recompute_state.RecomputeState(q.device) if self.dropout_p else None
        form, site = self.returned[0], self.flash_site
        flash_call = probabilities.FlashCall(
            planned, mask.fill, just_before, form, shape, this_thread.scope, site, is_widened
        )
        storages = {_torch.tensors.storage_of(source) for source in sources if isinstance(source, Tensor)}
        parts = mask.hidden, mask.bias
        are_given = (part is not None and _torch.tensors.storage_of(part) in storages for part in parts)
        operands = q, k, v, *parts, logits
        copied = *self.may_be_written, False, *are_given, True  # of v, only its shape counts
        snapshots = [x.clone() if x is not None and copies else x for x, copies in zip(operands, copied, strict=True)]
        # Its seed must follow from that moment.
        out, choice = dropout_seeds.pooling(planned.run, is_on=False)(q, k, v, mask, None, logits)
        return *probabilities.with_probabilities(flash_call, out, operands, snapshots), choice

    def _mask(self, device: torch.device, leading: Any, mask_leads: Any, sources: Sequence[Any]) -> Mask:
        assert self.recipe is not None
        operands = (
            scores.widened(t, self.mask_dtype) if isinstance(t, Tensor) else torch.full((), t, device=device)
            for t in self.recipe.operands(*sources)
        )
        pairs = zip(operands, mask_leads, strict=True)
        return masks.combine(
            self.mask_steps, [as_heads(operand, own, leading, broadcasts=True) for operand, own in pairs]
        )
