"""Makes one node of bitsandbytes' 4-bit GEMM.

Traced, it would ask whether gradients are on, and then call an autograd function that keeps an object on its ctx.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._torch.opaque_calls import PythonCall
from mfuse._torch.tracing import TracedCall
from mfuse.fusion.graph import nodes, quantized
from mfuse.integrations import _bitsandbytes
from mfuse.ops.quantized import Spec


def take(function: Any, traced: TracedCall) -> bool:
    """Whether the call has become a node."""
    if not _bitsandbytes.is_matmul(function) or (call := PythonCall.of(traced, 2)) is None:
        return False
    given = dict(zip(_bitsandbytes.ARGUMENTS, call.args, strict=False)) | call.kwargs
    if len(given) != len(call.args) + len(call.kwargs) or not given.keys() <= set(_bitsandbytes.ARGUMENTS):
        return False
    passed = {name: each.realize() for name, each in given.items() if call.constant(each.realize()) is not None}
    x, packed, state, out, bias = map(passed.get, _bitsandbytes.ARGUMENTS)
    if x is None or packed is None or state is None or out is not None:
        return False
    if (found := _bitsandbytes.read_state(state, call.attribute, call.constant)) is None:
        return False
    form, weight, biases = found[0], [packed, *found[1]], [] if bias is None else [bias]
    operands = [x, *biases, *weight]
    if not all(call.is_tensor(each) and type(call.example(each)) is _torch.fake.FakeTensor for each in operands):
        return False
    bias_example = None if bias is None else call.example(bias)
    if not _bitsandbytes.takes(form, call.example(x), bias_example, list(map(call.example, weight))):
        return False

    def example(x: Tensor, *others: Tensor) -> Tensor:
        return F.linear(x, x.new_empty(form.shape), *others[: len(biases)])

    call.guard_callee()
    node = call.make_opaque(example, operands)
    first, *others = node.args
    node.args = (first, others[0] if biases else None, None, None, *others[len(biases) :])
    node.meta[nodes.MAY_SAVE] = range(len(node.args) - len(weight), len(node.args))
    quantized.mark(node, Spec(form, nodes.dtype(node)))
    return True
