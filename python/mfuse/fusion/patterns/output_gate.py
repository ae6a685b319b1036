"""`attended * sigmoid(gate)`: a projection's gate on attention's output, for each element or for each head.

A model merges the heads of both factors first, which copies a gate that is cut out of the queries' projection. The
kernel reads the heads where they lie.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import evaluate, nodes, spellings
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns.context import Context
from mfuse.ops import output_gate

_ATTENTIONS = spellings.BATCHED_MATMULS | {"scaled_dot_product_attention"}
_PROJECTIONS = spellings.MATMULS | {"add"}  # a bias or an adapter may be added to one
_MOVES = spellings.RESHAPES | spellings.PERMUTATIONS | spellings.COPIES | {"getitem"}


def _path_back(node: Node) -> list[Node]:
    """From the node, through views, copies and casts, to the op that computed its values."""
    path = [node]
    while nodes.is_rearrangement(path[-1]) or nodes.is_cast(path[-1]):
        path.append(op(path[-1]).x)
    return path


def _is_attended(x: Node) -> bool:
    path = _path_back(x)
    has_heads = any(nodes.is_tensor(node) and nodes.rank(node) == 4 for node in path)
    is_kernel = path[-1].op == "call_function" and not nodes.is_native(path[-1])  # ours, or another library's
    return has_heads and (is_kernel or op(path[-1]).name in _ATTENTIONS)


def _steps_from_sigmoid(factor: Node) -> list[Node] | None:
    """A sigmoid, and the casts and moves that lead from it to `factor`, if nothing else uses them."""
    steps = [factor]
    while len(steps[0].users) == 1 and nodes.is_float(steps[0]):
        first, name = steps[0], op(steps[0]).name
        if name == "sigmoid":
            return steps
        if not nodes.is_cast(first) and not (name in _MOVES and nodes.is_rearrangement(first)):
            break
        steps.insert(0, op(first).x)
    return None


def _with_heads(node: Node) -> Node:
    """What it was before its last two axes were merged, if that is how it was made."""
    source = node
    while len(source.users) == 1 and op(source).name in spellings.COPIES:
        source = op(source).x
    if len(source.users) == 1 and op(source).name in spellings.RESHAPES and nodes.rank(source) <= 3:
        heads = op(source).x
        if nodes.rank(heads) == nodes.rank(node) + 1 and nodes.same_shape(shape(heads)[:-2], shape(node)[:-1]):
            return heads  # type: ignore[no-any-return]
    return node


def _move_before_sigmoid(context: Context, steps: list[Node]) -> Node:
    """The sigmoid's argument, moved as its result was."""
    gate = nodes.before_widening(op(steps[0]).x)
    for step in steps[1:]:
        if not nodes.is_cast(step):
            step.replace_input_with(previous := op(step).x, gate)
            context.prune(previous)
            context.forget_originals([step])
            context.update_example(gate := step)
    return gate


def _replace(context: Context, product: Node, x: Node, steps: list[Node], projection: Node) -> None:
    site = context.site("mlp", "attention's output gate", steps[0], product, projection)
    gate = _move_before_sigmoid(context, steps)
    heads = None
    if nodes.same_shape(shape(gate), shape(x)):
        gate, split = _with_heads(gate), _with_heads(x)
        x = split if nodes.rank(gate) == nodes.rank(x) or nodes.same_shape(shape(gate), shape(split)) else x
        heads = max(x, gate, key=nodes.rank) if nodes.rank(product) < max(map(nodes.rank, (x, gate))) else None
    shape_of = None if heads is None else int(heads is gate)

    def compute(run: Callable[..., Tensor], *factors: Tensor) -> Tensor:
        if shape_of is None:
            return run(*factors)
        return run(*(each.reshape(factors[shape_of].shape) for each in factors)).flatten(-2)

    def run_op(x: Tensor, gate: Tensor) -> Tensor:
        out, choice = output_gate.gate_output(x, gate)
        site.ran(choice)
        return out

    def fused_output_gate(x: Tensor, gate: Tensor) -> Tensor:
        return compute(run_op, x, gate)

    fused = context.call(product, fused_output_gate, (x, gate), value(product).to(nodes.dtype(x)), module=site.module)
    fused.meta[nodes.PLAIN_FORM] = nodes.PlainForm(lambda *factors: compute(output_gate.reference, *factors), site)
    context.replace_fused(product, fused)


def _fuse(context: Context, product: Node, attended: Any, factor: Any) -> bool:
    if attended is factor or not nodes.is_float(attended) or not nodes.is_float(factor):
        return False
    steps, x = _steps_from_sigmoid(factor), nodes.before_widening(attended)
    if steps is None or not _is_attended(x) or not nodes.same_shape(shape(x), shape(product)):
        return False
    gate = nodes.before_widening(op(steps[0]).x)
    projection = _path_back(gate)[-1]
    is_projected = op(projection).name in _PROJECTIONS or nodes.QUANTIZED in projection.meta
    if not nodes.is_float(gate) or not is_projected or not 2 <= nodes.rank(x) <= 4:
        return False
    per_head = nodes.same_shape(shape(factor), (*shape(x)[:-1], 1))
    per_element = nodes.same_shape(shape(factor), shape(x)) and nodes.dtype(gate) == nodes.dtype(x)
    if not (per_head or per_element) or nodes.needed_dtype(product) != nodes.dtype(x):
        return False
    if evaluate.adds_rounding(x, [*steps, product]):
        return False
    _replace(context, product, x, steps, projection)
    return True


def fuse_output_gates(context: Context) -> None:
    for product in context.each("mul"):
        call = op(product)
        if not _fuse(context, product, call.x, call.other):
            _fuse(context, product, call.other, call.x)
