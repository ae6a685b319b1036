"""Lets a forward that was written for a GPU run on fake CPU tensors. A forked process cannot use CUDA at all."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from mfuse import _torch


class OnTheCpu(TorchFunctionMode):
    def __init__(self, add_weight: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._add_weight = add_weight

    def _on_the_cpu(self, tensor: Tensor) -> Tensor:
        """One that is elsewhere is one that the forward has from a closure or a global."""
        if tensor.is_cpu or isinstance(tensor, _torch.fake.FakeTensor):
            return tensor
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, torch.nn.Parameter):
            self._add_weight(stand_in := torch.nn.Parameter(stand_in, tensor.requires_grad))
        return stand_in

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.device:
            return function(*args, **kwargs or {})
        args, kwargs = _torch.pytree.map_only(Tensor, self._on_the_cpu, (args, kwargs or {}))
        if function in (Tensor.cuda, Tensor.pin_memory):
            return args[0]
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = args[0], "cpu", *args[2:]
        kwargs |= {
            name: value for name, value in (("device", "cpu"), ("pin_memory", False)) if kwargs.get(name) is not None
        }
        if function is F.scaled_dot_product_attention:  # the forward may allow only kernels for GPUs
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                return function(*args, **kwargs)
        return function(*args, **kwargs)


def patch_pytorch() -> None:
    """For good, so only in a forked process."""
    while _torch.modes.function_depth():  # one may set a default device
        _torch.modes.pop_function_mode()
    answers = {
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    enter = torch.autocast.__enter__

    def enter_on_the_cpu(autocast: torch.autocast) -> Any:
        autocast.device = "cpu"
        return enter(autocast)  # type: ignore[no-untyped-call]

    torch.autocast.__enter__ = enter_on_the_cpu  # type: ignore[method-assign]
    if (flex := sys.modules.get("torch.nn.attention.flex_attention")) is not None:
        setattr(flex, _torch.aten.FLEX_DEVICE_CHECK, lambda *_: None)  # it refuses gradients on a CPU
        # It would trace its backward pass, and autograd's engine refuses to run in a fork.
        module, name = _torch.aten.FLEX_BACKWARD_TRACER
        setattr(sys.modules[module], name, lambda score_mod, *_: (score_mod, None))
