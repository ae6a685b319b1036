"""Experts that are written as a Python loop are fused where that is exact, and say why where it is not."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion import forward
from mfuse.ops.experts import listed
from zoo import expert_loops as loops
from zoo.agreement import assert_gradients_agree, assert_steps_agree, gradients_of
from zoo.expert_loops import Looped
from zoo.mixtures import (
    EXPERTS,
    LAYERS,
    WIDTH,
    assert_agree_in_bf16,
    assert_wholly_fused,
    inputs_for,
    of_transformers,
    pair,
    records,
    step,
)
from zoo.specimen import build_randomised

pytestmark = pytest.mark.filterwarnings("ignore:mfuse (could not capture any block|found nothing)")


@pytest.fixture(autouse=True)
def _without_regions(monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    monkeypatch.setattr(forward, "collect_garbage", lambda: None)  # after a graph break, it takes half a second


def looped(loop=loops.where_and_continue, make_expert=loops.Mlp, change=None, **options):
    def make():
        module = Looped(loop, make_expert)
        module.change = change
        return module

    return pair(make, **options)


def assert_same_step(fused, model, **options):
    """Which gradients are None included."""
    actual, expected = step(fused, **options), step(model, **options)
    assert actual.gradients.keys() == expected.gradients.keys()
    assert_steps_agree(actual, expected)
    return actual


def assert_as_written(model, phrase):
    details, reasons = records(model)
    assert not details and len(reasons) == LAYERS and all(phrase in each for each in reasons), mfuse.explain(model)


@pytest.mark.parametrize(
    ("family", "name", "detail"),
    [("qwen3_moe", "Qwen3MoeExperts", "gated silu"), ("gpt_oss", "GptOssExperts", "bias + clamped gated silu")],
)
def test_transformers_loop_leaves_its_block_whole(family, name, detail):
    model, fused = pair(functools.partial(of_transformers, family, name, "eager", limit=1.3))

    for length in (12, 2, 7):
        assert_same_step(fused, model, length=length)

    assert_wholly_fused(fused, detail)
    assert not mfuse.explain(fused).graph_breaks


SPELLINGS = [
    loops.where_and_continue,
    loops.one_hot_for_every_expert,
    loops.masks_by_slot,
    loops.masks_by_token,
    loops.scores_by_expert,
    loops.copies_of_the_tokens,
    loops.some_experts_by_count,
    loops.flat_positions_and_stacks,
    loops.after_a_graph_break,
]


@pytest.mark.parametrize("loop", SPELLINGS)
def test_spellings(loop):
    model, fused = looped(loop)

    assert_same_step(fused, model, length=1)  # two tokens leave an expert without any
    assert_same_step(fused, model, length=1, seed=1)

    assert_wholly_fused(fused)
    assert bool(mfuse.explain(fused).graph_breaks) == (loop is loops.after_a_graph_break)


@pytest.mark.parametrize("make", [functools.partial(of_transformers, "qwen3_moe", "Qwen3MoeExperts", "eager"), None])
def test_a_loop_obeys_autocast(make, kernel_device):
    model, fused = pair(make, kernel_device) if make else looped(device=kernel_device)
    before = mfuse.ops.launch_counts().get("experts_up", 0)

    assert_agree_in_bf16(step(fused, autocast=True), step(model, autocast=True))

    assert mfuse.ops.launch_counts()["experts_up"] > before  # which takes only 16 bits
    assert_wholly_fused(fused)


class _Layer(nn.Module):
    """Its router, its loop and its shared expert are in one class, and no block is around it."""

    def __init__(self):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, EXPERTS), loops.Mlp()
        self.experts = nn.ModuleList(loops.Mlp() for _ in range(EXPERTS))

    def forward(self, x, cues):
        tokens = x.view(-1, WIDTH)
        top = self.router(cues.view(-1, WIDTH)).softmax(-1).topk(2, dim=-1)
        ids, weights, out = top.indices, top.values, self.shared(tokens)
        for e, expert in enumerate(self.experts):
            rows, slots = (ids == e).nonzero(as_tuple=True)
            if len(rows):
                out[rows] += weights[rows, slots, None] * expert(tokens[rows])
        return out.view_as(x)


def test_a_layer_that_is_fused_alone():
    model = build_randomised(_Layer, "cpu")
    fused = mfuse.fuse(copy.deepcopy(model), strict=True)

    assert_same_step(fused, model, length=1)

    assert {(each.kind, each.module) for each in mfuse.explain(fused).fused} == {("experts", ""), ("mlp", "shared")}


def test_no_stack_of_the_weights_is_kept_for_the_backward_pass():
    _, fused = looped()
    step(fused)
    x, cues, _ = inputs_for(fused)
    ranks = set()

    with torch.autograd.graph.saved_tensors_hooks(lambda each: ranks.add(each.dim()) or each, lambda each: each):
        fused(x, cues)

    assert max(ranks) == 2
    assert_wholly_fused(fused)


def test_under_a_checkpoint():
    model, fused = looped()
    fused.run_block = functools.partial(checkpoint, use_reentrant=False)

    assert_same_step(fused, model, length=1)
    assert_wholly_fused(fused)


def _stacks_of_one_rank(self, x, ids, weights):
    out = torch.zeros_like(x)
    for e in range(EXPERTS):
        rows, slots = torch.where(ids == e)
        if len(rows):
            out[rows] += (x[rows] @ self.w1[e]).relu() @ self.w2[e] * weights[rows, slots, None]
    return out


@pytest.mark.parametrize("loop", [loops.where_and_continue, _stacks_of_one_rank])
def test_a_loop_that_skips_all_its_experts_gives_the_router_no_gradient(loop, kernel_device):
    model, fused = looped(loop, device=kernel_device, choices=EXPERTS + 2)
    for bias, is_reached in ((0, True), (0, True), (1000, False), (0, True)):
        for block in (*model.blocks, *fused.blocks):
            block.router.bias.data[EXPERTS:] = bias  # of other ranks' experts

        assert ("cues" in assert_same_step(fused, model).gradients) == is_reached

    assert_wholly_fused(fused)


def test_a_gradient_penalty():
    def penalised(model):
        x, cues, upstream = inputs_for(model)
        grads = torch.autograd.grad(model(x, cues), (x, cues), upstream, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return gradients_of(model) | {"x": x.grad}

    model, fused = looped()

    assert_gradients_agree(penalised(fused), penalised(model))
    assert_wholly_fused(fused)


def test_the_caller_may_overwrite_the_tokens():
    def overwriting(block, x, cues):
        out = block(x := x.clone(), cues)
        x.zero_()
        return out

    model, fused = looped()
    model.run_block = fused.run_block = overwriting

    assert_same_step(fused, model)
    assert_wholly_fused(fused)


NEAR_MISSES = {
    "an expert twice": "each expert once",
    "a capacity": "on a mask, an index or a count",
    "a count": "a value of an earlier one",
    "an attribute": "sets an attribute",
    "another's tokens": "depends on the tokens of another",
    "scaled tokens": "do not go to the tokens that it has read",
    "no gradient": "not an MLP",
    "one scaled expert": "not an MLP",
    "the first weight": "routing weights",
    "overwriting": "overwrite each other",
    "other tokens": "something else than an expert's tokens",
}


@pytest.mark.parametrize("change", NEAR_MISSES)
def test_near_misses_run_as_written(change):
    model, fused = looped(loops.changed, change=change)

    assert_same_step(fused, model)
    assert_as_written(fused, NEAR_MISSES[change])


@pytest.mark.parametrize(
    ("loop", "phrase"),
    [
        (loops.ids_that_repeat, "not straight from `topk`"),
        (loops.into_its_input, "that it also reads"),
        (loops.a_variable_outlives_it, "rows is used after the loop"),
    ],
)
def test_other_loops_run_as_written(loop, phrase):
    model, fused = looped(loop)

    assert_same_step(fused, model)
    assert_as_written(fused, phrase)


def _double_the_input(expert):
    expert.forward = lambda x, inner=expert.forward: inner(2 * x)


LATER_CHANGES = {
    "dropout": lambda expert: setattr(expert.drop, "p", 1.0),
    "another activation": lambda expert: setattr(expert, "act", nn.GELU()),
    "a wrapper": _double_the_input,
    "a hook": lambda expert: expert.up.register_forward_hook(lambda _module, _inputs, out: -out),
    "a bias": lambda expert: setattr(expert.up, "bias", nn.Parameter(torch.ones(expert.up.out_features))),
    "a frozen weight": lambda expert: expert.up.requires_grad_(False),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_later_change_to_one_expert_of_one_layer_is_followed(name):
    model, fused = looped()
    step(fused)
    assert_wholly_fused(fused)

    for each in (model, fused):
        LATER_CHANGES[name](each.blocks[1].experts.experts[-1])

    assert_same_step(fused, model)


def test_a_later_change_to_a_global_is_followed(monkeypatch):
    model, fused = looped(loops.changed)
    assert_same_step(fused, model)
    assert_wholly_fused(fused)

    monkeypatch.setattr(loops, "SCALE", 2.0)

    assert_same_step(fused, model)


def test_experts_with_dropout_are_fused_only_in_evaluation():
    def dropping():
        return nn.Sequential(loops.Mlp(), nn.Dropout(1.0))

    model, fused = looped(make_expert=dropping)
    assert_same_step(fused, model)
    assert_as_written(fused, "they have dropout")

    model, fused = (each.eval() for each in looped(make_expert=dropping))
    assert_same_step(fused, model)
    assert_wholly_fused(fused)


def test_the_first_call_finds_a_faulty_op(monkeypatch):
    real = listed.run
    monkeypatch.setattr(listed, "run", lambda *given: 1.2 * real(*given))
    model, fused = looped()

    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert_same_step(fused, model, length=1)
