"""Replaces a tape's casts of its fp32 inputs, the weights above all, by one launch at its start."""

import collections
import math
from collections.abc import Collection, Sequence

import torch

from mfuse import _torch
from mfuse._runtime import abi
from mfuse._runtime.launch import DTYPE_CODES
from mfuse.fusion.replay.tape import Allocation, Call, Entry, Launch, View, buffers_in
from mfuse.ops.projection import CAST


def _is_dense(view: View) -> bool:
    step = 1
    for stride, size in sorted(zip(view.stride, view.size, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def may_be_merged(function: object) -> bool:
    return function is _torch.aten.to_copy or function is torch.ops.aten.copy_.default


def _as_cast(entry: Entry, inputs: Collection[int]) -> tuple[View, View] | None:
    """(source, target), if the entry only rounds an input."""
    if not isinstance(entry, Call):
        return None
    if entry.function is _torch.aten.to_copy and entry.kwargs.keys() == {"dtype"}:
        source, target = entry.args[0], entry.results[0]
    elif entry.function is torch.ops.aten.copy_.default:
        target, source = entry.args[:2]
    else:
        return None
    if target is None or source.buffer not in inputs or source.dtype != torch.float32:
        return None
    alike = (source.size, source.stride) == (target.size, target.stride) and _is_dense(source)
    return (source, target) if alike and target.dtype in (torch.float16, torch.bfloat16) else None


def merge_casts(entries: Sequence[Entry], inputs: Collection[int]) -> list[Entry]:
    allocations = {entry.result.buffer: entry for entry in entries if isinstance(entry, Allocation)}
    early: dict[int, Allocation] = {}
    casts: dict[torch.dtype, list[tuple[View, View]]] = collections.defaultdict(list)
    rest, touched = [], set(inputs)
    for entry in entries:
        cast = _as_cast(entry, inputs)
        is_new = isinstance(entry, Call) and any(entry.results)
        if cast is None or cast[1].buffer in touched or not (is_new or cast[1].buffer in allocations):
            rest.append(entry)
            touched |= set() if isinstance(entry, Allocation) else buffers_in(entry)
            continue
        early[cast[1].buffer] = allocations.get(cast[1].buffer) or Allocation(cast[1])
        casts[cast[1].dtype].append(cast)

    launches = []
    for dtype, pairs in casts.items():
        for start in range(0, len(pairs), abi.MOST_CASTS):
            sources, targets = zip(*pairs[start : start + abi.MOST_CASTS], strict=True)
            counts = [math.prod(source.size) for source in sources]
            fields = CAST.layout.words(
                size=CAST.layout.size, sources=sources, targets=targets, counts=counts, dtype=DTYPE_CODES[dtype]
            )
            launches.append(Launch(CAST, fields, CAST.label._replace(bytes=sum(counts) * (4 + dtype.itemsize))))
    return [
        *early.values(),
        *launches,
        *(entry for entry in rest if not (isinstance(entry, Allocation) and entry.result.buffer in early)),
    ]
