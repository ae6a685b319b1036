"""Undoes a detour that Transformers takes only while it is traced.

PyTorch cannot trace a grouped GEMM of experts unless it is in bf16, so Transformers then calls a stand-in of its
own, whose backward pass first fills a gradient of all the experts' size with zeros. Our graphs run on real tensors.
"""

import torch
from torch import fx

from mfuse import _torch
from mfuse.fusion.graph import nodes

_STAND_IN = "transformers.grouped_mm_fallback"


def _is_native(weight: torch.Tensor) -> bool:
    """Whether PyTorch's own GEMM takes these weights."""
    if any(type(size) is not int or size * weight.element_size() % 16 for size in weight.shape[1:]):
        return False
    return weight.is_cpu or (weight.is_cuda and torch.cuda.get_device_capability(weight.device) >= (8, 0))


def is_call(node: fx.Node) -> bool:
    """Of PyTorch's grouped GEMM, or of the stand-in."""
    return node.op == "call_function" and (node.target is _torch.aten.grouped_mm or str(node.target) == _STAND_IN)


def restore_grouped_mm(graph: fx.Graph) -> None:
    for node in graph.nodes:
        is_stand_in = node.op == "call_function" and str(node.target) == _STAND_IN and len(node.args) >= 2
        if is_stand_in and nodes.is_tensor(node.args[1]) and _is_native(nodes.value(node.args[1])):
            node.target = _torch.aten.grouped_mm
