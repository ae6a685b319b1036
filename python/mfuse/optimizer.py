"""AdamW with gradient clipping, in two passes over memory and with no wait for the GPU."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mfuse import _sharding, _torch
from mfuse._sharding import Spread
from mfuse.ops import adamw

STATE_VERSION = 1
_VERSION_KEY = "mfuse_state_version"

_Lasting = adamw.KernelList | adamw.ForeachList  # these can serve the next step too


def _check_max_grad_norm(value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {value!r}")


def _refuse_deepspeed() -> None:
    """It gives each rank some of the parameters, and also steps one group at a time."""
    if "deepspeed" in sys.modules and _torch.optim.caller_in("deepspeed.runtime") is not None:
        raise RuntimeError(
            "max_grad_norm cannot see the whole gradient under DeepSpeed: leave it None, and set gradient_clipping in"
            " DeepSpeed's config"
        )


def _keys_unknown_to_a_checkpoint() -> tuple[str, ...]:
    """torch.distributed.checkpoint loads into a `state_dict()`, and fails if the checkpoint lacks any of its keys.

    So when it is the caller, our own keys are left out, and either AdamW resumes the other's checkpoint.
    """
    is_flattened = _torch.optim.checkpoint_flattens()
    if is_flattened is None:
        return ()
    # The flattened form is read back by the keys that the live groups have.
    return (_VERSION_KEY,) if is_flattened else (_VERSION_KEY, "max_grad_norm")


def _norm(lists: Sequence[tuple[object, adamw.List]], scaling: adamw.Scaling) -> Tensor:
    norms = [each.norm(scaling.to(each.device).grad_scale).reshape(()) for _, each in lists]
    return norms[0] if len(norms) == 1 else torch.stack([n.to(norms[0]) for n in norms]).norm()


def _local_entry(entry: adamw.Entry) -> adamw.Entry:
    """This rank's parts of a DTensor's entry."""
    parameter: Any = entry.parameter
    grad: Any = entry.grad
    if grad.placements != parameter.placements:  # sequence parallelism leaves the norms' gradients as partial sums
        grad = grad.redistribute(placements=parameter.placements)
    whole: tuple[Any, ...] = entry._replace(grad=grad)
    return adamw.Entry._make(_sharding.arrived(t.to_local()) if _sharding.is_dtensor(t) else t for t in whole)


class AdamW(_torch.optim.TakesGradScale, torch.optim.AdamW):
    """`torch.optim.AdamW`, with `clip_grad_norm_(parameters, max_grad_norm)` folded into the step.

    The norm is taken over all groups, and `.grad` is left as it was. After a step that clips, `grad_norm` holds the
    norm before clipping, on the device. `foreach`, `fused` and `capturable` are accepted, and change nothing.

    The norm of sharded parameters (FSDP, DTensor, ZeroRedundancyOptimizer) is that of the whole model. If ranks hold
    different parameters, as pipeline stages do, `grad_norm_group` is the process group over which the norm is taken.
    """

    grad_norm: Tensor | None = None
    _grad_norm_group: Any = None
    # Under ZeroRedundancyOptimizer: its process group, and a parameter for the device, as this rank may have none.
    _zero: tuple[Any, Tensor] | None = None
    _known_spreads: tuple[list[int], list[Spread]] = ([], [])

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        grad_norm_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        _check_max_grad_norm(max_grad_norm)
        if grad_norm_group is not None and not isinstance(grad_norm_group, torch.distributed.ProcessGroup):
            raise TypeError(f"grad_norm_group must be a ProcessGroup or None, not {type(grad_norm_group).__name__}")
        if options.get("differentiable"):
            raise ValueError("differentiable=True is not supported; use torch.optim.AdamW")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self._grad_norm_group = grad_norm_group
        if (zero := _torch.optim.zero_wrapper()) is not None:
            self._zero = zero.join_process_group, next(p for group in zero.param_groups for p in group["params"])
        self.defaults["max_grad_norm"] = max_grad_norm
        for group in self.param_groups:
            group.setdefault("max_grad_norm", max_grad_norm)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_max_grad_norm(param_group.get("max_grad_norm"))
        super().add_param_group(param_group)

    def _entry(self, parameter: Tensor, grad: Tensor, amsgrad: bool) -> adamw.Entry:
        if grad.is_sparse:
            raise RuntimeError("mfuse.AdamW does not support sparse gradients")
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        if amsgrad and "max_exp_avg_sq" not in state:
            state["max_exp_avg_sq"] = torch.zeros_like(parameter)
        step, largest = state["step"], state["max_exp_avg_sq"] if amsgrad else None
        if step.device != parameter.device or step.dtype != torch.float32:
            step = state["step"] = step.to(parameter.device, torch.float32)
        entry = adamw.Entry(parameter, grad, state["exp_avg"], state["exp_avg_sq"], largest, step)
        for moment in entry[2:5]:
            if moment is not None and (moment.shape != parameter.shape or moment.device != step.device):
                raise ValueError(
                    f"the optimizer state is {tuple(moment.shape)} on {moment.device}, but its parameter is"
                    f" {tuple(parameter.shape)} on {parameter.device}"
                )
        return entry

    @functools.cached_property
    def _remembered(self) -> dict[tuple[Any, ...], tuple[list[list[Any]], list[_Lasting]]]:
        """By group, the lists of the last step and their fingerprint. Made on demand, as copies lack it."""
        return {}

    def _lists(self, name: object, members: list[Any], amsgrad: bool) -> Sequence[adamw.List]:
        parameters = [parameter for parameter in members if parameter.grad is not None]
        states, key = [self.state[parameter] for parameter in parameters], (name, amsgrad)
        if key in self._remembered:
            before, lasting = self._remembered[key]
            if all(map(operator.eq, before, adamw.fingerprint(parameters, states))):
                for each in lasting:
                    each.follow(self.state)
                return lasting
            del self._remembered[key]
        lists = adamw.partition([self._entry(parameter, parameter.grad, amsgrad) for parameter in parameters])
        lasting = [each for each in lists if not isinstance(each, adamw.ReferenceList)]
        if len(lasting) == len(lists):
            self._remembered[key] = list(adamw.fingerprint(parameters, states)), lasting
        return lists

    def _sharded_lists(self, name: object, members: list[Any], amsgrad: bool) -> Sequence[adamw.List]:
        plain = [parameter for parameter in members if not _sharding.is_dtensor(parameter)]
        sharded = [parameter for parameter in members if _sharding.is_dtensor(parameter) and parameter.grad is not None]
        torch.autograd.graph.increment_version(sharded)  # writing to the local part does not
        entries = [_local_entry(self._entry(parameter, parameter.grad, amsgrad)) for parameter in sharded]
        return [*self._lists(name, plain, amsgrad), *adamw.partition(entries, for_one_step=True)]

    def _spreads(self) -> list[Spread]:
        parameters = self._parameters()
        if (identities := list(map(id, parameters))) != self._known_spreads[0]:
            self._known_spreads = identities, _sharding.spreads_of(parameters)
        return self._known_spreads[1]

    def _lists_by_spread(self) -> dict[Spread, list[tuple[dict[str, Any], adamw.List]]]:
        """Has every spread, with gradients or not: a rank may hold no part of them, and must still join the sum."""
        clips = any(group["max_grad_norm"] for group in self.param_groups)
        spreads = iter(self._spreads()) if clips else itertools.repeat(Spread())
        lists: dict[Spread, list[tuple[dict[str, Any], adamw.List]]] = {}
        for index, group in enumerate(self.param_groups):
            members: dict[Spread, list[Tensor]] = {}
            for parameter in group["params"]:
                members.setdefault(next(spreads), []).append(parameter)
            for spread, parameters in members.items():
                found = self._sharded_lists((index, spread), parameters, group["amsgrad"])
                lists.setdefault(spread, []).extend((group, each) for each in found)
        return lists

    def _global_norm(
        self, lists: dict[Spread, list[tuple[dict[str, Any], adamw.List]]], scaling: adamw.Scaling
    ) -> Tensor:
        _refuse_deepspeed()
        zero_group, first = self._zero or (None, self._parameters()[0])
        device = first.device
        square = torch.zeros((), dtype=torch.float32, device=device)
        for spread, members in lists.items():
            own = _norm(members, scaling).float().square() if members else torch.zeros_like(square)
            square = square + spread.total(own).to(device)
        for group in dict.fromkeys((zero_group, self._grad_norm_group)):
            if group is not None:
                square = _sharding.spread_over(group, device).total(square)
        return square.sqrt()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaling = adamw.Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None), None)
        self.grad_norm = None
        if _sharding.is_distributed():
            by_spread = self._lists_by_spread()
            lists = list(itertools.chain.from_iterable(by_spread.values()))
            if any(group["max_grad_norm"] for group in self.param_groups):
                self.grad_norm = self._global_norm(by_spread, scaling)
        else:
            lists = [
                (group, each)
                for index, group in enumerate(self.param_groups)
                for each in self._lists(index, group["params"], group["amsgrad"])
            ]
            if any(group["max_grad_norm"] for group, _ in lists):
                self.grad_norm = _norm(lists, scaling)
        for group, each in lists:
            each.update(
                group, scaling._replace(norm=self.grad_norm if group["max_grad_norm"] else None).to(each.device)
            )
        return loss

    def state_dict(self) -> dict[str, Any]:
        """What `torch.optim.AdamW` would save, plus `max_grad_norm` and the format's version in each group."""
        saved, left_out = super().state_dict(), _keys_unknown_to_a_checkpoint()
        for group in saved["param_groups"]:
            group[_VERSION_KEY] = STATE_VERSION
            for key in left_out:
                del group[key]
            if group["fused"] or group["capturable"]:
                continue
            # PyTorch's other implementations expect steps on the CPU, and would wait for the GPU to read each one.
            for index in group["params"]:
                if index in saved["state"] and "step" in saved["state"][index]:
                    saved["state"][index] = {**saved["state"][index], "step": saved["state"][index]["step"].cpu()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        version = max((group.get(_VERSION_KEY, 1) for group in state_dict["param_groups"]), default=1)
        if version > STATE_VERSION:
            raise ValueError(f"the optimizer state has format {version}; this mfuse reads up to {STATE_VERSION}")
        limits = [group["max_grad_norm"] for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, limit in zip(self.param_groups, limits, strict=True):
            group.setdefault("max_grad_norm", limit)  # PyTorch's own state has none
            group.pop(_VERSION_KEY, None)
