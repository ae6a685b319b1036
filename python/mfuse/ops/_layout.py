"""Brings tensors into the layouts that kernels address, copying only when they must."""

from contextlib import AbstractContextManager
from typing import Any, overload

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from mfuse import _torch
from mfuse._runtime.launch import ALIGNMENT


@overload
def strided_rows(tensor: Tensor) -> Tensor: ...
@overload
def strided_rows(tensor: None) -> None: ...
def strided_rows(tensor: Tensor | None) -> Tensor | None:
    """At most four axes with any strides, the last with adjacent elements."""
    if tensor is None:
        return None
    if tensor.dim() > 4:
        tensor = tensor.flatten(0, -4)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@overload
def even_rows(tensor: Tensor) -> Tensor: ...
@overload
def even_rows(tensor: None) -> None: ...
def even_rows(tensor: Tensor | None) -> Tensor | None:
    """A matrix of the tensor's rows, with adjacent columns."""
    if tensor is None:
        return None
    rows = tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


@overload
def aligned_rows(tensor: Tensor) -> Tensor: ...
@overload
def aligned_rows(tensor: None) -> None: ...
def aligned_rows(tensor: Tensor | None) -> Tensor | None:
    """As TMA can read it: ascending rows on 16-byte boundaries. A view of FSDP's flat parameter may start anywhere."""
    if tensor is None or isinstance(tensor, _torch.fake.FakeTensor):
        return tensor
    *strides, column_stride = tensor.stride()
    fits = column_stride == 1 and strides[-1] >= tensor.shape[-1] and tensor.data_ptr() % ALIGNMENT == 0
    for stride in strides:
        fits = fits and stride > 0 and stride * tensor.element_size() % ALIGNMENT == 0
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


@overload
def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def as_dtype(tensor: None, dtype: torch.dtype) -> None: ...
def as_dtype(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`Tensor.to` takes the host a microsecond or two even where it does nothing."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def empty_rows(like: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """A contiguous tensor of the same shape, or nothing for no dtype."""
    return None if dtype is None else torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def empty_vector(like: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """One element for each column, or nothing for no dtype."""
    return None if dtype is None else like.new_empty(like.shape[-1], dtype=dtype)


def empty_heads(like: Tensor, width: int | None = None) -> Tensor:
    """In memory [batch, position, head, column], which is how a projection reads and writes it."""
    batch, heads, positions, own_width = like.shape
    width = own_width if width is None else width
    return like.new_empty_strided(
        (batch, heads, positions, width), (positions * heads * width, width, heads * width, 1)
    )


def is_tma_addressable(heads: Tensor) -> bool:
    """For four axes of 16-bit elements."""
    first, second, third, column = heads.stride()
    is_packed = not (first | second | third) % 8 and not heads.data_ptr() % 16
    return is_packed and column == 1 and min(first, second, third) > 0


def tma_heads(heads: Tensor) -> Tensor:
    return heads if is_tma_addressable(heads) else empty_heads(heads).copy_(heads)


def grad_dtypes(needed: tuple[bool, ...], dtypes: tuple[torch.dtype | None, ...]) -> list[torch.dtype | None]:
    """For each leading input of an autograd function, its dtype if it wants a gradient."""
    return [dtype if wanted else None for wanted, dtype in zip(needed, dtypes, strict=False)]


def dtypes_of(*tensors: Tensor | None) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the references compute in, as the kernels do: never less than fp32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def gemm_dtype(x: Tensor) -> torch.dtype:
    """The type in which PyTorch would run a GEMM of `x` here."""
    device = x.device.type
    has_autocast = device in ("cuda", "cpu") or is_autocast_available(device)  # Dynamo cannot trace the call
    if x.dtype != torch.float64 and has_autocast and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """The guard takes less host time than `torch.autocast`, but Dynamo cannot trace it."""
    if torch.compiler.is_compiling():
        return torch.autocast(like.device.type, enabled=False)
    return _torch.modes.without_autocast()
