"""The seeds of dropout masks, and a log of which ops drew them. One seed gives a different mask in each op."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class _Log(threading.local):
    ops: list[str] | None = None


_log = _Log()


def note(ops: Iterable[str]) -> None:
    if not torch.compiler.is_compiling() and _log.ops is not None:
        _log.ops.extend(ops)


@contextlib.contextmanager
def logged() -> Iterator[list[str]]:
    """Gives a list of the ops that draw inside it. An outer log does not get them."""
    outer, _log.ops = _log.ops, []
    try:
        yield _log.ops
    finally:
        _log.ops = outer


def new_seed(op: str, like: Tensor, dropout_p: float) -> Tensor | None:
    """Drawn on the device from PyTorch's generator, so manual_seed, checkpointing and CUDA graphs all govern it."""
    if not dropout_p:
        return None
    if torch.compiler.is_compiling():  # Dynamo cannot trace random_, which takes half the host time
        return torch.randint(2**62, (1,), device=like.device)
    note([op])
    return like.new_empty(1, dtype=torch.int64).random_()
