"""Fusing a model that did not ask for it: when not to, and how a failure becomes an unfused step."""

import collections
import contextlib
import sys
from typing import Any

import torch
from torch import nn

import mfuse
from mfuse._runtime import exception_origin
from mfuse._runtime.annotation import in_backward
from mfuse.fusion import forward
from mfuse.fusion.patterns import fp8
from mfuse.fusion.patterns.experts.near_miss import IN_FP32


def obstacle(model: nn.Module, precision: str | None) -> str | None:
    modules = list(model.modules())
    if any(map(forward.find, modules)):
        return "the script has fused it already"
    if any(isinstance(module, nn.DataParallel) for module in modules):
        return "the replicas of nn.DataParallel would run unfused; use DistributedDataParallel"
    if isinstance(model, torch.jit.ScriptModule):
        return "it is TorchScript"
    devices = {parameter.device for parameter in model.parameters()} if precision else ()
    return next(filter(None, map(fp8.refusal, devices)), None)


class Trial:
    """Making one fuses the model."""

    def __init__(self, model: nn.Module, precision: str | None) -> None:
        self._model = model
        self._failure: str | None = None
        self._is_kept = False
        mfuse.fuse(model, precision=precision)
        self._shared = next(filter(None, map(forward.find, model.modules()))).model
        self._shared.is_copied = False
        self._shared.fusion_log.rescue = self._rescue
        self._shared.fusion_log.has_run = (
            True  # or finding nothing would be a warning, which a filter can make an error
        )
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # the blocks that the unfused steps have left would fit the new ones badly

    def _rescue(self, error: Exception) -> bool:
        # A checkpoint ends its recomputation with an exception.
        if in_backward() or not exception_origin.is_from_the_fusion(error):
            return False
        if self._is_kept and isinstance(error, torch.OutOfMemoryError):  # unfused would take more
            return False
        cause = exception_origin.headline(error)
        if self._is_kept and self._failure is None:
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(f"mfuse run: a fused module failed, and runs unfused from now on ({cause})\n")
        self._failure = self._failure or f"a fused step failed, and ran unfused ({cause})"
        return True

    def failure(self) -> str | None:
        """Ask after a step."""
        if self._failure is None and not self.explanation().fused:
            return "nothing in it can be fused"
        return self._failure

    def explanation(self) -> mfuse.Explanation:
        return self._shared.fusion_log.explain("")

    def advice(self) -> list[str]:
        """The skips that cost too much to be left to explain.txt."""
        is_slow = any(IN_FP32 in each.reason for each in self.explanation().skipped)
        return [f"The experts are not fused: {IN_FP32}."] * is_slow

    def counts(self) -> dict[str, Any]:
        """For the rank's status file."""
        records = self.explanation().to_dict()
        return {
            "coverage": records["coverage"],
            "precision": self._shared.fusion_log.precision,
            "fused": dict(collections.Counter(record["kind"] for record in records["fused"])),
            **{key: len(records[key]) for key in ("skipped", "graph_breaks", "not_replayed")},
        }

    def end(self, *, keep: bool) -> None:
        """A fusion that is kept stays guarded: the first evaluation, say, is yet to come."""
        self._is_kept = keep
        if not keep:
            mfuse.unfuse(self._model)
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
