"""Reaches every instantiation of every kernel with as little work as possible. scripts/sanitize runs this file.

Accuracy is tested elsewhere. Here, results must be finite.
"""

from functools import partial

import experts_cases
import modulation_cases
import pytest
import torch
from accuracy_rule import both_passes
from op_catalog import OPS, each_op
from op_target import (
    ATTENTION,
    BF16,
    CLIPPED_ADAMW,
    FP16,
    FP32,
    HEAD_LOSS,
    JOIN,
    LOG_PROBS,
    LOSS,
    MLP,
    NORM,
    OUTPUT_GATE,
    ROPE,
    SOFTMAX,
    both_sizes,
    every_dtype,
)
from tensor_layouts import unaligned
from test_delta_rule_op import boundaries, draw

import mfuse
from mfuse import ops
from mfuse.ops.head_parts import join_heads, split_heads
from mfuse.ops.norm import RMS_NORM, Formula
from mfuse.ops.output_gate import gate_output
from mfuse.ops.qk_norm_rope import Spec, qk_norm_rope
from mfuse.ops.rotary import Pairs, rotate

both_alignments = pytest.mark.parametrize("layout", [lambda tensor: tensor, unaligned], ids=["aligned", "unaligned"])


def run(gpu, kernels, function, inputs, layout=lambda tensor: tensor):
    def out_grads_for(outputs):
        return [layout(torch.randn_like(output)) for output in outputs]

    with gpu.launching(kernels):
        results = both_passes(function, {name: layout(tensor) for name, tensor in inputs.items()}, out_grads_for)
    assert all(tensor.isfinite().all() for tensor in results.values())


def sm_count():
    return torch.cuda.get_device_properties().multi_processor_count


# Rows that share a warp, fill several, fill the block, and are too wide to stage; each with a ragged twin.
@each_op("add_rms_norm", "softmax")
@every_dtype
@pytest.mark.parametrize("width", [24, 27, 1032, 1035, 8192, 8200, 8203])
def test_row_kernels(gpu, op, dtype, width):
    run(gpu, op.kernels, partial(op.fused, dropout_p=0.1), op.inputs(gpu, (7, width), dtype))


@each_op("layer_norm", "softmax")
def test_rows_too_wide_for_registers(gpu, op):
    run(gpu, op.kernels, op.fused, op.inputs(gpu, (3, 32776), BF16))


@pytest.mark.parametrize("half", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [768, 8200])
@pytest.mark.parametrize("widened", [(True, False), (False, True), (True, True)], ids=["second", "out", "both"])
def test_row_kernels_on_mixed_types(gpu, half, width, widened):
    second, out = (FP32 if wide else half for wide in widened)
    x, other = gpu.leaf((9, width), half), gpu.leaf((9, width), second)

    run(gpu, NORM, partial(ops.layer_norm, dropout_p=0.1, out_dtype=out), {"x": x, "residual": other})
    run(gpu, SOFTMAX, partial(ops.softmax, dropout_p=0.1, out_dtype=out), {"scores": x, "bias": other})


# Rows that share a warp, fill several, fill the block with and without a gate, and are too wide to stage or to hold.
@pytest.mark.parametrize("parts", modulation_cases.PARTS)
@pytest.mark.parametrize(
    ("branch", "stream", "width"),
    [
        *((*dtypes, 1032) for dtypes in modulation_cases.FAST_DTYPES),
        *((BF16, BF16, width) for width in (24, 27, 4096, 8192, 8200, 8203)),
        (FP32, FP32, 8192),
    ],
    ids=str,
)
def test_modulation(gpu, parts, branch, stream, width):
    inputs = modulation_cases.draw(gpu, parts, (3, 7, width), branch, stream)

    run(gpu, modulation_cases.KERNELS, partial(modulation_cases.ours, out_dtype=branch), inputs)


