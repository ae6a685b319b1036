"""A tape's launches are issued in runs, which share scratch memory."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

import mfuse
from mfuse.fusion.replay import codegen, runs
from zoo import SPECIMENS, make_batch
from zoo.agreement import assert_steps_identical, run_step

GPT = SPECIMENS["plain_gpt"]


def op_by_op(*args, **options):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return run_step(*args, **options)


def test_buffers_share_scratch_memory_only_at_different_times():
    draw = random.Random(0).randrange
    sizes = {buffer: draw(1, 9000) for buffer in range(60)}
    lives = {buffer: range(start := draw(30), start + draw(1, 6)) for buffer in sizes}

    offsets, total = runs.lay_out(sizes, lives)

    assert all(offset % 512 == 0 and offset + sizes[buffer] <= total for buffer, offset in offsets.items())
    assert total < sum(sizes.values()) / 2
    for first, second in itertools.permutations(sizes, 2):
        if set(lives[first]) & set(lives[second]):
            assert not offsets[first] <= offsets[second] < offsets[first] + sizes[first]


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.gate, self.up, self.down = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        for _ in range(2):  # the second use adds to gradients that the first has summed
            normed = self.norm(x)
            x = x + nn.functional.dropout(self.down(nn.functional.silu(self.gate(normed)) * self.up(normed)), 0.1)
        return x


def blocks_step(model, x):
    return {"loss": model(x).float().square().mean()}


def seeded(seed, run, model, x):
    torch.manual_seed(seed)
    return run(blocks_step, model, x, autocast=True)


def assert_steps_close(actual, expected):
    for name, grad in expected.gradients.items():
        assert (actual.gradients[name] - grad).norm() <= 2e-3 * grad.norm(), name


def test_each_step_reads_its_own_inputs_weights_and_seeds(kernel_device):
    torch.manual_seed(0)
    model = mfuse.fuse(nn.Sequential(GatedBlock(), GatedBlock()).to(kernel_device))
    x = torch.empty(2, 8, 64, device=kernel_device)

    for step in range(2):
        with torch.no_grad():
            for tensor in (x, *model.parameters()):
                tensor.normal_(std=0.2)
        assert_steps_close(seeded(step, run_step, model, x), seeded(step, op_by_op, model, x))


def test_one_allocation_holds_what_only_launches_save_and_one_draw_gives_the_seeds(kernel_device, monkeypatch):
    programs, record = [], mfuse.fusion.replay.record
    monkeypatch.setattr(mfuse.fusion.replay, "record", lambda *a, **k: programs.append(record(*a, **k)) or programs[-1])

    run_step(
        GPT.step, mfuse.fuse(GPT.build(kernel_device, dropout=0.1)), make_batch(kernel_device, seq=6), autocast=True
    )

    vectors = [view.dtype for view in programs[0].saved_views if len(view.size) == 1 and view.size[0] > 1]
    assert len(programs[0].dropout_ops) > 1
    assert (vectors.count(torch.uint8), vectors.count(torch.int64)) == (1, 1)


def test_a_run_ends_early_to_free_what_it_has_spent(kernel_device, monkeypatch):
    def runs_and_step():
        made.clear()
        torch.manual_seed(0)
        model = mfuse.fuse(nn.Sequential(GatedBlock(), GatedBlock()).to(kernel_device))
        step = seeded(0, run_step, model, torch.randn(2, 8, 64, device=kernel_device))
        return len(made), step

    made, run = [], runs.Run
    monkeypatch.setattr(runs, "Run", lambda *given: made.append(given) or run(*given))
    few, expected = runs_and_step()
    monkeypatch.setattr(codegen, "_SPENT_BYTES", 0)
    many, found = runs_and_step()

    assert many > few
    assert_steps_identical(found, expected)


@pytest.mark.parametrize("name", ["plain_gpt", "qwen3-sdpa"])
def test_weights_that_start_anywhere_in_memory(name, kernel_device):
    specimen, batch = SPECIMENS[name], make_batch(kernel_device, seq=6)
    model = specimen.build(kernel_device, **({} if specimen is GPT else {"head_dim": 64})).bfloat16()
    model, same = mfuse.fuse(model), mfuse.fuse(copy.deepcopy(model))
    run_step(specimen.step, model, batch)
    for weight_name, weight in model.named_parameters():
        if weight_name.endswith(("q_norm.weight", "mlp.2.weight", "out.weight")):
            weight.data = torch.cat((weight.new_zeros(1), weight.detach().flatten()))[1:].view_as(weight)

    assert_steps_identical(run_step(specimen.step, model, batch), run_step(specimen.step, same, batch))


@pytest.mark.gpu
def test_a_run_goes_to_the_callers_stream():
    torch.manual_seed(0)
    model, x = mfuse.fuse(nn.Sequential(GatedBlock(), GatedBlock()).cuda()), torch.randn(2, 8, 64, device="cuda")
    expected, later = seeded(1, op_by_op, model, x), torch.empty_like(x)
    torch.cuda.synchronize()

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            later.zero_()
            torch.cuda._sleep(20_000_000)
            assert_steps_close(seeded(1, run_step, model, later.copy_(x)), expected)


class CrossAttention(nn.Module):
    def __init__(self, first_column):
        super().__init__()
        self.first_column, self.query = first_column, nn.Linear(64, 64)

    def forward(self, x, memory):
        keys = memory[..., self.first_column : self.first_column + 64]
        return nn.functional.scaled_dot_product_attention(self.query(x), keys, keys)


@pytest.mark.parametrize("first_column", [0, 4])
@pytest.mark.parametrize("starts", [(0, 4), (4, 0)], ids=str)
def test_attention_on_an_input_that_starts_anywhere_in_memory(starts, first_column, kernel_device, our_attention):
    torch.manual_seed(0)
    model = mfuse.fuse(CrossAttention(first_column).to(kernel_device, torch.bfloat16))
    x, flat = (torch.randn(*size, device=kernel_device).bfloat16() for size in [(1, 2, 8, 64), (1200,)])

    def step(model, memory):
        return {"loss": model(x, memory).float().square().mean()}

    for start in starts:
        memory = flat[start : start + 2 * 8 * 72].view(1, 2, 8, 72)
        assert_steps_close(run_step(step, model, memory), op_by_op(step, model, memory))
    assert "our kernel" in str(mfuse.explain(model))
