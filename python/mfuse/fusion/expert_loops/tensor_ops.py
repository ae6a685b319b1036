"""Sorts each op of the loop into one of four kinds: a view of an input, a selection, arithmetic on rows, or a write."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops import selections
from mfuse.fusion.expert_loops.outside import Outside
from mfuse.fusion.expert_loops.rows import ORIGIN, Gathered, Recorder, Rows, leading_index
from mfuse.fusion.expert_loops.values import Axis, Count, Given, Hits, Index, Mask, Selection, Symbolic
from mfuse.fusion.graph import nodes, routing_ops
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.graph.spellings import RESHAPES

_ZEROS = ("zeros", "zeros_like", "new_zeros")
_CASTS = ("to", "type", "float", "half", "bfloat16", "double", "long", "int")
_VIEWS = (RESHAPES - {"view_as"}) | {"contiguous"}


class Write(NamedTuple):
    kind: str  # "add"; "put and add", which counts a repeated row once; or "put"
    target: Given
    rebinds: str | None  # the variable that gets a new tensor, if the write is not in place
    selection: Selection
    axis: Axis
    value: Node
    conditions: Sequence[Selection]  # it is made only if none of these is empty


def _example(value: Any) -> Any:
    return value.example if isinstance(value, Given) else nodes.value(value.node)


def _items(index: Any) -> Sequence[Any]:
    return index if type(index) is tuple else (index,)


def _is_plain(arguments: Any) -> bool:
    if type(arguments) in (tuple, list):
        return all(map(_is_plain, arguments))
    return not isinstance(arguments, Symbolic)


def _column(given: Given, items: Sequence[Any]) -> int | None:
    """For `given[..., column]`, perhaps with more axes of size 1."""
    *leading, last = [each for each in items if each is not None] or [None]
    shape, is_whole = given.example.shape, given.column is None and given.masked is None
    if leading not in ([Ellipsis], [slice(None)] * (len(shape) - 1)) or len(shape) < 2 or not is_whole:
        return None
    if type(last) not in (int, slice) or shape[-1] != given.whole.shape[-1]:
        return None
    columns = range(int(shape[-1]))
    chosen = [columns[last]] if type(last) is int else columns[last]
    return chosen[0] if len(chosen) == 1 else None


class TensorOps:
    def __init__(self, outside: Outside, on_write: Callable[[Write], None]) -> None:
        self._outside, self._on_write = outside, on_write
        self.rows, self.writes = Recorder(), list[Write]()
        self.conditions: list[Selection] = []
        self.takes_gradients = True
        self.selections = 0  # ops on the ids so far

    def _write(self, kind: str, target: Any, items: Sequence[Any], value: Any, rebinds: str | None = None) -> None:
        if not isinstance(target, Given) or target.example is not target.whole or not isinstance(value, Rows):
            raise Unproved("it writes something else than an expert's results")
        selection, axis, count, rank = leading_index(target, items)
        if rank != target.example.dim() - 1 or any(each not in (slice(None), Ellipsis) for each in items[count:]):
            raise Unproved("it does not write whole rows")
        node = value.node
        if kind == "put" and (addend := self._addend(node, Gathered(target, selection, axis, len(self.writes)))):
            kind, node = "put and add", addend
        if not self.takes_gradients:
            raise Unproved("it writes without gradients")
        self.writes.append(Write(kind, target, rebinds, selection, axis, node, self.conditions))
        self._on_write(self.writes[-1])

    @staticmethod
    def _addend(total: Node, rows: Gathered) -> Node | None:
        """If the total is these rows, as they are now, plus something."""
        while nodes.is_cast(total) and nodes.dtype(total) == rows.source.whole.dtype:
            total = op(total).x
        call = op(total)
        for old, addend in (
            ((call.x, call.other), (call.other, call.x)) if call.name == "add" and call.alpha == 1 else ()
        ):
            origin = old.meta.get(ORIGIN) if isinstance(old, Node) else None
            is_same = isinstance(origin, Gathered) and origin.source is rows.source and origin[2:] == rows[2:]
            if is_same and origin and origin.selection.lines_up_with(rows.selection) and isinstance(addend, Node):
                return addend
        return None

    def store(self, target: Any, index: Any, value: Any) -> None:
        self._write("put", target, _items(index), value)

    def index_add(self, target: Any, dim: Any, index: Any, source: Any, *, rebinds: str | None = None) -> Any:
        if dim != 0 or not isinstance(index, Index):
            raise Unproved("it writes something else than an expert's results")
        self._write("add", target, [index], source, rebinds)
        return target

    def _index_put(self, target: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
        self._write("add" if accumulate is True else "put", target, indices, values)
        return target

    def _zeros(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Given:
        if self.rows.iteration is not None or kwargs.keys() - {"dtype", "device"}:
            raise Unproved("it makes a tensor inside the loop")
        given = [each.example if isinstance(each, Given) else each for each in args]
        with self._outside.fake_mode:
            zeros = getattr(given.pop(0), target)(*given, **kwargs) if type(target) is str else target(*given, **kwargs)
        return Given((), zeros, zeros)

    def _of_given(self, name: str, given: Given, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        items = _items(args[0]) if name == "getitem" else args[1:] if (name, *args[:1]) == ("index_select", 0) else ()
        if any(isinstance(each, Index | Mask) for each in items):
            return self.rows.gather(given, items, len(self.writes))
        if name == "mul" and isinstance(mask := args[0], Mask) and mask.expert is not None and not mask.is_by_token:
            is_aligned = mask.selection.order is None and given.example.shape == tuple(a and a.size for a in mask.axes)
            is_plain = given.masked is None and given.example.is_floating_point()
            masked = replace(given, example=given.example.clone(), masked=mask.selection)
            return masked if is_aligned and is_plain else None
        if not _is_plain([*args, *kwargs.values()]):
            return None
        if name == "unique" and not args and not kwargs and given.path:
            classes = routing_ops.top_k_choices(self._outside.node_of(given.path))
            return classes and Hits(given, classes, False)
        if name == "sum" and given.masked and not given.is_summed and kwargs.keys() <= {"dim", "keepdim"}:
            is_last = [*args, kwargs.get("dim")][0] in (-1, given.example.dim() - 1)
            return replace(given, example=given.example.sum(*args, **kwargs), is_summed=True) if is_last else None
        if name == "getitem" and (column := _column(given, items)) is not None:
            return replace(given, example=given.example[args[0]], column=column)
        if name == "getitem" and items and type(items[0]) is int and given.example.is_floating_point():
            member = self.rows.member(given, items[0])
            return self.rows.record(operator.getitem, (member, items[1:]), {}) if items[1:] else member
        if name == "getitem" and routing_ops.only_adds_axes(items):
            return replace(given, example=given.example[args[0]])
        if name not in _VIEWS and name not in _CASTS:
            return None
        old, new = given.example, getattr(given.example, name)(*args, **kwargs)
        is_kept = new.is_floating_point() if old.is_floating_point() else new.dtype in (old.dtype, torch.int64)
        if new.device != old.device or not is_kept or (name in _VIEWS and new.dtype != old.dtype):
            return None
        return given if new is old else replace(given, example=new, dtypes=(*given.dtypes, new.dtype))

    def _about(self, name: str, value: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Its shape and the like."""
        if name == "size":
            shape, axis = self.call("shape", None, [value], {}), [*args, *kwargs.values()]
            return shape[axis[0]] if axis else shape
        if not isinstance(value, Given | Rows):
            return None
        if isinstance(value, Rows) and value.selection and name in ("shape", "numel"):
            return value.shape if name == "shape" else Count(value.selection)
        if name in ("shape", "dtype", "device", "ndim"):
            return tuple(found) if isinstance(found := getattr(_example(value), name), torch.Size) else found
        return getattr(_example(value), name)() if name in ("dim", "numel") else None

    def call(self, name: str, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`target` is the function or the method's name, in its functional form."""
        if name in _ZEROS:
            return self._zeros(target, args, kwargs)
        if name in ("index_add_", "index_put_"):
            return (self.index_add if name == "index_add_" else self._index_put)(*args, **kwargs)
        if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Given | Rows) and not kwargs:
            name, target, args = "to", "to", (args[0], _example(args[1]).device, _example(args[1]).dtype)
        if (name == "mul" and isinstance(args[0], Mask)) or (name == "eq" and type(args[0]) is int):
            args = args[::-1]
        first, *others = args
        if (found := self._about(name, first, others, kwargs)) is not None:
            return found
        if (found := selections.apply(name, args, kwargs)) is not None:
            self.selections += 1
            return found
        if not self.takes_gradients and not (isinstance(first, Given) and not first.example.is_floating_point()):
            raise Unproved(f"it calls `{name}` without gradients")
        if isinstance(first, Given) and (found := self._of_given(name, first, others, kwargs)) is not None:
            return found
        if not isinstance(first, Given | Rows) and isinstance(first, Symbolic):
            raise Unproved(f"it calls `{name}` on a mask, an index or a count")
        if name in ("T", "mT"):
            return self.rows.record(getattr, (first, name), {})
        if name in ("relu", "silu", "dropout"):
            count = 3 if name == "dropout" else 1
            in_place, kwargs = any(args[count:]) or kwargs.get("inplace"), dict(kwargs)
            kwargs.pop("inplace", None)
            name, args = name + "_" * bool(in_place and name != "dropout"), args[:count]
        return (self.rows.record_in_place if name.endswith("_") else self.rows.record)(target, args, kwargs)
