"""Decides, at each call of a captured module, how much of it can be captured.

The module                                        Its own code        Its children
is one graph                                      is captured whole   are part of that graph
has a graph break                                 runs in pieces      are part of the pieces, or fused one by one
has a submodule with a hook                       is watched          are fused one by one
has a long loop, or keeps needing new graphs      runs as written     are fused one by one
generates, or is called under a dispatch mode     runs as written     run as written
is given an empty batch                           runs as written     run as written

Whether gradients are on decides none of this, so one seed gives a pass without them the masks of a pass with them.
"""

import contextlib
import types
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation, sharding
from mfuse.fusion.calls import watcher
from mfuse.fusion.capture import generation, kv_cache, observers
from mfuse.fusion.capture.dynamo_capture import Broken, Call, Capture
from mfuse.fusion.capture.recompiles import CaptureHistory, NotWorthCapturing
from mfuse.fusion.checkpointing.non_reentrant import as_in_first_pass
from mfuse.fusion.explain.report import GraphBreak
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.graph.nodes import frames_in
from mfuse.fusion.install.plan import Role
from mfuse.fusion.logits.lazy import LazyTensor

if TYPE_CHECKING:
    from mfuse.fusion.forward import FusedForward

Cache = tuple[Any, kv_cache.StandIn] | None  # an empty cache, and what the graph gets in its place
Follow = Callable[[Hashable, bool], bool]
_DATA = (Tensor, int, float, str, tuple, list, dict, types.NoneType)
_NOTHING = contextlib.nullcontext()
_NO_DYNAMO = GraphBreak("", "TORCH_COMPILE_DISABLE", "Dynamo, which reads the blocks, is turned off", None)
_UNDER_A_MODE = GraphBreak("", "TorchDispatchMode", "a call under a dispatch mode runs in plain PyTorch", ())


def _start_of(function: object) -> str:
    code = getattr(function, "__code__", None)
    return source_line([(code.co_filename, code.co_firstlineno)]) if code else ""


class CapturedForwards:
    """One for each set of objects that a module is given, so that a cache that cannot be captured spoils no other."""

    def __init__(self, fused: "FusedForward") -> None:
        self._fused = fused
        self._by_objects: dict[Hashable, CapturedForward] = {}
        self._decoding = generation.Decoding()
        self.changing_sizes = frozenset[int]()  # known from the module of which this is a part

    def __call__(self, call: Call) -> Any:
        objects = [item for item in call.arguments if not isinstance(item, _DATA)]
        key: Hashable = None
        stand_in = None
        if objects:
            if generation.is_under_way():
                return self._generating(call)
            if len(objects) == 1 and self._fused.role is Role.BLOCK:
                stand_in = kv_cache.stand_in_for(objects[0])
            key = stand_in is None, *[type(item).__qualname__ for item in objects]
            if stand_in is None and self._decoding.has(call, objects, key):
                return self._generating(call)
        if (captured := self._by_objects.get(key)) is None:
            captured = self._by_objects[key] = CapturedForward(self._fused, key, self.changing_sizes)
        return captured(call, None if stand_in is None else (objects[0], stand_in))

    def _generating(self, call: Call) -> Any:
        """Each layer and each length would need a graph of its own, for a handful of tokens."""
        self._fused.scope.note_break(generation.NOT_FUSED)
        return call.run()


