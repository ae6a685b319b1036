"""[seq, batch, width] activations, ALiBi through `baddbmm`, padding, GELU by formula, a shifted and smoothed loss."""

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, VOCAB, WIDTH
from ..specimen import ATTENTION_OR_SOFTMAX, Specimen, expect

HEADS = 4
HEAD_DIM = WIDTH // HEADS


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.gain * ((x - mean) / torch.sqrt(variance + 1e-4)) + self.shift


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, alibi, hidden):
        seq, rows, _ = x.shape
        q, k, v = self.qkv(x).view(seq, rows * HEADS, 3, HEAD_DIM).unbind(2)
        scores = torch.baddbmm(alibi, q.transpose(0, 1), k.permute(1, 2, 0), beta=1.0, alpha=HEAD_DIM**-0.5)
        scores = torch.masked_fill(scores.view(rows, HEADS, seq, seq), hidden, torch.finfo(scores.dtype).min)
        probabilities = F.softmax(scores, dim=-1, dtype=torch.float32).to(v.dtype)
        context = torch.bmm(probabilities.view(rows * HEADS, seq, seq), v.transpose(0, 1))
        return self.dense(context.transpose(0, 1).reshape(seq, rows, WIDTH))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.widen = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.bias = nn.Parameter(torch.zeros(2 * WIDTH))
        self.narrow = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        y = self.bias + self.widen(x)
        return self.narrow(y * 0.5 * (1.0 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))))


class Layer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.input_norm, self.middle_norm = LayerNorm(), LayerNorm()
        self.attention = Attention()
        self.mlp = Mlp()

    def forward(self, x, alibi, hidden):
        x = torch.add(x, F.dropout(self.attention(self.input_norm(x), alibi, hidden), self.dropout, self.training))
        return torch.add(x, F.dropout(self.mlp(self.middle_norm(x)), p=self.dropout, training=self.training))


class AlibiSequenceFirst(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(LAYERS))
        self.final_norm = LayerNorm()
        self.register_buffer("slopes", 0.5 ** torch.arange(2.0, 2 + HEADS))

    def forward(self, tokens, is_real, labels):
        rows, seq = tokens.shape
        steps = torch.arange(seq, device=tokens.device)
        alibi = (self.slopes[:, None, None] * steps).repeat(rows, 1, 1)
        hidden = (steps[None, :] > steps[:, None]) | ~is_real[:, None, None, :]
        x = self.words(tokens).transpose(0, 1).contiguous()
        for layer in self.layers:
            x = layer(x, alibi, hidden)
        logits = F.linear(self.final_norm(x), self.words.weight).transpose(0, 1)
        loss = F.cross_entropy(logits[:, :-1].reshape(-1, VOCAB), labels[:, 1:].reshape(-1), label_smoothing=0.1)
        return loss, logits


def step(model, batch):
    loss, logits = model(batch.tokens, batch.is_real, batch.labels)
    return {"loss": loss, "logits": logits}


SPECIMEN = Specimen(
    AlibiSequenceFirst,
    expect(ATTENTION_OR_SOFTMAX, "layers.{}.attention")
    + expect("norm", "layers.{}.input_norm", "layers.{}.middle_norm", "final_norm")
    + expect("mlp", "layers.{}.mlp")
    + expect("loss", ""),
    step,
)
