"""Hands what no pattern has claimed to Inductor, so that a fused block is never behind a compiled one.

A region is a stretch of memory-bound ops between the GEMMs and our kernels. GEMMs, random draws, sorts and writes in
place stay outside it, and so run as they would without it. FlexAttention, which has a kernel only where it is
compiled, is a region by itself.

    steps.py        which nodes may be in a region
    partition.py    which of them go together, and whether that pays
    region.py       the autograd function that takes their place
    passes.py       its forward and backward pass
    variants.py     a pass, compiled for each layout of its tensors
    last_resort.py  what FlexAttention gets where all this fails
"""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse import _torch
from mfuse._torch import inductor
from mfuse.fusion.explain import op_costs
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import copy_nodes
from mfuse.fusion.graph.live_backward import LIVE, checks_of
from mfuse.fusion.graph.nodes import value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.regions.last_resort import compiled_as_a_whole
from mfuse.fusion.regions.partition import Group, regions_of
from mfuse.fusion.regions.region import Outline, Region
from mfuse.fusion.regions.steps import Kind

VARIABLE = "MFUSE_COMPILE"
_MAX_NAMED_OPS = 6
_PLAIN_NAMES = {"getitem": "index", "autograd_function_apply": "autograd.Function"}


def is_turned_on() -> bool:
    setting = os.environ.get(VARIABLE) or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, not {setting!r}")
    return setting == "1"


def _as_module(
    root: fx.GraphModule, inputs: Sequence[Node], members: Sequence[Node], outs: Sequence[Node], *, is_plain: bool
) -> fx.GraphModule:
    """With `is_plain`, it has PyTorch's ops in place of our kernels, and does the casts that its users would."""
    graph, copies = copy_nodes(inputs, members)
    for node in members:
        if is_plain and nodes.PLAIN_FORM in node.meta:
            copies[node].target = node.meta[nodes.PLAIN_FORM].function
    for out in outs if is_plain else ():
        if (dtype := nodes.needed_dtype(out)) != nodes.dtype(out):
            copies[out] = graph.call_method("to", (copies[out], dtype))
    graph.output([copies[out] for out in outs])
    return fx.GraphModule(root, graph)


def _kept_by_functions(members: Sequence[Node], inputs: Sequence[Node]) -> list[int]:
    """The inputs that an autograd function's `ctx` is computed from. A changed backward pass may read all of it."""
    calls = [node for node in members if LIVE in node.meta and node.meta[LIVE].context.held]
    sources = set(nodes.reachable(calls, lambda node: node.all_input_nodes if node in members else ()))
    return [index for index, node in enumerate(inputs) if node in sources]


def _memory_of(node: Node) -> int:
    return _torch.tensors.storage_of(value(node))


def _shared_memory(graph: fx.Graph) -> set[int]:
    """That of the tensors which the caller holds too, apart from those that a norm is known to save."""
    ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    dense = (node for node in ends if nodes.is_tensor(node) and value(node).layout == torch.strided)
    saved = (each for node in graph.nodes for each in node.meta.get(nodes.SAVES, ()))
    return set(map(_memory_of, dense)) - set(map(_memory_of, saved))


def _region(
    root: fx.GraphModule, members: Sequence[Node], outs: Sequence[Node], sites: list[Site], shared: Collection[int] = ()
) -> tuple[Region, list[Node]]:
    """Also gives its inputs."""
    inside = set(members)
    inputs = list(dict.fromkeys(source for node in members for source in node.all_input_nodes if source not in inside))
    plain, uncompiled = (_as_module(root, inputs, members, outs, is_plain=each) for each in (True, False))
    is_attention = any(inductor.is_flex_attention(node.target) for node in members)
    exposed = [index for index, node in enumerate(inputs) if nodes.is_tensor(node) and _memory_of(node) in shared]
    ops = [nodes.name_of(node) for node in members]
    outline = Outline(list(map(value, inputs)), list(map(value, outs)), exposed, ops, sites, is_attention)
    fallback = compiled_as_a_whole(uncompiled) if is_attention else uncompiled.forward
    return Region(plain.forward, fallback, outline), inputs


