"""How far a recording of mfuse.profile, and its analysis, can be trusted.

planted   jobs with a known fault: does the analysis find it?
jobs      both sets of jobs: the share of kernel time that gets a name, the waterfall's sum, the predicted step against
          the one that fusing achieves, and what sampling the counters adds to a profiled step
ncu       SM and tensor activity of long kernels, against Nsight Compute

A part that fails or runs out of time leaves the results of the others.
"""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import harness
from benchmarks.common.worker import Worker, WorkerError
from benchmarks.profiling import recording_jobs, recording_kernels, recording_planted
from benchmarks.training import current

PARTS = ["planted", "jobs", "ncu"]
JOBS = [*harness.REFERENCE_JOBS, *current.JOBS]
NAMED_JOBS, COST_JOB = ["gpt-1.3b", "llama-1b"], "gpt-1.3b"
LEAST_NAMED, MOST_WATERFALL_ERROR, MOST_PREDICTION_ERROR, MOST_COST = 0.98, 0.01, 0.10, 0.03
LONG_KERNEL_US, MOST_POINTS = 200, 5
MOST_KEPT_BYTES = 14_000_000
BINARY = os.environ.get("MFUSE_BINARY") or str(Path(sysconfig.get_path("scripts")) / "mfuse")


def _analyze(path: Path) -> dict[str, Any]:
    done = subprocess.run([BINARY, "analyze", path, "--json"], capture_output=True, text=True, timeout=20)
    if done.returncode:
        raise RuntimeError(f"mfuse analyze {path} ended with status {done.returncode}: {done.stderr}")
    return json.loads(done.stdout)


def _analyze_only_trace(folder: Path) -> dict[str, Any]:
    (trace,) = folder.glob("*.json.gz")
    return _analyze(trace)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole


def _error(found: float | None, true: float | None) -> float | None:
    return None if (ratio := _ratio(found, true)) is None else ratio - 1


def _shown(value: float | None, form: str) -> str:
    return "n/a" if value is None else format(value, form)


def _within(value: float | None, limit: float) -> bool:
    return value is not None and abs(value) <= limit


