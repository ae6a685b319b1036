"""Tells the passes of a non-reentrant checkpoint, by its saved-tensor hooks."""

import enum
import inspect
import weakref
from collections.abc import Hashable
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


def as_in_first_pass(question: Hashable, answer: bool) -> bool:
    """`answer`, except that a recomputation gets the answer that its first pass got, and so saves the same tensors."""
    if not answer and not _affirmed:
        return False
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    current = None if hooks is None else pass_under(hooks[0])
    if current is Pass.RECOMPUTED:
        return question in _affirmed.get(checkpoint_of(hooks[0]), ())
    if current is Pass.CHECKPOINTED and answer:
        _affirmed.setdefault(checkpoint_of(hooks[0]), set()).add(question)
    return answer
