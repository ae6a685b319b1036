"""`linear_log_probs` against TRL's own head, forward + backward, at 8192 tokens x 4096 x 151936 classes in bf16.

Both give the log-probability, the entropy and the top class, and the first takes a random gradient. Ours waits for the
GPU to check the labels, and that counts. The goal is 1.25x with a frozen weight, and 1x with a trained one.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from benchmarks.common import harness
from benchmarks.common.gpu_timing import gpu_seconds
from mfuse import ops

TOKENS, WIDTH, CLASSES = 8192, 4096, 151936
TRL_TILE = 32768  # classes, as its trainers have it
GOALS = {"frozen": 1.25, "trained": 1.0}


def with_trl(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    outputs = "log_probs", "entropy", "is_top1"
    return ChunkedLogProbFunction.apply(
        hidden, weight, None, labels, 1.0, TRL_TILE, None, 1.0, outputs, None, None, None
    )[0]


def with_mfuse(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return ops.linear_log_probs(hidden, weight, labels).log_probs


def peak_gib(call: Callable[[], Any]) -> float:
    """Beyond the inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def measure(head: str, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=harness.DEVICE, dtype=torch.bfloat16)
    hidden = normal(TOKENS, WIDTH).requires_grad_()
    weight = normal(CLASSES, WIDTH).mul_(2 * WIDTH**-0.5).requires_grad_(head == "trained")
    labels, upstream = torch.randint(CLASSES, (TOKENS,), device=harness.DEVICE), normal(TOKENS).float()

    def both_passes(score: Callable[[Tensor, Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        log_probs = score(hidden, weight, labels)
        learned = [each for each in (hidden, weight) if each.requires_grad]
        return log_probs.detach(), *torch.autograd.grad(log_probs, learned, upstream)

    calls = {"trl": functools.partial(both_passes, with_trl), "mfuse": functools.partial(both_passes, with_mfuse)}
    pairs = zip(*(call() for call in calls.values()), strict=True)
    difference = max(((ours - theirs).float().norm() / theirs.float().norm()).item() for theirs, ours in pairs)
    if not ops.launch_counts().get("log_probs_backward"):
        print("mfuse's row kernels did not run; these figures are those of PyTorch's", file=sys.stderr)
    calls["mfuse"]()  # by its end, the GEMMs' algorithms have been timed
    times: dict[str, list[float]] = {way: [] for way in calls}
    for _ in range(rounds):  # in turns, because the clock drifts
        for way, call in calls.items():
            times[way].append(gpu_seconds(lambda call=call: [call] * 2, 1, may_wait=True))
    return {
        "head": head,
        **{f"{way}_ms": statistics.median(each) * 1e3 for way, each in times.items()},
        **{f"{way}_gib": peak_gib(call) for way, call in calls.items()},
        "difference": difference,
    }


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = harness.parse(parser)
    records = [measure(head, arguments.rounds) for head in GOALS]

    rows = []
    for head, *figures, difference in (each.values() for each in records):
        speedup = figures[0] / figures[1]
        verdict = f"{GOALS[head]} {harness.verdict(speedup >= GOALS[head])}"
        rows.append([head, *(f"{each:.2f}" for each in (*figures, speedup)), f"{difference:.1e}", verdict])
    print(torch.cuda.get_device_name())
    harness.print_table(["weight", "TRL, ms", "mfuse", "TRL, GiB", "mfuse", "speed-up", "difference", "goal"], rows)
    harness.write_report(arguments.json, goals=GOALS, cases=records)
    return 0


if __name__ == "__main__":
    sys.exit(main())
