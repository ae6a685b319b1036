"""Runs `linear_log_probs` under the output head of TRL's trainers, whose `forward` and losses stay their own.

TRL sets its forward on the model, often after `fuse`, and mfuse first learns of it when it calls the backbone. That
call can no longer be changed. Later ones run a copy of TRL's function, in whose globals a stand-in takes the place of
TRL's autograd function.

DPO and GRPO subtract the results of two calls, which must cancel while the weights are the same. So a model changes
heads between steps: after its first backward pass, or after its first call if it is only a reference.
"""

import dataclasses
import inspect
import weakref
from types import FrameType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mfuse import _torch
from mfuse._runtime import backend, exception_origin, fused_lookup, held_back, launch
from mfuse._runtime.backend import Choice
from mfuse.fusion.calls.fused_graph import is_ours
from mfuse.fusion.explain import unseen_loss
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.explain.report import Skipped
from mfuse.fusion.install import bound_forward, relay
from mfuse.integrations import _trl
from mfuse.ops import _checks
from mfuse.ops._layout import gemm_dtype
from mfuse.ops.loss import log_probs, row_summary
from mfuse.ops.loss.cross_entropy import check_head_and_labels
from mfuse.ops.loss.labels import LabelError

if TYPE_CHECKING:
    from mfuse.fusion.forward import FusedForward

_SITE = Site("loss", "", "", "output head + log-probabilities, under TRL's forward")
_FIRST_STEP = "TRL's own head has run; mfuse's takes its place after the first step"
_NEVER_A_LABEL = -(2**62)
_MAX_FRAMES = 32  # between TRL's forward and the backbone's


@dataclasses.dataclass
class _Head:
    scope: Scope
    awaits_backward: bool
    trains_entropy: bool = False

    def note(self, outcome: Choice | str) -> None:
        self.scope.fusion_log.skipped.pop((_FIRST_STEP, self.scope.path), None)
        self.scope.note(_SITE, f"TRL's own head runs: {outcome}" if isinstance(outcome, str) else outcome)

    def on_backward(self, _grads: Any) -> None:
        self.awaits_backward = False

    def on_entropy_grad(self, grad: Tensor | None) -> None:
        self.trains_entropy = grad is not None


_heads: weakref.WeakKeyDictionary[nn.Module, _Head] = weakref.WeakKeyDictionary()


def _obstacle(given: _trl.Arguments) -> str | None:
    try:
        check_head_and_labels(given.hidden, given.weight, given.bias, given.labels, 0, given.logit_scale, given.softcap)
        _checks.number("temperature", given.temperature, 1e-30, 1e30)
    except (TypeError, ValueError) as error:
        return f"mfuse's op does not take its arguments: {error}"
    if given.hidden.dim() != 2 or gemm_dtype(given.hidden) not in launch.DTYPE_CODES:
        return "its hidden states are no matrix in bf16, fp16 or fp32"
    if log_probs.needs_pytorch(given.hidden, given.weight, given.bias, given.labels):
        return "it runs under a transform, or on a tensor subclass"
    return given.why_unsupported()


class _StandIn:
    """For TRL's autograd function, during one call of its forward."""

    def __init__(self, head: _Head, theirs: Any) -> None:
        self._head, self._theirs = head, theirs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)

    def apply(self, *args: Any) -> Any:
        try:
            with _torch.modes.without_torch_function():  # a watcher would only add to each op's host time
                outcome = self._fused(args)
        except Exception as error:
            if not is_ours(error):
                raise
            outcome = f"mfuse failed: {exception_origin.headline(error)}"
            self._head.scope.fusion_log.warn(f"TRL's own head runs, because {outcome}")
        if not isinstance(outcome, str):
            return outcome
        self._head.note(outcome)
        return self._theirs.apply(*args)

    def _fused(self, args: tuple[Any, ...]) -> tuple[Tensor | None, ...] | str:
        if len(args) != len(_trl.Arguments._fields):
            return "it is called in a way that mfuse does not know"
        given, head = _trl.Arguments(*args), self._head
        if obstacle := _obstacle(given):
            return obstacle
        rows, (weight, bias) = given.hidden.to(gemm_dtype(given.hidden)), given.scored_head()
        choice = backend.choose(rows if len(rows) else rows.new_empty(1))
        if choice.fallback_reason:  # TRL's Triton kernels are faster than PyTorch's
            return choice.fallback_reason
        scoring = row_summary.Scoring.of(given.temperature, given.logit_scale, given.softcap)
        try:
            results, summary = log_probs.score_rows(
                rows,
                weight,
                bias,
                given.labels.long(),
                _NEVER_A_LABEL,
                scoring,
                expects_entropy_grad=head.trains_entropy,
                casts_again=isinstance(given.weight, nn.Parameter),  # which TRL's head saves too
            )
        except LabelError:  # of which TRL says nothing
            return "a label is out of range"
        head.note(choice)
        if results.entropy.requires_grad:
            results.entropy.register_hook(head.on_entropy_grad)
        return given.results(*results, summary[:, row_summary.MEAN_SCORE], summary[:, row_summary.LOG_SUM_OF_SQUARES])


