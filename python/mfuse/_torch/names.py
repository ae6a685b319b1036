"""Looks up a private name of PyTorch at its first use, and keeps it as a global of the module that lists it."""

import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch


class MissingName(AttributeError):
    """This release of PyTorch lacks a private name that mfuse needs."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"torch {torch.__version__} has no {self.path}, a private name that mfuse needs"


class Attribute(NamedTuple):
    """A private attribute of PyTorch's objects. It resolves to a function that reads it from one."""

    owner: str  # the path of their class
    name: str
    sample: Callable[[Any], object] = lambda owner: owner  # from that class, something that must have the attribute


Entry = str | Attribute  # a string is a path, `module:attribute.attribute`
Table = Mapping[str, Entry]
Reads = Mapping[str, Sequence[Entry]]  # for the probe: what a module's own functions and constants use directly


def instance(owner: Any) -> object:
    return owner()


def find(path: str) -> Any:
    module, _, attributes = path.partition(":")
    try:
        return operator.attrgetter(attributes)(importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise MissingName(f"{module}.{attributes}") from error


def on_first_use(namespace: dict[str, Any], table: Table) -> Callable[[str], Any]:
    """The `__getattr__` of the module whose globals are `namespace`."""

    def resolve(name: str) -> Any:
        if name not in table:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        entry = table[name]
        namespace[name] = operator.attrgetter(entry.name) if isinstance(entry, Attribute) else find(entry)
        return namespace[name]

    return resolve
