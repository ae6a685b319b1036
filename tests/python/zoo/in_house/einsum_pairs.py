"""No block class: a list of [attention, feed-forward] pairs. Multi-query einsum attention, GeGLU, transposed logits."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 4
HEAD_DIM = 32


class UnitNorm(nn.Module):
    """RMSNorm by way of the L2 norm."""

    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return F.normalize(x, dim=-1) * WIDTH**0.5 * self.gamma


class GeGlu(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, dim=-1)
        return value * F.gelu(gate)


def rotate(t, angles):
    first, second = t.unflatten(-1, (2, -1)).unbind(dim=-2)
    return t * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = HEAD_DIM**-0.5
        self.norm = UnitNorm()
        self.to_q = nn.Linear(WIDTH, HEADS * HEAD_DIM, bias=False)
        self.to_kv = nn.Linear(WIDTH, 2 * HEAD_DIM, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)

    def forward(self, x, angles):
        x = self.norm(x)
        q = self.to_q(x).unflatten(-1, (HEADS, HEAD_DIM)).permute(0, 2, 1, 3)
        k, v = self.to_kv(x).chunk(2, dim=-1)
        q, k = rotate(q, angles) * self.scale, rotate(k, angles)
        similarity = torch.einsum("b h i d, b j d -> b h i j", q, k)
        i, j = similarity.shape[-2:]
        future = torch.ones((i, j), dtype=torch.bool, device=x.device).triu(j - i + 1)
        similarity = similarity.masked_fill(future, -torch.finfo(similarity.dtype).max)
        similarity = similarity - similarity.amax(dim=-1, keepdim=True).detach()
        mixed = torch.einsum("b h i j, b j d -> b i h d", similarity.softmax(dim=-1), v)
        return self.to_out(mixed.flatten(2))


def feed_forward():
    return nn.Sequential(UnitNorm(), nn.Linear(WIDTH, 2 * 85), GeGlu(), nn.Linear(85, WIDTH))


class EinsumPairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(nn.ModuleList([Attention(), feed_forward()]) for _ in range(LAYERS))
        self.to_logits = nn.Sequential(UnitNorm(), nn.Linear(WIDTH, VOCAB, bias=False))
        self.register_buffer("frequencies", 100 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))

    def forward(self, tokens, labels):
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        angles = torch.cat((angles, angles), dim=-1)
        x = self.embedding(tokens)
        for attention, mlp in self.layers:
            x = attention(x, angles) + x
            x = mlp(x) + x
        return {"loss": F.cross_entropy(self.to_logits(x).transpose(1, 2), labels)}


SPECIMEN = Specimen(
    EinsumPairs,
    expect("attention", "layers.{}.0")
    + expect("rope", "layers.{}.0")
    + expect("norm", "layers.{}.0.norm", "layers.{}.1.0", "to_logits.0")
    + expect("mlp", "layers.{}.1")
    + expect("loss", ""),
)
