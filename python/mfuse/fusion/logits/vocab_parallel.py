"""The loss of a head whose classes are spread over ranks.

Each rank reduces its own classes to two numbers for each token, and one all-gather joins them. Whether a rank gets
them from the fused loss or from its logits is its own affair: the collective is the same, so none can be left waiting.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from mfuse import _torch
from mfuse._runtime import sharding
from mfuse._runtime.sharding import is_replicated, shard_axis
from mfuse.fusion.logits import lazy_uses
from mfuse.fusion.logits.deferred import DeferredLogits
from mfuse.fusion.logits.fused_loss import reduced
from mfuse.ops._layout import working_dtype
from mfuse.ops.loss.labels import start_label_check

_ELSEWHERE = -1  # the label of a token whose class another rank holds, or that is ignored
_GATHERED = (
    "the logits are gathered from all ranks; to keep them sharded, parallelize the head with"
    " ColwiseParallel(output_layouts=Shard(-1), use_local_output=False) and take the loss under loss_parallel()"
)
_UNSUPPORTED = "on sharded logits, only cross_entropy of class indices without label smoothing is fused"


def _classes_per_rank(classes: int, ranks: int) -> int:
    return -(-classes // ranks)


def is_split_by_class(x: Any, weight: Any, bias: Any) -> bool:
    if not is_replicated(x) or shard_axis(weight) != -2 or not (bias is None or shard_axis(bias) == -1):
        return False
    classes, ranks = weight.shape[0], weight.device_mesh.size()
    return bool(x.device_mesh == weight.device_mesh and _classes_per_rank(classes, ranks) * (ranks - 1) < classes)


class _Join(torch.autograd.Function):
    """`DTensor.from_local`, but a missing gradient stays missing rather than become logits full of zeros."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any, classes: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.placements = (Shard(local.dim() - 1),)
        like = torch.empty((*local.shape[:-1], classes), device="meta")
        return DTensor.from_local(local, mesh, ctx.placements, run_check=False, shape=like.shape, stride=like.stride())

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else sharding.to_local(grad.redistribute(placements=ctx.placements)), None, None


