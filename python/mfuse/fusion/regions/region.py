"""What runs in place of a region: one autograd function, whose two passes are Inductor's code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._sharding import arrived
from mfuse.fusion.lazy import LazyTensor
from mfuse.fusion.ledger import Scope, Site, running
from mfuse.fusion.regions.passes import Passes, Unsaved
from mfuse.fusion.regions.variants import Compiled, Unavailable, Varying
from mfuse.fusion.rerun import autocast_dtype, gradients_by_rerun, under_autocast
from mfuse.ops import _annotation, _native
from mfuse.ops._annotation import Label
from mfuse.ops._backend import PLAIN_TYPES, Choice

INDUCTOR = Choice("inductor")


def _launch(compiled: Compiled, arguments: Sequence[Any], label: Label) -> Sequence[Any]:
    if (recorder := _native.observer.current) is not None:
        return recorder.ran(compiled, arguments, label)  # type: ignore[no-any-return]
    # Selective checkpointing would keep some of the code's scratch buffers, as if they were results.
    unobserved = _torch.modes.without_dispatch_modes() if _torch.modes.dispatch_depth() else _annotation.NOTHING
    with unobserved, _annotation.around(label) if _torch.profiler.is_recording() else _annotation.NOTHING:
        return compiled(arguments)


def _is_plain(grad: Tensor | None) -> bool:
    return grad is None or (
        type(grad) is Tensor and grad.layout == torch.strided and not _torch.autograd.is_batched_gradient(grad)
    )


class Region:
    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        uncompiled: Callable[..., Sequence[Tensor]],
        examples: tuple[Sequence[Any], Sequence[Any]],
        sites: Sequence[Site],
        is_attention: bool,
    ) -> None:
        """`function` has only PyTorch's ops, and `uncompiled` may have our kernels.

        `examples` are of the inputs and of the results. The first site is the region's own, and the others are those
        of the kernels that it has taken in.
        """
        self._uncompiled, self._sites = uncompiled, sites
        self._device_type = examples[1][0].device.type
        inputs, outs = ([Varying.of(example) for example in each] for each in examples)
        self._passes = functools.cache(
            lambda autocast: Passes(under_autocast(function, self._device_type, autocast), inputs, outs, is_attention)
        )
        self.label = Label("compiled", "attention" if is_attention else "compiled")

    def note_failure(self, scope: Scope | None, reason: object) -> None:
        if scope is not None:
            scope.note(self._sites[0], f"mfuse has not compiled it, because {reason}")
            scope.ledger.warn(f"mfuse runs a part of the model uncompiled, because {reason}")

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        foreign = [type(each) for each in inputs if isinstance(each, Tensor) and type(each) not in PLAIN_TYPES]
        if foreign and not issubclass(foreign[0], LazyTensor):
            self.note_failure(running.scope, f"it is given a {foreign[0].__name__}")
        if foreign or _torch.autograd.in_forward_mode():
            return self._uncompiled(*inputs)
        passes = self._passes(autocast_dtype(self._device_type))
        try:
            compiled = passes.forward.compiled_for(inputs)
        except Unavailable as reason:
            self.note_failure(running.scope, reason)
            if not passes.forward.has_run:
                return self._uncompiled(*inputs)
            compiled = None  # a checkpoint's other pass may have had code, and both must save the same tensors
        else:
            for site in self._sites if running.scope is not None else ():
                running.scope.note(site, INDUCTOR)  # type: ignore[union-attr]
        return _Function.apply((self, passes, compiled, torch.is_grad_enabled()), *inputs)  # type: ignore[no-any-return,no-untyped-call]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Region, Passes, Compiled | None, bool], *inputs: Any) -> tuple[Tensor, ...]:
        region, passes, compiled, has_grad = call
        if compiled is None:
            outs: Sequence[Tensor] = [out.detach() for out in passes.values(*inputs)]
        else:
            outs = _launch(compiled, inputs, region.label)
        wanted = ctx.needs_input_grad[1:]
        if has_grad and any(wanted):
            needs = passes.needs(wanted, inputs, outs)
            pairs = list(zip(inputs, needs.inputs, strict=True))
            saved = [each for each, is_needed in pairs if is_needed and isinstance(each, Tensor)]
            ctx.save_for_backward(*saved, *(outs if passes.keeps_results else ()))
            ctx.inputs = [
                each if not isinstance(each, Tensor) else None if is_needed else Unsaved.of(each)
                for each, is_needed in pairs
            ]
            ctx.region, ctx.passes, ctx.scope = region, passes, running.scope
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*(out for out, learns in zip(outs, needs.learning, strict=True) if not learns))
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *out_grads: Any) -> tuple[Tensor | None, ...]:
        saved, wanted = iter(ctx.saved_tensors), ctx.needs_input_grad[1:]
        inputs = [
            next(saved) if each is None else each.stand_in() if isinstance(each, Unsaved) else each
            for each in ctx.inputs
        ]
        out_grads = tuple(map(arrived, out_grads))
        live, grads = tuple([grad is not None for grad in out_grads]), None
        if any(live) and not torch.is_grad_enabled() and all(map(_is_plain, out_grads)):
            arguments = [*inputs, *(grad for grad in out_grads if grad is not None), *saved]
            try:
                grads = _launch(ctx.passes.backward(wanted, live).compiled_for(arguments), arguments, ctx.region.label)
            except Unavailable as reason:
                ctx.region.note_failure(ctx.scope, f"in the backward pass {reason}")
        return None, *(gradients_by_rerun(ctx.passes.function, inputs, wanted, out_grads) if grads is None else grads)
