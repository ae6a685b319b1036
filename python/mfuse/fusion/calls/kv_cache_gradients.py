"""Lets a block that fills a key-value cache keep its tape, though attention's gradient belongs to the cached tensors.

The cached keys and values are results that the block goes on to use, which a tape cannot have. But hardly anyone looks
at their gradient. So the block reads the tensors that they were copied from, through a `_tap` that does nothing, and a
`_Switch` stands behind its other results. If the backward pass finds the copies watched, the switch runs the block
again with real copies at the taps, and sends their gradients to the cached tensors.

The block cannot run again if a mask or a weight has been overwritten since. Then the gradients at the taps come from a
first backward pass over what was saved. They also take their usual way, so only what is added to them, or changed by a
hook, goes on from the cached tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import GradientEdge
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse.fusion.capture import kv_cache
from mfuse.fusion.checkpointing.recompute_state import RecomputeState, can_be_kept
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor, escapes
from mfuse.fusion.graph.nodes import op, value
from mfuse.fusion.replay.program import attention_gradients, is_a_replay
from mfuse.fusion.replay.saved_copies import Copy, Writes, is_hidden_state
from mfuse.ops._autograd import gradients, start_at

Function = Callable[..., Sequence[Tensor]]


def _tap(x: Tensor, index: int, dtype: torch.dtype, has_other_uses: bool) -> Tensor:
    if this_thread.kv_copies is None:
        if this_thread.kv_edges is not None and x.requires_grad and torch.is_grad_enabled():
            x = x.view_as(x) if has_other_uses or x.is_leaf else x
            this_thread.kv_edges[index] = GradientEdge(x.grad_fn, x.output_nr)  # type: ignore[arg-type]
        return x
    copy = this_thread.kv_copies[index] = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return copy.to(x.dtype)


def _through_copies(op_by_op: Function, inputs: Sequence[Any]) -> list[Tensor]:
    """The results, of which the cached ones are what attention has read."""
    copies: dict[int, Tensor] = {}
    outer, this_thread.kv_copies = this_thread.kv_copies, copies
    try:
        return [copies.get(index, result) for index, result in enumerate(op_by_op(*inputs))]
    finally:
        this_thread.kv_copies = outer


def _is_cached(node: Node) -> bool:
    frames = nodes.frames_in(node.meta.get("stack_trace") or "")
    return op(node).name in ("clone", "to") and bool(frames) and frames[-1][0] == kv_cache.__file__


def tap_cached_results(editor: Editor) -> None:
    """Only if the other results are new tensors that the graph does not use. Otherwise it has no tape to keep."""
    results: Any = editor.graph.output_node().args[0]
    if not isinstance(results, list | tuple) or not all(map(nodes.is_tensor, results)):
        return
    cached: list[Node] = [node for node in results if _is_cached(node)]
    if not cached:
        return
    inputs = filter(nodes.is_tensor, editor.graph.find_nodes(op="placeholder"))
    storages = {_torch.tensors.storage_of(value(node)) for node in results}
    if len(storages - {_torch.tensors.storage_of(value(node)) for node in inputs}) < len(results):
        return
    for result in results:
        used = set(nodes.gradient_path(result)[:-1]).intersection(results)
        if used if result in cached else used.difference(cached):
            return
    for copy in cached:
        source, dtype = op(copy).x, nodes.dtype(copy)
        tap = editor.call(copy, _tap, (source, results.index(copy), dtype, len(source.users) > 1), value(source))
        read = tap if dtype == nodes.dtype(source) else editor.splice(copy, lambda x, to=dtype: x.to(to), tap)
        editor.redirect(copy, read, [user for user in copy.users if user.op != "output"])
        if escapes(read, reordered=True):
            users = list(read.users)
            editor.redirect(read, editor.splice(copy, lambda x: x.contiguous(), read), users)


def tapped_indexes(graph: fx.Graph) -> list[int]:
    return [node.args[1] for node in graph.find_nodes(op="call_function", target=_tap)]


class _Watch:
    """Tells whether anyone could see a cached tensor's gradient. Its hooks outlive it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._hooks = _torch.autograd.hook_table(tensor)

    def is_watched(self) -> bool:
        tensor = self._tensor()
        # Nothing tells which tensors `autograd.grad` has been asked about.
        return bool(self._hooks) or (
            tensor is not None and (tensor.retains_grad or not _torch.autograd.reaches_all_leaves())
        )


def _versions(inputs: Sequence[Any]) -> list[int]:
    return [_torch.tensors.version(each) for each in inputs if isinstance(each, Tensor) and not each.is_inference()]


def _kept(inputs: Sequence[Any], free: Sequence[int], writes: Writes) -> list[Any]:
    """The inputs, with copies of the `free` ones, which the caller may overwrite. The graph has mostly made one."""
    kept, (source, made) = list(inputs), writes.latest or (None, None)
    for index in free:
        copy = made() if made is not None and source == id(inputs[index]) else None
        kept[index] = copy or Copy(writes, True, inputs[index])
    return kept


