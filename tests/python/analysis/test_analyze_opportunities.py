"""Chains that mfuse would fuse, their look-alikes, and the savings."""

import pytest
import torch
from trace_builder import AUTOGRAD, PEAK, Trace, by

from mfuse._runtime import limits
from mfuse.ops.linear import lm_head_epilogue, mlp_epilogue
from mfuse.ops.loss import cross_entropy

approx = pytest.approx
BYTES_PER_US = 3.35e6 * 0.9 * 0.875
TOKENS, WIDTH, LENGTH = 16384, 2048, 2048
HIDDEN, ROW_SUMS = [8, LENGTH, WIDTH], [8, LENGTH, 1]
SCORES = [8, 16, LENGTH, LENGTH]


def chain(trace, *ops):
    for name, *inputs in ops:
        trace.elementwise(name, *inputs, us=1000, backward_us=1000)


def linear(trace, outputs=WIDTH, **options):
    trace.gemm(TOKENS, WIDTH, outputs, trains=True, **options)


def attention(trace):
    trace.gemm(128, LENGTH, 128, LENGTH, rate=0.3, trains=True)
    chain(trace, ("div", SCORES), ("masked_fill", SCORES, [LENGTH, LENGTH]), ("softmax", SCORES))
    trace.gemm(128, LENGTH, LENGTH, 128, rate=0.3, trains=True)


def rms_norm(trace):
    chain(trace, ("pow", HIDDEN), ("mean", HIDDEN), ("add", ROW_SUMS), ("rsqrt", ROW_SUMS))
    chain(trace, ("mul", HIDDEN, ROW_SUMS), ("mul", [WIDTH], HIDDEN))


def swiglu(trace):
    linear(trace)
    chain(trace, ("silu", HIDDEN))
    linear(trace)
    chain(trace, ("mul", HIDDEN, HIDDEN))


def gelu_formula(trace):
    linear(trace)
    chain(trace, *[(name, HIDDEN) for name in ("pow", "mul", "tanh", "add", "mul")])


def rope(trace):
    heads, half, table = [8, 16, LENGTH, 128], [8, 16, LENGTH, 64], [1, 1, LENGTH, 128]
    linear(trace)
    chain(trace, ("mul", heads, table), ("neg", half), ("cat", heads), ("mul", heads, table), ("add", heads, heads))
    trace.call("_scaled_dot_product_flash_attention", heads, heads, heads, "0.", "True", us=300, kernel="flash_fwd")


def softmax(trace):
    chain(trace, ("mul", HIDDEN), ("softmax", HIDDEN), ("dropout", HIDDEN))


def dropout_add(trace):
    chain(trace, ("dropout", HIDDEN), ("add", HIDDEN, HIDDEN))


def train(tmp_path, model, **options):
    trace = Trace(**options)
    for _ in range(2):
        with trace.step():
            with trace.module("Net"):
                for index in range(3):
                    with trace.module(f"blocks.{index}"):
                        model(trace)
            trace.backward()
    return trace.analyze(tmp_path)


@pytest.mark.parametrize(
    ("model", "kind", "ops", "bytes_per_element"),
    [
        (rms_norm, "norm", "pow mean add rsqrt mul mul", 4 + 8),
        (swiglu, "mlp", "silu mul", (6 + 10) / 4),  # Hopper has it in epilogues
        (gelu_formula, "mlp", "pow mul tanh add mul", (4 + 6) / 4),
        (rope, "rope", "mul neg cat mul add", 4 + 4),
        (softmax, "softmax", "mul softmax dropout", 4 + 6),
        (dropout_add, "dropout-add", "dropout add", 6 + 4),
    ],
)
def test_a_chain_shrinks_to_the_bytes_that_its_fused_op_moves(tmp_path, model, kind, ops, bytes_per_element):
    def block(trace):
        model(trace)
        linear(trace)

    (found,) = train(tmp_path, block)["opportunities"]
    assert (found["kind"], found["layer"], found["chain"]) == (kind, "blocks.*", ops.split())
    assert found["time_us"] == approx(3 * 2000 * len(ops.split()))
    fused_us = 3 * TOKENS * WIDTH * bytes_per_element / BYTES_PER_US
    assert found["time_us"] - found["kernel_saving_us"] == approx(fused_us, rel=0.01)


