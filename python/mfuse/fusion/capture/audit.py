"""Follows a trace, and finds where its graph would not do what the code does.

The code                                             What happens
reads a class, the environment or a process group    becomes an assumption of the graph
calls a module that is not its own                   its hooks are guarded
calls a memoised function                            a constant result becomes an assumption; any other breaks the graph
draws from one of Python's generators                breaks the graph
has an op whose error it would catch                 breaks the graph
calls an autograd function                           is noted: only with gradients is its backward pass traced
reads code or a literal in such a backward pass      is noted, and compared when that pass comes (backward_state.py)
reads other state there, or a literal that changes   breaks the graph
puts one of its own objects on that function's ctx   breaks the graph
asks or sets whether gradients are on in that pass   breaks the graph: it was traced for a first derivative
calls another autograd function in that pass         the same
changes such a function's inputs, or takes None      breaks the graph
gives such a function one tensor twice               breaks the graph: torch 2.11 would keep one of its gradients
puts a hook on a tensor                              breaks the graph: a traced hook sees the forward pass's state
asks whether it is being compiled                    is told no, as without mfuse, unless it is a library's
calls one of mfuse.ops                               becomes one node (direct_ops.py)
calls bitsandbytes' 4-bit GEMM                       becomes one node (quantized_calls.py)
calls what may be the gated delta rule               becomes one node, if it is proved to be (delta_rule/)
calls a library's causal convolution                 becomes one node (patterns/delta_net/library_conv.py)
calls attention for each piece of a split by values  becomes one node, if the block is then one graph (pieces/)
chooses a library's kernel unless it is exported     is told that it is not, as without mfuse
asks whether gradients are on                        is noted: its passes may then have different graphs
"""

import functools
import os
import random
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse._torch.traced_contexts import noting_context
from mfuse._torch.tracing import UNKNOWN, Frame, Load, TracedCall, Untraceable
from mfuse.fusion.capture import backward_state, direct_ops, exception_handlers, quantized_calls
from mfuse.fusion.capture.assumptions import TraceAssumptions, is_literal
from mfuse.fusion.delta_rule.recognition import DeltaRules
from mfuse.fusion.explain.source_lines import is_installed
from mfuse.fusion.graph import function_bodies
from mfuse.fusion.graph.live_backward import LIVE, LiveBackward
from mfuse.fusion.patterns.library_attention import take_flash_attn_call
from mfuse.fusion.pieces.recognition import Pieces
from mfuse.integrations import _hub_kernels, _traceable

_TRACEABLE_PACKAGES = ("torch", "mfuse", *_traceable.PACKAGES)
_CATCH_NO_OP = ("torch", "mfuse", *_traceable.CATCH_NO_OP)
_MEMOISED = type(functools.cache(print))
_ABOUT_GRADIENTS = ("requires_grad", "grad_fn", "is_leaf", "is_grad_enabled", "is_inference_mode_enabled")
_LOST_IN_TRACING = ("mark_dirty", "set_materialize_grads")
_GRAD_MODES = (torch.is_grad_enabled, torch.set_grad_enabled, torch.no_grad, torch.enable_grad, torch.inference_mode)
_IN_A_GRAD_MODE = torch.no_grad()(print).__code__
_STATE_IN_BACKWARD = "an autograd function's backward reads {}, which may change after the forward pass"
_OBJECT_ON_CONTEXT = "an autograd function keeps an object on ctx that is neither a tensor nor a constant"
_GRAD_MODE_IN_BACKWARD = "an autograd function's backward asks or sets whether gradients are on"


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", None)).partition(".")[0]


def _self_of(function: Any) -> Any:
    return function.__self__ if type(function) in (types.MethodType, types.BuiltinMethodType) else UNKNOWN


def _is_a_generator(value: Any) -> bool:
    return value is random.Random or issubclass(type(value), random.Random)