def defer(x: Any, weight: Any, bias: Any, defer_local: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
    """Stands for `linear(x, weight, bias)` of DTensors that `is_split_by_class` accepts."""
    local_bias = None if bias is None else sharding.to_local(bias)
    local = defer_local(sharding.to_local(x, partial_grad=True), sharding.to_local(weight), local_bias)
    logits: Tensor = _Join.apply(local, weight.device_mesh, weight.shape[0])  # type: ignore[no-untyped-call]
    if isinstance(local, DeferredLogits):
        local._group.node = logits.grad_fn
        logits.__class__ = ShardedLogits
    return logits


def _terms_of(logits: Tensor, labels: Tensor) -> Tensor:
    """For each token, the log-sum-exp of this rank's classes, and the label's score if it is among them."""
    scores = logits.to(working_dtype(logits.dtype))
    picked = scores.gather(1, labels.clamp(min=0).unsqueeze(1)).squeeze(1)
    return torch.stack((scores.logsumexp(1), torch.where(labels != _ELSEWHERE, picked, 0))).flatten(1)


class ShardedLogits(DTensor):
    """A DTensor that is cut along its classes, and whose local part may be deferred."""

    __slots__ = ()

    def _deferred(self) -> DeferredLogits | None:
        return (
            _torch.dtensor.local_tensor(self) if isinstance(_torch.dtensor.local_tensor(self), DeferredLogits) else None
        )

    def _note(self, reason: str) -> None:
        if (local := self._deferred()) is not None and not local.report.loss_taken:
            local.report.skip(reason, offers_replacement=False)

    def __tensor_flatten__(self) -> Any:
        """Compiled code takes the local part's address, and Dynamo would compile again for each of this class."""
        if _torch.dynamo.is_tracing():
            if (local := self._deferred()) is not None:
                local.cannot_be_lazy()
                local.become_plain(torch.compile)
            self.__class__ = DTensor  # type: ignore[assignment]
        return DTensor.__tensor_flatten__(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> DTensor:
        axis = self.placements[0].dim  # type: ignore[attr-defined]
        stays = tuple(placements or ()) in ((Shard(axis),), (Shard(axis - self.dim()),))
        if stays and device_mesh in (None, self.device_mesh) and options.keys() <= {"async_op"}:
            return self
        self._note(_GATHERED)
        return super().redistribute(device_mesh, placements, **options)

    def _own_terms(self, labels: Tensor) -> Tensor:
        local, from_scores = self._deferred(), functools.partial(_terms_of, labels=labels)
        if local is not None:
            obstacle = local.obstacle(self) or (
                "cross_entropy is given log-probabilities, not logits" if local._pending.sign else None
            )
            if obstacle is None and local._pending.class_axis == 1:
                with torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad):
                    own_loss, log_sum, choice = local.loss_inputs().chunked_loss(
                        labels, reduction="none", ignore_index=_ELSEWHERE
                    )
                    terms = torch.stack((log_sum, torch.where(labels.reshape(-1) != _ELSEWHERE, log_sum - own_loss, 0)))
                layout: Any = {"placements": self.placements, "shape": self.shape, "stride": self.stride()}
                lift = functools.partial(DTensor.from_local, device_mesh=self.device_mesh, run_check=False, **layout)
                return local.took_loss(terms, choice, from_scores, self, lift)
            self._note(obstacle or _UNSUPPORTED)
        scores = sharding.to_local(self)
        return from_scores(scores.plain(F.cross_entropy) if isinstance(scores, DeferredLogits) else scores)

    def _cross_entropy(
        self,
        target: Any,
        weight: Any = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """None only for arguments that are the same on every rank."""
        labels, weight = (sharding.to_local(t) if is_replicated(t) else t for t in (target, weight))
        mesh, classes = self.device_mesh, self.shape[1] if self.dim() > 1 else 0
        if (
            shard_axis(self) != 1 - self.dim()
            or type(labels) is not Tensor
            or (labels.dtype, labels.device) != (torch.int64, _torch.dtensor.local_tensor(self).device)
            or labels.shape != (self.shape[0], *self.shape[2:])
            or (size_average, reduce, label_smoothing) != (None, None, 0)
            or reduction not in ("mean", "sum", "none")
            or not (weight is None or (type(weight) is Tensor and weight.shape == (classes,)))
        ):
            self._note(_UNSUPPORTED)
            return None
        finish_check = start_label_check(labels, classes, ignore_index)
        rank, counted = mesh.get_local_rank(), labels != ignore_index
        own = labels - rank * _classes_per_rank(classes, mesh.size())
        own = torch.where(counted & (own >= 0) & (own < _torch.dtensor.local_tensor(self).shape[1]), own, _ELSEWHERE)
        terms = self._own_terms(own)
        finish_check()
        gathered = [torch.empty_like(terms) for _ in range(mesh.size())]
        dist.all_gather(gathered, terms.detach(), group=mesh.get_group())
        gathered[rank] = terms  # every rank has the whole loss, so its gradient needs no collective
        log_sums, scores = torch.stack(gathered).unbind(1)
        losses = torch.where(counted.reshape(-1), log_sums.logsumexp(0) - scores.sum(0), 0)
        result = reduced(losses, labels, weight, ignore_index, reduction, self.dtype)
        return DTensor.from_local(result, mesh, (Replicate(),), run_check=False)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.modes.without_subclass_functions():
            for tensor in lazy_uses.gradients_asked_for(func, args, kwargs):
                if isinstance(tensor, cls) and (local := tensor._deferred()) is not None:
                    local.gradient_is_wanted()
            if not args or not isinstance(first := args[0], cls):
                return func(*args, **kwargs)
            if func is F.cross_entropy and (result := first._cross_entropy(*args[1:], **kwargs)) is not None:
                return result
            result = func(*args, **kwargs)
            if type(result) is DTensor and result.is_floating_point() and result.device_mesh == first.device_mesh:
                axis = shard_axis(result)
                if axis is not None and result.shape[axis] == first.shape[shard_axis(first)]:  # type: ignore[index]
                    result.__class__ = cls
            return result