def test_modulation_with_blocks_that_take_many_rows(gpu):
    inputs = modulation_cases.draw(gpu, "both", (sm_count() // 2, 29, 1032))

    run(gpu, modulation_cases.KERNELS, modulation_cases.ours, inputs)


@every_dtype
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("width", [72, 1032, 1035, 32776])
def test_output_gate(gpu, dtype, per_head, width):
    inputs = {"x": gpu.leaf((7, width), dtype), "gate": gpu.leaf((7, 1 if per_head else width), dtype)}

    run(gpu, OUTPUT_GATE, lambda x, gate: gate_output(x, gate)[0], inputs)


def test_softmax_with_a_large_shared_bias(gpu):
    inputs = {"scores": gpu.leaf((2, 67, 8192), FP32), "bias": gpu.normal((67, 8192), FP32)}

    run(gpu, SOFTMAX, ops.softmax, inputs)


@each_op("layer_norm", "dropout_add", "softmax")
@both_sizes
@pytest.mark.parametrize("width", [1032, 8200])
def test_row_kernels_on_unaligned_pointers(gpu, op, dtype, width):
    run(gpu, op.kernels, op.fused, op.inputs(gpu, (3, width), dtype), unaligned)


@each_op("layer_norm", "softmax")
@pytest.mark.parametrize(
    ("dtype", "width", "rows_per_block", "turns"),
    [(BF16, 8, 512, 1), (BF16, 4104, 1, 5), (FP32, 1032, 5, 3), (BF16, 8200, 1, 1)],
    ids=["narrow", "staged", "staged-teams", "streamed"],
)
def test_blocks_loop_over_rows_and_reuse_their_stages(gpu, op, dtype, width, rows_per_block, turns):
    rows = sm_count() * rows_per_block * turns + 3

    run(gpu, op.kernels, op.fused, op.inputs(gpu, (rows, width), dtype))


@each_op("bias_gelu", "swiglu")
@every_dtype
@pytest.mark.parametrize("width", [264, 35])
def test_activations(gpu, op, dtype, width):
    run(gpu, op.kernels, op.fused, op.inputs(gpu, (37, width), dtype))


@each_op("bias_gelu", "swiglu", "projection")
def test_blocks_that_sum_columns_loop_over_rows(gpu, op):
    blocks, rows_per_turn = 16 * sm_count(), 32

    run(gpu, op.kernels, op.fused, op.inputs(gpu, (blocks * rows_per_turn + 3, 8), BF16))


# More tiles than clusters, ragged edges, and steps both fewer and more than the epilogue's turns.
@pytest.mark.usefixtures("epilogues_at_any_size")
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("dtype", "transposed", "rows", "depth"), [(BF16, False, 128 * 133, 72), (torch.float16, True, 300, 584)]
)
def test_mlp_gemms(gpu, gated, dtype, transposed, rows, depth):
    shapes = {"weight": (72, depth), "bias": (72,), "down_weight": (depth, 72)}
    shapes |= {"up_weight": (72, depth), "up_bias": (72,)} if gated else {}
    inputs = {name: gpu.leaf(shape, dtype, std=0.05) for name, shape in shapes.items()}
    inputs = {name: tensor.t().contiguous().t() if transposed else tensor for name, tensor in inputs.items()}

    run(gpu, MLP, partial(ops.feed_forward, activation="silu"), inputs | {"x": gpu.leaf((rows + 3, depth), dtype)})


@pytest.mark.usefixtures("epilogues_at_any_size")
@pytest.mark.parametrize(("classes", "std"), [(128 * 133 + 3, 0.1), (301, 20.0)], ids=["one-try", "two-tries"])
def test_head_gemm(gpu, classes, std):
    inputs = {"hidden": gpu.leaf((37, 72), BF16), "weight": gpu.leaf((classes, 72), BF16, std=std)}

    run(gpu, HEAD_LOSS, ops.linear_cross_entropy, inputs | {"labels": gpu.integers(classes, (37,))})


@pytest.mark.usefixtures("epilogues_at_any_size")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("form", ["plain", "separate", "clamped"])
@pytest.mark.parametrize("is_sorted", [False, True], ids=["routed", "sorted"])
def test_experts(gpu, dtype, form, is_sorted):
    inputs = experts_cases.draw(gpu, form, dtype, is_sorted, tokens=300, width=72, hidden=136)

    run(gpu, experts_cases.GEMMS, partial(experts_cases.ours, **experts_cases.FORMS[form]), inputs)


@every_dtype
@both_alignments
def test_join(gpu, dtype, layout):
    run(gpu, JOIN, OPS["projection"].fused, OPS["projection"].inputs(gpu, (37, 16), dtype), layout)


@every_dtype
@both_alignments
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("columns", [16, 32], ids=["per-pair", "per-column"])
def test_rope(gpu, dtype, layout, interleaved, columns):
    inputs = {"x": gpu.leaf((2, 5, 3, 48), dtype)} | {name: gpu.normal((3, columns), dtype) for name in ("cos", "sin")}

    run(gpu, ROPE, partial(ops.rope, interleaved=interleaved, rotary_dim=32), inputs, layout)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("mask", ["none", "causal", "window", "documents", "deterministic"])
def test_attention(hopper, dtype, width, dropout_p, softcap, mask):
    """Several tiles each way, the last ragged, so that the stages are reused."""
    length = 515
    options = {
        "none": {},
        "causal": {"causal": True},
        "window": {"window": 130},
        "documents": {"documents": (torch.arange(length, device=hopper.device) // 200 - 1)[None]},
        "deterministic": {"causal": True, "deterministic": True},
    }[mask]
    heads = {"query": 2, "key": 1 + (mask == "causal"), "value": 1 + (mask == "causal")}
    inputs = {name: hopper.leaf((1, count, length, width), dtype) for name, count in heads.items()}

    run(hopper, ATTENTION, partial(ops.attention, dropout_p=dropout_p, softcap=softcap, **options), inputs)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "value_width"), [(72, 72), (88, 96), (192, 128), (248, 256), (512, 504)])
@pytest.mark.parametrize("options", [{"causal": True}, {"dropout_p": 0.1}, {"softcap": 5.0, "window": 130}], ids=str)
def test_attention_with_other_heads_and_sinks(hopper, dtype, width, value_width, options):
    heads = {"query": (2, width), "key": (1, width), "value": (1, value_width)}
    inputs = {name: hopper.leaf((1, count, 387, columns), dtype) for name, (count, columns) in heads.items()}

    run(hopper, ATTENTION, partial(ops.attention, **options), inputs | {"sinks": hopper.leaf((2,), FP32)})


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "rotated"), [(64, 64), (96, 32), (256, 256), (512, 128)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotates_first", [False, True])
def test_normed_rope(gpu, dtype, width, rotated, interleaved, rotates_first):
    inputs = {"x": gpu.leaf((2, 5, 19, width), dtype), "weight": gpu.leaf((width,), FP32)}
    inputs |= {name: gpu.normal((19, rotated), FP32) for name in ("cos", "sin")}
    spec = Spec(Formula(RMS_NORM, 1e-6), Pairs(rotated, interleaved), rotates_first)

    run(gpu, ["qk_norm_backward"], lambda **given: qk_norm_rope(**given, spec=spec)[0], inputs)


@every_dtype
@pytest.mark.parametrize("start", [32, 5], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("in_place", [False, True])
def test_regrouping_rope(gpu, dtype, start, in_place):
    def rotated(x, cos, sin):
        (x,) = split_heads(x.clone(), [64])
        return rotate(x, cos, sin, Pairs(32, start=start, regroups=True), in_place)[0]

    inputs = {"x": gpu.leaf((2, 5, 19, 64), dtype)} | {name: gpu.normal((19, 16), FP32) for name in ("cos", "sin")}

    run(gpu, ["partial_rope"], rotated, inputs)


@every_dtype
def test_join_heads(gpu, dtype):
    inputs = {"own": gpu.leaf((2, 11, 19, 32), dtype), "shared": gpu.leaf((2, 1, 19, 16), dtype)}

    run(gpu, ["join_heads_backward"], partial(join_heads, shared_first=False), inputs)


@every_dtype
@pytest.mark.parametrize(("classes", "softcap"), [(37, None), (37, 5.0), (50257, None), (128259, None)])
def test_loss(gpu, dtype, classes, softcap):
    labels = torch.tensor([0, classes - 1, -100], device=gpu.device)
    width = 8 if softcap is None else 7  # the hidden gradient is then no whole number of packs
    inputs = {"hidden": gpu.leaf((3, width), dtype), "weight": gpu.leaf((classes, width), dtype), "labels": labels}
    kernels = (*LOSS, "rescale") if dtype != torch.float16 else LOSS

    run(gpu, kernels, partial(ops.linear_cross_entropy, softcap=softcap, label_smoothing=0.1), inputs)


@every_dtype
@pytest.mark.parametrize(("classes", "softcap"), [(37, None), (50257, 5.0)])
def test_log_probs(gpu, dtype, classes, softcap):
    labels = torch.tensor([0, classes - 1, -100], device=gpu.device)
    inputs = {"hidden": gpu.leaf((3, 8), dtype), "weight": gpu.leaf((classes, 8), dtype), "labels": labels}

    run(gpu, LOG_PROBS, lambda **given: ops.linear_log_probs(**given, softcap=softcap)[:2], inputs)


@every_dtype
@both_alignments
def test_adamw(gpu, dtype, layout):
    parameters = [layout(gpu.leaf((count,), dtype)) for count in (1, 4099, 16387)]
    for parameter in parameters:
        parameter.grad = layout(gpu.normal(parameter.shape, dtype))

    with gpu.launching(CLIPPED_ADAMW):
        mfuse.AdamW(parameters, eps=0.01, max_grad_norm=1.0, amsgrad=layout is unaligned).step()

    assert all(parameter.isfinite().all() for parameter in parameters)


def test_adamw_over_two_launches(gpu):
    parameters = [row.requires_grad_() for row in gpu.normal((130, 5), FP32)]
    for parameter, grad in zip(parameters, gpu.normal((130, 5), FP32), strict=True):
        parameter.grad = grad

    with gpu.launching(CLIPPED_ADAMW):
        mfuse.AdamW(parameters, max_grad_norm=1.0).step()

    assert torch.stack(parameters).isfinite().all()


@pytest.mark.parametrize(("lengths", "sizes"), [([300], (128, 128)), ([3, 0, 270, 64], (72, 136))], ids=str)
def test_delta_rule(gpu, lengths, sizes):
    inputs = draw(gpu, sum(lengths), BF16, batch=1, states=len(lengths), sizes=sizes)
    packing = {"cu_seqlens": boundaries(lengths, gpu.device)} if len(lengths) > 1 else {}
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

    run(gpu, ["delta_rule_backward"], partial(ops.gated_delta_rule, **options, **packing), inputs)
