"""FlexAttention has a kernel only where it is compiled, so a fused block compiles it."""

import pytest
import torch
from region_models import WIDTH, assert_close, compiled, pair, step, tokens
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import mfuse

LENGTH = 128
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


class FlexBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.slopes = nn.RMSNorm(WIDTH), nn.Parameter(torch.tensor([0.01, 0.03]))
        self.qk, self.v, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        return x.unflatten(-1, (2, -1)).transpose(1, 2)

    def forward(self, x, mask):
        normed, slopes = self.norm(x), self.slopes
        q, k, v = map(self.heads, (*self.qk(normed).chunk(2, -1), self.v(normed)))
        mixed = flex.flex_attention(q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), mask)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def causal(device, length=LENGTH):
    return flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device=device)


def holds_scores(model, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model(*inputs)
    return any(shape[-2:] == [LENGTH, LENGTH] for event in profile.events() for shape in event.input_shapes)


@pytest.mark.inductor
def test_it_runs_in_inductors_kernel_and_never_holds_the_scores(device):
    model, fused = (each.requires_grad_(False) for each in pair(FlexBlock, device))
    x, mask = tokens(device, LENGTH), causal(device)
    assert_close([fused(x, mask)], [model(x, mask)], 1e-3)

    assert holds_scores(model, x, mask) and not holds_scores(fused, x, mask)
    assert [record.detail for record in compiled(fused)] == ["flex_attention"] * 2
    assert {skip.kind for skip in mfuse.explain(fused).skipped} == {"attention"}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.inductor])])
def test_the_backward_pass_takes_the_forward_passs_results(device, checkpointed, traces, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # Inductor has no backward pass for the CPU
    model, fused = pair(FlexBlock, device)
    if checkpointed:
        fused.run_block = lambda block, *inputs: checkpoint(block, *inputs, use_reentrant=False)

    for length in (LENGTH, 2 * LENGTH, 3 * LENGTH)[: 1 if checkpointed else 3]:
        x, mask = tokens(device, length), causal(device, length)
        # A key's bias has no gradient but for rounding, and shares its parameter with the query's.
        assert_close(step(fused, x, mask), step(model, x, mask), 2e-3)

    attention = [[op for op in trace if "flex" in op] for trace in traces]
    assert attention[:2] == [["flex_attention"], ["flex_attention_backward"]]
    assert mfuse.explain(fused).coverage.replayed == (2 if device == "cuda" else 0)
    assert {skip.kind for skip in mfuse.explain(fused).skipped} == {"attention"}


def test_a_call_without_a_block_mask_is_compiled_too(device):
    model, fused = (each.requires_grad_(False) for each in pair(FlexBlock, device))

    assert_close([fused(tokens(device, LENGTH), None)], [model(tokens(device, LENGTH), None)], 1e-3)

    assert "flex_attention" in [record.detail for record in compiled(fused)]
    assert mfuse.explain(fused).graph_breaks == ()


def test_a_block_that_builds_its_mask_keeps_the_kernel(device):
    class Building(FlexBlock):
        def forward(self, x):
            return super().forward(x, causal(x.device))

    model, fused = (each.requires_grad_(False) for each in pair(Building, device))

    assert_close([fused(tokens(device, LENGTH))], [model(tokens(device, LENGTH))], 1e-3)

    assert "flex_attention" in [record.detail for record in compiled(fused)]
    assert mfuse.explain(fused).graph_breaks == ()


@pytest.mark.inductor
@pytest.mark.filterwarnings("ignore:mfuse")
@pytest.mark.parametrize("name", ["mfuse._torch.inductor.Tracer.trace", "mfuse.fusion.rewrite.normalize"])
def test_it_keeps_its_kernel_where_mfuse_fails(name, device, monkeypatch):
    class Dense(FlexBlock):  # for the CPU, torch.compile itself takes no other in torch 2.11
        def heads(self, x):
            return super().heads(x).contiguous()

    monkeypatch.setattr(name, None)
    model, fused = (each.requires_grad_(False) for each in pair(Dense, device))
    x, mask = tokens(device, LENGTH), causal(device)

    assert_close([fused(x, mask)], [model(x, mask)], 1e-3)

    assert not holds_scores(fused, x, mask)
