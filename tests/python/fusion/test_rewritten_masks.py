"""A mask may change in ways that PyTorch does not count, and a finite one may be outweighed. Results stay right."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from attention_models import LAYERS, LENGTH, Block, Model, assert_within_rule, own_step, pair

import mfuse
from mfuse._torch.optim import is_step_observed
from mfuse.fusion.calls import mask_shapes
from mfuse.ops.attention import window_blocks
from zoo.agreement import run_step

pytestmark = pytest.mark.filterwarnings("ignore:an attention mask was rewritten")
query_at, key_at = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL = key_at <= query_at
PACKED = CAUSAL & ((query_at >= 5) == (key_at >= 5))
OPEN = CAUSAL | ~CAUSAL
WITH_A_GAP = CAUSAL & ((key_at != 3) | (query_at == 3))
WITH_AN_EMPTY_ROW = CAUSAL & (query_at != 2)


def filled(q, k, v, visible):
    return (q @ k.mT / 8).masked_fill(~visible, -1e4).softmax(-1) @ v


def added(q, k, v, visible):
    return (q @ k.mT / 8 + torch.where(visible, 0, -math.inf)).softmax(-1) @ v


def sdpa(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible)


def step_of_an_optimizer():
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


@pytest.mark.parametrize(
    ("attend", "reentrant"),
    [(filled, None), (added, False), (sdpa, None), (sdpa, True)],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_writes_through_a_raw_pointer(attend, reentrant, kernel_device, our_attention):
    (fused, eager), visible = pair(attend, kernel_device), CAUSAL.to(kernel_device).clone()
    fused.reentrant, alias = reentrant, torch.from_dlpack(visible)

    for contents in [CAUSAL, PACKED, OPEN, WITH_A_GAP, *[WITH_AN_EMPTY_ROW] * (attend is filled), CAUSAL]:
        alias.copy_(contents)
        assert assert_within_rule(fused, eager, visible) >= LAYERS


@pytest.mark.parametrize("attend", [filled, sdpa], ids=lambda attend: attend.__name__)
def test_a_window_that_sdpa_takes_by_blocks(attend, kernel_device, monkeypatch):
    calls, original = [], window_blocks.attend
    monkeypatch.setenv("MFUSE_ATTENTION", "sdpa")
    monkeypatch.setattr(window_blocks, "_TILE", 3)
    monkeypatch.setattr(window_blocks, "applies", lambda *given: given[-1] > 0)
    monkeypatch.setattr(window_blocks, "attend", lambda *given: calls.append(given[-1]) or original(*given))
    window = CAUSAL & (query_at - key_at < 3)
    (fused, eager), visible = pair(attend, kernel_device), window.to(kernel_device).clone()

    for contents in (window, window, window, PACKED, window):
        visible.data.copy_(contents)
        assert_within_rule(fused, eager, visible)

    assert set(calls) == {3}


def test_less_is_assumed_after_each_repair(kernel_device, our_attention, monkeypatch):
    (fused, eager), visible = pair(filled, kernel_device), CAUSAL.to(kernel_device).clone()
    assert_within_rule(fused, eager, visible)
    monkeypatch.setattr(mask_shapes, "read", lambda *_, **__: pytest.fail("it waited for the GPU"))

    def launches_after(contents):
        visible.data.copy_(contents)
        for _ in range(4):
            launches = assert_within_rule(fused, eager, visible)
            step_of_an_optimizer()
        return launches

    with pytest.warns(UserWarning, match="an attention mask was rewritten"):
        assert launches_after(PACKED) == LAYERS
    assert launches_after(OPEN) == LAYERS
    assert not mfuse.explain(fused).skipped
    assert launches_after(WITH_A_GAP) == 0
    assert ["keeps being rewritten" in each.reason for each in mfuse.explain(fused).skipped] == [True] * LAYERS


def test_a_repair_does_not_make_a_grad_scaler_wait(kernel_device, our_attention):
    (fused, eager), visible = pair(filled, kernel_device), CAUSAL.to(kernel_device).clone()
    assert_within_rule(fused, eager, visible)
    visible.data.copy_(PACKED)
    with pytest.warns(UserWarning, match="an attention mask was rewritten"):
        for _ in range(2):
            assert_within_rule(fused, eager, visible)

    assert not is_step_observed(mfuse.AdamW(fused.parameters()), mfuse.AdamW.step)


class HoldsItsMask(Block):
    def __init__(self):
        super().__init__(filled)
        self.register_buffer("visible", CAUSAL.clone())

    def forward(self, x, _visible):
        return super().forward(x, self.visible)


def test_buffers_that_each_step_writes_again_soon_cost_no_wait(kernel_device, our_attention, monkeypatch):
    eager = Model(filled, kernel_device)
    eager.blocks = torch.nn.ModuleList(HoldsItsMask() for _ in range(LAYERS)).to(kernel_device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    def step_after_writing(contents):
        for buffer in (*fused.buffers(), *eager.buffers()):
            buffer.copy_(contents)
        assert assert_within_rule(fused, eager, None) >= LAYERS

    for _ in range(3):
        step_after_writing(CAUSAL)
    monkeypatch.setattr(mask_shapes, "read", lambda *_, **__: pytest.fail("it waited for the GPU"))

    step_after_writing(CAUSAL)
    step_after_writing(PACKED)


def outweighing(q, k, v, visible):
    return ((30 * q) @ (30 * k).mT + ~visible * -10000.0).softmax(-1) @ v


@pytest.mark.parametrize("has_kernels", [False, True], ids=["references", "kernels"])
def test_scores_that_outweigh_their_mask(has_kernels, device, request):
    if has_kernels and device == "cpu":
        request.getfixturevalue("emulator")
    fused, eager = pair(outweighing, device)

    found, expected = (model(CAUSAL.to(device)) for model in (fused, eager))

    assert (found - expected).norm() < 0.01 * expected.norm()
    with torch.no_grad():
        hard = Model(lambda q, k, v, visible: added(240 * q, 30 * k, v, visible), device)(CAUSAL.to(device))
    assert (hard - expected).norm() > 0.05 * expected.norm()


@pytest.mark.parametrize(
    "attend", [sdpa, lambda q, k, v, bias: (q @ k.mT / 8 + bias).softmax(-1) @ v], ids=["sdpa", "add"]
)
def test_a_mask_may_be_overwritten_before_the_backward_pass(attend, kernel_device, our_attention):
    def step(model, given):
        mask = given.clone()
        result = own_step(model, mask)
        mask.zero_()
        return result

    mask = PACKED if attend is sdpa else torch.where(PACKED, 0, -math.inf)

    assert assert_within_rule(*pair(attend, kernel_device), mask.to(kernel_device), step) >= LAYERS


def test_a_second_derivative_of_a_replayed_block_with_a_mask(kernel_device, our_attention):
    def penalty(model, visible):
        (slope,) = torch.autograd.grad(own_step(model, visible)["loss"], model.x, create_graph=True)
        return {"loss": slope.square().sum() * 1e3}

    (fused, eager), visible = pair(filled, kernel_device), PACKED.to(kernel_device)
    run_step(own_step, fused, visible, autocast=True)

    assert_within_rule(fused, eager, visible, penalty)
    assert mfuse.explain(fused).coverage.replayed == LAYERS


@pytest.mark.gpu
def test_a_mask_that_a_cuda_graph_writes(our_attention):
    (fused, eager), visible, source, graph = pair(filled, "cuda"), CAUSAL.cuda(), PACKED.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        visible.copy_(source)
    assert_within_rule(fused, eager, visible)

    graph.replay()

    assert assert_within_rule(fused, eager, visible) == LAYERS
