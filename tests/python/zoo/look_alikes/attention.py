"""Look-alikes of causal attention."""

import math

import torch
from torch import nn

from .lineup import SIZE
from .scaled_gradient import HalveGradient

HEADS = 2


class Genuine(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(SIZE, 3 * HEADS * SIZE, bias=False)
        self.out = nn.Linear(HEADS * SIZE, SIZE)
        self.register_buffer("hidden", self.hide(torch.ones(SIZE, SIZE, dtype=torch.bool).triu(1)))

    def hide(self, future):
        return future

    def mask(self, scores):
        return scores.masked_fill(self.hidden, -math.inf)

    def normalise(self, scores):
        return scores.softmax(-1)

    def mix(self, scores, v):
        return self.normalise(self.mask(scores)) @ v

    def forward(self, x):
        q, k, v = self.qkv(3 * x).view(SIZE, SIZE, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
        mixed = self.mix(q @ k.transpose(-2, -1) / math.sqrt(SIZE), v)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SoftmaxOverQueries(Genuine):
    def normalise(self, scores):
        return scores.softmax(-2)


class ArbitraryMask(Genuine):
    def hide(self, future):
        return (torch.rand(SIZE, SIZE) < 0.5).fill_diagonal_(False)


class OneFutureKeyVisible(Genuine):
    def hide(self, future):
        future[5, 11] = False
        return future


class OnePastKeyHidden(Genuine):
    def hide(self, future):
        future[13, 6] = True
        return future


class MaskOffByOne(Genuine):
    def hide(self, future):
        return future.triu(2)


class AntiCausal(Genuine):
    def hide(self, future):
        return future.T.contiguous()


class WindowWithSink(Genuine):
    def hide(self, future):
        too_old = torch.ones_like(future).tril(-4)
        too_old[:, 0] = False
        return future | too_old


class LastRowHasAPrefix(Genuine):
    def hide(self, future):
        per_row = future.repeat(SIZE, 1, 1, 1)
        per_row[-1, :, :, :4] = False
        return per_row


class MildFill(Genuine):
    def mask(self, scores):
        return scores.masked_fill(self.hidden, -5.0)


class MildAdditiveMask(Genuine):
    def mask(self, scores):
        return scores - 6.0 * self.hidden


class ScoresBelowTheFill(Genuine):
    """-1e4 hides a key only while the real scores stay above it."""

    def hide(self, future):
        # With a masked key in every row, the coarsely rounded real scores never reach the output.
        return future.fill_diagonal_(True)

    def mask(self, scores):
        return (scores - 2e4).masked_fill(self.hidden, -1e4)


class FullyMaskedRowIsUniform(Genuine):
    def hide(self, future):
        return future.fill_diagonal_(True)

    def mask(self, scores):
        return scores.masked_fill(self.hidden, torch.finfo(scores.dtype).min)


class FullyMaskedRowIsZeroed(Genuine):
    def hide(self, future):
        return future.fill_diagonal_(True)

    def normalise(self, scores):
        return scores.softmax(-1).nan_to_num()


class LearnedBias(Genuine):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(HEADS, SIZE, SIZE))

    def mask(self, scores):
        return super().mask(scores + self.bias)


class LearnedTemperature(Genuine):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(1))

    def mask(self, scores):
        return super().mask(scores * self.temperature)


class ClampedScores(Genuine):
    """The clamp is inactive on small inputs."""

    def mask(self, scores):
        return super().mask(scores.clamp(max=5.0))


class MaskAfterSoftmax(Genuine):
    def mix(self, scores, v):
        return scores.softmax(-1).masked_fill(self.hidden, 0.0) @ v


class TransposedProbabilities(Genuine):
    def normalise(self, scores):
        return scores.softmax(-1).transpose(-2, -1)


class DetachedProbabilities(Genuine):
    def normalise(self, scores):
        return scores.softmax(-1).detach()


class HalvedScoreGradient(Genuine):
    def mask(self, scores):
        return super().mask(HalveGradient.apply(scores))


class ProbabilitiesUsedElsewhere(Genuine):
    def mix(self, scores, v):
        probabilities = self.normalise(self.mask(scores))
        return probabilities @ v + probabilities.square()


class ScoresUsedElsewhere(Genuine):
    def mix(self, scores, v):
        return super().mix(scores, v) + 0.1 * scores


class ScoresEditedThroughAView(Genuine):
    def mask(self, scores):
        scores[..., 0].add_(1.0)
        return super().mask(scores)


class ValuesEditedBeforeTheProduct(Genuine):
    def mix(self, scores, v):
        v = v.clone()
        probabilities = self.normalise(self.mask(scores))
        v[:, 0] *= 2
        return probabilities @ v
