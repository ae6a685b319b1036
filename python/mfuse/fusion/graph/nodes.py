"""Questions about a node, answered from its op and from the fake tensor that Dynamo attached to it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from mfuse import _torch
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import spellings
from mfuse.fusion.graph.spellings import PERMUTATIONS, UNKNOWN, Op

FROZEN = "mfuse_frozen"  # in a node's meta: why no pattern may take it
MODULE = "mfuse_module"  # in a fused node's meta: the submodule that a profile gives its work to
CASTS = "mfuse_casts"  # in a fused node's meta: {input: the dtype that the op casts it to}
REPLACED = "mfuse_replaced"  # in a fused node's meta: the erased nodes whose work it does
SAVES = "mfuse_saves"  # in a fused node's meta: inputs that it keeps for the backward pass
MAY_SAVE = "mfuse_may_save"  # in the meta of an opaque piece of the model: the only arguments that it may keep
QUANTIZED = "mfuse_quantized"  # in the meta of a linear layer with a packed weight: its op's `Spec`
PLAIN_FORM = "mfuse_plain_form"  # in a fused node's meta: a `PlainForm`, if Inductor may take the op over
USER_COMPILED = "mfuse_user_compiled"  # in a node's meta: its author had it compiled
WITHOUT_DROPOUT = "mfuse_without_dropout"  # in the meta of a fused node with one dropout: a target that drops nothing
GAP = "mfuse_gap"  # in a fused node's meta: its own measure for the first call's check, and its source
ROW_WISE = "mfuse_row_wise"  # in a fused node's meta: a `RowWise`
MASKED_ATTENTION = "mfuse_masked_attention"  # in a fused node's meta: a `MaskedAttention`
NEGLIGIBLE_P = 1e-12  # for such a target: it drops nothing, and unlike 0 keeps attention on the same kernel
_NATIVE_HOMES = ("torch", "_operator", "operator", "math", "builtins")


class RowWise(NamedTuple):
    """Each row of the op's results comes from that row of some arguments alone, whose last axis has the columns."""

    arguments: tuple[int, ...] = (0,)
    ignores_positions: bool = True  # no other argument has a part for each row, as RoPE's tables do
    order: Sequence[int] | None = None  # which of their axes each of the result's is


class MaskedAttention(NamedTuple):
    """Its first arguments are the query, key and value. A query has no part in a key where the mask is false."""

    key_axes: str
    value_axes: str
    mask: Node
    site: Site


class PlainForm(NamedTuple):
    function: Callable[..., Any]  # the same in PyTorch's ops
    site: Site


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def frames_in(stack_trace: str) -> list[tuple[str, str]]:
    """The files and lines of a node's stack trace, outermost first."""
    return re.findall(r'File "([^"]+)", line (\d+)', stack_trace)


def is_native(node: Node) -> bool:
    """Whether it calls one of PyTorch's or Python's own functions, as opposed to another library's op or a subgraph."""
    if node.op != "call_function" or isinstance(node.target, _torch.aten.HigherOrderOperator):
        return node.op == "call_method"
    if isinstance(node.target, _torch.aten.OpOverload | _torch.aten.OpOverloadPacket):
        return str(node.target).partition(".")[0] in ("aten", "prims")
    return (getattr(node.target, "__module__", None) or "torch").partition(".")[0] in _NATIVE_HOMES


def op(node: Any) -> Op:
    return spellings.read(node) if isinstance(node, Node) and FROZEN not in node.meta else UNKNOWN


