"""A call of a library's causal convolution. The capture makes one node of it, and conv.py puts our kernel there."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime.context import this_thread
from mfuse._torch.opaque_calls import PythonCall
from mfuse.fusion.calls import document_ids
from mfuse.fusion.graph import nodes
from mfuse.integrations import _causal_conv1d, _fla
from mfuse.integrations._conv_spelling import ConvSpelling

_LIBRARIES = (_causal_conv1d, _fla)


def spelling_of(function: Any) -> ConvSpelling | None:
    return next((each.CONVOLUTION for each in _LIBRARIES if each.is_the_convolution(function)), None)


def _arguments(call: PythonCall) -> dict[str, Any]:
    """By name. None at all if the function would refuse them."""
    try:
        bound = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    except TypeError:
        return {}
    return dict(zip(bound.arguments, call.args, strict=False)) | call.kwargs


def length_without_documents(call: PythonCall, spelling: ConvSpelling) -> int:
    """That of its input, or 0 if it is told of documents."""
    given = _arguments(call)
    if not call.is_tensor(given.get("x")) or call.is_tensor(given.get(spelling.documents)):
        return 0
    sizes = call.example(given["x"]).shape
    return (len(sizes) == 3 and _torch.fake.hint(sizes[spelling.time_axis])) or 0


def _is_regular(spelling: ConvSpelling, x: Any, weight: Any, bias: Any, documents: Any) -> bool:
    given = [each for each in (bias, documents) if each is not None]
    if not all(type(each) is _torch.fake.FakeTensor and each.device == x.device for each in (x, weight, *given)):
        return False
    if (x.dim(), weight.dim()) != (3, 2) or not (x.is_floating_point() and weight.is_floating_point()):
        return False
    length, channels = x.shape[spelling.time_axis], x.shape[3 - spelling.time_axis]
    pairs = [(weight.shape[:1], [channels])] + ([] if bias is None else [(bias.shape, [channels])])
    if documents is not None:
        if documents.dtype not in (torch.int32, torch.int64):
            return False
        is_by_token = spelling.has_an_id_for_each_token
        pairs.append((documents.shape, [len(x), length]) if is_by_token else ((documents.dim(), len(x)), [1, 1]))
    return all(nodes.guard_same_shape(*pair) for pair in pairs)


def _example(spelling: ConvSpelling, x: Tensor, *others: Tensor) -> Any:
    """For fake tensors: it has the result's shape and strides, and depends on the operands."""
    out = x + sum(each.sum().to(x.dtype) for each in others)
    return (out, None) if spelling.is_pair else out


def take(call: PythonCall, spelling: ConvSpelling) -> str | None:
    """Makes a node that calls the function, with all its arguments by name. Or says why it does not."""
    given = _arguments(call)
    tensors = {name: given[name] for name in spelling.operands if call.is_tensor(given.get(name))}
    rest = {name: each for name, each in given.items() if name not in tensors and name not in spelling.hints}
    constants = {name: call.constant(each.realize()) for name, each in rest.items()}
    if name := spelling.unknown_option(call.function, constants):
        return f"our op has no {name}"
    x, *others = (call.example(tensors[name]) if name in tensors else constants.get(name) for name in spelling.operands)
    if x is None or "x" not in tensors or not _is_regular(spelling, x, *others):
        return "its operands are not those of our op"
    if not nodes.equal(x.stride(3 - spelling.time_axis), 1):
        return "its channels are not last in memory"
    call.guard_callee()
    node = call.make_opaque(functools.partial(_example, spelling), list(tensors.values()))
    node.target, node.kwargs = call.function, constants | dict(zip(tensors, node.args, strict=True))
    node.args = ()
    return None


class LibraryConv(NamedTuple):
    """What runs in the step. Its tensors are [batch, length, channels]."""

    spelling: ConvSpelling
    function: Callable[..., Any]
    has_silu: bool

    @classmethod
    def of(cls, call: Node) -> "LibraryConv | None":
        function: Any = call.target
        spelling = spelling_of(function)
        return None if spelling is None else cls(spelling, function, spelling.has_silu(call.kwargs))

    def positions(self, documents: Tensor, length: int) -> Tensor | str:
        """Each token's in its document, or why our kernel cannot take these documents."""
        if self.spelling.has_an_id_for_each_token:
            return document_ids.positions_of(documents)
        # The library writes no token outside the boundaries. Here those at either end are one more document.
        starts = torch.nn.functional.pad(documents.int(), (1, 0))
        tokens = torch.arange(length, dtype=torch.int32, device=documents.device)
        return tokens[None] - starts[torch.searchsorted(starts, tokens, right=True) - 1]

    def as_written(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Tensor:
        if this_thread.recorder is not None:  # which may not see the library's launches
            this_thread.recorder.is_replayable = False
        spelling, axes = self.spelling, (1, self.spelling.time_axis)
        given = dict(zip(spelling.operands, (x.contiguous().transpose(*axes), weight, bias, documents), strict=True))
        out = self.function(**given, activation="silu" if self.has_silu else None)
        return (out[0] if spelling.is_pair else out).transpose(*axes)  # type: ignore[no-any-return]
