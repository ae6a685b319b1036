"""Calls of `varlen_attn` and of flash_attn's functions run in our kernel where that computes the same."""

import copy
import itertools

import flash_attn_stand_in
import pytest
import torch
import transformers
from attention_callers import BATCH, LENGTH, assert_accurate, assert_kept, assert_taken_over, fused_stack, step
from flash_attn_stand_in import attention, visible
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

import mfuse
from mfuse.fusion import replay
from mfuse.fusion.calls.packed_attention import PackedAttention
from zoo.bf16_rule import bf16_rule_violations

pytestmark = pytest.mark.usefixtures("our_attention")
flash_attn = flash_attn_stand_in.as_library("flash_attn.flash_attn_interface")
TOKENS = BATCH * LENGTH


def ints(device, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def on_tokens(function):
    return lambda _, q, k, v, *rest: function(*(x.flatten(0, 1) for x in (q, k, v)), *rest).view(q.shape)


@pytest.mark.parametrize("window", list(itertools.product((-1, 0, 2), repeat=2)))
def test_the_keys_are_those_that_flash_attn_documents(window, device):
    """With empty sequences, sequences without keys, and tokens that belong to none."""
    call = PackedAttention(*(None if each < 0 else each for each in window), None, 0.0, False)
    cu_q, cu_k = [1, 4, 4, 9, 11, 11], [0, 7, 8, 10, 10, 10]
    for queries, keys, given in ((6, 6, []), (4, 7, []), (7, 4, []), (13, 13, [cu_q]), (13, 12, [cu_q, cu_k])):
        ranges = call._key_ranges(queries, keys, torch.device(device), [ints(device, *each) for each in given])
        boundaries = (given[0], given[-1]) if given else ([0, queries], [0, keys])
        expected = visible(*boundaries, *window, queries, keys)
        assert torch.equal(ranges.visible(queries, keys, torch.device(device))[0, 0].cpu(), expected)


def test_varlen_attn_with_documents_that_change_shares_one_tape(kernel_device, monkeypatch):
    def attend(q, k, v, cu, longest):
        return varlen.varlen_attn(q, k, v, cu, cu, longest, longest, scale=0.1, window_size=(12, 0))

    tapes, record = [], replay.record
    monkeypatch.setattr(replay, "record", lambda *args, **options: tapes.append(1) or record(*args, **options))
    fused, cu = fused_stack(on_tokens(attend), kernel_device, key_heads=2), ints(kernel_device, 0, 9, 30, TOKENS - 4)
    for longest in (50, 51, 52):
        cu.data[1] += 3
        assert_accurate(fused, [cu, longest], on_tokens(lambda *qkv: attention(*qkv, cu, cu, 0.1, 12, 0, 0.0)))

    assert_taken_over(fused, "varlen_attn")
    assert len(tapes) == 2  # for a constant `longest`, and for any


def test_the_number_of_documents_may_change_where_queries_and_keys_have_boundaries_of_their_own(kernel_device):
    attend = on_tokens(lambda *given: varlen.varlen_attn(*given, TOKENS, TOKENS, window_size=(-1, 0)))
    fused = fused_stack(attend, kernel_device, key_heads=2)
    for starts in ((9, 30), (5, 20, 41)):
        cu = ints(kernel_device, 0, *starts, TOKENS)
        assert_accurate(fused, [cu, cu.clone()], on_tokens(lambda *qkv, cu=cu: attention(*qkv, cu, cu, None, -1, 0, 0)))

    assert_taken_over(fused, "varlen_attn")


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(-1, 0), (5, 0), (3, 7), (-1, -1)])
def test_it_agrees_with_pytorchs_own_varlen_kernel(window):
    cu_q, cu_k = ints("cuda", 0, 9, 30, TOKENS), ints("cuda", 0, 20, 33, TOKENS)
    attend = on_tokens(lambda *given: varlen.varlen_attn(*given, TOKENS, TOKENS, window_size=window))
    fused = fused_stack(attend, "cuda", key_heads=2)
    got, expected = step(fused, cu_q, cu_k), step(mfuse.unfuse(copy.deepcopy(fused)), cu_q, cu_k)

    assert all((got[name] - each).norm() < 0.05 * each.norm() for name, each in expected.items())
    assert_taken_over(fused, "varlen_attn")


def test_varlen_attn_keeps_its_kernel_for_its_log_sums(kernel_device):
    def attend(q, k, v, cu):
        out, log_sums = varlen.varlen_attn(q, k, v, cu, cu, TOKENS, TOKENS, return_aux=varlen.AuxRequest(lse=True))
        return out + log_sums.mean().to(out.dtype)

    def on_the_cpu(q, *_):
        return q.clone(), q.new_zeros(q.shape[1], len(q), dtype=torch.float32), torch.zeros(2), q[:0], q[:0]

    fused = fused_stack(on_tokens(attend), kernel_device, key_heads=2).requires_grad_(False)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *args, **_: on_the_cpu(*args), "CPU")
    try:
        fused(torch.randn(BATCH, LENGTH, 32).to(next(fused.parameters())), ints(kernel_device, 0, 9, TOKENS))
    finally:
        library._destroy()
    assert_kept(fused, "log-sum-exp")


