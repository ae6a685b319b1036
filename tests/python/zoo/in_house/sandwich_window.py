"""`1 + w` norms around each branch and on each head; windowed and global layers of one class; soft-capped logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 4
KV_HEADS = 2
HEAD_DIM = 16
LOGIT_CAP = 2.5


class Output(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


class OffsetRmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        wide = x.to(torch.float32)
        inverse_rms = (torch.sum(wide * wide, dim=-1, keepdim=True) / wide.shape[-1] + 1e-3) ** -0.5
        return ((self.offset + 1) * (inverse_rms * wide)).to(x.dtype)


def rotate_halves(x, cos, sin):
    low, high = torch.chunk(x, 2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window = window
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.q_norm, self.k_norm = OffsetRmsNorm(HEAD_DIM), OffsetRmsNorm(HEAD_DIM)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        steps = torch.arange(x.shape[1], device=x.device)
        angles = steps[:, None] / 100 ** torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
        cos, sin = torch.cos(angles), torch.sin(angles)
        q, k, v = self.qkv(x).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        q = rotate_halves(self.q_norm(q), cos, sin)
        k = rotate_halves(self.k_norm(k), cos, sin).repeat_interleave(HEADS // KV_HEADS, dim=1)
        v = torch.repeat_interleave(v, HEADS // KV_HEADS, dim=1)
        distance = steps[:, None] - steps[None, :]
        bias = torch.where((distance >= 0) & (distance < self.window), 0.0, -1e30)
        weights = F.softmax(bias + 0.2 * (q @ k.mT), dim=-1)
        return self.out((weights @ v).swapaxes(1, 2).flatten(-2))


class Block(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.norms = nn.ModuleList(OffsetRmsNorm(WIDTH) for _ in range(4))
        self.attention = Attention(window)
        self.gate_up = nn.Linear(WIDTH, 2 * 96, bias=False)
        self.down = nn.Linear(96, WIDTH, bias=False)

    def forward(self, x):
        x = x + self.norms[1](self.attention(self.norms[0](x)))
        packed = self.gate_up(self.norms[2](x))
        return x + self.norms[3](self.down(F.gelu(packed[..., :96], approximate="tanh") * packed[..., 96:]))


class SandwichWindow(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(window=5), Block(window=4096))
        self.norm = OffsetRmsNorm(WIDTH)

    def forward(self, tokens, labels):
        x = self.norm(self.blocks(self.embedding(tokens) * WIDTH**0.5))
        logits = LOGIT_CAP * torch.tanh(torch.matmul(x, self.embedding.weight.t()) / LOGIT_CAP)
        return Output(F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1)), logits)


def step_with_z_loss(model, batch):
    output = model(batch.tokens, batch.labels)
    return {"loss": output.loss + 0.05 * output.logits.float().logsumexp(-1).square().mean(), "logits": output.logits}


SPECIMEN = Specimen(
    SandwichWindow,
    expect("attention", "blocks.{}.attention")
    + expect("rope", "blocks.{}.attention")
    + expect("norm", "blocks.{}.norms.0", "blocks.{}.norms.1", "blocks.{}.norms.2", "blocks.{}.norms.3", "norm")
    + expect("norm", "blocks.{}.attention.q_norm", "blocks.{}.attention.k_norm")
    + expect("mlp", "blocks.{}")
    + expect("loss", ""),
    step_with_z_loss,
)
