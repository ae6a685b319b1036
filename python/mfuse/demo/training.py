"""Trains the demo's model one way or the other, from the same weights and on the same tokens."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import mfuse
from mfuse.demo.gpt import Gpt
from mfuse.demo.plans import Plan

MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Run:
    losses: list[float]
    model: nn.Module = field(compare=False)


def make_batches(plan: Plan) -> Tensor:
    """Tokens for every step. Their frequencies follow Zipf's law, as words do, so there is something to learn."""
    shape = (plan.steps, plan.batch, plan.config.sequence_length + 1)
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return (torch.pow(plan.config.vocabulary, uniform).long() - 1).to(plan.device)


def loss_of(model: nn.Module, batch: Tensor, plan: Plan) -> Tensor:
    with torch.autocast(plan.device, dtype=torch.bfloat16, enabled=plan.on_gpu):
        loss: Tensor = model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
    return loss


def train(plan: Plan, *, fused: bool) -> Run:
    torch.manual_seed(0)
    with torch.device(plan.device):
        model = Gpt(plan.config)

    optimizer: torch.optim.Optimizer
    if fused:
        mfuse.fuse(model)
        optimizer = mfuse.AdamW(model.parameters(), lr=plan.learning_rate, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=plan.learning_rate, fused=True)

    losses = []
    for batch in make_batches(plan):
        loss = loss_of(model, batch, plan)
        torch.autograd.backward(loss)
        if not fused:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return Run(torch.stack(losses).tolist(), model)
