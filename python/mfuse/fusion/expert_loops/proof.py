"""Proves that a loop's writes add up to one layer of experts."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops.loop import Loop, Scores, Stack, positions_of
from mfuse.fusion.expert_loops.outside import Outside
from mfuse.fusion.expert_loops.rows import ORIGIN, Gathered, Member
from mfuse.fusion.expert_loops.tensor_ops import Write
from mfuse.fusion.expert_loops.values import ROWS, Axis, Given, Path
from mfuse.fusion.graph import evaluate, nodes, routing_ops
from mfuse.fusion.graph.nodes import op, shape
from mfuse.fusion.patterns.experts.layer import Layer, Reader, keeps_values
from mfuse.fusion.patterns.experts.near_miss import NearMiss
from mfuse.fusion.patterns.experts.sorted_ids import keeps_order

_NOT_ALIKE = "its experts differ in more than their weights"
_NOT_AN_MLP = "what it writes is not an MLP of an expert's tokens, times one routing weight"
_OTHER_WEIGHTS = "its routing weights are not those of the same tokens and slots"


class _Reader(Reader):
    """For one expert's matrices."""

    def is_gemm(self, node: Node) -> bool:
        call = op(node)
        return call.name in ("linear", "matmul") and (nodes.rank(call.x), nodes.rank(self.weight_of(node))) == (2, 2)

    def weight_of(self, gemm: Node) -> Any:
        return op(gemm).weight if op(gemm).name == "linear" else op(gemm).other

    def stack_of(self, gemm: Node) -> tuple[Node, bool]:
        weight, is_transposed = self.weight_of(gemm), op(gemm).name == "matmul"
        while (is_turned := nodes.permutation(weight) == [1, 0]) or keeps_values(weight, self.dtype):
            weight, is_transposed = op(weight).x, is_transposed != is_turned
        return weight, is_transposed

    def projection(self, node: Node) -> tuple[Node, Node | None] | None:
        call = op(node := self.unchanged(node))
        if self.is_gemm(node):
            bias = getattr(call, "bias", None)
            return node, bias and self.unchanged(bias)
        if call.name != "add" or call.alpha != 1 or not all(map(nodes.is_float, (call.x, call.other))):
            return None
        for gemm, bias in itertools.permutations(map(self.unchanged, (call.x, call.other))):
            if self.is_gemm(gemm) and getattr(op(gemm), "bias", None) is None and ORIGIN in bias.meta:
                return gemm, bias
        return None


def _source(node: Node, dtype: torch.dtype) -> Node:
    """The earliest node with the same elements in the same order."""
    while keeps_order(node) or keeps_values(node, dtype):
        node = op(node).x
    return node


def _is_exact(given: Given, dtype: torch.dtype) -> bool:
    return not any(evaluate.is_lossier(each, dtype) for each in given.dtypes if each != given.whole.dtype)


def _gathered(node: Node, write: Write, dtype: torch.dtype) -> Gathered | None:
    origin = node.meta.get(ORIGIN)
    if not isinstance(origin, Gathered) or not origin.source.path or not _is_exact(origin.source, dtype):
        return None
    return origin if origin.selection.lines_up_with(write.selection) else None


def _layer(write: Write) -> tuple[Layer, Node | None]:
    """Also gives the factor, which is [rows, 1]."""
    width = shape(write.value)[-1]
    behind = nodes.reachable([write.value], lambda node: node.all_input_nodes)
    down = next(filter(_Reader(torch.float32).is_gemm, reversed(behind)), None)
    if down is None or shape(write.value) != (ROWS, width) or width != write.target.whole.shape[-1]:
        raise Unproved(_NOT_AN_MLP)
    reader, factor = _Reader(nodes.dtype(down)), None
    result = _source(write.value, reader.dtype)
    if (call := op(result)).name == "mul" and all(map(nodes.is_float, (call.x, call.other))):
        factor, scaled = sorted((call.x, call.other), key=lambda each: shape(each) != (ROWS, 1))
        if (shape(factor), shape(scaled)) != ((ROWS, 1), (ROWS, width)):
            raise Unproved(_NOT_AN_MLP)
        result = _source(scaled, reader.dtype)
    found = reader.projection(result)
    if found is None or found[0] is not down or shape(down) != (ROWS, width):
        raise Unproved(_NOT_AN_MLP)
    try:
        layer = reader.layer(down)
    except NearMiss as miss:
        raise Unproved(str(miss)) from None
    if reader.projection(layer.result) != found:
        raise Unproved(_NOT_AN_MLP)
    return layer, factor


