"""Step time, MFU and peak memory of the reference jobs, each way in a process of its own with empty compile caches.

The goal: mfuse is 1.24x as fast as the expert in the geometric mean of the five jobs and 1.1x on each, uses no more
memory, and takes at most 6 s for its first three steps. It is 4x eager on gpt-124m and gpt-350m-4k (checked when eager
runs), and reaches 48% MFU on gpt-1.3b and 55% on llama-1b.

The ways that use torch.compile are compiled side by side first, and their warm-up includes that time. Everything
that is timed runs alone.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness
from benchmarks.common.worker import Worker, WorkerError
from benchmarks.training import reference_cell, workloads

WAYS = ["eager", "compile", "expert", "mfuse", "mfuse-fp8"]  # MFU is against the bf16 peak in all
LONGEST_WARMUP_S = 6
LEAST_SPEEDUP_OVER_EAGER = {"gpt-124m": 4, "gpt-350m-4k": 4}
LEAST_SPEEDUP_OVER_EXPERT = dict.fromkeys(harness.REFERENCE_JOBS, 1.1)  # other jobs must draw level
LEAST_MEAN_SPEEDUP = 1.24
LEAST_MFU = {"gpt-1.3b": 0.48, "llama-1b": 0.55}

# What the expert holds while it compiles: its peak without the optimizer's state, plus the allocator's slack.
_EXPERT_COMPILE_GIB = {"gpt-124m": 17, "gpt-350m-4k": 8, "gpt-1.3b": 17, "llama-1b": 24, "qwen3-0.6b": 21}
_EXPERT_COMPILE_GIB |= {"llama-1b-lora": 23, "llama-8b-lora": 45}
_OTHER_COMPILE_GIB = 42
_RESERVE_GIB = 5


@dataclass(eq=False)
class Cell:
    job: str
    way: str
    worker: Worker
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return "error" in self.figures

    @property
    def compiles(self) -> bool:
        return self.way in ("compile", "expert")

    @property
    def compile_gib(self) -> int:
        return _EXPERT_COMPILE_GIB.get(self.job, 2) if self.way == "expert" else _OTHER_COMPILE_GIB

    def result(self) -> Any:
        """The worker's next result. A failure is recorded, and ends only this cell."""
        try:
            return self.worker.result()
        except WorkerError as error:
            print(f"{self.job} {self.way} failed: {error}", file=sys.stderr, flush=True)
            self.figures["error"] = str(error)
            self.worker.close()
            return None

    def call(self, function: Callable[[], Any]) -> Any:
        self.worker.submit(function)
        return self.result()


def _compile_side_by_side(cells: list[Cell], timeout_s: float) -> None:
    room_gib = torch.cuda.mem_get_info()[0] / 2**30 - _RESERVE_GIB
    waiting, running = list(cells), []
    while waiting or running:
        for cell in list(waiting):
            if not running or sum(other.compile_gib for other in [*running, cell]) <= room_gib:
                waiting.remove(cell)
                running.append(cell)
                cell.worker.submit(reference_cell.compile_ahead)
        ready = wait([cell.worker.connection for cell in running], timeout_s)
        for cell in [cell for cell in running if not ready or cell.worker.connection in ready]:
            running.remove(cell)
            cell.figures["compile_s"] = cell.result()


def _measure(cell: Cell, profile: bool) -> None:
    figures = cell.call(reference_cell.measure)
    if figures is not None:
        cell.figures |= figures
        cell.figures["warmup_s"] = round(figures["warmup_s"] + cell.figures.get("compile_s", 0), 1)
        print(f"{cell.job} {cell.way}: {figures['step_ms']} ms", file=sys.stderr, flush=True)
        if profile and cell.way.startswith("mfuse"):
            cell.figures["profile"] = cell.call(reference_cell.profile)
    cell.worker.close()


def _goals(job: str, measured: dict[str, dict[str, Any]]) -> dict[str, bool]:
    """Each goal that the ways measured for this job can decide, and whether mfuse met it."""
    ours = measured["mfuse"]
    goals = {"warm-up": ours["warmup_s"] <= LONGEST_WARMUP_S}
    if "expert" in measured:
        goals["speed"] = ours["step_ms"] * LEAST_SPEEDUP_OVER_EXPERT.get(job, 1) <= measured["expert"]["step_ms"]
        goals["memory"] = ours["peak_bytes"] <= measured["expert"]["peak_bytes"]
    if "eager" in measured and job in LEAST_SPEEDUP_OVER_EAGER:
        goals["vs eager"] = ours["step_ms"] * LEAST_SPEEDUP_OVER_EAGER[job] <= measured["eager"]["step_ms"]
    if job in LEAST_MFU:
        goals["MFU"] = ours["mfu"] >= LEAST_MFU[job]
    return goals


