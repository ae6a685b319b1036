"""The two passes of an AdamW step over lists of tensors: the gradients' norm, then the clipped update."""

import array
import collections
import functools
import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as pytorch_adamw

from mfuse import _torch
from mfuse.ops import _backend
from mfuse.ops._annotation import Label
from mfuse.ops._layout import working_dtype
from mfuse.ops._native import DTYPE_CODES, Kernel

_NORM_CHUNK = 16384
_FIELDS, _GRAD, _COUNT = 8, 1, 6  # of mfuse_parameter
_FUSED_DEVICES = ("cuda", "xpu", "mps", "hpu", "mtia", "cpu")  # those for which PyTorch has a fused AdamW
_COPIED_BYTES = 256 << 20  # of clipped gradients at a time
_grad_of = operator.attrgetter("grad")
_GRADIENT_NORM = Kernel("gradient_norm", Label("gradient_norm", "optimizer"), tensors=0, pointers=4, scalars="q")
_ADAMW = Kernel("adamw", Label("adamw", "optimizer"), tensors=0, pointers=5, scalars="2q6d")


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


def _clip_factor(group: dict[str, Any], norm: Tensor) -> Tensor:
    factor: Tensor = group["max_grad_norm"] / (norm + 1e-6)
    return factor.clamp(max=1)


