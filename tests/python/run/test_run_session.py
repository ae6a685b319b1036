"""What `mfuse run` does inside the script's process, with this process for the script."""

import copy
import gc
import gzip
import json
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_post_hook
from toy_training import FUSED_STEPS, PLAIN_STEPS, Gpt, batch, is_fused, leftovers, pace, step, train, with_optimizer

import mfuse
from command import run as mfuse_command
from mfuse.demo import gpt
from mfuse.run import models


def test_profiling_changes_no_loss_and_leaves_nothing_attached(watch):
    expected = train(*with_optimizer(), PLAIN_STEPS, plain_s=0)
    run = watch()
    model, optimizer = with_optimizer()
    assert train(model, optimizer, PLAIN_STEPS, plain_s=0) == expected
    assert leftovers(model) == []
    assert (run.status["stage"], run.recorded_steps()) == ("done", [8, 9])
    assert run.names().count("module: blocks.1.up") == 2
    assert run.names().count("Optimizer.step#AdamW.step") == 2
    freed = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert freed() is None


def test_the_recorded_events_are_freed_without_a_garbage_collection(watch, monkeypatch):
    holders, export = [], torch.profiler.profile.export_chrome_trace

    def noting(self, path):
        holders.append(weakref.ref(self.profiler))
        export(self, path)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", noting)
    watch()
    gc.disable()
    try:
        train(*with_optimizer(), PLAIN_STEPS, plain_s=0)
        assert [holder() for holder in holders] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("speeds", "outcome"), [({}, "kept"), ({"plain_s": 0, "fused_s": 0.05}, "slower")])
def test_the_fusion_stays_only_if_it_is_faster_and_the_loss_goes_on(watch, speeds, outcome):
    expected = train(*with_optimizer(), FUSED_STEPS + 1, plain_s=0)
    run = watch(fuse=True)
    model, optimizer = with_optimizer()
    assert train(model, optimizer, FUSED_STEPS + 1, **speeds) == pytest.approx(expected, rel=1e-4)
    assert (run.status["outcome"], is_fused(model), leftovers(model)) == (outcome, outcome == "kept", [])
    assert run.status["fused"].keys() >= {"mlp", "norm", "loss"}
    assert run.status["coverage"]["captured"] == run.status["coverage"]["blocks"] > 0
    assert (run.status["skipped"], run.status["graph_breaks"]) == (0, 0)
    assert run.recorded_steps("after") == [17, 18]


def test_fp8_is_kept_though_its_rounding_is_coarser_than_the_comparison_allows(watch, monkeypatch):
    monkeypatch.setattr("mfuse.fusion.patterns.fp8.MIN_SIDE", 16)
    run = watch(fuse=True, precision="fp8", steps=1, warmup=1)
    train(*with_optimizer(), FUSED_STEPS)
    assert (run.status["outcome"], run.status["precision"], run.status["fused"]["fp8"]) == ("kept", "fp8", 6)
    assert run.status["comparison"]["agrees"]


