"""The fused ops as plain differentiable functions. On the CPU each runs its PyTorch reference.

The functions `attention` and `experts` hide the packages of those names, which `from mfuse.ops.attention import ...`
still reaches.
"""

from mfuse._runtime.backend import fallbacks
from mfuse._runtime.launch import launch_counts
from mfuse.ops.activation import bias_activation, bias_gelu, gated_activation, geglu, swiglu
from mfuse.ops.attention.flash import attention
from mfuse.ops.attention.masks import document_spans
from mfuse.ops.delta.conv import causal_conv
from mfuse.ops.delta.rule import gated_delta_rule
from mfuse.ops.experts.api import experts, sorted_experts
from mfuse.ops.loss.cross_entropy import linear_cross_entropy
from mfuse.ops.loss.labels import LabelError
from mfuse.ops.loss.log_probs import linear_log_probs
from mfuse.ops.masked_softmax import softmax
from mfuse.ops.mlp import feed_forward
from mfuse.ops.norm import dropout_add, layer_norm, rms_norm
from mfuse.ops.rotary import rope

__all__ = [
    "LabelError",
    "attention",
    "bias_activation",
    "bias_gelu",
    "causal_conv",
    "document_spans",
    "dropout_add",
    "experts",
    "fallbacks",
    "feed_forward",
    "gated_activation",
    "gated_delta_rule",
    "geglu",
    "launch_counts",
    "layer_norm",
    "linear_cross_entropy",
    "linear_log_probs",
    "rms_norm",
    "rope",
    "softmax",
    "sorted_experts",
    "swiglu",
]
