"""The layer for experts that each have parameters of their own, as those of a `ModuleList` do.

The GEMMs read one stack for each projection. Each pass makes its own stacks, so that no second copy of the weights is
kept between the two.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse.ops._autograd import fast_apply, gradients_by_rerun, is_transformed, keep_none_grads, with_pytorch_backward
from mfuse.ops._split_backward import splittable
from mfuse.ops.experts import sm90, unfused
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing

_ROUTING = len(Routing._fields)
_FIRST_OPERAND = 2 + _ROUTING  # among the function's arguments


class _Layout(NamedTuple):
    """The function's operands are `x`, the routing weights, and then for each name each expert's tensor."""

    spec: Spec
    names: Sequence[str]
    transposed: Collection[str]
    experts: int

    def by_name(self, operands: Sequence[Any]) -> dict[str, Sequence[Any]]:
        starts = range(2, len(operands), self.experts)
        return {name: operands[at : at + self.experts] for name, at in zip(self.names, starts, strict=True)}

    def stacked(self, operands: Sequence[Tensor]) -> Operands:
        stacks = {name: torch.stack(list(each)).to(self.spec.dtype) for name, each in self.by_name(operands).items()}
        stacks = {name: each.mT if name in self.transposed else each for name, each in stacks.items()}
        return Operands._make([*operands[:2], *map(stacks.get, Operands._fields[2:])])


def _saved(ctx: Any) -> tuple[Routing, Sequence[Tensor], Sequence[Tensor]]:
    """The routing, the operands and the pre-activations."""
    saved, end = ctx.saved_tensors, len(ctx.needs_input_grad) - 2
    return Routing(*saved[:_ROUTING]), saved[_ROUTING:end], saved[end:]


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    (routing, operands, _), layout = _saved(ctx), ctx.layout

    def rerun(*given: Tensor) -> list[Tensor]:
        return [unfused.differentiable(layout.spec, routing, layout.stacked(given))]

    grads = gradients_by_rerun(rerun, operands, ctx.needs_input_grad[_FIRST_OPERAND:], [out_grad])
    return *[None] * _FIRST_OPERAND, *grads


@splittable
class _ListedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, for_backward: bool, *tensors: Any) -> Tensor:
        spec, routing, given = layout.spec, Routing(*tensors[:_ROUTING]), layout.stacked(tensors[_ROUTING:])
        if spec.gemms_in_kernels:
            out, pre_activations = sm90.forward(spec, routing, given, for_backward)
        else:
            out, pre_activations = unfused.forward(spec, routing, given)
        ctx.save_for_backward(*tensors, *pre_activations)
        keep_none_grads(ctx)
        ctx.layout = layout
        return out

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        (routing, operands, pre_activations), layout = _saved(ctx), ctx.layout
        needs = ctx.needs_input_grad[_FIRST_OPERAND:]
        wanted = [name for name, is_needed in zip(Operands._fields[:2], needs, strict=False) if is_needed]
        wanted += [name for name, each in layout.by_name(needs).items() if any(each)]
        backward = sm90.backward if layout.spec.gemms_in_kernels else unfused.backward
        stacks = backward(layout.spec, routing, layout.stacked(operands), pre_activations, out_grad, wanted)
        grads = [stacks.get(name) for name in Operands._fields[:2]]
        for name, members in layout.by_name(operands).items():
            if (grad := stacks.pop(name, None)) is None:
                grads += [None] * layout.experts
            else:  # one cast, where autograd would launch one for each expert
                grads += (grad.mT if name in layout.transposed else grad).to(members[0].dtype).unbind()
        return *[None] * _FIRST_OPERAND, *(
            grad if is_needed else None for grad, is_needed in zip(grads, needs, strict=True)
        )


_apply = fast_apply(_ListedExperts)


def without_idle_gradients(members: Mapping[str, Sequence[Tensor]], routing: Routing) -> Mapping[str, Sequence[Tensor]]:
    """Takes the experts without rows out of the autograd graph, as a loop that skips them does. This waits for the GPU.

    An optimizer tells no gradient from one of zeros, and so do DDP and a parameter's hooks.
    """
    if not torch.is_grad_enabled() or not any(each.requires_grad for tensors in members.values() for each in tensors):
        return members
    # With `nonzero`, a tape sees that the host reads values.
    busy = set(routing.ends.diff(prepend=routing.ends.new_zeros(1)).nonzero().flatten().tolist())
    return {
        name: [each if expert in busy else each.detach() for expert, each in enumerate(tensors)]
        for name, tensors in members.items()
    }


def run(
    spec: Spec,
    routing: Routing,
    x: Tensor,
    routing_weights: Tensor,
    members: Mapping[str, Sequence[Tensor]],
    transposed: Collection[str],
) -> Tensor:
    """`members` go by the fields of `Operands`. Those that are `transposed` are [inputs, outputs]."""
    layout = _Layout(spec, list(members), transposed, routing.ends.shape[0])
    operands = [x, routing_weights, *(each for tensors in members.values() for each in tensors)]
    if is_transformed():
        return unfused.differentiable(spec, routing, layout.stacked(operands))
    for_backward = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    out: Tensor = _apply(layout, for_backward, *routing, *operands)
    return out
