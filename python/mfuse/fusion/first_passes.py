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
from mfuse.ops import _draws

_MOST_KEPT = 4096  # calls of modules; a pipeline has those of many microbatches in flight


@dataclasses.dataclass
class FirstPass:
    answers: dict[Hashable, bool] = dataclasses.field(default_factory=dict)
    # A pass that draws nothing leaves the generator as it was, so several may start from one state.
    draws: set[tuple[str, ...]] = dataclasses.field(default_factory=set)

    def follow(self, question: Hashable, answer: bool) -> bool:
        """`answer`, unless the first pass got a yes. A hook that came later must still see the second pass."""
        if reentrant.in_first_pass():
            self.answers[question] = answer
        return as_in_first_pass(question, answer or self.answers.get(question, False))

    @contextlib.contextmanager
    def comparing_draws(self, path: str) -> Iterator[None]:
        with _draws.logged() as ops:
            yield
        _draws.note(ops)
        if reentrant.in_first_pass():
            self.draws.add(tuple(ops))
        elif self.draws and tuple(ops) not in self.draws:
            before, now = (", ".join(each) or "none of mfuse's ops" for each in (min(self.draws), ops))
            raise RuntimeError(
                f"{path or 'the model'} ran differently in the two passes of a reentrant checkpoint, so its gradients"
                f" would belong to other dropout masks than its results: those of {before}, and then of {now}."
                " Use use_reentrant=False, or make the module do the same whether or not gradients are on"
            )


def _generator_state(arguments: Sequence[Any]) -> int | None:
    device = next((each.device for each in arguments if isinstance(each, Tensor) and each.is_cuda), None)
    if device is not None and torch.cuda.is_current_stream_capturing():
        return None
    state = torch.get_rng_state() if device is None else torch.cuda.get_rng_state(device)
    return hash(ctypes.string_at(state.data_ptr(), state.numel()))


class FirstPasses:
    """Those of one model."""

    def __init__(self) -> None:
        self._passes: collections.OrderedDict[tuple[str, int], FirstPass] = collections.OrderedDict()

    def of_call(self, path: str, arguments: Sequence[Any]) -> FirstPass | None:
        """None outside a reentrant checkpoint, and in a second pass whose first is not known."""
        if not reentrant.in_either_pass() or (state := _generator_state(arguments)) is None:
            return None
        key = path, state
        if reentrant.in_first_pass():
            self._passes.setdefault(key, FirstPass())
            self._passes.move_to_end(key)
            if len(self._passes) > _MOST_KEPT:
                self._passes.popitem(last=False)
        return self._passes.get(key)