def _trls_forwards(model: Any) -> list[FunctionType]:
    """From the outermost in. Each trainer that the model has met has added one."""
    found: list[FunctionType] = []
    forward = vars(model).get("forward")
    for _ in range(16):
        function: Any = forward.__func__ if isinstance(forward, MethodType) else forward
        if _trl.forward_under(function) is not None:
            found.append(function)
        forward = bound_forward.inside(forward)
    return found


def _is_checkpointed() -> bool:
    hooks = _torch.autograd.top_saved_tensors_hooks(True)
    return hooks is not None and _torch.checkpoint.pass_under(hooks[0]) is not None


def _why_never(function: FunctionType, model: nn.Module) -> str | None:
    if not all(held_back.allows(held_back.TRL_HEAD, each.device) for each in model.parameters()):
        return "mfuse's is not yet verified under TRL on a GPU"
    return _trl.why_unknown(function)


def _with_our_head(as_written: FunctionType, model: nn.Module) -> FunctionType:
    head = _heads.get(model)
    if head is None:  # a deep copy of the model shares its function
        return as_written
    fused = fused_lookup.forward_of(model)
    if fused is None or fused.model.fusion_log is not head.scope.fusion_log:  # it has been unfused since
        del _heads[model]
        for function in _trls_forwards(model):
            relay.restore(function)
        return as_written
    if head.awaits_backward:
        return as_written
    obstacle = _why_never(as_written, model)
    if obstacle is None and _is_checkpointed():
        obstacle = "it is inside a checkpoint, whose two passes must save the same tensors"
    if obstacle is not None:
        head.note(obstacle)
        return as_written
    return relay.copy_of(as_written, **{_trl.FUNCTION: _StandIn(head, as_written.__globals__[_trl.FUNCTION])})


def _forward(as_written: FunctionType, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    may_swap = not torch.compiler.is_compiling() and kwargs[_trl.HEAD_SWITCH]
    return (_with_our_head(as_written, model) if may_swap else as_written)(model, *args, **kwargs)


def _trls_frame() -> FrameType | None:
    frame = inspect.currentframe()
    for _ in range(_MAX_FRAMES):
        if frame is None or _trl.is_running_in(frame):
            return frame
        frame = frame.f_back
    return None


def _meet(fused: "FusedForward", function: FunctionType) -> _Head:
    layer = _trl.head_of(fused.module)
    path = next((name for name, each in fused.module.named_modules() if each is layer), "")
    scope = Scope(fused.model.fusion_log, fused.scope.path_of(path))
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in fused.module.parameters())
    head = _Head(scope, awaits_backward=learns or _trl.is_its_own_reference(fused.module))
    unseen_loss.settle(scope.fusion_log)
    if obstacle := _why_never(function, fused.module):
        head.note(obstacle)
    else:  # which `strict` lets pass
        scope.fusion_log.skipped[_FIRST_STEP, scope.path] = Skipped(_SITE.kind, scope.path, _FIRST_STEP)
    return head


def notice(result: Any) -> None:
    """Call with what a watched module beside the blocks returns. It may be the backbone, under TRL's forward."""
    frame = _trls_frame()
    if frame is None or isinstance(frame.f_globals.get(_trl.FUNCTION), _StandIn):
        return
    model, uses_head = _trl.call_in(frame)
    fused = fused_lookup.forward_of(model) if isinstance(model, nn.Module) else None
    if fused is None or not (functions := _trls_forwards(model)):
        return
    if uses_head and (model not in _heads or not relay.is_redirected(functions[0])):
        relay.restore(functions[0])
        _heads[model] = _meet(fused, functions[0])
        relay.redirect(functions[0], _trl.HEAD_SWITCH, _forward)
    # The gradient may come through the model's own head, while TRL's only gives metrics.
    if (head := _heads.get(model)) is None or not head.awaits_backward:
        return
    for each in _torch.pytree.leaves(result):
        if type(each) is Tensor and each.grad_fn is not None:
            each.grad_fn.register_prehook(head.on_backward)
            break
