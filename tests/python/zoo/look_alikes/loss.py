"""Look-alikes of an output head followed by cross-entropy."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import IGNORED
from .lineup import SIZE
from .scaled_gradient import HalveGradient


class Genuine(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(SIZE, SIZE, bias=False)
        self.register_buffer("labels", torch.randint(SIZE, (SIZE, SIZE)))

    def logits(self, x):
        return self.head(x)

    def criterion(self, logits, labels):
        return F.cross_entropy(logits, labels)

    def forward(self, x):
        return self.criterion(self.logits(3 * x).flatten(0, 1), self.labels.flatten())


class HalvedLogitGradient(Genuine):
    def logits(self, x):
        return HalveGradient.apply(self.head(x))


class GradientHookOnLogits(Genuine):
    def logits(self, x):
        logits = self.head(x)
        logits.register_hook(lambda gradient: 0.5 * gradient)
        return logits


class DetachedHead(Genuine):
    def logits(self, x):
        return F.linear(x, self.head.weight.detach())


class Temperature(Genuine):
    def logits(self, x):
        return self.head(x) / 0.7


class MismatchedSoftCap(Genuine):
    def logits(self, x):
        return 3.0 * torch.tanh(self.head(x) / 2.0)


class LogitEditedInPlace(Genuine):
    def logits(self, x):
        logits = self.head(x)
        logits[..., -1] -= 2.0
        return logits


class TruncatedVocabulary(Genuine):
    def criterion(self, logits, labels):
        return F.cross_entropy(logits[:, :13], labels % 13)


class ClassesAlongTheSequence(Genuine):
    def forward(self, x):
        return F.cross_entropy(self.head(3 * x), self.labels)


class RowsAndStepsSwapped(Genuine):
    def logits(self, x):
        return self.head(x).transpose(0, 1)


class ClassWeights(Genuine):
    def criterion(self, logits, labels):
        return F.cross_entropy(logits, labels, weight=torch.linspace(0.5, 2.0, SIZE, device=logits.device))


class SoftLabels(Genuine):
    def criterion(self, logits, labels):
        return F.cross_entropy(logits, 0.7 * F.one_hot(labels, SIZE) + 0.3 * F.one_hot(SIZE - 1 - labels, SIZE))


class MeanCountsIgnoredLabels(Genuine):
    def criterion(self, logits, labels):
        return F.cross_entropy(logits, labels.masked_fill(labels < 4, IGNORED), reduction="none").mean()


class NllOfProbabilities(Genuine):
    def criterion(self, logits, labels):
        return F.nll_loss(logits.softmax(-1), labels)


class LogSoftmaxOverTokens(Genuine):
    def criterion(self, logits, labels):
        return F.nll_loss(logits.log_softmax(0), labels)


class EntropyBonus(Genuine):
    def criterion(self, logits, labels):
        log_probabilities = logits.log_softmax(-1)
        return F.nll_loss(log_probabilities, labels) + (log_probabilities.exp() * log_probabilities).mean()


class TwoSetsOfLabels(Genuine):
    def criterion(self, logits, labels):
        return 0.6 * F.cross_entropy(logits, labels) + 0.4 * F.cross_entropy(logits, labels.flip(0))
