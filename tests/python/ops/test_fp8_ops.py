"""FP8's casts against their reference, and its layers against the per-tensor recipe in fp64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from op_target import BF16, FP16, FP32

import mfuse
from mfuse.ops import activation, lora
from mfuse.ops.fp8 import mlp
from mfuse.ops.fp8.projection import project
from mfuse.ops.linear import cublaslt, fp8_cast, fp8_gemm
from mfuse.ops.linear.fp8_cast import E4M3, E5M2, Layouts
from mfuse.ops.mlp import Spec

BOTH = Layouts(True, True)


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return "cuda" if request.param == "cuda" else "cpu"


def normal(*shape, device, dtype=BF16, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + 1000 * seed)
    return torch.randn(shape, generator=generator).to(device, dtype)


def distance(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def gradients(function, inputs, out_grad):
    """The result, and then each input's gradient."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, out_grad.to(out.dtype))]


def linear(x, weight, *bias):
    return project(x, x.dtype, (len(weight),), 1, weight, *bias)[0]


def rounded(x, fp8):
    """The per-tensor recipe's operand, as torchao defines it."""
    factor = torch.finfo(fp8).max / x.abs().max().double().clamp(min=1e-12)
    return (x.double() * factor).float().to(fp8).double() / factor


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.float().cpu(), theirs.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "fp8"), [(1, 16, BF16, E4M3), (131, 144, FP16, E5M2), (250, 48, FP32, E4M3)], ids=str
)
def test_a_cast_has_the_references_bits(kernel_device, rows, width, dtype, fp8):
    x = normal(rows, width + 8, device=kernel_device, dtype=dtype)[:, 8:]
    x *= torch.logspace(-6, 2, width).to(x)
    expected_sums = x.double().sum(0)
    assert distance(fp8_cast.cast(x, fp8, BOTH, FP32)[1], expected_sums) < 1e-6
    x[0, 1], x[-1, 2], x[0, 3] = torch.inf, -torch.inf, torch.nan

    assert_same(fp8_cast.cast(x, fp8, BOTH)[0], fp8_cast.reference(x.cpu(), fp8, BOTH))


def test_weights_are_cast_as_one_matrix_in_any_layout(kernel_device):
    first, second = normal(16, 32, device=kernel_device), normal(48 * 32 + 1, device=kernel_device)[1:].view(48, 32) * 3
    unaligned = torch.cat([first.flatten()[:1], first.flatten()])[1:].view_as(first)
    for weights in ([unaligned, second], [second.t()]):
        expected = fp8_cast.reference(torch.cat(weights).cpu(), E4M3, BOTH)
        assert_same(fp8_cast.cast_weights(weights, BOTH), expected)


@pytest.mark.gpu
def test_a_cast_reaches_past_2_to_the_31_elements():
    x = torch.zeros(65537, 32768, dtype=BF16, device="cuda")
    x[-1, -2:] = torch.tensor([-1.0, 2.0])
    cast, _ = fp8_cast.cast(x, E4M3, BOTH)
    assert cast.rows[-1, -2:].float().tolist() == cast.columns[-2:, 65536].float().tolist() == [-224, 448]


@pytest.mark.parametrize("case", ["normal", "outliers", "tiny"])
def test_a_layers_error_is_that_of_the_per_tensor_recipe(place, case):
    x, weight, out_grad = (normal(*shape, device=place) for shape in [(70, 64), (48, 64), (70, 48)])
    if case == "outliers":
        x[:, 5] *= 300
        weight[3, 7], out_grad[9, 9] = 1000, 1e5
    if case == "tiny":
        out_grad *= 1e-11
    x8, weight8, grad8 = rounded(x, E4M3), rounded(weight, E4M3), rounded(out_grad, E5M2)
    recipe = x8 @ weight8.t(), grad8 @ weight8, grad8.t() @ x8
    exact = gradients(F.linear, [x.double(), weight.double()], out_grad)

    for ours, theirs, truth in zip(gradients(linear, [x, weight], out_grad), recipe, exact, strict=True):
        assert distance(ours, theirs) < 0.02  # a tie may round the other way
        assert distance(ours, truth) <= 1.05 * distance(theirs.to(BF16), truth)


@pytest.mark.parametrize("zero", range(3))
def test_a_tensor_of_zeros_gives_zeros(place, zero):
    x, weight, out_grad = given = [normal(*shape, device=place) for shape in [(20, 32), (16, 32), (20, 16)]]
    given[zero].zero_()
    expected = gradients(F.linear, [x, weight], out_grad)
    for ours, theirs in zip(gradients(linear, [x, weight], out_grad), expected, strict=True):
        assert distance(ours, theirs) < 0.1 if theirs.any() else not ours.any()


@pytest.mark.parametrize("spoilt", range(3))
def test_an_overflow_reaches_the_same_elements_as_in_16_bits(place, spoilt):
    x, weight, out_grad = given = [normal(*shape, device=place) for shape in [(20, 32), (16, 32), (20, 16)]]
    given[spoilt][3, 5] = torch.inf
    expected = gradients(F.linear, [x.float(), weight.float()], out_grad)
    for ours, theirs in zip(gradients(linear, [x, weight], out_grad), expected, strict=True):
        assert torch.equal(ours.isfinite(), theirs.isfinite())
        assert distance(ours[ours.isfinite()], theirs[theirs.isfinite()]) < 0.1


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BF16, BF16), (FP16, FP32), (FP32, FP32)], ids=str)
def test_joined_layers_give_an_unused_one_no_gradient(place, dtype, weight_dtype):
    x = normal(3, 7, 32, device=place, dtype=dtype)
    shapes = (16, 32), (48, 32), (16,), (48,)
    parameters = [normal(*shape, device=place, dtype=weight_dtype).requires_grad_() for shape in shapes]
    exact = [each.detach().double() for each in (x, *parameters[1::2])]
    out = project(x.requires_grad_(), dtype, (16, 48), 2, *parameters)[1]
    out.sum().backward()

    assert parameters[0].grad is parameters[2].grad is None
    actual = out, x.grad, parameters[1].grad, parameters[3].grad
    assert [each.dtype for each in actual] == [dtype, dtype, weight_dtype, weight_dtype]
    assert max(map(distance, actual, gradients(F.linear, exact, torch.ones_like(out)))) < 0.06


