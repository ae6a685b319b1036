"""`mfuse run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file first.

Most of them train nothing, and some are old or lack mfuse. So this only waits for torch, with the standard library.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _install_hooks() -> None:
    """By its path: importing the package takes seconds that a launcher or a DataLoader's worker need not spend."""
    try:
        spec: Any = importlib.util.spec_from_file_location("_mfuse_run_hooks", os.path.join(_HERE, "..", "hooks.py"))
        hooks = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hooks)
        hooks.Hooks().install()
    except Exception as error:
        sys.stderr.write(f"mfuse run: cannot watch {sys.executable}, which goes on: {type(error).__name__}: {error}\n")


class _AfterTorch:
    """A finder that finds nothing itself, and leaves once torch has been imported."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "__dict__") and hasattr(loader, "exec_module"):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _install_hooks()

            loader.exec_module = exec_module
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """The user's, or the distribution's."""
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if "MFUSE_RUN" in os.environ:
    if "torch" in sys.modules:  # a .pth file has imported it
        _install_hooks()
    else:
        sys.meta_path.insert(0, _AfterTorch())
_run_the_hidden_sitecustomize()
