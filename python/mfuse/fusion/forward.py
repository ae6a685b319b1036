"""The `forward` that `fuse` sets on a module instance. Classes, parameters and hooks are never touched."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from mfuse import _torch
from mfuse._runtime import annotation, exception_origin
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import tied_embedding, watcher
from mfuse.fusion.calls.fused_graph import is_ours
from mfuse.fusion.capture import user_compile
from mfuse.fusion.capture.captured_forward import CapturedForwards
from mfuse.fusion.capture.dynamo_capture import Call, Capture, collect_garbage
from mfuse.fusion.checkpointing import transforms
from mfuse.fusion.checkpointing.first_passes import FirstPasses
from mfuse.fusion.checkpointing.non_reentrant import as_in_first_pass, has_run_graphs
from mfuse.fusion.expert_loops import recognition as expert_loops
from mfuse.fusion.expert_loops.roles import with_loops_captured
from mfuse.fusion.explain import unseen_loss
from mfuse.fusion.explain.fusion_log import NO_KERNELS, FusionError, FusionLog, Scope
from mfuse.fusion.explain.report import GraphBreak
from mfuse.fusion.install import bound_forward, decorators, fast_path, plan
from mfuse.fusion.install.plan import Role
from mfuse.fusion.logits import policy
from mfuse.integrations import _peft

PICKLE_VERSION = 1
_FAILED = object()
_REPLICATED = GraphBreak("", "nn.DataParallel", "its replicas run in plain PyTorch; those of DDP are fused", ())


class FusedModel:
    """What the modules of one fused model share."""

    def __init__(self, strict: bool, vocab_sizes: frozenset[int]) -> None:
        self.fusion_log = FusionLog(strict)
        self.vocab_sizes = vocab_sizes
        self.captures: dict[tuple[Any, ...], Capture] = {}
        self.cache_readers: set[type] = set()  # blocks that a cache's stand-in does not serve
        self.first_passes = FirstPasses()
        self.is_reviewed = False
        self.is_copied = True  # False where the script did not ask for the fusion
        self.forwards: dict[str, weakref.ref[FusedForward]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedModel, (self.fusion_log.strict, self.vocab_sizes)  # a copy captures its own graphs

    def install(self, roles: Iterable[tuple[str, nn.Module, Role]]) -> list[nn.Module]:
        installed = []
        for path, module, role in with_loops_captured(roles):
            if find(module) is None:  # a module may be reached by two paths
                module.forward = FusedForward(self, module, path, role, vars(module).get("forward"))
                installed.append(module)
        return installed

    def restore(self) -> None:
        """Puts back the forwards that were deleted. Hugging Face's `kernels` does that in `train()` and `eval()`."""
        for reference in list(self.forwards.values()):
            if (fused := reference()) is not None and not fused.removed and "forward" not in vars(fused.module):
                fused.module.forward, fused.previous = fused, None

    def uninstall(self, modules: Iterable[nn.Module]) -> None:
        self.restore()  # or one that was deleted would come back later
        for module in modules:
            for each in module.modules():
                uninstall(each)


def find(module: nn.Module) -> "FusedForward | None":
    """The module's fused forward, also under wrappers that were put around it later."""
    forward = vars(module).get("forward")
    for _ in range(16):
        if isinstance(forward, FusedForward) and not forward.removed:
            return forward if forward.module is module else None  # else the module is a copy
        if forward is None:
            break
        forward = bound_forward.inside(forward)
    return None


def uninstall(module: nn.Module) -> None:
    fused = find(module)
    if fused is None:
        return
    fused.removed = True
    fused.take_out_of(vars(module))


def _is_this_threads_trace() -> bool:
    """Torch 2.11 has one flag for all threads, which is also up while another compiles a region, under this lock."""
    with _torch.tracing.lock:
        return bool(_torch.modes.is_fx_tracing())


def _is_transformed() -> bool:
    """By `torch.func`, by forward-mode AD, by a tracer or with fake tensors, none of which can follow a kernel."""
    return (
        _torch.modes.is_under_functorch()
        or _torch.autograd.in_forward_mode()
        or _torch.modes.is_jit_tracing()
        or (_torch.modes.is_fx_tracing() and _is_this_threads_trace())
        or _torch.modes.dispatch_mode(_torch.modes.FAKE) is not None
    )


def _was_transformed(scope: Scope) -> bool:
    """As a checkpoint's first pass found it. If that also ran graphs, the transform begins inside the checkpoint."""
    is_transformed = _is_transformed()
    return as_in_first_pass(("transformed", scope), is_transformed) and (is_transformed or not has_run_graphs())


