import math
from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_catalog import each_op
from op_target import BF16, FP32, SOFTMAX, both_sizes, every_dtype

from mfuse import ops

BATCH, HEADS, LENGTH = 2, 2, 24
SHAPE = (BATCH, HEADS, LENGTH, LENGTH)


def check(target, inputs, **options):
    return assert_accurate(
        target, SOFTMAX, partial(ops.softmax, **options), partial(plain_ops.softmax, **options), inputs
    )


def future(target, length=LENGTH):
    return torch.ones(length, length, dtype=torch.bool, device=target.device).triu(1)


def future_with_a_hidden_row(target):
    mask = future(target)
    mask[5] = True
    return mask


@every_dtype
def test_without_a_mask(target, dtype):
    check(target, {"scores": target.leaf(SHAPE, dtype, std=3)})


@every_dtype
def test_scaled_and_causal(target, dtype):
    results = check(target, {"scores": target.leaf(SHAPE, dtype, std=8), "mask": future(target)}, scale=0.3)

    assert not any(tensor.triu(1).any() for tensor in results.values())


@every_dtype
def test_ragged_lengths(target, dtype):
    lengths = torch.tensor([1, 17], device=target.device).view(BATCH, 1, 1, 1)

    check(target, {"scores": target.leaf(SHAPE, dtype), "mask": torch.arange(LENGTH, device=target.device) >= lengths})


@every_dtype
@pytest.mark.parametrize("shape", [SHAPE, (HEADS, LENGTH, LENGTH), (HEADS, 1, LENGTH), (LENGTH,)], ids=str)
def test_a_learned_bias_broadcasts(target, dtype, shape):
    check(target, {"scores": target.leaf(SHAPE, dtype), "bias": target.leaf(shape, dtype), "mask": future(target)})


def test_a_mask_of_whole_rows_broadcasts_along_the_columns(target):
    mask = (torch.arange(LENGTH, device=target.device) % 3 == 0).unsqueeze(1)

    check(target, {"scores": target.leaf(SHAPE, BF16), "mask": mask}, fill=-1e4)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_mask_with_no_axes(target, hidden):
    check(target, {"scores": target.leaf(SHAPE, BF16), "mask": torch.tensor(hidden, device=target.device)}, fill=-1e4)


@every_dtype
def test_a_row_filled_with_minus_infinity_is_nan_as_in_pytorch(target, dtype):
    results = check(target, {"scores": target.leaf(SHAPE, dtype), "mask": future_with_a_hidden_row(target)})

    assert results["output 0"][:, :, 5].isnan().all()


@every_dtype
def test_a_row_filled_with_the_minimum_is_uniform(target, dtype):
    inputs = {"scores": target.leaf(SHAPE, dtype), "mask": future_with_a_hidden_row(target)}

    results = check(target, inputs, fill=torch.finfo(dtype).min)

    torch.testing.assert_close(results["output 0"][0, 0, 5], inputs["scores"].new_full((LENGTH,), 1 / LENGTH))


@every_dtype
@pytest.mark.parametrize("infinite", [True, False], ids=["minus-infinity", "minimum"])
def test_a_row_hidden_by_an_additive_mask(target, dtype, infinite):
    bias = torch.zeros(LENGTH, LENGTH, dtype=dtype, device=target.device)
    bias.masked_fill_(future_with_a_hidden_row(target), -math.inf if infinite else torch.finfo(dtype).min)

    check(target, {"scores": target.leaf(SHAPE, dtype), "bias": bias})


@every_dtype
@pytest.mark.parametrize("mean", [-3e4, 3e4])
def test_scores_far_from_zero(target, dtype, mean):
    check(target, {"scores": target.leaf((9, 21), dtype, mean=mean, std=2 if dtype == FP32 else 100)})


def test_fp32_probabilities_from_bf16_scores(target):
    def pytorch(scores):
        return scores.softmax(-1, dtype=torch.promote_types(scores.dtype, FP32))

    assert_accurate(
        target, SOFTMAX, partial(ops.softmax, out_dtype=FP32), pytorch, {"scores": target.leaf(SHAPE, BF16)}
    )


# A pack holds 8 elements, a warp 512, and the registers of a block 8192.
@each_op("softmax")
@both_sizes
@pytest.mark.parametrize("width", [1, 7, 8, 9, 17, 511, 512, 513, 8191, 8192, 8193, 8200])
def test_widths_around_each_threshold(kernels, op, dtype, width):
    op.check(kernels, op.inputs(kernels, (kernels.rows(4 if width > 1000 else 20), width), dtype))


@each_op("softmax")
def test_more_rows_than_the_emulated_blocks_can_stage_at_once(kernels, op):
    op.check(kernels, op.inputs(kernels, (3 * 8 * 6 + 5, 520), BF16))


@each_op("softmax")
@every_dtype
@pytest.mark.parametrize("shape", [(2, 3, 1024, 1024), (803, 8192), (270, 16392), (70001, 24)], ids=str)
def test_training_sizes(gpu, op, dtype, shape):
    op.check(gpu, op.inputs(gpu, shape, dtype))


@pytest.mark.parametrize("batches", [1, 2], ids=["shared-by-all", "shared-by-heads"])
def test_a_mask_too_large_for_the_cache_is_visited_row_by_row(gpu, batches):
    mask = gpu.normal((batches, 1, 1100, 2048), FP32) > 1

    check(gpu, {"scores": gpu.leaf((2, 3, 1100, 2048), BF16), "mask": mask})