def print_profile(job: str, profile: dict[str, Any]) -> None:
    print(
        f"\n{job}: GPU busy {profile['gpu_busy_ms']:.1f} ms in {profile['launches']} launches;"
        f" host {profile['host_ms']:.1f} ms; {profile['host_waits']} waits for the GPU"
        f" ({profile['host_wait_ms']:.1f} ms when profiled)"
    )
    for key in ("coverage", "fused", "skipped", "graph_breaks", "not_replayed", "fallbacks"):
        if profile.get(key):
            print(f"{key}:", ", ".join(f"{name} x{count}" for name, count in profile[key].items()))
    for kernel in profile["kernels"]:
        print(f"{kernel['ms']:6.2f} {kernel['calls']:3} {kernel['name']}")


def outcome(goals: dict[str, bool]) -> str:
    missed = [name for name, met in goals.items() if not met]
    return f"{harness.verdict(not missed)}: {', '.join(missed or goals)}" if goals else ""


def _row(cell: Cell) -> list[object]:
    figures = cell.figures
    if "step_ms" not in figures:
        return [cell.job, cell.way, "failed"]
    row = [cell.job, cell.way, figures["step_ms"], f"{figures['mfu']:.1%}", figures["peak_gib"], figures["warmup_s"]]
    return [*row, figures["loss"], outcome(figures.get("goals", {}))]


def _print_speedups(cells: list[Cell]) -> None:
    times = {(cell.job, cell.way): cell.figures["step_ms"] for cell in cells if "step_ms" in cell.figures}
    jobs = [job for job, way in times if way == "mfuse" and (job, "expert") in times]
    speedups = {job: times[job, "expert"] / times[job, "mfuse"] for job in jobs}
    if speedups:
        print("\nover the expert:", ", ".join(f"{job} {speedup:.2f}x" for job, speedup in speedups.items()))
    if speedups.keys() == set(harness.REFERENCE_JOBS):
        mean = statistics.geometric_mean(speedups.values())
        print(f"geometric mean {mean:.3f}x: {harness.verdict(mean >= LEAST_MEAN_SPEEDUP)}")


def report(cells: list[Cell], goals: Callable[[str, dict[str, Any]], dict[str, bool]], path: Path | None) -> None:
    for cell in cells:
        measured = {other.way: other.figures for other in cells if other.job == cell.job and "step_ms" in other.figures}
        if cell.way == "mfuse" and "mfuse" in measured:
            cell.figures["goals"] = goals(cell.job, measured)
    harness.write_report(path, cells=[{"job": cell.job, "way": cell.way, **cell.figures} for cell in cells])


def new_parser(description: str | None, jobs: Iterable[str], default_jobs: list[str]) -> argparse.ArgumentParser:
    parser = harness.new_parser(description)
    parser.add_argument("--jobs", nargs="+", choices=list(jobs), default=default_jobs)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["expert", "mfuse"])
    parser.add_argument("--profile", action="store_true", help="list the kernels of one step of the mfuse way")
    parser.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="for each stage of a cell")
    return parser


def run(arguments: argparse.Namespace, prepare: reference_cell.Prepare) -> int:
    started = time.perf_counter()
    with ExitStack() as stack:
        caches = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        cells = [Cell(job, way, Worker(arguments.timeout)) for job in arguments.jobs for way in arguments.ways]
        for index, cell in enumerate(cells):
            stack.callback(cell.worker.close)
            cell.worker.submit(reference_cell.load, cell.job, cell.way, caches / str(index), prepare)
        for cell in cells:
            cell.result()
        _compile_side_by_side([cell for cell in cells if cell.compiles and not cell.failed], arguments.timeout)
        # Compiled cells hold their weights on the GPU, so they go first and leave it all to the others.
        for cell in sorted(cells, key=lambda cell: not cell.compiles):
            if not cell.failed:
                _measure(cell, arguments.profile)
                report(cells, _goals, arguments.json)  # after each cell, so that an interrupted run keeps its figures

    report(cells, _goals, arguments.json)
    for cell in cells:
        if cell.figures.get("profile"):
            print_profile(cell.job, cell.figures["profile"])
    print(f"\n{torch.cuda.get_device_name()}, {time.perf_counter() - started:.0f} s in all")
    header = ["job", "way", "step ms", "MFU", "peak GiB", "warm-up s", "loss", "goals"]
    harness.print_table(header, [_row(cell) for cell in cells])
    _print_speedups(cells)
    return int(any(cell.failed for cell in cells))


if __name__ == "__main__":
    sys.exit(run(harness.parse(new_parser(__doc__, workloads.JOBS, harness.REFERENCE_JOBS)), reference_cell.prepare))
