"""Output head + cross-entropy, a chunk of tokens at a time, so that the logits never exist all at once."""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import annotation, backend, kernels, limits
from mfuse._runtime.annotation import Label
from mfuse._runtime.backend import Choice
from mfuse._runtime.launch import launcher
from mfuse.ops import _autograd, _checks, linear
from mfuse.ops._fallback import lacks_kernels
from mfuse.ops._layout import gemm_dtype, without_autocast, working_dtype
from mfuse.ops._split_backward import splittable
from mfuse.ops.linear import lm_head_epilogue
from mfuse.ops.loss.labels import over_labelled_rows, start_label_check
from mfuse.ops.projection import join_columns

_FP32_SUM_TOKENS = 512
_SMALL_HEAD = 2**18  # weights; fp64 then costs little on any GPU
_REDUCTIONS = ("mean", "sum", "none")

_CROSS_ENTROPY = kernels.CrossEntropy(Label("cross_entropy", "loss"))
_RESCALE = kernels.Rescale(Label("rescale", "loss"))

direct_calls = types.SimpleNamespace(count=0)  # tells `explain` that a loss which it never saw is fused


@_torch.dynamo.mark_constant  # so that torch.compile runs it once, while it traces
def count_direct_call() -> None:
    direct_calls.count += 1


def padded_values(tensor: Tensor, dtype: torch.dtype, *, snapshot: bool) -> Tensor:
    """With `snapshot` the result is always a copy, which later changes to the tensor leave alone."""
    classes = tensor.shape[0]
    padding = -classes % limits.VOCABULARY_MULTIPLE
    if not padding:
        return tensor.detach().to(dtype, copy=snapshot)
    padded = tensor.new_empty((classes + padding, *tensor.shape[1:]), dtype=dtype)
    padded[:classes] = tensor.detach()
    padded[classes:] = 0
    return padded


class Head(NamedTuple):
    """An output head: the tensors that receive gradients, and their values, cast and padded with zeros."""

    weight: Tensor
    bias: Tensor | None
    weight_values: Tensor
    bias_values: Tensor | None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *, snapshot: bool) -> "Head":
        bias_values = None if bias is None else padded_values(bias, dtype, snapshot=snapshot)
        return cls(weight, bias, padded_values(weight, dtype, snapshot=snapshot), bias_values)

    def unpadded(self) -> tuple[Tensor, Tensor | None]:
        classes = self.weight.shape[0]
        if classes == self.weight_values.shape[0]:
            return self.weight_values, self.bias_values
        return self.weight_values[:classes], None if self.bias_values is None else self.bias_values[:classes]


class Spec(NamedTuple):
    """The scores are `scale * logits`, or with a cap `cap * tanh(scale * logits)`, for the first `classes` logits."""

    classes: int
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    cap: float = 0.0
    checks_labels: bool = True  # unless the caller does