class ReferenceList:
    """Entries of one device and one parameter group, stepped one by one in plain PyTorch."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries, self.device = entries, entries[0].parameter.device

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
            factor = factor * _clip_factor(group, scaling.norm)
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


class ForeachList:
    """The same, of one dtype, stepped by PyTorch's own multi-tensor kernels. Between steps it keeps only parameters."""

    def __init__(self, entries: Sequence[Entry], choice: _backend.Choice) -> None:
        self._choice = choice
        self._columns: list[list[Any]] = [list(column) for column in zip(*entries, strict=True)]
        self._parameters, self.device = self._columns[0], entries[0].parameter.device
        self._has_largest = entries[0].max_exp_avg_sq is not None
        ends = itertools.accumulate(entry.grad.nbytes for entry in entries)
        batches = collections.Counter(end // _COPIED_BYTES for end in ends)
        self._batches = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(batches.values())])]

    def follow(self, state: Mapping[Tensor, Any]) -> None:
        _backend.record("adamw", self._choice)
        states = [state[parameter] for parameter in self._parameters]
        moments = ([each.get(name) for each in states] for name in Entry._fields[2:])
        self._columns = [self._parameters, list(map(_grad_of, self._parameters)), *moments]

    def norm(self, grad_scale: Tensor | None) -> Tensor:
        grads = self._columns[1]
        norm: Tensor = torch.stack(_torch.aten.foreach_norm(grads, 2, dtype=working_dtype(grads[0].dtype))).norm()
        return norm if grad_scale is None else norm / grad_scale

    def update(self, group: dict[str, Any], scaling: Scaling) -> None:
        columns, self._columns = self._columns, []
        if scaling.found_inf is not None and self.device.type not in _FUSED_DEVICES:  # only the fused one can skip
            if not self._has_largest:
                columns[4] = [None] * len(self._parameters)
            ReferenceList(list(map(Entry._make, zip(*columns, strict=True)))).update(group, scaling)
        elif scaling.norm is None and scaling.grad_scale is None:
            self._step(columns, group, scaling)
        else:
            # PyTorch would write the unscaled gradients back, so it gets copies, which are clipped as they are made.
            # A factor of another dtype would take a launch for each tensor.
            factor = 1 if scaling.norm is None else _clip_factor(group, scaling.norm).to(columns[1][0].dtype)
            for batch in self._batches:
                parameters, grads, *state = (column[batch] for column in columns)
                self._step([parameters, list(_torch.aten.foreach_mul(grads, factor)), *state], group, scaling)
        torch.autograd.graph.increment_version(self._parameters)  # the fused kernels do not

    def _step(self, columns: list[list[Any]], group: dict[str, Any], scaling: Scaling) -> None:
        parameters, grads, means, squares, largest, steps = columns
        is_fused, lr = self.device.type in _FUSED_DEVICES, group["lr"]
        pytorch_adamw(
            *(parameters, grads, means, squares, largest if self._has_largest else [], steps),
            fused=is_fused,
            foreach=not is_fused,
            capturable=self.device.type != "cpu",  # or foreach would read each step count on the host
            grad_scale=scaling.grad_scale,
            found_inf=None if scaling.found_inf is None else (scaling.found_inf.reshape(()) != 0).float(),
            amsgrad=self._has_largest,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=lr.to(self.device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else float(lr),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
        )


class KernelList:
    """The same, stepped by the kernels. It keeps addresses rather than gradients or state, so it can outlive a step."""

    def __init__(self, entries: Sequence[Entry], for_one_step: bool = False) -> None:
        self._held = entries if for_one_step else ()  # a gradient that was summed for this step has no other owner
        self._parameters, self._like = [entry.parameter for entry in entries], entries[0].step
        self.device = self._like.device
        self._table = array.array("q")  # of mfuse_parameter
        for entry in entries:
            self._table.extend(0 if tensor is None else tensor.data_ptr() for tensor in entry)
            self._table.extend((entry.parameter.numel(), DTYPE_CODES[entry.parameter.dtype]))
        self._workspace_floats = sum(self._table[_COUNT::_FIELDS]) // _NORM_CHUNK + len(entries)
        self._grad_bytes = sum(entry.grad.nbytes for entry in entries)
        # The gradient is read. The parameter and its two or three moments are read and written.
        self._update_bytes = self._grad_bytes * (7 if entries[0].max_exp_avg_sq is None else 9)

    def follow(self, _state: Mapping[Tensor, Any]) -> None:
        """Gradients get new memory in every step."""
        self._table[_GRAD::_FIELDS] = array.array("q", map(Tensor.data_ptr, map(_grad_of, self._parameters)))

    def norm(self, grad_scale: Tensor | None) -> Tensor:
        norm, workspace = torch.empty_like(self._like), self._like.new_empty(self._workspace_floats)
        pointers = self._table.buffer_info()[0], grad_scale, norm, workspace
        _GRADIENT_NORM((), pointers, (len(self._parameters),), like=self._like, moved_bytes=self._grad_bytes)
        return norm

    def update(self, group: dict[str, Any], scaling: Scaling) -> None:
        lr = group["lr"]
        device_lr = lr.to(self.device, torch.float32) if isinstance(lr, Tensor) and not lr.is_cpu else None
        constants = (lr if device_lr is None else 0, *group["betas"], group["eps"], group["weight_decay"])
        scalars = (
            len(self._parameters),
            bool(group["maximize"]),
            *map(float, constants),
            group["max_grad_norm"] or 0.0,
        )
        pointers = self._table.buffer_info()[0], *scaling, device_lr
        _ADAMW((), pointers, scalars, like=self._like, moved_bytes=self._update_bytes)
        # Autograd cannot see a write through a pointer, and must still notice weights that changed under a graph.
        torch.autograd.graph.increment_version(self._parameters)


List = KernelList | ForeachList | ReferenceList


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _layout_obstacle(entry: Entry) -> str | None:
    """Why a kernel, ours or PyTorch's, cannot walk all of the entry's tensors as flat arrays."""
    parameter = entry.parameter
    dtype, stride, contiguous = parameter.dtype, parameter.stride(), parameter.is_contiguous()
    if not (contiguous or torch.ops.aten.is_non_overlapping_and_dense(parameter)):
        return "the parameter has gaps between its elements"
    for tensor in entry[1:5]:
        if tensor is not None and (
            tensor.dtype != dtype or not (tensor.is_contiguous() if contiguous else tensor.stride() == stride)
        ):
            return "a gradient or state differs from its parameter in dtype or layout"
    return None


@functools.cache
def _warn_once(lack: str) -> None:
    warnings.warn(f"mfuse.AdamW runs in PyTorch, without its own kernels: {lack}", stacklevel=2)


def _device_choice(device: torch.device) -> _backend.Choice:
    choice = _backend.device_choice(device)
    if choice.backend == "cuda" and (lack := _torch.probe.missing("adamw")):
        _warn_once(lack)
        return _backend.Choice("reference", lack)
    return choice


def _choose(entry: Entry) -> tuple[_backend.Choice, torch.dtype | None]:
    """With the parameter's dtype if the entry goes to a `ForeachList`."""
    parameter, choice = entry.parameter, _device_choice(entry.step.device)
    if choice.fallback_reason:
        is_plain = all(type(tensor) in _backend.PLAIN_TYPES for tensor in entry[:2]) and not parameter.is_meta
        fits = is_plain and parameter.is_floating_point() and _layout_obstacle(entry) is None
        return choice, parameter.dtype if fits and not _torch.probe.missing("foreach") else None
    choice = _backend.choose(entry.step, parameter, entry.grad)  # the step first: an empty parameter is no obstacle
    obstacle = _layout_obstacle(entry) if choice.backend == "cuda" else None
    return choice if obstacle is None else _backend.Choice("reference", obstacle), None


def partition(entries: Sequence[Entry], *, for_one_step: bool = False) -> list[List]:
    """Splits a group's entries by device, and by whose kernels can take them."""
    members: dict[tuple[torch.device, _backend.Choice, torch.dtype | None], list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        members[(entry.parameter.device, *_choose(entry))].append(entry)
    lists: list[List] = []
    for (_, choice, dtype), each in members.items():
        _backend.record("adamw", choice)
        if choice.backend == "cuda":
            lists.append(KernelList(each, for_one_step))
        else:
            lists.append(ReferenceList(each) if dtype is None else ForeachList(each, choice))
    return lists


def fingerprint(parameters: list[Tensor], states: list[dict[str, Tensor]]) -> Iterator[list[Any]]:
    """All that lasting lists rely on, most basic first. Comparing it takes a fifth of the time of making them anew."""
    grads = list(map(_grad_of, parameters))
    yield from (list(map(id, parameters)), list(map(type, grads)), [grad.is_sparse for grad in grads])
    kept = [*parameters, *itertools.chain.from_iterable(map(dict.values, states))]
    yield list(map(Tensor.data_ptr, filter(Tensor.__instancecheck__, kept)))
    both = parameters + grads
    yield from (list(map(describe, both)) for describe in (operator.attrgetter("dtype"), Tensor.numel, Tensor.stride))
