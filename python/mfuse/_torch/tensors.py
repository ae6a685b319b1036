"""Private attributes of tensors and storages, and ways to make a tensor without the dispatcher."""

from collections.abc import Callable

import torch
from torch import Tensor

from .names import Attribute, Reads, Table, find, on_first_use

NAMES: Table = {
    "version": Attribute("torch:Tensor", "_version"),
    "base": Attribute("torch:Tensor", "_base"),  # of a view, else None
    "storage_id": Attribute("torch:UntypedStorage", "_cdata"),
    "storage_use_count": "torch._C:_storage_Use_Count",  # by its id: its tensors, and its Python object if it has one
    "hooks": Attribute("torch:Tensor", "_backward_hooks"),  # of its gradient, or None
    "address": "torch._C:_data_address",  # of its storage. Unlike data_ptr, it does not count as a write
    "as_batch": "torch:_add_batch_dim",  # as is_grads_batched wraps a tensor
    "restoring_version": "torch.autograd:_unsafe_preserve_version_counter",
    "is_copy_on_write": "torch._C:_is_cow_tensor",
    "is_transformed": "torch._C:_functorch.is_functorch_wrapped_tensor",  # by vmap, or another of torch.func
    "untransformed": "torch._C:_functorch.get_unwrapped",
    "lazy_clone": "torch:Tensor._lazy_clone",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "use_count": "torch:Tensor._use_count",  # one for its Python object, and one for each view or other holder in C++
    "swap_impl": "torch._C:_swap_tensor_impl",  # unlike torch.utils.swap_tensors, of tensors that are in use
    # These three are what Inductor's code calls.
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "reinterpret": "torch._C:_dynamo.guards._reinterpret_tensor",
}
READS: Reads = {
    "form_checker": ["torch._C:_dynamo.guards.TensorGuards"],
    "batch_level": ["torch._C:_functorch.is_legacy_batchedtensor"],
    "with_batch_axis": ["torch:_remove_batch_dim"],
}
__getattr__ = on_first_use(globals(), NAMES)

PARAMETER_MARK = "_is_param"  # the last thing that nn.Parameter sets on the `detach()` of a subclass
METADATA_NAMES = ("_version", "_base", "_is_view", "_backward_hooks")  # attributes and methods that read no values


def form_checker(*tensors: Tensor) -> Callable[..., bool]:
    """A function that says whether as many tensors have these classes, dtypes, devices, sizes and strides."""
    guards = find("torch._C:_dynamo.guards.TensorGuards")(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share their memory, fake ones too."""
    while __getattr__("is_transformed")(tensor):
        tensor = __getattr__("untransformed")(tensor)
    return int(tensor.untyped_storage()._cdata)


def with_batch_axis(tensor: Tensor | None, level: int) -> Tensor | None:
    """Undoes `as_batch`. None if the tensor is no batch at this level."""
    whole = None if tensor is None else torch._remove_batch_dim(tensor, level, 0, 0)
    return whole if whole is not None and len(whole) else None


def batch_level(tensor: Tensor | None) -> int | None:
    """One of the levels, counted from 1, at which `as_batch` has wrapped it."""
    if tensor is None or not torch._C._functorch.is_legacy_batchedtensor(tensor):
        return None
    return next(level for level in range(1, 64) if with_batch_axis(tensor, level) is not None)
