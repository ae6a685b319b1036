"""Masks are data. This cuts their making out of a graph, and remembers what their real values have shown."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import mask_shapes
from mfuse.fusion.calls.mask_backoff import MaskBackoff
from mfuse.fusion.calls.mask_shapes import Mask, MaskInfo, MaskKind, mask_info
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import as_function
from mfuse.fusion.graph.nodes import op, value
from mfuse.fusion.graph.spellings import MATMULS
from mfuse.fusion.patterns.scores import FACTORS, ScoreOp
from mfuse.ops.attention import mask_guard

_MAX_REMEMBERED = 4096  # for one source
_MAX_REPEATS = 2
_NOTHING: dict[Hashable, Any] = {}
_COSTLY = MATMULS | {"dropout", "softmax", "scaled_dot_product_attention"}
_serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()

Build = Callable[[Sequence[Any]], Mask]


def total_scale(steps: Sequence[ScoreOp]) -> float:
    return float(math.prod(step.amount for step in steps if step.kind == "scale"))


def combine(steps: Sequence[ScoreOp], operands: Sequence[Tensor]) -> Mask:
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


def _identity(source: Any, owner: Any) -> Hashable | None:
    """None for a source that cannot be told from another."""
    if type(source) not in PLAIN_TYPES:
        return (source,) if isinstance(source, int | float) else None
    storage = source.untyped_storage()
    serial = None if storage is owner else _serials.setdefault(storage, next(_counter))
    return serial, source.storage_offset(), source.shape, source.stride(), source.dtype


class _Known(NamedTuple):
    info: MaskInfo
    versions: list[int]  # of the sources, which count most writes
    repeats: int  # how many writes in a row have left `info` as it was


class _Scores(NamedTuple):
    """What a mask is applied to."""

    device: torch.device
    batch: int
    heads: int
    queries: int
    keys: int
    is_guarded: bool


class MaskRecipe:
    """The part of a graph that builds a mask, cut out so that it runs only when its result is needed.

    Inspecting a mask waits for the GPU, so the result is remembered until PyTorch counts a write to a tensor that the
    mask is built from. It does not count them all, so a remembered result is only a guess, which `mask_guard` tests in
    each call. Where that cannot run, each call inspects the mask. Dispatch modes do not see an inspection: a selective
    checkpoint would keep its results, and hand them to the model's own ops in a recomputation that makes none.
    """

    def __init__(self, operands: Sequence[Node], empty_row_is_zero: bool, has_sinks: bool = False) -> None:
        """`empty_row_is_zero`: a query whose every key is hidden by -inf gets zeros, as from SDPA."""

        def is_inside(node: Node) -> bool:
            is_cheap = op(node).name not in _COSTLY and bool(op(node).name)
            return is_cheap and not (nodes.is_tensor(node) and value(node).requires_grad)

        members = nodes.reachable(operands, lambda node: node.all_input_nodes if is_inside(node) else ())
        self.sources = [node for node in members if not is_inside(node)]
        self.operands = as_function(self.sources, filter(is_inside, members), operands)
        self.empty_row_is_zero = empty_row_is_zero
        self._has_sinks = has_sinks
        self.is_constant = not any(map(nodes.is_tensor, self.sources))
        self.backoff = MaskBackoff()
        self._learned = any(map(nodes.may_learn, operands))
        self._from_buffers = all(not nodes.is_tensor(n) or _torch.dynamo.is_buffer(n) for n in self.sources)
        # They go with a source of their mask, so what is known of a batch does not outlive it.
        self._known = weakref.WeakKeyDictionary[Any, dict[Hashable, _Known]]()

    def is_guarded(self, query: Tensor, key: Tensor, values: Tensor) -> bool:
        """The guard's repair has no gradient for a bias."""
        return not self._learned and mask_guard.can_guard(query, key, values)

    def read(self, sources: Sequence[Any], query: Tensor, key: Tensor, is_guarded: bool, build: Build) -> MaskInfo:
        """`build` makes the mask from the sources, and must hold on to no tensor."""
        batch, heads, queries, _ = query.shape
        scores = _Scores(query.device, batch, heads, queries, key.shape[2], is_guarded)
        decide, recorder = functools.partial(self._read, scores, build), this_thread.recorder
        info: MaskInfo = decide(sources) if recorder is None else recorder.decided(sources, decide)
        return info

    def _may_remember(self, scores: _Scores, sources: Sequence[Any]) -> bool:
        if scores.is_guarded or self.is_constant:
            return True
        # A learned bias that is handed from layer to layer is made anew in each step.
        return self._learned and any(isinstance(each, Tensor) and each.grad_fn is not None for each in sources)

    def _read(self, scores: _Scores, build: Build, sources: Sequence[Any]) -> MaskInfo:
        tensors = [source for source in sources if type(source) in PLAIN_TYPES]
        owner = tensors[0].untyped_storage() if tensors else self
        key = scores, *[_identity(source, owner) for source in sources]
        versions = [_torch.tensors.version(each) for each in tensors if not each.is_inference()]
        known: Any = self._known.get(owner, _NOTHING).get(key)
        # DDP writes every buffer again in each step.
        holds = known is not None and (known.versions == versions or known.repeats == _MAX_REPEATS)
        if scores.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # Each replay is given other inputs, which would need the slow repair.
            if not (holds and self._from_buffers) or (known.info.is_finite and not scores.is_guarded):
                return mask_info(MaskKind.UNREADABLE)
        elif not holds:
            info = self._inspect(scores, build, sources)
            is_repeat = known is not None and known.info is info and self._from_buffers and scores.is_guarded
            known = _Known(info, versions, known.repeats + 1 if is_repeat else 0)
            if None not in key and self._may_remember(scores, sources):
                table = self._known.setdefault(owner, {})
                table[key] = known
                if len(table) > _MAX_REMEMBERED:
                    del table[next(iter(table))]
        return self.backoff.weakened(known.info) if scores.is_guarded else known.info

    def _inspect(self, scores: _Scores, build: Build, sources: Sequence[Any]) -> MaskInfo:
        with _torch.modes.without_dispatch_modes():
            if scores.is_guarded:
                self.backoff.listen(scores.device)
            return mask_shapes.read(
                build(sources),
                scores.queries,
                scores.keys,
                learned=self._learned,
                empty_row_is_zero=self.empty_row_is_zero,
                has_sinks=self._has_sinks and scores.is_guarded,
            )


class Recipes:
    """Layers of one graph that apply the same mask share what is known of it."""

    def __init__(self, empty_row_is_zero: bool = False, has_sinks: bool = False) -> None:
        self._empty_row_is_zero, self._has_sinks = empty_row_is_zero, has_sinks
        self._recipes: dict[tuple[Any, ...], MaskRecipe] = {}

    def of(self, steps: list[ScoreOp]) -> MaskRecipe | None:
        operands = [step.operand for step in steps if step.operand is not None]
        key = tuple(step[:3] for step in steps)
        if operands and key not in self._recipes:
            self._recipes[key] = MaskRecipe(operands, self._empty_row_is_zero, self._has_sinks)
        return self._recipes.get(key)
