"""Launches the kernels of include/mfuse, and registers the functions that do so with torch.library.

An op is declared once, in a C header. scripts/generate_bindings.py turns that into a subclass of `Kernel` in
kernels.py, whose arguments are the struct's fields. The op's file makes an instance and calls it:

    _ROPE = kernels.Rope(Label("rope", "rope"))
    _ROPE(x, x=x, cos=cos, sin=sin, out=out, rotary_width=64, ...)

That one call is all that a tape, a profile and `launch_counts` need.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, ParamSpec, TypeVar

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, annotation, library
from mfuse._runtime.annotation import Label
from mfuse._runtime.context import this_thread
from mfuse._runtime.layout import Layout

DTYPE_CODES = {
    torch.float32: abi.FLOAT32,
    torch.float16: abi.FLOAT16,
    torch.bfloat16: abi.BFLOAT16,
    torch.bool: abi.BOOL,
}
ABSENT = (0,) * Layout(abi.Tensor).word_count
ALIGNMENT = 16  # in bytes, of what an `aligned` kernel is given
_NO_STRIDES = (0, 0, 0)
_LIBRARY = torch.library.Library("mfuse", "DEF")

launches: collections.Counter[str] = collections.Counter()

Pointer = Tensor | int | None
Flops = tuple[int, int]  # the executed ones, and the model's
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def launch_counts() -> dict[str, int]:
    """How often this process has called each kernel."""
    return dict(launches)


def last_error() -> str:
    return str(library.load().mfuse_last_error().decode())


def current_stream(device: int) -> int:
    return _torch.cuda.current_raw_stream(device)  # type: ignore[no-any-return]


def error_for(status: int, message: str) -> Exception:
    return (ValueError if status == abi.BAD_ARGUMENT else RuntimeError)(message)


def padded(values: Sequence[Any], length: int) -> list[Any]:
    return [*values, *[0] * (length - len(values))]


class Encoder:
    """Turns a launch's operands into the words of its argument struct."""

    def __init__(self, address: Callable[[Tensor], Any]) -> None:
        self._address = address

    def tensor(self, tensor: Tensor | None) -> tuple[Any, ...]:
        """An mfuse_tensor: at most four axes, and adjacent columns."""
        if tensor is None:
            return ABSENT
        strides = _NO_STRIDES + tensor.stride()
        return self._address(tensor), DTYPE_CODES[tensor.dtype], strides[-4], strides[-3], strides[-2]

    def tensors(self, tensors: Sequence[Tensor], length: int) -> list[Any]:
        words: list[Any] = []
        for tensor in tensors:
            words += self.tensor(tensor)
        words += ABSENT * (length - len(tensors))
        return words

    def pointer(self, pointer: Pointer) -> Any:
        return 0 if pointer is None else pointer if isinstance(pointer, int) else self._address(pointer)


_BY_ADDRESS = Encoder(Tensor.data_ptr)
_BY_TENSOR = Encoder(lambda tensor: tensor)  # a tape and a profile need to know more than the address


def encoder_for(like: Tensor) -> Encoder | None:
    """None for a fake tensor, on which no kernel runs."""
    if isinstance(like, _torch.fake.FakeTensor):
        return None
    return _BY_ADDRESS if this_thread.recorder is None and not _torch.profiler.is_recording() else _BY_TENSOR


class Kernel:
    """A call of the C API that takes an argument struct and a stream.

    A subclass is called with a tensor `like`, which gives the device and the struct's `shape`, and with the other
    fields by name. For a profile it takes `flops`, and `moved_bytes` if the kernel does not move each tensor once.
    """

    name: ClassVar[str]
    layout: ClassVar[Layout]
    reads: ClassVar[tuple[str, ...]]  # fields, as the header marks them
    writes: ClassVar[tuple[str, ...]]

    def __init__(self, label: Label, *, aligned: bool = False) -> None:
        """`label` is how a profile shows it.

        A tape gives an `aligned` kernel copies of the inputs that do not start on a 16-byte boundary: a view of FSDP's
        flat parameter, for one, may start anywhere.
        """
        self.label, self.aligned, self._symbol = label, aligned, f"mfuse_{self.name}"

    def function(self) -> Callable[[bytes, int], int]:
        return getattr(library.load(), self._symbol)  # type: ignore[no-any-return]

    def error(self, status: int) -> Exception:
        return error_for(status, f"{self._symbol}: {last_error()}")

    def written(self, words: Sequence[Any]) -> list[Any]:
        """Those of a launch's words that belong to the fields through which it writes."""
        return [words[word] for name in self.writes for word in self.layout.fields[name]]

    def _enqueue(self, words: list[Any], device: int) -> int:
        if device < 0 or device == _torch.cuda.current_device():
            return self.function()(self.layout.pack(*words), current_stream(device))
        with torch.cuda.device(device):
            return self.function()(self.layout.pack(*words), current_stream(device))

    def launch(
        self, like: Tensor, words: list[Any], encoder: Encoder, moved_bytes: int | None, flops: Flops | None
    ) -> None:
        if encoder is _BY_ADDRESS:
            status = self._enqueue(words, like.get_device())
        else:
            moved_bytes = moved_bytes or annotation.bytes_of(words[word] for word in self.layout.tensor_words)
            label = self.label._replace(bytes=moved_bytes or None)
            if flops is not None:
                label = label._replace(flops=flops[0], model_flops=flops[1])
            if (recorder := this_thread.recorder) is not None:
                recorder.launched(self, words, label)
                if not recorder.runs_kernels:
                    return
            addresses = [word.data_ptr() if isinstance(word, Tensor) else word for word in words]
            with annotation.around(label):
                status = self._enqueue(addresses, like.get_device())
        if status:
            raise self.error(status)
        launches[self.name] += 1


def launcher(schema: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function that allocates outputs and launches kernels as the operator `mfuse::<its name>`.

    Kernels skip fake tensors, so the function is its own fake-tensor rule. Outside torch.compile it is called directly:
    the dispatcher would cost as much host time as the launch. Only a direct call gets keyword arguments, so they must
    be hints that do not change the values.
    """

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = function.__name__.lstrip("_")
        _LIBRARY.define(name + schema)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mfuse::{name}", function, lib=_LIBRARY)
        operator: Callable[..., Result] = getattr(torch.ops.mfuse, name).default

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return operator(*args) if torch.compiler.is_compiling() else function(*args, **kwargs)

        return call

    return register


@functools.cache
def _workspace_floats(device: torch.device, width: int) -> int:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        size: int = library.load().mfuse_workspace_bytes(width)
    if size < 0:
        raise RuntimeError(f"mfuse_workspace_bytes: {last_error()}")
    return size // 4


def workspace_for(rows: Tensor) -> Tensor | None:
    """Room for the partial sums of the columns of `rows`."""
    if isinstance(rows, _torch.fake.FakeTensor):
        return None
    return rows.new_empty(_workspace_floats(rows.device, rows.shape[-1]), dtype=torch.float32)


@functools.lru_cache(maxsize=512)
def workspace_bytes(op: str, *sizes: int) -> int:
    """For an op whose workspace depends on these sizes alone, and not on the device."""
    name = f"mfuse_{op}_workspace_bytes"
    size: int = getattr(library.load(), name)(*sizes)
    if size < 0:
        raise RuntimeError(f"{name}: {last_error()}")
    return size
