"""Spellings of the ops that only a layer of experts is made of: sorts, counts, scatters and grouped GEMMs.

They are kept apart from `spellings.py`, because every pass takes an op that is listed there to accept any strides, and
to be as cheap out of place as in place. Neither holds for these.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import grouped_mm, nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.graph.spellings import COPIES, RESHAPES, UNKNOWN, Op

INDEX_DTYPES = (torch.int32, torch.int64)
_SORT = {"x": None, "dim": -1, "descending": False, "stable": False}
_SCATTER = dict.fromkeys(("x", "dim", "index", "source"))
_PARAMETERS: dict[str, dict[str, Any]] = {
    "sort": _SORT,
    "argsort": _SORT,
    "topk": {"x": None, "k": None, "dim": -1, "largest": True, "sorted": True},
    "histc": {"x": None, "bins": 100, "min": 0, "max": 0},
    "one_hot": {"x": None, "num_classes": -1},
    "cumsum": dict.fromkeys(("x", "dim", "dtype")),
    "scatter": _SCATTER,
    "index_copy": _SCATTER,
    "index_add": {**_SCATTER, "alpha": 1},
    "grouped_mm": dict.fromkeys(("x", "weight", "offs", "bias", "out_dtype")),
}
_FUNCTIONS = {
    getattr(home, name): name for name in _PARAMETERS for home in (torch, torch.Tensor, F) if hasattr(home, name)
}


def read(node: Any) -> Op:
    """Like `nodes.op`, which it falls back on."""
    if not isinstance(node, Node) or nodes.FROZEN in node.meta or not node.op.startswith("call_"):
        return UNKNOWN
    name = node.target if isinstance(node.target, str) else _FUNCTIONS.get(node.target, "")
    name = "grouped_mm" if grouped_mm.is_call(node) else name
    if name not in _PARAMETERS:
        return op(node)
    parameters = _PARAMETERS[name]
    given = dict(zip(parameters, node.args, strict=False)) | node.kwargs
    is_known = len(node.args) <= len(parameters) and given.keys() <= parameters.keys()
    return Op(name, parameters | given) if is_known else UNKNOWN


def is_index(node: Any) -> bool:
    return nodes.is_tensor(node) and nodes.rank(node) == 1 and nodes.dtype(node) in INDEX_DTYPES


def only_adds_axes(items: Any) -> bool:
    """For the items of an index."""
    return all(item in (None, Ellipsis, slice(None)) for item in items)


def _top_k_behind(ids: Any) -> Op | None:
    """The call whose indexes these are, in their order and as it made them. It ranks the last axis."""
    while not _torch.tensors.version(nodes.value(ids)):
        call = op(ids)
        if call.name in RESHAPES | COPIES or (call.name == "to" and nodes.dtype(ids) in INDEX_DTYPES):
            ids = call.x
            continue
        is_indexes = (call.name == "getitem" and call.index == 1) or ids.args[1:] == ("indices",)
        top_k = read(ids.args[0] if is_indexes else None)
        return top_k if top_k.name == "topk" and nodes.is_last_axis(top_k.dim, top_k.x) else None
    return None


def are_distinct(ids: Any, slots: int) -> bool:
    """Whether no token has an id twice among its `slots`."""
    top_k = _top_k_behind(ids)
    return slots == 1 or (top_k is not None and nodes.equal(nodes.value(top_k.k), slots))


def top_k_choices(ids: Any) -> int | None:
    """The number of experts, if the ids are chosen from them."""
    top_k = _top_k_behind(ids)
    return None if top_k is None else int(nodes.shape(top_k.x)[-1])


def gathered_rows(node: Node) -> tuple[Node, Node] | None:
    """(source, index) if the node is `source[index]`, perhaps with more axes of size 1."""
    call = op(node)
    if call.name == "index_select":
        return (call.x, call.index) if call.dim == 0 and is_index(call.index) else None
    if call.name != "getitem" or not nodes.is_tensor(call.x):
        return None
    index, *others = call.index if isinstance(call.index, tuple) and call.index else (call.index,)
    return (call.x, index) if is_index(index) and only_adds_axes(others) else None


def scattered_rows(node: Node) -> tuple[Node, Node, Node] | None:
    """(base, index, source) if the node is `base` after `base[index] = source`."""
    call = read(node)
    if call.name != "assign" and not (call.name == "index_copy" and call.dim == 0):
        return None
    source = call.value if call.name == "assign" else call.source
    if not is_index(call.index) or not nodes.is_tensor(source):
        return None
    is_whole = nodes.same_shape(nodes.shape(source), (*nodes.shape(call.index), *nodes.shape(node)[1:]))
    return (call.x, call.index, source) if is_whole else None


def stack_of(weight: Node, dtype: torch.dtype) -> tuple[Node, bool]:
    """A GEMM's weights before any transposition or cast to `dtype`, and whether they are [experts, inputs, outputs]."""
    is_transposed = True
    while True:
        if nodes.permutation(weight) == [0, 2, 1]:
            is_transposed = not is_transposed
        elif not (nodes.is_cast(weight) and nodes.dtype(weight) == dtype):
            return weight, is_transposed
        weight = op(weight).x
