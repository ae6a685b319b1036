"""A forward pre-hook that stays with its module: copies, pickles and TorchScript get the module without it.

A table of hooks cannot be replaced, since the handles of the user's own hooks refer to it. But it is an `OrderedDict`,
which takes attributes, and they come before its methods.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

_METHODS = ("values", "__reduce_ex__")


class _Filter:
    """Stands in front of one table's `_METHODS`."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self.hidden: set[int] = set()
        self._table = weakref.proxy(table)

    def _shown(self) -> dict[int, Any]:
        return {key: hook for key, hook in self._table.items() if key not in self.hidden}

    def values(self) -> Any:
        is_scripting = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.jit.")
        return (self._shown() if is_scripting else dict(self._table.items())).values()

    def reduce(self, _protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._shown().items())


def _filter_of(table: OrderedDict[int, Any]) -> _Filter:
    if "values" not in vars(table):
        new = _Filter(table)
        vars(table).update(zip(_METHODS, (new.values, new.reduce), strict=True))
    found: _Filter = vars(table)["values"].__self__
    return found


class HiddenHook:
    def __init__(self, module: nn.Module, hook: Callable[..., None]) -> None:
        """The hook also takes the keyword arguments."""
        self._handle = module.register_forward_pre_hook(hook, with_kwargs=True)
        for table in self._tables():
            _filter_of(table).hidden.add(self._handle.id)

    def _tables(self) -> list[OrderedDict[int, Any]]:
        tables = (reference() for reference in (self._handle.hooks_dict_ref, *self._handle.extra_dict_ref))
        return [table for table in tables if isinstance(table, OrderedDict)]

    def remove(self) -> None:
        self._handle.remove()
        for table in self._tables():
            hidden = _filter_of(table).hidden
            hidden.discard(self._handle.id)
            for name in () if hidden else _METHODS:
                del vars(table)[name]
