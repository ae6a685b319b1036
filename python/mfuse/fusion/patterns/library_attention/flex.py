"""A call of FlexAttention whose `score_mod` we have, and whose mask may give each query one interval of keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse import _torch
from mfuse._torch import attention_calls
from mfuse.fusion import regions
from mfuse.fusion.calls.block_masks import BlockMaskReader
from mfuse.fusion.calls.flex_call import FlexCall
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import as_function
from mfuse.fusion.graph.nodes import shape, value
from mfuse.fusion.patterns import attention_axes
from mfuse.fusion.patterns.attention_axes import Operand, arrange
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.library_attention import kept, score_mod
from mfuse.fusion.patterns.library_attention.flex_sinks import Sinks, read_sinks
from mfuse.fusion.patterns.library_attention.kept import Kept
from mfuse.fusion.patterns.library_attention.mask_mod import MaskMod
from mfuse.ops.attention import flash

_ROOT = "mfuse_root"  # in the meta of a call: the module that holds its subgraphs
_AXES = "bhtd"


def note_flex_subgraphs(module: fx.GraphModule, graph: fx.Graph) -> None:
    """`graph` is a copy of the module's."""
    for node in graph.nodes:
        if _torch.inductor.is_flex_attention(node.target):
            node.meta[_ROOT] = module


def _check_tables(call: attention_calls.FlexArguments) -> None:
    sources = (*call.tables, *call.mask_inputs)
    if any(source.op != "placeholder" for source in filter(nodes.is_tensor, sources)):
        raise Kept("each layer makes its own BlockMask, and reading each would stall the host. Make it once, outside")
    if not all(nodes.is_tensor(source) or isinstance(value(source), torch.SymInt) for source in sources):
        raise Kept("its mask_mod closes over a number that is no integer")
    counts, (batch, heads, *_) = shape(call.tables[0]), shape(call.query)
    ranks = list(map(nodes.rank, call.tables))
    is_regular = ranks in ([3, 4], [3, 4, 3, 4]) and all(
        nodes.guard_same_shape(shape(each)[:2], counts[:2]) for each in call.tables
    )
    fits_batch = nodes.equal(counts[0], 1) or nodes.guard_same_shape(counts[:1], [batch])
    if not (is_regular and fits_batch and int(counts[1]) in (1, int(heads))):
        raise Kept("its BlockMask was made for another batch size or number of heads")


def _reader(call: attention_calls.FlexArguments, mask: MaskMod) -> BlockMaskReader | None:
    if not call.has_block_mask and mask.hides_nothing:
        return None
    _check_tables(call)
    height, width = (int(value(size)) for size in call.block_size)
    return BlockMaskReader(mask.intervals, len(call.tables), (height, width), mask.fingerprint)


def _before_repeats(call: attention_calls.FlexArguments) -> tuple[Operand, Operand]:
    """Transformers repeats grouped heads unless their number is a power of two."""
    given = Operand(call.key, _AXES), Operand(call.value, _AXES)
    key, values = (attention_axes.trace_back(each, "h", scales=False)[0] for each in given)
    heads = [shape(each.node)[each.axes.index("h")] for each in (key, values)]
    return (key, values) if nodes.equal(*heads) and not nodes.equal(heads[0], shape(call.key)[1]) else given


def _as_written(
    context: Context, node: Node, call: attention_calls.FlexArguments, results: list[Node], sinks: Sinks | None
) -> tuple[Callable[..., Tensor], list[Node]]:
    """A function of the query, the key, the value, and the other nodes that this returns."""
    region, inputs = regions.flex_attention_region(context, node.meta[_ROOT], node, len(results))
    operands, heads = (call.query, call.key, call.value), int(shape(call.key)[1])
    others = [each for each in inputs if each not in operands]
    order = [[*operands, *others].index(each) for each in inputs]
    steps = sinks.steps if sinks else []
    later = list({each: None for step in steps for each in step.all_input_nodes if each not in (*steps, *results)})
    finish, count = as_function([*results, *later], steps, steps[-1:] or results), len(results)
    first_later = len(others)

    def as_written(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        given = q, flash.repeat_heads(k, heads), flash.repeat_heads(v, heads), *rest
        return finish(*region(*(given[at] for at in order))[:count], *rest[first_later:])[0]

    return as_written, [*others, *later]


def _drop_blank_tables(context: Context, call: Node) -> None:
    """Without a BlockMask, each call makes tables of one block: in a row of small ops, some in place or under vmap."""
    tables = [each for each in call.all_input_nodes if nodes.is_tensor(each) and not nodes.is_float(each)]
    call.args = tuple(each for each in call.all_input_nodes if each not in tables)
    made = nodes.reachable(tables, lambda node: node.all_input_nodes)
    stretch = [node for node in context.graph.nodes if made[0] <= node <= made[-1]]
    neighbours = {each for node in stretch for each in (*node.users, *node.all_input_nodes)}
    if neighbours <= set(stretch) and all(node.op != "placeholder" for node in stretch):
        for node in reversed(stretch):
            context.graph.erase_node(node)


def fuse_flex_attention(context: Context, node: Node) -> None:
    call, root, example = attention_calls.read_flex(node), node.meta[_ROOT], value(node)[0]
    operands, used = (call.query, call.key, call.value), kept.results_used(node)
    if call.backend == "FLASH":
        raise Kept("its kernel_options ask for FlashAttention-4")
    if sorted(used) not in ([0], [0, 1]) or any(len(each) > 1 for each in used.values()):
        raise Kept("its log-sum-exp or its largest scores are used")
    results = [used[index][0] for index in sorted(used)]
    sinks = read_sinks(*results) if len(results) > 1 else None
    if not isinstance(call.scale, int | float):
        raise Kept("its scale is not a constant")
    if any(nodes.dtype(each) not in (example.dtype, torch.float32) for each in operands):
        raise Kept("its key or value has another dtype than its query")
    kept.check_tensors(node, node.all_input_nodes, example.device)
    factor, cap = score_mod.scale_and_cap(getattr(root, call.score_mod).graph)
    mask = MaskMod(getattr(root, call.mask_mod).graph)
    kept.check_kernel(list(map(shape, operands)), example.dtype, example.device)
    reader = _reader(call, mask)

    site, (key, values) = context.site("attention", "flex_attention", node), _before_repeats(call)
    as_written, others = _as_written(context, node, call, results, sinks) if reader else (None, [])
    has_rows = mask.depends_on_batch or not nodes.equal(shape(call.tables[0])[0], 1)
    result = sinks.steps[-1] if sinks else results[0]
    flex_call = FlexCall(
        reader, has_rows, example.dtype, nodes.dtype(result), call.scale * factor, cap, as_written, site
    )
    key_axes, value_axes = key.axes, values.axes

    def fused_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        return flex_call.run(q, arrange(k, key_axes, _AXES), arrange(v, value_axes, _AXES), *rest)

    tensors, sources = (call.query, key.node, values.node), [*call.tables, *call.mask_inputs] if reader else []
    casts = dict.fromkeys(tensors, example.dtype)
    arguments = *tensors, sinks and sinks.logits, sources, others
    fused = context.call(
        result if sinks else node, fused_attention, arguments, value(result), casts, module=site.module
    )
    if reader is None:
        _drop_blank_tables(context, node)
    kept.replace_call(context, node, [result], fused, between=sinks.steps if sinks else ())
