"""Attention, experts and activations that no pattern takes are listed as skipped; what only resembles them is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import mfuse

WIDTH, HEADS, HIDDEN, EXPERTS, TOKENS = 32, 2, 48, 4, 8


class Block(nn.Module):
    """`compute(block, x)` takes whichever of these weights it needs."""

    def __init__(self, compute):
        super().__init__()
        self.compute, self.norm = compute, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.narrow, self.widen = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.router, self.slope = nn.Linear(WIDTH, EXPERTS), nn.Parameter(torch.tensor([0.3]))

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()

    def forward(self, x):
        return x + self.compute(self, self.norm(x))


def skips_of(*blocks, strict=False):
    model = mfuse.fuse(nn.Sequential(*blocks), strict=strict)
    torch.manual_seed(0)
    model(torch.randn(2, TOKENS, WIDTH))
    return mfuse.explain(model).skipped


def assert_listed_once_a_layer(skips, kind, phrase):
    assert [(skip.kind, skip.module[0]) for skip in skips] == [(kind, "0"), (kind, "1")], skips
    assert all(phrase in skip.reason and "test_unfused_is_listed.py:" in skip.reason for skip in skips), skips


def custom_op(name, schema, function):
    op = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
    op.register_fake(function)
    op.register_autograd(lambda _ctx, *_grads: (None,) * (schema.count(",") + 1))
    return op


THREE, ONE = "(Tensor a, Tensor b, Tensor c) -> Tensor", "(Tensor x) -> Tensor"
named_kernel = custom_op("other_library::varlen_attn_fwd", THREE, lambda q, k, v: q + k + v)
packed_kernel = custom_op("other_library::flash_qkvpacked", ONE, lambda qkv: qkv.sum(-3))
nameless_kernel = custom_op("other_library::kernel", THREE, lambda q, k, v: q + k + v)
delta_rule = custom_op("other_library::chunk_delta_rule", THREE, lambda q, k, v: q + k + v)
flash_dropout = custom_op("flash_library::dropout", ONE, lambda x: x * 1)
opaque_activation = custom_op("other_library::squareplus", ONE, lambda x: (x + (x * x + 4).sqrt()) / 2)
expert_kernel = custom_op("other_library::scatter", THREE, lambda x, weights, _ids: x @ weights[0])


class OwnAttention(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    @staticmethod
    def backward(_ctx, grad):
        return grad, grad, grad


class WrappedKernel(OwnAttention):
    @staticmethod
    def forward(_ctx, q, k, v):
        return named_kernel(q, k, v)


def attending(attend):
    return lambda block, x: block.out(attend(*block.heads(x)).transpose(1, 2).flatten(2))


def on_three_axes(q, k, v):
    return F.scaled_dot_product_attention(*(each.flatten(0, 1) for each in (q, k, v))).unflatten(0, q.shape[:2])


ATTENTION = {
    "custom op": (named_kernel, "other_library::varlen_attn_fwd"),
    "packed": (lambda *qkv: packed_kernel(torch.stack(qkv, -3)), "flash_qkvpacked"),
    "custom op of any name": (nameless_kernel, "other_library::kernel"),
    "function around a kernel": (WrappedKernel.apply, "varlen_attn_fwd"),
    "function": (OwnAttention.apply, "autograd.Function"),
    "sdpa on three axes": (on_three_axes, "[batch, heads, tokens, width]"),
    "sdpa with shared keys": (lambda q, k, v: F.scaled_dot_product_attention(q, k[:1], v[:1]), "broadcast"),
    "sigmoid": (lambda q, k, v: (q @ k.mT - 2).sigmoid() @ v, "softmax"),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_listed(name):
    attend, phrase = ATTENTION[name]
    assert_listed_once_a_layer(skips_of(*(Block(attending(attend)) for _ in range(2))), "attention", phrase)


def test_flex_attention_is_listed():
    mask = create_block_mask(lambda _b, _h, query, key: query >= key, None, None, TOKENS, TOKENS, device="cpu")
    compute = attending(lambda q, k, v: flex_attention(q, k, v, block_mask=mask))
    blocks = [Block(compute).requires_grad_(False) for _ in range(2)]  # it has no CPU backward
    assert_listed_once_a_layer(skips_of(*blocks), "attention", "FlexAttention")


def between_layers(activate):
    return lambda block, x: block.down(activate(block, block.up(x)))


def xielu(block, h):
    slope = F.softplus(block.slope)
    return torch.where(
        h > 0, slope * h * h + h / 2, (torch.expm1(torch.min(h, -block.slope.detach())) - h) * slope + h / 2
    )


ACTIVATIONS = {
    "mish": (between_layers(lambda _, h: F.mish(h)), "(mish)"),
    "elu in place": (between_layers(lambda _, h: F.elu(h, inplace=True)), "(elu)"),
    "softplus and dropout": (between_layers(lambda _, h: F.dropout(F.softplus(h), 0.1)), "(softplus)"),
    "tanh": (between_layers(lambda _, h: h.tanh()), "(tanh)"),
    "asinh": (between_layers(lambda _, h: h + h.asinh()), "(asinh)"),
    "prelu": (between_layers(lambda block, h: F.prelu(h, block.slope)), "learned parameters"),
    "xielu": (between_layers(xielu), "learned parameters"),
    "swish with a learned slope": (between_layers(lambda block, h: h * (block.slope * h).sigmoid()), "learned"),
    "custom op": (between_layers(lambda _, h: opaque_activation(h)), "other_library::squareplus"),
    "glu": (lambda block, x: block.down(F.glu(block.qkv(x))), "(glu)"),
    "gated leaky relu": (lambda block, x: block.down(F.leaky_relu(block.gate(x)) * block.up(x)), "(leaky_relu)"),
    "near miss": (between_layers(lambda _, h: h * (1.3 * h).sigmoid()), "differs from every known one"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_listed(name):
    compute, phrase = ACTIVATIONS[name]
    assert_listed_once_a_layer(skips_of(Block(compute), Block(compute)), "mlp", phrase)


def gated_attention(block, x):
    attended = F.scaled_dot_product_attention(*block.heads(x)).transpose(1, 2).flatten(2)
    return block.out(attended * block.gate(x)[..., :WIDTH].sigmoid())


RESEMBLANCES = {
    "linear attention's kernel": attending(delta_rule),
    "linear attention": attending(lambda q, k, v: (F.elu(q) + 1) @ ((F.elu(k) + 1).mT @ v)),
    "another op of a flash library": attending(lambda q, k, v: flash_dropout(q)),
    "an indexer's scores": attending(lambda q, k, v: v * ((q @ k.mT).relu() @ (v[..., :1] * 2))),
    "a gate on attention's output": gated_attention,
    "a low-rank gate": lambda block, x: x * block.widen(block.narrow(x).tanh()),
    "a router's mixture": lambda block, x: x * F.linear(block.router(x).tanh(), block.out.weight[:1, :EXPERTS]),
    "a router's weight": lambda block, x: block.down(block.up(x) * block.router(x).sigmoid()[..., :1]),
    "a top-k choice without experts": lambda block, x: x * block.router(x).topk(1).values,
    "a conditioning path": lambda block, x: x * block.down(F.mish(block.up(x[:, 0])))[:, None],
    "a clamp": between_layers(lambda _, h: h.clamp(-8, 8)),
    "a fused activation": between_layers(lambda _, h: F.gelu(h)),
}


@pytest.mark.parametrize("name", RESEMBLANCES)
def test_a_resemblance_passes_strict(name):
    assert skips_of(*(Block(RESEMBLANCES[name]) for _ in range(2)), strict=True) == ()


class Stacked(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 8) for _ in range(2))

    def forward(self, rows, chosen):
        return self.compute(self, rows, chosen)


def grouped(experts, rows, chosen, activate=torch.clone):
    ends = F.one_hot(chosen, EXPERTS).sum(0).cumsum(0).int()
    hidden = F.grouped_mm(rows[chosen.argsort()].bfloat16(), experts.up.bfloat16().mT, offs=ends)
    return F.grouped_mm(activate(hidden), experts.down.bfloat16().mT, offs=ends).float()


def gathered(experts, rows, chosen):
    return torch.einsum("ti,tio->to", torch.bmm(rows[:, None], experts.up[chosen])[:, 0], experts.down[chosen])


def dense(experts, rows, chosen):
    return (rows @ experts.up @ experts.down * F.one_hot(chosen, EXPERTS).t()[..., None]).sum(0)


def looped(experts, rows, chosen):
    out = torch.zeros_like(rows)
    for expert in chosen.unique().tolist():
        (mine,) = torch.where(chosen == expert)
        layer = experts[expert] if isinstance(experts, nn.ModuleList) else lambda x, e=expert: x @ experts.up[e]
        out.index_add_(0, mine, layer(rows[mine]))
    return out


def mixture(compute, *, as_modules=False):
    def route(block, x):
        rows = x.flatten(0, 1)
        weight, chosen = block.router(rows).softmax(-1).topk(1)
        out = compute(block.experts, rows, chosen[:, 0]) if as_modules else block.experts(rows, chosen[:, 0])
        return (weight * out).view_as(x)

    block = Block(route)
    block.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS)) if as_modules else Stacked(compute)
    return block


MIXTURES = {
    "grouped": (lambda: mixture(grouped), "grouped GEMMs"),
    "custom op": (lambda: mixture(lambda experts, rows, ids: expert_kernel(rows, experts.up, ids)), "grouped GEMMs"),
    "gathered": (lambda: mixture(gathered), "gathered"),
    "dense": (lambda: mixture(dense), "batched GEMMs"),
    "loop over a stack": (lambda: mixture(looped), "in a loop"),
    "loop over modules": (lambda: mixture(looped, as_modules=True), "in a loop"),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_layer_of_experts_is_listed_once(name):
    make, phrase = MIXTURES[name]
    skips = skips_of(make(), make())
    assert_listed_once_a_layer(skips, "experts", phrase)
    assert [skip.module for skip in skips] == ["0.experts", "1.experts"]


def test_a_loop_over_experts_whose_weights_are_tall_matrices_is_listed():
    blocks = [mixture(lambda experts, rows, chosen: rows * len(chosen.unique())) for _ in range(2)]
    for block in blocks:
        for weight in block.experts.parameters():
            weight.data = weight.data.flatten(0, 1)
    assert_listed_once_a_layer(skips_of(*blocks), "experts", "in a loop")


def test_an_activation_between_grouped_gemms_is_listed_beside_its_experts():
    def compute(experts, rows, chosen):
        return grouped(experts, rows, chosen, F.mish)

    skips = skips_of(mixture(compute), mixture(compute))
    assert sorted(skip.kind for skip in skips) == ["experts", "experts", "mlp", "mlp"]


def test_what_a_hooked_block_computes_between_its_children_is_listed():
    def compute(block, x):
        return attending(F.scaled_dot_product_attention)(block, x) + block.down(F.gelu(block.up(x)))

    hooked = Block(compute)
    hooked.up.register_forward_hook(lambda *_: None)
    skips = skips_of(hooked, Block(compute))
    assert [(skip.kind, skip.module) for skip in skips] == [("attention", "0"), ("mlp", "0")]


def test_strict_raises_at_an_activation_that_is_left():
    with pytest.raises(mfuse.FusionError, match="mish"):
        skips_of(*(Block(ACTIVATIONS["mish"][0]) for _ in range(2)), strict=True)
