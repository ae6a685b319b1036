"""Copies that autograd saves in place of a tensor which the caller may overwrite before the backward pass."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse.fusion.replay.codegen import copy_of
from mfuse.ops._autograd import zeros_without_memory

_MAX_WATCHED = 4096
_UNSEEN_WRITE = (
    "a tensor that a fused block needs for its backward pass has been overwritten by an op that ignores copy-on-write,"
    " such as one of PyTorch's foreach ops. From now on, mfuse keeps a copy"
)


def is_hidden_state(tensor: Tensor) -> bool:
    """Copy-on-write moves the tensor that is written to. Others may hold the address of a parameter or a buffer."""
    is_parameter = isinstance(tensor, torch.nn.Parameter) or isinstance(_torch.tensors.base(tensor), torch.nn.Parameter)
    return tensor.requires_grad and not is_parameter


def _is_on_the_default_stream(tensor: Tensor) -> bool:
    """That is where PyTorch copies on a write, without waiting for any other."""
    return _torch.cuda.current_raw_stream(tensor.get_device()) == 0 if tensor.is_cuda else tensor.is_cpu


def real_copy(tensor: Tensor) -> Tensor:
    if _torch.modes.dispatch_depth():  # a selective checkpoint counts the ops
        with _torch.modes.without_dispatch_modes():
            return copy_of(tensor)
    return tensor.clone() if tensor.is_contiguous() else copy_of(tensor)


class Writes:
    """Whether the caller overwrites what one graph saves."""

    def __init__(self) -> None:
        self.are_seen: bool | None = None  # None until a backward pass has shown it
        self.latest: tuple[int, weakref.ref[Copy]] | None = None  # a copy of hidden states, with the original's id
        self._watched: collections.deque[tuple[Tensor, int]] = collections.deque(maxlen=_MAX_WATCHED)

    def watch(self, tensor: Tensor) -> None:
        """Keeps its version counter, and not its memory."""
        alias = tensor.detach()
        alias.data = zeros_without_memory((), tensor.dtype, tensor.device)
        self._watched.append((alias, _torch.tensors.version(alias)))

    def look(self) -> bool:
        """For a backward pass: whether there has been one."""
        while self._watched:
            alias, version = self._watched.popleft()
            self.are_seen = self.are_seen or _torch.tensors.version(alias) != version
        return bool(self.are_seen)


class Copy:
    """With gradients on, it leads back to the original."""

    __slots__ = ("__weakref__", "_copy", "_original", "_version", "_writes")

    def __init__(self, writes: Writes, is_hidden_state: bool, tensor: Tensor) -> None:
        self._writes, self._original = writes, None
        if is_hidden_state:
            writes.latest = id(tensor), weakref.ref(self)
        # Copy-on-write misses some writes, so it is kept for the caller that has so far made none.
        if is_hidden_state and writes.are_seen is False and _is_on_the_default_stream(tensor):
            try:
                self._copy: Tensor = _torch.tensors.lazy_clone(tensor)
            except RuntimeError:  # memory that PyTorch does not own
                pass
            else:
                self._original, self._version = tensor.detach(), _torch.tensors.version(tensor)
                this_thread.lazy_copies.add(self)
                return
        self._copy = real_copy(tensor)
        if is_hidden_state and not writes.are_seen:
            writes.watch(tensor)

    def leave(self, addresses: set[int]) -> None:
        """Takes memory of its own, if it shares one of these storages."""
        if self._original is not None and _torch.tensors.address(self._copy) in addresses:
            with torch.inference_mode(False), torch.enable_grad():
                self._copy, self._original, self._writes.are_seen = real_copy(self._copy), None, True

    def unpack(self) -> Tensor:
        original = self._original
        if original is None:
            self._writes.look()
            return self._copy
        is_shared = _torch.tensors.address(original) == _torch.tensors.address(self._copy)
        if _torch.tensors.version(original) != self._version:
            self._writes.are_seen = True
            if is_shared:
                raise RuntimeError(_UNSEEN_WRITE)
        elif is_shared and not (torch.is_grad_enabled() or _torch.autograd.keeps_graph()):
            self._copy = original  # while there are two, a launch would copy the one that it is given
        return self._copy


def before_an_unseen_write(written: Any) -> None:
    """Call it before a foreach op writes to these tensors. On a GPU, those ignore copy-on-write."""
    tensors = (each for each in _torch.pytree.leaves(written) if type(each) is Tensor and each.layout == torch.strided)
    addresses = {_torch.tensors.address(each) for each in tensors if not _torch.tensors.is_transformed(each)}
    for copy in list(this_thread.lazy_copies):
        copy.leave(addresses)
