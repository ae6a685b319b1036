"""Our flash attention, by the accuracy rule. The emulator gets small sizes, and the GPU many tiles."""

from functools import partial

import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from attention_cases import MASKS, check, inputs_of, plain
from op_target import ATTENTION, BF16, FP16, FP32, dtype_name
from tensor_layouts import LAYOUTS, gradient_of_a_sum
from test_cuda_graphs import capture

from mfuse import ops

both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=dtype_name)
both_widths = pytest.mark.parametrize("width", [64, 128])


def length_on(target):
    return 901 if target.device == "cuda" else 29


def small(target, dtype=BF16, **sizes):
    return inputs_of(target, dtype, **{"heads": 2, "queries": length_on(target)} | sizes)


@both_dtypes
@both_widths
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [6, 2, 1])
def test_types_head_sizes_and_groups(flash, dtype, width, causal, key_heads):
    check(flash, small(flash, dtype, heads=6, key_heads=key_heads, width=width), causal=causal)


@both_widths
@pytest.mark.parametrize("mask", MASKS)
def test_masks(flash, width, mask):
    check(flash, small(flash, width=width, key_heads=1), **MASKS[mask](flash, length_on(flash)))


@both_widths
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 9}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 70), (70, 1), (13, 41), (41, 13)])
def test_short_and_unequal_lengths(flash, width, options, queries, keys):
    inputs = small(flash, width=width, queries=queries, keys=keys)
    if keys == 1 or (queries == 1 and "causal" in options):
        # With one key in sight these gradients are exactly 0, and the rule would allow no rounding at all.
        inputs["query"], inputs["key"] = inputs["query"].detach(), inputs["key"].detach()

    check(flash, inputs, **options)


@both_widths
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 128}, {"window": 129}], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(64, 64), (127, 127), (128, 128), (129, 129), (193, 193), (256, 256), (300, 1025), (1025, 300)],
)
def test_lengths_around_the_edges_of_tiles(hopper, width, options, queries, keys):
    check(hopper, small(hopper, width=width, queries=queries, keys=keys), **options)


@both_widths
@pytest.mark.parametrize("mask", ["causal", "causal window", "packed"])
def test_more_tiles_than_multiprocessors(hopper, width, mask):
    check(hopper, small(hopper, width=width, heads=8, key_heads=2, queries=4099), **MASKS[mask](hopper, 4099))


@both_dtypes
@both_widths
@pytest.mark.parametrize("softcap", [1.5, 50.0])
@pytest.mark.parametrize("mask", ["none", "causal window", "packed"])
def test_soft_cap(flash, dtype, width, softcap, mask):
    check(flash, small(flash, dtype, width=width), softcap=softcap, scale=0.4, **MASKS[mask](flash, length_on(flash)))


@pytest.mark.parametrize("scale", [0.3, 0, -0.25])
def test_any_scale(flash, scale):
    check(flash, small(flash), scale=scale, causal=True)


@both_widths
@pytest.mark.parametrize("sign", [-1, 1], ids=["very negative", "very positive"])
def test_scores_far_from_zero(flash, width, sign):
    inputs = small(flash, width=width)
    inputs["query"].detach()[..., 0], inputs["key"].detach()[..., 0] = 64, sign * 64

    check(flash, inputs, causal=True)


def test_a_query_that_sees_no_key_gives_and_gets_zeros(flash):
    lengths = torch.tensor([0, 5], device=flash.device)

    results = check(flash, small(flash), key_lengths=lengths)

    assert not any(tensor[0].any() for tensor in results.values())
    assert not results["gradient of key"][1, :, 5:].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(flash, layout):
    check(flash, {name: layout(tensor) for name, tensor in small(flash).items()}, grad_layout=layout, causal=True)


def test_the_gradient_of_a_sum(flash):
    check(flash, small(flash), grad_layout=gradient_of_a_sum)


def test_parts_of_one_projection_are_read_in_place_and_the_result_needs_no_copy(flash):
    joint = flash.normal((2, length_on(flash), 3 * 128), BF16)
    query, key, value = (part.unflatten(-1, (2, 64)).transpose(1, 2) for part in joint.split(128, -1))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        mixed = ops.attention(query, key, value, causal=True)

    assert "aten::copy_" not in {event.name for event in profile.events()}
    assert mixed.transpose(1, 2).is_contiguous()
    assert torch.equal(mixed, ops.attention(query.contiguous(), key.contiguous(), value.contiguous(), causal=True))


