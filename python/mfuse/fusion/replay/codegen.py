"""Writes a stretch of tape out as a straight-line Python function."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import launch, log
from mfuse._runtime.annotation import Label
from mfuse._runtime.by_size import Derived
from mfuse.fusion.replay import gemms, runs
from mfuse.fusion.replay.arena import Arena
from mfuse.fusion.replay.symbols import Sizes, Symbol, derive, example_of, has_symbols
from mfuse.fusion.replay.tape import Allocation, Call, Entry, Launch, Memory, Opaque, View, buffers_in

Replay = Callable[[list[Any], Callable[[Label], None] | None], tuple[Any, ...]]

aten = torch.ops.aten
# torch's own bindings parse arguments faster than the generic operator call does.
_BINDINGS = {
    aten.mm.default: torch.mm,
    aten.mm.dtype: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.random_.default: torch.Tensor.random_,
    aten.copy_.default: torch.Tensor.copy_,
}
# A run holds all its memory from start to end. After this much, the GPU has so much to do that another call is free.
_RUN_BYTES = 512 << 20
_SPENT_BYTES = 128 << 20  # the same, of what it was given and has no more use for


def copy_of(tensor: Tensor) -> Tensor:
    """In memory of its own, with the same strides."""
    span = runs.span_of(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _is_seed(entry: Entry, unused: dict[int, View]) -> bool:
    return isinstance(entry, Call) and entry.function is aten.random_.default and entry.args[0].buffer in unused


def _pieces(entries: Sequence[Entry], memory: Memory) -> Iterator[Call | Opaque | list[Launch]]:
    """Gathers launches into runs. A seed is drawn ahead of its run, which keeps the order of all draws."""
    unused: dict[int, View] = {}
    run: list[Launch] = []
    run_bytes = spent_bytes = 0
    made = buffers_in([entry for entry in entries if isinstance(entry, Allocation)])
    last_use = {buffer: index for index, entry in enumerate(entries) for buffer in buffers_in(entry) - made}
    for index, entry in enumerate(entries):
        if isinstance(entry, Allocation):
            unused[entry.result.buffer] = entry.result
            continue
        is_seed = _is_seed(entry, unused)
        new_bytes = sum(example_of(runs.bytes_of(unused.pop(buffer))) for buffer in buffers_in(entry) & unused.keys())
        is_full = run_bytes + new_bytes > _RUN_BYTES or spent_bytes > _SPENT_BYTES
        if run and not is_seed and (not isinstance(entry, Launch) or is_full):
            yield run
            run, run_bytes, spent_bytes = [], 0, 0
        if isinstance(entry, Launch):
            run.append(entry)
            run_bytes += new_bytes
            spent = (buffer for buffer in buffers_in(entry) if last_use.get(buffer) == index)
            spent_bytes += sum(example_of(runs.bytes_of(memory.buffers[buffer])) for buffer in spent)
        else:
            yield entry
    if run:
        yield run


def _itself(item: Any) -> Any:
    return item


class _Writer:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        empty = _torch.tensors.empty_strided_cuda if memory.device.type == "cuda" else _torch.tensors.empty_strided_cpu
        self.names: dict[str, Any] = {"empty": empty, "view": _torch.tensors.reinterpret}
        self.symbols: dict[Symbol, None] = {}

    def name(self, item: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = item
        return name

    def _numbers(self, numbers: Sequence[Any]) -> str:
        return f"({''.join(f'{self.expression(each)}, ' for each in numbers)})".replace(", )", ",)")

    def _layout(self, view: View) -> str:
        return f"{self._numbers(view.size)}, {self._numbers(view.stride)}"

    def _buffer(self, buffer: int) -> str:
        constant = self._memory.constants.get(buffer)
        return f"b{buffer}" if constant is None else self.name(constant)

    def expression(self, item: Any) -> str:
        if isinstance(item, View):
            whole = self._buffer(item.buffer)
            is_whole = item == self._memory.buffers[item.buffer]
            return whole if is_whole else f"view({whole}, {self._layout(item)}, {self.expression(item.offset)})"
        if isinstance(item, list):
            return f"[{', '.join(map(self.expression, item))}]"
        if has_symbols(item):
            symbol = item if isinstance(item, Symbol) else derive(_itself, item)
            self.symbols[symbol] = None
            return repr(symbol)
        is_literal = item is None or type(item) in (int, bool, Derived) or (type(item) is float and math.isfinite(item))
        return repr(item) if is_literal else self.name(item)

    def allocation(self, buffer: int) -> str:
        view = self._memory.buffers[buffer]
        return f"b{buffer} = empty({self._layout(view)}, {self.name(view.dtype)})"

    def run(self, launches: list[Launch], private: set[int], allocated: set[int]) -> Iterator[str]:
        run = runs.Run(self._memory, launches, private, allocated)
        addresses = {buffer: f"{self._buffer(buffer)}.data_ptr()" for buffer in run.buffers if buffer != runs.SCRATCH}
        doubtful = buffers_in([each for each in launches if each.kernel.aligned]) - allocated
        yield "held = []"
        for buffer in sorted(doubtful):
            yield (
                f"if (p{buffer} := {addresses[buffer]}) % {launch.ALIGNMENT}:"
                f" held.append({self.name(copy_of)}({self._buffer(buffer)})); p{buffer} = held[-1].data_ptr()"
            )
            addresses[buffer] = f"p{buffer}"
        if private:
            yield f"held.append(empty(({self.expression(run.scratch_bytes)},), (1,), {self.name(torch.uint8)}))"
            addresses[runs.SCRATCH] = "held[-1].data_ptr()"
        packed = f"{self.name(run.pack)}({', '.join(addresses[buffer] for buffer in run.buffers)})"
        packed += f" + {self.expression(run.numbers)}" if run.numbers else ""
        yield f"{self.name(run)}({packed}, stream, show)  # {', '.join(each.label.op for each in launches)}"
        yield "del held"

    def statement(self, entry: Call | Opaque) -> str:
        if isinstance(entry, Opaque):
            call = f"{self.expression(entry.function)}({self.expression(entry.arguments)})"
        else:
            keywords = (f"{key}={self.expression(item)}" for key, item in entry.kwargs.items())
            function = _BINDINGS.get(entry.function, _torch.aten.cpp_function(entry.function))
            call = f"{self.name(function)}({', '.join([*map(self.expression, entry.args), *keywords])})"
        if not any(entry.results):
            return call
        targets = ", ".join("_" if result is None else f"b{result.buffer}" for result in entry.results)
        return (
            f"{targets} = {call}"
            if isinstance(entry, Call) and entry.is_single
            else f"{targets}, = {call}; _ = None"
            if None in entry.results
            else f"{targets}, = {call}"
        )


def write_function(
    memory: Memory,
    arena: Arena | None,
    entries: Sequence[Entry],
    given: Sequence[int | None],
    returned: Sequence[View | None],
) -> Replay:
    """The function takes a list of the `given` buffers, and empties it, so that each is freed after its last use.

    Its second argument, unless that is None, is called with each entry's label just before the entry runs.
    """
    writer, launches = _Writer(memory), collections.Counter(e.kernel.name for e in entries if isinstance(e, Launch))
    entries = gemms.as_launches(entries, memory) if memory.has_kernels else entries
    entries = entries if arena is None else arena.moved(entries)
    allocated = buffers_in([entry for entry in entries if isinstance(entry, Allocation)])
    pieces, kept = list(_pieces(entries, memory)), buffers_in(returned) | memory.constants.keys()
    last_use = {buffer: index for index, piece in enumerate(pieces) for buffer in buffers_in(piece)}

    lines = [
        f"[{', '.join('_' if buffer is None else f'b{buffer}' for buffer in given)}] = given",
        "given.clear()",
        *[f"stream = {writer.name(launch.current_stream)}({memory.device.index})"] * memory.has_kernels,
        *(f"{writer.name(launch.launches)}[{name!r}] += {count}" for name, count in launches.items()),
    ]
    unmade = set(allocated)
    for index, piece in enumerate(pieces):
        new = buffers_in(piece) & unmade
        ending = {buffer for buffer in buffers_in(piece) - kept if last_use[buffer] == index}
        private = new & ending if isinstance(piece, list) else set()
        unmade -= new
        lines += map(writer.allocation, sorted(new - private))
        if isinstance(piece, list):
            lines += writer.run(piece, private, allocated)
        else:
            lines += f"if show: show({writer.name(piece.label)})", f"{writer.statement(piece)}  # {piece.label.op}"
        lines += (f"del b{buffer}" for buffer in sorted(ending - private))
    lines += map(writer.allocation, sorted(unmade & kept))
    # A tensor that is returned twice must be one object, or autograd would hand its memory to two parameters.
    results = {view: f"r{index}" for index, view in enumerate(returned)}
    lines += [f"{name} = {writer.expression(view)}" for view, name in results.items()]
    lines.append(f"return {', '.join(results[view] for view in returned)},")
    start = "def replay(given, show):"
    if writer.symbols:
        start = f"def replay(values, given, show):\n    {list(writer.symbols)} = values"
    source = "\n    ".join([start, *lines])
    log.show("replay", "a replayed pass", lambda: source)
    exec(compile(source, "<mfuse replay>", "exec"), writer.names)
    function: Replay = writer.names["replay"]
    vars(function)["symbols"] = list(writer.symbols)
    return function


def _with_values(function: Any, values: list[Any], sizes: Sizes, given: list[Any], show: Any) -> Any:
    return function(values, given, show and (lambda label: show(sizes.value_of(label))))


def bound(function: Replay, sizes: Sizes) -> Replay:
    """What a function that was written from a tape with symbols is for one set of shapes."""
    values = [sizes[symbol] for symbol in vars(function)["symbols"]]
    return functools.partial(_with_values, function, values, sizes) if values else function
