"""Dynamo. It takes a second or two to import, which happens at the first use of one of `NAMES`."""

import contextlib
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeVar

from torch import fx

from .names import MissingName, Reads, Table, find, on_first_use

Function = TypeVar("Function", bound=Callable[..., Any])

_SKIP_CODE = "torch._dynamo.eval_frame:skip_code"
_COMPTIME = "torch._dynamo.comptime:Comptime"

NAMES: Table = {
    "optimize": "torch._dynamo:optimize",
    "config": "torch._dynamo:config",
    "settings_patcher": "torch._dynamo:config._make_closure_patcher",
    "Error": "torch._dynamo.exc:TorchDynamoException",
    "comptime": "torch._dynamo.comptime:comptime",
    "OptimizedModule": "torch._dynamo.eval_frame:OptimizedModule",
    "disable_lazily": "torch._compile:_disable_dynamo",  # imports Dynamo only when the function is called
    "frame_callback": "torch._C._dynamo.eval_frame:get_eval_frame_callback",
    "callbacks": "torch._dynamo.callback:callback_handler",
    "input_codes": "torch._dynamo.convert_frame:input_codes",
    "current_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "NumpyTensorSource": "torch._dynamo.source:NumpyTensorSource",
    "install_guard": "torch._dynamo.guards:install_guard",
    "EQUALS_MATCH": "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
    "NumpyOperator": "torch._dynamo.utils:numpy_operator_wrapper",
    "NumpyFunction": "torch._dynamo.utils:numpy_to_tensor_wrapper",
}
READS: Reads = {
    "never_compile": [_SKIP_CODE],
    "forbids_graph_breaks": ["torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"],
    "output_of": [f"{_COMPTIME}Context._i_will_not_complain_if_bc_breaks_InstructionTranslator"],
    "local_value": [f"{_COMPTIME}Var._i_will_not_complain_if_bc_breaks_VariableTracker"],
    "settings_patcher": [
        "torch._dynamo.config:accumulated_recompile_limit",
        "torch._dynamo.config:assume_static_by_default",
        "torch._dynamo.config:optimize_ddp",
        "torch._dynamo.config:recompile_limit",
        "torch._dynamo.config:skip_guards_on_constant_func_defaults",
        "torch._dynamo.config:skip_tensor_guards_with_matching_dict_tags",
        "torch._dynamo.config:specialize_float",
        "torch._dynamo.config:use_numpy_random_stream",
        "torch._dynamo.config:use_recursive_dict_tags_for_guards",
    ],
    "config": ["torch._dynamo.config:disable", "torch._dynamo.config:suppress_errors"],
    "input_codes": ["torch._dynamo.convert_frame:input_codes.seen"],
}
__getattr__ = on_first_use(globals(), NAMES)

HOME = "torch._dynamo."  # how the names of its modules begin
SUBCLASS_PROTOCOL = ("__tensor_flatten__", "__tensor_unflatten__")  # Dynamo asks a tensor for these, in this order


def mark_constant(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_marked_constant(function: object) -> bool:
    return isinstance(function, FunctionType) and vars(function).get("_dynamo_marked_constant") is True


def never_compile(code: CodeType) -> None:
    """Where this code is a frame of its own, it runs as plain Python. For use at import, so it cannot fail."""
    with contextlib.suppress(MissingName):
        find(_SKIP_CODE)(code)


def is_mark(attribute: str) -> bool:
    """Whether it is one of those that Dynamo sets on the functions that it has wrapped."""
    return attribute.startswith("_torchdynamo")


def is_wrapper(function: object) -> bool:
    """One that `torch.compile` or `torch.compiler.disable` has made. `functools.wraps` would copy their marks."""
    is_dynamos = isinstance(function, FunctionType) and str(function.__globals__.get("__name__")).startswith(HOME)
    return is_dynamos and hasattr(function, "__wrapped__")


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def forbids_graph_breaks() -> bool:
    """Whether the trace that is running has `fullgraph=True`. It is the user's, so a doubt must not make it fail."""
    try:
        return bool(__getattr__("current_translator")().one_graph)
    except AttributeError:
        return True


def is_tracing() -> bool:
    """For code that Dynamo itself calls, as opposed to the code that it reads."""
    try:
        return __getattr__("current_translator")() is not None
    except AttributeError:
        return False


def output_of(trace: Any) -> Any:
    """The graph under construction, with its backend. `trace` is what `comptime` passes to its function."""
    return trace._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def local_value(trace: Any, name: str) -> Any:
    return trace.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def is_buffer(placeholder: fx.Node) -> bool:
    """Whether this input of a captured graph is a module's buffer. Dynamo names it after the way that it took there."""
    return "_buffers_" in str(placeholder.target)


def compiled_function_sources() -> list[Any]:
    """The sources of the functions in the running trace that their author had wrapped in `torch.compile`."""
    found = set()
    for guard in __getattr__("current_translator")().output.guards:
        source = guard.originating_source
        while source is not None:
            if getattr(source, "member", None) == "_torchdynamo_inline":
                found.add(source)
            source = getattr(source, "base", None)
    return list(found)
