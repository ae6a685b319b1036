"""Walks nested containers, including those that other libraries have registered with PyTorch."""

from .names import Table, on_first_use

NAMES: Table = {
    "leaves": "torch.utils._pytree:tree_leaves",
    "flatten": "torch.utils._pytree:tree_flatten",
    "map_only": "torch.utils._pytree:tree_map_only",
}
__getattr__ = on_first_use(globals(), NAMES)
