"""Fused experts under the features of a training loop, with regions and tapes around them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from zoo import expert_loops as loops
from zoo.agreement import assert_gradients_agree, assert_steps_agree, assert_tensors_agree, gradients_of
from zoo.mixtures import (
    LAYERS,
    Dispatcher,
    assert_agree_in_bf16,
    assert_wholly_fused,
    inputs_for,
    of_transformers,
    pair,
    records,
    step,
)

GPT_OSS = functools.partial(of_transformers, "gpt_oss", "GptOssExperts", limit=1.25)
QWEN = functools.partial(of_transformers, "qwen3_moe", "Qwen3MoeExperts")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_tape_serves_every_routing(reentrant, taped_device, replays):
    model, fused = pair(QWEN, taped_device, torch.bfloat16)
    if reentrant is not None:
        fused.run_block = functools.partial(checkpoint, use_reentrant=reentrant)
    step(fused)
    replays.clear()

    assert_agree_in_bf16(step(fused, seed=1), step(model, seed=1))

    assert len(replays) == LAYERS
    assert_wholly_fused(fused)


@pytest.mark.parametrize("loop", [loops.where_and_continue, loops.one_hot_for_every_expert])
def test_a_loop_is_replayed_unless_it_gives_idle_experts_no_gradient(loop, taped_device, replays, monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    model, fused = pair(lambda: loops.Looped(loop, loops.sequential), taped_device)
    skips, with_gradients = loop is loops.where_and_continue, set()

    for seed in range(3):  # two tokens leave an expert without any
        actual = step(fused, 1, seed)
        assert_agree_in_bf16(actual, step(model, 1, seed))
        with_gradients.add(frozenset(actual.gradients))

    assert (len(with_gradients) > 1, bool(replays)) == (skips, not skips)
    assert_wholly_fused(fused, "bias + relu")


@pytest.mark.parametrize("device", ["cpu"])
def test_gemms_that_run_expert_by_expert_are_not_replayed(taped_device, replays, monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    model, fused = pair(functools.partial(QWEN, "eager"), taped_device, torch.float64)

    for seed in range(2):
        assert_steps_agree(step(fused, seed=seed), step(model, seed=seed))

    assert not replays


def test_one_graph_serves_every_length_after_the_second(captures):
    model, fused = pair(GPT_OSS)
    fused.run_block = functools.partial(checkpoint, use_reentrant=False)

    for length in (12, 7, 20, 3):
        assert_steps_agree(step(fused, length), step(model, length))

    assert len(captures) == 2
    assert_wholly_fused(fused)


def test_sorted_rows_of_any_number():
    model, fused = pair(lambda: Dispatcher(breaks=True))

    for length in (12, 7, 20):
        assert_agree_in_bf16(step(fused, length), step(model, length))

    assert records(fused) == (["gated silu"] * LAYERS, [])


def test_without_gradients():
    model, fused = pair(GPT_OSS, top_k=1)
    x, cues, _ = inputs_for(model)

    with torch.no_grad():
        assert_tensors_agree(fused(x, cues), model(x, cues))
    assert_wholly_fused(fused)


def test_frozen_experts_pass_gradients_on():
    model, fused = pair(lambda: GPT_OSS().requires_grad_(False))

    assert_steps_agree(step(fused), step(model))
    assert_wholly_fused(fused)


def test_a_gradient_penalty(taping):
    def penalised(model):
        x, cues, upstream = inputs_for(model)
        grads = torch.autograd.grad(model(x, cues), (x, cues), upstream, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return gradients_of(model) | {"x": x.grad}

    _, fused = pair(GPT_OSS)
    model, _ = pair(functools.partial(GPT_OSS, "eager"))

    assert_gradients_agree(penalised(fused), penalised(model))
    assert_wholly_fused(fused)


def test_the_caller_may_overwrite_the_tokens_which_a_gather_does_not_save():
    def overwriting(block, x, cues):
        out = block(x := x.clone(), cues)
        x.zero_()
        return out

    model, fused = pair(QWEN)
    model.run_block = fused.run_block = overwriting

    assert_steps_agree(step(fused), step(model))
    assert_wholly_fused(fused)


def test_the_result_is_no_view_on_which_fsdp_could_lose_its_hook():
    _, fused = pair(QWEN)
    bases = []
    for block in fused.blocks:
        block.experts.register_forward_hook(lambda _module, _inputs, out: bases.append(out._base))

    with pytest.warns(UserWarning, match="could not capture any block"):
        step(fused)

    assert [base is None for base in bases] == [True] * LAYERS
    assert_wholly_fused(fused)
