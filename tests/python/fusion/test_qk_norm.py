"""A norm of queries or keys joins the rotation before or after it, unless something else needs the normed heads."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from zoo import SPECIMENS, make_batch
from zoo.agreement import run_step
from zoo.batch import LAYERS
from zoo.bf16_rule import bf16_rule_violations

HEADS, HEAD = 2, 64


def joined_launches(step, eager, batch):
    """Holds the fused model to the bf16 rule."""
    with torch.no_grad():
        for name, weight in eager.named_parameters():
            if "_norm" in name:
                weight.add_(0.3 * torch.randn_like(weight))
    fused = mfuse.fuse(copy.deepcopy(eager))
    run_step(step, fused, batch, autocast=True)
    before = mfuse.ops.launch_counts().get("qk_norm_backward", 0)
    sides = ((fused, True), (eager, True), (eager, False))
    assert bf16_rule_violations(*(run_step(step, model, batch, cast).gradients for model, cast in sides)) == {}
    return mfuse.ops.launch_counts().get("qk_norm_backward", 0) - before, fused


@pytest.mark.parametrize("name", ["qwen3-sdpa", "gemma3_text-sdpa"])
def test_queries_and_keys_take_one_kernel_each(name, kernel_device):
    specimen = SPECIMENS[name]
    eager = specimen.build(kernel_device, head_dim=HEAD)

    launches, fused = joined_launches(specimen.step, eager, make_batch(kernel_device, seq=12))

    assert launches == 2 * LAYERS
    records = mfuse.explain(fused).to_dict()["fused"]
    assert {"q_norm", "k_norm"} <= {each["module"].rpartition(".")[2] for each in records if each["kind"] == "norm"}


class NormedHeadsAreAlsoValues(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(HEAD, HEADS * HEAD)
        self.head_norm = nn.Parameter(torch.ones(HEAD))
        self.register_buffer("tables", torch.randn(2, 12, HEAD))

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (HEADS, HEAD))
        wide = heads.float()
        normed = wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.head_norm
        normed = normed.to(heads.dtype).transpose(1, 2)
        first, second = normed.chunk(2, -1)
        rotated = normed * self.tables[0] + torch.cat((-second, first), -1) * self.tables[1]
        return {"loss": F.scaled_dot_product_attention(rotated, rotated, normed, scale=0.02).float().square().mean()}


def test_normed_heads_that_are_used_again_keep_their_own_kernel(kernel_device):
    torch.manual_seed(0)
    eager, x = NormedHeadsAreAlsoValues().to(kernel_device), torch.randn(3, 12, HEAD).to(kernel_device)

    launches, fused = joined_launches(lambda model, x: model(x), eager, x)

    assert launches == 0
    assert {"norm", "rope"} <= {each["kind"] for each in mfuse.explain(fused).to_dict()["fused"]}


class Heads(nn.Module):
    """`spelling` gets heads of `[batch, position, head, column]`, and gives them as attention takes them."""

    def __init__(self, spelling, width):
        super().__init__()
        self.spelling, self.width = spelling, width
        self.project = nn.Linear(HEAD, 2 * HEADS * width)
        self.head_norm = nn.Parameter(torch.ones(width))
        self.register_buffer("angles", 3 * torch.randn(HEADS, 12, width // 2))

    def normed(self, heads):
        wide = heads.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.head_norm).to(heads.dtype)

    def forward(self, x):
        heads, values = self.project(x).unflatten(-1, (HEADS, -1)).chunk(2, -1)
        queries, values = self.spelling(self, heads), values.transpose(1, 2)
        return {"loss": F.scaled_dot_product_attention(queries, values, values).float().square().mean()}


def rotated(x, angles):
    first, second, rest = x.split([angles.shape[-1]] * 2 + [x.shape[-1] - 2 * angles.shape[-1]], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)


def partly_rotated(self, x):
    return rotated(self.normed(x).transpose(1, 2), self.angles[0, :, :16])


def rotated_first(self, x):
    return self.normed(rotated(x.transpose(1, 2), self.angles[0]))


def heads_after_positions(self, x):
    return rotated(self.normed(x), self.angles[0, :, None]).transpose(1, 2)


def complex_and_then_moved(self, x):
    turns = torch.polar(torch.ones_like(self.angles[0]), self.angles[0])[:, None]
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return self.normed(torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype).transpose(1, 2))


def angles_for_each_head(self, x):
    return rotated(self.normed(x).transpose(1, 2), self.angles)


def scaled_in_between(self, x):
    return self.normed(rotated(x.transpose(1, 2), self.angles[0]).tanh())


@pytest.mark.parametrize(
    ("spelling", "width", "expected"),
    [
        (partly_rotated, 96, 1),
        (rotated_first, 64, 1),
        (heads_after_positions, 80, 1),
        (complex_and_then_moved, 32, 1),
        (partly_rotated, 36, 0),
        (angles_for_each_head, 64, 0),
        (scaled_in_between, 64, 0),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_either_order_and_any_rotation(spelling, width, expected, kernel_device, monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    torch.manual_seed(0)
    eager, x = Heads(spelling, width).to(kernel_device), torch.randn(3, 12, HEAD).to(kernel_device)

    launches, fused = joined_launches(lambda model, x: model(x), eager, x)

    assert launches == expected
    assert {"norm", "rope"} <= {each["kind"] for each in mfuse.explain(fused).to_dict()["fused"]}


def without_a_weight(self, x):
    return F.rms_norm(rotated(x.transpose(1, 2), -self.angles[0]), x.shape[-1:], eps=1e-6)


def test_a_norm_without_a_weight_joins_too(kernel_device):
    torch.manual_seed(0)
    eager, x = Heads(without_a_weight, HEAD).to(kernel_device), torch.randn(3, 12, HEAD).to(kernel_device)

    assert joined_launches(lambda model, x: model(x), eager, x)[0] == 1
