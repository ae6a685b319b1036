"""NumPy scalars, which Dynamo traces as tensors. Patterns need constants, so these become what Python floats are."""

from typing import Any

import torch
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import evaluate, frame, nodes
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.nodes import value


def _pin(placeholder: Node) -> float | None:
    """The value of an input that is an attribute of type `np.float64`. Another value will cause another capture."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    if not isinstance(source, _torch.dynamo.NumpyTensorSource) or not isinstance(source.base, _torch.dynamo.AttrSource):
        return None
    number = frame.value_of(source.base)
    if not isinstance(number, float) or not type(number).__module__.startswith("numpy"):
        return None
    _torch.dynamo.install_guard(source.base.make_guard(_torch.dynamo.EQUALS_MATCH))
    return float(number)


def _result(node: Node) -> Any:
    """`np.sqrt(2 / np.pi)` is traced as an op, whose fake result carries the number unless it is random."""
    if isinstance(node.target, _torch.dynamo.NumpyOperator) and nodes.is_float(node) and not nodes.rank(node):
        args = torch.fx.node.map_arg(node.args, lambda n: evaluate.probe(evaluate.scalar(n)).to(nodes.dtype(n)))
        return node.target(*args)
    return getattr(value(node), "constant", None)


def fold_numpy_scalars(editor: Editor) -> None:
    for node in editor.each():
        if nodes.FROZEN in node.meta:
            continue
        if node.op == "placeholder" and node.users and (number := _pin(node)) is not None:
            with editor.graph.inserting_before(min(node.users)):
                constant = editor.graph.call_function(
                    torch.tensor, (number,), {"dtype": torch.float64, "device": "cpu"}
                )
            constant.meta["example_value"] = value(node)
            editor.redirect(node, constant, node.users)
        if not isinstance(node.target, _torch.dynamo.NumpyFunction | _torch.dynamo.NumpyOperator):
            continue
        sources = node.all_input_nodes
        known = _result(node) if all(evaluate.scalar(source) is not None for source in sources) else None
        if known is not None and not known.dim() and known.is_floating_point():
            node.target, node.args = torch.tensor, (known.item(),)
            node.kwargs = {"dtype": known.dtype, "device": value(node).device}
            for source in sources:
                editor.prune(source)
