"""Reads a traced `mask_mod` as `&`, `|` and `~` of conditions that each give a query one interval of keys.

    Condition                                          Examples
    depends on the query alone, or on the key alone    padding[b, k], k < prefix[b]
    compares a key's integer with a query's            q >= k, abs(q - k) < w, doc[q] == doc[k], q // 64 >= k // 64

Whether the keys that pass are really adjacent depends on the tensors' values. The intervals say so themselves.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse.fusion.calls import key_intervals
from mfuse.fusion.calls.key_intervals import Grid, Intervals
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op
from mfuse.fusion.patterns.library_attention.kept import Kept
from mfuse.fusion.patterns.library_attention.mask_steps import (
    BATCH,
    COMPARISONS,
    INDEXES,
    INTEGERS,
    KEY,
    QUERY,
    Steps,
    Values,
    constant,
    name_of,
)

_NEGATED = {"lt": "ge", "le": "gt", "eq": "ne", "ne": "eq", "ge": "lt", "gt": "le"}
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "ge": "le", "gt": "lt"}
_LARGEST_CONSTANT = 2**31  # so that no sum overflows
_NO_INTERVAL = "its mask_mod combines the query's index with the key's in a way that need not give an interval of keys"

Sum = dict[Node | None, int]  # each step's factor, and under None the constant


def _plus(first: Sum, second: Sum, factor: int = 1) -> Sum:
    total = {node: first.get(node, 0) + factor * second.get(node, 0) for node in first | second}
    if any(abs(each) > _LARGEST_CONSTANT for each in total.values()):
        raise Kept("its mask_mod has a constant beyond 32 bits")
    return {node: each for node, each in total.items() if each}


def _total(parts: Sum, values: Values) -> Tensor:
    found = [(values.of(node), factor) for node, factor in parts.items() if node is not None]
    number = parts.get(None, 0) + sum(each * factor for each, factor in found if not isinstance(each, Tensor))
    tensors = [each.long() if n == 1 else each.long() * n for each, n in found if isinstance(each, Tensor)]
    if not tensors:
        return torch.full((1, 1), number, device=values.grid.device)
    total: Tensor = functools.reduce(torch.add, tensors)
    return total + number if number else total


class _OneSided(NamedTuple):
    step: Node
    is_negated: bool
    is_of_keys: bool

    def narrow(self, found: Intervals, values: Values) -> Intervals:
        holds = ~values.of(self.step) if self.is_negated else values.of(self.step)
        if self.is_of_keys:
            return values.grid.among(found, holds)
        return key_intervals.intersection(found, values.grid.where_query(holds))


class _Comparison(NamedTuple):
    of_key: Sum | None  # None for its position
    relation: str
    of_query: Sum

    def narrow(self, found: Intervals, values: Values) -> Intervals:
        bound = _total(self.of_query, values)
        if self.of_key is None:
            return key_intervals.intersection(found, key_intervals.where_position(self.relation, bound))
        own = values.grid.where_value(_total(self.of_key, values), self.relation, bound)
        return key_intervals.intersection(found, own)


class _Either(NamedTuple):
    choices: tuple["_Conditions", "_Conditions"]

    def narrow(self, found: Intervals, values: Values) -> Intervals:
        return values.grid.union(*(_narrowed(found, each, values) for each in self.choices))


_Conditions = list[_OneSided | _Comparison | _Either]  # all must hold


def _narrowed(found: Intervals, conditions: _Conditions, values: Values) -> Intervals:
    # Padding between documents leaves no gap in a query's keys once they are those of its document.
    for each in sorted(conditions, key=lambda each: isinstance(each, _Either) + 2 * isinstance(each, _OneSided)):
        found = each.narrow(found, values)
    return found


def _either(first: _Conditions, second: _Conditions) -> _Conditions:
    return [_Either((first, second))] if first and second else []


class MaskMod:
    def __init__(self, graph: fx.Graph) -> None:
        self._steps = Steps(graph)
        self._conditions = self._read(self._steps.result, is_negated=False)
        self.fingerprint = self._steps.fingerprint
        self.depends_on_batch = BATCH in self._steps.axes(self._steps.result)
        self.hides_nothing = not self._conditions

    def intervals(self, grid: Grid, closed_over: Sequence[Any]) -> Intervals:
        return _narrowed(Intervals(), self._conditions, Values(self._steps, grid, closed_over))

    def _is_mixed(self, node: Any) -> bool:
        return self._steps.axes(node) >= {QUERY, KEY}

    def _read(self, node: Any, *, is_negated: bool) -> _Conditions:
        if constant(node) == int(not is_negated):
            return []
        if not nodes.is_tensor(node) or nodes.dtype(node) != torch.bool:
            raise Kept(_NO_INTERVAL)
        if not self._is_mixed(node):
            return [_OneSided(node, is_negated, KEY in self._steps.axes(node))]
        name = name_of(node)
        if name in ("to", "invert") and node.args:
            return self._read(node.args[0], is_negated=is_negated ^ (name == "invert"))
        if name in ("and", "or") and len(node.args) == 2:
            is_either = (name == "or") ^ is_negated
            # As `or_masks` starts from false.
            parts = [each for each in node.args if not (is_either and constant(each) == int(is_negated))]
            read = [self._read(each, is_negated=is_negated) for each in parts]
            return functools.reduce(_either if is_either else list.__add__, read)
        if name in COMPARISONS and op(node).name:
            difference = _plus(self._sum(op(node).x), self._sum(op(node).other), -1)
            return self._compared_with_zero(difference, _NEGATED[name] if is_negated else name)
        raise Kept(_NO_INTERVAL)

    def _sum(self, node: Any) -> Sum:
        if (number := constant(node)) is not None:
            return _plus({}, {None: number})
        if not isinstance(node, Node) or nodes.is_float(node):
            raise Kept("its mask_mod compares a query with a key in floating point")
        call = op(node)
        if not nodes.is_tensor(node) or nodes.dtype(node) not in INTEGERS:
            return {node: 1}
        if call.name in ("add", "sub") and type(call.alpha) is int:
            return _plus(self._sum(call.x), self._sum(call.other), call.alpha if call.name == "add" else -call.alpha)
        if call.name == "neg":
            return _plus({}, self._sum(call.x), -1)
        if call.name == "to" and nodes.dtype(call.x) in (torch.int32, nodes.dtype(node)):
            return self._sum(call.x)
        return {node: 1}

    def _compared_with_zero(self, difference: Sum, relation: str) -> _Conditions:
        if relation == "ne":
            return _either(*(self._compared_with_zero(difference, each) for each in ("lt", "gt")))
        mixed = [node for node in difference if node is not None and self._is_mixed(node)]
        of_key = {node: factor for node, factor in difference.items() if KEY in self._steps.axes(node)}
        if not of_key or len(mixed) > 1:
            raise Kept(_NO_INTERVAL)
        if of_key[mixed[0] if mixed else next(iter(of_key))] < 0:
            return self._compared_with_zero(_plus({}, difference, -1), _MIRRORED[relation])
        if not mixed:
            is_position = of_key == {self._steps.inputs[INDEXES.index(KEY)]: 1}
            return [_Comparison(None if is_position else of_key, relation, _plus(of_key, difference, -1))]
        if name_of(mixed[0]) != "abs" or relation == "eq" or nodes.dtype(mixed[0]) not in INTEGERS:
            raise Kept(_NO_INTERVAL)
        # |x| < y where x < y and -x < y, and |x| > y where either is.
        factor, inside = difference[mixed[0]], self._sum(mixed[0].all_input_nodes[0])
        rest = _plus(difference, {mixed[0]: factor}, -1)
        first, second = (self._compared_with_zero(_plus(rest, inside, n), relation) for n in (factor, -factor))
        return first + second if relation in ("lt", "le") else _either(first, second)
