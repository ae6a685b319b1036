"""The ops of latent attention: heads that are cut, joined with shared columns, and rotated in part."""

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate
from op_target import BF16, FP16, FP32, both_sizes

from mfuse import ops
from mfuse.ops import projection
from mfuse.ops.head_parts import join_heads, split_heads
from mfuse.ops.rotary import Pairs, rotate

JOIN = ("join_heads_forward", "join_heads_backward")


@pytest.mark.parametrize(("dtype", "heads", "shared_first"), [(BF16, 11, False), (FP16, 2, True), (FP32, 8, False)])
def test_a_shared_head_joins_each_of_the_others(target, dtype, heads, shared_first):
    def pytorch(own, shared):
        parts = own, shared.expand(-1, heads, -1, -1)
        return torch.cat(parts[::-1] if shared_first else parts, -1)

    positions = target.rows(23)
    inputs = {
        "own": target.leaf((2, positions, heads, 80), dtype).transpose(1, 2)[..., :40],
        "shared": target.leaf((2, 1, positions, 17), dtype)[..., 1:],
    }
    assert_accurate(target, JOIN, lambda own, shared: join_heads(own, shared, shared_first), pytorch, inputs)


def rotated_in_pytorch(x, cos, sin, pairs):
    before, turned, after = x.split([pairs.start, pairs.width, x.shape[-1] - pairs.start - pairs.width], -1)
    turned = torch.cat((turned[..., 0::2], turned[..., 1::2]), -1) if pairs.regroups else turned
    return torch.cat(
        (before, plain_ops.rope(turned, cos, -sin if pairs.clockwise else sin, pairs.interleaved), after), -1
    )


@both_sizes
@pytest.mark.parametrize("may_overwrite", [False, True], ids=["copied", "in place"])
@pytest.mark.parametrize(
    ("pairs", "table_width"),
    [
        (Pairs(64, start=32, regroups=True), 32),
        (Pairs(16, clockwise=True, start=5, regroups=True), 16),
        (Pairs(48, start=16, regroups=True), 48),
        (Pairs(32, interleaved=True, start=64), 16),
        (Pairs(32, start=24), 32),
    ],
    ids=str,
)
def test_any_run_of_columns_is_rotated(target, pairs, table_width, may_overwrite, dtype):
    def fused(x, cos, sin):
        (heads,) = split_heads(x.clone().transpose(1, 2), [96])
        out = rotate(heads, cos, sin, pairs, may_overwrite)[0]
        is_possible = target.runs_kernels and pairs.width != 48
        assert (out.data_ptr() == heads.data_ptr()) == (may_overwrite and is_possible)
        return out

    positions = target.rows(13)
    inputs = {"x": target.leaf((2, positions, 5, 96), dtype)}
    inputs |= {name: target.normal((positions, table_width), dtype) for name in ("cos", "sin")}

    def pytorch(x, cos, sin):
        return rotated_in_pytorch(x.transpose(1, 2), cos, sin, pairs)

    assert_accurate(target, ["partial_rope"], fused, pytorch, inputs)


def heads(part, width):
    return part.unflatten(-1, (-1, width)).transpose(1, 2)


# What happens to the three parts of each head.
USES = {
    "attention": lambda o, q, k, v: o.attention(q, k, v),
    "another op": lambda o, q, k, v: o.attention(q * 0.5, k, v),
    "an unused part": lambda o, q, k, v: o.attention(q, k, k.detach()),
    "a second use": lambda o, q, k, v: o.attention(q, k, v) + v,
    "one part twice": lambda o, q, k, v: o.attention(q, k, k) + v,
    "some of the heads": lambda o, q, k, v: o.attention(q, k[:, :1], v[:, 1:]),
    "no kernel": lambda o, q, k, v: q * k + v,
}


@pytest.mark.parametrize("name", USES)
def test_heads_that_are_cut_from_a_part_of_a_projection(flash, name):
    def fused(x, weight):
        other, part = projection.project(x, x.dtype, (8, 384), 1, weight)
        return USES[name](ops, *split_heads(heads(part, 192), [64] * 3)), other * 2

    def pytorch(x, weight):
        other, part = plain_ops.linear(x, weight, None).split((8, 384), -1)
        return USES[name](plain_ops, *heads(part, 192).split(64, -1)), other * 2

    inputs = {"x": flash.leaf((flash.rows(2), 11, 32), BF16, std=0.5), "weight": flash.leaf((392, 32), BF16, std=0.5)}
    assert_accurate(flash, [], fused, pytorch, inputs)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weight_none_of_whose_outputs_is_used_gets_no_gradient(target, create_graph):
    x, unused, used = target.leaf((3, 8), FP32), target.leaf((16, 8), FP32), target.leaf((24, 8), FP32)
    out = projection.project(x, FP32, (8, 8, 8, 16), 2, unused, used)[3]

    grads = torch.autograd.grad(out.sum(), (x, unused, used), allow_unused=True, create_graph=create_graph)

    assert grads[1] is None
    torch.testing.assert_close(grads[::2], torch.autograd.grad((x @ used[8:].T).sum(), (x, used)))
