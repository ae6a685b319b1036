"""Fake tensors, and reasoning about their symbolic shapes."""

from typing import Any

from .names import Reads, Table, find, on_first_use

NAMES: Table = {
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "unset_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "DataDependentOutput": "torch._subclasses.fake_tensor:DataDependentOutputException",
    "DynamicOutputShape": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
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