class CapturedForward:
    def __init__(self, fused: "FusedForward", objects: Hashable, changing_sizes: frozenset[int]) -> None:
        self._fused, self._model, self._scope = fused, fused.model, fused.scope
        # Layers that hold other modules need other graphs anyway, and one may be worth capturing where another is not.
        self._structure = hash((objects, *map(type, fused.module.modules())))
        self._history = CaptureHistory(changing_sizes)
        self._is_broken = self._has_loop = False
        self._given_up: GraphBreak | None = None
        self._changing_sizes = frozenset[int]()  # for the children

    def __call__(self, call: Call, cache: Cache) -> Any:
        first_pass = self._model.first_passes.of_call(self._fused.path, call.arguments)
        if first_pass is None:
            return self._as_far_as_observers_allow(call, cache, as_in_first_pass)
        with first_pass.comparing_draws(self._fused.path):
            return self._as_far_as_observers_allow(call, cache, first_pass.follow)

    def _open(self, opens: bool) -> None:
        for child in self._fused.open(opens):
            if self._is_broken or self._given_up:
                child.scope.whole = self._scope
            if child.role.captured:
                child.captured.changing_sizes = self._changing_sizes

    def _as_far_as_observers_allow(self, call: Call, cache: Cache, follow: Follow) -> Any:
        """Hooks and modes may come or go between the passes of a checkpoint. With `follow`, both compute the same."""
        module = call.module
        hook, with_idle_hooks = observers.hooks_inside(module, self._fused.role.in_block)
        has_hook = follow(("hook", id(module)), hook is not None)
        is_given_up = self._given_up is not None and follow(("given up", id(module)), True)
        self._open(has_hook or is_given_up or self._is_broken)
        if is_given_up:
            return self._as_written(call)
        if has_hook:  # it must see real tensors
            self._scope.note_capture(False)
            if hook is not None:
                reason = "a submodule has a hook, so only the parts are captured"
                self._scope.note_break(GraphBreak("", _start_of(hook), reason, None))
            return watcher.watch(call, self._fused.vocab_sizes)
        # Dynamo does not trace under most dispatch modes, and would never look at this code again.
        has_mode = _torch.modes.has_dispatch_mode()
        if follow(("dispatch mode", id(module)), has_mode):
            self._scope.note_break(_UNDER_A_MODE)
            return call.run()
        try:
            if not (has_mode or with_idle_hooks or hook):
                return self._captured(call, cache, follow)
            latecomers = observers.hooks_hidden(module, self._fused.role.in_block) if hook else _NOTHING
            with latecomers, observers.idle_hooks_hidden(with_idle_hooks), observers.modes_hidden(has_mode):
                return self._captured(call, cache, follow)
        except NotWorthCapturing as refusal:
            source = source_line(frames_in(refusal.frames)) or _start_of(call.function)
            self._given_up = GraphBreak("", source, f"{refusal}, so only the parts are captured", None)
            self._changing_sizes, self._has_loop = refusal.sizes, bool(refusal.frames)
        follow(("given up", id(module)), True)
        self._open(True)
        return self._as_written(call)

    def _as_written(self, call: Call) -> Any:
        assert self._given_up is not None
        self._scope.note_capture(False)
        self._scope.note_break(self._given_up)
        return watcher.watch(call, self._fused.vocab_sizes, swaps=not self._has_loop)

    def _captured(self, call: Call, cache: Cache, follow: Follow) -> Any:
        if _torch.dynamo.config.disable:  # it would never look at this code again
            self._scope.note_capture(False)
            self._scope.note_break(_NO_DYNAMO)
            return call.run()
        given = call.arguments
        if given and type(given[0]) is Tensor and not given[0].numel():  # some of SDPA's kernels crash on it
            return call.run()
        if any(isinstance(item, LazyTensor) for item in given):
            if next(call.module.parameters(), None) is None:  # probably the loss
                return watcher.watch(call, self._fused.vocab_sizes)
            args, kwargs = LazyTensor.replace_all((call.args, call.kwargs))
            call = call._replace(args=args, kwargs=kwargs)
        if sharding.is_distributed() and any(map(sharding.is_sharded_logits, given)):
            return call.run()  # the loss, which has to meet them as written
        if not annotation.in_backward():
            self._history.called(given)
        if cache is not None and type(call.module) not in self._model.cache_readers:
            real, stand_in = cache
            args = tuple([stand_in if item is real else item for item in call.args])
            kwargs = {name: stand_in if item is real else item for name, item in call.kwargs.items()}
            try:
                return kv_cache.fill(real, stand_in, self._run_graphs(call._replace(args=args, kwargs=kwargs), follow))
            except kv_cache.RealCacheNeeded:
                self._model.cache_readers.add(type(call.module))
        return self._run_graphs(call, follow)

    def _run_graphs(self, call: Call, follow: Follow) -> Any:
        role, sizes_change = self._fused.role, bool(self._history.changing_sizes)
        key = call.function, role, self._structure, sizes_change
        if (capture := self._model.captures.get(key)) is None:
            capture = Capture(
                self._fused.vocab_sizes,
                is_block=role.in_block,
                runs_once=self._fused.runs_once,
                sizes_change=sizes_change,
            )
            capture = self._model.captures.setdefault(key, capture)  # another thread may have been quicker
        try:
            result = self._whole_or_in_pieces(capture, call, follow)
        except NotWorthCapturing:
            capture.delta_rules.report(self._scope, call.kwargs)
            raise
        capture.delta_rules.report(self._scope, call.kwargs)
        return result

    def _whole_or_in_pieces(self, capture: Capture, call: Call, follow: Follow) -> Any:
        self._scope.note_capture(True)
        found = capture.first_break
        try:
            if found is None or not follow(("broken", id(call.module)), True):
                return capture.whole(call, self._history)
        except Broken as broken:
            found = broken.found
            follow(("broken", id(call.module)), True)
        self._scope.note_capture(False)
        was_broken, self._is_broken = self._is_broken, True
        self._open(True)
        self._scope.starts += 1
        try:
            result = capture.in_pieces(call, self._history)
        except Exception:  # an error in the model's own code is no graph break
            self._is_broken = was_broken
            raise
        capture.first_break = found
        self._scope.note_break(found)
        return result