@pytest.mark.parametrize(
    ("compute_major", "forward", "backward", "joining_bytes"),
    [(9, 560e6, 490e6, 6), (10, 505e6, 388e6, 12)],
    ids=["ours", "cuDNN"],
)
def test_attention_runs_at_the_measured_rates(tmp_path, compute_major, forward, backward, joining_bytes):
    result = train(tmp_path, attention, compute_major=compute_major)
    (found,) = result["opportunities"]
    assert (found["kind"], found["chain"]) == ("attention", ["bmm", "div", "masked_fill", "softmax", "bmm"])
    flops = 4 * 128 * LENGTH * LENGTH * 128 / 2
    joining_us = joining_bytes * TOKENS * WIDTH / BYTES_PER_US
    assert found["time_us"] - found["kernel_saving_us"] == approx(
        3 * (flops / forward + 2.5 * flops / backward + joining_us), rel=0.05
    )
    assert result["predicted_mfu"] * result["predicted_step_us"] == approx(result["mfu"] * result["step_us"])


def test_the_loss_also_aligns_its_vocabulary(tmp_path):
    def head(trace):
        linear(trace, 50257, rate=0.1, kernel="cutlass_75_tensorop_bf16_s1688gemm_align1")
        chain(trace, ("cross_entropy_loss", [TOKENS, 50257], [TOKENS]))

    (found,) = train(tmp_path, head)["opportunities"]
    fused_us = 3 * (6 * TOKENS * WIDTH * 50257 / 700e6 + 4 * TOKENS * 50257 / BYTES_PER_US / 4)
    assert (found["kind"], found["time_us"] - found["kernel_saving_us"]) == ("loss", approx(fused_us, rel=0.01))


def test_fp8_saves_a_share_of_the_gemms_less_its_casts_and_is_no_part_of_the_prediction(tmp_path):
    side = 8192
    result = train(tmp_path, lambda trace: trace.gemm(TOKENS, side, side, trains=True))
    in_16_bits = 6 * TOKENS * side * side / (0.71 * PEAK)
    casts = 6 * (2 * TOKENS * side + side * side) / BYTES_PER_US
    assert result["fp8_saving_us"] == approx(3 * (in_16_bits * (1 - 1 / 1.8) - casts), rel=0.01)
    assert result["step_us"] - result["predicted_step_us"] < 0.01 * result["fp8_saving_us"]


@pytest.mark.parametrize(
    ("sides", "dtype", "compute_major"),
    [
        ((1024, 8192), "c10::BFloat16", 9),
        ((8200, 8192), "c10::BFloat16", 9),
        ((8192, 8192), "float", 9),
        ((8192, 8192), "c10::BFloat16", 8),
    ],
    ids=["narrow", "no multiple of 16", "fp32", "Ampere"],
)
def test_fp8_is_not_estimated_where_it_would_not_run(tmp_path, sides, dtype, compute_major):
    def block(trace):
        trace.gemm(TOKENS, *sides, dtype=dtype, trains=True)

    assert train(tmp_path, block, compute_major=compute_major)["fp8_saving_us"] is None


def predicts_an_epilogue(tmp_path, sides, dtype, ops):
    """Only Hopper has them, so it is then predicted to save more than the next GPU."""

    def block(trace):
        trace.gemm(*sides, dtype={torch.bfloat16: "c10::BFloat16", torch.float16: "c10::Half"}[dtype], trains=True)
        chain(trace, *ops)

    (hopper,), (other,) = (train(tmp_path, block, compute_major=major)["opportunities"] for major in (9, 10))
    return hopper["kernel_saving_us"] > other["kernel_saving_us"]


@pytest.mark.parametrize(
    ("tokens", "depth", "classes", "dtype", "expected"),
    [
        (8192, 4096, 32000, torch.bfloat16, True),
        (8192, 4096, 32000, torch.float16, False),
        (8192, 5120, 32000, torch.bfloat16, False),
        (1920, 1024, 32000, torch.bfloat16, True),  # its first chunk has 1024 rows
        (1792, 1024, 32000, torch.bfloat16, False),
        (65536, 1024, 4000, torch.bfloat16, True),  # padded to 4096
        (65536, 1024, 3968, torch.bfloat16, False),
    ],
)
def test_the_loss_epilogue_is_predicted_where_the_op_takes_it(tmp_path, tokens, depth, classes, dtype, expected):
    padded = len(cross_entropy.padded_values(torch.empty(classes), dtype, snapshot=False))
    is_faster = lm_head_epilogue.is_faster(cross_entropy._chunk_tokens(tokens), depth, padded)
    ops = [("cross_entropy_loss", [tokens, classes], [tokens])]

    assert predicts_an_epilogue(tmp_path, (tokens, depth, classes), dtype, ops) == expected
    assert (is_faster and dtype in limits.LM_HEAD_EPILOGUE_DTYPES) == expected


