"""`gated_delta_rule`, against the token-by-token recurrence in fp64."""

import contextlib
import copy
import itertools
import math
import os
import types
from functools import partial

import pytest
import torch
from accuracy_rule import assert_all_within_rule, both_passes, widened
from functorch.compile import aot_module_simplified, make_boxed_func
from op_target import BF16, FP16, FP32, FP64, Target, dtype_name
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mfuse
from delta_layers import modeling, use_our_rule
from mfuse import ops
from mfuse.ops.delta import rule as delta_rule
from mfuse.ops.delta.chunked import FAST, PLAIN

# Empty documents first, last and in a row; several in one chunk; one that is a whole chunk, and one over three.
DOCUMENTS = [0, 1, 2, 0, 0, 61, 64, 3, 140, 1, 0]


@pytest.fixture
def target(device):
    return Target(device, runs_kernels=False)


def boundaries(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def draw(target, length, dtype=FP64, *, batch=2, states=None, heads=(2, 4), sizes=(8, 12)):
    """The decays are weak, so that the state of one chunk matters in the next."""
    states, gates = batch if states is None else states, (batch, length, heads[1])
    inputs = {
        "q": target.normal((batch, length, heads[0], sizes[0]), dtype),
        "k": target.normal((batch, length, heads[0], sizes[0]), dtype),
        "v": target.normal((*gates, sizes[1]), dtype),
        "g": -target.normal(gates, FP64 if dtype == FP64 else FP32, mean=-5).exp(),
        "beta": target.normal(gates, dtype, mean=-2).sigmoid(),
    }
    if states:
        inputs["initial_state"] = target.normal((states, heads[1], *sizes), inputs["g"].dtype)
    return {name: tensor.requires_grad_() for name, tensor in inputs.items()}


def recurrence(q, k, v, g, beta, initial_state=None, scale=None, normalize=True):
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
    outs = [v[:, :0].transpose(1, 2)]
    for query, key, value, decay, rate in zip(
        *(x.unsqueeze(-2).unbind(1) for x in (q, k, v, g.exp()[..., None], beta[..., None])), strict=True
    ):
        state = decay * state
        state = state + key.mT * (rate * (value - key @ state))
        outs.append(query @ state)
    return torch.cat(outs, 2).transpose(1, 2) * (k.shape[3] ** -0.5 if scale is None else scale), state


def one_by_one(rule, lengths, initial_state=None, **tokens):
    results = []
    for index, (start, end) in enumerate(itertools.pairwise(boundaries(lengths).tolist())):
        state = None if initial_state is None else initial_state[index : index + 1]
        results.append(rule(**{name: x[:, start:end] for name, x in tokens.items()}, initial_state=state))
    outs, states = zip(*results, strict=True)
    return torch.cat(outs, 1), torch.cat(states)


def ours(**arguments):
    return ops.gated_delta_rule(**{"output_final_state": True, "use_qk_l2norm_in_kernel": True} | arguments)


def fallback(q, k, v, g, beta, initial_state=None):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    options = {"initial_state": initial_state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    with torch.autocast(q.device.type, BF16):
        return modeling("qwen3_5").torch_chunk_gated_delta_rule(q, k, v, g, beta, **options)


def out_grads(outputs):
    """The same values in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randint(-64, 64, out.shape, generator=generator) / 32).to(out) for out in outputs]


def results(function, inputs):
    return both_passes(function, inputs, out_grads)


def exact_results(function, inputs):
    return results(function, {name: widened(tensor) for name, tensor in inputs.items()})


def assert_same(found, expected, tolerance=1e-10):
    """Each error is relative to the largest value of its tensor."""
    assert found.keys() == expected.keys()
    for name, exact in expected.items():
        limit = tolerance * exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(found[name].double(), exact.double(), rtol=0, atol=limit, msg=f"{name}: {{}}".format)


# The values


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 200])
def test_is_the_recurrence(target, length, has_state):
    inputs = draw(target, length, states=2 * has_state)

    assert_same(results(ours, inputs), results(recurrence, inputs))


def test_takes_a_scale_and_keys_as_they_are_in_any_layout(target):
    inputs = draw(target, 128, heads=(3, 3))
    inputs["k"] = inputs["k"] / 3
    inputs = {name: x.transpose(1, -1).contiguous().transpose(1, -1) for name, x in inputs.items()}

    assert_same(
        results(partial(ours, scale=0.7, use_qk_l2norm_in_kernel=False), inputs),
        results(partial(recurrence, scale=0.7, normalize=False), inputs),
    )


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("lengths", [DOCUMENTS, [64, 0, 63, 1, 0], [1] * 66, [130]], ids=len)
def test_each_document_has_its_own_state(target, lengths, has_state):
    inputs = draw(target, sum(lengths), batch=1, states=len(lengths) * has_state)

    assert_same(
        results(partial(ours, cu_seqlens=boundaries(lengths, target.device)), inputs),
        results(partial(one_by_one, recurrence, lengths), inputs),
    )


def test_a_document_does_not_change_another_by_a_bit(target):
    inputs = draw(target, 140, FP32, batch=1, states=0)
    other = draw(target, 140, FP32, batch=1, states=0)
    changed = {name: torch.cat((other[name][:, :70], x[:, 70:]), 1) for name, x in inputs.items()}

    first, second = (ours(**each, cu_seqlens=boundaries([70, 70])) for each in (inputs, changed))

    assert torch.equal(first[0][:, 70:], second[0][:, 70:]) and torch.equal(first[1][1], second[1][1])


@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 5)])
def test_without_tokens_the_state_stays(target, batch, length):
    inputs = draw(target, length, batch=batch) | {"initial_state": target.leaf((batch, 4, 8, 12), FP64)}

    found = results(ours, inputs)

    assert found["output 0"].shape == inputs["v"].shape
    assert torch.equal(found["output 1"], inputs["initial_state"])
    assert torch.equal(found["gradient of initial_state"], out_grads([found["output 0"], found["output 1"]])[1])


HARD = {
    "ordinary": lambda x: {},
    "decays near 1": lambda x: {"g": x["g"] * 1e-4},
    "decays near 0": lambda x: {"g": x["g"] * 500 - 5},
    "weak decays after strong ones": lambda x: {"g": x["g"].masked_fill(x["g"] < -0.03, -1e4)},
    "repeated keys": lambda x: {"k": x["k"][:, :1].expand_as(x["k"]), "beta": 1 - x["beta"] / 8},
    "repeated keys that reflect": lambda x: {"k": x["k"][:, :1].expand_as(x["k"]), "beta": 2 - x["beta"] / 8},
}


def assert_within_the_bar(inputs, lengths=None):
    each = (lambda rule: rule) if lengths is None else (lambda rule: partial(one_by_one, rule, lengths))
    found = results(partial(ours, cu_seqlens=lengths and boundaries(lengths)), inputs)
    exact = exact_results(each(recurrence), inputs)
    assert_all_within_rule(found, results(each(fallback), inputs), exact)
    # The fallback rounds its matmuls to bf16, so its error would hide a state of less than fp32.
    wide = [name for name, tensor in found.items() if tensor.dtype == FP32]
    assert_same({name: found[name] for name in wide}, {name: exact[name] for name in wide}, 1e-4)


@pytest.mark.parametrize("length", [1, 63, 65, 150])
@pytest.mark.parametrize("case", HARD)
def test_has_at_most_twice_the_error_of_transformers(target, case, length):
    inputs = draw(target, length, BF16)

    assert_within_the_bar(inputs | HARD[case](inputs))


class Tf32(TorchDispatchMode):
    """Rounds the factors of each matmul, as a GPU would."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first = {"bmm": 0, "baddbmm": 1}.get(func.overloadpacket.__name__.rstrip("_"), len(args))
        factors = [((x.view(torch.int32) + 0x1000) & -0x2000).view(FP32) for x in args[first : first + 2]]
        return func(*args[:first], *factors, *args[first + 2 :], **kwargs or {})


def test_with_tf32_repeated_keys_are_solved_as_well_as_by_substitution(monkeypatch):
    def inside_the_operator(parts, q, k, v, g, beta, initial_state):
        return delta_rule._run(parts, q, k, v, g, beta, initial_state, None, None, True, True)

    inputs = draw(Target("cpu", runs_kernels=False), 150, FP32)
    inputs |= HARD["repeated keys that reflect"](inputs)
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", types.SimpleNamespace(fp32_precision="tf32"))

    with Tf32():
        found, plain = (results(partial(inside_the_operator, parts), inputs) for parts in (FAST, PLAIN))

    for name, exact in exact_results(recurrence, inputs).items():
        assert (found[name] - exact).norm() < 1.3 * (plain[name] - exact).norm(), name  # without refinement, 2 times


def test_packed_documents_have_at_most_twice_that_error(target):
    lengths = [length for length in DOCUMENTS if length]

    assert_within_the_bar(draw(target, sum(lengths), BF16, batch=1, states=len(lengths)), lengths)


def test_the_error_does_not_grow_along_a_long_sequence(target):
    inputs = draw(target, 32768 if os.environ.get("MFUSE_TEST_LONG") else 4096, BF16, batch=1, heads=(1, 2))

    assert_within_the_bar(inputs | {"g": inputs["g"] / 100, "beta": inputs["beta"] / 100})


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=dtype_name)
@pytest.mark.parametrize("log_decay", [-1e9, torch.finfo(FP32).min, -math.inf])
def test_a_decay_of_zero_forgets_the_state(target, log_decay, dtype):
    inputs = draw(target, 140, dtype)
    inputs["g"] = inputs["g"].index_fill(1, torch.tensor([5, 6, 40, 63, 128], device=target.device), log_decay)

    assert_same(results(ours, inputs), exact_results(recurrence, inputs), max(torch.finfo(dtype).eps, 1e-5))


# Autograd


@pytest.mark.parametrize("learned", ["q", "k", "v", "g", "beta", "initial_state"])
@pytest.mark.parametrize("result", [0, 1])
def test_one_result_gives_one_input_its_gradient(target, result, learned):
    inputs = {name: x.detach().requires_grad_(name == learned) for name, x in draw(target, 66).items()}
    if (result, learned) == (1, "q"):
        assert torch.autograd.grad(ours(**inputs)[1].sum(), inputs["q"], allow_unused=True) == (None,)
    else:
        assert_same(*(results(lambda rule=rule, **x: rule(**x)[result], inputs) for rule in (ours, recurrence)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_may_be_several_arguments(target, create_graph):
    inputs = draw(target, 70, heads=(2, 2), sizes=(8, 8))
    x = inputs["q"]

    found, expected = (
        torch.autograd.grad(rule(**inputs | {"k": x, "v": 2 * x})[0].square().sum(), x, create_graph=create_graph)
        for rule in (ours, recurrence)
    )

    torch.testing.assert_close(found, expected)


def test_the_results_may_be_changed_in_place(target):
    inputs = draw(target, 70, batch=1)

    found = results(lambda **x: tuple(result.mul_(2) for result in ours(**x)), inputs)

    assert_same(found, {name: 2 * value for name, value in results(ours, inputs).items()})


def test_second_derivatives(target):
    def gradients(rule, **inputs):
        loss = sum(result.square().sum() for result in rule(**inputs))
        return torch.autograd.grad(loss, list(inputs.values()), create_graph=True)

    lengths = [3, 0, 130]
    inputs = draw(target, sum(lengths), batch=1, states=3)

    assert_same(
        results(partial(gradients, partial(ours, cu_seqlens=boundaries(lengths))), inputs),
        results(partial(gradients, partial(one_by_one, recurrence, lengths)), inputs),
    )


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def batched_gradients(function, x):
    out = function(x)
    return torch.autograd.grad(out, x, torch.stack((out.sin(), out.cos())), is_grads_batched=True)


TRANSFORMS = {
    "forward mode": forward_mode,
    "batched gradients": batched_gradients,
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).square().sum())(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack((x, x.cos()))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(target, transform):
    inputs = draw(target, 70)

    found, expected = (
        TRANSFORMS[transform](lambda k, rule=rule: rule(**inputs | {"k": k})[0], inputs["k"])
        for rule in (ours, recurrence)
    )

    torch.testing.assert_close(found, expected)


def test_only_the_inputs_are_kept_for_the_backward_pass(target):
    inputs, kept = draw(target, 130, BF16), []

    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()), lambda _: None):
        _, state = ops.gated_delta_rule(**inputs)

    assert state is None
    assert sorted(kept) == sorted(x.data_ptr() for x in inputs.values())


def checkpointed(reentrant, **inputs):
    return checkpoint(lambda *x: ours(**dict(zip(inputs, x, strict=True))), *inputs.values(), use_reentrant=reentrant)


class Observer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("setting", ["autocast", "a dispatch mode", "checkpoint", "reentrant checkpoint"])
def test_these_change_no_bit(target, setting):
    def run(function):
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        outputs = function(**leaves)
        torch.autograd.backward(outputs, out_grads(outputs))
        return [*outputs, *(x.grad for x in leaves.values())]

    inputs = draw(target, 130, FP32)
    contexts = {"autocast": torch.autocast(target.device, BF16), "a dispatch mode": Observer()}

    with contexts.get(setting, contextlib.nullcontext()):
        found = run(ours if setting in contexts else partial(checkpointed, "reentrant" in setting))

    torch.testing.assert_close(found, run(ours), rtol=0, atol=0)


# Graphs and launches


def test_one_small_graph_for_each_pass_serves_all_lengths_and_documents(target):
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = partial(aot_module_simplified, fw_compiler=keep, bw_compiler=keep)
    compiled = torch.compile(lambda **x: ours(**x), fullgraph=True, dynamic=True, backend=backend)
    for lengths in ([30, 0, 70, 1, 9], [3, 4], [64, 64, 128]):
        inputs = draw(target, sum(lengths), BF16, batch=1, states=len(lengths))
        inputs["cu_seqlens"] = boundaries(lengths, target.device)
        assert_same(results(compiled, inputs), results(ours, inputs), 0)
    torch.compiler.reset()

    targets = [str(node.target) for graph in graphs for node in graph.graph.nodes]
    assert len(graphs) == 2 and not any("mm" in name for name in targets)
    assert [name.split(".")[1] for name in targets if "mfuse" in name] == [
        "gated_delta_rule",
        "gated_delta_rule_backward",
    ]


@pytest.mark.parametrize("wants_final", [False, True])
def test_the_fake_results_are_laid_out_as_the_real_ones(target, wants_final):
    inputs = (*draw(target, 70, BF16).values(), None, None, True, wants_final)
    plain = [x.detach() if torch.is_tensor(x) else x for x in inputs]
    forward, backward = torch.ops.mfuse.gated_delta_rule, torch.ops.mfuse.gated_delta_rule_backward
    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))

    check(forward, inputs)
    check(backward, (*out_grads(forward(*plain)), [True] * 6 + [False] * 4, *plain))


