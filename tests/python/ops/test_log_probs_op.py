import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accuracy_rule import assert_accurate, both_passes, widened
from op_target import BF16, FP16, FP32, FP64, LOG_PROBS, every_dtype
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mfuse import ops
from mfuse._runtime import limits
from mfuse.ops.loss import row_summary
from mfuse.ops.loss.log_probs import score_rows

CLASSES, WIDTH = 101, 32


@pytest.fixture(autouse=True)
def _several_chunks_and_softmaxes(monkeypatch):
    monkeypatch.setattr(limits, "LOSS_CHUNK_TOKENS", 16)
    monkeypatch.setattr(row_summary, "_SOFTMAX_ELEMENTS", 5 * CLASSES)


def plain(hidden, weight, labels, bias=None, temperature=1.0, logit_scale=1.0, softcap=None):
    scores = F.linear(hidden, weight, bias)
    scores = scores.to(FP64 if scores.dtype == FP64 else FP32) * logit_scale
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) / temperature
    distribution, kept = torch.distributions.Categorical(logits=scores, validate_args=False), labels != -100
    return (
        distribution.log_prob(labels.clamp(min=0)).where(kept, 0),
        distribution.entropy().where(kept, 0),
        scores.argmax(-1).where(kept, -1),
    )


def inputs_of(target, dtype, frozen=False, tokens=(3, 20), classes=CLASSES):
    head = target.normal if frozen else target.leaf
    labels = target.integers(classes, tokens)
    labels[0, : tokens[1] // 3] = -100
    return {
        "hidden": target.leaf((*tokens, WIDTH), dtype),
        "weight": head((classes, WIDTH), dtype, std=2 * WIDTH**-0.5),
        "labels": labels,
        "bias": head((classes,), dtype),
    }


def check(target, inputs, outputs=slice(2), ours=ops.linear_log_probs, **options):
    def of(function):
        return lambda **given: tuple(function(**given, **options))[outputs]

    return assert_accurate(target, LOG_PROBS, of(ours), of(plain), inputs)


every_head = pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])


@every_dtype
@every_head
@pytest.mark.parametrize("outputs", [slice(1), slice(1, 2), slice(2)], ids=["log_probs", "entropy", "both"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "softcap": 3.0, "logit_scale": 1.5}], ids=["plain", "all"]
)
def test_results_and_gradients_meet_the_rule(target, dtype, frozen, outputs, options):
    check(target, inputs_of(target, dtype, frozen), outputs, **options)


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"logit_scale": -0.5}, {"softcap": 2.0}])
def test_each_option_alone_and_the_top_class(target, options):
    inputs = inputs_of(target, FP32, classes=128)
    del inputs["bias"]
    check(target, inputs, **options)
    assert torch.equal(ops.linear_log_probs(**inputs, **options).top1, plain(**inputs, **options)[2])


@every_dtype
def test_rows_that_take_several_turns_of_a_block(target, dtype):
    """In fp32, the error of a sum over so many classes depends on the GEMM's algorithm, so fp64 is the reference."""
    inputs = inputs_of(target, dtype, tokens=(1, target.rows(6)), classes=17003)
    inputs["labels"][0, -2:] = torch.tensor([0, 17002])
    if dtype != FP32:
        check(target, inputs, temperature=0.9)
        return
    wide = {name: widened(each) for name, each in inputs.items()}
    ours, exact = (
        both_passes(
            lambda function=function, **given: function(**given)[:2], given, lambda outs: [*map(torch.ones_like, outs)]
        )
        for function, given in ((ops.linear_log_probs, inputs), (plain, wide))
    )
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_of_equal_scores_the_first_is_the_top_class(target):
    """The ties lie in one pack, in one thread's packs, in several warps, and on both sides of 2^16."""
    ties = torch.tensor([[9, 10], [8, 8200], [4000, 8200], [65530, 65540], [65536, 69000], [70000, 70000]])
    logits = -1 - target.normal((len(ties), 70001), BF16).abs()  # the padding's zeros would be larger
    logits.scatter_(1, ties.to(target.device), -0.5)
    hidden = torch.eye(len(ties), dtype=BF16, device=target.device)
    results = ops.linear_log_probs(hidden, logits.t().contiguous(), ties[:, 1].to(target.device))
    assert results.top1.tolist() == ties[:, 0].tolist()


def test_the_mean_score_and_the_sum_of_squared_probabilities(target):
    hidden, weight, labels, bias = inputs_of(target, FP32).values()
    _, summary = score_rows(hidden[1], weight, bias, labels[1], -100, row_summary.Scoring.of(0.7, 1.5, 3.0))
    scores = 3 * (F.linear(hidden[1], weight, bias) * 1.5 / 3).tanh() / 0.7
    torch.testing.assert_close(summary[:, row_summary.MEAN_SCORE], scores.mean(-1))
    torch.testing.assert_close(summary[:, row_summary.LOG_SUM_OF_SQUARES], scores.softmax(-1).square().sum(-1).log())


@every_head
def test_a_label_that_is_all_but_certain_keeps_its_loss_and_gradient(target, frozen):
    hidden = torch.tensor([[30.0, 0.0, -1.0]], device=target.device, requires_grad=True)
    weight = torch.eye(3, device=target.device, requires_grad=not frozen)
    log_probs = ops.linear_log_probs(hidden, weight, torch.tensor([0], device=target.device)).log_probs
    log_probs.sum().backward()
    others = [math.exp(-30), math.exp(-31)]
    assert log_probs.item() == pytest.approx(-sum(others), rel=1e-5, abs=0)
    assert hidden.grad[0].tolist() == pytest.approx([sum(others), -others[0], -others[1]], rel=1e-5, abs=0)


