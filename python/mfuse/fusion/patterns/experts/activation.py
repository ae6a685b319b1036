"""Reads what lies between an expert's GEMMs as the arguments of `ops.experts`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from mfuse.fusion.graph import algebra, formulas, nodes
from mfuse.fusion.graph.algebra import Formula
from mfuse.fusion.graph.formulas import X
from mfuse.fusion.patterns.experts.near_miss import NearMiss
from mfuse.ops.experts.activation import Activation

_UP = algebra.Atom("", "up")


class Factor(NamedTuple):
    """The gate or `up`: some columns of a projection, perhaps clamped."""

    gemm: Node
    bias: Node | None
    columns: range
    low: float | None
    high: float | None


def _up_offset(found: Formula) -> float:
    """If the formula is f(x) * (up + offset), any one term gives the offset."""
    for powers, coefficient in found.terms.items():
        if (_UP, 1) in powers:
            return found.terms.get(powers - {(_UP, 1)}, 0) / coefficient
    return 0


def _alpha(found: Formula) -> float:
    """In the normal form, sigmoid(alpha * x) holds tanh(alpha * x / 2)."""
    operands = (atom.operand.as_power() for powers in found.terms for atom, _ in powers if atom.function == "tanh")
    return next((2 * power[0] for power in operands if power), 1.0)


def _identify(found: Formula | None, is_gated: bool, tolerance: float) -> tuple[str, float, float] | None:
    """The name, alpha and up_offset. The two numbers are guesses, which the whole formula must then bear out."""
    if found is None:
        return None
    alpha, offset = _alpha(found), _up_offset(found)
    factor = algebra.of_atom(_UP) + offset if is_gated else algebra.number(1)
    with contextlib.suppress(algebra.NoNormalForm):
        if algebra.same(found, X * algebra.sigmoid(X * alpha) * factor, tolerance):
            return "silu", alpha, offset
        if name := formulas.name_of_activation(found, tolerance, factor):
            return name, 1.0, offset
    return None


def _packing(gate: Factor, up: Factor | None) -> str | None:
    width = int(nodes.shape(gate.gemm)[-1])
    if up is None or up.gemm is not gate.gemm:
        if all(each.columns == range(nodes.shape(each.gemm)[-1]) for each in (gate, up) if each):
            return None
    elif up.bias is gate.bias and width % 2 == 0:
        if (gate.columns, up.columns) == (range(width // 2), range(width // 2, width)):
            return "halves"
        if (gate.columns, up.columns) == (range(0, width, 2), range(1, width, 2)):
            return "interleaved"
    raise NearMiss("the gate must be the first half of a projection's columns, every other column, or all of them")


def _limit(gate: Factor, up: Factor | None) -> float | None:
    limit = gate.high
    bounds = (None, None) if limit is None else (-limit, limit)
    if gate.low is not None or (up is not None and (up.low, up.high) != bounds) or (limit is not None and limit <= 0):
        raise NearMiss("mfuse takes one limit, which clamps the gate from above and `up` from both sides")
    return limit


def match_activation(
    region: Sequence[Node], factors: Mapping[Node, Factor]
) -> tuple[Activation, Factor, Factor | None]:
    """Also gives the gate and `up`. `region` is elementwise, and has no other inputs than the factors and constants."""
    distinct = list(dict.fromkeys(factors.values()))
    if region and len(distinct) <= 2 and len({len(each.columns) for each in distinct}) == 1:
        for gate in distinct:
            up = next((each for each in distinct if each != gate), None)
            inputs = {node: X if each == gate else algebra.of_atom(_UP) for node, each in factors.items()}
            tolerance = formulas.tolerance(gate.gemm)
            if found := _identify(formulas.read(region, inputs), up is not None, tolerance):
                name, alpha, offset = found
                return Activation(name, _packing(gate, up), _limit(gate, up), alpha, offset), gate, up
    raise NearMiss("their activation is none of GELU, SiLU, ReLU and ReLU², plain or gated")