def test_offsets_past_two_to_the_31(hopper):
    inputs = small(hopper, queries=200)
    room = torch.empty(2**31 + 2**20, dtype=BF16, device=hopper.device)
    for index, (name, tensor) in enumerate(inputs.items()):
        far = room.as_strided(tensor.shape, (2**31 + 8, *tensor.stride()[1:]), index * tensor.numel())
        inputs[name] = far.detach().copy_(tensor.detach()).requires_grad_()

    check(hopper, inputs, causal=True)


def test_more_than_65535_rows_of_the_batch(hopper):
    check(hopper, small(hopper, batch=65537, heads=1, queries=3))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0, "keys": 5}], ids=str)
def test_no_rows(kernels, sizes):
    inputs = small(kernels, **sizes)

    results = both_passes(ops.attention, inputs, lambda outputs: [torch.ones_like(outputs[0])])

    assert results["output 0"].shape == inputs["query"].shape
    assert not results["gradient of key"].any()


def test_fp32_inputs_under_autocast(flash):
    inputs = small(flash, FP32)

    with flash.launching(ATTENTION[:1]), torch.autocast(flash.device, BF16):
        mixed = ops.attention(**inputs)

    assert torch.equal(mixed, ops.attention(**{name: tensor.bfloat16() for name, tensor in inputs.items()}))


def test_an_input_or_the_result_overwritten_before_backward_is_an_error(flash):
    inputs = {name: tensor * 1 for name, tensor in small(flash).items()}
    for overwrite in (lambda mixed: mixed.mul_(2), lambda _: inputs["key"].mul_(2)):
        mixed = ops.attention(**inputs)
        overwrite(mixed)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            mixed.sum().backward()


@both_widths
@pytest.mark.parametrize("mask", ["none", "causal", "causal window", "packed", "any spans"])
def test_the_deterministic_backward_is_accurate_and_repeats_to_the_bit(flash, width, mask):
    length = 2050 if flash.device == "cuda" else length_on(flash)
    inputs, options = small(flash, width=width, heads=4, key_heads=2, queries=length), MASKS[mask](flash, length)
    check(flash, inputs, deterministic=True, **options)
    out_grad = flash.normal(inputs["query"].shape, BF16)

    run = partial(both_passes, partial(ops.attention, deterministic=True, **options), inputs, lambda _: [out_grad])

    first = run()
    for _ in range(flash.rows(1) // 4 + 1):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)


def test_pytorchs_deterministic_mode_is_honoured(hopper, monkeypatch):
    monkeypatch.setenv("MFUSE_ATTENTION", "auto")
    inputs = small(hopper, heads=8, queries=4096)
    out_grad = hopper.normal(inputs["query"].shape, BF16)
    expected = both_passes(partial(ops.attention, deterministic=True), inputs, lambda _: [out_grad])

    torch.use_deterministic_algorithms(True)
    try:
        found = both_passes(ops.attention, inputs, lambda _: [out_grad])
    finally:
        torch.use_deterministic_algorithms(False)

    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_under_torch_compile(flash, dynamic):
    compiled = torch.compile(lambda **all: ops.attention(**all), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    try:
        for length in (19, 23)[: 1 + dynamic]:
            options = MASKS["all at once"](flash, length) | {"softcap": 3.0, "causal": True}
            inputs = small(flash, queries=length, key_heads=1)
            assert_accurate(flash, ATTENTION, partial(compiled, **options), partial(plain, **options), inputs)
    finally:
        torch.compiler.reset()


def test_a_cuda_graph_reads_new_inputs_and_new_documents(hopper):
    inputs, documents = small(hopper), MASKS["packed"](hopper, length_on(hopper))["documents"]
    out_grad = hopper.normal(inputs["query"].shape, BF16)
    function = partial(ops.attention, documents=documents, deterministic=True)
    graph, replayed = capture(hopper, ATTENTION, lambda: both_passes(function, inputs, lambda _: [out_grad]))

    documents.copy_(documents.flip(1))
    for name, tensor in small(hopper).items():
        inputs[name].detach().copy_(tensor.detach())
    graph.replay()

    torch.testing.assert_close(replayed, both_passes(function, inputs, lambda _: [out_grad]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "executed", "model"),
    [({}, 1, 1), ({"causal": True}, 1 / 2, 1), ({"causal": True, "window": 8}, 7 / 32, 1 / 4)],
    ids=str,
)
def test_a_profile_shows_its_flops(flash, options, executed, model):
    inputs = small(flash, queries=32)
    whole = 4 * inputs["query"].numel() * 32

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.attention(**inputs, **options).sum().backward()

    forward, backward = (event.name for event in profile.events() if event.name.startswith("mfuse::attention"))
    assert f"kind=attention flops={whole * executed:.0f} model_flops={whole * model:.0f} " in forward
    assert f"flops={2.5 * whole * executed:.0f} model_flops={2 * whole * model:.0f} " in backward
