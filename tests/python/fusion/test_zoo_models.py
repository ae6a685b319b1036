"""Every zoo model computes what it did before fusing, and has every applicable kind fused in every layer."""

import copy

import pytest
import torch

import mfuse
from zoo import IN_HOUSE, SPECIMENS, make_batch
from zoo.agreement import assert_steps_agree, run_step
from zoo.bf16_rule import bf16_rule_violations
from zoo.records import assert_backends, assert_fused, kinds_within

# Autocast changes the graph and so costs another capture; these families cover the others' casts.
UNDER_AUTOCAST = [*IN_HOUSE, "gpt2-eager", "qwen3-sdpa", "gemma2-eager", "bert-eager"]


@pytest.mark.parametrize("name", SPECIMENS)
def test_fp32_steps_agree_with_eager_and_every_layer_is_fused(name, device, monkeypatch):
    if name == "gemma2-sdpa" and not pytest.importorskip("transformers").Gemma2ForCausalLM._supports_sdpa:
        pytest.skip("this transformers refuses SDPA for Gemma 2, because SDPA has no soft cap")
    monkeypatch.setattr("mfuse.fusion.patterns.experts.why_no_gain", lambda *_: None)  # a GPU leaves fp32 experts
    specimen = SPECIMENS[name]
    eager = specimen.build(device)
    fused = mfuse.fuse(copy.deepcopy(eager))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.003) for model in (fused, eager)]

    # Each step has other weights, tokens and padding, which exposes anything kept from the one before.
    for seed in range(3):
        batch = make_batch(device, seed=seed)
        assert_steps_agree(run_step(specimen.step, fused, batch), run_step(specimen.step, eager, batch))
        for optimizer in optimizers:
            optimizer.step()

    report = mfuse.explain(fused).to_dict()
    assert_fused(report, specimen.expected)
    assert_backends(report, device)
    assert {record["module"] for record in report["fused"]} <= dict(fused.named_modules()).keys()


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_bf16_gradients_are_within_twice_eagers_error(name, device):
    specimen, batch = SPECIMENS[name], make_batch(device)
    eager_fp32 = run_step(specimen.step, specimen.build(device), batch)
    eager_bf16 = run_step(specimen.step, specimen.build(device), batch, autocast=True)
    model = mfuse.fuse(specimen.build(device))

    fused = run_step(specimen.step, model, batch, autocast=True)

    assert bf16_rule_violations(fused.gradients, eager_bf16.gradients, eager_fp32.gradients) == {}
    for key, output in eager_bf16.outputs.items():
        assert (fused.outputs[key].dtype, fused.outputs[key].shape) == (output.dtype, output.shape), key
    assert fused.outputs["loss"].item() == pytest.approx(eager_fp32.outputs["loss"].item(), rel=5e-3)
    report = mfuse.explain(model).to_dict()
    assert_fused(report, specimen.expected)
    assert_backends(report, device)


def test_a_loss_in_the_training_loop_is_fused_or_explain_gives_its_replacement(device):
    specimen = IN_HOUSE["complex_rope"]
    model = mfuse.fuse(specimen.build(device))

    run_step(specimen.step, model, make_batch(device))

    explanation = mfuse.explain(model)
    assert "loss" in kinds_within(explanation.to_dict()["fused"]) or "mfuse." in str(explanation)
