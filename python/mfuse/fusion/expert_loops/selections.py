"""The ops by which a loop finds an expert's tokens. Each rule gives None for a call that it does not know."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops.values import Axis, Count, Counts, Given, Hit, Hits, Index, IsEmpty, Mask, Selection
from mfuse.fusion.graph.routing_ops import INDEX_DTYPES

_SYNONYMS = {"greater": "gt", "not_equal": "ne", "reshape": "view", "ravel": "flatten", "argwhere": "nonzero"}
_MEANS_EMPTY = {("eq", 0): True, ("le", 0): True, ("lt", 1): True, ("ne", 0): False, ("gt", 0): False, ("ge", 1): False}
_KEEP_VALUES = ("contiguous", "long", "int", "cpu", "tolist")


def merged(axes: Sequence[Axis | None]) -> Axis:
    """The coordinate that these are the digits of."""
    known = [each for each in axes if each is not None]
    pairs = itertools.pairwise(known)
    if not known or len(known) < len(axes) or any(a.stride != b.stride * b.size for a, b in pairs):
        raise Unproved("it takes the axes of the ids in another order")
    return Axis(known[-1].stride, math.prod(each.size for each in known))


def _axes_of(ids: Given) -> tuple[Axis, ...]:
    sizes = ids.example.shape
    return tuple(Axis(math.prod(sizes[at + 1 :]), size) for at, size in enumerate(sizes))


def _flat(args: Sequence[Any]) -> list[Any]:
    """For sizes or axes, which may be given one by one or as a list."""
    return list(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)


def _flattens(name: str, args: Sequence[Any]) -> bool:
    return (name, _flat(args)) in (("flatten", []), ("view", [-1]))


def _of_ids(ids: Given, name: str, args: Sequence[Any]) -> Any:
    if ids.example.dtype not in INDEX_DTYPES or not ids.example.dim() or len(args) != 1 or type(args[0]) is not int:
        return None
    if name == "eq":
        return Mask(ids, _axes_of(ids), args[0])
    if name == "one_hot" and args[0] > 0:
        return Mask(ids, (*_axes_of(ids), None), None, args[0], is_bool=False)
    return Counts(ids, args[0], has_all=False) if name == "bincount" else None


def _reduced(mask: Mask, name: str, args: Sequence[Any]) -> Any:
    if any(type(axis) is not int for axis in _flat(args)):  # `keepdim`
        return None
    rank = len(mask.axes)
    reduced = {range(rank)[axis] for axis in _flat(args)} or set(range(rank))
    left = tuple(each for at, each in enumerate(mask.axes) if at not in reduced)
    if left == (None,):
        return Counts(mask.ids, mask.classes) if name == "sum" else None
    if not left and mask.expert is not None:
        return Count(mask.selection) if name == "sum" else IsEmpty(mask.selection, True)
    slots = mask.axes[min(reduced)]
    if name == "any" and len(reduced) == 1 and slots is not None and slots.stride == 1 and left:
        return replace(mask, axes=left, is_bool=True, is_by_token=True)
    return None


def _expert_of(mask: Mask, index: Any) -> Mask | None:
    items = list(index) if type(index) is tuple else [index]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (len(mask.axes) - len(items) + 1)
    chosen = [at for at, each in enumerate(items) if each != slice(None)]
    if len(chosen) != 1 or type(expert := items[chosen[0]]) is not int or mask.axes[chosen[0]] is not None:
        return None
    axes = tuple(each for each in mask.axes if each is not None)
    return replace(mask, axes=axes, expert=range(mask.classes)[expert])


def _of_mask(mask: Mask, name: str, args: Sequence[Any]) -> Any:
    axes = list(mask.axes)
    if name == "permute" and sorted(each % len(axes) for each in _flat(args)) == list(range(len(axes))):
        return replace(mask, axes=tuple(axes[each] for each in _flat(args)))
    if name == "transpose":
        axes[args[0]], axes[args[1]] = axes[args[1]], axes[args[0]]
        return replace(mask, axes=tuple(axes))
    if name in ("T", "t"):
        return replace(mask, axes=tuple(axes[::-1]))
    if name == "getitem":
        return _expert_of(mask, *args)
    if name in ("sum", "any"):
        return _reduced(mask, name, args)
    if (name, *args) in (("bool",), ("gt", 0), ("eq", 1), ("ne", 0)):
        return replace(mask, is_bool=True)
    if _flattens(name, args):
        return replace(mask, axes=(merged(axes),))
    known = tuple(each for each in axes if each is not None)
    if mask.expert is None or (name, *args) not in (("where",), ("nonzero",), ("nonzero", True), ("nonzero", False)):
        return None
    if name == "nonzero" and not any(args):
        return Index(mask.selection, known, is_matrix=True)
    return tuple(Index(mask.selection, (each,)) for each in known)


def _of_matrix(index: Index, name: str, args: Sequence[Any]) -> Any:
    columns = tuple(Index(index.selection, (each,)) for each in index.axes)
    if name == "unbind" and args in ([1], [-1]):
        return columns
    if name == "getitem" and type(args[0]) is tuple and len(args[0]) == 2 and args[0][0] in (slice(None), Ellipsis):
        return columns[args[0][1]] if type(args[0][1]) is int else None
    is_squeezed = _flattens(name, args) or (name == "squeeze" and args in ([1], [-1]))
    return columns[0] if is_squeezed and len(columns) == 1 else None


def _of_index(index: Index, name: str, args: Sequence[Any]) -> Any:
    if name == "shape":
        return Count(index.selection), *[len(index.axes)] * index.is_matrix
    if name == "numel":
        return Count(index.selection)
    if index.is_matrix:
        return _of_matrix(index, name, args)
    if name in _KEEP_VALUES and not args:
        return index
    (stride, size), number = index.axes[0], args[0] if len(args) == 1 else None
    if name not in ("floordiv", "mod") or not isinstance(number, int | torch.SymInt) or number < 1 or size % number:
        return None
    return Index(index.selection, (Axis(stride, number) if name == "mod" else Axis(stride * number, size // number),))


def _of_count(count: Count, name: str, args: Sequence[Any]) -> Any:
    if name == "item":
        return count
    means_empty = _MEANS_EMPTY.get((name, args[0])) if len(args) == 1 and type(args[0]) is int else None
    return None if means_empty is None else IsEmpty(count.selection, not means_empty)


def _of_counts(counts: Counts, name: str, args: Sequence[Any]) -> Any:
    if (name in _KEEP_VALUES and not args) or (name, *args) in (("bool",), ("gt", 0), ("ne", 0)):
        return counts
    if name == "getitem" and type(args[0]) is int and 0 <= args[0] < counts.classes:
        return Count(Selection(counts.ids, args[0]))
    if not counts.has_all:
        return None
    if (name, *args) in (("where",), ("nonzero", True)):
        return (Hits(counts.ids, counts.classes, False),)
    return Hits(counts.ids, counts.classes, True) if (name, *args) == ("nonzero",) else None


def _of_hits(hits: Hits, name: str, args: Sequence[Any]) -> Any:
    if name in _KEEP_VALUES and not args:
        return hits
    is_squeezed = _flattens(name, args) or (name == "squeeze" and args in ([1], [-1]))
    return replace(hits, is_matrix=False) if is_squeezed else None


def _of_hit(hit: Hit, name: str, args: Sequence[Any]) -> Any:
    return hit.expert if (name, *args) in (("item",), ("getitem", 0)) else None


_RULES: dict[type, Callable[[Any, str, Sequence[Any]], Any]] = {
    Given: _of_ids,
    Mask: _of_mask,
    Index: _of_index,
    Count: _of_count,
    Counts: _of_counts,
    Hits: _of_hits,
    Hit: _of_hit,
    IsEmpty: lambda test, name, _: test if name == "item" else None,
}
# The one keyword that each op may have. It then stands for the next positional argument.
_KEYWORDS = {"one_hot": "num_classes", "bincount": "minlength", "nonzero": "as_tuple"}


def apply(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, rule = _SYNONYMS.get(name, name), _RULES.get(type(args[0]))
    if rule is None or kwargs.keys() - {_KEYWORDS.get(name, "dim")} or (name == "bincount" and not kwargs):
        return None
    return rule(args[0], name, [*args[1:], *kwargs.values()])
