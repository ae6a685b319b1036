"""Gradients that the kernels cannot give, and that are asked for only when the backward pass comes."""

import pytest
import torch
import torch.nn.functional as F
from autograd_models import WIDTH, Adapted, PostNorm, PreNorm, Stack, assert_near, hidden_states, learned, twins
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mfuse

pytestmark = pytest.mark.filterwarnings("error:mfuse")


def derivatives(model, x, order, autocast=False):
    """The gradient of the squared gradient of ... the loss."""
    inputs = [x, *learned(model)]
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        value = model(x).float().sin().sum()
    for _ in range(order - 1):
        value = sum(grad.float().square().sum() for grad in torch.autograd.grad(value, inputs, create_graph=True))
    return torch.autograd.grad(value, inputs, materialize_grads=True)


@pytest.mark.parametrize(("block", "way"), [(PreNorm, "plain"), (Adapted, "plain"), (PostNorm, "checkpoint")])
def test_a_penalty_after_ordinary_steps(block, way, kernel_device, taping):
    fused, eager = twins(Stack(block, way=way), kernel_device)
    x = hidden_states(kernel_device)

    for order in (1, 2, 1):
        assert_near(derivatives(fused, x, order), derivatives(eager, x, order))
    assert mfuse.explain(fused).to_dict()["coverage"]["replayed"] == 2 * taping


def test_a_third_derivative(kernel_device, taping):
    fused, eager = twins(Stack(Adapted), kernel_device)
    x = hidden_states(kernel_device)

    assert_near(derivatives(fused, x, 3), derivatives(eager, x, 3))


class FrozenAfterNorm(PostNorm):
    def __init__(self):
        super().__init__()
        self.norm.bias.data.normal_()
        for layer in (self.gate, self.up):
            layer.requires_grad_(False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def test_a_frozen_mlp_keeps_no_input(kernel_device, epilogues_at_any_size, recordings, monkeypatch):
    monkeypatch.setattr("mfuse.fusion.replay.arena._MAX_BYTES", 0)
    model = mfuse.fuse(Stack(FrozenAfterNorm).to(kernel_device))

    derivatives(model, hidden_states(kernel_device), 1, autocast=True)

    sizes = [
        view.size for view in recordings[0].saved_views if view.dtype == torch.bfloat16 and view.size[0] in (2, 12)
    ]
    assert sorted(sizes) == [(12, WIDTH), (12, 2 * WIDTH)]  # the hidden values and the slopes


@pytest.mark.parametrize("block", [PostNorm, FrozenAfterNorm])
def test_epilogues_under_autocast(block, kernel_device, taping, epilogues_at_any_size):
    fused, eager = twins(Stack(block), kernel_device)
    x = hidden_states(kernel_device)

    assert_near(derivatives(fused, x, 2, autocast=True), derivatives(eager, x, 2), 0.03)
    assert any("epilogue" in record["detail"] for record in mfuse.explain(fused).to_dict()["fused"])


@pytest.mark.parametrize("block", [PreNorm, Adapted])
def test_both_derivatives_have_the_masks_of_the_forward_pass(block, kernel_device, taping):
    model, x = mfuse.fuse(Stack(block, 0.3).to(kernel_device)), hidden_states(kernel_device)
    direction, inputs = torch.randn_like(x), [x, *learned(model)]

    def gradient(shift, **options):
        torch.manual_seed(2)
        return torch.autograd.grad(model(x + shift * direction).sin().sum(), inputs, **options)

    first = gradient(0, create_graph=True)
    second = torch.autograd.grad(first[0], inputs, direction)

    assert_near(first, gradient(0))
    assert_near(second, [(a - b) / 2e-3 for a, b in zip(gradient(1e-3), gradient(-1e-3), strict=True)], 5e-3)


def by_keyword(out, inputs, grads, **options):
    return torch.autograd.grad(out, inputs, grads, is_grads_batched=True, **options)


def by_vmap(out, inputs, grads, **options):
    return torch.func.vmap(lambda grad: torch.autograd.grad(out, inputs, grad, **options))(grads)


@pytest.mark.parametrize(("block", "way"), [(PreNorm, "plain"), (Adapted, "plain"), (PostNorm, "checkpoint")])
def test_batched_gradients_and_their_derivatives(block, way, kernel_device, taping):
    models, x = twins(Stack(block, way=way), kernel_device), hidden_states(kernel_device)
    grads = torch.randn(2, *x.shape, device=kernel_device)

    def results(model, batched):
        inputs = [x, *learned(model)]
        penalty = batched(model(x), [x], grads, create_graph=True)[0].square().sum()
        return *batched(model(x), inputs, grads), *torch.autograd.grad(penalty, inputs, materialize_grads=True)

    for batched in (by_keyword, by_vmap):
        assert_near(*(results(model, batched) for model in models))


def test_a_vectorized_hessian(kernel_device, taping):
    models, x = twins(Stack(PostNorm), kernel_device), hidden_states(kernel_device)[:1, :2].detach()

    def hessian(model):
        return [torch.autograd.functional.hessian(lambda x: model(x).sin().sum(), x, vectorize=True)]

    assert_near(*map(hessian, models))


@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_a_gradient_that_is_dual_or_that_pytorch_does_not_store(way, kernel_device, taping):
    models, x = twins(Stack(PostNorm, way=way), kernel_device), hidden_states(kernel_device)

    def tangent(model):
        out = model(x)
        with forward_ad.dual_level():
            (grad,) = torch.autograd.grad(out, x, forward_ad.make_dual(x.detach(), x.detach().cos()), create_graph=True)
            return [forward_ad.unpack_dual(grad).tangent]

    assert_near(*map(tangent, models))
    assert torch.autograd.grad(models[0](x).sgn().sum(), x)[0].count_nonzero() == 0


def test_a_checkpoint_with_a_transform_inside_it_or_around_its_first_pass(taped_device):
    models, x = twins(Stack(PostNorm), taped_device), hidden_states(taped_device)

    def gradients(model):
        inside = checkpoint(lambda x: model(x) * torch.func.vmap(model)(x), x, use_reentrant=False)
        with forward_ad.dual_level():
            around = checkpoint(model, x, use_reentrant=False)
        return torch.autograd.grad((inside + around).sin().sum(), [x, *learned(model)])

    assert_near(*map(gradients, models))
