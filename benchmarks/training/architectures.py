"""Step time, peak memory and start-up of the second set of jobs (current.py) and of TRL's trainers (trl_jobs.py).

Each way has a process of its own, and takes its first three steps alone, with empty compile caches; only TRL's untimed
first steps run side by side. A job's ways then take turns on the GPU, so that a drift of the clocks or of the host hits
all alike. Way `warm` is `mfuse` again, with the caches that it has left. `--baseline` adds another mfuse, such as an
earlier release, as a way. With it, `--jobs` takes those of the first set (workloads.py) too.

The goals: mfuse is as fast as the expert. Where its attention or its linear attention has no kernel yet, it is as fast
as the baseline named `release`, or as eager. Its first three steps take no longer than the expert's, and under 12 s
with warm caches. Under TRL it is 1.25x as fast as the default, as fast as torch.compile, and takes no more memory than
the default.

Ways `mfuse-fp8` and, for the second set, `expert-fp8` (torchao) run only if `--ways` names them. In FP8, mfuse is 1.1x
as fast as that expert in no more memory, and no slower than in bf16.
"""

import importlib
import itertools
import statistics
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness
from benchmarks.common.worker import Worker
from benchmarks.training import current, reference, reference_cell, workloads

TRL_JOBS = {"trl-sft": "sft", "trl-dpo": "dpo"}
TRL_WAYS = ["default", "compile", "mfuse"]
FP8_WAYS = ["expert-fp8", "mfuse-fp8"]
RIVALS = {"qwen3.5-2b": "eager", "gpt-oss-20b": "release", "gemma3-1b": "release"}  # for the others, the expert
TURN_SECONDS = 0.4
LONGEST_WARM_START_S = 12
LEAST_SPEEDUP_UNDER_TRL = 1.25
LEAST_SPEEDUP_IN_FP8 = 1.1

_TRL_MODULE = "benchmarks.training.trl_jobs"  # imported late, since only these jobs need TRL
_trl = types.SimpleNamespace(may_go_on=threading.Event(), training=None)
_job = types.SimpleNamespace(step=None, seconds=0.0, fused=None)


def _load(job: str, way: str, caches: Path, baseline: Path | None) -> None:
    """Does the imports that a script would have done before its first step."""
    reference_cell.use_caches(caches)
    if baseline is not None:
        sys.path.insert(0, str(baseline))
    modules = ["torch._dynamo", _TRL_MODULE if job in TRL_JOBS else "transformers.models.llama.modeling_llama"]
    for module in modules:
        importlib.import_module(module)
    if way.startswith("mfuse"):
        _ = importlib.import_module("mfuse").fuse  # its first use imports the fusion pass
    torch.cuda.synchronize()  # makes the CUDA context


def _warm_up_trl(job: str, way: str) -> None:
    """Trains on a thread, which stops before the first timed step until `_measure` is called."""
    trl_jobs = importlib.import_module(_TRL_MODULE)
    on_log, is_warm = trl_jobs.Clock.on_log, threading.Event()

    def pausing(clock: Any, args: Any, state: Any, *others: Any, **options: Any) -> None:
        if state.global_step == trl_jobs.WARMUP:
            is_warm.set()
            _trl.may_go_on.wait()
        on_log(clock, args, state, *others, **options)

    trl_jobs.Clock.on_log = pausing
    _trl.training = ThreadPoolExecutor().submit(trl_jobs.run, TRL_JOBS[job], way, tiny=harness.DEVICE == "cpu")
    _trl.training.add_done_callback(lambda _: is_warm.set())
    is_warm.wait()


def _measure_trl() -> dict[str, Any]:
    _trl.may_go_on.set()
    figures = _trl.training.result()
    return {**figures, "warmup_s": None, "loss": figures["losses"][-1], "peak_bytes": torch.cuda.max_memory_allocated()}


