"""Turns one captured graph into its fused form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from mfuse import _torch
from mfuse._runtime import backend, dropout_seeds, exception_origin, fused_lookup, held_back, log
from mfuse.fusion.calls import first_call, kv_cache_gradients
from mfuse.fusion.calls.fused_graph import FusedGraph, Implementations, unfused
from mfuse.fusion.calls.profiler_ranges import mark_modules, with_module_ranges
from mfuse.fusion.explain import op_costs, unseen_loss
from mfuse.fusion.explain.fusion_log import FP8, NO_KERNELS, FusionError, Scope
from mfuse.fusion.graph import nodes, spellings
from mfuse.fusion.graph.custom_functions import respell_custom_activations
from mfuse.fusion.graph.editor import copy_graph
from mfuse.fusion.graph.exposure import mark_exposed_results
from mfuse.fusion.graph.function_bodies import mend_function_bodies
from mfuse.fusion.graph.grouped_mm import restore_grouped_mm
from mfuse.fusion.graph.normalize import normalize
from mfuse.fusion.padding.packed_graph import packed_graph_of
from mfuse.fusion.patterns import fp8
from mfuse.fusion.patterns.attention import fuse_attention
from mfuse.fusion.patterns.context import Context, Surroundings
from mfuse.fusion.patterns.delta_rule import fuse_delta_rules
from mfuse.fusion.patterns.experts import fuse_experts
from mfuse.fusion.patterns.feed_forward import fuse_feed_forwards
from mfuse.fusion.patterns.library_attention import fuse_library_attention, note_flex_subgraphs
from mfuse.fusion.patterns.linear import fuse_projections
from mfuse.fusion.patterns.lm_head import fuse_lm_heads
from mfuse.fusion.patterns.lora import fuse_lora
from mfuse.fusion.patterns.mlp import fuse_mlps
from mfuse.fusion.patterns.norm import fuse_norms
from mfuse.fusion.patterns.output_gate import fuse_output_gates
from mfuse.fusion.patterns.qk_norm import fuse_qk_norms
from mfuse.fusion.patterns.residual import fuse_dropout_adds
from mfuse.fusion.patterns.rope import fuse_ropes
from mfuse.fusion.patterns.sdpa import refine_sdpa_calls
from mfuse.fusion.patterns.softmax import fuse_softmaxes
from mfuse.fusion.patterns.unfused import note_function_bodies, report_unfused
from mfuse.fusion.regions import as_captured, compile_regions
from mfuse.fusion.replay import obstacle_in, replayer_for
from mfuse.fusion.replay.saved_copies import with_foreach_writes_noticed
from mfuse.fusion.replay.trials import computes_on_cpu, dry_run

# Consumers come before producers, so that each op knows the dtype in which its result is wanted.
PATTERNS: tuple[tuple[str, Callable[[Context], None]], ...] = (
    ("loss", fuse_lm_heads),
    ("linear-attention", fuse_delta_rules),
    ("attention", fuse_library_attention),
    ("attention", refine_sdpa_calls),
    ("attention", fuse_attention),
    ("softmax", fuse_softmaxes),
    ("rope", fuse_ropes),
    ("experts", fuse_experts),
    ("mlp", fuse_output_gates),
    ("mlp", fuse_mlps),
    ("mlp", fuse_lora),
    ("norm", fuse_norms),
    ("rope", fuse_qk_norms),
    ("dropout-add", fuse_dropout_adds),
    ("mlp", fuse_feed_forwards),
    ("mlp", fuse_projections),
    ("mlp", report_unfused),
)
_IN_FP8 = ((FP8, fp8.note_linear_layers), *PATTERNS, (FP8, fp8.move_to_fp8))
# Written-out attention still gains from SDPA, and the delta rule's op runs on PyTorch's kernels.
_WITHOUT_KERNELS = (("linear-attention", fuse_delta_rules), ("attention", fuse_attention))
_EXPOSED = "it returns a tensor that it also goes on to use"
_KIND_OF_OP = {"softmax": "softmax", "layer_norm": "norm", "rms_norm": "norm", "gelu": "mlp", "silu": "mlp"}


def is_activation(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and not isinstance(value, torch.nn.Parameter)


def _checkpoint(run: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    # Dynamo has made arguments of the body's weights and buffers too. As a checkpoint's, they could not change
    # before the backward pass, as a router's counter does.
    saved = [at for at, each in enumerate(args) if is_activation(each)]
    others = [None if at in saved else each for at, each in enumerate(args)]

    def with_the_rest(_device: Any, *activations: Any) -> Any:
        by_place = dict(zip(saved, activations, strict=True))
        return run(*(by_place.get(at, each) for at, each in enumerate(others)))

    # A checkpoint restores the generators of its arguments' devices.
    tensors = (each for each in args if isinstance(each, torch.Tensor) and not each.is_cpu)
    device = next((torch.empty(0, device=each.device) for each in tensors), None)
    inputs = (args[at] for at in saved)
    return torch.utils.checkpoint.checkpoint(with_the_rest, device, *inputs, use_reentrant=False, **options)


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
            return _checkpoint(run, args, options)

        node.target, node.args, node.kwargs = checkpointed, node.args[1:], {}


def _inside_checkpoint(body: fx.GraphModule, outer: Surroundings) -> Surroundings:
    inner = outer._replace(vocab_sizes=None, break_before=None, break_after=None, is_whole_forward=False)
    return inner._replace(is_selective=lambda: True) if _torch.checkpoint.CONTEXT_KEY in body.meta else inner


def _device_of(graph: fx.Graph) -> torch.device:
    """Where the graph computes. A GPU's graph may have a few numbers on the CPU."""
    devices = [nodes.value(node).device for node in graph.nodes if nodes.is_tensor(node)]
    return next((each for each in reversed(devices) if each.type != "cpu"), torch.device("cpu"))