def test_accumulated_passes_and_two_optimizers_are_one_step(watch):
    run, model = watch(), Gpt()
    optimizers = [torch.optim.SGD([p for p in model.parameters() if p.dim() == dim], lr=0.1) for dim in (1, 2)]
    for number in range(PLAIN_STEPS):
        for _ in range(3):
            model(batch(number)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert (run.status["stage"], run.names().count("module: Gpt")) == ("done", 6)
    assert run.names().count("Optimizer.step#SGD.step") == 4


def test_a_step_that_calls_its_parents_step_counts_once(watch):
    class Clipping(torch.optim.AdamW):
        def step(self):
            super().step()

    with_optimizer()  # which makes PyTorch hook the parent's step too
    run, model = watch(), Gpt()
    train(model, Clipping(model.parameters()), 5, plain_s=0)
    assert run.status["steps"] == 5


@pytest.mark.parametrize("evaluated_before", [4, 8, 9])
def test_an_evaluation_is_neither_timed_nor_recorded(watch, evaluated_before):
    run = watch()
    model, optimizer = with_optimizer()
    for number in range(14):
        if number == evaluated_before:
            with torch.no_grad():
                model(batch(0))
                pace(model, plain_s=0.5)
        step(model, optimizer, number)
    assert run.status["before"]["step_us"] < 0.1e6
    assert run.recorded_steps() == {4: [8, 9], 8: [11, 12], 9: [8]}[evaluated_before]
    assert run.names().count("module: Gpt") == len(run.recorded_steps())


def test_steps_that_a_grad_scaler_skips_are_not_recorded(watch):
    run, scaler = watch(), torch.amp.GradScaler("cpu")
    model, optimizer = with_optimizer()
    for number in range(17):
        scaler.scale(model(batch(number)) * (float("inf") if number in (0, 1, 10) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (run.status["stage"], run.recorded_steps()) == ("done", [11, 12])
    assert run.names().count("module: Gpt") == 2


def test_times_are_scaled_to_the_same_size_of_input(watch):
    run = watch(fuse=True)
    model, optimizer = with_optimizer()
    for number in range(FUSED_STEPS + 3):  # for the shapes that are recorded for replay
        length = (8 if number < PLAIN_STEPS else 32) + number % 2
        pace(model, plain_s=0.004 * length, fused_s=0.0015 * length)
        model(batch(number, length)).backward()
        optimizer.step()
    assert (run.status["outcome"], run.recorded_steps("after")) == ("kept", [20, 21])


@pytest.mark.parametrize(("steps", "recorded"), [(2, [1]), (8, [1]), (9, [8])])
def test_a_short_script_leaves_the_best_trace_that_it_allowed(watch, steps, recorded):
    run = watch()
    model, optimizer = with_optimizer()
    train(model, optimizer, steps, plain_s=0)
    run.exit()
    assert (run.recorded_steps(), leftovers(model)) == (recorded, [])
    assert (run.status["has_exited"], run.status["steps"], run.status["steps_needed"]) == (True, steps, PLAIN_STEPS)


@pytest.mark.parametrize("wait", [0, 7])
def test_the_scripts_own_profiler_gets_its_steps(watch, wait):
    run, counts = watch(), []
    model, optimizer = with_optimizer()
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=wait, warmup=1, active=2, repeat=1),
        on_trace_ready=lambda done: counts.append(sum(event.name == "aten::embedding" for event in done.events())),
    ) as theirs:
        for number in range(18):
            step(model, optimizer, number)
            theirs.step()
    assert (counts, leftovers(model)) == ([2], [])
    assert not run.status["before"]["is_stand_in"]


def test_the_scripts_own_mfuse_profile_sees_every_module(watch, tmp_path):
    watch()
    model, optimizer = with_optimizer()
    step(model, optimizer, 0)
    with mfuse.profile(model, tmp_path / "theirs", warmup=0, steps=1) as theirs:
        step(model, optimizer, 1)
        theirs.step()
    assert b'"module: blocks.1.up"' in gzip.decompress(theirs.trace_path.read_bytes())


def test_our_hook_leaves_from_among_the_scripts_own(watch):
    watch()
    calls = []

    def count(*_):
        calls.append(1)

    count.__module__ = "__main__"
    model, optimizer = with_optimizer()
    with register_optimizer_step_post_hook(count):
        train(model, optimizer, PLAIN_STEPS + 1, plain_s=0)
        assert (len(calls), leftovers(model)) == (PLAIN_STEPS + 1, [])


def test_a_frozen_teacher_is_left_alone(watch):
    run, teacher = watch(fuse=True, steps=1), Gpt(layers=5)
    student, optimizer = with_optimizer()
    for number in range(9):
        with torch.no_grad():
            teacher(batch(number))
        step(student, optimizer, number)
    assert (run.status["model"], is_fused(student), is_fused(teacher)) == ("student (Gpt)", True, False)
    assert "Not trained, and left alone" in run.notes


@pytest.mark.parametrize(("name", "chosen"), [(None, "large (Gpt)"), ("small", "small (Gpt)"), ("absent", None)])
def test_of_two_trained_models_the_larger_or_the_named_one_is_studied(watch, name, chosen):
    run, small, large = watch(model=name), Gpt(layers=1), Gpt(layers=3)
    optimizers = [with_optimizer(small)[1], with_optimizer(large)[1]]
    for number in range(PLAIN_STEPS):
        for index in range(2):
            (small, large)[index](batch(number)).backward()
            optimizers[index].step()
    assert (run.status["stage"], run.status.get("model"), leftovers(small), leftovers(large)) == (
        "done",
        chosen,
        [],
        [],
    )
    assert ("--model NAME" if chosen else "no model named absent. The script trains large (Gpt), small") in run.notes
    assert chosen is None or run.recorded_steps() == [8, 9]


@pytest.mark.parametrize(("drops_the_first", "steps"), [(True, PLAIN_STEPS), (False, PLAIN_STEPS + 32)])
def test_a_script_that_moves_on_to_another_model_is_followed(watch, drops_the_first, steps):
    run, trial_run = watch(), with_optimizer(Gpt(layers=2))
    train(*trial_run, 3, plain_s=0)
    first = weakref.ref(trial_run[0])
    if drops_the_first:
        del trial_run
    model, optimizer = with_optimizer(Gpt(layers=1))
    train(model, optimizer, steps, plain_s=0)
    assert (run.status["stage"], run.status["model"], run.recorded_steps()) == ("done", "model (Gpt)", [8, 9])
    gc.collect()
    assert (first() is None) == drops_the_first


def test_a_model_is_found_after_gc_freeze():
    model, optimizer = with_optimizer()
    gc.freeze()
    try:
        (found, *_) = models.find_models(set(map(id, optimizer.param_groups[0]["params"])))
        assert (found.module, gc.get_freeze_count() > 100_000) == (model, True)
    finally:
        gc.unfreeze()


def test_finding_names_keeps_no_tensor_alive():
    activation = torch.ones(3)
    freed = weakref.ref(activation)
    assert models.variable_for(activation) == "activation"
    del activation
    assert freed() is None


def test_a_wrapper_that_is_never_called_is_watched_through_its_model(watch):
    run, task = watch(), nn.Module()
    task.model = Gpt()
    optimizer = with_optimizer(task)[1]
    for number in range(PLAIN_STEPS):
        optimizer.step(lambda number=number: task.model(batch(number)).backward())
    assert (run.status["before"]["batch"], run.names().count("module: model.blocks.0")) == (4, 2)


def test_a_compiled_model_is_not_compiled_again(watch):
    graphs = []
    run = watch()
    model, optimizer = with_optimizer(torch.compile(Gpt(), backend=lambda graph, _: graphs.append(graph) or graph))
    train(model, optimizer, PLAIN_STEPS + 1, plain_s=0)
    assert (len(graphs), run.recorded_steps(), leftovers(model)) == (1, [8, 9], [])


def test_fusing_compiles_a_compiled_caller_just_once_more(watch):
    run, stats = watch(fuse=True, steps=1), counters["stats"]
    model, optimizer = with_optimizer(Gpt(layers=1))
    compiled = torch.compile(lambda tokens: model(tokens), backend="eager", fullgraph=True)
    before = stats["unique_graphs"]
    for number in range(13):
        step(compiled, optimizer, number)
    assert (stats["unique_graphs"] - before, run.recorded_steps("after")) == (2, [11, 12])
    assert "mlp" in run.status["fused"]


def test_an_optimizer_step_inside_a_compiled_function_is_seen(watch):
    run, model = watch(), Gpt(layers=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for number in range(PLAIN_STEPS):
        model(batch(number)).backward()
        update()
    assert (run.recorded_steps(), leftovers(model)) == ([8, 9], [])


def test_a_fused_model_is_not_fused_again(watch):
    run = watch(fuse=True)
    model, optimizer = with_optimizer()
    mfuse.fuse(model)
    train(model, optimizer, PLAIN_STEPS, plain_s=0)
    assert (run.status["outcome"], is_fused(model), leftovers(model)) == ("refused", True, [])
    assert "already" in run.status["reason"]


def test_a_copy_made_meanwhile_carries_nothing_of_ours(watch):
    run = watch(fuse=True, steps=1)
    model, optimizer = with_optimizer()
    train(model, optimizer, 8, plain_s=0)
    average = copy.deepcopy(model)
    assert is_fused(model) and not is_fused(average)
    assert b"mfuse" not in pickle.dumps(model)
    run.exit()
    assert leftovers(average) == []
    assert average(batch(0)).item() == model(batch(0)).item()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_can_be_scripted_while_it_is_watched(watch):
    watch()
    model, optimizer = with_optimizer()
    train(model, optimizer, 1, plain_s=0)
    assert torch.jit.script(model.blocks[0].norm)(torch.ones(16)).equal(model.blocks[0].norm(torch.ones(16)))
    assert leftovers(model.blocks[0].norm)


def train_in_fp16(steps):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = gpt.Gpt(gpt.GptConfig(layers=2, width=256, heads=4, sequence_length=512, vocabulary=8192, dropout=0))
        tokens = torch.randint(64, (8, 513))
    optimizer, scaler, losses = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=1024), []
    for _ in range(steps):
        pace(model)
        with torch.autocast("cuda", torch.float16):
            loss = model(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.gpu
def test_on_a_gpu_both_phases_are_measured_and_the_loss_goes_on(watch):
    expected = train_in_fp16(FUSED_STEPS + 1)
    run = watch(fuse=True)
    assert train_in_fp16(FUSED_STEPS + 1) == pytest.approx(expected, rel=2e-3)
    before, after = run.status["before"], run.status["after"]
    assert (run.status["outcome"], after["batch"]) == ("kept", 8)
    assert after["gradient_bytes"] < after["resident_bytes"] < after["peak_bytes"] < before["peak_bytes"]
    plain, fused = (
        json.loads(mfuse_command("analyze", run.folder / each, "--json").stdout) for each in ("before", "after")
    )
    assert "attention" in {each["kind"] for each in plain["opportunities"]}
    assert "attention" not in {each["kind"] for each in fused["opportunities"]}
    assert fused["kernel_count"] < plain["kernel_count"]


@pytest.mark.gpu
def test_the_scripts_cuda_graph_and_its_later_profiler_work(watch):
    run, count, graph = watch(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    model, optimizer = with_optimizer(Gpt().cuda())
    for number in range(14):
        if number == 8:
            with torch.cuda.graph(graph):
                count += 1
        model(batch(number).cuda()).backward()
        optimizer.step()
    assert (run.status["stage"], run.recorded_steps(), leftovers(model)) == ("done", [11, 12], [])
    with torch.profiler.profile() as theirs:
        graph.replay()
        count += 1
        assert count.item() == 2
    assert sum("elementwise" in event.name for event in theirs.events()) == 2
