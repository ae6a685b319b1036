import pytest

from mfuse._torch import inductor


@pytest.fixture
def traces(monkeypatch):
    """The ATen graphs that were handed to Inductor."""
    graphs, compile_ = [], inductor.Tracer.compile

    def spied(self, traced, inputs):
        graphs.append([str(node.target) for node in traced.graph.nodes if node.op == "call_function"])
        return compile_(self, traced, inputs)

    monkeypatch.setattr(inductor.Tracer, "compile", spied)
    return graphs
