"""The record of what ran fused in one model. Graphs are shared between layers, so it is kept as they run."""

import threading
from dataclasses import dataclass, field
from typing import Any

from mfuse.fusion.report import Explanation, Fused, GraphBreak, Skipped
from mfuse.ops import _backend


class FusionError(RuntimeError):
    """Raised under `strict=True` when something could not be fused."""


@dataclass(eq=False)
class Site:
    """A place in a module's code where a pattern was found."""

    kind: str
    module: str  # relative to the module whose forward is running
    source: str
    detail: str = ""
    ordinal: int = 0  # tells apart the sites that share a source line

    def ran(self) -> None:
        """Call right after the fused op."""
        if running.scope is not None:
            running.scope.note(self, _backend.latest.choice)

    def skip(self, reason: str) -> None:
        if running.scope is not None:
            running.scope.note(self, reason)


class Ledger:
    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.has_run = False
        self.fused: dict[tuple[Any, ...], Fused] = {}
        self.skipped: dict[tuple[Any, ...], Skipped] = {}
        self.graph_breaks: dict[tuple[str, str], GraphBreak] = {}

    def explain(self, prefix: str) -> Explanation:
        """The records at and under a module's path."""

        def under(records: dict[Any, Any]) -> tuple[Any, ...]:
            return tuple(r for r in records.values() if not prefix or f"{r.module}.".startswith(f"{prefix}."))

        return Explanation(under(self.fused), under(self.skipped), under(self.graph_breaks), self.has_run)


@dataclass(eq=False)
class Scope:
    """One module's share of a ledger."""

    ledger: Ledger
    path: str
    _noted: dict[Any, object] = field(default_factory=dict)
    outer_path: str | None = None  # in the model that is being profiled, of which the fused one may be a part

    @property
    def profiled_path(self) -> str:
        return self.path if self.outer_path is None else self.outer_path

    def _full(self, relative: str) -> str:
        return ".".join(part for part in (self.path, relative) if part)

    def forget(self) -> None:
        """Makes the next step report everything again, as a change of `strict` needs."""
        self._noted.clear()

    def note(self, site: Site, outcome: _backend.Choice | str) -> None:
        """`outcome` is how the fused op ran, or why there is none."""
        if self._noted.get(site) == outcome:
            return
        module = self._full(site.module)
        key = site.kind, module, site.source, site.ordinal
        reason = outcome if isinstance(outcome, str) else outcome.fallback_reason
        if not isinstance(outcome, str):
            detail = f"{site.detail} ({outcome.note})" if outcome.note else site.detail
            self.ledger.fused[key] = Fused(site.kind, module, outcome.backend, detail)
        if reason:
            reason = reason if not site.source or site.source in reason else f"{reason} ({site.source})"
            self.ledger.skipped[key] = Skipped(site.kind, module, reason)
            if self.ledger.strict:
                raise FusionError(f"{site.kind} in {module or 'the root module'} is not fused: {reason}")
        self._noted[site] = outcome

    def note_all(self, notes: "Notes") -> None:
        if notes not in self._noted:
            for site, outcome in notes.taken:
                self.note(site, outcome)
            self._noted[notes] = True

    def note_break(self, found: GraphBreak) -> None:
        """`found.module` is relative. A later report of the same break may know more of its cost."""
        if found in self._noted:
            return
        key = self._full(found.module), found.source
        earlier, cost = self.ledger.graph_breaks.get(key), found.cost
        if earlier is not None and earlier.cost is not None:
            cost = tuple(dict.fromkeys((*earlier.cost, *(cost or ()))))
        self.ledger.graph_breaks[key] = GraphBreak(*key, found.reason, cost)
        if cost is None and self.ledger.strict:
            raise FusionError(f"part of {key[0] or 'the root module'} is not captured: {found.reason} ({found.source})")
        self._noted[found] = True


class Notes(Scope):
    """Takes a scope's place during a trial run, to be passed on to each module that replays it."""

    def __init__(self) -> None:
        super().__init__(Ledger(strict=False), "")
        self.taken: list[tuple[Site, _backend.Choice | str]] = []

    def note(self, site: Site, outcome: _backend.Choice | str) -> None:
        self.taken.append((site, outcome))


class _Running(threading.local):
    scope: Scope | None = None


running = _Running()
