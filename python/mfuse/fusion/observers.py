"""Module hooks and dispatch modes. They must see real tensors and ops, so they limit what is captured."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from mfuse import _torch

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


def _first_hook(children: dict[str, Any], in_block: bool, idle: list[nn.Module]) -> Hook | None:
    """Within a block, tensor parallelism's hooks do not count: they are captured with it."""
    for child in children.values():
        if child is None:
            continue
        if tables := _torch.modules.hook_tables(child):
            for found in (found for table in tables for found in table.values()):
                if _is_idle(found):
                    idle.append(child)
                elif not (in_block and _torch.dtensor.is_layout_hook(found)):
                    return found
        if (inner := _torch.modules.children(child)) and (hook := _first_hook(inner, in_block, idle)):
            return hook
    return None


def hooks_inside(module: nn.Module, in_block: bool) -> tuple[Hook | None, list[nn.Module]]:
    """A hook that would run inside the module, or else the submodules with hooks that would do nothing."""
    everywhere, children = _torch.modules.global_hooks(), _torch.modules.children(module)
    if everywhere and children:
        return next(iter(everywhere.values())), []
    idle: list[nn.Module] = []
    return _first_hook(children, in_block, idle), idle


@contextlib.contextmanager
def hidden(with_idle_hooks: list[nn.Module], has_mode: bool) -> Iterator[None]:
    """Keeps those hooks, and the dispatch modes, from Dynamo."""
    tables = {module: vars(module)[_torch.modules.FORWARD_HOOKS] for module in with_idle_hooks}
    without_modes: Any = _torch.modes.without_dispatch_modes() if has_mode else contextlib.nullcontext([])
    with without_modes as modes:
        if any(mode.ignore_compile_internals() for mode in modes):
            raise RuntimeError(
                "a fused block under selective checkpointing cannot be recomputed under a dispatch mode that its"
                " forward pass did not have; put the mode around both passes"
            )
        for module, table in tables.items():
            kept = collections.OrderedDict((key, hook) for key, hook in table.items() if not _is_idle(hook))
            vars(module)[_torch.modules.FORWARD_HOOKS] = kept
        try:
            yield
        finally:
            for module, table in tables.items():
                vars(module)[_torch.modules.FORWARD_HOOKS] = table
