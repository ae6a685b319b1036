"""The text that the demo prints."""

import math
from collections.abc import Sequence

from mfuse.demo.plans import GIB, Plan
from mfuse.demo.roofline import bf16_mfu
from mfuse.demo.training import Run


def heading(plan: Plan) -> str:
    config = plan.config
    return (
        f"A GPT with {config.layers} layers, width {config.width}, vocabulary {config.vocabulary} "
        f"and dropout {config.dropout:g}\n"
        f"{plan.batch} x {config.sequence_length} tokens a step, {'bf16 autocast' if plan.on_gpu else 'fp32'}"
    )


def loss_table(eager: Run, fused: Run) -> str:
    rows = [
        (f"loss at step {step}", f"{before:.6f}", f"{after:.6f}")
        for step, (before, after) in enumerate(zip(eager.losses, fused.losses, strict=True), start=1)
    ]
    return _table("CPU", rows)


def speed_table(plan: Plan, eager: Run, fused: Run, gpu_name: str) -> str:
    if not (eager.step_seconds and fused.step_seconds and eager.peak_bytes and fused.peak_bytes):
        raise ValueError("both runs must have been measured on a GPU")
    seconds = (eager.step_seconds, fused.step_seconds)
    rates = [plan.batch * plan.config.sequence_length / each for each in seconds]
    ratios = [bf16_mfu(plan.config, rate, gpu_name) for rate in rates]
    rows = [
        ("step time", *(f"{each * 1e3:.1f} ms" for each in seconds)),
        ("tokens/s", *(f"{rate:,.0f}" for rate in rates)),
        ("MFU", *("n/a" if ratio is None else f"{ratio:.1%}" for ratio in ratios)),
        ("peak memory", *(f"{size / GIB:.1f} GiB" for size in (eager.peak_bytes, fused.peak_bytes))),
        ("last loss", *(f"{run.losses[-1]:.3f}" for run in (eager, fused))),
    ]
    summary = (
        f"With mfuse a step runs at {eager.step_seconds / fused.step_seconds:.2f}x the speed, "
        f"in {fused.peak_bytes / eager.peak_bytes:.0%} of the memory."
    )
    if None in ratios:
        summary += "\nMFU is n/a because mfuse does not know this GPU's peak FLOP/s."
    return f"{_table(gpu_name, rows)}\n\n{summary}"


def compare_losses(eager: Run, fused: Run, tolerance: float) -> tuple[bool, str]:
    """Whether the losses agree at every step, and a sentence that says so."""
    for step, (before, after) in enumerate(zip(eager.losses, fused.losses, strict=True), start=1):
        if not (math.isfinite(before) and math.isclose(before, after, rel_tol=tolerance)):
            return False, f"The losses DISAGREE at step {step}: {before:.6f} in PyTorch, {after:.6f} with mfuse."
    return True, f"The losses agree within {tolerance * 100:g}% at every step."


def _table(corner: str, rows: Sequence[Sequence[str]]) -> str:
    lines = [(corner, "PyTorch", "mfuse"), *rows]
    width = max(len(line[0]) for line in lines)
    return "\n".join(f"{label:<{width}}  {before:>10}  {after:>10}" for label, before, after in lines)
