"""Logits that are not computed until something reads them.

The head returns a `DeferredLogits`: a tensor with the right shape, dtype and gradient function, and no values. Views,
casts, scaling and soft-capping keep it that way, so a loss that is taken from it, in the model or in the training
loop, runs fused. Any other use computes it, from copies of the hidden states and weights that the head saw.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mfuse import _torch
from mfuse.fusion import deferred_steps, tied
from mfuse.fusion.deferred_loss import LOSSES, REPLACEMENT, Pending
from mfuse.fusion.deferred_report import HeadReport, why_read_rules_out_fusing
from mfuse.fusion.deferred_steps import Steps
from mfuse.fusion.lazy import HOOKS, NEED_MEMORY, LazyTensor, home_of
from mfuse.fusion.ledger import Site, running
from mfuse.ops import _backend, head_odds, loss
from mfuse.ops._autograd import first_order
from mfuse.ops._backend import PLAIN_TYPES

DETAIL = "output head + cross-entropy"
NO_HEAD = f"its logits do not come straight from a linear layer; {REPLACEMENT}"
_FEWEST_CLASSES = 32
_MODIFIED = "the logits were modified in place"
_INTERCEPTED = "a custom gradient function or a backward hook lies between the head and the loss"
_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)


def is_head(weight_shape: Sequence[int], vocabularies: frozenset[int]) -> bool:
    """Whether a product outside the blocks is worth deferring. A wrong guess costs a copy, never a result."""
    classes, width = map(int, weight_shape)
    return classes in vocabularies or (classes >= _FEWEST_CLASSES and classes != width)


class _Tie(torch.autograd.Function):
    """Makes a fused loss's backward pass visit the logits' nodes before the head's weights, with no gradient."""

    @staticmethod
    def forward(_ctx: Any, result: Tensor, _logits: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _is_fsdp_hook(hook: Any) -> bool:
    """These ignore the gradient, and only gather the weights for the backward pass."""
    return _torch.fsdp.is_home_of_hooks(home_of(hook))


class Source:
    """One call of a head."""

    def __init__(self, hidden: Tensor, head: loss.Head, report: HeadReport) -> None:
        self.hidden, self.head, self.report = hidden, head, report
        self.node: Any = None  # the logits' gradient function
        self.obstacle: str | None = None  # why a loss must now go through the logits themselves
        self.is_awaited = False  # by FSDP or DDP, which start their work when the backward pass reaches the logits
        self.is_computed = False
        self.family: list[weakref.ref[DeferredLogits]] = []  # its tensors without values, oldest first

    def took_loss(self, result: Tensor, logits: Tensor) -> Tensor:
        latest = _backend.latest.choice
        choice = latest if latest is head_odds.IN_EPILOGUE else _backend.choose(self.hidden)
        self.report.took_loss(choice, trains=result.requires_grad)
        return _Tie.apply(result, logits) if self.is_awaited and result.requires_grad else result

    def hook(self, func: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Runs one of `HOOKS`."""
        if func is Tensor.retain_grad:
            if self.report.loss_taken:
                raise RuntimeError("the loss was fused, so its gradient bypasses these logits; see mfuse.unfuse")
            self.obstacle = "the logits have a gradient hook"
            return func(logits)
        (hook,) = (*args, *kwargs.values())
        if _is_fsdp_hook(hook):
            self.is_awaited = True
            return func(logits, hook)
        self.obstacle = "the logits have a gradient hook"
        return func(logits, lambda grad: None if grad is None else hook(grad))

    def _is_behind(self, node: Any) -> bool:
        while node is not None and node is not self.node:
            node = node.next_functions[0][0] if node.next_functions else None
        return node is not None

    def is_plainly_behind(self, node: Any) -> bool:
        """Whether a gradient gets from `node` to the head through PyTorch's own ops alone."""
        while node is not self.node:
            if node is not None and _torch.autograd.is_ddp_sink(node):
                self.is_awaited = True
                ours = [each for each, _ in node.next_functions if self._is_behind(each)]
                return bool(ours) and all(map(self.is_plainly_behind, ours))
            if node is None or isinstance(node, BackwardCFunction) or not _torch.autograd.is_of_an_aten_op(node):
                return False
            node = node.next_functions[0][0]
        return True


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, _bias: Tensor | None, source: Source) -> Tensor:
        classes, bias = weight.shape[0], source.head.bias_values
        ctx.values = hidden.detach(), source.head.weight_values[:classes]
        ctx.report = source.report
        ctx.set_materialize_grads(False)
        compute = functools.partial(F.linear, ctx.values[0], ctx.values[1], None if bias is None else bias[:classes])
        like = torch.empty((*hidden.shape[:-1], classes), dtype=hidden.dtype, device="meta")
        return DeferredLogits.of(like, source, Steps(hidden.dim() - 1, classes), compute)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        ctx.report.got_gradient()
        (hidden, weight), wanted, rows = ctx.values, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            grad @ weight if wanted[0] else None,
            rows.t() @ hidden.flatten(0, -2) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


def defer(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, site: Site, vocabularies: frozenset[int]
) -> Tensor:
    """Stands for `linear(x, weight, bias)` in `dtype`."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # Without gradients and with few rows, as in generation, the copy of the weights would outweigh the logits.
    worthwhile = x.numel() > 0 and (learns or x.numel() >= x.shape[-1] ** 2) and not torch.is_inference_mode_enabled()
    if not worthwhile or any(type(tensor) not in PLAIN_TYPES for tensor in tensors):
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    head = loss.Head.of(weight, bias, dtype, snapshot=True)._replace(weight=tied.receiver_for(weight))
    classes, width = weight.shape
    is_vocabulary = classes in vocabularies and classes != width  # a table of positions may be as long as that
    report = HeadReport(site, running.scope, is_vocabulary, x.numel() // width * classes * dtype.itemsize)
    return _attach(Source(x.to(dtype, copy=True), head, report))


def _attach(source: Source) -> Tensor:
    logits: Tensor = _Defer.apply(source.hidden, source.head.weight, source.head.bias, source)
    source.node = logits.grad_fn
    return logits


def _with_bias(logits: "DeferredLogits", bias: Any) -> Tensor | None:
    """`hidden @ weight.T + bias`, written as two ops."""
    source = logits._source
    is_fresh = logits.grad_fn is source.node and logits._steps == Steps(logits.dim() - 1, source.head.weight.shape[0])
    if (
        not is_fresh
        or source.head.bias is not None
        or source.is_computed
        or source.is_awaited
        or logits.obstacle()
        or not logits.requires_grad
    ):
        return None
    if type(bias) not in PLAIN_TYPES or bias.shape[-1:] != logits.shape[-1:] or bias.device != logits.device:
        return None
    if bias.numel() != logits.shape[-1] or bias.dim() > logits.dim():
        return None
    bias = bias.flatten()
    if not bias.is_floating_point() or logits.dtype != source.hidden.dtype:
        return None
    values = loss.padded_values(bias, logits.dtype, snapshot=True)
    biased = Source(source.hidden, source.head._replace(bias=bias, bias_values=values), copy.copy(source.report))
    return _attach(biased).to(torch.promote_types(logits.dtype, bias.dtype))


class DeferredLogits(LazyTensor):
    _source: Source
    _steps: Steps
    _like: Tensor

    @classmethod
    def of(cls, like: Tensor, source: Source, steps: Steps, compute: Callable[[], Tensor]) -> "DeferredLogits":
        self: DeferredLogits = cls._shaped(like, source.hidden.device, compute)
        self._source, self._steps, self._like = source, steps, like
        source.family.append(weakref.ref(self))
        return self

    def computed(self) -> Tensor:
        """Everything that is alive of this head is computed together, as it would have been: values can be modified,
        and a copy that was taken before must not see that."""
        self._source.is_computed = True
        while self._source.family:
            if (member := self._source.family[0]()) is not None:
                LazyTensor.computed(member)
            self._source.family.pop(0)
        return self._value

    def plain(self) -> Tensor:
        self._source.obstacle = self._source.obstacle or "the logits were handed to code that needs their values"
        return super().plain()

    def obstacle(self, holder: Tensor | None = None) -> str | None:
        """Why a loss cannot go from the hidden states straight to its result, if it cannot.

        `holder` is the DTensor of which this is the local part, and which then has the gradient function.
        """
        holder = self if holder is None else holder
        if self._source.obstacle or _torch.tensors.version(holder):
            return self._source.obstacle or _MODIFIED
        return _INTERCEPTED if holder.requires_grad and not self._source.is_plainly_behind(holder.grad_fn) else None

    def pending(self) -> Pending:
        return Pending(self._source.hidden, self._source.head, self._steps, self.shape, self.dtype)

    def _fused_loss(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        source = self._source
        result = self.obstacle()
        if result is None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
                outcome = LOSSES[func](self.pending(), *args, **kwargs)
            if not isinstance(outcome, str):
                return source.took_loss(outcome, self)
            result = outcome
        if not source.report.loss_taken and func in (F.cross_entropy, F.nll_loss):
            source.report.skip(result)
        return None

    def _run_watching_for_a_read(self, func: Any, args: Any, kwargs: Any) -> Any:
        source, was_computed = self._source, self._source.is_computed
        result = func(*args, **kwargs)
        if not source.is_computed:
            return result
        if not was_computed:
            source.report.computed_for(func)
        results = result if isinstance(result, tuple | list) else (result,)
        if not source.obstacle and any(type(each) is Tensor and each.requires_grad for each in results):
            # Their gradient must be formed anyway, so a fused loss would only repeat the GEMMs.
            source.obstacle = why_read_rules_out_fusing(func)
            if not was_computed and not source.report.loss_taken and source.report.is_vocabulary:
                source.report.skip(source.obstacle)
        return result

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = next((leaf for leaf in (*args, *_torch.pytree.leaves((args, kwargs))) if isinstance(leaf, cls)), None)
        with _torch.modes.without_subclass_functions():
            if first is None:
                return func(*args, **kwargs)
            if func in NEED_MEMORY:
                args, kwargs = cls.replace_all((args, kwargs))
                first._source.report.computed_for(func)
                return func(*args, **kwargs)
            if func in HOOKS:
                return first._source.hook(func, *args, **kwargs)
            result = None
            if func in LOSSES and args and args[0] is first:
                result = first._fused_loss(func, args[1:], kwargs)
            elif func in _ADDITIONS and len(args) == 2 and args[0] is first and not kwargs and torch.is_grad_enabled():
                result = _with_bias(first, args[1])
            return first._run_watching_for_a_read(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with _torch.modes.without_subclass_functions():
            involved = [leaf for leaf in _torch.pytree.leaves((args, kwargs)) if isinstance(leaf, cls)]
            if func in deferred_steps.OPS and len(involved) == 1 and involved[0] is args[0]:
                result = args[0]._followed(func, args[1:], kwargs)
                if result is not None:
                    return result
            if _torch.aten.schema(func).is_mutable and args and isinstance(args[0], cls):
                args[0]._source.obstacle = _MODIFIED
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _followed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "DeferredLogits | None":
        """The result of an op, still deferred; or None if it has to be computed."""
        if _torch.tensors.version(self) or kwargs.get("device", self.device) != self.device or kwargs.get("pin_memory"):
            return None
        args = _torch.pytree.map_only(Tensor, Tensor.clone, args)  # an index may be changed before it is used
        followed = deferred_steps.follow(self._steps, self._like, func, args, kwargs)
        if followed is None:
            return None
        result = DeferredLogits.of(followed[0], self._source, followed[1], lambda: func(self._value, *args, **kwargs))
        if self._source.is_computed:
            result.computed()
        return result
