"""`ops.experts` and `ops.sorted_experts`, against a loop over the experts in PyTorch's own ops."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accuracy_rule import assert_accurate, both_passes
from experts_cases import (
    EXPERTS,
    FORMS,
    GEMMS,
    HIDDEN,
    ROUTING,
    TOKENS,
    TOP_K,
    WIDTH,
    assert_same,
    check,
    draw,
    each_entry,
    each_form,
    ours,
    passes,
    plain,
)
from op_target import BF16, FP16, FP32, FP64, Target, every_dtype
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from mfuse import ops
from mfuse.ops.activation import FUNCTIONS


@pytest.fixture
def on(target):
    return target


@pytest.fixture
def cpu():
    return Target("cpu", runs_kernels=False)


@pytest.fixture
def not_hopper(monkeypatch):
    monkeypatch.setattr("mfuse._runtime.backend._is_hopper", lambda _device: False)


@pytest.fixture(autouse=True)
def grouped_calls(monkeypatch):
    """Gives `grouped_mm` the demands and the unwritten results of its CUDA kernel. Lists each call's second operand."""
    calls, original = [], F.grouped_mm

    def strict(a, b, *, offs):
        assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0 and len(offs) < 1024
        calls.append(b)
        out = original(a, b, offs=offs)
        if b.dim() == 3:
            assert a.stride(1) == 1 and b.stride(0) * b.element_size() % 16 == 0
            unwritten = torch.arange(len(a), device=a.device)[:, None] >= offs[-1]
        else:
            assert a.stride(0) == b.stride(1) == 1
            unwritten = (offs.diff(prepend=offs.new_zeros(1)) == 0)[:, None, None]
        return out.masked_fill(unwritten, torch.nan)

    monkeypatch.setattr(F, "grouped_mm", strict)
    return calls


@every_dtype
@each_form
@each_entry
@pytest.mark.parametrize("biases", [False, True])
def test_accuracy(on, grouped_calls, form, dtype, is_sorted, biases):
    has_gemms = on.runs_kernels and dtype != FP32
    kernels = (() if is_sorted else ROUTING) + (GEMMS if has_gemms else ())

    check(on, form, draw(on, form, dtype, is_sorted, biases=biases), kernels=kernels)

    projections = 3 if form == "separate" else 2
    assert len(grouped_calls) == (0 if has_gemms else projections * (4 if biases and not on.runs_kernels else 3))


@each_form
@pytest.mark.usefixtures("not_hopper")
def test_other_gpus_have_our_routing_around_pytorchs_gemms(kernels, grouped_calls, form):
    check(kernels, form, draw(kernels, form, BF16), kernels=ROUTING)

    assert grouped_calls


