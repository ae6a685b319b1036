"""The sigmoid gate on attention's output, against the accuracy rule."""

import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from op_target import BF16, FP32, OUTPUT_GATE, every_dtype

from mfuse.ops.output_gate import gate_output

both_gates = pytest.mark.parametrize("per_head", [False, True], ids=["per element", "per head"])


def ours(x, gate):
    return gate_output(x, gate)[0]


def plain(x, gate):
    return (x * gate.sigmoid()).to(x.dtype)


def draw(target, per_head, width, dtype=BF16, std=2.0):
    """Laid out as in a model: the heads are transposed, and each has its gate behind its query."""
    x = target.normal((2, 3, target.rows(5), width), dtype).transpose(1, 2)
    gate = target.normal((*x.shape[:-1], width + (1 if per_head else width)), dtype, std=std)[..., width:]
    return {"x": x.requires_grad_(), "gate": gate.requires_grad_()}


@both_gates
@every_dtype
def test_every_dtype(target, per_head, dtype):
    assert_accurate(target, OUTPUT_GATE, ours, plain, draw(target, per_head, 256, dtype))


@both_gates
@pytest.mark.parametrize("width", [72, 75, 1032, 8203])
def test_widths(kernels, per_head, width):
    inputs = {name: each[:1, : kernels.rows(2)] for name, each in draw(kernels, per_head, width).items()}

    assert_accurate(kernels, OUTPUT_GATE, ours, plain, inputs)


@both_gates
@every_dtype
def test_saturated_gates(kernels, per_head, dtype):
    assert_accurate(kernels, OUTPUT_GATE, ours, plain, draw(kernels, per_head, 64, dtype, std=100.0))


def test_a_heads_gate_in_fp32(target):
    inputs = draw(target, True, 64)

    assert_accurate(target, OUTPUT_GATE, ours, plain, inputs | {"gate": inputs["gate"].float()})


@both_gates
@pytest.mark.parametrize("learned", ["x", "gate"])
def test_only_one_input_learns(kernels, per_head, learned):
    inputs = {name: each.detach().requires_grad_(name == learned) for name, each in draw(kernels, per_head, 64).items()}

    assert_accurate(kernels, OUTPUT_GATE, ours, plain, inputs)


@both_gates
def test_second_derivatives(kernels, per_head):
    inputs = draw(kernels, per_head, 64, FP32)

    def of(function):
        def gradients(x, gate):
            return torch.autograd.grad(function(x, gate).sin().sum(), (x, gate), create_graph=True)

        return both_passes(gradients, inputs, lambda outs: [each.detach().cos() for each in outs])

    torch.testing.assert_close(of(ours), of(plain), rtol=1e-4, atol=1e-4)
