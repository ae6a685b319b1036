"""Proves that grouped GEMMs' offsets count a tensor of expert ids, and reads what else is made from those ids.

An id past the last expert is another rank's. It is not counted and its row is sorted last, so no GEMM writes that row,
and a model can only mask it. A negative id would leave a row unwritten too, so no valid result depends on one.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.routing_ops import INDEX_DTYPES, gathered_rows, is_index, only_adds_axes, read
from mfuse.fusion.graph.spellings import COPIES, RESHAPES

_EXACT_DTYPES = (*INDEX_DTYPES, torch.float32, torch.float64)
_MAX_BINS = 2048  # beyond it, the rounding of fp32 could put an id into the next bin


def keeps_order(node: Node) -> bool:
    """Whether it has its input's elements, in their row-major order."""
    call = op(node)
    if call.name == "getitem" and nodes.is_tensor(call.x):
        return only_adds_axes(call.index if isinstance(call.index, tuple) else (call.index,))
    return call.name in RESHAPES | COPIES


def _flat(node: Any) -> Any:
    """For a tensor of integers: the earliest that has the same elements in the same order."""
    while keeps_order(node) or (
        op(node).name == "to" and nodes.dtype(node) in _EXACT_DTYPES and nodes.dtype(op(node).x) in INDEX_DTYPES
    ):
        node = op(node).x
    return node


def _ascending(node: Any, name: str) -> bool:
    call = read(node)
    return call.name == name and is_index(call.x) and call.dim in (0, -1) and call.descending is False


def _item_of_sort(node: Node, index: int) -> Node | None:
    call = op(node)
    return call.x if call.name == "getitem" and _ascending(call.x, "sort") and call.index == index else None


def sort_behind(order: Any) -> Node | None:
    """The sort whose permutation this is. Two sorts of the same ids may break ties in different ways."""
    order = _flat(order)
    return order if _ascending(order, "argsort") else _item_of_sort(order, 1)


def _before_sorting(node: Any) -> Node | None:
    """The ids that the node holds in ascending order."""
    node = _flat(node)
    if sort := _item_of_sort(node, 0):
        return _flat(read(sort).x)  # type: ignore[no-any-return]
    source, order = gathered_rows(node) or (None, None)
    sort = sort_behind(order)
    return _flat(source) if sort and is_index(source) and _flat(source) is _flat(read(sort).x) else None


class SortedIds(NamedTuple):
    ids: Node  # of any shape, and not sorted
    experts: int

    def is_sorted_by(self, sort: Node) -> bool:
        return _flat(read(sort).x) is self.ids

    def bias_of(self, node: Node) -> Node | None:
        """The stack of biases, if each row of the node is its expert's."""
        stack, index = gathered_rows(node) or (None, None)
        clamp = op(index)
        if clamp.name == "clamp" and clamp.min in (None, 0) and clamp.max == self.experts - 1:
            index = clamp.x
        if stack is None or _before_sorting(index) is not self.ids or nodes.rank(node) != 2:
            return None
        return stack if nodes.same_shape(shape(stack), (self.experts, shape(node)[1])) else None

    def is_mask(self, node: Node) -> bool:
        """Whether it zeroes the rows of other ranks' experts, and no others."""
        call = op(node)
        if call.name != "masked_fill" or evaluate.constant(call.value) != 0:
            return False
        if nodes.rank(call.x) != 2 or not nodes.same_shape(shape(call.mask), (shape(call.x)[0], 1)):
            return False
        test = op(_flat(call.mask))
        return test.name == "ge" and test.other == self.experts and _before_sorting(test.x) is self.ids


def _counted(counts: Node, experts: int) -> Node | None:
    call = read(_flat(counts))
    if call.name == "histc":  # with `max` equal to `min`, it would take its range from the values
        is_exact = (call.bins, call.min, call.max) == (experts, 0, experts - 1) and 1 < experts <= _MAX_BINS
        return call.x if is_exact else None
    if call.name == "sum" and call.dim == 0 and call.dtype in (None, *INDEX_DTYPES):
        one_hot = read(call.x)
        return one_hot.x if one_hot.name == "one_hot" and one_hot.num_classes == experts else None
    return None


def ids_counted_by(offsets: Node, experts: int) -> SortedIds | None:
    call = read(_flat(offsets))
    if call.name != "cumsum" or nodes.rank(call.x) != 1 or nodes.dtype(_flat(offsets)) not in INDEX_DTYPES:
        return None
    counts = call.x
    while op(counts).name == "to" and nodes.dtype(counts) in INDEX_DTYPES:  # of a histogram in floats
        counts = op(counts).x
    counted = _counted(counts, experts)
    if counted is None:
        return None
    ids = _before_sorting(counted) or _flat(counted)
    return SortedIds(ids, experts) if value(ids).dtype in INDEX_DTYPES else None
