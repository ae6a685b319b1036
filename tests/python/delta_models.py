"""An in-house Gated DeltaNet, whose rule is any function, and several ways to write that rule or to miss it."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from mfuse import ops

WIDTH, HEADS, K_DIM, V_DIM = 16, 2, 8, 12
EPSILON = 1e-6
calls = []


def unit(x, epsilon=None):
    return x / torch.sqrt(x.pow(2).sum(-1, keepdim=True) + (epsilon or EPSILON))


def by_token(q, k, v, g, beta, initial_state=None, scale=None):
    dtype, (batch, length, heads, k_dim) = v.dtype, k.shape
    q, k, v, g, beta = (x.float() for x in (q, k, v, g, beta))
    q, k = unit(q) * (scale or 1 / math.sqrt(k_dim)), unit(k)
    state = q.new_zeros(batch, heads, k_dim, v.shape[-1]) if initial_state is None else initial_state
    outs = []
    for t in range(length):
        state = state * g[:, t, :, None, None].exp()
        update = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * update[:, :, None]
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outs, 1).to(dtype), state


def in_place(query, key, value, step_size, log_decay):
    """Beta comes first, nothing is normalised or scaled, and the output is in fp32, with its heads first in memory."""
    assert query.shape == key.shape
    operands = query, key, value, step_size, log_decay
    q, k, v, beta, g = map(lambda x: rearrange(x, "b t h ... -> b h t ...").float(), operands)  # noqa: C417
    out, state = torch.empty(v.shape, device=v.device), None
    with torch.autocast(v.device.type, enabled=False):
        for t, k_t in enumerate(k.unbind(2)):
            update = v[:, :, t, None].clone()
            if state is not None:
                state = state * torch.exp(g[:, :, t, None, None])
                update -= k_t[:, :, None] @ state
            written = k_t[..., None] @ (update * beta[:, :, t, None, None])
            state = written if t == 0 else state + written
            out[:, :, t] = (q[:, :, t, None] @ state).squeeze(2)
    return out.transpose(1, 2)


def with_a_quirk(q, k, v, g, beta, quirk):
    """The rule, if the quirk is none of those below."""
    length, epsilon = q.shape[1], 1e-5 if quirk == "another epsilon" else None
    if quirk == "F.normalize":
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    else:
        q, k = q if quirk == "only the keys normalised" else unit(q, epsilon), unit(k, epsilon)
    if quirk == "a clamp":
        g = g.clamp(min=-50)
    if quirk == "a threshold":
        g = torch.where(g < -50, -50, g)
    if quirk == "a clamp by a root":
        g = (g - 50 + (g + 50).square().sqrt()) / 2
    if quirk == "twice beta":
        beta = 2 * beta
    if quirk == "a scale by length":
        q = q / length
    if quirk == "dropout":
        v = F.dropout(v, 1e-12)
    if quirk == "a side effect":
        calls.append(length)
    if quirk == "a write to an argument":
        v *= 1.0
    if quirk == "a branch on values" and g.min() < -1e4:
        g = g / 2
    if quirk == "a branch on the length" and length > 4096:
        g = g / 2
    if quirk == "a branch on the batch" and len(q) > 64:
        g = g / 2
    if quirk == "a longest length":
        q, k, v, g, beta = (x[:, :2048] for x in (q, k, v, g, beta))
    state = q.new_zeros(len(q), HEADS, K_DIM, V_DIM, dtype=torch.float64 if quirk == "fp64" else q.dtype)
    outs = []
    for t, (q_t, k_t, v_t, g_t, beta_t) in enumerate(zip(*(x.unbind(1) for x in (q, k, v, g, beta)), strict=True)):
        if quirk == "a reset" and t % 512 == 0:
            state = state * 0
        if quirk == "resets at given tokens" and t in (0, 512):
            state = state * 0
        if quirk == "a reset by a bit mask" and not t & 511:
            state = state * 0
        if quirk == "truncated backpropagation" and t == 1000:
            state = state.detach()
        if quirk == "detach":
            state = state.detach()
        if quirk == "a rounded state":
            state = state.bfloat16().float()
        decayed = state * g_t.reshape(len(q), HEADS, -1, 1).exp()
        read = (k_t[..., None] * (state if quirk == "a read before the decay" else decayed)).sum(-2)
        state = decayed + k_t[..., None] * (beta_t[..., None] * (v_t - read))[..., None, :]
        outs.append((q_t[..., None] * state).sum(-2))
    return torch.stack(outs, 1).to(v.dtype)


def with_boundaries(q, k, v, g, beta, cu_seqlens=None):
    if isinstance(cu_seqlens, torch.Tensor):
        g = g.index_fill(1, cu_seqlens[:-1], -math.inf)
    return by_token(q, k, v, g, beta)


def forgetting_the_carried_state(q, k, v, g, beta):
    """Each of its chunks sees only what the one before has written, which is right for up to two chunks."""
    chunks = -(-q.shape[1] // 4)
    padded = (F.pad(x, (0, 0) * (x.dim() - 2) + (0, 4 * chunks - q.shape[1])) for x in (q, k, v, g, beta))
    state, outs = None, []
    for chunk in zip(*(x.unflatten(1, (chunks, 4)).unbind(1) for x in padded), strict=True):
        outs.append(by_token(*chunk, initial_state=state)[0])
        state = by_token(*chunk)[1]
    return torch.cat(outs, 1)[:, : q.shape[1]]


def by_segment(q, k, v, g, beta):
    """Each segment starts from no state."""
    segments = zip(*(x.split(1024, 1) for x in (q, k, v, g, beta)), strict=True)
    return torch.cat([by_token(*segment)[0] for segment in segments], 1)


def around_the_rule(q, k, v, g, beta):
    return by_token(q, k, v, g.clamp(min=-0.05), 2 * beta)


def around_the_op(q, k, v, g, beta):
    return ops.gated_delta_rule(q, k, v, g, 2 * beta)


class Recurrence(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def run(self, q, k, v, g, beta):
        return by_token(q, k, v, g, beta, scale=self.scale)


class Block(nn.Module):
    def __init__(self, rule, decays):
        super().__init__()
        self.rule, self.sizes, self.norm = rule, (K_DIM, K_DIM, V_DIM, decays, 1), nn.RMSNorm(WIDTH)
        self.qk, self.rest = nn.Linear(WIDTH, HEADS * 2 * K_DIM), nn.Linear(WIDTH, HEADS * sum(self.sizes[2:]))
        self.out = nn.Linear(HEADS * V_DIM, WIDTH)

    def operands(self, x):
        x = self.norm(x)
        q, k = (self.qk(x) / 3).unflatten(-1, (HEADS, -1)).chunk(2, -1)
        v, g, beta = self.rest(x).unflatten(-1, (HEADS, -1)).split(self.sizes[2:], -1)
        return q, k, v * 1, F.logsigmoid(g.squeeze(-1) + 3), beta.squeeze(-1).sigmoid()

    def mix(self, *operands):
        return self.rule(*operands)

    def forward(self, x, **_):
        mixed = self.mix(*self.operands(x))
        mixed = mixed[0] if isinstance(mixed, tuple) else mixed
        return x + self.out(mixed.flatten(2).to(x.dtype))


class Model(nn.Module):
    def __init__(self, rule=by_token, block=Block, decays=1):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(block(rule, decays) for _ in range(2))

    def forward(self, x, **keywords):
        for block in self.blocks:
            x = block(x, **keywords)
        return x
