"""The savings on experts, linear attention, leftover chains, Muon, and what masks and labels hide."""

import pytest
from trace_builder import AUTOGRAD, PEAK, Trace, by

approx = pytest.approx
BYTES_PER_US = 3.35e6 * 0.9 * 0.875
BATCH, LENGTH, WIDTH = 4, 4096, 2048
TOKENS, HIDDEN = BATCH * LENGTH, [BATCH, LENGTH, WIDTH]
ROWS, EXPERTS, EXPERT_WIDTH = 8 * TOKENS, 128, 768
BLOCKS = [f"blocks.{index}" for index in range(3)]


def chain(trace, *ops, us=1000):
    for name, *inputs in ops:
        trace.elementwise(name, *inputs, us=us, backward_us=us)


def linear(trace, outputs=WIDTH):
    trace.gemm(TOKENS, WIDTH, outputs, trains=True)


def train(tmp_path, block, *, metadata=None, paths=BLOCKS, **options):
    trace = Trace(**options)
    if metadata is not None:
        trace.top["mfuse"] = {"version": 1, **metadata}
    with trace.step():
        with trace.module("Net"):
            for path in paths:
                with trace.module(path):
                    block(trace)
        trace.backward()
    return trace.analyze(tmp_path)


def kinds(result):
    return {found["kind"] for found in result["opportunities"]}


def fused_us(result, kind):
    """Of one block."""
    (found,) = (each for each in result["opportunities"] if each["kind"] == kind)
    return (found["time_us"] - found["kernel_saving_us"]) / len(BLOCKS)


def experts(trace, *, sorts=True, dtype="c10::BFloat16"):
    def grouped(depth, width):
        def multiply(left, right, backward=None):
            us = 2 * ROWS * depth * width / PEAK / 0.6
            trace.call("_grouped_mm", left, right, us=us, kernel="cutlass_gemm", dtype=dtype, backward=backward)

        def backward():
            multiply([ROWS, width], [EXPERTS, width, depth])
            multiply([depth, ROWS], [ROWS, width])

        multiply([ROWS, depth], [EXPERTS, depth, width], backward)

    rows, hidden = [ROWS, WIDTH], [ROWS, EXPERT_WIDTH]
    linear(trace, EXPERTS)
    chain(trace, ("topk", [TOKENS, EXPERTS]), *[("sort", [ROWS])] * sorts, ("index", [TOKENS, WIDTH]))
    grouped(WIDTH, 2 * EXPERT_WIDTH)
    chain(trace, ("silu", hidden), ("mul", hidden, hidden))
    grouped(EXPERT_WIDTH, WIDTH)
    chain(trace, ("mul", rows, [ROWS, 1]), ("index", rows), ("sum", [TOKENS, 8, WIDTH]), ("add", HIDDEN, HIDDEN))


def test_experts_shrink_to_their_gemms_and_sums(tmp_path):
    result = train(tmp_path, experts)
    (found,) = result["opportunities"]
    assert found["chain"] == ["sort", "index", "_grouped_mm", "silu", "mul", "_grouped_mm", "mul", "index", "sum"]
    gemms_us = 18 * ROWS * WIDTH * EXPERT_WIDTH / PEAK / 0.53
    assert fused_us(result, "experts") == approx(gemms_us + 6 * ROWS * WIDTH / BYTES_PER_US, rel=0.01)
    assert result["predicted_step_us"] == approx(result["step_us"] - found["saving_us"])


def test_rows_that_are_routed_in_another_way_move_as_before(tmp_path):
    (found,) = train(tmp_path, lambda trace: experts(trace, sorts=False))["opportunities"]
    assert (found["kind"], found["chain"]) == ("experts", ["_grouped_mm", "silu", "mul", "_grouped_mm"])


def test_experts_need_our_grouped_gemms(tmp_path):
    assert kinds(train(tmp_path, experts, compute_major=10)) == {"mlp"}
    assert kinds(train(tmp_path, lambda trace: experts(trace, dtype="float"))) == {"mlp"}


