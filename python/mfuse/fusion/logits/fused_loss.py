"""The ways to take a loss from deferred logits. Each returns the result and what ran, or says why it cannot."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import backend
from mfuse._runtime.backend import PLAIN_TYPES, Choice
from mfuse.fusion.logits.pending_ops import PendingOps
from mfuse.ops.loss import cross_entropy
from mfuse.ops.loss.label_logits import label_logits

REPLACEMENT = "to fuse it anyway, use loss = mfuse.ops.linear_cross_entropy(hidden, head.weight, labels)"
_NEVER_A_LABEL = -(2**62)

Outcome = tuple[Tensor, Choice] | str


class LossInputs(NamedTuple):
    """What the fused loss needs in place of the logits."""

    hidden: Tensor
    head: cross_entropy.Head
    pending: PendingOps
    shape: torch.Size
    dtype: torch.dtype

    def is_class_axis(self, axis: Any) -> bool:
        axis = axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis
        return isinstance(axis, int) and axis in (self.pending.class_axis, self.pending.class_axis - len(self.shape))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.pending.class_axis], *self.shape[self.pending.class_axis + 1 :])

    def labels_fit(self, labels: Any) -> bool:
        is_index = type(labels) is Tensor and labels.dtype == torch.int64
        return is_index and labels.device == self.hidden.device and labels.shape == self.row_shape

    def weights_fit(self, weight: Any) -> bool:
        is_constant = type(weight) in PLAIN_TYPES and not weight.requires_grad
        return is_constant and weight.shape == (self.pending.classes,) and weight.device == self.hidden.device

    def _rows(self) -> Tensor:
        return self.pending.rows(self.hidden).reshape(-1, self.hidden.shape[-1])

    def _spec(self, **options: Any) -> cross_entropy.Spec:
        return cross_entropy.Spec(self.pending.classes, scale=self.pending.scale, cap=self.pending.cap, **options)

    def chunked_loss(self, labels: Tensor | None, **options: Any) -> tuple[Tensor, Tensor, Choice]:
        labels = None if labels is None else labels.reshape(-1)
        return cross_entropy.head_loss(self._rows(), self.head, labels, self._spec(**options))

    def labelled_loss(self, labels: Tensor, **options: Any) -> tuple[Tensor, Choice]:
        return cross_entropy.labelled_loss(self._rows(), self.head, labels.reshape(-1), self._spec(**options))


def _as_returned(result: Tensor, target: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    widened = torch.is_autocast_enabled(target.device.type) and dtype != torch.float64
    return (result.view(target.shape) if reduction == "none" else result).to(torch.float32 if widened else dtype)


def reduced(
    losses: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, dtype: torch.dtype
) -> Tensor:
    """What `cross_entropy` of logits in `dtype` returns, given a vector of the tokens' losses."""
    weights = target.reshape(-1) != ignore_index
    if weight is not None:
        weights = torch.where(weights, weight[target.reshape(-1) * weights], 0)  # class 0's may be infinite
        losses = losses * weights
    result = losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)
    return _as_returned(result, target, reduction, dtype)


def _cross_entropy(
    logits: LossInputs,
    target: Any,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Outcome:
    if logits.pending.sign not in (0, 1) or not logits.is_class_axis(1):
        return "the loss is not over the head's classes"
    if not logits.labels_fit(target):
        return "the targets are not one class index for each token"
    is_plain = (
        size_average is None and reduce is None and reduction in ("mean", "sum", "none") and 0 <= label_smoothing <= 1
    )
    if not is_plain or (weight is not None and (label_smoothing or not logits.weights_fit(weight))):
        return "the loss has an option that mfuse's kernel lacks, such as class weights with label smoothing"
    options = {"ignore_index": int(ignore_index), "label_smoothing": float(label_smoothing)}
    result, choice = logits.labelled_loss(target, reduction=reduction if weight is None else "none", **options)
    if weight is not None:
        return reduced(result, target, weight, ignore_index, reduction, logits.dtype), choice
    return _as_returned(result, target, reduction, logits.dtype), choice


def _nll_loss(logits: LossInputs, *args: Any, **kwargs: Any) -> Outcome:
    return (
        _cross_entropy(logits, *args, **kwargs)
        if logits.pending.sign == 1
        else "the input of nll_loss is not the log_softmax of the logits"
    )


def _gather(logits: LossInputs, dim: Any = None, index: Any = None, **unusual: Any) -> Outcome:
    pending = logits.pending
    picks_one = isinstance(index, Tensor) and index.dim() == len(logits.shape) and index.shape[pending.class_axis] == 1
    if unusual or not (logits.is_class_axis(dim) and picks_one and logits.labels_fit(labels := index.squeeze(dim))):
        return "gather does not pick one class for each token"
    if pending.sign:
        losses, _, choice = logits.chunked_loss(labels, reduction="none", ignore_index=_NEVER_A_LABEL)
        picked = losses * -pending.sign
    else:
        choice = backend.choose(logits.hidden)
        picked = label_logits(pending.rows(logits.hidden), logits.head, labels, pending.classes) * pending.scale
        picked = picked.tanh() * pending.cap if pending.cap else picked
    return picked.view(labels.shape).unsqueeze(pending.class_axis).to(logits.dtype), choice


def _take_along_dim(logits: LossInputs, indices: Any = None, dim: Any = None, **unusual: Any) -> Outcome:
    if type(indices) is Tensor and indices.dtype == torch.int64:  # unlike gather, it counts negative ones from the end
        indices = indices % logits.pending.classes
    return _gather(logits, dim, indices, **unusual)


def _logsumexp(logits: LossInputs, dim: Any = None, keepdim: bool = False, **unusual: Any) -> Outcome:
    if unusual or logits.pending.sign or not logits.is_class_axis(dim):
        return "logsumexp is not over the head's classes"
    _, log_sum, choice = logits.chunked_loss(None, reduction="none")
    result = log_sum.view(logits.row_shape)
    widened = result.is_cuda and torch.is_autocast_enabled("cuda") and logits.dtype != torch.float64
    result = result.unsqueeze(logits.pending.class_axis) if keepdim else result
    return result.to(torch.float32 if widened else logits.dtype), choice


LOSSES: dict[Any, Callable[..., Outcome]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
    torch.gather: _gather,
    Tensor.gather: _gather,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
    torch.logsumexp: _logsumexp,
    Tensor.logsumexp: _logsumexp,
    torch.special.logsumexp: _logsumexp,
}
