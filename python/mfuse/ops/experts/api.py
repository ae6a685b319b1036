"""The two entries, and the checks of their arguments."""

import torch
from torch import Tensor

from mfuse.ops import _checks
from mfuse.ops._layout import gemm_dtype
from mfuse.ops.activation import FUNCTIONS
from mfuse.ops.experts.activation import PACKINGS, Activation
from mfuse.ops.experts.layer import routing_by_counts, routing_by_ids, run, spec_for
from mfuse.ops.experts.operands import Operands
from mfuse.ops.linear.grouped import has_values


def _check_activation(activation: Activation, has_up_weight: bool) -> None:
    _checks.one_of("activation", activation.name, FUNCTIONS)
    _checks.number("alpha", activation.alpha)
    _checks.number("up_offset", activation.up_offset)
    if activation.limit is not None:
        _checks.number("limit", activation.limit, low=0)
    if activation.alpha != 1 and activation.name != "silu":
        raise ValueError(f"alpha needs the activation 'silu', not {activation.name!r}")
    if activation.packing is not None:
        _checks.one_of("packing", activation.packing, PACKINGS)
        if has_up_weight:
            raise ValueError("packing cannot be given with up_weight")
    elif activation.up_offset and not has_up_weight:
        raise ValueError("up_offset needs up_weight or packing")


def _check_weights(given: Operands, is_packed: bool) -> None:
    x = given.x
    for name, stack in (("weight", given.weight), ("down_weight", given.down_weight)):
        _checks.floats(name, stack, x)
        if stack.dim() != 3 or stack.shape[0] == 0:
            raise ValueError(f"{name} must have shape [experts > 0, outputs, inputs], not {tuple(stack.shape)}")
    (count, height, _), out_width = given.weight.shape, given.down_weight.shape[1]
    _checks.shaped("weight", given.weight, (count, height, x.shape[-1]), x)
    if is_packed and height % 2:
        raise ValueError(f"weight must have an even number of outputs when packing is given, not {height}")
    if given.up_weight is None and given.up_bias is not None:
        raise ValueError("up_bias needs up_weight")
    _checks.shaped("up_weight", given.up_weight, given.weight.shape, x)
    _checks.shaped("down_weight", given.down_weight, (count, out_width, height // 2 if is_packed else height), x)
    _checks.shaped("bias", given.bias, (count, height), x)
    _checks.shaped("up_bias", given.up_bias, (count, height), x)
    _checks.shaped("down_bias", given.down_bias, (count, out_width), x)


def experts(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    weight: Tensor,
    down_weight: Tensor,
    activation: str,
    *,
    bias: Tensor | None = None,
    up_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    packing: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """For each token, the sum of its experts' `feed_forward`, each times its routing weight.

    The GEMMs and the result have autocast's dtype, or else that of `x`. An expert without tokens gets zero gradients.

    Args:
        x: [..., width].
        expert_ids: [..., top_k]. An id outside `range(experts)` is another rank's, and contributes nothing.
        routing_weights: [..., top_k].
        weight: [experts, outputs, inputs], as are `up_weight` and `down_weight`. Pass `.mT` of a transposed one.
        bias: [experts, outputs], as are `up_bias` and `down_bias`.
        packing: `weight` and `bias` hold the gate and then `up`, as "halves" or "interleaved". With neither this nor
            `up_weight`, the experts have no second factor.
        limit: clamps the activation's argument from above, and `up` from both sides.
        alpha: makes "silu" `gate * sigmoid(alpha * gate)`.
        up_offset: is added to `up` after the clamp.
    """
    _checks.floats("x", x)
    token_axes: dict[str, int | None] = {f"x.shape[{axis}]": size for axis, size in enumerate(x.shape[:-1])}
    _checks.integers("expert_ids", expert_ids, {**token_axes, "top_k": None}, x)
    _checks.tensor("routing_weights", routing_weights)
    _checks.shaped("routing_weights", routing_weights, expert_ids.shape, x)
    if expert_ids.shape[-1] == 0:
        raise ValueError("expert_ids must have at least one id for each token")
    gating = Activation(activation, packing, limit, alpha, up_offset)
    _check_activation(gating, up_weight is not None)

    tokens, ids, scores = (each.unsqueeze(0).flatten(0, -2) for each in (x, expert_ids, routing_weights))
    scores = scores if scores.is_floating_point() else scores.float()
    given = Operands(tokens, scores, weight, bias, up_weight, up_bias, down_weight, down_bias)
    _check_weights(given, packing is not None)
    spec = spec_for(gemm_dtype(x), gating, given, ids.numel())
    out = run(spec, routing_by_ids(spec, ids, given), given)
    return out.view(*x.shape[:-1], out.shape[1])


def sorted_experts(
    x: Tensor,
    counts: Tensor,
    weight: Tensor,
    down_weight: Tensor,
    activation: str,
    *,
    bias: Tensor | None = None,
    up_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    packing: str | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`experts` for rows that are sorted by expert, as expert parallelism hands them over. Nothing is combined.

    Args:
        x: [rows, width]. Rows after the last expert's are padding, which is not read and gives zeros.
        counts: [experts], the number of rows of each. On a GPU their values are not checked, as that would wait for it.
    """
    _checks.floats("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [rows, width], not {tuple(x.shape)}")
    gating = Activation(activation, packing, limit, alpha, up_offset)
    _check_activation(gating, up_weight is not None)
    given = Operands(x, None, weight, bias, up_weight, up_bias, down_weight, down_bias)
    _check_weights(given, packing is not None)
    _checks.integers("counts", counts, {"experts": weight.shape[0]}, x)
    can_read = not torch.compiler.is_compiling() and counts.is_cpu and has_values(counts)
    if can_read and (counts.min() < 0 or counts.sum() > x.shape[0]):
        raise ValueError(f"counts must not be negative, nor add up to more than the {x.shape[0]} rows of x")
    spec = spec_for(gemm_dtype(x), gating, given, x.shape[0])
    return run(spec, routing_by_counts(spec, counts), given)
