"""The layer with LoRA on its weights, without forming W + BA.

That sum is as large as the weights, is kept for the backward pass, and needs the whole gradient of W. Here each adapter
is two thin grouped GEMMs beside its weight's. In the backward pass, A stands where a weight would: the layer's own
steps run once more for it, on the gradient that has come back through B.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import limits
from mfuse.ops._autograd import fast_apply, gradients_by_rerun, keep_none_grads, with_pytorch_backward
from mfuse.ops._split_backward import splittable
from mfuse.ops.experts import sm90, unfused
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing
from mfuse.ops.linear import grouped_sm90 as gemms

_FIRST, _DOWN = ("weight", "up_weight"), "down_weight"
_FACTORS = [(name, factor) for name in (*_FIRST, _DOWN) for factor in "ab"]
_OPERANDS = (*Operands._fields, *_FACTORS)
_ROUTING = len(Routing._fields)


class Adapter(NamedTuple):
    """It adds `b @ a` to a weight."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]


def _split(operands: Sequence[Any]) -> tuple[Operands, dict[str, Adapter]]:
    count = len(Operands._fields)
    pairs = zip((*_FIRST, _DOWN), operands[count::2], operands[count + 1 :: 2], strict=True)
    return Operands(*operands[:count]), {name: Adapter(a, b) for name, a, b in pairs if a is not None}


def _linear(rows: Tensor, routing: Routing, weight: Tensor, *, is_forward: bool) -> Tensor:
    return gemms.experts_linear([rows], routing.ends, [weight], None, routing.slots is None, is_forward)


def _forward(spec: Spec, routing: Routing, given: Operands, adapters: Mapping[str, Adapter]) -> list[Any]:
    """The result, and then for each weight its pre-activations or None, and its adapter's narrow rows or None."""
    pre_activations, narrow = sm90.up(spec, routing, given, for_backward=True)[1], {}
    for name, pre_activation in zip(_FIRST, pre_activations, strict=False):
        if name in adapters:
            narrow[name] = sm90.gathered_linear(given.x, routing, adapters[name].a)
            pre_activation += _linear(narrow[name], routing, adapters[name].b, is_forward=True)
    hidden = sm90.activate(spec, routing, given, pre_activations)
    out = sm90.down(spec, routing, given, hidden)
    if _DOWN in adapters:
        narrow[_DOWN] = _linear(hidden, routing, adapters[_DOWN].a, is_forward=True)
        out += routing.combine(_linear(narrow[_DOWN], routing, adapters[_DOWN].b, is_forward=True), is_weighted=True)
    return [out, *[*pre_activations, None][:2], *map(narrow.get, (*_FIRST, _DOWN))]


def _add(grads: dict[Any, Tensor], more: dict[str, Tensor], renamed: Mapping[str, Any]) -> None:
    for name, grad in more.items():
        key = renamed.get(name, name)
        grads[key] = grads[key].add_(grad) if key in grads else grad


