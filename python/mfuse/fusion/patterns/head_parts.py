"""Heads that are cut into runs of columns, or joined from them, as in latent attention."""

import itertools
from typing import Any

from torch import Tensor
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import escapes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns.context import Context
from mfuse.ops import head_parts
from mfuse.ops._layout import as_dtype

_BLANKS = ("new_empty", "empty_like", "new_zeros", "zeros_like", "zeros")


def column_parts(whole: Node) -> list[Node] | None:
    """The pieces that it is cut into, if they tile its columns and nothing else uses it."""
    users = [part for user in whole.users for part in (user.users if op(user).name in ("split", "chunk") else [user])]
    ranges = {part: found[1:] for part in users if (found := nodes.column_range(part)) and found[0] is whole}
    parts = sorted(ranges, key=ranges.__getitem__)
    edges = [0, *(ranges[part][1] for part in parts)]
    tiles = [ranges[part][0] for part in parts] == edges[:-1] and nodes.equal(edges[-1], shape(whole)[-1])
    return parts if tiles and len(parts) == len(users) else None


def _are_heads(node: Any) -> bool:
    return nodes.is_float(node) and nodes.rank(node) == 4 and isinstance(shape(node)[-1], int)


def _assigned_columns(node: Node) -> range | None:
    """For `x[..., start:stop] = y`."""
    call = op(node)
    if call.name != "assign" or not isinstance(call.index, tuple) or set(node.all_input_nodes) != {call.x, call.value}:
        return None
    *leading, last = call.index
    if leading not in ([Ellipsis], [slice(None)] * 3) or not isinstance(last, slice) or last.step not in (None, 1):
        return None
    return range(*last.indices(shape(node)[-1]))


def _two_parts(node: Node) -> list[Node] | None:
    """From left to right, if they are concatenated, or written into a blank tensor that they fill."""
    call = op(node)
    if call.name == "cat":
        is_pair = isinstance(call.parts, list | tuple) and len(call.parts) == 2
        return list(call.parts) if is_pair and nodes.is_last_axis(call.dim, node) else None
    earlier, later = _assigned_columns(call.x), _assigned_columns(node)
    if not earlier or not later or len(call.x.users) > 1 or op(op(call.x).x).name not in _BLANKS:
        return None
    order = 1 if earlier.start < later.start else -1
    (left, right), parts = [earlier, later][::order], [op(call.x).value, call.value][::order]
    fits = all(_are_heads(part) and shape(part)[-1] == len(run) for part, run in zip(parts, (left, right), strict=True))
    return parts if fits and (left.start, left.stop, right.stop) == (0, right.start, shape(node)[-1]) else None


def _one_head(part: Node, joined: Node, axis: int) -> Node | None:
    """The single head of which `part` is a repetition, or that is broadcast into `joined`."""
    head = op(part).x if op(part).name in ("expand", "expand_as", "repeat", "repeat_interleave") else part
    wanted = [1 if at == axis else size for at, size in enumerate((*shape(joined)[:-1], shape(part)[-1]))]
    is_repeated = not nodes.equal(shape(joined)[axis], 1)
    return head if is_repeated and nodes.same_shape(shape(head), wanted) else None


def _join(context: Context, joined: Node, own: Node, shared: Node, axis: int, shared_first: bool) -> bool:
    dtype = nodes.needed_dtype(joined)
    if nodes.dtype(own) != dtype or not nodes.same_shape(shape(own)[:-1], shape(joined)[:-1]):
        return False
    if not head_parts.can_join([shape(own)[-1], shape(shared)[-1]], dtype):
        return False

    def joined_heads(own: Tensor, shared: Tensor) -> Tensor:
        own, shared = (as_dtype(each if axis == 1 else each.transpose(1, 2), dtype) for each in (own, shared))
        out = head_parts.join_heads(own, shared, shared_first)
        return out if axis == 1 else out.transpose(1, 2)

    casts, example = {own: dtype, shared: dtype}, value(joined).to(dtype)
    fused = context.call(joined, joined_heads, (own, shared), example, casts, module=context.module_of(joined))
    context.replace_fused(joined, fused)
    return True


def join_shared_heads(context: Context) -> None:
    """Each head's own columns beside columns that all heads share."""
    for joined in filter(_are_heads, context.each("cat", "assign")):
        parts = _two_parts(joined)
        if parts is None or not all(map(_are_heads, parts)):
            continue
        for side, axis in itertools.product((1, 0), (1, 2)):
            shared = _one_head(parts[side], joined, axis)
            if shared is not None and _join(context, joined, parts[1 - side], shared, axis, side == 0):
                break


def _ends_in_a_kernel(part: Node) -> bool:
    """In one that Inductor cannot take over, and so one whose gradient it could not join for free."""
    users = [user for user, _ in nodes.consumers(part, nodes.is_rearrangement)]
    return len(users) == 1 and nodes.MODULE in users[0].meta and nodes.PLAIN_FORM not in users[0].meta


def split_heads(context: Context) -> None:
    """Lets the kernels that read the parts of a head write their gradients side by side."""
    for whole in filter(_are_heads, context.each()):
        parts = column_parts(whole)
        if not parts or len(parts) < 2 or any(map(escapes, parts)) or not any(map(_ends_in_a_kernel, parts)):
            continue
        widths, first = tuple(shape(part)[-1] for part in parts), min(whole.users)
        examples, module = tuple(map(value, parts)), context.module_of(first)
        results = context.call(first, head_parts.split_heads, (whole, widths), examples, module=module)
        for index, part in enumerate(parts):
            context.replace(part, context.item(results, index))
