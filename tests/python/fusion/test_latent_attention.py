"""Between the projections and attention, heads are cut, rotated in part and joined with no copy by PyTorch."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mfuse
from mfuse.fusion.replay import tape
from mfuse.ops import rotary
from zoo.agreement import assert_gradients_agree, assert_steps_agree, assert_tensors_agree, gradients_of, run_step
from zoo.batch import LAYERS, ROWS, VOCAB, make_batch
from zoo.bf16_rule import bf16_rule_violations
from zoo.specimen import build_randomised

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": LAYERS}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
LATENT |= {"num_key_value_heads": 2, "first_k_dense_replace": LAYERS}
# The fields, and how many of a layer's rotations are done in place.
FAMILIES = {
    "deepseek_v3": (LATENT | {"q_lora_rank": None}, 1),
    "deepseek_v2": (LATENT | {"q_lora_rank": 32}, 1),
    "gpt_neox": ({"rotary_pct": 0.25}, 2),
}


def language_model(family, device):
    tokens = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    fields = SIZES | tokens | FAMILIES[family][0] | {"num_attention_heads": 2, "use_cache": False}
    config = transformers.AutoConfig.for_model(family, **fields)
    return build_randomised(lambda: transformers.AutoModelForCausalLM.from_config(config), device)


def step(model, batch):
    return {"loss": model(input_ids=batch.tokens, labels=batch.tokens).loss}


@pytest.fixture
def in_place(monkeypatch):
    """For each partial rotation that has been launched, whether it was."""
    launches, real = [], rotary._PARTIAL_ROPE

    def spy(like, **fields):
        launches.append(fields["x"].data_ptr() == fields["out"].data_ptr())
        real(like, **fields)

    monkeypatch.setattr(rotary, "_PARTIAL_ROPE", spy)
    return launches


@pytest.mark.usefixtures("our_attention")
@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_is_left_to_pytorch(family, kernel_device, monkeypatch):
    eager, batch = language_model(family, kernel_device), make_batch(kernel_device, seq=12)
    fused, calls, rotations = mfuse.fuse(copy.deepcopy(eager)), set(), []

    def note_call(function, arguments, result, real=tape._label_of):
        if isinstance(result, torch.Tensor) and result.dim() == 4 and len(result) == ROWS:
            calls.add(str(function))
        return real(function, arguments, result)

    def note_launch(recorder, kernel, fields, label, real=tape.Recorder.launched):
        if kernel.name == "partial_rope":
            x, out = (fields[kernel.layout.fields[name].start] for name in ("x", "out"))
            rotations.append(x.data_ptr() == out.data_ptr())
        real(recorder, kernel, fields, label)

    monkeypatch.setattr(tape, "_label_of", note_call)
    monkeypatch.setattr(tape.Recorder, "launched", note_launch)
    run_step(step, fused, batch, autocast=True)

    sides = ((fused, True), (eager, True), (eager, False))
    assert bf16_rule_violations(*(run_step(step, model, batch, cast).gradients for model, cast in sides)) == {}
    assert calls == set()
    assert sum(rotations) == 2 * FAMILIES[family][1]
    report = mfuse.explain(fused).to_dict()
    assert not report["not_replayed"]
    assert "compiled" not in {each["kind"] for each in report["fused"] if "att" in each["module"]}


def test_the_cache_holds_the_same_keys(kernel_device):
    eager = language_model("deepseek_v3", kernel_device)

    def cached_step(model, batch):
        out = model(input_ids=batch.tokens, labels=batch.tokens, use_cache=True)
        layer = out.past_key_values.layers[-1]
        return {"loss": out.loss, "keys": layer.keys, "values": layer.values}

    fused = mfuse.fuse(copy.deepcopy(eager))
    for length in (12, 9):  # the second is traced as a symbol
        batch = make_batch(kernel_device, seq=length)
        assert_steps_agree(run_step(cached_step, fused, batch), run_step(cached_step, eager, batch))
    assert not mfuse.explain(fused).to_dict()["skipped"]


def rotated(x, angles):
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), -1)


def concatenated(own, shared):
    return torch.cat((own, shared.expand(-1, -1, 2, -1)), -1)


def assigned(own, shared):
    keys = own.new_empty(*own.shape[:-1], 32)
    keys[:, :, :, 16:] = shared
    keys[:, :, :, :16] = own
    return keys


def shared_first(own, shared):
    return torch.cat((shared.repeat(1, 1, 2, 1), own), -1)


def with_a_gap(own, shared):
    keys = own.new_zeros(*own.shape[:-1], 32)
    keys[..., 16:] = shared
    keys[..., :8] = own[..., :8]
    return keys


class Latent(nn.Module):
    """Its heads come after the positions."""

    def __init__(self, join=concatenated, keeps_query=False):
        super().__init__()
        self.join, self.keeps_query = join, keeps_query
        self.query, self.down, self.up = nn.Linear(24, 64), nn.Linear(24, 40), nn.Linear(24, 64)
        self.register_buffer("angles", 3 * torch.randn(7, 1, 8))

    def forward(self, x):
        projected = self.query(x)
        own, turned = projected.unflatten(-1, (2, 32)).split(16, -1)
        queries = torch.cat((own, rotated(turned, self.angles)), -1)
        latent, shared = self.down(x).split((24, 16), -1)
        own, values = self.up(latent).unflatten(-1, (2, 32)).split(16, -1)
        keys = self.join(own, rotated(shared[:, :, None], self.angles))
        out = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (queries, keys, values)))
        return out.square().mean() + (projected.sin().mean() if self.keeps_query else 0)


def models(device, monkeypatch, **options):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    eager = build_randomised(Latent, device, **options)
    return mfuse.fuse(copy.deepcopy(eager)), eager, 3 * torch.randn(2, 7, 24).to(device)


def plain_step(model, x):
    return {"loss": model(x)}


@pytest.mark.parametrize(("join", "joins"), [(concatenated, 1), (assigned, 1), (shared_first, 1), (with_a_gap, 0)])
def test_spellings_of_the_join(join, joins, kernel_device, monkeypatch, in_place):
    fused, eager, x = models(kernel_device, monkeypatch, join=join)
    run_step(plain_step, fused, x)
    before = mfuse.ops.launch_counts().get("join_heads_backward", 0)

    assert_steps_agree(run_step(plain_step, fused, x), run_step(plain_step, eager, x))
    assert mfuse.ops.launch_counts().get("join_heads_backward", 0) - before == joins
    assert any(in_place)


class RotatedIntoItsSlice(Latent):
    def forward(self, x):
        heads = self.query(x).unflatten(-1, (2, 32))
        heads[..., 16:] = rotated(heads.split(16, -1)[1], self.angles)
        return F.scaled_dot_product_attention(*[heads.transpose(1, 2)] * 3).square().mean()


def test_a_piece_of_a_split_may_be_overwritten_through_its_base(kernel_device, monkeypatch):
    monkeypatch.setenv("MFUSE_COMPILE", "0")
    eager, x = build_randomised(RotatedIntoItsSlice, kernel_device), torch.randn(2, 7, 24).to(kernel_device)
    fused = mfuse.fuse(copy.deepcopy(eager))

    assert_steps_agree(run_step(plain_step, fused, x), run_step(plain_step, eager, x))
    assert not mfuse.explain(fused).graph_breaks
    assert "rope" in {each.kind for each in mfuse.explain(fused).fused}


def test_a_projection_that_is_read_again_is_not_overwritten(kernel_device, monkeypatch, in_place):
    fused, eager, x = models(kernel_device, monkeypatch, keeps_query=True)

    assert_steps_agree(run_step(plain_step, fused, x), run_step(plain_step, eager, x))
    assert in_place
    assert not any(in_place)


def keep_gemms(_, op, *args, **kwargs):
    is_gemm = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if is_gemm else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, keep_gemms)},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_a_recomputation_rotates_once(options, kernel_device, monkeypatch):
    fused, eager, x = models(kernel_device, monkeypatch)

    def checkpointed(model, x):
        return {"loss": checkpoint(model, x.requires_grad_(), **options)}

    for _ in range(2):
        assert_steps_agree(run_step(checkpointed, fused, x), run_step(plain_step, eager, x))


def test_second_derivatives_and_a_second_backward_pass(kernel_device, monkeypatch):
    fused, eager, x = models(kernel_device, monkeypatch)
    x_grads = []
    for model in (fused, eager):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(x.requires_grad_())
        x_grads += [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    for x_grad in x_grads[:2]:
        assert_tensors_agree(x_grad, x_grads[2])
    assert_gradients_agree(gradients_of(fused), gradients_of(eager))