def delta_rule(trace, *, correction="sub", chunks=16, us=200, convolves=False):
    values, chunk, state = [32, chunks * 64, 128], [32, 64, 128], [32, 128, 128]
    linear(trace)
    if convolves:
        channels = [1, 3 * 32 * 128, chunks * 64]
        chain(trace, ("conv1d", channels, [channels[1], 1, 4]), ("silu", channels))
    chain(trace, ("sigmoid", [32, 1024]), ("mul", values), ("cumsum", [32, 1024]), ("exp", [32, 1024]), us=us)
    for _ in range(chunks):
        trace.gemm(32, 64, 128, 128, rate=0.01, trains=True)
        chain(trace, (correction, chunk, chunk), us=us)
        trace.gemm(32, 128, 64, 128, rate=0.01, trains=True)
        chain(trace, *[("mul", state)] * 8, ("add", state, state), us=us)
    linear(trace)


def test_the_delta_rules_loop_is_one_opportunity(tmp_path):
    found = by("kind", train(tmp_path, delta_rule)["opportunities"])["linear-attention"]
    assert found["chain"][:6] == ["mul", "cumsum", "exp", "bmm", "sub", "bmm"]
    assert found["count"] > 3 * 15 * 26
    assert found["kernel_saving_us"] > 0.9 * found["time_us"]


def test_on_hopper_the_delta_rule_shrinks_to_our_kernels_with_its_convolution(tmp_path):
    alone, convolved = (
        fused_us(train(tmp_path, lambda trace, each=each: delta_rule(trace, convolves=each)), "linear-attention")
        for each in (False, True)
    )
    values = 32 * 1024 * 128
    assert alone == approx(90 * values / BYTES_PER_US, rel=0.01)
    assert convolved - alone == approx(5 * 2 * 3 * values / BYTES_PER_US, rel=0.01)
    assert fused_us(train(tmp_path, delta_rule, compute_major=8), "linear-attention") > 10 * alone


def test_the_backward_pass_of_a_write_to_a_view_belongs_to_its_layer(tmp_path):
    trace = Trace()
    with trace.step():
        with trace.module("Net"), trace.module("scan"):
            trace.call("copy_", HIDDEN, us=1000, backward=lambda: None)
        ((number, _),) = trace._tape
        caller, trace.thread = trace.thread, AUTOGRAD
        with trace.node("torch::autograd::CopySlices", number + 1):
            trace.call("copy_", HIDDEN, us=3000)
        trace.thread = caller

    assert by("name", trace.analyze(tmp_path)["layers"])["scan"]["time_us"] == approx(4000)


def test_other_linear_attention_is_not_taken_for_the_delta_rule(tmp_path):
    assert kinds(train(tmp_path, lambda trace: delta_rule(trace, correction="add"))) == set()


def test_on_another_gpu_a_slow_host_goes_on_launching_the_delta_rules_kernels(tmp_path):
    result = train(tmp_path, lambda trace: delta_rule(trace, chunks=64), launch_us=800, compute_major=8)
    launches = 3 * (110 + 2 * 64)
    assert result["predicted_step_us"] == approx(len(BLOCKS) * launches * 800 * 1.15, rel=0.02)


