"""Sees each op of an unfused pass that the script did not ask for: keeps it harmless, and can add rounding errors."""

import functools
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import sharding
from mfuse.integrations import _bitsandbytes
from mfuse.run.sandbox import CannotCompare

_GEMMS = ("mm", "bmm", "addmm", "baddbmm", "convolution", *_torch.aten.GEMM_NAMES, *_bitsandbytes.GEMM_NAMES)
_STATISTICS = ("running_mean", "running_var")  # batch norm's schema does not admit that it writes to them
_PERIOD = 65521
# The largest error that a GEMM's result is given, in its dtype's eps. A 16-bit result is rounded once, from fp32. A
# wider one also carries the errors of its sum, whose order a fusion may change.
_NARROW_ERROR, _WIDE_ERROR = 2, 32


def _largest_error(result: Tensor) -> tuple[float, str]:
    if result.dtype == torch.float32 and result.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _NARROW_ERROR * torch.finfo(torch.float16).eps, "tf32"
    units = _NARROW_ERROR if result.dtype.itemsize <= 2 else _WIDE_ERROR
    return units * torch.finfo(result.dtype).eps, str(result.dtype).removeprefix("torch.")


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.pytree.leaves(value) if isinstance(leaf, Tensor)]


def _storages(tensors: list[Tensor]) -> set[int]:
    return {_torch.tensors.storage_of(each) for each in tensors if each.layout == torch.strided}


class OpWatcher(_torch.modes.DispatchModeBase):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.noise_seed: int | None = None  # with one, errors are added
        self.has_drawn = self.has_dropped = False
        self.refusal: CannotCompare | None = None  # kept, as the model's code may catch it
        self.coarsest = 0.0, ""  # the largest error that was added, and its dtype
        self._made: set[int] = set()
        self._overwritten: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._errors = functools.cache(self._new_errors)

    def undo_writes(self) -> None:
        """Also serves after a fused pass, which writes to the same tensors."""
        for tensor, values in reversed(self._overwritten.values()):
            tensor.copy_(values)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, inputs = kwargs or {}, _tensors((args, kwargs))
        if not isinstance(op, _torch.aten.OpOverload):
            return op(*args, **kwargs)
        if "c10d" in op.namespace or any(map(sharding.is_dtensor, inputs)):
            self.refusal = CannotCompare("the model needs other ranks, as under tensor or expert parallelism")
            raise self.refusal
        schema, name = _torch.aten.schema(op), op.__name__.partition(".")[0]
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATISTICS:
                for tensor in _tensors(named.get(argument.name)):
                    self._back_up(tensor)
        is_attention = name.startswith(_torch.aten.SDPA_PREFIX)
        if named.get("dropout_p") if is_attention else torch.Tag.nondeterministic_seeded in op.tags:
            self.has_drawn = True
            self.has_dropped |= is_attention or "dropout" in name or name == "bernoulli_"

        result = op(*args, **kwargs)
        self._made |= _storages(_tensors(result)) - _storages(inputs)
        # An outer product, such as RoPE's angles, has no sum.
        if self.noise_seed is not None and (is_attention or (name in _GEMMS and inputs[-1].shape[-2:-1] != (1,))):
            self._add_noise(_tensors(result)[0])
        return result

    def _back_up(self, tensor: Tensor) -> None:
        for storage in _storages([tensor]) - self._made:
            key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            if key not in self._overwritten:
                self._overwritten[key] = tensor.detach(), tensor.detach().clone()

    @staticmethod
    def _new_errors(device: torch.device, dtype: torch.dtype, largest: float, seed: int) -> Tensor:
        unit = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(seed), device="cpu", dtype=torch.float64)
        return ((2 * unit - 1) * largest).to(device, dtype)

    def _add_noise(self, result: Tensor) -> None:
        """The errors depend only on the place, so a checkpoint's recomputation gets the same."""
        if not result.is_floating_point() or result.dtype.itemsize < 2:
            return
        largest, dtype = _largest_error(result)
        self.coarsest = max(self.coarsest, (largest, dtype))
        errors = self._errors(result.device, result.dtype, largest, self.noise_seed)
        flat = result.as_strided([result.numel()], [1])
        whole = flat.numel() // _PERIOD * _PERIOD
        for part in (flat[:whole].view(-1, _PERIOD), flat[whole:]):
            part.addcmul_(part, errors[: part.shape[-1]])
