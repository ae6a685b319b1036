"""What surrounds the delta rule is fused in any spelling, and a near miss computes what it did."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from delta_models import by_token
from mfuse.ops.delta import conv, gated_norm, gates
from zoo.agreement import assert_steps_agree, run_step

WIDTH, HEADS, HEAD = 16, 2, 8
KEYS, VALUES = HEADS * HEAD, 2 * HEADS * HEAD
CHANNELS = 2 * KEYS + VALUES
CONV, UNIT_CONV = "causal convolution + silu", "causal convolution + silu + L2 norm"
GATES, NORM = "decay + beta", "RMSNorm + gated silu"


class Layer(nn.Module):
    """As transformers writes it. The subclasses each differ in several independent places."""

    taps = 4

    def __init__(self):
        super().__init__()
        self.sizes = CHANNELS, VALUES, 2 * HEADS, 2 * HEADS
        self.inputs, self.out = nn.Linear(WIDTH, sum(self.sizes)), nn.Linear(VALUES, WIDTH)
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, self.taps, padding=self.taps - 1, groups=CHANNELS)
        self.log_rate, self.a_bias = (nn.Parameter(torch.randn(2 * HEADS) - 1) for _ in range(2))
        self.weight = nn.Parameter(torch.randn(HEAD))

    def convolve(self, x):
        return F.silu(self.conv(x.transpose(1, 2))[:, :, : x.shape[1]]).transpose(1, 2)

    def gates(self, a, b):
        return -self.log_rate.float().exp() * F.softplus(a.float() + self.a_bias), b.sigmoid()

    def mix(self, q, k, v, g, beta):
        return by_token(q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), v, g, beta)[0]

    def norm(self, x, z):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01)) * F.silu(z)

    def forward(self, x):
        qkv, z, b, a = self.inputs(x).split(self.sizes, -1)
        q, k, v, z = (
            each.unflatten(-1, (-1, HEAD)) for each in (*self.convolve(qkv).split((KEYS, KEYS, VALUES), -1), z)
        )
        return x + self.out(self.norm(self.mix(q, k, v, *self.gates(a, b)), z).flatten(2))


class Respelled(Layer):
    taps = 3

    def convolve(self, x):
        padded = F.pad(F.pad(x, (0, 0, 1, 0)).mT.contiguous(), (1, 0))
        y = F.conv1d(padded, self.conv.weight, groups=CHANNELS).permute(0, 2, 1)
        return y * torch.sigmoid(y)

    def gates(self, a, b):
        return -(F.softplus(self.a_bias + a) * torch.exp(self.log_rate)), torch.sigmoid(b)

    def norm(self, x, z):
        return z / (1 + torch.exp(-z)) * F.rms_norm(x, (HEAD,), 1 + self.weight, 0.01)


class WithShortHeads(Layer):
    """The L2 norm's epsilon leaves them far from length 1."""

    def __init__(self):
        super().__init__()
        for each in self.conv.parameters():
            each.data[: 2 * KEYS] *= 1e-3


class InPart(Layer):
    """The keys have another use, the decay's bias is subtracted, and beta can be up to 2."""

    def convolve(self, x):
        return self.conv(x.mT)[..., :-3].mT

    def gates(self, a, b):
        return -self.log_rate.exp() * F.softplus(a - self.a_bias), 2 * b.sigmoid()

    def mix(self, q, k, v, g, beta):
        return super().mix(q, k, v, g, beta) + k.repeat(1, 1, 2, 1)


class LookingAhead(Layer):
    def convolve(self, x):
        return F.silu(self.conv(x.mT)[..., 1:-2]).mT

    def gates(self, a, b):
        return -self.log_rate.exp() * F.softplus(a + self.a_bias, beta=2), b.sigmoid()

    def norm(self, x, z):  # Mamba 2's order
        return F.rms_norm(x * F.silu(z), (HEAD,), self.weight, 0.01)


class Reflected(Layer):
    def convolve(self, x):
        padded = F.pad(x.mT, (2, 0), "reflect")
        return F.silu(F.conv1d(padded, self.conv.weight, padding=1, groups=CHANNELS)[..., :-1]).mT

    def gates(self, a, b):
        return -self.log_rate.exp() * F.softplus(a + self.a_bias, threshold=1), b.sigmoid()

    def norm(self, x, z):
        return F.rms_norm(x, (HEAD,), self.weight, 0.01) * z * torch.sigmoid(1.702 * z)


class Longer(Layer):
    taps = 5

    def gates(self, a, b):
        return -0.5 * self.log_rate.exp() * F.softplus(a + self.a_bias), b.sigmoid()

    def norm(self, x, z):
        return self.weight * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.01) * F.silu(z)


class WithoutARule(Layer):
    """Two convolutions in a row, whose results stay with their channels first."""

    def forward(self, x):
        first = self.conv(self.inputs(x)[..., :CHANNELS].mT)[..., : x.shape[1]]
        second = F.gelu(self.conv(first.mT.contiguous().mT)[..., : x.shape[1]])
        return x + self.out(second[:, :VALUES].mT)


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(layer() for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture(autouse=True)
def _convolutions_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def step(model, x):
    out = model(x)
    return {"out": out, "loss": out.square().mean()}


def trained_alike(layer, device, lengths=(21,)):
    eager = Model(layer).to(device)
    fused = mfuse.fuse(copy.deepcopy(eager))
    for length in lengths:
        x = torch.randn(2, length, WIDTH, device=device)
        assert_steps_agree(run_step(step, fused, x), run_step(step, eager, x))
    return mfuse.explain(fused)


def fused_here(explanation):
    details = {each.detail for each in explanation.fused}
    return {each for each in details if each.startswith(("causal convolution", "decay", NORM))}


@pytest.mark.parametrize(
    ("layer", "expected", "lengths"),
    [
        (Layer, {UNIT_CONV, GATES, NORM}, (21, 9)),
        (Respelled, {UNIT_CONV, GATES, NORM}, (21,)),
        (WithShortHeads, {UNIT_CONV, GATES, NORM}, (21,)),
        (InPart, {"causal convolution", "decay"}, (21,)),
        (WithoutARule, {"causal convolution"}, (21,)),
    ],
)
def test_fused_and_replayed(layer, expected, lengths, kernel_device):
    explanation = trained_alike(layer, kernel_device, lengths)

    assert fused_here(explanation) == expected, explanation
    assert explanation.to_dict()["coverage"] == {"blocks": 2, "captured": 2, "replayed": 2}, explanation
    assert not explanation.skipped, explanation
    if UNIT_CONV in expected:
        assert "compiled" not in {each.kind for each in explanation.fused}, explanation


@pytest.mark.parametrize(
    ("layer", "reason"), [(LookingAhead, "not causal"), (Reflected, "not causal"), (Longer, "taps")]
)
def test_near_misses_stay_as_written(layer, reason):
    explanation = trained_alike(layer, "cpu")

    assert not fused_here(explanation), explanation
    assert [reason in each.reason for each in explanation.skipped if each.kind == "convolution"] == [True] * 2


@pytest.mark.parametrize("module", [conv, gated_norm, gates], ids=lambda module: module.__name__)
def test_the_first_call_catches_a_faulty_op(module, monkeypatch):
    def faulty(first, *others):
        return reference(first.roll(1, 1), *others)

    reference = module.reference
    monkeypatch.setattr(module, "reference", faulty)
    with pytest.warns(UserWarning, match="differed from the model's own code"):
        trained_alike(Layer, "cpu")
