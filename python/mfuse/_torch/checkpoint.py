"""Recognises the saved-tensor hooks and dispatch modes of `torch.utils.checkpoint`, and sees its recomputations."""

import contextlib
import enum
import inspect
from collections.abc import Callable
from typing import Any

from .dynamo import never_compile
from .names import Reads, find

_FRAME = "torch.utils.checkpoint:_CheckpointFrame"
_REENTRANT = "torch.utils.checkpoint:CheckpointFunction"
_EARLY_STOP = "torch.utils.checkpoint:_StopRecomputationError"

READS: Reads = {
    "pass_under": ["torch.utils.checkpoint:_checkpoint_hook", "torch.utils.checkpoint:_recomputation_hook"],
    "watch_recomputations": [_FRAME, _REENTRANT, _EARLY_STOP],
}

watchers: list[object] = []  # one for each `watch_recomputations` that is under way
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


def watch_recomputations(on_first_pass: Callable[[], contextlib.AbstractContextManager[None]]) -> Callable[[], None]:
    """Each checkpoint's first recomputation runs in the context that its first pass got. Returns what ends this.

    When the context is left, the recomputation holds only what it has saved, and a reentrant one its results.
    """
    frame, reentrant, early_stop = find(_FRAME), find(_REENTRANT), find(_EARLY_STOP)
    init, forward = vars(frame)["__init__"], vars(reentrant)["forward"]

    def watched(function: Callable[..., Any], *swallowed: type[Exception]) -> Callable[..., Any]:
        contexts = [on_first_pass()]

        def recompute(*args: Any) -> Any:
            # PyTorch would swallow the early stop too. Until then its traceback holds the function's variables.
            with contexts.pop() if contexts else contextlib.nullcontext(), contextlib.suppress(*swallowed):
                return function(*args)
            return None

        never_compile(recompute.__code__)
        return recompute

    def watched_init(self: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        init(self, watched(recompute_fn, early_stop), *args, **kwargs)

    def watched_forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        recompute = watched(function)
        results = forward.__func__(ctx, function, *args)
        ctx.run_function = recompute
        return results

    def undo() -> None:
        frame.__init__, reentrant.forward = init, forward
        watchers.remove(on_first_pass)

    for each in (watched, watched_init, watched_forward):
        never_compile(each.__code__)
    frame.__init__, reentrant.forward = watched_init, staticmethod(watched_forward)
    watchers.append(on_first_pass)
    return undo
