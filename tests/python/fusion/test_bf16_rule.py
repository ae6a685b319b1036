"""The whole-model bf16 rule can fail, and does not fail on rounding noise."""

import math

import pytest
import torch

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import run_step
from zoo.bf16_rule import bf16_rule_violations

GPT = IN_HOUSE["plain_gpt"]
KEY_BIAS = "blocks.0.attention.key.bias"  # Softmax ignores a shift of all keys, so this gradient is zero.


def gradients(model, device, autocast):
    return run_step(GPT.step, model, make_batch(device), autocast).gradients


@pytest.fixture
def eager_bf16(device):
    return gradients(GPT.build(device), device, autocast=True)


@pytest.fixture
def eager_fp32(device):
    return gradients(GPT.build(device), device, autocast=False)


def test_scaling_any_one_gradient_by_five_percent_fails(device, eager_bf16, eager_fp32):
    fused = gradients(mfuse.fuse(GPT.build(device)), device, autocast=True)

    for name, gradient in fused.items():
        if not name.endswith("key.bias"):
            assert bf16_rule_violations(fused | {name: 1.05 * gradient}, eager_bf16, eager_fp32).keys() == {name}


def test_a_zero_gradient_may_hold_noise_but_no_signal(eager_bf16, eager_fp32):
    signal = eager_fp32["blocks.0.attention.query.bias"]
    noiseless_eager = eager_bf16 | {KEY_BIAS: eager_fp32[KEY_BIAS]}

    assert bf16_rule_violations(eager_bf16, noiseless_eager, eager_fp32) == {}
    assert bf16_rule_violations(eager_bf16 | {KEY_BIAS: 0.1 * signal}, eager_bf16, eager_fp32).keys() == {KEY_BIAS}


def test_a_missing_or_nan_gradient_fails(eager_bf16, eager_fp32):
    broken = eager_bf16 | {"norm.weight": torch.full_like(eager_bf16["norm.weight"], math.nan)}
    del broken["norm.bias"]

    assert bf16_rule_violations(broken, eager_bf16, eager_fp32).keys() == {"norm.weight", "norm.bias"}
