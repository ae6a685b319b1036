"""Linear layers with packed weights, as single nodes: `(x, bias, low_rank, up, *the weight's tensors)`.

An adapter's scale, its second GEMM and the sum move into that node. What is left of it is a plain linear layer, after
the model's own dropout, and the patterns find the node where they would a GEMM.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mfuse._runtime import backend
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.ops.quantized import Spec, quantized_linear


def mark(node: Node, spec: Spec) -> None:
    def packed_linear(x: Tensor, *others: Any) -> Tensor:
        return quantized_linear(x, spec, *others)

    node.target, node.meta[nodes.QUANTIZED] = packed_linear, spec


def _after_lossless_steps(node: Node, dtype: torch.dtype) -> Node:
    """The end of the copies and casts that alone use the node, and keep all the bits of `dtype`."""
    while (user := nodes.only_user(node)) and (op(user).name == "clone" or nodes.is_cast(user)):
        if nodes.dtype(user) not in (dtype, torch.float32) or value(user).stride() != value(node).stride():
            break
        node = user
    return node


def _adapter(update: Any, dtype: torch.dtype) -> tuple[Node, float] | None:
    """The GEMM in `dtype` of which `update` is a multiple, and the factor, if nothing else uses either."""
    scale = 1.0
    while nodes.is_float(update) and len(update.users) == 1 and nodes.dtype(update) in (dtype, torch.float32):
        call = op(update)
        if call.name == "linear":
            is_plain = call.bias is None and nodes.rank(call.weight) == 2 and nodes.dtype(update) == dtype
            return (update, scale) if is_plain else None
        if call.name == "mul" and isinstance(call.other, int | float):
            scale *= call.other
        elif not nodes.is_cast(update):
            break
        update = call.x
    return None


def _take_adapter(editor: Editor, layer: Node, result: Node) -> bool:
    spec, total = layer.meta[nodes.QUANTIZED], nodes.only_user(result)
    call = op(total)
    if total is None or call.name != "add" or call.alpha != 1 or not value(total).is_contiguous():
        return False
    found = _adapter(call.other if call.x is result else call.x, spec.dtype)
    if found is None or not nodes.same_shape(shape(found[0]), shape(layer)):
        return False
    (x, bias, _, _, *tensors), up = layer.args, op(found[0])
    with editor.graph.inserting_before(total):
        joined = editor.graph.call_function(quantized_linear, (x, bias, up.x, up.weight, *tensors))
    joined.meta.update(layer.meta, example_value=value(total).to(spec.dtype))
    joined.meta[nodes.CASTS] = layer.meta[nodes.CASTS] | {up.x: spec.dtype}
    mark(joined, spec._replace(scale=found[1]))
    _replace(editor, total, joined)
    editor.prune(layer)
    return True


def _replace(editor: Editor, old: Node, layer: Node) -> None:
    """bitsandbytes widens a result to its input's dtype, which is in vain where only GEMMs under autocast read it."""
    dtype = nodes.dtype(old)
    if nodes.needed_dtype(old) != nodes.dtype(layer):
        editor.replace(old, editor.splice(old, lambda out: out.to(dtype), layer))
        return
    views = nodes.reachable([old], lambda node: filter(nodes.is_rearrangement, node.users))[1:]
    editor.replace(old, layer)
    for view in views if dtype != nodes.dtype(layer) else ():
        editor.update_example(view)


def settle_quantized_layers(editor: Editor) -> None:
    for layer in editor.each():
        if nodes.QUANTIZED not in layer.meta or nodes.FROZEN in layer.meta:
            continue
        dtype = nodes.dtype(layer)
        layer.meta[nodes.CASTS] = {layer.args[0]: dtype}
        result = _after_lossless_steps(layer, dtype)
        has_kernels = backend.device_choice(value(layer).device).backend == "cuda"
        if not (has_kernels and _take_adapter(editor, layer, result)) and result is not layer:
            _replace(editor, result, layer)
