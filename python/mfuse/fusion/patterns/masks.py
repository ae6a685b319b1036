"""Masks are data. This cuts their making out of a graph, and remembers what their real values have shown."""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import as_function
from mfuse.fusion.graph.nodes import op, value
from mfuse.fusion.graph.spellings import PRODUCTS
from mfuse.fusion.patterns import mask_shapes
from mfuse.fusion.patterns.mask_shapes import Mask, Reading, Verdict, reading_of
from mfuse.fusion.patterns.scores import FACTORS, Step
from mfuse.fusion.stamps import stamp
from mfuse.ops import _backend, _native
from mfuse.ops.flash_masks import Sight

_MOST_READINGS, _MOST_SPANS = 4096, 4  # for one source
_Item = TypeVar("_Item")
_ByOwner = weakref.WeakKeyDictionary[Any, collections.OrderedDict[Hashable, _Item]]
_NOTHING: dict[Hashable, Any] = {}
_COSTLY = PRODUCTS | {"dropout", "softmax", "scaled_dot_product_attention"}


Build = Callable[[Sequence[Any]], Mask]


def total_scale(steps: Sequence[Step]) -> float:
    return float(math.prod(step.amount for step in steps if step.kind == "scale"))


def combine(steps: Sequence[Step], operands: Sequence[Tensor]) -> Mask:
    """`operands` are the tensors of the steps that have one."""
    mask, remaining = Mask(None, 0.0, None), iter(operands)
    for step in steps:
        hidden, fill, bias = mask
        if step.kind == "scale":
            mask = Mask(hidden, fill * step.amount, None if bias is None else bias * step.amount)
        elif step.kind in FACTORS:
            factor = next(remaining)
            mask = Mask(hidden, 0.0, mask.on_zeros() * factor if step.kind == "times" else mask.on_zeros() / factor)
        elif step.kind == "add":
            added = next(remaining)
            added = added if added.is_floating_point() else added.float()
            added = added if step.amount == 1 else added * step.amount
            mask = Mask(hidden, fill, added if bias is None else bias + added)
        elif bias is None and (hidden is None or fill == step.amount):
            mask = Mask(next(remaining) if hidden is None else hidden | next(remaining), step.amount, None)
        else:
            more = next(remaining)
            mask = Mask(
                more if hidden is None else hidden | more, 0.0, torch.where(more, step.amount, mask.on_zeros().float())
            )
    return mask


class _Scores(NamedTuple):
    """What a mask is applied to."""

    device: torch.device
    batch: int
    heads: int
    queries: int
    keys: int

    @classmethod
    def of(cls, query: Tensor, key: Tensor) -> "_Scores":
        batch, heads, queries, _ = query.shape
        return cls(query.device, batch, heads, queries, key.shape[2])

    def key(self, sources: Sequence[Any]) -> Hashable | None:
        """Equal keys mean equal masks. None on the CPU, where a fresh look costs no wait."""
        if _backend.device_choice(self.device) == _backend.CPU_REFERENCE:
            return None
        stamps = [stamp(source) for source in sources]
        return None if None in stamps else (self, *stamps)


def _remember(tables: _ByOwner[_Item], owner: Any, key: Hashable, item: _Item, most: int) -> None:
    table = tables.get(owner)
    if table is None:
        table = tables[owner] = collections.OrderedDict()
    table[key] = item
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)


