"""The `forward` that `fuse` sets on a module instance. Classes, parameters and hooks are never touched."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse.fusion import caches, compiled, observers, plan, reentrant, tied, unseen_loss, watcher
from mfuse.fusion.capture import Capture
from mfuse.fusion.checkpoint_passes import as_in_first_pass
from mfuse.fusion.first_passes import FirstPasses
from mfuse.fusion.lazy import LazyTensor
from mfuse.fusion.ledger import FusionError, Ledger, Scope, running
from mfuse.fusion.plan import Role
from mfuse.fusion.report import GraphBreak
from mfuse.fusion.sources import source_line

PICKLE_VERSION = 1
_DATA = (Tensor, int, float, str, tuple, list, dict, types.NoneType)
_FAILED = object()
_GENERATING = GraphBreak("", "", "inference with a cache object, as in generate(), runs in plain PyTorch", ())
_NO_DYNAMO = GraphBreak("", "TORCH_COMPILE_DISABLE", "Dynamo, which reads the blocks, is turned off", None)
_UNDER_A_MODE = GraphBreak("", "TorchDispatchMode", "a call under a dispatch mode runs in plain PyTorch", ())


class FusedModel:
    """What the modules of one fused model share."""

    def __init__(self, strict: bool, vocabularies: frozenset[int]) -> None:
        self.ledger = Ledger(strict)
        self.vocabularies = vocabularies
        self.captures: dict[tuple[Any, ...], Capture] = {}
        self.cache_readers: set[type] = set()  # blocks that a cache's stand-in does not serve
        self.first_passes = FirstPasses()
        self.rescue: Callable[[Exception], bool] | None = None  # whether a module that failed is to run again, unfused

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedModel, (self.ledger.strict, self.vocabularies)  # a copy captures its own graphs

    def install(self, roles: Iterable[tuple[str, nn.Module, Role]]) -> list[nn.Module]:
        installed = []
        for path, module, role in roles:
            if find(module) is None:  # a module may be reached by two paths
                module.forward = FusedForward(self, module, path, role, vars(module).get("forward"))
                installed.append(module)
        return installed


def find(module: nn.Module) -> "FusedForward | None":
    """The module's fused forward, also under wrappers that were put around it later."""
    forward = vars(module).get("forward")
    for _ in range(16):
        if isinstance(forward, FusedForward) and not forward.removed:
            return forward
        if forward is None:
            break
        forward = forward.__func__ if isinstance(forward, types.MethodType) else forward
        forward = forward.fused if isinstance(forward, _Unbound) else getattr(forward, "__wrapped__", None)
        if isinstance(forward, FusedForward) and forward.module is not module:  # a copy of a wrapped module
            break
    return None


def uninstall(module: nn.Module) -> None:
    fused = find(module)
    if fused is None:
        return
    fused.removed = True
    if vars(module)["forward"] is fused:
        del module.forward
        if fused.previous is not None:
            module.forward = fused.previous


def _is_transformed() -> bool:
    """By `torch.func`, by `torch.jit.trace` or with fake tensors, none of which can follow a kernel."""
    return (
        _torch.modes.is_under_functorch()
        or _torch.modes.is_jit_tracing()
        or _torch.modes.dispatch_mode(_torch.modes.FAKE) is not None
    )


