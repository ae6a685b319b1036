"""Masks that give each query one interval of keys reach our attention kernel, and stay right as they change."""

import collections
import copy
import functools
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from attention_models import (
    LAYERS,
    LENGTH,
    ROWS,
    Block,
    Model,
    assert_explained_as_ours,
    assert_within_rule,
    own_step,
    pair,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mfuse
from mfuse.fusion.calls import mask_shapes
from mfuse.fusion.calls.mask_shapes import Mask, MaskKind
from mfuse.fusion.patterns import masks
from mfuse.fusion.replay import program
from mfuse.ops import projection
from mfuse.ops.attention import sm90
from zoo import SPECIMENS, make_batch
from zoo.agreement import run_step
from zoo.bf16_rule import bf16_rule_violations
from zoo.hugging_face import loss_and_logits, padded_step

query_at, key_at = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL = key_at <= query_at


def right_padded(*lengths):
    return (key_at < torch.tensor(lengths)[:, None, None])[:, None].expand(-1, 1, LENGTH, -1)


def packed(*borders):
    ids = (key_at >= torch.tensor(borders)[:, None]).long()
    return (ids[:, None, :, None] == ids[:, None, None]) & CAUSAL


LEFT_PADDED = right_padded(12, 7).flip(-1) & CAUSAL
WITH_A_GAP = CAUSAL & ((key_at != 3) | (query_at == 3))
READINGS = {
    "open": (key_at >= 0, (MaskKind.PLAIN, False, 0)),
    "causal": (CAUSAL, (MaskKind.PLAIN, True, 0)),
    "causal window": (CAUSAL & (query_at - key_at < 5), (MaskKind.WINDOW, True, 5)),
    "two-sided window": ((query_at - key_at).abs() < 3, (MaskKind.WINDOW, False, 3)),
    "lopsided window": ((query_at - key_at < 5) & (key_at - query_at < 2), (MaskKind.SPANS, False, 0)),
    "a prefix": (CAUSAL | (key_at < 4), (MaskKind.SPANS, False, 0)),
    "right padding": (right_padded(12, 7), (MaskKind.SPANS, False, 0)),
    "causal right padding": (right_padded(12, 7) & CAUSAL, (MaskKind.SPANS, True, 0)),
    "packed": (packed(5, 8), (MaskKind.SPANS, True, 0)),
    "equal heads": (packed(5, 8).repeat(1, 2, 1, 1), (MaskKind.SPANS, True, 0)),
    "heads that differ": (packed(5, 8).transpose(0, 1), (MaskKind.BOOLEAN, False, 0)),
    "a gap": (WITH_A_GAP, (MaskKind.BOOLEAN, False, 0)),
    "left padding": (LEFT_PADDED, (MaskKind.EMPTY_ROW, False, 0)),
}


def read(mask, empty_row_is_zero=False):
    return mask_shapes.read(mask, LENGTH, LENGTH, learned=False, empty_row_is_zero=empty_row_is_zero)


@pytest.mark.parametrize("name", READINGS)
@pytest.mark.parametrize("additive", [False, True], ids=["fill", "add"])
def test_what_a_mask_is_read_as(name, additive, device):
    visible, expected = READINGS[name]
    visible = visible.to(device)

    mask = Mask(None, 0.0, torch.where(visible, 0, -1e9)) if additive else Mask(~visible, -1e9, None)

    info = read(mask)

    assert info[:3] == expected
    if info.is_intervals:
        spans = mask_shapes.spans_of(mask, LENGTH, LENGTH)
        key_ranges = sm90.KeyRanges(info.causal, info.window, spans if info.kind is MaskKind.SPANS else None)
        assert (key_ranges.visible(LENGTH, LENGTH, device) == visible).all()


@pytest.mark.parametrize(("fill", "kind"), [(-math.inf, MaskKind.SPANS), (-1e30, MaskKind.EMPTY_ROW)])
def test_sdpa_gives_zeros_only_to_a_row_that_is_hidden_by_infinity(fill, kind):
    for mask in (Mask(~LEFT_PADDED, fill, None), Mask(None, 0.0, torch.where(LEFT_PADDED, 0, fill))):
        assert read(mask, empty_row_is_zero=True).kind is kind


def written_out(q, k, v, visible):
    return (q @ k.mT / 8).masked_fill(~visible, torch.finfo(torch.bfloat16).min).softmax(-1) @ v


def capped(q, k, v, visible):
    return (torch.tanh(q @ k.mT / 8 / 0.5) * 0.5 + torch.where(visible, 0, -1e9).to(q.dtype)).softmax(-1) @ v


def negatively_capped(q, k, v, visible):
    return (torch.tanh(q @ k.mT / 4) * -3).masked_fill(~visible, -math.inf).softmax(-1) @ v


def capped_after_its_mask(q, k, v, visible):
    return (torch.tanh((q @ k.mT / 8).masked_fill(~visible, -1e9)) * 2).softmax(-1) @ v


def sdpa(q, k, v, visible):
    return F.scaled_dot_product_attention(q, k, v, visible)


@pytest.fixture
def launched(kernel_device, our_attention, monkeypatch):
    """(causal, window, has spans, cap) of each forward launch that ran op by op or was recorded."""
    calls, fields = set(), sm90._shared_fields

    def spy(query, key, spans, seed, how, **options):
        calls.add((how.causal, how.window, spans is not None, how.cap))
        return fields(query, key, spans, seed, how, **options)

    monkeypatch.setattr(sm90, "_shared_fields", spy)
    return calls


@pytest.mark.parametrize(("attend", "cap"), [(written_out, 0), (sdpa, 0), (capped, 0.5)])
def test_one_model_follows_masks_of_every_shape(attend, cap, kernel_device, launched):
    fused, eager = pair(attend, kernel_device)
    masks = [
        CAUSAL,
        packed(5, 8),
        CAUSAL & (query_at - key_at < 5),
        right_padded(12, 7),
        CAUSAL & (query_at - key_at < 2),
        packed(9, 2),
    ]

    for visible in masks:
        assert assert_within_rule(fused, eager, visible.expand(ROWS, 1, -1, -1).to(kernel_device).clone()) >= LAYERS
    assert not mfuse.explain(fused).skipped
    assert_explained_as_ours(fused)
    shapes = [(True, 0, False), (True, 0, True), (True, 5, False), (False, 0, True), (True, 2, False)]
    assert launched == {(*shape, cap) for shape in shapes}


@pytest.mark.parametrize(
    ("attend", "visible", "is_ours", "skip"),
    [
        (sdpa, LEFT_PADDED, True, None),
        (written_out, LEFT_PADDED, False, "hides every key"),
        (sdpa, WITH_A_GAP, False, None),
        (capped, WITH_A_GAP, False, "soft-capped"),
        (negatively_capped, CAUSAL, True, None),
        (capped_after_its_mask, CAUSAL, False, "tanh"),
    ],
    ids=["sdpa-left", "written-left", "sdpa-gap", "capped-gap", "negative-cap", "cap-after-mask"],
)
def test_near_misses(attend, visible, is_ours, skip, kernel_device, launched):
    fused, eager = pair(attend, kernel_device)

    assert_within_rule(fused, eager, visible.to(kernel_device))

    assert bool(launched) == is_ours
    assert [skip in record.reason for record in mfuse.explain(fused).skipped] == [True] * (LAYERS if skip else 0)


@pytest.fixture
def looks(monkeypatch):
    """How often a mask was read, which waits for the GPU, and how often its spans were made apart from that."""
    counts = collections.Counter()

    def count(name):
        function = getattr(mask_shapes, name)
        monkeypatch.setattr(mask_shapes, name, lambda *a, **k: counts.update([name]) or function(*a, **k))

    count("read")
    count("spans_of")
    return counts


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_a_tape_gets_each_masks_spans_after_one_look(reentrant, kernel_device, launched, looks, monkeypatch):
    monkeypatch.setattr("mfuse.fusion.rewrite.packed_graph_of", lambda *_: None)  # test_padded_rows.py has those
    fused, eager = pair(sdpa, kernel_device)
    fused.reentrant, visible = reentrant, packed(5, 8).to(kernel_device)
    assert_within_rule(fused, eager, visible)
    replays, backward = [], program._Replay.backward
    monkeypatch.setattr(program._Replay, "backward", lambda *a: replays.append(1) or backward(*a))
    looks.clear()
    launched.clear()

    assert_within_rule(fused, eager, visible)
    assert not looks
    visible.copy_(packed(2, 10))
    assert_within_rule(fused, eager, visible)
    assert assert_within_rule(fused, eager, packed(7, 1).to(kernel_device)) == LAYERS

    assert looks == {"read": 4 if reentrant else 2}  # its two passes are two graphs
    assert len(replays) == 3 * LAYERS
    assert not launched


def test_a_selective_checkpoint_keeps_nothing_of_a_look_at_the_mask(kernel_device, our_attention):
    def scaled_by_its_largest(q, k, v, visible):
        mixed = sdpa(q, k, v, visible)
        return mixed / mixed.detach().abs().max()

    def step(model, visible):
        x, keep_max = model.x, functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.max.default])
        for block in model.blocks:
            x = checkpoint(block, x, visible, use_reentrant=False, context_fn=keep_max)
        return {"loss": x.float().square().mean()}

    fused, eager = pair(scaled_by_its_largest, kernel_device)
    run_step(step, fused, packed(3, 9).to(kernel_device), autocast=True)  # each graph is rehearsed in its first call

    assert assert_within_rule(fused, eager, packed(5, 8).to(kernel_device), step) == LAYERS


