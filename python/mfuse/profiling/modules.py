"""Annotates each module call with the module's path, without changing what runs.

Hooks would not do: a fused block, and PyTorch's own fast paths, run differently when they see one. Instead the
annotation goes where `Module.compile` puts its function, around the module's hooks and its `forward`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mfuse import _torch
from mfuse._runtime import fused_lookup
from mfuse._runtime.annotation import module_path

_SLOT = _torch.modules.CALL_SLOT
_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
OnResult = Callable[[Any], None] | None
OnCall = Callable[[str, Sequence[Any], Mapping[str, Any]], OnResult]


def _compiled_files() -> set[str]:
    """Of the functions that Dynamo has seen in this process, for `torch.compile` or for `fuse`."""
    seen = _torch.dynamo.input_codes.seen
    return {code.co_filename for reference in seen if (code := reference()) is not None}


def _is_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    return (
        isinstance(module, _torch.dynamo.OptimizedModule)
        or attributes.get(_SLOT) is not None
        or _torch.dynamo.is_compiled_function(attributes.get("forward"))
    )


def _may_be_guarded(module: nn.Module) -> bool:
    """Dynamo goes straight to a plain module's `forward`. It traces any other's call, and would notice our slot."""
    return bool(
        type(module).__call__ is not nn.Module.__call__
        or "forward" in vars(module)
        or _torch.modules.hook_tables(module)
        or _torch.modules.global_hooks()
    )


def class_name(model: nn.Module) -> str:
    """As the user wrote it: inside any wrappers, and below the class that `fully_shard` makes."""
    for name, child in model.named_children():
        if not module_path(name) or isinstance(model, _REPLICATORS):
            return class_name(child)
    return next(each.__name__ for each in type(model).__mro__ if not each.__module__.startswith("torch.distributed."))


class _Submodule(NamedTuple):
    module: nn.Module
    path: str
    is_called: bool  # in Python, and not as the inside of a wrapper that already has this path
    is_safe: bool  # to annotate, even if the model is called from a compiled function


def _submodules(
    module: nn.Module, path: str, seen: set[int], *, is_traced: bool, is_inner: bool
) -> Iterator[_Submodule]:
    if id(module) in seen:
        return
    seen.add(id(module))
    fused = fused_lookup.forward_of(module)
    is_entry = fused is not None or _is_compiled(module)
    is_called = not is_inner and not (is_traced if fused is None else fused.is_traced)
    yield _Submodule(module, path, is_called, is_entry or not _may_be_guarded(module))
    if isinstance(module, nn.DataParallel | torch.jit.ScriptModule):
        return  # replicas would inherit the slot, and scripts ignore it
    is_traced = fused.role.captured if fused is not None else is_traced or is_entry
    for name, child in module.named_children():
        child_path = path if isinstance(module, _REPLICATORS) else module_path(path, name)
        yield from _submodules(child, child_path, seen, is_traced=is_traced, is_inner=child_path == path)


class _AnnotatedCall:
    def __init__(self, module: nn.Module, name: str, notify: Callable[..., OnResult]) -> None:
        self.previous = vars(module).get(_SLOT)
        self._call, self._name, self._notify = self.previous or _torch.modules.call_with_hooks(module), name, notify

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        on_result = None if _torch.dynamo.frame_callback() else self._notify(args, kwargs)
        handle = _torch.profiler.begin_range(self._name)
        try:
            result = self._call(*args, **kwargs)
        finally:
            _torch.profiler.end_range(handle)
        if on_result is not None:
            on_result(result)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module is not annotated


# After a graph break, compiled code calls modules in Python. This frame is then no new function to compile.
_torch.dynamo.never_compile(_AnnotatedCall.__call__.__code__)


class ModuleAnnotations:
    """`on_call` gets the path and the arguments of each annotated call on the thread that installed the annotations.

    It may return a function that is to get the call's result.
    """

    def __init__(self, model: nn.Module, on_call: OnCall | None = None) -> None:
        self._model, self._on_call = model, on_call
        self.only: str | None = None  # the one path that `install` is to annotate
        self._observer: OnCall | None = None
        self._submodules: list[_Submodule] = []
        self._installed: dict[int, tuple[nn.Module, _AnnotatedCall]] = {}  # by id, as a module need not hash
        self._thread = 0
        self._hidden: list[str] | None = None
        # A compiled function, which we cannot see, may call any module. These paths are known to run outside Dynamo.
        self._eager: set[str] = set()

    def install(self, observer: OnCall | None = None) -> None:
        """`observer` also gets the calls, until `remove`, but not their results."""
        self._thread, self._observer = threading.get_ident(), observer
        if self._hidden is None:  # TorchScript would fail on the slot
            self._hidden = _torch.modules.hidden_from_torchscript()
            self._hidden.append(_SLOT)
        # Dynamo must never trace the annotations: their removal would make it compile again.
        _torch.dynamo.callbacks.register_start_callback(self._take_off)
        _torch.dynamo.callbacks.register_end_callback(self._after_compiling)
        self._survey()

    def remove(self) -> None:
        with contextlib.suppress(ValueError):  # torch.compiler.reset() has removed them
            _torch.dynamo.callbacks.remove_start_callback(self._take_off)
            _torch.dynamo.callbacks.remove_end_callback(self._after_compiling)
        self._take_off()
        self._observer = None
        if self._hidden is not None:
            self._hidden.remove(_SLOT)
            self._hidden = None

    def module_at(self, path: str) -> nn.Module | None:
        return next((submodule.module for submodule in self._submodules if submodule.path == path), None)

    def _after_compiling(self, *_arguments: object) -> None:
        self._eager.clear()  # a module that an evaluation has called eagerly may be the very cause
        self._survey()

    def _survey(self) -> None:
        self._submodules = list(_submodules(self._model, "", set(), is_traced=False, is_inner=False))
        for submodule in self._submodules:
            if (fused := fused_lookup.forward_of(submodule.module)) is not None:
                fused.scope.outer_path = submodule.path
        self._put_on(is_all_eager=_compiled_files() <= {fused_lookup.CAPTURE_FILE})

    def _put_on(self, *, is_all_eager: bool) -> None:
        for module, path, is_called, is_safe in self._submodules:
            if self.only not in (None, path):
                continue
            if is_called and (is_safe or is_all_eager or path in self._eager) and id(module) not in self._installed:
                name = f"module: {path or module_path(class_name(module))}"
                call = vars(module)[_SLOT] = _AnnotatedCall(module, name, functools.partial(self._called_eagerly, path))
                self._installed[id(module)] = module, call

    def _take_off(self, *_arguments: object) -> None:
        for module, call in self._installed.values():
            if vars(module).get(_SLOT) is call:
                del vars(module)[_SLOT]
                if call.previous is not None:
                    vars(module)[_SLOT] = call.previous
        for submodule in self._submodules:
            if (fused := fused_lookup.forward_of(submodule.module)) is not None:
                fused.scope.outer_path = None
        self._installed, self._submodules = {}, []

    def _called_eagerly(self, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OnResult:
        on_result = None
        is_our_thread = threading.get_ident() == self._thread
        if self._observer is not None and is_our_thread:
            self._observer(path, args, kwargs)
        if self._on_call is not None and is_our_thread:
            on_result = self._on_call(path, args, kwargs)
        known = len(self._eager)
        while path and (path := path.rpartition(".")[0]) not in self._eager:
            self._eager.add(path)
        if known < len(self._eager) and len(self._installed) < len(self._submodules):
            self._put_on(is_all_eager=False)
        return on_result
