"""Hooks fire and see the same values, even on modules whose work a fused op would swallow."""

from collections import defaultdict

import pytest

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import assert_steps_agree, assert_tensors_agree, run_step
from zoo.records import kinds_within

GPT = IN_HOUSE["plain_gpt"]
WATCHED = ["blocks.0", "blocks.0.norm2", "blocks.0.attention.softmax", "blocks.0.mlp.0", "blocks.0.mlp.1", "head"]


def watch_forward(model, seen):
    def watch(name):
        module = model.get_submodule(name)
        module.register_forward_pre_hook(lambda _, inputs: seen[f"{name} input"].append(inputs[0].detach().clone()))
        module.register_forward_hook(lambda _, inputs, output: seen[f"{name} output"].append(output.detach().clone()))

    for name in WATCHED:
        watch(name)


def watch_backward(model, seen):
    def watch(name):
        def record(_, input_gradients, output_gradients):
            seen[f"{name} input gradient"].append(input_gradients[0].clone())
            seen[f"{name} output gradient"].append(output_gradients[0].clone())

        model.get_submodule(name).register_full_backward_hook(record)

    for name in WATCHED:
        watch(name)


@pytest.mark.parametrize("watch", [watch_forward, watch_backward])
@pytest.mark.parametrize("added", ["before fusing", "after the first step"])
def test_hooks_fire_once_a_step_with_eagers_values(watch, added, device):
    model, eager, batch = GPT.build(device), GPT.build(device), make_batch(device)
    seen, seen_in_eager = defaultdict(list), defaultdict(list)
    watch(eager, seen_in_eager)
    if added == "before fusing":
        watch(model, seen)
        mfuse.fuse(model)
    else:
        run_step(GPT.step, mfuse.fuse(model), batch)
        watch(model, seen)

    assert_steps_agree(run_step(GPT.step, model, batch), run_step(GPT.step, eager, batch))

    assert {name: len(values) for name, values in seen.items()} == dict.fromkeys(seen_in_eager, 1)
    for name, (expected,) in seen_in_eager.items():
        # Masked scores are -inf, which would make the tolerance infinite.
        assert_tensors_agree(seen[name][0].nan_to_num(neginf=-1.0), expected.nan_to_num(neginf=-1.0), name)
    assert {"attention", "norm", "mlp"} <= kinds_within(mfuse.explain(model).to_dict()["fused"], "blocks.1")


def test_a_hook_that_replaces_an_output_takes_effect_until_it_is_removed(device):
    model, eager, batch = mfuse.fuse(GPT.build(device)), GPT.build(device), make_batch(device)
    unhooked = run_step(GPT.step, model, batch)

    handles = [
        each.get_submodule(name).register_forward_hook(lambda _, inputs, output: 0.5 * output)
        for each in (model, eager)
        for name in ("blocks.1.attention.softmax", "blocks.1.mlp.0", "head")
    ]
    assert_steps_agree(run_step(GPT.step, model, batch), run_step(GPT.step, eager, batch))

    for handle in handles:
        handle.remove()
    assert_steps_agree(run_step(GPT.step, model, batch), unhooked)
