"""Fake tensors, and reasoning about their symbolic shapes."""

from collections.abc import Iterable
from typing import Any

import torch

from .names import Reads, Table, find, on_first_use

NAMES: Table = {
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
    "keeping_symbols": "torch._dispatch.python:enable_python_dispatcher",  # without it, some ops fix their sizes
    "is_dense": "torch._prims_common:is_non_overlapping_and_dense_or_false",
    "is_contiguous": "torch._prims_common:is_contiguous_or_false",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
}
READS: Reads = {
    "refusing_addresses": [
        "torch._functorch.config:patch",
        "torch._functorch.config:fake_tensor_allow_unsafe_data_ptr_access",
    ],
}
__getattr__ = on_first_use(globals(), NAMES)


def refusing_addresses() -> Any:
    """A context in which asking for a fake tensor's address raises, where it would give a null pointer."""
    return find("torch._functorch.config:patch")(fake_tensor_allow_unsafe_data_ptr_access=False)


def hint(size: Any) -> int | None:
    """The value that a size had when it was traced. None if it depends on a tensor's values."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def is_symbol(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.is_Symbol)


def is_polynomial(number: Any) -> bool:
    """Whether it is a constant, or an integer made of symbols by sums and products alone."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return True
    expression = number.node.expr
    return not expression.free_symbols or (isinstance(number, torch.SymInt) and expression.is_polynomial() is True)


def pinned_expressions(sizes: Iterable[Any]) -> list[tuple[Any, int]]:
    """The expressions in these sizes that the trace has assumed to keep their present values, if those are over 1."""
    nodes = [size.node for size in sizes if isinstance(size, torch.SymInt)]
    symbols = {symbol for node in nodes for symbol in node._expr.free_symbols}
    equations = (guard.expr for guard in (nodes[0].shape_env.guards if nodes else ()) if guard.expr.is_Equality)
    sides = (sorted(each.args, key=lambda side: bool(side.is_Integer)) for each in equations)
    pinned = [(side, int(number)) for side, number in sides if number.is_Integer and side.free_symbols & symbols]
    # Some hold for any size, though sympy cannot show it.
    return [(side, n) for side, n in pinned if n > 1 and side.subs(dict.fromkeys(side.free_symbols, 1 << 20)) != n]
