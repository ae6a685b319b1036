"""Launches that follow each other on a tape, issued by one call into the library."""

import ctypes
import operator
import struct
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from mfuse._runtime import abi, library
from mfuse._runtime.annotation import Label
from mfuse._runtime.launch import error_for, last_error
from mfuse.fusion.replay.symbols import Symbol, derive
from mfuse.fusion.replay.tape import Launch, Memory, View, buffers_in
from mfuse.ops.linear import cublaslt

SCRATCH = -1  # stands for the one allocation that holds the buffers which live and die within a run
_SCRATCH_ALIGNMENT = 512  # that of PyTorch's allocator
_Announce = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def span_of(size: Sequence[int], stride: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def _bytes(size: Sequence[int], stride: Sequence[int], itemsize: int) -> int:
    return span_of(size, stride) * itemsize


def bytes_of(view: View) -> Any:
    return derive(_bytes, view.size, view.stride, view.dtype.itemsize)


def _packed(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def lay_out(sizes: dict[int, int], lives: dict[int, range]) -> tuple[dict[int, int], int]:
    """An offset for each buffer, such that no two overlap while both live, and the bytes that they take in all."""
    extents: dict[int, range] = {}
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        life, size, start = lives[buffer], -(-sizes[buffer] // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT, 0
        rivals = [
            at for other, at in extents.items() if lives[other].start < life.stop and life.start < lives[other].stop
        ]
        for taken in sorted(rivals, key=lambda at: at.start):
            if start + size > taken.start:
                start = max(start, taken.stop)
        extents[buffer] = range(start, start + size)
    return {buffer: at.start for buffer, at in extents.items()}, max((at.stop for at in extents.values()), default=0)


def _offset_in(layout: tuple[dict[int, int], int], buffer: int) -> int:
    return layout[0][buffer]


def offsets_of(memory: Memory, lives: dict[int, range]) -> tuple[dict[int, Any], Any]:
    """`lay_out` for these buffers, whose sizes may be symbols."""
    layout = derive(lay_out, {buffer: bytes_of(memory.buffers[buffer]) for buffer in lives}, lives)
    return {buffer: derive(_offset_in, layout, buffer) for buffer in lives}, derive(operator.getitem, layout, 1)


class Run:
    """Called with the addresses of `buffers`, packed by `pack`, and then its `numbers`: the values of any symbols.

    The buffers that are `private` get no tensor of their own.
    """

    def __init__(
        self, memory: Memory, launches: Sequence[Launch], private: Collection[int], allocated: set[int]
    ) -> None:
        self._launches = launches
        uses: dict[int, list[int]] = {}
        for index, each in enumerate(launches):
            for buffer in sorted(buffers_in(each)):
                uses.setdefault(buffer, []).append(index)
        lives = {buffer: range(each[0], each[-1] + 1) for buffer, each in uses.items()}

        # Column sums, and the workspaces that they are added up from, are vectors that a launch writes.
        can_wait = []
        for index, each in enumerate(launches):
            written = buffers_in(each.kernel.written(each.fields)) & allocated
            vectors = [buffer for buffer in written if len(memory.buffers[buffer].size) == 1]
            can_wait.append(each.kernel is not cublaslt.GEMM and all(uses[b][-1] == index for b in vectors))
            lives |= {buffer: range(lives[buffer].start, len(launches)) for buffer in vectors if can_wait[-1]}
        self._offsets, self.scratch_bytes = offsets_of(memory, {buffer: lives[buffer] for buffer in private})
        self.buffers = [buffer for buffer in uses if buffer not in private] + [SCRATCH] * bool(private)
        self.pack = struct.Struct(f"{len(self.buffers)}P").pack

        self._symbols: dict[Symbol, int] = {}
        native, held = library.load(), list(map(self._patchable, launches))  # the steps only point into `held`
        self.numbers = derive(_packed, *self._symbols)
        steps = (abi.ReplayStep * len(launches))()
        for step, each, (args, patches), sums_can_wait in zip(steps, launches, held, can_wait, strict=True):
            step.call = ctypes.cast(each.kernel.function(), ctypes.c_void_p)  # type: ignore[arg-type]
            step.args, step.sums_can_wait = ctypes.addressof(args), sums_can_wait
            step.patches, step.patch_count = ctypes.addressof(patches), len(patches)
        self._handle, self._replay = native.mfuse_replay_create(steps, len(steps)), native.mfuse_replay
        if not self._handle:
            raise MemoryError(last_error())
        weakref.finalize(self, native.mfuse_replay_destroy, self._handle).atexit = False

    def _patchable(self, launch: Launch) -> tuple[ctypes.Array[Any], ctypes.Array[abi.ReplayPatch]]:
        """Its argument struct with what is known of each word, and which addresses and symbols are to be added."""
        fields, patches = list(launch.fields), []
        for word, field in enumerate(launch.fields):
            terms = [field]
            if isinstance(field, View):
                terms = [self._offsets.get(field.buffer, 0), derive(operator.mul, field.offset, field.dtype.itemsize)]
                address = self.buffers.index(SCRATCH if field.buffer in self._offsets else field.buffer)
                patches.append(abi.ReplayPatch(word=word, address=address))
            elif not isinstance(field, Symbol):
                continue
            fields[word] = sum(term for term in terms if not isinstance(term, Symbol))
            for symbol in (term for term in terms if isinstance(term, Symbol)):
                at = len(self.buffers) + self._symbols.setdefault(symbol, len(self._symbols))
                patches.append(abi.ReplayPatch(word=word, address=at))
        return ctypes.create_string_buffer(launch.kernel.layout.pack(*fields)), (abi.ReplayPatch * len(patches))(
            *patches
        )

    def __call__(self, addresses: bytes, stream: int, show: Callable[[Label], None] | None) -> None:
        announce = None if show is None else _Announce(lambda index: show(self._launches[index].label))
        if status := self._replay(self._handle, addresses, stream, announce):
            raise error_for(status, last_error())
