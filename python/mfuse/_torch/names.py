"""Looks up a private name of PyTorch at its first use, and keeps it as a global of the module that lists it."""

import importlib
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class MissingName(AttributeError):
    """This release of PyTorch lacks a private name that mfuse needs."""


class Attribute(NamedTuple):
    """A private attribute of PyTorch's objects. It resolves to a function that reads it from one."""

    name: str
    sample: Callable[[], object]  # an object, or a class, that must have it


# A string is `module:attribute.attribute`.
Table = Mapping[str, str | Attribute]


def find(path: str) -> Any:
    module, _, attributes = path.partition(":")
    try:
        return operator.attrgetter(attributes)(importlib.import_module(module))
    except (AttributeError, ImportError) as error:
        raise MissingName(f"torch {torch.__version__} has no {module}.{attributes}") from error


def on_first_use(namespace: dict[str, Any], table: Table) -> Callable[[str], Any]:
    """The `__getattr__` of the module whose globals are `namespace`."""

    def resolve(name: str) -> Any:
        if name not in table:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        entry = table[name]
        namespace[name] = operator.attrgetter(entry.name) if isinstance(entry, Attribute) else find(entry)
        return namespace[name]

    return resolve
