"""Moves rows between the tokens' order and the experts'. No shape depends on a value, so nothing waits for the GPU."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, by_size, kernels, launch
from mfuse._runtime.annotation import Label
from mfuse._runtime.launch import launcher
from mfuse.ops._layout import aligned_rows, strided_rows, working_dtype

_ROUTE = kernels.Route(Label("route", "experts"))
_COMBINE = kernels.Combine(Label("combine", "experts"), aligned=True)
_WEIGHTS_GRAD = kernels.RoutingGrad(Label("routing_grad", "experts"), aligned=True)


class Routing(NamedTuple):
    """Rows that came sorted have only `ends`. Those of other ranks' experts lie after the last end."""

    ends: Tensor  # [experts]: where each one's rows end
    slots: Tensor | None = None  # [tokens, top_k]: the row of each choice
    tokens: Tensor | None = None  # [rows]: each one's
    row_weights: Tensor | None = None  # [rows]: each one's routing weight, or 0 for another rank's. It has no gradient

    def gather(self, x: Tensor) -> Tensor:
        """From [tokens, width] to [rows, width]."""
        return x if self.tokens is None else x.index_select(0, self.tokens)

    def only_local(self, by_choice: Tensor) -> Tensor:
        assert self.slots is not None
        return by_choice.where(self.slots < self.ends[-1], 0)

    def combine_in_pytorch(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The sum of each token's rows, in at least fp32. Going by choice makes no fp32 copy of all the rows."""
        if self.slots is None:
            return rows
        total = rows.new_zeros((self.slots.shape[0], rows.shape[1]), dtype=working_dtype(rows.dtype))
        weights = None if weights is None else self.only_local(weights.to(total.dtype))
        for choice in range(self.slots.shape[1]):
            chosen = rows.index_select(0, self.slots[:, choice])
            total = total + chosen if weights is None else torch.addcmul(total, chosen, weights[:, choice, None])
        return total

    def combine(self, rows: Tensor, *, is_weighted: bool) -> Tensor:
        """In our kernel, and in the dtype of `rows`."""
        if self.slots is None:
            return rows
        return _combine(rows, self.ends, self.slots, self.row_weights if is_weighted else None)


def route_in_pytorch(ids: Tensor, weights: Tensor, experts: int, dtype: torch.dtype) -> Routing:
    """Both tensors are [tokens, top_k], and `dtype` is that of the GEMMs."""
    is_local = (ids >= 0) & (ids < experts)
    keys, order = ids.long().where(is_local, experts).flatten().sort(stable=True)
    # `bincount` would wait for the GPU, to learn the largest id.
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device), right=True)
    slots = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=ids.device))
    row_weights = weights.detach().to(working_dtype(dtype)).where(is_local, 0).flatten()[order]
    return Routing(ends, slots.view(ids.shape), order // ids.shape[1], row_weights)


def route(ids: Tensor, weights: Tensor, experts: int) -> Routing:
    """The same in our kernels, which sort in the same way."""
    return Routing(*_route(ids.long(), weights.detach(), experts))


def can_route(rows: int, experts: int) -> bool:
    return experts <= abi.MOST_EXPERTS and by_size.branch(operator.le, rows, abi.MOST_EXPERT_ROWS)


@launcher("(Tensor ids, Tensor weights, int experts) -> (Tensor, Tensor, Tensor, Tensor)")
def _route(ids: Tensor, weights: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = ids.numel()
    ends, slots, tokens = (ids.new_empty(shape, dtype=torch.int32) for shape in ((experts,), ids.shape, (rows,)))
    row_weights = ids.new_empty(rows, dtype=torch.float32)
    if not isinstance(ids, _torch.fake.FakeTensor):
        _ROUTE(
            ids,
            ids=ids.contiguous(),
            weights=strided_rows(weights),
            ends=ends,
            slots=slots,
            tokens=tokens,
            row_weights=row_weights,
            workspace=by_size.workspace(ids, launch.workspace_bytes, "route", rows, experts),
            experts=experts,
        )
    return ends, slots, tokens, row_weights


@launcher("(Tensor rows, Tensor ends, Tensor slots, Tensor? row_weights) -> Tensor")
def _combine(rows: Tensor, ends: Tensor, slots: Tensor, row_weights: Tensor | None) -> Tensor:
    out = rows.new_empty((slots.shape[0], rows.shape[1]))
    _COMBINE(
        out,
        rows=aligned_rows(rows),
        out=out,
        ends=ends,
        slots=slots,
        row_weights=row_weights,
        experts=ends.shape[0],
        top_k=slots.shape[1],
    )
    return out


@launcher("(Tensor partials, Tensor ends, Tensor slots, Tensor out_grad, Tensor? bias, ScalarType dtype) -> Tensor")
def routing_weights_grad(
    partials: Tensor, ends: Tensor, slots: Tensor, out_grad: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """From the partial sums that `experts_hidden_grad` gives, and the down projection's bias."""
    grad = slots.new_empty(slots.shape, dtype=dtype)
    _WEIGHTS_GRAD(
        grad,
        out_grad=None if bias is None else aligned_rows(out_grad),
        down_bias=aligned_rows(bias),
        weights_grad=grad,
        ends=ends,
        slots=slots,
        partials=partials,
        experts=ends.shape[0],
        partial_count=partials.shape[0],
        width=out_grad.shape[1],
    )
    return grad
