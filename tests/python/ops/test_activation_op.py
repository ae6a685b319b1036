from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_catalog import each_op
from op_target import ACTIVATION, BF16, FP32, both_sizes, every_dtype

from mfuse import ops

every_activation = pytest.mark.parametrize("activation", plain_ops.ACTIVATIONS)


def check(target, name, activation, inputs):
    absent = {"bias": None} if name == "bias_activation" else {"up": None}
    fused, pytorch = (partial(getattr(module, name), activation=activation, **absent) for module in (ops, plain_ops))
    assert_accurate(target, ACTIVATION, fused, pytorch, inputs)


@every_activation
@every_dtype
def test_bias_and_activation(target, activation, dtype):
    inputs = {"x": target.leaf((2, target.rows(9), 72), dtype, std=2), "bias": target.leaf((72,), dtype)}

    check(target, "bias_activation", activation, inputs)


@every_activation
@every_dtype
def test_gated_activation_with_both_biases(target, activation, dtype):
    inputs = {name: target.leaf((2, target.rows(9), 72), dtype, std=2) for name in ("gate", "up")}
    inputs |= {name: target.leaf((72,), dtype) for name in ("gate_bias", "up_bias")}

    check(target, "gated_activation", activation, inputs)


@every_dtype
@pytest.mark.parametrize("width", [72, 9])
def test_gate_and_up_as_the_halves_of_one_tensor(target, dtype, width):
    inputs = {"gate": target.leaf((2, target.rows(9), 2 * width), dtype), "up_bias": target.leaf((width,), dtype)}

    check(target, "gated_activation", "silu", inputs)


@every_activation
@every_dtype
def test_far_into_both_tails(target, activation, dtype):
    x = torch.linspace(-60, 60, 960).view(8, 120).to(target.device, dtype)

    check(target, "bias_activation", activation, {"x": x.requires_grad_()})


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
@every_dtype
def test_small_results_are_accurate_too(target, activation, dtype):
    check(target, "bias_activation", activation, {"x": target.leaf((target.rows(8), 120), dtype, mean=-3, std=0.3)})


@pytest.mark.parametrize(("form", "activation"), [("none", "gelu"), ("tanh", "gelu_tanh")])
def test_the_named_ops_pick_their_form_of_gelu(target, form, activation):
    x, up = target.leaf((9, 72), FP32), target.leaf((9, 72), FP32)

    for fused, pytorch, inputs in (
        (ops.bias_gelu, plain_ops.bias_activation, {"x": x}),
        (ops.geglu, plain_ops.gated_activation, {"gate": x, "up": up}),
    ):
        fused, pytorch = partial(fused, approximate=form), partial(pytorch, activation=activation)
        assert_accurate(target, ACTIVATION, fused, pytorch, inputs)


def test_gate_and_up_of_different_dtypes_are_promoted(target):
    check(target, "gated_activation", "silu", {"gate": target.leaf((9, 72), FP32), "up": target.leaf((9, 72), BF16)})


# A warp covers 32 packs of 16 bytes, or 32 elements where rows are not aligned.
@each_op("bias_gelu", "swiglu")
@both_sizes
@pytest.mark.parametrize("width", [7, 8, 9, 33, 248, 256, 264])
def test_widths_around_each_threshold(kernels, op, dtype, width):
    op.check(kernels, op.inputs(kernels, (kernels.rows(35), width), dtype))


@each_op("bias_gelu", "swiglu")
@every_dtype
@pytest.mark.parametrize("shape", [(2051, 3072), (515, 8193), (70001, 24)], ids=str)
def test_training_sizes(gpu, op, dtype, shape):
    op.check(gpu, op.inputs(gpu, shape, dtype))


@each_op("bias_gelu", "swiglu")
def test_more_rows_than_one_grid_covers(gpu, op):
    op.check(gpu, op.inputs(gpu, (65535 * 32 + 9, 8), BF16))
