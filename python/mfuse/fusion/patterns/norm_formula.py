"""Finds the norm that a region computes: fits a formula to a few probes, then checks it on rows of every size."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import evaluate
from mfuse.ops import norm

_TOLERANCE = 1e-7


class Fit(NamedTuple):
    formula: norm.Formula
    weight: Node | None
    bias: Node | None


def _candidates(function: Callable[[Tensor], Tensor], width: int) -> tuple[list[norm.Formula], float]:
    """Formulas that agree with the function on huge and on tiny rows, and the deviation at which eps matters."""
    row = torch.zeros(width, dtype=torch.float64, device="cpu")
    row[0], row[1] = 1, -1
    root_mean_square = math.sqrt(2 / width)
    gain, tiny_gain = float(function(row * 1e40)[0]), float(function(row * 1e-60)[0])
    if not (0 < gain < math.inf and 0 < tiny_gain < math.inf):
        return [], 0
    scale, floor = (1 / (gain * root_mean_square)) ** 2, 1e-60 / tiny_gain
    if not 1e-10 < scale < 1e10 or floor > 1e6:  # a linear map, such as centring alone, is the limit of a norm
        return [], 0
    scale, floor = 1.0 if abs(scale - 1) < _TOLERANCE else scale, floor if floor > 1e-40 else 0.0
    places = [{"eps": float(f"{floor**2:.12g}")}, {"outer_eps": floor}, {"least_deviation": floor}]
    kinds = (norm.LAYER_NORM, norm.RMS_NORM)
    return [norm.Formula(kind, variance_scale=scale, **place) for kind in kinds for place in places], floor


def fit(source: Node, region: Sequence[Node], vectors: Sequence[Node], width: int) -> Fit | None:
    """`vectors` are the region's other inputs, each with an entry per column."""
    if len(vectors) > 2 or width < 2:
        return None
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float64, device="cpu")

    for weight, bias in dict.fromkeys(itertools.permutations([*vectors, *[None] * (2 - len(vectors))])):

        def function(
            rows: Tensor,
            times: Tensor | float = 1,
            plus: Tensor | float = 0,
            roles: tuple[Node | None, ...] = (weight, bias),
        ) -> Tensor:
            given = {node: evaluate.probe(v) for node, v in zip(roles, (times, plus), strict=True) if node is not None}
            return evaluate.run(region, {source: rows, **given})

        formulas, floor = _candidates(function, width)
        sizes = evaluate.probe([1e-9, 1e-6, 1e-3, 0.1, 1, 30, 1e4, 1e8, *[floor * f for f in (0.3, 1, 3) if floor]])
        rows = (random(len(sizes), width) + random(len(sizes), 1)) * sizes[:, None]
        times, plus = (1.0 if weight is None else random(width)), (0.0 if bias is None else random(width))
        got = function(rows, times, plus)
        for formula in formulas:
            expected = norm.normalize(rows, formula) * times
            error = (got - plus - expected).abs().amax(-1)
            if got.shape == rows.shape and (error <= _TOLERANCE * expected.abs().amax(-1) + 1e-14).all():
                return Fit(formula, weight, bias)
    return None
