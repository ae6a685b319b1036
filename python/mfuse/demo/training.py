"""Trains the demo's model one way or the other, from the same weights and on the same tokens."""

import gc
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import mfuse
from mfuse.demo.gpt import Gpt
from mfuse.demo.plans import Plan

MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Run:
    losses: list[float]
    step_seconds: float | None = None  # Measured only on a GPU, like `peak_bytes`.
    peak_bytes: int | None = None
    explanation: str | None = None  # Only for a fused run.


def make_batches(plan: Plan) -> Tensor:
    """Tokens for every step. Their frequencies follow Zipf's law, as words do, so there is something to learn."""
    shape = (plan.warmup_steps + plan.steps, plan.batch, plan.config.sequence_length + 1)
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return (torch.pow(plan.config.vocabulary, uniform).long() - 1).to(plan.device)


def train(plan: Plan, *, fused: bool) -> Run:
    gc.collect()  # An earlier run's model must not count toward this one's memory.
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    with torch.device(plan.device):
        model = Gpt(plan.config)

    optimizer: torch.optim.Optimizer
    if fused:
        mfuse.fuse(model)
        optimizer = mfuse.AdamW(model.parameters(), lr=plan.learning_rate, max_grad_norm=MAX_GRAD_NORM)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=plan.learning_rate, fused=True)

    def step(batch: Tensor) -> Tensor:
        with torch.autocast(plan.device, dtype=torch.bfloat16, enabled=plan.on_gpu):
            loss: Tensor = model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        torch.autograd.backward(loss)
        if not fused:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    batches = make_batches(plan)
    losses = [step(batch) for batch in batches[: plan.warmup_steps]]
    if plan.on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    losses += [step(batch) for batch in batches[plan.warmup_steps :]]
    loss_values = torch.stack(losses).tolist()  # This waits for all the work queued on the GPU.
    seconds = time.perf_counter() - started
    return Run(
        losses=loss_values,
        step_seconds=seconds / plan.steps if plan.on_gpu else None,
        peak_bytes=torch.cuda.max_memory_allocated() if plan.on_gpu else None,
        explanation=str(mfuse.explain(model)) if fused else None,
    )