def _apply_patterns(
    module: fx.GraphModule, graph: fx.Graph, surroundings: Surroundings
) -> tuple[Context, list[fx.Node]]:
    """Also gives the ops as they were. A pattern that fails is left out and reported: the graph must always run."""
    no_kernels = backend.device_choice(_device_of(graph)).fallback_reason
    patterns = (
        *(_WITHOUT_KERNELS if no_kernels else _IN_FP8 if surroundings.in_fp8 else PATTERNS),
        ("compiled", lambda each: compile_regions(each, module)),
    )
    failures: dict[Callable[[Context], None], str] = {}
    while True:
        context = Context(copy_graph(graph), surroundings)
        normalize(context)
        if surroundings.is_whole_forward:
            kv_cache_gradients.tap_cached_results(context)
        context.exposes_results = mark_exposed_results(context)
        context.keep_originals()
        priced = op_costs.price(context.graph)
        if no_kernels:
            context.skip(NO_KERNELS, context.graph.output_node(), f"mfuse's kernels cannot run here: {no_kernels}")
        for node in () if no_kernels else context.each():
            if node.meta.get(nodes.FROZEN) and (kind := _KIND_OF_OP.get(spellings.read(node).name)):
                context.skip(kind, node, node.meta[nodes.FROZEN])
        for kind, pattern in patterns:
            if pattern in failures:
                context.skip(kind, context.graph.output_node(), failures[pattern])
                continue
            try:
                pattern(context)
                context.graph.lint()
            except Exception as error:
                failures[pattern] = f"mfuse failed while looking for it: {exception_origin.headline(error)}"
                break
        else:
            context.failures = list(failures.values())
            return context, priced


def _rewrite(module: fx.GraphModule, surroundings: Surroundings) -> Callable[..., Any]:
    graph = copy_graph(module.graph)
    respell_custom_activations(module, graph)
    note_function_bodies(module, graph)
    note_flex_subgraphs(module, graph)
    restore_grouped_mm(graph)
    restore_checkpoints(module, graph, lambda body: rewrite(body, _inside_checkpoint(body, surroundings)))
    context, priced = _apply_patterns(module, graph, surroundings)
    device, is_pure, costs = _device_of(context.graph), obstacle_in(context.graph) is None, op_costs.by_outcome(priced)
    with_replay = replayer_for(context.graph, device, _EXPOSED if context.exposes_results else None, module.graph)
    uses_cpu = computes_on_cpu(context.graph)
    check = first_call.checker(context, device, uses_cpu=uses_cpu)
    start = context.site("", "", priced[0]) if priced else None
    mark_modules(context.graph, context.module_of)
    may_pack = is_pure and surroundings.is_whole_forward and held_back.allows(held_back.PADDING, device)
    packed = packed_graph_of(module, context.graph) if with_replay and may_pack else None
    for node in context.graph.nodes:
        node.meta.clear()
    fused = fx.GraphModule(module, context.graph)
    log.show("graph", "the fused graph", lambda: fused.code)
    forward = dropout_seeds.pooling(with_module_ranges(fused.forward))
    skips, suspects, failures = context.skips, context.suspects, context.failures
    breaks = [
        dataclasses.replace(found, cost=tuple(dict.fromkeys(context.costs[found])))
        for found in (surroundings.break_before, surroundings.break_after)
        if found is not None
    ]

    refusal = fp8.refusal(device) if surroundings.in_fp8 else None  # the model may have moved since `fuse`

    def report(scope: Scope) -> None:
        if refusal:
            raise FusionError(refusal)
        for found in breaks:
            scope.note_break(found)
        for site, reason in skips:
            scope.note(site, reason)
            if site.kind == NO_KERNELS:  # which is also why the loss is not fused
                unseen_loss.settle(scope.fusion_log)
        scope.fusion_log.suspects += [(scope, *each) for each in suspects]
        for failure in failures:
            scope.fusion_log.warn(failure)
        scope.note_work(start and (start.module, start.source), costs)

    fastest = forward if with_replay is None else with_replay(forward, packed)
    if tapped := kv_cache_gradients.tapped_indexes(context.graph):
        fastest = kv_cache_gradients.with_cache_gradients(
            fastest if with_replay and is_pure else None, forward, tapped, device
        )
    implementations = Implementations(
        fastest, functools.partial(dry_run, forward, device=device, uses_cpu=uses_cpu), as_captured(module)
    )
    return FusedGraph(implementations, report, check, device, is_pure=is_pure).__call__


def _is_in_fp8(module: torch.nn.Module | None) -> bool:
    fused = None if module is None else fused_lookup.forward_of(module)
    return fused is not None and fused.model.fusion_log.precision == FP8


def rewrite(module: fx.GraphModule, surroundings: Surroundings) -> Callable[..., Any]:
    log.show("graph", "a captured graph", lambda: module.code)
    try:
        function = _rewrite(module, surroundings._replace(in_fp8=_is_in_fp8(surroundings.module)))
    except Exception as error:
        if exception_origin.is_from_a_signal(error):
            raise
        function = unfused(as_captured(module), error)
    finally:
        mend_function_bodies(module)
    return with_foreach_writes_noticed(module, function)
