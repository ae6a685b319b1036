"""What the user is told: the table, the skips, the graph breaks, the warning and the strict error."""

import inspect
import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import assert_steps_agree, run_step
from zoo.batch import LAYERS
from zoo.in_house.plain_gpt import Attention, PlainGpt
from zoo.records import assert_fused, kinds_within

GPT = IN_HOUSE["plain_gpt"]


class PrintingAttention(Attention):
    def probabilities(self, scores):
        probabilities = self.softmax(scores)
        print("attending")  # graph break
        return probabilities


class BranchingAttention(Attention):
    def probabilities(self, scores):
        probabilities = self.softmax(scores)
        if probabilities.sum().item() > 0:  # graph break
            return probabilities
        return torch.zeros_like(probabilities)


def location_of_break(attention_class):
    lines, first = inspect.getsourcelines(attention_class)
    offset = next(index for index, line in enumerate(lines) if "# graph break" in line)
    return f"{Path(__file__).name}:{first + offset}"


def test_a_clean_model_passes_strict_without_a_warning_and_is_explained(device):
    model = mfuse.fuse(GPT.build(device), strict=True)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run_step(GPT.step, model, make_batch(device))

    report = mfuse.explain(model).to_dict()
    assert_fused(report, GPT.expected)
    assert (report["skipped"], report["graph_breaks"]) == ([], [])
    assert json.loads(json.dumps(report)) == report
    table = str(mfuse.explain(model))
    assert all(record["kind"] in table for record in report["fused"])

    run_step(GPT.step, model, make_batch(device, seed=1))
    assert mfuse.explain(model).to_dict() == report


def test_a_model_in_which_nothing_fuses_warns(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Tanh()).to(device)
    x = torch.randn(2, 4, 9, device=device)
    expected = model(x)

    with pytest.warns(UserWarning, match="(?i)fuse"):
        actual = mfuse.fuse(model)(x)

    assert torch.equal(actual, expected)
    assert mfuse.explain(model).to_dict()["fused"] == []


@pytest.mark.parametrize("attention_class", [PrintingAttention, BranchingAttention])
def test_a_graph_break_is_reported_with_its_line_and_costs_only_the_pattern_it_cuts(attention_class, device, capsys):
    model, eager = (GPT.build(device, attention_class=attention_class) for _ in range(2))
    batch, location = make_batch(device), location_of_break(attention_class)
    expected = run_step(GPT.step, eager, batch)
    printed = capsys.readouterr().out

    assert_steps_agree(run_step(GPT.step, mfuse.fuse(model), batch), expected)

    assert capsys.readouterr().out == printed
    report = mfuse.explain(model).to_dict()
    assert_fused(report, [wanted for wanted in GPT.expected if "attention" not in wanted.kinds])
    assert "attention" not in kinds_within(report["fused"])
    skips = [record for record in report["skipped"] if location in record["reason"]]
    for layer in range(LAYERS):
        assert "attention" in kinds_within(skips, f"blocks.{layer}"), report["skipped"]
    breaks = [record for record in report["graph_breaks"] if location in record["source"]]
    assert breaks, report["graph_breaks"]
    for record in breaks:
        assert record.keys() >= {"module", "source", "reason", "cost"}
        assert record["module"].startswith("blocks.")
        assert record["reason"]
        assert "attention" in record["cost"]
    assert location in str(mfuse.explain(model))


def test_strict_raises_on_a_skip_during_the_forward_call(device):
    model = mfuse.fuse(GPT.build(device, attention_class=BranchingAttention), strict=True)

    with pytest.raises(mfuse.FusionError, match="attention"):
        GPT.step(model, make_batch(device))


def test_a_loss_whose_logits_were_read_is_listed_once(device):
    class Clamping(PlainGpt):
        def forward(self, tokens, labels):
            logits = self.head(self.blocks[0](self.tokens(tokens))).clamp(max=30)
            return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model, batch = mfuse.fuse(Clamping().to(device)), make_batch(device)
    model(batch.tokens, batch.labels).backward()

    (skip,) = mfuse.explain(model).skipped
    assert (skip.kind, skip.module) == ("loss", "head")
    assert "clamp" in skip.reason and skip.reason.count("linear_cross_entropy") == 1


class WithoutBlocks(nn.Module):
    """Is captured whole, with its loss."""

    def __init__(self, between, returns_logits):
        super().__init__()
        self.between, self.returns_logits = between, returns_logits
        self.embedding, self.norm, self.head = nn.Embedding(96, 16), nn.LayerNorm(16), nn.Linear(16, 96)

    def forward(self, tokens):
        logits = self.head(self.norm(self.embedding(tokens)))
        loss = nn.functional.cross_entropy(self.between(logits), tokens)
        return loss, logits if self.returns_logits else None


def after_a_break(logits):
    print("scoring")
    return logits


@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.parametrize(
    ("between", "skips"), [(lambda logits: logits.clamp(max=30), 1), (lambda logits: logits / 2, 0), (after_a_break, 0)]
)
def test_a_loss_in_a_model_that_is_captured_whole_is_fused_or_listed_once(between, skips, returns_logits, device):
    model = mfuse.fuse(WithoutBlocks(between, returns_logits).to(device))
    model(torch.arange(8, device=device))[0].backward()

    report = mfuse.explain(model)
    assert [record.kind for record in report.fused].count("loss") == 1 - skips
    assert [(skip.kind, "linear_cross_entropy" in skip.reason) for skip in report.skipped] == [("loss", True)] * skips
