"""`mfuse run` estimates whether a model would fit without activation checkpointing, and what that would gain."""

import ctypes
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from toy_training import FUSED_STEPS, PLAIN_STEPS, VOCABULARY, Gpt, leftovers, pace, with_optimizer

from mfuse.run import peers, phase, recomputation, steps

LAYERS, ROWS, LENGTH = 4, 4, 256
FORWARD_S, REST_S = 0.005, 0.02  # of a block, and of a step outside the blocks


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2))
    _fields_ += (("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def allocated(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    heap = read()
    return heap.mapped + heap.used


@pytest.fixture
def device(device, monkeypatch):
    """On the CPU, the heap stands in for a GPU's memory."""
    if device == "cpu":
        monkeypatch.setattr(phase, "watch_checkpoints", lambda *_: recomputation.Recomputations(None))
        monkeypatch.setattr(steps, "allocator_bytes", lambda _: (0, allocated("cpu")))
        monkeypatch.setattr(steps, "capacity_bytes", lambda _: 80 << 30)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: allocated("cpu"))
    return device


class Checkpointed(Gpt):
    def __init__(self, reentrant, forward_s=0):
        """With None for `reentrant`, it has no checkpoints."""
        super().__init__(LAYERS)
        self.reentrant, self.forward_s = reentrant, forward_s

    def run_block(self, block, x):
        time.sleep(self.forward_s)
        return block(x)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            plain = self.reentrant is None
            x = (
                self.run_block(block, x)
                if plain
                else checkpoint(self.run_block, block, x, use_reentrant=self.reentrant)
            )
        return self.head(x).square().mean()


def tokens_on(device, length=LENGTH):
    return torch.randint(VOCABULARY, (ROWS, length), generator=torch.Generator().manual_seed(0)).to(device)


def train(model, device, count, *, passes=1, joins=False, length=lambda _: LENGTH, **speeds):
    """`joins` has one backward pass for all the passes."""
    (_, optimizer), history = with_optimizer(model.to(device)), []
    for number in range(count):
        pace(model, **{"plain_s": 0} | speeds)
        losses = (model(tokens_on(device, length(number))) for _ in range(passes))
        for loss in [sum(losses)] if joins else losses:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


def bytes_saved_by_checkpoints(model, device):
    held, reentrant, tokens = [], model.reentrant, tokens_on(device)
    for model.reentrant in (None, reentrant):
        model(tokens).backward()
        before, loss = allocated(device), model(tokens)
        held.append(allocated(device) - before)
        del loss
    return held[0] - held[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_estimate_is_near_what_a_run_without_checkpoints_shows(watch, device, reentrant):
    expected = train(Checkpointed(reentrant), device, PLAIN_STEPS)
    run, model = watch(), Checkpointed(reentrant, FORWARD_S)

    assert train(model, device, PLAIN_STEPS, plain_s=REST_S) == pytest.approx(expected, rel=1e-5)

    estimate = run.status["before"]["without_checkpointing"]
    assert 0.9 < estimate["kept_bytes"] / bytes_saved_by_checkpoints(model, device) < 1.3
    assert 0.05 < estimate["share"] < 0.5  # a third, on an idle machine
    assert "Estimate: the model would fit without activation checkpointing" in run.notes
    assert f"{1 / (1 - estimate['share']):.2f}x as fast" in run.notes and "longer" not in run.notes
    assert leftovers(model) == []


def test_once_it_is_fused_the_estimate_is_of_the_fused_model(watch, device):
    run, model = watch(fuse=True), Checkpointed(False)
    train(model, device, FUSED_STEPS, plain_s=0.05)

    estimate = run.status["after"]["without_checkpointing"]
    assert run.status["outcome"] == "kept" and run.notes.count("Estimate") == 1
    assert "the fused model would fit" in run.notes
    assert 0.9 < estimate["kept_bytes"] / bytes_saved_by_checkpoints(model, device) < 1.3


@pytest.mark.parametrize(
    ("options", "factor"),
    [({"passes": 2}, 1), ({"passes": 2, "joins": True}, 2), ({"length": lambda step: LENGTH * (1 + (step == 2))}, 2)],
    ids=["accumulated", "one backward pass for two", "a longer batch"],
)
def test_it_counts_the_most_that_would_be_kept_at_once(watch, device, options, factor):
    run, model = watch(warmup=1, steps=2), Checkpointed(False)
    train(model, device, 4, **options)
    run.exit()  # before the recording, which would take memory of its own

    estimate = recomputation.Estimate(**run.status["before"]["without_checkpointing"])
    assert 0.9 < estimate.kept_bytes / bytes_saved_by_checkpoints(model, device) / factor < 1.3
    assert (f"up to {ROWS} x {2 * LENGTH}; longer ones" in estimate.as_note(is_fused=False)) == ("length" in options)


@pytest.mark.parametrize("cause", ["no checkpoints", "no room", "no room on another rank"])
def test_it_says_nothing(watch, device, cause, monkeypatch):
    if cause == "no room":
        monkeypatch.setattr(steps, "capacity_bytes", lambda _: allocated(device))
    if cause == "no room on another rank":
        monkeypatch.setattr(peers.Peers, "count", property(lambda _: 2, lambda *_: None), raising=False)
    run = watch(warmup=1, steps=1)
    train(Checkpointed(None if cause == "no checkpoints" else False), device, 5, length=lambda _: 16)

    assert run.status["stage"] == "done" and "checkpointing" not in run.notes
    assert (run.status["before"]["without_checkpointing"] is None) == (cause == "no checkpoints")
