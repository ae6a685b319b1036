"""What a user's loop sees of mfuse.profile: its schedule, its files, and its failures."""

import copy
import errno
import os
import pickle
import sys
import time

import pytest
import torch
from recordings import Trace, record, small_model, stepper

from command import run
from mfuse.profiling import files, profile, recording


@pytest.fixture
def model():
    return small_model()


def assert_untouched(model):
    assert not torch.autograd._profiler_enabled()
    assert [vars(module).keys() for module in model.modules()] == [vars(m).keys() for m in small_model().modules()]


@pytest.mark.parametrize(
    ("count", "steps"), [(1, [0]), (2, [1]), (3, [1]), (5, [1]), (6, [1]), (7, [6]), (9, [6, 7, 8]), (20, [6, 7, 8])]
)
def test_a_loop_of_any_length_leaves_its_best_steps(model, tmp_path, capsys, count, steps):
    trace = record(model, stepper(model), tmp_path, count)

    assert list(tmp_path.iterdir()) == [trace.path]
    assert trace.steps == steps
    assert trace.modules == ["Sequential", "0", "1", "2"] * len(steps)
    assert trace.events("cpu_op", "aten::addmm")[0]["args"]["Input Dims"][:3] == [[8], [3, 4], [4, 8]]
    assert (trace.metadata["unprofiled_step_us"] is None) == (count < 4)
    said = capsys.readouterr().err
    assert (f"ended after {count} of the 9 steps" in said) == (count < 9)
    assert f"mfuse analyze {trace.path}" in said
    assert_untouched(model)


@pytest.mark.parametrize("warmup", range(6))
def test_the_steps_follow_the_warm_up(model, tmp_path, warmup):
    assert record(model, stepper(model), tmp_path, 8, warmup=warmup, steps=2).steps == [warmup, warmup + 1]


def test_it_gets_out_of_the_way_before_the_loop_ends(model, tmp_path):
    step = stepper(model)
    with profile(model, tmp_path, warmup=0, steps=1) as recorder:
        step()
        assert recorder.trace_path is None
        recorder.step()
        assert recorder.trace_path.exists()
        assert_untouched(model)


@pytest.mark.parametrize(("calls", "recorded"), [(2, 2), (70, 64)])
def test_a_loop_that_never_steps_is_recorded_up_to_a_limit(model, tmp_path, capsys, calls, recorded):
    with profile(model, tmp_path) as recorder:
        for _ in range(calls):
            model(torch.ones(4))

    trace = Trace(recorder.trace_path)
    assert (trace.steps, trace.modules.count("Sequential")) == ([], recorded)
    assert "no step was ended by step()" in capsys.readouterr().err
    assert_untouched(model)


def test_the_unprofiled_step_is_timed_without_the_profiler(model, tmp_path):
    trace = record(model, lambda: time.sleep(0.3 if torch.autograd._profiler_enabled() else 0.02), tmp_path, 5)

    assert 20_000 <= trace.metadata["unprofiled_step_us"] < 300_000


@pytest.mark.parametrize("stacks", [True, False])
def test_stacks_give_source_lines(model, tmp_path, stacks):
    trace = record(model, stepper(model), tmp_path, 2, stacks=stacks)

    assert any("recordings.py(" in event["name"] for event in trace.events("python_function")) == stacks


def test_a_compilers_calls_are_not_recorded(model, tmp_path, capsys):
    compiled = torch.compile(model, backend="eager")
    trace = record(model, lambda: compiled(torch.ones(4)), tmp_path, 1, warmup=0, steps=1)
    torch._dynamo.reset()

    assert (trace.steps, trace.events("python_function")) == ([0], [])
    assert 0 < len(trace.events("python_until_compiling")) < 20_000
    assert not any("symbolic_convert" in event["name"] for event in trace.events("python_until_compiling"))
    assert "a compiler ran in the recorded steps" in capsys.readouterr().err


STEPS_INSIDE_A_RANGE = """
import sys, torch, mfuse
model = torch.nn.Linear(2, 2)
for _ in range(3):
    with mfuse.profile(model, sys.argv[1], warmup=2, steps=1) as p:
        for _ in range(3):
            with torch.profiler.record_function("step"):
                for _ in range(30):
                    model(torch.ones(2)).sum().backward()
                with torch.profiler.record_function("logging"):
                    p.step()
"""


def test_a_range_of_the_scripts_may_span_two_recordings(tmp_path):
    # With this threshold, freed events go back to the system, so that a write to one crashes.
    result = run("-c", STEPS_INSIDE_A_RANGE, tmp_path, program=sys.executable, MALLOC_MMAP_THRESHOLD_="16384")
    assert (result.returncode, len(list(tmp_path.glob("*.json.gz")))) == (0, 3), result.stderr


