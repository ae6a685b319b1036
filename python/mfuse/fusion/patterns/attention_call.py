"""What runs in place of written-out attention: flash attention if the mask allows it, else the softmax kernel."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.fusion import lazy, reentrant
from mfuse.fusion.ledger import Site
from mfuse.fusion.patterns import masks, sinks
from mfuse.fusion.patterns.heads import arrange, as_heads
from mfuse.fusion.patterns.mask_shapes import Mask, Reading, Verdict, reading_of
from mfuse.fusion.patterns.masks import MaskRecipe
from mfuse.fusion.patterns.scores import Step
from mfuse.ops import _backend, flash, masked_softmax
from mfuse.ops.flash_masks import Sight

_READ = "its probabilities are read, as with output_attentions=True"
_CHECKPOINTED = "it has dropout, and returns its probabilities to a reentrant checkpoint; try use_reentrant=False"
_KERNEL_MAY_CHANGE = "the passes of a reentrant checkpoint might draw different dropout masks; try use_reentrant=False"
_OTHER_DROPOUT = (
    "these attention probabilities were computed after flash attention had run, so their dropout mask is not the one"
    " that it used; from the next step on, mfuse keeps the real ones"
)
_BYPASSED = (
    "flash attention has run without these attention probabilities, so the gradient of its result bypasses them; from"
    " the next step on, mfuse keeps the real ones"
)
_COARSE_BIAS = "its bias is more precise than the dtype that flash attention would round it to"


class Axes(NamedTuple):
    """A tensor's axes as letters: as they are, and as they are needed."""

    given: str
    wanted: str


class Returned(NamedTuple):
    """A form of the probabilities that the graph returns."""

    dtype: torch.dtype
    is_dropped: bool
    is_used: bool  # the result is computed from this very tensor


def _with_sink(build: masks.Build, queries: int, keys: int, sources: Sequence[Any]) -> Mask:
    return sinks.extend_mask(build(sources), queries, keys)