def test_a_chunk_costs_two_ops_in_each_pass_and_the_host_reads_no_value():
    def count(length):
        # Meta tensors have no values. For them, and for a dispatch mode, the operator would hide its ops.
        inputs = list(draw(Target("meta", runs_kernels=False), length, BF16, batch=1, states=3).values())
        with Observer() as observer:
            outputs = delta_rule._run(FAST, *inputs, boundaries([1, 9, length - 10], "meta"), None, True, True)
            torch.autograd.grad(outputs, inputs, outputs)
        assert not any("solve" in str(op) for op in observer.ops)  # which may be a launch for each chunk and head
        return sum(not op.is_view for op in observer.ops)

    assert count(7 * 64) - count(3 * 64) == 4 * 2 * 2


def peak_bytes(rule, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        out, _ = rule(*inputs, use_qk_l2norm_in_kernel=True)
        torch.autograd.grad(out, inputs, out.detach())
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def test_both_passes_take_no_more_memory_than_those_of_transformers():
    drawn = draw(Target("cpu", runs_kernels=False), 1024, BF16, batch=1, heads=(2, 2), sizes=(128, 128))
    inputs = [drawn[name] for name in ("q", "k", "v", "g", "beta")]

    theirs = peak_bytes(modeling("qwen3_5").torch_chunk_gated_delta_rule, inputs)

    assert 0 < peak_bytes(ops.gated_delta_rule, inputs) <= theirs


# In a model


def layer_of(family, device):
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8, "value_head_dim": 12}
    name = {"qwen3_5": "Qwen3_5", "qwen3_next": "Qwen3Next"}[family]
    config = getattr(modeling(family), name + ("TextConfig" if family == "qwen3_5" else "Config"))
    torch.manual_seed(0)
    config = config(hidden_size=32, **{f"linear_{key}": size for key, size in sizes.items()})
    layer = getattr(modeling(family), name + "GatedDeltaNet")(config, 0)
    layer.A_log.data -= 7  # as they start, the decays are too strong for a state to last a chunk
    return layer.to(device)


