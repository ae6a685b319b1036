"""`torch.compile` and `fuse`, in either order, keep every fusion and add no graph break."""

import contextlib
import importlib.util
import types

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from training_runs import adapt, assert_kernels_ran, assert_trains_alike, batches, under_peft

import mfuse
from zoo import SPECIMENS
from zoo.agreement import assert_gradients_agree, run_step

GPT, LLAMA = SPECIMENS["plain_gpt"], SPECIMENS["llama-sdpa"]
WHOLE = {"fullgraph": True, "backend": "aot_eager"}


@pytest.fixture(autouse=True)
def _fresh(fresh_dynamo):
    pass


def graph_breaks():
    return sum(torch._dynamo.utils.counters["graph_break"].values())


def through(compiled, specimen):
    return lambda _model, batch: specimen.step(compiled, batch)


@pytest.mark.parametrize("order", ["fuse first", "compile first", "compile and run first", "each block"])
def test_a_compiled_model(order, taped_device):
    specimen = LLAMA if order == "compile first" else GPT
    model, data = specimen.build(taped_device), batches(taped_device, [12, 12])
    if order == "fuse first":
        compiled = torch.compile(mfuse.fuse(model), **WHOLE)
    elif order == "each block":
        compiled = mfuse.fuse(model)
        for block in model.blocks:
            block.compile(**WHOLE)
    else:
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        if order == "compile and run first":
            specimen.step(compiled, data[0])
        mfuse.fuse(compiled)

    assert_trains_alike(model, specimen.build(taped_device), through(compiled, specimen), data, specimen.step)

    assert_kernels_ran(compiled, specimen.expected)
    assert not graph_breaks()


def enter_config(**settings):
    """Returns what undoes it. `monkeypatch` would end by deleting the setting, for all later tests."""
    undo = contextlib.ExitStack()
    undo.enter_context(torch._dynamo.config.patch(**settings))
    return undo.close


@pytest.mark.parametrize(("specimen", "checkpointed"), [(GPT, False), (GPT, True), (LLAMA, True)])
def test_a_compiled_function_that_calls_the_model(specimen, checkpointed, taped_device, replays, request):
    model = mfuse.fuse(specimen.build(taped_device))
    if checkpointed and specimen is GPT:
        model.checkpoint_options = {"use_reentrant": False}
    elif checkpointed:
        model.gradient_checkpointing_enable()
        if importlib.util.find_spec("kernels"):  # it sets a global in each layer, which stops an unfused model too
            request.addfinalizer(enter_config(skip_fwd_side_effects_in_bwd_under_checkpoint=True))
    step = torch.compile(lambda model, batch: specimen.step(model, batch), **WHOLE)
    data = batches(taped_device, [12, 12] if checkpointed else [12, 9, 10])

    assert_trains_alike(model, specimen.build(taped_device), step, data, specimen.step)

    assert_kernels_ran(model, specimen.expected)
    assert replays and not graph_breaks()


def test_the_users_own_code_goes_to_the_users_backend_and_the_users_loss_is_fused(taped_device):
    def step(model, batch):
        tokens = batch.tokens
        for _ in range(4):
            tokens = (tokens + 7) % 101
        with torch.autocast(tokens.device.type, torch.bfloat16):
            logits = model(tokens)["logits"]
        return {"loss": torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), batch.labels.flatten())}

    model, other = (mfuse.fuse(GPT.build(taped_device)) for _ in range(2))
    backend, (batch,) = CompileCounter(), batches(taped_device, [12])
    compiled = torch.compile(step, fullgraph=True, backend=backend)

    actual = run_step(compiled, model, batch)

    assert (backend.frame_count, backend.op_count) == (1, 8)
    assert_kernels_ran(model, GPT.expected)
    assert_gradients_agree(actual.gradients, run_step(step, other, batch).gradients)


def test_a_compiled_peft_model_inside_accelerates_wrapper(taped_device):
    from accelerate.utils import convert_outputs_to_fp32

    model, eager = (adapt(LLAMA.build(taped_device), target_modules=["q_proj"]) for _ in range(2))
    mfuse.fuse(model)
    model.forward = types.MethodType(convert_outputs_to_fp32(model.forward.__func__), model)

    step = through(torch.compile(model, **WHOLE), LLAMA)
    assert_trains_alike(model, eager, step, batches(taped_device, [12, 12]), LLAMA.step)

    assert_kernels_ran(model, under_peft(LLAMA.expected))


def test_one_compiled_function_tells_models_apart(device):
    step, (batch,) = torch.compile(lambda model, batch: GPT.step(model, batch), **WHOLE), batches(device, [12])
    first, second = (mfuse.fuse(GPT.build(device)) for _ in range(2))

    for model in (first, second):
        run_step(step, model, batch)

    assert mfuse.explain(first).to_dict()["fused"] == mfuse.explain(second).to_dict()["fused"] != []


def test_a_model_with_a_graph_break_of_its_own_is_still_fused(taped_device):
    def build():
        model = GPT.build(taped_device)
        model.tokens.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return model

    model, step = mfuse.fuse(build()), torch.compile(lambda model, batch: GPT.step(model, batch), backend="eager")

    assert_trains_alike(model, build(), step, batches(taped_device, [12, 12]), GPT.step)

    assert_kernels_ran(model, GPT.expected)


def test_export_gives_the_unfused_model(device):
    (batch,) = batches(device, [12])
    exported = torch.export.export(mfuse.fuse(GPT.build(device)), (batch.tokens,), strict=True).module()

    torch.testing.assert_close(exported(batch.tokens), GPT.build(device)(batch.tokens))
