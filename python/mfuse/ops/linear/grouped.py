"""Grouped GEMMs: each run of rows has a matrix of its own. `ends` is [groups], and holds where each run ends.

Rows after the last run belong to no group. They are never read, and their results are zeros.

PyTorch's `grouped_mm` runs where it takes the operands, and a loop over the groups elsewhere. Only its kernel, for bf16
on Hopper and datacenter Blackwell, leaves `ends` on the device: otherwise it too is a loop, which waits for the GPU.
Under torch.compile both GEMMs are opaque ops, as addresses and `ends` are known only when they run.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._runtime.context import this_thread
from mfuse._runtime.launch import launcher

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ALIGNMENT = 16  # bytes, for TMA
_GROUP_LIMIT = 1024  # one thread block prepares all the groups
_ROW_LIMIT = 2**31  # its offsets are int32


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and not isinstance(tensor, _torch.fake.FakeTensor)


def _is_aligned(matrices: Tensor) -> bool:
    """Whether they are row-major, and each row starts and ends on a boundary."""
    if type(matrices) not in PLAIN_TYPES or matrices.numel() == 0:
        return False
    *strides, column_stride = matrices.stride()
    width, step = matrices.shape[-1], _ALIGNMENT // matrices.element_size()
    is_row_major = column_stride == 1 and strides[-1] >= width
    return is_row_major and not any(size % step for size in (width, *strides)) and not matrices.data_ptr() % _ALIGNMENT


def _can_group(rows: Tensor, other: Tensor, ends: Tensor) -> bool:
    """`rows` may not be column-major, for which the kernel asserts that each run's length is aligned."""
    if rows.dtype not in _DTYPES or ends.shape[0] >= _GROUP_LIMIT or not _is_aligned(rows):
        return False
    is_nvidia = rows.is_cuda and not torch.version.hip
    is_supported = rows.is_cpu or (is_nvidia and torch.cuda.get_device_capability(rows.device) >= (8, 0))
    return is_supported and rows.shape[0] < _ROW_LIMIT and _is_aligned(other)


def _runs(rows: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    """Each group's rows, and then the rest."""
    if this_thread.recorder is not None:  # `tolist` is no op, so a tape would keep these sizes for ever
        this_thread.recorder.is_replayable = False
    # Without values, any split has the right shapes and FLOPs. But a tracer would keep it.
    is_estimate = not has_values(ends) and get_proxy_mode() is None
    bounds = [rows.shape[0]] * ends.shape[0] if is_estimate else ends.tolist()
    sizes = [end - start for start, end in zip([0, *bounds], [*bounds, rows.shape[0]], strict=True)]
    return rows.split_with_sizes(sizes)


def group_of_each_row(ends: Tensor, rows: int) -> Tensor:
    """For a row of no group, it is the number of groups."""
    return torch.searchsorted(ends, torch.arange(rows, dtype=ends.dtype, device=ends.device), right=True)


def linear_by_loop(rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """A differentiable `grouped_linear`."""
    *runs, rest = _runs(rows, ends)
    outs = [run @ matrix.t() for run, matrix in zip(runs, weight.unbind(), strict=True)]
    if bias is not None:
        outs = [out + vector for out, vector in zip(outs, bias.unbind(), strict=True)]
    return torch.cat([*outs, rows.new_zeros(rest.shape[0], weight.shape[1])])


@launcher("(Tensor rows, Tensor weight, Tensor? bias, Tensor ends) -> Tensor")
def grouped_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """`rows @ weight[group].t() + bias[group]`. `weight` is [groups, outputs, inputs], and is read where it lies."""
    rows, groups = rows.contiguous(), weight.shape[0]
    is_whole = weight.shape[1] * weight.element_size() % _ALIGNMENT == 0  # or the result's rows would be padded
    if not is_whole or not _can_group(rows, weight if weight.stride(2) == 1 else weight.mT, ends):
        return linear_by_loop(rows, weight, bias, ends)
    out, group = F.grouped_mm(rows, weight.mT, offs=ends.int()), group_of_each_row(ends, rows.shape[0])
    if bias is not None:
        out = out + bias[group.clamp(max=groups - 1)]
    # It leaves the rest unwritten. Not in place, as selective checkpointing may be keeping a GEMM's result.
    return out.where((group < groups)[:, None], 0)


@launcher("(Tensor out_grad, Tensor x, Tensor? index, Tensor ends, bool transposed) -> Tensor")
def grouped_weight_grad(out_grad: Tensor, x: Tensor, index: Tensor | None, ends: Tensor, transposed: bool) -> Tensor:
    """The weight's gradient for the rows `x[index]`: [groups, outputs, inputs], column-major if `transposed`.

    Were they gathered by the caller, torch.compile would keep the forward pass's copy of them instead.
    """
    out_grad, rows = out_grad.contiguous(), x.contiguous() if index is None else x.index_select(0, index)
    left, right = (rows, out_grad) if transposed else (out_grad, rows)
    if _can_group(left, right, ends):
        grad = F.grouped_mm(left.t(), right, offs=ends.int())
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        grad.masked_fill_(is_empty[:, None, None], 0)  # on Blackwell, it leaves garbage there
    else:
        grad = torch.stack([a.t() @ b for a, b in zip(_runs(left, ends)[:-1], _runs(right, ends)[:-1], strict=True)])
    return grad.mT if transposed else grad


def grouped_sum(rows: Tensor, factors: Tensor | None, ends: Tensor) -> Tensor:
    """The sum of each group's rows, each times its factor. As a GEMM, it adds in fp32 and needs no atomics."""
    column = rows.new_ones(rows.shape[0]) if factors is None else factors.to(rows.dtype)
    aligned = column[:, None].expand(-1, _ALIGNMENT // rows.element_size())
    return grouped_weight_grad(aligned, rows, None, ends, False)[:, 0]