def _call_bound(_module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class _Unbound:
    """A fused forward as a function of its module. Accelerate wraps that, and binds it again when it unwraps."""

    __name__ = "forward"

    def __init__(self, fused: "FusedForward") -> None:
        self.fused = fused
        self.__signature__ = inspect.signature(type(fused.module).forward)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self.fused.module:
            return self.fused(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)


class FusedForward:
    is_traced = False  # by the user's torch.compile, whose guards then cover the module's call

    def __init__(
        self, model: FusedModel, module: nn.Module, path: str, role: Role, previous: Callable[..., Any] | None
    ) -> None:
        self.model, self.module, self.path, self.role, self.previous = model, module, path, role, previous
        self.removed = False
        self._opened: list[nn.Module] | None = None
        unseen_loss.watch(model.ledger, path, module)

    def __getstate__(self) -> dict[str, Any]:
        names = ("model", "module", "path", "previous", "removed", "_opened")
        return {"version": PICKLE_VERSION, "role": self.role.value, **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > PICKLE_VERSION:
            raise ValueError(f"this fused model was saved in format {version}; this mfuse reads up to {PICKLE_VERSION}")
        vars(self).update(state, role=Role(state["role"]))
        unseen_loss.watch(self.model.ledger, self.path, self.module)

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope(self.model.ledger, self.path)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward that the module had. Trainers read its signature."""
        return self.previous or types.MethodType(type(self.module).forward, self.module)

    @property
    def __func__(self) -> _Unbound:
        return _Unbound(self)

    @property
    def __name__(self) -> str:
        return "forward"

    @property
    def __code__(self) -> types.CodeType:
        code: types.CodeType = inspect.unwrap(self).__code__
        return code

    @property
    def vocabularies(self) -> frozenset[int] | None:
        return None if self.role.in_block else self.model.vocabularies

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs)
        # The user's own torch.compile is tracing a caller. Asking for the id ties its graph to this very module.
        is_marked = id(self) and not self.removed
        if is_marked:
            _torch.dynamo.comptime(compiled.enter)
        if self.previous is None:
            result = type(self.module).forward(self.module, *args, **kwargs)
        else:
            result = self.previous(*args, **kwargs)
        if is_marked:
            _torch.dynamo.comptime(compiled.leave)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, args: Any, kwargs: Any) -> Any:
        if self.removed or _is_transformed():
            return self.__wrapped__(*args, **kwargs)
        outer_scope, outer_watcher = running.scope, watcher.suspend()
        running.scope = self.scope
        try:
            result = self._captured(args, kwargs) if self.role.captured else self._watched(args, kwargs)
        except Exception as error:
            if self.model.rescue is None or not self.model.rescue(error):
                raise
            result = _FAILED
        finally:
            running.scope = outer_scope
            if outer_scope is None:
                tied.forget()
            watcher.resume(outer_watcher)
        if result is _FAILED:
            for module in self.module.modules():
                uninstall(module)
            return self.__wrapped__(*args, **kwargs)
        if outer_scope is None and not self.model.ledger.has_run and not _torch.modes.has_dispatch_mode():
            self._finish_first_call()
        return unseen_loss.follow(self.scope, result)

    def _finish_first_call(self) -> None:
        ledger = self.model.ledger
        ledger.has_run = True
        if not ledger.fused and not self.path:
            message = f"mfuse found nothing to fuse in this {type(self.module).__name__}; see mfuse.explain(model)"
            if ledger.strict:
                ledger.has_run = False
                raise FusionError(message)
            warnings.warn(message, stacklevel=2)

    def _watched(self, args: Any, kwargs: Any) -> Any:
        forward = self.__wrapped__
        with watcher.Watcher(self.vocabularies):
            return forward(*args, **kwargs)

    def _captured(self, args: Any, kwargs: Any) -> Any:
        first_pass = self.model.first_passes.of_call(self.path, (*args, *kwargs.values()))
        if first_pass is None:
            return self._as_far_as_observers_allow(args, kwargs, as_in_first_pass)
        with first_pass.comparing_draws(self.path):
            return self._as_far_as_observers_allow(args, kwargs, first_pass.follow)

    def _as_far_as_observers_allow(self, args: Any, kwargs: Any, follow: Callable[[Hashable, bool], bool]) -> Any:
        """Hooks and modes may come or go between the passes of a checkpoint. With `follow`, both compute the same."""
        hook, with_idle_hooks = observers.hooks_inside(self.module, self.role.in_block)
        if self._open(follow(("hook", id(self.module)), hook is not None), hook):
            return self._watched(args, kwargs)
        # Dynamo does not trace under most dispatch modes, and would never look at this code again.
        has_mode = _torch.modes.has_dispatch_mode()
        if follow(("dispatch mode", id(self.module)), has_mode):
            self.scope.note_break(_UNDER_A_MODE)
            return self.__wrapped__(*args, **kwargs)
        if not (has_mode or with_idle_hooks):
            return self._whole(args, kwargs)
        with observers.hidden(with_idle_hooks, has_mode):
            return self._whole(args, kwargs)

    def _whole(self, args: Any, kwargs: Any) -> Any:
        if _torch.dynamo.config.disable:  # it would never look at this code again
            self.scope.note_break(_NO_DYNAMO)
            return self.__wrapped__(*args, **kwargs)
        given = (*args, *kwargs.values())
        objects = [item for item in given if not isinstance(item, _DATA)]
        if objects and not torch.is_grad_enabled() and not reentrant.in_first_pass():
            # Each layer and each length would need a graph of its own, for a handful of tokens.
            self.scope.note_break(_GENERATING)
            return self.__wrapped__(*args, **kwargs)
        if any(isinstance(item, LazyTensor) for item in given):
            if next(self.module.parameters(), None) is None:  # probably the loss
                return self._watched(args, kwargs)
            args, kwargs = LazyTensor.replace_all((args, kwargs))
        if len(objects) == 1 and self.role is Role.BLOCK and type(self.module) not in self.model.cache_readers:
            (cache,) = objects
            if (stand_in := caches.stand_in_for(cache)) is not None:
                try:
                    result = self._run_graph(
                        tuple([stand_in if item is cache else item for item in args]),
                        {name: stand_in if item is cache else item for name, item in kwargs.items()},
                    )
                    return caches.fill(cache, stand_in, result)
                except caches.RealCacheNeeded:
                    self.model.cache_readers.add(type(self.module))
        return self._run_graph(args, kwargs)

    def _run_graph(self, args: Any, kwargs: Any) -> Any:
        function, previous = type(self.module).forward, self.previous
        if isinstance(previous, types.MethodType) and previous.__self__ is self.module:
            function = previous.__func__
        elif previous is not None:
            function, args = _call_bound, (previous, *args)
        key = function, self.role
        if key not in self.model.captures:
            self.model.captures[key] = Capture(self.vocabularies)
        return self.model.captures[key].run(self.scope, function, self.module, args, kwargs)

    def _open(self, opens: bool, hook: Callable[..., Any] | None) -> bool:
        """Hooks must see real tensors, so while there is one inside this module, its children are captured instead."""
        if opens and self._opened is None:
            self._opened = self.model.install(plan.assign_children(self.module, self.path, in_block=self.role.in_block))
        elif not opens and self._opened is not None:
            for child in self._opened:
                for module in child.modules():
                    uninstall(module)
            self._opened = None
        if hook is not None:
            code = getattr(hook, "__code__", None)
            source = source_line([(code.co_filename, code.co_firstlineno)]) if code else ""
            self.scope.note_break(
                GraphBreak("", source, "a submodule has a hook, so only the parts are captured", None)
            )
        return opens


# Where torch.compile starts at a fused module, or gives up on tracing through it, the module runs its own graphs.
_torch.dynamo.never_compile(FusedForward.__call__.__code__)
_torch.dynamo.never_compile(_Unbound.__call__.__code__)
