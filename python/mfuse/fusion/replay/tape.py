"""Records what a piece of PyTorch code really does: its allocations, ATen calls and kernel launches.

Views leave no entry. Every operand is an offset and strides into a buffer, which is all that a launch needs.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from mfuse import _torch
from mfuse._runtime import backend, launch
from mfuse._runtime.annotation import Label, bytes_of
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.by_size import Branch, Derived
from mfuse._runtime.context import this_thread
from mfuse.ops.linear import cublaslt

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_MATMULS = (aten.mm, aten.addmm)
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class View(NamedTuple):
    buffer: int
    offset: int  # in elements, from the start of the tensor that stands for the buffer
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Allocation(NamedTuple):
    result: View


class Call(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[View | None]  # None for a result that is no new buffer
    is_single: bool
    label: Label


class Launch(NamedTuple):
    kernel: launch.Kernel
    fields: list[Any]  # of the argument struct; a View stands for its address
    label: Label
    keeps: object = None  # alive, as the fields point into it


class Opaque(NamedTuple):
    """A function whose work the tape cannot see: Inductor's code, or a look into what is known of a mask."""

    function: Callable[[Sequence[Any]], Sequence[Tensor | None]]
    arguments: list[Any]
    results: list[View | None]  # None for a result that is no new buffer
    label: Label


Entry = Allocation | Call | Launch | Opaque


def _views(item: Any) -> Iterator[View]:
    if isinstance(item, View):
        yield item
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from _views(each)


def buffers_in(items: Any) -> set[int]:
    """The buffers that entries or views mention."""
    return {view.buffer for view in _views(items)}


def is_random(entry: Entry) -> bool:
    return isinstance(entry, Call) and torch.Tag.nondeterministic_seeded in entry.function.tags


