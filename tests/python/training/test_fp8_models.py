"""`fuse(model, precision="fp8")`, on models so small that the least size of an FP8 layer has to be lowered."""

import copy
import io

import pytest
import torch
from torch import nn
from training_runs import adapt
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import mfuse
from mfuse.fusion.patterns import fp8
from mfuse.ops.linear import fp8_cast, fp8_gemm
from zoo import SPECIMENS, make_batch
from zoo.agreement import assert_steps_agree, gradients_of, run_step

VOCAB, WIDTH = 48, 32
LLAMA_LAYERS = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{n}_proj" for n in ("gate", "up", "down"))]


@pytest.fixture(autouse=True)
def _small_layers_gain(monkeypatch):
    monkeypatch.setattr(fp8, "MIN_SIDE", WIDTH)


def llama(device, dtype=torch.bfloat16, use_cache=False):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.1, use_cache=use_cache)).to(device, dtype)


def step(model, seed=0, autocast=False):
    """The gradients so far. They are not cleared."""
    device = next(model.parameters()).device
    tokens = torch.randint(VOCAB, (3, 7), generator=torch.Generator().manual_seed(seed)).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return gradients_of(model)


def distances(actual, expected):
    assert {name: each.dtype for name, each in actual.items()} == {name: each.dtype for name, each in expected.items()}
    return [float((actual[name].float() - each).norm() / each.float().norm()) for name, each in expected.items()]


def assert_rounded_to_fp8(actual, expected):
    """A wrong gradient is off by 1 or more, and one in bf16 by about 0.01."""
    assert 0.04 < max(distances(actual, expected)) < 0.4


def in_fp8(model):
    return {record.module for record in mfuse.explain(model).fused if record.kind == "fp8"}


def reasons(model):
    return {record.module: record.reason for record in mfuse.explain(model).skipped if record.kind == "fp8"}


def test_llamas_blocks_run_in_fp8_as_replays_and_accumulate(kernel_device):
    plain, fused = llama(kernel_device), mfuse.fuse(llama(kernel_device), strict=True, precision="fp8")
    # On a GPU, attention may round otherwise from run to run, which changes FP8's roundings too.
    first, same = step(fused), 0.25 if kernel_device == "cuda" else 0.02

    assert_rounded_to_fp8(first, step(plain))
    assert in_fp8(fused) == {f"model.layers.{index}.{name}" for index in range(2) for name in LLAMA_LAYERS}
    assert mfuse.explain(fused).coverage.replayed == 2
    assert fused.state_dict().keys() == plain.state_dict().keys()
    assert max(distances(step(fused), {name: 2 * each for name, each in first.items()})) < same

    fused.zero_grad()
    with torch.autograd.graph.save_on_cpu():  # which is owed each op
        assert max(distances(step(fused), first)) < same
    for reentrant in (False, True):
        fused.zero_grad()
        fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert max(distances(step(fused), first)) < same


def test_gpt2_has_biases_and_transposed_fp32_weights_under_autocast(kernel_device):
    torch.manual_seed(0)
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    sizes = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    plain = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, initializer_range=0.1)).to(kernel_device)
    for each in plain.parameters():
        each.data += 0.1 * torch.randn_like(each) * (each.dim() == 1)
    fused = mfuse.fuse(copy.deepcopy(plain), precision="fp8")

    assert_rounded_to_fp8(step(fused, autocast=True), step(plain, autocast=True))
    assert len(in_fp8(fused)) == 8
    assert mfuse.explain(fused).coverage.replayed == 2


def test_lora_has_its_frozen_layers_in_fp8_and_its_adapters_as_they_were(kernel_device):
    plain = adapt(
        llama(kernel_device, torch.float32, use_cache=True), target_modules=["q_proj", "k_proj", "v_proj", "down_proj"]
    )
    fused = mfuse.fuse(copy.deepcopy(plain), strict=True, precision="fp8")

    assert_rounded_to_fp8(step(fused, autocast=True), step(plain, autocast=True))
    assert len(in_fp8(fused)) == 2 * len(LLAMA_LAYERS)
    assert len(reasons(fused)) == 16
    assert all("lora_" in module for module in reasons(fused))


@pytest.mark.parametrize("name", ["plain_gpt", "in_place", "parallel_block"])
def test_without_its_rounding_a_step_is_the_unfused_one(name, monkeypatch):
    def unrounded(x, _fp8, layouts, _scale=None):
        rows, columns = (each if wanted else None for each, wanted in zip((x, x.t()), layouts, strict=True))
        return fp8_cast.Quantized(rows, columns, torch.ones(1))

    monkeypatch.setattr(fp8_cast, "reference", unrounded)
    specimen, batch = SPECIMENS[name], make_batch("cpu")
    fused = mfuse.fuse(specimen.build("cpu"), precision="fp8")

    assert_steps_agree(run_step(specimen.step, fused, batch), run_step(specimen.step, specimen.build("cpu"), batch))
    assert in_fp8(fused)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.router, self.modulation = nn.Linear(32, 32), nn.Linear(32, 16), nn.Linear(32, 32)
        self.odd, self.small = nn.Linear(32, 40), nn.Linear(32, 16)

    def forward(self, x):
        gated = self.large(x) * self.router(x).softmax(-1).topk(1).values + self.odd(x)[..., :32]
        return gated * self.modulation(x.mean(1))[:, None] + self.small(x.sin())[..., :1]


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_explain_says_why_a_layer_stays_and_copies_keep_the_precision(device):
    x, plain = torch.randn(2, 64, 32, device=device), Blocks().to(device)
    fused = mfuse.fuse(copy.deepcopy(plain), precision="fp8")
    out = fused(x)

    assert in_fp8(fused) == {"blocks.0.large", "blocks.1.large"}
    found = reasons(fused)
    assert "16 x 32, and a side under 32" in found["blocks.0.small"]
    assert "it is a router" in found["blocks.0.router"]
    assert "no multiple of 16" in found["blocks.0.odd"]
    assert "too few rows" in found["blocks.0.modulation"]
    assert "outside the blocks" in found["head.0"]
    torch.save(fused, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), out)
    assert not torch.allclose(out, plain(x), atol=1e-4)
    torch.testing.assert_close(mfuse.fuse(fused)(x), plain(x))


def test_a_model_without_a_large_layer_is_warned_of(monkeypatch):
    monkeypatch.undo()
    model = mfuse.fuse(nn.Sequential(nn.Linear(32, 32), nn.ReLU()), precision="fp8")
    with pytest.warns(UserWarning, match="none of the linear layers runs in FP8"):
        model(torch.randn(4, 32))


@pytest.mark.parametrize("precision", ["FP8", "bf16", "", torch.float8_e4m3fn, True])
def test_an_unknown_precision_is_refused(precision):
    model = Blocks()
    with pytest.raises(ValueError, match='precision must be None or "fp8"'):
        mfuse.fuse(model, precision=precision)
    assert "forward" not in vars(model)


def test_a_gpu_without_fp8_is_refused_also_if_the_model_moves_there_later(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "NVIDIA A100")
    moved, lack = mfuse.fuse(Blocks(), precision="fp8"), fp8_gemm.lack
    monkeypatch.setattr(fp8_gemm, "lack", lambda _: lack(torch.device("cuda", 0)))

    for refused in (lambda: mfuse.fuse(Blocks(), precision="fp8"), lambda: moved(torch.randn(2, 4, 32))):
        with pytest.raises(mfuse.FusionError, match=r"8\.9 or later .* NVIDIA A100 has 8\.0"):
            refused()
