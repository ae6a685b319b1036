"""Reads from a trace what was done to a piece, and compares that between pieces."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse._torch.tracing import Untraceable
from mfuse.fusion.calls.piecewise_attention import PiecewiseAttention
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.graph.spellings import RESHAPES

ATTENTION = "mfuse_piecewise_attention"  # in the meta of the node in SDPA's place: its `PiecewiseAttention`
_KEEP_THE_ORDER = frozenset((*RESHAPES, "contiguous", "unsqueeze", "squeeze", "getitem"))
_OTHER_WORK = "it does more with a piece than scaled_dot_product_attention"


def _without_ones(node: Node) -> list[Any]:
    return [size for size in shape(node) if not nodes.equal(size, 1)]


def _only_moves_axes(node: Node) -> bool:
    if not nodes.is_tensor(node) or not nodes.is_rearrangement(node) or not nodes.is_tensor(source := op(node).x):
        return False
    if nodes.permutation(node) is not None:
        return True
    is_alike = nodes.dtype(node) == nodes.dtype(source) and nodes.same_shape(_without_ones(node), _without_ones(source))
    return op(node).name in _KEEP_THE_ORDER and is_alike


def _chain(last: Node, among: Collection[Node]) -> list[Node]:
    """From `last` back to the first node that does more than move axes, or that the loop has not made."""
    chain = [last]
    while chain[-1] in among and _only_moves_axes(chain[-1]):
        chain.append(op(chain[-1]).x)
    return chain


class Treatment(NamedTuple):
    """Of one piece."""

    attention: Node
    chains: list[list[Node]]  # from the result to the attention, and from its query, key and value to their pieces

    @classmethod
    def of(cls, result: Node, loop: Collection[Node]) -> "Treatment":
        after = _chain(result, loop)
        if after[-1] not in loop or ATTENTION not in after[-1].meta:
            raise Untraceable(_OTHER_WORK)
        operands: Any = after[-1].args[:3]
        return cls(after[-1], [after, *(_chain(each, loop) for each in operands)])

    @property
    def settings(self) -> PiecewiseAttention:
        return self.attention.meta[ATTENTION]  # type: ignore[no-any-return]

    @property
    def sources(self) -> list[Node]:
        return [chain[-1] for chain in self.chains[1:]]


def _is_alike(general: Node, other: Node, unknown: Any, length: Any) -> bool:
    sizes = [length if nodes.equal(size, unknown) else size for size in shape(general)]
    return nodes.same_shape(sizes, shape(other)) and nodes.dtype(general) == nodes.dtype(other)


def _check_same(general: Treatment, other: Treatment, unknown: Any, length: Any) -> None:
    is_causal = general.settings.is_causal if nodes.equal(length, 1) else other.settings.is_causal
    is_same = other.settings._replace(is_causal=is_causal) == general.settings
    for ours, theirs in zip(general.chains, other.chains, strict=True):
        steps = [[(each.target, nodes.permutation(each)) for each in chain[:-1]] for chain in (ours, theirs)]
        is_same &= steps[0] == steps[1] and all(
            _is_alike(*each, unknown, length) for each in zip(ours, theirs, strict=True)
        )
    if not is_same:
        raise Untraceable("what it does with a piece depends on the piece's length")


def check(results: Sequence[Node], axis: int, loop: Collection[Node], pieces: dict[Node, Node], unknown: Any) -> None:
    """Raises unless the loop is one attention within each piece.

    results  for one token, for `unknown` tokens and for the whole row; they are joined along `axis`
    loop     the nodes that the loop has made
    pieces   for each tensor's piece of `unknown` tokens, its piece of one
    """
    single, general, whole = treatments = [Treatment.of(each, loop) for each in results]
    if [pieces.get(each) for each in general.sources] != single.sources:
        raise Untraceable("its attention takes more than the pieces")
    positions = [shape(chain[0])[-2] for chain in general.chains[1:]]
    if not all(nodes.equal(size, unknown) for size in (*positions, shape(results[1])[axis])):
        raise Untraceable("its pieces are not split and joined along the attention's tokens")
    _check_same(general, single, unknown, 1)
    _check_same(general, whole, unknown, shape(whole.attention)[-2])
    explained = {node for each in treatments for chain in each.chains for node in chain}
    if any(node not in explained and (nodes.value(node) is None or _has_tensors(node)) for node in loop):
        raise Untraceable(_OTHER_WORK)


def _has_tensors(node: Node) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _torch.pytree.leaves(nodes.value(node)))