def _timed(steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        _job.step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def _start(job: str, way: str) -> dict[str, Any]:
    if job in workloads.JOBS:
        built, optimizer = reference_cell.prepare(job, way)
        _job.step = workloads.stepper(built, optimizer)
    else:
        built = current.build(job, way, harness.DEVICE)
        _job.step = current.stepper(built, current.treat(built, way))
    figures: dict[str, Any] = {"warmup_s": round(_timed(3), 1)}
    torch.cuda.reset_peak_memory_stats()
    _job.seconds = _timed(1)
    peak = torch.cuda.max_memory_allocated()
    figures |= {"peak_bytes": peak, "peak_gib": round(peak / 2**30, 2), "loss": round(_job.step().item(), 3)}
    _job.fused = built.model if way.startswith("mfuse") else None
    torch.cuda.empty_cache()
    return figures


def _profile() -> dict[str, Any]:
    """It comes last: after a profile, every launch takes the host longer."""
    return reference_cell.profile_of(_job.step, _job.fused)


def _turn(keeps_memory: bool) -> float:
    """Seconds a step. The first step of a turn is not timed: it wakes the clocks, and may have to allocate."""
    steps = max(1, round(TURN_SECONDS / _job.seconds))
    _timed(1)
    seconds = _timed(steps) / steps
    if not keeps_memory:
        torch.cuda.empty_cache()
    return seconds


def _take_turns(cells: list[reference.Cell], rounds: int) -> None:
    # The allocator holds more than the peak.
    all_fit = 1.25 * sum(cell.figures["peak_bytes"] for cell in cells) < torch.cuda.get_device_properties().total_memory
    for index in range(rounds):
        for cell in [cell for cell in cells[:: -1 if index % 2 else 1] if not cell.failed]:
            cell.worker.submit(_turn, all_fit)
            if (seconds := cell.result()) is not None:
                cell.figures.setdefault("turns_ms", []).append(round(seconds * 1e3, 2))
                cell.figures["step_ms"] = round(statistics.median(cell.figures["turns_ms"]), 1)


def _measure(cells: list[reference.Cell], ways: dict[str, str], profile: bool, rounds: int) -> None:
    """`cells` are those of one job."""
    for cell in [cell for cell in cells if not cell.failed]:
        if cell.job in TRL_JOBS:
            cell.worker.submit(_measure_trl)
        else:
            cell.worker.submit(_start, cell.job, ways[cell.way])
        cell.figures |= cell.result() or {}
        if cell.job in TRL_JOBS or cell.way == "warm":
            cell.worker.close()
    if cells[0].job not in TRL_JOBS:
        running = [cell for cell in cells if not cell.failed and cell.way != "warm"]
        _take_turns(running, rounds)
        for cell in [cell for cell in running if profile and not cell.failed]:
            cell.figures["profile"] = cell.call(_profile)
            cell.worker.close()
    for cell in cells:
        cell.worker.close()


def _goals(job: str, measured: dict[str, dict[str, Any]]) -> dict[str, bool]:
    """Each goal that the ways measured for this job can decide, and whether mfuse met it."""
    ours, goals = measured["mfuse"], {}
    rival = "compile" if job in TRL_JOBS else RIVALS.get(job, "expert")
    if rival in measured:
        goals[f"vs {rival}"] = ours["step_ms"] <= measured[rival]["step_ms"]
    if "default" in measured:
        goals["vs default"] = ours["step_ms"] * LEAST_SPEEDUP_UNDER_TRL <= measured["default"]["step_ms"]
        goals["memory"] = ours["peak_bytes"] <= measured["default"]["peak_bytes"]
    if "expert" in measured:
        goals["cold start"] = ours["warmup_s"] <= measured["expert"]["warmup_s"]
    return goals


def _fp8_goals(measured: dict[str, dict[str, Any]]) -> dict[str, bool]:
    ours, goals = measured["mfuse-fp8"], {}
    if rival := measured.get("expert-fp8"):
        goals["vs expert-fp8"] = ours["step_ms"] * LEAST_SPEEDUP_IN_FP8 <= rival["step_ms"]
        goals["memory"] = ours["peak_bytes"] <= rival["peak_bytes"]
    if "mfuse" in measured:
        goals["vs bf16"] = ours["step_ms"] <= measured["mfuse"]["step_ms"]
    return goals


def _ways(job: str, wanted: list[str] | None, baselines: list[str]) -> list[str]:
    if job in TRL_JOBS:
        return [way for way in wanted or TRL_WAYS if way in (*TRL_WAYS, "liger")] + baselines
    usual = dict.fromkeys([RIVALS.get(job, "expert"), "expert", "mfuse", "warm"])
    known = "eager", "expert", "mfuse", "warm", *(FP8_WAYS if job in current.JOBS else ["mfuse-fp8"])
    return [way for way in wanted or usual if way in known] + baselines


def _row(cell: reference.Cell) -> list[object]:
    if cell.failed:
        return [cell.job, cell.way, "failed"]
    figures = [cell.figures.get(name) or "n/a" for name in ("step_ms", "peak_gib", "warmup_s", "loss")]
    goals = cell.figures.get("goals", {})
    if cell.way == "warm":
        goals = {"warm start": cell.figures["warmup_s"] < LONGEST_WARM_START_S}
    return [cell.job, cell.way, *figures, reference.outcome(goals)]


def main() -> int:
    parser = harness.new_parser(__doc__)
    jobs = [*current.JOBS, *TRL_JOBS, *workloads.JOBS]
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(current.JOBS))
    parser.add_argument("--ways", nargs="+", choices=["eager", "expert", "warm", "liger", *TRL_WAYS, *FP8_WAYS])
    parser.add_argument(
        "--baseline", type=Path, nargs="+", default=[], metavar="DIR", help="holds another mfuse package, and names it"
    )
    parser.add_argument("--rounds", type=int, default=5, help="of turns")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step of each way")
    parser.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="for each cell")
    arguments, started = harness.parse(parser), time.perf_counter()
    baselines = {folder.name: folder for folder in arguments.baseline}
    ways = {way: way for way in ("eager", "expert", "liger", *TRL_WAYS, *FP8_WAYS)}
    ways |= dict.fromkeys([*baselines, "warm"], "mfuse")
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        cells = [
            reference.Cell(job, way, Worker(arguments.timeout))
            for job in arguments.jobs
            for way in _ways(job, arguments.ways, list(baselines))
        ]
        for cell in cells:
            stack.callback(cell.worker.close)
            folder = caches / cell.job / ways[cell.way]  # a baseline's start is not compared, so it may be warm
            cell.worker.submit(_load, cell.job, ways[cell.way], folder, baselines.get(cell.way))
        for cell in cells:
            cell.result()
        trainers = [cell for cell in cells if cell.job in TRL_JOBS and not cell.failed]
        for cell in trainers:
            cell.worker.submit(_warm_up_trl, cell.job, ways[cell.way])
        for cell in trainers:
            cell.result()
        for _, group in itertools.groupby(cells, lambda cell: cell.job):
            _measure(together := list(group), ways, arguments.profile, arguments.rounds)
            if "mfuse-fp8" in (measured := {cell.way: cell.figures for cell in together if "step_ms" in cell.figures}):
                measured["mfuse-fp8"]["goals"] = _fp8_goals(measured)
            for cell in together:
                print(*_row(cell), f"at {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
            reference.report(cells, _goals, arguments.json)

    for cell in cells:
        if cell.figures.get("profile"):
            reference.print_profile(f"{cell.job} {cell.way}", cell.figures["profile"])
    print(f"\n{torch.cuda.get_device_name()}, {time.perf_counter() - started:.0f} s in all")
    harness.print_table(["job", "way", "step ms", "peak GiB", "warm-up s", "loss", "goals"], list(map(_row, cells)))
    return int(any(cell.failed for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
