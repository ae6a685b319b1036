"""Finds the nodes that their author had compiled. Dynamo traces through `torch.compile`, and leaves no mark of it."""

from collections.abc import Iterable
from types import CodeType

from torch import fx, nn

from mfuse import _torch
from mfuse.fusion.graph import frame, nodes


def _code_of(function: object) -> CodeType | None:
    return getattr(function, "__code__", None)


def _compiled_forward(module: nn.Module) -> object:
    if isinstance(module, _torch.dynamo.OptimizedModule):
        return type(_torch.modules.unwrapped(module)).forward
    return type(module).forward if vars(module).get(_torch.modules.CALL_SLOT) else None


def mark_compiled_code(graph: fx.Graph, modules: Iterable[nn.Module]) -> None:
    """While Dynamo traces. `modules` are the captured one and all inside it."""
    inner = list(modules)[1:]
    functions = [*map(frame.value_of, _torch.dynamo.compiled_function_sources()), *map(_compiled_forward, inner)]
    codes = filter(None, map(_code_of, functions))
    lines = {(code.co_filename, str(line)) for code in codes for *_, line in code.co_lines()}
    for node in graph.nodes if lines else ():
        if not lines.isdisjoint(nodes.frames_in(node.meta.get("stack_trace") or "")):
            node.meta[nodes.USER_COMPILED] = True
