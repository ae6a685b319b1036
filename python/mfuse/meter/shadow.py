"""A copy of a model whose tensors have shapes and no data. It has no hooks and no wrappers, and is not fused."""

import collections
import copy
import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse.integrations import _bitsandbytes, _trl
from mfuse.meter import wrappers
from mfuse.meter.calls import is_record
from mfuse.meter.matmuls import MatmulRecorder

_HOOK_TABLES = frozenset(
    name for name, value in vars(nn.Module()).items() if "hook" in name and isinstance(value, dict)
)


class Shadow:
    """Use it under FakeTensorMode."""

    def __init__(self, model: nn.Module, recorder: MatmulRecorder) -> None:
        self._recorder = recorder
        self._flat_weights = _torch.fsdp.flat_weights(model)
        self._gathered_dtype = wrappers.gathered_dtype(model)
        self._copies: dict[int, Any] = {}
        self._model = self._copy(model)

    def run(self, args: Any, kwargs: dict[str, Any]) -> None:
        if hasattr(self._model, "config"):  # transformers gathers extra outputs through hooks, which do not run here
            kwargs = {
                name: value for name, value in kwargs.items() if not (name.startswith("output_") and value is True)
            }
        if _trl.HEAD_SWITCH in kwargs:
            kwargs = {name: value for name, value in kwargs.items() if name not in _trl.HEAD_ARGUMENTS}
        args, kwargs = self._copy((args, kwargs), "input")
        with self._recorder:
            self._model(*args, **kwargs)

    def _copy(self, value: Any, input_name: str | None = None) -> Any:
        if isinstance(value, nn.Module):
            value = _torch.modules.unwrapped(value)
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            self._copies[id(value)] = self._tensor(value) if input_name is None else self._input(value, input_name)
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, dict | collections.UserDict):
            mapping = self._copies[id(value)] = copy.copy(value)
            for key, item in value.items():
                mapping[key] = self._copy(item, input_name and str(key))
            return mapping
        if type(value) in (list, tuple, set) or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [self._copy(item, input_name) for item in value]
            return getattr(value, "_make", type(value))(items)
        if is_record(value) and hasattr(value, "__dict__"):
            record = self._copies[id(value)] = copy.copy(value)
            vars(record).update({key: self._copy(item, input_name and key) for key, item in vars(value).items()})
            _prefer_plain_ops(vars(record))
            return record
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        shadow = self._copies[id(module)] = object.__new__(type(module))
        state = vars(shadow)
        for name, value in vars(module).items():
            state[name] = collections.OrderedDict() if name in _HOOK_TABLES else self._copy(value)
        for name, weight in self._flat_weights.get(module, {}).items():
            state.pop(name, None)
            _torch.modules.parameters(shadow)[name] = self._weight(*weight)
        state.pop("forward", None)
        # On a GPU, TRL's head is a Triton kernel, which needs data. The class's forward has the same matmul.
        forward = wrappers.own_forward(module)
        if forward is not None and not any(map(_trl.is_chunked_forward, wrappers.layers_of(forward))):
            state["forward"] = types.MethodType(forward, shadow)
        if _bitsandbytes.is_4_bit(module):  # its packed weight does not show the matmul's sizes
            shape = torch.Size((state["out_features"], state["in_features"]))
            _torch.modules.parameters(shadow)["weight"] = self._weight(shape, torch.float32, requires_grad=False)
            state["forward"] = types.MethodType(_bitsandbytes.with_a_dense_weight, shadow)
        # This takes the place of the whole of __call__, and so also of the hooks that apply to every module.
        state[_torch.modules.CALL_SLOT] = functools.partial(self._recorder.call, shadow)
        return shadow

    def _weight(self, shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
        dtype = (dtype.is_floating_point and self._gathered_dtype) or dtype
        weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="cpu"), requires_grad)
        self._recorder.add_weight(weight)
        return weight

    def _tensor(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return self._weight(tensor.shape, tensor.dtype, tensor.requires_grad)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    def _input(self, tensor: Tensor, name: str) -> Tensor:
        dtype = (tensor.is_floating_point() and self._gathered_dtype) or tensor.dtype
        fake = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        self._recorder.values.add_input(fake, is_positions="position" in name)
        return fake


def _prefer_plain_ops(config: dict[str, Any]) -> None:
    """Has a transformers model do the same arithmetic with ops that need no data and no other library's kernels."""
    if config.get("_attn_implementation_internal") not in (None, "sdpa"):
        config["_attn_implementation_internal"] = "eager"
    if "_experts_implementation_internal" in config:
        config["_experts_implementation_internal"] = "batched_mm"
    if config.get("output_router_logits"):
        config["output_router_logits"] = False
