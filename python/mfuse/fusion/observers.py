"""Module hooks and dispatch modes. They must see real tensors and ops, so they limit what is captured."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import _disable_current_modes

from mfuse.fusion import tensor_parallel

Hook = Callable[..., Any]


def _is_idle(hook: Hook) -> bool:
    """After one call with `output_hidden_states=True`, Transformers keeps a hook for each output it can collect."""
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    try:
        key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents  # type: ignore[index]
        return key not in (hook.__globals__["_active_collector"].get() or ())
    except (AttributeError, KeyError, TypeError, ValueError):  # another release's
        return False


def _first_hook(module: nn.Module, in_block: bool, idle: list[nn.Module]) -> Hook | None:
    """Within a block, tensor parallelism's hooks do not count: they are captured with it."""
    for child in module._modules.values():
        if child is None:
            continue
        if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
            tables = child._forward_hooks, child._forward_pre_hooks, child._backward_hooks, child._backward_pre_hooks
            for found in (found for table in tables for found in table.values()):
                if _is_idle(found):
                    idle.append(child)
                elif not (in_block and tensor_parallel.is_layout_hook(found)):
                    return found
        if hook := child._modules and _first_hook(child, in_block, idle):
            return hook
    return None


def hooks_inside(module: nn.Module, in_block: bool) -> tuple[Hook | None, list[nn.Module]]:
    """A hook that would run inside the module, or else the submodules with hooks that would do nothing."""
    everywhere = (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
    if everywhere and module._modules:
        return next(iter(everywhere.values())), []
    idle: list[nn.Module] = []
    return _first_hook(module, in_block, idle), idle


@contextlib.contextmanager
def hidden(with_idle_hooks: list[nn.Module], has_mode: bool) -> Iterator[None]:
    """Keeps those hooks, and the dispatch modes, from Dynamo."""
    tables = {module: module._forward_hooks for module in with_idle_hooks}
    without_modes: Any = _disable_current_modes() if has_mode else contextlib.nullcontext([])
    with without_modes as modes:
        if any(mode.ignore_compile_internals() for mode in modes):
            raise RuntimeError(
                "a fused block under selective checkpointing cannot be recomputed under a dispatch mode that its"
                " forward pass did not have; put the mode around both passes"
            )
        for module, table in tables.items():
            kept = collections.OrderedDict((key, hook) for key, hook in table.items() if not _is_idle(hook))
            vars(module)["_forward_hooks"] = kept
        try:
            yield
        finally:
            for module, table in tables.items():
                vars(module)["_forward_hooks"] = table
