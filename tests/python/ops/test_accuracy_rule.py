"""The rule, and the checks that come with it, can fail."""

import math

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate, assert_within_rule, rounding_step
from op_target import BF16, FP32, NORM, SOFTMAX, every_dtype

from mfuse import ops


@every_dtype
@pytest.mark.parametrize("magnitude", [0.0, 0.75, 1.0, 1.5, 1000.0])
def test_a_rounding_step_is_the_gap_to_the_next_value(dtype, magnitude):
    value = torch.tensor(magnitude, dtype=dtype)

    assert rounding_step(magnitude, dtype) == value.nextafter(value.new_tensor(math.inf)).item() - magnitude


@every_dtype
def test_the_limit_is_twice_pytorchs_error_plus_one_step(dtype):
    exact = torch.ones(4, dtype=torch.float64)

    def off_by(steps):
        return (exact + torch.tensor([0, 0, steps, 0]) * rounding_step(1, dtype)).to(dtype)

    assert_within_rule("y", off_by(5), off_by(2), exact)
    with pytest.raises(AssertionError, match="y: error"):
        assert_within_rule("y", off_by(6), off_by(2), exact)


def test_a_nan_fails():
    with pytest.raises(AssertionError, match="not finite in the same places"):
        assert_within_rule("y", torch.tensor([1.0, math.nan]), torch.ones(2), torch.ones(2).double())


@every_dtype
def test_a_gradient_that_is_five_percent_off_fails(kernels, dtype):
    def skewed(x, weight):
        weight.register_hook(lambda grad: 1.05 * grad)
        return ops.rms_norm(x, weight)

    inputs = {"x": kernels.leaf((4, 64), dtype), "weight": kernels.leaf((64,), dtype)}
    with pytest.raises(AssertionError, match="gradient of weight: error"):
        assert_accurate(kernels, NORM, skewed, plain_ops.rms_norm, inputs)


def test_an_fp32_result_with_16_bit_precision_fails(kernels):
    def narrowed(x):
        return ops.rms_norm(x.half()).float()

    with pytest.raises(AssertionError, match="output 0: error"):
        assert_accurate(kernels, NORM, narrowed, plain_ops.rms_norm, {"x": kernels.leaf((4, 64), FP32)})


def test_a_right_result_from_outside_the_kernels_fails(kernels):
    with pytest.raises(AssertionError, match="launched nothing"):
        assert_accurate(kernels, SOFTMAX, plain_ops.softmax, plain_ops.softmax, {"scores": kernels.leaf((4, 8), BF16)})
