"""The argmax of deferred logits, from a chunk of them at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse.fusion.logits.fused_loss import LossInputs
from mfuse.fusion.logits.lazy_group import undisturbed

FUNCTIONS = (torch.argmax, Tensor.argmax)
_CHUNK_TOKENS = 1024


def argmax(logits: LossInputs, dim: Any = None, keepdim: Any = False, *more: Any, **unusual: Any) -> Tensor | None:
    """None unless it is over the classes, of the head's own values: any rounding since could have made other ties."""
    pending, head = logits.pending, logits.head
    is_as_made = not (pending.is_rounded or pending.cap or pending.sign) and pending.bias is None
    is_usual = not more and not unusual and type(dim) is int and type(keepdim) is bool
    if not (is_as_made and is_usual and logits.is_class_axis(dim)):
        return None
    with undisturbed(), torch.no_grad():
        rows = pending.rows(logits.hidden).reshape(-1, logits.hidden.shape[-1])
        tops = [
            F.linear(chunk, head.weight_values, head.bias_values)[:, : pending.classes].argmax(-1)
            for chunk in rows.split(_CHUNK_TOKENS)
        ]
        result = torch.cat(tops).view(logits.row_shape)
        return (result.unsqueeze(pending.class_axis) if keepdim else result).clone()  # PyTorch's is no view
