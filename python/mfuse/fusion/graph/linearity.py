"""Proves that a graph's results are linear in some of its inputs: f(a + b) is f(a) + f(b), to rounding."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import fx
from torch.fx import Node

from mfuse.fusion.graph import nodes

# Linear in their first argument, if no other depends on the inputs.
_IN_THE_FIRST = """
    neg negative pos positive truediv div divide true_divide sum mean cumsum clone contiguous detach getitem
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat permute transpose t
    chunk split unbind narrow select flip roll tril triu gather index_select to type type_as float double half bfloat16
"""
_FIRST = frozenset(_IN_THE_FIRST.split())
_PRODUCTS = ("mul", "multiply", "matmul", "mm", "bmm", "einsum")
_SUMS = ("add", "sub", "subtract")
_JOINS = ("cat", "concat", "stack")
_OF_THE_FORM = ("empty_like", "ones_like", "zeros_like", "full_like", "new_empty", "new_ones", "new_zeros", "new_full")
_LIKE_THE_SECOND = ("view_as", "reshape_as", "expand_as", "type_as")


def is_zero(term: Any) -> bool:
    return nodes.name_of(term) in ("zeros_like", "new_zeros", "zeros") if isinstance(term, Node) else term == 0


def _values_read(node: Node) -> list[Node]:
    """With repeats. Asking for a tensor's shape or dtype reads no values."""
    name, found = nodes.name_of(node), list[Node]()
    if name in _OF_THE_FORM or name in ("size", "numel", "dim"):
        return []
    fx.node.map_arg((node.args[:1] if name in _LIKE_THE_SECOND else node.args, node.kwargs), found.append)
    return found


def _keeps_linear(node: Node, linear: Collection[Node]) -> bool:
    name, given = nodes.name_of(node), [each for each in _values_read(node) if each in linear]
    args: Any = node.args

    def all_linear(terms: Iterable[Any]) -> bool:
        return all((isinstance(term, Node) and term in linear) or is_zero(term) for term in terms)

    if not nodes.is_native(node) or not args or not {"dim", "keepdim", "dtype", "alpha"}.issuperset(node.kwargs):
        return False
    if nodes.is_tensor(node) and not (nodes.is_float(node) and nodes.dtype(node).itemsize > 1):
        return False
    if name in _FIRST or (name == "getattr" and args[1] in ("T", "mT")):
        return given == [args[0]]
    if name == "masked_fill":
        return len(args) == 3 and given == [args[0]] and is_zero(args[2])
    if name == "where":
        return len(args) == 3 and all_linear(args[1:] if node.op == "call_function" else args[::2])
    if name in _SUMS:
        return len(args) == 2 and all_linear(args)
    return all_linear(args[0]) if name in _JOINS else name in _PRODUCTS and len(given) == 1


def is_linear(graph: fx.Graph, inputs: Collection[Node], results: Iterable[Node]) -> bool:
    linear = set(inputs)
    for node in graph.nodes:
        if node.op.startswith("call_") and not linear.isdisjoint(_values_read(node)):
            if not _keeps_linear(node, linear):
                return False
            linear.add(node)
    return all(result in linear or is_zero(result) for result in results)
