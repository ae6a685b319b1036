from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_target import BF16, FP32, ROPE, every_dtype

from mfuse import ops
from mfuse.ops.rotary import Pairs, rotate

BATCH, HEADS, POSITIONS, HEAD_DIM = 2, 5, 7, 64
SHAPE = (BATCH, HEADS, POSITIONS, HEAD_DIM)

both_layouts = pytest.mark.parametrize("interleaved", [False, True], ids=["half-split", "interleaved"])


def tables(target, shape, dtype):
    angles = target.normal(shape, FP32, std=3)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def check(target, inputs, **options):
    return assert_accurate(target, ROPE, partial(ops.rope, **options), partial(plain_ops.rope, **options), inputs)


@both_layouts
@every_dtype
@pytest.mark.parametrize("columns", [HEAD_DIM, HEAD_DIM // 2], ids=["per-column", "per-pair"])
def test_the_whole_head(target, interleaved, dtype, columns):
    inputs = {"x": target.leaf(SHAPE, dtype), **tables(target, (POSITIONS, columns), dtype)}

    check(target, inputs, interleaved=interleaved)


@both_layouts
@every_dtype
@pytest.mark.parametrize("rotary_dim", [2, 24, 32])
def test_part_of_the_head(target, interleaved, dtype, rotary_dim):
    inputs = {"x": target.leaf(SHAPE, dtype), **tables(target, (POSITIONS, rotary_dim // 2), dtype)}

    results = check(target, inputs, interleaved=interleaved, rotary_dim=rotary_dim)

    assert torch.equal(results["output 0"][..., rotary_dim:], inputs["x"][..., rotary_dim:])


@both_layouts
@every_dtype
def test_different_positions_in_each_batch_row(target, interleaved, dtype):
    heads_first = target.normal((BATCH, POSITIONS, HEADS, HEAD_DIM), dtype).transpose(1, 2).requires_grad_()

    check(target, {"x": heads_first, **tables(target, (BATCH, 1, POSITIONS, HEAD_DIM), dtype)}, interleaved=interleaved)


@pytest.mark.parametrize("leading", [SHAPE[:3], (HEADS, 1), (BATCH, HEADS, 1), ()], ids=str)
def test_tables_broadcast_along_any_axes(target, leading):
    check(target, {"x": target.leaf(SHAPE, BF16), **tables(target, (*leading, HEAD_DIM), BF16)})


@both_layouts
@pytest.mark.parametrize("width", [2, 6, 8, 14, 16, 18, 80, 520])
def test_widths_around_two_packs(kernels, interleaved, width):
    check(
        kernels, {"x": kernels.leaf((5, 3, width), BF16), **tables(kernels, (3, width), BF16)}, interleaved=interleaved
    )


@both_layouts
def test_clockwise_negates_the_sine(target, interleaved):
    def fused(x, cos, sin):
        return rotate(x, cos, sin, Pairs(HEAD_DIM, interleaved, clockwise=True))[0]

    inputs = {"x": target.leaf(SHAPE, BF16), **tables(target, (POSITIONS, HEAD_DIM), BF16)}

    assert_accurate(target, ROPE, fused, lambda x, cos, sin: plain_ops.rope(x, cos, -sin, interleaved), inputs)


@both_layouts
@every_dtype
@pytest.mark.parametrize("shape", [(2, 9, 1031, 128), (1, 2, 70001, 16)], ids=str)
def test_training_sizes(gpu, interleaved, dtype, shape):
    check(gpu, {"x": gpu.leaf(shape, dtype), **tables(gpu, shape[2:], dtype)}, interleaved=interleaved)
