"""Offloading may give a checkpoint's inputs back contiguous, and one tensor as several. A graph's guards see both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# For each plain tensor among a call's arguments: where it first stands, and its strides.
Layout = tuple[tuple[int, tuple[int, ...]] | None, ...]


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    if tensor.stride() == strides:
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)  # along an axis that is broadcast
    copy[once] = tensor[once]
    return copy


def layout_of(arguments: Sequence[Any]) -> Layout:
    places: dict[int, int] = {}
    return tuple(
        (places.setdefault(id(each), at), each.stride())
        if type(each) is Tensor and each.layout is torch.strided and not each.is_nested
        else None
        for at, each in enumerate(arguments)
    )


def laid_out(arguments: Sequence[Any], layout: Layout) -> list[Any]:
    """Nothing is saved for the copies, so the checkpoint does not count them."""
    result = list(arguments)
    for at, wanted in enumerate(layout):
        if wanted is not None:
            first, strides = wanted
            result[at] = with_strides(result[first], strides)
    return result
