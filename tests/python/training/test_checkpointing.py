"""Activation checkpointing recomputes exactly what ran first, dropout included, and keeps the tapes."""

import pytest
import torch
from autograd_models import WIDTH, PostNorm, assert_near, learned, twins
from region_models import Stack
from torch.utils.checkpoint import checkpoint
from training_runs import MODES, assert_kernels_ran, assert_trains_alike, batches

import mfuse
from mfuse.fusion.replay import family, program_cache
from zoo import SPECIMENS
from zoo.agreement import assert_gradients_agree, gradients_of, run_step
from zoo.batch import LAYERS

GPT, LLAMA = SPECIMENS["plain_gpt"], SPECIMENS["llama-sdpa"]


def checkpointed_gpt(device, mode, **options):
    model = mfuse.fuse(GPT.build(device, **options))
    model.checkpoint_options = MODES[mode]
    return model


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpointed_llama_trains_as_the_unfused_one(mode, taped_device, replays):
    fused, data = mfuse.fuse(LLAMA.build(taped_device)), batches(taped_device)
    fused.gradient_checkpointing_enable(MODES[mode])

    assert_trains_alike(fused, LLAMA.build(taped_device), LLAMA.step, data)

    assert_kernels_ran(fused, LLAMA.expected)
    assert mode == "selective" or len(replays) >= len(data) * LAYERS


@pytest.mark.parametrize("mode", MODES)
def test_with_dropout_it_trains_as_without_checkpointing(mode, taped_device):
    fused, plain = checkpointed_gpt(taped_device, mode, dropout=0.2), mfuse.fuse(GPT.build(taped_device, dropout=0.2))

    assert_trains_alike(fused, plain, GPT.step, batches(taped_device))

    assert_kernels_ran(fused, GPT.expected)


def test_a_recomputation_leaves_out_the_blocks_last_gemm(kernel_device):
    model, (batch,) = checkpointed_gpt(kernel_device, "non-reentrant", dropout=0.2), batches(kernel_device, [12])

    def step():
        torch.manual_seed(0)
        before = mfuse.ops.launch_counts().get("norm_forward", 0)
        result = run_step(GPT.step, model, batch, autocast=True)
        return result.gradients, mfuse.ops.launch_counts()["norm_forward"] - before

    step()
    recomputed, launches = step()
    model.checkpoint_options = None
    kept, plain_launches = step()

    # Two norms again, but not the dropout and add that follow the last GEMM.
    assert launches == plain_launches + 2 * LAYERS
    assert_gradients_agree(recomputed, kept)


def test_one_checkpoint_around_several_blocks(taped_device, replays):
    def step(model, batch):
        return {"loss": checkpoint(lambda: GPT.step(model, batch)["loss"], use_reentrant=False)}

    assert_trains_alike(mfuse.fuse(GPT.build(taped_device)), GPT.build(taped_device), step, batches(taped_device))
    assert replays


def test_many_lengths_in_flight_are_each_recomputed_as_they_first_ran(taped_device, monkeypatch, recordings):
    monkeypatch.setattr(family, "_MAX_CREDITS", 0)
    monkeypatch.setattr(program_cache, "FIRST_SHAPES", 1)
    monkeypatch.setattr(program_cache, "CALLS_TO_EARN_A_TAPE", LAYERS + 1)
    fused, eager = checkpointed_gpt(taped_device, "non-reentrant"), GPT.build(taped_device)

    for lengths in ([12, 9, 10, 10, 10], [10, 7]):
        for model in (fused, eager):
            sum(GPT.step(model, batch)["loss"] for batch in batches(taped_device, lengths)).backward()
        assert_gradients_agree(gradients_of(fused), gradients_of(eager))

    assert len(recordings) == 3  # 12 on its own graph, 9, and in the second round 10


def test_checkpointed_inputs_that_are_offloaded(taped_device, replays):
    def step(model, batch):
        with torch.autograd.graph.save_on_cpu():
            return GPT.step(model, batch)

    fused = checkpointed_gpt(taped_device, "non-reentrant")
    assert_trains_alike(fused, GPT.build(taped_device), step, batches(taped_device), GPT.step)
    assert replays


class Gated(PostNorm):
    def forward(self, x, gate, shift):
        return x + super().forward(torch.nn.functional.layer_norm(x, (WIDTH,))) * gate + shift


@pytest.mark.parametrize(
    "inputs_from",
    [lambda x: (x.mT, x.mT + 1, x.mT + 2), lambda x: (x + 1, x[:, :1].expand_as(x), x + 2), lambda x: (x + 1, x, x)],
    ids=["transposed", "broadcast", "one tensor twice"],
)
def test_inputs_that_offloading_gives_back_as_contiguous_copies(inputs_from, taped_device, captures):
    def offloaded(block, *inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous().clone(), lambda x: x):
            return checkpoint(block, *inputs, use_reentrant=False)

    def gradients(model):
        model.run_block = offloaded
        loss = model(*inputs_from(x)).sin().sum()
        in_first_pass = len(captures)
        grads = torch.autograd.grad(loss, [x, *learned(model)])
        assert len(captures) == in_first_pass > 0
        return grads

    x = torch.randn(2, WIDTH, WIDTH, device=taped_device, requires_grad=True)
    fused, eager = twins(Stack(Gated), taped_device)
    assert_near(gradients(fused), gradients(eager))
