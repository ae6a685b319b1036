"""A translator: sublayers passed as lambdas, cross-attention between unequal lengths, a loss weighted per token."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import ATTENTION_OR_SOFTMAX, Specimen, expect

HEADS = 4
HEAD_DIM = WIDTH // HEADS


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        variance = torch.var(x, dim=-1, unbiased=False, keepdim=True)
        return (x - torch.mean(x, dim=-1, keepdim=True)) * torch.rsqrt(variance + 1e-4) * self.scale + self.shift


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.merge = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context, mask):
        q, k, v = [
            project(source).view(x.size(0), -1, HEADS, HEAD_DIM).transpose(1, 2)
            for project, source in zip(self.projections, (x, context, context), strict=True)
        ]
        # Half of the scale on each side keeps fp16 products small.
        scores = torch.matmul(q / HEAD_DIM**0.25, (k / HEAD_DIM**0.25).transpose(-1, -2))
        weights = scores.masked_fill(mask.unsqueeze(1) == 0, -1e9).softmax(dim=-1)
        return self.merge(torch.matmul(weights, v).transpose(1, 2).contiguous().view_as(x))


class Sublayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = LayerNorm()

    def forward(self, x, branch):
        return x + branch(self.norm(x))


class Layer(nn.Module):
    def __init__(self, reads_memory):
        super().__init__()
        self.self_attention = Attention()
        self.cross_attention = Attention() if reads_memory else None
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU("tanh"), nn.Linear(96, WIDTH))
        self.sublayers = nn.ModuleList(Sublayer() for _ in range(3 if reads_memory else 2))

    def forward(self, x, mask, memory=None, memory_mask=None):
        x = self.sublayers[0](x, lambda y: self.self_attention(y, y, mask))
        if memory is not None:
            x = self.sublayers[1](x, lambda y: self.cross_attention(y, memory, memory_mask))
        return self.sublayers[-1](x, self.mlp)


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.places = nn.Parameter(torch.zeros(MAX_SEQ, WIDTH))
        self.encoder = nn.ModuleList(Layer(reads_memory=False) for _ in range(LAYERS))
        self.decoder = nn.ModuleList(Layer(reads_memory=True) for _ in range(LAYERS))
        self.memory_norm, self.output_norm = LayerNorm(), LayerNorm()
        self.generator = nn.Linear(WIDTH, VOCAB)

    def embed(self, tokens):
        return self.words(tokens) * math.sqrt(WIDTH) + self.places[: tokens.size(1)]

    def forward(self, source, source_mask, target, labels, token_weights):
        memory = self.embed(source)
        for layer in self.encoder:
            memory = layer(memory, source_mask)
        memory = self.memory_norm(memory)
        x = self.embed(target)
        causal = torch.ones(1, target.size(1), target.size(1), dtype=torch.uint8, device=x.device).tril()
        for layer in self.decoder:
            x = layer(x, causal, memory, source_mask)
        logits = self.generator(self.output_norm(x))
        token_losses = F.cross_entropy(logits.flatten(end_dim=-2), labels.flatten(), reduction="none")
        loss = (token_losses * token_weights.flatten()).sum() / token_weights.sum()
        return {"loss": loss, "token_losses": token_losses}


def step(model, batch):
    target, labels = batch.tokens.flip(1)[:, 5:], batch.labels[:, 5:]
    return model(batch.tokens, batch.is_real[:, None, :].long(), target, labels, 1.0 + target % 3)


SPECIMEN = Specimen(
    EncoderDecoder,
    expect("attention", "decoder.{}.self_attention")
    + expect(ATTENTION_OR_SOFTMAX, "encoder.{}.self_attention", "decoder.{}.cross_attention")
    + expect("norm", "encoder.{}.sublayers.0", "encoder.{}.sublayers.1", "memory_norm", "output_norm")
    + expect("norm", "decoder.{}.sublayers.0", "decoder.{}.sublayers.1", "decoder.{}.sublayers.2")
    + expect("mlp", "encoder.{}.mlp", "decoder.{}.mlp")
    + expect("loss", ""),
    step,
)
