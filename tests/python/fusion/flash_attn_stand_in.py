"""Has the signatures and the structure of flash_attn's interface: autograd functions around custom ops.

`as_library` runs this file again under the library's name, which is what mfuse goes by.
"""

import importlib.util
import itertools
import re

import torch
from attention_callers import under_mask

calls = []
_LIBRARY = re.sub(r"\W", "_", __name__)
_SETTINGS = "Tensor? cu_q, Tensor? cu_k, float? scale, int left, int right, float cap, Tensor? slopes"


def as_library(name):
    spec = importlib.util.spec_from_file_location(name, __file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def visible(cu_q, cu_k, left, right, queries, keys):
    """By the documented rule, a sequence at a time."""
    mask = torch.zeros(queries, keys, dtype=torch.bool)
    for (start, stop), (first, end) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        ahead = torch.arange(end - first) - torch.arange(stop - start)[:, None] - (end - first) + (stop - start)
        mask[start:stop, first:end] = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return mask


def attention(q, k, v, cu_q, cu_k, scale, left, right, cap, _slopes=None):
    queries, keys = q.shape[-3], k.shape[-3]
    boundaries = ([0, queries], [0, keys]) if cu_q is None else (cu_q.tolist(), cu_k.tolist())
    mask = visible(*boundaries, left, right, queries, keys).to(q.device)
    return under_mask(*(each.reshape(-1, *each.shape[-3:]) for each in (q, k, v)), mask, scale, cap).reshape(q.shape)


def _forward(q, k, v, *settings):
    calls.append(q.shape)
    return torch.empty_like(q).copy_(attention(q.float(), k.float(), v.float(), *settings))


_forward_op = torch.library.custom_op(
    f"{_LIBRARY}::_flash_attn_forward",
    _forward,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> Tensor",
)
_forward_op.register_fake(lambda q, *_: torch.empty_like(q))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, *settings):
        ctx.save_for_backward(q, k, v)
        ctx.settings = settings
        return _forward_op(q, k, v, *settings)

    @staticmethod
    def backward(ctx, grad):
        _, pull_back = torch.func.vjp(lambda *operands: attention(*operands, *ctx.settings), *ctx.saved_tensors)
        return *pull_back(grad), *[None] * len(ctx.settings)


def _run(q, k, v, cu_q, cu_k, scale, causal, window, cap, slopes):
    return _Attention.apply(q, k, v, cu_q, cu_k, scale, window[0], 0 if causal else window[1], cap, slopes)


# fmt: off
def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
                    alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return _run(q, k, v, None, None, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_kvpacked_func(q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                             softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False):
    return _run(q, *kv.unbind(-3), None, None, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False,
                                     window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
                                     return_attn_probs=False):
    return _run(*qkv.unbind(-3), cu_seqlens, cu_seqlens, softmax_scale, causal, window_size, softcap, alibi_slopes)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
                           softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
                           deterministic=False, return_attn_probs=False, block_table=None):
    return _run(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, softcap, alibi_slopes)
# fmt: on
