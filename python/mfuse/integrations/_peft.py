"""Gives PEFT's adapters on bare parameters (`target_parameters`) a forward that can be captured.

PEFT's own registers a parametrization and removes it again in each call, which gives the module a new class each time.
This one puts the same sum in the parameter's place, where the pattern of experts can read it.
"""

from typing import Any

import torch
from torch import nn

from mfuse import _torch

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_parameter_wrapper(module: nn.Module) -> bool:
    kind = type(module)
    is_wrapper = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "ParamWrapper")
    return is_wrapper and hasattr(kind, "get_delta_factors")


def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leaves to PEFT all but one active adapter, on a stack of weights that nothing else manages."""
    base, name = wrapper.get_base_layer(), wrapper.parameter_name
    parameters = getattr(base, _torch.modules.PARAMETERS)
    adapters = [each for each in wrapper.active_adapters if each in wrapper.lora_A]
    is_active = len(adapters) == 1 and not (wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs)
    is_plain = name in parameters and parameters[name].dtype in _DTYPES and not _torch.modules.hook_tables(base)
    if not (args and is_active and is_plain and wrapper.num_experts > 1):
        return type(wrapper).forward(wrapper, *args, **kwargs)
    weight, (left, right, scale) = parameters[name], wrapper.get_delta_factors(adapters[0])
    with torch.autocast(weight.device.type, enabled=False):
        parameters[name] = torch.baddbmm(weight, left, right, alpha=scale)
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        parameters[name] = weight
