"""What the callbacks share."""

import math

from torch import nn

from mfuse.meter import Meter, calls
from mfuse.meter.clock import Clock
from mfuse.meter.hidden_hook import HiddenHook


class StepMeter:
    """A `Meter` for a loop whose batches we do not see. It counts the tokens that the model is given, padding too."""

    def __init__(self, model: nn.Module, flops_per_token: float | None, peak_tflops: float | None) -> None:
        self._meter = Meter(model, flops_per_token=flops_per_token, peak_tflops=peak_tflops)
        self._calls = calls.Watcher(Clock([]))
        self._hook = HiddenHook(model, self._calls)

    def step(self) -> dict[str, float]:
        """The Meter's figures, without those that are not known: loggers take only numbers."""
        figures = self._meter.step(sum(math.prod(call.extents[0]) for call in self._calls.take()))
        return {name: value for name, value in figures.items() if value is not None}

    def close(self) -> None:
        self._hook.remove()
        self._meter.close()
