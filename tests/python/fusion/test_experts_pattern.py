"""Layers of experts become `ops.experts` or `ops.sorted_experts` where that is exact, and say why where it is not."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mfuse
from mfuse.fusion import rewrite
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns import experts as pattern
from mfuse.ops.experts import layer
from zoo import HUGGING_FACE, make_batch
from zoo.agreement import assert_steps_agree, run_step
from zoo.bf16_rule import bf16_rule_violations
from zoo.mixtures import (
    EXPERTS,
    HIDDEN,
    LAYERS,
    WIDTH,
    DenseExperts,
    Dispatcher,
    Experts,
    SortedExperts,
    assert_agree_in_bf16,
    assert_wholly_fused,
    ends_of,
    gated,
    grouped,
    of_transformers,
    pair,
    records,
    stack,
    step,
)

QWEN = functools.partial(of_transformers, "qwen3_moe", "Qwen3MoeExperts")
GPT_OSS = functools.partial(of_transformers, "gpt_oss", "GptOssExperts", limit=1.3)  # low enough to bite
ROUTING_OPS = {"sort", "argsort", "histc", "one_hot", "cumsum", "floordiv", "masked_fill", "index_copy", "index_add"}
ROUTING_OPS |= {"assign", "arange", "empty_like", "clamp", "mul", "sum", "_grouped_mm"}


@pytest.fixture(autouse=True)
def _without_regions(monkeypatch):
    """They would hide the ops that are left."""
    monkeypatch.setenv("MFUSE_COMPILE", "0")


@pytest.fixture
def ops_left(monkeypatch):
    """The names of the ops in the fused graphs."""
    names, mark = set(), rewrite.mark_modules

    def spied(graph, module_of):
        names.update(map(nodes.name_of, graph.nodes))
        mark(graph, module_of)

    monkeypatch.setattr(rewrite, "mark_modules", spied)
    return names


FAMILIES = {
    "qwen3_moe": (QWEN, "gated silu"),
    "gpt_oss": (GPT_OSS, "bias + clamped gated silu"),
    "deepseek_v4": (functools.partial(of_transformers, "deepseek_v4", "DeepseekV4Experts", limit=1.3), "clamped gated"),
    "nemotron_h": (functools.partial(of_transformers, "nemotron_h", "NemotronHExperts"), "relu_squared"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_experts_leave_nothing_but_the_router(family, ops_left):
    make, detail = FAMILIES[family]
    model, fused = pair(make)

    assert_steps_agree(step(fused), step(model))

    assert_wholly_fused(fused, detail)
    assert "topk" in ops_left and not ops_left & ROUTING_OPS


def test_ids_of_other_ranks_contribute_nothing(ops_left):
    model, fused = pair(functools.partial(GPT_OSS, _is_expert_parallel=True), choices=EXPERTS + 3)

    assert_steps_agree(step(fused), step(model))

    assert_wholly_fused(fused)
    assert not ops_left & ROUTING_OPS


def test_in_bf16_the_error_is_within_twice_the_models(kernel_device):
    model, fused = pair(QWEN, kernel_device, torch.bfloat16, top_k=EXPERTS)  # so fp32 chooses the same experts

    def pooled(model):
        """The router's bias has a few elements, whose error in one step is mostly luck."""
        steps = [step(model, seed=seed).gradients for seed in range(8)]
        return {name: torch.stack([each[name] for each in steps]) for name in steps[0]}

    narrow = pooled(model)

    assert bf16_rule_violations(pooled(fused), narrow, pooled(model.float())) == {}
    assert_wholly_fused(fused)


def test_an_auxiliary_loss_keeps_its_gradient_and_the_shared_expert_is_an_mlp():
    specimen, batch = HUGGING_FACE["qwen2_moe-sdpa"], make_batch("cpu")
    model, fused = specimen.build(router_aux_loss_coef=10.0), mfuse.fuse(specimen.build(router_aux_loss_coef=10.0))

    def with_router_logits(model, batch):
        outputs = model(input_ids=batch.tokens, labels=batch.labels, output_router_logits=True)
        return {"loss": outputs.loss, "aux_loss": outputs.aux_loss}

    assert_steps_agree(run_step(with_router_logits, fused, batch), run_step(with_router_logits, model, batch))
    assert_wholly_fused(fused)
    assert sum(each.kind == "mlp" and "shared_expert" in each.module for each in mfuse.explain(fused).fused) == LAYERS