class Audit:
    def __init__(
        self,
        module: nn.Module,
        delta_rules: DeltaRules,
        earlier: Sequence[TraceAssumptions],
        *,
        breaks_at_functions: bool,
        takes_pieces: bool,
    ) -> None:
        self._earlier = earlier  # those of the graphs that this code already has
        # Their paths. `observers.py` looks for their hooks.
        self._descendants = {id(each): path for path, each in module.named_modules()}
        self._delta_rules = delta_rules
        self._breaks_at_functions = breaks_at_functions
        self._takes_pieces, self.pieces = takes_pieces, Pieces()
        self.starts()

    def starts(self) -> None:
        self.assumptions = TraceAssumptions()
        self.pieces.close()
        self.asks_about_gradients = self.has_function = self.is_in_function = False
        self._backward: backward_state.BackwardState | None = None  # while that function's backward pass is traced
        self._forward_codes: set[types.CodeType] = set()
        self._forward_names: set[str] = set()
        self._variables: set[str] = set()  # of the environment
        self._generators_catch = False

    def has_run(self, code: types.CodeType, package: str, top: Sequence[Any]) -> None:
        if self._backward is not None:
            self._backward.add_code(code)
        elif code not in self._forward_codes:
            self._forward_codes.add(code)
            self._forward_names.update(code.co_names, code.co_freevars, [code.co_name])
        if self.assumptions.add_code(code):
            self._generators_catch |= package not in _TRACEABLE_PACKAGES and exception_handlers.catches_at_yield(code)
        if not top or top[-1] is UNKNOWN:
            return
        self.assumptions.add_object(top[-1])
        strings = [each for each in top if type(each) is str]
        self.assumptions.add_names(*strings)
        if strings and any(each is os.environ or each is os.getenv for each in top):
            self._add_variables(strings)

    def has_read(self, code: types.CodeType, package: str, owner: Any, name: str, value: Any) -> None:
        if self.is_in_function and name in _LOST_IN_TRACING and package != "mfuse":
            raise Untraceable(f"an autograd function calls {name}, which its graph would not follow")
        if package in _TRACEABLE_PACKAGES:
            return
        self.asks_about_gradients |= name in _ABOUT_GRADIENTS
        if self._backward is not None and not self._backward.add_attribute(owner, name):
            raise Untraceable(_STATE_IN_BACKWARD.format(name))

    def has_loaded(self, code: types.CodeType, package: str, load: Load) -> None:
        if self._backward is not None and package not in _TRACEABLE_PACKAGES and not self._backward.covers(load):
            raise Untraceable(_STATE_IN_BACKWARD.format(load.name))

    def has_read_global(self, space: dict[str, Any], name: str) -> None:
        if self._backward is not None:
            self._backward.add_global(space, name)
        # Hugging Face's `kernels` makes a module of a function, and a layer's forward holds that too.
        if issubclass(type(space.get(name)), nn.Module):
            self.assumptions.add_global(space, name)

    def _add_variables(self, names: Sequence[Any]) -> None:
        for variable in {name for name in names if type(name) is str} - self._variables:
            self._variables.add(variable)
            self.assumptions.add_call(functools.partial(os.environ.get, variable), os.environ.get(variable))

    def _trace_function(self, function: Any, call: TracedCall) -> None:
        if self._breaks_at_functions:
            raise Untraceable("it calls an autograd function that Dynamo cannot trace")
        outer = self.is_in_function
        self.has_function = self.is_in_function = True
        if _IN_A_GRAD_MODE in function_bodies.backward_codes(function):
            raise Untraceable(_GRAD_MODE_IN_BACKWARD)
        # One that follows a schedule would need a graph for each step. A recomputation must go its first pass's way.
        states = (state for each in self._earlier for state in each.backward_states)
        if not annotation.in_backward() and any(state.has_a_new_literal() for state in states):
            raise Untraceable(_STATE_IN_BACKWARD.format("a value that has changed before"))
        state = backward_state.BackwardState(_TRACEABLE_PACKAGES, self._forward_names)

        def before_backward() -> None:
            self._backward = state
            state.add_attribute(function, "backward")

        with noting_context(call, before_backward) as contexts:
            traced = function_bodies.trace(function, call, is_ours=False)
        self._backward = None
        for node, context in zip(traced, contexts, strict=True) if state else ():
            if context is None:
                raise Untraceable(_OBJECT_ON_CONTEXT)
            node.meta[LIVE] = LiveBackward(function, context, state.is_stale)
            self.assumptions.add_backward_state(state)
        self.is_in_function = outer

    def calls(self, package: str, function: Any, call: TracedCall) -> None:
        owner = _self_of(function) if call.receiver is UNKNOWN else call.receiver
        if _is_a_generator(owner):
            raise Untraceable("it draws from one of Python's random generators")
        if call.method_name == "register_hook":
            raise Untraceable("it puts a hook on a tensor")
        if owner is os.environ and (arguments := call.constant_arguments()) is not None:
            self._add_variables(arguments[0][:1])
        if type(owner) is type(torch.autograd.Function):
            if self._backward is not None:
                raise Untraceable("an autograd function's backward calls another, whose own backward would be lost")
            if _package_of(owner) != "mfuse" and call.repeats_a_tensor:
                raise Untraceable("it gives one tensor to an autograd function twice")
            if _package_of(owner) == "mfuse":
                function_bodies.trace(owner, call, is_ours=True)
            else:
                self._trace_function(owner, call)
            return
        if issubclass(type(function), nn.Module):
            call.guard_hooks(is_a_descendant=id(function) in self._descendants)
        is_in_backward = self._backward is not None
        if is_in_backward and package != "torch" and any(function is each for each in _GRAD_MODES):
            raise Untraceable(_GRAD_MODE_IN_BACKWARD)
        if is_in_backward and package not in _TRACEABLE_PACKAGES and backward_state.reads_a_setting(function):
            raise Untraceable(_STATE_IN_BACKWARD.format(f"a setting through {function.__name__}"))
        if not self.is_in_function and self._takes_pieces and self.pieces.take(function, call):
            return
        if not self.is_in_function and (take_flash_attn_call(call) or self._delta_rules.take(call, self._descendants)):
            return
        if not self.is_in_function and self._delta_rules.take_convolution(function, call, self._descendants):
            return
        if not self.is_in_function and package != "mfuse" and direct_ops.take(function, call):
            return
        if not self.is_in_function and quantized_calls.take(function, call):
            return
        if _hub_kernels.asks_if_exporting(function, call.file):
            call.give(False)
            return
        is_within_a_library = package in _TRACEABLE_PACKAGES and _package_of(function) in _TRACEABLE_PACKAGES
        if is_within_a_library and not _is_about_process_groups(function):
            return
        self.asks_about_gradients |= function is torch.is_grad_enabled
        if function is torch.compiler.is_compiling or function is torch.compiler.is_dynamo_compiling:
            if package not in _TRACEABLE_PACKAGES and not is_installed(call.file):
                call.give(False)
        elif type(function) is _MEMOISED and _package_of(function) not in _TRACEABLE_PACKAGES:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
                is_constant = self._fold(function, call)
            if not is_constant:
                raise Untraceable(f"it calls {function.__name__}, which is memoised, for more than a constant")
        elif _is_about_process_groups(function) or _torch.dynamo.is_marked_constant(function):
            self._fold(function, call)
        else:
            call.guard_function()

    def _fold(self, function: Any, call: TracedCall) -> bool:
        """If the call's result is a constant, it is the one that the function really gives, for as long as it does."""
        arguments = call.constant_arguments() if call.receiver is UNKNOWN else None
        if arguments is None or (traced := call.trace()) is UNKNOWN or isinstance(traced, list | dict | set):
            return False
        again = functools.partial(function, *arguments[0], **arguments[1])
        if is_literal(result := again()):
            call.give(result)
        elif result is not traced:
            return False
        self.assumptions.add_call(again, result)
        return True

    def adds_an_op(self, frames: Iterator[Frame]) -> None:
        for frame in frames:
            if frame.package in _CATCH_NO_OP:
                continue
            if frame.line in exception_handlers.catching_lines(frame.code):
                raise Untraceable("it has an op inside a try block, which may catch the op's error")
            own = (each for each in frame.managers if _package_of(type(each)) not in _TRACEABLE_PACKAGES)
            if any(exception_handlers.may_swallow(each, generators_catch=self._generators_catch) for each in own):
                raise Untraceable("it has an op inside a with block, which may catch the op's error")


def _is_about_process_groups(function: Any) -> bool:
    is_function = type(function) is types.FunctionType and _package_of(function) == "torch"
    return is_function and function.__name__ in ("is_initialized", "get_rank", "get_world_size")
