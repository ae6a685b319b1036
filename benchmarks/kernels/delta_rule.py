"""The gated delta rule in bf16, GPU time alone: 8192 tokens, with 16 key heads and 32 value heads of 128 columns.

The goal for one sequence, forward + backward, is 1.0 ms on an H200 and 1.25 ms on an H100.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.common import harness
from benchmarks.common.gpu_timing import gpu_seconds
from mfuse import ops

TOKENS, KEY_HEADS, HEADS, HEAD_SIZE = 8192, 16, 32, 128
CALLS = 6  # back to back in one round


def measure(documents: int, normalizes: bool, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, 1, TOKENS, device=harness.DEVICE)
    q, k = (F.normalize(normal(KEY_HEADS, HEAD_SIZE), dim=-1).bfloat16() for _ in range(2))
    v, out_grad = (normal(HEADS, HEAD_SIZE).bfloat16() for _ in range(2))
    inputs = [each.requires_grad_() for each in (q, k, v, F.logsigmoid(normal(HEADS) + 3), normal(HEADS).sigmoid())]
    edges = torch.linspace(0, TOKENS, documents + 1, device=harness.DEVICE).int() if documents > 1 else None

    def forward() -> torch.Tensor:
        return ops.gated_delta_rule(q, k, v, inputs[3], inputs[4], use_qk_l2norm_in_kernel=normalizes, cu_seqlens=edges)[0]

    def backwards() -> list[Callable[[], Any]]:
        return [functools.partial(torch.autograd.grad, forward(), inputs, out_grad) for _ in range(CALLS)]

    seconds = gpu_seconds(lambda: [forward] * CALLS, rounds), gpu_seconds(backwards, rounds)
    if not ops.launch_counts().get("delta_rule_backward"):
        raise RuntimeError("our kernels did not run; they need a Hopper GPU")
    return {"documents": documents, "normalizes": normalizes, "forward_ms": seconds[0] * 1e3, "backward_ms": seconds[1] * 1e3}


def main() -> int:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = harness.parse(parser)
    goal_ms = 1.0 if "H200" in torch.cuda.get_device_name() else 1.25
    records = [measure(*case, arguments.rounds) for case in ((1, False), (1, True), (13, True))]

    rows = []
    for documents, normalizes, *times in (each.values() for each in records):
        verdict = f"{goal_ms} {harness.verdict(sum(times) <= goal_ms)}" if documents == 1 else ""
        rows.append([documents, "yes" if normalizes else "no", *(f"{ms:.3f}" for ms in (*times, sum(times))), verdict])
    print(torch.cuda.get_device_name())
    harness.print_table(["documents", "L2 norms", "forward, ms", "backward", "both", "goal"], rows)
    harness.write_report(arguments.json, goal_ms=goal_ms, cases=records)
    return 0


if __name__ == "__main__":
    sys.exit(main())
