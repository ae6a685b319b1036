"""Copies that autograd saves in place of a tensor which the caller may overwrite before the backward pass.

A copy of the hidden states would cost a pass over them in each block, so it is made on a write. On a GPU, foreach ops
ignore copy-on-write, and the copy is made before one can come:

| The op would run | The copy is made |
|---|---|
| in the code around the blocks | when the watcher sees the op |
| in a captured graph | before that graph runs |
| after the model has returned | as it returns, if anything else still holds the tensor |
"""

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime import annotation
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


def _is_a_checkpoints_input(tensor: Tensor) -> bool:
    """In a reentrant one's second pass. Had its first pass written to it, the unfused model would have raised."""
    if not annotation.in_backward():
        return False
    base = _torch.tensors.base(tensor)
    return (tensor if base is None else base).is_leaf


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
                if not _is_a_checkpoints_input(tensor):
                    this_thread.lazy_copies.add(self)
                return
        self._copy = real_copy(tensor)
        if is_hidden_state and not writes.are_seen:
            writes.watch(tensor)

    def _take_memory(self) -> None:
        with torch.inference_mode(False), torch.enable_grad(), _torch.modes.without_torch_function():
            self._copy, self._original = real_copy(self._copy), None

    def leave(self, addresses: set[int]) -> None:
        """Takes memory of its own, if it shares one of these storages."""
        if self._original is not None and _torch.tensors.address(self._copy) in addresses:
            self._take_memory()
            self._writes.are_seen = True

    @staticmethod
    def leave_those_in_reach() -> None:
        """Call it when the model returns. A tensor that only its copies hold can no longer be written to."""
        if not this_thread.lazy_copies:
            return
        by_storage: dict[int, list[Copy]] = {}
        for copy in this_thread.lazy_copies:
            if copy._original is not None:
                by_storage.setdefault(_torch.tensors.storage_id(copy._original.untyped_storage()), []).append(copy)
        this_thread.lazy_copies.clear()
        for storage, copies in by_storage.items():
            if _torch.tensors.storage_use_count(storage) > len(copies) + 1:  # which is its Python object
                for copy in copies:
                    copy._take_memory()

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


def with_foreach_writes_noticed(captured: fx.GraphModule, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` stands for the graph, whose ops the watcher does not see."""
    graphs = (each.graph for each in captured.modules() if isinstance(each, fx.GraphModule))
    if not any(node.target in _torch.aten.foreach_writes() for graph in graphs for node in graph.nodes):
        return function

    def run(*inputs: Any) -> Any:
        before_an_unseen_write(inputs)
        return function(*inputs)

    return run
