"""Finds out from the stack which of PyTorch's code is calling an optimizer."""

import inspect
import sys
from types import FrameType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

_PLAIN_SCALERS = (GradScaler, torch.cuda.amp.GradScaler, torch.cpu.amp.grad_scaler.GradScaler)


class TakesGradScale:
    """An optimizer whose `step` unscales, and skips an overflow, by its attributes `grad_scale` and `found_inf`."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """True makes GradScaler set those tensors instead of waiting for them. False is always correct.

        So only GradScaler itself is told. Lightning would neither unscale the gradients nor clip them, and a subclass
        such as FSDP1's ShardedGradScaler would not tell the other ranks of an overflow.
        """
        asker = sys._getframe(1)
        if asker.f_code is not inspect.unwrap(GradScaler.step).__code__:
            return False
        return type(_owner_of(asker)) in _PLAIN_SCALERS

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, _value: bool) -> None:
        """PyTorch's optimizers set it for `fused=True`."""


def _owner_of(method_call: FrameType) -> object:
    return method_call.f_locals[method_call.f_code.co_varnames[0]]


def caller_in(package: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
        frame = frame.f_back
    return frame


def zero_wrapper() -> Any:
    """The ZeroRedundancyOptimizer that is being made, if that is the caller. Nothing else leads to it from its part.

    It is known by the public class's constructor, whatever its module and its helpers are called.
    """
    kind = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    if kind is None:
        return None
    constructor = inspect.unwrap(kind.__init__).__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not constructor:
        frame = frame.f_back
    return None if frame is None else _owner_of(frame)


def checkpoint_flattens() -> bool | None:
    """Whether torch.distributed.checkpoint flattens the optimizer's state. None if it is not the caller."""
    frame = caller_in("torch.distributed.checkpoint")
    return None if frame is None else bool(getattr(frame.f_locals.get("info"), "flatten_optimizer_state_dict", False))


def is_inner_step() -> bool:
    """Whether another optimizer's step has called this one, as a wrapper's or a subclass's does."""
    file = sys.modules[torch.optim.Optimizer.__module__].__file__
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        steps += (frame.f_code.co_name, frame.f_code.co_filename) == ("wrapper", file)
        frame = frame.f_back
    return steps > 1
