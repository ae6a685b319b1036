"""What `mfuse run` says of a mixture of experts."""

import functools

import torch
from toy_training import FUSED_STEPS, with_optimizer

from zoo.mixtures import Mixture, inputs_for, of_transformers
from zoo.specimen import build_randomised


def test_fp32_experts_under_autocast_get_their_cost_and_cure_in_the_summary(watch, monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    make = functools.partial(of_transformers, "qwen3_moe", "Qwen3MoeExperts")
    run, (model, optimizer) = watch(fuse=True), with_optimizer(build_randomised(lambda: Mixture(make), "cpu"))

    for _ in range(FUSED_STEPS):
        x, cues, _ = inputs_for(model)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x.detach(), cues.detach()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    run.exit()

    assert "a 15th of bf16's rate" in run.notes and "set_experts_implementation('eager')" in run.notes
