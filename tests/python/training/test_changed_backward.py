"""An `autograd.Function` stays fused though its backward pass reads globals, and follows a change to them."""

import copy
import sys

import pytest
import torch
from autograd_models import assert_near
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion.graph.live_backward import LiveBackward
from mfuse.ops.linear import mlp_epilogue

WIDTH, ONE, this_module = 64, 1.0, sys.modules[__name__]


def swish_slope(x):
    return x.sigmoid() * (ONE + x * (1 - x.sigmoid()))


def flat_slope(_x, _shift):
    return 0.5 * ONE


def other_slope(x, shift=0):
    return (x + shift).cos()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        return grad * swish_slope(*ctx.saved_tensors)


class Squash(torch.autograd.Function):
    """As it is traced, its backward pass reads the values of nothing that it has saved."""

    @staticmethod
    def forward(ctx, gain, x):
        ctx.save_for_backward(x)
        ctx.rest, ctx.shape = (gain, x.tanh()), x.shape
        return gain * x.tanh()

    @staticmethod
    def backward(ctx, grad):
        gain, shift = ctx.rest
        slope = flat_slope(ctx.saved_tensors[0], shift) if ctx.needs_input_grad[1] else 0
        return None, (gain * grad * slope).view(ctx.shape)


class Mixed(torch.autograd.Function):
    """No region takes its GEMM."""

    @staticmethod
    def forward(x):
        return x.sin(), 3, x @ x.mT

    @staticmethod
    def setup_context(ctx, inputs, _output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad, _none, _gram_grad):
        return grad * swish_slope(*ctx.saved_tensors)


# Each with the kind of fusion that has taken the function in.
MIDDLES = {
    "an activation": (lambda x: Swish.apply(x), "mlp"),
    "a gate": (lambda x: Swish.apply(x) * x.roll(1, -1), "mlp"),
    "a region": (lambda x: Squash.apply(2, x + 1) + x, "compiled"),
    "by itself": (lambda x: Mixed.apply(x)[0], "norm"),
}
CHANGES = {
    "nothing": lambda _: None,
    "a helper": lambda patch: [patch.setattr(this_module, name, other_slope) for name in ("swish_slope", "flat_slope")],
    "a constant": lambda patch: patch.setattr(this_module, "ONE", 3.0),
    "a helper's code": lambda patch: [
        patch.setattr(each, name, getattr(other_slope, name))
        for each in (swish_slope, flat_slope)
        for name in ("__code__", "__defaults__")
    ],
    "the backward pass": lambda patch: patch.setattr(Swish, "backward", staticmethod(lambda _, grad: -grad)),
}


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.norm, self.middle = nn.LayerNorm(WIDTH), middle
        self.first, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.first(self.norm(x)))))


class Model(nn.Module):
    def __init__(self, middle, is_checkpointed):
        super().__init__()
        self.blocks, self.is_checkpointed = nn.ModuleList(Block(middle) for _ in range(2)), is_checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        return x


def models_of(middle, device, *, is_checkpointed=False, dtype=torch.float32):
    torch.manual_seed(0)
    model = Model(middle, is_checkpointed).to(device, dtype)
    return mfuse.fuse(copy.deepcopy(model)), model


def gradients(model, change, length=5, seed=0):
    x = torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(seed)).to(model.blocks[0].up.weight)
    model.zero_grad()
    loss = model(x.requires_grad_()).float().square().sum()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        loss.backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", MIDDLES)
def test_a_change_between_the_passes_is_followed(name, is_checkpointed, kernel_device, spy, replays, captures):
    (middle, kind), live = MIDDLES[name], spy(LiveBackward, "run")
    models = models_of(middle, kernel_device, is_checkpointed=is_checkpointed)

    for seed, change in enumerate((*CHANGES.values(), CHANGES["nothing"])):
        live.clear()
        assert_near(*(gradients(model, change, seed=seed) for model in models), 1e-3)
        assert not (live and change is CHANGES["nothing"])

    report = mfuse.explain(models[0])
    assert kind in {record.kind for record in report.fused}
    assert not report.graph_breaks
    assert len(captures) == 1
    assert bool(replays) == (name != "by itself")


@pytest.mark.parametrize("name", ["an activation", "by itself"])
def test_a_change_is_followed_inside_a_blocks_own_checkpoint(name, kernel_device):
    models = models_of(lambda x: checkpoint(MIDDLES[name][0], x, use_reentrant=False), kernel_device)
    for seed in range(2):
        assert_near(*(gradients(model, CHANGES["a helper"], seed=seed) for model in models), 1e-3)


@pytest.mark.parametrize("name", ["an activation", "a region"])
def test_a_change_is_followed_by_the_graph_for_any_length(name, kernel_device, no_tapes):
    models = models_of(MIDDLES[name][0], kernel_device)
    for length in (5, 7):
        assert_near(*(gradients(model, CHANGES["a helper"], length) for model in models), 1e-3)
    assert not mfuse.explain(models[0]).graph_breaks


def test_a_change_is_followed_in_a_gemms_epilogue(kernel_device, monkeypatch, spy):
    monkeypatch.setattr(mlp_epilogue, "is_faster", lambda *_: True)
    if not mlp_epilogue.can_run(torch.empty(0, device=kernel_device).device, torch.bfloat16, [WIDTH]):
        pytest.skip("the epilogues need a Hopper GPU")
    launches = spy(mlp_epilogue, "mlp_forward")
    models = models_of(MIDDLES["an activation"][0], kernel_device, dtype=torch.bfloat16)
    for change in ("nothing", "a helper"):
        assert_near(*(gradients(model, CHANGES[change]) for model in models), 0.05)
    assert launches


def test_a_constant_on_a_schedule_does_not_bring_a_graph_for_each_step(device, monkeypatch, captures):
    models, counts = models_of(MIDDLES["by itself"][0], device), []
    for value in (1.0, 2.0, 3.0, 4.0):
        monkeypatch.setattr(this_module, "ONE", value)
        assert_near(*(gradients(model, CHANGES["nothing"]) for model in models), 1e-3)
        counts.append(len(captures))
    assert counts[1] == counts[-1]
