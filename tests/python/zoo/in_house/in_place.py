"""Written to save memory: in-place ops wherever autograd allows them, and RoPE by assignment into slices."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import IGNORED, LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 4
HEAD_DIM = WIDTH // HEADS


class WeightlessNorm(nn.Module):
    def forward(self, x):
        return x / torch.sqrt(torch.mean(x**2, dim=-1, keepdim=True) + 1e-4)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(MAX_SEQ)[:, None] * 100 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        cos, sin = self.cos[: x.size(1)], self.sin[: x.size(1)]
        even, odd = x[..., 0::2], x[..., 1::2]
        rotated = torch.empty_like(x)
        rotated[..., 0::2] = even * cos - odd * sin
        rotated[..., 1::2] = even * sin + odd * cos
        return rotated


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.rotary = Rotary()
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, seq, _ = x.shape
        heads_in_batch = self.qkv(x).view(rows, seq, 3, HEADS, HEAD_DIM).permute(2, 0, 3, 1, 4).flatten(1, 2)
        scores = torch.bmm(self.rotary(heads_in_batch[0]), self.rotary(heads_in_batch[1]).transpose(1, 2))
        scores *= HEAD_DIM**-0.5
        scores.masked_fill_(x.new_ones(seq, seq, dtype=torch.bool).triu_(1), -1e4)
        mixed = F.dropout(scores.softmax(2), self.dropout, self.training).bmm(heads_in_batch[2])
        return self.out(mixed.view(rows, HEADS, seq, HEAD_DIM).transpose(1, 2).reshape(rows, seq, WIDTH))


class SwiGlu(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 72), nn.Linear(WIDTH, 72), nn.Linear(72, WIDTH)
        self.activation = nn.SiLU(inplace=True)

    def forward(self, x):
        hidden = self.activation(self.gate(x))
        hidden *= self.up(x)
        return self.down(hidden)


class Residual(nn.Module):
    def __init__(self, branch, dropout):
        super().__init__()
        self.body = nn.Sequential(WeightlessNorm(), branch, nn.Dropout(dropout, inplace=True))

    def forward(self, x):
        out = self.body(x)
        out += x
        return out


class InPlace(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.Sequential()
        for _ in range(LAYERS):
            self.layers.append(nn.Sequential(Residual(Attention(dropout), dropout), Residual(SwiGlu(), dropout)))
        self.norm = WeightlessNorm()
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, labels):
        logits = self.head(self.norm(self.layers(self.embedding(tokens))).view(-1, WIDTH))
        loss = F.cross_entropy(logits, labels.view(-1), reduction="sum")
        loss /= (labels != IGNORED).sum()
        return {"loss": loss}


SPECIMEN = Specimen(
    InPlace,
    expect("attention", "layers.{}.0")
    + expect("rope", "layers.{}.0")
    + expect("norm", "layers.{}.0", "layers.{}.1", "norm")
    + expect("mlp", "layers.{}.1")
    + expect("loss", ""),
)
