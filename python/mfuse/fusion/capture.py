"""Captures a module's forward with Dynamo. Layers of one class share the result."""

import contextlib
import functools
import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from typing import Any, NamedTuple

from torch import fx, nn

from mfuse import _sharding, _torch
from mfuse._fused import CAPTURE_FILE
from mfuse.fusion import tensor_parallel
from mfuse.fusion.checkpoint_passes import hooks_put_aside
from mfuse.fusion.graph.compiled_code import mark_compiled_code
from mfuse.fusion.ledger import running
from mfuse.fusion.patterns.context import Surroundings
from mfuse.fusion.recaptures import History, Loops, NotWorthCapturing
from mfuse.fusion.report import GraphBreak
from mfuse.fusion.rewrite import rewrite
from mfuse.fusion.sources import source_line
from mfuse.ops import _annotation

_SETTINGS = {
    # A layer that indexes a cache by its number needs a graph of its own.
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 4096,
    # Patterns need constant floats.
    "specialize_float": True,
    # These shortcuts would miss a parameter that is frozen, thawed or cast in place.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # Dynamo would cut a block at each of DDP's buckets. Blocks are small enough to overlap with them as they are.
    "optimize_ddp": False,
    "suppress_errors": False,
}
_NOTHING = contextlib.nullcontext()
_serial = itertools.count()


class Call(NamedTuple):
    function: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    def run(self) -> Any:
        """As written."""
        if running.scope is not None:
            running.scope.starts += 1
        return self.function(self.module, *self.args, **self.kwargs)


class Broken(Exception):
    """The function is not one graph. None of it has run."""

    def __init__(self, found: GraphBreak) -> None:
        super().__init__(found.reason)
        self.found = found


def _begin_trace(trace: Any) -> None:
    running.capture.begin_trace(_torch.dynamo.output_of(trace).graph)