@_torch.dynamo.mark_constant
def _is_our_trace() -> bool:
    """A module that is captured in pieces takes in those of its children that have no graph break."""
    return this_thread.capture is not None


def _call_bound(_module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


class FusedForward(bound_forward.BoundForward):
    is_traced = False  # by the user's torch.compile, whose guards then cover the module's call
    _failure: str | None = None  # of mfuse's own code
    _decorated: tuple[Callable[..., Any], Callable[..., Any]] | None = None  # the forward, and its copy around ours

    def __init__(
        self, model: FusedModel, module: nn.Module, path: str, role: Role, previous: Callable[..., Any] | None
    ) -> None:
        self.model, self.path, self.role, self.previous = model, path, role, previous
        self.removed = False
        self._opened: list[nn.Module] | None = None
        self._enrol(module)

    def _enrol(self, module: nn.Module) -> None:
        self.bind(module)
        self._adapts_a_parameter = _peft.is_parameter_wrapper(module)
        if not self.removed:
            self.guard_copies()
        self.model.forwards[self.path] = weakref.ref(self)
        unseen_loss.watch(self.model.fusion_log, self.path, module)
        if self.role.captured:
            self.model.fusion_log.capturable[self.path] = self.role is Role.BLOCK

    def __getstate__(self) -> dict[str, Any]:
        names = ("model", "module", "path", "previous", "removed", "_opened")
        return {"version": PICKLE_VERSION, "role": self.role.value, **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > PICKLE_VERSION:
            raise ValueError(f"this fused model was saved in format {version}; this mfuse reads up to {PICKLE_VERSION}")
        module = state.pop("module")
        vars(self).update(state, role=Role(state["role"]))
        self._enrol(module)

    def _release(self) -> None:
        super()._release()
        self._decorated = None  # these two refer back to us
        vars(self).pop("captured", None)

    def is_copied(self) -> bool:
        return self.model.is_copied

    def on_replica(self) -> None:
        if not self.path:
            self.model.fusion_log.has_run = True
            self.scope.note_break(_REPLICATED)

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope(self.model.fusion_log, self.path)

    @functools.cached_property
    def captured(self) -> CapturedForwards:
        # Only a module with a forward of ours can be traced through another function than its class's.
        inside = self.module.named_modules(prefix=self.path)
        self.model.install((path, each, self.role) for path, each in inside if _peft.is_parameter_wrapper(each))
        return CapturedForwards(self)

    def open(self, opens: bool) -> list["FusedForward"]:
        """Fuses the module's children one by one, or ends that. Returns those that have just been fused."""
        if opens and self._opened is None:
            self._opened = self.model.install(plan.assign_children(self.module, self.path, in_block=self.role.in_block))
            return list(filter(None, map(find, self._opened)))
        if not opens and self._opened is not None:
            self.model.uninstall(self._opened)
            self._opened = None
        return []

    @property
    def vocab_sizes(self) -> frozenset[int] | None:
        return None if self.role.in_block else self.model.vocab_sizes

    @property
    def runs_once(self) -> bool:
        return not self.role.in_block and any(self.model.fusion_log.capturable.values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self._run(args, kwargs, sys._getframe().f_back)
        # The user's own torch.compile is tracing a caller. Asking for the id ties its graph to this very module.
        is_marked = not _is_our_trace() and id(self) and not self.removed
        if is_marked:
            _torch.dynamo.comptime(user_compile.enter)
        if self.previous is None and self._adapts_a_parameter and _is_our_trace():
            result = _peft.forward(self.module, *args, **kwargs)
        elif self.previous is None:
            result = type(self.module).forward(self.module, *args, **kwargs)
        else:
            result = self.previous(*args, **kwargs)
        if is_marked:
            _torch.dynamo.comptime(user_compile.leave)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, args: Any, kwargs: Any, caller: types.FrameType | None) -> Any:
        if caller is not None and (twin := self.copy_that_calls(caller)) is not None:
            self.take_out_of(vars(twin))
            return twin.forward(*args, **kwargs)
        if lack := _torch.probe.missing("fusion"):
            self.scope.fusion_log.has_run = True
            self.scope.note_failure(lack)
        if lack or self.removed or _was_transformed(self.scope):
            return self.__wrapped__(*args, **kwargs)
        module, previous = self.module, self.previous
        function = _peft.forward if self._adapts_a_parameter else type(module).forward
        if isinstance(previous, types.MethodType) and previous.__self__ is module:
            function = previous.__func__
        elif previous is not None:
            return self._run_function(_call_bound, (previous, *args), kwargs)
        if not self.role.captured or decorators.undecorated(function) is function:
            return self._run_function(function, args, kwargs)
        if self._decorated is None or self._decorated[0] is not function:
            inner = functools.partial(self._run_undecorated, decorators.undecorated(function))
            self._decorated = function, decorators.redecorated(function, inner)
        return self._decorated[1](module, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_undecorated(self, function: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint's recomputation may start here, and must go on as its first pass did even after `unfuse`."""
        if module is not self.module:
            return function(module, *args, **kwargs)
        return self._run_function(function, args, kwargs)

    def _run_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if annotation.in_backward() and transforms.are_active():
            with transforms.put_aside():
                return self._run_function(function, args, kwargs)
        call, scope = Call(function, self.module, args, kwargs), self.scope
        outer, outer_watcher = (this_thread.scope, this_thread.capture), watcher.suspend()
        this_thread.scope, this_thread.capture = scope, None
        if outer[0] is None and not self.role.in_block:
            self.model.restore()
            scope.fusion_log.model_calls += 1
        try:
            result = self._fused_unless_we_fail(call)
        except Exception as error:
            if scope.fusion_log.rescue is None or not scope.fusion_log.rescue(error):
                raise
            result = _FAILED
        finally:
            this_thread.scope, this_thread.capture = outer
            if outer[0] is None:
                tied_embedding.forget()
                policy.leave_model()
            watcher.resume(outer_watcher)
        if result is _FAILED:
            self.model.uninstall([self.module])
            return call.run()
        if outer[0] is None:
            collect_garbage()
            expert_loops.report(self.module, scope)
            scope.fusion_log.settle_suspects()
            if not self.model.is_reviewed:
                self._review()
        return unseen_loss.follow(scope, result)

    def _fused_unless_we_fail(self, call: Call) -> Any:
        """Once any of the module's work has begun, it cannot be begun again: it may have had effects. Nor can a
        recomputation take another way than its first pass.
        """
        scope = self.scope
        if self._fast_paths and fast_path.may_be_taken(self._fast_paths):
            scope.note_break(fast_path.TAKEN)
            return call.run()
        if self._failure is None:
            starts = scope.starts
            try:
                return self.captured(call) if self.role.captured else watcher.watch(call, self.vocab_sizes)
            except Exception as error:
                is_late = scope.starts != starts or annotation.in_backward()
                if is_late or scope.fusion_log.rescue is not None or not is_ours(error):
                    raise
                self._failure = exception_origin.headline(error)
        scope.note_failure(self._failure)
        return call.run()

    @functools.cached_property
    def _fast_paths(self) -> list[weakref.ref[nn.Module]]:
        return fast_path.owners(self.module.modules() if self.role.captured else [self.module])

    @functools.cached_property
    def _blocks(self) -> list[str]:
        return [path for path in self.model.fusion_log.blocks(self.path) if path != self.path or not self.path]

    def _review(self) -> None:
        """Tells of a model that gains nothing, after the first call that could have shown a gain."""
        fusion_log, name = self.model.fusion_log, type(self.module).__name__
        fusion_log.has_run |= not _torch.modes.has_dispatch_mode()
        blocks = self._blocks
        verdicts = [fusion_log.captured[path] for path in blocks if path in fusion_log.captured]
        # A call under a mode, or one that generates, captures nothing. A part of the model speaks only for its blocks.
        if not fusion_log.has_run or not (verdicts if blocks else not self.path):
            return
        message = None
        if fusion_log.warned or any(record.kind == NO_KERNELS for record in fusion_log.skipped.values()):
            pass  # the cause has had its own warning
        elif not fusion_log.fused:
            message = f"mfuse found nothing to fuse in this {name}"
        elif verdicts and not any(verdicts):
            reason = next(
                (f" ({each.source}: {each.reason})" for each in fusion_log.graph_breaks.values() if each.reason), ""
            )
            message = f"mfuse could not capture any block of this {name} whole{reason}"
        if not fusion_log.fused and message and fusion_log.strict:
            raise FusionError(f"{message}; see mfuse.explain(model)")
        self.model.is_reviewed = True
        if message:
            fusion_log.warn(message)


# Where torch.compile starts at a fused module, or gives up on tracing through it, the module runs its own graphs.
_torch.dynamo.never_compile(FusedForward.__call__.__code__)
_torch.statements.offer_to(expert_loops.recognise)
