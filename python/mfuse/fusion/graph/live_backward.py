"""Calls an autograd function's own backward pass in place of the traced one, if what it reads has changed since.

Whatever has compiled the traced pass asks `is_stale` when its backward pass comes. If so, it takes the way of a second
derivative, which runs PyTorch's ops on the same saved tensors, and so arrives here.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from mfuse._torch.traced_contexts import RESULT, TracedContext
from mfuse.fusion.graph.editor import copy_graph

LIVE = "mfuse_live_backward"  # in the meta of the function's call, and of a fused op that stands for it
Check = Callable[[], bool]


class LiveBackward(NamedTuple):
    function: Any
    context: TracedContext
    is_stale: Check

    def run(self, grads: dict[int, Any], saved: Sequence[Any]) -> tuple[Any, ...]:
        """Gives a gradient for each input of the forward graph."""
        ctx = torch.autograd.function.FunctionCtx()
        vars(ctx).update({name: build(saved) for name, build in self.context.attributes.items()})
        found = self.function.backward(ctx, *map(grads.get, range(self.context.results)))
        found = found if isinstance(found, tuple) else (found,)
        return tuple([None if at is None else found[at] for at in self.context.arguments])


def checks_of(members: Iterable[Node]) -> list[Check]:
    return [node.meta[LIVE].is_stale for node in members if LIVE in node.meta]


def checks_in(graph: fx.Graph) -> list[Check]:
    """With those of its subgraphs."""
    modules = () if graph.owning_module is None else graph.owning_module.modules()
    return checks_of(node for each in modules if isinstance(each, fx.GraphModule) for node in each.graph.nodes)


def results_by_input(backward: fx.Graph) -> dict[int, int]:
    """For the inputs that are gradients of the function's results."""
    inputs = backward.find_nodes(op="placeholder")
    return {at: node.meta[RESULT] for at, node in enumerate(inputs) if RESULT in node.meta}


def go_live_when_stale(backward: fx.GraphModule, live: LiveBackward, results: dict[int, int], grad_count: int) -> None:
    traced = fx.GraphModule(backward, copy_graph(backward.graph))

    def traced_or_live(*inputs: Any) -> Any:
        if not live.is_stale():
            return traced.forward(*inputs)
        return live.run({result: inputs[at] for at, result in results.items()}, inputs[grad_count:])

    wrapper = fx.Graph()
    inputs = [wrapper.placeholder(f"input_{at}") for at, _ in enumerate(backward.graph.find_nodes(op="placeholder"))]
    wrapper.output(wrapper.call_function(traced_or_live, tuple(inputs)))
    backward.graph = wrapper