def _take_off_again(node: Any, at: int, sent: Tensor) -> None:
    """After the tensor's hooks have seen it, and in this backward pass only."""

    def without(grads: tuple[Any, ...]) -> tuple[Any, ...]:
        return *grads[:at], -sent if grads[at] is None else grads[at] - sent, *grads[at + 1 :]

    _torch.autograd.queue_callback(node.register_prehook(without).remove)


def _from_what_was_saved(ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """The cached tensors' gradients."""
    passed, cached = ctx.next_functions[: len(grads)], ctx.next_functions[len(grads) : ctx.count]
    if is_a_replay(node := passed[0][0]):
        found = attention_gradients(node, dict(zip(ctx.passed, grads, strict=True)), ctx.cached)
    else:
        ends = [(GradientEdge(*edge), grad) for edge, grad in zip(passed, grads, strict=True) if grad is not None]
        outs, out_grads = [edge for edge, _ in ends], [grad for _, grad in ends]
        taps = [ctx.edges[index] for index in ctx.cached]
        found = torch.autograd.grad(outs, taps, out_grads, True, torch.is_grad_enabled(), allow_unused=True)
    for edge, grad in zip(cached, found, strict=True):
        if grad is not None:
            _take_off_again(edge[0], edge[1], grad)
    return found


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> Any:
        """`tensors` are the graph's results and then its inputs. Returns the results that are passed on."""
        ctx.op_by_op, ctx.state, ctx.passed, ctx.cached, ctx.watches, ctx.inputs, ctx.writes, ctx.edges = call
        ctx.count = len(ctx.passed) + len(ctx.cached)
        ctx.versions = _versions(ctx.inputs)
        ctx.set_materialize_grads(False)
        return tuple([each.detach() for each in tensors[: len(ctx.passed)]])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, watches = ctx.inputs, ctx.watches
        ctx.writes.look()
        if not _torch.autograd.keeps_graph():
            ctx.inputs = ctx.watches = None
        if inputs is None or not any([watch.is_watched() for watch in watches]):  # noqa: C419
            return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads))
        if _versions(inputs) != ctx.versions:
            sent = _from_what_was_saved(ctx, grads) if any(grad is not None for grad in grads) else ()
            return None, *grads, *sent, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads) - len(sent))
        with ctx.state.restored():
            inputs = [each.unpack() if type(each) is Copy else each for each in inputs]
            wanted = ctx.needs_input_grad[1 + ctx.count :]
            starts = [start_at(each) if is_wanted else None for each, is_wanted in zip(inputs, wanted, strict=True)]
            aliases = [each if start is None else start for each, start in zip(inputs, starts, strict=True)]
            results = _through_copies(ctx.op_by_op, aliases)
        copies = [results[index] for index in ctx.cached]
        # What reaches the copies goes on from the cached tensors. A second derivative does pass through here.
        stops = [copy.grad_fn.register_hook(lambda *_: (None,)) for copy in copies if copy.grad_fn is not None]
        found = gradients([results[index] for index in ctx.passed], [*copies, *starts], grads)
        for stop in stops:
            stop.remove()
        return None, *[None] * len(grads), *found


def with_cache_gradients(tape: Any, op_by_op: Function, tapped: list[int], device: torch.device) -> Function:
    """`tape` comes from `replayer_for`. It is None for a graph that has none, or that cannot be run twice."""
    free: list[int] | None = None  # the hidden states among the inputs that PyTorch would not save

    def run(*inputs: Any) -> Sequence[Tensor]:
        nonlocal free
        if tape is None or not can_be_kept(device):
            return _through_copies(op_by_op, inputs)
        state, guard = RecomputeState(device), tape.overwrite_guard
        guard.writes.latest = None
        edges: dict[int, GradientEdge] = {}
        outer, this_thread.kv_edges = this_thread.kv_edges, edges
        try:
            results = list(tape(*inputs))
        finally:
            this_thread.kv_edges = outer
        cached = [index for index in tapped if results[index].requires_grad]
        passed = [index for index, result in enumerate(results) if index not in tapped and result.requires_grad]
        if cached and passed:
            if free is None:
                free = [at for at in guard.inputs if type(inputs[at]) is Tensor and is_hidden_state(inputs[at])]
            watches = [_Watch(results[index]) for index in cached]
            call = op_by_op, state, passed, cached, watches, _kept(inputs, free, guard.writes), guard.writes, edges
            switched = _apply(call, *[results[index] for index in passed + cached], *inputs)
            for index, result in zip(passed, switched, strict=True):
                results[index] = result
        return results

    return run


# Function.apply only adds support for torch.func, which never reaches a fused forward.
_apply: Any = super(torch.autograd.Function, _Switch).apply