def _column(factor: Node, dtype: torch.dtype) -> tuple[Node, int | None]:
    """The rows that it is, or that it is this column of."""
    node = _source(factor, dtype)
    call = op(node)
    if call.name != "getitem" or not nodes.is_tensor(call.x) or len(node.all_input_nodes) != 1:
        return node, None
    rows = _source(call.x, dtype)
    if len(shape(rows)) != 2 or shape(call.x) != shape(rows) or type(call.index) is not tuple:
        raise Unproved(_OTHER_WEIGHTS)
    first, *others = [each for each in call.index if each is not None]
    if first not in (slice(None), Ellipsis) or len(others) != 1 or type(others[0]) not in (int, slice):
        raise Unproved(_OTHER_WEIGHTS)
    chosen = range(shape(rows)[1])[others[0]]
    return rows, chosen if type(chosen) is int else chosen[0]


class Term(NamedTuple):
    """What one write adds."""

    write: Write
    layer: Layer
    x: Given
    scores: Given | None
    readings: set[tuple[str, int]]  # each way to find the routing weight that fits this write: (by what, columns)
    counts_once: bool  # a token that has the id twice


def _readings(write: Write, factor: Node, dtype: torch.dtype) -> tuple[Gathered, set[tuple[str, int]]]:
    rows, column = _column(factor, dtype)
    if (origin := _gathered(rows, write, dtype)) is None:
        raise Unproved(_OTHER_WEIGHTS)
    source, ids, (slots, tokens) = origin.source, write.selection.ids, write.axis
    is_by_token, is_single = origin.axis == write.axis, nodes.value(rows).numel() == ROWS
    if source.masked is not None:
        is_own = source.masked.covers(write.selection) and source.masked.ids.column is None and ids.column is None
        if not (is_own and source.is_summed and is_by_token and is_single and source.column is None):
            raise Unproved(_OTHER_WEIGHTS)
        return origin, {("slot", int(slots))} if source.whole.numel() == tokens * slots else set()
    if is_single and source.column is None:
        is_by_slot = origin.axis == Axis(1, slots * tokens) and ids.column is None
        return origin, {("slot", int(slots))} if is_by_slot else {("token", 1)} if is_by_token else set()
    if not is_by_token or (source.column is None) == (column is None or is_single):
        raise Unproved(_OTHER_WEIGHTS)
    column, width = (source.column, source.whole.shape[-1]) if is_single else (column, shape(rows)[1])
    fits = {"slot": column == ids.column, "expert": column == write.selection.expert}
    return origin, {(name, int(width)) for name, is_right in fits.items() if is_right}


def term_of(write: Write) -> Term:
    """Each write is read as it comes, so that most other loops are refused at their first expert."""
    layer, factor = _layer(write)
    rows, (slots, tokens), ids = _source(layer.rows, layer.dtype), write.axis, write.selection.ids
    x = _gathered(rows, write, layer.dtype)
    if x is None or x.axis != write.axis or shape(rows) != shape(layer.rows) or x.source.column is not None:
        raise Unproved("an expert's results do not go to the tokens that it has read")
    if slots * tokens != ids.example.numel() or (ids.column is not None and slots != 1) or x.source.masked:
        raise Unproved("an expert's results do not go to the tokens that have its id")
    if not all(each.covers(write.selection) for each in write.conditions):
        raise Unproved("whether an expert runs depends on the tokens of another")
    scores, readings = (None, {("none", 0)}) if factor is None else _readings(write, factor, layer.dtype)
    selections = write.selection, x.selection, *([scores.selection] if scores else [])
    counts_once = any(each.is_by_token for each in selections) or bool(scores and scores.source.masked)
    counts_once |= write.kind != "add" and bool(slots != 1)
    return Term(write, layer, x.source, scores and scores.source, readings, counts_once)


def _alike(values: Sequence[Any], reason: str = _NOT_ALIKE) -> Any:
    if not all(each == values[0] for each in values):
        raise Unproved(reason)
    return values[0]


def _span(numbers: set[int]) -> range:
    return range(min(numbers), max(numbers) + 1)


def _parameter(members: Sequence[Node], dtype: torch.dtype, places: dict[Path, int]) -> Stack | tuple[int, ...]:
    """From the one that each expert has."""
    origins = [each.meta.get(ORIGIN) for each in members]
    known = [each for each in origins if isinstance(each, Member) and _is_exact(each.source, dtype)]
    if len(known) < len(members):
        raise Unproved("an expert's weights are computed inside the loop")
    _alike([(each.source.whole.dtype, each.source.whole.device, each.source.example.shape) for each in known])
    if all(each.at is None and each.source.example.shape == each.source.whole.shape for each in known):
        return tuple(places[each.source.path] for each in known)
    stack = known[0].source
    if [(each.source.path, each.at) for each in known] != [(stack.path, at) for at in range(len(stack.example))]:
        raise Unproved("its experts do not take the matrices of one stack in their order")
    return Stack(places[stack.path], tuple(map(int, stack.example.shape)))


