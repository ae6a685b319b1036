"""A call of FlexAttention runs in our kernel where that computes the same, and otherwise keeps its own."""

import copy
import functools

import pytest
import torch
import transformers
from attention_callers import (
    BATCH,
    LENGTH,
    assert_accurate,
    assert_kept,
    assert_taken_over,
    attention_records,
    fused_stack,
    step,
    under_mask,
)
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion.calls import block_mask_readings
from mfuse.fusion.calls.block_masks import BlockMaskReader
from zoo.bf16_rule import bf16_rule_violations

pytestmark = pytest.mark.usefixtures("our_attention")
compiled_flex = torch.compile(flex.flex_attention)


@pytest.fixture(autouse=True)
def _gradients_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.fixture
def waits(monkeypatch):
    """Lists the times that the host waits for a mask."""
    found = []
    for owner, name in ((BlockMaskReader, "read"), (block_mask_readings._Readings, "_compare_earlier")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original, name=name: found.append(name) or f(*args))
    return found


def calling(function=flex.flex_attention, **options):
    def attend(_block, q, k, v, mask=None):
        heads = (each.transpose(1, 2) for each in (q, k, v))
        return function(*heads, block_mask=mask, enable_gqa=True, **options).transpose(1, 2)

    return attend


def block_mask(mask_mod, device, length=LENGTH):
    return flex.create_block_mask(mask_mod, BATCH, None, length, length, device=device)


def dense(mask, **options):
    visible = flex.create_mask(mask.mask_mod, BATCH, 1, *mask.seq_lengths, device=mask.kv_indices.device)
    return lambda _block, q, k, v: under_mask(q, k, v, visible, **options)


def causal(_b, _h, q, k):
    return q >= k


def packed(device, length=LENGTH):
    """The last of its documents is padding, whose queries see no key."""
    ids = torch.arange(length, device=device) // torch.tensor([[9], [17]], device=device)
    ids[:, -3:] = -1
    return ids, block_mask(lambda b, h, q, k: (q >= k) & (ids[b, q] == ids[b, k]) & (ids[b, k] >= 0), device, length)


def test_a_compiled_call_with_a_window_a_scale_and_a_soft_cap(kernel_device):
    attend = calling(compiled_flex, scale=0.1, score_mod=lambda score, *_: 1.5 * torch.tanh(score * 2 / 1.5))
    fused, mask = fused_stack(attend, kernel_device), block_mask(lambda b, h, q, k: (q - k).abs() < 7, kernel_device)

    assert_accurate(fused, [mask], dense(mask, scale=0.2, cap=1.5))
    assert_taken_over(fused, "flex_attention")


def test_a_call_without_a_mask(kernel_device):
    fused = fused_stack(calling(), kernel_device)
    assert_accurate(fused, [], lambda _, q, k, v: under_mask(q, k, v, torch.tensor(True, device=q.device)))
    assert_taken_over(fused, "flex_attention")


def test_each_step_follows_writes_that_pytorch_does_not_count_and_waits_once(kernel_device, waits):
    fused, (ids, mask) = fused_stack(calling(), kernel_device), packed(kernel_device)
    assert_accurate(fused, [mask], dense(mask))

    waits.clear()
    step(fused, mask)
    step(fused, packed(kernel_device)[1])
    assert waits == ["_compare_earlier", "read"]

    step(fused, mask)
    ids.data[:, 5:] += 7
    assert_accurate(fused, [mask], dense(mask))
    assert_taken_over(fused, "flex_attention")

    ids.data[:, 12:14] = 0  # a document in two pieces
    assert_accurate(fused, [mask], dense(mask))
    assert all("not one interval" in each for each in attention_records(fused)[1]) and attention_records(fused)[1]


def test_such_a_write_is_followed_though_no_layer_runs_twice(kernel_device):
    fused, (ids, mask) = fused_stack(calling(), kernel_device), packed(kernel_device)

    def with_one_layer(index):
        fused.run_block = lambda block, x, mask: block(x, mask) if block is fused.blocks[index] else x
        return step(fused, mask)["out"]

    with_one_layer(0)
    ids.data[:, 5:] += 7

    assert torch.equal(with_one_layer(1), with_one_layer(1))


