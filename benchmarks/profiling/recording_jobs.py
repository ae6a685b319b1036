"""The jobs of both sets under mfuse.profile. recording.py calls these in order, in a process for each job."""

import contextlib
import gc
import importlib
import statistics
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch

import mfuse
from benchmarks.training import current, workloads
from mfuse.profiling import counters
from mfuse.profiling.modules import ModuleAnnotations
from mfuse.profiling.recording import Recording, gpu_of, wait_for

_WARMUP = 6
_job = types.SimpleNamespace()


def load(name: str) -> None:
    """The slow imports, which all processes can do at once."""
    if name in current.JOBS:
        importlib.import_module("transformers.modeling_utils")
    elif not name.startswith("gpt"):
        family = name.split("-")[0]
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        importlib.import_module("transformers.models.auto.modeling_auto")


def _build(name: str, device: str) -> workloads.Job:
    if device == "cuda":
        return workloads.build(name, device)
    if name.startswith("gpt"):
        return workloads._gpt(layers=2, width=16, heads=2, seq=8, batch=1)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    return workloads._hugging_face(name.split("-")[0], 8, 1, num_attention_heads=2, num_key_value_heads=1, **sizes)


def _build_current(name: str, way: str, device: str) -> current.Job:
    if device == "cuda":
        return current.build(name, way, device)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    return current._causal_lm("llama", 1, 8, torch.float32, 0, num_attention_heads=2, **sizes)


def _seconds(run: Callable[[], object], count: int) -> float:
    wait_for(gpu_of(_job.model))
    started = time.perf_counter()
    for _ in range(count):
        run()
    wait_for(gpu_of(_job.model))
    return (time.perf_counter() - started) / count


def warm_up(name: str, way: str, device: str) -> None:
    vars(_job).clear()
    gc.collect()
    torch.cuda.empty_cache()
    if name in current.JOBS:
        built = _build_current(name, way, device)
        _job.step, _job.model = current.stepper(built, current.treat(built, way)), built.model
    else:
        job = _build(name, device)
        _job.step = workloads.stepper(job, workloads.treat(job, way))
        _job.model = job.model
    _seconds(_job.step, 3)


def step_us() -> float:
    """Before any profiler has run in this process, as CUPTI leaves launches a little slower."""
    return statistics.median(_seconds(_job.step, 4) for _ in range(3)) * 1e6


def record(folder: Path) -> dict[str, float]:
    """One step. Gives the seconds for which the recorder held the loop up.

    Its warm-up times an unprofiled step, without which the prediction takes the profiler's overhead for the job's.
    """
    started = time.perf_counter()
    with mfuse.profile(_job.model, folder, warmup=_WARMUP, steps=1) as recorder:
        prepared = time.perf_counter()
        for _ in range(_WARMUP):
            _job.step()
            recorder.step()
        _seconds(_job.step, 1)
        stepped = time.perf_counter()
        recorder.step()
    return {"prepare_s": prepared - started, "write_s": time.perf_counter() - stepped}


def sampling_cost(scratch: Path, rounds: int) -> dict[str, list[float]]:
    """The seconds of profiled steps with and without counters, in turns. Nothing is decoded or written."""
    gpu, annotations = gpu_of(_job.model), ModuleAnnotations(_job.model)
    requests = [("with", counters.Request((), 0.4)), ("without", None)]
    times: dict[str, list[float]] = {"with": [], "without": []}
    for turn in range(rounds):
        for name, request in requests[:: -1 if turn % 2 else 1]:
            with contextlib.closing(Recording(scratch, gpu, annotations, request, stacks=True)) as recording:
                _job.step()  # brings the clocks to where they are under load
                recording.begin_step(0)
                times[name].append(_seconds(_job.step, 1))
                if request is not None and gpu is not None and recording.sampler.problem:
                    raise RuntimeError(f"the counters were not sampled: {recording.sampler.problem}")
    return times
