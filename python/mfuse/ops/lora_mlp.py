"""An MLP whose frozen layers all have LoRA adapters, with the activation in the epilogues of our GEMMs (ops/mlp.py).

An adapter's product goes into the same accumulator as the frozen layer's, so the pre-activations are never stored.
Nor is the hidden values' gradient, unless there is dropout: its mask would lie between the two products.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend, by_size, held_back, limits
from mfuse._runtime.backend import Choice
from mfuse.ops import _adapters, linear, lora, norm
from mfuse.ops._adapters import PER_LAYER, Adapters, by_role
from mfuse.ops._autograd import (
    edge_of,
    fast_apply,
    gradients_by_rerun,
    keep_none_grads,
    with_edge,
    with_pytorch_backward,
)
from mfuse.ops._layout import dtypes_of, even_rows, grad_dtypes, without_autocast
from mfuse.ops._own_activation import is_stale
from mfuse.ops._split_backward import splittable
from mfuse.ops.activation import CODES, GATE_FIRST, UNPACKED, activate
from mfuse.ops.activation import reference as activated
from mfuse.ops.linear import mlp_epilogue
from mfuse.ops.linear.mlp_epilogue import Lora
from mfuse.ops.projection import input_to_save


class Spec(NamedTuple):
    adapters: _adapters.Spec
    activation: str
    packing: int  # of the first layers' results, side by side


class _Saved(NamedTuple):
    first: Adapters
    last: Adapters
    x: Tensor
    low_rank: Tensor
    act_grad: Tensor
    hidden: Tensor  # as the last adapter saw it, after its dropout
    last_low_rank: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]  # of the first layers

    @classmethod
    def of(cls, ctx: Any) -> "_Saved":
        rest, count = list(ctx.saved_tensors), ctx.count
        first, last = (Adapters.taken(ctx.spec.adapters, each, rest) for each in (count, 1))
        return cls(first, last, *rest[:5], rest[5 : 6 + count], rest[6 + count :])  # type: ignore[call-arg]


def _backward_in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved, (spec, name, packing) = _Saved.of(ctx), ctx.spec
    seeds = [*saved.first.seeds, *saved.last.seeds]

    def layer(index: int, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
        factors = norm.dropout_factors(rows.shape, seeds[index], spec.dropout_p) if seeds else 1
        out: Tensor = rows @ saved.weights[index].t() + (rows * factors).to(rows.dtype) @ down.t() @ up.t() * spec.scale
        bias = saved.biases[index] if index < ctx.count else None
        return out if bias is None else out + bias.to(out.dtype)

    def reference(x: Tensor, *weights: Tensor) -> list[Tensor]:
        rows, pairs = x.reshape(-1, x.shape[-1]), list(zip(weights[::2], weights[1::2], strict=True))
        joined = torch.cat([layer(index, rows, *pair) for index, pair in enumerate(pairs[:-1])], 1)
        hidden = activated(joined, None, None, None, name, packing)
        return [layer(ctx.count, hidden, *pairs[-1]).view(out_grad.shape)]

    downs, ups = (*saved.first.parts(saved.first.down, 0), saved.last.down), (*saved.first.ups, *saved.last.ups)
    values = saved.x.reshape(ctx.x_shape), *(each for pair in zip(downs, ups, strict=True) for each in pair)
    inputs = [with_edge(each, edge) for each, edge in zip(values, ctx.edges, strict=True)]
    wanted = [ctx.needs_input_grad[0], *_of_adapters(ctx.needs_input_grad[2:])]
    x_grad, *grads = gradients_by_rerun(reference, inputs, wanted, [out_grad])
    return x_grad, None, *_by_parameter(grads[::2], grads[1::2])


def _of_adapters(parameters: Sequence[Any]) -> list[Any]:
    """Each layer's down and up weight in turn."""
    return [each for pair in zip(*by_role(parameters)[2:], strict=True) for each in pair]


def _by_parameter(down_grads: Sequence[Any], up_grads: Sequence[Any]) -> list[Tensor | None]:
    return [each for pair in zip(down_grads, up_grads, strict=True) for each in (None, None, *pair)]


def _biases_by_branch(biases: Sequence[Tensor | None], packing: int) -> tuple[Tensor | None, Tensor | None]:
    if len(biases) == 2:
        return biases[0], biases[1]
    if biases[0] is None or packing == UNPACKED:
        return biases[0], None
    first, second = biases[0].chunk(2)
    return (first, second) if packing == GATE_FIRST else (second, first)


