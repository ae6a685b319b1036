"""Look-alikes of LayerNorm written by hand."""

import torch
import torch.nn.functional as F
from torch import nn

from .lineup import SIZE

EPSILON = 1e-2


class Genuine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(SIZE))
        self.bias = nn.Parameter(torch.zeros(SIZE))

    def centre(self, x):
        return x - x.mean(-1, keepdim=True)

    def variance(self, centred):
        return centred.pow(2).mean(-1, keepdim=True)

    def normalise(self, x):
        centred = self.centre(x)
        return centred * torch.rsqrt(self.variance(centred) + EPSILON)

    def forward(self, x):
        return self.normalise(x) * self.weight + self.bias


class DetachedMean(Genuine):
    def centre(self, x):
        return x - x.mean(-1, keepdim=True).detach()


class DetachedVariance(Genuine):
    def variance(self, centred):
        return super().variance(centred).detach()


class VarianceUnderNoGrad(Genuine):
    def variance(self, centred):
        with torch.no_grad():
            return super().variance(centred)


class OverTheSequence(Genuine):
    def centre(self, x):
        return x - x.mean(1, keepdim=True)

    def variance(self, centred):
        return centred.pow(2).mean(1, keepdim=True)


class OverTwoAxes(Genuine):
    def normalise(self, x):
        return F.layer_norm(x, (SIZE, SIZE), eps=EPSILON)


class VarianceWithoutKeepdim(Genuine):
    def variance(self, centred):
        return centred.pow(2).mean(-1)


class UnbiasedVariance(Genuine):
    def variance(self, centred):
        return centred.var(-1, keepdim=True)


class SumOfSquares(Genuine):
    def variance(self, centred):
        return centred.pow(2).sum(-1, keepdim=True)


class EpsilonOutsideTheRoot(Genuine):
    def normalise(self, x):
        centred = self.centre(x)
        return centred / (self.variance(centred).sqrt() + EPSILON)


class VarianceWithoutCentring(Genuine):
    def normalise(self, x):
        return self.centre(x) * torch.rsqrt(self.variance(x) + EPSILON)


class CentredOnlyInTheVariance(Genuine):
    def normalise(self, x):
        return x * torch.rsqrt(x.var(-1, unbiased=False, keepdim=True) + EPSILON)


class WeightAlongTheSequence(Genuine):
    def forward(self, x):
        return self.normalise(x) * self.weight[:, None] + self.bias


class WeightPerRow(Genuine):
    def forward(self, x):
        return self.normalise(x) * (self.weight + x[:, :1]) + self.bias


class BiasBeforeWeight(Genuine):
    def forward(self, x):
        return (self.normalise(x) + self.bias) * self.weight


class NormalisedUsedElsewhere(Genuine):
    def forward(self, x):
        normalised = self.normalise(x)
        return normalised * self.weight + self.bias + normalised.sin()


class ScaledResidual(Genuine):
    def forward(self, x):
        return super().forward(torch.add(x, x.sin(), alpha=0.5))


class BroadcastResidual(Genuine):
    def forward(self, x):
        return super().forward(x + x[:1].sin())
