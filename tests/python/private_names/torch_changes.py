"""Plays a release of PyTorch that has dropped a private name."""

import contextlib
import importlib
import sys

import pytest

from mfuse import _torch
from mfuse._torch import names, probe


class _Without:
    """An object, except that it lacks a chain of attributes. Those of C types and of `torch.ops` cannot be deleted."""

    def __init__(self, real, chain):
        self.__real, self.__chain = real, chain

    def __getattr__(self, name):
        first, *rest = self.__chain
        if name != first:
            return getattr(self.__real, name)
        if not rest:
            raise AttributeError(name)
        return _Without(getattr(self.__real, name), rest)

    def __call__(self, *args):
        """An instance lacks what its class lacks."""
        return _Without(self.__real(*args), self.__chain)


def path_of(entry):
    return entry if isinstance(entry, str) else f"{entry.owner}.{entry.name}"


def _forget():
    probe._missing.cache_clear()
    for module in map(vars(_torch).get, _torch.__all__):
        for name in vars(module).get("NAMES", ()):
            vars(module).pop(name, None)


@contextlib.contextmanager
def dropped(path):
    """In here mfuse does not find `module:attribute.attribute`, though PyTorch's own code still does."""
    module, _, chain = path.partition(":")
    changed = _Without(importlib.import_module(module), chain.split("."))

    class Importer:
        @staticmethod
        def import_module(name):
            return changed if name == module else sys.modules.get(name) or importlib.import_module(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(names, "importlib", Importer)
        _forget()
        try:
            yield
        finally:
            _forget()
