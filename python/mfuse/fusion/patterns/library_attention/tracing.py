"""Makes one node of a call of flash_attn's functions, which Dynamo would trace into or break the graph at."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._torch.opaque_calls import PythonCall
from mfuse._torch.tracing import TracedCall
from mfuse.fusion.calls.packed_attention import unpacked
from mfuse.integrations import _flash_attn


def _is_regular(call: _flash_attn.Call) -> bool:
    """Whether it gives one tensor, with the query's dtype and a row for each query."""
    operands, rank = call.operands, 4 - bool(call.boundaries)
    if call.returns_more or not all(type(each) is _torch.fake.FakeTensor for each in operands):
        return False
    is_packed, last = len(operands) < 3, operands[-1]
    if [each.dim() for each in operands] != [rank] * (len(operands) - 1) + [rank + is_packed]:
        return False
    return operands[0].dtype in (torch.bfloat16, torch.float16) and (
        not is_packed or last.shape[-3] == 4 - len(operands)
    )


def _example(function: Any, constants: dict[str, Any], names: list[str], *computed: Any) -> Tensor:
    """For fake tensors: it has the result's shape and strides, and depends on the operands."""
    call = _flash_attn.read(function, constants | dict(zip(names, computed, strict=True)))
    q, k, v = unpacked(call.operands)
    if call.is_laid_out_like_query:
        return q + (k.sum() + v.sum())
    return (q[..., :1] + (k.sum() + v.sum())).expand(*q.shape[:-1], v.shape[-1]).contiguous()


def take_flash_attn_call(traced: TracedCall) -> bool:
    """Whether it has become a node. That node calls the function, with all its arguments by name."""
    call = PythonCall.of(traced, 1)
    if call is None or not _flash_attn.is_public(call.function):
        return False
    try:
        given = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
    except TypeError:
        return False
    computed = {name: each for name, each in given.items() if call.is_computed(each)}
    constants = {name: call.constant(each) for name, each in given.items() if name not in computed}
    if not all(map(_is_plain, constants.values())):
        return False
    examples = {name: call.example(each) for name, each in computed.items()}
    if not _is_regular(_flash_attn.read(call.function, constants | examples)):
        return False
    call.guard_callee()
    node = call.make_opaque(functools.partial(_example, call.function, constants, list(computed)), [*computed.values()])
    node.target, node.kwargs = call.function, constants | dict(zip(computed, node.args, strict=True))
    node.args = ()
    return True


def _is_plain(constant: Any) -> bool:
    if type(constant) in (tuple, list):
        return all(map(_is_plain, constant))
    return constant is None or type(constant) in (bool, int, float)
