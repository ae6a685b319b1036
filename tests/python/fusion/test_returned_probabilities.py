"""A block may return its attention probabilities. They cost nothing until someone reads them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfuse
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of
from zoo.records import kinds_within

silent = pytest.mark.filterwarnings("error::UserWarning")


class Block(nn.Module):
    def __init__(self, dropout=0.0, *, width=16, returns="dropped", biased=False, sinks=False):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(2 * width, 2 * width, bias=False) for _ in range(3))
        self.bias = nn.Parameter(torch.randn(1, 2, 8, 8)) if biased else None
        self.sinks = nn.Parameter(torch.randn(2, 1, 1)) if sinks else None
        self.dropout, self.returns = dropout, returns

    def heads(self, x):
        return [layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)]

    def forward(self, x, keeps=None):
        q, k, v = self.heads(x)
        scores, future = q @ k.mT / 4, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf) if self.bias is None else scores + self.bias
        if self.sinks is None:
            whole = scores.softmax(-1)
        else:
            whole = torch.cat((scores, self.sinks.expand(*scores.shape[:-1], 1)), -1).softmax(-1)[..., :-1]
        dropped = F.dropout(whole, self.dropout) if keeps is None else whole * keeps / (1 - self.dropout)
        returned = {"dropped": [dropped], "whole": [whole], "both": [dropped, whole]}[self.returns]
        return x + (dropped @ v).transpose(1, 2).flatten(2), *returned


def pair(device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    eager = Block(**options).to(device, dtype)
    x = torch.randn(2, 8, eager.query.in_features, device=device, dtype=dtype, requires_grad=True)
    return mfuse.fuse(copy.deepcopy(eager)), eager, x


def drop(_weights, _loss):
    return lambda: None


def hook(weights, _loss):
    seen = []
    weights.register_hook(lambda grad: seen.append(grad) or -3 * grad)
    return lambda: torch.stack(seen)


def hook_node(weights, _loss):
    weights.grad_fn.register_prehook(lambda grads: (-3 * grads[0],))
    return lambda: None


def retain(weights, _loss):
    weights.retain_grad()
    return lambda: weights.grad


def ask(weights, loss):
    (grad,) = torch.autograd.grad(loss, weights, retain_graph=True)
    return lambda: grad


def penalise(weights, _loss):
    weights.square().sum().backward(retain_graph=True)
    return lambda: weights + 0


def step(model, use, x, *arguments):
    model.zero_grad()
    out, weights, *_ = model(x, *arguments)
    loss = out.float().square().mean()
    seen = use(weights, loss)
    loss.backward()
    return out.detach(), seen(), weights


def assert_steps_agree(fused, got, eager, wanted):
    assert_tensors_agree(got[0], wanted[0])
    if wanted[1] is not None:
        assert_tensors_agree(got[1], wanted[1])
    assert_gradients_agree(gradients_of(fused), gradients_of(eager))


@pytest.mark.parametrize("options", [{}, {"biased": True}, {"returns": "both"}, {"sinks": True}], ids=str)
@silent
def test_each_use_gives_what_the_unfused_block_gives(options, device):
    fused, eager, x = pair(device, **options)

    for use in (retain, hook, hook_node, ask, penalise, drop):
        assert_steps_agree(fused, step(fused, use, x), eager, step(eager, use, x))

    assert "its probabilities" in str(mfuse.explain(fused))


@pytest.mark.parametrize("options", [{}, {"biased": True}, {"sinks": True}], ids=str)
@silent
def test_they_show_the_dropout_mask_that_was_used(options, device):
    fused, eager, x = pair(device, dropout=0.5, **options)

    for use in (hook, penalise, drop):
        got = step(fused, use, x)
        state = torch.get_rng_state()
        keeps = got[2] != 0
        assert torch.equal(state, torch.get_rng_state())
        assert_steps_agree(fused, got, eager, step(eager, use, x, keeps))


def test_beside_our_kernel_the_sinks_get_their_gradient_through_them(kernel_device):
    fused, eager, x = pair(kernel_device, torch.bfloat16, width=64, sinks=True)

    for use in (drop, hook, penalise):
        step(fused, use, x), step(eager, use, x)
        for name, wanted in gradients_of(eager).items():
            assert (gradients_of(fused)[name] - wanted).float().norm() < 0.05 * wanted.float().norm(), name

    assert [(each.kind, each.backend) for each in mfuse.explain(fused).fused] == [("attention", "cuda")]


@pytest.mark.parametrize("sinks", [False, True])
def test_they_show_the_dropout_mask_of_our_kernel(sinks, kernel_device):
    fused, _, x = pair(kernel_device, torch.bfloat16, dropout=0.5, width=64, sinks=sinks)

    out, weights = fused(x)

    assert [(each.kind, each.backend) for each in mfuse.explain(fused).fused] == [("attention", "cuda")]
    mixed = (weights @ fused.heads(x)[2]).transpose(1, 2).flatten(2)
    assert (out - x - mixed).float().norm() < 0.02 * mixed.float().norm()


def test_a_hook_before_the_dropout_leaves_the_gradients_as_they_are(device):
    fused, _, x = pair(device, dropout=0.5, returns="whole")
    found = []

    for use in (drop, retain):
        torch.manual_seed(1)
        step(fused, use, x)
        found.append(copy.deepcopy(gradients_of(fused)))

    assert_gradients_agree(*found)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("weight", [0, 1], ids=["dropped", "in the loss"])
def test_a_checkpoint_recomputes_them_with_their_mask(reentrant, weight, device):
    fused, eager, x = pair(device, dropout=0.5)

    def backward(out, weights):
        (out.square().mean() + (weights.square().sum() if weight else 0)).backward()
        return weights

    weights = backward(*checkpoint(fused, x, use_reentrant=reentrant))

    assert bool(mfuse.explain(fused).skipped) == bool(weight)
    backward(*eager(x, weights != 0))
    assert_gradients_agree(gradients_of(fused), gradients_of(eager))


def test_they_keep_their_values_when_the_bias_is_updated(device):
    fused, eager, x = pair(device, biased=True)
    weights = step(fused, drop, x)[2]

    with torch.no_grad():
        fused.bias.neg_()

    assert_tensors_agree(weights + 0, eager(x)[1])


def test_a_gradient_penalty_reaches_the_weights_through_them(device):
    fused, eager, x = pair(device)

    for model in (fused, eager):
        out, weights = model(x)
        (grad,) = torch.autograd.grad(out.square().sum(), weights, create_graph=True)
        (grad * weights).square().sum().backward()

    assert_gradients_agree(gradients_of(fused), gradients_of(eager))


def test_compiled_code_takes_them_without_compiling_again_in_each_step(device):
    fused, eager, x = pair(device)
    graphs = []
    penalty = torch.compile(
        lambda weights: weights.square().sum(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )

    for _ in range(4):
        for model in (fused, eager):
            model.zero_grad()
            out, weights = model(x)
            (out.square().mean() + penalty(weights)).backward()
        assert_gradients_agree(gradients_of(fused), gradients_of(eager))

    assert len(graphs) <= 2
    assert_steps_agree(fused, step(fused, hook, x), eager, step(eager, hook, x))


def test_dropping_them_costs_no_fusion_though_fsdp_hooks_them(device):
    fused, _, x = pair(device, dropout=0.1)

    def note_arrival(_grad):
        pass

    note_arrival.__module__ = "torch.distributed.fsdp"
    results = fused(x)
    for each in results:
        each.register_hook(note_arrival)
    results[0].sum().backward()

    report = mfuse.explain(fused).to_dict()
    assert "attention" in kinds_within(report["fused"]) and not report["skipped"]
