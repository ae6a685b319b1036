"""The fused ops as plain differentiable functions. On the CPU each runs its PyTorch reference."""

from mfuse.ops._backend import fallbacks
from mfuse.ops._native import launch_counts
from mfuse.ops.activation import bias_activation, bias_gelu, gated_activation, geglu, swiglu
from mfuse.ops.flash import attention
from mfuse.ops.flash_masks import document_spans
from mfuse.ops.loss import LabelError, linear_cross_entropy
from mfuse.ops.masked_softmax import softmax
from mfuse.ops.mlp import feed_forward
from mfuse.ops.norm import dropout_add, layer_norm, rms_norm
from mfuse.ops.rotary import rope

__all__ = [
    "LabelError",
    "attention",
    "bias_activation",
    "bias_gelu",
    "document_spans",
    "dropout_add",
    "fallbacks",
    "feed_forward",
    "gated_activation",
    "geglu",
    "launch_counts",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]