def test_masks_of_each_layer_share_one_wait_and_one_that_is_made_again_is_only_compared(kernel_device, waits):
    fused = fused_stack(calling(), kernel_device)
    masks = {block: block_mask(causal, kernel_device) for block in fused.blocks}
    fused.run_block = lambda block, x: block(x, masks[block])
    step(fused)

    waits.clear()
    step(fused)
    assert waits == ["_compare_earlier"]

    masks = dict.fromkeys(fused.blocks, block_mask(causal, kernel_device))
    step(fused)
    assert waits == ["_compare_earlier"]

    masks = dict.fromkeys(fused.blocks, mask := block_mask(causal, kernel_device))
    mask.kv_num_blocks[1] = 0
    assert not step(fused)["out"][1].any() and "read" in waits


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_it_without_a_wait_at_any_length(reentrant, kernel_device, waits):
    fused = fused_stack(calling(), kernel_device)
    fused.run_block = functools.partial(checkpoint, use_reentrant=reentrant)
    for length in (LENGTH, LENGTH + 8)[: 1 if reentrant else 2]:
        _, mask = packed(kernel_device, length)
        assert_accurate(fused, [mask], dense(mask), length)

    waits.clear()
    step(fused, packed(kernel_device, length)[1], length=length)
    assert waits == ["read"]
    assert_taken_over(fused, "flex_attention")


def test_a_mask_for_each_row_is_taken_over_at_any_batch_size(kernel_device):
    fused = fused_stack(calling(), kernel_device)
    for batch in (BATCH + 1, BATCH):
        prefix = 7 * torch.arange(batch, device=kernel_device)
        mask_mod = flex.or_masks(causal, lambda b, h, q, k, prefix=prefix: k < prefix[b])
        mask = flex.create_block_mask(mask_mod, batch, None, LENGTH, LENGTH, device=kernel_device)
        fused(torch.ones(batch, LENGTH, 32, dtype=torch.bfloat16, device=kernel_device, requires_grad=True), mask)

    assert_accurate(fused, [mask], dense(mask))
    assert_taken_over(fused, "flex_attention")


def test_a_capture_and_its_warm_up_keep_flex_attention(kernel_device, monkeypatch, waits):
    fused, (_, mask) = fused_stack(calling(), kernel_device), packed(kernel_device)
    step(fused, mask)
    assert_taken_over(fused, "flex_attention")
    monkeypatch.setattr(block_mask_readings, "_is_on_a_side_stream", lambda grid: True)
    monkeypatch.setattr(BlockMaskReader, "read_without_waiting", None)
    waits.clear()

    for is_capturing in (False, True):
        monkeypatch.setattr(block_mask_readings, "_is_capturing", lambda grid, answer=is_capturing: answer)
        assert_accurate(fused, [mask], dense(mask))

    assert not waits and ["side stream" in each for each in attention_records(fused)[1]] == [True, True]


