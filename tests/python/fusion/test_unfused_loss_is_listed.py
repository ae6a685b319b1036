"""However a language model's loss escapes the fusion, or its logits come to be built, `explain` says so."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfuse
from zoo import SPECIMENS, make_batch

VOCAB, WIDTH, POSITIONS = 100, 16, 48
HERE = "test_unfused_loss_is_listed.py:"


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        # As wide as the table of positions is long, which does not make it a head.
        self.stem = nn.Sequential(nn.Linear(WIDTH, POSITIONS), nn.GELU(), nn.Linear(POSITIONS, WIDTH))
        layers = (nn.Sequential(nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in range(2))
        self.blocks = nn.ModuleList(layers)

    def forward(self, tokens):
        x = self.stem(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        for block in self.blocks:
            x = x + block(x)
        return x.flatten(0, 1)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = Backbone(), nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        return self.head(self.backbone(tokens))


TOKENS = torch.arange(32).view(2, 16)
LABELS = TOKENS.flatten()


class LossKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.grad = (logits.softmax(-1) - F.one_hot(LABELS, VOCAB)) / len(LABELS)
        return F.cross_entropy(logits + 0, LABELS)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.grad


def chunked(hidden, weight):
    def loss(rows, labels):
        return F.cross_entropy(rows @ weight.t(), labels, reduction="sum")

    pairs = zip(hidden.split(8), LABELS.split(8), strict=True)
    return sum(checkpoint(loss, rows, labels, use_reentrant=False) for rows, labels in pairs)


def from_the_weight(model):
    return chunked(model.backbone(TOKENS), model.head.weight)


def records_of_loss(model):
    report = mfuse.explain(model)
    return [[record for record in records if record.kind == "loss"] for records in (report.fused, report.skipped)]


def trained(model, loss_of):
    for _ in range(2):
        loss_of(model).backward()
    return records_of_loss(model)


def in_chunks(cut):
    return lambda model: sum(map(F.cross_entropy, cut(model(TOKENS)), cut(LABELS)))


@pytest.mark.parametrize(
    ("loss_of", "phrase"),
    [
        (in_chunks(lambda rows: rows.split(8)), "cut into chunks"),
        (in_chunks(lambda rows: torch.chunk(rows, 4)), "cut into chunks"),
        (lambda model: LossKernel.apply(model(TOKENS)), "computed from all the logits"),
        (from_the_weight, "not taken from this output head's logits"),
    ],
)
def test_a_loss_that_is_not_fused_is_listed_once(loss_of, phrase):
    fused, (skip,) = trained(mfuse.fuse(LanguageModel()), loss_of)
    assert (fused, skip.module) == ([], "head")
    assert phrase in skip.reason and HERE in skip.reason and "linear_cross_entropy" in skip.reason


def freeze_head(model):
    model.head.requires_grad_(False)
    return model


def tie_head(model):
    model.head.weight = model.backbone.tokens.weight
    return model


def evaluate_first(model):
    with torch.no_grad():
        F.cross_entropy(model(TOKENS), LABELS)
    return model


@pytest.mark.parametrize("prepare", [freeze_head, tie_head, evaluate_first, copy.deepcopy])
def test_a_loss_from_the_heads_weight_is_listed_whatever_came_before(prepare):
    _, (skip,) = trained(prepare(mfuse.fuse(LanguageModel())), from_the_weight)
    assert skip.module == "head"


def test_strict_raises_in_the_backward_pass_of_a_loss_that_it_never_saw():
    model = mfuse.fuse(LanguageModel(), strict=True)
    loss = from_the_weight(model)
    with pytest.raises(mfuse.FusionError, match="loss in head"):
        loss.backward()


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model: model.backbone(TOKENS).square().mean(),
        lambda model: mfuse.ops.linear_cross_entropy(model.backbone(TOKENS), model.head.weight, LABELS),
        lambda model: F.cross_entropy(model(TOKENS), LABELS),
    ],
    ids=["the head is not used", "the loss is mfuse's op", "the loss is fused"],
)
def test_no_loss_is_listed_where_none_is_lost(loss_of):
    assert trained(mfuse.fuse(LanguageModel(), strict=True), loss_of)[1] == []


def test_a_square_layer_as_wide_as_a_table_is_long_is_no_head():
    model = LanguageModel()
    model.backbone.positions, model.head = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    assert trained(mfuse.fuse(model, strict=True), lambda model: model(TOKENS).tanh().sum()) == [[], []]


def test_no_loss_is_listed_for_a_backbone_or_for_inference():
    backbone, model = mfuse.fuse(Backbone(), strict=True), mfuse.fuse(LanguageModel(), strict=True)
    assert trained(backbone, lambda backbone: backbone(TOKENS).sum()) == [[], []]
    model(TOKENS).argmax(-1)
    with torch.no_grad():
        model(TOKENS).softmax(-1)
    assert records_of_loss(model) == [[], []]


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize(("metric", "name"), [(torch.amax, "amax"), (torch.softmax, "softmax")])
def test_a_metric_of_the_logits_is_listed_with_its_cost(metric, name, reads_first):
    def loss_of(model):
        logits = model(TOKENS)
        look = torch.no_grad()(metric)
        if reads_first:
            look(logits, -1)
        loss = F.cross_entropy(logits, LABELS)
        look(logits, -1)
        return loss

    (fused,), (skip,) = trained(mfuse.fuse(LanguageModel()), loss_of)
    cost = f"read by {name} at {HERE}"
    assert cost in fused.detail and cost in skip.reason
    assert f"{len(LABELS) * VOCAB * 4 / 2**20:.3g} MiB" in skip.reason


def test_a_loss_of_logits_whose_memory_was_handed_out_is_listed():
    def loss_of(model):
        logits = model(TOKENS)
        logits.detach()
        return F.cross_entropy(logits, LABELS)

    fused, (skip,) = trained(mfuse.fuse(LanguageModel()), loss_of)
    assert not fused and f"read by detach at {HERE}" in skip.reason


def test_a_second_term_that_trains_through_the_logits_is_listed():
    def loss_of(model):
        logits = model(TOKENS)
        return F.cross_entropy(logits, LABELS) + logits.square().mean()

    (_,), (skip,) = trained(mfuse.fuse(LanguageModel()), loss_of)
    assert "saves no memory" in skip.reason and "square" in skip.reason


def test_a_look_at_the_logits_shows_in_the_detail_and_passes_strict():
    model = mfuse.fuse(LanguageModel(), strict=True)
    logits = model(TOKENS)
    F.cross_entropy(logits, LABELS).backward()
    logits.tolist()
    (fused,), skipped = records_of_loss(model)
    assert "read by tolist" in fused.detail and skipped == []


def test_a_reason_names_the_package_of_its_source_line():
    model, batch = mfuse.fuse(SPECIMENS["llama-sdpa"].build(hidden_act="mish")), make_batch("cpu")
    model(batch.tokens)
    reasons = [skip.reason for skip in mfuse.explain(model).skipped]
    assert reasons and all("(transformers/activations.py:" in reason for reason in reasons), reasons