def sdpa(trace, head=128, mask=None):
    heads = [BATCH, WIDTH // head, LENGTH, head]
    inner = "_scaled_dot_product_cudnn_attention"

    def backward():
        trace.call(f"{inner}_backward", heads, heads, heads, heads, us=15_000, kernel="sdpa_sm90_flash_bprop")

    with trace.op("aten::scaled_dot_product_attention", heads, heads, heads, mask or "", "0.", "False"):
        trace.call(inner, heads, heads, heads, us=5000, kernel="sdpa_sm90_flash_fprop", backward=backward)


MODULATION = [("mul", HIDDEN, [BATCH, 1, WIDTH]), ("add", HIDDEN, [BATCH, 1, WIDTH])]


def modulated(trace, ops=MODULATION, attends=True):
    if attends:
        sdpa(trace)
    linear(trace)
    chain(trace, *ops)
    linear(trace)


def test_a_leftover_chain_becomes_a_kernel_in_each_pass(tmp_path):
    result = train(tmp_path, modulated)
    assert [found["chain"] for found in result["opportunities"]] == [["mul", "add"]]
    assert fused_us(result, "compiled") == approx(10 * TOKENS * WIDTH / BYTES_PER_US / 0.65, rel=0.01)


def test_an_adaptive_norm_takes_its_gated_residual_and_its_modulation(tmp_path):
    vector = [BATCH, 1, WIDTH]
    ops = [("mul", vector, HIDDEN), ("add", HIDDEN, HIDDEN), ("layer_norm", HIDDEN), ("add", vector), *MODULATION]
    (found,) = train(tmp_path, lambda trace: modulated(trace, ops))["opportunities"]
    assert (found["kind"], found["chain"]) == ("norm", [name for name, *_ in ops])


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"ops": MODULATION[:1]}, BLOCKS),
        ({"ops": [("add", [BATCH, 1, WIDTH]), MODULATION[0]]}, BLOCKS),
        ({"ops": [("cumsum", HIDDEN), ("sort", HIDDEN)]}, BLOCKS),
        ({"attends": False}, BLOCKS),
        ({}, ["stem"]),
    ],
    ids=["one op", "one large op", "not for Inductor", "no Transformer", "outside the blocks"],
)
def test_what_is_not_compiled(tmp_path, options, paths):
    assert kinds(train(tmp_path, lambda trace: modulated(trace, **options), paths=paths)) == set()


def test_what_a_fused_model_has_left_is_not_compiled(tmp_path):
    def block(trace):
        with trace.annotation("mfuse::norm kind=norm"):
            trace.kernel("mfuse::norm_forward", 100)
        modulated(trace)

    assert kinds(train(tmp_path, block)) == set()


def masked(tmp_path, head=128, *, mask_heads=1, modules=BLOCKS, compute_major=9, **seen):
    def block(trace):
        sdpa(trace, head, [BATCH, mask_heads, LENGTH, LENGTH])

    metadata = {"masks": [{"modules": modules, **seen}]} if seen else None
    return train(tmp_path, block, metadata=metadata, compute_major=compute_major)


def test_our_attention_skips_the_keys_that_a_mask_hides(tmp_path):
    unknown, causal, quarter = (
        fused_us(masked(tmp_path, **seen), "attention")
        for seen in ({}, {"visible_share": 0.5}, {"visible_share": 0.25})
    )
    assert unknown == causal
    assert quarter / causal == approx((1024 + 300) / (2048 + 300), rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"visible_share": 1},
        {"visible_share": 0.25, "head": 100},
        {"visible_share": 0.25, "compute_major": 10},
        {"visible_share": 0.37, "window": 2048, "head": 100},
        {"mask_heads": 16},
        {"head": 100},
    ],
    ids=["with holes", "an odd head", "another GPU", "a long window", "a bias", "unknown, on an odd head"],
)
def test_a_mask_that_stays_dense_saves_nothing(tmp_path, options):
    assert masked(tmp_path, **options)["opportunities"] == []


def test_sdpa_takes_a_window_in_blocks_in_the_modules_that_have_it(tmp_path):
    everywhere, in_one = (
        masked(tmp_path, 256, modules=modules, compute_major=8, visible_share=0.12, window=512)
        for modules in ([""], BLOCKS[:1])
    )
    assert 20_000 * 1024 / LENGTH < fused_us(everywhere, "attention") < 20_000 * 0.4
    savings = [result["opportunities"][0]["kernel_saving_us"] for result in (everywhere, in_one)]
    assert savings[0] == approx(3 * savings[1])


