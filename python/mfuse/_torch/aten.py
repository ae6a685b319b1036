"""Private ATen ops, and the classes of ops."""

import torch

from .names import Attribute, Table, on_first_use

NAMES: Table = {
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    "to_copy": "torch:ops.aten._to_copy.default",
    "log_softmax": "torch:ops.aten._log_softmax.default",
    "grouped_mm": "torch:_grouped_mm",
    "sdpa_choice": "torch:_fused_sdp_choice",
    "cudnn_attention": "torch:ops.aten._scaled_dot_product_cudnn_attention",
    "cudnn_attention_backward": "torch:ops.aten._scaled_dot_product_cudnn_attention_backward",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "schema": Attribute("_schema", lambda: torch.ops.aten.mm.default),
    "cpp_function": Attribute("_op", lambda: torch.ops.aten.mm.default),
}
__getattr__ = on_first_use(globals(), NAMES)

GEMM_NAMES = ("_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm")  # their first two arguments are multiplied
SDPA_PREFIX = "_scaled_dot_product"
SOFTMAX_PARAMETERS = ("dim", "_stacklevel", "dtype")  # of F.softmax and F.log_softmax, after the input
