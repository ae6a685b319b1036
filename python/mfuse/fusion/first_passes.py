"""What modules did in the first pass of a reentrant checkpoint, for the second pass to follow and be checked against.

The checkpoint restores the random generator, so the generator's state tells which first pass is being repeated.
"""

import collections
import contextlib
import ctypes
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse.fusion import reentrant
from mfuse.fusion.checkpoint_passes import as_in_first_pass
from mfuse.ops import _annotation, _draws

_MOST_KEPT = 4096  # calls of modules; a pipeline has those of many microbatches in flight


def _is_the_original() -> bool:
    """An outer checkpoint's recomputation runs an inner one's first pass again."""
    return reentrant.in_first_pass() and not _annotation.in_backward()


def _generator_state(gpu: torch.device | None) -> int:
    state = torch.get_rng_state() if gpu is None else torch.cuda.get_rng_state(gpu)
    return hash(ctypes.string_at(state.data_ptr(), state.numel()))


@dataclasses.dataclass
class FirstPass:
    gpu: torch.device | None
    state: int
    answers: dict[Hashable, bool] = dataclasses.field(default_factory=dict)
    # A pass that draws nothing leaves the generator as it was, so several may start from one state.
    draws: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    is_awaited: bool = False  # it drew masks, and its second pass has not come
    is_ambiguous: bool = False  # two such passes, from one seed, got different answers

    def follow(self, question: Hashable, answer: bool) -> bool:
        """`answer`, unless the first pass got a yes. A hook that came later must still see the second pass."""
        if _is_the_original():
            self.is_ambiguous |= self.is_awaited and self.answers.get(question, answer) != answer
            self.answers[question] = answer
        return as_in_first_pass(question, answer or self.answers.get(question, False))

    @contextlib.contextmanager
    def comparing_draws(self, path: str) -> Iterator[None]:
        with _draws.logged() as ops:
            yield
        _draws.note(ops)
        if _is_the_original():
            self.draws.add(tuple(ops))
            self.is_awaited |= bool(ops) or _generator_state(self.gpu) != self.state
            return
        is_ambiguous, self.is_ambiguous, self.is_awaited = self.is_ambiguous, False, False
        if is_ambiguous and any(self.draws):
            raise RuntimeError(
                f"{path or 'the model'} ran twice from one seed, once with a hook or a dispatch mode, and a reentrant"
                " checkpoint cannot tell whose dropout masks to draw again; use use_reentrant=False"
            )
        if self.draws and tuple(ops) not in self.draws:
            before, now = (", ".join(each) or "none of mfuse's ops" for each in (min(self.draws), ops))
            raise RuntimeError(
                f"{path or 'the model'} ran differently in the two passes of a reentrant checkpoint, so its gradients"
                f" would belong to other dropout masks than its results: those of {before}, and then of {now}."
                " Does it ask whether gradients are on, or was a hook or a dispatch mode added between the passes?"
                " use_reentrant=False avoids both"
            )


class FirstPasses:
    """Those of one model."""

    def __init__(self) -> None:
        self._passes: collections.OrderedDict[tuple[str, int], FirstPass] = collections.OrderedDict()

    def of_call(self, path: str, arguments: Sequence[Any]) -> FirstPass | None:
        """None outside a reentrant checkpoint, and in a second pass whose first is not known."""
        if not reentrant.in_either_pass():
            return None
        gpu = next((each.device for each in arguments if isinstance(each, Tensor) and each.is_cuda), None)
        if gpu is not None and torch.cuda.is_current_stream_capturing():  # the generator then refuses to be read
            return None
        key = path, _generator_state(gpu)
        if _is_the_original():
            self._passes.setdefault(key, FirstPass(gpu, key[1]))
            self._passes.move_to_end(key)
            if len(self._passes) > _MOST_KEPT:
                self._passes.popitem(last=False)
        return self._passes.get(key)
