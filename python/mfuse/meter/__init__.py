"""`Meter`: throughput and MFU from inside a training loop. docs/monitoring.md says what it counts."""

import math
import numbers
import warnings
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse.meter import calls, roofline, wrappers
from mfuse.meter.clock import Clock
from mfuse.meter.flops import FlopCounter
from mfuse.meter.hidden_hook import HiddenHook
from mfuse.meter.publisher import Publisher

__all__ = ["Meter"]

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8",
    torch.float8_e5m2: "fp8",
}


class _Work(NamedTuple):
    tokens: float | Tensor  # a tensor is on its way from the GPU, and has arrived when the step has ended there
    flops_per_token: float | None
    peak_flops: float | None


class Meter:
    """Measures tokens/s, step time and MFU, without ever waiting for the GPU. `mfuse top` and `export` show them too.

        meter = mfuse.Meter(model)
        for batch in batches:
            ...  # forward, backward and the optimizer
            log(meter.step(batch["input_ids"]))

    `model` is the module that the loop calls. `flops_per_token` (forward and backward) replaces the count of its
    FLOPs, and `peak_tflops` one GPU's dense peak.
    """

    def __init__(
        self, model: nn.Module, *, flops_per_token: float | None = None, peak_tflops: float | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._given_flops = _positive("flops_per_token", flops_per_token)
        self._given_peak = _positive("peak_tflops", peak_tflops)
        self._model = model
        self._gpus = wrappers.gpus_of(model)
        self._clock: Clock[_Work] = Clock(self._gpus)
        self._watcher = calls.Watcher(self._clock)
        self._counter = FlopCounter(model)
        self._publisher = Publisher()
        self._flops_per_token = self._given_flops
        self._dtype: torch.dtype | None = None
        self._steps = 0
        self._warned: set[str] = set()
        self._latest: dict[str, float | None] = dict.fromkeys(("tokens_per_s", "step_s", "mfu"))
        hook = HiddenHook(model, self._watcher)
        self._release = weakref.finalize(self, _release, hook, self._publisher)

    @property
    def flops_per_token(self) -> float | None:
        """Of the latest step, forward and backward. None before the first."""
        return self._flops_per_token

    @property
    def peak_dtype(self) -> str | None:
        """Whose peak the MFU is a share of: "bf16", "tf32", ... None before the first step, or with `peak_tflops`.

        It is that of the model as written, so `fuse(precision="fp8")` raises the MFU as much as the speed.
        """
        if self._given_peak is not None or self._dtype is None:
            return None
        dtype = _DTYPE_NAMES.get(self._dtype, str(self._dtype))
        return "tf32" if dtype == "fp32" and torch.backends.cuda.matmul.fp32_precision == "tf32" else dtype

    def step(self, tokens: int | Tensor) -> dict[str, float | None]:
        """Ends a step in which this process trained on `tokens`: their number, or the tensor that holds them.

        Returns `tokens_per_s`, `step_s` and `mfu` of the latest step that the GPU has finished, which is an earlier one
        while the host runs ahead. What is not known, or not yet, is None.
        """
        if not self._release.alive:
            raise ValueError("this Meter is closed")
        count = _token_count(tokens)
        seen = self._watcher.take()
        # The model may have been moved since, or keep its weights off the GPU.
        inputs_gpu = seen[0].device if seen and seen[0].device.type == "cuda" else None
        if not self._gpus and (inputs_gpu or not self._steps):
            self._gpus = self._clock.gpus = wrappers.gpus_of(self._model) or ([inputs_gpu] if inputs_gpu else [])
        self._steps += 1

        span = self._clock.stop(trained=bool(seen))
        if seen:
            traces = self._counter.traces
            self._count(seen)
            if self._counter.traces != traces:
                self._clock.restart()  # counting is no part of the next step
        elif self._dtype is None and self._steps > 1 and not (self._given_flops and self._given_peak):
            self._warn("it has seen no call of the model with gradients on; give it the module that the loop calls")
        self._clock.submit(span, _Work(count, self._flops_per_token, self._peak_flops()))

        if finished := self._clock.latest_finished():
            self._report(*finished)
        return dict(self._latest)

    def close(self) -> None:
        """Takes the Meter off the model and out of `mfuse top`, as deleting it or leaving Python also does."""
        self._release()

    def _count(self, seen: list[calls.Call]) -> None:
        if lack := _torch.probe.missing("meter"):
            self._dtype = seen[-1].autocast
            if self._given_flops is None:
                self._warn(f"it cannot count this model's FLOPs ({lack}); pass flops_per_token=")
            elif self._dtype is None and self._given_peak is None:
                self._warn(f"it cannot tell this model's dtype ({lack}); pass peak_tflops=")
            return
        if self._given_flops is not None:
            self._dtype = seen[-1].autocast or self._dtype or wrappers.compute_dtype(self._model)
            return
        self._flops_per_token, self._dtype = self._counter.count(seen)
        if self._flops_per_token is None:
            self._warn(f"it cannot count this model's FLOPs ({self._counter.problem}); pass flops_per_token=")

    def _peak_flops(self) -> float | None:
        if self._given_peak is not None:
            return self._given_peak * 1e12 * max(len(self._gpus), 1)
        if not self._gpus or (dtype := self.peak_dtype) is None:
            return None
        total = 0.0
        for gpu in self._gpus:
            name = torch.cuda.get_device_name(gpu)
            if (peak := roofline.peak_flops(name, dtype)) is None:
                self._warn(f"it does not know the {dtype} peak of {name}; pass peak_tflops=")
                return None
            total += peak
        return total

    def _report(self, seconds: float, work: _Work) -> None:
        tokens_per_s = float(work.tokens) / seconds
        mfu = roofline.mfu(tokens_per_s, work.flops_per_token, work.peak_flops)
        self._latest = {"tokens_per_s": tokens_per_s, "step_s": seconds, "mfu": mfu}
        self._publisher.publish(self._gpus, tokens_per_s, seconds, mfu)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"mfuse.Meter gives no MFU: {reason}", stacklevel=2)


def _release(hook: HiddenHook, publisher: Publisher) -> None:
    hook.remove()
    publisher.close()


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or value < 0:
        raise ValueError(f"{name} must be finite and not negative, but is {value}")
    return float(value)


def _positive(name: str, value: float | None) -> float | None:
    if value is not None and _number(name, value) == 0:
        raise ValueError(f"{name} must be above 0")
    return None if value is None else float(value)


def _token_count(tokens: int | Tensor) -> float | Tensor:
    if not isinstance(tokens, Tensor):
        return _number("tokens", tokens)
    if tokens.dim() > 0:
        return float(math.prod(calls.extent(tokens)))
    # A count, such as attention_mask.sum().
    return tokens.detach().to("cpu", non_blocking=True) if tokens.is_cuda else _number("tokens", tokens.item())
