"""Tells the passes of a reentrant checkpoint. Each has a graph of its own, and both must draw the same dropout masks.

Unlike a non-reentrant checkpoint, it compares nothing, so a difference would only show as a wrong gradient.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse._runtime.context import this_thread
from mfuse._torch.checkpoint import Pass, checkpoint_of, pass_under

_nested: weakref.WeakSet[Any] = weakref.WeakSet()  # non-reentrant checkpoints inside a reentrant one's second pass


def in_first_pass() -> bool:
    """It runs in an autograd function's forward, where, unlike under `no_grad`, forward-mode gradients are off too."""
    return not (_torch.autograd.is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def in_either_pass() -> bool:
    if this_thread.in_reentrant_checkpoint is not None:
        return this_thread.in_reentrant_checkpoint
    if in_first_pass() or not annotation.in_backward():
        return in_first_pass()
    hooks = _torch.autograd.top_saved_tensors_hooks(True)
    current = None if hooks is None else pass_under(hooks[0])
    if current is Pass.CHECKPOINTED:
        _nested.add(checkpoint_of(hooks[0]))
    return current is not Pass.RECOMPUTED or checkpoint_of(hooks[0]) in _nested


@contextlib.contextmanager
def answer_held(answer: bool | None = None) -> Iterator[None]:
    """Fixes `in_either_pass`, by default as it is now, for a caller that puts the hooks aside."""
    before = this_thread.in_reentrant_checkpoint
    this_thread.in_reentrant_checkpoint = in_either_pass() if answer is None else answer
    try:
        yield
    finally:
        this_thread.in_reentrant_checkpoint = before
