"""Tells, without reading a tensor, whether it can have changed.

A version counter misses writes through `.data`. So the storage is marked copy-on-write, with no copy alive: PyTorch
clears that mark, at no cost, as soon as anything asks for a writable pointer through any alias.
"""

import itertools
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.ops._backend import PLAIN_TYPES

_generations: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def stamp(source: object) -> Hashable | None:
    """Equal stamps mean equal contents. None where that cannot be promised."""
    if not isinstance(source, Tensor):
        return (source,) if isinstance(source, int | float) else None
    if type(source) not in PLAIN_TYPES or source.is_inference():
        return None
    storage = source.untyped_storage()
    if storage not in _generations or not _torch.tensors.is_copy_on_write(source):
        try:
            _torch.tensors.lazy_clone(source.detach())
        except RuntimeError:  # memory that PyTorch does not own
            return None
        _generations[storage] = next(_counter)
    return _generations[storage], source.storage_offset(), source.shape, source.stride(), source.dtype
