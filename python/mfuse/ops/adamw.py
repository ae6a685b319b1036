"""The two passes of an AdamW step over lists of tensors: the gradients' norm, then the clipped update."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse.ops import _backend
from mfuse.ops._layout import working_dtype
from mfuse.ops._native import DTYPE_CODES, Kernel

_NORM_CHUNK = 16384
_GRADIENT_NORM = Kernel("gradient_norm", tensors=0, pointers=4, scalars="q")
_ADAMW = Kernel("adamw", tensors=0, pointers=5, scalars="2q6d")


class Entry(NamedTuple):
    parameter: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None
    step: Tensor


class Scaling(NamedTuple):
    """Scalars on the device. The first two are a GradScaler's."""

    grad_scale: Tensor | None
    found_inf: Tensor | None
    norm: Tensor | None

    def to(self, device: torch.device) -> "Scaling":
        return Scaling(*(None if scalar is None else scalar.to(device, torch.float32) for scalar in self))


class ReferenceList:
    """Entries of one device and one parameter group, stepped in plain PyTorch."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)

    def norm(self, grad_scale: Tensor | None) -> Tensor:
        # In fp64 on the CPU, whose fp32 sum of a large tensor loses several digits.
        dtype = torch.float64 if self.entries[0].grad.is_cpu else None
        norms = [
            _real(entry.grad).norm(dtype=dtype or working_dtype(_real(entry.grad).dtype)) for entry in self.entries
        ]
        norm: Tensor = torch.stack(norms).norm()
        return norm if grad_scale is None else norm / grad_scale

    def update(self, group: dict[str, Any], scaling: Scaling) -> None:
        factor: Tensor | float = -1.0 if group["maximize"] else 1.0
        if scaling.grad_scale is not None:
            factor = factor / scaling.grad_scale.reshape(())
        if scaling.norm is not None:
            factor = factor * (group["max_grad_norm"] / (scaling.norm + 1e-6)).clamp(max=1)
        skipped = None if scaling.found_inf is None else scaling.found_inf.reshape(()) != 0

        def assign(target: Tensor, values: Tensor) -> None:
            _real(target).copy_(values if skipped is None else torch.where(skipped, _real(target), values))

        (beta1, beta2), lr = group["betas"], group["lr"]
        for entry in self.entries:
            dtype = working_dtype(_real(entry.parameter).dtype)
            value, grad, mean, square = (_real(tensor).to(dtype) for tensor in entry[:4])
            grad, step = grad * factor, entry.step.double() + 1
            mean, square = mean.lerp(grad, 1 - beta1), square * beta2 + grad * grad * (1 - beta2)
            assign(entry.step, step)
            assign(entry.exp_avg, mean)
            assign(entry.exp_avg_sq, square)
            if entry.max_exp_avg_sq is not None:
                square = torch.maximum(square, _real(entry.max_exp_avg_sq))
                assign(entry.max_exp_avg_sq, square)
            denominator = square.sqrt() / (1 - beta2**step).sqrt() + group["eps"]
            decayed = value * (1 - lr * group["weight_decay"])
            assign(entry.parameter, decayed - mean / denominator * (lr / (1 - beta1**step)))


class KernelList(ReferenceList):
    """The same list, stepped by the kernels."""

    def __init__(self) -> None:
        super().__init__()
        self._table = array.array("q")  # of mfuse_parameter
        self._elements = 0

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        parameter, grad, exp_avg, exp_avg_sq, largest, step = entry
        count = parameter.numel()
        self._elements += count
        self._table.extend((
            parameter.data_ptr(), grad.data_ptr(), exp_avg.data_ptr(), exp_avg_sq.data_ptr(),
            0 if largest is None else largest.data_ptr(), step.data_ptr(), count, DTYPE_CODES[parameter.dtype],
        ))  # fmt: skip

    def norm(self, grad_scale: Tensor | None) -> Tensor:
        like, count = self.entries[0].step, len(self.entries)
        norm, workspace = torch.empty_like(like), like.new_empty(self._elements // _NORM_CHUNK + count)
        _GRADIENT_NORM((), (self._table.buffer_info()[0], grad_scale, norm, workspace), (count,), like=like)
        return norm

    def update(self, group: dict[str, Any], scaling: Scaling) -> None:
        like, lr = self.entries[0].step, group["lr"]
        device_lr = lr.to(like.device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else None
        constants = (lr if device_lr is None else 0, *group["betas"], group["eps"], group["weight_decay"])
        scalars = (len(self.entries), bool(group["maximize"]), *map(float, constants), group["max_grad_norm"] or 0.0)
        _ADAMW((), (self._table.buffer_info()[0], *scaling, device_lr), scalars, like=like)
        # Autograd cannot see a write through a pointer, and must still notice weights that changed under a graph.
        torch.autograd.graph.increment_version([entry.parameter for entry in self.entries])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _choose(entry: Entry) -> _backend.Choice:
    parameter = entry.parameter
    choice = _backend.choose(parameter, entry.grad)
    if choice.backend != "cuda":
        return choice
    dtype, stride, contiguous = parameter.dtype, parameter.stride(), parameter.is_contiguous()
    if not (contiguous or torch.ops.aten.is_non_overlapping_and_dense(parameter)):
        return _backend.Choice("reference", "the parameter has gaps between its elements")
    for tensor in entry[1:5]:
        if tensor is not None and (
            tensor.dtype != dtype or not (tensor.is_contiguous() if contiguous else tensor.stride() == stride)
        ):
            return _backend.Choice("reference", "a gradient or state differs from its parameter in dtype or layout")
    return choice


def partition(entries: Sequence[Entry]) -> list[tuple[torch.device, ReferenceList]]:
    """Splits a group's entries by device, and by whether the kernels can take them."""
    lists: dict[tuple[torch.device, _backend.Choice], ReferenceList] = {}
    for entry in entries:
        key = entry.parameter.device, _choose(entry)
        if key not in lists:
            _backend.record("adamw", key[1])
            lists[key] = KernelList() if key[1].backend == "cuda" else ReferenceList()
        lists[key].add(entry)
    return [(device, chosen) for (device, _), chosen in lists.items()]
