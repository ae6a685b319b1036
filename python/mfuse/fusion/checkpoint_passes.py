"""Tells the passes of a non-reentrant checkpoint, by its saved-tensor hooks."""

import contextlib
import enum
import inspect
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch


class Pass(enum.Enum):
    PLAIN = enum.auto()
    CHECKPOINTED = enum.auto()  # what it saves is dropped, and must come out the same when it is recomputed
    RECOMPUTED = enum.auto()


_PASSES = {"_checkpoint_hook": Pass.CHECKPOINTED, "_recomputation_hook": Pass.RECOMPUTED}
_affirmed: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()  # by checkpoint


def pass_under(pack_hook: Any) -> Pass | None:
    """None for a hook that is not a checkpoint's, which may give a saved tensor back in any form."""
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    return _PASSES.get(pack_hook.__qualname__.partition(".")[0])


def checkpoint_of(pack_hook: Any) -> object:
    """An object that the hooks of both passes of one checkpoint share."""
    pack_hook = inspect.unwrap(pack_hook)  # newer releases of PyTorch wrap it, to keep Dynamo out
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__, strict=True))
    return cells["frame"].cell_contents if "frame" in cells else cells["target_frame_ref"].cell_contents()


@contextlib.contextmanager
def hooks_put_aside() -> Iterator[list[Any]]:
    """Nothing that is saved in here counts as a checkpoint's. Gives the pack hooks, innermost first."""
    autograd, suspended = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield [pack for pack, _ in suspended]
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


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
