"""The host's time for the watch that `mfuse run` keeps after its recording, from steps that do almost nothing.

In a real step it is lost in the noise. The goal is under 0.5% of a step of 15 ms that the host limits.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import harness

SHORTEST_STEP_US, MOST_COST = 15_000, 0.005
FIRST_STEPS, STEPS = 100, 30_000


def train(result: Path) -> None:
    model = torch.nn.Linear(8, 8, device=harness.DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0), torch.ones(8, device=harness.DEVICE)
    for _ in range(FIRST_STEPS):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    started = time.perf_counter()
    for _ in range(STEPS):
        optimizer.step()
    result.write_text(str((time.perf_counter() - started) / STEPS * 1e6))


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--train", type=Path, metavar="FILE", help="be the script, and write its time to FILE")
    arguments = harness.parse(parser)
    if arguments.train:
        train(arguments.train)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        result, step_us = Path(folder, "result"), {}
        under_run = [os.environ.get("MFUSE_BINARY") or "mfuse", "run", "--out", folder, "--"]
        for way, launcher in (("plain", []), ("run", under_run)):
            script = [sys.executable, "-m", "benchmarks.profiling.watch", "--train", str(result)]
            subprocess.run([*launcher, *script], check=True, stdout=sys.stderr)
            step_us[way] = float(result.read_text())
    cost = (step_us["run"] - step_us["plain"]) / SHORTEST_STEP_US
    print(f"plain {step_us['plain']:.1f} us, under run {step_us['run']:.1f} us: {cost:.2%} of a short step", end=" ")
    print(harness.verdict(cost < MOST_COST))
    harness.write_report(arguments.json, step_us=step_us)
    return 0


if __name__ == "__main__":
    sys.exit(main())