def _replace(
    context: Context,
    root: fx.GraphModule,
    members: Sequence[Node],
    outs: Sequence[Node],
    last: Node,
    sites: list[Site],
    shared: Collection[int] = (),
) -> None:
    (region, inputs), inside = _region(root, members, outs, sites, shared), set(members)
    sites[0].cost = op_costs.take_costs(members)

    region.stale_checks, region.also_needed = checks_of(members), _kept_by_functions(members, inputs)

    def compiled_region(*inputs: Any) -> Sequence[Tensor]:
        return region(*inputs)

    results = context.call(last, compiled_region, inputs, tuple(map(value, outs)), module=sites[0].module)
    if nodes.FROZEN in last.meta:  # FlexAttention, which has not moved
        results.meta[nodes.FROZEN] = last.meta[nodes.FROZEN]
    for index, out in enumerate(outs):
        context.redirect(out, context.item(results, index), [user for user in out.users if user not in inside])
    # Views of a result may have stood before the region's last step, though nothing has used them by then.
    items = list(results.users)
    early = nodes.reachable(items, lambda node: (user for user in node.users if user < results))
    for node in reversed([*items, *(node for node in early if node not in items)]):
        results.append(node)
    for node in reversed(members):
        if not node.users:  # a subgraph may serve another call too
            context.graph.erase_node(node)


def _sites(context: Context, group: Group) -> list[Site]:
    steps = [step for step in reversed(group.steps) if step.kind is not Kind.FREE]
    kernels = [step.node.meta[nodes.PLAIN_FORM].site for step in steps if step.kind is Kind.KERNEL]
    own = [step.node for step in steps if step.kind is not Kind.KERNEL]
    names = (_PLAIN_NAMES.get(name, name) for name in map(nodes.name_of, own))
    listed = list(dict.fromkeys([*(site.kind for site in kernels), *names]))
    detail = ", ".join(listed[:_MAX_NAMED_OPS] + ["..."] * (len(listed) > _MAX_NAMED_OPS))
    if not own:
        return [Site("compiled", kernels[0].module, kernels[0].source, detail, kernels[0].ordinal), *kernels]
    return [context.site("compiled", detail, *own), *kernels]


def _flex_members(context: Context, call: Node, results: int) -> tuple[list[Node], list[Node]]:
    """The nodes of a region for the call, and among them new ones for at least so many of its results."""
    subgraphs = [source for source in call.all_input_nodes if source.op == "get_attr"]
    # The backward pass needs the second result, each row's log-sum. Inductor has the others only on demand.
    outs = [context.item(call, index) for index in range(max(results, 1 + value(call)[0].requires_grad))]
    return sorted([*subgraphs, call, *outs]), outs


def flex_attention_region(
    context: Context, root: fx.GraphModule, call: Node, results: int
) -> tuple[Region, list[Node]]:
    """For a fused op to fall back on, with its inputs. It is compiled only if it runs. The graph stays as it is."""
    members, outs = _flex_members(context, call, results)
    found = _region(root, members, outs, [context.site("compiled", "flex_attention", call)])
    for out in outs:
        context.graph.erase_node(out)
    return found


def _keep_flex_attention(context: Context, root: fx.GraphModule) -> None:
    for node in context.each():
        if inductor.is_flex_attention(node.target) and not _torch.tensors.is_transformed(value(node)[0]):
            taken: list[Any] = list(node.users)
            members, outs = _flex_members(context, node, max([1, *(item.args[1] + 1 for item in taken)]))
            for item in taken:
                context.replace(item, outs[item.args[1]])
            _replace(context, root, members, outs, node, [context.site("compiled", "flex_attention", node)])


def as_captured(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph with nothing fused. FlexAttention must not lose its kernel even then."""
    bodies = (each for each in module.modules() if isinstance(each, fx.GraphModule))
    has_flex = any(inductor.is_flex_attention(node.target) for body in bodies for node in body.graph.nodes)
    return compiled_as_a_whole(module) if has_flex else module.forward


def compile_regions(context: Context, root: fx.GraphModule) -> None:
    """`root` holds the graph's subgraphs."""
    groups = regions_of(context.graph, root, context.surroundings) if is_turned_on() else []
    if any(value(group.outputs[0]).is_cuda for group in groups):
        with contextlib.suppress(Exception):  # it only saves time, and a region will report the cause
            inductor.warm_up()
    shared = _shared_memory(context.graph) if groups else set()
    for group in groups:
        _replace(context, root, group.members, group.outputs, group.last, _sites(context, group), shared)
    _keep_flex_attention(context, root)