def test_readings_go_with_their_mask(kernel_device):
    def readings_after(steps):
        for _ in range(steps):
            run_step(own_step, fused, packed(5, 8).to(kernel_device), autocast=True)
        gc.collect()
        recipes = [each for each in gc.get_objects() if type(each) is masks.MaskRecipe]
        return sum(len(table) for recipe in recipes for table in recipe._known.values())

    fused = mfuse.fuse(Model(sdpa, kernel_device))

    assert readings_after(2) >= readings_after(3)


class HoldsItsMask(Block):
    def __init__(self, attend):
        super().__init__(attend)
        self.register_buffer("visible", packed(5, 8))

    def forward(self, x, _visible):
        return super().forward(x, self.visible)


@pytest.mark.gpu
@pytest.mark.parametrize("in_buffers", [False, True], ids=["argument", "buffers"])
def test_a_cuda_graph_sees_a_mask_that_is_rewritten(in_buffers, our_attention):
    eager, visible = Model(sdpa, "cuda"), packed(5, 8).cuda()
    if in_buffers:
        eager.blocks = nn.ModuleList(HoldsItsMask(sdpa) for _ in range(LAYERS)).cuda()
    fused, graph, stream = mfuse.fuse(copy.deepcopy(eager)), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = own_step(fused, visible)["loss"]
        return torch.autograd.grad(loss, list(fused.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        gradients = dict(zip(dict(eager.named_parameters()), step(), strict=True))
    for mask in (visible, *fused.buffers(), *eager.buffers()):
        mask.copy_(packed(2, 10))
    graph.replay()

    bf16, fp32 = (run_step(own_step, eager, visible, autocast).gradients for autocast in (True, False))
    assert bf16_rule_violations(gradients, bf16, fp32) == {}


def packed_step(model, batch):
    """Transformers finds the documents where the positions start again."""
    return loss_and_logits(model(input_ids=batch.tokens, position_ids=batch.positions, labels=batch.labels))


@pytest.mark.parametrize(
    ("name", "step", "expected"),
    [
        ("qwen3-sdpa", packed_step, {(True, 0, True, 0)}),
        ("llama-sdpa", padded_step, {(True, 0, True, 0)}),
        ("mistral-sdpa", None, {(True, 7, False, 0)}),
        ("gemma2-eager", None, {(True, 7, False, 2.0), (True, 0, False, 2.0)}),
    ],
    ids=["packed", "padded", "window", "soft cap"],
)
def test_hugging_face_models_need_no_dense_mask_and_no_join(name, step, expected, kernel_device, launched, monkeypatch):
    specimen, copies, join = SPECIMENS[name], [], projection._JOIN
    eager = specimen.build(kernel_device, head_dim=64)
    fused = mfuse.fuse(copy.deepcopy(eager))
    monkeypatch.setattr(
        projection, "_JOIN", lambda like, **fields: copies.append(fields["out"]) or join(like, **fields)
    )

    assert assert_within_rule(fused, eager, make_batch(kernel_device, seq=12), step or specimen.step) > 0

    assert launched == expected
    assert not any(joined is not None and len(joined) > 1 for joined in copies)  # one row is a copy of vectors