@splittable
class _AdaptedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: tuple[Spec, bool], *parameters: Any) -> Tensor:
        (weights, biases, downs, ups), (spec, for_backward) = by_role(parameters), call
        dtype, code = spec.adapters.dtype, CODES[spec.activation]
        rows, weights = x.reshape(-1, x.shape[-1]).to(dtype), [weight.to(dtype) for weight in weights]
        with without_autocast(x):
            first = Adapters.drawn(x, spec.adapters, downs[:-1], ups[:-1])
            low_rank = first.low_rank(first.inputs(rows))
            branches = _biases_by_branch(biases[:-1], spec.packing)
            hidden, act_grad = mlp_epilogue.adapted_forward(
                rows, weights[:-1], *branches, code, spec.packing, for_backward, Lora(low_rank, first.ups)
            )
            last = Adapters.drawn(x, spec.adapters, downs[-1:], ups[-1:])
            (seen,) = last.inputs(hidden)
            last_low_rank = last.low_rank([seen])
            out = linear.gemm(last_low_rank, last.ups[0].t(), None if biases[-1] is None else biases[-1].to(dtype))
            out = linear.add_gemm(out, hidden, weights[-1].t())

        kept, x_edge = input_to_save(x, rows)
        values = kept, low_rank, act_grad, seen, last_low_rank
        ctx.save_for_backward(*first.tensors(), *last.tensors(), *values, *weights, *biases[:-1])
        ctx.spec, ctx.count, ctx.x_shape, ctx.dtypes = spec, len(first.ups), x.shape, dtypes_of(*parameters)
        ctx.edges = [x_edge, *map(edge_of, _of_adapters(parameters))]
        keep_none_grads(ctx)
        return _torch.aten.unsafe_view(out, (*x.shape[:-1], len(weights[-1])))  # type: ignore[no-any-return]

    @staticmethod
    @with_pytorch_backward(_backward_in_pytorch, also_if=lambda ctx: is_stale(ctx.spec.activation))
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        first, last, x, low_rank, act_grad, hidden, last_low_rank, weights, _ = _Saved.of(ctx)
        ctx.maybe_clear_saved_tensors()
        _, _, down_dtypes, up_dtypes = by_role(grad_dtypes(ctx.needs_input_grad[2:], ctx.dtypes))
        grad, x_grad = even_rows(out_grad), None
        with without_autocast(grad):
            last_grad = last.low_rank_grad([grad])
            last_down = last.down_grads(last_grad, [hidden], down_dtypes[-1:])
            last_up = last.up_grads([grad], last_low_rank, up_dtypes[-1:])
            del hidden  # before its width is needed again
            if last.seeds:
                hidden_grad = linear.add_gemm(last.input_grad(last_grad), grad, weights[-1])
                joined = (act_grad.unflatten(1, (-1, hidden_grad.shape[1])) * hidden_grad[:, None]).flatten(1)
                del hidden_grad
            else:
                adapter = Lora(last_grad, [last.down])
                joined = mlp_epilogue.adapted_backward(grad, weights[-1], act_grad, ctx.spec.packing, adapter)
            del act_grad
            grads = joined.tensor_split(ctx.count, 1)
            low_rank_grad = first.low_rank_grad(grads)
            down_grads = first.down_grads(low_rank_grad, first.inputs(even_rows(x)), down_dtypes[:-1])
            up_grads = first.up_grads(grads, low_rank, up_dtypes[:-1])
            if ctx.needs_input_grad[0]:
                x_grad = first.input_grad(low_rank_grad)
                for part, weight in zip(grads, weights, strict=False):
                    x_grad = linear.add_gemm(x_grad, part, weight)
                x_grad = x_grad.view(ctx.x_shape)
        return x_grad, None, *_by_parameter(down_grads + last_down, up_grads + last_up)


_apply = fast_apply(_AdaptedMlp)


def can_run(device: torch.device, dtype: torch.dtype, parameters: Sequence[Any]) -> bool:
    """For each layer's four parameters. The last layer is the down projection."""
    weights, biases, downs, _ = by_role(parameters)
    ranks = [len(down) for down in downs]
    is_alike = len({(weight.shape, rank) for weight, rank in zip(weights[:-1], ranks, strict=False)}) == 1
    is_frozen = not any(bias is not None and bias.requires_grad for bias in biases)
    sizes = [int(size) for weight in weights for size in weight.shape]
    return (
        held_back.allows(held_back.LORA_EPILOGUES, device)
        and is_alike
        and is_frozen
        and not any(rank % limits.GEMM_WIDTH_MULTIPLE for rank in ranks)
        and mlp_epilogue.can_run(device, dtype, sizes)
    )


def adapted_mlp(x: Tensor, spec: Spec, *parameters: Any) -> tuple[Tensor, Choice]:
    """For parameters that `can_run` takes. Two first layers are the gate and its partner, packed GATE_FIRST."""
    depth, width = x.shape[-1], parameters[-PER_LAYER].shape[1]
    if (
        backend.choose(x, *parameters).backend == "cuda"
        and by_size.branch(mlp_epilogue.is_faster, x.numel() // depth, depth, width)
        and not backend.is_selectively_checkpointed()
    ):
        learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, *parameters))
        return _apply(x, (spec, learns), *parameters), mlp_epilogue.IN_EPILOGUE
    settings = spec.adapters[:3]
    gate, *up = lora.adapted(x, *settings, *parameters[:-PER_LAYER])
    hidden, choice = activate(
        gate, None, up[0] if up else None, None, spec.activation, UNPACKED if up else spec.packing
    )
    return lora.adapted(hidden, *settings, *parameters[-PER_LAYER:])[0], choice
