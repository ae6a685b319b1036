"""Records what another library's training loop does to a model, and compares a fused run with an unfused one."""

import contextlib
from dataclasses import dataclass, field

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

import mfuse
from zoo.agreement import TOLERANCE, assert_gradients_agree, gradients_of
from zoo.bf16_rule import bf16_rule_violations
from zoo.records import assert_backends, assert_fused

STEPS, ROWS = 3, 4

# With the usual eps, Adam would turn the rounding noise in a gradient of zero into a full step.
LEARNING_RATE, ADAM_EPS = 2e-3, 1e-2


@dataclass
class Run:
    model: object
    losses: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # as the optimizer sees them, so after any clipping
    norms: list = field(default_factory=list)  # before clipping, where the library logs them


@contextlib.contextmanager
def recorded(model):
    run = Run(model)
    with register_optimizer_step_pre_hook(lambda *_: run.gradients.append(gradients_of(model))):
        yield run


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps the first device and precision that a process asks for."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def trainer_options(device):
    """What a short test must set in `TrainingArguments` or a subclass."""
    return {
        "max_steps": STEPS,
        "per_device_train_batch_size": ROWS,
        "learning_rate": LEARNING_RATE,
        "adam_epsilon": ADAM_EPS,
        "use_cpu": device == "cpu",
        "logging_steps": 1,
        "disable_tqdm": True,
    }


def run_trainer(trainer):
    with recorded(trainer.model) as run:
        trainer.train()
    logs = trainer.state.log_history[:STEPS]
    run.losses, run.norms = [log["loss"] for log in logs], [log["grad_norm"] for log in logs]
    return run


def assert_runs_agree(fused, unfused):
    """In fp32."""
    assert len(fused.losses) == len(fused.gradients) == STEPS
    # GRPO's loss is a sum of advantages of size 1 that nearly cancel.
    assert fused.losses == pytest.approx(unfused.losses, rel=TOLERANCE, abs=1e-6)
    assert fused.norms == pytest.approx(unfused.norms, rel=TOLERANCE)
    for actual, expected in zip(fused.gradients, unfused.gradients, strict=True):
        assert any(gradient.any() for gradient in expected.values())
        assert_gradients_agree(actual, expected)


def assert_runs_agree_in_bf16(fused, unfused, exact, loss_tolerance=5e-3):
    assert len(fused.losses) == len(fused.gradients) == STEPS
    assert fused.losses == pytest.approx(unfused.losses, rel=loss_tolerance)
    assert bf16_rule_violations(fused.gradients[0], unfused.gradients[0], exact.gradients[0]) == {}


def assert_really_fused(model, expected, device, skipped=(), compiled=()):
    """`skipped` names the kinds that `explain` must list as such, and `compiled` those that Inductor may run."""
    report = mfuse.explain(model).to_dict()
    assert_fused(report, expected)
    assert {record["kind"] for record in report["skipped"]} == set(skipped), report["skipped"]
    breaks = [record for record in report["graph_breaks"] if "generate()" not in record["reason"]]  # GRPO generates
    assert not breaks, breaks
    ours = [record for record in report["fused"] if record["backend"] != "inductor" or record["kind"] not in compiled]
    assert_backends({"fused": ours}, device)
