"""What `explain` says of one call of an output head: how its loss ran, and what the logits cost if they were built."""

import dataclasses
import weakref
from typing import Any

from mfuse.fusion import unseen_loss
from mfuse.fusion.deferred_loss import REPLACEMENT
from mfuse.fusion.ledger import Scope, Site
from mfuse.fusion.sources import calling_line
from mfuse.ops._backend import Choice

_SPLITS = frozenset(("split", "split_with_sizes", "chunk", "tensor_split", "unbind"))
# How accuracy and entropy begin. Such a read comes in every step, unlike one that only looks at the logits.
_METRICS = _SPLITS | {"argmax", "max", "amax", "topk", "sort", "argsort", "softmax", "exp"}
_COMPARISONS = ("isclose", "allclose", "equal")  # a check of the model, and no part of its step
_cost_sites: weakref.WeakKeyDictionary[Site, Site] = weakref.WeakKeyDictionary()


def _as_memory(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.3g} MiB"


def _name_of(func: Any) -> str:
    named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func  # an attribute, such as `data`
    return str(getattr(named, "__name__", named)).strip("_")


def why_read_rules_out_fusing(func: Any) -> str:
    name = _name_of(func)
    if name in _SPLITS:
        return f"the logits are cut into chunks at {calling_line()}, which builds them all"
    return f"the logits are also read by {name} at {calling_line()}"


class HeadReport:
    """It holds no tensor, so that the head's gradient function can keep it."""

    def __init__(self, site: Site, scope: Scope | None, is_vocabulary: bool, logits_bytes: int) -> None:
        self.site, self.scope = site, scope
        self.is_vocabulary = is_vocabulary  # as opposed to a product that is only wide
        self._logits_bytes = logits_bytes
        self._fused_as: Choice | None = None
        self._trains = self._is_listed = False
        self._reader = self._read_at = ""  # of the op that made the logits be computed

    @property
    def loss_taken(self) -> bool:
        return self._fused_as is not None

    def skip(self, reason: str, *, offers_replacement: bool = True) -> None:
        self._is_listed = True
        if self.scope is not None:
            self.scope.note(self.site, f"{reason}; {REPLACEMENT}" if offers_replacement else reason)

    def took_loss(self, choice: Choice, *, trains: bool) -> None:
        self._fused_as = choice
        self._trains |= trains
        if trains and self.scope is not None:
            unseen_loss.settle(self.scope.ledger)
        self._note_fused_loss()

    def computed_for(self, func: Any) -> None:
        if not self._reader:
            self._reader, self._read_at = _name_of(func), calling_line()
            self._note_fused_loss()

    def got_gradient(self) -> None:
        """Whatever sent the logits a gradient, such as another library's loss kernel, has worked on all of them."""
        if not self._reader or self._is_listed or not self.is_vocabulary:
            return
        if self.loss_taken:
            self._list_cost()
        else:
            self.skip(f"the loss is computed from all the logits, by code that mfuse does not know at {self._read_at}")

    def _cost(self) -> str:
        size = _as_memory(self._logits_bytes)
        return f"the logits are read by {self._reader} at {self._read_at}, which takes another GEMM and {size}"

    def _note_fused_loss(self) -> None:
        if self.scope is None or (choice := self._fused_as) is None:
            return
        if self._reader and self._reader not in _COMPARISONS:
            choice = choice._replace(note="; ".join(filter(None, (choice.note, self._cost()))))
        self.scope.note(self.site, choice)
        if self._trains and self._reader in _METRICS:
            self._list_cost()

    def _list_cost(self) -> None:
        if self.site not in _cost_sites:  # a record of its own, which a fallback's does not replace
            _cost_sites[self.site] = dataclasses.replace(self.site, ordinal=-1 - self.site.ordinal)
        if self.scope is not None:
            self.scope.note(_cost_sites[self.site], f"the loss is fused, but saves no memory: {self._cost()}")
