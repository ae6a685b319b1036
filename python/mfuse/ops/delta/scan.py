"""The state at the start of each chunk: `S[0] = 0`, and `S[c + 1] = decay[c] * S[c] - erase[c] @ S[c] + write[c]`.

`decay` is [chunks, heads, 1, 1], `erase` [chunks, heads, K, K] and `write` [chunks, heads, K, V].

Adding the decay to the diagonal of `erase` would save a launch. But where TF32 is allowed, each chunk would then round
the whole state to 10 bits, and a decay near 1 to 1.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Scan = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain_scan(decay: Tensor, erase: Tensor, write: Tensor) -> Tensor:
    """For higher derivatives, forward mode and torch.func."""
    states = [torch.zeros_like(write[0])]
    for kept, erased, written in zip(decay[:-1], erase[:-1], write[:-1], strict=True):
        states.append(written - erased @ states[-1] + kept * states[-1])
    return torch.stack(states)


def _accumulate(states: Tensor, decay: Tensor, erase: Tensor, step: int) -> None:
    """Adds to each state what is left of the one before it, or after it if `step` is -1. Two launches a chunk."""
    each, decays, erases = (tensor.unbind()[::step] for tensor in (states, decay, erase))
    for state, following, kept, erased in zip(each, each[1:], decays, erases, strict=False):
        following.baddbmm_(erased, state, alpha=-1).addcmul_(kept, state)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, decay: Tensor, erase: Tensor, write: Tensor) -> Tensor:
        states = torch.cat((torch.zeros_like(write[:1]), write[:-1]))
        _accumulate(states, decay, erase, 1)
        ctx.save_for_backward(decay, erase, states)
        return states

    @staticmethod
    def backward(ctx: Any, states_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        decay, erase, states = ctx.saved_tensors
        # The same recurrence, transposed and in reverse. write[c] has the whole gradient of S[c + 1].
        write_grad = torch.cat((states_grad[1:], torch.zeros_like(states_grad[:1])))
        _accumulate(write_grad, decay, erase.mT, -1)
        transition_grad = write_grad @ states.mT
        decay_grad = transition_grad.diagonal(0, -2, -1).sum(-1).view_as(decay)
        return decay_grad, transition_grad.neg_(), write_grad


fast_scan: Scan = _Scan.apply  # only for first derivatives, in reverse mode
