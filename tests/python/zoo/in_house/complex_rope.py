"""RoPE as a complex product, grouped keys by `expand`, a mask passed in, and the loss left to the training loop."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import Specimen, expect

KV_HEADS = 2
GROUP = 2
HEAD_DIM = 16


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(dim=-1, keepdim=True) + 1e-3).rsqrt()).type_as(x) * self.weight


def rotate(x, phases):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * phases[None, :, None, :]).flatten(3).type_as(x)


def share_across_group(x):
    rows, seq = x.shape[:2]
    return x.unsqueeze(3).expand(-1, -1, -1, GROUP, -1).reshape(rows, seq, KV_HEADS * GROUP, HEAD_DIM)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(), RmsNorm()
        self.wq, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(WIDTH, KV_HEADS * HEAD_DIM, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, 96, bias=False) for _ in range(2))
        self.down = nn.Linear(96, WIDTH, bias=False)

    def attend(self, x, phases, mask):
        rows, seq, _ = x.shape
        q, k, v = (project(x).view(rows, seq, -1, HEAD_DIM) for project in (self.wq, self.wk, self.wv))
        q = rotate(q, phases).transpose(1, 2)
        k = share_across_group(rotate(k, phases)).transpose(1, 2)
        v = share_across_group(v).transpose(1, 2)
        scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(HEAD_DIM) + mask
        mixed = torch.matmul(F.softmax(scores.float(), dim=3).type_as(q), v)
        return self.wo(mixed.transpose(1, 2).reshape(rows, seq, -1))

    def forward(self, x, phases, mask):
        x = x + self.attend(self.attention_norm(x), phases, mask)
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class ComplexRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleDict({str(index): Layer() for index in range(LAYERS)})
        self.norm = RmsNorm()
        self.output = nn.Linear(WIDTH, VOCAB, bias=False)
        angles = torch.outer(torch.arange(MAX_SEQ), 100 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
        self.register_buffer("phases", torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        for layer in self.layers.values():
            x = layer(x, self.phases[: tokens.shape[1]], mask)
        return self.output(self.norm(x)).float()


def step(model, batch):
    seq = batch.tokens.shape[1]
    logits = model(batch.tokens, torch.full((seq, seq), -math.inf, device=batch.tokens.device).triu(1))
    return {"loss": F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten()), "logits": logits}


SPECIMEN = Specimen(
    ComplexRope,
    expect("attention", "layers.{}")
    + expect("rope", "layers.{}")
    + expect("norm", "layers.{}.attention_norm", "layers.{}.mlp_norm", "norm")
    + expect("mlp", "layers.{}"),
    step,
)
