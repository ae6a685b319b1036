"""Step time, peak memory and start-up of the second set of jobs (current.py) and of TRL's trainers (trl_jobs.py).

Each way runs alone, in a process of its own, with empty compile caches; only TRL's untimed first steps run side by
side. Way `warm` is `mfuse` again, with the caches that it has left. Way `baseline` is `mfuse` from the folder that
--baseline names, such as an earlier release.

The goals: mfuse is as fast as the expert, where its attention and its linear attention have no kernel yet as fast as
the baseline or as eager. Its first three steps take no longer than the expert's, and under 12 s with warm caches.
Under TRL it is 1.25x as fast as the default, as fast as torch.compile, and takes no more memory than the default.
"""

import importlib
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

import current
import harness
import training
import training_cell
from worker import Worker

TRL_JOBS = {"trl-sft": "sft", "trl-dpo": "dpo"}
TRL_WAYS = ["default", "compile", "mfuse"]
RIVALS = {"qwen3.5-2b": "eager", "gpt-oss-20b": "baseline", "gemma3-1b": "baseline"}  # for the others, the expert
LONGEST_WARM_START_S = 12
LEAST_SPEEDUP_UNDER_TRL = 1.25

_trl = types.SimpleNamespace(may_go_on=threading.Event(), training=None)


def _load(job: str, way: str, caches: Path, baseline: Path | None) -> None:
    """Does the imports that a script would have done before its first step."""
    training_cell.use_caches(caches)
    if way == "baseline":
        sys.path.insert(0, str(baseline))
    modules = ["torch._dynamo", "trl_jobs" if job in TRL_JOBS else "transformers.models.llama.modeling_llama"]
    for module in modules + ["mfuse.fusion"] * (way in ("mfuse", "warm", "baseline")):
        importlib.import_module(module)
    torch.cuda.synchronize()  # makes the CUDA context


def _warm_up_trl(job: str, way: str) -> None:
    """Trains on a thread, which stops before the first timed step until `_measure` is called."""
    trl_jobs, on_log = sys.modules["trl_jobs"], sys.modules["trl_jobs"].Clock.on_log
    is_warm = threading.Event()

    def pausing(clock: Any, args: Any, state: Any, *others: Any, **options: Any) -> None:
        if state.global_step == trl_jobs.WARMUP:
            is_warm.set()
            _trl.may_go_on.wait()
        on_log(clock, args, state, *others, **options)

    trl_jobs.Clock.on_log = pausing
    _trl.training = ThreadPoolExecutor().submit(trl_jobs.run, TRL_JOBS[job], way, tiny=harness.DEVICE == "cpu")
    _trl.training.add_done_callback(lambda _: is_warm.set())
    is_warm.wait()


def _measure(job: str, way: str, profile: bool) -> dict[str, Any]:
    way = "mfuse" if way in ("warm", "baseline") else way
    if job in TRL_JOBS:
        _trl.may_go_on.set()
        figures = _trl.training.result()
        return {
            **figures,
            "warmup_s": None,
            "loss": figures["losses"][-1],
            "peak_bytes": torch.cuda.max_memory_allocated(),
        }
    built = current.build(job, way, harness.DEVICE)
    step = current.stepper(built, current.treat(built, way))
    figures = current.measure(built, step)
    if profile:
        figures["profile"] = training_cell.profile_of(step, built.model if way == "mfuse" else None)
    return figures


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
    if "warm" in measured:
        goals["warm start"] = measured["warm"]["warmup_s"] < LONGEST_WARM_START_S
    return goals


def _ways(job: str, wanted: list[str] | None, has_baseline: bool) -> list[str]:
    if job in TRL_JOBS:
        return [way for way in wanted or TRL_WAYS if way in (*TRL_WAYS, "liger")]
    usual = dict.fromkeys([RIVALS.get(job, "expert"), "expert", "mfuse", "warm"])
    ways = [way for way in wanted or usual if way not in ("default", "compile", "liger")]
    return [way for way in ways if way != "baseline" or has_baseline]


def _row(cell: training.Cell) -> list[object]:
    if cell.failed:
        return [cell.job, cell.way, "failed"]
    figures = [cell.figures[name] or "n/a" for name in ("step_ms", "peak_gib", "warmup_s", "loss")]
    return [cell.job, cell.way, *figures, training.outcome(cell.figures.get("goals", {}))]


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=[*current.JOBS, *TRL_JOBS], default=list(current.JOBS))
    parser.add_argument("--ways", nargs="+", choices=["eager", "expert", "warm", "baseline", "liger", *TRL_WAYS])
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="holds another mfuse package")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step of expert and mfuse")
    parser.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="for each cell")
    arguments, started = harness.parse(parser), time.perf_counter()
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        cells = [
            training.Cell(job, way, Worker(arguments.timeout))
            for job in arguments.jobs
            for way in _ways(job, arguments.ways, arguments.baseline is not None)
        ]
        for cell in cells:
            stack.callback(cell.worker.close)
            folder = caches / cell.job / ("mfuse" if cell.way == "warm" else cell.way)
            cell.worker.submit(_load, cell.job, cell.way, folder, arguments.baseline)
        for cell in cells:
            cell.result()
        trainers = [cell for cell in cells if cell.job in TRL_JOBS and not cell.failed]
        for cell in trainers:
            cell.worker.submit(_warm_up_trl, cell.job, cell.way)
        for cell in trainers:
            cell.result()
        for cell in [cell for cell in cells if not cell.failed]:
            cell.worker.submit(_measure, cell.job, cell.way, arguments.profile and cell.way in ("expert", "mfuse"))
            cell.figures |= cell.result() or {}
            cell.worker.close()
            print(*_row(cell), f"at {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
            training.report(cells, _goals, arguments.json)

    for cell in cells:
        if "profile" in cell.figures:
            training.print_profile(f"{cell.job} {cell.way}", cell.figures["profile"])
    print(f"\n{torch.cuda.get_device_name()}, {time.perf_counter() - started:.0f} s in all")
    harness.print_table(["job", "way", "step ms", "peak GiB", "warm-up s", "loss", "goals"], list(map(_row, cells)))
    return int(any(cell.failed for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
