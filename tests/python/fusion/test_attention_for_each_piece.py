"""SDPA for each piece of a row is captured as one attention with boundaries, and any other loop runs as written."""

import ast
import copy
import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from attention_callers import BATCH, LENGTH, Stack, assert_accurate, assert_kept, assert_taken_over, fused_stack, step
from torch.nn.functional import scaled_dot_product_attention as sdpa

import mfuse
from mfuse.fusion.pieces import flow
from zoo.agreement import run_step
from zoo.bf16_rule import bf16_rule_violations

pytestmark = pytest.mark.usefixtures("our_attention")
PACKED = "SDPA for each piece, packed"
TOKENS = BATCH * LENGTH
long = pytest.mark.skipif(os.environ.get("MFUSE_TEST_LONG") != "1", reason="needs MFUSE_TEST_LONG=1")


def for_each_piece(attend):
    def on_pieces(block, q, k, v, lengths):
        sizes = lengths.tolist()
        qs, ks, vs = (x.flatten(0, 1).split(sizes) for x in (q, k, v))
        outs = [attend(block, *(x.transpose(0, 1)[None] for x in each)) for each in zip(qs, ks, vs, strict=True)]
        return torch.cat(outs, dim=2)[0].transpose(0, 1).reshape(q.shape)

    return on_pieces


def causal(_, q, k, v):
    return sdpa(q, k, v, is_causal=q.shape[2] > 1, scale=0.1, enable_gqa=True)


def test_pieces_of_any_length_share_a_tape(kernel_device):
    attend = for_each_piece(causal)
    fused = fused_stack(attend, kernel_device)

    for sizes in ([1, 30, TOKENS - 31], [70, 3, TOKENS - 73]):
        lengths = torch.tensor(sizes, device=kernel_device)
        assert_accurate(fused, [lengths], lambda *given, lengths=lengths: attend(*given, lengths))
    assert_taken_over(fused, PACKED)
    if kernel_device == "cpu":
        with pytest.raises(RuntimeError, match=r"sum exactly to|must sum to"):
            step(fused, lengths + 1)


def assert_as_unfused(attend, device="cpu", layouts=([1, 20, 10, TOKENS - 31],)):
    eager = Stack(attend, key_heads=2, head=8).to(device)
    for block in eager.blocks:
        block.count, block.seen = 0, []
    fused = mfuse.fuse(copy.deepcopy(eager))
    for lengths in (torch.tensor(each, device=device) for each in layouts):
        torch.testing.assert_close(step(fused, lengths), step(eager, lengths), atol=1e-3, rtol=1e-3)
    return fused


@pytest.mark.filterwarnings("ignore:mfuse found nothing")
def test_without_our_kernel_no_tape_keeps_the_lengths(kernel_device):
    fused = assert_as_unfused(for_each_piece(causal), kernel_device, ([9, TOKENS - 9], [50, TOKENS - 50]))

    assert_kept(fused, "takes bf16")
    assert (mfuse.explain(fused).coverage.captured, mfuse.explain(fused).coverage.replayed) == (2, 0)


def counting(block, q, k, v):
    block.count += 1
    return sdpa(q, k, v, scale=None if block.count < 4 else 1.0)


def listing(block, q, k, v):
    block.seen.append(None)
    return sdpa(q, k, v, scale=None if len(block.seen) < 4 else 1.0)


NEAR_MISSES = {
    "a branch on the length": lambda _, q, k, v: sdpa(q, k, v) if q.shape[2] != 20 else sdpa(q, v, k),
    "a case for one token": lambda _, q, k, v: sdpa(q, v, k) if q.shape[2] == 1 else sdpa(q, k, v),
    "a scale by length": lambda _, q, k, v: sdpa(q, k, v, scale=1 / q.shape[2]),
    "a side effect": counting,
    "a list that grows": listing,
    "attention over the heads": lambda _, *qkv: sdpa(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2),
    "a reshape that mixes tokens": lambda _, q, k, v: sdpa(q, k, v).transpose(1, 2).reshape(q.shape),
    "centred keys": lambda _, q, k, v: sdpa(q, k, v - v.mean(2, keepdim=True)),
    "a window": lambda _, q, k, v: sdpa(q, k[:, :, :45], v[:, :, :45]),
    "a mask": lambda _, q, k, v: sdpa(q, k, v, F.logsigmoid(q @ q.mT)),
}


@pytest.mark.filterwarnings("ignore:mfuse could not capture")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[long] * (name != "a side effect")) for name in NEAR_MISSES])
def test_a_near_miss_runs_as_written(name):
    found = mfuse.explain(assert_as_unfused(for_each_piece(NEAR_MISSES[name])))

    assert found.coverage.captured == 0 and "is not one attention" in str(found.graph_breaks), found


@pytest.mark.parametrize(
    ("change", "is_taken"),
    [
        (("", ""), True),
        (("[x.split(sizes) for x in qkv]", "q.split(sizes), k.split(sizes), v.split(split_size=sizes)"), True),
        (("cat(outs)", "cat(outs) / len(outs)"), False),
        (("cat(outs)", "cat(outs) / len(pieces[0])"), False),
        (("cat(outs)", "cat(outs[::-1])"), False),
        (("cat(outs)", "stack(outs)"), False),
        (("f(q, k, v)", "f(q, k, v, max(sizes))"), False),
        (("f(q, k, v)", "(last := f(q, k, v))"), False),
        (("zip(*pieces)", "zip(*pieces) if len(q)"), False),
        (("zip(*pieces)", "reversed(list(zip(*pieces)))"), False),
        (("    return", "    outs += outs\n    return"), False),
    ],
)
def test_nothing_else_may_see_the_pieces(change, is_taken):
    text = """def attend():
    sizes = lengths.tolist()
    pieces = [x.split(sizes) for x in qkv]
    outs = [f(q, k, v) for q, k, v in zip(*pieces)]
    return torch.cat(outs)"""
    (definition,) = ast.parse(text.replace(*change)).body

    assert bool(flow.steps_after(definition, (2, len("    sizes = lengths.tolist()")))) == is_taken


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=long)])
def test_qwens_vision_blocks_are_replayed(checkpointed, kernel_device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "out_hidden_size": 16, "num_position_embeddings": 16}
    config = transformers.Qwen3_5VisionConfig(depth=2, num_heads=2, patch_size=2, temporal_patch_size=1, **sizes)
    eager = transformers.Qwen3_5VisionModel(config).to(kernel_device)
    if checkpointed:
        eager.gradient_checkpointing_enable({"use_reentrant": False})
    fused, exact = mfuse.fuse(copy.deepcopy(eager), strict=True), copy.deepcopy(eager).double()
    patches, target = (torch.randn(44, width).to(kernel_device) for width in (12, 48))

    def results(model, grids, autocast):
        def forward(model, patches):
            out = model(patches, torch.tensor(grids, device=kernel_device)).last_hidden_state
            return {"loss": (out * target).sum(), "out": out}

        found = run_step(forward, model, patches, autocast)
        return {name: each.double() for name, each in (found.gradients | {"out": found.outputs["out"]}).items()}

    for grids in ([[1, 4, 8], [1, 2, 6]], [[1, 2, 2], [1, 10, 4]]):
        found = [results(model, grids, model is not exact) for model in (fused, eager, exact)]
        assert bf16_rule_violations(*found) == {}
    assert_taken_over(fused, PACKED)
