"""Which of our kernel and SDPA runs."""

import collections
from functools import partial

import pytest
import torch
from attention_cases import inputs_of
from op_target import BF16, FP32
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from mfuse import ops
from mfuse.ops.attention import flash, kernel_choice


@pytest.fixture
def undecided(our_attention, monkeypatch):
    monkeypatch.setenv("MFUSE_ATTENTION", "auto")
    monkeypatch.setattr(kernel_choice, "_choices", collections.defaultdict(dict))


@pytest.fixture
def timer(kernels, undecided, monkeypatch):
    """Stands in for the GPU's clock. It is the list of the lengths that were timed, and has the `times` to give."""

    class Timer(list):
        times = (200.0, 100.0)

    timed = Timer()
    monkeypatch.setattr(kernel_choice, "_times", lambda query, *_: timed.append(query.shape[2]) or timed.times)
    return timed


@pytest.fixture
def choices(monkeypatch):
    """What each call of attention says that it ran."""
    found, attend = [], flash.attend

    def spy(*arguments, **options):
        out, choice = attend(*arguments, **options)
        found.append(choice)
        return out, choice

    monkeypatch.setattr(flash, "attend", spy)
    return found


def runs_ours(target, dtype=BF16, width=64, queries=8, **options):
    before = ops.launch_counts().get("attention_forward", 0)
    ops.attention(**inputs_of(target, dtype, heads=1, queries=queries, width=width), **options)
    return ops.launch_counts().get("attention_forward", 0) > before


@pytest.mark.parametrize(("ours", "wins"), [(80, True), (104, True), (110, False)])
def test_the_faster_one_runs_and_ours_on_a_near_tie(kernels, timer, choices, ours, wins):
    timer.times = (ours, 100.0)

    assert runs_ours(kernels) == wins
    if wins or kernels.device == "cuda":
        assert f"{ours}" in choices[-1].note
        assert choices[-1].backend == ("cuda" if wins else "cudnn")


def test_a_shape_is_timed_once_and_changing_lengths_go_to_ours_untimed(kernels, timer):
    lengths = [8, 9, 8, 10, 11, 12, 13, 9]

    assert [runs_ours(kernels, queries=length) for length in lengths] == [length > 11 for length in lengths]
    assert timer == [8, 9, 10, 11]


@pytest.mark.parametrize(
    "options", [{"dropout_p": 0.1}, {"window": 3}, {"softcap": 9}, {"deterministic": True}], ids=str
)
def test_what_changes_results_is_settled_without_a_clock(kernels, timer, options):
    assert runs_ours(kernels, **options)
    assert not timer


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"window": 3}], ids=str)
def test_very_many_very_short_sequences_keep_sdpa(kernels, timer, monkeypatch, options):
    monkeypatch.setattr(kernel_choice, "_MAX_SPARSE_TILES", 1)
    timer.times = (50.0, 100.0)

    assert [runs_ours(kernels, queries=queries, **options) for queries in (32, 33)] == [False, True]
    assert [runs_ours(kernels, width=128, queries=queries, **options) for queries in (16, 17)] == [False, True]
    assert runs_ours(kernels, softcap=9, **options) and runs_ours(kernels, deterministic=True, **options)


def test_deterministic_mode_overrides_an_earlier_timing(kernels, timer):
    assert not runs_ours(kernels)
    torch.use_deterministic_algorithms(True)
    try:
        assert runs_ours(kernels)
    finally:
        torch.use_deterministic_algorithms(False)


def test_other_types_and_head_sizes_keep_sdpa(flash):
    assert [runs_ours(flash), runs_ours(flash, FP32), runs_ours(flash, width=36)] == [True, False, False]


def test_the_variable_overrides_the_choice(kernels, timer, monkeypatch):
    monkeypatch.setenv("MFUSE_ATTENTION", "mfuse")
    assert runs_ours(kernels)
    monkeypatch.setenv("MFUSE_ATTENTION", "sdpa")
    assert not runs_ours(kernels, dropout_p=0.1)
    assert not timer
    monkeypatch.setenv("MFUSE_ATTENTION", "fast")
    with pytest.raises(ValueError, match="MFUSE_ATTENTION must be auto, mfuse or sdpa, not 'fast'"):
        runs_ours(kernels)


def test_asking_sdpa_for_its_math_backend_turns_ours_off(flash):
    with sdpa_kernel(SDPBackend.MATH):
        assert not runs_ours(flash)


def test_a_selective_checkpoint_is_asked_about_plain_attention(kernels, timer):
    asked, before = [], ops.launch_counts()

    def policy(_context, op, *_args, **_kwargs):
        asked.append(str(op))
        return CheckpointPolicy.MUST_SAVE if "attention" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    inputs = inputs_of(kernels, BF16).values()
    contexts = partial(create_selective_checkpoint_contexts, policy)
    checkpoint(ops.attention, *inputs, use_reentrant=False, context_fn=contexts).sum().backward()

    assert any("scaled_dot_product" in name for name in asked)
    assert ops.launch_counts() == before


def test_real_timing_leaves_no_trace(gpu, undecided, choices):
    inputs = inputs_of(gpu, BF16, heads=8, key_heads=2, queries=2048)

    def step():
        torch.cuda.reset_peak_memory_stats()
        before = collections.Counter(ops.launch_counts())
        mixed = checkpoint(lambda *all: ops.attention(*all, causal=True), *inputs.values(), use_reentrant=False)
        torch.autograd.grad(mixed, list(inputs.values()), torch.ones_like(mixed))
        return collections.Counter(ops.launch_counts()) - before, torch.cuda.max_memory_allocated()

    state = torch.cuda.get_rng_state()
    (first_launches, first_peak), (launches, peak) = step(), step()

    assert " us against " in choices[-1].note
    assert first_launches == launches
    assert first_peak < 1.5 * peak  # the loser's workspace may be the larger
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_nothing_is_timed_under_a_profiler(gpu, undecided, choices):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert runs_ours(gpu)

    assert "not timed" in choices[-1].note
