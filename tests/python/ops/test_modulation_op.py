"""The adaptive norm and its gated residual, against the accuracy rule."""

from functools import partial

import pytest
import torch
from accuracy_rule import assert_accurate, assert_all_within_rule, both_passes
from modulation_cases import FAST_DTYPES, KERNELS, PARTS, draw, ours, plain
from op_target import BF16, FP32
from tensor_layouts import unaligned

from mfuse._runtime import abi

every_part = pytest.mark.parametrize("parts", PARTS)


def check(target, inputs, *, sample_axes=1, grad_layout=lambda grad: grad, **options):
    fused, pytorch = partial(ours, sample_axes=sample_axes, **options), partial(plain, **options)
    return assert_accurate(target, KERNELS, fused, pytorch, inputs, grad_layout=grad_layout)


@every_part
@pytest.mark.parametrize(("branch", "stream"), FAST_DTYPES, ids=str)
def test_every_dtype(target, parts, branch, stream):
    check(target, draw(target, parts, (2, target.rows(4), 1152), branch, stream), out_dtype=branch)


# Narrow rows share a warp. The others are ragged, the widest that are staged, or streamed.
@pytest.mark.parametrize(
    ("parts", "width"),
    [
        *(("both", width) for width in (72, 203, 4096, 8203)),
        *((parts, width) for parts in ("gate", "ungated") for width in (203, 8192)),
    ],
)
def test_widths(kernels, parts, width):
    check(kernels, draw(kernels, parts, (2, kernels.rows(3), width)))


@pytest.mark.parametrize("shape", [(1, 70, 256), (2, 45, 256), (7, 19, 256), (14, 2, 256), (5, 1, 256)], ids=str)
def test_any_split_into_samples(kernels, shape):
    check(kernels, draw(kernels, "both", shape))


@pytest.mark.parametrize("sample_axes", [1, 2])
def test_several_axes_of_samples_or_tokens(target, sample_axes):
    check(target, draw(target, "both", (2, 2, 3, 256), sample_axes=sample_axes), sample_axes=sample_axes)


@pytest.mark.parametrize("shape", [(256,), (1, 1, 256)], ids=str)
@pytest.mark.parametrize("name", ["gate", "scale", "shift"])
def test_a_vector_that_the_samples_share(target, name, shape):
    check(target, draw(target, "both", (2, 5, 256)) | {name: target.leaf(shape, BF16, std=0.5)})


def test_rms_norm_without_shift_or_bias(target):
    inputs = draw(target, "both", (2, 5, 256))
    del inputs["shift"], inputs["x_bias"]

    check(target, inputs, rms=True)


def test_fp32_vectors_beside_bf16_rows(target):
    inputs = draw(target, "both", (2, 5, 256))

    check(target, {name: each.float() if each.numel() <= 512 else each for name, each in inputs.items()})


def sequence_first(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() == 3 else tensor


def later_tokens(tensor):
    return torch.cat([tensor, tensor], 1)[:, tensor.shape[1] :] if tensor.dim() == 3 else tensor


@pytest.mark.parametrize("layout", [unaligned, sequence_first, later_tokens])
def test_layouts(kernels, layout):
    inputs = {name: layout(each) for name, each in draw(kernels, "both", (2, 5, 256)).items()}

    check(kernels, inputs, grad_layout=layout)


@pytest.mark.parametrize("learned", PARTS["both"])
def test_only_one_input_learns(kernels, learned):
    inputs = draw(kernels, "both", (2, 5, 256))
    inputs = {name: each.detach().requires_grad_(name == learned) for name, each in inputs.items()}

    assert_accurate(kernels, KERNELS, lambda **given: ours(**given)[0], lambda **given: plain(**given)[0], inputs)


@pytest.mark.parametrize("parts", ["both", "norm", "ungated"])
@pytest.mark.parametrize("used", [0, 1], ids=["out", "sum"])
def test_an_unused_result_sends_no_gradient(kernels, parts, used):
    inputs = draw(kernels, parts, (2, 5, 256), FP32, FP32)
    grad = kernels.normal((2, 5, 256), FP32)

    found, expected = (
        torch.autograd.grad(function(**inputs, out_dtype=FP32)[used], list(inputs.values()), grad, allow_unused=True)
        for function in (ours, plain)
    )

    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_one_plus_scale_is_rounded_as_in_the_model(target):
    inputs = draw(target, "norm", (2, 5, 256), BF16, FP32)

    found, expected = (function(**inputs, out_dtype=FP32)[0] for function in (ours, plain))

    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@every_part
def test_second_derivatives(kernels, parts):
    inputs = draw(kernels, parts, (2, 3, 256), FP32, FP32)

    def penalty(function, **given):
        loss = sum(each.sin().sum() for each in function(**given, out_dtype=FP32))
        return torch.autograd.grad(loss, list(given.values()), create_graph=True)

    found, expected = (
        both_passes(partial(penalty, function), given, lambda outs: [each.detach().cos() for each in outs])
        for function, given in ((ours, inputs), (plain, {name: each.double() for name, each in inputs.items()}))
    )

    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, check_dtype=False)


def test_the_sums_are_deterministic(kernels):
    inputs = draw(kernels, "both", (3, kernels.rows(11), 256))

    first, second = (both_passes(ours, inputs, lambda outs: [each.detach() for each in outs]) for _ in range(2))

    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_gated_sum_is_not_saved(kernels):
    inputs, saved = draw(kernels, "both", (2, 5, 256)), []

    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing):
        ours(**inputs)

    large = {each.data_ptr() for each in saved if each.shape == (2, 5, 256)}
    assert large == {inputs["x"].data_ptr(), inputs["residual"].data_ptr()}


def test_too_many_samples_for_the_grid(kernels):
    inputs = draw(kernels, "gate", (abi.MOST_SAMPLES + 1, 2, 8))

    with kernels.falling_back("modulation", "65535 samples"):
        found = both_passes(ours, inputs, lambda outs: [torch.ones_like(each) for each in outs])

    others = (
        both_passes(plain, given, lambda outs: [torch.ones_like(each) for each in outs])
        for given in (inputs, {name: each.double() for name, each in inputs.items()})
    )
    assert_all_within_rule(found, *others)
