"""`mfuse demo`: its model, its choice of batch, its figures and its exit status."""

import dataclasses
import gzip
import json
import math
import re

import pytest
import torch

import mfuse
from mfuse.demo import __main__ as demo
from mfuse.demo import plans, recording, report, script
from mfuse.demo.gpt import Gpt
from mfuse.demo.plans import GIB, TINY_GPT
from mfuse.demo.training import Run, train


def row(output, label):
    """The cells that follow `label` in a printed table."""
    lines = [line for line in output.splitlines() if line.startswith(label + "  ")]
    assert len(lines) == 1, output
    return re.split(r"\s{2,}", lines[0])[1:]


def test_cpu_demo_shows_the_fusions_and_that_the_losses_agree(capsys):
    assert demo.main(["--device", "cpu", "--steps", "4"]) == 0
    output, recorded = capsys.readouterr().out.split("Recorded on an H100, not measured here")
    for kind in ("attention", "mlp", "norm", "loss"):
        assert kind in output
    assert float(row(output, "loss at step 4")[1]) < float(row(output, "loss at step 1")[1])
    assert "The losses agree" in output
    assert "No GPU was timed" in output
    assert "MFU" not in output
    assert "memory-bound:" in recorded
    assert "(measured)" in recorded, "the counters are bundled too"


def test_the_recording_names_no_machines_folders():
    assert re.findall(r'["(]/\w+/|site-packages', gzip.decompress(recording.TRACE.read_bytes()).decode()) == []


def test_a_lost_recording_is_a_clear_failure(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(recording, "TRACE", tmp_path / "lost.json.gz")
    assert demo.main(["--device", "cpu", "--steps", "1"]) == 1
    assert re.search("cannot analyse the bundled recording: .*lost.json.gz", capsys.readouterr().err)


def test_every_applicable_kind_is_fused_in_the_demo_model():
    model = mfuse.fuse(Gpt(dataclasses.replace(TINY_GPT, dropout=0.1)))
    model(*torch.randint(TINY_GPT.vocabulary, (2, 2, TINY_GPT.sequence_length))).backward()
    explanation = mfuse.explain(model).to_dict()
    assert {record["kind"] for record in explanation["fused"]} >= {"attention", "mlp", "norm", "dropout-add", "loss"}
    assert explanation["skipped"] == []


def test_demo_fails_when_the_fused_run_trains_differently(monkeypatch, capsys):
    monkeypatch.setattr(mfuse, "AdamW", lambda parameters, lr, **_: torch.optim.AdamW(parameters, lr=1.1 * lr))
    assert demo.main(["--device", "cpu", "--steps", "4"]) == 1
    assert "DISAGREE" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.exclusive_gpu  # `mfuse run` undoes a fusion that it finds slower
def test_gpu_demo_measures_a_gain(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert demo.main(["--batch", "4", "--steps", "3"]) == 0
    output = capfd.readouterr().out
    eager_memory, fused_memory = (float(cell.split()[0]) for cell in row(output, "Peak memory"))
    assert fused_memory < eager_memory
    assert all(float(cell.split()[0]) > 0 for cell in row(output, "Step"))
    assert "No GPU was timed" not in output


def test_the_gpu_demos_script_lasts_for_the_whole_loop(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert demo.with_gpu(plans.for_cpu(steps=1)) == 0
    output = capfd.readouterr().out
    assert len(row(output, "Step")) == 3
    assert "the same with mfuse as without" in output
    (written,) = tmp_path.glob("mfuse-runs/*/report.json")
    assert json.loads(written.read_text())["complete"]


def test_running_out_of_memory_names_the_cure(monkeypatch, capsys):
    def exhaust_memory(plan, fused):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(script, "train", exhaust_memory)
    assert script.main("cuda", 64, 3) == 1
    assert "batch of 64; pass a smaller --batch" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--steps", "0"], ["--batch", "-1"], ["--batch", "x"], ["--device", "cuda"]])
def test_bad_options_are_wrong_usage(arguments, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        demo.main(arguments)
    assert stop.value.code == 2
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_run_is_repeatable():
    first, second = (train(plans.for_cpu(steps=3), fused=False) for _ in range(2))
    assert first == second
    assert len(first.losses) == 3


@pytest.mark.parametrize(("free_gib", "batch"), [(1, 1), (23, 8), (39, 16), (78, 32), (139, 32)])
def test_batch_follows_the_free_memory(free_gib, batch):
    assert plans.for_gpu(steps=1, free_bytes=free_gib * GIB).batch == batch


@pytest.mark.parametrize(("before", "after"), [(5.0, 5.2), (5.0, math.nan), (math.nan, math.nan), (math.inf, math.inf)])
def test_distant_or_non_finite_losses_disagree(before, after):
    agree, verdict = report.compare_losses(Run([6.0, before], None), Run([6.0, after], None), tolerance=0.02)
    assert not agree
    assert "step 2" in verdict