def _chunk_tokens(tokens: int) -> int:
    """Even chunks in whole tiles, and at least two where there are two tiles."""
    chunks = max(2, -(-tokens // limits.LOSS_CHUNK_TOKENS))
    return -(-tokens // (chunks * limits.LOSS_CHUNK_MULTIPLE)) * limits.LOSS_CHUNK_MULTIPLE


def _fits_epilogue(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    smoothing: float,
    scale: float,
    cap: float,
) -> bool:
    is_plain = labels is not None and bias is None and scale > 0 and not smoothing and not cap
    return is_plain and lm_head_epilogue.applies(hidden, weight, min(_chunk_tokens(len(hidden)), len(hidden)))


def _add_weight_grad(total: Tensor, logits_grad: Tensor, rows: Tensor, *, first: bool) -> None:
    """In fp32 a long running sum would be the least accurate step. In 16 bits the inputs' rounding hides it."""
    if rows.dtype != torch.float32:
        linear.gemm_into(total, logits_grad.t(), rows, accumulate=not first)
    elif total.numel() <= _SMALL_HEAD:
        share = linear.gemm(logits_grad.t().double(), rows.double())
        total.copy_(share if first else share + total)
    else:
        for at in range(0, rows.shape[0], _FP32_SUM_TOKENS):
            span = slice(at, at + _FP32_SUM_TOKENS)
            linear.gemm_into(total, logits_grad[span].t(), rows[span], accumulate=not first or at > 0)


def _annotated_gemm(
    rows: Tensor, weight: Tensor, classes: int, *operands: Tensor | None
) -> AbstractContextManager[object]:
    """Annotates one of the head's three GEMMs. Only `classes` of the weight's rows count as the model's work."""
    if not _torch.profiler.is_recording():
        return annotation.NOTHING
    flops = 2 * rows.numel()
    return annotation.around(Label("mm", "loss", flops * len(weight), flops * classes, annotation.bytes_of(operands)))


@launcher(
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor? labels, Tensor? loss_grad, Tensor? log_sum_grad,"
    " bool[] wanted, bool check_labels, int classes, int ignore_index, float[] constants)"
    " -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)"
)
def _chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    loss_grad: Tensor | None,
    log_sum_grad: Tensor | None,
    wanted: list[bool],
    check_labels: bool,
    classes: int,
    ignore_index: int,
    constants: list[float],
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each token's loss and log-sum-exp, and the `wanted` fp32 gradients of hidden, weight and bias."""
    finish_check = start_label_check(labels, classes, ignore_index) if check_labels and labels is not None else None
    tokens, chunk = hidden.shape[0], _chunk_tokens(hidden.shape[0])
    loss, log_sum = (hidden.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    hidden_grad = hidden.new_empty(hidden.shape, dtype=torch.float32) if wanted[0] else None
    weight_grad = weight.new_empty(weight.shape, dtype=torch.float32) if wanted[1] else None
    bias_grad = weight.new_zeros(weight.shape[0], dtype=torch.float32) if wanted[2] else None
    if isinstance(hidden, _torch.fake.FakeTensor):
        return loss, log_sum, hidden_grad, weight_grad, bias_grad

    per_token = [None if t is None else t.contiguous() for t in (labels, loss, log_sum, loss_grad, log_sum_grad)]
    buffer = hidden.new_empty((min(chunk, tokens), weight.shape[0]))
    is_recomputed = annotation.in_backward()
    smoothing, scale, cap = constants
    in_epilogue = log_sum_grad is None and _fits_epilogue(hidden, weight, bias, labels, smoothing, scale, cap)
    for start in range(0, tokens, chunk):
        rows = hidden[start : start + chunk]
        logits = buffer[: rows.shape[0]]
        pointers = [None if t is None else t.data_ptr() + start * t.element_size() for t in per_token]
        factors, rows_grad = None, None if hidden_grad is None else hidden_grad[start : start + chunk]
        if in_epilogue:
            rows, factors = lm_head_epilogue.exponentiate(
                rows, weight, logits, rows_grad, pointers[:4], classes, ignore_index, scale
            )
        else:
            with _annotated_gemm(rows, weight, 0 if is_recomputed else classes, rows, weight, bias, logits):
                linear.gemm_into(logits, rows, weight.t(), bias)
            labels_at, loss_at, log_sum_at, loss_grad_at, log_sum_grad_at = pointers
            _CROSS_ENTROPY(
                logits,
                logits=logits,
                labels=labels_at,
                loss=loss_at,
                log_sum=log_sum_at,
                loss_grad=loss_grad_at,
                log_sum_grad=log_sum_grad_at,
                classes=classes,
                ignore_index=ignore_index,
                label_smoothing=smoothing,
                scale=scale,
                cap=cap,
                moved_bytes=logits.nbytes * (1 + any(wanted)),
            )
        if weight_grad is not None:
            with _annotated_gemm(rows, weight, classes, logits, rows, weight_grad, weight_grad if start else None):
                _add_weight_grad(weight_grad, logits, rows, first=start == 0)
        if rows_grad is not None:  # after the weight's gradient, since `rows` may lie in its memory
            with _annotated_gemm(rows, weight, classes, logits, weight, rows_grad):
                linear.gemm_into(rows_grad, logits, weight)
            if factors is not None:
                rows_grad *= factors
        if bias_grad is not None:
            _, column_sums = join_columns([logits], torch.float32)
            assert column_sums is not None
            bias_grad += column_sums
    if finish_check is not None:
        finish_check()
    return loss, log_sum, hidden_grad, weight_grad, bias_grad


def _divisor(labels: Tensor, spec: Spec) -> Tensor:
    """What the reduction divides the sum of the tokens' losses by."""
    if spec.reduction == "sum":
        return labels.new_ones((), dtype=torch.float32)
    return (labels != spec.ignore_index).sum().to(torch.float32)


def head_grads_by_rerun(
    ctx: Any, forward: Callable[..., Any], hidden: Tensor, values: Sequence[Tensor | None], out_grads: Any
) -> list[Tensor | None]:
    """Of a function whose first inputs are the hidden states, the weight and the bias. `values` are the last two's."""
    weight, bias = (
        None if each is None else _autograd.with_edge(each[: ctx.height], edge)
        for each, edge in zip(values, ctx.edges, strict=True)
    )
    return _autograd.gradients_by_rerun(forward, (hidden, weight, bias), ctx.needs_input_grad[:3], out_grads)


def _head_loss_grads_in_pytorch(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    hidden, *values, labels, _ = ctx.saved_tensors
    ctx.grads = None

    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return _from_logits(F.linear(hidden, weight, bias), labels, ctx.spec)

    return *head_grads_by_rerun(ctx, forward, hidden, values, out_grads), *(None,) * 5


@splittable
class _HeadLoss(torch.autograd.Function):
    """A reduced loss forms its gradients in the forward pass: three GEMMs in all. The rest recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_values: Tensor,
        bias_values: Tensor | None,
        labels: Tensor | None,
        spec: Spec,
        ahead: bool,
    ) -> tuple[Tensor, Tensor]:
        divisor = None if labels is None or spec.reduction == "none" else _divisor(labels, spec)
        share = None if divisor is None else divisor.reciprocal()
        wanted = list(ctx.needs_input_grad[:3]) if ahead else [False] * 3
        loss_grad = share.expand(hidden.shape[0]) if ahead and share is not None else None
        loss, log_sum, *grads = _chunked_loss(
            *(hidden, weight_values, bias_values, labels, loss_grad, None, wanted, spec.checks_labels),
            *(spec.classes, spec.ignore_index, [spec.label_smoothing, spec.scale, spec.cap]),
        )
        ctx.save_for_backward(hidden, weight_values, bias_values, labels, share)
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.height, ctx.grads = spec, weight.shape[0], grads if ahead else None
        ctx.edges = _autograd.edge_of(weight), _autograd.edge_of(bias)
        # In fp64, so that the result is rounded once.
        return loss if divisor is None else (loss.sum(dtype=torch.float64) / divisor).float(), log_sum

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor | None, log_sum_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if loss_grad is None and log_sum_grad is None:
            ctx.grads = None  # the loss, which holds this node, may be kept
            return (None,) * 8
        return _HeadLoss._backward(ctx, loss_grad, log_sum_grad)

    @staticmethod
    @_autograd.with_pytorch_backward(_head_loss_grads_in_pytorch)
    def _backward(ctx: Any, loss_grad: Tensor | None, log_sum_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight_values, bias_values, labels, share = ctx.saved_tensors
        spec = ctx.spec
        if ctx.grads is not None and loss_grad is not None and log_sum_grad is None:
            # The buffers go to autograd, which may modify them, so a second backward pass has to recompute.
            grads, ctx.grads = ctx.grads, None
            for grad in grads:
                if grad is not None:
                    _RESCALE(grad, values=grad, factor=loss_grad, count=grad.numel())
        else:
            if share is not None and loss_grad is not None:
                loss_grad = (loss_grad * share).expand(hidden.shape[0])
            _, _, *grads = _chunked_loss(
                *(hidden, weight_values, bias_values, labels, loss_grad, log_sum_grad, list(ctx.needs_input_grad[:3])),
                *(False, spec.classes, spec.ignore_index, [spec.label_smoothing, spec.scale, spec.cap]),
            )
        hidden_grad, *head_grads = grads
        return hidden_grad, *(None if grad is None else grad[: ctx.height] for grad in head_grads), *(None,) * 5


def _with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """Has the given values, and sends its gradient to `tensor`."""
    return _TakeValues.apply(tensor, values[: tensor.shape[0]])  # type: ignore[no-any-return]


class _TakeValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _tensor: Tensor, values: Tensor) -> Tensor:
        _autograd.keep_none_grads(ctx)
        return values.view_as(values)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def logits_of(hidden: Tensor, head: Head) -> Tensor:
    """The head's full output, differentiable."""
    bias = None if head.bias is None or head.bias_values is None else _with_values(head.bias, head.bias_values)
    with without_autocast(hidden):
        return F.linear(hidden, _with_values(head.weight, head.weight_values), bias)


def _from_logits(logits: Tensor, labels: Tensor | None, spec: Spec) -> tuple[Tensor, Tensor]:
    scores = logits[:, : spec.classes].to(working_dtype(logits.dtype)) * spec.scale
    if spec.cap:
        scores = scores.tanh() * spec.cap
    log_sum = scores.logsumexp(-1)
    if labels is None:
        return torch.zeros_like(log_sum), log_sum
    loss = F.cross_entropy(
        scores, labels, ignore_index=spec.ignore_index, reduction=spec.reduction, label_smoothing=spec.label_smoothing
    )
    return loss, log_sum


def reference(hidden: Tensor, head: Head, labels: Tensor | None, spec: Spec) -> tuple[Tensor, Tensor]:
    if labels is not None and not torch.compiler.is_compiling():
        start_label_check(labels, spec.classes, spec.ignore_index)()
    return _from_logits(logits_of(hidden, head), labels, spec)


def in_pytorch(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spec: Spec) -> Tensor:
    finish_check = None if torch.compiler.is_compiling() else start_label_check(labels, spec.classes, spec.ignore_index)
    logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    scores = logits.to(working_dtype(hidden.dtype))
    scores = scores if spec.scale == 1 else scores * spec.scale
    scores = scores.tanh() * spec.cap if spec.cap else scores
    if finish_check is not None:
        finish_check()
    return F.cross_entropy(
        scores, labels, ignore_index=spec.ignore_index, reduction=spec.reduction, label_smoothing=spec.label_smoothing
    )


def head_loss(hidden: Tensor, head: Head, labels: Tensor | None, spec: Spec) -> tuple[Tensor, Tensor, Choice]:
    """The loss and each token's log-sum-exp, from checked arguments: a matrix in the head's dtype, and int64 labels."""
    choice = backend.choose_for("linear_cross_entropy", hidden, head.weight, head.bias)
    if choice.backend != "cuda":
        return *reference(hidden, head, labels, spec), choice
    # In fp16, gradients formed before the scaler's factor is known would underflow.
    ahead = spec.reduction != "none" and hidden.dtype != torch.float16
    ahead = ahead and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    loss, log_sum = _HeadLoss.apply(hidden, *head, labels, spec, ahead)
    in_epilogue = not torch.compiler.is_compiling() and _fits_epilogue(
        hidden, head.weight_values, head.bias_values, labels, spec.label_smoothing, spec.scale, spec.cap
    )
    return loss, log_sum, lm_head_epilogue.IN_EPILOGUE if in_epilogue else choice


def labelled_loss(hidden: Tensor, head: Head, labels: Tensor, spec: Spec) -> tuple[Tensor, Choice]:
    """The loss alone, for which the rows without a label can be left out."""
    if torch.compiler.is_compiling() or backend.choose(hidden, head.weight, head.bias).backend != "cuda":
        loss, _, choice = head_loss(hidden, head, labels, spec)
        return loss, choice
    choices = []

    def loss_of(rows: Tensor, labels: Tensor) -> Tensor:
        loss, _, choice = head_loss(rows, head, labels, spec._replace(checks_labels=False))
        choices.append(choice)
        return loss

    return over_labelled_rows(loss_of, hidden, labels, spec.classes, spec.ignore_index), choices[-1]


def check_head_and_labels(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
) -> None:
    _checks.floats("hidden", hidden)
    _checks.floats("weight", weight, hidden)
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(f"weight must have shape (classes, {hidden.shape[-1]}), not {tuple(weight.shape)}")
    _checks.shaped("bias", bias, weight.shape[:1], hidden)
    _checks.tensor("labels", labels, hidden)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must hold class indices, not {labels.dtype}")
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(f"labels must have shape {tuple(hidden.shape[:-1])}, not {tuple(labels.shape)}")
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, not {type(ignore_index).__name__}")
    _checks.number("logit_scale", logit_scale)
    if softcap is not None:
        _checks.number("softcap", softcap, 1e-30, 1e30)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias) * logit_scale, labels)`, in fp32.

    `labels` has the shape of `hidden` without its last axis, as does the result under `reduction="none"`. With
    `softcap`, scores `z` become `softcap * tanh(z / softcap)`. GEMMs run in autocast's dtype, else in `hidden`'s.
    """
    check_head_and_labels(hidden, weight, bias, labels, ignore_index, logit_scale, softcap)
    _checks.one_of("reduction", reduction, _REDUCTIONS)
    _checks.number("label_smoothing", label_smoothing, 0, 1)

    count_direct_call()
    dtype = gemm_dtype(hidden)
    scale, cap = (logit_scale, 0.0) if softcap is None else (logit_scale / softcap, softcap)
    spec = Spec(weight.shape[0], reduction, ignore_index, float(label_smoothing), float(scale), float(cap))
    rows = hidden.reshape(labels.numel(), hidden.shape[-1]).to(dtype)
    if lacks_kernels(hidden):
        backend.counted("linear_cross_entropy", backend.device_choice(hidden.device))
        loss = in_pytorch(rows, weight, bias, labels.reshape(-1).long(), spec)
    elif not torch.compiler.is_compiling() and _torch.autograd.in_forward_mode():
        loss = in_pytorch(rows, weight, bias, labels.reshape(-1).long(), spec)
    else:
        loss, _ = labelled_loss(rows, Head.of(weight, bias, dtype, snapshot=False), labels.reshape(-1).long(), spec)
    return loss.view(labels.shape) if reduction == "none" else loss
