"""A model's attention sinks reach our kernel, under any mask that gives each query one interval of keys."""

import pytest
import torch
from attention_models import LAYERS, ROWS, assert_explained_as_ours, assert_within_rule, pair
from test_attention_masks import CAUSAL, LEFT_PADDED, WITH_A_GAP, key_at, packed, query_at

import mfuse
from mfuse.ops.attention import sm90


def with_sinks(q, k, v, visible):
    """As gpt-oss has it, but for a sink that depends on the query, so that its gradient counts in the model's."""
    scores = q @ k.mT / 8 + torch.where(visible, 0, torch.finfo(q.dtype).min).to(q.dtype)
    joined = torch.cat((scores, 1 + 2 * q[..., :1]), -1)
    return joined.softmax(-1, dtype=q.dtype)[..., :-1] @ v


@pytest.fixture
def given_sinks(monkeypatch):
    """For each launch of the forward kernel, whether it got sinks."""
    found, forward = [], sm90.attention_forward

    def spy(query, key, value, sinks, *rest):
        found.append(sinks is not None)
        return forward(query, key, value, sinks, *rest)

    monkeypatch.setattr(sm90, "attention_forward", spy)
    return found


def test_masks_of_every_shape(kernel_device, given_sinks):
    fused, eager = pair(with_sinks, kernel_device)

    for visible in (CAUSAL, CAUSAL & (query_at - key_at < 5), packed(5, 8), LEFT_PADDED):
        mask = visible.expand(ROWS, 1, -1, -1).to(kernel_device).clone()
        for _ in range(2):
            assert assert_within_rule(fused, eager, mask) >= LAYERS

    assert set(given_sinks) == {True}
    assert not mfuse.explain(fused).skipped
    assert_explained_as_ours(fused)


def test_a_mask_with_a_gap_goes_to_sdpa(kernel_device, given_sinks):
    fused, eager = pair(with_sinks, kernel_device)

    assert_within_rule(fused, eager, WITH_A_GAP.to(kernel_device))

    assert not given_sinks
    assert not mfuse.explain(fused).skipped
