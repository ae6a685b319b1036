"""A call of the rule, as it stands in a captured graph: how to make it with the op, and how to make it as written."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse.fusion.graph.editor import with_axis_order
from mfuse.ops.delta.rule import apply_rule

KIND = "linear-attention"
SWAP = "mfuse_delta_rule"  # in the meta of the call's node, whose arguments are the call's tensors


class Options(NamedTuple):
    order: tuple[int | None, ...]  # where q, k, v, g, beta and the initial state are among the tensors
    scale: float | None
    normalize: bool
    boundaries: int | None = None  # where cu_seqlens is
    decay: tuple[int, ...] = ()  # where the log of its rate and any bias are, if g comes before its softplus
    beta_limit: int = 0  # what its sigmoid is multiplied by, if beta comes before that
    has_unit_keys: bool = False  # a convolution has taken over the normalising

    def operands(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [None if at is None else tensors[at] for at in self.order]


class Results(NamedTuple):
    is_pair: bool  # else the function returns its output alone
    dtypes: tuple[torch.dtype, ...]  # of the output, and of the final state if there is one
    axis_orders: tuple[tuple[int, ...], ...]  # in memory, on which a caller's `view` may rely


class Swap(NamedTuple):
    options: Options
    results: Results

    def with_the_op(self, *tensors: Tensor) -> Any:
        q, k, v, g, beta, initial = self.options.operands(tensors)
        (_, scale, normalize, at, decay, beta_limit, has_unit_keys) = self.options
        is_pair, dtypes, axis_orders = self.results
        if decay:
            log_rate, *bias = (tensors[each].float() for each in decay)
            g = -log_rate.exp() * F.softplus(g.float() + bias[0] if bias else g.float())
        if beta_limit:
            beta = beta.float().sigmoid() * beta_limit
        if q.dtype != dtypes[0]:  # the op rounds its output to the dtype of q
            q = q.to(torch.promote_types(q.dtype, dtypes[0]))
        if initial is not None and torch.is_grad_enabled():  # the op saves it, and a cache overwrites it
            initial = initial.clone()
        boundaries = None
        if at is not None:  # fla lets them end before the row does. The rest then becomes one more document
            boundaries = torch.cat((tensors[at], tensors[at].new_full((1,), q.shape[1])))
            initial = None if initial is None else F.pad(initial, (0, 0, 0, 0, 0, 0, 0, 1))
        options = scale, normalize, len(dtypes) > 1
        out, final = apply_rule((q, k, v, g, beta, initial), options, boundaries, has_unit_keys=has_unit_keys)
        found = out, final if at is None or final is None else final[:-1]
        out, final, *_ = *map(_laid_out, found, dtypes, axis_orders), None
        return (out, final) if is_pair else out


def _laid_out(result: Any, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
    cast: Tensor = result.to(dtype)
    return cast if order == tuple(sorted(order)) else with_axis_order(cast, order)


class TensorAt(NamedTuple):
    position: int  # among the call's tensors


class Arguments(NamedTuple):
    """Literals, and a `TensorAt` for each tensor."""

    positional: tuple[Any, ...]
    named: tuple[tuple[str, Any], ...]

    def filled(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        def fill(each: Any) -> Any:
            return tensors[each.position] if type(each) is TensorAt else each

        return list(map(fill, self.positional)), {name: fill(each) for name, each in self.named}


def as_written(function: Callable[..., Any], receiver: object, arguments: Arguments) -> Callable[..., Any]:
    """Layers that share the graph may differ in their `receiver`, but not in what the function reads of it."""
    receivers = [] if receiver is None else [weakref.proxy(receiver)]  # a graph must not keep a layer alive

    def delta_rule(*tensors: Tensor) -> Any:
        args, kwargs = arguments.filled(tensors)
        return function(*receivers, *args, **kwargs)

    return delta_rule
