"""A small model whose attention is one call of a library, and the same attention under a dense mask."""

import copy

import torch
from torch import nn

import mfuse
from zoo.bf16_rule import bf16_rule_violations

BATCH, LENGTH, WIDTH, HEADS, HEAD = 2, 40, 32, 2, 64


class Block(nn.Module):
    """`attend(block, q, k, v, *others)` takes and gives [batch, positions, heads, width]."""

    def __init__(self, attend, key_heads, head):
        super().__init__()
        self.attend, self.head, self.out = attend, head, nn.Linear(HEADS * head, WIDTH, bias=False)
        self.q, self.k, self.v = (nn.Linear(WIDTH, n * head, bias=False) for n in (HEADS, key_heads, key_heads))
        self.sinks = nn.Parameter(torch.randn(HEADS))

    def forward(self, x, *others):
        q, k, v = (layer(x).unflatten(-1, (-1, self.head)) for layer in (self.q, self.k, self.v))
        return x + self.out(self.attend(self, 4 * q, k, v, *others).flatten(2))


class Stack(nn.Module):
    def __init__(self, attend, key_heads=1, head=HEAD):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(attend, key_heads, head) for _ in range(2))
        self.run_block = lambda block, *inputs: block(*inputs)

    def forward(self, x, *others):
        for block in self.blocks:
            x = self.run_block(block, x, *others)
        return x


def fused_stack(attend, device, dtype=torch.bfloat16, **sizes):
    return mfuse.fuse(Stack(attend, **sizes).to(device, dtype))


def under_mask(q, k, v, visible, scale=None, cap=0.0, sinks=None):
    """`visible` broadcasts to [batch, heads, queries, keys]. A query that sees no key gives zeros."""
    q, k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2).transpose(1, 2) for each in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~visible, -1e30)
    if sinks is not None:
        scores = torch.cat((scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)), -1)
    return ((scores.softmax(-1)[..., : k.shape[2]] * visible) @ v).transpose(1, 2)


def step(model, *others, length=LENGTH):
    """The result and all gradients, by name."""
    weight, generator = next(model.parameters()), torch.Generator().manual_seed(1)
    x, out_grad = (torch.randn(BATCH, length, WIDTH, generator=generator).bfloat16().to(weight) for _ in range(2))
    model.zero_grad()
    out = model(x.requires_grad_(), *others)
    out.backward(out_grad)
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: each.double() for name, each in (grads | {"out": out.detach() - x.detach(), "x": x.grad}).items()}


def assert_accurate(fused, others, reference, length=LENGTH):
    """The accuracy rule, against the same weights with `reference` in the place of the library's call."""
    got, results = step(fused, *others, length=length), []
    for dtype in (torch.bfloat16, torch.float64):
        plain = mfuse.unfuse(copy.deepcopy(fused)).to(dtype)
        plain.run_block = lambda block, x: block(x)
        for block in plain.blocks:
            block.attend = reference
        results.append(step(plain, length=length))
    assert bf16_rule_violations(got, *results) == {}


def attention_records(model):
    """What ran in our kernel, and why the rest did not."""
    found = mfuse.explain(model)
    ours = [each.detail for each in found.fused if each.kind == "attention" and each.backend == "cuda"]
    return ours, [each.reason for each in found.skipped if each.kind == "attention"]


def assert_taken_over(model, name, replayed=2):
    ours, reasons = attention_records(model)
    assert reasons == [] and len(ours) == 2 and all(each.startswith(name) for each in ours), mfuse.explain(model)
    assert mfuse.explain(model).coverage.replayed == replayed, mfuse.explain(model)


def assert_kept(model, phrase):
    ours, reasons = attention_records(model)
    assert ours == [] and len(reasons) == 2 and all(phrase in each for each in reasons), mfuse.explain(model)
