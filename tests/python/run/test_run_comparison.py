"""`mfuse run --fuse` compares fused with unfused results on a batch of the script's, which must not notice."""

import collections
import contextlib
import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint
from toy_training import Block, Gpt, batch, is_fused, leftovers, train, with_optimizer

from mfuse.fusion.capture.captured_forward import CapturedForward
from mfuse.ops import activation
from mfuse.profiling.modules import ModuleAnnotations
from mfuse.run import comparison
from mfuse.run.sample import Sampler

COLLECTED, CALLS = [], 0


class Logits(Gpt):
    """It leaves the loss to the loop, and `extra` runs on the last block's result."""

    def __init__(self, extra=lambda x: x, call=lambda block, x: block(x)):
        super().__init__()
        self.extra, self.call = extra, call

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(self.extra(x))


def cross_entropy(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def sampled(model, loss=cross_entropy, device="cpu", dtype=None, scale=1.0):
    sampler, tokens = Sampler(model), batch(0).to(device)
    annotations = ModuleAnnotations(model, lambda path, *call: sampler.on_call(annotations.module_at(path), *call))
    annotations.install()
    with torch.autocast(device, dtype, enabled=dtype is not None):
        value = loss(model(tokens), tokens)
    (value * scale).backward()
    annotations.remove()
    sampler.close()
    return sampler


def scale_the_fused_activations_gradient(monkeypatch, factor=1.01):
    right = activation.reference

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        return result + (result - result.detach()) * (factor - 1)

    monkeypatch.setattr(activation, "reference", wrong)


def scale_each_fused_blocks_result(monkeypatch):
    right = CapturedForward.__call__
    monkeypatch.setattr(CapturedForward, "__call__", lambda *args: right(*args) * 1.01)


@pytest.mark.parametrize("break_it", [scale_the_fused_activations_gradient, scale_each_fused_blocks_result])
def test_a_wrong_fusion_is_undone_before_it_trains(watch, monkeypatch, break_it):
    expected = train(*with_optimizer(), 9, plain_s=0)
    break_it(monkeypatch)
    run = watch(fuse=True, steps=1)
    model, optimizer = with_optimizer()
    assert train(model, optimizer, 9, plain_s=0) == expected
    assert (run.status["outcome"], is_fused(model), leftovers(model)) == ("failed", False, [])
    assert "than rounding explains" in run.status["reason"]
    found = run.status["comparison"]
    assert found["agrees"] is False and found["gradients"]["gap"] > 10 * found["gradients"]["noise"]


@pytest.mark.parametrize(("dtype", "scale"), [(None, 1), (torch.bfloat16, 1), (torch.float16, 1024)])
def test_the_kernels_stay_within_the_noise(kernel_device, dtype, scale):
    sampler = sampled(Logits().to(kernel_device), device=kernel_device, dtype=dtype, scale=scale)

    found = comparison.compare(sampler)

    assert (found.problem, found.fault, found.dtype) == (None, None, str(dtype or torch.float32)[len("torch.") :])
    assert 0 < found.gradients.gap < found.gradients.noise < 64 * torch.finfo(dtype or torch.float32).eps


def test_the_passes_sum_in_fp32_and_the_scripts_setting_returns(monkeypatch):
    matmul, seen, loss = torch.backends.cuda.matmul, set(), comparison._loss

    def settings():
        return matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction

    monkeypatch.setattr(comparison, "_loss", lambda roots: seen.add(settings()) or loss(roots))

    assert comparison.compare(sampled(Logits())).problem is None
    assert (seen, settings()) == ({(False, False)}, (True, True))


def test_a_cross_entropy_outside_the_model_is_known_by_its_gradient():
    (term,) = sampled(Logits()).sample.terms.values()

    assert torch.equal(term.labels.view(4, 8), F.pad(batch(0)[:, 1:], (0, 1), value=-100))


@pytest.mark.parametrize("is_wrong", [False, True])
def test_any_other_loss_is_followed_too(monkeypatch, is_wrong):
    scale_the_fused_activations_gradient(monkeypatch, 1 + 0.01 * is_wrong)

    found = comparison.compare(sampled(Logits(), lambda logits, _: logits.sin().mean()))

    assert (found.problem, found.fault is not None) == (None, is_wrong)


def test_a_small_wrong_gradient_is_not_lost_in_the_norm_of_all(monkeypatch):
    model = Logits()
    for block in model.blocks:
        block.down.weight.data *= 3e-2
        block.down.weight.requires_grad_(False)
    scale_the_fused_activations_gradient(monkeypatch, 2.0)

    found = comparison.compare(sampled(model, dtype=torch.bfloat16))

    assert found.gradients.gap < found.gradients.noise
    assert found.fault.startswith("its gradient of blocks.")


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_turned_off_under_a_checkpoint(kernel_device, reentrant):
    class Dropping(Block):
        def forward(self, x):
            return x + F.dropout(super().forward(x), 0.5, self.training)

    model = Logits(nn.Dropout(0.5), functools.partial(checkpoint, use_reentrant=reentrant))
    model.blocks = nn.ModuleList([Dropping(), Dropping()])

    found = comparison.compare(sampled(model.to(kernel_device), device=kernel_device))

    assert (found.problem, found.fault, model.training, model.extra.p) == (None, None, True, 0.5)


def test_the_script_sees_nothing_of_it(capsys):
    class Busy(nn.Module):
        passes = 0

        def __init__(self):
            super().__init__()
            self.norm, self.history = nn.BatchNorm1d(8), collections.deque()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            global CALLS
            nonlocal turns
            CALLS, turns, Busy.passes = CALLS + 1, turns + 1, Busy.passes + 1
            COLLECTED.append(x.square().mean())
            self.history.append((next(counter), random.random(), float(torch.rand(1, generator=generator))))
            self.total += 1
            self.norm.weight.data.mul_(0.5)
            self.latest = x
            print("called")
            return self.norm(x + torch.randn_like(x))

    def state():
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
        tensors += [torch.get_rng_state(), generator.get_state()]
        lengths = list(map(len, (COLLECTED, model.extra.history, hooked)))
        numbers = CALLS, turns, Busy.passes, repr(counter), id(model.extra.latest), random.getstate()
        return [each.tolist() for each in tensors], lengths, numbers, list(map(id, model.parameters()))

    turns, counter, generator, hooked = 0, itertools.count(), torch.Generator(), []
    model = Logits(Busy())
    model.blocks[0].up.register_forward_hook(lambda *_: hooked.append(1))
    model.head.weight.register_hook(lambda _: hooked.append(1))
    sampler = sampled(model)
    before = state()

    with nn.modules.module.register_module_forward_hook(lambda *_: hooked.append(1)):
        found = comparison.compare(sampler)

    assert (found.problem, found.fault, capsys.readouterr().out) == (None, None, "called\n")
    assert state() == before


def test_a_forward_whose_effects_cannot_be_undone_is_not_repeated():
    numbers = (number for number in range(1, 9))

    found = comparison.compare(sampled(Logits(lambda x: x * next(numbers))))

    assert ("uses a generator" in found.problem, found.as_json()["agrees"], next(numbers)) == (True, None, 2)


def test_a_lack_of_memory_is_said_plainly_and_the_fusion_goes_ahead(watch, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(comparison, "sketch", fail)
    run = watch(fuse=True, steps=1)
    model, optimizer = with_optimizer()
    train(model, optimizer, 8, plain_s=0)
    assert (run.status["comparison"]["problem"], is_fused(model)) == ("there was no memory for another pass", True)


@contextlib.contextmanager
def one_rank(folder):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 1), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp2"])
def test_under_data_parallelism_the_training_goes_on_as_it_would(watch, tmp_path, way):
    def wrapped():
        model = Gpt()
        if way == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if way == "fsdp1":
            policy = fsdp.wrap.ModuleWrapPolicy([Block])
            return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        return model

    with one_rank(tmp_path):
        expected = train(*with_optimizer(wrapped()), 9, plain_s=0)
        run = watch(fuse=True, steps=1)
        assert train(*with_optimizer(wrapped()), 9, plain_s=0) == pytest.approx(expected, rel=1e-5)
        assert run.status["comparison"]["agrees"], run.status["comparison"]
        run.exit()


def test_a_forward_that_needs_other_ranks_is_stopped_before_it_asks_them(tmp_path):
    def exchange(x):
        dist.all_reduce(torch.ones(1))
        return x

    with one_rank(tmp_path):
        assert "needs other ranks" in comparison.compare(sampled(Logits(exchange))).problem


def test_the_dict_from_locals_stays_as_the_script_took_it(watch):
    def main(lr=0.1):
        config = locals()
        model, optimizer = with_optimizer()
        train(model, optimizer, 2, plain_s=0)
        return dict(config)

    run = watch()
    assert (main(), run.status["variable"]) == ({"lr": 0.1}, "model")


@pytest.mark.gpu
def test_the_peak_memory_that_the_script_reads_is_not_reset(watch):
    torch.empty(1 << 28, device="cuda")
    peak, run = torch.cuda.max_memory_allocated(), watch(fuse=True, steps=1)
    model, optimizer = with_optimizer(Gpt().cuda())
    for number in range(6):
        model(batch(number).cuda()).backward()
        optimizer.step()
    assert 0 < run.status["before"]["peak_bytes"] < peak == torch.cuda.max_memory_allocated()
