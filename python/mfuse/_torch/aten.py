"""Private ATen ops, and the classes of ops."""

import functools
from typing import Any

import torch

from .names import Attribute, Table, on_first_use

NAMES: Table = {
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "to_copy": "torch:ops.aten._to_copy.default",
    "log_softmax": "torch:ops.aten._log_softmax.default",
    "is_compatible_data": "torch:ops.aten._has_compatible_shallow_copy_type.default",  # asked by `x.data = y`
    "assert_async": "torch:_assert_async",
    "grouped_mm": "torch:_grouped_mm",
    "scaled_mm": "torch:_scaled_mm",
    "foreach_div_": "torch:_foreach_div_",
    "foreach_mul": "torch:_foreach_mul",
    "foreach_norm": "torch:_foreach_norm",
    "sdpa_choice": "torch:_fused_sdp_choice",
    "cudnn_attention": "torch:ops.aten._scaled_dot_product_cudnn_attention",
    "cudnn_attention_backward": "torch:ops.aten._scaled_dot_product_cudnn_attention_backward",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "schema": Attribute("torch:ops.aten.mm.default", "_schema"),
    "cpp_function": Attribute("torch:ops.aten.mm.default", "_op"),
}
__getattr__ = on_first_use(globals(), NAMES)

GEMM_NAMES = ("_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm")  # their first two arguments are multiplied
FLEX_DEVICE_CHECK = "_validate_device"  # a function of torch.nn.attention.flex_attention
FLEX_BACKWARD_TRACER = "torch._higher_order_ops.flex_attention", "create_fw_bw_graph"  # a module, and its function
SDPA_PREFIX = "_scaled_dot_product"
SOFTMAX_PARAMETERS = ("dim", "_stacklevel", "dtype")  # of F.softmax and F.log_softmax, after the input

# Ops that Inductor fuses, beside views and those that are tagged as pointwise. By the names of their packets:
COPYING_NAMES = frozenset(["clone", "_unsafe_view", "_reshape_copy", "lift_fresh_copy"])
FUSIBLE_NAMES = frozenset(["_to_copy", "_prelu_kernel", "_softmax", "_log_softmax", "_fused_rms_norm"])
SOFTMAX_AND_CAST_NAMES = frozenset(["_to_copy", "_softmax", "_softmax_backward_data"])
MEMORY_VIEW_NAMES = frozenset(["as_strided", "_reshape_alias"])  # their results depend on their operand's strides


@functools.cache
def foreach_writes() -> frozenset[Any]:
    """As `__torch_function__` is given them. Each writes to the tensors in its first argument."""
    names = [name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")]
    packets = [getattr(torch.ops.aten, name) for name in names]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    return frozenset([*(getattr(torch, name) for name in names), *packets, *overloads])
