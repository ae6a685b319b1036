"""The features of Hugging Face models that change what a forward call computes or returns."""

import torch

import mfuse
from zoo import HUGGING_FACE, make_batch
from zoo.agreement import assert_gradients_agree, assert_steps_agree, assert_tensors_agree, gradients_of, run_step
from zoo.batch import IGNORED, LAYERS
from zoo.hugging_face import loss_and_logits, padded_step
from zoo.records import assert_fused

LLAMA = HUGGING_FACE["llama-eager"]


def test_generate_gives_eagers_tokens_and_logits(device):
    model, eager, batch = mfuse.fuse(LLAMA.build(device)), LLAMA.build(device), make_batch(device, seq=8)
    options = {"max_new_tokens": 4, "do_sample": False, "use_cache": True, "return_dict_in_generate": True}

    actual, expected = (
        each.eval().generate(batch.tokens, attention_mask=batch.is_real.flip(1).long(), output_logits=True, **options)
        for each in (model, eager)
    )

    assert torch.equal(actual.sequences, expected.sequences)
    assert_tensors_agree(torch.stack(actual.logits), torch.stack(expected.logits))


def test_attentions_and_hidden_states_can_be_asked_for_after_a_fused_step(device):
    model, eager, batch = mfuse.fuse(LLAMA.build(device)), LLAMA.build(device), make_batch(device)
    run_step(LLAMA.step, model, batch)

    def step(each, batch):
        outputs = each(batch.tokens, labels=batch.labels, output_attentions=True, output_hidden_states=True)
        assert len(outputs.attentions) == LAYERS
        attentions, hidden_states = torch.stack(outputs.attentions), torch.stack(outputs.hidden_states)
        return {"loss": outputs.loss + attentions.square().mean(), "attentions": attentions, "hidden": hidden_states}

    assert_steps_agree(run_step(step, model, batch), run_step(step, eager, batch))


def test_asking_for_hidden_states_keeps_the_blocks_whole(device):
    model, eager, batch = mfuse.fuse(LLAMA.build(device)), LLAMA.build(device), make_batch(device)

    def step(each, batch):
        outputs = each(batch.tokens, labels=batch.labels, output_hidden_states=True)
        return {"loss": outputs.loss, "hidden": torch.stack(outputs.hidden_states)}

    assert_steps_agree(run_step(step, model, batch), run_step(step, eager, batch))
    assert not mfuse.explain(model).graph_breaks
    assert len(model(batch.tokens, output_attentions=True).attentions) == LAYERS


def left_padded_step(model, batch):
    """The first queries of a left-padded row see no key at all."""
    is_real, labels = batch.is_real.flip(1).long(), batch.labels.flip(1)
    return loss_and_logits(model(batch.tokens, attention_mask=is_real, labels=labels))


def packed_step(model, batch):
    """Positions that restart mark the start of another document."""
    return loss_and_logits(model(batch.tokens, position_ids=batch.positions, labels=batch.labels))


def test_padded_and_packed_batches_after_a_plainly_causal_one(device):
    model, eager, batch = mfuse.fuse(LLAMA.build(device)), LLAMA.build(device), make_batch(device, seed=1)

    for step in (LLAMA.step, padded_step, left_padded_step, packed_step, LLAMA.step):
        assert_steps_agree(run_step(step, model, batch), run_step(step, eager, batch))


def test_accumulation_with_unequal_label_counts_equals_one_joined_batch(device):
    model, batch = mfuse.fuse(LLAMA.build(device)), make_batch(device, seed=1)
    joined = run_step(LLAMA.step, LLAMA.build(device), batch)
    label_count = (batch.labels[:, 1:] != IGNORED).sum()

    for tokens, labels in zip(batch.tokens.split(1), batch.labels.split(1), strict=True):
        model(tokens, labels=labels, num_items_in_batch=label_count).loss.backward()

    assert_gradients_agree(gradients_of(model), joined.gradients)
    assert_fused(mfuse.explain(model).to_dict(), LLAMA.expected)


def test_gradient_checkpointing_keeps_every_fusion(device):
    model, batch = mfuse.fuse(LLAMA.build(device)), make_batch(device)
    model.gradient_checkpointing_enable()

    assert_steps_agree(run_step(LLAMA.step, model, batch), run_step(LLAMA.step, LLAMA.build(device), batch))
    assert_fused(mfuse.explain(model).to_dict(), LLAMA.expected)


def test_experts_that_are_left_run_the_grouped_gemm_that_they_do_unfused(kernel_device, monkeypatch):
    monkeypatch.setattr("mfuse.fusion.patterns.experts.why_no_gain", lambda *_: "it is slower")
    mixtral = HUGGING_FACE["mixtral-sdpa"]
    model, eager = mfuse.fuse(mixtral.build(kernel_device)), mixtral.build(kernel_device)

    for seed in range(3):  # each batch is routed in its own way
        batch = make_batch(kernel_device, seed=seed)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            actual = run_step(mixtral.step, model, batch)
        assert_steps_agree(actual, run_step(mixtral.step, eager, batch))

    ops = {event.name for event in profiler.events() if not event.name.startswith("mfuse::")}  # a replay's own ranges
    assert {name for name in ops if "grouped_mm" in name} == {"aten::_grouped_mm"}


def test_a_forward_that_is_deleted_as_by_kernelize_comes_back(device):
    model, batch = mfuse.fuse(LLAMA.build(device)), make_batch(device)
    del model.model.norm.forward

    run_step(LLAMA.step, model, batch)

    assert_fused(mfuse.explain(model).to_dict(), LLAMA.expected)


def test_vmap_between_the_blocks_as_in_gemma_3s_masks(device):
    def build():
        model = LLAMA.build(device)
        model.model.embed_tokens.register_forward_hook(lambda _module, _inputs, rows: torch.vmap(torch.sin)(rows))
        return model

    fused, batch = mfuse.fuse(build()), make_batch(device)

    assert_steps_agree(run_step(LLAMA.step, fused, batch), run_step(LLAMA.step, build(), batch))
    assert_fused(mfuse.explain(fused).to_dict(), LLAMA.expected)
