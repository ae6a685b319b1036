"""Looks into the frame that Dynamo is capturing. These are its internals, so a failure only means "unknown"."""

from typing import Any

from mfuse import _torch


def value_of(source: Any) -> Any:
    """The real object behind one of Dynamo's sources, or None."""
    try:
        traced = _torch.dynamo.current_translator().output
        return source.get_value({"G": traced.global_scope, "L": traced.local_scope}, {}, {})
    except Exception:
        return None


def owner() -> Any:
    """After a graph break, a submodule's `forward` is a frame of its own. This is then that submodule."""
    return value_of(_torch.dynamo.LocalSource("self"))