def value(node: Any) -> Any:
    """The example value of a node; anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_float(node: Any) -> bool:
    return is_tensor(node) and bool(value(node).is_floating_point())


def carries_gradient(node: Node) -> bool:
    """Whether a gradient could pass through it, if an input wanted one."""
    name = "" if node.op == "placeholder" else name_of(node)
    if name == "detach" or name.startswith("new_") or name.endswith("_like"):
        return False
    leaves = (leaf for leaf in _torch.pytree.leaves(value(node)) if isinstance(leaf, Tensor))
    return any(leaf.is_floating_point() or leaf.is_complex() for leaf in leaves)


def settled(sizes: torch.Size) -> torch.Size:
    """A size that was traced as a symbol, and later found to be fixed, as the number that it is."""
    if all(type(size) is int for size in sizes):
        return sizes
    given: list[Any] = list(sizes)
    return torch.Size([int(s.node.expr) if isinstance(s, torch.SymInt) and s.node.expr.is_number else s for s in given])


def shape(node: Node) -> torch.Size:
    return settled(value(node).shape)


def dtype(node: Node) -> torch.dtype:
    result: torch.dtype = value(node).dtype
    return result


def rank(node: Node) -> int:
    return len(shape(node))


def equal(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input of this graph. Adds no guard."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))


def guard_same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Guards on the answer. The inputs of an opaque call have symbols of their own, which no traced op has equated."""
    return len(first) == len(second) and all(guard_or_false(a == b) for a, b in zip(first, second, strict=True))


def broadcasts_to(small: Sequence[Any], large: Sequence[Any]) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(equal(have, 1) or equal(have, want) for have, want in pairs)


def is_last_axis(axis: Any, node: Node) -> bool:
    if isinstance(axis, list | tuple) and len(axis) == 1:
        axis = axis[0]
    return isinstance(axis, int) and axis in (-1, rank(node) - 1)


def is_vector(node: Any, like: Node) -> bool:
    """Whether `node` has one entry for each column of `like`."""
    if not is_float(node) or not 1 <= rank(node) <= rank(like):
        return False
    return equal(shape(node)[-1], shape(like)[-1]) and all(equal(size, 1) for size in shape(node)[:-1])


def is_cast(node: Any) -> bool:
    """A change of floating-point type, and nothing else. One to or from fp8 quantises, and does not count."""
    call = op(node)
    if call.name != "to" or not all(is_float(each) and dtype(each).itemsize > 1 for each in (call.x, node)):
        return False
    return bool(value(call.x).device == value(node).device)


def same_value(first: Any, second: Any) -> bool:
    """Whether two arguments are one, or the same computation written twice."""
    if first is second:
        return True
    if not isinstance(first, Node) or not isinstance(second, Node):
        return type(first) is type(second) and bool(first == second)
    if op(first).name in ("", "dropout", "empty_like", "new_empty") or op(first).name != op(second).name:
        return False
    (ours, layout), (theirs, other_layout) = (_torch.pytree.flatten((n.args, n.kwargs)) for n in (first, second))
    return first.target == second.target and layout == other_layout and all(map(same_value, ours, theirs))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def skip_casts(node: Node) -> Node:
    """The source of a chain of casts whose links have no other use. `node` itself must have at most one."""
    while is_cast(node) and len(op(node).x.users) == 1:
        node = op(node).x
    return node


def before_widening(node: Node) -> Node:
    """The source of a chain of casts that lose nothing, and whose results have no other use."""
    while len(node.users) == 1 and is_cast(node) and dtype(op(node).x).itemsize < dtype(node).itemsize:
        node = op(node).x
    return node


