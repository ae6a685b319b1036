"""A loop that cuts the logits into chunks for its loss, or takes their argmax, need not build them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mfuse
from mfuse.fusion.logits import top_class
from zoo.agreement import assert_gradients_agree, gradients_of

VOCAB, WIDTH = 101, 8


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm, self.head = nn.Embedding(VOCAB, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in range(2))

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


@pytest.fixture
def run(device):
    """Compares `loss_of(logits, labels)`, which may return more than the loss, and gives the fused model's report."""

    def run(loss_of, *, frozen=False):
        torch.manual_seed(0)
        plain, (tokens, labels) = LanguageModel().to(device), torch.randint(VOCAB, (2, 3, 12), device=device)
        plain.head.requires_grad_(not frozen)
        fused, results = mfuse.fuse(copy.deepcopy(plain)), []
        for model in (plain, fused):
            logits = model(tokens)
            results.append(loss_of(logits, labels))
            results[-1][0].backward()
        torch.testing.assert_close(*results)
        assert_gradients_agree(gradients_of(fused), gradients_of(plain))
        report = mfuse.explain(fused)
        records = ([each for each in listed if each.kind == "loss"] for listed in (report.fused, report.skipped))
        return logits._group.is_computed, *records

    return run


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float().reshape(-1, logits.shape[-1]), labels.flatten(), reduction="sum")


def in_chunks(cut, loss=cross_entropy):
    return lambda logits, labels: [sum(map(loss, cut(logits), cut(labels)))]


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.chunk(3, dim=1),
        lambda x: torch.split(x.flatten(0, 1), 10),
        lambda x: x[:, 1:].split([3, 8], 1),
        lambda x: x.unbind(),
        lambda x: x.split(1)[1:],
    ],
)
def test_a_loss_in_chunks_is_fused(run, cut):
    is_built, fused, skipped = run(in_chunks(cut))
    assert (is_built, len(fused), skipped) == (False, 1, [])


def test_a_frozen_head_takes_smaller_chunks(run):
    loss_of = in_chunks(lambda x: x.unbind(1))
    is_built, _, (skip,) = run(loss_of)
    assert is_built and "too small" in skip.reason
    assert not run(loss_of, frozen=True)[0]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda logits, labels: [cross_entropy(logits.chunk(2, -1)[1], labels % 50)],
        in_chunks(lambda x: x.split([12, 0], 1)[:1]),
        in_chunks(lambda x: x.chunk(3), lambda logits, labels: cross_entropy(logits, labels) + logits.square().mean()),
    ],
    ids=["of classes", "empty", "read between the losses"],
)
def test_other_chunks_give_the_unfused_result(run, loss_of):
    assert run(loss_of)[0]


def test_a_write_to_a_chunk_shows_in_the_logits(run):
    def loss_of(logits, labels):
        with torch.no_grad():
            logits.chunk(3)[1].mul_(2)
        return [cross_entropy(logits, labels)]

    assert run(loss_of)[0]


@pytest.mark.parametrize("ranks_first", [False, True])
@pytest.mark.parametrize(
    "rank",
    [
        lambda logits: logits.argmax(-1).detach_(),  # which a view refuses
        lambda logits: torch.argmax(logits[:, :-1, :90].float(), dim=2, keepdim=True),
        lambda logits: logits.transpose(1, 2).argmax(1),
        lambda logits: torch.cat([each.argmax(-1) for each in logits.chunk(3)]),
    ],
)
def test_an_accuracy_builds_no_logits(run, rank, ranks_first, monkeypatch):
    monkeypatch.setattr(top_class, "_CHUNK_TOKENS", 7)

    def loss_of(logits, labels):
        first = [rank(logits)] if ranks_first else []
        return [cross_entropy(logits, labels), *(first or [rank(logits)])]

    is_built, (fused,), skipped = run(loss_of)
    assert not is_built and not skipped and "takes another GEMM" in fused.detail


@pytest.mark.parametrize(
    "rank",
    [
        lambda logits: logits.argmax(),
        lambda logits: logits.argmax(1),
        lambda logits: (-logits).argmax(-1),
        lambda logits: logits.tanh().argmax(-1),
        lambda logits: torch.stack([logits.argmax(-1) for _ in range(3)]),
    ],
)
def test_any_other_argmax_reads_the_logits(run, rank):
    assert run(lambda logits, labels: [cross_entropy(logits, labels), rank(logits)])[0]