def test_flash_attn_with_fewer_queries_than_keys_a_window_and_a_soft_cap(kernel_device):
    def padded(function):
        return lambda _, q, k, v: torch.cat((q[:, :8] * 0, function(q[:, 8:], k, v)), 1)

    def attend(q, k, v):
        kv = torch.stack((k, v), 2)
        return flash_attn.flash_attn_kvpacked_func(q, kv, 0.0, 0.2, True, (5, 5), softcap=2.0, deterministic=True)

    fused = fused_stack(padded(attend), kernel_device)
    assert_accurate(fused, [], padded(lambda *qkv: attention(*qkv, None, None, 0.2, 5, 0, 2.0)))
    assert_taken_over(fused, "flash_attn_kvpacked_func")


def test_flash_attn_on_packed_documents_under_a_checkpoint(kernel_device):
    def attend(q, k, v, cu):
        return flash_attn.flash_attn_varlen_qkvpacked_func(torch.stack((q, k, v), 1), cu, TOKENS, causal=True)

    fused, cu = fused_stack(on_tokens(attend), kernel_device, key_heads=2), ints(kernel_device, 0, 9, 30, TOKENS - 4)
    fused.run_block = lambda *args: checkpoint(*args, use_reentrant=False)
    assert_accurate(fused, [cu], on_tokens(lambda *qkv: attention(*qkv, cu, cu, None, -1, 0, 0.0)))

    flash_attn.calls.clear()
    step(fused, cu)
    assert flash_attn.calls == []
    assert_taken_over(fused, "flash_attn_varlen_qkvpacked_func")


def test_flash_attns_dropout_drops_its_share(kernel_device):
    """Equal scores and values of 1 make the result the share that is kept, over 1 - p."""

    def attend(block, q, k, v):
        block.seen = flash_attn.flash_attn_func(q * 0, k, v * 0 + 1, dropout_p=0.25)
        return block.seen

    fused = fused_stack(attend, kernel_device)
    step(fused)
    shares = fused.blocks[0].seen.float() * 0.75

    assert shares.mean().item() == pytest.approx(0.75, abs=0.03)
    assert shares.std().item() == pytest.approx((0.25 * 0.75 / LENGTH) ** 0.5, rel=0.3)
    assert_taken_over(fused, "flash_attn_func", replayed=0)


def test_flash_attn_keeps_its_kernel_for_alibi(kernel_device):
    def attend(block, q, k, v):
        return flash_attn.flash_attn_func(q, k, v, causal=True, alibi_slopes=block.sinks.detach().float())

    fused = fused_stack(attend, kernel_device)
    assert_accurate(fused, [], lambda _, *qkv: attention(*qkv, None, None, None, -1, 0, 0.0))
    assert_kept(fused, "it is given alibi_slopes")
    assert mfuse.explain(fused).graph_breaks == ()


def test_a_function_of_that_name_that_computes_something_else_is_found_out(kernel_device, monkeypatch):
    original = flash_attn._run
    monkeypatch.setattr(flash_attn, "_run", lambda *given: original(*given[:6], False, *given[7:]))
    fused = fused_stack(lambda _, *qkv: flash_attn.flash_attn_func(*qkv, causal=True), kernel_device)

    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert_accurate(fused, [], lambda _, *qkv: attention(*qkv, None, None, None, -1, -1, 0.0))


@pytest.mark.parametrize("batch", ["plain", "packed", "padded"])
def test_as_transformers_calls_flash_attn(batch, kernel_device, monkeypatch):
    utils = transformers.modeling_flash_attention_utils
    functions = (
        flash_attn.flash_attn_func,
        flash_attn.flash_attn_varlen_func,
        None,
        utils._pad_input,
        utils._unpad_input,
    )
    for name in [name for name in vars(utils) if name.endswith("_fn") or name == "_loaded_implementation"]:
        monkeypatch.setattr(utils, name, None)
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: functions)
    utils.lazy_import_flash_attention("flash_attention_2")  # as loading a model does
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(**sizes, vocab_size=64, num_hidden_layers=2, head_dim=64, sliding_window=8)
    config.use_cache, config.initializer_range = False, 0.2
    torch.manual_seed(0)
    model = transformers.MistralModel(config).to(kernel_device, torch.bfloat16)
    model.config._attn_implementation = "flash_attention_2"
    tokens = torch.randint(1, 64, (1 if batch == "packed" else 2, 24), device=kernel_device)
    positions, cu = torch.arange(24, device=kernel_device)[None], ints(kernel_device, 0, 15, 24)
    lengths = {"cu_seq_lens_q": cu, "cu_seq_lens_k": cu, "max_length_q": 15, "max_length_k": 15}
    inputs = {
        "packed": {"position_ids": positions % 15, **lengths},
        "padded": {"attention_mask": positions < cu[1:, None]},
    }
    out_grad = torch.randn(*tokens.shape, 32, device=kernel_device).bfloat16()

    def gradients(model):
        out = model(tokens, **inputs.get(batch, {})).last_hidden_state
        out.backward(out_grad.to(out))
        return {name: each.grad.float() for name, each in model.named_parameters()}

    expected = [gradients(copy.deepcopy(model).to(dtype)) for dtype in (torch.bfloat16, torch.float32)]
    assert bf16_rule_violations(gradients(mfuse.fuse(model)), *expected) == {}
    assert_taken_over(model, "flash_attn", replayed=0 if batch == "padded" else 2)
