"""An `autograd.Function` becomes a plain activation if both its forward and its backward compute that activation's."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import algebra, evaluate, formulas, nodes
from mfuse.fusion.graph.algebra import Formula
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.live_backward import LIVE
from mfuse.fusion.graph.nodes import op
from mfuse.ops import activation
from mfuse.ops._own_activation import OwnActivation

OWN_BACKWARD = "mfuse_own_backward"  # in a node's meta: it is a known activation, but its backward may not be
OWN_ACTIVATION = "mfuse_own_activation"  # in a node's meta: the `OwnActivation` that it applies to its argument
_UPSTREAM = algebra.variable("gradient")


def _read_body(body: fx.Graph, result: Any, inputs: dict[Node, Formula]) -> Formula | None:
    """None unless the body works an element at a time, on these inputs and constants alone."""
    steps = [
        n
        for n in body.nodes
        if n.op not in ("placeholder", "output") and n.target is not _torch.autograd.set_grad_enabled
    ]
    if result not in steps or not all(op(n).name in evaluate.ELEMENTWISE and nodes.is_float(n) for n in steps):
        return None
    if any(op(node).name == "to" and not nodes.is_cast(node) for node in steps):
        return None
    if any(source not in inputs and source not in steps for node in steps for source in node.all_input_nodes):
        return None
    region = steps[: steps.index(result) + 1]
    return None if evaluate.adds_rounding(next(iter(inputs)), region) else formulas.read(region, inputs)


def _forward_activation(forward: fx.Graph) -> str | None:
    inputs = forward.find_nodes(op="placeholder")
    tensors = [node for node in inputs if nodes.is_tensor(node)]
    results: Any = forward.output_node().args[0]
    if len(tensors) != 1 or not nodes.is_float(tensors[0]) or not isinstance(results[0], tuple | list):
        return None
    found = _read_body(forward, results[0][0], {tensors[0]: formulas.X})
    return formulas.name_of_activation(found, formulas.tolerance(tensors[0]))


def _is_derivative(forward: fx.Graph, backward: fx.Graph, name: str) -> bool:
    """The backward's inputs are a gradient for each result of the forward, and then what the forward saved."""
    outputs: Any = forward.output_node().args[0], backward.output_node().args[0]
    (results, saved), gradients = outputs[0], [gradient for gradient in outputs[1] if gradient is not None]
    inputs = backward.find_nodes(op="placeholder")
    if len(inputs) != len(results) + len(saved) or len(gradients) != 1:
        return False
    given = {inputs[0]: _UPSTREAM}
    for node, source in zip(inputs[len(results) :], saved, strict=True):
        if nodes.is_tensor(source) and source.op == "placeholder":
            given[node] = formulas.X
    found = _read_body(backward, gradients[0], given)
    try:
        slope = algebra.derivative(formulas.ACTIVATIONS[name][0])
    except algebra.NoNormalForm:
        return False
    return found is not None and algebra.same(found, slope * _UPSTREAM, formulas.tolerance(inputs[0]))


def _add_own_activation(module: fx.GraphModule, call: Node, name: str, x: Node) -> Node:
    """One node, which only a pattern that keeps the function's own backward pass at hand can read."""
    arguments: Any = call.args
    bodies, options = [getattr(module, body.target) for body in arguments[:2]], dict(call.kwargs)
    is_x, dtype = [each is x for each in arguments[2:]], nodes.dtype(x)  # the others are sizes, which it never reads

    def as_written(given: Tensor) -> Tensor:
        operands = (given.to(dtype) if each else 0 for each in is_x)
        out: Tensor = torch.ops.higher_order.autograd_function_apply(*bodies, *operands, **options)[0]
        return out.to(given.dtype)

    own = OwnActivation(name)
    own.known, own.as_written, own.is_stale = activation.FUNCTIONS[name], as_written, call.meta[LIVE].is_stale

    def own_activation(given: Tensor) -> Tensor:
        return own(given)

    with call.graph.inserting_before(call):
        node = call.graph.call_function(own_activation, (x,))
    node.meta.update(call.meta | {OWN_ACTIVATION: own})
    return node


def respell_custom_activations(module: fx.GraphModule, graph: fx.Graph) -> None:
    """`graph` is a copy of the module's, which holds the forward and the backward of each function."""
    editor = Editor(graph)
    for node in editor.each():
        if node.target is not torch.ops.higher_order.autograd_function_apply:
            continue
        bodies: Any = node.args[:2]
        forward, backward = (getattr(module, body.target).graph for body in bodies)
        tensors = list(filter(nodes.is_tensor, node.all_input_nodes))
        name = _forward_activation(forward) if len(tensors) == 1 else None
        for unused in [each for each in node.users if name and each.target is operator.getitem and not each.users]:
            graph.erase_node(unused)  # an intermediate, inside a checkpoint
        result = nodes.only_user(node)
        if name is None or result is None or result.target is not operator.getitem or result.args[1] != 0:
            continue
        is_plain = nodes.dtype(result) == nodes.dtype(tensors[0]) and not node.kwargs.get("non_differentiable_idx")
        if not is_plain or not _is_derivative(forward, backward, name):
            node.meta[OWN_BACKWARD] = True
            continue
        if LIVE not in node.meta:
            plain = editor.splice(node, activation.FUNCTIONS[name], tensors[0])
        elif all(isinstance(each, Tensor) for each in node.meta[LIVE].context.held):
            plain = _add_own_activation(module, node, name, tensors[0])
        else:
            continue
        plain.meta["example_value"] = nodes.value(result)
        editor.replace(result, plain)
        for unused in (node, *bodies):
            editor.prune(unused)
