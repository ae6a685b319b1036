"""Experts that are written as Python loops: spellings of one layer, and near misses.

Each function is the forward of a `Looped`. It takes [tokens, width], and ids and weights that are [tokens, top_k].
"""

import torch
import torch.nn.functional as F
from torch import nn

from .mixtures import EXPERTS, HIDDEN, WIDTH, stack

SCALE = 1.0


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down, self.act, self.drop = nn.Linear(HIDDEN, WIDTH, bias=False), nn.SiLU(), nn.Dropout(0.0)

    def forward(self, x):
        return self.drop(self.down(self.act(self.gate(x)) * self.up(x)))


def sequential():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(inplace=True), nn.Linear(HIDDEN, WIDTH))


class Looped(nn.Module):
    def __init__(self, loop, make_expert=Mlp):
        super().__init__()
        self.loop, self.experts = loop, nn.ModuleList(make_expert() for _ in range(EXPERTS))
        self.w1, self.w2 = stack(WIDTH, HIDDEN), stack(HIDDEN, WIDTH)

    def forward(self, x, ids, weights):
        return self.loop(self, x, ids, weights)


def where_and_continue(self, x, ids, weights):
    out = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == e)
        if rows.numel() == 0:
            continue
        out.index_add_(0, rows, (expert(x[rows]) * weights[rows, slots, None]).to(out.dtype))
    return out


def one_hot_for_every_expert(self, x, ids, weights):
    tokens, width = x.shape
    out = torch.zeros((tokens, width), dtype=x.dtype, device=x.device)
    mask = F.one_hot(ids, num_classes=EXPERTS).permute(2, 1, 0)
    for e in range(len(self.experts)):
        slots, rows = torch.where(mask[e])
        y = self.experts[e](x[None, rows].reshape(-1, width))
        y *= weights[rows, slots].unsqueeze(-1)
        out = out.index_add(0, rows, y.type_as(x))
    return out


def masks_by_slot(self, x, ids, weights):
    out = x.sin()
    for k in range(ids.shape[1]):
        for e in range(EXPERTS):
            mask = ids[:, k] == e
            if mask.any():
                out[mask] += weights[mask, k : k + 1] * self.experts[e](x[mask])
    return out


def masks_by_token(self, x, ids, weights):
    x, ids, weights = (each.view(2, -1, each.shape[-1]) for each in (x, ids, weights))
    out = x.new_zeros(x.shape)
    for e, expert in enumerate(self.experts):
        chosen = ids == e
        mask = chosen.any(dim=-1)
        if not mask.any():
            continue
        out[mask] += expert(x[mask]) * (weights * chosen).sum(-1)[mask].unsqueeze(1)
    return out


def scores_by_expert(self, x, ids, weights):
    scores = weights.new_zeros(len(x), EXPERTS).scatter(1, ids, weights)
    out = torch.zeros_like(x)
    for e in ids.unique().tolist():
        rows = (ids == e).nonzero(as_tuple=True)[0]
        out[rows] = out[rows] + scores[rows, e].view(-1, 1) * self.experts[e](x[rows])
    return out


def copies_of_the_tokens(self, x, ids, weights):
    copies = x.repeat_interleave(ids.shape[1], dim=0)
    y = torch.ones_like(copies)
    flat = ids.view(-1)
    for e in range(EXPERTS - 1):
        y[flat == e] = self.experts[e](copies[flat == e]).to(y.dtype)
    return (y.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)


def some_experts_by_count(self, x, ids, weights):
    out = torch.zeros_like(x)
    counts = torch.bincount(ids.flatten(), minlength=EXPERTS).tolist()
    for e in range(1, EXPERTS - 1):
        if counts[e] == 0:
            continue
        rows, slots = torch.where(ids == e)
        out[rows] += self.experts[e](x[rows]) * weights[rows, slots, None]
    return out


def flat_positions_and_stacks(self, x, ids, weights):
    out = torch.zeros_like(x)
    for e in range(EXPERTS):
        at = (ids.flatten() == e).nonzero().squeeze(1)
        rows = at // ids.shape[1]
        y = F.gelu(x.index_select(0, rows) @ self.w1[e]) @ self.w2[e]
        out.index_put_((rows,), y * weights.flatten()[at][:, None], accumulate=True)
    return out


def after_a_graph_break(self, x, ids, weights):
    out = torch.zeros_like(x)
    torch._dynamo.graph_break()
    for e, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == e)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return out


def changed(self, x, ids, weights):
    """Right while `self.change` is None and `SCALE` is 1."""
    out, change, seen = torch.zeros_like(x), self.change, 0
    for e, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == (e // 2 if change == "an expert twice" else e))
        if change == "a capacity":
            rows, slots = rows[:4], slots[:4]
        if change == "a count":
            seen = seen + 1
        if change == "an attribute":
            self.latest = e
        if change == "another's tokens":  # noqa: SIM102, as `and` would be refused for another reason
            if not (ids == 0).any():
                continue
        y = expert(x[rows] * 2 if change == "scaled tokens" else x[rows])
        if change == "no gradient":
            y = y.detach()
        if change == "one scaled expert" and e == EXPERTS - 1:
            y = y * 0.5
        if SCALE != 1:
            y = y * SCALE
        y = y * (weights[rows, 0, None] if change == "the first weight" else weights[rows, slots, None])
        if change == "overwriting":
            out[rows] = y
        elif change == "other tokens":
            out.index_add_(0, rows // 2, y)
        else:
            out.index_add_(0, rows, y)
    return out


def ids_that_repeat(self, x, ids, weights):
    ids = ids // 2
    out = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        mask = (ids == e).any(-1)
        out[mask] += expert(x[mask])
    return out


def into_its_input(self, x, ids, weights):
    x = x.clone()
    for e, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == e)
        x.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return x


def a_variable_outlives_it(self, x, ids, weights):
    out = torch.zeros_like(x)
    for e, expert in enumerate(self.experts):
        rows, slots = torch.where(ids == e)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return out * len(rows)
