"""Questions about any call in a graph, including those that no pattern can read."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes, spellings
from mfuse.ops import lora, projection

_BODY = "mfuse_function_body"  # in the meta of a call of an autograd.Function: the graph of its forward
_NOT_FOREIGN = ("torch", "mfuse", "operator", "_operator", "builtins", "math", "einops")
_OWN_NAMESPACES = re.compile(r"(aten|prims|profiler|c10d|_c10d\w*|_dtensor)\.")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def note_function_bodies(module: fx.GraphModule, graph: fx.Graph) -> None:
    """`graph` is a copy of the module's, which holds the forward of each `autograd.Function`."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply):
        node.meta[_BODY] = getattr(module, node.args[0].target).graph


def body_of(node: Node) -> list[Node]:
    """The ops in the forward of an `autograd.Function`. Empty for any other node."""
    return [each for each in node.meta[_BODY].nodes if each.op.startswith("call_")] if _BODY in node.meta else []


def name_of(node: Node) -> str:
    """As `spellings` gives it, also for a frozen node; else the function's own. Empty for a fused op."""
    if not node.op.startswith("call_") or nodes.CASTS in node.meta:
        return ""
    spelled = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return spellings.read(node).name or spelled.partition(".")[0].removeprefix("special_").strip("_")


def _is_custom_op(node: Node) -> bool:
    is_op = isinstance(node.target, _torch.aten.OpOverload | _torch.aten.OpOverloadPacket)
    return is_op and not _OWN_NAMESPACES.match(str(node.target))


def is_foreign(node: Node) -> bool:
    """Another library's custom op, Triton kernel or untraced function."""
    if node.op != "call_function" or nodes.CASTS in node.meta:
        return False
    if _is_custom_op(node) or name_of(node).startswith("triton_kernel"):
        return True
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] not in _NOT_FOREIGN


def title_of(node: Node) -> str:
    """What to call it in a reason."""
    if _BODY in node.meta:
        inner = next(filter(is_foreign, body_of(node)), None)
        return "an autograd.Function" if inner is None else title_of(inner)
    if _is_custom_op(node):
        return "::".join(str(node.target).split(".")[:2])
    return "a Triton kernel" if name_of(node).startswith("triton_kernel") else name_of(node)


def words_of(node: Node) -> set[str]:
    """The words of an op's name and namespace, or of those of the ops in an `autograd.Function`."""
    if _BODY in node.meta:
        return set().union(*map(words_of, body_of(node)))
    return {word.lower() for word in _WORD.findall(title_of(node) if _is_custom_op(node) else name_of(node))}


def operands_of(node: Node) -> list[Node]:
    """Its tensor arguments in order, with repeats."""
    found: list[Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return list(filter(nodes.is_tensor, found))


def results_of(node: Node) -> list[torch.Tensor]:
    example = nodes.value(node)
    return [each for each in (example if isinstance(example, list | tuple) else [example]) if torch.is_tensor(each)]


def lineage(node: Node) -> Iterator[Node]:
    """The node, and then each one that it is a view, a cast, a part or a selection of."""
    current: Any = node
    while isinstance(current, Node):
        yield current
        is_passed = name_of(current) in spellings.REARRANGEMENTS | {"to", "index_select", "to_local"}
        current = current.args[0] if is_passed and current.args else None


def origin_of(node: Node) -> Node:
    *_, origin = lineage(node)
    return origin


def is_parameter(node: Node) -> bool:
    return isinstance(nodes.value(origin_of(node)), torch.nn.Parameter)


def is_linear_layer(node: Node) -> bool:
    """Also one that a pattern has joined with others."""
    is_ours = node.target in (projection.project, lora.adapted) or nodes.QUANTIZED in node.meta
    return is_ours or name_of(node) in ("linear", "addmm")
