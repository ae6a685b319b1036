"""Tensors that have a shape, a dtype and a gradient function, and get their values only when something reads them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse.ops._autograd import first_order

# These go to a tensor's memory without passing the dispatcher.
NEED_MEMORY = frozenset((
    Tensor.numpy, Tensor.tolist, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.share_memory_,
    Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__,
    Tensor.data.__get__, Tensor.__cuda_array_interface__.__get__,  # type: ignore[attr-defined]
))  # fmt: skip
HOOKS = (Tensor.register_hook, Tensor.retain_grad)


def home_of(hook: Any) -> str:
    """The module that defines it."""
    return getattr(hook.func if isinstance(hook, functools.partial) else hook, "__module__", None) or ""


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, lazy: "LazyTensor") -> Tensor:
        return lazy.computed().detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad


class LazyTensor(Tensor):
    _compute: Callable[[], Tensor] | None
    _value: Tensor

    @classmethod
    def _shaped(cls, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> Any:
        self = _torch.tensors.make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._compute = compute
        return self

    def computed(self) -> Tensor:
        """The values, outside autograd."""
        if self._compute is not None:
            with torch.no_grad(), _torch.modes.without_autocast():
                self._value, self._compute = self._compute(), None
        return self._value

    def plain(self) -> Tensor:
        """An ordinary tensor with the same values, memory and gradient."""
        with _torch.modes.without_subclass_functions():
            return _Compute.apply(self)  # type: ignore[no-any-return]

    @staticmethod
    def replace_all(tree: Any) -> Any:
        return _torch.pytree.map_only(LazyTensor, lambda lazy: lazy.plain(), tree)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.modes.without_subclass_functions():
            args, kwargs = cls.replace_all((args, kwargs)) if func in NEED_MEMORY else (args, kwargs)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with _torch.modes.without_subclass_functions():
            values, keywords = _torch.pytree.map_only(LazyTensor, lambda lazy: lazy.computed(), (args, kwargs or {}))
            result = func(*values, **keywords)
        return args[0] if _torch.aten.schema(func).is_mutable and args and isinstance(args[0], LazyTensor) else result


class _Bypassed(LazyTensor):
    """Stands for a tensor that another was computed from, by an op whose backward pass does not come this way."""

    gradient_is_wanted: Callable[[], None]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watched = []
        if func is torch.autograd.grad:
            watched = _torch.pytree.leaves(args[1])
        elif func in (torch.autograd.backward, Tensor.backward):
            watched = _torch.pytree.leaves(kwargs.get("inputs"))
        # PyTorch's own hooks, as FSDP puts on all results, only want to know when the backward pass arrives.
        elif func in HOOKS and not any(home_of(hook).startswith("torch.") for hook in (*args[1:], *kwargs.values())):
            watched = [args[0]]
        for tensor in watched:
            if isinstance(tensor, _Bypassed):
                tensor.gradient_is_wanted()
        return super().__torch_function__(func, types, args, kwargs)


class _Later(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], like: Tensor, kind: Any, *inputs: Any) -> Tensor:
        values = [item.detach() if isinstance(item, Tensor) else item for item in inputs]
        ctx.function, ctx.values = function, values
        ctx.set_materialize_grads(False)
        return kind._shaped(like, values[0].device, lambda: function(*values))  # type: ignore[no-any-return]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[3:]
        if grad is None:
            return (None,) * (3 + len(wanted))
        leaves = [item.detach().requires_grad_() if w else item for item, w in zip(ctx.values, wanted, strict=True)]
        learning = [leaf for leaf, w in zip(leaves, wanted, strict=True) if w]
        with torch.enable_grad():
            result = ctx.function(*leaves)
        grads = iter(torch.autograd.grad(result, learning, grad, allow_unused=True))
        return None, None, None, *(next(grads) if w else None for w in wanted)


def later(
    function: Callable[..., Tensor],
    inputs: Sequence[Any],
    shape: Any,
    dtype: torch.dtype,
    gradient_is_wanted: Callable[[], None] | None,
) -> Tensor:
    """Stands for `function(*inputs)`, a contiguous tensor. The function must give the same result each time.

    `gradient_is_wanted` is called when someone hooks the tensor, or asks for its gradient.
    """
    like, kind = torch.empty(shape, dtype=dtype, device="meta"), _Bypassed if gradient_is_wanted else LazyTensor
    result: Any = _Later.apply(function, like, kind, *inputs)
    result.gradient_is_wanted = gradient_is_wanted
    return result  # type: ignore[no-any-return]
