"""Notes what an autograd function's `ctx` holds, so that its backward pass can be called on what its graph saves."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .names import Reads, find
from .tracing import TracedCall, replaced

_APPLY = "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable"
_SYMBOL = "torch._dynamo.variables.tensor:SymNodeVariable"
_SEQUENCE = "torch._dynamo.variables.lists:BaseListVariable"

READS: Reads = {"noting_context": [f"{_APPLY}.trace_backward_graph", _SYMBOL, _SEQUENCE]}

RESULT = "mfuse_result"  # in the meta of a backward graph's input: the result whose gradient it is
Build = Callable[[Sequence[Any]], Any]  # from the values that the forward graph saves


class TracedContext(NamedTuple):
    attributes: dict[str, Build]
    held: list[Any]  # examples of the tensors and sizes among them
    results: int
    arguments: list[int | None]  # for each input of the forward graph, its place among those of `apply`


class _Unknown(Exception):
    pass


class _Reader:
    def __init__(self, forward: Any, backward: fx.Graph, saved: dict[Any, Any]) -> None:
        self._forward, self._backward, self._saved = forward, backward, saved
        self.held: list[Any] = []

    def node_of(self, proxy: Any) -> fx.Node:
        """In the forward graph."""
        node: fx.Node = self._forward.maybe_lift_tracked_freevar_to_input(proxy).node
        return node

    def _place_of(self, proxy: Any) -> int:
        """Among the saved values. Dynamo saves only those that the backward pass has read in the trace."""
        node, saved = self.node_of(proxy), list(map(self.node_of, self._saved))
        self.held.append(node.meta["example_value"])
        if node in saved:
            return saved.index(node)
        with self._backward.inserting_before(self._backward.output_node()):
            unread = self._backward.placeholder(f"unread_{len(saved)}")
        unread.meta["example_value"] = node.meta["example_value"]
        key = (
            proxy
            if proxy in self._forward.lifted_freevars
            else self._forward.maybe_lift_tracked_freevar_to_input(proxy)
        )
        self._saved[key] = fx.Proxy(unread)
        return len(saved)

    def sequence(self, kind: Any, items: Sequence[Any]) -> Build:
        parts, make = list(map(self.read, items)), getattr(kind, "_make", kind)
        return lambda saved: make([part(saved) for part in parts])

    def read(self, variable: Any) -> Build:
        variable = variable.realize()
        if variable.is_tensor() or isinstance(variable, find(_SYMBOL)):
            at = self._place_of(variable.as_proxy())
            return lambda saved: saved[at]
        if isinstance(variable, find(_SEQUENCE)) and issubclass(variable.python_type(), tuple | list):
            return self.sequence(variable.python_type(), variable.items)
        if not variable.is_python_constant():
            raise _Unknown
        constant = variable.as_python_constant()
        # Layers that share the graph may each have their own.
        if isinstance(constant, torch.nn.Module | types.MethodType) or getattr(constant, "__closure__", None):
            raise _Unknown
        return lambda _: constant


def _context(call: TracedCall, ctx: Any, forward: Any, out: Any, backward: fx.Graph, saved: Any) -> TracedContext:
    translator, _, args, kwargs = call.parts
    if kwargs:
        raise _Unknown
    reader, results = _Reader(forward, backward, saved), [out] if out.is_tensor() else out.items
    places = [at for at, each in enumerate(results) if each.is_tensor()]
    for node, at in zip(backward.find_nodes(op="placeholder"), places, strict=False):
        node.meta[RESULT] = at
    assigned = translator.output.side_effects.store_attr_mutations.get(ctx, {})
    attributes = {name: reader.read(variable) for name, variable in assigned.items()}
    attributes["saved_tensors"] = reader.sequence(tuple, ctx.saved_tensors.tensors)
    wanted = tuple(each.is_tensor() and each.requires_grad for each in args)
    attributes["needs_input_grad"] = lambda _: wanted
    given = {reader.node_of(each.as_proxy()): at for at, each in enumerate(args) if each.is_tensor()}
    arguments = [given.get(each.node) for each in forward.lifted_freevars.values()]
    return TracedContext(attributes, reader.held, len(results), arguments)


@contextlib.contextmanager
def noting_context(call: TracedCall, before_backward: Callable[[], None]) -> Iterator[list[TracedContext | None]]:
    """Around the trace of an `apply`. Gives no entry without gradients, and None for a `ctx` that cannot be rebuilt."""
    found: list[TracedContext | None] = []
    builder = call.parts[0].output.current_tracer

    def trace_backward(
        theirs: Any, variable: Any, translator: Any, ctx: Any, forward: Any, out: Any, *rest: Any
    ) -> Any:
        if forward.parent is not builder:  # that of a function which the forward pass calls
            return theirs(variable, translator, ctx, forward, out, *rest)
        before_backward()
        traced = theirs(variable, translator, ctx, forward, out, *rest)
        try:
            found.append(_context(call, ctx, forward, out, *traced[2:4]))
        except _Unknown:
            found.append(None)
        return traced

    with replaced(find(_APPLY), "trace_backward_graph", trace_backward):
        yield found
