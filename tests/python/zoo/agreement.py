"""Runs a training step, and compares two such steps in fp32."""

from dataclasses import dataclass

import torch

# Relative to a tensor's largest element. fp32 rounding moves most models by 2e-6 and T5 by 1.3e-5; the
# nearest look-alike, a GELU with a rounded constant, is 8e-4 away.
TOLERANCE = 5e-5

# A gradient this far below the model's largest is zero in exact arithmetic, as a key bias's is.
ZERO_GRADIENT = 1e-6


@dataclass(frozen=True)
class StepResult:
    outputs: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]


def gradients_of(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def run_step(step, model, batch, autocast=False):
    """Forward and backward from cleared gradients; `autocast` turns on bf16."""
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        outputs = step(model, batch)
    outputs["loss"].backward()
    return StepResult({name: value.detach().clone() for name, value in outputs.items()}, gradients_of(model))


def assert_tensors_agree(actual, expected, name="tensor"):
    allowed = TOLERANCE * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=allowed, msg=lambda details: f"{name}: {details}")


def assert_gradients_agree(actual, expected):
    assert actual.keys() == expected.keys()
    noise = ZERO_GRADIENT * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        if gradient.abs().max() < noise:
            assert actual[name].abs().max() < noise, f"the gradient of {name} should be zero"
        else:
            assert_tensors_agree(actual[name], gradient, f"gradient of {name}")


def assert_steps_agree(actual, expected):
    assert actual.outputs.keys() == expected.outputs.keys()
    for name, output in expected.outputs.items():
        assert_tensors_agree(actual.outputs[name], output, name)
    assert_gradients_agree(actual.gradients, expected.gradients)


def assert_steps_identical(actual, expected):
    torch.testing.assert_close(actual.outputs, expected.outputs, rtol=0, atol=0)
    torch.testing.assert_close(actual.gradients, expected.gradients, rtol=0, atol=0)