def test_a_column_major_weight_gets_its_gradient_in_its_own_layout(place):
    x, weight, out_grad = normal(9, 32, device=place), normal(32, 48, device=place).t(), normal(9, 48, device=place)
    actual = gradients(linear, [x, weight], out_grad)
    assert actual[2].stride() == weight.stride()
    assert max(map(distance, actual, gradients(linear, [x, weight.contiguous()], out_grad))) < 0.01


def test_adapters_add_their_exact_share_to_a_frozen_layer_in_fp8(place):
    x, weight, out_grad = (normal(*shape, device=place) for shape in [(21, 32), (48, 32), (21, 48)])
    inputs = [x, normal(4, 32, device=place) / 8, normal(48, 4, device=place) / 8]

    def adapted(x, down, up):
        return lora.adapted(x, BF16, 2.0, 0.0, weight, None, down, up, in_fp8=True)[0]

    expected = gradients(lambda x, down, up: linear(x, weight) + 2 * x @ down.t() @ up.t(), inputs, out_grad)
    assert max(map(distance, gradients(adapted, inputs, out_grad), expected)) < 0.01


def mlp_operands(packing, device, weight_dtype=BF16):
    height = 144 if packing == activation.UNPACKED else 288
    shapes = (144,), (32, 144), (32,), (height, 32)
    return [normal(2, 67, 32, device=device), *(normal(*s, device=device, dtype=weight_dtype) / 5 for s in shapes)]


def feed_forward(spec, x, bias, *others):
    return mlp.feed_forward(spec, x, bias, None, *others)[0]


def mlp_in_steps(layer, spec, x, bias, down, down_bias, weight):
    arguments = layer(x, weight, mlp._stacked_bias(bias, None, spec.packing))
    return layer(activation.reference(arguments, None, None, None, *spec[1:]), down, down_bias)


@pytest.mark.parametrize(
    ("name", "packing", "weight_dtype"),
    [
        ("silu", activation.GATE_FIRST, BF16),
        ("relu_squared", activation.GATE_SECOND, FP32),
        ("gelu", activation.UNPACKED, BF16),
    ],
    ids=str,
)
def test_an_activation_in_the_casts_gives_what_it_does_as_a_pass(kernel_device, name, packing, weight_dtype):
    spec, inputs = Spec(BF16, name, packing), mlp_operands(packing, kernel_device, weight_dtype)
    out_grad, before = normal(2, 67, 32, device=kernel_device, seed=1), mfuse.ops.launch_counts()
    actual = gradients(functools.partial(feed_forward, spec), inputs, out_grad)

    assert mfuse.ops.launch_counts().get("activation_forward") == before.get("activation_forward")
    expected = gradients(functools.partial(mlp_in_steps, linear, spec), inputs, out_grad)
    assert max(map(distance, actual, expected)) < 0.02
    with torch.no_grad():
        assert torch.equal(feed_forward(spec, *inputs), actual[0])


@pytest.mark.parametrize(
    ("weight_dtype", "learning"), [(BF16, range(5)), (FP32, range(5)), (BF16, [0]), (BF16, [2, 4])]
)
def test_second_derivatives_are_those_of_the_unrounded_mlp(place, weight_dtype, learning):
    def penalty_gradients(function, inputs):
        leaves = [inputs[index].requires_grad_() for index in learning]
        grads = torch.autograd.grad(function(*inputs).float().square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.float().square().sum() for each in grads), leaves)

    spec = Spec(BF16, "silu", activation.GATE_FIRST)
    inputs = mlp_operands(spec.packing, place, weight_dtype)
    inputs[0] = inputs[0][0, :20]
    expected = penalty_gradients(functools.partial(mlp_in_steps, F.linear, spec), [each.double() for each in inputs])
    assert max(map(distance, penalty_gradients(functools.partial(feed_forward, spec), inputs), expected)) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "dtype"), [(E4M3, BF16), (E4M3, FP16), (E5M2, BF16), (E5M2, FP32)], ids=str)
def test_a_plan_and_pytorch_both_give_the_product(fp8, dtype, monkeypatch):
    left = fp8_cast.cast(normal(1001, 2048, device="cuda") * 3, fp8, BOTH)[0]
    right = fp8_cast.cast_weights([normal(2048, 512, device="cuda") / 70], BOTH)
    bias, total = normal(512, device="cuda", dtype=dtype), normal(1001, 512, device="cuda", dtype=dtype)
    expected = (left.rows.double() * left.scale) @ (right.rows.double() * right.scale) + bias + total
    before = mfuse.ops.launch_counts().get("cublaslt_gemm", 0)

    assert distance(fp8_gemm.gemm(left, right, dtype, bias, total.clone()), expected) < 0.01
    monkeypatch.setattr(cublaslt, "is_allowed", lambda: False)
    assert distance(fp8_gemm.gemm(left, right, dtype, bias, total.clone()), expected) < 0.01
    assert mfuse.ops.launch_counts()["cublaslt_gemm"] == before + 1
