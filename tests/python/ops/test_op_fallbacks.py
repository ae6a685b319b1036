"""What the kernels cannot take runs in PyTorch, and the reason is recorded."""

import plain_ops
import pytest
import torch
from accuracy_rule import both_passes
from op_catalog import OPS, each_op
from op_target import BF16, FP32, FP64

import mfuse
from mfuse import ops


def assert_same_as_pytorch(fused, pytorch, inputs):
    def out_grads_for(outputs):
        return [torch.arange(out.numel(), device=out.device).cos().view(out.shape).to(out.dtype) for out in outputs]

    ours, theirs = (both_passes(function, inputs, out_grads_for) for function in (fused, pytorch))
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@each_op()
def test_fp64(kernels, op):
    with kernels.falling_back(op.recorded_as, "not torch.float64"):
        assert_same_as_pytorch(op.fused, op.pytorch, op.inputs(kernels, (3, 4, 48), FP64))


@each_op()
@pytest.mark.parametrize("shape", [(0, 48), (0, 4, 48), (3, 0, 48)], ids=str)
def test_zero_rows(kernels, op, shape):
    with kernels.falling_back(op.recorded_as, "zero rows"):
        assert_same_as_pytorch(op.fused, op.pytorch, op.inputs(kernels, shape, BF16))


def test_learned_rope_tables(kernels):
    inputs = {name: tensor.requires_grad_() for name, tensor in OPS["rope"].inputs(kernels, (3, 4, 48), FP32).items()}

    with kernels.falling_back("rope", "no gradient for cos and sin"):
        assert_same_as_pytorch(ops.rope, plain_ops.rope, inputs)


def test_a_tensor_subclass(kernels):
    class Tagged(torch.Tensor):
        pass

    x = kernels.normal((4, 48), FP32)

    with kernels.falling_back("norm", "not Tagged"):
        out = ops.rms_norm(x.as_subclass(Tagged))

    torch.testing.assert_close(out.as_subclass(torch.Tensor), plain_ops.rms_norm(x))


@pytest.mark.parametrize(
    ("dtype", "step", "reason"), [(FP64, 1, "not torch.float64"), (FP32, 2, "gaps between its elements")]
)
def test_adamw(kernels, dtype, step, reason):
    ours = kernels.normal((6, 10), dtype)[:, ::step].requires_grad_()
    theirs = ours.detach().clone().requires_grad_()
    ours.grad = theirs.grad = kernels.normal(ours.shape, dtype)

    with kernels.falling_back("adamw", reason):
        mfuse.AdamW([ours], lr=0.1).step()
    torch.optim.AdamW([theirs], lr=0.1).step()

    torch.testing.assert_close(ours, theirs)
