"""A small decoder that runs whole, on a share of its heads, or as a pipeline stage."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, HIDDEN, LAYERS = 101, 32, 4, 48, 2


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight.float())).to(x.dtype)


def _rotated(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Attention(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, HEADS * head_size, bias=False) for _ in range(3))
        self.out, self.head_size = nn.Linear(HEADS * head_size, WIDTH, bias=False), head_size

    def forward(self, x, cos, sin, hidden):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        scores = _rotated(q, cos, sin) @ _rotated(k, cos, sin).transpose(-1, -2) / self.head_size**0.5
        mixed = scores.masked_fill(hidden, -1e9).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = RmsNorm(), Attention(head_size), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x, cos, sin, hidden):
        x = x + self.attention(self.norm1(x), cos, sin, hidden)
        return x + self.mlp(self.norm2(x))


def token_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class Decoder(nn.Module):
    def __init__(self, tied=False, head_size=8):
        super().__init__()
        self.tokens, self.head_size = nn.Embedding(VOCAB, WIDTH), head_size
        self.blocks = nn.ModuleDict({str(index): Block(head_size) for index in range(LAYERS)})
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.head.weight = self.tokens.weight
        for weight in self.parameters():
            nn.init.normal_(weight, mean=float(weight.dim() == 1) / 2, std=0.15)

    def forward(self, inputs, labels=None, is_padding=None):
        x = inputs if self.tokens is None else self.tokens(inputs)
        positions = torch.arange(inputs.shape[1], device=inputs.device)
        angles = (positions[:, None] * 0.3 ** torch.arange(self.head_size // 2, device=inputs.device)).repeat(1, 2)
        hidden = (positions[:, None] < positions).expand(len(inputs), 1, -1, -1).contiguous()
        if is_padding is not None:
            hidden = hidden | is_padding[:, None, None]
        for block in self.blocks.values():
            x = block(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype), hidden)
        if self.head is None:
            return x
        logits = self.head(self.norm(x))
        return logits if labels is None else {"loss": token_loss(logits, labels), "logits": logits}


def decoder(device, **options):
    torch.manual_seed(0)
    with torch.device(device):
        return Decoder(**options)
