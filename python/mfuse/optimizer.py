"""AdamW with gradient clipping, in two passes over memory and with no wait for the GPU."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from mfuse.ops import adamw

STATE_VERSION = 1
_VERSION_KEY = "mfuse_state_version"


def _check_max_grad_norm(value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {value!r}")


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with `clip_grad_norm_(parameters, max_grad_norm)` folded into the step.

    The norm is taken over all groups, and `.grad` is left as it was. After a step that clips, `grad_norm` holds the
    norm before clipping, on the device. `foreach`, `fused` and `capturable` are accepted, and change nothing.
    """

    _step_supports_amp_scaling = True  # GradScaler then hands over its tensors instead of waiting for them
    grad_norm: Tensor | None = None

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
        **options: Any,
    ) -> None:
        _check_max_grad_norm(max_grad_norm)
        if options.get("differentiable"):
            raise ValueError("differentiable=True is not supported; use torch.optim.AdamW")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self.defaults["max_grad_norm"] = max_grad_norm
        for group in self.param_groups:
            group.setdefault("max_grad_norm", max_grad_norm)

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
    def _remembered(self) -> dict[tuple[int, bool], tuple[list[list[Any]], list[adamw.KernelList]]]:
        """By group, the kernel lists of the last step and their fingerprint. Made on demand, as copies lack it."""
        return {}

    def _lists(self, index: int, group: dict[str, Any]) -> Sequence[adamw.KernelList | adamw.ReferenceList]:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states, key = [self.state[parameter] for parameter in parameters], (index, group["amsgrad"])
        if key in self._remembered:
            before, kernel_lists = self._remembered[key]
            if all(map(operator.eq, before, adamw.fingerprint(parameters, states))):
                for each in kernel_lists:
                    each.follow_gradients()
                return kernel_lists
            del self._remembered[key]
        lists = adamw.partition([self._entry(parameter, parameter.grad, group["amsgrad"]) for parameter in parameters])
        kernel_lists = [each for each in lists if isinstance(each, adamw.KernelList)]
        if len(kernel_lists) == len(lists):
            self._remembered[key] = list(adamw.fingerprint(parameters, states)), kernel_lists
        return lists

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        lists = [(group, each) for index, group in enumerate(self.param_groups) for each in self._lists(index, group)]
        scaling = adamw.Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None), None)
        self.grad_norm = None
        if any(group["max_grad_norm"] for group, _ in lists):
            norms = [each.norm(scaling.to(each.device).grad_scale).reshape(()) for _, each in lists]
            self.grad_norm = norms[0] if len(norms) == 1 else torch.stack([n.to(norms[0]) for n in norms]).norm()
        for group, each in lists:
            each.update(
                group, scaling._replace(norm=self.grad_norm if group["max_grad_norm"] else None).to(each.device)
            )
        return loss

    def state_dict(self) -> dict[str, Any]:
        """What `torch.optim.AdamW` would save, plus `max_grad_norm` and the format's version in each group."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group[_VERSION_KEY] = STATE_VERSION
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
