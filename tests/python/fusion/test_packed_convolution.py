"""A library's causal convolution runs on our kernel, and keeps packed documents apart exactly where it did."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from test_delta_rule_in_transformers import make
from torch import nn
from transformers.integrations import hub_kernels

import delta_libraries
import mfuse
from delta_layers import modeling
from mfuse.fusion.calls import document_ids
from zoo.agreement import assert_steps_agree, run_step
from zoo.hugging_face import loss_and_logits

WIDTH = 16
RESTARTS = "causal convolution + silu + restarts"


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return delta_libraries.install(monkeypatch, tmp_path)


class Block(nn.Module):
    def __init__(self, convolve):
        super().__init__()
        self.convolve, self.inputs, self.out = convolve, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, 4)), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, documents):
        return x + self.out(self.convolve(self.inputs(x), self.weight, self.bias, documents))


class Model(nn.Module):
    def __init__(self, convolve):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(convolve) for _ in range(2))

    def forward(self, x, documents):
        for block in self.blocks:
            x = block(x, documents)
        return x


def step(model, batch):
    out = model(*batch)
    return {"out": out, "loss": out.square().mean()}


def assert_alike(fused, eager, documents):
    x = torch.randn(len(documents) if documents.dim() == 2 else 1, 9, WIDTH, device=documents.device)
    assert_steps_agree(run_step(step, fused, (x, documents)), run_step(step, eager, (x, documents)))


def pair(convolve, device="cpu"):
    eager = Model(convolve).to(device)
    return mfuse.fuse(copy.deepcopy(eager)), eager


def by_ids(libraries):
    function = libraries.cuda.causal_conv1d_fn
    return lambda x, weight, bias, ids: function(x.mT, weight, bias, ids, activation="silu").mT


def convolutions(model, table):
    return [each for each in getattr(mfuse.explain(model), table) if each.kind == "convolution"]


def assert_replayed_on_our_kernel(model, detail):
    assert [(each.detail, each.backend) for each in convolutions(model, "fused")] == [(detail, "cuda")] * 2
    assert mfuse.explain(model).coverage.replayed == 2 and not convolutions(model, "skipped"), mfuse.explain(model)


def test_ids_are_read_once_in_a_pass_though_a_loader_refills_them(libraries, kernel_device, monkeypatch):
    fused, eager = pair(by_ids(libraries), kernel_device)
    ids = torch.tensor([[0, 0, 1, 2, 2, 2, 2, 2, 0], [0] * 9], dtype=torch.int32, device=kernel_device)
    assert_alike(fused, eager, ids)
    monkeypatch.setattr(
        document_ids, "_positions_or_obstacle", reads := mock.Mock(wraps=document_ids._positions_or_obstacle)
    )

    ids.data[1, 5:] = 7
    assert_alike(fused, eager, ids)

    assert reads.call_count == 1
    assert_replayed_on_our_kernel(fused, RESTARTS)

    for irregular in ([0, 0, 0, 1, 1, 1, 1, -1, -1], [0, 0, 0, 1, 1, 0, 0, 0, 0]):
        ids.data[0] = torch.tensor(irregular)
        assert_alike(fused, eager, ids)
    assert ["is negative, or comes back" in each.reason for each in convolutions(fused, "skipped")] == [True] * 2


def test_flas_boundaries(libraries, kernel_device):
    function = libraries.causal_conv1d
    fused, eager = pair(lambda *given: function(*given[:3], activation="swish", cu_seqlens=given[3])[0], kernel_device)

    for edges in ([0, 2, 3, 9], [0, 4, 4, 7]):
        assert_alike(fused, eager, torch.tensor(edges, device=kernel_device))
    assert_replayed_on_our_kernel(fused, RESTARTS)


@pytest.mark.parametrize("reason", ["our op has no residual", "a seq_idx of its own", "modified in place"])
def test_a_near_miss_keeps_its_kernel(libraries, reason):
    fla, cuda = libraries.causal_conv1d, by_ids(libraries)

    def convolve(x, weight, bias, ids):
        if "residual" in reason:
            return fla(x, weight, bias, x)[0]
        out = cuda(x, weight, bias, ids // 2 if "seq_idx" in reason else ids)
        if "in place" in reason:
            out[:, ::2].neg_()
        return out

    fused, eager = pair(convolve)

    assert_alike(fused, eager, torch.arange(9, dtype=torch.int32)[None])
    assert [reason in each.reason for each in convolutions(fused, "skipped")] == [True] * 2, mfuse.explain(fused)
    assert not convolutions(fused, "fused")


def test_a_first_call_asks_the_library(libraries, monkeypatch):
    convolve = libraries.cuda.convolve
    monkeypatch.setattr(libraries.cuda, "convolve", lambda x, w, b, _, activation: convolve(x, w, b, None, activation))

    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert_alike(*pair(by_ids(libraries)), torch.arange(9, dtype=torch.int32)[None] // 4)


def no_fallback(*args, **kwargs):
    raise AssertionError("transformers has passed the library over")


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.filterwarnings("error:.*packs several documents")
def test_transformers_with_both_libraries(libraries, has_ids, emulator, monkeypatch):
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    for name, package in (("causal_conv1d_fn", "causal_conv1d"), ("torch_chunk_gated_delta_rule", "fla")):
        choosing = hub_kernels.use_kernel_func_from_hub_with_fallback(name.removeprefix("torch_"), package)
        monkeypatch.setattr(modeling("qwen3_5"), name, choosing(no_fallback))
    eager, ids = make(), torch.tensor([[0] * 7 + [1] * 2 + [2] * 5], dtype=torch.int32)
    packing = {"cu_seq_lens_q": torch.tensor([0, 7, 9, 14], dtype=torch.int32)} | ({"seq_idx": ids} if has_ids else {})
    packing["cu_seqlens_cpu"] = torch.empty(4, device="meta")  # another device than the model's
    fused, tokens = mfuse.fuse(copy.deepcopy(eager)), torch.arange(1, 15)[None]

    def packed(model, tokens):
        return loss_and_logits(model(input_ids=tokens, labels=tokens, **packing))

    with contextlib.nullcontext() if has_ids else pytest.warns(UserWarning, match="but its convolution is not"):
        found = run_step(packed, fused, tokens)

    assert_steps_agree(found, run_step(packed, eager, tokens))
    assert_replayed_on_our_kernel(fused, "causal convolution + silu + L2 norm" + " + restarts" * has_ids)
    alone = eager(tokens[:, 9:]).logits
    assert torch.allclose(found.outputs["logits"][:, 9:], alone, atol=1e-5) == has_ids
