"""Each example trains a fused model, logs its MFU, and never forms the logits."""

import copy
import importlib
import inspect
import os
from pathlib import Path

import pytest
import torch

import mfuse
from mfuse.fusion.logits.deferred import DeferredLogits
from mfuse.fusion.logits.head_call import HeadCall
from zoo.records import assert_backends, kinds_within

STEPS, LENGTH, ROWS = 4, 16, 4


@pytest.fixture
def run_example(device, monkeypatch, tmp_path, spy):
    from accelerate.state import AcceleratorState

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MFUSE_METER_DIR", str(tmp_path))
    monkeypatch.setattr("os.environ", dict(os.environ))  # the frameworks write to it
    reads = spy(HeadCall, "was_computed")
    options = ["--steps", str(STEPS), "--width", "64", "--length", str(LENGTH), "--peak-tflops", "1"]

    def run(name):
        AcceleratorState._reset_state(reset_partial_state=True)
        result = importlib.import_module(name).main(options + ["--cpu"] * (device == "cpu"))
        assert not reads
        return result

    yield run
    AcceleratorState._reset_state(reset_partial_state=True)


def assert_all_fused(model, device):
    report = mfuse.explain(model).to_dict()
    assert kinds_within(report["fused"]) >= {"attention", "rope", "norm", "mlp", "loss"}
    assert not report["skipped"] and not report["graph_breaks"]
    assert_backends(report, device)


def assert_metered(figures, model, tokens):
    gemm_weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    flops_per_token = 6 * gemm_weights + 12 * model.config.num_hidden_layers * model.config.hidden_size * LENGTH
    assert figures["tokens_per_s"] * figures["step_s"] == pytest.approx(tokens, rel=1e-4)
    assert figures["mfu"] == pytest.approx(figures["tokens_per_s"] * flops_per_token / 1e12, rel=1e-2)


def test_trainer_in_bf16_gives_the_unfused_losses(run_example, device, monkeypatch):
    trainer = run_example("with_trainer")

    assert_all_fused(trainer.model, device)
    logs = trainer.state.log_history[:STEPS]
    assert_metered(logs[-1], trainer.model, 2 * ROWS * LENGTH)
    monkeypatch.setattr(mfuse, "fuse", lambda model: model)
    monkeypatch.setattr(mfuse, "explain", repr)
    unfused = run_example("with_trainer").state.log_history[:STEPS]
    assert [log["loss"] for log in logs] == pytest.approx([log["loss"] for log in unfused], rel=3e-3)
    assert logs[-1]["loss"] < 0.95 * logs[0]["loss"]


def test_trl_with_lora_gives_the_unfused_losses(run_example, device, nothing_held_back, monkeypatch):
    pytest.importorskip("trl")
    trainer = run_example("with_trl")

    report = mfuse.explain(trainer.model).to_dict()
    assert kinds_within(report["fused"]) >= {"attention", "rope", "norm", "mlp", "loss"}
    assert not report["skipped"] and not report["graph_breaks"]
    assert_backends(report, device)
    logs = trainer.state.log_history[:STEPS]
    assert logs[-1]["tokens_per_s"] * logs[-1]["step_s"] == pytest.approx(ROWS * LENGTH, rel=1e-4)
    assert logs[-1]["mfu"] > 0
    monkeypatch.setattr(mfuse, "fuse", lambda model: model)
    monkeypatch.setattr(mfuse, "explain", repr)
    unfused = run_example("with_trl").state.log_history[:STEPS]
    assert [log["loss"] for log in logs] == pytest.approx([log["loss"] for log in unfused], rel=3e-3)
    assert logs[-1]["loss"] < 0.98 * logs[0]["loss"]


def test_accelerate_and_the_model_that_it_unwraps(run_example, device):
    model, history = run_example("with_accelerate")

    assert_all_fused(model, device)
    assert_metered(history[-1], model, 2 * ROWS * LENGTH)
    assert next(iter(inspect.signature(model.forward).parameters)) == "input_ids"
    tokens = torch.arange(LENGTH, device=device)[None]
    outputs, duplicate = model(tokens, labels=tokens), copy.deepcopy(model)
    assert isinstance(outputs.logits, DeferredLogits)
    torch.testing.assert_close(outputs.loss, mfuse.unfuse(model)(tokens, labels=tokens).loss)
    torch.nn.init.zeros_(model.lm_head.weight)
    torch.testing.assert_close(outputs.loss, duplicate(tokens, labels=tokens).loss)


def test_lightning(run_example, device):
    trainer = run_example("with_lightning")

    model = trainer.lightning_module.model
    assert_all_fused(model, device)
    assert_metered({name: value.item() for name, value in trainer.callback_metrics.items()}, model, ROWS * LENGTH)
    assert not model._forward_pre_hooks
