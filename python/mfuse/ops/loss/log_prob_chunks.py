"""The GEMMs of `linear_log_probs`, over the labelled rows, a chunk at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mfuse._runtime import abi
from mfuse._runtime.launch import launcher
from mfuse.ops import linear
from mfuse.ops._layout import working_dtype
from mfuse.ops.linear.grouped import has_values
from mfuse.ops.loss import row_summary
from mfuse.ops.loss.labels import start_label_check
from mfuse.ops.loss.row_summary import Scoring


class _LabelledRows:
    """Waits for the GPU, to leave out the others. During CUDA graph capture it cannot, and makes them zeros."""

    def __init__(self, labels: Tensor, classes: int, ignore_index: int) -> None:
        self._rows = len(labels)
        self._kept = self._ignored = None
        if labels.is_cuda and torch.cuda.is_current_stream_capturing():
            self._ignored = labels == ignore_index
        elif ignored := start_label_check(labels, classes, ignore_index)():
            self._kept = (labels == ignore_index).to(torch.uint8).argsort(stable=True)[: self._rows - ignored]

    def _masked(self, tensor: Tensor, value: int) -> Tensor:
        if self._ignored is None:
            return tensor
        return tensor.masked_fill(self._ignored.view(-1, *[1] * (tensor.dim() - 1)), value)

    def take(self, tensor: Tensor) -> Tensor:
        return self._masked(tensor, 0).contiguous() if self._kept is None else tensor.index_select(0, self._kept)

    def put_back(self, tensor: Tensor, others: int = 0) -> Tensor:
        if self._kept is None:
            return self._masked(tensor, others)
        return tensor.new_full((self._rows, *tensor.shape[1:]), others).index_copy_(0, self._kept, tensor)


def _logits_by_chunk(rows: Tensor, weight: Tensor, bias: Tensor | None, chunk: int) -> Iterator[tuple[slice, Tensor]]:
    buffer = rows.new_empty((min(chunk, len(rows)), len(weight)))
    for start in range(0, len(rows), chunk):
        span, logits = slice(start, start + chunk), buffer[: len(rows) - start]
        linear.gemm_into(logits, rows[span], weight.t(), bias)
        yield span, logits


def _gemm_into_wide(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
    # Only a GPU's GEMM can write fp32 from 16-bit operands.
    operands = (a, b) if out.is_cuda else (a.to(out.dtype), b.to(out.dtype))
    linear.gemm_into(out, *operands, accumulate=accumulate)


@launcher(
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, bool ahead, int classes, int ignore_index, int chunk,"
    " float[] constants) -> (Tensor, Tensor, Tensor?)"
)
def chunked_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ahead: bool,
    classes: int,
    ignore_index: int,
    chunk: int,
    constants: list[float],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's summary and top class. With `ahead`, also its log-probability's gradient by its hidden state."""
    wide, scoring = working_dtype(hidden.dtype), Scoring(*constants)
    labelled = _LabelledRows(labels, classes, ignore_index) if has_values(hidden) else None
    if labelled is not None:
        hidden, labels = labelled.take(hidden), labelled.take(labels)
    summary, top1 = hidden.new_empty((len(hidden), abi.LOG_PROBS_SUMMARY), dtype=wide), labels.new_empty(len(hidden))
    unit_grad = hidden.new_empty(hidden.shape, dtype=wide) if ahead else None
    if labelled is None:
        return summary, top1, unit_grad

    ones = summary.new_ones(min(chunk, len(hidden)) if ahead else 0)
    for span, logits in _logits_by_chunk(hidden, weight, bias, chunk):
        row_summary.summarize(logits, labels[span], summary[span], top1[span], classes, scoring)
        if unit_grad is not None:
            upstream = ones[: len(logits)], None
            row_summary.overwrite_with_grad(logits, labels[span], summary[span], *upstream, classes, scoring)
            _gemm_into_wide(unit_grad[span], logits, weight)
    return (
        labelled.put_back(summary),
        labelled.put_back(top1, -1),
        None if unit_grad is None else labelled.put_back(unit_grad),
    )


@launcher(
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor summary, Tensor log_prob_grad,"
    " Tensor? entropy_grad, bool[] wanted, int classes, int ignore_index, int chunk, float[] constants)"
    " -> (Tensor?, Tensor?, Tensor?)"
)
def chunked_log_probs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    summary: Tensor,
    log_prob_grad: Tensor,
    entropy_grad: Tensor | None,
    wanted: list[bool],
    classes: int,
    ignore_index: int,
    chunk: int,
    constants: list[float],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `wanted` gradients of hidden, weight and bias, from recomputed logits."""
    scoring = Scoring(*constants)
    labelled = _LabelledRows(labels, classes, ignore_index) if has_values(hidden) else None
    if labelled is not None:
        hidden, labels, summary, log_prob_grad = map(labelled.take, (hidden, labels, summary, log_prob_grad))
        entropy_grad = None if entropy_grad is None else labelled.take(entropy_grad)
    hidden_grad = summary.new_empty(hidden.shape) if wanted[0] else None
    weight_grad = (summary.new_empty if len(hidden) else summary.new_zeros)(weight.shape) if wanted[1] else None
    bias_grad = summary.new_zeros(len(weight)) if wanted[2] else None
    if labelled is None:
        return hidden_grad, weight_grad, bias_grad

    for span, logits in _logits_by_chunk(hidden, weight, bias, chunk):
        upstream = log_prob_grad[span], None if entropy_grad is None else entropy_grad[span]
        row_summary.overwrite_with_grad(logits, labels[span], summary[span], *upstream, classes, scoring)
        if hidden_grad is not None:
            _gemm_into_wide(hidden_grad[span], logits, weight)
        if weight_grad is not None:
            _gemm_into_wide(weight_grad, logits.t(), hidden[span], accumulate=span.start > 0)
        if bias_grad is not None:
            bias_grad += logits.sum(0, dtype=summary.dtype)
    return None if hidden_grad is None else labelled.put_back(hidden_grad), weight_grad, bias_grad
