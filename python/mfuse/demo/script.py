"""What the demo runs under `mfuse run --fuse`: a loop that knows nothing of mfuse, and then a check of its loss."""

import dataclasses
import subprocess
import sys

import torch

import mfuse
from mfuse.demo import binary, plans, report
from mfuse.demo.training import Run, loss_of, make_batches, train

_UNTIMED_STEPS = 11  # those in which `mfuse run --fuse` warms up and records


def run_under_mfuse(plan: plans.Plan) -> int:
    """The report goes to the standard output, since here it is the result."""
    script = [sys.executable, "-m", __name__, plan.device, str(plan.batch), str(plan.steps)]
    command = [binary.find(), "run", "--fuse", "--steps", str(plan.steps), "--", *script]
    sys.stdout.flush()
    return subprocess.run(command, stderr=subprocess.STDOUT).returncode


def main(device: str, batch: int, timed_steps: int) -> int:
    steps = _UNTIMED_STEPS + 2 * timed_steps
    plan = dataclasses.replace(plans.for_gpu(steps, 0) if device == "cuda" else plans.for_cpu(steps), batch=batch)
    try:
        run = train(plan, fused=False)
    except torch.OutOfMemoryError:
        print(report.out_of_memory(plan), file=sys.stderr)
        return 1
    # Without dropout, the model as `mfuse run` has left it must give the plain model's loss.
    tokens, model = make_batches(plan)[0], run.model.eval()
    with torch.no_grad():
        as_left = Run([loss_of(model, tokens, plan).item()], model)
        plain = Run([loss_of(mfuse.unfuse(model), tokens, plan).item()], model)
    agree, verdict = report.compare_losses(plain, as_left, plan.loss_tolerance)
    print(f"\nIn {steps} steps the loss has gone from {run.losses[0]:.3f} to {run.losses[-1]:.3f}.")
    print(
        f"The trained model's is the same with mfuse as without, within {plan.loss_tolerance:.2%}."
        if agree
        else verdict
    )
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