def layer_results(layer, x):
    def call(x, **weights):
        return torch.func.functional_call(layer, weights, x)

    return results(call, {"x": x, **dict(layer.named_parameters())})


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_takes_the_place_of_the_fallback_in_a_layer(target, monkeypatch, family):
    layer, x = layer_of(family, target.device), target.leaf((2, 150, 32), FP32)
    expected = layer_results(layer, x)

    use_our_rule(monkeypatch, family)
    found = layer_results(layer, x)

    assert_same(found, expected, 1e-4)
    assert not torch.equal(found["output 0"], expected["output 0"])


def test_a_model_that_calls_it_can_be_fused(kernel_device, monkeypatch):
    use_our_rule(monkeypatch, "qwen3_5")
    layers = [torch.nn.Sequential(torch.nn.RMSNorm(32), layer_of("qwen3_5", "cpu")) for _ in range(2)]
    model = torch.nn.Sequential(*layers).to(kernel_device)
    fused = mfuse.fuse(copy.deepcopy(model))

    for _ in range(3):
        x = torch.randn(1, 70, 32, device=kernel_device)
        found, expected = (torch.autograd.grad(each(x).square().sum(), each.parameters()) for each in (fused, model))
        assert_same(dict(enumerate(found)), dict(enumerate(expected)), 1e-4)
    assert mfuse.explain(fused).to_dict()["coverage"]["captured"] == len(layers)


