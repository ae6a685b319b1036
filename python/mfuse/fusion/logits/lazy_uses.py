"""Sorts the uses of a lazy tensor, by the function and by its caller. Any use that is not named here reads it."""

import functools
import sys
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch


def functions_named(*names: str) -> frozenset[Any]:
    """As `__torch_function__` is given them: a method, a function, or an attribute's getter."""
    found = [getattr(owner, name) for name in names for owner in (Tensor, torch, F) if hasattr(owner, name)]
    return frozenset(
        each if callable(each) else each.__get__ for each in found if callable(each) or hasattr(each, "__get__")
    )


METADATA = functions_named(
    "shape", "size", "dim", "ndim", "ndimension", "__len__", "numel", "nelement", "stride", "storage_offset",
    "is_contiguous", "dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "nbytes", "layout",
    "device", "get_device", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_nested",
    "is_quantized", "is_inference", "requires_grad", "is_leaf", "grad", "retains_grad", "output_nr", "detach_",
    *_torch.tensors.METADATA_NAMES,
)  # fmt: skip
FACTORIES = functions_named("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
HOOKS = (Tensor.register_hook, Tensor.retain_grad)
GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
# These copy or show the object itself, with its attributes.
COPIES = functions_named("__reduce_ex__", "__deepcopy__", "__repr__", "__format__")
# These refuse a subclass, or treat it differently.
NEED_A_PLAIN_TENSOR = functions_named("numpy", "tolist", "__array__", "apply_", "map_", "map2_")
# Each with the function that gives its result as a view.
RESHAPES_IN_PLACE = {
    function: getattr(Tensor, name)
    for name in ("squeeze", "unsqueeze", "transpose", "t", "swapaxes", "swapdims", "as_strided")
    for function in functions_named(f"{name}_")
}
MAY_RESHAPE = (F.dropout1d, F.dropout3d)  # with `inplace`, they add an axis for a while

NATIVE_CODE = "C++ code"  # in place of the function that reads a tensor

_PLUMBING = (_torch.dynamo.HOME, "torch.overrides")
_ROUTERS = ("mfuse.", "torch.distributed.", "torch.nn.parallel.")  # they look at a gradient function, and hook none


def module_name_of(hook: Any) -> str:
    """The module that defines it."""
    return getattr(hook.func if isinstance(hook, functools.partial) else hook, "__module__", None) or ""


def _module_name_at(frame: FrameType | None) -> str:
    return "" if frame is None else str(frame.f_globals.get("__name__"))


def _caller() -> FrameType | None:
    """The frame whose call has led to the running `__torch_function__`, past any modes."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame is not None and (
        frame.f_code.co_name == "__torch_function__" or _module_name_at(frame).startswith(_PLUMBING)
    ):
        frame = frame.f_back
    return frame


def gradients_asked_for(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments whose gradient this call, from a `__torch_function__`, lets the user see or change."""
    if func in BACKWARD_PASSES:
        return list(_torch.pytree.leaves(args[1] if func is torch.autograd.grad else kwargs.get("inputs")))
    if func in HOOKS:
        # FSDP's hooks ignore the gradient, and only gather the weights for the backward pass.
        hooks = (*args[1:], *kwargs.values())
        return [] if any(_torch.fsdp.is_home_of_hooks(module_name_of(hook)) for hook in hooks) else [args[0]]
    is_open_to_hooks = func == GRAD_FN and not _module_name_at(_caller()).startswith(_ROUTERS)
    return [args[0]] if is_open_to_hooks else []


def parameter_being_made() -> type | None:
    """Its class, for a call from a `__torch_function__`."""
    caller = _caller()
    return caller.f_locals["cls"] if caller and caller.f_code is torch.nn.Parameter.__new__.__code__ else None


def is_from_native_code(caller: FrameType | None) -> bool:
    """Whether a call that the dispatcher passes on comes from C++ that may go on to take the tensor's address.

    `caller` is the innermost Python frame. The user's calls of PyTorch's functions arrive from `__torch_function__`,
    and PyTorch's Python code, apart from its CUDA collectives, stays with the dispatcher.
    """
    home = _module_name_at(caller)
    return caller is not None and (home.startswith("torch.cuda.") or not home.startswith(("torch.", "mfuse.")))


def is_asked_by_a_whole_trace(caller: FrameType | None) -> bool:
    """Whether Dynamo is sorting an input of code that it may not leave to plain Python."""
    while _module_name_at(caller).startswith("torch.utils."):
        caller = caller and caller.f_back
    is_dynamo = _module_name_at(caller).startswith(_torch.dynamo.HOME)
    return is_dynamo and _torch.dynamo.is_tracing() and _torch.dynamo.forbids_graph_breaks()


def is_in_a_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, which turns both modes of differentiation off."""
    return not _torch.autograd.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
