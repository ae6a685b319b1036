"""Argument checks of the public ops. Each error names the argument."""

import math
from collections.abc import Collection

import torch
from torch import Tensor


def tensor(name: str, value: object, like: Tensor | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {like.device}")


def floats(name: str, value: Tensor, like: Tensor | None = None) -> None:
    tensor(name, value, like)
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, not {value.dtype}")
    if value.dim() == 0:
        raise ValueError(f"{name} must have at least one dimension")


def shaped(name: str, value: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """An optional floating-point tensor of exactly this shape."""
    if value is None:
        return
    floats(name, value, like)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")


def integers(name: str, value: Tensor, axes: dict[str, int | None], like: Tensor | None = None) -> None:
    """Checks an integer tensor's axes, by name and size. A size of None is free."""
    tensor(name, value, like)
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype torch.int32 or torch.int64, not {value.dtype}")
    pairs = zip(value.shape, axes.values(), strict=False)
    if value.dim() != len(axes) or any(want is not None and have != want for have, want in pairs):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} must have shape [{wanted}], not {tuple(value.shape)}")


def broadcasts(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.dim() > len(shape) or any(have != 1 and have != want for have, want in pairs):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, which does not broadcast to {tuple(shape)}")


def number(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")


def dropout(name: str, p: float, training: bool) -> float:
    """The probability in force."""
    number(name, p, 0, 1)
    return float(p) if training else 0.0


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def out_dtype(value: torch.dtype | None, default: torch.dtype) -> torch.dtype:
    if value is None:
        return default
    if value not in (torch.float32, torch.float16, torch.bfloat16, default):
        raise TypeError(f"out_dtype must be torch.float32, torch.float16 or torch.bfloat16, not {value!r}")
    return value
