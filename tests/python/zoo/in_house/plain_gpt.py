"""The most ordinary GPT, with a module for every step so that hooks can watch each. The API tests use it."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 4
HEAD_DIM = WIDTH // HEADS


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.softmax = nn.Softmax(dim=-1)
        self.drop = nn.Dropout(dropout)
        self.register_buffer("visible", torch.ones(1, 1, MAX_SEQ, MAX_SEQ).tril())

    def probabilities(self, scores):
        return self.softmax(scores)

    def forward(self, x):
        rows, seq, _ = x.size()
        q = self.query(x).view(rows, seq, HEADS, HEAD_DIM).transpose(1, 2)
        k = self.key(x).view(rows, seq, HEADS, HEAD_DIM).transpose(1, 2)
        v = self.value(x).view(rows, seq, HEADS, HEAD_DIM).transpose(1, 2)
        scores = (q @ k.transpose(-2, -1)) * HEAD_DIM**-0.5
        scores = scores.masked_fill(self.visible[:, :, :seq, :seq] == 0, float("-inf"))
        mixed = self.drop(self.probabilities(scores)) @ v
        return self.out(mixed.transpose(1, 2).contiguous().view(rows, seq, WIDTH))


class Block(nn.Module):
    def __init__(self, dropout, attention_class):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attention = attention_class(dropout)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.mlp(self.norm2(x)))


class PlainGpt(nn.Module):
    def __init__(self, dropout=0.0, attention_class=Attention):
        super().__init__()
        self.checkpoint_options = None
        self.tokens = nn.Embedding(VOCAB, WIDTH)
        self.positions = nn.Embedding(MAX_SEQ, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout, attention_class) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens, labels=None):
        x = self.tokens(tokens) + self.positions.weight[: tokens.size(1)]
        for block in self.blocks:
            x = block(x) if self.checkpoint_options is None else checkpoint(block, x, **self.checkpoint_options)
        logits = self.head(self.norm(x))
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)), "logits": logits}


SPECIMEN = Specimen(
    PlainGpt,
    expect("attention", "blocks.{}.attention")
    + expect("norm", "blocks.{}.norm1", "blocks.{}.norm2", "norm")
    + expect("mlp", "blocks.{}.mlp")
    + expect("loss", ""),
)
