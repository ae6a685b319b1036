"""Which GEMMs are deferred, and for how long. A wrong guess costs time or memory, never a result.

The GEMM                                  Is deferred
is a language model's head                until something reads it, as the loss may be in the user's loop
may be another head, as a classifier's    until the model returns, and no more after a training step without a loss
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mfuse import _torch
from mfuse._runtime import sharding
from mfuse._runtime.context import this_thread
from mfuse.fusion.checkpointing.non_reentrant import as_in_first_pass
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.replay.saved_copies import Copy

if TYPE_CHECKING:
    from mfuse.fusion.logits.head_call import HeadCall

_KEPT = "mfuse, to free a copy of the weights when the head runs again"
_MIN_CLASSES = 32
_WIDE = 4096  # classes; a head may have more or fewer than the embedding has rows


def is_head(weight_shape: Sequence[int], vocab_sizes: frozenset[int]) -> bool:
    """Whether a GEMM outside the blocks may feed a loss."""
    classes, width = map(int, weight_shape)
    return classes in vocab_sizes or (classes >= _MIN_CLASSES and classes != width)


def is_language_head(weight_shape: Sequence[int], vocab_sizes: frozenset[int]) -> bool:
    classes, width = weight_shape
    may_be_a_last_stage = not vocab_sizes and sharding.is_distributed()  # of a pipeline, which has no embedding
    return classes in vocab_sizes or (classes > width and (classes >= _WIDE or may_be_a_last_stage))


class DeferralHistory:
    """What has become of one head's earlier results."""

    def __init__(self) -> None:
        self.is_given_up = False
        self._calls: list[weakref.ref[HeadCall]] = []

    def defers(self) -> bool:
        return not as_in_first_pass(("head given up", id(self)), self.is_given_up)

    def add(self, head_call: "HeadCall", *, may_leave: bool) -> None:
        if not may_leave:
            this_thread.logits_due_at_exit.append(weakref.ref(head_call))
        # A recomputation would meet other earlier calls, and a CUDA graph's own are never replaced.
        elif _torch.autograd.top_saved_tensors_hooks(True) is None and not head_call.follows_replays:
            self._compute_those_kept()
            self._calls.append(weakref.ref(head_call))

    def _compute_those_kept(self) -> None:
        """Each holds a copy of the weights. The latest is spared: a loop holds a step's outputs into the next step."""
        unread = [head_call for call in self._calls if (head_call := call()) is not None and not head_call.is_computed]
        waiting = []
        for head_call in unread[:-1]:
            if head_call.report.awaits_backward:  # which needs the copy anyway
                waiting.append(head_call)
            elif head_call.is_smaller_when_computed():
                head_call.compute(_KEPT)
        self._calls = list(map(weakref.ref, waiting + unread[-1:]))


_histories: weakref.WeakKeyDictionary[Scope, dict[Site, DeferralHistory]] = weakref.WeakKeyDictionary()


def history_of(site: Site) -> DeferralHistory:
    of_module = {} if this_thread.scope is None else _histories.setdefault(this_thread.scope, {})
    if site not in of_module:
        of_module[site] = DeferralHistory()
    return of_module[site]


def leave_model() -> None:
    """Call when the outermost fused forward, or the compiled graph that holds it, ends."""
    Copy.leave_those_in_reach()
    while this_thread.logits_due_at_exit:
        head_call = this_thread.logits_due_at_exit.pop()()
        tensors = [] if head_call is None else head_call.let_go()
        if head_call is None or head_call.is_computed or head_call.report.loss_taken:
            continue
        # In a recomputation, a module that was inside the model is the outermost.
        if as_in_first_pass(("head left the model", id(head_call.history)), True):
            head_call.hand_over(tensors)
