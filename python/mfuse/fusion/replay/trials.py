"""Runs of a graph that leave no trace: not in its inputs, the random generators, a checkpoint or the fusion log."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime import dropout_seeds
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.context import this_thread
from mfuse.fusion.checkpointing.non_reentrant import hooks_put_aside
from mfuse.fusion.explain.fusion_log import Notes
from mfuse.fusion.graph import nodes
from mfuse.fusion.replay.codegen import copy_of


def may_be_written(item: Any) -> bool:
    """An op may update statistics though its schema does not say so, as a batch norm does. Those are never weights."""
    return (
        isinstance(item, Tensor)
        and not item.requires_grad
        and not (isinstance(item, torch.nn.Parameter) and item.dim() > 1)
    )


def stand_ins_for(inputs: Sequence[Any]) -> list[Any]:
    """Cut off from autograd, and each in memory of its own, so that a tape cannot confuse two of them."""
    seen, result = set(), []
    for item in inputs:
        stand_in = item
        if type(item) in PLAIN_TYPES and item.layout == torch.strided:
            storage = _torch.tensors.storage_id(item.untyped_storage())
            stand_in = copy_of(item.detach()) if storage in seen or may_be_written(item) else item.detach()
            seen.add(storage)
        elif isinstance(item, Tensor):
            stand_in = item.detach().clone() if may_be_written(item) else item.detach()
        result.append(stand_in.requires_grad_(item.requires_grad) if isinstance(item, Tensor) else item)
    return result


def computes_on_cpu(graph: fx.Graph) -> bool:
    """Whether it may draw from the CPU's generator."""
    values = _torch.pytree.leaves([nodes.value(node) for node in graph.nodes if node.op.startswith("call_")])
    return any(isinstance(each, Tensor) and each.is_cpu for each in values)


@contextlib.contextmanager
def _generators_restored(device: torch.device, uses_cpu: bool) -> Iterator[None]:
    """Only those that the run may use: a data loader's thread would otherwise draw the same numbers twice."""
    generators = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    generators += [torch.default_generator] * (uses_cpu or not generators)
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextlib.contextmanager
def trial(device: torch.device, *, uses_cpu: bool) -> Iterator[Notes]:
    """For a run on stand-ins. Its backward pass stays on this thread, and no tape that is being recorded gets it."""
    scope, recorder, this_thread.recorder = this_thread.scope, this_thread.recorder, None
    notes = this_thread.scope = Notes(scope)
    try:
        with (
            hooks_put_aside(),
            torch.autograd.set_detect_anomaly(False),  # its checks read values, which no tape can
            _generators_restored(device, uses_cpu),
            dropout_seeds.logged(),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(
                device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type), False
            ),
        ):
            yield notes
    finally:
        notes.stands_for = None  # a tape keeps its notes, and Dynamo's cache the tape
        this_thread.scope, this_thread.recorder = scope, recorder


def some_gradient(out: Tensor) -> Tensor:
    """As good as random. A checkpoint may be recomputed for a batched gradient, where PyTorch forbids drawing."""
    return (out.detach() * 977).nan_to_num_(0, 0, 0).cos_()


def input_gradients(
    outs: list[Tensor], inputs: Sequence[Any], out_grads: list[Tensor], *, retain: bool
) -> list[Tensor | None]:
    learning = [item for item in inputs if isinstance(item, Tensor) and item.requires_grad]
    with _torch.modes.without_autocast():
        grads = torch.autograd.grad(outs, learning, out_grads, retain_graph=retain, allow_unused=True)
    by_input = dict(zip(map(id, learning), grads, strict=True))
    return [by_input.get(id(item)) for item in inputs]


def dry_run(
    graph: Callable[..., Sequence[Any]], inputs: Sequence[Any], device: torch.device, *, uses_cpu: bool
) -> None:
    """Runs both passes op by op, to no effect, so that a failure shows while it can still be made up for."""
    with _torch.modes.without_dispatch_modes(), trial(device, uses_cpu=uses_cpu):
        stand_ins = stand_ins_for(inputs)
        outs = [out for out in graph(*stand_ins) if isinstance(out, Tensor) and out.grad_fn is not None]
        if outs:
            input_gradients(outs, stand_ins, list(map(some_gradient, outs)), retain=False)
