"""Reads a traced `score_mod` that only scales or soft-caps the scores."""

import torch
from torch import fx

from mfuse.fusion.graph import evaluate, formulas, nodes
from mfuse.fusion.graph.algebra import Formula
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.patterns.library_attention.kept import Kept


def _factor_of_score(formula: Formula) -> float | None:
    power = formula.as_power()
    return power[0] if power is not None and not power[1].function and power[2] == 1 else None


def scale_and_cap(graph: fx.Graph) -> tuple[float, float]:
    """A score `z` becomes `scale * z`, or `cap * tanh(scale * z / cap)` unless the cap is 0."""
    score, result = graph.find_nodes(op="placeholder")[0], graph.output_node().args[0]
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    # FlexAttention's scores are fp32, whatever dtype they were traced in.
    rounds = any(op(node).name == "to" and nodes.dtype(node) != torch.float32 for node in steps)
    found = formulas.X if result is score and not steps else None
    if steps and result is steps[-1] and not rounds and all(op(node).name in evaluate.ELEMENTWISE for node in steps):
        found = formulas.read(steps, {score: formulas.X})
    if found is not None and (power := found.as_power()) is not None:
        outer, atom, exponent = power
        if scale := _factor_of_score(found):
            return scale, 0.0
        if atom.function == "tanh" and exponent == 1 and (inner := _factor_of_score(atom.operand)):
            return outer * inner, abs(outer)
    raise Kept("its score_mod does more than scale or soft-cap the scores")
