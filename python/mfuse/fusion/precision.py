"""`fuse(model, precision="fp8")`: what sets such a model apart from any other fused one."""

from collections.abc import Iterable
from typing import Any

import torch

from mfuse.fusion.explain.fusion_log import FP8, FusionError, FusionLog
from mfuse.fusion.forward import FusedModel
from mfuse.fusion.patterns.fp8 import refusal


class _Fp8Log(FusionLog):
    precision = FP8
    _is_reviewed = False

    def settle_suspects(self) -> None:
        super().settle_suspects()
        if not self._is_reviewed and (self.captured or not self.capturable):
            self._is_reviewed = True
            if not any(kind == FP8 for kind, *_ in self.fused):
                self.warn('precision="fp8" has no effect: none of the linear layers runs in FP8')


class Fp8Model(FusedModel):
    """Pickles name this class, so a release without FP8 cannot load one and then train in another precision."""

    def __init__(self, strict: bool, vocab_sizes: frozenset[int]) -> None:
        super().__init__(strict, vocab_sizes)
        self.fusion_log = _Fp8Log(strict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fp8Model, super().__reduce__()[1]


def model_class(precision: object, devices: Iterable[torch.device]) -> type[FusedModel]:
    """Raises if the precision is unknown, or cannot be had on those devices."""
    if precision is None:
        return FusedModel
    if not isinstance(precision, str) or precision != FP8:
        raise ValueError(f'precision must be None or "fp8", not {precision!r}')
    for device in set(devices):
        if message := refusal(device):
            raise FusionError(message)
    return Fp8Model
