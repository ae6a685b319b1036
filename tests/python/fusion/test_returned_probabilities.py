"""A block may return its attention probabilities. They cost nothing until someone reads them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of
from zoo.records import kinds_within


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(32, 32, bias=False) for _ in range(3))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        weights = F.dropout((q @ k.mT / 4).masked_fill(future, -torch.inf).softmax(-1), self.dropout)
        return x + (weights @ v).transpose(1, 2).flatten(2), weights


class Stack(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x, weights = block(x)
        return x, weights


def test_they_are_exact_and_differentiable_whenever_they_are_read(device):
    torch.manual_seed(0)
    eager, x = Stack().to(device), torch.randn(2, 8, 32, device=device)
    fused = mfuse.fuse(copy.deepcopy(eager))
    fused(x)[0].sum().backward()
    report = mfuse.explain(fused).to_dict()
    assert "attention" in kinds_within(report["fused"]) and not report["skipped"]

    for _ in range(2):  # computed afterwards, then kept
        read = []
        for model in (fused, eager):
            model.zero_grad()
            out, weights = model(x)
            (out.square().mean() + weights.square().sum()).backward()
            read.append(weights.detach().clone())
        assert_tensors_agree(*read)
        assert_gradients_agree(gradients_of(fused), gradients_of(eager))

    assert "probabilities are read" in str(mfuse.explain(fused))


def test_with_dropout_the_first_read_warns_and_later_ones_are_the_weights_that_were_used(device):
    torch.manual_seed(0)
    block, x = mfuse.fuse(Block(0.5).to(device)), torch.randn(2, 8, 32, device=device)
    with pytest.warns(UserWarning, match="dropout mask"):
        block(x)[1].sum()

    out, weights = block(x)

    values = block.value(x).unflatten(-1, (2, 16)).transpose(1, 2)
    assert_tensors_agree(out, x + (weights @ values).transpose(1, 2).flatten(2))


def hook(weights, _loss):
    weights.register_hook(lambda grad: -3 * grad)


def retain(weights, _loss):
    weights.retain_grad()


def ask(weights, loss):
    torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)


@pytest.mark.parametrize("want", [hook, retain, ask])
def test_wanting_their_gradient_warns_once_and_later_steps_pass_all_of_it_through_them(want, kernel_device):
    torch.manual_seed(0)
    eager, x = Stack().to(kernel_device), torch.randn(2, 8, 32, device=kernel_device)
    fused, seen = mfuse.fuse(copy.deepcopy(eager)), []
    out, weights = fused(x)
    with pytest.warns(UserWarning, match="bypasses them"):
        want(weights, out.sum())

    for model in (fused, eager):
        out, weights = model(x)
        loss = out.square().mean()
        seen += torch.autograd.grad(loss, weights, retain_graph=True)
        want(weights, loss)
        loss.backward()

    assert_tensors_agree(*seen)
    assert_gradients_agree(gradients_of(fused), gradients_of(eager))


def test_pytorchs_own_hooks_do_not_cost_flash_attention(device):
    model, x = mfuse.fuse(Stack().to(device)), torch.randn(2, 8, 32, device=device)

    for _ in range(2):
        results = model(x)
        torch.autograd.graph.register_multi_grad_hook(results, lambda _: None)
        results[0].sum().backward()

    assert not mfuse.explain(model).skipped
