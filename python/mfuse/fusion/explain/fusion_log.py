"""The record of what ran fused in one model. Graphs are shared between layers, so it is kept as they run."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mfuse._runtime import backend
from mfuse._runtime.context import this_thread
from mfuse.fusion.explain.report import Coverage, Explanation, Fused, GraphBreak, NotReplayed, Share, Skipped

NO_KERNELS = "kernels"  # the kind of a skip on a GPU that none of them can run on
FP8 = "fp8"  # a precision, and the kind of each linear layer's record under it


class FusionError(RuntimeError):
    """Raised under `strict=True` when something could not be fused, and for a precision that the GPU lacks."""


@dataclass(eq=False)
class Site:
    """A place in a module's code where a pattern was found."""

    kind: str
    module: str  # relative to the module whose forward is running
    source: str
    detail: str = ""
    ordinal: int = 0  # tells apart the sites that share a source line
    cost: float = 0.0  # of a compiled region's ops; see op_costs.py

    def ran(self, choice: backend.Choice) -> None:
        if this_thread.scope is not None:
            this_thread.scope.note(self, choice)

    def skip(self, reason: str) -> None:
        if this_thread.scope is not None:
            this_thread.scope.note(self, reason)


def is_within(path: str, prefix: str) -> bool:
    return not prefix or f"{path}.".startswith(f"{prefix}.")


class FusionLog:
    precision: str | None = None

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.has_run = False
        self.model_calls = 0  # of an outermost module that is no block
        self.rescue: Callable[[Exception], bool] | None = None  # takes over the decision to run a failed module unfused
        self.fused: dict[tuple[Any, ...], Fused] = {}
        self.skipped: dict[tuple[Any, ...], Skipped] = {}
        self.suspects: list[tuple[Scope, Site, str]] = []  # see `settle_suspects`
        self.graph_breaks: dict[tuple[str, str], GraphBreak] = {}
        self.work: dict[tuple[str, Hashable], Mapping[str, float]] = {}
        # These go by a module's path.
        self.capturable: dict[str, bool] = {}  # true for a block
        self.captured: dict[str, bool] = {}
        self.replay_obstacles: dict[str, str | None] = {}
        self.warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"{message}; see mfuse.explain(model)", stacklevel=2)

    def settle_suspects(self) -> None:
        """Call when a forward pass has ended. A graph that has a router cannot tell if a later one has its experts."""
        while self.suspects:
            scope, site, reason = self.suspects.pop(0)
            path = scope.path_of(site.module)
            others = (module for kind, module, *_ in (*self.fused, *self.skipped) if kind == site.kind)
            if not any(is_within(other, path) or is_within(path, other) for other in others):
                scope.note(site, reason)

    def blocks(self, prefix: str) -> list[str]:
        """Their paths. In a model that repeats no module, each that is captured counts as a block."""
        paths = [path for path, is_block in self.capturable.items() if is_block] or list(self.capturable)
        outermost = (path for path in paths if not any(other != path and is_within(path, other) for other in paths))
        return [path for path in outermost if is_within(path, prefix)]

    def _share(self, prefix: str) -> Share | None:
        totals = collections.defaultdict[str, float](float)
        for (path, _), costs in self.work.items():
            for name, cost in costs.items() if is_within(path, prefix) else ():
                totals[name] += cost
        total = sum(totals.values())
        return Share(*(round(totals[each.name] / total, 3) for each in dataclasses.fields(Share))) if total else None

    def explain(self, prefix: str) -> Explanation:
        """The records at and under a module's path."""

        def under(records: dict[Any, Any]) -> tuple[Any, ...]:
            return tuple(record for record in records.values() if is_within(record.module, prefix))

        blocks = self.blocks(prefix)
        captured = [path for path in blocks if self.captured.get(path)]
        obstacles = {path: self.replay_obstacles[path] for path in captured if path in self.replay_obstacles}
        lost = tuple(NotReplayed(path, reason) for path, reason in obstacles.items() if reason)
        coverage = Coverage(len(blocks), len(captured), len(obstacles) - len(lost))
        records = under(self.fused), under(self.skipped), under(self.graph_breaks)
        return Explanation(*records, lost, coverage, self._share(prefix), self.has_run)


