"""A sigmoid gate on attention's output is one kernel, which reads the heads where they lie."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from zoo.agreement import assert_steps_agree, run_step
from zoo.bf16_rule import bf16_rule_violations

HEADS, HEAD = 2, 16
WIDTH = HEADS * HEAD


class Block(nn.Module):
    """`gated` gets attention's output and the queries' other half, both as [batch, position, head, column]."""

    def __init__(self, gated):
        super().__init__()
        self.gated = gated
        self.query, self.heads_gate = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, HEADS)
        self.key, self.value, self.gate, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        query, gate = self.query(x).unflatten(-1, (HEADS, -1)).chunk(2, -1)
        key, value = (layer(x).unflatten(-1, (HEADS, -1)) for layer in (self.key, self.value))
        heads = (each.transpose(1, 2) for each in (query, key, value))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        return x + self.out(self.gated(self, x, attended, gate).flatten(2))


def beside_the_queries(_, x, attended, gate):
    return attended.reshape(*x.shape).contiguous() * torch.sigmoid(gate.reshape(*x.shape[:2], -1))


def own_projection_in_fp32(self, x, attended, _):
    return (torch.sigmoid(self.gate(x).float()) * attended.flatten(2)).to(attended.dtype)


def per_head(self, x, attended, _):
    return attended * self.heads_gate(x).unsqueeze(-1).sigmoid()


def per_head_and_moved_afterwards(self, x, attended, _):
    factor = self.heads_gate(x).float().sigmoid().to(attended.dtype).transpose(1, 2)[..., None]
    return (attended.transpose(1, 2) * factor).transpose(1, 2)


def sigmoid_used_twice(_, __, attended, gate):
    factor = gate.sigmoid()
    return attended * factor + factor


def shared_by_the_heads(_, __, attended, gate):
    return attended * gate[:, :, :1].sigmoid()


def rounded_on_the_way(_, __, attended, gate):
    return attended * gate.sigmoid().bfloat16()


def gates_fused(gated, device, autocast=False):
    """Compares a step with eager's, and gives the backends of the output gates."""
    torch.manual_seed(0)
    eager, x = nn.Sequential(Block(gated), Block(gated)).to(device), torch.randn(3, 20, WIDTH).to(device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    def step(model, x):
        return {"loss": model(x).float().square().mean()}

    found, exact = run_step(step, fused, x, autocast), run_step(step, eager, x)
    if autocast:
        assert bf16_rule_violations(found.gradients, run_step(step, eager, x, True).gradients, exact.gradients) == {}
    else:
        assert_steps_agree(found, exact)
    explanation = mfuse.explain(fused)
    assert explanation.not_replayed == ()
    return [record.backend for record in explanation.fused if "output gate" in record.detail]


@pytest.mark.parametrize(
    ("gated", "autocast"),
    [
        (beside_the_queries, False),
        (beside_the_queries, True),
        (own_projection_in_fp32, True),
        (per_head, False),
        (per_head_and_moved_afterwards, True),
    ],
)
def test_spellings(gated, autocast, kernel_device):
    assert gates_fused(gated, kernel_device, autocast) == ["cuda"] * 2


@pytest.mark.parametrize("gated", [sigmoid_used_twice, shared_by_the_heads, rounded_on_the_way])
def test_near_misses_stay_as_written(gated, emulator):
    assert gates_fused(gated, "cpu") == []