def test_fp32_experts_under_autocast_stay_in_fp32_and_the_cure_works(device):
    model, fused = pair(QWEN, device)

    # On a GPU, our kernels round the bf16 layers around them differently.
    (assert_steps_agree if device == "cpu" else assert_agree_in_bf16)(
        step(fused, autocast=True), step(model, autocast=True)
    )
    details, reasons = records(fused)
    assert not details and len(reasons) == LAYERS
    assert all("compute in fp32" in each and "model.bfloat16()" in each for each in reasons)

    model, fused = pair(QWEN, device, torch.bfloat16)
    assert_agree_in_bf16(step(fused, autocast=True), step(model, autocast=True))
    assert_wholly_fused(fused)


def test_experts_for_which_the_model_turns_autocast_off_are_fused_in_their_own_dtype():
    class Exact(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = QWEN()

        def forward(self, *routed):
            with torch.autocast("cpu", enabled=False):
                return self.inner(*routed)

    model, fused = pair(Exact)

    actual, expected = step(fused, autocast=True), step(model, autocast=True)

    torch.testing.assert_close(actual.outputs, expected.outputs, rtol=1e-4, atol=1e-4)
    assert_agree_in_bf16(actual, expected)  # the router's gradient is rounded
    assert_wholly_fused(fused)


def test_autocast_does_not_narrow_fp16_experts():
    model, fused = pair(QWEN, dtype=torch.float16)

    actual, expected = (step(each, autocast=True).gradients["blocks.1.experts.down_proj"] for each in (fused, model))

    assert (actual - expected).float().norm() < 2e-3 * expected.float().norm()  # bf16 would be off by 6e-3
    assert_wholly_fused(fused)


def scattered_back(s):
    unsorted = torch.zeros_like(s.weighted)
    unsorted[s.order] = s.weighted
    return unsorted


def clamped(s, gate_bounds=(None, 1.0), up_bounds=(-1.0, 1.0)):
    return F.gelu(s.pre[:, :HIDDEN].clamp(*gate_bounds)) * (s.pre[:, HIDDEN:].clamp(*up_bounds) - 0.5)


SPELLINGS = {
    "argsort twice, and fp32 weights that are cast": {},
    "one_hot and index_add": {
        "ends": lambda s: F.one_hot(s.ids, EXPERTS).sum(0).cumsum(0).int(),
        "rows": lambda s: s.x.index_select(0, s.order // s.top_k),
        "unsorted": lambda s: None,
        "total": lambda s: torch.zeros_like(s.x).index_add_(0, s.order // s.top_k, s.weighted),
    },
    "biases, a clamp and an assignment": {
        "pre": lambda s: s.own.up_bias[s.sorted_ids].bfloat16() + grouped(s.rows, s.own.up, s.ends),
        "hidden": clamped,
        "outs": lambda s: grouped(s.hidden, s.own.down, s.ends) + s.own.down_bias[s.sorted_ids],
        "unsorted": scattered_back,
    },
    "weights that are computed, as PEFT's W + BA": {
        "outs": lambda s: grouped(s.hidden, s.own.down + s.own.square[..., :4] @ s.own.up[:, :4, :HIDDEN], s.ends)
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name, ops_left):
    model, fused = pair(lambda: Experts(**SPELLINGS[name]))

    assert_agree_in_bf16(step(fused), step(model))

    assert_wholly_fused(fused)
    assert not ops_left & ROUTING_OPS


def test_counts_that_the_model_also_uses_stay():
    scaled = {"total": lambda s: s.unsorted.view(-1, s.top_k, WIDTH).sum(1) * s.ends[1] / 8}
    model, fused = pair(lambda: Experts(**scaled))

    assert_agree_in_bf16(step(fused), step(model))
    assert_wholly_fused(fused)


@pytest.mark.parametrize("breaks", [False, True])
def test_three_gemms_on_sorted_rows(breaks, device, ops_left):
    model, fused = pair(lambda: Dispatcher(breaks), device)

    assert_agree_in_bf16(step(fused), step(model))

    details, reasons = records(fused)
    assert details == ["gated silu"] * LAYERS and "_grouped_mm" not in ops_left
    # Only a graph that also sorts the rows has routing to be listed.
    assert len(reasons) == (0 if breaks else LAYERS)


def other_ids(s):
    return (s.ids + 1) % EXPERTS


def miscounted(s):
    return s.ids.float().histc(EXPERTS, 0, 2 * EXPERTS).cumsum(0, dtype=torch.int32)


def masked(rows, mask, fill=0.0):
    return rows.masked_fill(mask[:, None], fill)


def down(s):
    return grouped(s.hidden, s.own.down, s.ends)


# Here the GEMMs are still an MLP for each expert.
OTHER_ROUTING = {
    "a norm after the experts": ({"outs": lambda s: F.rms_norm(down(s), (WIDTH,))}, "`rms_norm` follows"),
    "a result that is used twice": ({"outs": lambda s: (out := down(s)) * out.sigmoid()}, "more than once"),
    "weights before the experts": (
        {"rows": lambda s: s.x[s.order // s.top_k] * s.weights[s.order, None], "weighted": lambda s: s.outs},
        "routing weights before the experts",
    ),
    "weights in the tokens' order": ({"weighted": lambda s: s.outs * s.weights[:, None]}, "in the order of the rows"),
    "weights twice": ({"unsorted": lambda s: s.weighted[s.order.argsort()] * s.weights[:, None]}, "`mul` follows"),
    "no weights": ({"weighted": lambda s: s.outs}, "without routing weights"),
    "the order for its inverse": ({"unsorted": lambda s: s.weighted[s.order]}, "inverse"),
    "a scatter by the inverse": (
        {"unsorted": lambda s: torch.empty_like(s.weighted).index_copy(0, s.order.argsort(), s.weighted)},
        "inverse",
    ),
    "no inverse": ({"unsorted": lambda s: s.weighted}, "`sum` follows"),
    "a sum over other tokens": ({"total": lambda s: s.unsorted.view(s.top_k, -1, WIDTH).sum(0)}, "`sum` follows"),
    "a sum into other tokens": (
        {"total": lambda s: torch.zeros_like(s.x).index_add(0, s.order % len(s.x), s.weighted)},
        "`index_add` follows",
    ),
    "a sum onto the input": ({"total": lambda s: s.x.index_add(0, s.order // s.top_k, s.weighted)}, "`index_add`"),
    "other tokens": ({"rows": lambda s: s.x[s.order % len(s.x)]}, "not gathered by a sort"),
    "a descending sort": ({"order": lambda s: s.ids.argsort(descending=True, stable=True)}, "not gathered by a sort"),
    "offsets of other ids": ({"ends": lambda s: ends_of(other_ids(s))}, "ids that the offsets count"),
    "other bins": ({"ends": miscounted}, "cannot show that the offsets count"),
    "offsets that are moved": ({"ends": lambda s: ends_of(s.ids).clamp(min=20)}, "cannot show that the offsets count"),
    "a mask of an own expert": ({"outs": lambda s: masked(down(s), s.sorted_ids >= EXPERTS - 1)}, "`masked_fill`"),
    "the bias of another expert": ({"outs": lambda s: down(s) + s.own.down_bias[s.ids]}, "`add` follows"),
    "a third GEMM": ({"outs": lambda s: grouped(down(s), s.own.square, s.ends)}, "`_grouped_mm` follows"),
}


@pytest.mark.parametrize("name", OTHER_ROUTING)
def test_other_routing_runs_as_written_around_the_fused_gemms(name):
    steps, phrase = OTHER_ROUTING[name]
    model, fused = pair(lambda: Experts(**steps))

    assert_agree_in_bf16(step(fused), step(model))

    details, reasons = records(fused)
    assert details == ["gated silu"] * LAYERS
    assert sum(phrase in each and "moved as written" in each for each in reasons) == LAYERS, reasons


def with_lora(s):
    narrow = grouped(s.rows, s.own.square[:, :8], s.ends)
    return grouped(s.rows, s.own.up, s.ends) + grouped(narrow, s.own.square[..., :8].contiguous(), s.ends)


def separate(s, rows, ends):
    return F.silu(grouped(s.rows, s.own.up[:, :HIDDEN], s.ends)) * grouped(rows, s.own.up[:, HIDDEN:], ends)


OTHER_GEMMS = {
    "another activation": ({"hidden": lambda s: s.pre[:, :HIDDEN].tanh() * s.pre[:, HIDDEN:]}, "none of GELU"),
    "a scaled activation": ({"hidden": lambda s: gated(s.pre) * 1.5}, "none of GELU"),
    "a detached factor": ({"hidden": lambda s: F.silu(s.pre[:, :HIDDEN]) * s.pre[:, HIDDEN:].detach()}, "`detach`"),
    "the gate second": ({"hidden": lambda s: F.silu(s.pre[:, HIDDEN:]) * s.pre[:, :HIDDEN]}, "first half"),
    "two limits": ({"hidden": lambda s: clamped(s, up_bounds=(-2.0, 2.0))}, "one limit"),
    "a gate that is clamped from below": ({"hidden": lambda s: clamped(s, (-1.0, 1.0))}, "one limit"),
    "a clamp after the activation": ({"hidden": lambda s: gated(s.pre).clamp(max=99.0)}, "`clamp` comes between"),
    "weights between the GEMMs": ({"hidden": lambda s: gated(s.pre) * s.weights[s.order, None]}, "comes between"),
    "a value that is used elsewhere": (
        {"total": lambda s: s.unsorted.view(-1, s.top_k, WIDTH).sum(1) + s.hidden.float().mean()},
        "used elsewhere",
    ),
    "LoRA": ({"pre": with_lora}, "LoRA"),
    "different offsets": (
        {"outs": lambda s: grouped(s.hidden, s.own.down, ends_of(other_ids(s)))},
        "different offsets",
    ),
    "different rows": (
        {"pre": lambda s: None, "hidden": lambda s: separate(s, s.rows.flip(0), s.ends)},
        "different rows",
    ),
}


@pytest.mark.parametrize("name", OTHER_GEMMS)
def test_other_gemms_run_as_written(name):
    steps, phrase = OTHER_GEMMS[name]
    model, fused = pair(lambda: Experts(**steps))

    assert_agree_in_bf16(step(fused), step(model))

    details, reasons = records(fused)
    assert not details and len(reasons) == LAYERS and all(phrase in each for each in reasons), reasons


@pytest.mark.parametrize("autocast", [False, True])
def test_experts_that_are_given_every_token_compute_only_the_chosen_ones(autocast, ops_left):
    model, fused = pair(DenseExperts)

    for length in (12, 7):
        actual, expected = (step(each, length, autocast=autocast) for each in (fused, model))
        (assert_agree_in_bf16 if autocast else assert_steps_agree)(actual, expected)

    assert_wholly_fused(fused, "gated silu")
    assert not ops_left & {"bmm", "repeat"}


OTHER_DENSE = {
    "scores that are not zero": {"fill": -3.0},
    "an id twice": {"choose": lambda logits: (logits.topk(2).values, logits.topk(2).indices // 2)},
    "copies in another order": {"copy": lambda x: x.repeat(1, EXPERTS).view(-1, WIDTH)},
    "scores in another order": {"by_expert": lambda scores: scores},
    "a bias": {"activate": lambda pre: gated(pre + 1)},
    "an activation that is not zero at zero": {"activate": lambda pre: pre[..., :HIDDEN].sigmoid()},
}


@pytest.mark.parametrize("name", OTHER_DENSE)
def test_other_batched_gemms_run_as_written(name):
    model, fused = pair(lambda: DenseExperts(**OTHER_DENSE[name]))

    assert_steps_agree(step(fused), step(model))

    details, reasons = records(fused)
    assert not details and len(reasons) == LAYERS and all("batched GEMMs" in each for each in reasons), reasons


def test_transformers_batched_gemms_name_the_implementation_that_is_fused():
    model, fused = pair(functools.partial(QWEN, "batched_mm"))

    assert_steps_agree(step(fused), step(model))

    details, reasons = records(fused)
    assert not details and len(reasons) == LAYERS and all("set_experts_implementation" in each for each in reasons)


@pytest.fixture
def as_on_a_gpu(monkeypatch, emulator):
    """The pattern takes the emulator for a GPU. It is a Hopper one while the result's `is_hopper` is true."""
    gpu, why_no_gain = types.SimpleNamespace(is_hopper=True), pattern.why_no_gain
    monkeypatch.setattr(pattern, "why_no_gain", lambda _, *others: why_no_gain(torch.device("cuda"), *others))
    monkeypatch.setattr("mfuse._runtime.backend._is_hopper", lambda _: gpu.is_hopper)
    return gpu


def assert_no_gain(model):
    details, reasons = records(model)
    assert not details and len(reasons) == LAYERS and all("known to be faster" in each for each in reasons)


def narrowed():
    """Its hidden width is no multiple of 8."""
    experts = DenseExperts()
    experts.up, experts.down = stack(WIDTH, 24), stack(12, WIDTH)
    return experts


@pytest.mark.parametrize(
    ("make", "dtype", "is_hopper"),
    [(DenseExperts, torch.bfloat16, False), (QWEN, torch.float32, True), (narrowed, torch.bfloat16, True)],
)
def test_a_gpu_keeps_the_models_code_where_our_gemms_do_not_run(make, dtype, is_hopper, as_on_a_gpu):
    as_on_a_gpu.is_hopper = is_hopper
    model, fused = pair(make, dtype=dtype)

    assert_agree_in_bf16(step(fused), step(model))
    assert_no_gain(fused)


def test_other_gpus_get_our_routing_around_pytorchs_grouped_gemm(as_on_a_gpu):
    as_on_a_gpu.is_hopper = False
    model, fused = pair(QWEN, dtype=torch.bfloat16)

    assert_agree_in_bf16(step(fused), step(model))
    assert_wholly_fused(fused, "gated silu (around PyTorch's grouped GEMM)")


def selectively(block, *inputs):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_gpu_keeps_the_models_code_in_the_layers_that_are_selectively_checkpointed():
    model, fused = pair(QWEN, dtype=torch.bfloat16)
    fused.run_block = lambda block, *inputs: selectively(block, *inputs) if block is fused.blocks[1] else block(*inputs)

    for _ in range(2):  # the second step has both graphs to choose from
        assert_agree_in_bf16(step(fused), step(model))

    report = mfuse.explain(fused)
    assert [each.module for each in report.fused if each.kind == "experts"] == ["blocks.0.experts"]
    assert [each.module for each in report.skipped if "known to be faster" in each.reason] == ["blocks.1.experts"]


@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_gpu_keeps_the_models_code_in_a_selective_checkpoint_inside_a_block():
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    class Selective(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = SortedExperts()

        def forward(self, x, ids, weights):
            counts = F.one_hot(ids[:, 0], EXPERTS).sum(0)
            return checkpoint(self.inner, x * weights[:, :1], counts, use_reentrant=False, context_fn=contexts)

    model, fused = pair(Selective, dtype=torch.bfloat16)

    assert_agree_in_bf16(step(fused), step(model))
    assert_no_gain(fused)


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize(
    ("dtype", "ending"), [(torch.bfloat16, "silu"), (torch.float32, "(around PyTorch's grouped GEMM)")]
)
def test_explain_says_whose_gemms_ran(dtype, ending):
    _, fused = pair(QWEN, dtype=dtype)

    step(fused)

    found = [each for each in mfuse.explain(fused).fused if each.kind == "experts"]
    assert [(each.backend, each.detail.endswith(ending)) for each in found] == [("cuda", True)] * LAYERS


@pytest.mark.usefixtures("emulator")
def test_explain_says_if_sorted_rows_met_no_kernel(monkeypatch):
    monkeypatch.setattr("mfuse._runtime.backend._is_hopper", lambda _: False)
    _, fused = pair(lambda: Dispatcher(breaks=False))

    step(fused)

    assert [each.backend for each in mfuse.explain(fused).fused if each.kind == "experts"] == ["reference"] * LAYERS


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(GPT_OSS, _is_expert_parallel=True),
        lambda: Experts(**SPELLINGS["one_hot and index_add"]),
        DenseExperts,
        lambda: Dispatcher(breaks=False),
    ],
)
def test_the_first_call_finds_a_faulty_op(make, monkeypatch):
    real = layer.run
    monkeypatch.setattr(layer, "run", lambda *given: 1.2 * real(*given))
    model, fused = pair(make)

    with pytest.warns(UserWarning, match="differed from the model's own code"):
        assert_steps_agree(step(fused), step(model))
