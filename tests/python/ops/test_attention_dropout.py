"""Attention's dropout, tested exactly: its mask is extracted and given to PyTorch's own ops."""

from functools import partial

import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from attention_cases import MASKS, inputs_of, plain
from op_target import ATTENTION, BF16, FP16, dtype_name
from test_cuda_graphs import capture
from test_dropout_in_ops import SEED, assert_binomial, seeded
from torch.utils.checkpoint import checkpoint

from mfuse import ops


def kept(target, shape, p, width=64, seed=SEED, key_heads=None):
    """The [batch, heads, queries, keys] mask that follows `manual_seed(seed)`.

    With equal scores and values that are one-hot, each column of the result shows one key's weight.
    """
    batch, heads, queries, keys = shape
    query = torch.zeros(batch, heads, queries, width, dtype=BF16, device=target.device)
    key = query.new_zeros(batch, key_heads or heads, keys, width)
    one_hot = torch.eye(keys, keys + -keys % width, dtype=BF16, device=target.device).expand(*key.shape[:2], -1, -1)
    with target.launching(ATTENTION[:1]):
        parts = [seeded(ops.attention, seed)(query, key, value, dropout_p=p) for value in one_hot.split(width, -1)]
    return torch.cat(parts, -1)[..., :keys] != 0


def check_against_the_mask(target, inputs, p, **options):
    *leading, width = inputs["query"].shape
    _, key_heads, keys, _ = inputs["key"].shape
    keep = kept(target, (*leading, keys), p, width, key_heads=key_heads)
    fused = seeded(partial(ops.attention, dropout_p=p, **options))
    assert_accurate(target, ATTENTION, fused, partial(plain, keep=keep, p=p, **options), inputs)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize(
    ("mask", "dtype", "p", "more"),
    [
        ("none", BF16, 0.1, {}),
        ("none", FP16, 0.5, {}),
        ("causal", BF16, 0.1, {}),
        ("causal", BF16, 0.9, {"deterministic": True}),
        ("causal window", FP16, 0.1, {"softcap": 2.0}),
        ("packed", BF16, 0.25, {}),
    ],
    ids=dtype_name,
)
def test_both_passes_use_the_extracted_mask(flash, width, mask, dtype, p, more):
    length = 709 if flash.device == "cuda" else 27
    inputs = inputs_of(flash, dtype, key_heads=2, queries=length, width=width)

    check_against_the_mask(flash, inputs, p, **MASKS[mask](flash, length), **more)


@pytest.mark.parametrize(("queries", "keys"), [(9, 135), (135, 9)])
def test_unequal_lengths(flash, queries, keys):
    check_against_the_mask(flash, inputs_of(flash, BF16, heads=2, queries=queries, keys=keys), 0.2)


def sample(target, p, **options):
    return kept(target, (4, 8, 1024, 1024) if target.device == "cuda" else (2, 2, 128, 128), p, **options)


def assert_independent(p, *masks):
    """Elements that are kept independently have a product of signs whose mean is the product of their means."""
    odd = torch.stack(masks).logical_not().sum(0) % 2 == 1
    assert_binomial(odd.flatten(), (1 - (1 - 2 * p) ** len(masks)) / 2)


@pytest.mark.parametrize("p", [0.02, 0.1, 0.5])
def test_the_rate_overall_and_in_each_row_column_and_head(flash, p):
    keep = sample(flash, p)

    assert_binomial(keep.flatten(), 1 - p)
    assert_binomial(keep.flatten(2), 1 - p)
    for axis in (2, 3):
        assert_binomial(keep.movedim(axis, 0).flatten(1), 1 - p)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_single_rows_and_columns_vary_as_much_as_chance_says(flash, p):
    keep = sample(flash, p).double()

    for axis in (2, 3):
        counts = keep.sum(axis)
        ratio = counts.var() / (keep.shape[axis] * p * (1 - p))
        assert abs(ratio - 1) < 6 * (2 / counts.numel()) ** 0.5


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_and_the_corners_of_rectangles_are_independent(flash, p):
    keep = sample(flash, p)

    def pair(mask, axis, distance):
        """Each element in at most one pair."""
        return mask.unflatten(axis, (-1, 2, distance)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2)

    steps = [1, 2, 4, 8, 16, 32, 64]
    for down in steps:
        assert_independent(p, *pair(keep, 2, down))
        assert_independent(p, *pair(keep, 3, down))
        for across in steps:
            (a, b), (c, d) = (pair(rows, 3, across) for rows in pair(keep, 2, down))
            assert_independent(p, a, d)
            assert_independent(p, b, c)
            assert_independent(p, a, b, c, d)
    upper = torch.ones_like(keep[0, 0]).triu(1)
    assert_independent(p, keep[..., upper], keep.mT[..., upper])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_heads_rows_of_the_batch_and_seeds_are_independent(flash, p):
    keep, other = sample(flash, p), sample(flash, p, seed=SEED + 1)

    assert_independent(p, keep[:, 0::2], keep[:, 1::2])
    assert_independent(p, keep[0::2], keep[1::2])
    assert_independent(p, keep[0, 1], keep[1, 0])
    assert_independent(p, keep[:, 0::2, 1:], keep[:, 1::2, :-1])
    assert_independent(p, keep, other)
    assert_independent(p, keep[..., 0::2], keep[..., 1::2], other[..., 0::2], other[..., 1::2])


def test_heads_that_share_their_keys_are_independent(flash):
    keep = sample(flash, 0.5, key_heads=1)
    first, second = keep[:, 0::2], keep[:, 1::2]

    assert_independent(0.5, first, second)
    assert_independent(0.5, first[..., 0::2], first[..., 1::2], second[..., 0::2], second[..., 1::2])


def test_it_repeats_from_a_seed_is_fresh_in_each_call_and_off_in_eval(flash):
    inputs = inputs_of(flash, BF16, heads=1, queries=20)
    dropped = partial(ops.attention, **inputs, dropout_p=0.3)

    assert torch.equal(seeded(dropped)(), seeded(dropped)())
    assert not torch.equal(dropped(), dropped())
    assert torch.equal(dropped(training=False), ops.attention(**inputs))


def test_dropping_everything_gives_zeros(flash):
    inputs = inputs_of(flash, BF16, heads=1, queries=20)

    results = both_passes(partial(ops.attention, dropout_p=1.0), inputs, lambda outputs: [torch.ones_like(outputs[0])])

    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_draws_the_same_mask(flash, reentrant):
    inputs = list(inputs_of(flash, BF16, heads=1, queries=20).values())
    function = partial(ops.attention, dropout_p=0.3, deterministic=True)

    def gradients(run):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        seeded(run)(*leaves).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    recomputed = gradients(partial(checkpoint, function, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, gradients(function), rtol=0, atol=0)


def test_each_replay_of_a_cuda_graph_draws_a_fresh_mask_that_both_passes_share(hopper):
    identity = torch.eye(64, dtype=BF16, device=hopper.device)[None, None]
    inputs = {"query": 0 * identity, "key": 0 * identity, "value": identity.clone().requires_grad_()}
    dropped = partial(both_passes, partial(ops.attention, dropout_p=0.5), inputs, lambda _: [identity])
    graph, results = capture(hopper, ATTENTION, dropped)

    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(results["output 0"] > 0)
        assert torch.equal(results["gradient of value"].mT > 0, masks[-1])

    assert not torch.equal(*masks)
