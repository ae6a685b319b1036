"""Adaptive norms and gated residuals, as diffusion Transformers spell them, run in our kernels and need no compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse._runtime import abi
from zoo.agreement import assert_steps_agree, run_step
from zoo.bf16_rule import bf16_rule_violations

WIDTH, TOKENS = 64, 8
LONE, JOINED, LAST = "LayerNorm + modulation", "bias + gate + add + LayerNorm + modulation", "bias + gate + add"


def normed(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


class Block(nn.Module):
    """Two branches, each a linear layer. `body` gets six vectors of [samples, width]."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.condition, self.first, self.second = (nn.Linear(WIDTH, count * WIDTH) for count in (6, 1, 1))
        self.table = nn.Parameter(torch.randn(6, WIDTH) / 4)
        self.weight, self.bias = nn.Parameter(torch.rand(WIDTH) + 0.5), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, condition):
        return self.body(self, x, self.condition(F.silu(condition)))


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embed, self.blocks = nn.Linear(8, WIDTH), nn.ModuleList(Block(body) for _ in range(2))

    def forward(self, patches, condition):
        x = self.embed(patches)
        for block in self.blocks:
            x = block(x, condition)
        return x


def dit(self, x, vectors):
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors[:, None].chunk(6, dim=-1)
    x = x + gate1 * self.first(normed(x) * (1 + scale1) + shift1)
    return x + gate2 * self.second(normed(x) * (1 + scale2) + shift2)


def flux(self, x, vectors):
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors.chunk(6, dim=1)
    branch = F.dropout(self.first(normed(x) * (1 + scale1[:, None]) + shift1[:, None]), 0.0)
    x = gate1.unsqueeze(1) * branch + x
    return x + gate2.unsqueeze(1) * self.second(normed(x) * (1 + scale2)[:, None, :] + shift2[:, None, :])


def wan(self, x, vectors):
    shift1, scale1, gate1, shift2, scale2, gate2 = (self.table + vectors.unflatten(1, (6, -1)).float()).chunk(6, dim=1)
    branch = self.first((normed(x.float()) * (1 + scale1) + shift1).type_as(x))
    x = (x.float() + branch * gate1).type_as(x)
    branch = self.second((normed(x.float()) * (1 + scale2) + shift2).type_as(x))
    return (x.float() + branch.float() * gate2).type_as(x)


def pixart(self, x, vectors):
    """An add without a gate, as after cross-attention. Under autocast the table widens the stream."""
    shift, scale, gate, *_ = (self.table[None] + vectors.reshape(len(x), 6, -1)).chunk(6, dim=1)
    x = F.dropout(self.first(x), 0.0) / 1.0 + x
    return gate * self.second(normed(x) * (1 + scale) + shift) + x


def with_addcmul(self, x, vectors):
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors.unsqueeze(1).chunk(6, dim=-1)
    x = torch.addcmul(x, gate1, self.first(torch.addcmul(shift1, normed(x), scale1 + 1)))
    rows = normed(x)
    return torch.addcmul(x, self.second(shift2 + rows + rows * scale2), gate2)


def with_own_weights(self, x, vectors):
    shift, scale1, gate1, _, scale2, gate2 = vectors[:, None].chunk(6, dim=-1)
    x = x + gate1.tanh() * self.first(F.layer_norm(x, (WIDTH,), self.weight, self.bias) * (1 + scale1) + shift)
    wide = x.float()
    rows = (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).type_as(x) * self.weight
    return x + gate2 * self.second(rows * (1 + scale2))


def gate_before_a_plain_norm(self, x, vectors):
    gate1, gate2, *_ = vectors[:, None].chunk(6, dim=-1)
    x = x + gate1 * self.first(x)
    x = x + gate2 * self.second(F.layer_norm(x, (WIDTH,), self.weight, self.bias))
    return normed(x)


def scale_from_the_sum(self, x, vectors):
    x = x + vectors[:, None, :WIDTH] * self.first(x)
    return self.second(normed(x) * (1 + x[:, :1]))


def late_projection(self, x, vectors):
    """The scale is made after the sum, by a GEMM that cannot move."""
    x = x + vectors[:, None, :WIDTH] * self.first(x)
    scale = self.second(vectors[:, None, WIDTH : 2 * WIDTH])
    return x + self.first(normed(x) * (1 + scale))


def by_frame(self, x, vectors):
    """Each of a video's frames has vectors of its own."""
    x, (shift, scale, gate) = x.unflatten(1, (2, -1)), vectors.unflatten(1, (2, 1, -1)).chunk(3, dim=-1)
    x = x + gate * self.first(x)
    return self.second(normed(x) * (1 + scale) + shift).flatten(1, 2)


def fused_like_eager(body, device, *, samples=3, autocast=False):
    """Compares two steps, of which the second is a replay. Gives `explain` as a dict."""
    torch.manual_seed(0)
    eager = Model(body).to(device)
    fused = mfuse.fuse(copy.deepcopy(eager))
    batch = torch.randn(samples, TOKENS, 8).to(device), torch.randn(samples, WIDTH).to(device)
    target = torch.randn(samples, TOKENS, WIDTH).to(device)

    def step(model, batch):
        return {"loss": F.mse_loss(model(*batch).float(), target)}

    exact = run_step(step, eager, batch)
    for _ in range(2):
        found = run_step(step, fused, batch, autocast)
        if autocast:
            rounded = run_step(step, eager, batch, autocast)
            assert bf16_rule_violations(found.gradients, rounded.gradients, exact.gradients) == {}
        else:
            assert_steps_agree(found, exact)
    return mfuse.explain(fused)


