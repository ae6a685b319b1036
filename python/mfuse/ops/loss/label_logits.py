"""Each token's logit for its label, from one row of the output head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse.ops import _autograd
from mfuse.ops._layout import working_dtype
from mfuse.ops._split_backward import splittable
from mfuse.ops.loss.cross_entropy import Head, head_grads_by_rerun
from mfuse.ops.loss.labels import start_label_check


def _pick(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    dtype = working_dtype(hidden.dtype)
    picked = (hidden.to(dtype) * F.embedding(labels, weight)).sum(-1)
    return picked if bias is None else picked + bias.to(dtype)[labels]


@splittable
class _LabelLogits(torch.autograd.Function):
    """One node, as the unfused head is: PyTorch 2.11's zero-bubble schedules would count a chain of them twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, labels: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, head.weight_values, head.bias_values, labels)
        ctx.set_materialize_grads(False)
        ctx.height, ctx.edges = weight.shape[0], (_autograd.edge_of(weight), _autograd.edge_of(bias))
        return _pick(hidden, head.weight_values, head.bias_values, labels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        hidden, *values, labels = ctx.saved_tensors

        def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
            return [_pick(hidden, weight, bias, labels)]

        return *head_grads_by_rerun(ctx, forward, hidden, values, [grad]), None, None


def label_logits(hidden: Tensor, head: Head, labels: Tensor, classes: int) -> Tensor:
    start_label_check(labels, classes, 0)()
    return _LabelLogits.apply(hidden, head.weight, head.bias, head, labels)  # type: ignore[no-any-return,no-untyped-call]
