"""A zoo entry: how to build a model, how to run it, and what the pass must find in it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .batch import LAYERS

# A bias, a padding mask or a soft cap may rule out flash attention; the softmax must then be fused alone.
ATTENTION_OR_SOFTMAX = ("attention", "softmax")


@dataclass(frozen=True)
class Expectation:
    """One of `kinds` is fused in the module at the dotted path `scope`, or in a module inside it."""

    kinds: tuple[str, ...]
    scope: str


def expect(kinds, *scopes):
    """One expectation per scope, and per layer where the scope holds `{}`."""
    kinds = (kinds,) if isinstance(kinds, str) else kinds
    paths = dict.fromkeys(scope.format(layer) for scope in scopes for layer in range(LAYERS))
    return [Expectation(kinds, path) for path in paths]


def build_randomised(make, device, **options):
    """Default initialisation hides mistakes: unit norm weights, zero biases and almost uniform attention."""
    torch.manual_seed(0)
    model = make(**options)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.1)
    return model.to(device).train()


def call_with_labels(model, batch):
    return model(batch.tokens, batch.labels)


@dataclass(frozen=True)
class Specimen:
    make: Callable  # (**options) -> module; dropout is off unless an option turns it on
    expected: list[Expectation]
    step: Callable = call_with_labels  # (model, batch) -> {"loss": ..., and any other output}

    def build(self, device="cpu", **options):
        """Every call gives the same weights."""
        return build_randomised(self.make, device, **options)
