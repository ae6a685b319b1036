"""Stretches under `no_grad` or `enable_grad`. Patterns move ops, which must not carry one into another mode."""

import itertools

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.nodes import op, value


def _requires_grad(node: Node) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in _torch.pytree.leaves(value(node)))


def _detach_inputs(editor: Editor, start: Node, stretch: list[Node]) -> bool:
    """Makes a stretch compute with gradients on what it computed with them off. False if that is in doubt."""
    inside = set(stretch)
    inputs = sorted({s for node in stretch for s in node.all_input_nodes if s not in inside and _requires_grad(s)})
    # A view or a needless cast of an input still requires a gradient; an op that we cannot read may write to one.
    aliases = list(filter(_requires_grad, stretch))
    if any(not op(alias).name or not inside.issuperset(alias.users) for alias in aliases):
        return False
    if any(not op(user).name for node in (*inputs, *aliases) for user in node.users if user in inside):
        return False
    if any(
        isinstance(node.target, _torch.aten.HigherOrderOperator) or "requires_grad" in node.kwargs for node in stretch
    ):
        return False
    if not all(map(nodes.is_tensor, inputs)):
        return False
    for source in inputs:
        detached = editor.splice(start, lambda x: x.detach(), source)
        editor.redirect(source, detached, inside.intersection(source.users))
    return True


def settle_grad_modes(editor: Editor) -> None:
    """`no_grad` becomes `detach` where it can. What still runs in another mode than the graph is frozen."""
    ambient = enabled = torch.is_grad_enabled()
    switches = [node for node in editor.each() if node.target is _torch.autograd.set_grad_enabled]
    modes = [ambient, *(bool(switch.args[0]) for switch in switches)]
    for before, (start, end) in zip(modes, itertools.pairwise(switches), strict=False):
        if ambient and before and not start.args[0] and end.args[0]:
            stretch = [node for node in editor.each() if start < node < end and node.op != "placeholder"]
            if _detach_inputs(editor, start, stretch):
                editor.graph.erase_node(start)
                editor.graph.erase_node(end)
    for node in editor.each():
        if node.target is _torch.autograd.set_grad_enabled:
            enabled = bool(node.args[0])
        elif enabled != ambient:
            node.meta[nodes.FROZEN] = "it runs with gradients switched " + ("on" if enabled else "off")
