"""A private name that PyTorch has dropped costs the part that needs it, and never the training."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch_changes import dropped, path_of

import mfuse
from command import REPOSITORY
from mfuse._torch import probe


def paths_of(part):
    listed = probe.listed()
    entries = (entry for name in probe.names_of(part) for entry in listed[name])
    return sorted({path_of(entry) for entry in entries if probe._is_built(entry)})


def train(model, after_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        after_step()


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("part", probe.PARTS)
def test_this_pytorch_has_every_name(part):
    assert probe.missing(part) is None


@pytest.mark.parametrize("part", probe.PARTS)
def test_the_probe_notices_each_name(part):
    for path in paths_of(part):
        with dropped(path):
            assert f"has no {path.replace(':', '.')}" in (probe.missing(part) or ""), path


def test_a_name_costs_only_the_parts_that_need_it():
    with dropped("torch._C:_dynamo.guards._reinterpret_tensor"):
        assert [part for part in probe.PARTS if probe.missing(part)] == ["replay"]


def test_a_module_that_has_gone_is_noticed(monkeypatch):
    with dropped("torch._C:_cuda_getDevice"), monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch.utils._pytree", None)
        assert "torch.utils._pytree.tree_" in probe.missing("meter")


def test_the_meter_still_times_the_steps():
    for path in paths_of("meter"):
        model, readings = nn.Linear(4, 4), []
        with dropped(path), pytest.warns(UserWarning, match="a private name") as caught:
            meter = mfuse.Meter(model)
            train(model, lambda meter=meter, readings=readings: readings.append(meter.step(8)))
        assert (len(caught), readings[-1]["tokens_per_s"] > 0, meter.flops_per_token) == (1, True, None), path


def test_a_profile_says_why_it_records_nothing(tmp_path, capsys):
    for path in paths_of("profile"):
        model = nn.Linear(4, 4)
        with dropped(path), mfuse.profile(model, tmp_path, steps=1, warmup=0) as profile:
            train(model, profile.step)
        (line,) = capsys.readouterr().err.splitlines()
        assert ("nothing is recorded" in line, path.replace(":", ".") in line, profile.trace_path) == (True, True, None)


def test_each_export_imports_only_what_it_needs():
    assert (
        run_python("""
import sys, mfuse
print("torch" in sys.modules)
mfuse.ops, mfuse.AdamW
print("torch._dynamo" in sys.modules)
mfuse.Meter, mfuse.profile
print("mfuse.fusion" in sys.modules)
""")
        == ["False"] * 3
    )


def test_everything_imports_with_no_private_name_at_all():
    """PyTorch has imported what it needs before its names go."""
    paths = sorted({path for part in probe.PARTS for path in paths_of(part)})
    assert (
        run_python(f"""
import contextlib, importlib, operator, torch, torch._dynamo
torch.compiler.disable(print)
owners = []
for path in {paths}:
    module, _, chain = path.partition(":")
    *steps, name = chain.split(".")
    module = importlib.import_module(module)
    owners.append((operator.attrgetter(".".join(steps))(module) if steps else module, name))
torch.compiler.disable = lambda function: function  # it is public, and would have followed its own release's names
torch.library.register_fake = lambda *args, **kwargs: None
for owner, name in owners:
    if type(owner) is type(torch):
        vars(owner).pop(name, None)
import mfuse
for name in mfuse.__all__:
    getattr(mfuse, name)
from mfuse._torch import probe
print(*(probe.missing(part) is not None for part in ("kernels", "adamw", "profile")))
""")
        == ["True"] * 3
    )


def test_the_version_is_the_distributions():
    assert f'\nversion = "{mfuse.__version__}"\n' in (REPOSITORY / "pyproject.toml").read_text()
