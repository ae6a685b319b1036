"""What a function has read from outside its arguments, as paths from one root, which another root may follow too.

Layers share a graph, and each may have a closure or a `self` of its own. So a function counts as the same if its code
is, an object if its class is, and then all that was read from them has to be the same too.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from mfuse.fusion.capture.assumptions import is_literal

Getter = Callable[[Any], Any]


def _identity(value: Any) -> tuple[type, Any]:
    kind = type(value)
    if kind is FunctionType:
        return kind, value.__code__
    if is_literal(value):
        return kind, repr(value)
    return kind, value if isinstance(value, ModuleType | BuiltinFunctionType | type) else None


class _Read(NamedTuple):
    owner: int
    get: Getter
    identity: tuple[type, Any]
    first: int  # the earliest read of the same object, from which any further ones start


class Reads:
    def __init__(self, root: Any) -> None:
        self._root = _identity(root)
        self._reads: list[_Read] = []
        self._values: list[Any] = [root]
        self._indexes: dict[int, int] = {id(root): 0}
        self._done: dict[tuple[int, str], Any] = {}

    def knows(self, value: Any) -> bool:
        return id(value) in self._indexes

    def read(self, owner: Any, name: str, get: Getter) -> Any:
        """`get(owner)`, where the owner is the root or has been read."""
        key = self._indexes[id(owner)], name
        if key not in self._done:
            value, index = get(owner), len(self._values)
            first = index if is_literal(value) else self._indexes.setdefault(id(value), index)
            self._reads.append(_Read(key[0], get, _identity(value), first))
            self._values.append(value)
            self._done[key] = value
        return self._done[key]

    def attribute(self, owner: Any, name: str) -> Any:
        return self.read(owner, f".{name}", lambda each: getattr(each, name))

    def parts_of(self, method: MethodType) -> tuple[Any, Any]:
        return self.attribute(method, "__func__"), self.attribute(method, "__self__")

    def variable(self, function: FunctionType, name: str) -> Any:
        """One of its closure, a global or a builtin."""
        if name in (names := function.__code__.co_freevars):
            at = names.index(name)
            return self.read(function, name, lambda each: each.__closure__[at].cell_contents)
        return self.read(
            function, name, lambda each: (each.__globals__ if name in each.__globals__ else each.__builtins__)[name]
        )

    def default(self, function: FunctionType, name: str) -> Any:
        code = function.__code__
        if name not in (positional := code.co_varnames[: code.co_argcount]):
            return self.read(function, f"={name}", lambda each: each.__kwdefaults__[name])
        from_the_end = positional.index(name) - len(positional)
        return self.read(function, f"={name}", lambda each: each.__defaults__[from_the_end])

    def seal(self) -> None:
        """Lets go of the objects, which may be parts of the model."""
        self._values, self._indexes, self._done = [], {}, {}

    def hold_for(self, root: Any) -> bool:
        values = [root]
        try:
            if _identity(root) != self._root:
                return False
            for owner, get, identity, first in self._reads:
                values.append(value := get(values[owner]))
                if _identity(value) != identity or values[first] is not value:
                    return False
        except Exception:  # something that was read is gone
            return False
        return True
