"""Fused dropout draws its own masks, so it is checked by its properties and not against eager."""

import pytest
import torch
from torch import nn

import mfuse
from zoo import IN_HOUSE, make_batch
from zoo.agreement import assert_steps_agree, assert_tensors_agree, run_step
from zoo.records import assert_fused, kinds_within
from zoo.specimen import expect

RATE = 0.3

# Each residual dropout that no norm follows in its own block; the others may be recorded as "norm".
DROPOUT_ADDS = {
    "plain_gpt": expect("dropout-add", "blocks.{}"),
    "alibi_sequence_first": expect("dropout-add", "layers.{}"),
    "in_place": expect(("dropout-add", "norm"), "layers.{}.1"),
    "post_norm_encoder": [],
}


def seeded_step(specimen, model, device, seed=0):
    batch = make_batch(device)
    torch.manual_seed(seed)
    return run_step(specimen.step, model, batch)


def slope_along(direction, specimen, model, device, distance=1e-2):
    """The loss's central difference along a unit vector, under the masks of seed 0."""
    losses = []
    for move in (distance, -2 * distance):
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.add_(direction[name], alpha=move)
        losses.append(seeded_step(specimen, model, device).outputs["loss"].item())
    return (losses[0] - losses[1]) / (2 * distance)


@pytest.mark.parametrize("name", DROPOUT_ADDS)
def test_masks_follow_the_seed_and_backward_uses_the_forwards(name, device):
    specimen = IN_HOUSE[name]
    model = mfuse.fuse(specimen.build(device, dropout=RATE))

    first = seeded_step(specimen, model, device)
    following = run_step(specimen.step, model, make_batch(device))

    assert_fused(mfuse.explain(model).to_dict(), specimen.expected + DROPOUT_ADDS[name])
    assert following.outputs["loss"] != first.outputs["loss"]
    assert seeded_step(specimen, model, device, seed=1).outputs["loss"] != first.outputs["loss"]
    assert_steps_agree(seeded_step(specimen, model, device), first)
    length = nn.utils.get_total_norm(first.gradients.values()).item()
    direction = {key: gradient / length for key, gradient in first.gradients.items()}
    assert slope_along(direction, specimen, model, device) == pytest.approx(length, rel=3e-3)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_recomputes_the_same_masks(use_reentrant, device):
    specimen = IN_HOUSE["plain_gpt"]
    model = mfuse.fuse(specimen.build(device, dropout=RATE))
    model.checkpoint_options = {"use_reentrant": use_reentrant}

    recomputed = seeded_step(specimen, model, device)
    assert_fused(mfuse.explain(model).to_dict(), specimen.expected)

    model.checkpoint_options = None
    assert_steps_agree(recomputed, seeded_step(specimen, model, device))


class ExposedDropouts(nn.Module):
    """With an identity for `v` and zeros for `residual`, the outputs are the dropped tensors themselves."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(RATE)

    def forward(self, q, k, v, residual):
        return self.drop(torch.softmax(q @ k.mT / 8, dim=-1)) @ v, residual + self.drop(q)


def test_dropout_zeroes_at_its_rate_and_rescales_the_rest(device):
    torch.manual_seed(0)
    q, k = torch.randn(2, 8, 4, 32, 32, device=device).requires_grad_()
    inputs = (q, k, torch.eye(32, device=device).repeat(8, 4, 1, 1), torch.zeros_like(q))
    model = mfuse.fuse(ExposedDropouts())

    for dropped, whole in zip(model(*inputs), ExposedDropouts().eval()(*inputs), strict=True):
        kept = dropped != 0
        # Six standard deviations of the mean of 32768 draws.
        assert kept.float().mean().item() == pytest.approx(1 - RATE, abs=0.015)
        assert not torch.equal(kept[0], kept[1])
        assert not torch.equal(kept[:, 0], kept[:, 1])
        assert_tensors_agree(dropped, kept * whole / (1 - RATE))
    assert {"attention", "dropout-add"} <= kinds_within(mfuse.explain(model).to_dict()["fused"])
