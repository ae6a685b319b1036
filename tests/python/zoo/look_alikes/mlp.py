"""Look-alikes of bias + GELU and of the gated activations."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .lineup import SIZE
from .scaled_gradient import HalveGradient


def tanh_gate(x, cubic=0.044715, scale=0.7978845608028654):
    return 0.5 * (1 + torch.tanh(scale * (x + cubic * x.pow(3))))


class Genuine(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(SIZE, SIZE)
        self.down = nn.Linear(SIZE, SIZE)

    def activate(self, x):
        return x * tanh_gate(x)

    def forward(self, x):
        return self.down(self.activate(self.up(5 * x)))


class MistypedCubic(Genuine):
    def activate(self, x):
        return x * tanh_gate(x, cubic=0.04715)


class RoundedScale(Genuine):
    def activate(self, x):
        return x * tanh_gate(x, scale=0.8)


class ErfWithoutTheRoot(Genuine):
    def activate(self, x):
        return 0.5 * x * (1 + torch.erf(x / 2))


class ErfForm(Genuine):
    """The true GELU, which is within 5e-4 of the tanh form."""

    def activate(self, x):
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


class QuickGelu(Genuine):
    def activate(self, x):
        return x * torch.sigmoid(1.702 * x)


class ClippedGelu(Genuine):
    """The clip is inactive on small inputs."""

    def activate(self, x):
        return super().activate(x).clamp(-6.0, 6.0)


class DetachedGate(Genuine):
    def activate(self, x):
        return x * tanh_gate(x).detach()


class HalvedGradient(Genuine):
    def activate(self, x):
        return F.gelu(HalveGradient.apply(x), approximate="tanh")


class PreActivationUsedElsewhere(Genuine):
    def activate(self, x):
        return F.gelu(x, approximate="tanh") + 0.1 * x


class BiasAlongTheSequence(Genuine):
    def forward(self, x):
        return self.down(F.gelu(F.linear(5 * x, self.up.weight) + self.up.bias[:, None], approximate="tanh"))


class SigmoidGlu(Genuine):
    def activate(self, x):
        gate, value = x.chunk(2, dim=-1)
        return (torch.sigmoid(gate) * value).repeat(1, 1, 2)


class SwishOfTheWrongHalf(Genuine):
    def activate(self, x):
        gate, value = x.chunk(2, dim=-1)
        return (value * torch.sigmoid(gate) * value).repeat(1, 1, 2)


class SwiGluSplitAlongTheSequence(Genuine):
    def activate(self, x):
        gate, value = x.chunk(2, dim=1)
        return (F.silu(gate) * value).repeat(1, 2, 1)


class SwiGluWithOverlappingHalves(Genuine):
    def activate(self, x):
        return (F.silu(x[..., :8]) * x[..., 4:12]).repeat(1, 1, 2)


class SwiGluWithABroadcastGate(Genuine):
    def activate(self, x):
        return F.silu(x[..., :1]) * x


class GatedByItself(Genuine):
    def activate(self, x):
        return F.silu(x) * x