def _why_no_cap(reading: Reading, q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if not reading.is_intervals:
        return "its scores are soft-capped, which flash attention computes only if each query's keys are contiguous"
    is_reference = _backend.device_choice(q.device) == _backend.CPU_REFERENCE
    why = None if is_reference else flash.kernel_obstacle(q, k, v)
    return why and f"its scores are soft-capped, and {why}"


@dataclass
class AttentionCall:
    query_axes: Axes
    key_axes: Axes
    value_axes: Axes
    result_axes: Axes
    dtype: torch.dtype
    scale: float
    cap: float  # 0 for none
    dropout_p: float
    divides: list[bool]  # for each factor that is not a constant
    mask_steps: list[Step]
    recipe: MaskRecipe | None
    bias_would_round: bool
    zeroes_hidden: bool
    returned: list[Returned]  # in the order in which they are made
    flash_site: Site
    softmax_site: Site
    returned_were_read: bool = False

    @property
    def _scale(self) -> float:
        return self.scale if self.scale > 0 else 1.0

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
    ) -> tuple[Tensor, ...]:
        """`leads` are leading sizes: the most detailed, those at each product, and those at each mask.

        Returns the result, then the returned probabilities, which have these `shapes`.
        """
        leading, score_lead, value_lead, *mask_leads = leads
        q = arrange(q, *self.query_axes)
        for factor, divide in zip(factors, self.divides, strict=True):
            q = q / factor if divide else q * factor
        if self.scale <= 0:  # SDPA's causal kernels need a positive scale
            q = q * self.scale
        q = as_heads(q.to(self.dtype), score_lead, leading)
        q = flash.repeat_heads(q, math.prod(leading) // q.shape[0] if q.shape[0] else q.shape[1])
        k = as_heads(arrange(k.to(self.dtype), *self.key_axes), score_lead, leading)
        v = as_heads(arrange(v.to(self.dtype), *self.value_axes), value_lead, leading)

        build: masks.Build = functools.partial(self._mask, q.device, leading, mask_leads)
        if sink is not None:
            build = functools.partial(_with_sink, build, q.shape[-2], k.shape[-2])
            logits = sink.to(torch.promote_types(sink.dtype, torch.float32)).reshape(*q.shape[:-1], 1)
            q, k, v = sinks.extend(q, k, v, logits / self._scale)
        reading = self.recipe.read(sources, q, k, build) if self.recipe else reading_of(Verdict.PLAIN)
        verdict = reading.verdict
        obstacle = _COARSE_BIAS if verdict is Verdict.BIAS and self.bias_would_round else verdict.value
        if self.cap and not isinstance(obstacle, str):
            obstacle = _why_no_cap(reading, q, k, v)
        obstacle = _READ if self.returned_were_read else obstacle
        is_wide = q.shape[-1] > flash.WIDEST_COMMON_HEAD
        if self.returned and self.dropout_p and reentrant.in_either_pass():
            # Its backward pass reads them, which would take the second pass alone off flash attention.
            self.returned_were_read, obstacle = True, _CHECKPOINTED
        elif self.dropout_p and (verdict is Verdict.BIAS or is_wide) and reentrant.in_either_pass():
            # For these, SDPA's choice of a kernel can depend on whether gradients are wanted.
            obstacle = _KERNEL_MAY_CHANGE
        if isinstance(obstacle, str):
            self.flash_site.skip(obstacle)
            out, *returned = self._explicit(q, k, v, build(sources), shapes)
        else:
            out = self._flash(q, k, v, reading, sources, build)
            self.flash_site.ran()
            returned = [
                lazy.later(
                    functools.partial(self._probabilities, build, shape, form),
                    (q, k, *sources),
                    shape,
                    form.dtype,
                    self._gradient_is_wanted if form.is_used else None,
                )
                for form, shape in zip(self.returned, shapes, strict=True)
            ]
        out = out if sink is None else sinks.trim(out)
        out = out if len(value_lead) == 2 else out.reshape(*value_lead, *out.shape[2:])
        return arrange(out, *self.result_axes), *returned

    def _flash(
        self, q: Tensor, k: Tensor, v: Tensor, reading: Reading, sources: Sequence[Any], build: masks.Build
    ) -> Tensor:
        if (
            reading.verdict is Verdict.PLAIN
            or self.cap
            or (reading.is_intervals and not flash.kernel_obstacle(q, k, v))
        ):
            sight = self.recipe.sight(reading, sources, q, k, build) if self.recipe else Sight()
            return flash.attend(q, k, v, sight, self.dropout_p, self._scale, self.cap)
        mask = self._for_sdpa(build(sources), reading.verdict)
        return flash.through_sdpa(q, k, v, mask, self.dropout_p, False, self._scale)

    def _scores(self, q: Tensor, k: Tensor) -> tuple[Tensor, float]:
        """Before the mask, as a tensor and the factor that it still lacks."""
        products = q @ flash.repeat_heads(k, q.shape[1]).mT
        return ((products * (self._scale / self.cap)).tanh(), self.cap) if self.cap else (products, self._scale)

    def _gradient_is_wanted(self) -> None:
        self.returned_were_read = True
        warnings.warn(_BYPASSED, stacklevel=2)

    def _probabilities(
        self, build: masks.Build, shape: Any, form: Returned, q: Tensor, k: Tensor, *sources: Any
    ) -> Tensor:
        """Someone reads what flash attention never formed. Later steps form it in the first place."""
        self.returned_were_read = True
        hidden, fill, bias = build(sources)
        products, scale = self._scores(q, k)
        weights = masked_softmax.reference(products, hidden, bias, scale, fill, 0.0, products.dtype)
        if form.is_dropped:
            warnings.warn(_OTHER_DROPOUT, stacklevel=2)
            draws = torch.rand(weights.shape, generator=torch.Generator(q.device).manual_seed(0), device=q.device)
            weights = torch.where(draws < self.dropout_p, 0, weights / max(1 - self.dropout_p, 1e-30))
        return weights.reshape(shape).to(form.dtype)

    def _mask(self, device: torch.device, leading: Any, mask_leads: Any, sources: Sequence[Any]) -> Mask:
        if self.recipe is None:
            return Mask(None, 0.0, None)
        operands = (
            t if isinstance(t, Tensor) else torch.full((), t, device=device) for t in self.recipe.operands(*sources)
        )
        pairs = zip(operands, mask_leads, strict=True)
        return masks.combine(
            self.mask_steps, [as_heads(operand, own, leading, broadcasts=True) for operand, own in pairs]
        )

    def _for_sdpa(self, mask: Mask, verdict: Verdict) -> Tensor:
        if verdict is Verdict.BIAS:
            return mask.on_zeros().to(self.dtype)
        return ~mask.hidden if mask.hidden is not None and mask.bias is None else mask.on_zeros() == 0

    def _explicit(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, shapes: Any) -> list[Tensor]:
        """The result, then the returned probabilities."""
        later_p = 0.0 if all(form.is_dropped for form in self.returned) else self.dropout_p
        returned = []
        with _torch.modes.without_autocast():
            products, scale = self._scores(q, k)
            weights = masked_softmax.softmax(
                products,
                scale=scale,
                mask=mask.hidden,
                fill=mask.fill,
                bias=mask.bias,
                dropout_p=self.dropout_p - later_p,
            )
            self.softmax_site.ran()
            if self.zeroes_hidden and mask.hidden is not None:
                weights = weights.masked_fill(mask.hidden, 0.0)
            for form, shape in zip(self.returned, shapes, strict=True):
                if form.is_dropped:
                    weights, later_p = torch.dropout(weights, later_p, True), 0.0
                returned.append(weights.reshape(shape).to(form.dtype))
                if form.is_used:  # so that a hook on it sees the whole gradient
                    weights = returned[-1].to(weights.dtype).reshape(weights.shape)
            return [torch.dropout(weights, later_p, True) @ flash.repeat_heads(v, q.shape[1]), *returned]
