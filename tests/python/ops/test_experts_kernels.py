"""What only the experts' kernels have: tiles, the ends of rows within them, and the sort."""

import collections

import pytest
import torch
from experts_cases import FORMS, GEMMS, ROUTING, assert_same, check, draw, each_entry, each_form, ours, passes
from op_target import BF16, FP16

from mfuse import ops
from mfuse.ops.experts.routing import route, route_in_pytorch

pytestmark = pytest.mark.usefixtures("epilogues_at_any_size")  # skips on a GPU that is no Hopper
WEIGHTS = ("weight", "up_weight", "down_weight")
each_layout = pytest.mark.parametrize("transposed", [False, True], ids=["as linear", "transposed"])


def laid_out(inputs, transposed):
    return {name: each.mT.contiguous().mT if transposed and name in WEIGHTS else each for name, each in inputs.items()}


def with_counts(on, inputs, counts):
    """Gives each expert so many rows, and the rest to other ranks."""
    counts = torch.tensor(counts)
    if "counts" in inputs:
        return inputs | {"counts": counts.to(on.device)}
    shape = inputs["expert_ids"].shape
    ids = torch.arange(len(counts) + 1).repeat_interleave(torch.cat([counts, shape.numel() - counts.sum(0, True)]))
    return inputs | {"expert_ids": ids[torch.randperm(len(ids))].view(shape).to(on.device)}


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(1, 1, 1), (33, 3, 5), (700, 2, 31), (300, 8, 70)])
def test_the_sort_is_pytorchs_stable_one(kernels, tokens, top_k, experts):
    shape = (tokens * (331 if kernels.device == "cuda" else 1), top_k)
    ids, weights = kernels.integers(experts + 2, shape) - 1, kernels.normal(shape, BF16)

    with kernels.launching(["route"]):
        found = route(ids, weights, experts)

    expected = route_in_pytorch(ids, weights, experts, BF16)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


@each_form
@each_layout
def test_weights_are_read_in_place_and_their_gradients_laid_out_alike(kernels, monkeypatch, form, transposed):
    inputs = laid_out(draw(kernels, form, BF16), transposed)
    results = check(kernels, form, inputs, kernels=GEMMS)
    monkeypatch.setattr(torch.Tensor, "clone", None)

    assert_same(passes(form, inputs)["output 0"], results["output 0"])
    assert all(results[f"gradient of {name}"].stride() == inputs[name].stride() for name in inputs.keys() & WEIGHTS)


@pytest.mark.parametrize(
    ("learned", "launches"),
    {
        "x": {"experts_hidden_grad", "experts_linear", "combine"},
        "routing_weights": {"experts_hidden_grad", "routing_grad"},
        "weight": {"experts_hidden_grad", "experts_weight_grad"},
        "up_bias": {"experts_hidden_grad", "expert_sums"},
        "down_weight": {"experts_hidden_grad", "experts_weight_grad"},
        "down_bias": {"expert_sums"},
    }.items(),
)
def test_what_is_frozen_costs_no_launch(kernels, learned, launches):
    inputs = draw(kernels, "separate", BF16)
    inputs = {name: each.detach().requires_grad_(name == learned) for name, each in inputs.items()}
    check(kernels, "separate", inputs)
    out = ours(**inputs, **FORMS["separate"])
    before = collections.Counter(ops.launch_counts())

    out.backward(out.detach())

    assert collections.Counter(ops.launch_counts()) - before == dict.fromkeys(launches, 1)


@each_form
def test_without_gradients_the_result_is_the_same(kernels, form):
    inputs = draw(kernels, form, BF16, hidden=264)

    with torch.no_grad(), kernels.launching(GEMMS[:2]):
        out = ours(**inputs, **FORMS[form])

    assert_same(out, check(kernels, form, inputs)["output 0"])


@each_form
@each_entry
@each_layout
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_rows_that_end_anywhere_in_a_tile(gpu, form, is_sorted, transposed, dtype):
    counts = [0, 1, 7, 8, 63, 64, 65, 0, 0, 128, 129, 192, 255, 256, 257, 2500, 0]
    inputs = draw(gpu, form, dtype, is_sorted, tokens=4000, width=328, hidden=392, experts=len(counts))

    check(gpu, form, laid_out(with_counts(gpu, inputs, counts), transposed), kernels=GEMMS)


@each_entry
@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 30000, "width": 8, "hidden": 8, "experts": 300},
        {"tokens": 2000, "width": 2880, "hidden": 1408, "experts": 6},
        {"tokens": 1, "width": 64, "hidden": 64, "experts": 2},
    ],
    ids=["one k-block a tile", "odd widths", "one token"],
)
def test_sizes(gpu, is_sorted, sizes):
    inputs = draw(gpu, "halves", BF16, is_sorted, **sizes)
    if sizes["tokens"] == 1:
        inputs = with_counts(gpu, inputs, [0, 1])

    check(gpu, "halves", inputs, kernels=GEMMS)

    assert_same(passes("halves", inputs), passes("halves", inputs))


@each_entry
def test_an_infinity_stays_with_its_expert(gpu, is_sorted):
    inputs = with_counts(gpu, draw(gpu, "halves", BF16, is_sorted, experts=3), [10, 11, 12])
    clean = passes("halves", inputs)
    inputs["bias"].detach()[1] = torch.inf

    results = both_weight_grads(inputs, clean["output 0"].cos())

    for name, grad in results.items():
        assert not grad[1].isfinite().all()
        assert_same(grad[::2], clean[f"gradient of {name}"][::2])


def both_weight_grads(inputs, out_grad):
    names = ("weight", "down_weight")
    grads = torch.autograd.grad(ours(**inputs, **FORMS["halves"]), [inputs[name] for name in names], out_grad)
    return dict(zip(names, grads, strict=True))


def test_counts_that_make_no_sense_stay_inside_the_rows(gpu):
    inputs = draw(gpu, "halves", BF16, True, experts=3)
    fitting = passes("halves", with_counts(gpu, inputs, [0, 5, len(inputs["x"]) - 5]))

    assert_same(passes("halves", with_counts(gpu, inputs, [-3, 8, 10**6])), fitting)


def test_offsets_past_2_to_the_31(gpu):
    tokens, width, experts = 2**17 + 4096, 2048, 8
    x = torch.randn(tokens, width, device="cuda", dtype=BF16).requires_grad_()
    inputs = draw(gpu, "plain", BF16, width=width, experts=experts)
    weights = {name: inputs[name] for name in inputs.keys() & WEIGHTS}
    ids = torch.arange(experts, device="cuda").expand(tokens, -1)
    scores = torch.rand(tokens, experts, device="cuda").requires_grad_()

    def last_rows(first):
        out = ours(x=x[first:], expert_ids=ids[first:], routing_weights=scores[first:], **weights, activation="gelu")
        return [each[-100:].clone() for each in (out, *torch.autograd.grad(out, (x, scores), out.detach()))]

    assert ids.numel() * width > 2**31
    assert_same(last_rows(0), last_rows(tokens - 100))


def test_a_cuda_graph_follows_a_new_routing(gpu):
    inputs, graph = draw(gpu, "clamped", BF16, tokens=500), torch.cuda.CUDAGraph()
    passes("clamped", inputs)
    with gpu.launching(ROUTING + GEMMS), torch.cuda.graph(graph):
        results = passes("clamped", inputs)

    inputs["expert_ids"].copy_(inputs["expert_ids"].flip(0) // 2)
    graph.replay()

    assert_same(results, passes("clamped", inputs))