def _parameters(by_expert: Sequence[Sequence[Layer]], places: dict[Path, int]) -> dict[str, Any]:
    """Each expert has a layer for each slot that is looped over."""
    first, found = by_expert[0][0], {}
    for name, node in first.parameters.items():
        wanted = shape(first.parameters[name.replace("bias", "weight")])
        outputs = wanted[-1] if name.replace("bias", "weight") in first.transposed else wanted[0]
        if name.endswith("bias") and shape(node) != (outputs,):
            raise Unproved(_NOT_AN_MLP)
        by_slot = zip(*by_expert, strict=True)
        found[name] = _alike([_parameter([x.parameters[name] for x in each], first.dtype, places) for each in by_slot])
    _alike([type(each) for each in found.values()], "some of its weights are stacked, and others are not")
    return found


def _check_target(write: Write, outside: Outside, read: set[int]) -> None:
    target, paths = write.target, list(outside.operands)
    storages = [_torch.tensors.storage_of(nodes.value(outside.node_of(paths[at]))) for at in read]
    if _torch.tensors.storage_of(target.whole) in storages or len(target.path) > 1:
        raise Unproved("it writes to a tensor that it also reads, or to an attribute")
    if not target.whole.is_contiguous() or not target.whole.is_floating_point():
        raise Unproved("its result is not a contiguous tensor of floats")


def _has_every_expert(experts: range, ids: Node | None) -> bool:
    choices = routing_ops.top_k_choices(ids)
    return choices is not None and experts.start <= 0 and choices <= experts.stop


def prove(terms: Sequence[Term], outside: Outside) -> Loop:
    if not terms:
        raise Unproved("it writes nothing")
    writes, places = [each.write for each in terms], {path: at for at, path in enumerate(outside.operands)}
    first, layer, ids = terms[0], terms[0].layer, writes[0].selection.ids
    _alike([(t.layer.activation, t.layer.dtype, t.layer.transposed, list(t.layer.parameters)) for t in terms])
    _alike([(w.kind, id(w.target), w.rebinds, w.axis, bool(w.conditions)) for w in writes], "its writes are not alike")
    _alike([(t.x.path, t.scores and t.scores.path, t.write.selection.ids.path) for t in terms], "it has several inputs")
    by_column = _alike([each.selection.ids.column is not None for each in writes])

    layers = {(t.write.selection.expert, t.write.selection.ids.column or 0): t.layer for t in terms}
    experts, columns = (_span({key[at] for key in layers}) for at in range(2))
    if not len(writes) == len(layers) == len(experts) * len(columns):
        raise Unproved("it does not run each expert once")
    slots = int(ids.whole.shape[-1] if by_column else first.write.axis.stride)
    columns = columns if by_column else range(slots)
    if len(columns) < slots and any(each.ids.column is None for write in writes for each in write.conditions):
        raise Unproved("whether an expert runs depends on slots that it does not take")
    if first.write.kind == "put" and len(columns) > 1:
        raise Unproved("a token's experts overwrite each other's results")
    if any(t.counts_once for t in terms) and not routing_ops.are_distinct(outside.node_of(ids.path), slots):
        raise Unproved(
            "it would count an id that a token has twice only once, and the ids are not straight from `topk`"
        )
    readings = set.intersection(*(t.readings for t in terms))
    if not readings:
        raise Unproved(_OTHER_WEIGHTS)

    parameters = _parameters(
        [[layers[expert, at] for at in (columns if by_column else [0])] for expert in experts], places
    )
    scores = None if first.scores is None else Scores(places[first.scores.path], *max(readings))
    x, target = places[first.x.path], places.get(first.write.target.path)
    read = {x, places[ids.path], *positions_of(parameters), *([scores.position] if scores else [])}
    _check_target(first.write, outside, read)
    _alike(
        [nodes.value(outside.node_of(path)).device for path, at in places.items() if at in read], "it has two devices"
    )
    return Loop(
        x=x,
        width=shape(layer.rows)[1],
        ids=places[ids.path],
        slots=slots,
        columns=columns,
        experts=experts,
        scores=scores,
        parameters=parameters,
        transposed=layer.transposed,
        activation=layer.activation,
        dtype=layer.dtype,
        detail=layer.detail,
        target=target,
        overwrites=first.write.kind == "put",
        skips_empty=bool(first.write.conditions),
        may_skip_all=bool(first.write.conditions) and not _has_every_expert(experts, outside.node_of(ids.path)),
    )
