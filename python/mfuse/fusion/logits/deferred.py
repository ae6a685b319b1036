"""The lm_head's stand-in for its GEMM, and the tensor that it returns. The package's docstring has the design."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES, Choice
from mfuse._runtime.context import this_thread
from mfuse.fusion.calls import tied_embedding
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.logits import lazy_uses, pending_ops, policy, top_class
from mfuse.fusion.logits.detour import Detour, fork, logits_after
from mfuse.fusion.logits.fused_loss import LOSSES, REPLACEMENT, LossInputs, Outcome
from mfuse.fusion.logits.head_call import HeadCall
from mfuse.fusion.logits.lazy import LazyTensor, lazy_among
from mfuse.fusion.logits.pending_ops import PendingOps
from mfuse.fusion.logits.reporting import HeadReport
from mfuse.ops import _autograd
from mfuse.ops._split_backward import splittable
from mfuse.ops.loss import cross_entropy

DETAIL = "output head + cross-entropy"
NO_HEAD = f"its logits do not come straight from a linear layer; {REPLACEMENT}"
_ADDITIONS = lazy_uses.functions_named("add", "__add__")
# How metrics and checks begin. None of them returns or writes to its argument, and the first have no gradient.
_RANKINGS = lazy_uses.functions_named("argmax", "argmin", "argsort", "isnan", "isinf", "isfinite")
_METRICS = _RANKINGS | lazy_uses.functions_named("max", "amax", "min", "amin", "topk", "softmax", "mean", "std", "norm")
_MAX_METRICS = 2  # each takes a GEMM


@splittable
class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, receiver: Tensor, _bias: Any, head_call: HeadCall, own: Tensor | None
    ) -> Tensor:
        """`own` is the model's weight, if that can serve the backward pass. Kept logits then need no copy of it."""
        weight, bias = head_call.head.unpadded()
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(
            hidden if wants_weight else None, (weight if own is None else own) if wants_hidden else None
        )
        ctx.report, ctx.edge = head_call.report, _autograd.edge_of(receiver)
        ctx.set_materialize_grads(False)
        like = torch.empty((*hidden.shape[:-1], len(weight)), dtype=hidden.dtype, device="meta")
        compute = functools.partial(F.linear, hidden.detach(), weight, bias)
        return DeferredLogits.of(like, head_call, PendingOps(hidden.dim() - 1, len(weight)), (), compute)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.report.awaits_backward = False
        if grad is None:
            return (None,) * 5
        ctx.report.got_gradient()
        (grad,) = _autograd.arrived([grad])
        (hidden, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        return (
            grad @ _autograd.with_edge(weight, ctx.edge) if wanted[0] else None,
            rows.t() @ hidden.reshape(-1, hidden.shape[-1]) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
            None,
        )


def _is_worth_deferring(x: Tensor, tensors: list[Tensor], *, needs_grad: bool) -> bool:
    if any(type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided for tensor in tensors) or x.is_nested:
        return False
    if torch.is_inference_mode_enabled() or _autograd.is_transformed():
        return False
    # Without gradients and with few rows, as in generation, the copy of the weights would outweigh the logits.
    return x.numel() > 0 and (needs_grad or x.numel() >= x.shape[-1] ** 2)


def defer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    site: Site,
    vocab_sizes: frozenset[int],
    *,
    is_shard: bool = False,
) -> Tensor:
    """Stands for `linear(x, weight, bias)` in `dtype`."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    history = policy.history_of(site)
    if not _is_worth_deferring(x, tensors, needs_grad=needs_grad) or not history.defers():
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if not needs_grad:  # nor will it, though the loss be taken with gradients
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    head = cross_entropy.Head.of(weight, bias, dtype, snapshot=True)._replace(
        weight=tied_embedding.receiver_for(weight)
    )
    classes, width = weight.shape
    is_vocabulary = classes in vocab_sizes and classes != width  # a table of positions may be as long as that
    report = HeadReport(site, this_thread.scope, is_vocabulary, x.numel() // width * classes * dtype.itemsize)
    may_leave = is_shard or policy.is_language_head(weight.shape, vocab_sizes)
    head_call = HeadCall(x.to(dtype, copy=True), head, report, history, may_leave)
    history.add(head_call, may_leave=may_leave)
    is_own = weight.dtype == dtype and (weight.is_leaf or isinstance(_torch.tensors.base(weight), torch.nn.Parameter))
    logits: Tensor = _Defer.apply(
        head_call.hidden, head.weight, head.bias, head_call, weight.detach() if is_own else None
    )
    with _torch.modes.without_torch_function():
        head_call.node = logits.grad_fn
    return logits


class DeferredLogits(LazyTensor):
    FOLLOWED = pending_ops.FUNCTIONS | _ADDITIONS

    _group: HeadCall
    _pending: PendingOps
    _ops: tuple[Callable[[Tensor], Tensor], ...]  # that have led here from the head's result
    _like: Tensor

    @classmethod
    def of(
        cls,
        like: Tensor,
        head_call: HeadCall,
        pending: PendingOps,
        ops: Any,
        compute: Callable[[], Tensor],
        *,
        is_view: bool = False,
    ) -> Tensor:
        self: DeferredLogits = cls._shaped(like, head_call.device, compute, head_call, is_view=is_view)
        self._pending, self._ops, self._like = pending, ops, like
        return self

    @property
    def report(self) -> HeadReport:
        return self._group.report

    def gradient_is_wanted(self) -> None:
        self.report.want_gradient()

    def cannot_be_lazy(self) -> None:
        self._group.history.is_given_up = True
        self.report.skip("the logits go to code that torch.compile traces, so the head computes them from now on")

    def obstacle(self, holder: Tensor | None = None) -> str | None:
        """`holder` is the DTensor of which this is the local part, and which then has the gradient function."""
        head_call = self._group
        return head_call.obstacle(self if holder is None else holder) or self._pending.why_bias_is_inexact(
            head_call.hidden
        )

    def loss_inputs(self) -> LossInputs:
        hidden, head, bias = self._group.hidden, self._group.head, self._pending.bias
        if bias is not None:
            bias = bias.flatten()
            head = head._replace(bias=bias, bias_values=cross_entropy.padded_values(bias, hidden.dtype, snapshot=False))
        return LossInputs(hidden, head, self._pending, self._like.shape, self._like.dtype)

    def took_loss(
        self,
        result: Tensor,
        choice: Choice,
        take_loss: Callable[[Tensor], Tensor],
        holder: Tensor | None = None,
        lift: Any = None,
    ) -> Tensor:
        """`take_loss` gives the same result from plain logits. `lift` turns their gradient into `holder`'s."""
        head_call = self._group
        self.report.took_loss(choice, trains=result.requires_grad)
        if not result.requires_grad:
            return result
        detour = Detour(self.report, self._ops, take_loss)
        return fork(
            result, self if holder is None else holder, self._like, head_call.hidden, head_call.head, detour, lift
        )

    def _fused_loss(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        outcome: Outcome | None = self.obstacle()
        if outcome is None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
                outcome = LOSSES[func](self.loss_inputs(), *args, **kwargs)
        if not isinstance(outcome, str):
            return self.took_loss(*outcome, lambda logits: func(logits, *args, **kwargs))
        if not self.report.loss_taken and func in (F.cross_entropy, F.nll_loss):
            self.report.skip(outcome)
        return None

    def _plus(self, func: Any, vector: Tensor) -> Any:
        """The fused loss sends its gradient to a copy, which holds the values of this moment."""
        head_call = self._group
        head_call.added_vector = vector.clone()
        try:
            return func(self, head_call.added_vector)
        finally:
            head_call.added_vector = None

    def _metric(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A metric that comes before the loss reads a copy, which leaves the loss free to be fused. Else None."""
        head_call, has_gradient = self._group, torch.is_grad_enabled() and self.requires_grad and func not in _RANKINGS
        awaits_loss = head_call.node is not None and not head_call.is_computed and not self.report.loss_taken
        if func in top_class.FUNCTIONS and (result := self._top_class(args, kwargs)) is not None:
            return result
        has_operands = any(isinstance(each, Tensor) for each in _torch.pytree.leaves((args, kwargs)))
        if has_gradient or has_operands or not awaits_loss or head_call.metrics >= _MAX_METRICS:
            return None
        head_call.metrics += 1
        self.report.computed_for(func)
        return func(logits_after(self._ops, head_call.hidden, *head_call.head.unpadded()), *args, **kwargs)

    def _top_class(self, args: Any, kwargs: Any) -> Tensor | None:
        """An accuracy's argmax, before or after the loss, needs only a chunk of the logits at a time."""
        head_call = self._group
        has_a_loss = head_call.node is not None or self.report.loss_taken
        if head_call.is_computed or not has_a_loss or head_call.metrics >= _MAX_METRICS:
            return None
        result = top_class.argmax(self.loss_inputs(), *args, **kwargs)
        if result is not None:
            head_call.metrics += result.numel() / head_call.hidden.shape[:-1].numel()
            self.report.took_top_class()
        return result

    def _is_better_computed(self) -> bool:
        """A few rows that are kept for a metric must not keep a copy of the weights."""
        if self._group.is_computed or (torch.is_grad_enabled() and self.requires_grad):
            return False
        return self.numel() < self._group.copied and not lazy_uses.is_in_a_custom_function()

    @classmethod
    def call(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and (func in LOSSES or func in _METRICS) and set(types) <= {cls, Tensor}:
            with _torch.modes.without_subclass_functions():
                result = (first._fused_loss if func in LOSSES else first._metric)(func, args[1:], kwargs)
            if result is not None:
                return result
        involved = [first] if first is not None else lazy_among((*args, *kwargs.values()))
        logits = next((each for each in involved if isinstance(each, cls)), None)
        if logits is None:
            return super().call(func, types, args, kwargs)
        head_call, was_computed = logits._group, logits._group.is_computed
        if first is not None and func in _ADDITIONS and not kwargs and pending_ops.is_bias(first, *args[1:]):
            with _torch.modes.without_subclass_functions():
                result = first._plus(func, args[1])
        else:
            result = super().call(func, types, args, kwargs)
        with _torch.modes.without_subclass_functions():
            if (
                isinstance(result, cls)
                and result is not first
                and func in cls.FOLLOWED
                and result._is_better_computed()
            ):
                del result
                head_call.compute(func)
                return func(*args, **kwargs)
            if head_call.is_computed and (not was_computed or func in cls.FOLLOWED):
                results = result if isinstance(result, tuple | list) else (result,)
                if any(isinstance(each, Tensor) and each is not logits and each.requires_grad for each in results):
                    head_call.report.may_train_through(head_call.obstacle(logits))
        return result

    def _split(self, func: Any, args: tuple[Any, ...]) -> list[Any] | None:
        """Each piece's loss reads the whole weight, and holds a gradient for it. So few rows are better computed."""
        pieces, weight = pending_ops.pieces(self._like, func, args), self._group.head.weight
        least_rows = weight.shape[1] if weight.requires_grad else weight.shape[1] // 4
        rows = self._like.numel() // self._pending.classes
        is_by_rows = all(given[0] % self._like.dim() != self._pending.class_axis for _, given in pieces)
        if not is_by_rows or rows < least_rows * len(pieces):
            return None
        results = [self.follow(op, given, {}) for op, given in pieces]
        return None if any(each is None for each in results) else results

    def follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyTensor | list[Any] | None:
        head_call = self._group
        if func in pending_ops.SPLITS and not kwargs:
            return self._split(func, args)
        if func not in pending_ops.OPS or kwargs.get("pin_memory"):
            return None
        if (
            kwargs.get("device", head_call.device) != head_call.device
            or kwargs.get("layout", self.layout) != self.layout
        ):
            return None
        if func is pending_ops.ADD:
            vector = head_call.added_vector
            if vector is None or args[0] is not vector or head_call.head.bias is not None:
                return None
            followed = pending_ops.biased(self._pending, self._like, vector, len(head_call.head.weight))
        else:
            if func is pending_ops.INDEX:  # an index may be changed before it is used
                args = _torch.pytree.map_only(Tensor, Tensor.clone, args)
            followed = pending_ops.follow(self._pending, self._like, func, args, kwargs)
        if followed is None:
            return None

        def op(logits: Tensor) -> Tensor:
            return func(logits, *args, **kwargs)  # type: ignore[no-any-return]

        (like, pending), ops, source = followed, (*self._ops, op), self._lazy_values
        return DeferredLogits.of(like, head_call, pending, ops, lambda: op(source.get()), is_view=func.is_view)  # type: ignore[return-value]
