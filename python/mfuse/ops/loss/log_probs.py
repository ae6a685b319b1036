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

from mfuse import _torch
from mfuse._runtime import limits
from mfuse._runtime.launch import launcher
from mfuse.ops import _autograd, _checks, linear
from mfuse.ops._layout import gemm_dtype, without_autocast, working_dtype
from mfuse.ops._split_backward import splittable
from mfuse.ops.loss.cross_entropy import Head, check_head_and_labels, head_grads_by_rerun
from mfuse.ops.loss.labels import start_label_check

# The GEMMs want many rows at once, and the softmax's fp32 temporaries few.
_SOFTMAX_ELEMENTS = 1 << 24


class LogProbs(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    top1: Tensor


class _Scoring(NamedTuple):
    """The scores are `scale * logits`, or with a cap `cap * tanh(scale * logits)`."""

    scale: float
    cap: float

    def __call__(self, logits: Tensor) -> Tensor:
        scores = logits.to(working_dtype(logits.dtype))
        scores = scores if self.scale == 1 else scores * self.scale
        return scores.tanh() * self.cap if self.cap else scores


def _statistics(scores: Tensor, labels: Tensor) -> tuple[LogProbs, Tensor, Tensor]:
    """Also gives every class's probability and its logarithm."""
    logs = scores.log_softmax(-1)
    log_probs, probs = logs.gather(-1, labels[:, None])[:, 0], logs.exp()
    logs = logs.masked_fill(logs.isneginf(), 0)  # a class that a bias of -inf bans adds no entropy
    return LogProbs(log_probs, -(probs * logs).sum(-1), scores.argmax(-1)), probs, logs


def _in_pytorch(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, scoring: _Scoring
) -> LogProbs:
    ignored = labels == ignore_index
    logits = F.linear(hidden.masked_fill(ignored[:, None], 0), weight, bias)
    (log_probs, entropy, top1), _, _ = _statistics(scoring(logits), labels.masked_fill(ignored, 0))
    return LogProbs(log_probs.masked_fill(ignored, 0), entropy.masked_fill(ignored, 0), top1.masked_fill(ignored, -1))


def _score_rows(
    logits: Tensor, labels: Tensor, log_prob_grad: Tensor | None, entropy_grad: Tensor | None, scoring: _Scoring
) -> LogProbs:
    """Given an upstream gradient, overwrites the logits with theirs."""
    scores = scoring(logits)
    results, probs, logs = _statistics(scores, labels)
    if log_prob_grad is None:
        return results
    if entropy_grad is None:
        grad = probs.mul_(-log_prob_grad[:, None])
    else:
        weights = logs.add_(results.entropy[:, None]).mul_(-entropy_grad[:, None]).sub_(log_prob_grad[:, None])
        grad = probs.mul_(weights)
    grad.scatter_add_(-1, labels[:, None], log_prob_grad[:, None])
    if scoring.cap:
        grad.mul_((scoring.cap - scores) * (scoring.cap + scores) / scoring.cap)
    torch.mul(grad, scoring.scale, out=logits)
    return results


def _gemm_into_wide(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> None:
    # Only a GPU's GEMM can write fp32 from 16-bit operands.
    operands = (a, b) if out.is_cuda else (a.to(out.dtype), b.to(out.dtype))
    linear.gemm_into(out, *operands, accumulate=accumulate)


def _rows_to_score(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Waits for the GPU, to leave out the unlabelled rows. During CUDA graph capture it cannot, and takes them all."""
    if labels.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.arange(len(labels), device=labels.device)
    finish_check = start_label_check(labels, classes, ignore_index)
    rows = (labels != ignore_index).nonzero()[:, 0]
    finish_check()
    return rows


@launcher(
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? log_prob_grad, Tensor? entropy_grad,"
    " bool[] wanted, int classes, int ignore_index, float[] constants)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
)
def _chunked_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    log_prob_grad: Tensor | None,
    entropy_grad: Tensor | None,
    wanted: list[bool],
    classes: int,
    ignore_index: int,
    constants: list[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The three results, and the `wanted` gradients of hidden, weight and bias, which need a `log_prob_grad`."""
    wide, scoring = working_dtype(hidden.dtype), _Scoring(*constants)
    results = LogProbs(*(labels.new_zeros(len(labels), dtype=dtype) for dtype in (wide, wide, torch.int64)))
    hidden_grad, weight_grad, bias_grad = (
        hidden.new_zeros(shape, dtype=wide) if is_wanted else None
        for shape, is_wanted in zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    )
    if isinstance(hidden, _torch.fake.FakeTensor) or hidden.is_meta:
        return *results, hidden_grad, weight_grad, bias_grad

    ignored = labels == ignore_index
    targets = labels.masked_fill(ignored, 0)
    upstream = [None if each is None else each.masked_fill(ignored, 0) for each in (log_prob_grad, entropy_grad)]
    scored = _rows_to_score(labels, classes, ignore_index)
    buffer = hidden.new_empty((min(limits.LOSS_CHUNK_TOKENS, len(scored)), len(weight)))
    softmax_rows = max(_SOFTMAX_ELEMENTS // classes, 1)
    for chunk in scored.split(limits.LOSS_CHUNK_TOKENS) if len(scored) else ():
        rows, logits = hidden[chunk].masked_fill_(ignored[chunk, None], 0), buffer[: len(chunk)]
        linear.gemm_into(logits, rows, weight.t(), bias)
        # The columns that pad the vocabulary are zeros, which is their gradient too.
        for at, part in zip(chunk.split(softmax_rows), logits[:, :classes].split(softmax_rows), strict=True):
            first, second = (None if each is None else each[at] for each in upstream)
            for whole, values in zip(results, _score_rows(part, targets[at], first, second, scoring), strict=True):
                whole[at] = values
            if bias_grad is not None:
                bias_grad[:classes] += part.sum(0, dtype=wide)
        if weight_grad is not None:
            _gemm_into_wide(weight_grad, logits.t(), rows, accumulate=True)
        if hidden_grad is not None:
            rows_grad = torch.empty_like(rows, dtype=wide)
            _gemm_into_wide(rows_grad, logits, weight)
            hidden_grad[chunk] = rows_grad
    for whole, nothing in zip(results, (0, 0, -1), strict=True):
        whole.masked_fill_(ignored, nothing)
    return *results, hidden_grad, weight_grad, bias_grad


def _grads_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    hidden, *values, labels, _ = ctx.saved_tensors

    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LogProbs:
        return _in_pytorch(hidden, weight, bias, labels, ctx.ignore_index, _Scoring(*ctx.constants))

    return *head_grads_by_rerun(ctx, forward, hidden, values, (*out_grads[:2], None)), *(None,) * 6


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
        constants: list[float],
        ahead: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ones = labels.new_ones(len(labels), dtype=working_dtype(hidden.dtype)) if ahead else None
        log_probs, entropy, top1, unit_grad, _, _ = _chunked_log_probs(
            *(hidden, weight_values, bias_values, labels, ones, None, [ahead, False, False]),
            *(len(weight), ignore_index, constants),
        )
        ctx.save_for_backward(hidden, weight_values, bias_values, labels, unit_grad)
        ctx.mark_non_differentiable(top1)
        _autograd.keep_none_grads(ctx)
        ctx.height, ctx.ignore_index, ctx.constants = len(weight), ignore_index, constants
        ctx.edges = _autograd.edge_of(weight), _autograd.edge_of(bias)
        return log_probs, entropy, top1

    @staticmethod
    @_autograd.with_pytorch_backward(_grads_in_pytorch)
    def backward(ctx: Any, log_prob_grad: Any, entropy_grad: Any, _top1_grad: Any) -> tuple[Tensor | None, ...]:
        hidden, weight_values, bias_values, labels, unit_grad = ctx.saved_tensors
        if unit_grad is not None and entropy_grad is None:
            return unit_grad * log_prob_grad.masked_fill(labels == ctx.ignore_index, 0)[:, None], *(None,) * 8
        if log_prob_grad is None:
            log_prob_grad = torch.zeros_like(entropy_grad)
        with without_autocast(hidden):
            _, _, _, hidden_grad, *head_grads = _chunked_log_probs(
                *(hidden, weight_values, bias_values, labels, log_prob_grad, entropy_grad),
                *(list(ctx.needs_input_grad[:3]), ctx.height, ctx.ignore_index, ctx.constants),
            )
        return hidden_grad, *(None if grad is None else grad[: ctx.height] for grad in head_grads), *(None,) * 6


_apply: Callable[..., Any] = _HeadLogProbs.apply


def _needs_pytorch(*tensors: Tensor | None) -> bool:
    """Transforms and tensor subclasses cannot see into the chunked pass."""
    if torch.compiler.is_compiling():
        return False
    is_subclass = any(type(each) not in (Tensor, torch.nn.Parameter, type(None)) for each in tensors)
    return is_subclass or _autograd.is_transformed()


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
    scale, cap = (logit_scale / temperature, 0.0) if softcap is None else (logit_scale / softcap, softcap / temperature)
    dtype, classes = gemm_dtype(hidden), labels.reshape(-1).long()
    rows = hidden.reshape(len(classes), hidden.shape[-1]).to(dtype)
    with without_autocast(hidden):
        if _needs_pytorch(hidden, weight, bias, labels):
            cast_bias = None if bias is None else bias.to(dtype)
            results = _in_pytorch(rows, weight.to(dtype), cast_bias, classes, ignore_index, _Scoring(scale, cap))
        else:
            is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
            # In fp16, a gradient formed before the scaler's factor is known would underflow. A compiled backward pass
            # gets zeros for the entropy's gradient, which it cannot tell from real ones.
            ahead = is_frozen and rows.requires_grad and dtype != torch.float16
            ahead = ahead and torch.is_grad_enabled() and not torch.compiler.is_compiling()
            head = Head.of(weight, bias, dtype, snapshot=False)
            results = _apply(rows, *head, classes, ignore_index, [float(scale), float(cap)], ahead)
    return LogProbs(*(each.view(labels.shape) for each in results))
