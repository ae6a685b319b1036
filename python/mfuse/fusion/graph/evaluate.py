"""Runs a small piece of a graph on probe values in fp64, to learn what it computes rather than how it is spelled."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.graph.spellings import Op
from mfuse.ops import activation

_UNARY = ["neg", "tanh", "sigmoid", "erf", "erfc", "exp", "sqrt", "rsqrt", "square", "reciprocal", "relu", "abs"]
# Constants typed to six digits, such as 1.41421, pass. The two forms of GELU differ a hundred times more.
_TOLERANCE = 2e-6
_Rule = Callable[[Op, Callable[[Any], Tensor]], Tensor]


def _unary(call: Op, get: Callable[[Any], Tensor]) -> Tensor:
    result: Tensor = getattr(torch, call.name)(get(call.x))
    return result


def _deviation(call: Op, get: Callable[[Any], Tensor]) -> Tensor:
    correction = int(call.unbiased is not False) if call.correction is None else call.correction
    variance = get(call.x).var(-1, keepdim=call.keepdim, correction=correction)
    return variance.sqrt() if call.name == "std" else variance


ELEMENTWISE: dict[str, _Rule] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(("to", "contiguous", "clone"), lambda call, get: get(call.x)),
    "add": lambda call, get: get(call.x) + get(call.alpha) * get(call.other),
    "sub": lambda call, get: get(call.x) - get(call.alpha) * get(call.other),
    "mul": lambda call, get: get(call.x) * get(call.other),
    "div": lambda call, get: get(call.x) / get(call.other),
    "pow": lambda call, get: get(call.x) ** get(call.other),
    "addcmul": lambda call, get: get(call.x) + get(call.value) * get(call.tensor1) * get(call.tensor2),
    "silu": lambda call, get: F.silu(get(call.x)),
    "gelu": lambda call, get: F.gelu(get(call.x), approximate=call.approximate),
}
ROW_REDUCTIONS: dict[str, _Rule] = {
    "mean": lambda call, get: get(call.x).mean(-1, keepdim=call.keepdim),
    "sum": lambda call, get: get(call.x).sum(-1, keepdim=call.keepdim),
    "norm": lambda call, get: get(call.x).norm(dim=-1, keepdim=call.keepdim),
    "normalize": lambda call, get: F.normalize(get(call.x), dim=-1, eps=call.eps),
    "var": _deviation,
    "std": _deviation,
    "layer_norm": lambda call, get: _affine(F.layer_norm(get(call.x), get(call.x).shape[-1:], eps=call.eps), call, get),
    "rms_norm": lambda call, get: _affine(
        F.rms_norm(get(call.x), get(call.x).shape[-1:], eps=_rms_eps(call)), call, get
    ),
}
# Ops that norms apply to a row's statistic.
STATISTIC_OPS: dict[str, _Rule] = {
    "clamp_min": lambda call, get: torch.maximum(get(call.x), get(call.min)),
    "clamp": lambda call, get: torch.maximum(get(call.x), get(call.min)),
    "unsqueeze": lambda call, get: get(call.x).unsqueeze(-1),
    "getitem": lambda call, get: get(call.x).unsqueeze(-1),
}
_RULES = ELEMENTWISE | ROW_REDUCTIONS | STATISTIC_OPS


def default_rms_eps(dtype: torch.dtype) -> float:
    """What `rms_norm` adds when given no eps: the resolution of the type that it computes in."""
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps


def _rms_eps(call: Op) -> float:
    return default_rms_eps(nodes.dtype(call.x)) if call.eps is None else float(call.eps)


def _affine(normalized: Tensor, call: Op, get: Callable[[Any], Tensor]) -> Tensor:
    scaled = normalized if call.weight is None else normalized * get(call.weight)
    return scaled if getattr(call, "bias", None) is None else scaled + get(call.bias)


def probe(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def activation_points() -> Tensor:
    near = torch.linspace(-12, 12, 769, dtype=torch.float64, device="cpu")
    return torch.cat((near, probe([-300, -50, 50, 300])))


def agrees(got: Tensor, expected: Tensor) -> bool:
    return torch.allclose(got, expected, rtol=_TOLERANCE, atol=_TOLERANCE)


def name_of_activation(got: Tensor) -> str | None:
    """The activation that has these values at `activation_points`."""
    points = activation_points()
    return next((name for name, function in activation.FUNCTIONS.items() if agrees(got, function(points))), None)


def constant(node: Any) -> float | None:
    """The number that every element of `node` equals, whatever the graph's inputs; else None."""
    if isinstance(node, int | float):
        return float(node)
    call = op(node)
    if not nodes.is_tensor(node) or nodes.value(node).requires_grad or nodes.value(node).is_complex():
        return None
    if call.name in ("full", "tensor"):
        single = call.value[0] if isinstance(call.value, list | tuple) and len(call.value) == 1 else call.value
        result = constant(single)
    elif call.name in ("zeros", "ones"):
        result = float(call.name == "ones")
    elif call.name in ELEMENTWISE and all(constant(source) is not None for source in node.all_input_nodes):
        result = float(ELEMENTWISE[call.name](call, lambda argument: probe(constant(argument))))
    else:
        return None
    if result is None or not (nodes.is_float(node) or math.isfinite(result)):
        return None
    return float(probe(result).to(nodes.dtype(node)))  # rounded as the model's own tensor is


def scalar(node: Any) -> float | None:
    """A constant that cannot widen what it is combined with."""
    is_single = not nodes.is_tensor(node) or (nodes.rank(node) <= 1 and nodes.equal(nodes.value(node).numel(), 1))
    return constant(node) if is_single else None


def run(region: Iterable[Node], inputs: dict[Node, Tensor]) -> Tensor:
    """The value of the region's last node. Casts count as exact, and reductions as being over the last axis."""
    values = dict(inputs)

    def get(argument: Any) -> Tensor:
        return values[argument] if argument in values else probe(scalar(argument))

    for node in region:
        result = values[node] = _RULES[op(node).name](op(node), get)
    return result


def adds_rounding(source: Node, region: list[Node]) -> bool:
    """Whether the region passes through a type coarser than both its input's and its result's, or through fp64."""
    ends = (nodes.dtype(source), nodes.dtype(region[-1]))
    coarsest = max(torch.finfo(end).eps for end in ends)
    inner = [nodes.dtype(node) for node in region]
    return any(torch.finfo(d).eps > coarsest or (d == torch.float64 and d not in ends) for d in inner)
