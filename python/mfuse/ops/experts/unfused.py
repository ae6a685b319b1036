"""The layer's two passes around PyTorch's grouped GEMM, for the devices and dtypes that our GEMMs do not take."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor

from mfuse._runtime import limits
from mfuse.ops import activation, linear
from mfuse.ops._layout import without_autocast, working_dtype
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing
from mfuse.ops.linear.grouped import group_of_each_row, grouped_linear, grouped_sum, grouped_weight_grad, linear_by_loop
from mfuse.ops.linear.grouped_sm90 import expert_sums, is_transposed

Adapters = Mapping[str, tuple[Tensor, Tensor]]  # LoRA's A and B, by their weight's name


def _packing_for_kernel(spec: Spec) -> int | None:
    """None if the dense MLP's activation kernel does not compute this activation."""
    _, packing, *numbers = spec.activation
    if not spec.routes_in_kernels or numbers != [None, 1, 0] or packing == "interleaved":
        return None
    return activation.UNPACKED if packing is None else activation.GATE_FIRST


def _activate(spec: Spec, pre_activations: Sequence[Tensor]) -> Tensor:
    if (packing := _packing_for_kernel(spec)) is None:
        return spec.activation.forward(pre_activations)
    gate, up, *_ = *pre_activations, None
    return activation.activation_forward(gate, None, up, None, activation.CODES[spec.activation.name], packing)


def _activation_backward(spec: Spec, grad: Tensor, pre_activations: Sequence[Tensor]) -> list[Tensor]:
    if (packing := _packing_for_kernel(spec)) is None:
        return spec.activation.backward(grad, pre_activations)
    (gate, up, *_), code = (*pre_activations, None), activation.CODES[spec.activation.name]
    grads = activation.activation_backward(grad.to(spec.dtype), gate, None, up, None, code, packing, None, None)
    return [each for each in grads if each is not None]


def _combine(spec: Spec, routing: Routing, rows: Tensor, weights: Tensor | None) -> Tensor:
    if spec.routes_in_kernels:
        return routing.combine(rows, is_weighted=weights is not None)
    return routing.combine_in_pytorch(rows, weights)


def _bias_grad(spec: Spec, rows: Tensor, weights: Tensor | None, ends: Tensor) -> Tensor:
    if spec.routes_in_kernels and rows.shape[1] > 0 and rows.shape[1] % limits.GEMM_WIDTH_MULTIPLE == 0:
        return expert_sums(rows, None, ends, weights)
    return grouped_sum(rows, weights, ends)


def _forward(
    gemm: Callable[..., Tensor], spec: Spec, routing: Routing, given: Operands, adapters: Adapters
) -> tuple[Tensor, list[Tensor]]:
    def project(rows: Tensor, prefix: str) -> Tensor:
        weight, bias = getattr(given, f"{prefix}weight"), getattr(given, f"{prefix}bias")
        out = gemm(rows, weight.to(spec.dtype), None if bias is None else bias.to(spec.dtype), routing.ends)
        if f"{prefix}weight" not in adapters:
            return out
        for factor in adapters[f"{prefix}weight"]:
            rows = gemm(rows, factor.to(spec.dtype), None, routing.ends)
        return out + rows

    with without_autocast(given.x):
        rows = routing.gather(given.x.to(spec.dtype))
        pre_activations = [project(rows, "")]
        if given.up_weight is not None:
            pre_activations.append(project(rows, "up_"))
        del rows
        outs = project(_activate(spec, pre_activations), "down_")
        out = _combine(spec, routing, outs, given.routing_weights)
    # Compiled by torch 2.11, an autograd function gets zero gradients if its result is that of a cast that did nothing.
    return out if out.dtype == spec.dtype else out.to(spec.dtype), pre_activations


def forward(spec: Spec, routing: Routing, given: Operands) -> tuple[Tensor, list[Tensor]]:
    """The result, and the pre-activations."""
    return _forward(grouped_linear, spec, routing, given, {})


def differentiable(spec: Spec, routing: Routing, given: Operands, adapters: Adapters | None = None) -> Tensor:
    return _forward(linear_by_loop, Spec(spec.dtype, spec.activation), routing, given, adapters or {})[0]


def _down_backward(
    spec: Spec, out_grad: Tensor, hidden: Tensor, routing: Routing, given: Operands, wanted: Collection[str]
) -> tuple[Tensor | None, dict[str, Tensor]]:
    """The hidden values' gradient, if any is wanted that depends on it, and the gradients that end here."""
    grads, ends, dtype, working = {}, routing.ends, hidden.dtype, working_dtype(hidden.dtype)
    row_grads, scale = routing.gather(out_grad), routing.row_weights
    if "down_weight" in wanted:
        scaled = hidden if scale is None else (hidden * scale[:, None]).to(dtype)
        grads["down_weight"] = grouped_weight_grad(row_grads, scaled, None, ends, is_transposed(given.down_weight))
    if "down_bias" in wanted:
        grads["down_bias"] = _bias_grad(spec, row_grads, scale, ends)
    if len(grads) == len(wanted):
        return None, grads

    unscaled = grouped_linear(row_grads, given.down_weight.to(dtype).mT, None, ends).to(working)
    if "routing_weights" in wanted:
        scale_grad = (unscaled * hidden).sum(1)
        if given.down_bias is not None:
            by_expert = linear.gemm(out_grad, given.down_bias.to(dtype).t())
            expert = group_of_each_row(ends, hidden.shape[0]).clamp(max=ends.shape[0] - 1)
            scale_grad = scale_grad + by_expert[routing.tokens, expert]
        grads["routing_weights"] = routing.only_local(scale_grad[routing.slots])
    if len(grads) == len(wanted):
        return None, grads
    return unscaled if scale is None else unscaled * scale[:, None], grads


def _up_backward(
    spec: Spec, pre_grads: Sequence[Tensor], routing: Routing, given: Operands, wanted: Collection[str]
) -> dict[str, Tensor]:
    grads, ends, dtype = {}, routing.ends, spec.dtype
    for prefix, weight, grad in zip(("", "up_"), (given.weight, given.up_weight), pre_grads, strict=False):
        assert weight is not None
        if prefix + "weight" in wanted:
            x = given.x.to(dtype)
            grads[prefix + "weight"] = grouped_weight_grad(grad, x, routing.tokens, ends, is_transposed(weight))
        if prefix + "bias" in wanted:
            grads[prefix + "bias"] = _bias_grad(spec, grad, None, ends)
        if "x" in wanted:
            x_grad = _combine(spec, routing, grouped_linear(grad, weight.to(dtype).mT, None, ends), None)
            grads["x"] = grads["x"] + x_grad if "x" in grads else x_grad
    return grads


def backward(
    spec: Spec, routing: Routing, given: Operands, saved: Sequence[Tensor], out_grad: Tensor, wanted: Collection[str]
) -> dict[str, Tensor]:
    with without_autocast(out_grad):
        hidden_grad, grads = _down_backward(spec, out_grad, _activate(spec, saved), routing, given, wanted)
        if hidden_grad is not None:
            grads.update(_up_backward(spec, _activation_backward(spec, hidden_grad, saved), routing, given, wanted))
    return grads
