"""The kernel that normalises and rotates heads in one pass."""

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_target import BF16, FP16, FP32

from mfuse._runtime import kernels as launchers
from mfuse._runtime.annotation import Label
from mfuse._runtime.launch import workspace_for
from mfuse.ops.norm import RMS_NORM, Formula
from mfuse.ops.qk_norm_rope import Spec, qk_norm_rope, takes
from mfuse.ops.rotary import Pairs

KERNELS = ("qk_norm_forward", "qk_norm_backward")
EPS = 1e-5


def written_out(x, cos, sin, spec, weight=None):
    def normed(heads):
        wide = heads.to(torch.promote_types(x.dtype, FP32))
        heads = (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(heads.dtype)
        return heads if weight is None else heads * (weight + spec.formula.weight_offset)

    def rotated(heads):
        return plain_ops.rope(
            heads, cos, -sin if spec.pairs.clockwise else sin, spec.pairs.interleaved, spec.pairs.width
        )

    return (normed(rotated(x)) if spec.rotates_first else rotated(normed(x))).to(x.dtype)


def check(target, inputs, offset=0.0, pairs=None, rotates_first=False, **options):
    width = inputs["x"].shape[-1]
    spec = Spec(Formula(RMS_NORM, EPS, weight_offset=offset), pairs or Pairs(width), rotates_first)
    assert takes(spec, width, inputs["cos"].shape[-1])
    assert_accurate(
        target,
        KERNELS,
        lambda weight=None, **given: qk_norm_rope(**given, weight=weight, spec=spec)[0],
        lambda **given: written_out(**given, spec=spec),
        inputs,
        **options,
    )


@pytest.mark.parametrize(
    ("dtype", "other_dtype", "width", "heads", "offset"),
    [(BF16, FP32, 128, 5, 0.0), (FP16, FP32, 64, 8, 0.0), (BF16, BF16, 256, 1, 1.0)],
)
def test_heads_of_a_joint_projection(kernels, dtype, other_dtype, width, heads, offset):
    positions = kernels.rows(19)
    joint = kernels.leaf((2, positions, heads + 2, width), dtype, mean=0.5, std=3)
    inputs = {
        "x": joint[:, :, 1:-1].transpose(1, 2),
        "weight": kernels.leaf((width,), other_dtype),
        # Unlike real tables, these differ between the two columns of a pair.
        "cos": kernels.normal((2, 1, positions, width), other_dtype),
        "sin": kernels.normal((positions, width), other_dtype),
    }
    check(kernels, inputs, offset)


def test_more_tokens_than_blocks_and_a_frozen_or_misaligned_weight(kernels):
    positions = kernels.rows(600)
    cos, sin = kernels.normal((2, positions, 256), FP32)
    inputs = {"x": kernels.leaf((1, 1, positions, 256), BF16), "cos": cos, "sin": sin}
    check(kernels, inputs | {"weight": kernels.leaf((257,), FP32)[1:]})
    few = {name: tensor[..., :3, :] for name, tensor in inputs.items()}
    broadcast = {"grad_layout": lambda grad: grad[..., :1].expand(grad.shape)}
    check(kernels, few | {"weight": kernels.normal((256,), FP32)}, **broadcast)


@pytest.mark.parametrize("rotates_first", [False, True], ids=["norm first", "rope first"])
@pytest.mark.parametrize(
    ("width", "pairs", "table_width", "has_weight"),
    [
        (128, Pairs(128, clockwise=True), 128, False),
        (256, Pairs(64), 64, True),
        (96, Pairs(48, clockwise=True), 24, True),
        (80, Pairs(32, interleaved=True), 16, True),
        (24, Pairs(24, interleaved=True, clockwise=True), 24, True),
        (8, Pairs(8), 8, False),
        (320, Pairs(128), 64, True),
    ],
    ids=str,
)
def test_any_head_size_and_rotation(target, width, pairs, table_width, has_weight, rotates_first):
    positions = target.rows(7)
    inputs = {"x": target.leaf((2, 3, positions, width), BF16, mean=0.5, std=3)}
    inputs |= {name: target.normal((positions, table_width), FP32) for name in ("cos", "sin")}
    inputs |= {"weight": target.leaf((width,), FP32)} if has_weight else {}
    check(target, inputs, 1.0, pairs, rotates_first)


def test_the_c_call_for_a_whole_half_split_head_gives_the_same(kernels):
    x, weight, grad = kernels.leaf((1, 2, 5, 64), BF16), kernels.leaf((64,), FP32), kernels.normal((1, 2, 5, 64), BF16)
    cos, sin = kernels.normal((2, 5, 64), FP32)
    expected = qk_norm_rope(x, weight, cos, sin, Spec(Formula(RMS_NORM, EPS, weight_offset=1.0), Pairs(64)))[0]
    out, x_grad, weight_grad = torch.empty_like(x), torch.empty_like(x), torch.empty_like(weight)
    fields = {"x": x, "weight": weight, "cos": cos, "sin": sin, "eps": EPS, "weight_offset": 1.0}

    launchers.NormedRopeForward(Label("rope"))(x, out=out, **fields)
    launchers.NormedRopeBackward(Label("rope"))(
        x, out_grad=grad, x_grad=x_grad, weight_grad=weight_grad, workspace=workspace_for(x), **fields
    )

    assert torch.equal(out, expected)
    assert all(map(torch.equal, (x_grad, weight_grad), torch.autograd.grad(expected, (x, weight), grad)))
