"""On a GPU that our kernels cannot use, an op or a step is PyTorch's own, and costs no more."""

import collections
import contextlib
import weakref
from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from op_catalog import OPS, each_op
from op_target import BF16, FP16, FP32, Target, both_sizes, every_dtype
from tensor_layouts import leading_axes_swapped
from test_adamw_steps import check, with_gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mfuse
from mfuse import ops
from mfuse._runtime import backend
from mfuse.ops import rotary
from mfuse.optim import multi_tensor

OLD_DRIVER = backend.Choice("reference", "the driver is too old")
DIRECT = [name for name in OPS if name != "projection"]  # that one is no public op


class Kernelless(Target):
    @contextlib.contextmanager
    def launching(self, kernels):
        counts, before = ops.launch_counts(), collections.Counter(ops.fallbacks())
        yield
        assert ops.launch_counts() == counts
        assert {reason for _, reason in collections.Counter(ops.fallbacks()) - before} == {OLD_DRIVER.fallback_reason}


@pytest.fixture
def old(device, monkeypatch):
    monkeypatch.setattr(backend, "_device_choice", lambda device: OLD_DRIVER)
    return Kernelless(device, runs_kernels=False)


class Work(TorchDispatchMode):
    """The ops that do more than make a view, and the bytes that they write to new tensors."""

    def __init__(self):
        super().__init__()
        self.ops, self.bytes = collections.Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.ops[op.__name__.partition(".")[0]] += 1
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def assert_as_good_and_as_cheap(target, fused, pytorch, inputs):
    def bytes_of(function):
        with Work() as work:
            both_passes(function, inputs, lambda outputs: list(map(torch.ones_like, outputs)))
        return work.bytes

    assert_accurate(target, (), fused, pytorch, inputs)
    assert bytes_of(fused) <= 1.02 * bytes_of(pytorch)  # the loss also checks its labels


@each_op(*DIRECT)
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(BF16, BF16), (FP32, FP32), (BF16, FP32)], ids=str)
def test_each_op(old, op, dtype, weight_dtype):
    if op is OPS["softmax"]:
        weight_dtype = dtype  # a wider bias widens the softmax, in PyTorch too: it may hold its own dtype's minimum
    assert_as_good_and_as_cheap(old, op.fused, op.pytorch, op.inputs(old, (4, 16, 48), dtype, weight_dtype))


def test_a_packed_gate(old):
    assert_as_good_and_as_cheap(old, ops.swiglu, plain_ops.gated_activation, {"gate": old.leaf((16, 96), BF16)})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "columns"), [(48, 48), (32, 16)])
def test_rope_layouts(old, interleaved, width, columns):
    inputs = {"x": old.leaf((4, 16, 48), BF16)} | {name: old.normal((16, columns), BF16) for name in ("cos", "sin")}
    fused, pytorch = (partial(each.rope, interleaved=interleaved, rotary_dim=width) for each in (ops, plain_ops))

    assert_as_good_and_as_cheap(old, fused, pytorch, inputs)
    clockwise = *(tensor.float() for tensor in inputs.values()), rotary.Pairs(width, interleaved, True)
    torch.testing.assert_close(rotary.in_pytorch(*clockwise), rotary.reference(*clockwise))
    last = *clockwise[:3], rotary.Pairs(width, interleaved, start=48 - width, regroups=not interleaved)
    torch.testing.assert_close(rotary.in_pytorch(*last), rotary.reference(*last))


def test_a_feed_forward(old):
    shapes = {"x": (16, 32), "weight": (64, 32), "up_weight": (64, 32), "down_weight": (32, 64), "bias": (64,)}
    inputs = {name: old.leaf(shape, BF16 if name == "x" else FP32, std=0.3) for name, shape in shapes.items()}
    fused, pytorch = (partial(each.feed_forward, activation="silu") for each in (ops, plain_ops))

    assert_as_good_and_as_cheap(old, fused, pytorch, inputs)


