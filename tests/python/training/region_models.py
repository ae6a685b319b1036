"""Small models whose blocks have work that no pattern claims."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import mfuse

WIDTH = 32


class Block(nn.Module):
    """`middle(block, x)` runs between two linear layers."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.norm = middle, nn.LayerNorm(WIDTH)
        self.first, self.second, self.third = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.vector = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return x + self.third(self.middle(self, self.second(self.first(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, make_block, layers=2):
        super().__init__()
        self.blocks = nn.ModuleList(make_block() for _ in range(layers))
        self.run_block = lambda block, *inputs: block(*inputs)

    def forward(self, x, *others):
        for block in self.blocks:
            x = self.run_block(block, x, *others)
        return x


def snake(block, x):
    return x + (x * block.vector).sin().square() / (block.vector.abs() + 1)


class Modulated(nn.Module):
    """A near miss of adaptive LayerNorm with a gated residual: it shifts before it scales, and subtracts."""

    def __init__(self):
        super().__init__()
        self.condition, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, x):
        shift, scale, gate = self.condition(x[:, :1]).chunk(3, -1)
        return x - gate * self.down(F.gelu(self.up((F.layer_norm(x, (WIDTH,)) + shift) * (1 + scale))))


class Experts(nn.Module):
    """Sigmoid routing, tokens sorted by expert, and a write in place."""

    def __init__(self, count=4, top=2):
        super().__init__()
        self.top, self.router, self.mix = top, nn.Linear(WIDTH, count), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = (nn.Parameter(torch.randn(count, WIDTH, WIDTH).bfloat16() / 6) for _ in range(2))
        self.bias = nn.Parameter(torch.randn(count, WIDTH))

    def forward(self, x):
        rows = self.mix(x).flatten(0, 1)
        weights, chosen = (self.router(rows).sigmoid() * 1.7 + 0.1).topk(self.top)
        experts, order = chosen.flatten().sort()
        ends = (experts[:, None] <= torch.arange(len(self.up), device=x.device)).sum(0, dtype=torch.int32)
        hidden = F.grouped_mm(rows[order // self.top].bfloat16(), self.up.mT, offs=ends)
        hidden.add_(self.bias[experts])
        out = F.grouped_mm(F.silu(hidden), self.down.mT, offs=ends) * weights.flatten()[order, None]
        return x + torch.empty_like(out).index_copy_(0, order, out).view(-1, self.top, WIDTH).sum(1).view(x.shape)


def pair(make_block, device, **options):
    """The model, and a fused copy."""
    torch.manual_seed(0)
    model = Stack(make_block).to(device)
    return model, mfuse.fuse(copy.deepcopy(model), **options)


def tokens(device, length=12, dtype=torch.float32, seed=1):
    return torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def step(model, x, *others):
    """The result, and then all gradients."""
    model.zero_grad()
    torch.manual_seed(2)
    out = model(x := x.clone().requires_grad_(), *others)
    out.float().sin().sum().backward()
    return [out.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_close(actual, expected, tolerance=2e-5):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got is None) == (wanted is None), index
        if wanted is not None:
            assert (got - wanted).double().norm() <= tolerance * wanted.double().norm(), index


def compiled(model):
    return [record for record in mfuse.explain(model).fused if record.kind == "compiled"]
