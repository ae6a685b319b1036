from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_catalog import OPS
from op_target import BF16, FP32, NORM, SOFTMAX, every_dtype
from torch.utils.checkpoint import checkpoint

from mfuse import ops

P = 0.1
SEED = 5

DROPPING_OPS = {
    "dropout_add": (ops.dropout_add, NORM),
    "layer_norm": (ops.layer_norm, NORM),
    "softmax": (ops.softmax, SOFTMAX),
}
each_dropping_op = pytest.mark.parametrize(("function", "names"), DROPPING_OPS.values(), ids=DROPPING_OPS)


def seeded(function, seed=SEED):
    def call(*args, **kwargs):
        torch.manual_seed(seed)
        return function(*args, **kwargs)

    return call


def kept(target, shape, p=P, seed=SEED):
    """The mask that the next op draws after `manual_seed(seed)`: it depends on nothing else but the shape."""
    with target.launching(["norm_forward"]):
        return seeded(ops.dropout_add, seed)(torch.ones(shape, device=target.device), dropout_p=p) != 0


def check_against_the_mask(target, op, inputs, shape):
    pytorch = partial(op.pytorch, keep=kept(target, shape), p=P)
    assert_accurate(target, op.kernels, seeded(partial(op.fused, dropout_p=P)), pytorch, inputs)


def assert_binomial(events, probability):
    """Each share of true values along the last axis is within six deviations of `probability`."""
    deviation = (probability * (1 - probability) / events.shape[-1]) ** 0.5
    assert (events.double().mean(-1) - probability).abs().max() < 6 * deviation


@pytest.mark.parametrize("name", ["dropout_add", "layer_norm", "add_rms_norm", "softmax"])
@every_dtype
@pytest.mark.parametrize("width", [96, 29])
def test_both_passes_use_the_same_mask(target, name, dtype, width):
    shape = (2, target.rows(5), width)

    check_against_the_mask(target, OPS[name], OPS[name].inputs(target, shape, dtype), shape)


@pytest.mark.parametrize("name", ["add_rms_norm", "softmax"])
def test_rows_too_wide_for_registers(kernels, name):
    op, shape = OPS[name], (2, 8200)

    check_against_the_mask(kernels, op, {name: kernels.leaf(shape, BF16) for name in op.activations}, shape)


@pytest.mark.parametrize("name", ["dropout_add", "add_rms_norm", "softmax"])
@pytest.mark.parametrize("shape", [(4099, 1024), (70001, 24)], ids=str)
def test_training_sizes(gpu, name, shape):
    check_against_the_mask(gpu, OPS[name], OPS[name].inputs(gpu, shape, BF16), shape)


def test_a_bf16_branch_joining_an_fp32_residual(target):
    op, shape = OPS["add_rms_norm"], (10, 96)

    check_against_the_mask(target, op, op.inputs(target, shape, FP32) | {"x": target.leaf(shape, BF16)}, shape)


def test_the_passes_may_use_different_pack_sizes(target):
    """The fp32 output makes the forward pass use packs of four; the backward pass of the sum alone uses eight."""

    def fused(x):
        return ops.layer_norm(x, dropout_p=P, out_dtype=FP32, prenorm=True)[1]

    pytorch = partial(plain_ops.dropout_add, keep=kept(target, (10, 96)), p=P)
    assert_accurate(target, NORM, seeded(fused), pytorch, {"x": target.leaf((10, 96), BF16)})


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_the_mask_is_even_and_independent(kernels, p):
    shape = (4096, 2048) if kernels.device == "cuda" else (256, 256)
    keep = kept(kernels, shape, p)

    for events in (keep.flatten(), keep, keep.t()):
        assert_binomial(events, 1 - p)
    for distance in (1, 2, 4, 8, 16):
        assert_binomial((keep[:, distance:] & keep[:, :-distance])[:, :: 2 * distance + 1].flatten(), (1 - p) ** 2)
    assert_binomial((keep[::2] & keep[1::2]).flatten(), (1 - p) ** 2)
    assert_binomial((keep & kept(kernels, shape, p, SEED + 1)).flatten(), (1 - p) ** 2)


def test_kept_values_are_scaled_as_pytorch_scales_them(kernels):
    with kernels.launching(["norm_forward"]):
        values = ops.dropout_add(torch.ones(8, 64, device=kernels.device), dropout_p=0.1).unique()

    assert values.tolist() == [0, torch.tensor(1 / 0.9).item()]


def test_a_probability_of_one_leaves_the_residual(target):
    x, residual = target.leaf((8, 64), BF16), target.leaf((8, 64), BF16)

    with target.launching(NORM):
        total = ops.dropout_add(x, residual, 1.0)
        total.sum().backward()

    assert torch.equal(total, residual)
    assert not x.grad.any()


@each_dropping_op
def test_each_call_draws_afresh_and_manual_seed_repeats_them(target, function, names):
    x = target.normal((8, 64), BF16)

    with target.launching(names[:1]):
        draws = [seeded(lambda: [function(x, dropout_p=P) for _ in range(2)])() for _ in range(2)]

    assert not torch.equal(*draws[0])
    assert all(map(torch.equal, *draws))


@each_dropping_op
def test_off_outside_training(target, function, names):
    x = target.normal((8, 64), BF16)

    with target.launching(names[:1]):
        assert torch.equal(function(x, dropout_p=P, training=False), function(x))


@each_dropping_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask(target, function, names, reentrant):
    def block(x):
        return function(x, dropout_p=P).square()

    x, out_grad = target.leaf((8, 64), FP32), target.normal((8, 64), FP32)
    (expected,) = torch.autograd.grad(seeded(block)(x), x, out_grad)

    with target.launching(names):
        seeded(checkpoint)(block, x, use_reentrant=reentrant).backward(out_grad)

    assert torch.equal(x.grad, expected)