def test_a_fill_that_the_scores_dtype_cannot_hold(old):
    mask = torch.ones(4, dtype=torch.bool, device=old.device)

    assert (ops.softmax(old.normal((4,), FP16), mask=mask, fill=-1e9) == 0.25).all()


def test_a_wrong_label_is_still_named(old):
    with pytest.raises(ops.LabelError, match="holds 9"):
        ops.linear_cross_entropy(old.normal((1, 4), FP32), old.normal((5, 4), FP32), old.integers(1, (1,)) + 9)


@each_op(*DIRECT)
def test_each_op_compiles_whole(old, op):
    inputs = op.inputs(old, (2, 4, 48), FP32)

    torch.testing.assert_close(torch.compile(op.fused, backend="eager", fullgraph=True)(**inputs), op.fused(**inputs))


@every_dtype
@pytest.mark.parametrize("limit", [None, 10.0, 1e4], ids=["unclipped", "clipped", "under-the-limit"])
def test_adamw(old, dtype, limit):
    check(old, dtype, max_grad_norm=limit, eps=1e-2 if dtype == FP16 else 1e-8, rival={"fused": True})


@both_sizes
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "foreach"])
def test_adamw_options_in_several_batches(old, dtype, fused, monkeypatch):
    monkeypatch.setattr(multi_tensor, "_COPIED_BYTES", 1000)
    if not fused:
        monkeypatch.setattr(multi_tensor, "_FUSED_DEVICES", ())

    rival = {"fused": True} if fused else {"foreach": True, "capturable": old.device != "cpu"}

    check(old, dtype, amsgrad=True, maximize=True, lr=torch.tensor(0.0625, device=old.device), rival=rival)


def test_adamw_with_odd_tensors(old):
    check(old, FP32, [(0,), (), (9,)], rival={"fused": True})
    check(old, FP32, layout=leading_axes_swapped, rival={"fused": True})


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "foreach"])
@pytest.mark.parametrize("limit", [None, 1.0])
def test_adamw_under_a_grad_scaler_leaves_the_gradients_unscaled_and_unclipped(old, limit, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(multi_tensor, "_FUSED_DEVICES", ())
    ours = old.leaf((40,), FP32)
    theirs, scaler = ours.detach().clone().requires_grad_(), torch.amp.GradScaler(old.device, 256)
    optimizer, unscaled = mfuse.AdamW([ours], 0.1, eps=1, max_grad_norm=limit), torch.optim.AdamW([theirs], 0.1, eps=1)

    for factor in (1, torch.inf, 0.01):
        theirs.grad = old.normal((40,), FP32) * factor
        ours.grad = scaler.scale(theirs.grad)
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(ours.grad, theirs.grad)
        if factor != torch.inf:
            nn.utils.clip_grad_norm_([theirs], limit or torch.inf)
            unscaled.step()

    torch.testing.assert_close((ours, optimizer.state[ours]["step"].item()), (theirs, 2.0))


def test_a_step_reads_nothing_on_the_host_and_its_ops_do_not_grow_with_the_tensors(old):
    def ops_of_a_step(copies):
        optimizer = mfuse.AdamW([each for _ in range(copies) for each in with_gradients(old)], max_grad_norm=1.0)
        optimizer.step()
        with Work() as work:
            optimizer.step()
        return work.ops

    few = ops_of_a_step(1)
    assert few == ops_of_a_step(20)
    assert (few["_fused_adamw_"], few["_foreach_norm"], few["_local_scalar_dense"]) == (1, 1, 0)


def test_between_steps_no_gradient_or_replaced_state_is_kept(old):
    parameters = with_gradients(old)
    optimizer = mfuse.AdamW(parameters, max_grad_norm=1.0)
    for _ in range(2):
        optimizer.step()
    gone = [weakref.ref(parameters[0].grad), weakref.ref(optimizer.state[parameters[0]]["exp_avg"])]

    optimizer.zero_grad()
    optimizer.state.clear()

    assert [each() for each in gone] == [None, None]
