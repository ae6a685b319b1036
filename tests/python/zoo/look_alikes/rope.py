"""Look-alikes of half-split RoPE."""

import torch
from torch import nn

from .lineup import SIZE

HALF = SIZE // 2


class Genuine(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(SIZE, SIZE)
        angles = (torch.arange(SIZE)[:, None] * 100 ** -(torch.arange(HALF) / HALF)).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def tables(self):
        return self.cos, self.sin

    def quarter_turn(self, x):
        return torch.cat((-x[..., HALF:], x[..., :HALF]), dim=-1)

    def rotate(self, x):
        cos, sin = self.tables()
        return x * cos + self.quarter_turn(x) * sin

    def forward(self, x):
        return self.rotate(self.project(x).unsqueeze(1)).squeeze(1)


class MissingSign(Genuine):
    def quarter_turn(self, x):
        return torch.cat((x[..., HALF:], x[..., :HALF]), dim=-1)


class SignOnTheOtherHalf(Genuine):
    def quarter_turn(self, x):
        return torch.cat((x[..., HALF:], -x[..., :HALF]), dim=-1)


class HalvesNotSwapped(Genuine):
    def quarter_turn(self, x):
        return torch.cat((-x[..., :HALF], x[..., HALF:]), dim=-1)


class UnequalHalves(Genuine):
    def quarter_turn(self, x):
        return torch.cat((-x[..., 6:], x[..., :6]), dim=-1)


class TurnedAlongTheSequence(Genuine):
    def quarter_turn(self, x):
        return torch.cat((-x[..., HALF:, :], x[..., :HALF, :]), dim=-2)


class InterleavedWithHalfSplitTables(Genuine):
    def quarter_turn(self, x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


class DetachedTurn(Genuine):
    def quarter_turn(self, x):
        return super().quarter_turn(x.detach())


class TablesDifferBetweenHalves(Genuine):
    def __init__(self):
        super().__init__()
        self.cos[:, HALF:] *= 0.9
        self.sin[:, HALF:] *= 1.1


class LearnedTables(Genuine):
    def __init__(self):
        super().__init__()
        self.angles = nn.Parameter(torch.zeros(SIZE, HALF))

    def tables(self):
        angles = torch.cat((self.angles, self.angles), dim=-1)
        return angles.cos(), angles.sin()


class PairsRegroupedIntoHalves(Genuine):
    def rotate(self, x):
        cos, sin = self.cos[:, :HALF], self.sin[:, :HALF]
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat((even * cos - odd * sin, even * sin + odd * cos), dim=-1)


class SecondHalfReadsTheUpdatedFirst(Genuine):
    def rotate(self, x):
        cos, sin = self.cos[:, :HALF], self.sin[:, :HALF]
        x = x.clone()
        low, high = x[..., :HALF], x[..., HALF:]
        x[..., :HALF] = low * cos - high * sin
        x[..., HALF:] = high * cos + low * sin
        return x
