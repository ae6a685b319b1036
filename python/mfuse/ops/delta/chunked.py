"""The gated delta rule in chunks of 64 tokens, in differentiable PyTorch ops.

Token i decays the state by exp(g[i]), and adds the outer product of k[i] and an update u[i]. If a chunk starts from S:

    u[i]   = beta[i] * (v[i] - carried[i] * k[i] @ S - sum over j < i of within[i, j] * (k[i] @ k[j]) * u[j])
    out[i] = carried[i] * q[i] @ S + sum over j <= i of within[i, j] * (q[i] @ k[j]) * u[j]

`carried[i]` is the decay from the chunk's start through token i, and `within[i, j]` that after token j through token i.
The first line is a triangular system. Solving it makes each chunk an affine map of S. Only the chain of those maps
is sequential (scan.py), and all else is batched over the chunks.

A document's first token has a decay of zero. So chunks need not end where documents do, no shape depends on the
boundaries, and the host never reads them. A document's initial state enters in the chunk of its first token, and its
final state is taken in the chunk of its last. Without boundaries, each row is one document.

Tensors are [chunks or documents, batch, key heads, value heads of each or 1, rows, columns].
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse.ops._layout import working_dtype
from mfuse.ops.delta.l2_norm import fast_l2_norm, plain_l2_norm
from mfuse.ops.delta.scan import Scan, fast_scan, plain_scan
from mfuse.ops.delta.solve import Solver, fast_solver, plain_solver

CHUNK = 64


class Parts(NamedTuple):
    scan: Scan
    solver: Solver
    l2_norm: Callable[[Tensor, float], Tensor]


FAST = Parts(fast_scan, fast_solver, fast_l2_norm)  # only for first derivatives, in reverse mode
PLAIN = Parts(plain_scan, plain_solver, plain_l2_norm)


def _in_chunks(x: Tensor, chunks: int, key_heads: int, dtype: torch.dtype) -> Tensor:
    """From [batch, length, heads, columns]. A token of zeros leaves the state as it is."""
    batch, length, heads, columns = x.shape
    if length != chunks * CHUNK:
        x = F.pad(x, (0, 0, 0, 0, 0, chunks * CHUNK - length))
    x = x.reshape(batch, chunks, CHUNK, key_heads, heads // key_heads, columns).permute(1, 0, 3, 4, 2, 5)
    return x.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _decays(g: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """`carried` and `within`."""
    tokens = g.shape[0] * CHUNK
    is_first = torch.zeros(tokens + 1, dtype=torch.bool, device=g.device).index_fill(0, boundaries[:-1], True)
    g = g.masked_fill(is_first[:tokens].view(-1, 1, 1, 1, CHUNK, 1), -math.inf)
    # Each span has its own sum. A difference of running sums loses its digits after a strong decay, or is inf - inf.
    spans = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2)
    return g.cumsum(-2).exp(), (spans + spans.new_full((CHUNK, CHUNK), -math.inf).triu(1)).exp()


def _row(x: Tensor, token: Tensor) -> Tensor:
    """The row of each of these tokens, as a matrix of one row."""
    return x[token // CHUNK, :, :, :, token % CHUNK].unsqueeze(-2)


def chunked_rule(
    parts: Parts,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalize: bool,
    wants_final: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the final state or an empty tensor. Autocast must be off."""
    (batch, length, heads, v_dim), (key_heads, k_dim) = v.shape, k.shape[2:]
    out_dtype, dtype, chunks = q.dtype, working_dtype(q.dtype), max(1, -(-length // CHUNK))
    k, v, g, beta = (_in_chunks(x, chunks, key_heads, dtype) for x in (k, v, g[..., None], beta[..., None]))
    k = parts.l2_norm(k, 1.0) if normalize else k

    boundaries = torch.arange(2, device=v.device) * length if cu_seqlens is None else cu_seqlens.long()
    first, last = boundaries[:-1].clamp(max=chunks * CHUNK - 1), (boundaries[1:] - 1).clamp(min=0)
    is_empty = (boundaries.diff() == 0).view(-1, 1, 1, 1, 1, 1)
    carried, within = _decays(g, boundaries)

    if initial is not None:
        initial = initial.to(dtype).reshape(len(first), batch, *v.shape[2:4], k_dim, v_dim)
        entry = first // CHUNK
        # What `carried` is to S. It is zero at the tokens of other documents.
        entered = (_row(within.mT, first).mT * _row(g, first).exp()).masked_fill(is_empty, 0)
        v = v.index_add(0, entry, entered * (k[entry] @ initial), alpha=-1)

    solve = parts.solver(beta * within * (k @ k.mT))
    to_state = solve((k * within[..., -1:, :].mT).mT, left=False)
    erased_k, v = beta * carried * k, beta * v
    erase, write = to_state @ erased_k, to_state @ v
    if initial is not None:
        write = write.index_add(0, entry, entered[..., -1:, :] * initial)
    states = parts.scan(*(x.flatten(1, 3) for x in (carried[..., -1:, :], erase, write))).view(write.shape)
    del to_state, erase, write

    updates = solve(v - erased_k @ states, left=True)
    del solve
    # Only now, so that the backward pass is through with q before the scan's, where its memory peaks.
    q, scale = _in_chunks(q, chunks, key_heads, dtype), k_dim**-0.5 if scale is None else scale
    q = parts.l2_norm(q, scale) if normalize else q * scale
    out = (carried * q) @ states + (within * (q @ k.mT)) @ updates
    if initial is not None:
        out = out.index_add(0, entry, entered * (q[entry] @ initial))
    out = out.to(out_dtype).permute(1, 0, 4, 2, 3, 5).reshape(batch, chunks * CHUNK, heads, v_dim)
    out = out[:, :length].contiguous()
    if not wants_final:
        return out, states.new_empty(0)

    end = last // CHUNK
    final = _row(carried, last) * states[end] + (_row(within, last).mT * k[end]).mT @ updates[end]
    if initial is not None:
        # A document that ends in the chunk where it starts has no part in S.
        is_later = (end != entry).view_as(is_empty)
        left = entered.take_along_dim((last % CHUNK).view_as(is_empty), -2).masked_fill(is_later, 0)
        final = final + left * initial
    return out, torch.where(is_empty, 0 if initial is None else initial, final).reshape(-1, heads, k_dim, v_dim)
