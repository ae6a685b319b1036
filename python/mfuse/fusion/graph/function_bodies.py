"""Makes the two graphs that Dynamo traces from an `autograd.Function` do what the function does.

- The backward graph turns gradients off, as they were when it was traced. Under `create_graph=True` that would silently
  drop terms of a second derivative.
- In torch 2.11 the forward graph also returns its intermediates. If one of them is the very tensor that the function
  returns, as after a cast that does nothing, the gradient arrives at the copy, and the function is given zeros.
"""

import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.autograd.function import once_differentiable

from mfuse import _torch
from mfuse._torch.traced_contexts import RESULT
from mfuse._torch.tracing import TracedCall, Untraceable
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import copy_graph
from mfuse.fusion.graph.linearity import is_linear, is_zero
from mfuse.fusion.graph.live_backward import LIVE, go_live_when_stale, results_by_input

_IS_ONCE = "mfuse_is_once_differentiable"  # in the meta of a function's call
_IS_MENDED = "mfuse_is_mended"
_ONCE_DIFFERENTIABLE = once_differentiable(print).__code__


def backward_codes(function: Any) -> list[types.CodeType]:
    """Of the backward pass and its decorators."""
    codes, backward = [], function.backward
    while hasattr(backward, "__code__") and backward.__code__ not in codes:
        codes.append(backward.__code__)
        backward = getattr(backward, "__wrapped__", None)
    return codes


def _function_calls(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=torch.ops.higher_order.autograd_function_apply))


def trace(function: Any, call: TracedCall, *, is_ours: bool) -> list[fx.Node]:
    """Traces the call, and notes how often the function can be differentiated. Without gradients, it has no node."""
    # Dynamo sees only the kernels of our backward passes. Inside a public op, their nodes are dropped, and inside
    # another function's forward pass there are none.
    if is_ours and not call.is_in_a_taken_call:
        raise Untraceable("it calls one of mfuse's autograd functions, whose graph would have no second derivative")
    earlier = len(_function_calls(call.graph))
    call.trace()
    traced = _function_calls(call.graph)[earlier:]
    for node in traced:
        node.meta[_IS_ONCE] = _ONCE_DIFFERENTIABLE in backward_codes(function)
    return traced


def _passes_all_on(forward: fx.Graph, backward: fx.Graph) -> bool:
    """A region saves nothing for a gradient that is dropped, though a changed backward pass might pass it on."""
    inputs, grads = forward.find_nodes(op="placeholder"), backward.output_node().args[0]
    pairs = zip(inputs, grads, strict=True)  # type: ignore[arg-type]
    wanted = [grad for node, grad in pairs if nodes.is_tensor(node) and nodes.value(node).requires_grad]
    upstream = (node for node in backward.find_nodes(op="placeholder") if RESULT in node.meta and nodes.is_float(node))
    return all(node.users for node in upstream) and not any(grad is None or is_zero(grad) for grad in wanted)


def can_run_again(call: fx.Node, forward: fx.Graph, backward: fx.Graph) -> bool:
    """As a region runs it: on copies of its inputs, and once more for a second derivative."""
    outputs: Any = forward.output_node().args[0], backward.output_node().args[0]
    (results, saved), grads = outputs
    versioned: Any = call.kwargs.get("saved_for_backward_idx", ())
    # A buffer that is kept on `ctx`, and not by `save_for_backward`, may be written to before the backward pass.
    kept = [each for at, each in enumerate(saved) if at not in versioned and nodes.is_tensor(each)]
    if any(each.op == "placeholder" and nodes.is_float(each) and not nodes.value(each).requires_grad for each in kept):
        return False
    if LIVE in call.meta and not _passes_all_on(forward, backward):
        return False
    # Each run gets a part of the upstream gradient. A clipped gradient, or an auxiliary loss's, would not add up.
    upstream = backward.find_nodes(op="placeholder")[: len(results) if isinstance(results, tuple | list) else 1]
    return is_linear(backward, upstream, [each for each in grads if each is not None])