class MaskRecipe:
    """The part of a graph that builds a mask, cut out so that it runs only when its result is needed.

    A look at the mask waits for the GPU, so what it shows is remembered for as long as the tensors that the mask is
    built from stay unwritten. Dispatch modes do not see a look: a selective checkpoint would keep its results, and hand
    them to the model's own ops in a recomputation that does not look again.
    """

    def __init__(self, operands: Sequence[Node], blind_is_zero: bool) -> None:
        """`blind_is_zero`: a query whose every key is hidden by -inf gets zeros, as from SDPA."""

        def is_inside(node: Node) -> bool:
            is_cheap = op(node).name not in _COSTLY and bool(op(node).name)
            return is_cheap and not (nodes.is_tensor(node) and value(node).requires_grad)

        members = nodes.reachable(operands, lambda node: node.all_input_nodes if is_inside(node) else ())
        self.sources = [node for node in members if not is_inside(node)]
        self.operands = as_function(self.sources, filter(is_inside, members), operands)
        self._learned = any(map(nodes.may_learn, operands))
        self._blind_is_zero = blind_is_zero
        self._from_buffers = all(not nodes.is_tensor(n) or _torch.dynamo.is_buffer(n) for n in self.sources)
        # Both go with a source of their mask, so what is known of a batch does not outlive it.
        self._known: _ByOwner[Reading] = weakref.WeakKeyDictionary()
        self._spans: _ByOwner[Tensor] = weakref.WeakKeyDictionary()

    def read(self, sources: Sequence[Any], query: Tensor, key: Tensor, build: Build) -> Reading:
        """`build` makes the mask from the sources, and must hold on to no tensor."""
        decide = functools.partial(self._read, _Scores.of(query, key), build)
        recorder = _native.observer.current
        reading: Reading = decide(sources) if recorder is None else recorder.decided(sources, decide)
        return reading

    def sight(self, reading: Reading, sources: Sequence[Any], query: Tensor, key: Tensor, build: Build) -> Sight:
        """What stands for a mask that has this reading, which must be one of intervals."""
        spans = None
        if reading.verdict is Verdict.SPANS:
            fetch, recorder = functools.partial(self._spans_of, _Scores.of(query, key), build), _native.observer.current
            spans = fetch(sources) if recorder is None else recorder.looked_up(sources, fetch)
        return Sight(reading.causal, reading.window, spans)

    def _keep_spans(self, key: Hashable, sources: Sequence[Any], spans: Tensor) -> None:
        _remember(self._spans, self._owner(sources), key, spans, _MOST_SPANS)

    def _owner(self, sources: Sequence[Any]) -> Any:
        return next((source.untyped_storage() for source in sources if isinstance(source, Tensor)), self)

    def _spans_of(self, scores: _Scores, build: Build, sources: Sequence[Any]) -> Tensor:
        key = scores.key(sources)
        spans = None if key is None else self._spans.get(self._owner(sources), _NOTHING).get(key)
        if spans is None:
            with _torch.modes.without_dispatch_modes():
                spans = mask_shapes.spans_of(build(sources), scores.queries, scores.keys)
            if key is not None:
                self._keep_spans(key, sources, spans)
        return spans

    def _read(self, scores: _Scores, build: Build, sources: Sequence[Any]) -> Reading:
        key = scores.key(sources)
        known = None if key is None else self._known.get(self._owner(sources), _NOTHING).get(key)
        if scores.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if known is None or not self._from_buffers:  # a replay may be given other inputs
                return reading_of(Verdict.UNREADABLE)
            # The graph would outlive the spans, so it reads the mask itself.
            return reading_of(Verdict.BOOLEAN) if known.verdict is Verdict.SPANS else known
        if known is None:
            with _torch.modes.without_dispatch_modes():
                mask = build(sources)
                known, spans = mask_shapes.read(
                    mask, scores.queries, scores.keys, learned=self._learned, blind_is_zero=self._blind_is_zero
                )
            if key is not None and known.verdict is Verdict.SPANS:
                self._keep_spans(key, sources, spans)
        if key is not None:
            _remember(self._known, self._owner(sources), key, known, _MOST_READINGS)
        return known


class Recipes:
    """Layers of one graph that apply the same mask share its verdict."""

    def __init__(self, blind_is_zero: bool = False) -> None:
        self._blind_is_zero = blind_is_zero
        self._recipes: dict[tuple[Any, ...], MaskRecipe] = {}

    def of(self, steps: list[Step]) -> MaskRecipe | None:
        operands = [step.operand for step in steps if step.operand is not None]
        key = tuple(step[:3] for step in steps)
        if operands and key not in self._recipes:
            self._recipes[key] = MaskRecipe(operands, self._blind_is_zero)
        return self._recipes.get(key)
