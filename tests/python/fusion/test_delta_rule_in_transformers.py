"""Transformers' Gated DeltaNet models have their fallback swapped for the op, and compute what they did."""

import contextlib
import copy
import functools
import os
from unittest import mock

import pytest
import torch
import transformers

import mfuse
from delta_layers import modeling
from mfuse.fusion.capture import dynamo_capture
from zoo.agreement import assert_steps_agree, assert_tensors_agree, run_step
from zoo.batch import VOCAB, make_batch
from zoo.hugging_face import loss_and_logits, padded_step
from zoo.records import kinds_within

KIND = "linear-attention"
AROUND = frozenset(["causal convolution + silu + L2 norm", "decay + beta"])
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "rms_norm_eps": 0.01,  # a head's output can be near zero, where its norm would amplify each rounding
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 24,
    "pad_token_id": 0,
    "use_cache": False,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def make(family="qwen3_5_text", device="cpu", has_attention=False):
    torch.manual_seed(0)
    layers = ["linear_attention"] * 2 + ["full_attention"] * has_attention
    fields = TEXT | {"num_hidden_layers": len(layers), "layer_types": layers}
    if family == "qwen3_5":
        fields = {"text_config": fields, "vision_config": VISION}
    elif family != "qwen3_5_text":
        fields |= EXPERTS | {"experts_implementation": "batched_mm"}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(fields))
    auto = transformers.AutoModelForImageTextToText if family == "qwen3_5" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as they start, the decays are too strong for a state to last a chunk
            weight.data.uniform_(-5, -3)
        elif "conv1d" in name or "in_proj" in name:
            weight.data.normal_(std=0.3)
    return model.to(device)


@pytest.fixture(autouse=True)
def _convolutions_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_swapped(model, around=AROUND):
    report = mfuse.explain(model).to_dict()
    layers = [each["module"] for each in report["fused"] if each["detail"].startswith("gated delta rule")]
    assert len(set(layers)) == 2 and not {KIND, "convolution"} & kinds_within(report["skipped"]), mfuse.explain(model)
    assert not [each for each in report["graph_breaks"] if each["cost"] != []], mfuse.explain(model)
    for layer in layers:
        details = {each["detail"] for each in report["fused"] if each["module"] == layer}
        assert details >= around, mfuse.explain(model)
        assert layer.endswith(".linear_attn") and "norm" in kinds_within(report["fused"], layer)


def assert_trains_alike(eager, fused, step=padded_step, around=AROUND):
    batch = make_batch(next(eager.parameters()).device, 70)
    assert_steps_agree(run_step(step, fused, batch), run_step(step, eager, batch))
    assert_swapped(fused, around)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next", "qwen3_5"])
def test_a_family_trains_as_unfused_on_padded_rows(family, device):
    eager = make(family, device)

    assert_trains_alike(eager, mfuse.fuse(copy.deepcopy(eager)))


def test_every_block_is_replayed(kernel_device):
    eager = make(device=kernel_device, has_attention=True)
    fused = mfuse.fuse(copy.deepcopy(eager), strict=True)

    assert_trains_alike(eager, fused)
    assert mfuse.explain(fused).to_dict()["coverage"] == {"blocks": 3, "captured": 3, "replayed": 3}


@pytest.mark.skipif(os.environ.get("MFUSE_TEST_LONG") != "1", reason="needs MFUSE_TEST_LONG=1")
def test_from_the_third_length_on_nothing_is_captured(monkeypatch, device):
    eager = make(device=device, has_attention=True)
    fused = mfuse.fuse(copy.deepcopy(eager))

    for count, length in enumerate((70, 50, 65, 129, 63, 9, 64, 128)):
        if count == 2:
            monkeypatch.setattr(dynamo_capture, "rewrite", graphs := mock.Mock(wraps=dynamo_capture.rewrite))
        batch = make_batch(device, length)
        assert_steps_agree(run_step(padded_step, fused, batch), run_step(padded_step, eager, batch))

    assert not graphs.called
    assert_swapped(fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_lora(reentrant, device):
    import peft

    eager = make(device=device)
    eager.gradient_checkpointing_enable({"use_reentrant": reentrant})
    eager = peft.get_peft_model(eager, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()

    assert_trains_alike(eager, mfuse.fuse(copy.deepcopy(eager)))


def test_bf16_autocast_is_no_further_from_fp32_than_unfused(device):
    eager, batch = make(device=device), make_batch(device, 70)
    fused = mfuse.fuse(copy.deepcopy(eager))
    exact, theirs, ours = (
        run_step(padded_step, *each) for each in ((eager, batch), (eager, batch, True), (fused, batch, True))
    )

    def error(result):
        pairs = [(result.outputs, exact.outputs), (result.gradients, exact.gradients)]
        return max(
            (found[name] - each).norm() / each.norm() for found, wanted in pairs for name, each in wanted.items()
        )

    assert ours.outputs["logits"].dtype == theirs.outputs["logits"].dtype and error(ours) <= 2 * error(theirs)
    assert_swapped(fused)


def test_a_cache_carries_the_state_on_and_generate_gives_the_same_tokens(device):
    eager, tokens = make(device=device, has_attention=True).eval(), make_batch(device, 90).tokens
    fused = mfuse.fuse(copy.deepcopy(eager))

    @torch.no_grad()
    def results(model):
        first = model(tokens[:, :70], use_cache=True)
        second = model(tokens[:, 70:], past_key_values=first.past_key_values, use_cache=True)
        state = second.past_key_values.layers[1].recurrent_states[0]
        generated = model.generate(tokens[:1, :9], max_new_tokens=3, do_sample=False, use_cache=True)
        return first.logits + 0, second.logits + 0, state, generated

    for found, expected in zip(results(fused), results(eager), strict=True):
        assert_tensors_agree(found, expected)
    assert_swapped(fused, {"decay + beta"})


@pytest.mark.filterwarnings("error:.*packs several documents")
@pytest.mark.parametrize("is_packed", [False, True])
def test_packed_documents_share_a_state_as_unfused_and_the_user_is_told(is_packed):
    def step(model, batch):
        positions = torch.arange(70).expand(3, -1)
        positions = positions % 30 if is_packed else (positions - 5).clamp(min=0)
        return loss_and_logits(model(input_ids=batch.tokens, position_ids=positions, labels=batch.labels))

    eager = make()
    with pytest.warns(UserWarning, match="packs several documents") if is_packed else contextlib.nullcontext():
        assert_trains_alike(eager, mfuse.fuse(copy.deepcopy(eager)), step)


def test_a_patch_of_the_fallback_is_noticed(monkeypatch):
    def with_twice_beta(*args, beta, **kwargs):
        return fallback(*args, beta=2 * beta, **kwargs)

    eager, fallback = make(), modeling("qwen3_5").torch_chunk_gated_delta_rule
    fused = mfuse.fuse(copy.deepcopy(eager))
    assert_trains_alike(eager, fused)

    monkeypatch.setattr(modeling("qwen3_5"), "torch_chunk_gated_delta_rule", functools.wraps(fallback)(with_twice_beta))

    assert_trains_alike(eager, fused, around={"decay"})
