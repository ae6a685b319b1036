"""What differs between layers or between steps must not cost a capture each: the cache's slot, and the length."""

import pytest
import torch
from training_runs import assert_kernels_ran, assert_trains_alike, batches

import mfuse
from mfuse.fusion.replay import family, program_cache
from zoo import SPECIMENS
from zoo.agreement import assert_tensors_agree
from zoo.batch import LAYERS
from zoo.hugging_face import loss_and_logits

LLAMA = SPECIMENS["llama-sdpa"]


def cached_step(model, batch):
    outputs = model(batch.tokens, labels=batch.labels, use_cache=True)
    keys, values = (
        torch.stack([getattr(each, name) for each in outputs.past_key_values.layers]) for name in ("keys", "values")
    )
    return {**loss_and_logits(outputs), "keys": keys, "values": values}


@pytest.mark.parametrize("name", ["llama-sdpa", "mistral-eager", "gpt2-sdpa"])
def test_with_use_cache_the_layers_share_one_graph_and_one_tape(name, taped_device, captures, recordings, replays):
    specimen = SPECIMENS[name]
    fused, data = mfuse.fuse(specimen.build(taped_device, num_hidden_layers=4)), batches(taped_device)

    assert_trains_alike(fused, specimen.build(taped_device, num_hidden_layers=4), cached_step, data)

    assert_kernels_ran(fused, specimen.expected)
    assert len(captures) <= 2 and len(recordings) <= 2  # the block, and a final norm that is written out
    assert len(replays) >= 4 * len(data)


def test_gradients_flow_through_a_cache_into_the_call_that_filled_it(taped_device):
    def step(model, batch):
        first = model(batch.tokens[:, :7], use_cache=True)
        rest = batch.tokens[:, 7:], batch.labels[:, 7:].contiguous()
        return loss_and_logits(model(rest[0], labels=rest[1], past_key_values=first.past_key_values, use_cache=True))

    fused = mfuse.fuse(LLAMA.build(taped_device))
    assert_trains_alike(fused, LLAMA.build(taped_device), step, batches(taped_device, [12, 12]))
    assert_kernels_ran(fused, LLAMA.expected)


def test_a_block_that_reads_its_cache_gets_the_real_one(device):
    def build():
        model = LLAMA.build(device)

        class Reader(type(model.model.layers[0])):
            def forward(self, hidden, **kwargs):
                cache = kwargs["cache" if "cache" in kwargs else "past_key_values"]  # its name in older releases
                return super().forward(hidden, **kwargs) + cache.layers[0].values.mean()

        for layer in model.model.layers:
            layer.__class__ = Reader
        return model

    assert_trains_alike(mfuse.fuse(build()), build(), cached_step, batches(device, [12, 12]))


def test_new_lengths_cost_one_more_capture_and_without_families_only_frequent_ones_a_tape(
    taped_device, captures, recordings, replays, monkeypatch
):
    monkeypatch.setattr(family, "_MAX_CREDITS", 0)
    monkeypatch.setattr(program_cache, "CALLS_TO_EARN_A_TAPE", 2 * LAYERS + 1)
    fused, eager = mfuse.fuse(LLAMA.build(taped_device)), LLAMA.build(taped_device)
    assert_trains_alike(fused, eager, cached_step, batches(taped_device, range(5, 6 + program_cache.FIRST_SHAPES)))
    captures.clear(), recordings.clear()

    assert_trains_alike(fused, eager, cached_step, batches(taped_device, [16, 11, 13, 11]))
    assert not captures and not recordings

    replays.clear()
    assert_trains_alike(fused, eager, cached_step, batches(taped_device, [11]))
    assert not captures and len(replays) >= LAYERS
    assert_kernels_ran(fused, LLAMA.expected)


def test_padded_and_packed_batches_with_evaluation_and_generation_between_steps(taped_device):
    def step(model, batch):
        model.eval()
        with torch.no_grad():
            evaluated = model(batch.tokens, labels=batch.labels).loss
            options = {"do_sample": False, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
            generated = model.generate(batch.tokens[:1, :4], max_new_tokens=2, **options).logits
        model.train()
        padded = model(batch.tokens, attention_mask=batch.is_real.long(), labels=batch.labels)
        packed = model(batch.tokens, position_ids=batch.positions, labels=batch.labels)
        return {"loss": padded.loss + packed.loss, "evaluated": evaluated, "generated": torch.stack(generated)}

    fused, eager = mfuse.fuse(LLAMA.build(taped_device)), LLAMA.build(taped_device)
    assert_trains_alike(fused, eager, step, batches(taped_device))
    assert_kernels_ran(fused, LLAMA.expected)
    assert_tensors_agree(fused.lm_head.weight, eager.lm_head.weight)


def test_a_reference_pass_gives_the_bits_of_a_training_pass_and_generation_captures_no_block(device):
    model, (batch,) = mfuse.fuse(LLAMA.build(device).bfloat16()), batches(device, [12])
    model.generate(batch.tokens[:1, :4], max_new_tokens=3, do_sample=False, use_cache=True)
    assert mfuse.explain(model).coverage.captured == 0

    trained = model.model(batch.tokens, use_cache=False).last_hidden_state
    with torch.no_grad():
        assert torch.equal(model.model(batch.tokens, use_cache=True).last_hidden_state, trained)
    assert mfuse.explain(model).coverage.captured == LAYERS
