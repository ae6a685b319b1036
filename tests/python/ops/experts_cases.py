"""Inputs for `ops.experts` and `ops.sorted_experts`, and a loop over the experts in PyTorch's own ops."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accuracy_rule import assert_accurate, both_passes

from mfuse import ops
from mfuse.ops.activation import FUNCTIONS

ROUTING = ("route", "combine")
GEMMS = ("experts_up", "experts_linear", "experts_hidden_grad", "experts_weight_grad")

EXPERTS, TOP_K, TOKENS, WIDTH, HIDDEN = 5, 3, 37, 48, 16
FORMS = {
    "plain": {"activation": "gelu"},
    "separate": {"activation": "silu"},
    "halves": {"activation": "silu", "packing": "halves"},
    "clamped": {"activation": "silu", "packing": "interleaved", "limit": 1.0, "alpha": 1.5, "up_offset": 1.0},
}
each_form = pytest.mark.parametrize("form", FORMS)
each_entry = pytest.mark.parametrize("is_sorted", [False, True], ids=["routed", "sorted"])


def one_expert(x, expert, activation, packing=None, limit=None, alpha=None, up_offset=0, **tensors):
    def project(rows, prefix):
        out = rows @ tensors[f"{prefix}weight"][expert].t()
        return out + tensors[f"{prefix}bias"][expert].to(out.dtype) if f"{prefix}bias" in tensors else out

    gate, up = project(x, ""), project(x, "up_") if "up_weight" in tensors else None
    if packing:
        gate, up = gate.chunk(2, -1) if packing == "halves" else gate.unflatten(-1, (-1, 2)).unbind(-1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    hidden = gate * torch.sigmoid(alpha * gate) if alpha else FUNCTIONS[activation](gate)
    return project(hidden if up is None else hidden * (up + up_offset), "down_")


def plain(x, expert_ids=None, routing_weights=None, counts=None, **others):
    if counts is not None:
        *runs, padding = x.split([*counts.tolist(), len(x) - int(counts.sum())])
        outs = torch.cat([one_expert(run, expert, **others) for expert, run in enumerate(runs)])
        return F.pad(outs, (0, 0, 0, len(padding)))
    total = None
    for expert in range(len(others["weight"])):
        token, choice = torch.where(expert_ids == expert)
        out = one_expert(x[token], expert, **others)
        total = out.new_zeros(len(x), out.shape[1]) if total is None else total
        total = total.index_add(0, token, (out * routing_weights[token, choice, None]).to(out.dtype))
    return total


def ours(**arguments):
    return (ops.sorted_experts if "counts" in arguments else ops.experts)(**arguments)


def draw(on, form, dtype, is_sorted=False, *, tokens=TOKENS, width=WIDTH, hidden=HIDDEN, experts=EXPERTS, biases=True):
    """Some ids are other ranks', one expert is empty, and sorted rows end in padding."""
    height = 2 * hidden if "packing" in FORMS[form] else hidden
    shapes = {"": (height, width), "down_": (width, hidden)} | ({"up_": (height, width)} if form == "separate" else {})
    inputs = {"x": on.leaf((tokens, width), dtype)}
    for prefix, shape in shapes.items():
        inputs[f"{prefix}weight"] = on.leaf((experts, *shape), dtype, std=shape[1] ** -0.5)
        if biases:
            inputs[f"{prefix}bias"] = on.leaf((experts, shape[0]), dtype, std=0.5)
    ids = on.integers(experts + 3, (tokens, TOP_K)) - 1
    ids[ids == 1] = 0
    if is_sorted:
        return inputs | {"counts": (ids[:, :1] == torch.arange(experts, device=on.device)).sum(0)}
    return inputs | {"expert_ids": ids, "routing_weights": on.leaf((tokens, TOP_K), dtype, mean=0.4, std=0.3)}


def check(on, form, inputs, function=ours, grad_layout=lambda grad: grad, kernels=(), **options):
    options = FORMS[form] | options
    return assert_accurate(
        on, kernels, partial(function, **options), partial(plain, **options), inputs, grad_layout=grad_layout
    )


def passes(form, inputs, function=ours):
    return both_passes(partial(function, **FORMS[form]), inputs, lambda outs: [outs[0].detach().cos()])


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
