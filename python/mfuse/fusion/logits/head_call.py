"""One call of an output head: what its logits are made from, and whether a loss may still go around them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from mfuse import _torch
from mfuse.fusion.logits.lazy import LazyTensor
from mfuse.fusion.logits.lazy_group import LazyGroup, LazyValues
from mfuse.fusion.logits.policy import DeferralHistory
from mfuse.fusion.logits.reporting import HeadReport
from mfuse.ops import _autograd
from mfuse.ops.loss import cross_entropy

_MODIFIED = "the logits were modified in place"
_INTERCEPTED = "a custom gradient function or a backward hook lies between the head and the loss"


def _requires_grad(head: cross_entropy.Head) -> tuple[bool, bool]:
    return head.weight.requires_grad, head.bias is not None and head.bias.requires_grad


class HeadCall(LazyGroup):
    def __init__(
        self, hidden: Tensor, head: cross_entropy.Head, report: HeadReport, history: DeferralHistory, may_leave: bool
    ) -> None:
        super().__init__(hidden.device)
        self.hidden, self.head, self.report, self.history = hidden, head, report, history
        self.node: Any = None  # the logits' gradient function
        self.added_vector: Tensor | None = None  # while an addition to the logits runs
        self.metrics = 0.0  # the GEMMs that they have taken
        self.copied = head.weight.numel()
        self._may_leave, self._requires_grad = may_leave, _requires_grad(head)
        self._saved_tensor_hooks = _torch.autograd.top_saved_tensors_hooks(True)
        self._held: list[LazyTensor] | None = None if may_leave else []  # for `hand_over`

    def add(self, tensor: LazyTensor, values: LazyValues) -> None:
        super().add(tensor, values)
        if self._held is not None:
            self._held.append(tensor)

    def let_go(self) -> list[LazyTensor]:
        """Ends a cycle, so it must be called when the model returns. Gives the tensors that it held."""
        held, self._held = self._held or [], None
        return [each for each in held if isinstance(each, LazyTensor) and each._group is self]  # unless swapped

    def was_computed(self, reader: Any) -> None:
        del self.hidden, self.head
        self._held = None
        if not self._may_leave and self.node is not None and not self.report.loss_taken:
            self.history.is_given_up = True
        if reader is not None:
            self.report.computed_for(reader)

    def is_smaller_when_computed(self) -> bool:
        return sum(each.nbytes for each in self.living()) <= self.head.weight_values.nbytes + self.hidden.nbytes

    def hand_over(self, tensors: list[LazyTensor]) -> None:
        """Computes the tensors, and makes plain ones of those that nothing depends on yet."""
        unused = [member for member in tensors if not member._is_used]
        self.compute()
        for member in unused:
            member.become_plain()

    def obstacle(self, holder: Tensor) -> str | None:
        """Why a loss of `holder` cannot go from the hidden states straight to its result, if it cannot."""
        if self.is_computed:
            return _MODIFIED if _torch.tensors.version(holder) else self.report.why_computed()
        if self.report.gradient_is_wanted:
            return "the logits have a gradient hook, or their gradient is asked for"
        if _autograd.is_transformed() or torch.is_inference_mode_enabled():
            return "the loss is taken in another mode of autograd than the logits were made in"
        if _requires_grad(self.head) != self._requires_grad:
            return "the head was frozen or unfrozen before the loss"
        hooks = _torch.autograd.top_saved_tensors_hooks(True)
        if hooks != self._saved_tensor_hooks and hooks is not None and _torch.checkpoint.pass_under(hooks[0]):
            return "the loss is checkpointed without the head, and its second pass might find the logits computed"
        return _INTERCEPTED if holder.requires_grad and not self._is_plainly_behind(holder.grad_fn) else None

    def _is_behind(self, node: Any) -> bool:
        while node is not None and node is not self.node:
            node = node.next_functions[0][0] if node.next_functions else None
        return node is not None

    def _is_plainly_behind(self, node: Any) -> bool:
        """Whether a gradient gets from `node` to the head through PyTorch's own ops alone."""
        if node is None:
            return False
        while node is not self.node:
            if node is not None and _torch.autograd.is_ddp_sink(node):
                ours = [each for each, _ in node.next_functions if self._is_behind(each)]
                return bool(ours) and all(map(self._is_plainly_behind, ours))
            if node is None or isinstance(node, BackwardCFunction) or not _torch.autograd.is_of_an_aten_op(node):
                return False
            node = node.next_functions[0][0]
        return True