# Wrong arguments


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("q", torch.zeros(1, 5, 16), ValueError),
        ("q", torch.zeros(1, 5, 2, 8, dtype=torch.long), TypeError),
        ("k", torch.zeros(1, 5, 4, 8), ValueError),
        ("k", torch.zeros(1, 5, 2, 8, device="meta"), ValueError),
        ("v", torch.zeros(1, 5, 3, 12), ValueError),
        ("v", torch.zeros(1, 4, 5, 12), ValueError),
        ("g", torch.zeros(1, 5, 4, 8), ValueError),
        ("g", None, TypeError),
        ("beta", torch.zeros(1, 5, 2), ValueError),
        ("scale", torch.ones(()), TypeError),
        ("initial_state", torch.zeros(1, 4, 12, 8), ValueError),
        ("cu_seqlens", [0, 5], TypeError),
        ("cu_seqlens", torch.tensor([0.0, 5.0]), TypeError),
        *(("cu_seqlens", torch.tensor(x), ValueError) for x in ([0], [[0, 5]], [1, 5], [0, 4], [0, 6], [0, 3, 2, 5])),
    ],
)
def test_an_error_names_the_wrong_argument(name, value, error):
    inputs = draw(Target("cpu", runs_kernels=False), 5, FP32, batch=1, states=0)

    with pytest.raises(error, match=f"^{name} "):
        ours(**inputs | {name: value})


def test_packed_documents_need_one_row_and_a_state_each(target):
    with pytest.raises(ValueError, match=r"^cu_seqlens .* one row"):
        ours(**draw(target, 5), cu_seqlens=boundaries([2, 3]))
    with pytest.raises(ValueError, match=r"^initial_state must have shape \(2, "):
        ours(**draw(target, 5, batch=1), cu_seqlens=boundaries([2, 3]))
