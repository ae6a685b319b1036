"""The keys and values in a `DynamicCache` carry attention's gradient, though the block runs from a tape."""

import itertools

import pytest
import torch
from autograd_models import assert_near

import mfuse
from mfuse.fusion.calls import kv_cache_gradients
from mfuse.fusion.replay import saved_copies
from zoo import SPECIMENS
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of
from zoo.batch import LAYERS, make_batch


def retain(cached, _loss):
    for each in cached:
        each.retain_grad()
    return lambda: [each.grad for each in cached]


def hook_and_let_go(cached, _loss):
    seen = []
    cached[-1].register_hook(lambda grad: seen.append(grad) or -2 * grad)
    cached[0].register_hook(torch.zeros_like)
    return lambda: seen


def ask(cached, loss):
    grads = torch.autograd.grad(loss + cached[-2].square().mean(), cached, retain_graph=True)
    return lambda: grads


def keep(cached, _loss):
    return lambda: [each.detach() for each in cached]


def step(model, batch, use):
    model.zero_grad()
    torch.manual_seed(0)
    outputs = model(batch.tokens, labels=batch.labels, use_cache=True)
    loss = outputs.loss
    seen = use([each for layer in outputs.past_key_values.layers for each in (layer.keys, layer.values)], loss)
    del outputs
    loss.backward()
    return seen(), gradients_of(model)


def assert_each_use_agrees(fused, eager, batch):
    for use in (retain, hook_and_let_go, ask, keep):
        (seen, grads), (wanted, wanted_grads) = step(fused, batch, use), step(eager, batch, use)
        assert_tensors_agree(torch.stack(list(seen)), torch.stack(list(wanted)), use.__name__)
        assert_gradients_agree(grads, wanted_grads)


@pytest.mark.parametrize("name", ["llama-sdpa", "gpt2-sdpa"])
def test_only_a_watched_cache_makes_the_blocks_run_again(name, taped_device, replays, spy):
    fused, eager = mfuse.fuse(SPECIMENS[name].build(taped_device)), SPECIMENS[name].build(taped_device)
    batch = make_batch(taped_device)
    assert_each_use_agrees(fused, eager, batch)
    reruns = spy(kv_cache_gradients, "_through_copies")
    replays.clear()

    step(fused, batch, keep)

    assert not reruns and len(replays) >= LAYERS
    assert not mfuse.explain(fused).not_replayed


def overwriting_inputs(model, from_step):
    """After each forward pass. PyTorch saves only an fp32 copy of a 16-bit block's input."""
    inputs, steps = [], itertools.count()

    def overwrite(*_):
        with torch.no_grad():
            for each in inputs if next(steps) >= from_step else ():
                each.mul_(-3)
        inputs.clear()

    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    model.register_forward_hook(overwrite)
    return model


@pytest.mark.parametrize("from_step", [0, 1])
def test_a_watched_cache_of_blocks_whose_inputs_are_overwritten(from_step, taped_device):
    llama, batch = SPECIMENS["llama-sdpa"], make_batch(taped_device)
    fused, eager = (overwriting_inputs(llama.build(taped_device).bfloat16(), from_step) for _ in range(2))
    mfuse.fuse(fused)

    for use in (keep, retain) if from_step else (retain,):
        (seen, grads), (wanted, wanted_grads) = step(fused, batch, use), step(eager, batch, use)
        assert_near(seen, wanted, 0.05)
        assert_near(grads.values(), wanted_grads.values(), 0.05)


@pytest.mark.parametrize("name", ["llama-eager", "gpt2-sdpa"])
def test_a_watched_cache_whose_mask_and_biases_are_overwritten(name, taped_device, taping, spy):
    """PyTorch saves neither, so it does not mind."""
    fused, eager = mfuse.fuse(SPECIMENS[name].build(taped_device)), SPECIMENS[name].build(taped_device)
    masks, without_a_rerun = [], spy(kv_cache_gradients, "_from_what_was_saved")

    def overwrite(model, *_):
        with torch.no_grad():
            for each in (*masks, *(each for path, each in model.named_parameters() if path.endswith("proj.bias"))):
                each.mul_(-1) if each.dim() == 1 else each.zero_()
        masks.clear()

    def note_mask(_, __, options):
        mask = options.get("attention_mask")
        masks.extend([mask] if name == "llama-eager" and mask is not None else [])

    for model in (fused, eager):
        (model.model.layers if name == "llama-eager" else model.transformer.h)[0].register_forward_pre_hook(
            note_mask, with_kwargs=True
        )
        model.register_forward_hook(overwrite)

    assert_each_use_agrees(fused, eager, make_batch(taped_device))
    assert without_a_rerun


def test_a_cache_adds_no_copy_of_the_hidden_states(kernel_device, spy):
    fused, batch = mfuse.fuse(SPECIMENS["llama-sdpa"].build(kernel_device).bfloat16()), make_batch(kernel_device)
    step(fused, batch, keep)
    copies, real_copies = spy(saved_copies.Copy, "__init__"), spy(saved_copies, "real_copy")

    step(fused, batch, keep)

    shared = [torch._C._data_address(copy._original) for copy in copies if copy._original is not None]
    assert len(set(shared)) == len(shared) >= LAYERS
    assert not [each for each in real_copies if each.dim() > 1]


def test_a_block_without_a_tape_reads_the_cached_tensors_themselves(device):
    with torch.autograd.graph.save_on_cpu():
        llama = SPECIMENS["llama-sdpa"]
        assert_each_use_agrees(mfuse.fuse(llama.build(device)), llama.build(device), make_batch(device))


def test_running_again_draws_the_same_dropout_masks(taped_device):
    fused = mfuse.fuse(SPECIMENS["gpt2-sdpa"].build(taped_device, attn_pdrop=0.3, resid_pdrop=0.3))
    batch = make_batch(taped_device)

    assert_gradients_agree(step(fused, batch, retain)[1], step(fused, batch, keep)[1])


def test_under_autocast_the_values_have_the_dtype_of_the_keys_and_their_gradient(taped_device):
    llama, batch = SPECIMENS["llama-sdpa"], make_batch(taped_device)

    with torch.autocast(taped_device, torch.bfloat16):
        got, wanted = (
            step(m, batch, retain)[0] for m in (mfuse.fuse(llama.build(taped_device)), llama.build(taped_device))
        )

    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.05 * theirs.norm()
