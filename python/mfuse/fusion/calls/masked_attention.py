"""Flash attention under a mask that has been classified, in the cheapest form that its kind allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import mask_shapes
from mfuse.fusion.calls.mask_shapes import Mask, MaskInfo, MaskKind, mask_info
from mfuse.fusion.patterns.masks import Build, MaskRecipe
from mfuse.ops.attention import flash, mask_guard, unfused, window_blocks
from mfuse.ops.attention.mask_guard import Assumption, Form, Masking
from mfuse.ops.attention.masks import KeyRanges
from mfuse.ops.attention.sm90 import Settings

NO_MASK = Mask(None, 0.0, None)


def _data_of_the_first(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].data


def _unversioned(tensor: Tensor) -> Tensor:
    """The guard keeps the mask for its backward pass. The model's own ops may not, so the user may overwrite it."""
    recorder = this_thread.recorder
    return tensor.data if recorder is None else recorder.looked_up([tensor], _data_of_the_first)


class MaskedAttention(NamedTuple):
    """One call, on [batch, heads, positions, width]. It holds no tensor."""

    recipe: MaskRecipe | None
    info: MaskInfo
    is_guarded: bool
    is_sparse: bool  # the kernel gets no dense mask
    dropout_p: float
    scale: float  # positive
    cap: float
    zeroes_hidden: bool  # the model applies its mask again after the softmax

    @property
    def needs_mask(self) -> bool:
        return self.is_guarded or not self.is_sparse or self.info.kind is MaskKind.SPANS

    def _masking(self, fill: float, mask_shows: bool = False) -> Masking:
        return Masking(fill, mask_shows, self.recipe is not None and self.recipe.empty_row_is_zero, self.zeroes_hidden)

    def _attend(
        self,
        mask: Mask,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        spans: Tensor | None,
        seed: Tensor | None,
    ) -> tuple[Tensor, Choice]:
        if self.is_sparse:
            key_ranges = KeyRanges(self.info.causal, self.info.window, spans)
            return flash.attend(q, k, v, key_ranges, self.dropout_p, self.scale, self.cap, seed=seed, sinks=sinks)
        if self.info.kind is MaskKind.BIAS:
            dense = mask.on_zeros().to(q.dtype)
        else:
            dense = ~mask.hidden if mask.hidden is not None and mask.bias is None else mask.on_zeros() == 0
        return flash.through_sdpa(q, k, v, dense, self.dropout_p, False, self.scale)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, visible: Tensor | None = None, sinks: Tensor | None = None
    ) -> tuple[Tensor, Choice]:
        """`mask` is `NO_MASK` unless one is needed. A guarded, sparse call can take SDPA's `visible` in its place.

        Only a sparse call takes `sinks`.
        """
        info = self.info
        has_spans = self.is_sparse and info.kind is MaskKind.SPANS
        if not self.is_guarded:
            spans = mask_shapes.spans_of(mask, q.shape[2], k.shape[2]) if has_spans else None
            return self._attend(mask, q, k, v, sinks, spans, None)
        assert self.recipe is not None
        dense_form = Form.BIAS if info.kind is MaskKind.BIAS else Form.BOOLEAN
        form = Form.SPANS if has_spans else Form.BAND if self.is_sparse else dense_form
        return mask_guard.guarded(
            lambda *operands: self._attend(mask, *operands),
            (q, k, v, sinks),
            mask.hidden if visible is None else _unversioned(visible),
            None if mask.bias is None else _unversioned(mask.bias),
            Assumption(form, info.is_finite, self.recipe.backoff.alarm_for(info)),
            self._masking(mask.fill) if visible is None else self._masking(-torch.inf, mask_shows=True),
            Settings(self.dropout_p, info.causal, info.window, self.scale, self.cap, False),
        )

    def weights(self, q: Tensor, k: Tensor, mask: Mask, sinks: Tensor | None) -> Tensor:
        """The probabilities that `run` does not form, before their dropout."""
        scores = unfused.scores(q, k, self.scale, self.cap)
        if self.needs_mask:
            return mask_guard.weights_under(scores, mask.hidden, mask.bias, self._masking(mask.fill), sinks)
        key_ranges = KeyRanges(self.info.causal, self.info.window)
        return unfused.softmax(scores, key_ranges.visible(q.shape[2], k.shape[2], q.device), sinks)


def plan(
    recipe: MaskRecipe | None,
    sources: Sequence[Any],
    build: Build,
    operands: Sequence[Tensor],
    how: tuple[float, float, float],
    *,
    zeroes_hidden: bool = False,
) -> MaskedAttention:
    """`how` is the dropout's probability, the scale and the cap. The mask's kind may be an obstacle to running it."""
    if recipe is None:
        return MaskedAttention(None, mask_info(MaskKind.PLAIN), False, True, *how, zeroes_hidden)
    (q, k, v), (_, scale, cap) = operands, how
    is_guarded = recipe.is_guarded(q, k, v)
    info = recipe.read(sources, q, k, is_guarded, build)
    is_unsure = info.is_finite and not is_guarded and not info.obstacle and q.numel() * k.numel()
    if is_unsure and mask_shapes.may_be_outweighed(build(sources), q, k, scale, cap):
        info = mask_info(MaskKind.OUTWEIGHED)
    is_plain = info.kind is MaskKind.PLAIN
    in_blocks = info.kind is MaskKind.WINDOW and window_blocks.applies(q, k, v, info.causal, info.window)
    is_sparse = is_plain or in_blocks or (info.is_intervals and (bool(cap) or not flash.kernel_obstacle(q, k, v)))
    is_certain = recipe.is_constant and not info.is_finite and not (is_sparse and info.kind is MaskKind.SPANS)
    return MaskedAttention(recipe, info, is_guarded and not is_certain, is_sparse, *how, zeroes_hidden)
