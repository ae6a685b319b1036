"""Recognises the saved-tensor hooks and the dispatch modes of `torch.utils.checkpoint`."""

import enum
import inspect
from typing import Any

from .names import Reads

READS: Reads = {"pass_under": ["torch.utils.checkpoint:_checkpoint_hook", "torch.utils.checkpoint:_recomputation_hook"]}

_HOME = "torch.utils.checkpoint"
CONTEXT_KEY = "_checkpoint_context_fn"  # in the `meta` of a checkpointed body that Dynamo has traced


class Pass(enum.Enum):
    PLAIN = enum.auto()
    CHECKPOINTED = enum.auto()  # what it saves is dropped, and must come out the same when it is recomputed
    RECOMPUTED = enum.auto()


_PASSES = {"_checkpoint_hook": Pass.CHECKPOINTED, "_recomputation_hook": Pass.RECOMPUTED}


def pass_under(pack_hook: Any) -> Pass | None:
    """None for a hook that is not a checkpoint's, which may give a saved tensor back in any form."""
    if getattr(pack_hook, "__module__", None) != _HOME:
        return None
    return _PASSES.get(pack_hook.__qualname__.partition(".")[0])


def checkpoint_of(pack_hook: Any) -> object:
    """An object that the hooks of both passes of one checkpoint share."""
    pack_hook = inspect.unwrap(pack_hook)  # newer releases of PyTorch wrap it, to keep Dynamo out
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__, strict=True))
    return cells["frame"].cell_contents if "frame" in cells else cells["target_frame_ref"].cell_contents()


def is_selective_mode(mode: object) -> bool:
    return type(mode).__module__ == _HOME
