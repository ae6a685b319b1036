"""Lets a model's layers share what has been read from a `BlockMask`, for as long as that is certain to hold.

Within a forward pass, and the recomputation of it, a reading holds until PyTorch counts a write to one of its tensors.
It does not count them all, and a loader may refill a tensor through `.data` or NumPy. So in the next pass the tensors
are first compared with a copy: those of all the masks that the last pass used, in one wait for the GPU.

A pass has ended when the model is called again. The code around the layers may not be fused, so also when a layer is.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls.block_masks import BlockMaskReader, Reading, form
from mfuse.fusion.calls.key_intervals import Grid
from mfuse.fusion.explain.fusion_log import FusionLog, Notes, Scope

_FOR_A_GRAPH = Reading(form(obstacle="it runs on a side stream, as for a CUDA graph, whose replays may bring any mask"))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """A selective checkpoint would expect the same ops again, and a later pass may have to save the spans."""
    with _torch.modes.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _bytes_of(tensors: Sequence[Any]) -> Tensor:
    # A single element counts as contiguous whatever its stride, which `view` would refuse.
    flat = (each.contiguous().as_strided((each.numel(),), (1,)) for each in tensors)
    return torch.cat([each.view(torch.uint8) for each in flat])


def _is_capturing(grid: Grid) -> bool:
    return grid.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _is_on_a_side_stream(grid: Grid) -> bool:
    return grid.device.type == "cuda" and bool(_torch.cuda.current_raw_stream(grid.device.index))


def _identity(source: Any) -> Hashable:
    if not isinstance(source, Tensor):
        return source  # type: ignore[no-any-return]
    return id(source), source.shape, source.dtype, source.is_inference() or _torch.tensors.version(source)


class _Entry:
    reading: Reading

    def __init__(
        self, reader: BlockMaskReader, grid: Grid, sources: Sequence[Any], earlier: Iterable["_Entry"] = ()
    ) -> None:
        tensors = [each for each in sources if isinstance(each, Tensor)]
        self.tensors = list(map(weakref.ref, tensors))
        forms = ((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in sources)
        self._kind: Hashable = reader.key, grid, _is_capturing(grid), *forms
        # Transformers makes its masks anew in each step. One that closes over no tensor is seldom another than before,
        # and comparing takes 3 launches where reading takes 90.
        twin = next((each for each in earlier if each._kind == self._kind), None)
        with _unobserved():
            self.copy: Tensor = _bytes_of(tensors)
            if _is_capturing(grid):
                self.reading = reader.read_without_waiting(grid, sources)
            elif twin is not None and len(tensors) == reader.tables and torch.equal(self.copy, twin.copy):
                self.reading = twin.reading
            else:
                self.reading = reader.read(grid, sources)

    def is_alive(self) -> bool:
        """Otherwise another tensor may have the id of one of its own."""
        return all(each() is not None for each in self.tensors)


class _Readings:
    """Those of one model."""

    def __init__(self) -> None:
        self._starts: dict[int, int] = {}  # of the layers that have run in this pass, by their scopes' ids
        self._model_calls = 0
        self._current: dict[Hashable, _Entry] = {}
        self._earlier: dict[Hashable, _Entry] = {}
        self._are_compared = False

    def enter(self, scope: Scope) -> None:
        if annotation.in_backward():
            return
        model_calls = scope.fusion_log.model_calls
        if self._starts.setdefault(id(scope), scope.starts) != scope.starts or self._model_calls != model_calls:
            self._starts, self._current, self._earlier = {id(scope): scope.starts}, {}, self._current
            self._model_calls, self._are_compared = model_calls, False

    def _compare_earlier(self, device: torch.device) -> None:
        alive = {key: each for key, each in self._earlier.items() if each.is_alive() and each.copy.device == device}
        with _unobserved():
            now = _bytes_of([tensor() for each in alive.values() for tensor in each.tensors])
            is_same = torch.equal(now, torch.cat([each.copy for each in alive.values()]))
        self._earlier, self._are_compared = alive if is_same else {}, True

    def get(self, reader: BlockMaskReader, grid: Grid, sources: Sequence[Any]) -> Reading:
        is_capturing = _is_capturing(grid)
        key = reader.key, grid, is_capturing, *map(_identity, sources)
        entry = self._current.get(key)
        if entry is None and not is_capturing and (entry := self._earlier.get(key)) is not None and entry.is_alive():
            # FlexAttention is right under any mask.
            if not self._are_compared and not entry.reading.form.obstacle:
                self._compare_earlier(grid.device)
            entry = self._earlier.get(key)
        if entry is None or not entry.is_alive():
            entry = _Entry(reader, grid, sources, self._earlier.values())
        self._current[key] = entry
        reader.latest = entry.reading.form  # another reader with the same key may have made the entry
        return entry.reading


_by_model = weakref.WeakKeyDictionary[FusionLog, _Readings]()


def reading_of(reader: BlockMaskReader, grid: Grid, sources: Sequence[Any]) -> Reading:
    # FlexAttention cannot be compiled during a capture, so it also runs in the warm-up, which PyTorch wants there.
    if _is_on_a_side_stream(grid):
        reader.has_met_a_side_stream |= not _is_capturing(grid)
        if reader.has_met_a_side_stream:
            return _FOR_A_GRAPH
    scope = this_thread.scope
    while isinstance(scope, Notes):
        scope = scope.stands_for
    if scope is None:
        return _Entry(reader, grid, sources).reading
    readings = _by_model.get(scope.fusion_log) or _by_model.setdefault(scope.fusion_log, _Readings())
    readings.enter(scope)
    return readings.get(reader, grid, sources)
