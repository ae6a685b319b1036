"""What the host learns from the labels, in a step's one wait for the GPU: that they are valid, and how many count.

A row whose label is `ignore_index` has no loss and no gradient, so the head's GEMMs leave it out. In fine-tuning that
is most rows. The GEMMs' sizes then depend on the count, so the wait comes before them, and the GPU idles for a moment.
Pre-training should not pay for that: while no call has had rows to leave out, the GEMMs are queued for all rows first,
and repeated if that proves wrong. Either way, a result depends only on the call's own arguments.

A row that is not finite is never left out: its gradients are 0 * NaN, by which a GradScaler or a user sees an overflow.
"""

import types
from collections.abc import Callable

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import limits
from mfuse.ops._layout import working_dtype

_history = types.SimpleNamespace(has_kept_all=False, has_left_out=False)


class LabelError(IndexError, ValueError, RuntimeError):
    """A label is neither a class nor `ignore_index`. PyTorch's own error depends on the op and the device."""


def _is_readable(labels: Tensor) -> bool:
    """In a CUDA graph they are not, and the kernel makes the loss NaN for a wrong one."""
    if isinstance(labels, _torch.fake.FakeTensor) or labels.numel() == 0 or labels.is_meta:
        return False
    return not (labels.is_cuda and torch.cuda.is_current_stream_capturing())


def start_label_check(
    labels: Tensor, classes: int, ignore_index: int, counted: Tensor | None = None
) -> Callable[[], int]:
    """Returns the function that raises, or else counts the rows that `counted` marks, by default the ignored ones.

    Calling it after the GEMMs are queued keeps the GPU busy while it waits.
    """
    if not _is_readable(labels):
        return lambda: 0
    is_ignored = labels == ignore_index
    count = (is_ignored if counted is None else counted).sum(dtype=torch.int64)
    facts = torch.stack([*labels.masked_fill(is_ignored, 0).aminmax(), count])
    facts = facts.to("cpu", non_blocking=labels.is_cuda)
    copied = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def finish() -> int:
        if copied is not None:
            copied.synchronize()
        *extremes, ignored = facts.tolist()
        for label in extremes:
            if not 0 <= label < classes:
                raise LabelError(
                    f"labels holds {label}, which is out of range for {classes} classes"
                    f" and is not ignore_index ({ignore_index})"
                )
        return int(ignored)

    return finish


def _rows_to_keep(rows: int, ignored: int, weights: int) -> int:
    """Whole tiles, so that few shapes occur."""
    kept = max(-(-(rows - ignored) // limits.GEMM_TILE), 1) * limits.GEMM_TILE
    return kept if (rows - kept) * weights >= limits.LOSS_LEAST_SKIPPED_WORK else rows


def over_labelled_rows(
    loss_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor, classes: int, ignore_index: int
) -> Tensor:
    """`loss_of(hidden, labels)`, which gives one number or one for each row. It also checks the labels."""
    rows, width = hidden.shape
    # A checkpoint would count the tensors that a wrong guess has saved.
    is_hooked = _torch.autograd.top_saved_tensors_hooks(True) is not None
    may_guess = _history.has_kept_all and not _history.has_left_out and not is_hooked
    if may_guess or _rows_to_keep(rows, rows, classes * width) == rows:
        count_ignored = start_label_check(labels, classes, ignore_index)
        loss = loss_of(hidden, labels)
        if _rows_to_keep(rows, count_ignored(), classes * width) == rows:
            _history.has_kept_all = True
            return loss
        _history.has_left_out = True
        del loss
    is_idle = (labels == ignore_index) & hidden.detach().sum(-1, dtype=working_dtype(hidden.dtype)).isfinite()
    kept = _rows_to_keep(rows, start_label_check(labels, classes, ignore_index, is_idle)(), classes * width)
    if kept == rows:
        _history.has_kept_all = True
        return loss_of(hidden, labels)
    _history.has_left_out = True
    chosen = is_idle.to(torch.uint8).argsort(stable=True)[:kept]
    loss = loss_of(hidden.index_select(0, chosen), labels.index_select(0, chosen))
    return loss.new_zeros(rows).index_copy(0, chosen, loss) if loss.dim() else loss
