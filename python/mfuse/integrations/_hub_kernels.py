"""The decorator with which Transformers chooses between a library's kernel, such as fla's, and its own fallback."""

import sys
from types import FunctionType


def asks_if_exporting(function: object, calling_file: str) -> bool:
    """On torch 2.11 any trace is told yes, and would take the fallback, which ignores packed documents' boundaries."""
    if type(function) is not FunctionType or function.__name__ != "is_torchdynamo_exporting":
        return False
    return calling_file == getattr(sys.modules.get("transformers.integrations.hub_kernels"), "__file__", None)