def permutation(node: Node) -> list[int] | None:
    """For a transposition, which axis of its input each axis of the result is."""
    call = op(node)
    if call.name not in PERMUTATIONS:
        return None
    order = list(range(rank(node)))
    if call.name == "permute":
        given = call.keywords.get("dims", call.rest)
        return [order[axis] for axis in (given[0] if isinstance(given[0], list | tuple) else given)]
    if call.name in ("t", "T"):
        return order[::-1]
    first, second = (call.dim0, call.dim1) if call.name == "transpose" else (-2, -1)
    order[first], order[second] = order[second], order[first]
    return order


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The starts and all that `neighbours` leads to from them, in graph order."""
    found = set(starts)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return sorted(found)


def gradient_path(node: Node) -> list[Node]:
    """The node and all that its gradient could flow back to, in graph order."""
    return reachable(filter(carries_gradient, [node]), lambda each: filter(carries_gradient, each.all_input_nodes))


def main_results(graph: Graph) -> dict[Node, Node]:
    """For each node, the result of the graph with the most ancestors among those that can send it a gradient.

    A node that is not listed may have none, or reach a result through a write in place.
    """
    ancestries = filter(None, map(gradient_path, graph.output_node().all_input_nodes))
    return {node: ancestry[-1] for ancestry in sorted(ancestries, key=len) for node in ancestry}


def may_learn(node: Node) -> bool:
    """Like `requires_grad`, but the same in the first pass of a reentrant checkpoint, where gradients are off."""
    return any(is_tensor(each) and value(each).requires_grad for each in gradient_path(node))


def between(source: Node, result: Node, members: Collection[Node]) -> list[Node]:
    """The members, apart from `source`, that `result` is computed from; `result` comes last."""
    return reachable([result], lambda node: (n for n in node.all_input_nodes if n in members and n is not source))


def is_private(region: Sequence[Node]) -> bool:
    """Whether nothing outside the region uses any node of it but the last."""
    inside = set(region)
    return all(user in inside for node in region[:-1] for user in node.users)


def consumers(node: Node, through: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    """Pairs (user, what it uses) at the ends of the paths that lead from `node` through the given ops."""
    for passed in reachable([node], lambda current: filter(through, current.users)):
        yield from ((user, passed) for user in passed.users if not through(user))


def is_rearrangement(node: Node) -> bool:
    call = op(node)
    if call.name == "getitem":  # with a tensor index, the gradient is a sum
        return not any(map(is_tensor, node.all_input_nodes[1:]))
    return call.name in spellings.REARRANGEMENTS


def _dtype_used(user: Node, used: Node) -> torch.dtype | None:
    if CASTS in user.meta:
        wanted: torch.dtype | None = user.meta[CASTS].get(used)
        return wanted
    is_gemm = op(user).name in spellings.MATMULS or op(user).name == "scaled_dot_product_attention"
    return dtype(user) if is_gemm or is_cast(user) else None


def needed_dtype(node: Node) -> torch.dtype:
    """The node's dtype, or the narrower one that all its consumers cast it to, as GEMMs do under autocast."""
    wanted = {_dtype_used(user, used) for user, used in consumers(node, is_rearrangement)}
    only = wanted.pop() if len(wanted) == 1 else None
    return only if only is not None and dtype(node) == torch.float32 and only.itemsize == 2 else dtype(node)


def column_range(node: Node) -> tuple[Node, int, int] | None:
    """(whole, start, stop) if `node` is a run of the columns of `whole`, however it was cut out."""
    call = op(node)
    if call.name == "narrow" and is_last_axis(call.dim, node) and isinstance(call.start, int) and call.start >= 0:
        return call.x, call.start, call.start + int(shape(node)[-1])
    if call.name != "getitem":
        return None
    cut = op(call.x)
    if cut.name in ("split", "chunk") and isinstance(call.index, int) and is_last_axis(cut.dim, node):
        start = sum(int(part.shape[-1]) for part in value(call.x)[: call.index])
        return cut.x, start, start + int(shape(node)[-1])
    if not is_tensor(call.x) or not isinstance(call.index, tuple) or len(node.all_input_nodes) > 1 or not call.index:
        return None
    *leading, last = call.index
    spans_rank = Ellipsis in leading or len(call.index) == rank(call.x)
    if not spans_rank or not isinstance(last, slice) or any(item not in (Ellipsis, slice(None)) for item in leading):
        return None
    start, stop, step = last.indices(int(shape(call.x)[-1]))
    return (call.x, start, stop) if step == 1 else None
