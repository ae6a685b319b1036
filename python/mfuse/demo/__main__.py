"""The options and exit status of `mfuse demo`."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import torch

import mfuse
from mfuse.demo import plans, recording, report, script
from mfuse.demo.training import train


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    """src/cli/demo_command.cpp has the help."""
    parser = argparse.ArgumentParser(prog="mfuse demo")
    parser.add_argument("--device", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=positive_integer, metavar="N")
    parser.add_argument("--steps", type=positive_integer, default=10, metavar="N")
    return parser


def without_gpu(plan: plans.Plan, obstacle: str) -> int:
    print("Training in plain PyTorch...", file=sys.stderr)
    eager = train(plan, fused=False)
    print("Training with mfuse...", file=sys.stderr)
    fused = train(plan, fused=True)
    agree, verdict = report.compare_losses(eager, fused, plan.loss_tolerance)
    tables = mfuse.explain(fused.model), report.loss_table(eager, fused)
    print(report.heading(plan), *tables, f"No GPU was timed: {obstacle}.", verdict, sep="\n\n")
    try:
        print(f"\n{recording.analysis()}")
    except OSError as error:
        print(f"mfuse demo: cannot analyse the bundled recording: {error}", file=sys.stderr)
        return 1
    return 0 if agree else 1


def with_gpu(plan: plans.Plan) -> int:
    print(report.heading(plan), "Training it under `mfuse run --fuse`...", sep="\n\n")
    try:
        return 0 if script.run_under_mfuse(plan) == 0 else 1
    except OSError as error:
        print(f"mfuse demo: {error}", file=sys.stderr)
        return 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(argv)
    obstacle = "--device cpu was given" if options.device == "cpu" else plans.why_no_gpu()
    if obstacle and options.device == "cuda":
        parser.error(f"--device cuda: {obstacle}")
    plan = plans.for_cpu(options.steps) if obstacle else plans.for_gpu(options.steps, torch.cuda.mem_get_info()[0])
    if options.batch:
        plan = dataclasses.replace(plan, batch=options.batch)
    return without_gpu(plan, obstacle) if obstacle else with_gpu(plan)


if __name__ == "__main__":
    sys.exit(main())
