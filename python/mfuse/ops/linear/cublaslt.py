"""16-bit and FP8 GEMMs, handed straight to the cuBLASLt that PyTorch has loaded.

`torch.mm` checks its operands and asks for an algorithm on every call, and the first that cuBLASLt suggests is up to a
fifth slower than its best. A plan asks once, and times the suggestions for a large GEMM. It only changes to one that
gives the same bits, so results never depend on a timing.

A plan sums in fp32, which is what `allow_*_reduced_precision_reduction = False` asks for. Under any other setting that
steers PyTorch's GEMMs there are no plans, so that PyTorch itself obeys it.

src/kernels/cublaslt makes the plans. This file has what needs PyTorch: its settings, its memory and its events.
"""

import ctypes
import functools
import os
import re
import time
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, annotation, kernels, launch, library

_SUGGESTIONS = 8
MIN_TIMED_FLOPS = 1e10  # a smaller GEMM takes the GPU no longer than its launch takes the host
_FLOPS_PER_SAMPLE = 3e11
_ROUNDS = 4
_MIN_GAIN = 0.02
_FREE_TIMING_S, _TIMING_SHARE = 2.0, 0.005

GEMM = kernels.CublasltGemm(annotation.Label("mm"), aligned=True)

FP8_CODES = {torch.float8_e4m3fn: abi.E4M3, torch.float8_e5m2: abi.E5M2}
_CODES = launch.DTYPE_CODES | FP8_CODES

_Operands = tuple[Any, ...]  # a, b, the bias and the result; in FP8, then the scales of a and b


