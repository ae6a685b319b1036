import types

import pytest
import torch

import mfuse
from mfuse._runtime import backend
from mfuse._torch import inductor
from mfuse.fusion import replay
from mfuse.fusion.capture import dynamo_capture
from mfuse.fusion.replay import program


@pytest.fixture
def taped_device(device, monkeypatch):
    """On the CPU too, blocks are recorded and replayed: with the ops' references, as the emulator is slow."""
    if device == "cpu":
        monkeypatch.setattr(replay, "backend", types.SimpleNamespace(device_choice=lambda _: backend.KERNEL))
    return device


def _spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def spied(*args, **kwargs):
        calls.append(args[0])
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, spied)
    return calls


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` is a list that gets the first argument of each call of that function."""
    return lambda owner, name: _spy(monkeypatch, owner, name)


@pytest.fixture
def replays(spy):
    """One entry for each backward pass of a block that ran from a tape."""
    return spy(program._Replay, "backward")


@pytest.fixture
def recordings(monkeypatch):
    """The programs of the tapes that were recorded."""
    programs, record = [], replay.record
    monkeypatch.setattr(
        replay, "record", lambda *given, **named: programs.append(record(*given, **named)) or programs[-1]
    )
    return programs


@pytest.fixture
def captures(spy):
    """One entry for each graph that Dynamo traced for mfuse."""
    return spy(dynamo_capture, "rewrite")


@pytest.fixture(autouse=True)
def _no_op_falls_back():
    before = mfuse.ops.fallbacks()
    yield
    assert mfuse.ops.fallbacks() == before


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def traces(monkeypatch):
    """The ATen graphs that were handed to Inductor."""
    graphs, compile_ = [], inductor.Tracer.compile

    def spied(self, traced, inputs):
        graphs.append([str(node.target) for node in traced.graph.nodes if node.op == "call_function"])
        return compile_(self, traced, inputs)

    monkeypatch.setattr(inductor.Tracer, "compile", spied)
    return graphs


@pytest.fixture
def no_tapes(monkeypatch):
    monkeypatch.setattr(replay, "_obstacle", lambda *_: "the test says so")


@pytest.fixture(params=["taped", "op by op"])
def taping(request):
    """Whether blocks are replayed where they can be."""
    torch.manual_seed(0)
    if request.param == "op by op":
        request.getfixturevalue("no_tapes")
    return request.param == "taped"