class Benchmark:
    def __init__(self, folder: Path, device: str, seconds: float, patience: float) -> None:
        self.folder, self._device, self._patience = folder, device, patience
        self._deadline = time.monotonic() + seconds
        self.results: dict[str, Any] = {"failures": {}, "seconds": {}}
        self.workers: dict[str, Worker] = {}

    def start_workers(self, parts: list[str], jobs: list[str]) -> None:
        """All at once, and before anything is timed: their imports take longer than most of the parts."""
        names = {"planted": ["slow-backward", "rank-0", "rank-1"], "jobs": jobs, "ncu": ["kernels"]}
        self.workers = {name: Worker() for part in parts for name in names[part]}
        for name, worker in self.workers.items():
            worker.submit(*((recording_jobs.load, name) if name in jobs else (os.getpid,)))
        for name in self.workers:
            with self._part(f"starting {name}"):
                self._result(name, 90)

    def _allowed(self, seconds: float) -> float:
        return max(0, min(seconds * self._patience, self._deadline - time.monotonic()))

    def _result(self, name: str, seconds: float) -> Any:
        worker, allowed = self.workers[name], self._allowed(seconds)
        if not worker.connection.poll(allowed):
            worker.close()
            raise WorkerError(f"{name} gave no answer in {allowed:.0f} s")
        return worker.result()

    def _call(self, name: str, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        self.workers[name].submit(function, *arguments)
        return self._result(name, seconds)

    @contextlib.contextmanager
    def _part(self, name: str, *workers_to_close: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except Exception as error:
            failure = str(error) if isinstance(error, WorkerError) else traceback.format_exc(limit=-3)
            self.results["failures"][name] = failure
            print(f"{name} FAILED: {failure}", file=sys.stderr, flush=True)
        finally:
            for worker in workers_to_close:
                self.workers[worker].close()
            self.results["seconds"][name] = round(time.monotonic() - started, 1)

    def planted(self) -> None:
        with self._part("recording slow-backward", "slow-backward"):
            self._call("slow-backward", 20, recording_planted.slow_backward, self.folder, self._device)
        with self._part("recording two ranks", "rank-0", "rank-1"):
            for rank in range(2):
                self.workers[f"rank-{rank}"].submit(recording_planted.two_ranks, self.folder, self._device, rank)
            self._result("rank-0", 20)
            self._result("rank-1", 5)

        def slow_layers(folder: Path) -> list[str]:
            outliers = filter(None, (layer["outlier"] for layer in _analyze_only_trace(folder)["layers"]))
            return [f"{outlier['name']} in {outlier['pass']}" for outlier in outliers]

        def slow_ranks(folder: Path) -> list[int]:
            return [rank["rank"] for rank in _analyze(folder)["ranks"] if rank["straggler"]]

        answers = self.results["planted"] = {}
        for name, find, planted in [
            ("slow-backward", slow_layers, [f"blocks.{recording_planted.SLOW_BLOCK} in backward"]),
            ("slow-rank", slow_ranks, [recording_planted.SLOW_RANK]),
            ("communication", lambda folder: _analyze(folder)["verdict"], "communication-bound"),
        ]:
            with self._part(f"analysing {name}"):
                answers[name] = {"planted": planted, "found": find(self.folder / name)}
        rows = [
            [name, *each.values(), harness.verdict(each["planted"] == each["found"])] for name, each in answers.items()
        ]
        harness.print_table(["case", "planted", "found", ""], rows)

    def _record(self, job: str, way: str) -> None:
        folder = self.folder / f"{job}-{way}"
        figures = self.results["jobs"][job][way] = self._call(job, 90, recording_jobs.record, folder)
        with self._part(f"analysing {job}, {way}"):
            analysis = _analyze_only_trace(folder)
            layers = analysis["layers"]
            unnamed = {each["name"]: each["time_us"] for each in layers if each["kind"] in ("op", "unattributed")}
            total_us = sum(layer["time_us"] for layer in layers)
            figures["named"] = _ratio(total_us - sum(unnamed.values()), total_us)
            figures["unnamed_us"] = unnamed
            figures["waterfall_error"] = _error(sum(s["time_us"] for s in analysis["waterfall"]), analysis["step_us"])
            kept = ("verdict", "step_us", "predicted_step_us", "mfu", "sm_active", "tensor_active", "warnings")
            figures |= {key: analysis[key] for key in kept}

    def job(self, job: str) -> None:
        figures = self.results.setdefault("jobs", {})[job] = {}
        with self._part(f"{job}, fused"):
            self._call(job, 90, recording_jobs.warm_up, job, "mfuse", self._device)
            figures["fused_step_us"] = self._call(job, 10, recording_jobs.step_us)
            if job in NAMED_JOBS:
                self._record(job, "fused")
        with self._part(f"{job}, eager", job):
            self._call(job, 30, recording_jobs.warm_up, job, "eager", self._device)
            self._record(job, "eager")
            if job == COST_JOB:
                times = self._call(job, 25, recording_jobs.sampling_cost, self.folder / "cost", 5)
                cost = _error(statistics.median(times["with"]), statistics.median(times["without"]))
                self.results["sampling"] = {"job": job, "cost": cost, "step_s": times}

    def print_jobs(self) -> None:
        named, predicted = [], []
        for job, figures in self.results["jobs"].items():
            for way in ("eager", "fused") if job in NAMED_JOBS else ():
                each = figures.get(way, {})
                share, error = each.get("named"), each.get("waterfall_error")
                met = (share or 0) >= LEAST_NAMED and _within(error, MOST_WATERFALL_ERROR)
                cells = _shown(share, ".2%"), _shown(error, "+.2%"), _shown(each.get("write_s"), ".1f")
                named.append([f"{job}, {way}", *cells, harness.verdict(met)])
            eager = figures.get("eager", {})
            times = eager.get("step_us"), eager.get("predicted_step_us"), figures.get("fused_step_us")
            error = figures["prediction_error"] = _error(*times[1:])
            cells = *(_shown(_ratio(us, 1e3), ".1f") for us in times), _shown(error, "+.1%")
            predicted.append([job, *cells, harness.verdict(_within(error, MOST_PREDICTION_ERROR))])
        harness.print_table(["recording", "named", "waterfall - step", "writing s", ""], named)
        harness.print_table(["job", "eager ms", "predicted ms", "fused ms", "error", ""], predicted)
        if (cost := self.results.get("sampling", {}).get("cost")) is not None:
            print(f"sampling adds {cost:+.2%} to a profiled step of {COST_JOB}: {harness.verdict(cost <= MOST_COST)}")

    def ncu(self) -> None:
        folder = self.folder / "kernels"
        with self._part("ncu", "kernels"):
            names = self._call("kernels", 20, recording_kernels.record, folder, self._device)
            self.workers["kernels"].close()
            launches = recording_kernels.run_ncu(self._allowed(30), folder / "ncu.csv")
            # The two tools spell names differently, but see the same launches in the same order.
            if len(launches) != len(names):
                raise RuntimeError(f"ncu saw {[launch['name'] for launch in launches]}, and the trace has {names}")
            rows, self.results["ncu"] = [], []
            for kernel in _analyze_only_trace(folder)["kernels"]:
                same = [launch for launch, name in zip(launches, names, strict=True) if name == kernel["name"]]
                if not same or kernel["time_us"] <= LONG_KERNEL_US * kernel["count"]:
                    continue
                weights, pairs = [launch["ns"] for launch in same], {}
                for key in recording_kernels.NCU_METRICS:
                    theirs = sum(launch[key] * launch["ns"] for launch in same) / sum(weights)
                    pairs[key] = {"mfuse": kernel[key], "ncu": theirs}
                met = all(
                    p["mfuse"] is not None and abs(p["mfuse"] - p["ncu"]) <= MOST_POINTS / 100 for p in pairs.values()
                )
                times = {"mfuse": kernel["time_us"], "ncu": sum(weights) / 1e3}
                self.results["ncu"].append({"name": kernel["name"], "time_us": times, **pairs})
                cells = [_shown(value, ".1%") for pair in pairs.values() for value in pair.values()]
                rows.append([same[0]["name"][:60], f"{kernel['time_us']:.0f}", *cells, harness.verdict(met)])
            harness.print_table(["kernel", "us", "SM", "by ncu", "tensor", "by ncu", ""], rows)
            if not rows:
                raise RuntimeError(f"the analysis has no kernel over {LONG_KERNEL_US} us among {names}")


def _keep(recordings: Path, target: Path) -> None:
    """The smallest first, for as long as they fit."""
    folders = [folder for folder in recordings.iterdir() if folder.is_dir()]
    room = MOST_KEPT_BYTES
    for size, folder in sorted((sum(file.stat().st_size for file in each.iterdir()), each) for each in folders):
        room -= size
        if room < 0:
            print(f"{folder.name} is not kept: its {size} bytes do not fit", file=sys.stderr)
        else:
            shutil.copytree(folder, target / folder.name, dirs_exist_ok=True)


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recordings in DIR, up to 14 MB")
    parser.add_argument("--seconds", type=float, default=900, help="give up on what is left after this time")
    parser.add_argument("--dry-run", action="store_true", help="only try the steps out, on the CPU at tiny sizes")
    dry_run = parser.parse_args().dry_run
    arguments = parser.parse_args() if dry_run else harness.parse(parser)

    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(
            Path(scratch), "cpu" if dry_run else harness.DEVICE, arguments.seconds, 20 if dry_run else 1
        )
        try:
            benchmark.start_workers(arguments.parts, arguments.jobs)
            if "planted" in arguments.parts:
                benchmark.planted()
            if "ncu" in arguments.parts:
                benchmark.ncu()
            if "jobs" in arguments.parts:
                for job in sorted(arguments.jobs, key=lambda job: job not in NAMED_JOBS):
                    benchmark.job(job)
                benchmark.print_jobs()
        finally:
            for worker in benchmark.workers.values():
                worker.close()
            if arguments.keep:
                _keep(benchmark.folder, arguments.keep)
            print("seconds:", {name: s for name, s in benchmark.results["seconds"].items() if s >= 1})
            harness.write_report(None if dry_run else arguments.json, **benchmark.results)
    return 1 if benchmark.results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
