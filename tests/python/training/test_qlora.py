"""LoRA on bitsandbytes' layers: 4-bit blocks are captured whole, and keep no dequantised weight."""

import pytest
import torch
from training_runs import MODES, adapt, assert_trains_alike, batches, under_peft

import mfuse
from mfuse.integrations import _bitsandbytes
from mfuse.ops.quantized import Spec, quantized_linear
from quantized_models import load_quantized, save_in_bf16
from zoo import SPECIMENS
from zoo.agreement import assert_steps_agree, assert_tensors_agree, run_step
from zoo.batch import LAYERS
from zoo.bf16_rule import bf16_rule_violations
from zoo.records import assert_fused

bnb = pytest.importorskip("bitsandbytes")
QWEN = SPECIMENS["qwen2-sdpa"]  # some of its layers have a bias


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_in_bf16(QWEN, tmp_path_factory.mktemp("qwen"))


@pytest.fixture(params=["its GEMM", "dequantised"])
def either_gemm(request, monkeypatch):
    if request.param == "dequantised":
        monkeypatch.setattr(_bitsandbytes, "_MOST_ROWS_FOR_ITS_GEMM", 0)


def prepared(model, mode="non-reentrant", **options):
    import peft

    peft.prepare_model_for_kbit_training(model).gradient_checkpointing_enable(MODES[mode])
    return adapt(model, **options)


def assert_all_fused(model):
    report = mfuse.explain(model).to_dict()
    assert_fused(report, under_peft(QWEN.expected))
    assert (report["skipped"], report["graph_breaks"]) == ([], [])
    assert report["coverage"] == dict.fromkeys(("blocks", "captured", "replayed"), LAYERS)


def test_the_usual_recipe_is_as_accurate_as_unfused_and_its_tapes_keep_only_packed_weights(
    folder, kernel_device, recordings, monkeypatch
):
    monkeypatch.setattr(_bitsandbytes, "_MOST_ROWS_FOR_ITS_GEMM", 0)  # as at a real batch size
    fused, eager, exact = (
        prepared(load_quantized(folder, kernel_device, dtype)) for dtype in (*[torch.bfloat16] * 2, torch.float32)
    )
    (batch,), runs = batches(kernel_device, [13]), ((mfuse.fuse(fused), True), (eager, True), (exact, False))

    assert not bf16_rule_violations(*(run_step(QWEN.step, model, batch, on).gradients for model, on in runs))

    assert_all_fused(fused)
    torch.testing.assert_close(fused.state_dict(), eager.state_dict(), rtol=0, atol=0)  # both have cast the biases
    sizes = {each.in_features * each.out_features for each in fused.modules() if isinstance(each, bnb.nn.Linear4bit)}
    buffers = [view for program in recordings for view in program._memory.buffers if view.dtype.is_floating_point]
    weights = {view for view in buffers if torch.Size(view.size).numel() in sizes}
    assert weights
    for program in recordings:
        kept = program._needed | program._memory.constants.keys()
        assert weights.isdisjoint(program._memory.buffers[buffer] for buffer in kept)


def test_with_dropout_and_a_reentrant_checkpoint_it_trains_as_unfused(folder, taped_device):
    options = {"lora_dropout": 0.25, "target_modules": ["q_proj", "up_proj", "down_proj"]}
    fused, eager = (prepared(load_quantized(folder, taped_device, torch.float32), "reentrant", **options) for _ in "ab")

    assert_trains_alike(mfuse.fuse(fused), eager, QWEN.step, batches(taped_device, [12, 12]))

    assert_all_fused(fused)


def test_under_fp8_explain_lists_each_4_bit_layer(device):
    layers = (bnb.nn.Linear4bit(64, 64, bias=False, compute_dtype=torch.float32) for _ in range(2))
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.LayerNorm(64), each) for each in layers)).to(device)
    with pytest.warns(UserWarning, match="has no effect"):
        mfuse.fuse(model, precision="fp8")(torch.randn(3, 64, device=device))
    assert {each.module for each in mfuse.explain(model).skipped if "quantised" in each.reason} == {"0.1", "1.1"}


def test_the_meter_counts_4_bit_layers_as_dense_ones(folder, device):
    def counted(model):
        meter = mfuse.Meter(model)
        (batch,) = batches(device, [12])
        run_step(QWEN.step, model, batch)
        meter.step(24)
        return meter.flops_per_token, meter.peak_dtype

    dense = QWEN.build().to(device, torch.bfloat16)
    flops, dtype = counted(adapt(load_quantized(folder, device, torch.bfloat16)))
    assert flops and (flops, dtype) == counted(adapt(dense))


@pytest.mark.filterwarnings("ignore:mfuse could not capture any block")
def test_8_bit_layers_run_as_written():
    """Not on a GPU, where they round their inputs to int8, and so magnify a difference in the last bit."""

    def step(treat):
        torch.manual_seed(0)
        layer = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)
        model = treat(torch.nn.Sequential(torch.nn.LayerNorm(64), layer, torch.nn.GELU()).to("cpu"))
        return run_step(lambda model, x: {"loss": model(x).square().sum()}, model, torch.randn(2, 5, 64))

    assert_steps_agree(step(mfuse.fuse), step(lambda model: model))


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("kind", "is_nested", "stored", "storage"),
    [("nf4", True, torch.float32, torch.uint8), ("fp4", False, torch.bfloat16, torch.bfloat16)],
)
def test_the_op_is_bitsandbytes_own_layer_with_an_adapter(kind, is_nested, stored, storage, create_graph, device):
    torch.manual_seed(0)
    weight = torch.randn(96, 128, device=device, dtype=stored)
    packed, state = bnb.functional.quantize_4bit(
        weight, quant_type=kind, compress_statistics=is_nested, quant_storage=storage
    )
    form, scales = _bitsandbytes.read_state(state, lambda owner, name: getattr(owner, name, None), lambda each: each)
    shapes = (2, 9, 128), (96,), (2, 9, 8), (96, 8)
    x, bias, low_rank, up = leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    saved = []

    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        actual = quantized_linear(x, Spec(form, x.dtype, 1.5), bias, low_rank, up, packed, *scales)

    assert {each.data_ptr() for each in saved} == {each.data_ptr() for each in (low_rank, up, packed, *scales)}
    results = []
    for out in (actual, bnb.matmul_4bit(x, packed, state, bias=bias) + low_rank @ up.T * 1.5):
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=create_graph)
        again = torch.autograd.grad(sum(each.square().sum() for each in grads), leaves) if create_graph else ()
        results.append((out, *grads, *again))
    for ours, theirs in zip(*results, strict=True):
        assert_tensors_agree(ours, theirs)


class Transposed(torch.nn.Module):
    """Its weight was quantised as [in, out], which `matmul_4bit` tells from the shapes."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(64)
        self.packed, self.state = bnb.functional.quantize_4bit(torch.randn(64, 128))

    def forward(self, x):
        return bnb.matmul_4bit(self.norm(x), self.packed, self.state)


@pytest.mark.filterwarnings("ignore:matmul_4bit", "ignore:mfuse could not capture any block")
def test_a_transposed_weight_is_not_taken_for_a_linear_layer():
    model, x = Transposed(), torch.randn(3, 64)
    expected = model(x)
    assert_tensors_agree(mfuse.fuse(model)(x), expected)