@pytest.mark.parametrize(
    ("rows", "depth", "width", "expected"),
    [(2048, 1024, 2048, True), (1792, 1024, 2048, False), (2304, 1024, 2048, False), (2304, 512, 2048, True)],
    ids=["one wave", "too small", "a wave and a bit", "the same, but shallow"],
)
def test_the_mlp_epilogue_is_predicted_where_the_op_takes_it(tmp_path, monkeypatch, rows, depth, width, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the trace's GPU counts, and not this machine's
    ops = [(name, [rows, width]) for name in ("pow", "mul", "tanh", "add", "mul")]

    assert predicts_an_epilogue(tmp_path, (rows, depth, width), torch.float16, ops) == expected
    assert mlp_epilogue.is_faster(rows, depth, width) == expected


def test_an_unfused_adam_shrinks_to_its_bytes(tmp_path):
    trace = Trace()
    with trace.step():
        for _ in range(2):  # two micro-batches do not make twice the weights
            linear(trace)
            trace.backward()
            trace.thread = AUTOGRAD
            with trace.op("torch::autograd::AccumulateGrad", [10_000, 10_000], dtype="float"):
                pass
            trace.thread = 1
        with trace.annotation("Optimizer.step#AdamW.step"):
            for name in ("_foreach_lerp_", "_foreach_sqrt", "_foreach_addcdiv_"):
                trace.call(name, us=1000)
    found = by("kind", trace.analyze(tmp_path)["opportunities"])["optimizer"]
    assert found["saving_us"] == approx(3000 - 28e8 / BYTES_PER_US, rel=0.01)


def test_a_slow_host_sets_the_fused_step(tmp_path):
    def small(trace):
        scores = [8, 64, 64]
        trace.gemm(8, 64, 64, 64, rate=0.001, trains=True)
        for name in ("div", "add", "softmax", "dropout"):
            trace.elementwise(name, scores, us=20, backward_us=20)
        trace.gemm(8, 64, 64, 64, rate=0.001, trains=True)

    result = train(tmp_path, small, launch_us=300)
    assert (result["verdict"], result["predicted_step_us"]) == ("launch-bound", approx(3 * 1300))


def test_compiled_attention_takes_its_backward_kernels_along(tmp_path):
    def compiled(trace):
        def backward():
            trace.gemm(128, LENGTH, 128, LENGTH, rate=0.3)
            trace.call("triton_per_fused__softmax_backward_data_2", SCORES, SCORES, us=2000)
            trace.call("triton_poi_fused_gelu_backward_3", HIDDEN, HIDDEN, us=700)

        with trace.defer(backward, "CompiledFunction"):
            trace.call("triton_red_fused_native_layer_norm_0", HIDDEN, HIDDEN, us=700)
            trace.gemm(128, LENGTH, 128, LENGTH, rate=0.3)
            trace.call("triton_red_fused__softmax_div_1", SCORES, [LENGTH, LENGTH], SCORES, us=1000)
            trace.gemm(128, LENGTH, LENGTH, 128, rate=0.3)

    (found,) = train(tmp_path, compiled)["opportunities"]
    gemms_us = 3 * 2 * 128 * LENGTH * LENGTH * 128 / PEAK / 0.3
    assert (found["kind"], found["time_us"]) == ("attention", approx(3 * (gemms_us + 3000), rel=1e-3))


@pytest.mark.parametrize(
    "ops",
    [
        [("softmax", HIDDEN)],
        [("sigmoid", HIDDEN)],
        [("mul", HIDDEN), ("rsqrt", HIDDEN), ("mul", HIDDEN, HIDDEN)],
        [("dropout", HIDDEN), ("add", HIDDEN, [WIDTH])],
        [("cumsum", HIDDEN), ("relu", [7, 7])],
    ],
)
def test_look_alikes_are_no_opportunity(tmp_path, ops):
    result = train(tmp_path, lambda trace: (linear(trace), chain(trace, *ops)))
    assert result["opportunities"] == []


def test_an_unknown_gpu_gets_the_chain_but_no_prediction(tmp_path):
    result = train(tmp_path, rms_norm, gpu="NVIDIA Z9000")
    assert [found["kind"] for found in result["opportunities"]] == ["norm"]
    assert result["predicted_step_us"] is None