def test_the_training_is_unchanged(tmp_path):
    def train(after_step):
        return [(step(), after_step())[0] for _ in range(10)]

    step = stepper(small_model())
    expected = train(lambda: None)
    model = small_model()
    step = stepper(model)
    with profile(model, tmp_path) as recorder:
        assert train(recorder.step) == expected


@pytest.mark.parametrize(("count", "steps"), [(0, []), (1, [0]), (5, [1]), (6, [1]), (8, [6, 7])])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_passes_through_and_the_steps_are_kept(model, tmp_path, count, steps, error):
    def fail(*_):
        raise error("in the loop")

    step = stepper(model)
    with pytest.raises(error, match="in the loop"), profile(model, tmp_path) as recorder:
        for _ in range(count):
            step()
            recorder.step()
        with model[2].register_forward_hook(fail):
            step()

    assert Trace(recorder.trace_path).steps == steps
    assert_untouched(model)


@pytest.mark.parametrize(
    ("owner", "name", "steps"),
    [
        (torch.profiler.profile, "prepare_trace", [1]),
        (torch.profiler.profile, "export_chrome_trace", [1]),
        (recording.counters.Sampler, "start", [1]),
        (files, "_claim", None),
    ],
)
def test_our_own_failure_never_stops_the_training(model, tmp_path, monkeypatch, capsys, owner, name, steps):
    def fail(*_):
        raise OSError("disk full")

    step = stepper(model)
    with profile(model, tmp_path) as recorder:
        for number in range(12):
            if number == 3:
                monkeypatch.setattr(owner, name, fail)
            step()
            recorder.step()

    assert capsys.readouterr().err.count("the training goes on: OSError: disk full") == 1
    assert [Trace(path).steps for path in tmp_path.iterdir()] == ([steps] if steps else [])
    assert_untouched(model)


@pytest.mark.parametrize("has_links", [True, False])
def test_earlier_recordings_are_never_overwritten(model, tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(files.time, "strftime", lambda _: "noon")
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "trace-noon_2.counters.csv.gz").write_text("of another trace")

    paths = [record(model, stepper(model), tmp_path, count).path for count in (1, 2)]

    assert [path.name for path in paths] == ["trace-noon.json.gz", "trace-noon_3.json.gz"]
    assert [Trace(path).steps for path in paths] == [[0], [1]]


def test_without_a_gpu_it_says_so_once(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)

    trace = record(model, stepper(model), tmp_path, 9)

    assert capsys.readouterr().err.count("not on an NVIDIA GPU") == 1
    assert trace.metadata["version"] == 1
    assert trace.metadata["counters"] == {"unavailable": "the model is not on an NVIDIA GPU"}


def test_a_copy_made_while_recording_is_a_plain_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.GRU(4, 4))  # which has a __getstate__ of its own
    with profile(model, tmp_path) as recorder:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(torch.ones(2, 4))

    assert Trace(recorder.trace_path).modules == []


def test_a_name_that_json_cannot_hold_leaves_the_trace_valid(tmp_path):
    model = torch.nn.Sequential()
    model.add_module('a "b"\\\n', torch.nn.Linear(4, 1))

    assert record(model, stepper(model), tmp_path, 1).modules == ["Sequential", "a _b___"]


class Probe(torch.utils.data.Dataset):
    """Says whether the profiler sees an op in the process that loads it."""

    def __len__(self):
        return 1

    def __getitem__(self, _):
        with torch.profiler.record_function("in the worker"):
            torch.ones(1)
        events = torch.autograd._disable_profiler().events()
        return os.getpid(), any(event.name() == "in the worker" for event in events)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(torch.cuda.is_available(), reason="a forked process cannot stop CUPTI")
def test_a_forked_worker_collects_no_events(model, tmp_path):
    with profile(model, tmp_path):
        ((pid, was_seen),) = torch.utils.data.DataLoader(Probe(), None, num_workers=1, multiprocessing_context="fork")

    assert pid != os.getpid()
    assert not was_seen


def test_wrong_use_is_refused_at_the_start(model, tmp_path):
    for options in ({"steps": 0}, {"warmup": -1}, {"steps": 1.5}, {"pipes": ("sewer",)}):
        with pytest.raises(ValueError, match=next(iter(options))):
            profile(model, tmp_path, **options)
    with pytest.raises(TypeError, match="not str"):
        profile("out/", model)
    with pytest.raises(RuntimeError, match="inside `with"):
        profile(model, tmp_path).step()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write into this folder"), profile(model, tmp_path / "file"):
        pass
    with profile(model, tmp_path), pytest.raises(RuntimeError, match="another profiler"), profile(model, tmp_path):
        pass
