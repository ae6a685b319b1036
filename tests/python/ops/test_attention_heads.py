"""Our flash attention at other head sizes than 64 and 128, and with sinks. Each variant's kernels meet each mask."""

import math
from functools import partial

import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from attention_cases import MASKS, check, inputs_of, plain
from op_target import ATTENTION, BF16, FP16, FP32, dtype_name
from test_attention_dropout import check_against_the_mask
from test_attention_kernel import length_on, small

from mfuse import ops

each_variant = pytest.mark.parametrize("width", [72, 96, (192, 128), 256, 512], ids=str)
each_kind_of_kernel = pytest.mark.parametrize("width", [64, 128, (192, 128), 256, 512], ids=str)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_name)
@pytest.mark.parametrize(
    "width",
    [8, 40, 72, 80, 88, 96, 104, 136, 192, 248, 256, 264, 512, (192, 128), (136, 8), (32, 96), (64, 256)],
    ids=str,
)
def test_head_sizes(flash, dtype, width):
    check(flash, small(flash, dtype, key_heads=1, width=width), causal=True)


@each_variant
@pytest.mark.parametrize("mask", MASKS)
def test_masks(hopper, width, mask):
    check(hopper, small(hopper, width=width, key_heads=1), **MASKS[mask](hopper, length_on(hopper)))


@each_variant
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 33}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(2, 3), (33, 31), (128, 128), (129, 65), (300, 1025), (1025, 300)])
def test_lengths_around_the_edges_of_tiles(hopper, width, options, queries, keys):
    check(hopper, small(hopper, width=width, queries=queries, keys=keys), **options)


@each_variant
@pytest.mark.parametrize(("mask", "key_heads"), [("causal", 6), ("causal window", 2), ("packed", 1)])
def test_more_tiles_than_sms(hopper, width, mask, key_heads):
    inputs = small(hopper, width=width, heads=6, key_heads=key_heads, queries=3001)

    check(hopper, inputs, **MASKS[mask](hopper, 3001))


@each_variant
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_name)
def test_soft_cap(hopper, dtype, width):
    check(hopper, small(hopper, dtype, width=width), softcap=1.5, **MASKS["packed"](hopper, length_on(hopper)))


@each_variant
@pytest.mark.parametrize(
    ("mask", "dtype", "more"), [("packed", BF16, {}), ("causal window", FP16, {"softcap": 2.0})], ids=dtype_name
)
def test_dropout(hopper, width, mask, dtype, more):
    inputs = inputs_of(hopper, dtype, key_heads=2, queries=709, width=width)

    check_against_the_mask(hopper, inputs, 0.2, **MASKS[mask](hopper, 709), **more)


@each_variant
def test_the_deterministic_backward_repeats_to_the_bit(hopper, width):
    inputs = small(hopper, width=width, heads=8, key_heads=2, queries=2050)
    out_grad = hopper.normal((*inputs["query"].shape[:3], inputs["value"].shape[3]), BF16)
    run = partial(both_passes, partial(ops.attention, causal=True, deterministic=True), inputs, lambda _: [out_grad])

    first = run()
    for _ in range(5):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)


@each_kind_of_kernel
@pytest.mark.parametrize(("mask", "dtype"), [("causal window", BF16), ("packed", FP32)], ids=dtype_name)
def test_sinks(flash, width, mask, dtype):
    inputs = small(flash, width=width, heads=16, key_heads=2, batch=2, queries=length_on(flash) // 2)
    inputs["sinks"] = flash.leaf((16,), dtype)

    check(flash, inputs, **MASKS[mask](flash, length_on(flash) // 2))


def test_sinks_with_dropout_and_a_soft_cap(flash):
    inputs = small(flash, heads=16, queries=length_on(flash) // 2) | {"sinks": flash.leaf((16,), BF16)}

    check_against_the_mask(flash, inputs, 0.3, causal=True, softcap=2.0)


def test_sinks_that_take_no_weight_or_all_of_it(flash):
    inputs, sinks = small(flash), torch.tensor([-math.inf, 1e4], device=flash.device, requires_grad=True)
    masks = MASKS["packed"](flash, length_on(flash))

    out = ops.attention(**inputs, sinks=sinks, **masks)
    out.sum().backward()

    assert torch.equal(out[:, 0], ops.attention(**inputs, **masks)[:, 0])
    assert not out[:, 1].any()
    assert sinks.grad.tolist() == [0, 0]
    assert all(each.grad.isfinite().all() for each in inputs.values())


def test_second_derivatives_with_sinks(flash):
    inputs = small(flash, queries=9) | {"sinks": flash.leaf((2,), FP32)}

    def penalty_grads(function, dtype):
        given = {name: each.detach().to(dtype or each.dtype).requires_grad_() for name, each in inputs.items()}
        grads = torch.autograd.grad(function(**given, causal=True).sum(), [*given.values()], create_graph=True)
        return torch.autograd.grad(sum(each.double().square().sum() for each in grads), [*given.values()])

    for ours, exact in zip(penalty_grads(ops.attention, None), penalty_grads(plain, torch.float64), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()


def test_sinks_without_our_kernel(kernels):
    inputs = small(kernels, FP32, heads=16, width=12, queries=20) | {"sinks": kernels.leaf((16,), FP32)}
    options = MASKS["packed"](kernels, 20)

    found, exact = (
        both_passes(partial(each, **options), inputs, lambda outs: [outs[0].detach()])
        for each in (ops.attention, plain)
    )

    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-4)


def test_sinks_under_torch_compile(flash):
    compiled = torch.compile(lambda **all: ops.attention(**all), fullgraph=True, backend="aot_eager")
    inputs = small(flash, heads=16, queries=19, width=(24, 16)) | {"sinks": flash.leaf((16,), BF16)}
    try:
        assert_accurate(flash, ATTENTION, partial(compiled, causal=True), partial(plain, causal=True), inputs)
    finally:
        torch.compiler.reset()


def test_sinks_of_the_wrong_shape_are_named():
    query = torch.zeros(1, 2, 3, 8)

    with pytest.raises(ValueError, match=r"sinks must have an entry for each of 2 heads, not shape \(3,\)"):
        ops.attention(query, query, query, sinks=torch.zeros(3))
