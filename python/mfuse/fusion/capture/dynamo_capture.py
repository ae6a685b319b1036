"""Captures a module's forward with Dynamo. Layers of one class share the result."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from mfuse import _torch
from mfuse._runtime import annotation, backend, sharding
from mfuse._runtime.context import this_thread
from mfuse._runtime.fused_lookup import CAPTURE_FILE
from mfuse.fusion.capture.assumptions import TraceAssumptions
from mfuse.fusion.capture.audit import Audit
from mfuse.fusion.capture.backward_state import BackwardState
from mfuse.fusion.capture.direct_ops import drop_replaced_nodes
from mfuse.fusion.capture.recompiles import CaptureHistory, Loops, NotWorthCapturing
from mfuse.fusion.checkpointing.layouts import Layout, laid_out
from mfuse.fusion.checkpointing.non_reentrant import NO_GRAPHS, as_in_first_pass, graphs_of_call, hooks_put_aside
from mfuse.fusion.delta_rule.recognition import DeltaRules
from mfuse.fusion.explain.report import GraphBreak
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.graph import nodes, tensor_parallel
from mfuse.fusion.graph.compiled_code import mark_compiled_code
from mfuse.fusion.patterns.context import Surroundings
from mfuse.fusion.rewrite import is_activation, rewrite
from mfuse.integrations import _bitsandbytes

_SETTINGS = {
    # A layer that indexes a cache by its number needs a graph of its own.
    "recompile_limit": 1024,
    "accumulated_recompile_limit": 4096,
    # Patterns need constant floats.
    "specialize_float": True,
    # These shortcuts would miss a parameter that is frozen, unfrozen or cast in place,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # and the `k` of each layer's `lambda x, k=k:`.
    "skip_guards_on_constant_func_defaults": False,
    # Dynamo would draw from PyTorch's generator in place of NumPy's.
    "use_numpy_random_stream": True,
    # Dynamo would cut a block at each of DDP's buckets. Blocks are small enough to overlap with them as they are.
    "optimize_ddp": False,
}
_PASSES_DIFFER = "it asks whether gradients are on, which must not decide its dropout masks"
_REENTRANT = "it has a reentrant checkpoint, and asks whether gradients are on or gives it no input that takes one"
_has_garbage = threading.Event()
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

    def in_layout(self, layout: Layout) -> "Call":
        given, count = laid_out(self.arguments, layout), len(self.args)
        return self._replace(args=tuple(given[:count]), kwargs=dict(zip(self.kwargs, given[count:], strict=True)))

    def run(self) -> Any:
        """As written."""
        if this_thread.scope is not None:
            this_thread.scope.starts += 1
        return self.function(self.module, *self.args, **self.kwargs)


class Broken(Exception):
    """The function is not one graph. None of it has run."""

    def __init__(self, found: GraphBreak) -> None:
        super().__init__(found.reason)
        self.found = found


def _attempt() -> "CaptureAttempt":
    """Dynamo calls our hooks only from inside `Capture._run`."""
    assert this_thread.capture is not None
    return this_thread.capture


def _begin_trace(trace: Any) -> None:
    _attempt().begin_trace(_torch.dynamo.output_of(trace).graph)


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


def collect_garbage() -> None:
    """A trace that fails leaves cycles that hold its callers' variables, the model among them, past any `del`."""
    if _has_garbage.is_set():
        _has_garbage.clear()
        gc.collect()


def _may_drop(node: fx.Node) -> bool:
    op, name = nodes.op(node), nodes.name_of(node)
    if op.name == "dropout":
        return bool(op.p and op.training)
    return bool(getattr(op, "dropout_p", "dropout" in name or "multi_head_attention" in name))


def _may_run(reference: weakref.ref[TraceAssumptions], _variables: object) -> bool:
    """The last guard of each graph. Dynamo never frees it, and so it must not hold the user's classes."""
    assumptions, attempt = reference(), this_thread.capture
    return assumptions is not None and attempt is not None and assumptions.hold() and attempt.graphs.take(assumptions)


def _is_selective() -> bool:
    return _attempt().is_selective


def _compile_frame(code: types.CodeType, compile_: Callable[[], Any]) -> Any:
    return _attempt().compile_frame(code, compile_)


