"""What runs in place of written-out attention: flash attention if the mask allows it, else the softmax kernel."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse.fusion.ledger import Site
from mfuse.fusion.patterns import masks
from mfuse.fusion.patterns.heads import arrange, as_heads
from mfuse.fusion.patterns.masks import Mask, MaskRecipe, Verdict
from mfuse.fusion.patterns.scores import Step
from mfuse.ops import flash, masked_softmax

_COARSE_BIAS = "its bias is more precise than the dtype that flash attention would round it to"


class Axes(NamedTuple):
    """A tensor's axes as letters: as they are, and as they are needed."""

    given: str
    wanted: str


@dataclass(frozen=True)
class AttentionCall:
    query_axes: Axes
    key_axes: Axes
    value_axes: Axes
    result_axes: Axes
    dtype: torch.dtype
    scale: float
    dropout_p: float
    divides: list[bool]  # for each factor that is not a constant
    mask_steps: list[Step]
    recipe: MaskRecipe | None
    bias_would_round: bool
    flash_site: Site
    softmax_site: Site

    @property
    def _scale(self) -> float:
        return self.scale if self.scale > 0 else 1.0

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, factors: Sequence[Any], leads: Any, sources: Sequence[Any]
    ) -> Tensor:
        """`leads` are leading sizes: the most detailed, those at each product, and those at each mask."""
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

        build = functools.partial(self._mask, q.device, leading, mask_leads)
        verdict = self.recipe.verdict(sources, q, k, build) if self.recipe else Verdict.NOTHING_HIDDEN
        obstacle = _COARSE_BIAS if verdict is Verdict.BIAS and self.bias_would_round else verdict.value
        if isinstance(obstacle, str):
            self.flash_site.skip(obstacle)
            out = self._explicit(q, k, v, build(sources))
        else:
            needs_mask = verdict in (Verdict.BOOLEAN, Verdict.BIAS)
            mask = self._for_sdpa(build(sources), verdict) if needs_mask else None
            out = flash.attend(q, k, v, mask, self.dropout_p, verdict is Verdict.CAUSAL, self._scale)
            self.flash_site.ran()
        return arrange(out if len(value_lead) == 2 else out.reshape(*value_lead, *out.shape[2:]), *self.result_axes)

    def _mask(self, device: torch.device, leading: Any, mask_leads: Any, sources: Sequence[Any]) -> Mask:
        assert self.recipe is not None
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

    def _explicit(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        with torch._C._DisableAutocast():
            products = q @ flash.repeat_heads(k, q.shape[1]).mT
            weights = masked_softmax.softmax(
                products, scale=self._scale, mask=mask.hidden, fill=mask.fill, bias=mask.bias, dropout_p=self.dropout_p
            )
            self.softmax_site.ran()
            return weights @ flash.repeat_heads(v, q.shape[1])
