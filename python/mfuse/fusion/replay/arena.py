"""Gives the tensors that a tape saves, and that only its launches touch, one allocation.

A launch needs only an address. Allocating, saving, unpacking and freeing a tensor of its own takes the host about as
long as the launch does.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse.fusion.replay.runs import bytes_of, offsets_of
from mfuse.fusion.replay.symbols import derive, example_of
from mfuse.fusion.replay.tape import Allocation, Entry, Launch, Memory, View, buffers_in

# An arena is freed as a whole, after the backward pass. Beyond this size, the GPU has so much to do that the host's
# time is free.
_MAX_BYTES = 160 << 20


def _moved_offset(offset: int, start: int, itemsize: int) -> int:
    return offset + start // itemsize


class Arena(NamedTuple):
    whole: View  # of bytes
    offsets: Mapping[int, int]  # in bytes, by buffer

    def holder(self, buffer: int) -> int:
        return self.whole.buffer if buffer in self.offsets else buffer

    def _moved(self, field: Any) -> Any:
        if not isinstance(field, View) or field.buffer not in self.offsets:
            return field
        offset = derive(_moved_offset, field.offset, self.offsets[field.buffer], field.dtype.itemsize)
        return field._replace(buffer=self.whole.buffer, offset=offset)

    def moved(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries, of which the GEMMs must be launches already, with its buffers in their places."""
        is_made_here = any(isinstance(each, Allocation) and each.result.buffer in self.offsets for each in entries)
        return [Allocation(self.whole)] * is_made_here + [
            each._replace(fields=list(map(self._moved, each.fields))) if isinstance(each, Launch) else each
            for each in entries
            if not (isinstance(each, Allocation) and each.result.buffer in self.offsets)
        ]

    def parts(self, whole: Tensor, memory: Memory) -> dict[int, Tensor]:
        """Each buffer, as a tensor that starts where it does."""
        return {buffer: whole[start:].view(memory.buffers[buffer].dtype) for buffer, start in self.offsets.items()}


def arena_for(memory: Memory, entries: Sequence[Entry], saved: Collection[int]) -> Arena | None:
    """`entries` are those of all passes, and `saved` the buffers that nothing but the backward pass is given."""
    allocated = buffers_in([each for each in entries if isinstance(each, Allocation)])
    as_tensors = buffers_in([each for each in entries if not isinstance(each, Allocation | Launch)])
    members = sorted(allocated.intersection(saved) - as_tensors)
    sizes = {buffer: example_of(bytes_of(memory.buffers[buffer])) for buffer in members}
    while sum(sizes.values()) > _MAX_BYTES:
        del sizes[max(sizes, key=sizes.__getitem__)]
    if len(sizes) < 2:
        return None
    offsets, size = offsets_of(memory, dict.fromkeys(sizes, range(1)))
    memory.buffers.append(View(len(memory.buffers), 0, (size,), (1,), torch.uint8))
    return Arena(memory.buffers[-1], offsets)
