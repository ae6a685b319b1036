"""After a few shapes have been recorded, others are replayed without a recording, and compute the same."""

import os

import pytest
import torch
from autograd_models import WIDTH, Adapted, PostNorm, Stack, assert_near, learned, twins
from torch.autograd import forward_ad
from training_runs import MODES, adapt

import mfuse
from families import watch_families
from mfuse.fusion.replay import family, program_cache
from mfuse.fusion.replay.fit import Fit, Misfit, Sample
from zoo import SPECIMENS, make_batch
from zoo.agreement import assert_steps_identical, run_step
from zoo.hugging_face import loss_and_logits

pytestmark = [pytest.mark.usefixtures("nothing_held_back"), pytest.mark.filterwarnings("error:mfuse")]
SAMPLED = (3, 4, 9, 5, 6, 8)  # the first has a graph of its own


@pytest.fixture
def served(monkeypatch):
    return watch_families(monkeypatch)


def states(device, length, batch=2):
    generator = torch.Generator().manual_seed(length)
    return torch.randn(batch, length, WIDTH, generator=generator).to(device).requires_grad_()


def gradients(model, x):
    torch.manual_seed(0)
    return torch.autograd.grad(model(x).sin().sum(), [x, *learned(model)])


def penalty(model, x):
    (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *learned(model)])


def after_samples(model, device, lengths=SAMPLED):
    for length in lengths:
        gradients(model, states(device, length))
    return model


def op_by_op():
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def why_not_replayed(model):
    return " ".join(record["reason"] for record in mfuse.explain(model).to_dict()["not_replayed"])


def fit_of(function, lengths):
    return Fit.of([Sample([1, length, length**2], [7, function(length)]) for length in lengths])


def number_for(fit, length, reach=4):
    terms = fit.terms_for([1, length, length**2], reach)
    return terms and terms[fit.number_terms[1]]


def test_a_fit_needs_two_samples_to_spare_and_vouches_only_for_their_kind():
    def triangle(length):
        return length * (length + 1) // 2

    assert fit_of(triangle, [10, 11, 13, 17]) is None
    fit = fit_of(triangle, [10, 11, 13, 15, 20])
    assert [number_for(fit, length) for length in (4, 5, 12, 40, 41)] == [None, 15, 78, 820, None]
    assert [number_for(fit, length, reach=1) for length in (9, 12, 21)] == [None, 78, None]
    aligned = fit_of(triangle, [8, 16, 32, 40, 48])
    assert [number_for(aligned, length) for length in (24, 25, 28)] == [300, None, None]


