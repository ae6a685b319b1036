"""Where our kernel does not run, `ops.attention` is PyTorch's SDPA. On a GPU it must not fall back any further."""

import pytest
import torch
import torch.nn.functional as F
from attention_cases import BATCH, MASKS, check, inputs_of, plain
from op_target import BF16, FP16, FP32, Target, dtype_name

from mfuse import ops


@pytest.fixture
def sdpa(device, monkeypatch):
    monkeypatch.setenv("MFUSE_ATTENTION", "sdpa")
    return Target(device, runs_kernels=False)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_name)
def test_causal_with_grouped_keys(sdpa, dtype):
    check(sdpa, inputs_of(sdpa, dtype, key_heads=2), causal=True)


def test_ragged_lengths_and_a_given_scale(sdpa):
    check(sdpa, inputs_of(sdpa, BF16, queries=13, keys=70), scale=0.3)


@pytest.mark.parametrize("mask", MASKS)
def test_masks(sdpa, mask):
    check(sdpa, inputs_of(sdpa, BF16, key_heads=2), **MASKS[mask](sdpa, 45))


@pytest.mark.parametrize(("queries", "window", "blocks"), [(512, 129, 4), (600, 2, 5), (1100, 130, 5), (511, 100, 1)])
def test_a_short_window_runs_by_blocks(sdpa, monkeypatch, queries, window, blocks):
    batches, original = [], F.scaled_dot_product_attention

    def noting(query, *others, **options):
        batches.append(len(query))
        return original(query, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)

    check(sdpa, inputs_of(sdpa, BF16, heads=2, key_heads=1, queries=queries, width=16), causal=True, window=window)

    assert batches == [BATCH * blocks]


def test_a_soft_cap_runs_as_the_reference():
    cpu = Target("cpu", runs_kernels=False)

    check(cpu, inputs_of(cpu, BF16), softcap=1.5, **MASKS["left padding"](cpu, 45))


@pytest.mark.parametrize(("width", "dtype"), [(36, BF16), (64, FP32)])
def test_a_soft_cap_that_our_kernel_cannot_take_is_a_recorded_fallback(kernels, width, dtype):
    inputs = inputs_of(kernels, dtype, width=width)

    with kernels.falling_back("attention", "SDPA has no soft cap"):
        mixed = ops.attention(**inputs, softcap=1.5)

    exact = plain(**{name: tensor.double() for name, tensor in inputs.items()}, softcap=1.5)
    torch.testing.assert_close(mixed, exact.to(dtype))


def test_very_negative_scores(sdpa):
    inputs = inputs_of(sdpa, BF16)
    inputs["query"].detach()[..., 0], inputs["key"].detach()[..., 0] = 64, -64

    check(sdpa, inputs, causal=True)


def test_fp32_with_grouped_keys_finds_a_fused_kernel(sdpa):
    inputs = inputs_of(sdpa, FP32, key_heads=2)

    with sdpa.launching(()):
        mixed = ops.attention(**inputs, causal=True)

    torch.testing.assert_close(mixed, plain(**inputs, causal=True))


def test_dropout_is_on_only_in_training(sdpa):
    inputs = inputs_of(sdpa, BF16)
    undropped = ops.attention(**inputs)

    assert torch.equal(ops.attention(**inputs, dropout_p=0.5, training=False), undropped)
    assert not torch.equal(ops.attention(**inputs, dropout_p=0.5), undropped)
