"""The autograd graph of a tape's trial run, for the gradients that a tape cannot give: differentiable or batched ones.

Its nodes hold no memory. In place of a saved tensor, each has that tensor's place among the tape's buffers, so they can
be run on what any replay has saved. The forward pass is never repeated, and the dropout masks are the replay's own.

All layers share these nodes, so a gradient must not lead back into them. `_GradientNode` stands in between.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse.fusion.replay.tape import Recorder, View
from mfuse.ops._autograd import edge_of, gradients, only_wanted, start_at, zeros_without_memory

Tensors = Sequence[Tensor | None]
# With gradients on, its results depend on its arguments and the trial's inputs.
GradFunction = Callable[[Tensors], Tensors]


class _Saved:
    def __init__(self, view: View, tensor: Tensor) -> None:
        self.view = view
        self.tensor: Tensor | None = tensor  # until the trial ends

    def unpack(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        assert this_thread.saved_buffers is not None
        buffer, offset, size, stride, _ = self.view
        return _torch.tensors.reinterpret(this_thread.saved_buffers[buffer], size, stride, offset)  # type: ignore[no-any-return]


class TrialGraph:
    def __init__(self) -> None:
        self._saved: list[_Saved] = []
        self._inputs: list[Tensor] = []
        self._outs: Tensors = ()
        self.kv_edges: dict[int, Any] = {}  # see calls/kv_cache_gradients.py

    @property
    def saved_views(self) -> list[View]:
        return [saved.view for saved in self._saved]

    @contextlib.contextmanager
    def collecting(self, recorder: Recorder) -> Iterator[None]:
        """Around the trial's forward pass. Its backward passes must retain the graph."""
        found, view_of = self._saved, [recorder.view_of]

        def pack(tensor: Tensor) -> _Saved:
            found.append(_Saved(view_of[0](tensor), tensor.detach()))
            return found[-1]

        outer, this_thread.kv_edges = this_thread.kv_edges, self.kv_edges
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
                yield
        finally:
            this_thread.kv_edges = outer
            view_of.clear()  # the nodes keep the hook, and the recorder has the trial's inputs

    def forget_saved(self, outs: Sequence[Tensor]) -> None:
        """After the trial's last backward pass."""
        self._outs = list(map(edge_of, outs))
        for saved in self._saved:
            saved.tensor = None

    def forget_inputs(self, inputs: Sequence[Any]) -> None:
        """They are the trial's own leaves, which its nodes hold. They lose their values."""
        self._inputs = [each for each in inputs if isinstance(each, Tensor) and each.requires_grad]
        for each in self._inputs:
            each.data = zeros_without_memory(each.shape, each.dtype, each.device)

    def gradients(
        self, buffers: Mapping[int, Tensor], edges: Tensors, out_grads: Tensors, at: Sequence[Any] | None = None
    ) -> Tensors:
        """One for each of `edges`, which lead to those inputs of the replay that want a gradient.

        With `at`, one for each of these edges inside the trial's graph instead.
        """
        starts = self._inputs if at is None else at
        call = _Call(self, functools.partial(gradients, self._outs, starts), list(buffers), len(edges))
        return call.run([*edges, *(buffer.detach() for buffer in buffers.values()), *out_grads])

    def pulled_back(self, function: GradFunction, count: int, given: Tensors) -> Tensors:
        """`given` are the function's `count` arguments, and then the gradients of its results."""
        with torch.enable_grad():
            starts = [None if each is None else start_at(each) for each in given[:count]]
            results = function(starts)
        return gradients(results, [*self._inputs, *starts], given[count:])


@dataclasses.dataclass(frozen=True)
class _Call:
    """Its tensors are the edges, the buffers, and the function's arguments."""

    graph: TrialGraph
    function: GradFunction
    buffers: list[int]
    edges: int

    @property
    def first_argument(self) -> int:
        return self.edges + len(self.buffers)

    def pulled_back(self, tensors: Tensors) -> "_Call":
        """Its backward pass, which takes these tensors and then the gradients of its results."""
        function = functools.partial(self.graph.pulled_back, self.function, len(tensors) - self.first_argument)
        return dataclasses.replace(self, function=function)

    def values(self, tensors: Any) -> Tensors:
        outer = this_thread.saved_buffers
        this_thread.saved_buffers = dict(zip(self.buffers, tensors[self.edges :], strict=False))
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self.function(tensors[self.first_argument :])
        finally:
            this_thread.saved_buffers = outer

    def run(self, tensors: Tensors) -> Tensors:
        if not torch.is_grad_enabled():
            return self.values(tensors)
        # An autograd function cannot see the gradient of a tensor that is_grads_batched has wrapped.
        level = next(filter(None, map(_torch.tensors.batch_level, tensors)), None)
        if level is None:
            return _GradientNode.apply(self, *tensors)  # type: ignore[no-any-return,no-untyped-call]
        whole = [_torch.tensors.with_batch_axis(each, level) for each in tensors]
        results = self.run_each(tensors, whole)
        return [None if each is None else _torch.tensors.as_batch(each, 0, level) for each in results]

    def run_each(self, tensors: Tensors, batches: Tensors) -> Tensors:
        """Each of `batches` has the slices that take its tensor's place in turn, or is None."""
        count = next(len(batch) for batch in batches if batch is not None)
        pairs = list(zip(tensors, batches, strict=True))
        slices = [self.run([each if batch is None else batch[at] for each, batch in pairs]) for at in range(count)]
        return [None if parts[0] is None else torch.stack(parts) for parts in zip(*slices, strict=True)]


class _GradientNode(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        results = call.values([None if each is None else each.detach() for each in tensors])
        return tuple(None if each is None else each.detach() for each in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.edges = tensors[: ctx.call.edges]  # their values do not matter, and may change
        ctx.save_for_backward(*tensors[ctx.call.edges :])
        ctx.save_for_forward(*tensors[ctx.call.edges :])
        ctx.forms = [None if each is None else (each.shape, each.dtype, each.device) for each in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, [*ctx.edges, *ctx.saved_tensors]
        found = call.pulled_back(tensors).run([*tensors, *grads])
        return only_wanted(ctx, None, *found[: call.edges], *[None] * len(call.buffers), *found[call.edges :])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """A backward pass is linear in its gradients, so the backward pass of that is the forward derivative."""
        call, tensors = ctx.call, [*ctx.edges, *ctx.saved_tensors]
        zeros = [form and zeros_without_memory(*form).clone() for form in ctx.forms]
        twice = call.pulled_back(tensors).pulled_back([*tensors, *zeros])
        found = twice.run([*tensors, *zeros, *tangents[: call.edges], *tangents[call.first_argument :]])
        return tuple(zero if each is None else each for each, zero in zip(found[-len(zeros) :], zeros, strict=True))

    @staticmethod
    def vmap(info: Any, axes: Any, call: _Call, *tensors: Any) -> tuple[Any, Any]:
        pairs = zip(tensors, axes[1:], strict=True)
        results = call.run_each(tensors, [None if axis is None else each.movedim(axis, 0) for each, axis in pairs])
        return tuple(results), tuple(None if each is None else 0 for each in results)
