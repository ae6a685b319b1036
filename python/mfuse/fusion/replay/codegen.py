"""Writes a stretch of tape out as a straight-line Python function."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mfuse.fusion.replay import products
from mfuse.fusion.replay.tape import Allocation, Call, Entry, Launch, Lookup, Memory, View
from mfuse.ops import _native
from mfuse.ops._annotation import Label

Replay = Callable[[list[Any], Callable[[Label], None] | None], tuple[Any, ...]]

aten = torch.ops.aten
_guards: Any = torch._C._dynamo.guards  # allocates and views without the dispatcher, as Inductor's code does
# torch's own bindings parse arguments faster than the generic operator call does.
_BINDINGS = {
    aten.mm.default: torch.mm,
    aten.mm.dtype: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.random_.default: torch.Tensor.random_,
    aten.copy_.default: torch.Tensor.copy_,
}


def _views(item: Any) -> Iterator[View]:
    if isinstance(item, View):
        yield item
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _views(each)


def buffers_in(items: Any) -> set[int]:
    """The buffers that entries or views mention."""
    return {view.buffer for view in _views(items)}


class _Writer:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        empty = _guards._empty_strided_cuda if memory.device.type == "cuda" else _guards._empty_strided_cpu
        self.names: dict[str, Any] = {"empty": empty, "view": _guards._reinterpret_tensor}

    def name(self, item: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = item
        return name

    def _buffer(self, buffer: int) -> str:
        constant = self._memory.constants.get(buffer)
        return f"b{buffer}" if constant is None else self.name(constant)

    def expression(self, item: Any) -> str:
        if isinstance(item, View):
            whole = self._buffer(item.buffer)
            is_whole = item == self._memory.buffers[item.buffer]
            return whole if is_whole else f"view({whole}, {item.size}, {item.stride}, {item.offset})"
        if isinstance(item, list):
            return f"[{', '.join(map(self.expression, item))}]"
        is_literal = item is None or type(item) in (int, bool) or (type(item) is float and math.isfinite(item))
        return repr(item) if is_literal else self.name(item)

    def _field(self, item: Any) -> str:
        if not isinstance(item, View):
            return self.expression(item)
        return f"{self._buffer(item.buffer)}.data_ptr()" + (
            f" + {item.offset * item.dtype.itemsize}" if item.offset else ""
        )

    def statement(self, entry: Entry) -> str:
        if isinstance(entry, Allocation):
            result = entry.result
            return f"b{result.buffer} = empty({result.size}, {result.stride}, {self.name(result.dtype)})"
        if isinstance(entry, Launch):
            kernel, fields = entry.kernel, ", ".join(map(self._field, entry.fields))
            launch = f"{self.name(kernel.function())}({self.name(kernel.layout.pack)}({fields}), stream)"
            return f"if status := {launch}: raise {self.name(kernel.error)}(status)"
        if isinstance(entry, Lookup):
            return f"b{entry.result.buffer} = {self.name(entry.fetch)}({self.expression(entry.sources)})"
        plan = products.plan_for(entry, self._memory.device)
        return self._call(entry) if plan is None else self._product(entry, plan)

    def _product(self, entry: Call, plan: products.Plan) -> str:
        (result,) = entry.results
        assert result is not None
        size = plan.workspace_bytes
        workspace = f"(_ := empty(({size},), (1,), {self.name(torch.uint8)})).data_ptr()" if size else "0"
        operands = [self._field(argument) for argument in entry.args if isinstance(argument, View)]
        names, run = (["bias", "left", "right"], plan.with_bias) if len(operands) == 3 else (["left", "right"], plan)
        lines = [
            f"{', '.join(names)} = {', '.join(operands)}",
            f"if ({' | '.join(names)}) % {products.ALIGNMENT}: {self._call(entry)}",
            f"else: {self.statement(Allocation(result))}; "
            f"_ = {self.name(run)}({', '.join(names)}, {self._field(result)}, {workspace}, stream)",
        ]
        return "\n    ".join(lines)

    def _call(self, entry: Call) -> str:
        arguments = [*map(self.expression, entry.args), *(f"{k}={self.expression(v)}" for k, v in entry.kwargs.items())]
        call = f"{self.name(_BINDINGS.get(entry.function, entry.function._op))}({', '.join(arguments)})"
        if not any(entry.results):
            return call
        targets = ", ".join("_" if result is None else f"b{result.buffer}" for result in entry.results)
        return (
            f"{targets} = {call}"
            if entry.is_single
            else f"{targets}, = {call}; _ = None"
            if None in entry.results
            else f"{targets}, = {call}"
        )


def write_function(
    memory: Memory, entries: Sequence[Entry], given: Sequence[int | None], returned: Sequence[View | None]
) -> Replay:
    """The function takes a list of the `given` buffers, and empties it, so that each is freed after its last use.

    Its second argument, unless that is None, is called with each entry's label just before the entry runs.
    """
    writer = _Writer(memory)
    last_use = {buffer: index for index, entry in enumerate(entries) for buffer in buffers_in(entry)}
    freed_after = collections.defaultdict(list)
    for buffer in last_use.keys() - buffers_in(returned) - memory.constants.keys():
        freed_after[last_use[buffer]].append(f"b{buffer}")

    launches = collections.Counter(entry.kernel.name for entry in entries if isinstance(entry, Launch))
    lines = [
        f"[{', '.join('_' if buffer is None else f'b{buffer}' for buffer in given)}] = given",
        "given.clear()",
        f"stream = {writer.name(_native.current_stream)}({memory.device.index})",
        *(f"{writer.name(_native.launches)}[{name!r}] += {count}" for name, count in launches.items()),
    ]
    for index, entry in enumerate(entries):
        if not isinstance(entry, Allocation):
            lines.append(f"if show: show({writer.name(entry.label)})")
        lines.append(writer.statement(entry))
        if freed_after[index]:
            lines.append(f"del {', '.join(freed_after[index])}")
    # A tensor that is returned twice must be one object, or autograd would hand its memory to two parameters.
    results = {view: f"r{index}" for index, view in enumerate(returned)}
    lines += [f"{name} = {writer.expression(view)}" for view, name in results.items()]
    lines.append(f"return {', '.join(results[view] for view in returned)},")
    exec(compile("def replay(given, show):\n    " + "\n    ".join(lines), "<mfuse replay>", "exec"), writer.names)
    function: Replay = writer.names["replay"]
    return function
