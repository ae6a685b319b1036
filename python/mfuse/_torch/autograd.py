"""The state of the autograd engine, its saved-tensor hooks, and the names of its nodes."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd import forward_ad

from .names import Attribute, Reads, Table, on_first_use

NAMES: Table = {
    "graph_task_id": "torch._C:_current_graph_task_id",  # -1 outside a backward pass
    "queue_callback": "torch.autograd:Variable._execution_engine.queue_callback",  # to run when the pass has ended
    "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",  # as with retain_graph=True
    "reaches_all_leaves": "torch.autograd:_is_checkpoint_valid",  # False for `grad`, and `backward(inputs=...)`
    "current_node": "torch._C:_current_autograd_node",
    "next_sequence_number": "torch._C:_autograd._get_sequence_nr",
    "sequence_number_method": Attribute("torch.autograd.graph:Node", "_sequence_nr"),
    "top_saved_tensors_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "pop_saved_tensors_hooks": "torch._C:_autograd._pop_saved_tensors_default_hooks",
    "push_saved_tensors_hooks": "torch._C:_autograd._push_saved_tensors_default_hooks",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "will_execute": "torch._C:_will_engine_execute_node",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
}
READS: Reads = {
    "hook_table": ["torch:Tensor._backward_hooks", "torch._C:_FunctionBase._register_hook_dict"],
    "in_forward_mode": ["torch.autograd.forward_ad:_current_level"],
    "saved_slots": ["torch._C:_autograd.SavedTensor.data", "torch._C:_autograd.SavedTensor.unpack_hook"],
}
__getattr__ = on_first_use(globals(), NAMES)
graph_task_id: Callable[[], int]

Result = TypeVar("Result")
ignores_forward_mode = ContextVar("ignores_forward_mode", default=False)  # its level is one for all threads


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0) and not ignores_forward_mode.get()


def outside_transforms(function: Callable[[], Result]) -> Result:
    """Calls it on a new thread, which leaves vmap and every mode behind."""
    with ThreadPoolExecutor(1, initializer=ignores_forward_mode.set, initargs=(True,)) as thread:
        return thread.submit(function).result()


def node_class(function: Any) -> Any:
    """Of an autograd function's nodes. Without it, what is set on the result has no effect."""
    return getattr(function, "_backward_cls", function)


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_slots(node: Any) -> list[Any]:
    """What it has saved. Each has `data`, `unpack_hook` and `register_hooks`, and is valid while the node lives."""
    slots: list[Any] = []
    for name in _slot_names(node.__class__):
        found = getattr(node, name)
        slots += found if isinstance(found, list | tuple) else [found]
    return slots


def hook_table(result: Tensor) -> dict[int, Any]:
    """Where `register_hook` will put the hooks of an op's new result. The op's node keeps it."""
    table: dict[int, Any] = OrderedDict()
    result._backward_hooks = table
    result.grad_fn._register_hook_dict(result)  # type: ignore[union-attr]
    return table


def is_ddp_sink(node: Any) -> bool:
    """All of a model's outputs pass through this node of DDP's, unchanged."""
    return bool(node.name() == "_DDPSinkBackward")


def is_of_a_traced_function(node: Any) -> bool:
    """Of an autograd function that Dynamo has traced. What it keeps goes past the saved-tensor hooks."""
    return bool(node.name() == "ApplyTemplateBackward")


def is_of_an_aten_op(node: Any) -> bool:
    return bool(node.name().endswith(("Backward0", "Backward1")))
