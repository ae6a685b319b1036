"""Trainer, Accelerate and Lightning, with their own optimizers and clipping."""

import pytest
import torch
from library_runs import (
    ADAM_EPS,
    LEARNING_RATE,
    ROWS,
    STEPS,
    Run,
    assert_really_fused,
    assert_runs_agree,
    assert_runs_agree_in_bf16,
    fresh_accelerate,
    recorded,
    run_trainer,
    trainer_options,
)

import mfuse
from zoo import HUGGING_FACE
from zoo.agreement import gradients_of
from zoo.batch import VOCAB

LLAMA = HUGGING_FACE["llama-sdpa"]
LENGTH = 12


def make_rows():
    tokens = torch.randint(3, VOCAB, (STEPS * ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    is_real = torch.arange(LENGTH) < LENGTH - torch.arange(len(tokens))[:, None] % 5
    return [
        {"input_ids": row, "attention_mask": mask.long(), "labels": row.masked_fill(~mask, -100)}
        for row, mask in zip(tokens, is_real, strict=True)
    ]


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=ADAM_EPS)


def with_trainer(model, device, bf16, once_made):
    import transformers

    arguments = transformers.TrainingArguments(bf16=bf16, **trainer_options(device))
    trainer = transformers.Trainer(model, arguments, train_dataset=make_rows())
    once_made(trainer.model)
    return run_trainer(trainer)


def with_accelerate(model, device, bf16, once_made):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16" if bf16 else None, cpu=device == "cpu")
    loader = torch.utils.data.DataLoader(make_rows(), ROWS)
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), loader)
    once_made(model)
    with recorded(model) as run:
        for batch in loader:
            loss = model(**batch).loss
            accelerator.backward(loss)
            run.norms.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
            optimizer.zero_grad()
            run.losses.append(loss.item())
    return run


def with_lightning(model, device, bf16, once_made):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            run.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return make_optimizer(self)

        def on_before_optimizer_step(self, optimizer):
            run.gradients.append(gradients_of(model))

    run, task = Run(model), Task()
    precision = "bf16-mixed" if bf16 else None
    trainer = lightning.Trainer(accelerator=device, devices=1, precision=precision, max_epochs=1, gradient_clip_val=1.0)
    once_made(task.model)
    trainer.fit(task, torch.utils.data.DataLoader(make_rows(), ROWS))
    return run


def train(framework, device, *, bf16=False, when=None):
    model = LLAMA.build(use_cache=True)
    if when == "before":
        mfuse.fuse(model)
    with fresh_accelerate():
        return framework(model, device, bf16, mfuse.fuse if when == "after" else lambda model: None)


each_framework = pytest.mark.parametrize("framework", [with_trainer, with_accelerate, with_lightning])


@each_framework
def test_in_fp32_it_trains_as_unfused(framework, when, device):
    fused = train(framework, device, when=when)

    assert_runs_agree(fused, train(framework, device))
    assert_really_fused(fused.model, LLAMA.expected, device)


@each_framework
def test_in_bf16_it_is_as_accurate_as_unfused(framework, when, device):
    fused = train(framework, device, bf16=True, when=when)

    assert_runs_agree_in_bf16(fused, train(framework, device, bf16=True), train(framework, device))
    assert_really_fused(fused.model, LLAMA.expected, device)