def _backward(
    spec: Spec,
    routing: Routing,
    operands: Sequence[Any],
    saved: Sequence[Any],
    out_grad: Tensor,
    wanted: Collection[Any],
) -> dict[Any, Tensor]:
    (given, adapters), ends = _split(operands), routing.ends
    pre_activations, narrow = (
        [each for each in saved[:2] if each is not None],
        dict(zip((*_FIRST, _DOWN), saved[2:], strict=True)),
    )
    own = {name for name in wanted if isinstance(name, str)}
    # Asking for the gradient of `x` gives those of the pre-activations.
    further = (
        {"x"} if any(name not in (*sm90.AFTER_THE_ACTIVATION, (_DOWN, "a"), (_DOWN, "b")) for name in wanted) else set()
    )
    pre_grads, ending_here = sm90.down_backward(spec, routing, given, pre_activations, out_grad, own | further)
    grads = dict[Any, Tensor](ending_here)
    if (_DOWN, "b") in wanted:
        rows = narrow[_DOWN] if routing.row_weights is None else narrow[_DOWN] * routing.row_weights[:, None]
        grads[_DOWN, "b"] = gemms.experts_weight_grad(out_grad, routing.tokens, ends, rows.to(spec.dtype), True).mT
    if _DOWN in adapters:
        names = further | (own & {"routing_weights"}) | ({_DOWN} if (_DOWN, "a") in wanted else set())
        narrow_grad = sm90.gathered_linear(out_grad, routing, adapters[_DOWN].b.mT)
        as_weight = given._replace(down_weight=adapters[_DOWN].a, down_bias=None)
        more_pre_grads, more = sm90.down_backward(
            spec, routing._replace(tokens=None), as_weight, pre_activations, narrow_grad, names
        )
        _add(grads, more, {_DOWN: (_DOWN, "a")})
        pre_grads = [grad.add_(each) for grad, each in zip(pre_grads, more_pre_grads, strict=True)]
        del more_pre_grads
    grads |= sm90.up_backward(spec, routing, given, pre_grads, own)
    for name, grad in zip(_FIRST, pre_grads, strict=False):
        if (name, "b") in wanted:
            grads[name, "b"] = gemms.experts_weight_grad(narrow[name], None, ends, grad, False)
        if name in adapters and (names := (own & {"x"}) | ({"weight"} if (name, "a") in wanted else set())):
            narrow_grad = _linear(grad, routing, adapters[name].b.mT, is_forward=False)
            as_weight = given._replace(weight=adapters[name].a, up_weight=None)
            _add(grads, sm90.up_backward(spec, routing, as_weight, [narrow_grad], names), {"weight": (name, "a")})
    return grads


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    routing, operands = Routing(*saved[:_ROUTING]), saved[_ROUTING : _ROUTING + len(_OPERANDS)]

    def rerun(*given: Any) -> list[Tensor]:
        return [unfused.differentiable(ctx.spec, routing, *_split(given))]

    grads = gradients_by_rerun(rerun, operands, ctx.needs_input_grad[1 + _ROUTING :], [out_grad])
    return *[None] * (1 + _ROUTING), *grads


@splittable
class _AdaptedExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, *tensors: Any) -> Tensor:
        out, *saved = _forward(spec, Routing(*tensors[:_ROUTING]), *_split(tensors[_ROUTING:]))
        ctx.save_for_backward(*tensors, *saved)
        keep_none_grads(ctx)
        ctx.spec = spec
        return out  # type: ignore[no-any-return]

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, end = ctx.saved_tensors, _ROUTING + len(_OPERANDS)
        wanted = [
            name for name, is_needed in zip(_OPERANDS, ctx.needs_input_grad[1 + _ROUTING :], strict=True) if is_needed
        ]
        grads = _backward(ctx.spec, Routing(*saved[:_ROUTING]), saved[_ROUTING:end], saved[end:], out_grad, wanted)
        return *[None] * (1 + _ROUTING), *map(grads.get, _OPERANDS)


_apply = fast_apply(_AdaptedExperts)


def _for_the_kernels(adapter: Adapter, dtype: torch.dtype) -> Adapter:
    a, b = (each.to(dtype) for each in adapter)
    if padding := -a.shape[1] % limits.GEMM_WIDTH_MULTIPLE:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return Adapter(a.contiguous(), b.contiguous())


def run(spec: Spec, routing: Routing, given: Operands, adapters: Mapping[str, Adapter]) -> Tensor:
    """`adapters` go by their weights' names, and `given.x` has the GEMMs' dtype."""
    if not spec.gemms_in_kernels:
        return unfused.differentiable(spec, routing, given, adapters)
    ready = {name: _for_the_kernels(each, spec.dtype) for name, each in adapters.items()}
    factors = (getattr(ready.get(name), factor, None) for name, factor in _FACTORS)
    out: Tensor = _apply(spec, *routing, *given, *factors)
    return out
