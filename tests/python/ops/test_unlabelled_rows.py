"""The fused loss leaves rows without a label out of the head's GEMMs."""

import types
from functools import partial

import plain_ops
import pytest
import torch
from accuracy_rule import assert_accurate, both_passes
from op_target import BF16, FP32, LOSS, every_dtype
from torch.utils.checkpoint import checkpoint

from mfuse import ops
from mfuse._runtime import limits
from mfuse.ops.loss import cross_entropy, labels

TOKENS, TILE, CLASSES = 40, 4, 21


@pytest.fixture(autouse=True)
def rows_seen(monkeypatch):
    """Lists the rows of each pass over the head, at sizes that the emulator has time for."""
    seen, original = [], cross_entropy._chunked_loss
    monkeypatch.setattr(limits, "LOSS_LEAST_SKIPPED_WORK", 1)
    monkeypatch.setattr(limits, "GEMM_TILE", TILE)
    monkeypatch.setattr(labels, "_history", types.SimpleNamespace(has_kept_all=False, has_left_out=False))
    monkeypatch.setattr(cross_entropy, "_chunked_loss", lambda *given: seen.append(len(given[0])) or original(*given))
    return seen


def draw(on, dtype, labelled):
    targets = on.integers(CLASSES, (TOKENS,))
    targets[torch.randperm(TOKENS)[labelled:]] = -100
    return {
        "hidden": on.leaf((2, TOKENS // 2, 32), dtype),
        "weight": on.leaf((CLASSES, 32), dtype, std=0.3),
        "bias": on.leaf((CLASSES,), dtype),
        "labels": targets.view(2, -1),
    }


def passes(inputs, function=ops.linear_cross_entropy):
    return both_passes(function, inputs, lambda outs: [torch.ones_like(outs[0])])


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("labelled", "kept"), [(0, TILE), (9, 12), (TOKENS - 1, TOKENS)])
def test_only_whole_tiles_of_labelled_rows_are_computed(kernels, rows_seen, dtype, reduction, labelled, kept):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    fused, pytorch = (partial(module.linear_cross_entropy, **options) for module in (ops, plain_ops))

    assert_accurate(kernels, LOSS, fused, pytorch, draw(kernels, dtype, labelled))

    assert set(rows_seen) == {kept}


def test_a_wrong_guess_is_made_once_and_changes_no_bit(kernels, rows_seen):
    sparse, full = draw(kernels, BF16, 7), draw(kernels, BF16, TOKENS)

    _, guessed, _, known = map(passes, (full, sparse, full, sparse))

    assert rows_seen == [TOKENS, TOKENS, 8, TOKENS, 8]
    torch.testing.assert_close(guessed, known, rtol=0, atol=0)


@pytest.mark.parametrize("guesses", [False, True])
@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf, -torch.inf])
def test_an_unlabelled_row_that_is_not_finite_spoils_the_same_gradients(kernels, rows_seen, spoiler, guesses):
    labels._history.has_kept_all = guesses
    inputs = draw(kernels, BF16, 2 * TILE)
    unlabelled = (inputs["labels"].flatten() == -100).nonzero().flatten()
    inputs["hidden"].data.view(TOKENS, -1)[unlabelled[-2:], 5] = spoiler
    learned = [inputs[name] for name in ("hidden", "weight", "bias")]

    losses = [module.linear_cross_entropy(**inputs) for module in (ops, plain_ops)]
    ours, theirs = ([grad.isnan() for grad in torch.autograd.grad(loss, learned)] for loss in losses)

    assert rows_seen[-1] == 3 * TILE and losses[0].isfinite() and theirs[1].all()
    torch.testing.assert_close(ours, theirs)


def test_a_checkpoint_saves_the_same_in_both_passes(kernels):
    sparse = draw(kernels, FP32, 7)
    passes(draw(kernels, FP32, TOKENS))

    found = passes(sparse, partial(checkpoint, ops.linear_cross_entropy, use_reentrant=False))

    torch.testing.assert_close(found, passes(sparse, plain_ops.linear_cross_entropy))


def test_second_derivatives(kernels):
    inputs = draw(kernels, FP32, 7)
    learned = [inputs[name] for name in ("hidden", "weight", "bias")]

    def of_a_penalty(module):
        grads = torch.autograd.grad(module.linear_cross_entropy(**inputs), learned, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), learned)

    torch.testing.assert_close(of_a_penalty(ops), of_a_penalty(plain_ops))


@pytest.mark.parametrize("guesses", [False, True])
def test_a_wrong_label_is_still_named(kernels, guesses):
    labels._history.has_kept_all = guesses
    inputs = draw(kernels, FP32, 7)
    inputs["labels"][1, 3] = CLASSES

    with pytest.raises(ops.LabelError, match=f"holds {CLASSES}"):
        ops.linear_cross_entropy(**inputs)
