"""Turns one captured graph into its fused form."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from mfuse import _torch
from mfuse.fusion.graph import nodes, spellings
from mfuse.fusion.graph.custom_functions import respell_custom_activations
from mfuse.fusion.graph.exposure import mark_exposed_results
from mfuse.fusion.graph.grouped_products import restore_grouped_products
from mfuse.fusion.graph.normalize import normalize
from mfuse.fusion.ledger import running
from mfuse.fusion.patterns.adapters import fuse_adapters
from mfuse.fusion.patterns.attention import fuse_attention
from mfuse.fusion.patterns.context import Context, Surroundings
from mfuse.fusion.patterns.feed_forward import fuse_feed_forwards
from mfuse.fusion.patterns.head import fuse_heads
from mfuse.fusion.patterns.head_norm import join_head_norms
from mfuse.fusion.patterns.linear import fuse_projections
from mfuse.fusion.patterns.mlp import fuse_mlps
from mfuse.fusion.patterns.norm import fuse_norms
from mfuse.fusion.patterns.residual import fuse_dropout_adds
from mfuse.fusion.patterns.rope import fuse_ropes
from mfuse.fusion.patterns.sdpa import refine_sdpa_calls
from mfuse.fusion.patterns.softmax import fuse_softmaxes
from mfuse.fusion.patterns.unfused import note_function_bodies, report_unfused
from mfuse.fusion.places import mark_modules, with_module_ranges
from mfuse.fusion.replay import replayer_for

# Consumers come before producers, so that each op knows the dtype in which its result is wanted.
PATTERNS: tuple[tuple[str, Callable[[Context], None]], ...] = (
    ("loss", fuse_heads),
    ("attention", refine_sdpa_calls),
    ("attention", fuse_attention),
    ("softmax", fuse_softmaxes),
    ("rope", fuse_ropes),
    ("mlp", fuse_mlps),
    ("mlp", fuse_adapters),
    ("norm", fuse_norms),
    ("rope", join_head_norms),
    ("dropout-add", fuse_dropout_adds),
    ("mlp", fuse_feed_forwards),
    ("mlp", fuse_projections),
    ("mlp", report_unfused),
)
_KIND_OF_OP = {"softmax": "softmax", "layer_norm": "norm", "rms_norm": "norm", "gelu": "mlp", "silu": "mlp"}


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def restore_checkpoints(
    module: fx.GraphModule, graph: fx.Graph, prepare: Callable[[fx.GraphModule], Callable[..., Any]]
) -> None:
    """Dynamo only tags a checkpointed region, for a compiler to act on. Here it must really be recomputed."""
    for node in list(graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint)):
        body = getattr(module, node.args[0].target)
        run = prepare(body)
        key = _torch.checkpoint.CONTEXT_KEY
        options = {"context_fn": body.meta[key]} if key in body.meta else {}

        def checkpointed(*args: Any, run: Any = run, options: Any = options) -> Any:
            return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, **options)

        node.target, node.args, node.kwargs = checkpointed, node.args[1:], {}


def _apply_patterns(graph: fx.Graph, surroundings: Surroundings) -> Context:
    """A pattern that fails is left out and reported: the graph must always run."""
    failures: dict[Callable[[Context], None], tuple[str, str]] = {}
    while True:
        context = Context(_copy(graph), surroundings)
        normalize(context)
        context.exposes_results = mark_exposed_results(context)
        for node in context.each():
            if node.meta.get(nodes.FROZEN) and (kind := _KIND_OF_OP.get(spellings.read(node).name)):
                context.skip(kind, node, node.meta[nodes.FROZEN])
        for kind, pattern in PATTERNS:
            if pattern in failures:
                context.skip(kind, context.graph.output_node(), failures[pattern][1])
                continue
            try:
                pattern(context)
                context.graph.lint()
            except Exception as error:
                failures[pattern] = kind, f"mfuse failed while looking for it: {type(error).__name__}: {error}"
                break
        else:
            return context


def rewrite(module: fx.GraphModule, surroundings: Surroundings) -> Callable[..., Any]:
    graph = _copy(module.graph)
    respell_custom_activations(module, graph)
    note_function_bodies(module, graph)
    inner = surroundings._replace(vocabularies=None, break_before=None, break_after=None, is_whole_forward=False)
    restore_checkpoints(module, graph, lambda body: rewrite(body, inner))
    context = _apply_patterns(graph, surroundings)
    restore_grouped_products(context.graph)
    with_replay = None if context.exposes_results else replayer_for(context.graph)
    mark_modules(context.graph, context.module_of)
    for node in context.graph.nodes:
        node.meta.clear()
    forward = with_module_ranges(fx.GraphModule(module, context.graph).forward)
    forward = forward if with_replay is None else with_replay(forward)
    skips = context.skips
    breaks = [
        dataclasses.replace(found, cost=tuple(dict.fromkeys(context.costs[found])))
        for found in (surroundings.break_before, surroundings.break_after)
        if found is not None
    ]
    if not skips and not breaks:
        return forward

    def report_and_run(*args: Any) -> Any:
        if running.scope is not None:
            for found in breaks:
                running.scope.note_break(found)
        for site, reason in skips:
            site.skip(reason)
        return forward(*args)

    return report_and_run