def gemm_operands(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """The operands a, b and bias, if the call makes a plain GEMM."""
    if function in (aten.mm.default, aten.mm.dtype):
        return args[0], args[1], None
    return (args[1], args[2], args[0]) if function is aten.addmm.default and not kwargs else None


class Memory(NamedTuple):
    """The buffers that a tape's entries mention."""

    device: torch.device
    buffers: list[View]
    constants: dict[int, Tensor]
    has_kernels: bool  # without them, the tape keeps PyTorch's casts and GEMMs


class Decision(NamedTuple):
    """A choice that was made from the inputs' values. The tape holds only while it comes out the same."""

    decide: Callable[[Sequence[Any]], object]
    outcome: object


class Backward(NamedTuple):
    """A recorded backward pass, from the gradients of some outputs."""

    entries: list[Entry]
    out_grads: list[View]
    grads: list[View | None]


class Tape(NamedTuple):
    """Both passes of a graph. Where it serves many shapes, symbols stand for some of its numbers (family.py)."""

    memory: Memory
    inputs: list[View | None]
    wants_gradient: list[bool]  # for each input, as is the next
    is_parameter: list[bool]
    entries: list[Entry]  # of the forward pass
    outs: list[View]
    saved: list[View]  # by autograd, in the trial
    backwards: dict[tuple[int, ...], Backward]  # by the outputs that they start from
    decisions: list[Decision]
    branches: list[Branch]
    # What the caller may overwrite: copies that are saved in place of the inputs whose buffers they go by, the inputs
    # that no launch copies, each with whether it is a hidden state, and whether an output is saved.
    copies: dict[int, View]
    overwritable: dict[int, bool]
    saves_an_output: bool


def _decide_from(decide: Callable[[Sequence[Any]], Any], pairs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    return decide([fixed if index is None else inputs[index] for index, fixed in pairs])


def _as_list(fetch: Callable[[Sequence[Any]], Tensor], sources: Sequence[Any]) -> list[Tensor]:
    return [fetch(sources)]


def _reads_values(func: Any, args: Any) -> bool:
    """Whether the host gets a value, or a shape that depends on values."""
    if func is aten.index.Tensor:  # which is tagged so for the sake of its boolean indexes
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool(_DEPENDS_ON_VALUES.intersection(func.tags))


def _label_of(func: Any, args: Any, result: Any) -> Label:
    """A 16-bit GEMM may be replayed with no ATen op, so it must state its own work."""
    name = func.overloadpacket.__name__
    if func.overloadpacket in _MATMULS:
        operands = [argument for argument in args if isinstance(argument, Tensor)]
        if operands[-1].element_size() == 2:
            flops = 2 * math.prod(result.shape) * len(operands[-1])
            return Label("mm", flops=flops, model_flops=flops, bytes=bytes_of((*operands, result)))
    return Label("attention", "attention") if "attention" in name else Label(name)


class Recorder(_torch.modes.DispatchModeBase):
    """`stand_ins` are what the code is run on, and `inputs` the tensors that they stand for."""

    runs_kernels = True

    def __init__(
        self, inputs: Sequence[Any], stand_ins: Sequence[Any], device: torch.device, *, times_gemms: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs, self._stand_ins, self.device = inputs, stand_ins, device
        self.times_gemms = times_gemms
        self._found: dict[tuple[StorageWeakRef, torch.dtype], tuple[int, int]] = {}
        self.buffers: list[View] = []
        self.constants: dict[int, Tensor] = {}
        self.entries: list[Entry] = []
        self.decisions: list[Decision] = []
        self.branches: list[Branch] = []
        self.has_kernels = backend.device_choice(device).backend == "cuda"
        self.is_replayable = True
        self.in_backward = False
        self._modules = [(0, "")]  # each with the number of its first autograd node

    def entered(self, module: str) -> None:
        self._modules.append((_torch.autograd.next_sequence_number(), module))

    def _with_module(self, label: Label) -> Label:
        """Backward work belongs to the module that made its autograd node."""
        count = len(self._modules)
        if self.in_backward and (node := _torch.autograd.current_node()) is not None:
            count = bisect.bisect(
                self._modules, _torch.autograd.sequence_number_method(node)(), key=lambda each: each[0]
            )
        return label._replace(module=self._modules[count - 1][1])

    def __enter__(self) -> "Recorder":
        this_thread.recorder = self
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        this_thread.recorder = None
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    @staticmethod
    def _key(tensor: Tensor) -> tuple[StorageWeakRef, torch.dtype]:
        return StorageWeakRef(tensor.untyped_storage()), tensor.dtype

    def new_buffer(self, tensor: Tensor) -> View:
        self._found[self._key(tensor)] = len(self.buffers), int(tensor.storage_offset())
        self.buffers.append(self.view_of(tensor))
        return self.buffers[-1]

    def take_inputs(self) -> list[View | None]:
        return [self.new_buffer(item) if isinstance(item, Tensor) else None for item in self._stand_ins]

    def note_workspace(self, tensor: Tensor, size: Derived) -> None:
        """Just after its allocation."""
        view = self.view_of(tensor)._replace(size=(size,))
        assert self.entries[-1] == Allocation(view)
        self.buffers[view.buffer], self.entries[-1] = view, Allocation(view)

    def view_of(self, tensor: Tensor) -> View:
        if self._key(tensor) not in self._found:
            self.is_replayable &= not tensor.requires_grad
            self.constants[self.new_buffer(tensor).buffer] = tensor
        self.is_replayable &= not (tensor.is_conj() or tensor.is_neg())
        buffer, start = self._found[self._key(tensor)]
        view = View(buffer, int(tensor.storage_offset()) - start, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        # A workspace's own view knows where its size comes from.
        return self.buffers[buffer] if self.buffers[buffer : buffer + 1] == [view] else view

    def _described(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._described(item) for item in argument]
        return self.view_of(argument) if isinstance(argument, Tensor) else argument

    def _fresh(self, results: Sequence[Any]) -> list[View | None]:
        return [
            self.new_buffer(t) if isinstance(t, Tensor) and self._key(t) not in self._found else None for t in results
        ]

    def _result_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._result_of(func, args, kwargs)
        returned = list(result) if isinstance(result, list | tuple) else [result]
        tensors = [leaf for leaf in _torch.pytree.leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        moves_memory = func.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_)
        is_plain = all(type(t) in PLAIN_TYPES and t.layout == torch.strided for t in tensors)
        if _reads_values(func, args) or moves_memory or not is_plain:
            self.is_replayable = False
            return result
        if torch.Tag.inplace_view in func.tags:
            return result
        operands = gemm_operands(func, args, kwargs) if self.has_kernels and self.times_gemms else None
        if operands and (plan := cublaslt.plan_for_large(*operands, result)):
            plan.choose_fastest(*operands, result)

        described = self._described(args), {name: self._described(item) for name, item in kwargs.items()}
        fresh = self._fresh(returned)
        self.is_replayable &= not any(isinstance(item, list | tuple) for item in returned)
        if func.overloadpacket in ALLOCATIONS and fresh[0] is not None and result.device == self.device:
            self.entries.append(Allocation(fresh[0]))
        elif any(fresh) or _torch.aten.schema(func).is_mutable or result is None:
            label = self._with_module(_label_of(func, args, result))
            self.entries.append(Call(func, *described, fresh, not isinstance(result, list | tuple), label))
        return result

    def launched(self, kernel: launch.Kernel, fields: list[Any], label: Label) -> None:
        described = self._described(fields)
        for field, view in zip(fields, described, strict=True):
            if kernel.aligned and isinstance(view, View) and field.data_ptr() % launch.ALIGNMENT == 0:
                # A replay aligns a buffer's start, which must then align this view too.
                self.is_replayable &= view.offset * view.dtype.itemsize % launch.ALIGNMENT == 0
        self.entries.append(Launch(kernel, described, self._with_module(label)))

    def ran(self, function: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], label: Label) -> Any:
        """Runs `function(arguments)` off the record, and again in each replay, where it must give the same layouts."""
        with _torch.modes.without_dispatch_modes():
            results = function(arguments)
        described, fresh = self._described(arguments), self._fresh(results)
        # Another result may lie in the same memory, which a copy made for the sake of alignment would not hold.
        self.is_replayable &= not any(
            view and t.data_ptr() % launch.ALIGNMENT for view, t in zip(fresh, results, strict=True)
        )
        self.entries.append(Opaque(function, described, fresh, self._with_module(label)))
        return results

    def looked_up(self, sources: Sequence[Any], fetch: Callable[[Sequence[Any]], Tensor]) -> Tensor:
        """A tensor that depends on the sources' values, and that `fetch` keeps for as long as they stay the same."""
        with _torch.modes.without_dispatch_modes():
            result = fetch(sources)
        described, label = self._described(sources), self._with_module(Label("lookup"))
        self.entries.append(Opaque(functools.partial(_as_list, fetch), described, [self.new_buffer(result)], label))
        return result

    def decided(self, sources: Sequence[Any], decide: Callable[[Sequence[Any]], Any]) -> Any:
        """Runs `decide(sources)` off the record, and makes its outcome a condition of the tape."""
        indexes = [next((i for i, given in enumerate(self._stand_ins) if given is source), None) for source in sources]
        self.is_replayable &= all(
            index is not None or not isinstance(s, Tensor) for index, s in zip(indexes, sources, strict=True)
        )
        pairs = [(index, source if index is None else None) for index, source in zip(indexes, sources, strict=True)]
        decide_from = functools.partial(_decide_from, decide, pairs)
        with _torch.modes.without_dispatch_modes():
            outcome = decide_from(self._inputs)
        self.decisions.append(Decision(decide_from, outcome))
        return outcome
