"""The text that the demo prints."""

import math
from collections.abc import Sequence

from mfuse.demo.plans import Plan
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
    return _table(rows)


def out_of_memory(plan: Plan) -> str:
    advice = "pass a smaller --batch" if plan.batch > 1 else "free some, or pass --device cpu"
    return f"mfuse demo: out of memory at a batch of {plan.batch}; {advice}"


def compare_losses(eager: Run, fused: Run, tolerance: float) -> tuple[bool, str]:
    """Whether the losses agree at every step, and a sentence that says so."""
    for step, (before, after) in enumerate(zip(eager.losses, fused.losses, strict=True), start=1):
        if not (math.isfinite(before) and math.isclose(before, after, rel_tol=tolerance)):
            return False, f"The losses DISAGREE at step {step}: {before:.6f} in PyTorch, {after:.6f} with mfuse."
    return True, f"The losses agree within {tolerance * 100:g}% at every step."


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [("CPU", "PyTorch", "mfuse"), *rows]
    width = max(len(line[0]) for line in lines)
    return "\n".join(f"{label:<{width}}  {before:>10}  {after:>10}" for label, before, after in lines)
