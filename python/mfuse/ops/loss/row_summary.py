"""The two passes of `linear_log_probs` over a chunk of logits, in our kernels or in PyTorch's."""

from typing import NamedTuple

import torch
from torch import Tensor

from mfuse._runtime import backend, kernels
from mfuse._runtime.annotation import Label
from mfuse.ops._layout import working_dtype

# A summary's columns, as log_probs.h has them.
ROW_MAX, LOG_TOTAL, LOG_PROB, ENTROPY, MEAN_SCORE, LOG_SUM_OF_SQUARES = range(6)

_FORWARD = kernels.LogProbsForward(Label("log_probs", "loss"))
_BACKWARD = kernels.LogProbsBackward(Label("log_probs_backward", "loss"))
_SOFTMAX_ELEMENTS = 1 << 24  # the GEMMs want many rows at once, and PyTorch's fp32 temporaries few
_LEAST_LOG = -1024  # stands for -inf beside an exp that is 0, as for a class that a bias bans


class Scoring(NamedTuple):
    """The scores are `scale * logits`, or with a cap `cap * tanh(scale * logits)`."""

    scale: float
    cap: float

    @classmethod
    def of(cls, temperature: float, logit_scale: float, softcap: float | None) -> "Scoring":
        if softcap is None:
            return cls(logit_scale / temperature, 0.0)
        return cls(logit_scale / softcap, softcap / temperature)

    def __call__(self, logits: Tensor) -> Tensor:
        scores = logits.to(working_dtype(logits.dtype))
        scores = scores if self.scale == 1 else scores * self.scale
        return scores.tanh() * self.cap if self.cap else scores


def _parts(rows: int, classes: int) -> list[slice]:
    step = max(_SOFTMAX_ELEMENTS // classes, 1)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _summary_in_pytorch(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    row_max, top1 = scores.max(-1)
    shifted = scores - row_max[:, None]
    own, exps = shifted.gather(-1, labels[:, None])[:, 0], shifted.exp()
    weighted, squares = shifted.clamp_(min=_LEAST_LOG).mul_(exps).sum(-1), exps.square().sum(-1)
    # Without the label's term, a probability that rounds to 1 keeps its logarithm.
    others = exps.scatter_(-1, labels[:, None], 0).sum(-1)
    total = others + own.exp()
    log_total = torch.where(own == 0, others.log1p(), total.log())
    results = own - log_total, log_total - weighted / total, scores.mean(-1), squares.log() - 2 * log_total
    return torch.stack([row_max, log_total, *results], -1), top1


def summarize(logits: Tensor, labels: Tensor, summary: Tensor, top1: Tensor, classes: int, scoring: Scoring) -> None:
    """Fills `summary` and `top1`. All tensors are contiguous."""
    if backend.choose(logits).backend == "cuda":
        scale, cap = scoring
        _FORWARD(
            logits, logits=logits, labels=labels, summary=summary, top1=top1, classes=classes, scale=scale, cap=cap
        )
        return
    for part in _parts(len(logits), classes):
        summary[part], top1[part] = _summary_in_pytorch(scoring(logits[part, :classes]), labels[part])


def _grad_in_pytorch(
    logits: Tensor,
    labels: Tensor,
    summary: Tensor,
    log_prob_grad: Tensor,
    entropy_grad: Tensor | None,
    scoring: Scoring,
) -> None:
    """`labels` and the gradients are columns."""
    scores, columns = scoring(logits), summary.split(1, -1)
    logs = (scores - columns[ROW_MAX]).sub_(columns[LOG_TOTAL])
    probs = logs.exp()
    grad = (probs * -log_prob_grad).scatter_(-1, labels, columns[LOG_PROB].expm1() * -log_prob_grad)
    if entropy_grad is not None:
        grad.addcmul_(probs, logs.clamp_(min=_LEAST_LOG).add_(columns[ENTROPY]).mul_(-entropy_grad))
    if scoring.cap:
        grad.mul_((scoring.cap - scores) * (scoring.cap + scores) / scoring.cap)
    torch.mul(grad, scoring.scale, out=logits)


def overwrite_with_grad(
    logits: Tensor,
    labels: Tensor,
    summary: Tensor,
    log_prob_grad: Tensor,
    entropy_grad: Tensor | None,
    classes: int,
    scoring: Scoring,
) -> None:
    """All tensors are contiguous."""
    if backend.choose(logits).backend == "cuda":
        _BACKWARD(
            logits,
            logits=logits,
            labels=labels,
            summary=summary,
            log_prob_grad=log_prob_grad,
            entropy_grad=entropy_grad,
            classes=classes,
            scale=scoring.scale,
            cap=scoring.cap,
            moved_bytes=2 * logits.nbytes,
        )
        return
    # The columns that pad the vocabulary are zeros, which is their gradient too.
    for part in _parts(len(logits), classes):
        upstream = log_prob_grad[part, None], None if entropy_grad is None else entropy_grad[part, None]
        _grad_in_pytorch(logits[part, :classes], labels[part, None], summary[part], *upstream, scoring)