@pytest.mark.parametrize("function", [lambda n: -(-n // 8) * 8, lambda n: min(n, 15), lambda n: n % 2, lambda n: n**3])
def test_what_is_no_such_polynomial_does_not_fit(function):
    with pytest.raises(Misfit):
        fit_of(function, [10, 11, 13, 17, 20])


def test_a_lone_batch_of_another_size_proves_nothing_about_that_size():
    def sample(batch, length):
        return Sample([1, batch, length, batch * length], [batch * length])

    fit = Fit.of([*(sample(4, length) for length in (5, 6, 7, 9)), sample(3, 6), sample(3, 9)])

    assert fit.terms_for(sample(4, 8).features, 4) and not fit.terms_for(sample(3, 8).features, 4)


def test_two_batch_sizes_prove_nothing_about_a_third():
    def sample(batch, length):
        return Sample([1, batch, length, batch * length], [batch**2])

    fit = Fit.of([sample(batch, length) for batch in (2, 3) for length in (5, 6, 7, 9)])

    assert fit.terms_for(sample(3, 8).features, 4) and not fit.terms_for(sample(4, 8).features, 4)


@pytest.mark.parametrize("way", ["plain", "checkpoint"])
def test_new_lengths_and_batch_sizes_have_the_bits_and_masks_of_the_ops(way, kernel_device, served):
    model = mfuse.fuse(Stack(Adapted, 0.3, way=way).to(kernel_device))
    for batch, length in (2, 3), (3, 4), (2, 9), (4, 5), (2, 6), (3, 8), (4, 7), (5, 3), (4, 4), (2, 5):
        gradients(model, states(kernel_device, length, batch))
    served.clear()

    for batch, length in (3, 7), (6, 2), (2, 11):
        x = states(kernel_device, length, batch)
        found = gradients(model, x)
        with op_by_op():
            model.way = "plain"
            torch.testing.assert_close(found, gradients(model, x), rtol=0, atol=0 if x.is_cpu else 1e-5)
            model.way = way
    assert len(served) == 3


def test_while_families_are_held_back_rare_shapes_run_op_by_op(kernel_device, served, monkeypatch):
    monkeypatch.setattr("mfuse._runtime.held_back.allows", lambda *_: False)
    fused, eager = twins(Stack(PostNorm), kernel_device)
    x = states(kernel_device, 7)

    assert_near(gradients(after_samples(fused, kernel_device), x), gradients(eager, x))
    assert not served and "not yet tested on a GPU" in why_not_replayed(fused)


def test_lora_with_padding_and_checkpointing(kernel_device, served, captures):
    def step(model, batch):
        return loss_and_logits(model(batch.tokens, attention_mask=batch.is_real.long(), labels=batch.labels))

    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = SPECIMENS["qwen3-sdpa"].build(kernel_device, head_dim=8, **sizes).bfloat16()
        model.gradient_checkpointing_enable(MODES["non-reentrant"])
        return mfuse.fuse(adapt(model))

    model = build()
    for length in (5, 6, 7, 8, 9, 10):
        run_step(step, model, make_batch(kernel_device, seq=length), autocast=True)
    captures.clear(), served.clear()

    batch = make_batch(kernel_device, seq=11)
    found = run_step(step, model, batch, autocast=True)

    assert served and not captures and not why_not_replayed(model)
    expected = run_step(step, build(), batch, autocast=True)
    assert torch.equal(found.outputs["loss"], expected.outputs["loss"])
    assert_near(found.gradients.values(), expected.gradients.values(), 0 if kernel_device == "cpu" else 0.02)


def test_second_derivatives_batched_and_dual_gradients(kernel_device, served):
    fused, eager = twins(Stack(PostNorm), kernel_device)
    after_samples(fused, kernel_device), served.clear()

    def batched(model, x):
        out = model(x)
        return torch.func.vmap(lambda grad: torch.autograd.grad(out, x, grad))(
            torch.stack([x.detach(), x.detach().cos()])
        )

    def dual(model, x):
        out = model(x)
        with forward_ad.dual_level():
            (grad,) = torch.autograd.grad(out, x, forward_ad.make_dual(x.detach(), x.detach().cos()), create_graph=True)
            return [forward_ad.unpack_dual(grad).tangent]

    for length, derivative in (7, penalty), (10, batched), (11, dual):
        x = states(kernel_device, length)
        assert_near(derivative(fused, x), derivative(eager, x))
    assert len(served) == 3


class Pooling(PostNorm):
    def __init__(self):
        super().__init__()
        self.register_buffer("lengths", torch.tensor([2, 3]))

    def forward(self, x):
        return super().forward(x) + x.gather(1, (self.lengths - 1)[:, None, None].expand(-1, 1, WIDTH))


def test_a_second_derivative_of_code_that_would_fail_on_zeros(kernel_device, served):
    fused, eager = twins(Stack(Pooling), kernel_device)
    after_samples(fused, kernel_device, (*SAMPLED, 10)), served.clear()

    x = states(kernel_device, 7)
    assert_near(penalty(fused, x), penalty(eager, x))
    assert served


def test_a_choice_that_depends_on_the_rows_is_made_for_each_shape(kernel_device, epilogues_at_any_size, monkeypatch):
    monkeypatch.setattr("mfuse.ops.linear.mlp_epilogue.is_faster", lambda rows, *_: rows != 14)
    model = mfuse.fuse(Stack(PostNorm).to(kernel_device).bfloat16())

    def epilogues(length):
        before = mfuse.ops.launch_counts().get("mlp_backward", 0)
        gradients(model, states(kernel_device, length).bfloat16())
        return mfuse.ops.launch_counts().get("mlp_backward", 0) - before

    assert all(map(epilogues, SAMPLED))
    assert [epilogues(10), epilogues(7)] == [2, 0]


class Modulated(PostNorm):
    def __init__(self):
        super().__init__()
        self.vectors = torch.nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        scale, shift = self.vectors(x[:, :1]).chunk(2, -1)
        return super().forward(torch.nn.functional.layer_norm(x, (WIDTH,)) * (1 + scale) + shift)


def test_a_kernels_limit_holds_beyond_the_samples(kernel_device, served, monkeypatch):
    monkeypatch.setattr("mfuse._runtime.abi.MOST_SAMPLES", 10)
    monkeypatch.setattr("mfuse._runtime.backend.counted", lambda _, choice: choice)
    model = mfuse.fuse(Stack(Modulated).to(kernel_device))

    def is_served(batch):
        served.clear()
        gradients(model, states(kernel_device, 2, batch))
        return bool(served)

    assert [is_served(batch) for batch in (*SAMPLED, 10, 11)][-2:] == [True, False]


class Rounding(PostNorm):
    def forward(self, x):
        return super().forward(x) + x.shape[1] % 7 // 6


def test_a_model_that_rounds_a_size_is_not_guessed_at(kernel_device, served):
    fused, eager = twins(Stack(Rounding), kernel_device)
    after_samples(fused, kernel_device, (3, 4, 9, 5, 7, 8))

    x = states(kernel_device, 6)
    assert_near([fused(x)], [eager(x)])
    assert not served and "rounds or divides a size" in why_not_replayed(fused)


def test_a_failure_of_our_own_costs_only_the_replay(kernel_device, monkeypatch):
    monkeypatch.setattr(family._Family, "_lower", lambda *_: 1 / 0)
    fused, eager = twins(Stack(PostNorm), kernel_device)
    after_samples(fused, kernel_device)

    x = states(kernel_device, 7)
    assert_near(gradients(fused, x), gradients(eager, x))
    assert "ZeroDivisionError" in why_not_replayed(fused)


def test_a_profile_shows_the_work_of_each_shape(kernel_device, served):
    model, x = after_samples(mfuse.fuse(Stack(PostNorm).to(kernel_device)), kernel_device), states(kernel_device, 7)
    recorded = mfuse.fuse(Stack(PostNorm).to(kernel_device))

    def ranges(model):
        gradients(model, x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            gradients(model, x)
        return sorted(event.name for event in profile.events() if " bytes=" in event.name)

    assert ranges(model) == ranges(recorded) != [] and served


def test_a_shape_that_comes_often_is_recorded_after_all(kernel_device, recordings, monkeypatch):
    model = after_samples(mfuse.fuse(Stack(PostNorm).to(kernel_device)), kernel_device)
    monkeypatch.setattr(program_cache, "CALLS_TO_EARN_A_TAPE", 2)
    monkeypatch.setattr(program_cache, "_PATIENCE_WITH_A_FAMILY", 2)
    recordings.clear()

    counts = [len(recordings) for _ in range(4) if gradients(model, states(kernel_device, 7))]

    assert counts == [0, 0, 1, 1]


@pytest.mark.skipif(os.environ.get("MFUSE_TEST_LONG") != "1", reason="MFUSE_TEST_LONG=1 runs it")
@pytest.mark.filterwarnings("default:mfuse")
@pytest.mark.parametrize("name", [name for name in SPECIMENS if name != "gemma2-sdpa"])
def test_every_model_of_the_zoo(name, emulator, served, epilogues_at_any_size):
    specimen, kernel_device = SPECIMENS[name], "cpu"
    model = mfuse.fuse(specimen.build(kernel_device))
    for length in (6, 7, 12, 9, 8, 11, 13, 10, 14, 19, 17):
        torch.manual_seed(0)
        found = run_step(specimen.step, model, batch := make_batch(kernel_device, seq=length), autocast=True)

    with op_by_op():
        torch.manual_seed(0)
        assert_steps_identical(found, run_step(specimen.step, model, batch, autocast=True))
