"""One process's way through `mfuse run`: find the model, measure it, fuse it, measure again, and leave a watch."""

import atexit
import contextlib
import gc
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from mfuse._runtime import exception_origin
from mfuse.fusion.replay.program_cache import FIRST_SHAPES
from mfuse.profiling import cupti, recording
from mfuse.run import comparison, models, status, trial
from mfuse.run.optimizers import Optimizers
from mfuse.run.peers import Peers, Verdict
from mfuse.run.phase import Phase, Plan
from mfuse.run.watch import Watch

if TYPE_CHECKING:
    from mfuse.run.hooks import Hooks

_FUSED_WARMUP = 2  # the first step captures the blocks, and a second sequence length does so once more
_VARYING_WARMUP = 1 + FIRST_SHAPES  # each of the next shapes is then recorded for replay


def _fits_key(phase: Phase) -> str:
    """Under it, the ranks that would fit without checkpointing are counted."""
    return f"fits/{phase.plan.start}"


class Session:
    """Every rank acts at the same step numbers, whatever happens to its own measurements."""

    def __init__(self, hooks: "Hooks") -> None:
        self._hooks, self._settings = hooks, hooks.settings
        self._owner = os.getpid(), threading.get_ident()
        self._peers = Peers()
        if self._peers.rank == 0:
            self._folder = status.claim_folder(hooks.folder)
            self._peers.offer_folder(str(self._folder))
        else:
            self._folder = status.join_folder(self._peers.offered_folder(), hooks.folder)

        self._optimizers = Optimizers()
        self._fused_warmup = _FUSED_WARMUP
        self._model: models.Model | None = None
        self._steps = 0
        self._before: Phase | None = None
        self._after: Phase | None = None
        self._trial: trial.Trial | None = None
        self._is_over = False
        self._status: dict[str, Any] = {"rank": self._peers.rank, "world_size": self._peers.count}
        self._remark = ""  # on the choice of the model
        self._notes: list[str] = []
        atexit.register(self._at_exit)
        recording.before_each.append(self._on_scripts_recording)

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._owner[0] != os.getpid():  # a forked child
            self._hooks.remove()
        elif self._owner[1] == threading.get_ident():
            with self._guarded():
                if self._optimizers.note_step(optimizer):
                    self._meet(optimizer)
                elif optimizer is self._optimizers.closing:
                    self._end_step()
                elif self._settings["model"] is None and self._optimizers.give_up_on_closing(optimizer):
                    self._meet(optimizer)

    def make_way(self, what: str) -> None:
        if self._owner == (os.getpid(), threading.get_ident()) and self._phase is not None:
            with self._guarded():
                self._phase.make_way(what)

    @property
    def _phase(self) -> Phase | None:
        return None if self._is_over else self._after or self._before

    def _plan(self, *, is_fused: bool) -> Plan:
        fuses = self._settings["fuse"]
        return Plan(
            start=self._steps if is_fused else 1,
            warmup=self._fused_warmup if is_fused else self._settings["warmup"] - 1,
            timed=self._settings["steps"],
            has_stand_in=not is_fused and self._settings["warmup"] > 1,
            may_overrun=self._peers.count == 1 or not fuses,
            has_counters=self._settings["counters"],
            measures_memory=fuses,
            keeps_a_sample=fuses and not is_fused,
        )

    def _meet(self, optimizer: torch.optim.Optimizer) -> None:
        """A new optimizer may bring a better choice of model, or share the steps of the present one."""
        known = self._model
        if known is not None and self._optimizers.trains(optimizer, known.module):
            self._optimizers.closing = optimizer
            self._status.pop("adamw", None)
            return
        if self._trial is not None:
            if self._optimizers.closing is None:
                self._notes.append("The script went on to another model before the measurements were over.")
                self._finish()
            return
        gc.collect()  # models and optimizers that the script has dropped
        found = models.find_models(self._optimizers.parameter_ids())
        chosen, self._remark = models.choose(found, self._settings["model"])
        if known is not None and (chosen is None or chosen.module is known.module):
            return
        if self._before is not None:
            self._before.close()
            if self._before.trace is not None:
                self._before.trace.unlink()
        self._model, self._optimizers.closing, self._steps, self._before = chosen, optimizer, 0, None
        if chosen is not None:
            self._status |= {"model": str(chosen), "variable": chosen.variable}
            is_adamw = type(optimizer) is torch.optim.AdamW  # for which mfuse.AdamW can stand in
            self._status["adamw"] = (models.variable_for(optimizer) or "optimizer") if is_adamw else None
            self._before = self._new_phase(chosen, is_fused=False)
        self._end_step()

    def _new_phase(self, model: models.Model, *, is_fused: bool) -> Phase:
        rank = self._peers.rank if self._peers.count > 1 else None
        folder = self._folder / ("after" if is_fused else "before")
        phase = Phase(model.module, self._plan(is_fused=is_fused), folder, rank, self._hooks.make_way)
        phase.entry = None if self._before is None else self._before.entry
        return phase

    def _end_step(self) -> None:
        self._steps += 1
        phase = self._phase
        if phase is None:  # no model yet, but another optimizer may bring one
            if self._steps >= self._plan(is_fused=False).end:
                self._finish()
        elif self._steps > phase.plan.start:
            is_over = phase.end_step(self._steps)
            if self._settings["fuse"] and self._steps == phase.plan.timing_end:
                self._share_timing(phase)
            if self._steps == phase.plan.timing_end + 1:
                estimate = phase.without_checkpointing
                self._peers.count_in(_fits_key(phase), estimate is not None and estimate.fits)
            if self._trial is not None:
                self._judge(self._trial, is_over=is_over)
            elif is_over and self._settings["fuse"]:
                self._switch(phase)
            elif is_over:
                self._finish(watches=True)
        phase = self._phase
        if not self._hooks.script_is_profiling and not (phase and phase.has_profiler):
            cupti.detach()  # after each recording, so that the timed steps are spared its cost too
        if not self._is_over and not (phase and phase.is_recording):
            self._write_status()
        if phase is not None:
            phase.begin_step(self._steps, script_is_profiling=self._hooks.script_is_profiling)

    def _share_timing(self, phase: Phase) -> None:
        assert self._before is not None and self._before.timing is not None and phase.timing is not None
        before = self._before.timing
        if phase is self._before:
            self._peers.count_in("varying", before.sizes_vary)
        else:
            change_s = phase.timing.seconds_at(before.input_size) - before.seconds
            self._peers.count_in("change_ns", round(change_s * 1e9))

    def _switch(self, before: Phase) -> None:
        assert self._model is not None
        before.close()
        reason = trial.obstacle(self._model.module, self._settings["precision"])
        verdict = self._peers.verdict() if reason is None else self._peers.propose(Verdict(False, self._steps, reason))
        if verdict is None and before.sampler is not None:
            # In the script's own precision: FP8 is meant to differ by more than its rounding.
            found, before.sampler = comparison.compare(before.sampler), None
            self._status["comparison"] = found.as_json()
            verdict = self._peers.propose(Verdict(False, self._steps, found.fault)) if found.fault else None
            verdict = verdict or self._peers.verdict()
        if verdict is not None:
            is_undone = "comparison" in self._status
            self._status |= {"outcome": "failed" if is_undone else "refused", "reason": verdict.reason}
            self._finish(watches=True)
            return
        if self._peers.count_in("varying", 0):
            self._fused_warmup = _VARYING_WARMUP
        self._after = self._new_phase(self._model, is_fused=True)
        self._trial = trial.Trial(self._model.module, self._settings["precision"])
        self._status |= {"outcome": "unfinished", "fused_after": self._steps}

    def _judge(self, fusion: trial.Trial, *, is_over: bool) -> None:
        if (failure := fusion.failure()) is not None:
            # The other ranks may have passed this step's end. The next one's they cannot reach without this rank.
            self._peers.propose(Verdict(False, self._steps + (self._peers.count > 1), failure))
        elif is_over:
            self._peers.propose(Verdict(self._peers.count_in("change_ns", 0) <= 0, self._steps, ""))
        verdict = self._peers.verdict()
        if verdict is not None and verdict.step <= self._steps:
            outcome = "kept" if verdict.keep else "failed" if verdict.reason else "slower"
            self._status |= {"outcome": outcome, "reason": verdict.reason}
            self._finish(watches=True)

    def _on_scripts_recording(self) -> None:
        self._hooks.make_way("the script's own mfuse.profile")

    def _at_exit(self) -> None:
        if self._owner[0] == os.getpid():
            self._status["has_exited"] = True
            with self._guarded():
                self._hooks.in_session(self._finish)

    def _finish(self, *, watches: bool = False) -> None:
        """Leaves nothing of ours in the process but a fusion that is kept, and the watch."""
        phase, self._is_over = self._phase, True
        with contextlib.ExitStack() as stack:
            # Last to first, and each whatever befalls the others.
            stack.callback(atexit.unregister, self._at_exit)
            stack.callback(recording.before_each.remove, self._on_scripts_recording)
            stack.callback(self._write_status)
            stack.callback(self._hooks.end_session)
            if watches and self._settings["watch"]:
                stack.callback(self._start_watch)
            if watches:
                stack.callback(self._advise_on_checkpointing)
            if self._trial is not None:
                stack.callback(self._end_trial, self._trial)
            if phase is not None:
                phase.close()

    def _advise_on_checkpointing(self) -> None:
        """For the model as it goes on training."""
        is_fused = self._status.get("outcome") == "kept"
        phase = self._after if is_fused else self._before
        if self._peers.rank or phase is None or (estimate := phase.without_checkpointing) is None:
            return
        if estimate.fits and self._peers.count_in(_fits_key(phase), 0) == self._peers.count:
            self._notes.append(estimate.as_note(is_fused=is_fused))

    def _start_watch(self) -> None:
        is_fused = self._status.get("outcome") == "kept"
        phase = self._after if is_fused else self._before
        if self._model is None or phase is None or phase.timing is None:
            return
        path, model = status.watch_path(self._folder, self._peers.rank), self._model.module
        self._hooks.watch = Watch(path, model, self._optimizers, self._steps, phase.timing, is_fused=is_fused)

    def _end_trial(self, fusion: trial.Trial) -> None:
        fusion.end(keep=self._status["outcome"] in ("kept", "unfinished"))
        self._status |= fusion.counts()
        self._notes += fusion.advice()
        if self._peers.rank == 0:
            status.write_whole(self._folder / "explain.txt", f"{fusion.explanation()}\n")

    def _write_status(self) -> None:
        before, after = self._before, self._after
        notes = [self._remark, *(note for phase in (before, after) if phase for note in phase.notes), *self._notes]
        needed = self._plan(is_fused=False).end
        if self._settings["fuse"]:
            needed = (after.plan if after else self._plan(is_fused=True)._replace(start=needed)).end
        self._status |= {
            "stage": "done" if self._is_over else "before" if after is None else "after",
            "steps": self._steps,
            "steps_needed": needed,
            "notes": [note for note in notes if note],
            "before": before and before.figures(),
            "after": after and after.figures(before.timing.input_size if before and before.timing else 0),
        }
        status.write_status(self._folder, self._peers.rank, self._status)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """No failure of ours may stop the training, or leave the ranks differently fused."""
        try:
            yield
        except Exception as error:
            is_scripts = exception_origin.is_from_a_signal(error)
            what = "a signal has interrupted mfuse" if is_scripts else "mfuse failed, and left the training alone"
            reason = f"{what} ({exception_origin.headline(error)})"
            if self._settings["fuse"] and not self._is_over:
                self._status |= {"outcome": "failed" if self._trial else "refused", "reason": reason}
                with contextlib.suppress(Exception):
                    self._peers.propose(Verdict(False, self._steps + 1, reason))
            else:
                self._notes.append(reason + ".")
            with contextlib.suppress(Exception):
                if self._is_over:
                    self._write_status()
                else:
                    self._finish()
            if is_scripts:
                raise
