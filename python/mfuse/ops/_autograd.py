"""What the autograd functions share.

A backward kernel takes one plain gradient, and has no derivative. Whether more is wanted, as with `create_graph=True`
or `is_grads_batched=True`, shows only when the backward pass comes. So each function has a second backward pass in
PyTorch's ops, which starts from the same saved tensors: a dropout mask comes from its saved seed.

Those tensors must lead back to the function's inputs. A saved input or output does. A saved copy does not, and is
joined to its input's `edge_of` by `with_edge`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mfuse import _torch

Backward = TypeVar("Backward", bound=Callable[..., Any])
Function = Callable[..., Sequence[Tensor | None]]


def has_address(grad: Tensor) -> bool:
    """A batched or sparse gradient has none, nor the zeros that PyTorch does not store."""
    try:
        return type(grad) is Tensor and grad.data_ptr() != 0
    except RuntimeError:
        return False


def is_transformed() -> bool:
    """Our operators have no rules for torch.func or forward mode, and PyTorch would take their tangents to be zero."""
    return bool(_torch.modes.is_under_functorch() or _torch.autograd.in_forward_mode())


def kernels_can_take(grads: Iterable[Tensor | None]) -> bool:
    """For use in a backward pass."""
    if torch.is_grad_enabled() or _torch.autograd.in_forward_mode():
        return False
    for grad in grads:  # noqa: SIM110, as a generator takes twice the time
        if grad is not None and not has_address(grad):
            return False
    return True


def arrived(grads: Sequence[Any]) -> list[Any]:
    """Tensor parallelism hands on gradients that are still being summed."""
    return [grad.wait() if _torch.dtensor.is_in_flight(grad) else grad for grad in grads]


def with_pytorch_backward(
    in_pytorch: Callable[..., Any], also_if: Callable[[Any], bool] | None = None
) -> Callable[[Backward], Backward]:
    """Decorates a backward pass in kernels. `in_pytorch` takes the same arguments, where the kernels cannot serve.

    `also_if(ctx)` may give another reason for that.
    If no result has a gradient, neither is called. For that, the forward pass must call `keep_none_grads`.
    """

    def decorate(backward: Backward) -> Backward:
        @functools.wraps(backward)
        def choose(ctx: Any, *grads: Any) -> Any:
            if torch.compiler.is_compiling():
                return backward(ctx, *grads)
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * len(ctx.needs_input_grad)
            is_plain = kernels_can_take(grads) or kernels_can_take(grads := arrived(grads))  # type: ignore[assignment]
            if is_plain and not (also_if and also_if(ctx)):
                return backward(ctx, *grads)
            with _torch.modes.without_autocast():
                return in_pytorch(ctx, *grads)

        return cast(Backward, choose)

    return decorate


def _all_distinct(arguments: Sequence[Any]) -> list[Any]:
    """Given one tensor twice, a function that torch 2.11 has traced keeps only one of its gradients."""
    distinct: list[Any] = []
    for each in arguments:
        is_repeated = isinstance(each, Tensor) and each.requires_grad and any(each is other for other in distinct)
        distinct.append(each.view_as(each) if is_repeated else each)
    return distinct


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, in half the host time. What it skips serves only torch.func and torch.compile."""
    direct = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def apply(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return function.apply(*_all_distinct(arguments))
        if _torch.modes.is_under_functorch():
            return function.apply(*arguments)
        return direct(*arguments)

    return apply


def only_wanted(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """`grads` are those of the leading inputs. Autograd sums each to its input's shape, and casts it."""
    pairs = itertools.zip_longest(grads, ctx.needs_input_grad)
    return tuple(grad if is_wanted else None for grad, is_wanted in pairs)


def keep_none_grads(ctx: Any) -> None:
    """A result without a gradient gives its weights none. Zeros would let an optimizer decay them."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


@functools.lru_cache(maxsize=1024)
def zeros_without_memory(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with _torch.modes.without_dispatch_modes(), torch.inference_mode(False):
        return _zero(dtype, device).expand(shape)


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def zeros_at(x: Tensor) -> Tensor:
    """Zeros that hold no memory, whose gradient goes to `x`."""
    was_enabled = torch.is_grad_enabled()
    _torch.autograd.set_grad_enabled(True)
    try:
        alias: Tensor = _torch.aten.unsafe_view(x, x.shape)
    finally:
        _torch.autograd.set_grad_enabled(was_enabled)
    alias.data = zeros_without_memory(x.shape, x.dtype, x.device)
    return alias


def edge_of(x: Tensor | None) -> Tensor | None:
    """For a forward pass to keep on its `ctx`: the way to `x` for a gradient, at no cost in memory."""
    if x is None or not x.requires_grad or torch.compiler.is_compiling():
        return None
    # The graph holds its leaves anyway, and a model its parameters.
    return x if x.is_leaf or isinstance(_torch.tensors.base(x), torch.nn.Parameter) else zeros_at(x)


def with_edge(values: Tensor, edge: Tensor | None) -> Tensor:
    """`values` are those of the edge's tensor, in any shape and dtype. The result has their gradient go there."""
    if edge is None or not torch.is_grad_enabled():
        return values
    return values.detach() + zeros_at(edge).reshape(values.shape).to(values.dtype)


def start_at(x: Tensor) -> Tensor:
    """An alias at which `torch.autograd.grad` can stop, though it be given a tensor that `x` was computed from too.

    Call it with gradients on.
    """
    if x.requires_grad:
        return x.view_as(x)
    if _torch.modes.is_under_functorch():  # which forbids requires_grad_()
        return torch.nn.Parameter(x) if not _torch.tensors.is_transformed(x) else x
    return x.detach().requires_grad_()


def gradients(
    outs: Iterable[Tensor | None], starts: Sequence[Tensor | None], out_grads: Iterable[Tensor | None]
) -> list[Tensor | None]:
    """One for each of `starts`, and None for None. They are differentiable if gradients are on."""
    pairs = zip(outs, out_grads, strict=True)
    ends = [(out, grad) for out, grad in pairs if grad is not None and out is not None and out.requires_grad]
    given = [start for start in starts if start is not None]
    if not ends or not given:
        return [None] * len(starts)
    results, grads = zip(*ends, strict=True)
    with _torch.modes.without_autocast():
        found = iter(
            torch.autograd.grad(
                results, given, grads, retain_graph=True, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        )
    return [None if start is None else next(found) for start in starts]


def gradients_by_rerun(
    function: Function, inputs: Sequence[Any], wanted: Sequence[bool], out_grads: Iterable[Tensor | None]
) -> list[Tensor | None]:
    """Runs `function(*inputs)` under PyTorch's autograd, for the gradients of the `wanted` inputs."""
    with torch.enable_grad():
        starts = [start_at(each) if is_wanted else None for each, is_wanted in zip(inputs, wanted, strict=True)]
        outs = function(*(each if start is None else start for each, start in zip(inputs, starts, strict=True)))
    return gradients(outs, starts, out_grads)
