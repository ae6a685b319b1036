"""Notes what an autograd function's backward pass reads from outside, which may differ from what the trace has read.

Guards run before the forward pass, and any file may assign to any global after it. So each name's value is noted, to
be compared when the backward pass comes (graph/live_backward.py). That serves for code and for literals. A tensor or a
container can change under the same name, and breaks the graph. Libraries are taken to stay as they are.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from mfuse._torch.tracing import UNKNOWN, Load
from mfuse.fusion.capture.assumptions import can_change, is_literal

_HOMES_OF_CONSTANTS = ("math", "numpy")
_READERS = (
    *(getattr, hasattr, vars, globals),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype, torch.get_default_dtype),
    *(torch.are_deterministic_algorithms_enabled, torch.get_float32_matmul_precision),
)
_ABSENT = object()


class _Read(NamedTuple):
    name: str
    value: Any
    get: Callable[[], Any]
    put: Callable[[Any], None]

    def has_changed(self) -> bool:
        now = self.get()
        # Unlike `==`, this tells 1 from 1.0, and 0.0 from -0.0.
        return now is not self.value and not (is_literal(now) and repr(now) == repr(self.value))


def _put_item(space: dict[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del space[name]
    else:
        space[name] = value


def _put_attribute(owner: Any, name: str, value: Any) -> None:
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _parts_of(value: Any) -> Collection[Any]:
    """What a call of it goes on to call."""
    if type(value) in (staticmethod, classmethod, types.MethodType):
        return [value.__func__]
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return [value.fget] if type(value) is property else value if type(value) is tuple else ()


def _is_data(value: Any) -> bool:
    """Whether it has contents that can change, and that are not read as attributes."""
    if type(value) is tuple:
        return any(map(_is_data, value))
    return not is_literal(value) and any(hasattr(type(value), name) for name in ("__len__", "__array__", "__next__"))


class BackwardState:
    """That of one call of one function."""

    def __init__(self, libraries: Collection[str], others_names: Collection[str]) -> None:
        """`others_names` will be those that the rest of the traced code mentions."""
        self._libraries, self._others_names = libraries, others_names
        self._reads: dict[Hashable, _Read] = {}
        self._own_cells: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._reads)

    def is_stale(self) -> bool:
        for _, value, get, _ in self._reads.values():
            if get() is not value:
                return any(read.has_changed() for read in self._reads.values())
        return False

    def has_a_new_literal(self) -> bool:
        return any(is_literal(read.value) and read.has_changed() for read in self._reads.values())

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """For a checkpoint's recomputation, which must find the graph that its first pass took.

        Dynamo's guards cover the backward pass's reads too. So these get their old values while it runs, provided
        that nothing in it reads them.
        """
        changed = [read for read in self._reads.values() if read.has_changed()]
        with contextlib.ExitStack() as afterwards:
            is_shared = any(read.name.partition(".")[0] in self._others_names for read in changed)
            for read in () if is_shared else changed:
                afterwards.callback(read.put, read.get())
                read.put(read.value)
            yield

    def _is_a_librarys(self, home: Any) -> bool:
        return str(home).partition(".")[0] in (*self._libraries, *_HOMES_OF_CONSTANTS)

    def _add(self, key: Hashable, name: str, get: Callable[[], Any], put: Callable[[Any], None]) -> Any:
        value = get()
        if key not in self._reads:
            self._reads[key] = _Read(name, value, get, put)
            self._add_code_in(value)
        return value

    def _add_item(self, space: dict[str, Any], name: str) -> Any:
        get, put = functools.partial(space.get, name, _ABSENT), functools.partial(_put_item, space, name)
        return self._add((id(space), name), name, get, put)

    def _add_code_in(self, value: Any) -> None:
        for part in _parts_of(value):
            self._add_code_in(part)
        if type(value) is not types.FunctionType:
            if callable(value) and can_change(type(value)) and not isinstance(value, type):
                self.add_attribute(type(value), "__call__")
            if isinstance(value, torch.nn.Module):
                self.add_attribute(value, "forward")
            return
        if not self._is_a_librarys(value.__globals__.get("__name__")):
            for field in ("__code__", "__defaults__", "__kwdefaults__"):
                get, put = functools.partial(getattr, value, field), functools.partial(setattr, value, field)
                self._add((id(value), field), f"{value.__name__}.{field}", get, put)
            for name in value.__kwdefaults__ or ():
                self._add_item(value.__kwdefaults__, name)  # type: ignore[arg-type]
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                put = functools.partial(_put_attribute, cell, "cell_contents")
                self._add(id(cell), name, functools.partial(_contents, cell), put)
        else:  # such as a decorator
            self._add_code_in(getattr(value, "__wrapped__", None))

    def add_code(self, code: types.CodeType) -> None:
        self._own_cells.update(code.co_cellvars)

    def add_global(self, space: dict[str, Any], name: str) -> None:
        value = space.get(name)
        if self._is_a_librarys(space.get("__name__")):
            return
        if not (type(value) is types.ModuleType and self._is_a_librarys(value.__name__)):
            self._add_item(space, name)

    def add_attribute(self, owner: Any, name: str) -> bool:
        """False if it cannot be watched."""
        kind = type(owner)
        if (
            owner is UNKNOWN
            or is_literal(owner)
            or issubclass(kind, torch.autograd.function.FunctionCtx | torch.Tensor)
        ):
            return True
        if issubclass(kind, types.ModuleType) and self._is_a_librarys(owner.__name__):
            return True
        space = None if issubclass(kind, type) else getattr(owner, "__dict__", None)
        if type(space) is dict and (found := self._add_item(space, name)) is not _ABSENT:
            return not _is_data(found)
        for each in (*(owner.__mro__ if issubclass(kind, type) else ()), *kind.__mro__):
            if can_change(each) and not self._is_a_librarys(each.__module__):
                get = functools.partial(vars(each).get, name, _ABSENT)
                self._add((id(each), name), name, get, functools.partial(_put_attribute, each, name))
            if (found := vars(each).get(name, _ABSENT)) is not _ABSENT:
                return type(found) is not types.MemberDescriptorType and not _is_data(found)
        return False

    def covers(self, load: Load) -> bool:
        """Whether the value is the same for as long as the noted reads are."""
        if (kind := load.kind()) is None:
            return True
        if issubclass(kind, dict | list | set):
            return False
        if not load.is_from_outside:
            return True
        values = [read.value for read in self._reads.values() if read.name == load.name]
        if not values:  # a library, a builtin, or a variable of a function that the backward pass is running
            return not load.is_in_a_cell or load.name in self._own_cells
        return not any(map(_is_data, values))


def reads_a_setting(function: Any) -> bool:
    return any(function is each for each in _READERS)
