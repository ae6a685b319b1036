"""How torch.distributed has split a tensor over ranks. Importing this does not import DTensor, which is slow."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mfuse import _torch


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_dtensor(item: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(item, module.DTensor)


def is_sharded_logits(item: object) -> bool:
    module = sys.modules.get("mfuse.fusion.deferred_sharded")
    return module is not None and isinstance(item, module.ShardedLogits)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, tensor: Any) -> Any:
        return tensor.wait().detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


def arrived(tensor: Tensor) -> Tensor:
    """A plain tensor, which the current stream may read. Differentiable."""
    return _Arrive.apply(tensor) if _torch.dtensor.is_in_flight(tensor) else tensor  # type: ignore[no-untyped-call]


def to_local(tensor: Any, partial_grad: bool = False) -> Tensor:
    """This rank's part of a DTensor. With `partial_grad`, its gradient is only this rank's term of a sum."""
    from torch.distributed.tensor import Partial

    return arrived(tensor.to_local(grad_placements=(Partial(),) if partial_grad else None))


def shard_axis(tensor: Any) -> int | None:
    """The axis, counted from the end, along which a DTensor on a one-dimensional mesh is cut into consecutive parts."""
    if not is_dtensor(tensor) or len(tensor.placements) != 1 or not _torch.dtensor.is_plain_shard(tensor.placements[0]):
        return None
    return int(tensor.placements[0].dim % tensor.dim() - tensor.dim())


def is_replicated(tensor: Any) -> bool:
    return is_dtensor(tensor) and len(tensor.placements) == 1 and bool(tensor.placements[0].is_replicate())


class Spread(NamedTuple):
    """The process groups whose ranks each hold a different part of a parameter, and the device that they talk on."""

    groups: tuple[Any, ...] = ()
    device_type: str = ""

    def total(self, square: Tensor) -> Tensor:
        square = square.to(self.device_type) if self.groups and square.device.type != self.device_type else square
        for group in self.groups:
            dist.all_reduce(square, group=group)
        return square


def _flat_spreads() -> dict[int, Spread]:
    """By the parameter's id. Nothing leads from an FSDP1 parameter to its group, so its owner is searched for."""
    spreads = {}
    for handle, parameters in _torch.fsdp.flat_handles():
        spread = Spread((handle.process_group,), handle.device.type) if handle.uses_sharded_strategy else Spread()
        spreads.update(dict.fromkeys(map(id, parameters), spread))
    return spreads


def spreads_of(parameters: Sequence[Any]) -> list[Spread]:
    flat_spreads = functools.cache(_flat_spreads)

    def spread_of(parameter: Any) -> Spread:
        if is_dtensor(parameter):
            mesh = parameter.device_mesh
            axes = [axis for axis, placement in enumerate(parameter.placements) if not placement.is_replicate()]
            groups = tuple(mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1)
            return Spread(groups, mesh.device_type) if groups else Spread()
        if not _torch.fsdp.is_flattened(parameter):
            return Spread()
        if id(parameter) not in flat_spreads():
            raise RuntimeError(
                "mfuse.AdamW cannot find the FullyShardedDataParallel that holds a parameter, and so cannot take the"
                " gradients' norm; if you call gc.freeze(), do so after the first step"
            )
        return flat_spreads()[id(parameter)]

    return list(map(spread_of, parameters))


def spread_over(group: Any, device: torch.device) -> Spread:
    """For a group that was given by the user. A backend for GPUs alone cannot carry an offloaded parameter's norm."""
    return Spread((group,), "cuda" if dist.get_backend(group) == "nccl" else device.type)
