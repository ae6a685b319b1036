"""Tells the passes of a non-reentrant checkpoint, by its saved-tensor hooks."""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from mfuse import _torch
from mfuse._torch.checkpoint import Pass, checkpoint_of, pass_under

_affirmed: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()  # by checkpoint


@contextlib.contextmanager
def hooks_put_aside() -> Iterator[list[Any]]:
    """Nothing that is saved in here counts as a checkpoint's. Gives the pack hooks, innermost first."""
    suspended = []
    while hooks := _torch.autograd.top_saved_tensors_hooks(True):
        suspended.append(hooks)
        _torch.autograd.pop_saved_tensors_hooks()
    try:
        yield [pack for pack, _ in suspended]
    finally:
        for hooks in reversed(suspended):
            _torch.autograd.push_saved_tensors_hooks(*hooks)


def as_in_first_pass(question: Hashable, answer: bool) -> bool:
    """`answer`, except that a recomputation gets the answer that its first pass got, and so saves the same tensors."""
    if not answer and not _affirmed:
        return False
    starting = []
    with hooks_put_aside() as pack_hooks:
        for hook in pack_hooks:
            if pass_under(hook) is Pass.RECOMPUTED:
                answer = question in _affirmed.get(checkpoint_of(hook), ())
                break
            if pass_under(hook) is Pass.CHECKPOINTED:
                starting.append(checkpoint_of(hook))
    for checkpoint in starting if answer else ():
        _affirmed.setdefault(checkpoint, set()).add(question)
    return answer
