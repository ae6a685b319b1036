"""When, and on which stream, lazy tensors get their memory and their values."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mfuse import _torch

if TYPE_CHECKING:
    from mfuse.fusion.logits.lazy import LazyTensor


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Suspends the reader's modes and transforms, under which the unfused model would not have done this work."""
    has_grad = torch.is_grad_enabled()
    with (
        _torch.modes.without_torch_function(),
        _torch.modes.without_dispatch_modes(),
        _torch.modes.without_functorch(),
        torch.inference_mode(False),
        torch.set_grad_enabled(has_grad),
        _torch.modes.without_autocast(),
    ):
        yield


def _is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class LazyValues:
    """What a group knows of a lazy tensor, which comes for them at its next read.

    The group cannot point to the tensor itself: `torch.utils.swap_tensors` refuses one that has a weak reference, and
    moves its contents, these among them, to another object.
    """

    __slots__ = ("__weakref__", "_compute", "_is_waiting", "_tensor", "nbytes")

    def __init__(self, compute: Callable[[], Tensor] | None, nbytes: int) -> None:
        self._compute, self.nbytes = compute, nbytes  # a view takes no bytes of its own
        self._tensor: Tensor | None = None
        self._is_waiting = False

    def get(self) -> Tensor:
        """For the `compute` of a younger member of the group."""
        assert self._tensor is not None
        return self._tensor

    def fill(self, *, refills: bool) -> None:
        if self._compute is not None:
            self._tensor, self._is_waiting = self._compute(), True
            if not refills:
                self._compute = None

    def refill(self) -> None:
        if self._compute is not None:
            self.get().copy_(self._compute())

    def take(self) -> Tensor | None:
        """Once, after `fill`."""
        if not self._is_waiting:
            return None
        tensor, self._is_waiting = self.get(), False
        if self._compute is None:
            self._tensor = None
        return tensor


class LazyGroup:
    """A lazy tensor and those that were derived from it.

    All that are alive get their values together: values can be modified, and a copy that was taken before must not
    see that.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_computed = False
        self._members: list[weakref.ref[LazyValues]] = []  # oldest first
        # Each replay of a CUDA graph gives the members other values, and sets this to one.
        self._replayed = torch.ones((), device=device) if _is_captured(device) else None
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" and self._replayed is None else None

    @property
    def follows_replays(self) -> bool:
        return self._replayed is not None

    def add(self, tensor: "LazyTensor", values: LazyValues) -> None:
        self._members.append(weakref.ref(values))

    def living(self) -> Iterator[LazyValues]:
        return filter(None, (reference() for reference in self._members))

    def compute(self, reader: Any = None) -> None:
        """`reader` is the function that needs the values."""
        if self.is_computed and (self._replayed is None or _is_captured(self.device)):
            return
        with undisturbed(), torch.no_grad():
            if self.is_computed:
                self._catch_up()
                return
            if _is_captured(self.device):
                self._replayed = None  # the graph now computes them itself
            with self._on_own_stream():
                for member in self.living():
                    member.fill(refills=self.follows_replays)
            if self._replayed is not None:
                self._replayed.zero_()
        self.is_computed = True
        self.was_computed(reader)

    def was_computed(self, reader: Any) -> None:
        """For a subclass."""

    def _catch_up(self) -> None:
        assert self._replayed is not None
        if self._replayed.item():
            for member in self.living():
                member.refill()
            self._replayed.zero_()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The user's waits between streams assume that the values were made where the tensor was."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        if (reading := torch.cuda.current_stream(self.device)) != self._stream and not _is_captured(self.device):
            reading.wait_stream(self._stream)
