from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_target import BF16, FP32, NORM, both_sizes, every_dtype

from mfuse import ops
from mfuse.ops import norm

both_norms = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
PARTS = ("weight", "bias", "residual", "input_bias")


def inputs_of(target, shape, dtype, parts=PARTS):
    return {name: target.leaf(shape if name in ("x", "residual") else shape[-1:], dtype) for name in ("x", *parts)}


def check(target, name, inputs, **options):
    fused, pytorch = (partial(getattr(module, name), **options) for module in (ops, plain_ops))
    return assert_accurate(target, NORM, fused, pytorch, inputs)


@both_norms
@every_dtype
@pytest.mark.parametrize("parts", [(), ("weight",), ("weight", "bias"), ("residual",), PARTS], ids="+".join)
def test_each_part_is_optional(target, name, dtype, parts):
    check(target, name, inputs_of(target, (2, target.rows(5), 96), dtype, parts))


@both_norms
@every_dtype
@pytest.mark.parametrize("parts", [("weight",), PARTS], ids="+".join)
def test_prenorm_also_returns_the_sum(target, name, dtype, parts):
    check(target, name, inputs_of(target, (2, target.rows(5), 96), dtype, parts), prenorm=True)


@both_norms
@both_sizes
@pytest.mark.parametrize("width", [7, 8, 9, 17, 511, 512, 513])
def test_widths_around_a_pack_and_a_warp(kernels, name, dtype, width):
    check(kernels, name, inputs_of(kernels, (kernels.rows(20 if width < 100 else 6), width), dtype), prenorm=True)


@both_norms
@every_dtype
@pytest.mark.parametrize("width", [8191, 8192, 8193, 8200])
def test_widths_around_what_registers_hold(gpu, name, dtype, width):
    check(gpu, name, inputs_of(gpu, (20, width), dtype), prenorm=True)


# Summing this many columns takes the emulator seconds, so it gets one case for each path.
@pytest.mark.parametrize(
    ("dtype", "width"), [(BF16, 8192), (FP32, 8193), (BF16, 8200)], ids=["staged", "ragged", "wide"]
)
def test_wide_rows(kernels, dtype, width):
    check(kernels, "layer_norm", inputs_of(kernels, (4, width), dtype), prenorm=True)


@both_sizes
def test_more_rows_than_the_emulated_blocks_can_stage_at_once(kernels, dtype):
    check(kernels, "layer_norm", inputs_of(kernels, (3 * 8 * 6 + 5, 520), dtype), prenorm=True)


@both_norms
@every_dtype
@pytest.mark.parametrize("shape", [(9001, 768), (1031, 4096), (803, 8192), (270, 16392), (70001, 24)], ids=str)
def test_training_sizes(gpu, name, dtype, shape):
    check(gpu, name, inputs_of(gpu, shape, dtype), prenorm=True)


@both_norms
def test_a_single_column(target, name):
    check(target, name, inputs_of(target, (6, 1), BF16, ("bias", "residual")), eps=0.25, prenorm=True)


@every_dtype
def test_per_head_norm_of_a_slice_of_qkv(target, dtype):
    queries = target.normal((2, 5, 3, 4, 64), dtype)[:, :, 0].transpose(1, 2).requires_grad_()

    check(target, "rms_norm", {"x": queries, "weight": target.leaf((64,), dtype)})


@both_norms
@every_dtype
def test_gemma_adds_one_to_the_weight(target, name, dtype):
    inputs = {"x": target.leaf((target.rows(10), 96), dtype), "weight": target.leaf((96,), dtype, std=0.1)}

    check(target, name, inputs, weight_offset=1.0)


@both_norms
@every_dtype
@pytest.mark.parametrize("zeros", [slice(None), slice(None, None, 3)], ids=["all", "some"])
def test_a_weight_of_exactly_zero(target, name, dtype, zeros):
    inputs = inputs_of(target, (target.rows(10), 96), dtype, ("weight", "bias"))
    inputs["weight"].detach()[zeros] = 0

    check(target, name, inputs)


@both_norms
@every_dtype
@pytest.mark.parametrize("width", [100, 8200])
def test_a_large_mean(target, name, dtype, width):
    inputs = inputs_of(target, (10, width), dtype, ("weight", "bias")) if width < 1000 else {}
    inputs["x"] = target.leaf((10 if inputs else 2, width), dtype, mean=1e4 if dtype == FP32 else 300, std=4)

    check(target, name, inputs)


@both_norms
@every_dtype
def test_a_row_of_zeros(target, name, dtype):
    inputs = inputs_of(target, (target.rows(10), 96), dtype, ("weight", "bias"))
    inputs["x"].detach()[3] = 0

    check(target, name, inputs, eps=1e-3)


@both_norms
@pytest.mark.parametrize(("shape", "parts"), [((10, 96), PARTS), ((2, 8200), ("residual",))], ids=["narrow", "wide"])
def test_an_fp32_residual_between_bf16_branches(target, name, shape, parts):
    def pytorch(x, **others):
        out, total = getattr(plain_ops, name)(x, prenorm=True, **others)
        return out.to(x.dtype), total

    inputs = inputs_of(target, shape, FP32, parts) | {"x": target.leaf(shape, BF16)}
    assert_accurate(target, NORM, partial(getattr(ops, name), prenorm=True, out_dtype=BF16), pytorch, inputs)


@pytest.mark.parametrize("used", [0, 1], ids=["output", "sum"])
def test_only_one_of_the_two_results_is_used(target, used):
    def one_result(function):
        return lambda **inputs: function(**inputs, prenorm=True)[used]

    inputs = inputs_of(target, (10, 96), BF16, ("residual", "input_bias"))
    assert_accurate(target, NORM, one_result(ops.layer_norm), one_result(plain_ops.layer_norm), inputs)


@every_dtype
def test_the_unbiased_deviation_with_eps_outside_the_root(target, dtype):
    formula = norm.Formula(norm.LAYER_NORM, outer_eps=0.01, variance_scale=96 / 95)

    def fused(x, weight, bias):
        return norm.add_norm(x, None, None, weight, bias, norm.Spec(formula, 0.0, dtype, dtype, False))[0]

    def pytorch(x, weight, bias):
        return weight * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.01) + bias

    assert_accurate(target, NORM, fused, pytorch, inputs_of(target, (target.rows(10), 96), dtype, ("weight", "bias")))


def test_a_nan_stays_in_its_row(target):
    x = target.normal((40, 24), BF16)
    x[17, 5] = torch.nan

    with target.launching(["norm_forward"]):
        spoiled_rows = ops.layer_norm(x).isnan().any(-1).nonzero()

    assert spoiled_rows.tolist() == [[17]]


@every_dtype
def test_a_least_deviation_as_in_normalize(target, dtype):
    formula = norm.Formula(norm.RMS_NORM, variance_scale=96, least_deviation=8.0)
    x = target.leaf((target.rows(10), 96), dtype)
    x.detach()[::2] /= 4  # these rows are shorter than the floor

    def fused(x):
        return norm.add_norm(x, None, None, None, None, norm.Spec(formula, 0.0, dtype, dtype, False))[0]

    assert_accurate(target, NORM, fused, lambda x: torch.nn.functional.normalize(x, dim=-1, eps=8.0), {"x": x})
