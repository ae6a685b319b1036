"""A rough estimate of the time that the ops of a forward pass take unfused, for `explain`'s shares."""

import collections
import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.context import this_thread
from mfuse.fusion.graph import nodes
from mfuse.fusion.logits.lazy import LazyTensor

_COST = "mfuse_cost"  # in a node's meta
_UNCAPTURED = "uncaptured"
_FLOPS_PER_BYTE = 250  # what an H100's tensor cores compute in 16 bits while its memory moves one byte
_GEMMS = frozenset(["linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "grouped_mm", "grouped_mm_fallback"])
_ATTENTIONS = frozenset(["scaled_dot_product_attention", "flex_attention"])


class Cost(NamedTuple):
    bytes: float  # that could be moved in its time
    is_gemm: bool = False


def _count(sizes: Iterable[Any]) -> int:
    return math.prod(_torch.fake.hint(size) or 0 for size in sizes)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.pytree.leaves(tree) if isinstance(leaf, Tensor)]


def _is_view(result: Tensor, operand: Tensor) -> bool:
    if any(
        type(t) not in (*PLAIN_TYPES, _torch.fake.FakeTensor) or t.layout != torch.strided for t in (result, operand)
    ):
        return isinstance(result, LazyTensor)
    return _torch.tensors.storage_of(result) == _torch.tensors.storage_of(operand)


def cost_of(name: str, arguments: Any, result: Any) -> Cost:
    """From an op's real or fake tensors."""
    operands, results, plain_name = _tensors(arguments), _tensors(result), name.strip("_")
    if not results or not operands:
        return Cost(0)
    if plain_name in _GEMMS and len(operands) > 1:
        left = operands[plain_name in ("addmm", "baddbmm")]
        return Cost(2 * _count((*results[0].shape, *left.shape[-1:])) / _FLOPS_PER_BYTE, is_gemm=True)
    if plain_name in _ATTENTIONS:
        return Cost(4 * _count((*operands[0].shape, operands[1].shape[-2])) / _FLOPS_PER_BYTE)
    writes_in_place = name.endswith("_") and not name.endswith("__")
    if not writes_in_place and _is_view(results[0], operands[0]):
        return Cost(0)
    # A lookup reads only the rows that it returns.
    read = results if plain_name in ("embedding", "getitem", "index_select", "gather") else operands
    return Cost(sum(_count(each.shape) * each.element_size() for each in (*read, *results)))


def price(graph: fx.Graph) -> list[fx.Node]:
    """Gives each op its cost, before any is fused, and returns them."""
    priced = [node for node in graph.nodes if node.op.startswith("call_")]
    for node in priced:
        arguments = fx.node.map_arg((node.args, node.kwargs), nodes.value)
        is_item = nodes.name_of(node) == "getitem" and not nodes.is_tensor(node.args[0])
        name = "linear" if nodes.QUANTIZED in node.meta else nodes.name_of(node)
        node.meta[_COST] = Cost(0) if is_item else cost_of(name, arguments, nodes.value(node))
    return priced


def take_costs(members: Iterable[fx.Node]) -> float:
    """For a compiled region, which may also have taken in fused ops."""
    originals = (each for node in members for each in (node, *node.meta.get(nodes.REPLACED, ())))
    return float(sum(each.meta.pop(_COST, Cost(0)).bytes for each in originals))


def by_outcome(priced: Iterable[fx.Node]) -> dict[str, float]:
    """The costs of those ops, by what has become of them. A compiled region has taken its own away."""
    totals: dict[str, float] = collections.defaultdict(float)
    for node in priced:
        cost, is_fused = node.meta.get(_COST, Cost(0)), _torch.fx.is_erased(node)
        is_gemm = cost.is_gemm and (not is_fused or nodes.op(node).name == "linear")  # the others are attention's
        totals["gemms" if is_gemm else "ours" if is_fused else "eager"] += cost.bytes
    return totals


def is_untallied() -> bool:
    """Whether the running module's uncaptured code is yet to be priced, which its first call with gradients does."""
    scope = this_thread.scope
    return scope is not None and torch.is_grad_enabled() and (scope.path, _UNCAPTURED) not in scope.fusion_log.work


def new_tally() -> dict[str, float] | None:
    if this_thread.scope is None or not is_untallied():
        return None
    this_thread.scope.note_work(_UNCAPTURED, costs := collections.defaultdict[str, float](float))
    return costs


def tally(costs: dict[str, float], name: str, arguments: Any, result: Any, *, is_ours: bool) -> None:
    cost = Cost(0)
    # Any tensor may pass here, such as one of vmap's, and an estimate is not worth the user's step.
    with _torch.modes.without_subclass_functions(), contextlib.suppress(RuntimeError, TypeError, IndexError):
        cost = cost_of(name, arguments, result)
    is_ours = is_ours or any(isinstance(each, LazyTensor) for each in _tensors(arguments))
    costs["gemms" if cost.is_gemm else "ours" if is_ours else "eager"] += cost.bytes