@dataclass(eq=False)
class Scope:
    """One module's share of a fusion log."""

    fusion_log: FusionLog
    path: str
    _noted: dict[Any, object] = field(default_factory=dict)
    outer_path: str | None = None  # in the model that is being profiled, of which the fused one may be a part
    whole: "Scope | None" = None  # of the module that is captured in parts, of which this is one
    _has_failed: bool = False
    starts: int = 0  # counts the times that the module's own work has begun

    @property
    def profiled_path(self) -> str:
        return self.path if self.outer_path is None else self.outer_path

    def path_of(self, relative: str) -> str:
        return ".".join(part for part in (self.path, relative) if part)

    def once(self, report: Callable[["Scope"], None]) -> None:
        if report not in self._noted:
            report(self)
            self._noted[report] = True

    def forget(self) -> None:
        """Makes the next step report everything again, as a change of `strict` needs."""
        self._noted.clear()

    def note(self, site: Site, outcome: backend.Choice | str) -> None:
        """`outcome` is how the fused op ran, or why there is none."""
        if self._noted.get(site) == outcome:
            return
        module = self.path_of(site.module)
        key = site.kind, module, site.source, site.ordinal
        reason = outcome if isinstance(outcome, str) else outcome.fallback_reason
        if not isinstance(outcome, str):
            detail = f"{site.detail} ({outcome.note})" if outcome.note else site.detail
            self.fusion_log.fused[key] = Fused(site.kind, module, outcome.backend, detail)
        if site.cost:
            self.note_work(key, {"eager" if reason else "compiled": site.cost}, replaces=bool(reason))
        if reason:
            reason = reason if not site.source or site.source in reason else f"{reason} ({site.source})"
            self.fusion_log.skipped[key] = Skipped(site.kind, module, reason)
            if self.fusion_log.strict and site.kind != FP8:  # small layers are meant to stay as they are
                raise FusionError(f"{site.kind} in {module or 'the root module'} is not fused: {reason}")
        self._noted[site] = outcome

    def note_all(self, notes: "Notes") -> None:
        if notes not in self._noted:
            for site, outcome in notes.taken:
                self.note(site, outcome)
            self._noted[notes] = True

    def note_break(self, found: GraphBreak) -> None:
        """`found.module` is relative. A later report of the same break may know more of its cost."""
        if self.whole is not None:
            self.whole.note_break(found)
            return
        if found in self._noted:
            return
        key = self.path_of(found.module), found.source
        earlier, cost = self.fusion_log.graph_breaks.get(key), found.cost
        if earlier is not None and earlier.cost is not None:
            cost = tuple(dict.fromkeys((*earlier.cost, *(cost or ()))))
        self.fusion_log.graph_breaks[key] = GraphBreak(*key, found.reason, cost)
        if cost is None and self.fusion_log.strict:
            raise FusionError(f"part of {key[0] or 'the root module'} is not captured: {found.reason} ({found.source})")
        self._noted[found] = True

    def note_capture(self, is_whole: bool) -> None:
        self.fusion_log.captured[self.path] = is_whole and not self._has_failed

    def note_replay(self, obstacle: str | None) -> None:
        self.fusion_log.replay_obstacles[self.path] = obstacle

    def note_work(self, key: Hashable, costs: Mapping[str, float], *, replaces: bool = False) -> None:
        """The first report of each part counts, so that all are for the same batch."""
        if replaces or (self.path, key) not in self.fusion_log.work:
            self.fusion_log.work[self.path, key] = costs

    def note_failure(self, cause: str) -> None:
        """For a fault of mfuse's own, after which the code has run as written."""
        self._has_failed = True
        self.note_capture(False)
        self.note_break(GraphBreak("", "mfuse", f"it failed, so this runs unfused ({cause})", None))
        self.fusion_log.warn(f"mfuse failed, so a part of the model runs unfused: {cause}")


class Notes(Scope):
    """Takes a scope's place during a trial run, to be passed on to each module that replays it."""

    def __init__(self, stands_for: Scope | None = None) -> None:
        super().__init__(FusionLog(strict=False), "")
        self.stands_for = stands_for
        self.taken: list[tuple[Site, backend.Choice | str]] = []

    def note(self, site: Site, outcome: backend.Choice | str) -> None:
        self.taken.append((site, outcome))
