"""A block gives exact gradients whichever of its outputs the loss uses, or the caller hooks."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second, self.probe = nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, gate):
        x = self.norm(x)
        # At a gate of 0 the last has an infinite derivative, so even a gradient of zero would become NaN.
        return self.first(x).sin(), self.second(x + 1).cos(), (x * 2).tanh(), (self.probe(x - 1) * gate).abs().sqrt()


def test_outputs_that_the_loss_does_not_use_give_no_gradient(taped_device, replays):
    torch.manual_seed(0)
    eager, x = Block().to(taped_device), torch.randn(2, 5, 16, device=taped_device)
    fused = mfuse.fuse(copy.deepcopy(eager))
    fused(x, x.new_ones(()))
    replays.clear()
    subsets = [used for count in (1, 2, 3) for used in itertools.combinations(range(3), count)]

    for used in subsets:
        for model in (fused, eager):
            model.zero_grad()
            outs = model(x, x.new_zeros(()))
            sum(outs[index].square().sum() for index in used).backward()
        assert_gradients_agree(gradients_of(fused), gradients_of(eager))
    assert len(replays) == len(subsets)


class ReturnsWhatItUses(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.norm = name, nn.LayerNorm(16)
        self.query, self.key, self.value, self.up, self.down = (nn.Linear(16, 16) for _ in range(5))

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        stream = x + ((q @ k.mT / 3).softmax(-1) @ v).transpose(1, 2).flatten(2)
        normed = self.norm(stream)
        hidden = F.gelu(self.up(normed))
        return stream + self.down(hidden), {"keys": k, "stream": stream, "normed": normed, "hidden": hidden}[self.name]


@pytest.mark.parametrize("name", ["keys", "stream", "normed", "hidden"])
def test_the_whole_gradient_passes_through_a_result_that_the_block_also_uses(name, kernel_device):
    torch.manual_seed(0)
    eager, x = ReturnsWhatItUses(name).to(kernel_device), torch.randn(2, 5, 16, device=kernel_device)
    fused, seen = mfuse.fuse(copy.deepcopy(eager)), []

    for model in (fused, eager):
        out, inner = model(x)
        loss = out.square().mean() + inner.sin().mean()
        seen += torch.autograd.grad(loss, inner, retain_graph=True)
        inner.register_hook(lambda grad: -3 * grad)
        loss.backward()

    assert_tensors_agree(*seen)
    assert_gradients_agree(gradients_of(fused), gradients_of(eager))
    assert {record.kind for record in mfuse.explain(fused).fused} >= {"attention", "norm", "mlp"}


class AddsToItsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.weight = nn.LayerNorm(16), nn.Parameter(torch.randn(16, 16))
        self.top, self.bottom = (nn.Parameter(torch.randn(8, 16)) for _ in range(2))
        self.flat = nn.Parameter(torch.randn(256))

    def forward(self, x):
        return F.linear(self.norm(x), self.weight + self.flat.view(16, 16) + torch.cat([self.top, self.bottom])).sin()


def test_parameters_whose_gradients_are_equal_accumulate_apart(taped_device, replays):
    torch.manual_seed(0)
    once, x = AddsToItsWeights().to(taped_device), torch.randn(2, 5, 16, device=taped_device)
    fused = mfuse.fuse(copy.deepcopy(once))

    for _ in range(3):
        fused(x).sum().backward()
    (3 * once(x).sum()).backward()

    assert replays
    assert_gradients_agree(gradients_of(fused), gradients_of(once))


class WritesInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.value, self.ranker = nn.LayerNorm(16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.norm(x)
        padded = torch.zeros(*x.shape[:-1], 32, device=x.device)
        padded[..., 16:].copy_(self.value(x).cos())
        return padded.gather(-1, 16 + self.ranker(x).tanh().argsort(-1))


def test_a_layer_without_a_gradient_is_not_joined_with_one_that_is_written_in_place(device):
    torch.manual_seed(0)
    eager, x = WritesInPlace().to(device), torch.randn(2, 5, 16, device=device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    for model in (fused, eager):
        model(x).sin().sum().backward()

    assert_gradients_agree(gradients_of(fused), gradients_of(eager))
