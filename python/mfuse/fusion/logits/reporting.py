"""What `explain` says of one call of an output head: how its loss ran, and what the logits cost if they were built."""

import dataclasses
import weakref
from typing import Any

from mfuse._runtime.backend import Choice
from mfuse.fusion.explain import unseen_loss
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.explain.source_lines import calling_line
from mfuse.fusion.logits.fused_loss import REPLACEMENT

_SPLITS = frozenset(("split", "split_with_sizes", "chunk", "unbind"))
# How accuracy and entropy begin. Such a read comes in every step, unlike one that only looks at the logits.
_METRICS = _SPLITS | {"tensor_split", "argmax", "max", "amax", "topk", "sort", "argsort", "softmax", "exp"}
_COMPARISONS = ("isclose", "allclose", "equal")  # a check of the model, and no part of its step
_cost_sites: weakref.WeakKeyDictionary[Site, Site] = weakref.WeakKeyDictionary()


def _as_memory(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def _name_of(func: Any) -> str:
    named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # an attribute, such as `data`
    return str(getattr(named, "__name__", named)).partition(".")[0].strip("_")  # an ATen op names its overload too


class HeadReport:
    """It holds no tensor, so that the head's gradient function can keep it."""

    def __init__(self, site: Site, scope: Scope | None, is_vocabulary: bool, logits_bytes: int) -> None:
        self.site, self.scope = site, scope
        self.is_vocabulary = is_vocabulary  # as opposed to a GEMM that is only wide
        self._logits_bytes = logits_bytes
        self._fused_as: Choice | None = None
        self._trains = self._is_listed = False
        self.awaits_backward = False  # that of a fused loss
        self._gradient_wanted_at: str | None = None
        self._reader = self._read_at = ""  # of the op that made the logits be computed
        self._ranked_at = ""

    @property
    def loss_taken(self) -> bool:
        return self._fused_as is not None

    @property
    def gradient_is_wanted(self) -> bool:
        return self._gradient_wanted_at is not None

    def want_gradient(self) -> None:
        if self._gradient_wanted_at is None:
            self._gradient_wanted_at = calling_line()

    def why_computed(self) -> str:
        if not self._reader:
            return "the logits were handed to code that needs their values"
        if self._reader in _SPLITS:
            return f"the logits are cut into chunks at {self._read_at} that are too small or not of whole rows"
        return f"the logits are also read by {self._reader} at {self._read_at}"

    def may_train_through(self, reason: str | None) -> None:
        """An op has made something differentiable of the computed logits."""
        if reason and self._reader and self.is_vocabulary and not self.loss_taken and not self._is_listed:
            self.skip(reason)

    def skip(self, reason: str, *, offers_replacement: bool = True) -> None:
        self._is_listed = True
        if self.scope is not None:
            self.scope.note(self.site, f"{reason}; {REPLACEMENT}" if offers_replacement else reason)

    def took_loss(self, choice: Choice, *, trains: bool) -> None:
        self._fused_as = choice
        self._trains |= trains
        self.awaits_backward |= trains
        if trains and self.scope is not None:
            unseen_loss.settle(self.scope.fusion_log)
        self._note_fused_loss()

    def computed_for(self, func: Any) -> None:
        if not self._reader or not self.loss_taken:
            self._reader, self._read_at = _name_of(func), calling_line()
            self._note_fused_loss()

    def took_top_class(self) -> None:
        if not self._ranked_at:
            self._ranked_at = calling_line()
            self._note_fused_loss()

    def got_gradient(self) -> None:
        """Whatever sent the logits a gradient, such as another library's loss kernel, has worked on all of them."""
        if not self._reader or self._is_listed or not self.is_vocabulary:
            return
        if self.loss_taken:
            self._list_cost(self._cost())
        else:
            self.skip(f"the loss is computed from all the logits, by code that mfuse does not know at {self._read_at}")

    def took_detour(self) -> None:
        self._is_listed = True
        self._list_cost(f"the logits' gradient is asked for at {self._gradient_wanted_at}, so it is formed in full")

    def _cost(self) -> str:
        size = _as_memory(self._logits_bytes)
        return f"the logits are read by {self._reader} at {self._read_at}, which takes another GEMM and {size}"

    def _note_fused_loss(self) -> None:
        if self.scope is None or (choice := self._fused_as) is None:
            return
        if self._ranked_at:
            ranking = f"argmax at {self._ranked_at} takes another GEMM, a chunk of tokens at a time"
            choice = choice._replace(note="; ".join(filter(None, (choice.note, ranking))))
        if self._reader and self._reader not in _COMPARISONS:
            choice = choice._replace(note="; ".join(filter(None, (choice.note, self._cost()))))
        self.scope.note(self.site, choice)
        if self._trains and self._reader in _METRICS:
            self._list_cost(self._cost())

    def _list_cost(self, cost: str) -> None:
        if self.site not in _cost_sites:  # a record of its own, which a fallback's does not replace
            _cost_sites[self.site] = dataclasses.replace(self.site, ordinal=-1 - self.site.ordinal)
        if self.scope is not None:
            self.scope.note(_cost_sites[self.site], f"the loss is fused, but saves no memory: {cost}")