@every_head
def test_the_results_have_the_same_bits_without_gradients(target, frozen):
    inputs = inputs_of(target, BF16, frozen)
    with_gradients = ops.linear_log_probs(**inputs)
    with torch.no_grad():
        assert all(map(torch.equal, ops.linear_log_probs(**inputs), with_gradients))


def test_a_row_that_overflows_spoils_only_its_own_results_and_gradient(target):
    inputs = inputs_of(target, BF16, frozen=True)
    inputs["hidden"].data[1, 2, 3] = torch.inf
    log_probs, entropy, _ = ops.linear_log_probs(**inputs)
    log_probs.sum().backward()
    for each in (log_probs, entropy, inputs["hidden"].grad.sum(-1)):
        assert each.isnan().nonzero().tolist() == [[1, 2]]


@every_head
def test_a_cuda_graph_follows_new_labels(gpu, frozen):
    inputs = inputs_of(gpu, FP32, frozen)

    def both_passes():
        hidden = inputs["hidden"].detach().requires_grad_()
        weight = inputs["weight"].detach().requires_grad_(not frozen)
        results = ops.linear_log_probs(hidden, weight, inputs["labels"])
        grads = torch.autograd.grad(results.log_probs.sum(), [hidden] if frozen else [hidden, weight])
        return [each.detach() for each in (*results, *grads)]

    both_passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both_passes()
    inputs["labels"].copy_(inputs["labels"].flip(0))
    graph.replay()
    torch.testing.assert_close(replayed, both_passes(), rtol=1e-4, atol=1e-4)


def test_a_banned_class_adds_no_entropy(target):
    inputs = inputs_of(target, FP32)
    inputs["labels"].clamp_(max=89)
    inputs["bias"].data[90:] = -torch.inf
    ours = ops.linear_log_probs(**inputs)
    theirs = plain(**inputs | {name: inputs[name][:90] for name in ("weight", "bias")})
    learned = [inputs[name] for name in ("hidden", "weight", "bias")]
    torch.testing.assert_close(tuple(ours), theirs)
    torch.testing.assert_close(*(torch.autograd.grad((each[0] + each[1]).sum(), learned) for each in (ours, theirs)))


@every_head
@pytest.mark.parametrize("tokens", [(2, 5), (1, 0)], ids=["all ignored", "none"])
def test_without_labels_all_is_zero_whatever_the_rows_hold(target, frozen, tokens):
    inputs = inputs_of(target, FP32, frozen, tokens)
    inputs["labels"].fill_(-100)
    inputs["hidden"].data.fill_(torch.nan)
    log_probs, entropy, top1 = ops.linear_log_probs(**inputs)
    log_probs.backward(torch.full_like(log_probs, torch.inf))
    assert top1.shape == tokens
    assert (top1 == -1).all()
    assert not any(each.any() for each in (log_probs, entropy, inputs["hidden"].grad))
    assert inputs["weight"].grad is None if frozen else not inputs["weight"].grad.any()


@pytest.mark.parametrize(
    ("dtype", "frozen", "entropy_weight", "gemms"),
    [(BF16, True, None, 2), (BF16, True, 0.1, 4), (FP16, True, None, 3), (BF16, False, None, 4)],
)
def test_the_gemms_cover_only_labelled_rows(target, dtype, frozen, entropy_weight, gemms):
    inputs = inputs_of(target, dtype, frozen, classes=128)
    with FlopCounterMode(display=False) as counter:
        log_probs, entropy, _ = ops.linear_log_probs(**inputs)
        (log_probs if entropy_weight is None else log_probs + entropy_weight * entropy).sum().backward()
    assert counter.get_total_flops() == gemms * 2 * (inputs["labels"] != -100).sum() * 128 * WIDTH


@every_head
def test_autocast_sets_the_dtype_of_the_gemms(target, frozen):
    def under_autocast(function):
        def call(**inputs):
            with torch.autocast(target.device, BF16):
                return tuple(function(**inputs))[:2]

        return call

    inputs = inputs_of(target, FP32, frozen)
    results = assert_accurate(target, LOG_PROBS, under_autocast(ops.linear_log_probs), under_autocast(plain), inputs)
    assert (results["output 0"] - plain(**inputs)[0]).abs().max() > 1e-3


@every_head
@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: partial(checkpoint, function, use_reentrant=False),
        partial(torch.compile, backend="aot_eager", fullgraph=True),
    ],
    ids=["checkpointed", "compiled"],
)
def test_wrapped_calls_meet_the_rule(target, frozen, wrap):
    check(target, inputs_of(target, FP32, frozen), slice(1), wrap(ops.linear_log_probs), temperature=0.8)


@every_head
def test_second_batched_and_forward_derivatives(target, frozen):
    inputs = inputs_of(target, FP64, frozen, tokens=(1, 3), classes=5)
    tensors = inputs["hidden"][..., :4].detach().requires_grad_(), inputs["weight"][:, :4], inputs["bias"]

    def function(hidden, weight, bias):
        return tuple(ops.linear_log_probs(hidden, weight, inputs["labels"], bias, softcap=2.0, temperature=0.5))[:2]

    assert torch.autograd.gradcheck(function, tensors, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"ignore_index": -1}, ops.LabelError, "labels holds -100"),
    ],
)
def test_a_wrong_argument_is_named(target, change, error, message):
    with pytest.raises(error, match=message):
        ops.linear_log_probs(**inputs_of(target, FP32), **change)
