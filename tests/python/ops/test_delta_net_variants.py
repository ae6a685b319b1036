"""Reaches every instantiation of the kernels around the delta rule. scripts/sanitize runs this file."""

from functools import partial

import pytest
import torch
from op_target import FP32, every_dtype
from test_delta_net_ops import CONV, GATED_NORM, GATES, conv_inputs, our_gated_norm, our_gates, our_parts
from test_every_variant import run

from mfuse import ops
from mfuse.ops.delta.conv import Spec


# The parts end inside a warp, and in a second tile. The last strip has one row.
@every_dtype
@pytest.mark.parametrize(("taps", "has_bias"), [(4, False), (3, True)])
def test_convolution(gpu, dtype, taps, has_bias):
    spec = Spec((128, 64, 1032), (128, 64, 0), True)
    inputs = conv_inputs(gpu, (3, 11, sum(spec.widths)), dtype, taps, has_bias=has_bias)
    run(gpu, CONV, partial(our_parts, spec), inputs | {"x": inputs["x"].contiguous()})


def test_convolution_of_documents(gpu):
    packed = partial(ops.causal_conv, cu_seqlens=torch.tensor([0, 2, 35], device=gpu.device))
    run(gpu, CONV, packed, {"x": gpu.leaf((1, 35, 8), FP32), "weight": gpu.leaf((8, 2), FP32)})


@every_dtype
@pytest.mark.parametrize("width", [8, 96, 128])
def test_gated_norm(gpu, dtype, width):
    x, gate = (gpu.leaf((23, 3, width), dtype) for _ in range(2))
    run(gpu, GATED_NORM, our_gated_norm, {"x": x, "gate": gate, "weight": gpu.leaf((width,), dtype)})


@every_dtype
def test_gates(gpu, dtype):
    shapes = {"a": (2, 19, 35), "a_bias": (35,), "log_rate": (35,), "b": (2, 19, 35)}
    run(gpu, GATES, our_gates, {name: gpu.leaf(shape, dtype) for name, shape in shapes.items()})
