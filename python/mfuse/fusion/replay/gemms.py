"""Turns a tape's GEMMs into launches of cuBLASLt."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mfuse._runtime import abi, held_back
from mfuse.fusion.replay.symbols import derive, example_of, has_symbols
from mfuse.fusion.replay.tape import Allocation, Call, Entry, Launch, Memory, View, buffers_in, gemm_operands
from mfuse.ops.linear import cublaslt


class NoPlan(Exception):
    """cuBLASLt does not take a GEMM in these shapes, though it did in those that a template was made for."""


def _operands(entry: Entry) -> tuple[Any, ...]:
    """The operands a, b and bias, or nothing if the entry is no plain GEMM."""
    return (isinstance(entry, Call) and gemm_operands(entry.function, entry.args, entry.kwargs)) or ()


class _Gemm(NamedTuple):
    a: View
    b: View
    bias: View | None
    out: View
    accumulates: bool = False
    alpha: float = 1.0


def _read(entry: Entry, device: torch.device) -> _Gemm | None:
    if not isinstance(entry, Call):
        return None
    if _operands(entry) and entry.results[0] is not None:
        return _Gemm(*_operands(entry), entry.results[0])  # type: ignore[call-arg]
    if entry.function is not torch.ops.aten.addmm.out or entry.args[0] != entry.kwargs["out"]:
        return None
    if not held_back.allows(held_back.IN_PLACE_PLANS, device):
        return None
    (out, a, b), beta, alpha = entry.args, entry.kwargs.get("beta", 1), entry.kwargs.get("alpha", 1)
    return _Gemm(a, b, None, out, beta == 1, float(alpha)) if beta in (0, 1) and not has_symbols(alpha) else None


def _plan(device: torch.device, offsets: Sequence[tuple[int, int]], *matrices: Any) -> cublaslt.Plan | None:
    is_aligned = not any(offset * itemsize % abi.CUBLASLT_ALIGNMENT for offset, itemsize in offsets)
    return cublaslt.plan_for(device, *matrices) if is_aligned else None


def _settings(plan: cublaslt.Plan | None) -> tuple[int, int, int]:
    """Its handle, algorithm and workspace. The last two are read together, as timing the plan may change both."""
    if plan is None:
        raise NoPlan
    return plan.handle, plan.chosen, plan.workspace_bytes


def _plan_for(gemm: _Gemm, device: torch.device) -> Any:
    views = gemm[:4]
    offsets = tuple((view.offset, view.dtype.itemsize) for view in views if view and view.offset != 0)
    return derive(_plan, device, offsets, *(view and cublaslt.Matrix(*view[2:]) for view in views))


def with_weight_grads_first(entries: Sequence[Entry]) -> list[Entry]:
    """Of a linear layer's two backward GEMMs, the weight's goes first.

    The next kernel then finds the input's gradient in the cache, and not the weight's, which it would write back.
    """
    last_use = {buffer: index for index, entry in enumerate(entries) for buffer in buffers_in(entry)}
    ordered = list(entries)
    for index in range(1, len(entries)):
        first, second = ordered[index - 1 : index + 1]
        if isinstance(first, Call) and isinstance(second, Call) and _operands(first) and _operands(second):
            (needed,), (final,) = buffers_in(first.results), buffers_in(second.results)
            if last_use[final] == index < last_use[needed] and needed not in buffers_in(second):
                ordered[index - 1 : index + 1] = second, first
    return ordered


def as_launches(entries: Sequence[Entry], memory: Memory) -> list[Entry]:
    """Adds the GEMMs' workspaces to `memory`."""
    lowered: list[Entry] = []
    for entry in entries:
        gemm = _read(entry, memory.device)
        plan = gemm and _plan_for(gemm, memory.device)
        if gemm is None or example_of(plan) is None:
            lowered.append(entry)
            continue
        assert isinstance(entry, Call)
        handle, algorithm, size = (derive(operator.getitem, derive(_settings, plan), at) for at in range(3))
        made, workspace = [view for view in entry.results if view is not None], None
        if size != 0:
            memory.buffers.append(workspace := View(len(memory.buffers), 0, (size,), (1,), torch.uint8))
            made.append(workspace)
        operands = gemm.a, gemm.b, gemm.bias or 0, gemm.out, workspace or 0
        fields = cublaslt.words(handle, algorithm, *operands, gemm.accumulates, gemm.alpha)
        lowered += [*map(Allocation, made), Launch(cublaslt.GEMM, fields, entry.label, keeps=plan)]
    return lowered