@each_form
@each_entry
def test_in_fp64_it_is_the_same_function(on, form, is_sorted):
    inputs = draw(on, form, FP64, is_sorted)

    torch.testing.assert_close(passes(form, inputs), passes(form, inputs, plain), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", FUNCTIONS)
@pytest.mark.parametrize("form", ["plain", "halves"])
def test_each_activation(on, form, activation):
    check(on, form, draw(on, form, FP16 if on.runs_kernels else FP32), activation=activation)


def test_the_gradient_at_the_limit_is_that_of_clamp(on):
    inputs = draw(on, "clamped", FP64)
    inputs["weight"].detach().zero_()
    inputs["bias"].detach().sign_().mul_(FORMS["clamped"]["limit"])

    torch.testing.assert_close(passes("clamped", inputs), passes("clamped", inputs, plain))
    check(on, "clamped", {name: each.half() if each.requires_grad else each for name, each in inputs.items()})


ROUTINGS = {
    "one expert": lambda ids: torch.full_like(ids, EXPERTS - 1),
    "all on other ranks": lambda ids: ids + EXPERTS + 1,
    "far out of range": lambda ids: ids.where(ids != 2, 2**32 + 2),
    "int32, by column": lambda ids: ids.int().t().contiguous().t(),
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_uneven_routing(on, routing):
    inputs = draw(on, "separate", BF16)

    check(on, "separate", inputs | {"expert_ids": ROUTINGS[routing](inputs["expert_ids"])})


@each_entry
@pytest.mark.parametrize("tokens", [0, 1])
def test_few_tokens(on, tokens, is_sorted):
    inputs = draw(on, "clamped", FP32, is_sorted, tokens=tokens)
    if is_sorted:
        inputs["counts"] = torch.tensor([0, 0, tokens, 0, 0], device=on.device, dtype=torch.int32)
    else:
        inputs["expert_ids"][:, 0] = 2

    torch.testing.assert_close(passes("clamped", inputs), passes("clamped", inputs, plain))


@pytest.mark.parametrize("width", [WIDTH, 7], ids=["grouped", "loop"])
@each_entry
def test_what_belongs_to_no_expert_is_not_read(on, is_sorted, width):
    inputs = draw(on, "clamped", BF16, is_sorted, width=width)
    if is_sorted:
        unread = torch.arange(TOKENS, device=on.device) >= inputs["counts"].sum()
    else:
        inputs["expert_ids"][:2] = EXPERTS
        is_foreign = (inputs["expert_ids"] < 0) | (inputs["expert_ids"] >= EXPERTS)
        unread = is_foreign.all(1)
    clean = passes("clamped", inputs)
    out_grad = clean["output 0"].cos()
    out_grad[unread] = inputs["x"].detach()[unread] = torch.nan
    if not is_sorted:
        inputs["routing_weights"].detach()[is_foreign] = torch.nan

    assert unread.any()
    assert_same(both_passes(partial(ours, **FORMS["clamped"]), inputs, lambda _: [out_grad]), clean)


def test_tokens_may_have_any_axes_and_the_result_may_be_modified(on):
    inputs = draw(on, "halves", FP32, tokens=6)
    by_token = ("x", "expert_ids", "routing_weights")
    flat = ours(**inputs, **FORMS["halves"])

    batched = ours(**inputs | {name: inputs[name].view(2, 3, -1) for name in by_token}, **FORMS["halves"])
    single = ours(**inputs | {name: inputs[name][4] for name in by_token}, **FORMS["halves"])

    assert_same(batched, flat.view(2, 3, -1))
    torch.testing.assert_close(single, flat[4])
    assert_same(*(torch.autograd.grad(out.sum(), inputs["x"]) for out in (batched.mul_(2), flat * 2)))


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = {
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "every other column": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
    "padded rows": lambda tensor: F.pad(tensor, (0, 3))[..., :-3],
    "padded matrices": lambda tensor: F.pad(tensor.flatten(1), (0, 1))[:, :-1].view(tensor.shape),
    "unaligned start": shifted,
    "repeated": lambda tensor: tensor[:1].expand(tensor.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@each_entry
def test_any_strides(on, is_sorted, layout):
    inputs = draw(on, "separate", BF16, is_sorted)
    floats = {name: LAYOUTS[layout](tensor) for name, tensor in inputs.items() if tensor.is_floating_point()}

    check(on, "separate", inputs | floats, grad_layout=LAYOUTS[layout])


@pytest.mark.parametrize("sizes", [{"width": 20}, {"hidden": 3}], ids=str)
def test_sizes_that_the_grouped_gemm_refuses(on, sizes):
    check(on, "separate", draw(on, "separate", BF16, **sizes))


def test_more_experts_than_the_grouped_gemm_takes(on):
    inputs = draw(on, "plain", FP32, width=8, hidden=8, experts=1024, biases=False)
    ids = inputs.pop("expert_ids") % EXPERTS
    last = {name: inputs[name][-EXPERTS:] for name in ("weight", "down_weight")}

    out = ours(**inputs, expert_ids=ids + 1024 - EXPERTS, **FORMS["plain"])

    torch.testing.assert_close(out, plain(**inputs | last, expert_ids=ids, **FORMS["plain"]))


@pytest.mark.parametrize("layout", [torch.clone, LAYOUTS["transposed"]], ids=["as linear", "transposed"])
@pytest.mark.usefixtures("not_hopper")
def test_weights_are_read_in_place_and_their_gradients_laid_out_alike(on, grouped_calls, layout):
    inputs = draw(on, "clamped", BF16, biases=False)
    weights = {name: layout(inputs[name]) for name in ("weight", "down_weight")}

    results = passes("clamped", inputs | weights)

    assert {b.data_ptr() for b in grouped_calls if b.dim() == 3} == {each.data_ptr() for each in weights.values()}
    assert all(results[f"gradient of {name}"].stride() == each.stride() for name, each in weights.items())


@pytest.mark.parametrize(
    ("learned", "gemms"),
    {
        "x": 3,
        "routing_weights": 1,
        "weight": 2,
        "bias": 2,
        "up_weight": 2,
        "up_bias": 2,
        "down_weight": 1,
        "down_bias": 1,
    }.items(),
)
def test_what_is_frozen_costs_no_gemm(on, grouped_calls, learned, gemms):
    inputs = {name: each.detach().requires_grad_(name == learned) for name, each in draw(on, "separate", FP32).items()}

    check(on, "separate", inputs)

    assert len(grouped_calls) == 3 + gemms - (on.runs_kernels and "bias" in learned)


@each_entry
@pytest.mark.parametrize("form", ["separate", "clamped"])
def test_autocast(on, form, is_sorted):
    inputs = draw(on, form, FP32, is_sorted)
    under_autocast = torch.autocast(on.device, BF16)
    fused, pytorch = (under_autocast(partial(function, **FORMS[form])) for function in (ours, plain))

    results = assert_accurate(on, (), fused, pytorch, inputs)

    assert_same(ours(**inputs | {"x": inputs["x"].to(BF16)}, **FORMS[form]), results["output 0"])


def test_a_backward_pass_under_autocast_keeps_the_forward_dtype(on):
    inputs = draw(on, "clamped", FP32)
    out = ours(**inputs, **FORMS["clamped"])
    learned = [each for each in inputs.values() if each.requires_grad]

    with torch.autocast(on.device, BF16):
        grads = torch.autograd.grad(out, learned, out.detach(), retain_graph=True)

    assert_same(grads, torch.autograd.grad(out, learned, out.detach()))


@pytest.fixture
def compiled():
    yield partial(torch.compile, fullgraph=True, backend="aot_eager_decomp_partition")
    torch.compiler.reset()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_tensor_of_rows_by_width_is_kept(on, compiled, is_compiled):
    inputs, kept = draw(on, "halves", BF16, width=128, hidden=8, biases=False), []
    function = compiled(ops.experts) if is_compiled else ops.experts

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        function(**inputs, **FORMS["halves"])

    given = {each.untyped_storage().data_ptr() for each in inputs.values()}
    extra = sum(each.nbytes for each in kept if each.untyped_storage().data_ptr() not in given)
    assert 0 < extra < TOP_K * inputs["x"].nbytes / 2


@pytest.mark.parametrize(("form", "dtype", "is_sorted"), [("clamped", BF16, False), ("separate", FP32, True)], ids=str)
def test_one_compiled_graph_serves_any_routing_and_length(on, compiled, form, dtype, is_sorted):
    function = compiled(ours, dynamic=True)
    check(on, form, draw(on, form, dtype, is_sorted), function)

    with torch.compiler.set_stance("fail_on_recompile"):
        check(on, form, draw(on, form, dtype, is_sorted, tokens=29), function)


def keeping_gemms():
    def policy(_context, op, *_args, **_kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keeping_gemms}],
    ids=["reentrant", "non-reentrant", "selective"],
)
@pytest.mark.parametrize("width", [WIDTH, 7], ids=["grouped", "loop"])
def test_checkpointing_repeats_the_gradients_to_the_bit(on, monkeypatch, width, options):
    monkeypatch.undo()  # the strict `grouped_mm` returns a copy, which would hide a write to a result that is kept
    if "context_fn" in options:  # a policy can keep the results of PyTorch's GEMMs only, so ours stand back
        monkeypatch.setattr("mfuse._runtime.backend._is_hopper", lambda _device: False)
    inputs = draw(on, "clamped", BF16, width=width)
    expected = passes("clamped", inputs)

    out = checkpoint(lambda x: ours(**inputs | {"x": x}, **FORMS["clamped"]), inputs["x"], **options)
    out.backward(out.detach().cos())

    grads = {f"gradient of {name}": each.grad for name, each in inputs.items() if each.requires_grad}
    assert_same({"output 0": out} | grads, expected)


@each_entry
@pytest.mark.parametrize("form", ["separate", "clamped"])
def test_second_derivatives(on, form, is_sorted):
    inputs = draw(on, form, FP64, is_sorted)
    learned = [each for each in inputs.values() if each.requires_grad]

    def of_a_penalty(function):
        grads = torch.autograd.grad(function(**inputs, **FORMS[form]).square().sum(), learned, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), learned)

    torch.testing.assert_close(of_a_penalty(ours), of_a_penalty(plain))


def test_a_captured_graph_refuses_second_derivatives(on, compiled):
    inputs = draw(on, "plain", FP32, True, biases=False)
    out = compiled(ours, backend="eager")(**inputs, **FORMS["plain"])

    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(out.square().sum(), inputs["x"], create_graph=True)


def test_forward_mode_batched_gradients_and_torch_func(on):
    inputs = draw(on, "clamped", FP64)
    x, directions = inputs.pop("x"), on.normal((2, TOKENS, WIDTH), FP64)

    def derivatives(function):
        def call(x):
            return function(x=x, **inputs, **FORMS["clamped"])

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(x, directions[0]))).tangent
        batched = torch.autograd.grad(call(x), x, directions, is_grads_batched=True)
        return tangent, batched, torch.func.grad(lambda x: call(x).square().sum())(x)

    torch.testing.assert_close(derivatives(ours), derivatives(plain))


