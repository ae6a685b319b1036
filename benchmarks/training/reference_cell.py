"""One job, prepared one way. reference.py calls these functions in order, in a process that runs nothing else."""

import collections
import importlib
import os
import re
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness
from benchmarks.common.autotuning import deferred_autotuning
from benchmarks.training import workloads

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_TOP_KERNELS = 25

_cell = types.SimpleNamespace()


Prepare = Callable[[str, str], tuple[workloads.Job, torch.optim.Optimizer]]


def treat(job: workloads.Job, way: str) -> torch.optim.Optimizer:
    """`workloads.treat`, with the way mfuse-fp8 too."""
    optimizer: torch.optim.Optimizer = workloads.treat(job, way.removesuffix("-fp8"))
    if way == "mfuse-fp8":
        importlib.import_module("mfuse").fuse(job.model, precision="fp8")
    return optimizer


def prepare(name: str, way: str) -> tuple[workloads.Job, torch.optim.Optimizer]:
    job = workloads.build(name, harness.DEVICE)
    return job, treat(job, way)


def use_caches(folder: Path) -> None:
    for variable in _CACHE_VARIABLES:
        os.environ[variable] = str(folder / variable.lower())


def load(name: str, way: str, caches: Path, prepare: Prepare = prepare) -> None:
    """Points every compile cache at an empty folder, and does the imports that `build` and `treat` would do."""
    use_caches(caches)
    _cell.name, _cell.way, _cell.job, _cell.prepare = name, way, None, prepare
    importlib.import_module("torch._dynamo")  # every optimizer's constructor does
    if way.startswith("mfuse"):
        _ = importlib.import_module("mfuse").fuse  # its first use imports the fusion pass
    if not name.startswith("gpt"):
        family = name.split("-")[0]
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        importlib.import_module("transformers.models.auto.modeling_auto")
    torch.cuda.synchronize()  # makes the CUDA context


def _build() -> None:
    if _cell.job is None:
        _cell.job, _cell.optimizer = _cell.prepare(_cell.name, _cell.way)


def compile_ahead() -> float:
    """Compiles both passes and returns the seconds that took. Afterwards only the weights stay on the GPU."""
    _build()
    idle_optimizer = types.SimpleNamespace(defaults={}, step=lambda: None, zero_grad=_cell.optimizer.zero_grad)
    started = time.perf_counter()
    with deferred_autotuning():
        workloads.stepper(_cell.job, idle_optimizer)()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return time.perf_counter() - started


def measure() -> dict[str, float]:
    _build()
    figures = workloads.measure(_cell.job, _cell.optimizer)
    return {**figures, "peak_bytes": torch.cuda.max_memory_allocated()}


def _short_name(kernel: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|\b\w+::|__nv_|cudnn_generated_fort_native_", "", kernel)
    name = re.sub(r"^(vectorized_|unrolled_)?elementwise_kernel<[\d, ]*(gpu_kernel_impl(_nocast)?<)?", "each ", name)
    return name.split("(")[0][:56]


def _fusion_summary(model: torch.nn.Module) -> dict[str, Any]:
    import mfuse

    report = mfuse.explain(model).to_dict()
    return {
        "coverage": report.get("coverage"),  # a baseline may predate these two keys
        "not_replayed": collections.Counter(record["reason"] for record in report.get("not_replayed", [])),
        "graph_breaks": collections.Counter(f"{each['source']}: {each['reason']}" for each in report["graph_breaks"]),
        "fused": collections.Counter(record["kind"] for record in report["fused"]),
        "skipped": collections.Counter(f"{record['kind']}: {record['reason']}" for record in report["skipped"]),
        "fallbacks": {": ".join(key): count for key, count in mfuse.ops.fallbacks().items()},
    }


def profile() -> dict[str, Any]:
    return profile_of(workloads.stepper(_cell.job, _cell.optimizer), _cell.job.model)


def profile_of(step: Callable[[], Any], fused_model: torch.nn.Module | None) -> dict[str, Any]:
    """One step's kernels. `host_ms` is how long an unprofiled step takes to return, any wait for the GPU included."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    step()
    host_s = time.perf_counter() - started
    torch.cuda.synchronize()
    with torch.profiler.profile(acc_events=True) as profiler:
        step()
        torch.cuda.synchronize()

    events = profiler.events()
    microseconds: collections.Counter[str] = collections.Counter()
    calls: collections.Counter[str] = collections.Counter()
    for event in events:
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            microseconds[_short_name(event.name)] += event.time_range.elapsed_us()
            calls[_short_name(event.name)] += 1
    waits = [event for event in events if event.name in ("cudaEventSynchronize", "cudaStreamSynchronize")]
    return {
        "gpu_busy_ms": microseconds.total() / 1e3,
        "launches": calls.total(),
        "host_ms": host_s * 1e3,
        "host_waits": len(waits),
        "host_wait_ms": sum(event.time_range.elapsed_us() for event in waits) / 1e3,
        "kernels": [
            {"name": name, "ms": total / 1e3, "calls": calls[name]}
            for name, total in microseconds.most_common(_TOP_KERNELS)
        ],
        **({} if fused_model is None else _fusion_summary(fused_model)),
    }