def records_of(explanation, *kinds):
    records = explanation.to_dict()["fused"]
    return [each for each in records if each["kind"] in kinds and each["module"].startswith("blocks.0")]


def assert_runs_as(explanation, expected):
    records = records_of(explanation, "norm", "dropout-add", "compiled")
    assert sorted(each["detail"] for each in records) == sorted(expected)
    assert "inductor" not in {each["backend"] for each in records}
    assert explanation.not_replayed == explanation.skipped == ()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (flux, [LONE, JOINED, LAST]),
        (with_addcmul, [LONE, JOINED, LAST]),
        (with_own_weights, [LONE, "bias + gate + add + RMSNorm + modulation", LAST]),
        (gate_before_a_plain_norm, ["bias + gate + add + LayerNorm", LAST, "LayerNorm"]),
        (scale_from_the_sum, [LAST, LONE]),
        (late_projection, [JOINED, "bias + add"]),
        (by_frame, [JOINED]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_spellings(body, expected, device):
    assert_runs_as(fused_like_eager(body, device), expected)


def dit_with_wide_norms(self, x, vectors):
    """What autocast makes of `dit` on a GPU."""
    shift1, scale1, gate1, shift2, scale2, gate2 = vectors[:, None].chunk(6, dim=-1)
    x = x + gate1 * self.first(normed(x.float()) * (1 + scale1) + shift1)
    return x + gate2 * self.second(normed(x.float()) * (1 + scale2) + shift2)


@pytest.mark.parametrize("body", [dit_with_wide_norms, wan])
def test_under_autocast(body, device):
    assert_runs_as(fused_like_eager(body, device, autocast=True), [LONE, JOINED, LAST])


def test_a_dit_block_is_replayed_on_our_kernels(kernel_device):
    explanation = fused_like_eager(dit, kernel_device, autocast=True)

    assert_runs_as(explanation, [LONE, JOINED, LAST])
    assert {each.backend for each in explanation.fused} == {"cuda"}
    assert explanation.to_dict()["coverage"] == {"blocks": 2, "captured": 2, "replayed": 2}


def test_a_stream_that_the_gate_widens(device):
    explanation = fused_like_eager(pixart, device, autocast=True)

    assert_runs_as(explanation, ["bias + add + LayerNorm + modulation", LAST])


def test_one_sample(kernel_device):
    """Its vectors are a plain norm's weight and bias."""
    explanation = fused_like_eager(dit, kernel_device, samples=1)

    assert_runs_as(explanation, ["LayerNorm", "bias + gate + add + LayerNorm", LAST])


def test_rows_too_wide_for_one_kernel_take_two(device, monkeypatch):
    monkeypatch.setattr(abi, "WIDEST_GATED_NORM", WIDTH - 1)

    assert_runs_as(fused_like_eager(lambda *given: dit(*given), device), [LONE, LAST, LONE, LAST])


def near_misses(self, x, vectors):
    shift, scale, gate, *_ = vectors[:, None].chunk(6, dim=-1)
    x = x + x.sigmoid() * self.first(normed(x) * (1 + x.tanh()) + shift)  # vectors for each token
    x = x + gate[..., :1] * self.second(normed(x) * (1 + scale[..., :1]) + shift)  # one number for each sample
    x = torch.add(x, gate * self.first((normed(x) + shift) * (1 + scale)), alpha=0.5)
    rows, gated = normed(x), gate * self.second(x)
    return x + gated + self.first(rows * (1 + scale) + shift) * rows * gated  # the parts are used again


def test_near_misses_stay_as_written(device):
    records = records_of(fused_like_eager(near_misses, device), "norm", "dropout-add")

    assert records
    assert not [each for each in records if "modulation" in each["detail"] or "gate" in each["detail"]]


def test_a_branch_that_is_its_own_stream_keeps_its_bias(device):
    def body(self, x, vectors):
        branch = self.first(x)
        return torch.addcmul(branch, branch, vectors[:, None, :WIDTH])

    assert not records_of(fused_like_eager(body, device), "dropout-add")


def test_a_stream_that_stays_transposed_is_not_copied_for_each_op():
    def body(self, x, vectors):
        return dit(self, x.mT.contiguous().mT, vectors)

    assert {each["backend"] for each in records_of(fused_like_eager(body, "cpu"), "norm", "dropout-add")} == {
        "inductor"
    }


def test_checkpointed_at_several_sizes(kernel_device):
    torch.manual_seed(0)
    eager = Model(dit).to(kernel_device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    def step(model, batch):
        x = model.embed(batch[0])
        for block in model.blocks:
            x = checkpoint(block, x, batch[1], use_reentrant=False)
        return {"loss": x.square().mean()}

    for samples, tokens in ((2, 5), (3, 4)):
        batch = torch.randn(samples, tokens, 8).to(kernel_device), torch.randn(samples, WIDTH).to(kernel_device)
        assert_steps_agree(run_step(step, fused, batch), run_step(step, eager, batch))
    assert_runs_as(mfuse.explain(fused), [LONE, JOINED, LAST])