class HostReads(TorchDispatchMode):
    """Lists the ops whose shapes or host results depend on values, and those that add with atomics on a GPU."""

    TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.index.Tensor:
            self.found += [func for index in args[1] if index is not None and index.dtype == torch.bool]
        elif self.TAGS & set(func.tags) or any(name in str(func) for name in ("index_add", "scatter_add", "index_put")):
            self.found.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.usefixtures("not_hopper")
def test_around_the_grouped_gemm_nothing_reads_values_or_needs_atomics(on, monkeypatch):
    inputs = draw(on, "clamped", BF16)
    monkeypatch.delattr("mfuse.ops.linear.grouped._runs")

    with HostReads() as reads, torch.autograd.set_multithreading_enabled(False):
        passes("clamped", inputs)

    assert reads.found == []


def test_without_values_it_has_the_right_shapes_and_flops():
    inputs = draw(Target("meta", runs_kernels=False), "halves", BF16, biases=False)

    with FlopCounterMode(display=False) as counter:
        out = ours(**inputs, **FORMS["halves"])

    assert out.shape == inputs["x"].shape
    weights = inputs["weight"][0].numel() + inputs["down_weight"][0].numel()
    assert counter.get_total_flops() == 2 * TOKENS * TOP_K * weights


WRONG = [
    ("x", TypeError, lambda x: x.long()),
    ("expert_ids", TypeError, lambda ids: ids.float()),
    ("expert_ids", ValueError, lambda ids: ids[1:]),
    ("routing_weights", TypeError, lambda _: None),
    ("routing_weights", ValueError, lambda weights: weights[:, 1:]),
    ("weight", ValueError, lambda weight: weight[0]),
    ("weight", ValueError, lambda weight: weight[:0]),
    ("weight", ValueError, lambda weight: weight.mT),
    ("weight", ValueError, lambda weight: weight[:, 1:]),
    ("weight", ValueError, lambda weight: weight.to("meta")),
    ("down_weight", ValueError, lambda weight: weight[1:]),
    ("down_weight", ValueError, lambda weight: weight.mT),
    ("bias", ValueError, lambda bias: bias[0]),
    ("down_bias", ValueError, lambda bias: bias[:, 1:]),
    ("up_bias", ValueError, lambda _: torch.zeros(EXPERTS, 2 * HIDDEN)),
    ("activation", ValueError, lambda _: "swish"),
    ("packing", ValueError, lambda _: True),
    ("limit", ValueError, lambda _: -1),
    ("alpha", TypeError, lambda _: None),
    ("counts", TypeError, lambda counts: counts.float()),
    ("counts", ValueError, lambda counts: counts[1:]),
    ("counts", ValueError, lambda counts: counts - 1),
    ("counts", ValueError, lambda counts: counts + TOKENS),
]


@pytest.mark.parametrize(("name", "error", "spoil"), WRONG, ids=[case[0] for case in WRONG])
def test_a_wrong_argument_is_named(cpu, name, error, spoil):
    arguments = draw(cpu, "clamped", FP32, name == "counts") | FORMS["clamped"]

    with pytest.raises(error, match=f"^{name} "):
        ours(**arguments | {name: spoil(arguments.get(name))})


@pytest.mark.parametrize(
    ("form", "name", "value"), [("plain", "alpha", 2.0), ("plain", "up_offset", 1.0), ("separate", "packing", "halves")]
)
def test_an_option_that_does_not_apply_is_refused(cpu, form, name, value):
    inputs = draw(cpu, form, FP32)

    with pytest.raises(ValueError, match=f"^{name} "):
        ours(**inputs, **FORMS[form], **{name: value})
