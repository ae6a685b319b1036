"""DTensor, tensor parallelism and collectives. They are recognised by name, as importing them is slow."""

from typing import Any

from .names import Attribute, Reads, Table, on_first_use

NAMES: Table = {
    "local_tensor": Attribute("torch.distributed.tensor:DTensor", "_local_tensor"),
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
}
READS: Reads = {
    "is_in_flight": ["torch.distributed._functional_collectives:AsyncCollectiveTensor"],
    "is_plain_shard": ["torch.distributed.tensor:Shard"],
}
__getattr__ = on_first_use(globals(), NAMES)

_HOOK_HOMES = ("torch.distributed.tensor._api", "torch.distributed.tensor.parallel.style")


def is_in_flight(item: object) -> bool:
    """Whether it is the result of a collective that may not have finished. It has no address until then."""
    return type(item).__name__ == "AsyncCollectiveTensor"


def is_plain_shard(placement: object) -> bool:
    """Whether it cuts an axis into consecutive parts, which a strided shard does not."""
    return type(placement).__name__ == "Shard"


def is_layout_hook(hook: Any) -> bool:
    """Whether `parallelize_module` put it there."""
    return getattr(hook, "__module__", None) in _HOOK_HOMES
