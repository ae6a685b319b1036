"""Small mixtures of experts. A test replaces single steps of `Experts` to get another spelling, or a near miss."""

import copy
import importlib
import math

import torch
import torch.nn.functional as F
from torch import nn

import mfuse

from .agreement import StepResult, gradients_of
from .specimen import build_randomised

WIDTH, HIDDEN, EXPERTS, TOP_K, LAYERS = 32, 16, 5, 2, 2


def stack(*shape):
    return nn.Parameter(torch.empty(EXPERTS, *shape))


def grouped(rows, weight, ends):
    """Dynamo traces it only in bf16."""
    return F.grouped_mm(rows.bfloat16(), weight.bfloat16().mT, offs=ends)


def gated(pre_activations):
    gate, up = pre_activations.chunk(2, -1)
    return F.silu(gate) * up


def ends_of(ids):
    return ids.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)


# Each step takes all that the earlier ones have made, and the module as `s.own`.
STEPS = {
    "order": lambda s: s.ids.argsort(stable=True),
    "sorted_ids": lambda s: s.ids[s.order],
    "ends": lambda s: ends_of(s.ids),
    "rows": lambda s: s.x[s.order // s.top_k],
    "pre": lambda s: grouped(s.rows, s.own.up, s.ends),
    "hidden": lambda s: gated(s.pre),
    "outs": lambda s: grouped(s.hidden, s.own.down, s.ends),
    "weighted": lambda s: s.outs * s.weights[s.order, None],
    "unsorted": lambda s: s.weighted[s.order.argsort()],
    "total": lambda s: s.unsorted.view(-1, s.top_k, WIDTH).sum(1),
}


class _State:
    def __init__(self, own, x, ids, weights):
        self.own, self.x, self.ids, self.weights, self.top_k = own, x, ids.flatten(), weights.flatten(), ids.shape[1]


class Experts(nn.Module):
    def __init__(self, **steps):
        super().__init__()
        assert steps.keys() <= STEPS.keys()
        self.steps = tuple((STEPS | steps).items())
        self.up, self.down, self.square = stack(2 * HIDDEN, WIDTH), stack(WIDTH, HIDDEN), stack(WIDTH, WIDTH)
        self.up_bias, self.down_bias = stack(2 * HIDDEN), stack(WIDTH)

    def forward(self, x, ids, weights):
        state = _State(self, x, ids, weights)
        for name, step in self.steps:
            setattr(state, name, step(state))
        return state.total


class SortedExperts(nn.Module):
    """Three separate weights, on rows that come sorted, as torchtitan has them."""

    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = stack(HIDDEN, WIDTH), stack(WIDTH, HIDDEN), stack(HIDDEN, WIDTH)

    def forward(self, rows, counts):
        ends = torch.cumsum(counts, dim=0, dtype=torch.int32)
        hidden = F.silu(grouped(rows, self.w1, ends)) * grouped(rows, self.w3, ends)
        return grouped(hidden, self.w2, ends).type_as(rows)


class Dispatcher(nn.Module):
    """It weights the rows before the experts. With `breaks`, a graph ends where an all-to-all would stand."""

    def __init__(self, breaks):
        super().__init__()
        self.breaks, self.inner = breaks, SortedExperts()

    def forward(self, x, ids, weights):
        counts, order = ids.float().histc(EXPERTS, 0, EXPERTS), ids.flatten().argsort(stable=True)
        tokens = (order // ids.shape[1])[:, None].expand(-1, WIDTH)
        rows = x.gather(0, tokens) * weights.flatten()[order, None]
        if self.breaks:
            torch._dynamo.graph_break()
        return torch.zeros_like(x).scatter_add(0, tokens, self.inner(rows, counts))


class DenseExperts(nn.Module):
    """Every expert is given every token, times a score that is mostly zero, as in Llama 4."""

    def __init__(self, **changes):
        super().__init__()
        self.up, self.down = stack(WIDTH, 2 * HIDDEN), stack(HIDDEN, WIDTH)
        self.fill, self.activate, self.by_expert = -math.inf, gated, lambda scores: scores.t()
        self.choose, self.copy = lambda logits: logits.topk(TOP_K), lambda x: x.repeat(EXPERTS, 1)
        vars(self).update(changes)

    def forward(self, x, ids, weights):
        logits = x.new_zeros(len(x), EXPERTS).scatter(1, ids, weights.to(x.dtype))
        values, chosen = self.choose(logits)
        scores = torch.full_like(logits, self.fill).scatter_(1, chosen, values).sigmoid()
        rows = self.copy(x) * self.by_expert(scores).reshape(-1, 1)
        return torch.bmm(self.activate(torch.bmm(rows.view(EXPERTS, -1, WIDTH), self.up)), self.down).sum(0)


def of_transformers(family, name, implementation="grouped_mm", **attributes):
    import transformers  # Slow to import, and the in-house models do without it.

    config = transformers.AutoConfig.for_model(family)
    sizes = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS)
    sizes |= {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "moe_intermediate_size": HIDDEN}
    config.update({key: size for key, size in sizes.items() if hasattr(config, key)})
    config._experts_implementation = implementation
    module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    vars(module).update(attributes)
    return module


class Block(nn.Module):
    """Its router reads `cues`, which no fused op has touched, so that rounding cannot change the choice."""

    def __init__(self, experts, choices, top_k):
        super().__init__()
        self.router, self.experts, self.top_k = nn.Linear(WIDTH, choices), experts, top_k

    def forward(self, x, cues):
        weights, ids = self.router(cues.flatten(0, 1)).softmax(-1).topk(self.top_k)
        return x + self.experts(x.flatten(0, 1), ids, weights).view(x.shape)


class Mixture(nn.Module):
    """With more `choices` than experts, some ids are other ranks'."""

    def __init__(self, make_experts, choices=EXPERTS, top_k=TOP_K):
        super().__init__()
        self.blocks = nn.ModuleList(Block(make_experts(), choices, top_k) for _ in range(LAYERS))
        self.run_block = lambda block, *inputs: block(*inputs)

    def forward(self, x, cues):
        for block in self.blocks:
            x = self.run_block(block, x, cues)
        return x


def pair(make_experts, device="cpu", dtype=torch.float32, **options):
    """The model, and a fused copy."""
    model = build_randomised(lambda: Mixture(make_experts, **options), device).to(dtype)
    return model, mfuse.fuse(copy.deepcopy(model))


def inputs_for(model, length=12, seed=0):
    """x, the cues and the result's gradient."""
    generator, weight = torch.Generator().manual_seed(seed), next(model.parameters())
    x, cues, upstream = (3 * torch.randn(2, length, WIDTH, generator=generator) for _ in range(3))
    return *(each.to(weight.device, weight.dtype).requires_grad_() for each in (x, cues)), upstream.to(weight.device)


def step(model, length=12, seed=0, autocast=False):
    model.zero_grad()
    x, cues, upstream = inputs_for(model, length, seed)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = model(x, cues)
    (out * upstream).sum().backward()
    inputs = {name: each.grad for name, each in (("x", x), ("cues", cues)) if each.grad is not None}
    return StepResult({"out": out.detach()}, gradients_of(model) | inputs)


def assert_agree_in_bf16(actual, expected):
    """Rounding comes to 0.01 of a tensor's norm. A row that goes to the wrong place comes to 0.2 or more."""
    actual, expected = (each.outputs | each.gradients for each in (actual, expected))
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].dtype == wanted.dtype, name
        assert (actual[name] - wanted).double().norm() <= 0.025 * wanted.double().norm(), name


def records(model):
    """The details of the fused layers of experts, and the reasons for the others. None may have failed its check."""
    explanation = mfuse.explain(model)
    assert not [each for each in explanation.graph_breaks if each.source == "mfuse"], explanation
    fused, skipped = (
        [each for each in found if each.kind == "experts"] for found in (explanation.fused, explanation.skipped)
    )
    return [each.detail for each in fused], [each.reason for each in skipped]


def assert_wholly_fused(model, detail=""):
    details, reasons = records(model)
    assert not reasons and len(details) == LAYERS, mfuse.explain(model)
    assert all(each.startswith(f"routing + {detail}") for each in details), details
