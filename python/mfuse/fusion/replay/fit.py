"""Finds how a tape's numbers follow from its inputs' shapes, from the tapes of a few shapes. The arithmetic is exact.

A shape is a list of features, such as 1, the length, the rows, and rows x length. Each number must be one linear
combination of them in all samples, and two samples more than it takes to find that combination must bear it out.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import sympy  # type: ignore[import-untyped]

_SPARE_SAMPLES = 2
# On fewer values of a size, one of its powers that is no feature can equal a combination of those that are.
_LEAST_VALUES = 4


class Misfit(Exception):
    """Some number is no linear combination of the features."""


class Sample(NamedTuple):
    features: Sequence[int]
    numbers: Sequence[int]


def _borne_out(samples: Sequence[Sample]) -> list[Sample]:
    """Those that follow from the others. A lone batch of another size, for one, proves nothing about that size."""
    relations = sympy.Matrix(list(set(zip(*(sample.features for sample in samples), strict=True)))).nullspace()
    if len(relations) < _SPARE_SAMPLES:
        return []
    return [sample for index, sample in enumerate(samples) if any(relation[index] for relation in relations)]


class Fit:
    """`terms` are the distinct features and numbers, so that a shape's few dozen stand for a tape's thousands."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        features = list(zip(*(sample.features for sample in samples), strict=True))
        numbers = list(zip(*(sample.numbers for sample in samples), strict=True))
        varying = (column for column in numbers if min(column) != max(column))
        terms = {column: index for index, column in enumerate(dict.fromkeys([*features, *varying]))}
        self._feature_terms = [terms[column] for column in features]
        # For each number, its term, or None if it is a constant.
        self.number_terms = [terms[column] if min(column) != max(column) else None for column in numbers]

        reduced, pivots = sympy.Matrix(list(terms)).T.rref()
        if max(pivots) > max(self._feature_terms):
            raise Misfit
        self._pivots = [self._feature_terms.index(pivot) for pivot in pivots]
        self._divisor = math.lcm(*(each.q for each in reduced))
        self._weights = [[int(each * self._divisor) for each in row[: len(pivots)]] for row in reduced.T.tolist()]
        # What all samples have in common, such as being multiples of 8, may have decided what their tapes do.
        self._lattices = [(column[0], math.gcd(*(each - column[0] for each in column))) for column in terms]
        self._values = [sorted(set(column)) for column in features]

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Fit | None":
        """None while there are too few."""
        return cls(found) if (found := _borne_out(samples)) else None

    def terms_for(self, features: Sequence[int], reach: int) -> list[int] | None:
        """None unless the samples vouch for this shape. No feature may be over `reach` times beyond theirs."""
        for feature, values in zip(features, self._values, strict=True):
            is_in_reach = values[0] <= feature * reach and feature <= values[-1] * reach
            if not (feature in values if len(values) < _LEAST_VALUES else is_in_reach):
                return None
        given, terms = [features[at] for at in self._pivots], []
        for weights, (origin, step) in zip(self._weights, self._lattices, strict=True):
            term, rest = divmod(sum(map(operator.mul, weights, given)), self._divisor)
            if rest or (step and (term - origin) % step):
                return None
            terms.append(term)
        return terms if [terms[at] for at in self._feature_terms] == list(features) else None
