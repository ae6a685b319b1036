"""A function of tensors, compiled when it first meets each layout. A size that is known to vary becomes a symbol."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime import by_size, exception_origin, log
from mfuse._runtime.context import this_thread
from mfuse._torch import fake, inductor
from mfuse.fusion.checkpointing.non_reentrant import hooks_put_aside
from mfuse.fusion.graph import nodes

Compiled = Callable[[Sequence[Any]], Sequence[Tensor]]
_MAX_VARIANTS = 8
_MAX_LAYOUTS = 4096


class Varying(NamedTuple):
    """The axes of an argument whose sizes, and whose strides, Dynamo saw change. A number is its own size 0."""

    sizes: frozenset[int] = frozenset()
    strides: frozenset[int] = frozenset()

    @classmethod
    def of(cls, example: Any) -> "Varying":
        def axes(numbers: Sequence[Any]) -> frozenset[int]:
            return frozenset(axis for axis, number in enumerate(numbers) if fake.is_symbolic(number))

        return cls(axes(example.shape), axes(example.stride())) if isinstance(example, Tensor) else cls(axes([example]))


class Unavailable(Exception):
    """Inductor has no code for this call. The message says why."""


def _numbers(arguments: Sequence[Any]) -> list[Any]:
    """All sizes and strides, apart from the meaningless stride of an axis of size 1."""
    numbers = []
    for each in arguments:
        if isinstance(each, Tensor):
            strides = zip(each.shape, each.stride(), strict=True)
            numbers += [*each.shape, *(0 if fake.hint(size) == 1 else stride for size, stride in strides)]
        else:
            numbers.append(each)
    return numbers


def _fake_of(tracer: inductor.Tracer, real: Any, varying: Varying) -> Any:
    if not isinstance(real, Tensor):
        return tracer.symbol(real) if varying.sizes else real
    sizes = [tracer.symbol(size) if axis in varying.sizes else size for axis, size in enumerate(real.shape)]
    strides: list[Any] = list(real.stride())
    extent: Any = 1  # of the axes that lie inside this one
    for axis in sorted(range(real.dim()), key=lambda axis: (real.stride(axis), -axis)):
        if real.shape[axis] == 1 or real.stride(axis) == fake.hint(extent):
            strides[axis] = extent
        elif fake.is_symbolic(extent) or axis in varying.strides:
            strides[axis] = tracer.symbol(real.stride(axis))
        if real.shape[axis] != 1 and real.stride(axis):
            extent = strides[axis] * sizes[axis]
    return tracer.tensor(sizes, strides, real)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """The first call may come from a checkpoint, a tape, or a backward pass."""
    with (
        _torch.modes.without_dispatch_modes(),
        hooks_put_aside(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def _read_by(node: fx.Node) -> list[fx.Node]:
    return [] if nodes.name_of(node).startswith("sym_") else node.all_input_nodes  # as sym_size reads no values


class _Variant(NamedTuple):
    holds: Callable[[Sequence[int]], bool]
    compiled: Callable[[list[Any]], Sequence[Tensor]]
    symbols: list[int]  # where each stands among the arguments' numbers


class Variants:
    def __init__(
        self,
        function: Callable[..., Sequence[Tensor | None]],
        varying: Sequence[Varying],
        edit: Callable[[fx.GraphModule], None] | None = None,
    ) -> None:
        """`edit` may change each trace before it is compiled."""
        self._function, self._varying, self._edit = function, varying, edit
        self._variants: list[tuple[Hashable, _Variant]] = []
        self._known: dict[Hashable, tuple[Compiled, _Variant, list[int]]] = {}
        self._failure: str | None = None

    @property
    def has_run(self) -> bool:
        return bool(self._variants)

    def _traced(self, tracer: inductor.Tracer, arguments: Sequence[Any]) -> tuple[fx.GraphModule, list[Any], list[int]]:
        """The trace, the fakes of the arguments, and the places of the symbols, which the trace takes first."""
        fakes = [_fake_of(tracer, real, varying) for real, varying in zip(arguments, self._varying, strict=True)]
        numbers = _numbers(fakes)
        positions = list({str(n): at for at, n in enumerate(numbers) if fake.is_symbol(n)}.values())
        traced = tracer.trace(
            lambda *given: self._function(*given[len(positions) :]), [*(numbers[at] for at in positions), *fakes]
        )
        if self._edit is not None:
            self._edit(traced)
        return traced, fakes, positions

    def arguments_read(self, arguments: Sequence[Any]) -> list[bool]:
        """Which arguments' values the results depend on."""
        with self._noting_failure(), _undisturbed(), (tracer := inductor.Tracer()).active():
            traced, _, positions = self._traced(tracer, arguments)
        read = set(nodes.reachable([traced.graph.output_node()], _read_by))
        return [node in read for node in traced.graph.find_nodes(op="placeholder")[len(positions) :]]

    def _compile(self, arguments: Sequence[Any], is_early: bool) -> _Variant:
        tracer = inductor.Tracer()
        with _undisturbed(), tracer.active():
            traced, fakes, positions = self._traced(tracer, arguments)
            numbers = _numbers(fakes)
            with inductor.without_waiting() if is_early else contextlib.nullcontext():
                compiled = tracer.compile(traced, [*(numbers[at] for at in positions), *fakes])
            log.show("graph", "Inductor's code", lambda: inductor.source_of(compiled))
            return _Variant(tracer.guard(numbers), compiled, positions)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        if self._failure is not None:
            raise Unavailable(self._failure)
        try:
            yield
        except Exception as error:
            log.show("graph", "Inductor's failure", traceback.format_exc)
            self._failure = f"Inductor failed: {exception_origin.headline(inductor.cause_of(error))}"
            raise Unavailable(self._failure) from error

    def _variant_for(self, arguments: Sequence[Any], *, is_early: bool = False) -> _Variant:
        tensors = ((each.dim(), each.dtype) for each in arguments if isinstance(each, Tensor))
        kinds, numbers = (torch.are_deterministic_algorithms_enabled(), *tensors), _numbers(arguments)
        for own, variant in self._variants:
            if own == kinds and variant.holds(numbers):
                return variant
        if len(self._variants) == _MAX_VARIANTS:
            raise Unavailable(f"it has been compiled for {_MAX_VARIANTS} layouts of its tensors, and met another")
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Unavailable("it met a new layout of its tensors while a CUDA graph was being captured")
        with self._noting_failure():
            self._variants.append((kinds, self._compile(arguments, is_early)))
        return self._variants[-1][1]

    def expect(self, arguments: Sequence[Any]) -> None:
        """Starts to compile for arguments like these. A failure is reported when the code is asked for."""
        with contextlib.suppress(Unavailable):
            self._variant_for(arguments, is_early=True)

    def compiled_for(self, arguments: Sequence[Any]) -> Compiled:
        """The code for arguments with these very sizes and strides."""
        layout = (
            torch.are_deterministic_algorithms_enabled(),
            *[(a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in arguments],
        )
        compiled, variant, numbers = self._known.get(layout) or self._learn(layout, arguments)
        if this_thread.recorder is not None:
            by_size.branch(variant.holds, numbers)
        return compiled

    def _learn(self, layout: Hashable, arguments: Sequence[Any]) -> tuple[Compiled, _Variant, list[int]]:
        variant, numbers = self._variant_for(arguments), _numbers(arguments)
        with self._noting_failure(), _undisturbed():
            inductor.finish(variant.compiled)
        if len(self._known) == _MAX_LAYOUTS:
            self._known.clear()
        compiled = functools.partial(_call, variant.compiled, [numbers[at] for at in variant.symbols])
        return self._known.setdefault(layout, (compiled, variant, numbers))


def _call(compiled: Callable[[list[Any]], Sequence[Tensor]], symbols: list[int], arguments: Sequence[Any]) -> Any:
    return compiled([*symbols, *arguments])