def _compiled(entry: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Dynamo tells one backend's graphs from another's, so each entry has its own."""
    return _torch.tracing.compiled_with(
        _copy_of(entry, name), lambda graph, _: _attempt().compile(graph), _compile_frame
    )


def _as_traced(states: Sequence[BackwardState], entry: Callable[..., Any], call: Call) -> Any:
    with contextlib.ExitStack() as stack:
        for state in states:
            stack.enter_context(state.as_traced())
        return entry(*call)


class _LookAgain(Exception):
    """The graph that this call needs may exist now: another thread has been compiling, or the module has changed."""


class Capture:
    def __init__(
        self, vocab_sizes: frozenset[int] | None, *, is_block: bool, runs_once: bool, sizes_change: bool
    ) -> None:
        self.is_block, self.sizes_change = is_block, sizes_change
        self.surroundings = Surroundings({}, vocab_sizes, None, None, True, {}, runs_once)
        self.first_break: GraphBreak | None = None
        self.refusal: NotWorthCapturing | None = None  # once there is one, no layer gets another graph
        self.assumptions: list[TraceAssumptions] = []  # of each graph
        self.delta_rules = DeltaRules()
        self.is_tried_with_gradients = False
        self.breaks_at_functions = False  # so that its pieces are the same with and without gradients
        self.split_obstacle: str | None = None  # why its loop over a split's pieces is not one attention
        name = f"mfuse_capture_{next(_serial)}"
        self._whole, self._in_pieces = _compiled(_whole, name), _compiled(_in_pieces, f"{name}_pieces")

    def _run(self, entry: Callable[..., Any], attempt: "CaptureAttempt") -> Any:
        module = attempt.call.module
        unsharded = _torch.fsdp.as_unsharded(module) if _torch.fsdp.MODULE_MARK in vars(module) else _NOTHING
        outer, this_thread.capture = this_thread.capture, attempt
        try:
            with unsharded:
                stale = [each for graph in attempt.graphs.owed for each in graph.backward_states if each.is_stale()]
                return _as_traced(stale, entry, attempt.call) if stale else entry(*attempt.call)
        finally:
            this_thread.capture = outer

    def whole(self, call: Call, history: CaptureHistory, *, is_trial: bool = False) -> Any:
        """Raises `Broken` or `NotWorthCapturing` before any of the call has run. A trial runs nothing."""
        while True:
            attempt = CaptureAttempt(self, call, history, is_whole=True, is_trial=is_trial)
            try:
                return self._run(self._whole, attempt)
            except _LookAgain:
                continue
            except _torch.dynamo.Error as error:
                _has_garbage.set()
                found = _graph_break(str(error), getattr(error, "real_stack", None))
            if attempt.has_passed_trial:
                return None
            if attempt.ends_in_a_split and not attempt.is_refused:
                self.split_obstacle = found.reason
                continue
            if not attempt.needs_a_trial:
                break
            self.is_tried_with_gradients = True
            with torch.enable_grad():
                self.whole(call, history, is_trial=True)
        attempt.keep_pieces_alike()
        if attempt.is_refused and self.refusal is not None:
            raise self.refusal.again()
        if self.split_obstacle is not None:
            reason = f"{found.reason.rstrip('.')}. Its loop over pieces is not one attention: {self.split_obstacle}"
            found = dataclasses.replace(found, reason=reason)
        raise Broken(found)

    def in_pieces(self, call: Call, history: CaptureHistory) -> Any:
        """Raises `NotWorthCapturing`, before any of the call has run, if earlier calls have shown that."""
        if self.refusal is not None and not annotation.in_backward():
            raise self.refusal.again()
        attempt = CaptureAttempt(self, call, history, is_whole=False)
        result = self._run(self._in_pieces, attempt)
        if attempt.has_compiled:
            _has_garbage.set()
            if not attempt.has_waited:
                with contextlib.suppress(RuntimeError):
                    attempt.check(history.needs_a_graph, call.module, call.arguments)
        return result


class CaptureAttempt:
    """One call, as Dynamo's hooks see it. Dynamo wraps what they raise, so they leave the cause here."""

    is_refused = has_compiled = has_waited = needs_a_trial = has_passed_trial = ends_in_a_split = False
    _latest_break: GraphBreak | None = None
    _audit: Audit | None = None

    def __init__(
        self, capture: Capture, call: Call, history: CaptureHistory, *, is_whole: bool, is_trial: bool = False
    ) -> None:
        self._capture, self.call, self._history = capture, call, history
        self._is_whole, self._is_trial = is_whole, is_trial
        self._known = len(capture.assumptions)
        self.graphs = NO_GRAPHS if is_trial else graphs_of_call(history, call.arguments)
        if self.graphs.layout is not None:
            self.call = call.in_layout(self.graphs.layout)
        # Dynamo hides dispatch modes while it compiles.
        self.is_selective = as_in_first_pass(("selective", id(call.module)), backend.is_selectively_checkpointed())

    def compile_frame(self, code: types.CodeType, compile_: Callable[[], Any]) -> Any:
        """Dynamo's settings belong to the whole process, so ours are in force only while we hold its lock."""
        is_free = _torch.tracing.lock.acquire(blocking=False)
        if not is_free:
            _torch.tracing.lock.acquire()
        with contextlib.ExitStack() as stack:
            stack.callback(_torch.tracing.lock.release)
            stack.enter_context(_torch.tracing.other_threads_draws_kept())
            self.has_waited |= not is_free or self._known != len(self._capture.assumptions)
            if self._is_whole and (self.has_waited or _bitsandbytes.cast_biases(self.call.module)):
                raise _LookAgain
            settings = _SETTINGS | {"suppress_errors": not self._is_whole}
            if self._capture.sizes_change:
                settings["assume_static_by_default"] = False
            stack.callback(_torch.dynamo.settings_patcher(**settings)())
            # Dynamo reports a graph break to a backend only if it leaves a graph behind, so the first attempt refuses.
            stack.enter_context(_torch.tracing.refusing_breaks(self._is_whole))
            stack.enter_context(_without_dynamos_own_warning())
            audit = self._audit = Audit(
                self.call.module,
                self._capture.delta_rules,
                self._capture.assumptions,
                breaks_at_functions=self._capture.breaks_at_functions and not self._is_whole,
                takes_pieces=self._is_whole and self._capture.split_obstacle is None,
            )
            stack.callback(self._end_pieces, audit)
            with _torch.tracing.observed(code, audit):
                frame = compile_()
            if not self._is_whole:
                self.keep_pieces_alike()
            audit.assumptions.seal()
            guard = functools.partial(_may_run, weakref.ref(audit.assumptions))
            if _torch.tracing.add_guard(frame, guard, "mfuse's assumptions hold"):
                self._capture.assumptions.append(audit.assumptions)
                self._known += 1
                self.graphs.add(audit.assumptions)
            return frame

    def _end_pieces(self, audit: Audit) -> None:
        self.ends_in_a_split = audit.pieces.is_open
        audit.pieces.close()

    def _refuse_as_passes_differ(self) -> None:
        """One seed gives our kernels other masks than PyTorch's, so both passes must put the same ops in kernels."""
        raise NotWorthCapturing(_PASSES_DIFFER)

    def keep_pieces_alike(self) -> None:
        """With and without gradients. There may be dropout in a piece that has not been traced yet."""
        if self._audit is None:
            return
        self._capture.breaks_at_functions |= self._is_whole and self._audit.is_in_function
        if self._audit.asks_about_gradients and self.call.module.training:
            with contextlib.suppress(RuntimeError):
                self.check(self._refuse_as_passes_differ)

    def check(self, check: Callable[..., None], *arguments: Any) -> None:
        if annotation.in_backward():  # a recomputation is owed the way that its first pass took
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
        if not self._is_trial:
            self.check(self._history.needs_a_graph, self.call.module, self.call.arguments)
        # Outside the blocks, a long loop is most likely that over the layers.
        self._loops = Loops(has_limit=self._capture.is_block)
        created: list[fx.Node] = []

        def create_node(*args: Any, **kwargs: Any) -> fx.Node:
            if created:  # only now has that node been told where it comes from
                self.check(self._loops.count, created.pop())
            created.append(fx.Graph.create_node(graph, *args, **kwargs))
            return created[0]

        vars(graph)["create_node"] = create_node

    def _check_passes(self, graph: fx.Graph) -> None:
        assert self._audit is not None
        if self._is_trial:
            self.has_passed_trial = True
            raise RuntimeError("the trial is over")
        if not any(_may_drop(node) for node in graph.nodes if node.op.startswith("call_")):
            return
        if self._audit.asks_about_gradients:
            self.check(self._refuse_as_passes_differ)
        # Dynamo looks at an autograd function's backward pass only with gradients, and may break the graph there.
        self._capture.is_tried_with_gradients |= torch.is_grad_enabled()
        if self._audit.has_function and not self._capture.is_tried_with_gradients:
            self.needs_a_trial = True
            raise RuntimeError("it has to be traced with gradients first")

    def _check_reentrant_checkpoints(self, graph: fx.Graph) -> None:
        """The graph runs them as non-reentrant ones, which is the same except in these two cases."""
        for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
            if node.kwargs.get("use_reentrant") is False:
                continue
            asks = self._audit is not None and self._audit.asks_about_gradients
            if asks or (
                torch.is_grad_enabled() and not any(map(is_activation, map(nodes.value, node.all_input_nodes)))
            ):
                raise NotWorthCapturing(_REENTRANT)

    def _assume_selective(self) -> bool:
        """Whether the call is under selective checkpointing. The graph then serves only calls with the same answer."""
        assert self._audit is not None
        self._audit.assumptions.add_call(_is_selective, self.is_selective)
        return self.is_selective

    def compile(self, graph: fx.GraphModule) -> Callable[..., Any]:
        vars(graph.graph).pop("create_node", None)
        if self._audit is not None and self._audit.pieces.is_open:
            raise RuntimeError("its pieces are not joined")
        drop_replaced_nodes(graph)
        if self._is_whole:
            self._check_passes(graph.graph)
        self.check(self._check_reentrant_checkpoints, graph.graph)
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
            is_selective=self._assume_selective,
        )
        self._latest_break = found or self._latest_break
        with _torch.fake.unset_temporarily(), hooks_put_aside():
            mark_compiled_code(graph.graph, modules.values())
            if sharding.is_distributed():
                tensor_parallel.localize(graph)
            return rewrite(graph, surroundings)
