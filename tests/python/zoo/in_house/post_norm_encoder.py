"""A post-norm masked language model on `nn.MultiheadAttention`, whose default call writes attention out."""

import math

import torch
from torch import nn

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import ATTENTION_OR_SOFTMAX, Specimen, expect

PAD = 0


class TanhGelu(nn.Module):
    def forward(self, x):
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return x * (0.5 * (inner.tanh() + 1))


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, dropout=dropout, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), TanhGelu(), nn.Dropout(dropout), nn.Linear(96, WIDTH))
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, eps=1e-2), nn.LayerNorm(WIDTH, eps=1e-12)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, is_padding):
        attended, _ = self.attention(x, x, x, key_padding_mask=is_padding)
        x = self.norm1(x + self.drop(attended))
        return self.norm2(self.drop(self.mlp(x)) + x)


class PostNormEncoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        self.places = nn.Parameter(torch.zeros(1, MAX_SEQ, WIDTH))
        self.input_norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head_bias = nn.Parameter(torch.zeros(VOCAB))
        self.criterion = nn.CrossEntropyLoss(ignore_index=PAD)

    def forward(self, tokens, is_padding, labels):
        x = self.input_norm(self.words(tokens) + self.places[:, : tokens.size(1)])
        for layer in self.layers:
            x = layer(x, is_padding)
        logits = self.head(x) + self.head_bias
        return {"loss": self.criterion(logits.permute(0, 2, 1), labels), "logits": logits, "hidden": x}


def step(model, batch):
    return model(batch.tokens, ~batch.is_real, batch.labels.clamp(min=PAD))


SPECIMEN = Specimen(
    PostNormEncoder,
    expect(ATTENTION_OR_SOFTMAX, "layers.{}.attention")
    + expect("norm", "layers.{}.norm1", "layers.{}.norm2", "input_norm")
    + expect("mlp", "layers.{}.mlp")
    + expect("loss", ""),
    step,
)
