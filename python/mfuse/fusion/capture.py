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
from mfuse.fusion.graph_sets import GraphSets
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


def _copy_of(entry: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo keeps graphs by code object, and the shapes that it has seen by the code's name."""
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
        self.is_block = is_block
        self.surroundings = Surroundings({}, vocabularies, None, None, True, {}, runs_once)
        self.first_break: GraphBreak | None = None
        self.refusal: NotWorthCapturing | None = None  # once there is one, no layer gets another graph
        # Unlike config.patch, which takes 30 microseconds a call, this is cheap enough to wrap every layer.
        self._apply_settings = _torch.dynamo.settings_patcher(**_SETTINGS)
        optimize = functools.partial(_torch.dynamo.optimize, dynamic=sizes_change or None)
        name = f"mfuse_capture_{next(_serial)}"
        # The first attempt refuses graph breaks, as Dynamo reports one to a backend only if it leaves a graph behind.
        whole = functools.partial(optimize, lambda graph, _: running.capture.compile(graph), error_on_graph_break=True)
        self.graph_sets = GraphSets(lambda: whole()(_copy_of(_whole, name)))
        self._in_pieces = optimize(lambda graph, _: running.capture.compile(graph), error_on_graph_break=False)(
            _copy_of(_in_pieces, f"{name}_pieces")
        )

    def _run(self, entry: Callable[..., Any], attempt: "_Attempt") -> Any:
        module = attempt.call.module
        unsharded = _torch.fsdp.as_unsharded(module) if _torch.fsdp.MODULE_MARK in vars(module) else _NOTHING
        revert, outer, running.capture = self._apply_settings(), running.capture, attempt
        try:
            with _without_dynamos_own_warning(), unsharded:
                return entry(*attempt.call)
        finally:
            running.capture = outer
            revert()

    def whole(self, call: Call, history: History) -> Any:
        """Raises `Broken` or `NotWorthCapturing` before any of the call has run."""
        found = self.first_break
        while found is None:
            attempt = _Attempt(self, call, history, is_whole=True)
            try:
                return self._run(self.graph_sets.entry_for(history, call.arguments), attempt)
            except _torch.dynamo.Error as error:
                if attempt.is_refused and self.refusal is not None:
                    raise self.refusal.again() from None
                if not attempt.has_made_room:
                    found = _graph_break(str(error), getattr(error, "real_stack", None))
        raise Broken(found)

    def in_pieces(self, call: Call, history: History) -> Any:
        """Raises `NotWorthCapturing`, before any of the call has run, if earlier calls have shown that."""
        if self.refusal is not None and not _annotation.in_backward():
            raise self.refusal.again()
        attempt = _Attempt(self, call, history, is_whole=False)
        result = self._run(self._forgivingly, attempt)
        if attempt.has_compiled:
            with contextlib.suppress(RuntimeError):
                attempt.check(history.needs_a_graph, call.module, call.arguments)
        return result

    def _forgivingly(self, *call: Any) -> Any:
        with _torch.dynamo.config.patch(suppress_errors=True):
            return self._in_pieces(*call)


class _Attempt:
    """One call, as Dynamo's hooks see it. Dynamo wraps what they raise, so they leave the cause here."""

    is_refused = has_made_room = has_compiled = False
    _latest_break: GraphBreak | None = None

    def __init__(self, capture: Capture, call: Call, history: History, *, is_whole: bool) -> None:
        self._capture, self.call, self._history, self._is_whole = capture, call, history, is_whole

    def check(self, check: Callable[..., None], *arguments: Any) -> None:
        if _annotation.in_backward():  # a recomputation is owed the way that its first pass took
            return
        if self._capture.refusal is None:
            try:
                check(*arguments)
            except NotWorthCapturing as refusal:
                self._capture.refusal = refusal.again()
        if self._capture.refusal is not None:
            self.is_refused = True
            raise RuntimeError(str(self._capture.refusal))

    def begin_trace(self, graph: fx.Graph) -> None:
        self.check(self._history.needs_a_graph, self.call.module, self.call.arguments)
        if not _annotation.in_backward() and self._capture.graph_sets.make_room(self._history, self.call.arguments):
            self.has_made_room = True
            raise RuntimeError("this graph belongs in another set")
        # Outside the blocks, a long loop is most likely that over the layers.
        self._loops = Loops(has_limit=self._capture.is_block)
        created: list[fx.Node] = []

        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            if created:  # only now has that node been told where it comes from
                self.check(self._loops.count, created.pop())
            created.append(fx.Graph.create_node(graph, *args, **kwargs))
            return created[0]

        vars(graph)["create_node"] = create_node

    def compile(self, graph: fx.GraphModule) -> Callable[..., Any]:
        vars(graph.graph).pop("create_node", None)
        self.has_compiled, modules = True, dict(self.call.module.named_modules())
        if self._is_whole:
            self.check(self._history.check_sizes, graph.graph, self._loops, self.call.arguments)
        ended = graph.compile_subgraph_reason
        found = _graph_break(ended.reason, ended.user_stack) if ended.graph_break else None  # type: ignore[union-attr,arg-type]
        surroundings = self._capture.surroundings._replace(
            module_paths={str(id(module)): path for path, module in modules.items()},
            break_before=self._latest_break,
            break_after=found,
            is_whole_forward=self._is_whole,
            module=self.call.module,
        )
        self._latest_break = found or self._latest_break
        with _torch.fake.unset_temporarily(), hooks_put_aside():
            mark_compiled_code(graph.graph, modules.values())
            if _sharding.is_distributed():
                tensor_parallel.localize(graph)
            return rewrite(graph, surroundings)
