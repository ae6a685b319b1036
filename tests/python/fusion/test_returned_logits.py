"""A fused loss need not form the logits, yet the ones that the model returns behave as eager's do."""

import copy
import functools
import io

import pytest
import torch

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of
from zoo.records import kinds_within

GPT = IN_HOUSE["plain_gpt"]


@functools.cache
def shared_fused_model(device):
    return mfuse.fuse(GPT.build(device))


@pytest.fixture
def runs(device):
    """(model, outputs) of the fused model, then of an eager one. Nothing has read either's logits."""
    fused, eager = shared_fused_model(device), GPT.build(device)
    fused.load_state_dict(eager.state_dict())
    fused.zero_grad()
    results = [(model, GPT.step(model, make_batch(device))) for model in (fused, eager)]
    assert "loss" in kinds_within(mfuse.explain(fused).to_dict()["fused"])
    return results


@pytest.fixture
def logits(runs):
    return [outputs["logits"] for _, outputs in runs]


def test_they_are_a_tensor_with_eagers_metadata(logits):
    actual, expected = logits

    assert isinstance(actual, torch.Tensor)
    for attribute in ("shape", "ndim", "dtype", "device", "requires_grad"):
        assert getattr(actual, attribute) == getattr(expected, attribute), attribute
    assert (len(actual), actual.stride()) == (len(expected), expected.stride())


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file)  # By default this accepts plain tensors only.


def edited_in_place(tensor):
    tensor[:, 0] = 0.0
    tensor /= 0.7
    return tensor


def edited_through_an_alias(tensor):
    tensor.detach()[1].zero_()
    return tensor


USES = {
    "argmax": lambda tensor: tensor.argmax(-1),
    "slice": lambda tensor: tensor[:, -1, :7],
    "mask": lambda tensor: tensor[torch.tensor([True, False, True])],
    "iterate": lambda tensor: next(iter(tensor)),
    "arithmetic": lambda tensor: 1 - 2 * tensor,
    "in a list": lambda tensor: torch.cat([tensor, tensor]),
    "as a keyword": lambda tensor: torch.softmax(input=tensor, dim=-1),
    "data": lambda tensor: tensor.data,
    "numpy": lambda tensor: torch.from_numpy(tensor.detach().cpu().numpy()),
    "tolist": lambda tensor: torch.tensor(tensor.tolist()),
    "deepcopy": lambda tensor: copy.deepcopy(tensor.detach()),
    "save": saved_and_loaded,
    "edit in place": edited_in_place,
    "edit through an alias": edited_through_an_alias,
}


@pytest.mark.parametrize("use", USES)
def test_the_first_use_gives_eagers_result(use, logits):
    assert_tensors_agree(*map(USES[use], logits))


def step_sgd(model):
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def step_fused_adamw(model):
    mfuse.AdamW(model.parameters(), lr=0.1).step()


def write_through_data(model):
    model.head.weight.data.mul_(2)


def run_another_batch(model):
    GPT.step(model, make_batch(model.head.weight.device, seed=1))


@pytest.mark.parametrize("meanwhile", [step_sgd, step_fused_adamw, write_through_data, run_another_batch])
def test_a_late_read_gives_the_logits_of_the_forward_call(meanwhile, runs, logits):
    model, outputs = runs[0]
    outputs["loss"].backward()

    meanwhile(model)

    assert_tensors_agree(*logits)


def z_loss_beside_the_loss(outputs):
    return outputs["loss"] + 0.1 * outputs["logits"].logsumexp(-1).square().mean()


def logits_alone(outputs):
    return outputs["logits"][:, -1].square().mean()


def logits_first_read_without_grad(outputs):
    with torch.no_grad():
        outputs["logits"].argmax(-1)
    return z_loss_beside_the_loss(outputs)


@pytest.mark.parametrize("objective", [z_loss_beside_the_loss, logits_alone, logits_first_read_without_grad])
def test_they_carry_gradients(objective, runs):
    for _, outputs in runs:
        objective(outputs).backward()

    assert_gradients_agree(*(gradients_of(model) for model, _ in runs))


def test_a_first_read_under_autocast_keeps_the_forward_calls_precision(logits, device):
    actual, expected = logits

    with torch.autocast(str(device), torch.bfloat16):
        actual = actual.clone()

    assert_tensors_agree(actual, expected)
