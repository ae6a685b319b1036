"""Already on SDPA, with functional norms, tables cached on first use, and a z-loss inside the model."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEAD_DIM = 16


def rms_norm(x):
    return F.rms_norm(x, (x.size(-1),), eps=1e-5)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.cos = self.sin = None

    def forward(self, x):
        if self.cos is None or self.cos.size(0) != x.size(1):
            frequencies = 100 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
            angles = torch.arange(x.size(1), device=x.device)[:, None, None] * frequencies
            self.cos, self.sin = angles.cos(), angles.sin()
        low, high = x[..., : HEAD_DIM // 2], x[..., HEAD_DIM // 2 :]
        # Clockwise, which is as good a rotation as the usual one.
        return torch.cat([low * self.cos + high * self.sin, low * (-self.sin) + high * self.cos], 3).type_as(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.kv = nn.Linear(WIDTH, WIDTH, bias=False)
        self.rotary = Rotary()

    def forward(self, x):
        q = self.q(x).unflatten(-1, (4, HEAD_DIM))
        k, v = self.kv(x).unflatten(-1, (4, HEAD_DIM)).chunk(2, dim=2)
        q, k, v = (t.transpose(1, 2) for t in (self.rotary(rms_norm(q)), self.rotary(rms_norm(k)), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).reshape_as(x))


class SwiGlu(nn.Module):
    """The gate and value columns alternate."""

    def __init__(self):
        super().__init__()
        self.packed = nn.Parameter(torch.zeros(2 * 96, WIDTH))
        self.down = nn.Parameter(torch.zeros(WIDTH, 96))

    def forward(self, x):
        packed = F.linear(x, self.packed.type_as(x))
        return F.linear(packed[..., 1::2] * F.silu(packed[..., ::2]), self.down.type_as(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), SwiGlu()
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-3)
        self.layer_scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x + 0.7 * self.attention(rms_norm(x))
        return x + self.layer_scale * self.mlp(self.mlp_norm(x))


class PackedSdpa(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.trunk = nn.ModuleDict({"words": nn.Embedding(VOCAB, WIDTH), "blocks": blocks})
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, labels):
        x = self.trunk.words(tokens)
        for block in self.trunk.blocks:
            x = block(x)
        logits = self.head(rms_norm(x)).float()
        z_loss = torch.logsumexp(logits, dim=-1).pow(2).mean()
        return {"loss": F.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)) + 0.05 * z_loss, "z_loss": z_loss}


# The z-loss needs all the logits, so the loss may be left alone.
SPECIMEN = Specimen(
    PackedSdpa,
    expect("rope", "trunk.blocks.{}.attention")
    + expect("norm", "trunk.blocks.{}.attention", "trunk.blocks.{}.mlp_norm")
    + expect("mlp", "trunk.blocks.{}.mlp"),
)