@pytest.mark.gpu
@pytest.mark.inductor
def test_a_replay_of_a_cuda_graph_may_bring_any_mask():
    fused, (ids, mask) = fused_stack(calling(), "cuda"), packed("cuda")
    x, graph = torch.randn(BATCH, LENGTH, 32, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        fused(x, mask)
        before = fused(x, mask)
        with torch.cuda.graph(graph, stream=stream):
            out = fused(x, mask)
        ids[:, 20:22] = 0  # a document in two pieces
        graph.replay()
        torch.testing.assert_close(out, fused(x, mask))
        assert not torch.equal(out, before)


@pytest.mark.gpu
def test_without_such_a_warm_up_each_replay_reads_the_mask(monkeypatch):
    monkeypatch.setattr(block_mask_readings, "_is_on_a_side_stream", lambda grid: False)
    fused, (ids, mask) = fused_stack(calling(), "cuda"), packed("cuda")
    x, graph = torch.randn(BATCH, LENGTH, 32, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            fused(x, mask)
            before = fused(x, mask)
        with torch.cuda.graph(graph, stream=stream):
            out = fused(x, mask)
        ids[:, 5:] += 7
        graph.replay()
        torch.testing.assert_close(out, fused(x, mask))
    assert not torch.equal(out, before)


def by_sigmoid(log_sums, sinks):
    return torch.sigmoid(log_sums - sinks.view(-1, 1)).unsqueeze(-1)


def by_logaddexp(log_sums, sinks):
    return (log_sums - torch.logaddexp(sinks[None, :, None], log_sums)).exp()[..., None]


def by_logsumexp(log_sums, sinks):
    """As gpt-oss in Transformers."""
    log_sums = log_sums.to(sinks.dtype).unsqueeze(-1)
    both = torch.cat([log_sums, sinks.view(1, -1, 1, 1).expand(log_sums.shape)], dim=-1)
    return torch.exp(log_sums - torch.logsumexp(both, dim=-1, keepdim=True))


def with_sinks(share):
    def attend(block, *given):
        def function(q, k, v, **options):
            out, extra = flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(lse=True), **options)
            return (out * share(extra.lse, block.sinks + 4)).to(q.dtype)

        return calling(function)(block, *given)

    return attend


@pytest.mark.parametrize("share", [by_sigmoid, by_logaddexp, by_logsumexp])
def test_sinks_that_are_applied_afterwards(share, kernel_device):
    ids = torch.arange(LENGTH, device=kernel_device) // 15
    mask = block_mask(lambda b, h, q, k: (q >= k) & (ids[q] == ids[k]), kernel_device)
    fused = fused_stack(with_sinks(share), kernel_device)

    def reference(block, *operands):
        return dense(mask, sinks=block.sinks + 4)(block, *operands)

    assert_accurate(fused, [mask], reference)
    assert_taken_over(fused, "flex_attention")

    if share is by_sigmoid:
        ids[20] = 0  # FlexAttention takes a document in two pieces, and its result needs the sinks too
        assert_accurate(fused, [mask], reference)
        assert len(attention_records(fused)[1]) == 2


NEAR_MISSES = {
    "a bias": (calling(score_mod=lambda score, b, h, q, k: score + (k - q) / 8), {}, "score_mod does more"),
    "a sink for each row of the batch": (
        with_sinks(lambda log_sums, sinks: torch.sigmoid(log_sums - sinks.view(-1, 1, 1))[..., None]),
        {},
        "a sink for each head",
    ),
    "fp32": (calling(), {"dtype": torch.float32}, "bf16"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_it_keeps_its_kernel_for(name, kernel_device):
    attend, options, phrase = NEAR_MISSES[name]
    fused = fused_stack(attend, kernel_device, **options).requires_grad_(False)
    fused(torch.randn(BATCH, LENGTH, 32).to(next(fused.parameters())), block_mask(causal, kernel_device))
    assert_kept(fused, phrase)


def test_as_transformers_calls_it(kernel_device, monkeypatch):
    """Gemma 2 has a soft cap, and a window in every other layer. Six heads make Transformers repeat the keys."""
    uncompiled = lambda *args, _compile, **options: flex.create_block_mask(*args, **options)  # noqa: E731
    monkeypatch.setattr(transformers.masking_utils, "create_block_mask", uncompiled)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.Gemma2Config(
        **sizes, vocab_size=64, num_hidden_layers=2, head_dim=64, sliding_window=8, attn_logit_softcapping=0.5
    )
    config.use_cache, config.initializer_range = False, 0.2
    torch.manual_seed(0)
    model = transformers.Gemma2Model(config).to(kernel_device, torch.bfloat16)
    tokens, real = torch.randint(1, 64, (2, 24), device=kernel_device), torch.ones(2, 24, device=kernel_device).long()
    real[0, :5] = real[1, -4:] = 0
    out_grad = torch.randn(2, 24, 48, device=kernel_device).bfloat16() * real[..., None]

    def gradients(model, implementation):
        model.config._attn_implementation = implementation
        out = model(tokens, attention_mask=real).last_hidden_state
        out.backward(out_grad.to(out))
        return {name: each.grad.float() for name, each in model.named_parameters()}

    expected = [gradients(copy.deepcopy(model).to(dtype), "eager") for dtype in (torch.bfloat16, torch.float32)]
    assert bf16_rule_violations(gradients(mfuse.fuse(model), "flex_attention"), *expected) == {}
    assert_taken_over(model, "flex_attention")
