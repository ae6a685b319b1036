"""Notes the shape of each call of the model. This is all that runs during a forward pass."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse.meter.clock import Clock

Extent = tuple[int, int]  # sequences and their length, or the reverse in a model that puts the sequence first

_MAIN_INPUTS = ("input_ids", "inputs_embeds")
_MAX_CALLS = 65536  # in case nobody calls step()


class Call(NamedTuple):
    form: tuple[Any, ...]  # calls of one form differ only in their extents
    extents: tuple[Extent, ...]  # each different one among the inputs, that of the tokens first
    device: torch.device
    autocast: torch.dtype | None
    arguments: tuple[Any, dict[str, Any]] | None  # kept for the first call of each form in a step


def extent(tensor: Tensor) -> Extent:
    """Of tokens or their embeddings. An image, or any other sample, counts as one token."""
    if tensor.is_floating_point():
        return tensor.shape[0], tensor.shape[1] if tensor.dim() == 3 else 1
    return tensor.numel() // max(tensor.shape[-1], 1), tensor.shape[-1]


def is_record(value: object) -> bool:
    return isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.dim() > 0:
            yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=lambda key: key not in _MAIN_INPUTS):
            yield from _tensors(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif is_record(value):
        yield from _tensors(getattr(value, "__dict__", None))


def _describe(args: Any, kwargs: dict[str, Any], autocast: torch.dtype | None) -> Call:
    main, *others = [*_tensors((args, kwargs))] or [torch.empty(1, device="cpu")]
    sequences = [each for each in others if each.dim() == 2 and each.dtype in (torch.int64, torch.int32)]
    each_extent = [extent(tensor) for tensor in (main, *sequences)]
    extents = tuple(dict.fromkeys(each_extent))
    # Sizes that are equal cannot be told apart in a trace, so a call in which they differ has another form.
    equalities = tuple(map(extents.index, each_extent)), extents[0][0] == extents[0][1]
    sample_shape = main.shape[1:] if main.is_floating_point() and main.dim() != 3 else None
    form = len(others), equalities, sample_shape, autocast
    return Call(form, extents, main.device, autocast, (args, kwargs))


def _autocast_dtype() -> torch.dtype | None:
    for device_type in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None


class Watcher:
    """A forward pre-hook. Without a clock it does nothing.

    Users' pickles name this class, so it must keep its name and its module.
    """

    def __init__(self, clock: Clock[Any] | None = None) -> None:
        self._clock = clock
        self._calls: list[Call] = []
        self._forms: set[tuple[Any, ...]] = set()
        self._compiled_call: tuple[Any, dict[str, Any], torch.dtype | None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._clock is None:
            return
        if not torch.compiler.is_dynamo_compiling():
            # In these two, a size is no number.
            if not (torch.compiler.is_exporting() or torch.jit.is_tracing()):  # type: ignore[attr-defined,no-untyped-call]
                self._note(self._clock, module, args, kwargs)
        elif torch.is_grad_enabled():
            # Inside a compiled function, a plain assignment needs neither a graph break nor a new graph each time.
            self._compiled_call = args, kwargs, _autocast_dtype()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note(self, clock: Clock[Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():
            if not module.training:
                clock.pause()
            return
        clock.resume()
        if len(self._calls) < _MAX_CALLS:
            call = _describe(args, kwargs, _autocast_dtype())
            self._calls.append(call._replace(arguments=None) if call.form in self._forms else call)
            self._forms.add(call.form)

    def take(self) -> list[Call]:
        """The training calls since the last time."""
        calls = self._calls + ([_describe(*self._compiled_call)] if self._compiled_call else [])
        self._calls, self._forms, self._compiled_call = [], set(), None
        return calls


# Where the hook is a frame of its own under torch.compile, it runs as plain Python.
_torch.dynamo.never_compile(Watcher.__call__.__code__)