def _whole(function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _torch.dynamo.comptime(_begin_trace)
    return function(module, *args, **kwargs)


def _in_pieces(function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(module, *args, **kwargs)


def _fresh(entry: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs and seen shapes by code object, so each capture gets its own."""
    name = f"mfuse_capture_{next(_serial)}"
    return types.FunctionType(entry.__code__.replace(co_name=name, co_filename=CAPTURE_FILE), dict(globals()), name)


def _graph_break(reason: str, stack: Sequence[FrameSummary] | None) -> GraphBreak:
    source = source_line((frame.filename, frame.lineno) for frame in stack or ())
    headline, *lines = [line.strip() for line in reason.strip().split("\n")]
    explanations = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    explanations = explanations or lines[: headline.endswith(":")]
    return GraphBreak("", source, ". ".join([headline.rstrip(".:"), *explanations[:1]]), None)


def _without_dynamos_own_warning() -> contextlib.AbstractContextManager[Any]:
    """Dynamo provokes a warning and hides it, in a way that fails where warnings are errors."""
    if not any(action == "error" and issubclass(UserWarning, category) for action, _, category, *_ in warnings.filters):
        return _NOTHING
    stack = contextlib.ExitStack()
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
    return stack


class Capture:
    def __init__(
        self, vocabularies: frozenset[int] | None, *, is_block: bool, runs_once: bool, sizes_change: bool
    ) -> None:
        self._vocabularies, self._is_block, self._runs_once = vocabularies, is_block, runs_once
        # Unlike config.patch, which takes 30 microseconds a call, this is cheap enough to wrap every layer.
        self._apply_settings = _torch.dynamo.settings_patcher(**_SETTINGS)
        self.first_break: GraphBreak | None = None
        self._refusal: NotWorthCapturing | None = None  # once there is one, no layer gets another graph
        self._verdicts: dict[tuple[str, ...], bool] = {}
        # Of the call that is running:
        self._current: tuple[Call, History] | None = None
        self._latest_break: GraphBreak | None = None
        self._loops = Loops(has_limit=False)
        self._has_refused = self._has_compiled = False
        # The first attempt refuses graph breaks, as Dynamo reports one to a backend only if it leaves a graph behind.
        optimize = functools.partial(_torch.dynamo.optimize, dynamic=sizes_change or None)
        self._whole = optimize(lambda graph, _: self._compile(graph, True), error_on_graph_break=True)(_fresh(_whole))
        self._in_pieces = optimize(lambda graph, _: self._compile(graph, False))(_fresh(_in_pieces))

    def _check(self, check: Callable[..., None], *arguments: Any) -> None:
        """Dynamo wraps what is raised while it traces. A recomputation is owed the way that its first pass took."""
        if _annotation.in_backward():
            return
        try:
            if self._refusal is not None:
                raise self._refusal
            check(*arguments)
        except NotWorthCapturing as refusal:
            self._refusal, self._has_refused = refusal, True
            raise RuntimeError(str(refusal)) from None

    def begin_trace(self, graph: fx.Graph) -> None:
        assert self._current is not None
        call, history = self._current
        self._check(history.needs_a_graph, call.module, call.arguments)
        # Outside the blocks, a long loop is most likely that over the layers.
        self._loops = Loops(has_limit=self._is_block)
        created: list[fx.Node] = []

        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            if created:  # only now has that node been told where it comes from
                self._check(self._loops.count, created.pop())
            created.append(fx.Graph.create_node(graph, *args, **kwargs))
            return created[0]

        vars(graph)["create_node"] = create_node

    def _compile(self, graph: fx.GraphModule, is_whole: bool) -> Callable[..., Any]:
        vars(graph.graph).pop("create_node", None)
        self._has_compiled, modules = True, {}
        if self._current is not None:
            call, history = self._current
            modules = dict(call.module.named_modules())
            if is_whole:
                self._check(history.check_sizes, graph.graph, self._loops, call.arguments)
        ended = graph.compile_subgraph_reason
        found = _graph_break(ended.reason, ended.user_stack) if ended.graph_break else None  # type: ignore[union-attr,arg-type]
        paths = {str(id(module)): path for path, module in modules.items()}
        surroundings = Surroundings(
            paths,
            self._vocabularies,
            self._latest_break,
            found,
            is_whole,
            self._verdicts,
            self._runs_once,
            modules.get(""),
        )
        self._latest_break = found or self._latest_break
        with _torch.fake.unset_temporarily(), hooks_put_aside():
            mark_compiled_code(graph.graph, modules.values())
            if _sharding.is_distributed():
                tensor_parallel.localize(graph)
            return rewrite(graph, surroundings)

    def _run(self, entry: Callable[..., Any], call: Call, history: History) -> Any:
        unsharded = _torch.fsdp.as_unsharded(call.module) if _torch.fsdp.MODULE_MARK in vars(call.module) else _NOTHING
        revert, outer = self._apply_settings(), (running.capture, self._current)
        running.capture, self._current, self._latest_break = self, (call, history), None
        self._has_refused = self._has_compiled = False
        try:
            with _without_dynamos_own_warning(), unsharded:
                return entry(*call)
        finally:
            running.capture, self._current = outer
            revert()

    def whole(self, call: Call, history: History) -> Any:
        """Raises `Broken` or `NotWorthCapturing` before any of the call has run."""
        if self.first_break is not None:
            raise Broken(self.first_break)
        try:
            return self._run(self._whole, call, history)
        except _torch.dynamo.Error as error:
            if self._has_refused and self._refusal is not None:
                raise self._refusal.with_traceback(None) from None
            found = _graph_break(str(error), getattr(error, "real_stack", None))
        raise Broken(found)

    def in_pieces(self, call: Call, history: History) -> Any:
        """Raises `NotWorthCapturing`, before any of the call has run, if earlier calls have shown that."""
        if self._refusal is not None and not _annotation.in_backward():
            raise self._refusal.with_traceback(None)
        result = self._run(self._forgivingly, call, history)
        if self._has_compiled:
            with contextlib.suppress(RuntimeError):
                self._check(history.needs_a_graph, call.module, call.arguments)
        return result

    def _forgivingly(self, *call: Any) -> Any:
        with _torch.dynamo.config.patch(suppress_errors=True):
            return self._in_pieces(*call)
