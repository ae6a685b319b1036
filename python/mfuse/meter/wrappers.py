"""Sees through what training puts around a model: DDP, FSDP, checkpointing, torch.compile, Accelerate and `fuse`."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mfuse import _torch
from mfuse._runtime import fused_lookup


def gpus_of(model: nn.Module) -> list[torch.device]:
    if isinstance(model, nn.DataParallel) and model.device_ids:
        return [torch.device("cuda", index) for index in model.device_ids]
    devices = dict.fromkeys(parameter.device for parameter in model.parameters())
    return [device for device in devices if device.type == "cuda"]


def gathered_dtype(model: nn.Module) -> torch.dtype | None:
    """What FSDP casts the weights to, if anything."""
    for module in model.modules():
        policy = _torch.fsdp.precision_policy(module)
        if isinstance(dtype := getattr(policy, "param_dtype", None), torch.dtype):
            return dtype
    return None


def layers_of(forward: Any) -> Iterator[Any]:
    """A forward, then the one that it wraps, and so on."""
    for _ in range(16):
        if forward is None:
            return
        yield forward
        forward = getattr(forward, "__wrapped__", None)


def own_autocast(model: nn.Module) -> torch.dtype | None:
    """The dtype of an autocast that decorates the model's forward, as Accelerate's does."""
    for layer in layers_of(_torch.modules.unwrapped(model).forward):
        for cell in getattr(layer, "__closure__", None) or ():
            if isinstance(autocast := cell.cell_contents, torch.autocast) and _torch.modes.is_autocast_on(autocast):
                return autocast.fast_dtype
    return None


def compute_dtype(model: nn.Module) -> torch.dtype | None:
    """The dtype of the matmuls, as far as it shows without running the model."""
    largest = max(model.parameters(), key=torch.Tensor.numel, default=None)
    return own_autocast(model) or gathered_dtype(model) or (None if largest is None else largest.dtype)


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The function that the instance has in place of its class's forward, if it can be bound to another instance."""
    layers = list(layers_of(vars(module).get("forward")))
    while any(map(fused_lookup.is_fused_forward, layers)):
        del layers[0]
    methods = (layer for layer in layers if isinstance(layer, types.MethodType) and layer.__self__ is module)
    return next((method.__func__ for method in methods), None)
