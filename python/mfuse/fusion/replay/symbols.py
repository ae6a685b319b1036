"""What stands in a tape for a number that changes with the shapes, and for whatever is computed from such numbers.

A symbol is no int, so that code which overlooks one fails, and does not go on with its example.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

_counter = itertools.count()
_derived: weakref.WeakValueDictionary[Hashable, "Symbol"] = weakref.WeakValueDictionary()


class Symbol:
    __slots__ = ("__weakref__", "_name", "arguments", "example", "function")

    def __init__(self, example: Any, function: Callable[..., Any] | None = None, arguments: Any = ()) -> None:
        """`example` is its value in a recorded tape. Without a function, each `Sizes` is given its value."""
        self.example, self.function, self.arguments, self._name = example, function, arguments, f"n{next(_counter)}"

    def __repr__(self) -> str:
        """Its variable in generated code."""
        return self._name


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """The function's results in place of a container's members. If none has changed, it is the container itself."""
    if isinstance(item, functools.partial):
        given = item.func, item.args, item.keywords
        func, args, keywords = parts = mapped(function, given)
        return item if parts is given else functools.partial(func, *args, **keywords)
    if not isinstance(item, list | tuple | dict):
        return item
    members = list(item.values()) if isinstance(item, dict) else item
    results = list(map(function, members))
    if all(result is member for result, member in zip(results, members, strict=True)):
        return item
    if isinstance(item, dict):
        return dict(zip(item, results, strict=True))
    return results if isinstance(item, list) else item._make(results) if hasattr(item, "_make") else tuple(results)


def example_of(item: Any) -> Any:
    return item.example if type(item) is Symbol else mapped(example_of, item)


def has_symbols(item: Any) -> bool:
    return example_of(item) is not item


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, or a symbol for that. The same call gives the same symbol, if it can be hashed."""
    examples = example_of(arguments)
    if examples is arguments:
        return function(*arguments)
    try:
        known = _derived.get((function, arguments))
    except TypeError:
        return Symbol(function(*examples), function, arguments)
    return known or _derived.setdefault((function, arguments), Symbol(function(*examples), function, arguments))


class Sizes(dict[Symbol, Any]):
    """The symbols' values for one set of shapes. A derived one is computed when it is first asked for."""

    def __missing__(self, symbol: Symbol) -> Any:
        assert symbol.function is not None
        value = self[symbol] = symbol.function(*map(self.value_of, symbol.arguments))
        return value

    def value_of(self, item: Any) -> Any:
        kind = type(item)
        return item if kind is int else self[item] if kind is Symbol else mapped(self.value_of, item)
