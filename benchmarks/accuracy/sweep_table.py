"""Shows the results of sweep.py: a line for each model, a summary, and the page docs/models.md."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from benchmarks.accuracy.sweep_census import KINDS, is_within

_FAULTS = ("wrong", "error")
_DENSE_KINDS = tuple(kind for kind in KINDS if kind != "experts")
Result = dict[str, Any]

_INTRODUCTION = """\
# Models

What `mfuse.fuse` does with each causal language model of transformers {transformers}, under torch {torch}. This page
is generated: `MFUSE_COMPILE=0 python -m benchmarks.accuracy.sweep --log sweep.jsonl --table docs/models.md`.

Each model is shrunk to a width of 64 and two to four layers, and takes two fp32 optimizer steps on padded batches on
the CPU, with the attention implementation that it chooses itself. It agrees with the unfused model if the loss and
every gradient are within {tolerance:g} of their largest element. The CPU runs the same rewrites as a GPU, but not the
kernels. Attention with a soft cap (tanh) needs our Hopper kernel, so it is not fused here.

{summary}

Parts are counted on the unfused model, by class and function names, which mfuse ignores. A cell gives the fused
instances, of those that ran. Attention counts only as one flash-attention call, not as a fused softmax. Linear
attention and RoPE without gradients are not counted. Vision and audio towers do not run, apart from GIT's.

- **All** is about the five counts before it.
- **Checkpointed** repeats the comparison with transformers' activation checkpointing on, and gives the counts that
  change. It is empty if the model has no checkpointing.
- **Experts** counts as fused only with its routing.
- **Reasons** are those that `explain` gives for the counts that fall short.

| Model | Implementation | Attention | RoPE | Norms | Dense MLPs | Loss | All | Checkpointed | Experts | Reasons |
|---|---|---|---|---|---|---|---|---|---|---|
"""


def is_faulty(result: Result) -> bool:
    return any(run["status"] in _FAULTS for run in (result, result.get("checkpointed", result)))


def _is_complete(result: Result, kinds: Sequence[str] = _DENSE_KINDS) -> bool:
    return result["status"] == "agrees" and not any(result["unfused"][kind] for kind in kinds)


def _count(result: Result, kind: str) -> str:
    present = sum(result["present"][kind].values())
    return f"{present - sum(result['unfused'][kind].values())}/{present}" if present else ""


def _with_checkpointing(result: Result) -> str:
    if not (run := result.get("checkpointed")):
        return ""
    if run["status"] != "agrees":
        return str(run["status"])
    changed = [f"{kind} {_count(run, kind)}" for kind in KINDS if _count(run, kind) != _count(result, kind)]
    return ", ".join(changed) or "same"


def _reasons(result: Result) -> str:
    reasons = [
        f"{record['kind']}: " + re.sub(r" \(\S+:\d+\)$", "", record["reason"]).partition(";")[0]
        for record in result["explain"]["skipped"]
        if any(is_within(record["module"], path) for path in result["unfused"].get(record["kind"], ()))
    ]
    if not _is_complete(result):
        reasons += [f"graph break at {record['source']}" for record in result["explain"]["graph_breaks"][:1]]
    return "; ".join(dict.fromkeys(reasons))


def _row(*cells: str) -> str:
    return "| " + " | ".join(re.sub(r"([|<*\\])", r"\\\1", cell) for cell in cells) + " |\n"


def line(result: Result) -> str:
    start = f"{result['model']}: {result['status']}"
    if "cause" in result:
        return f"{start}: {result['cause']}"
    missing = [f"{kind} {_count(result, kind)}" for kind in KINDS if result["unfused"][kind]]
    outcome = f"{', '.join(missing) or 'all fused'}; checkpointed: {_with_checkpointing(result) or 'n/a'}"
    return f"{start} ({result['error']:.0e}, {result['cpu_s']} s): {outcome}"


def _share(count: int, results: list[Result]) -> str:
    return f"{count} ({count / len(results):.1%})" if results else "0"


def _with_delta_rule(results: list[Result], outcome: str) -> str:
    records = {result["model"]: result.get("explain", {}).get(outcome, ()) for result in results}
    names = [name for name, found in records.items() if any(each["kind"] == "linear-attention" for each in found)]
    return ", ".join(names) or "none"


def summary(results: list[Result]) -> str:
    trained = [result for result in results if "present" in result]
    attentive = [result for result in trained if result["present"]["attention"]]
    faults = [result["model"] for result in trained if is_faulty(result)]
    checkpointed = [result for result in trained if "present" in result.get("checkpointed", ())]
    unchanged = sum(_with_checkpointing(result) == "same" for result in checkpointed)
    complete = sum(map(_is_complete, attentive))
    mixtures = [result for result in trained if result["present"]["experts"]]
    routed = sum(_is_complete(result, ["experts"]) for result in mixtures)
    return (
        f"- Of {len(results)} model types, {len(trained)} train unfused at this size.\n"
        f"- Wrong results or errors when fused: {', '.join(faults) or 'none'}.\n"
        f"- Of the {len(attentive)} that have attention, {_share(complete, attentive)} have every attention, RoPE,"
        " norm, dense MLP and loss fused.\n"
        f"- Of the {len(checkpointed)} that train with checkpointing, {unchanged} have the same fusions with it.\n"
        f"- Of the {len(mixtures)} mixtures of experts, {_share(routed, mixtures)} have their experts fused.\n"
        f"- Gated delta rule fused: {_with_delta_rule(trained, 'fused')}."
        f" Left as written: {_with_delta_rule(trained, 'skipped')}."
    )


def page(results: list[Result], tolerance: float) -> str:
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    text = _INTRODUCTION.format(**versions, tolerance=tolerance, summary=summary(results))
    for result in results:
        if result["status"] == "agrees":
            counts = [_count(result, kind) for kind in _DENSE_KINDS]
            verdict = "yes" if _is_complete(result) else "no"
            notes = _with_checkpointing(result), _count(result, "experts"), _reasons(result)
            text += _row(result["model"], result["attention"], *counts, verdict, *notes)
    text += "\n## Not compared, or not in agreement\n\n"
    text += "`unbuildable` and `untrainable` are failures of the shrunken model without mfuse.\n\n"
    text += "| Model | Status | Cause |\n|---|---|---|\n"
    for result in results:
        for name, run in (result["model"], result), (f"{result['model']}, checkpointed", result.get("checkpointed")):
            if run and run["status"] != "agrees":
                cause = run.get("cause") or f"{run['largest_error_in']} is off by {run['error']:.1e}"
                text += _row(name, run["status"], cause[:160])
    return text
