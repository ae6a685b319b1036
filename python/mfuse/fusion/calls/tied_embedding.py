"""An embedding whose table is also the output head's weight adds its few rows to the head's gradient.

Left to autograd, it would fill a second gradient of the table's size with zeros, and the two would then be added. So
the lookup also returns a stand-in for the table, without values, through which the head sends its gradient.
"""

from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend
from mfuse._runtime.context import this_thread
from mfuse._torch.checkpoint import pass_under
from mfuse.ops import _autograd

aten = torch.ops.aten


def _add_rows(total: Tensor, grad: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Each row of `total` gets one sum and otherwise zeros, so the order of the atomic additions cannot matter."""
    count, ordered = indices.numel(), indices.flatten().sort().values
    slots = torch.searchsorted(ordered, indices)
    if padding >= 0:
        slots.masked_fill_(indices == padding, count)
    sums = aten.embedding_dense_backward(grad, slots, count + 1, count, False)
    return total.index_add_(0, ordered, sums[:count])


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        # Not saved: a backward pass from the head alone would free them.
        ctx.indices, ctx.padding = indices.clone(memory_format=torch.contiguous_format), padding
        ctx.height = table.shape[0]
        ctx.set_materialize_grads(False)
        return torch.embedding(table, indices), table.new_empty_strided(table.shape, (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, head_grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return head_grad, None, None
        # Only heads know the stand-in, and each makes its gradient anew, so nobody else holds this one.
        if head_grad is not None and _autograd.kernels_can_take((grad, head_grad)):
            return _add_rows(head_grad, grad, ctx.indices, ctx.padding), None, None
        own = aten.embedding_dense_backward(grad, ctx.indices, ctx.height, ctx.padding, False)
        return own if head_grad is None else own + head_grad, None, None


def look_up(table: Any, indices: Any, padding: int | None) -> Tensor | None:
    """`embedding(indices, table, padding)`, or None where there is nothing to gain."""
    if type(table) is not torch.nn.Parameter or type(indices) is not Tensor or table.dim() != 2:
        return None
    hooks = _torch.autograd.top_saved_tensors_hooks(True)
    if hooks is not None and pass_under(hooks[0]) is not None:
        return None  # a checkpoint's two passes must save the same tensors, but may meet different stand-ins
    if _autograd.is_transformed():
        return None
    height = table.shape[0]
    learns = table.requires_grad and torch.is_grad_enabled() and id(table) not in this_thread.embedding_stand_ins
    is_valid = indices.device == table.device and indices.dim() > 0 and -height <= (padding or 0) < height
    if not (learns and is_valid and 0 < 2 * indices.numel() <= height and backend.choose(table).backend == "cuda"):
        return None
    apply: Any = _Lookup.apply
    rows, stand_in = apply(table, indices, -1 if padding is None else padding % height)
    this_thread.embedding_stand_ins[id(table)] = table, stand_in
    # A node of their own, or a backward pass from the head alone would call the rows' hooks with None.
    return _torch.aten.unsafe_view(rows, rows.shape)  # type: ignore[no-any-return]


def receiver_for(weight: Tensor) -> Tensor:
    """The tensor to which a head sends its weight's gradient. Only the shape, dtype and device are the weight's."""
    found = this_thread.embedding_stand_ins.get(id(weight))
    return found[1] if found is not None and weight.requires_grad else weight


def forget() -> None:
    """Call when the outermost fused forward, or the compiled graph that holds it, ends."""
    this_thread.embedding_stand_ins.clear()
