"""The only package that names anything private in PyTorch.

Write `from mfuse import _torch`, and `_torch.modes.dispatch_depth()` inside a function. A module's `NAMES` are looked
up at their first use (`names.py`), so one that PyTorch has renamed breaks only the code that needs it.
Each part of mfuse asks `probe.missing` before it starts, and steps aside if a name has gone.

Imports in here are relative, as `mfuse run` loads this package by its path.
"""

from . import (
    aten,
    attention_calls,
    autograd,
    blas,
    checkpoint,
    cuda,
    dtensor,
    dynamo,
    fake,
    fsdp,
    fx,
    inductor,
    modes,
    modules,
    opaque_calls,
    optim,
    piece_calls,
    pipelining,
    probe,
    profiler,
    pytree,
    statements,
    tensors,
    traced_contexts,
    tracing,
)

__all__ = [
    "aten",
    "attention_calls",
    "autograd",
    "blas",
    "checkpoint",
    "cuda",
    "dtensor",
    "dynamo",
    "fake",
    "fsdp",
    "fx",
    "inductor",
    "modes",
    "modules",
    "opaque_calls",
    "optim",
    "piece_calls",
    "pipelining",
    "probe",
    "profiler",
    "pytree",
    "statements",
    "tensors",
    "traced_contexts",
    "tracing",
]
