"""Attention and MLP side by side from one projection. Interleaved RoPE on half of each head, at per-row positions."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 2
HEAD_DIM = 32
ROTATED = 16
HIDDEN = 80


def rotate_leading_pairs(x, cos, sin):
    turning, still = x[..., :ROTATED], x[..., ROTATED:]
    quarter_turn = torch.stack((-turning[..., 1::2], turning[..., ::2]), dim=-1).flatten(-2)
    return torch.cat([turning * cos + quarter_turn * sin, still], dim=-1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.project = nn.Linear(WIDTH, 3 * WIDTH + 2 * HIDDEN)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_out = nn.Linear(HIDDEN, WIDTH)
        self.register_buffer("causal", torch.ones(MAX_SEQ, MAX_SEQ, dtype=torch.bool).tril(), persistent=False)
        self.register_buffer("temperature", torch.tensor(HEAD_DIM**0.5), persistent=False)

    def forward(self, x, *, cos, sin):
        rows, seq, _ = x.shape
        q, k, v, gate, up = self.project(self.norm(x)).split([WIDTH, WIDTH, WIDTH, HIDDEN, HIDDEN], dim=-1)
        q = rotate_leading_pairs(q.view(rows, seq, HEADS, HEAD_DIM), cos, sin).permute(0, 2, 1, 3)
        k = rotate_leading_pairs(k.view(rows, seq, HEADS, HEAD_DIM), cos, sin).permute(0, 2, 3, 1)
        v = v.view(rows, seq, HEADS, HEAD_DIM).permute(0, 2, 1, 3)
        scores = q.matmul(k)
        lowest = torch.full([], torch.finfo(scores.dtype).min, dtype=scores.dtype, device=scores.device)
        # The scale comes after the mask.
        scores = torch.where(self.causal[:seq, :seq], scores, lowest) / self.temperature
        mixed = scores.softmax(-1).to(v.dtype).matmul(v).permute(0, 2, 1, 3).reshape(rows, seq, WIDTH)
        return self.attention_out(mixed) + self.mlp_out(gate * torch.sigmoid(gate) * up) + x


class ParallelBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.head = nn.Linear(WIDTH, VOCAB)
        angles = torch.arange(MAX_SEQ)[:, None] * 100 ** -(torch.arange(0, ROTATED, 2) / ROTATED)
        self.register_buffer("angles", angles.repeat_interleave(2, dim=-1), persistent=False)

    def forward(self, tokens, positions, labels):
        angles = self.angles[positions].unsqueeze(2)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cos=angles.cos(), sin=angles.sin())
        log_probabilities = F.log_softmax(self.head(self.norm(x)).float(), dim=-1)
        return {"loss": F.nll_loss(log_probabilities.view(-1, VOCAB), labels.view(-1))}


def step(model, batch):
    return model(batch.tokens, batch.positions, batch.labels)


SPECIMEN = Specimen(
    ParallelBlock,
    expect("attention", "blocks.{}")
    + expect("rope", "blocks.{}")
    + expect("norm", "blocks.{}.norm", "norm")
    + expect("mlp", "blocks.{}")
    + expect("loss", ""),
    step,
)
