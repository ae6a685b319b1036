"""The delta rule's kernels, against the recurrence in fp64: at most twice the error of transformers' fallback."""

import math
from functools import partial

import pytest
import torch
from accuracy_rule import assert_all_within_rule
from op_target import BF16, FP32, Target
from tensor_layouts import LAYOUTS
from test_cuda_graphs import capture
from test_delta_rule_op import (
    DOCUMENTS,
    HARD,
    boundaries,
    draw,
    exact_results,
    fallback,
    one_by_one,
    ours,
    recurrence,
    results,
)

pytestmark = pytest.mark.usefixtures("nothing_held_back")
KERNELS = ("delta_rule_forward", "delta_rule_backward")


def drawn(target, length, **options):
    """The emulator gets narrow heads. There are enough of them that the largest error is not luck."""
    sizes = (128, 128) if target.device == "cuda" else (16, 8)
    return draw(target, length, BF16, **{"sizes": sizes, "heads": (4, 8)} | options)


def in_chunks(**inputs):
    """The recurrence's values in fp64, without its loop over tokens: test_delta_rule_op.py holds the two together."""
    return ours(**inputs)


def check(target, inputs, lengths=None, exact=in_chunks):
    each = (lambda rule: rule) if lengths is None else (lambda rule: partial(one_by_one, rule, lengths))
    with target.launching(KERNELS):
        found = results(partial(ours, cu_seqlens=lengths and boundaries(lengths, target.device)), inputs)
    assert_all_within_rule(found, results(each(fallback), inputs), exact_results(each(exact), inputs))


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_lengths(kernels, length, has_state):
    check(kernels, drawn(kernels, length, states=2 * has_state), exact=recurrence)


@pytest.mark.parametrize("case", HARD)
def test_hard_cases(gpu, case):
    inputs = drawn(gpu, 300)

    check(gpu, inputs | HARD[case](inputs))


def test_reflections_do_not_add_up_the_rounding_of_a_keys_length(emulator):
    inputs = drawn(Target("cpu", runs_kernels=True), 150, batch=1, states=1)
    inputs |= {name: 0 * inputs[name] for name in ("v", "g")}
    inputs |= {"k": inputs["k"][:, :1].expand_as(inputs["k"]), "beta": 0 * inputs["beta"] + 2}

    # An even number of reflections leaves the state as it was.
    torch.testing.assert_close(ours(**inputs)[1], inputs["initial_state"].float(), rtol=0, atol=0.01)


def test_a_state_that_underflows_leaves_the_gradients_finite(gpu):
    inputs = drawn(gpu, 256, states=2)
    tie = torch.tensor(0x8000, dtype=torch.int32).view(torch.float32)  # half of bf16's least number
    inputs |= {name: 0 * inputs[name] for name in ("g", "beta")}
    inputs["initial_state"] = torch.full_like(inputs["initial_state"], tie)

    assert all(each.isfinite().all() for each in results(ours, inputs).values())


@pytest.mark.parametrize("heads", [(8, 8), (2, 8), (1, 7)], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (128, 64), (64, 128), (96, 192), (8, 24), (128, 256)], ids=str)
def test_heads_and_their_sizes(gpu, sizes, heads):
    check(gpu, drawn(gpu, 333, sizes=sizes, heads=heads))


def test_the_error_does_not_grow_along_a_long_sequence(gpu):
    inputs = drawn(gpu, 32768, batch=1, heads=(1, 2))

    check(gpu, inputs | {"g": inputs["g"] / 100, "beta": inputs["beta"] / 100})


@pytest.mark.parametrize("has_state", [False, True])
def test_packed_documents(kernels, has_state):
    lengths = [length for length in DOCUMENTS if length]

    check(kernels, drawn(kernels, sum(lengths), batch=1, states=len(lengths) * has_state), lengths)


def test_an_empty_document_keeps_its_state_and_changes_no_other(kernels):
    inputs = drawn(kernels, sum(DOCUMENTS), batch=1, states=len(DOCUMENTS))
    is_full = torch.tensor(DOCUMENTS, device=kernels.device) > 0
    without = inputs | {"initial_state": inputs["initial_state"][is_full]}

    out, final = ours(**inputs, cu_seqlens=boundaries(DOCUMENTS))
    expected = ours(**without, cu_seqlens=boundaries([length for length in DOCUMENTS if length]))

    assert torch.equal(out, expected[0]) and torch.equal(final[is_full], expected[1])
    assert torch.equal(final[~is_full], inputs["initial_state"][~is_full])
    (grad,) = torch.autograd.grad(final.square().sum() / 2, inputs["initial_state"])
    assert torch.equal(grad[~is_full], final[~is_full])


@pytest.mark.parametrize("log_decay", [-1e9, -math.inf])
def test_a_decay_of_zero_forgets_the_state(kernels, log_decay):
    inputs = drawn(kernels, 140)
    inputs["g"] = inputs["g"].index_fill(1, torch.tensor([5, 6, 40, 63, 128], device=kernels.device), log_decay)

    found = results(ours, inputs)

    for name, exact in exact_results(recurrence, inputs).items():
        assert (found[name] - exact).norm() < 0.01 * exact.norm(), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_give_the_same_bits(kernels, layout):
    inputs = drawn(kernels, 70)
    inputs |= {"k": inputs["k"] / 12, "g": inputs["g"].to(BF16), "beta": inputs["beta"].to(FP32)}
    rule = partial(ours, use_qk_l2norm_in_kernel=False, scale=0.3)
    moved = {name: layout(x) if x.dim() == 4 else x.mT.contiguous().mT for name, x in inputs.items()}
    plain = {name: x.contiguous() for name, x in moved.items()}

    torch.testing.assert_close(results(rule, moved), results(rule, plain), rtol=0, atol=0)


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradients_of_one_result_and_their_own(kernels, result, create_graph):
    def gradients(rule, **inputs):
        learned = [x for name, x in inputs.items() if (result, name) != (1, "q")]
        with torch.enable_grad():
            return torch.autograd.grad(rule(**inputs)[result].square().sum(), learned, create_graph=create_graph)

    inputs = drawn(kernels, 20)
    wide = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    found, exact = gradients(ours, **inputs), gradients(recurrence, **wide)
    if create_graph:
        found, exact = (
            torch.autograd.grad(sum(x.double().square().sum() for x in grads), given["k"])
            for grads, given in ((found, inputs), (exact, wide))
        )

    for mine, theirs in zip(found, exact, strict=True):
        assert (mine - theirs).norm() < 0.03 * theirs.norm()


def test_a_cuda_graph_reads_new_boundaries_and_results_repeat_to_the_bit(gpu):
    inputs, cu_seqlens = drawn(gpu, 5000, batch=1, states=0), boundaries([100, 4000, 900], gpu.device)
    out_grad = gpu.normal(inputs["v"].shape, BF16)

    def run():
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        out, _ = ours(**leaves, cu_seqlens=cu_seqlens)
        return out, *torch.autograd.grad(out, list(leaves.values()), out_grad)

    graph, replayed = capture(gpu, KERNELS, run)
    cu_seqlens.copy_(boundaries([2500, 1, 2499]))
    graph.replay()

    torch.testing.assert_close(replayed, run(), rtol=0, atol=0)
