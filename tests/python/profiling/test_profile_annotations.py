"""The trace names each module and each fused op, however the model is run, and recording changes nothing that runs."""

import collections

import pytest
import torch
from recordings import record
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters

import mfuse
from mfuse.fusion.replay import program
from zoo import SPECIMENS, make_batch
from zoo.agreement import assert_steps_agree, run_step
from zoo.batch import LAYERS, ROWS, VOCAB, WIDTH

GPT = SPECIMENS["plain_gpt"]
SEQ = 12
TOKENS = ROWS * SEQ


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def gpt_stepper(model, device, results=None, **options):
    batch = make_batch(device, seq=SEQ)
    return lambda: ([] if results is None else results).append(run_step(GPT.step, model, batch, **options))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_shows_again_when_it_is_recomputed(device, tmp_path, reentrant):
    model = GPT.build(device)
    model.checkpoint_options = {"use_reentrant": reentrant}

    calls = collections.Counter(record(model, gpt_stepper(model, device), tmp_path, 1).modules)

    assert (calls["PlainGpt"], calls["head"], calls["blocks.1"], calls["blocks.1.mlp.0"]) == (1, 1, 2, 2)


class Traced(nn.Linear):
    """Dynamo traces the call of such a module, as of Hugging Face's layers, and guards on all that it meets."""

    def __call__(self, x):
        return super().__call__(x)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Traced(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(x).relu()
        torch._dynamo.graph_break()
        return self.second(x)


def compiled(how, backend):
    """The model to profile, the function to call, and the modules that must show."""
    model = nn.Sequential(Traced(4, 4), Broken(), nn.Linear(4, 1))
    model.register_forward_hook(lambda *_: None)
    if how == "wrapper":
        model = torch.compile(model, backend=backend)
        return model, model, {"Sequential"}
    if how == "inner model":
        return model, torch.compile(model, backend=backend), set()
    if how == "function":
        return model, torch.compile(lambda x: model(x), backend=backend), set()
    if how == "function inside":
        hidden = torch.compile(lambda x: model[0](x), backend=backend)
        model.forward = lambda x: model[2](model[1](hidden(x)))
        return model, model, {"Sequential", "1", "2"}
    if how == "in place":
        model[1].compile(backend=backend)
    else:
        model[1] = torch.compile(model[1], backend=backend)
    return model, model, {"Sequential", "1", "2"}


@pytest.mark.parametrize("how", ["wrapper", "inner model", "function", "function inside", "in place", "layer"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_is_compiled_no_more_than_without_us(tmp_path, how, warm):
    def compilations(run):
        torch._dynamo.reset()
        counters.clear()
        backend = CompileCounter()
        model, call, shown = compiled(how, backend)

        def step():
            call(torch.ones(3, 4)).sum().backward()

        if warm:
            step()
        run(model, step, shown)
        step()
        return backend.frame_count, backend.op_count, counters["frames"]["total"]

    def recorded(model, step, shown):
        assert set(record(model, step, tmp_path, 3, warmup=2, steps=1).modules) >= shown

    assert compilations(recorded) == compilations(lambda _, step, __: step())


def test_a_model_can_be_fused_while_it_is_recorded(tmp_path):
    model = nn.Sequential(*(nn.Sequential(*(Traced(4, 4) for _ in range(3)), nn.GELU()) for _ in range(2)))
    counters.clear()
    with mfuse.profile(model, tmp_path):
        mfuse.fuse(model)
        for _ in range(3):
            model(torch.ones(3, 4, requires_grad=True))

    assert counters["stats"]["unique_graphs"] == 1


@pytest.fixture
def replays(monkeypatch):
    called, call = [], program.Program.__call__
    monkeypatch.setattr(program.Program, "__call__", lambda self, inputs: called.append(self) or call(self, inputs))
    return called


def test_a_fused_model_keeps_its_tape_and_shows_each_op(kernel_device, tmp_path, replays):
    model, results = mfuse.fuse(GPT.build(kernel_device)), []
    step = gpt_stepper(model, kernel_device, results, autocast=True)
    step()
    before = counters["frames"]["total"], mfuse.explain(model).to_dict(), replays[-LAYERS:]
    replays.clear()

    trace = record(nn.ModuleDict({"outer": model}), step, tmp_path, 1)

    assert (counters["frames"]["total"], mfuse.explain(model).to_dict(), replays) == before
    if kernel_device == "cpu":  # a GPU's attention adds with atomics
        assert_steps_agree(*results)
    assert {"outer", "outer.blocks.0", "outer.blocks.1", "outer.norm", "outer.head"} <= set(trace.modules)
    shown = {(op["op"], op.get("kind"), op.get("module"), "backward" in op) for op in trace.ops}
    for backward in (False, True):
        for op, kind, module in [
            ("layer_norm", "norm", "norm1"),
            ("mm", None, "attention"),
            ("attention", "attention", "attention"),
            ("mm", None, "attention.out"),
            ("layer_norm", "norm", "norm2"),
            ("mm", None, "mlp.0"),
            ("activation", "mlp", "mlp"),
            ("mm", None, "mlp.2"),
        ]:
            assert (op, kind, f"outer.blocks.1.{module}", backward) in shown
    matrices = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    gemms = [op for op in trace.ops if op["op"] != "attention"]
    assert sum(int(op.get("model_flops", 0)) for op in gemms) == 6 * matrices * TOKENS
    assert sum(int(op.get("flops", 0)) for op in gemms) == 6 * (matrices + (128 - VOCAB) * WIDTH) * TOKENS
    activation = next(op for op in trace.ops if op["op"] == "activation")
    assert int(activation["bytes"]) == 2 * TOKENS * 2 * WIDTH * 2 + 2 * WIDTH * 4  # in and out, and the bias


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_fused_model_counts_no_recomputation_as_model_flops(kernel_device, tmp_path, reentrant):
    model = mfuse.fuse(GPT.build(kernel_device))
    model.checkpoint_options = {"use_reentrant": reentrant}

    trace = record(model, gpt_stepper(model, kernel_device, autocast=True), tmp_path, 2)

    assert trace.modules.count("blocks.1") == 2
    assert {"blocks.1.attention", "blocks.1.mlp", "blocks.1.norm2"} <= {op.get("module") for op in trace.ops}
    assert {"backward" in op for op in trace.ops if op["op"] == "activation"} == {False, True}
    gemms = [op for op in trace.ops if op["op"] == "mm" and op.get("module") == "blocks.1.mlp.0"]
    assert [op["model_flops"] != "0" for op in gemms] == [True, False, True, True]


@pytest.mark.usefixtures("epilogues_at_any_size")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_gemms_with_epilogues_state_their_work_and_their_layer(kernel_device, tmp_path, checkpointed):
    model = mfuse.fuse(GPT.build(kernel_device))
    model.checkpoint_options = {"use_reentrant": False} if checkpointed else None
    step = gpt_stepper(model, kernel_device, autocast=True)
    step()

    trace = record(model, step, tmp_path, 1)

    shown = {(op["op"], op.get("module"), "backward" in op) for op in trace.ops if op.get("model_flops", "0") != "0"}
    assert {("mlp_mm", "blocks.1.mlp.0", False), ("mlp_mm", "blocks.1.mlp.2", True), ("head_mm", None, False)} <= shown
    matrices = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    assert sum(int(op.get("model_flops", 0)) for op in trace.ops if op["op"].endswith("mm")) == 6 * matrices * TOKENS


def test_a_fused_block_that_runs_op_by_op_shows_its_submodules(kernel_device, tmp_path):
    model = mfuse.fuse(GPT.build(kernel_device))

    with torch.autograd.graph.save_on_cpu():
        trace = record(model, gpt_stepper(model, kernel_device), tmp_path, 1)

    assert {"blocks.1.attention", "blocks.1.mlp", "blocks.1.norm2"} <= set(trace.modules)


def test_the_ops_show_under_a_plain_profiler(kernel_device):
    hidden = torch.randn(8, 16, device=kernel_device, requires_grad=True)
    weight = torch.randn(100, 16, device=kernel_device, requires_grad=True)
    labels, optimizer = torch.arange(8, device=kernel_device), mfuse.AdamW([weight], max_grad_norm=1.0)

    with torch.autograd.profiler.profile(use_kineto=True) as profiler:
        rows = mfuse.ops.dropout_add(hidden, hidden)
        mfuse.ops.linear_cross_entropy(rows, weight, labels, reduction="none").sum().backward()
        optimizer.step()

    names = [event.name for event in profiler.function_events]
    logits = f"mfuse::mm kind=loss flops={2 * 8 * 16 * 128} model_flops=%d bytes={4 * (8 * 16 + 128 * 16 + 8 * 128)}"
    assert {
        f"mfuse::dropout_add kind=dropout-add bytes={3 * hidden.nbytes}",
        logits % (2 * 8 * 16 * 100),
        logits % 0 + " backward",
        f"mfuse::gradient_norm kind=optimizer bytes={weight.nbytes}",
        f"mfuse::adamw kind=optimizer bytes={7 * weight.nbytes}",
    } <= set(names)
