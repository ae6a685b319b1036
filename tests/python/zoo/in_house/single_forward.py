"""Everything in one `forward` over raw parameters, so there is no module to go by."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ..batch import LAYERS, MAX_SEQ, VOCAB, WIDTH
from ..specimen import Specimen, expect

HEADS = 2
HEAD_DIM = WIDTH // HEADS


def per_layer(*shape, fill=0.0):
    return nn.ParameterList(torch.full(shape, fill) for _ in range(LAYERS))


class SingleForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.zeros(VOCAB, WIDTH))
        self.places = nn.Parameter(torch.zeros(MAX_SEQ, WIDTH))
        self.gain, self.shift = per_layer(WIDTH, fill=1.0), per_layer(WIDTH)
        self.w_qkv = per_layer(3, HEADS, WIDTH, HEAD_DIM)
        self.w_out = per_layer(HEADS, HEAD_DIM, WIDTH)
        self.w_up, self.b_up = per_layer(WIDTH, 100), per_layer(100)
        self.w_down = per_layer(100, WIDTH)

    def forward(self, tokens, targets):
        seq = tokens.shape[1]
        x = F.embedding(tokens, self.words) + self.places[:seq]
        allowed = torch.tril(torch.ones(seq, seq, device=x.device)).bool()
        for i in range(LAYERS):
            normed = F.layer_norm(x, x.shape[-1:], self.gain[i], self.shift[i], 1e-3)
            q, k, v = torch.einsum("btw,chwd->cbthd", normed, self.w_qkv[i])
            scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_DIM**0.5
            weights = torch.softmax(torch.where(allowed, scores, -1e9), -1)
            x = x + torch.einsum("bqhd,hdw->bqw", torch.einsum("bhqk,bkhd->bqhd", weights, v), self.w_out[i])
            wide = torch.matmul(F.layer_norm(x, (WIDTH,)), self.w_up[i]) + self.b_up[i]
            x = x + (0.5 * wide * (1 + torch.erf(wide / math.sqrt(2)))) @ self.w_down[i]
        log_probabilities = (F.layer_norm(x, (WIDTH,)) @ self.words.T).log_softmax(-1)
        return -log_probabilities.gather(-1, targets.unsqueeze(-1)).squeeze(-1).mean()


def step(model, batch):
    return {"loss": model(batch.tokens, batch.labels.clamp(min=0))}


SPECIMEN = Specimen(
    SingleForward, expect("attention", "") + expect("norm", "") + expect("mlp", "") + expect("loss", ""), step
)
