"""Captures a module's forward with Dynamo. Layers of one class share the result."""

import contextlib
import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from typing import Any

from torch import fx, nn

from mfuse import _sharding, _torch
from mfuse._fused import CAPTURE_FILE
from mfuse.fusion import tensor_parallel
from mfuse.fusion.checkpoint_passes import hooks_put_aside
from mfuse.fusion.ledger import Scope
from mfuse.fusion.patterns.context import Surroundings
from mfuse.fusion.report import GraphBreak
from mfuse.fusion.rewrite import rewrite
from mfuse.fusion.sources import source_line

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
}
_NOTHING = contextlib.nullcontext()
_serial = itertools.count()


def _call(function: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(module, *args, **kwargs)


def _fresh_entry() -> Callable[..., Any]:
    """Dynamo keeps graphs and seen shapes by code object, so each capture gets its own."""
    name = f"mfuse_capture_{next(_serial)}"
    return types.FunctionType(_call.__code__.replace(co_name=name, co_filename=CAPTURE_FILE), dict(globals()), name)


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
    def __init__(self, vocabularies: frozenset[int] | None) -> None:
        self._vocabularies = vocabularies
        # Unlike config.patch, which takes 30 microseconds a call, this is cheap enough to wrap every layer.
        self._apply_settings = _torch.dynamo.settings_patcher(**_SETTINGS)
        self._module: nn.Module | None = None
        self._latest_break: GraphBreak | None = None
        self._first_break: GraphBreak | None = None
        # The first attempt refuses graph breaks, as Dynamo reports one to a backend only if it leaves a graph behind.
        self._whole = _torch.dynamo.optimize(lambda graph, _: self._compile(graph, True), error_on_graph_break=True)(
            _fresh_entry()
        )
        self._in_pieces = _torch.dynamo.optimize(lambda graph, _: self._compile(graph, False))(_fresh_entry())

    def _compile(self, graph: fx.GraphModule, is_whole: bool) -> Callable[..., Any]:
        modules = self._module.named_modules() if self._module is not None else ()
        ended = graph.compile_subgraph_reason
        found = _graph_break(ended.reason, ended.user_stack) if ended.graph_break else None  # type: ignore[union-attr,arg-type]
        paths = {str(id(module)): path for path, module in modules}
        surroundings = Surroundings(paths, self._vocabularies, self._latest_break, found, is_whole, self._module)
        self._latest_break = found or self._latest_break
        with _torch.fake.unset_temporarily(), hooks_put_aside():
            if _sharding.is_distributed():
                tensor_parallel.localize(graph)
            return rewrite(graph, surroundings)

    def run(self, scope: Scope, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _sharding.is_distributed() and any(map(_sharding.is_sharded_logits, (*args, *kwargs.values()))):
            return function(module, *args, **kwargs)  # the loss, which has to meet them as written
        unsharded = _torch.fsdp.as_unsharded(module) if _torch.fsdp.MODULE_MARK in vars(module) else _NOTHING
        revert = self._apply_settings()
        self._module, self._latest_break = module, None
        try:
            with _without_dynamos_own_warning(), unsharded:
                return self._run(scope, (function, module, args, kwargs))
        finally:
            self._module = None
            revert()

    def _run(self, scope: Scope, call: tuple[Any, ...]) -> Any:
        found = self._first_break
        if found is None:
            try:
                return self._whole(*call)
            except _torch.dynamo.Error as error:  # raised while tracing, so nothing has run yet
                found = _graph_break(str(error), getattr(error, "real_stack", None))
        with _torch.dynamo.config.patch(suppress_errors=True):
            result = self._in_pieces(*call)
        self._first_break = found  # only now: an error in the model's own code is no graph break
        scope.note_break(found)
        return result
