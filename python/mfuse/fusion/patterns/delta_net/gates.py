"""The rule's decay, where it is `-exp(A_log) * softplus(a + dt_bias)`, together with a beta that is `sigmoid(b)`."""

from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from mfuse.fusion.delta_rule.swap import KIND
from mfuse.fusion.graph import algebra, evaluate, formulas, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.delta_net.operands import is_plain
from mfuse.ops.delta import gates

_STEP, _LOG_RATE = algebra.variable("step"), algebra.variable("log_rate")
_DECAY = -algebra.apply("exp", _LOG_RATE) * _STEP
_SOFTPLUS = 1, 20  # PyTorch's beta and threshold


class _Decay(NamedTuple):
    a: Node
    a_bias: Node | None
    log_rate: Node
    softplus: Node


def _is_arithmetic(node: Node) -> bool:
    return op(node).name in evaluate.ELEMENTWISE and (op(node).name != "to" or nodes.is_cast(node))


def _is_per_head(vector: Node, like: Node) -> bool:
    return nodes.rank(vector) == 1 and nodes.is_vector(vector, like)


def _without_bias(total: Node) -> tuple[Node, Node | None]:
    """A linear layer may have taken the bias already."""
    call = op(total)
    if call.name == "add" and call.alpha == 1 and is_plain(call.x, call.other) and len(total.users) == 1:
        a, bias = map(nodes.before_widening, sorted((call.x, call.other), key=nodes.rank, reverse=True))
        if _is_per_head(bias, total):
            return a, bias
    return total, None


def _read_decay(g: Node) -> _Decay | None:
    found = nodes.reachable([g], lambda node: node.all_input_nodes if _is_arithmetic(node) else ())
    found = [node for node in found if evaluate.scalar(node) is None]
    region, leaves = list(filter(_is_arithmetic, found)), [node for node in found if not _is_arithmetic(node)]
    if len(leaves) != 2 or not is_plain(*found):
        return None
    softplus, log_rate = leaves if op(leaves[0]).name == "softplus" else reversed(leaves)
    call = op(softplus)
    if call.name != "softplus" or (call.beta, call.threshold) != _SOFTPLUS:
        return None
    formula = formulas.read(region, {softplus: _STEP, log_rate: _LOG_RATE})
    if formula is None or not algebra.same(formula, _DECAY, formulas.tolerance(g)):
        return None
    inner = nodes.before_widening(call.x)
    a, a_bias = _without_bias(inner)
    if not is_plain(a) or not nodes.same_shape(shape(a), shape(g)) or not _is_per_head(log_rate, g):
        return None
    is_exact = not evaluate.adds_rounding(a, [inner, softplus, *region])
    return _Decay(a, a_bias, log_rate, softplus) if is_exact and nodes.is_private([softplus, *region]) else None


def fuse_gates(context: Context, rule: Node, g: Node, beta: Node) -> None:
    decay = _read_decay(g) if nodes.rank(g) == 3 else None
    if decay is None:
        return
    # Beta is made later than it was written, or g is, so nothing else may be waiting for either.
    is_sigmoid = (
        op(beta).name == "sigmoid" and is_plain(beta, op(beta).x) and nodes.dtype(beta) == nodes.dtype(op(beta).x)
    )
    b = op(beta).x if is_sigmoid and list(beta.users) == list(g.users) == [rule] else None
    dtype, site = nodes.dtype(g), context.site(KIND, "decay" if b is None else "decay + beta", decay.softplus)

    def fused_gates(*tensors: Tensor) -> tuple[Tensor, ...]:
        outs, choice = gates.decay_gates(*tensors, dtype)  # type: ignore[call-arg, arg-type]
        site.ran(choice)
        return outs

    results = [g] if b is None else [g, beta]
    examples = tuple(value(each).new_empty(shape(each)) for each in results)
    fused = context.call(max(results), fused_gates, (*decay[:3], b), examples, module=site.module)
    for index, each in enumerate(results):
        context.replace_fused(each, context.item(fused, index))