def _part_intermediates(call: fx.Node, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    (results, saved), inputs = output.args[0], backward.graph.find_nodes(op="placeholder")
    if not isinstance(results, tuple | list):
        return
    options: Any = call.kwargs
    used = {user.args[1] if user.target is operator.getitem else None for user in call.users}

    def mended(at: int, result: Any) -> Any:
        is_marked = at in options.get("non_differentiable_idx", ()) or at in options.get("dirty_idx", ())
        if (
            inputs[at].users
            or is_marked
            or (LIVE in call.meta and RESULT in inputs[at].meta)
            or not nodes.is_tensor(result)
        ):
            return result
        # A checkpoint's graph hands its intermediates on in the same way.
        return forward.graph.call_method("detach", (result,)) if used & {at, None} else None

    with forward.graph.inserting_before(output):
        output.args = ((tuple(itertools.starmap(mended, enumerate(results))), saved),)
    forward.recompile()


class _NoSecondDerivative(torch.autograd.Function):
    """PyTorch's own such node hangs on no input, so the `autograd.grad` that a replay calls would pass it by."""

    @staticmethod
    def forward(_ctx: Any, result: torch.Tensor, *_grads: Any) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(_ctx: Any, _grad: torch.Tensor) -> Any:
        raise RuntimeError("cannot differentiate twice an autograd function that is marked @once_differentiable")


def _once(backward: Callable[..., Any]) -> Callable[..., Any]:
    def once(saved: tuple[Any, ...], *grads: Any) -> Any:
        with torch.no_grad():
            results = backward(saved, *grads)
        if not torch.is_grad_enabled():
            return results
        refuse: Callable[..., Any] = _NoSecondDerivative.apply
        return tuple([None if each is None else refuse(each.detach(), *grads) for each in results])

    return once


def _follow_grad_mode(backward: fx.GraphModule, grad_count: int, *, is_once: bool) -> None:
    graph = backward.graph
    switches = graph.find_nodes(op="call_function", target=_torch.autograd.set_grad_enabled)
    for switch in {*switches[:1], *switches[-1:]}:
        graph.erase_node(switch)
    backward.recompile()
    if not is_once or not any(node.op.startswith("call_") for node in graph.nodes):
        return
    traced = fx.GraphModule(backward, copy_graph(graph))

    def run(saved: tuple[Any, ...], *grads: Any) -> Any:
        return tuple(fx.Interpreter(traced).run(*grads, *saved))

    wrapper = fx.Graph()
    inputs = [wrapper.placeholder(f"input_{at}") for at, _ in enumerate(graph.find_nodes(op="placeholder"))]
    wrapper.output(wrapper.call_function(_once(run), (tuple(inputs[grad_count:]), *inputs[:grad_count])))
    backward.graph = wrapper


def _calls_in(root: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule, fx.GraphModule]]:
    for module in root.modules():
        for call in _function_calls(module.graph) if isinstance(module, fx.GraphModule) else ():
            bodies: Any = call.args[:2]
            yield call, getattr(module, bodies[0].target), getattr(module, bodies[1].target)


def mend_function_bodies(root: fx.GraphModule) -> None:
    """In place, to reach every graph that was made from this one. Patterns must have read the bodies before."""
    for call, forward, backward in list(_calls_in(root)):
        if _IS_MENDED in backward.meta:  # as part of a checkpoint's graph
            continue
        backward.meta[_IS_MENDED] = True
        results: Any = forward.graph.output_node().args[0]
        grad_count = len(results[0]) if isinstance(results[0], tuple | list) else 1
        by_input = results_by_input(backward.graph)
        _part_intermediates(call, forward, backward)
        _follow_grad_mode(backward, grad_count, is_once=call.meta.get(_IS_ONCE, False))
        if LIVE in call.meta:
            go_live_when_stale(backward, call.meta[LIVE], by_input, grad_count)