class Matrix(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def layout(self) -> abi.MatrixLayout:
        (rows, columns), (row_stride, column_stride), dtype = self.size, self.stride, _CODES[self.dtype]
        return abi.MatrixLayout(
            rows=rows, columns=columns, row_stride=row_stride, column_stride=column_stride, dtype=dtype
        )


class _Budget:
    """A job whose shapes keep changing must not spend its time on timing them."""

    started, spent = time.perf_counter(), 0.0

    @classmethod
    def is_left(cls) -> bool:
        return cls.spent < _FREE_TIMING_S + _TIMING_SHARE * (time.perf_counter() - cls.started)


@functools.cache
def _library_path() -> bytes | None:
    paths = library.loaded("libcublasLt.so")
    return os.fsencode(paths[0]) if paths else None


def words(
    handle: Any, algorithm: Any, a: Any, b: Any, bias: Any, out: Any, workspace: Any, accumulate: bool, alpha: float = 1
) -> list[Any]:
    """GEMM's arguments, given the operands' addresses. They are valid for as long as the handle's plan lives."""
    return GEMM.layout.words(
        size=GEMM.layout.size,
        plan=handle,
        a=a,
        b=b,
        bias=bias,
        out=out,
        workspace=workspace,
        algorithm=algorithm,
        accumulate=accumulate,
        alpha=alpha,
    )


class Plan:
    """`out = a @ b + bias` for one set of shapes, with every operand on a 16-byte boundary.

    An algorithm is an index into the plan's list, which starts with cuBLASLt's first suggestion.
    """

    def __init__(self, handle: int, flops: int) -> None:
        """Takes over an mfuse_cublaslt_plan."""
        native = library.load()
        weakref.finalize(self, native.mfuse_cublaslt_plan_destroy, handle).atexit = False
        algorithms = range(native.mfuse_cublaslt_algorithm_count(handle))
        self._workspace_bytes: list[int] = [native.mfuse_cublaslt_workspace_bytes(handle, each) for each in algorithms]
        self.chosen, *self._untimed = algorithms
        self.handle, self.flops, self.calls = handle, flops, 0

    @property
    def workspace_bytes(self) -> int:
        return self._workspace_bytes[self.chosen]

    @property
    def is_untimed(self) -> bool:
        return bool(self._untimed)

    def launch(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out: Tensor,
        *scales: Tensor,
        accumulate: bool = False,
        algorithm: int | None = None,
    ) -> None:
        """Unlike a call of GEMM, this is not recorded, annotated or counted: a tape times plans while it records."""
        algorithm = self.chosen if algorithm is None else algorithm
        workspace = out.new_empty(self._workspace_bytes[algorithm], dtype=torch.uint8)
        bias_at = 0 if bias is None else bias.data_ptr()
        addresses = a.data_ptr(), b.data_ptr(), bias_at, out.data_ptr(), workspace.data_ptr()
        fields = words(self.handle, algorithm, *addresses, accumulate)
        for name, scale in zip(("a_scale", "b_scale"), scales, strict=False):
            fields[GEMM.layout.fields[name].start] = scale.data_ptr()
        if status := GEMM.function()(GEMM.layout.pack(*fields), launch.current_stream(out.get_device())):
            raise GEMM.error(status)

    def choose_fastest(self, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, *scales: Tensor) -> None:
        """Does nothing after the first time. Otherwise it waits for the GPU, and leaves the result in `out`."""
        if not self._untimed or not out.is_contiguous() or out.nbytes % 8:
            return
        if torch.cuda.is_current_stream_capturing() or _torch.profiler.is_recording() or not _Budget.is_left():
            return
        torch.cuda.current_stream().synchronize()
        started = time.perf_counter()
        operands: _Operands = a, b, bias, out, *scales
        candidates, self._untimed = [self.chosen, *self._untimed], []
        checksums = [self._checksum(operands, each) for each in candidates]
        if checksums[0] is not None:
            candidates = [each for each, own in zip(candidates, checksums, strict=True) if own == checksums[0]]
            times = self._times(operands, candidates)
            if min(times) < times[0] * (1 - _MIN_GAIN):
                self.chosen = candidates[times.index(min(times))]
        self.launch(*operands)
        _Budget.spent += time.perf_counter() - started

    def _checksum(self, operands: _Operands, candidate: int) -> int | None:
        try:
            self.launch(*operands, algorithm=candidate)
        except RuntimeError:  # cuBLASLt refuses it, or there is no room for its workspace
            return None
        return int(operands[3].detach().view(-1).view(torch.int64).sum())

    def _times(self, operands: _Operands, candidates: list[int]) -> list[float]:
        """The clock drifts with the load, so the candidates take turns, up and down the list."""
        indexes = list(range(len(candidates)))
        turns = (indexes + indexes[::-1]) * (_ROUNDS // 2)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
        for at, mark in zip([0, *turns], marks, strict=True):  # the first turn only fills the queue
            for _ in range(max(1, round(_FLOPS_PER_SAMPLE / self.flops))):
                self.launch(*operands, algorithm=candidates[at])
            mark.record()
        marks[-1].synchronize()
        samples: list[list[float]] = [[] for _ in candidates]
        for index, at in enumerate(turns):
            samples[at].append(marks[index].elapsed_time(marks[index + 1]))
        return [sum(sorted(each)[:-1]) for each in samples]


@functools.cache
def _environment_allows() -> bool:
    """Read once, as PyTorch reads it. The sizes are in KiB."""
    pools = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    limits = [sum(int(size) * int(count) for size, count in pools)] if pools else []
    limits += map(int, re.findall(r"\d+", os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")))
    return (
        all(limit << 10 >= abi.CUBLASLT_WORKSPACE_BYTES for limit in limits)
        and os.environ.get("DISABLE_ADDMM_CUDA_LT") != "1"
    )


def is_allowed() -> bool:
    """Whether PyTorch's settings leave the choice of an algorithm to us. Whoever keeps a plan must ask again."""
    blas = _torch.blas
    return (
        torch.backends.cuda.is_built()
        and blas.bf16_reduction()[1]
        and blas.fp16_reduction()[1]
        and not (blas.is_deterministic() or blas.allows_fp16_accumulation() or blas.is_tunable_op_enabled())
        and blas.sm_carveout() is None
        and int(blas.preferred_library()) in blas.usual_libraries()
        and ((workspace := blas.chosen_lt_workspace_bytes()) is None or workspace >= abi.CUBLASLT_WORKSPACE_BYTES)
        and _environment_allows()
    )


def accumulates_fast(a: torch.dtype, b: torch.dtype) -> bool:
    """Only FP8's forward pass leaves its sums in the tensor cores' short accumulators. A gradient's are far longer."""
    return a == b == torch.float8_e4m3fn


def plan_for(device: torch.device, a: Matrix, b: Matrix, bias: Matrix | None, out: Matrix) -> Plan | None:
    """None for anything but a 16-bit or FP8 GEMM that cuBLASLt takes. fp32 stays with PyTorch, for TF32's sake."""
    return _shared_plan(device, a, b, bias, out) if device.type == "cuda" and is_allowed() else None


@functools.lru_cache(maxsize=1024)
def _shared_plan(device: torch.device, a: Matrix, b: Matrix, bias: Matrix | None, out: Matrix) -> Plan | None:
    if (a.dtype.itemsize != 2 and a.dtype not in FP8_CODES) or min(*a.size, *b.size) < 2 or _library_path() is None:
        return None
    if bias is not None and bias != (b.size[1:], (1,), out.dtype):
        return None
    flops = 2 * a.size[1] * out.size[0] * out.size[1]
    problem = abi.CublasltProblem(
        library=_library_path(),
        device=device.index,
        a=a.layout(),
        b=b.layout(),
        out=out.layout(),
        has_bias=bias is not None,
        suggestions=_SUGGESTIONS if flops >= MIN_TIMED_FLOPS else 1,
        fast_accumulation=accumulates_fast(a.dtype, b.dtype),
    )
    handle = library.load().mfuse_cublaslt_plan_create(ctypes.byref(problem))
    return Plan(handle, flops) if handle else None


def plan_for_large(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> Plan | None:
    """The plan for these very tensors, if their GEMM is worth timing."""
    operands = a, b, bias, out
    if 2 * out.numel() * a.shape[1] < MIN_TIMED_FLOPS or not out.is_cuda:
        return None
    if out.get_device() != _torch.cuda.current_device() or any(
        t.data_ptr() % abi.CUBLASLT_ALIGNMENT for t in operands if t is not None
    ):
        return None
    matrices: list[Any] = [None if t is None else Matrix(tuple(t.shape), t.stride(), t.dtype) for t in operands]
    return plan_for(out.device, *matrices)
