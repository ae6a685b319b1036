"""A fused model is still the user's model, and fusing it touches nothing else."""

import copy
import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import assert_steps_agree, assert_steps_identical, assert_tensors_agree, run_step
from zoo.records import assert_fused

GPT = IN_HOUSE["plain_gpt"]


def step(model, device):
    return run_step(GPT.step, model, make_batch(device))


def identities(model):
    members = (*model.named_modules(), *model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return [(name, id(member)) for name, member in members]


def test_fuse_keeps_the_object_its_parameters_state_dict_and_repr(device):
    model, eager = GPT.build(device), GPT.build(device)
    before = identities(model)

    assert mfuse.fuse(model) is model
    step(model, device)

    assert identities(model) == before
    assert isinstance(model, type(eager))
    assert repr(model) == repr(eager)
    assert list(model.state_dict()) == list(eager.state_dict())
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_fusing_twice_is_fusing_once_and_one_unfuse_restores_eager_bit_for_bit(device):
    model = GPT.build(device)
    eager = step(model, device)
    once = step(mfuse.fuse(model), device)
    records = mfuse.explain(model).to_dict()["fused"]

    assert mfuse.fuse(model) is model
    assert_steps_agree(step(model, device), once)
    assert mfuse.explain(model).to_dict()["fused"] == records

    mfuse.unfuse(model)
    assert_steps_identical(step(model, device), eager)


def test_another_model_of_the_same_class_stays_bit_identical(device):
    bystander = GPT.build(device)
    before = step(bystander, device)

    step(mfuse.fuse(GPT.build(device)), device)

    assert_steps_identical(step(bystander, device), before)
    assert_steps_identical(step(GPT.build(device), device), before)


def test_a_deep_copy_runs_on_its_own_weights(device):
    model, eager = mfuse.fuse(GPT.build(device)), GPT.build(device)
    original = step(model, device)

    duplicate = copy.deepcopy(model)
    with torch.no_grad():
        for weight in (*duplicate.parameters(), *eager.parameters()):
            weight.mul_(0.9)

    assert_steps_agree(step(duplicate, device), step(eager, device))
    assert_steps_agree(step(model, device), original)


def test_the_whole_model_survives_torch_save_and_load(device):
    model, file = mfuse.fuse(GPT.build(device)), io.BytesIO()
    original = step(model, device)

    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)

    assert_steps_agree(step(loaded, device), original)
    assert_steps_agree(step(model, device), original)


def test_eval_turns_dropout_off_with_and_without_labels(device):
    model, eager = mfuse.fuse(GPT.build(device, dropout=0.3)), GPT.build(device, dropout=0.3).eval()
    batch = make_batch(device)
    step(model, device)

    model.eval()
    with torch.no_grad():
        assert_tensors_agree(GPT.step(model, batch)["loss"], GPT.step(eager, batch)["loss"])
    with torch.inference_mode():
        assert_tensors_agree(model(batch.tokens)["logits"], eager(batch.tokens)["logits"])


def test_a_model_moved_to_an_unsupported_dtype_keeps_its_precision(device):
    model = mfuse.fuse(GPT.build(device))
    step(model, device)
    assert_fused(mfuse.explain(model).to_dict(), GPT.expected)

    fused, eager = step(model.to(torch.float64), device), step(GPT.build(device).double(), device)

    torch.testing.assert_close(fused.gradients, eager.gradients, rtol=1e-10, atol=1e-12)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_gives_the_unfused_model(device):
    model, x = (
        mfuse.fuse(torch.nn.TransformerEncoderLayer(16, 2, 32, 0.0, device=device)),
        torch.randn(5, 2, 16, device=device),
    )

    traced = torch.jit.trace(model, torch.zeros_like(x), check_trace=False)

    assert_tensors_agree(traced(x), mfuse.unfuse(model)(x))


@pytest.mark.parametrize(
    "aside",
    [lambda: FakeTensorMode(allow_non_fake_inputs=True), lambda: torch._dynamo.config.patch(disable=True)],
    ids=["fake tensors", "no Dynamo"],
)
def test_a_call_that_cannot_be_fused_leaves_later_ones_fused(aside, device):
    model, batch = mfuse.fuse(GPT.build(device)), make_batch(device)
    with aside():
        GPT.step(model, batch)

    assert_steps_agree(step(model, device), step(GPT.build(device), device))
    assert {"attention", "mlp", "loss"} <= {record.kind for record in mfuse.explain(model).fused}
