"""The kernels around the delta rule: the causal convolution, the gated norm, and the gates."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accuracy_rule import assert_accurate, both_passes
from op_target import BF16, FP16, FP32, every_dtype
from tensor_layouts import unaligned

import mfuse
from mfuse import ops
from mfuse.ops import projection
from mfuse.ops.delta.conv import Spec, convolve
from mfuse.ops.delta.gated_norm import gated_norm
from mfuse.ops.delta.gates import decay_gates
from mfuse.ops.norm import RMS_NORM, Formula

CONV = ("causal_conv_forward", "causal_conv_backward")
GATED_NORM = ("gated_norm_forward", "gated_norm_backward")
GATES = ("decay_gates_forward", "decay_gates_backward")
EPS = 1e-5


def plain_conv(x, weight, bias=None, silu=True):
    bias = None if bias is None else bias.to(x.dtype)
    out = F.conv1d(x.mT, weight[:, None].to(x.dtype), bias, padding=weight.shape[1] - 1, groups=x.shape[2])
    return (F.silu if silu else torch.clone)(out[..., : x.shape[1]]).mT


def plain_parts(spec, **inputs):
    def unit(part, width):
        heads = part.unflatten(-1, (-1, width))
        return (heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).flatten(-2)

    pairs = zip(plain_conv(**inputs, silu=spec.silu).split(spec.widths, -1), spec.head_widths, strict=True)
    return tuple(unit(part, width) if width else part for part, width in pairs)


def our_parts(spec, x, weight, bias=None):
    return convolve(x, weight, bias, None, spec)[0]


def plain_gated_norm(x, gate, weight, offset=0.0):
    wide = x.to(torch.promote_types(x.dtype, FP32))
    normed = (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype) * (weight + offset)
    return (normed * F.silu(gate.to(wide.dtype))).to(x.dtype)


def our_gated_norm(x, gate, weight, offset=0.0):
    return gated_norm(x, gate, weight, Formula(RMS_NORM, EPS, weight_offset=offset))[0]


def plain_gates(a, a_bias, log_rate, b=None):
    wide = torch.promote_types(a.dtype, FP32)
    g = -log_rate.to(wide).exp() * F.softplus(a.to(wide) + a_bias)
    return (g,) if b is None else (g, b.sigmoid())


def our_gates(a, a_bias, log_rate, b=None):
    return decay_gates(a, a_bias, log_rate, b, FP32)[0]


@pytest.fixture(autouse=True)
def _convolutions_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def conv_inputs(target, shape, dtype, taps=4, weight_dtype=FP32, has_bias=False):
    """The input is a part of a wider projection."""
    *leading, channels = shape
    inputs = {
        "x": target.leaf((*leading, channels + 24), dtype)[..., 8:-16],
        "weight": target.leaf((channels, taps), weight_dtype, std=0.5),
    }
    return inputs | ({"bias": target.leaf((channels,), weight_dtype)} if has_bias else {})


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "taps", "has_bias", "spec"),
    [
        (BF16, BF16, 4, False, Spec((256, 128, 40), (128, 64, 0), True)),
        (BF16, FP32, 2, True, Spec((1032, 8), (0, 8), False)),
        (FP16, FP16, 3, True, Spec((256,), (256,), True)),
        (FP16, FP32, 4, False, Spec((24,), (0,), False)),
        (FP32, FP32, 4, True, Spec((128, 16, 12), (128, 8, 0), True)),
        (FP32, FP32, 1, False, Spec((516,), (0,), True)),
    ],
)
def test_convolution(target, dtype, weight_dtype, taps, has_bias, spec):
    inputs = conv_inputs(target, (2, target.rows(19), sum(spec.widths)), dtype, taps, weight_dtype, has_bias)
    assert_accurate(target, CONV, partial(our_parts, spec), partial(plain_parts, spec), inputs)


# Strips have at least 16 rows, so the last has one, two or three.
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (17, 1), (9, 2), (1, 19), (3, 43)])
def test_convolution_of_sequences_that_end_anywhere_in_a_strip(kernels, batch, length):
    inputs = conv_inputs(kernels, (batch, length, 64), BF16)
    assert_accurate(kernels, CONV, partial(ops.causal_conv, silu=True), plain_conv, inputs)


def test_convolution_restarts_at_each_document(target):
    edges = [0, 1, 3, 3, 15, 17, 18, 40]
    boundaries = torch.tensor(edges, device=target.device)

    def by_document(x, **others):
        return torch.cat([plain_conv(x[:, a:b], **others) for a, b in itertools.pairwise(edges) if a < b], 1)

    packed = partial(ops.causal_conv, silu=True, cu_seqlens=boundaries)
    inputs = conv_inputs(target, (1, 40, 64), BF16, has_bias=True)
    assert_accurate(target, CONV, packed, by_document, inputs)

    with torch.no_grad():
        inputs["x"][0, 14] = torch.nan
    results = both_passes(packed, inputs, lambda outs: [torch.ones_like(outs[0])])
    assert results["output 0"][0].isnan().any(-1).nonzero().tolist() == [[14]]
    assert results["gradient of x"][0].isnan().any(-1).nonzero()[:, 0].tolist() == [11, 12, 13, 14]


def test_convolution_of_other_layouts_with_a_frozen_weight(kernels):
    inputs = {
        "x": kernels.leaf((20, 2, 64), BF16).transpose(0, 1),
        "weight": kernels.normal((3, 64), BF16).t(),
        "bias": kernels.leaf((65,), BF16)[1:],
    }
    assert_accurate(kernels, CONV, partial(ops.causal_conv, silu=True), plain_conv, inputs, grad_layout=unaligned)


def test_convolution_with_an_unused_part(kernels):
    spec, inputs = Spec((64, 64), (64, 0), True), conv_inputs(kernels, (2, kernels.rows(9), 128), BF16)
    ours, theirs = (lambda run=run, **given: run(spec, **given)[0] for run in (our_parts, plain_parts))
    assert_accurate(kernels, CONV, ours, theirs, inputs)


@pytest.mark.parametrize(("channels", "taps", "reason"), [(12, 4, "16 bytes"), (16, 5, "4 taps")])
def test_convolution_falls_back(kernels, channels, taps, reason):
    inputs = conv_inputs(kernels, (2, 9, channels), BF16, taps)
    with kernels.falling_back("causal_conv", reason):
        out = ops.causal_conv(**inputs, silu=True)
    torch.testing.assert_close(out, plain_conv(**inputs | {"x": inputs["x"].float()}).to(BF16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(5, 8)}, "x must have shape"),
        ({"weight": torch.zeros(8, 1, 4)}, "weight must have shape"),
        ({"bias": torch.zeros(4)}, "bias must have shape"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "must run from 0"),
        ({"cu_seqlens": torch.tensor([0, 3, 2, 5])}, "never decrease"),
        ({"cu_seqlens": torch.tensor([0, 5]), "x": torch.zeros(2, 5, 8)}, "one row"),
    ],
)
def test_convolution_names_a_wrong_argument(change, message):
    with pytest.raises(ValueError, match=message):
        ops.causal_conv(**{"x": torch.zeros(1, 5, 8), "weight": torch.zeros(8, 4)} | change)


def test_the_meter_counts_a_model_that_passes_boundaries():
    class Model(torch.nn.Linear):
        def forward(self, x, boundaries):
            return ops.causal_conv(super().forward(x), torch.ones(8, 4), cu_seqlens=boundaries)

    meter = mfuse.Meter(model := Model(8, 8))
    model(torch.ones(1, 5, 8), torch.tensor([0, 2, 5])).sum().backward()
    meter.step(5)
    assert meter.flops_per_token == 4 * 8 * 8


def test_convolution_under_torch_compile(kernels):
    run = partial(ops.causal_conv, silu=True, cu_seqlens=torch.tensor([0, 2, 20], device=kernels.device))
    inputs = conv_inputs(kernels, (1, 20, 16), BF16, has_bias=True)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    found, expected = (both_passes(each, inputs, lambda outs: [outs[0].detach()]) for each in (compiled, run))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "width", "offset"),
    [(BF16, BF16, 128, 0.0), (BF16, FP32, 96, 1.0), (FP16, FP16, 256, 0.0), (FP32, FP32, 128, 0.0), (BF16, FP32, 8, 0)],
)
def test_gated_norm(target, dtype, weight_dtype, width, offset):
    tokens = target.rows(70)
    inputs = {
        "x": target.leaf((tokens, 3, width), dtype, mean=0.5, std=3),
        "gate": target.leaf((tokens, 5, width), dtype, std=3)[:, 1:-1],
        "weight": target.leaf((width + 1,), weight_dtype)[1:],
    }
    functions = (partial(each, offset=offset) for each in (our_gated_norm, plain_gated_norm))
    assert_accurate(target, GATED_NORM, *functions, inputs)


def test_gated_norm_of_misaligned_heads_with_a_frozen_weight(kernels):
    x, gate = (unaligned(kernels.leaf((kernels.rows(9), 2, 64), BF16)) for _ in range(2))
    inputs = {"x": x, "gate": gate, "weight": kernels.normal((64,), BF16)}
    assert_accurate(kernels, GATED_NORM, our_gated_norm, plain_gated_norm, inputs, grad_layout=unaligned)


@every_dtype
@pytest.mark.parametrize(("heads", "has_beta"), [(16, True), (35, False)])
def test_gates(target, dtype, heads, has_beta):
    both = target.leaf((2, target.rows(21), 2 * heads), dtype, std=9)  # some pass softplus's threshold
    inputs = {"a": both[..., heads:], "a_bias": target.leaf((heads,), dtype), "log_rate": target.leaf((heads,), FP32)}
    assert_accurate(target, GATES, our_gates, plain_gates, inputs | ({"b": both[..., :heads]} if has_beta else {}))


def test_an_unused_decay_gives_its_weights_no_gradient(kernels):
    a, b, a_bias, log_rate = (kernels.leaf(shape, FP32) for shape in [(1, 3, 4)] * 2 + [(4,)] * 2)
    our_gates(a, a_bias, log_rate, b)[1].sum().backward()
    assert a.grad is a_bias.grad is log_rate.grad is None
    torch.testing.assert_close(b.grad, b.sigmoid() * (1 - b.sigmoid()))


def around_the_rule(parts, conv, norm, gates, weight, norm_weight, a_bias, log_rate):
    qkv, z, b, a = parts
    q, k, v = conv(Spec((16, 16, 32), (8, 8, 0), True), x=qkv, weight=weight)
    g, beta = gates(a, a_bias, log_rate, b)
    mixed = (v * torch.cat((q, k), -1)).unflatten(-1, (4, 8)) * (g.exp() * beta)[..., None]
    return norm(mixed, z.unflatten(-1, (4, 8)), norm_weight)


def layer(is_ours, x, matrix, **weights):
    widths = (64, 32, 4, 4)
    if is_ours:
        parts = projection.project(x, FP32, widths, 1, matrix)
        return around_the_rule(parts, our_parts, our_gated_norm, our_gates, **weights)
    return around_the_rule(F.linear(x, matrix).split(widths, -1), plain_parts, plain_gated_norm, plain_gates, **weights)


def layer_inputs(kernels):
    shapes = {"x": (2, 9, 8), "matrix": (104, 8), "weight": (64, 4), "norm_weight": (8,), "a_bias": (4,)}
    return {name: kernels.leaf(shape, FP32, std=0.5) for name, shape in (shapes | {"log_rate": (4,)}).items()}


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_gradients_are_written_side_by_side_for_a_joint_projection(kernels):
    inputs, joins = layer_inputs(kernels), ops.launch_counts().get("join_columns", 0)
    with kernels.launching(CONV + GATED_NORM + GATES):
        ours, theirs = (both_passes(partial(layer, each), inputs, lambda outs: [outs[0].cos()]) for each in (1, 0))
    assert_close(ours.values(), theirs.values())
    assert ops.launch_counts().get("join_columns", 0) == joins


def test_second_derivatives(kernels):
    inputs = layer_inputs(kernels)

    def penalty_gradients(is_ours):
        grads = torch.autograd.grad(layer(is_ours, **inputs).sin().sum(), list(inputs.values()), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), list(inputs.values()))

    assert_close(penalty_gradients(True), penalty_gradients(False))


def test_a_layer_of_real_size_is_accurate_and_deterministic(gpu):
    spec = Spec((2048, 2048, 2048), (128, 128, 0), True)
    inputs = conv_inputs(gpu, (2, 1000, 6144), BF16, weight_dtype=BF16)
    runs = []
    for _ in range(2):
        gpu.reseed(1)
        runs.append(assert_accurate(gpu, CONV, partial(our_parts, spec), partial(plain_parts, spec), inputs))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
