"""Finds out from the stack which of PyTorch's code is calling an optimizer."""

import sys
from types import FrameType
from typing import Any

import torch

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def caller_in(package: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
        frame = frame.f_back
    return frame


def zero_wrapper() -> Any:
    """The ZeroRedundancyOptimizer that is taking this step, if any. Nothing but the call leads to it."""
    frame = caller_in(_ZERO) if _ZERO in sys.modules else None
    return None if frame is None else frame.f_locals["self"]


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