@pytest.mark.parametrize(("compute_major", "least", "most"), [(9, 1, 1.01), (8, 8, 100)])
def test_sinks_keep_a_window_dense_only_without_our_kernel(tmp_path, compute_major, least, most):
    def block(trace, sinks):
        scores = [128, LENGTH, LENGTH]
        trace.gemm(128, LENGTH, 64, LENGTH, rate=0.1, trains=True)
        chain(trace, ("add", scores, [LENGTH, LENGTH]), ("softmax", [128, LENGTH, LENGTH + sinks]), us=10_000)
        trace.gemm(128, LENGTH, LENGTH, 64, rate=0.1, trains=True)

    metadata = {"masks": [{"modules": BLOCKS, "visible_share": 0.03, "window": 128}]}
    plain, with_sinks = (
        fused_us(
            train(
                tmp_path, lambda trace, sinks=sinks: block(trace, sinks), metadata=metadata, compute_major=compute_major
            ),
            "attention",
        )
        for sinks in (0, 1)
    )
    assert least * plain <= with_sinks < most * plain


def loss_us(tmp_path, metadata, classes=32000):
    def head(trace):
        linear(trace, classes)
        chain(trace, ("cross_entropy_loss", [TOKENS, classes], [TOKENS]))

    return fused_us(train(tmp_path, head, metadata=metadata), "loss")


def test_the_loss_leaves_out_unlabelled_rows_where_that_pays(tmp_path):
    assert loss_us(tmp_path, {"labelled_share": 0.25}) == approx(loss_us(tmp_path, None) / 4, rel=0.01)
    assert loss_us(tmp_path, {"labelled_share": 0.25}, 512) == loss_us(tmp_path, None, 512)


def test_impossible_shares_are_ignored(tmp_path):
    masks = [7, {"modules": "blocks.0", "visible_share": 0.1}, {"modules": [1], "visible_share": 0.1}]
    assert loss_us(tmp_path, {"labelled_share": -1, "masks": masks}) == loss_us(tmp_path, None)
    assert masked(tmp_path, visible_share=-0.5)["predicted_step_us"] == masked(tmp_path)["predicted_step_us"]


def optimize(tmp_path, batch=()):
    trace, matrix, table = Trace(), [1024, 1024], [50_000, 1024]
    with trace.step():
        trace.gemm(1024, 1024, 1024, trains=True)
        trace.backward()
        trace.thread = AUTOGRAD
        for weight in (table, *[matrix] * 20):
            with trace.op("torch::autograd::AccumulateGrad", weight, dtype="float"):
                pass
        trace.thread = 1
        with trace.annotation("Optimizer.step#Muon.step"):
            for _ in range(20):
                trace.call("lerp_", matrix, matrix, us=100, dtype="float")
                for _ in range(15):
                    trace.gemm(*batch, 1024, 1024, 1024, rate=0.2)
        with trace.annotation("Optimizer.step#AdamW.step"):
            trace.call("_foreach_lerp_", us=3000)
    result = trace.analyze(tmp_path)
    return {each["fused_op"]: each["time_us"] - each["kernel_saving_us"] for each in result["opportunities"]}, result


def test_muon_and_adamw_each_shrink_to_the_work_on_their_own_weights(tmp_path):
    after_us, _ = optimize(tmp_path)
    assert after_us == {
        "mfuse.Muon": approx(20 * (30 * 1024**3 / PEAK / 0.71 + 38 * 1024**2 / BYTES_PER_US), rel=0.01),
        "mfuse.AdamW": approx(28 * 50_000 * 1024 / BYTES_PER_US, rel=0.01),
    }


def test_the_advice_names_both_optimizers(tmp_path):
    _, result = optimize(tmp_path)
    assert "mfuse.Muon and mfuse.AdamW" in by("verdict", result["findings"])["memory-bound"]["fix"]


def test_a_muon_that_stacks_its_matrices_is_left_alone(tmp_path):
    after_us, _ = optimize(tmp_path, batch=[4])
    assert list(after_us) == ["mfuse.AdamW"]
