"""What runs in place of a region: one autograd function, whose two passes are Inductor's code."""

import functools
import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import PLAIN_TYPES, Choice
from mfuse._runtime.context import this_thread
from mfuse._runtime.sharding import arrived
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.logits.lazy import LazyTensor
from mfuse.fusion.regions.autocast import Function, autocast_dtype, under_autocast
from mfuse.fusion.regions.passes import Needs, Passes, Unsaved
from mfuse.fusion.regions.variants import Compiled, Unavailable, Varying
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, kernels_can_take
from mfuse.ops._split_backward import splittable
from mfuse.ops._unused import skip_unused_hooks

INDUCTOR = Choice("inductor")


def _launch(compiled: Compiled, arguments: Sequence[Any], label: Label) -> Sequence[Any]:
    if (recorder := this_thread.recorder) is not None:
        return recorder.ran(compiled, arguments, label)  # type: ignore[no-any-return]
    # Selective checkpointing would keep some of the code's scratch buffers, as if they were results.
    unobserved = _torch.modes.without_dispatch_modes() if _torch.modes.dispatch_depth() else annotation.NOTHING
    with unobserved, annotation.around(label) if _torch.profiler.is_recording() else annotation.NOTHING:
        return compiled(arguments)


@functools.cache
def _tag(*sizes: int) -> Tensor:
    with _torch.modes.without_dispatch_modes(), torch.inference_mode(False):
        return torch.empty((0, *sizes), device="cpu")


class Outline(NamedTuple):
    """What the graph shows of a region."""

    inputs: Sequence[Any]  # examples
    outs: Sequence[Any]
    exposed: Sequence[int]  # the inputs that the caller holds too, and so may write to before the backward pass
    ops: Sequence[str]
    sites: Sequence[Site]  # its own, and then those of the kernels that it has taken in
    is_attention: bool


class Region:
    def __init__(self, function: Function, uncompiled: Function, outline: Outline) -> None:
        """`function` has only PyTorch's ops, and `uncompiled` may have our kernels."""
        self._uncompiled, self._sites, self._exposed = uncompiled, outline.sites, outline.exposed
        self._device_type = kind = outline.outs[0].device.type
        inputs, outs = ([Varying.of(example) for example in each] for each in (outline.inputs, outline.outs))
        keeps_results = outline.is_attention
        self._passes = functools.cache(
            lambda autocast: Passes(
                under_autocast(function, kind, autocast), inputs, outs, keeps_results, self.also_needed
            )
        )
        # For the autograd functions in it (graph/live_backward.py).
        self.stale_checks: Sequence[Callable[[], bool]] = ()
        self.also_needed: Sequence[int] = ()
        self.label = Label("compiled", "attention" if outline.is_attention else "compiled")
        self.tag_size = zlib.crc32(" ".join(outline.ops).encode())

    def note_failure(self, scope: Scope | None, reason: object) -> None:
        if scope is not None:
            scope.note(self._sites[0], f"mfuse has not compiled it, because {reason}")
            scope.fusion_log.warn(f"mfuse runs a part of the model uncompiled, because {reason}")

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        foreign = [type(each) for each in inputs if isinstance(each, Tensor) and type(each) not in PLAIN_TYPES]
        if foreign and not issubclass(foreign[0], LazyTensor):
            self.note_failure(this_thread.scope, f"it is given a {foreign[0].__name__}")
        if foreign or _torch.autograd.in_forward_mode():
            return self._uncompiled(*inputs)
        passes, compiled, needs = self._passes(autocast_dtype(self._device_type)), None, None
        wanted = tuple([isinstance(each, Tensor) and each.requires_grad for each in inputs])
        try:
            if torch.is_grad_enabled() and any(wanted):
                needs = passes.needs(wanted, inputs)
                inputs = self._with_copies(inputs, needs)
            compiled = passes.forward.compiled_for(inputs)
        except Unavailable as reason:
            self.note_failure(this_thread.scope, reason)
            # Otherwise a checkpoint's other pass may have had code, and both must save the same tensors.
            if needs is None or not passes.forward.has_run:
                return self._uncompiled(*inputs)
        else:
            for site in self._sites if this_thread.scope is not None else ():
                this_thread.scope.note(site, INDUCTOR)  # type: ignore[union-attr]
        return _apply((self, passes, compiled, needs), *inputs)  # type: ignore[no-any-return]

    def _with_copies(self, inputs: tuple[Any, ...], needs: Needs) -> tuple[Any, ...]:
        """Where PyTorch would save only what it computes from a tensor, its owner may change it, as by `x += f(x)`."""
        copied = [index for index in self._exposed if needs.inputs[index] and not needs.kept_by_pytorch[index]]
        return tuple([x.clone() if index in copied else x for index, x in enumerate(inputs)]) if copied else inputs


@splittable
class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Region, Passes, Compiled | None, Needs | None], *inputs: Any
    ) -> tuple[Tensor, ...]:
        region, passes, compiled, needs = call
        if compiled is None:
            outs: Sequence[Tensor] = [out.detach() for out in passes.values(*inputs)]
        else:
            outs = _launch(compiled, inputs, region.label)
        if needs is None:
            return tuple(outs)
        passes.expect_backward(ctx.needs_input_grad[1:], inputs, outs)
        pairs = list(zip(inputs, needs.inputs, strict=True))
        saved = [each for each, is_needed in pairs if is_needed and isinstance(each, Tensor)]
        saved += outs if passes.keeps_results else ()
        if (hooks := _torch.autograd.top_saved_tensors_hooks(True)) and _torch.checkpoint.pass_under(hooks[0]):
            # A checkpoint compares shapes, and so refuses another region, as code with graph breaks might bring.
            saved.append(_tag(region.tag_size, len(saved)))
        ctx.save_for_backward(*saved)
        ctx.inputs = [
            each if not isinstance(each, Tensor) else None if is_needed else Unsaved.of(each)
            for each, is_needed in pairs
        ]
        ctx.region, ctx.passes, ctx.scope = region, passes, this_thread.scope
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(out for out, learns in zip(outs, needs.learning, strict=True) if not learns))
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *out_grads: Any) -> tuple[Tensor | None, ...]:
        live = tuple([grad is not None for grad in out_grads])
        if not any(live):
            return (None,) * len(ctx.needs_input_grad)
        saved, wanted = iter(ctx.saved_tensors), ctx.needs_input_grad[1:]
        inputs = [
            next(saved) if each is None else each.stand_in() if isinstance(each, Unsaved) else each
            for each in ctx.inputs
        ]
        out_grads, grads = tuple(map(arrived, out_grads)), None
        checks = ctx.region.stale_checks
        if kernels_can_take(out_grads) and not (checks and any(is_stale() for is_stale in checks)):
            results = itertools.islice(saved, len(live) * ctx.passes.keeps_results)
            arguments = [*inputs, *(grad for grad in out_grads if grad is not None), *results]
            try:
                grads = _launch(ctx.passes.backward(wanted, live).compiled_for(arguments), arguments, ctx.region.label)
            except Unavailable as reason:
                ctx.region.note_failure(ctx.scope, f"in the backward pass {reason}")
        if grads is None:
            grads = gradients_by_rerun(ctx.passes.function, inputs, wanted, out_grads)
        return (None, *grads) if all(live) else skip_unused_hooks(ctx, (None, *grads))


_apply = fast_apply(_Function)
