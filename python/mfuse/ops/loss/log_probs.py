"""Output head + each token's log-probability, entropy and top class, with the logits of one chunk at a time.

A row's log-probability has one number as its upstream gradient. So with a frozen head, the forward pass forms the
hidden states' gradient for an upstream of 1, and the backward pass only scales it: two GEMMs in all. Any other gradient
recomputes the logits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse._runtime import backend, limits
from mfuse.ops import _autograd, _checks
from mfuse.ops._layout import gemm_dtype, without_autocast
from mfuse.ops._split_backward import splittable
from mfuse.ops.loss import row_summary
from mfuse.ops.loss.cross_entropy import (
    Head,
    check_head_and_labels,
    count_direct_call,
    head_grads_by_rerun,
    padded_values,
)
from mfuse.ops.loss.log_prob_chunks import chunked_log_probs, chunked_log_probs_backward
from mfuse.ops.loss.row_summary import Scoring

# A frozen head's chunks need only enough rows to hide the reading of its weight: 1024 of Qwen's 151936 classes.
_FROZEN_CHUNK_LOGITS = 160_000_000
_LEAST_CHUNK_TOKENS = 512


class LogProbs(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    top1: Tensor


def _in_pytorch(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, scoring: Scoring
) -> LogProbs:
    ignored = labels == ignore_index
    scores = scoring(F.linear(hidden.masked_fill(ignored[:, None], 0), weight, bias))
    logs = scores.log_softmax(-1)
    log_probs = logs.gather(-1, labels.masked_fill(ignored, 0)[:, None])[:, 0]
    entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1)  # a bias of -inf may ban a class
    top1 = scores.argmax(-1)
    return LogProbs(log_probs.masked_fill(ignored, 0), entropy.masked_fill(ignored, 0), top1.masked_fill(ignored, -1))


def _grads_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias_values, labels, _, _ = ctx.saved_tensors
    values = [padded_values(weight, hidden.dtype, snapshot=False), bias_values]

    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LogProbs:
        return _in_pytorch(hidden, weight, bias, labels, ctx.ignore_index, Scoring(*ctx.constants))

    return *head_grads_by_rerun(ctx, forward, hidden, values, (*out_grads[:2], None)), *(None,) * 8


@splittable
class _HeadLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_values: Tensor,
        bias_values: Tensor | None,
        labels: Tensor,
        ignore_index: int,
        chunk: int,
        constants: list[float],
        ahead: bool,
        casts_again: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        summary, top1, unit_grad = chunked_log_probs(
            hidden, weight_values, bias_values, labels, ahead, len(weight), ignore_index, chunk, constants
        )
        ctx.save_for_backward(hidden, weight if casts_again else weight_values, bias_values, labels, summary, unit_grad)
        ctx.mark_non_differentiable(top1, summary)
        _autograd.keep_none_grads(ctx)
        ctx.height, ctx.ignore_index, ctx.chunk, ctx.constants = len(weight), ignore_index, chunk, constants
        ctx.edges = _autograd.edge_of(weight), _autograd.edge_of(bias)
        return summary[:, row_summary.LOG_PROB].clone(), summary[:, row_summary.ENTROPY].clone(), top1, summary

    @staticmethod
    @_autograd.with_pytorch_backward(_grads_in_pytorch)
    def backward(
        ctx: Any, log_prob_grad: Any, entropy_grad: Any, _top1_grad: Any, _summary_grad: Any
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias_values, labels, summary, unit_grad = ctx.saved_tensors
        if unit_grad is not None and entropy_grad is None:
            return unit_grad * log_prob_grad.masked_fill(labels == ctx.ignore_index, 0)[:, None], *(None,) * 10
        if log_prob_grad is None:
            log_prob_grad = torch.zeros_like(entropy_grad)
        with without_autocast(hidden):
            weight_values = padded_values(weight, hidden.dtype, snapshot=False)
            hidden_grad, *head_grads = chunked_log_probs_backward(
                *(hidden, weight_values, bias_values, labels, summary, log_prob_grad, entropy_grad),
                *(list(ctx.needs_input_grad[:3]), ctx.height, ctx.ignore_index, ctx.chunk, ctx.constants),
            )
        return hidden_grad, *(None if grad is None else grad[: ctx.height] for grad in head_grads), *(None,) * 8


_apply: Callable[..., Any] = _HeadLogProbs.apply


def needs_pytorch(*tensors: Tensor | None) -> bool:
    """Transforms and tensor subclasses cannot see into the chunked pass."""
    if torch.compiler.is_compiling():
        return False
    is_subclass = any(type(each) not in (Tensor, torch.nn.Parameter, type(None)) for each in tensors)
    return is_subclass or _autograd.is_transformed()


def _chunk_tokens(classes: int, *, is_frozen: bool) -> int:
    """The same with and without gradients, so that a policy and its reference get the same bits from the GEMMs.

    A trained head's chunks are large, because each one reads and writes the weight's gradient.
    """
    if not is_frozen:
        return limits.LOSS_CHUNK_TOKENS
    tokens = _FROZEN_CHUNK_LOGITS // classes // limits.LOSS_CHUNK_MULTIPLE * limits.LOSS_CHUNK_MULTIPLE
    return min(max(tokens, _LEAST_CHUNK_TOKENS), limits.LOSS_CHUNK_TOKENS)


def score_rows(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    scoring: Scoring,
    *,
    expects_entropy_grad: bool = False,
    casts_again: bool = False,
) -> tuple[LogProbs, Tensor]:
    """From checked arguments: a matrix in the GEMMs' dtype, and int64 labels. Also gives each row's summary.

    With `casts_again`, the backward pass gets the weight itself, and no cast or padded copy is kept for it.
    """
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    # In fp16, a gradient formed before the scaler's factor is known would underflow. A compiled backward pass gets
    # zeros for the entropy's gradient, which it cannot tell from real ones.
    ahead = is_frozen and rows.requires_grad and rows.dtype != torch.float16 and not expects_entropy_grad
    ahead = ahead and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    chunk, constants = _chunk_tokens(len(weight), is_frozen=is_frozen), [float(scoring.scale), float(scoring.cap)]
    with without_autocast(rows):
        head = Head.of(weight, bias, rows.dtype, snapshot=False)
        log_probs, entropy, top1, summary = _apply(
            rows, *head, labels, ignore_index, chunk, constants, ahead, casts_again
        )
    return LogProbs(log_probs, entropy, top1), summary


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> LogProbs:
    """Of `softmax(z / temperature)`: the label's log-probability, the entropy, and the likeliest class.

    `z` is `linear(hidden, weight, bias) * logit_scale`, which `softcap` makes `softcap * tanh(z / softcap)`. Each
    result has the shape of `labels`. An ignored row gives 0, 0 and -1. GEMMs run as in `linear_cross_entropy`.
    """
    check_head_and_labels(hidden, weight, bias, labels, ignore_index, logit_scale, softcap)
    _checks.number("temperature", temperature, 1e-30, 1e30)

    count_direct_call()
    dtype, classes, scoring = (
        gemm_dtype(hidden),
        labels.reshape(-1).long(),
        Scoring.of(temperature, logit_scale, softcap),
    )
    rows = hidden.reshape(len(classes), hidden.shape[-1]).to(dtype)
    if needs_pytorch(hidden, weight, bias, labels):
        cast_bias = None if bias is None else bias.to(dtype)
        with without_autocast(hidden):
            results = _in_pytorch(rows, weight.to(dtype), cast_bias, classes, ignore_index, scoring)
    else:
        if not torch.compiler.is_compiling():
            backend.counted("linear_log_probs", backend.choose(rows))
        results, _ = score_rows(rows, weight, bias, classes, ignore_index, scoring)
    return LogProbs(*(each.view(labels.shape) for each in results))
