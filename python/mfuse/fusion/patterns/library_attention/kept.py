"""What the patterns for libraries' attention share: when a call keeps its own kernel, and how another replaces it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.context import Context
from mfuse.ops.attention import flash

WHY_KEPT = "mfuse_why_kept"  # in the meta of a call


class Kept(Exception):
    """The message says why."""


def results_used(call: Node) -> dict[int, list[Node]]:
    """For a call that gives a tuple: the nodes that take each of its results."""
    used: dict[int, list[Node]] = {}
    for user in call.users:
        if user.target is not operator.getitem or not isinstance(index := user.args[1], int):
            raise Kept("its results are passed on together")
        used.setdefault(index, []).append(user)
    return used


def check_tensors(call: Node, sources: Sequence[Node], device: torch.device) -> None:
    if nodes.FROZEN in call.meta:
        raise Kept(call.meta[nodes.FROZEN])
    for example in map(nodes.value, filter(nodes.is_tensor, sources)):
        if type(example) is not _torch.fake.FakeTensor or example.is_nested or example.device != device:
            raise Kept("one of its tensors is nested, of a subclass such as DTensor, or on another device")


def check_kernel(shapes: Sequence[Sequence[Any]], dtype: torch.dtype, device: torch.device) -> None:
    """The shapes are the query's, the key's and the value's, as [batch, heads, positions, width]."""
    query, key, value = shapes
    if not nodes.guard_same_shape(query[:1], key[:1]) or not nodes.guard_same_shape(key[:3], value[:3]):
        raise Kept("its key or value is broadcast over the batch or the heads")
    if any(nodes.equal(size, 0) for shape in shapes for size in shape) or nodes.equal(query[2], 1):
        raise Kept("it is empty, or has a single query")
    if int(query[1]) % int(key[1]) or int(query[3]) != int(key[3]):
        raise Kept("its key does not fit its query")
    samples = (torch.empty((1, int(heads), 1, int(width)), dtype=dtype, device=device) for _, heads, _, width in shapes)
    if why := flash.kernel_obstacle(*samples):
        raise Kept(why)


def replace_call(
    context: Context, call: Node, results: Sequence[Node], fused: Node, between: Sequence[Node] = ()
) -> None:
    """`results` have the value of `fused`, and nothing else uses the call or the steps `between`."""
    subgraphs = [source for source in call.all_input_nodes if source.op == "get_attr"]
    for result in results:
        context.replace_fused(result, fused)
    for node in (*reversed(between), call, *subgraphs):
        context.prune(node)
