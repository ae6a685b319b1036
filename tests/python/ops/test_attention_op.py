"""`ops.attention` is PyTorch's SDPA, so it launches none of our kernels; on a GPU it must not fall back."""

import math
from functools import partial

import pytest
import torch
from accuracy_rule import assert_accurate
from op_target import BF16, FP16, FP32, Target, dtype_name

from mfuse import ops


@pytest.fixture
def sdpa(device):
    return Target(device, runs_kernels=False)


def written_out(query, key, value, causal, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores.softmax(-1) @ value


def inputs_of(target, dtype, key_heads=4, queries=45, keys=45):
    shapes = {"query": (2, 4, queries, 64), "key": (2, key_heads, keys, 64), "value": (2, key_heads, keys, 64)}
    return {name: target.leaf(shape, dtype) for name, shape in shapes.items()}


def check(target, inputs, causal=False, scale=None):
    fused, pytorch = (partial(function, causal=causal, scale=scale) for function in (ops.attention, written_out))
    assert_accurate(target, (), fused, pytorch, inputs)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_name)
def test_causal_with_grouped_keys(sdpa, dtype):
    check(sdpa, inputs_of(sdpa, dtype, key_heads=2), causal=True)


def test_ragged_lengths_and_a_given_scale(sdpa):
    check(sdpa, inputs_of(sdpa, BF16, queries=13, keys=70), scale=0.3)


def test_very_negative_scores(sdpa):
    inputs = inputs_of(sdpa, BF16)
    inputs["query"].detach()[..., 0], inputs["key"].detach()[..., 0] = 64, -64

    check(sdpa, inputs, causal=True)


def test_fp32_with_grouped_keys_finds_a_fused_kernel(sdpa):
    inputs = inputs_of(sdpa, FP32, key_heads=2)

    with sdpa.launching(()):
        mixed = ops.attention(**inputs, causal=True)

    torch.testing.assert_close(mixed, written_out(**inputs, causal=True, scale=None))


def test_dropout_is_on_only_in_training(sdpa):
    inputs = inputs_of(sdpa, BF16)
    plain = ops.attention(**inputs)

    assert torch.equal(ops.attention(**inputs, dropout_p=0.5, training=False), plain)
    assert not torch.equal(ops.attention(**inputs, dropout_p=0.5), plain)
