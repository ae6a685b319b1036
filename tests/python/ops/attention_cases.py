"""Inputs and masks for the attention tests, and what `ops.attention`'s options mean, spelled out as dense masks."""

from functools import partial

import plain_ops
import torch
from accuracy_rule import assert_accurate
from op_target import ATTENTION

from mfuse import ops

BATCH = 2


def inputs_of(target, dtype, *, heads=4, key_heads=None, queries=45, keys=None, width=64, batch=BATCH):
    """`width` may be a pair: the query's and the value's."""
    width, value_width = width if isinstance(width, tuple) else (width, width)
    key_rows = (batch, key_heads or heads, keys or queries)
    shapes = {"query": (batch, heads, queries, width), "key": (*key_rows, width), "value": (*key_rows, value_width)}
    return {name: target.leaf(shape, dtype) for name, shape in shapes.items()}


def visible(query, key, causal=False, window=None, key_lengths=None, padding="right", documents=None, spans=None):
    keys = key.shape[2]
    i, j = torch.arange(query.shape[2], device=query.device)[:, None], torch.arange(keys, device=query.device)
    seen = ((j <= i) | (not causal)).expand(len(query), -1, -1)
    if window is not None:
        seen = seen & ((i - j).abs() < window)
    if key_lengths is not None:
        seen = seen & ((j if padding == "right" else keys - 1 - j) < key_lengths[:, None, None])
    if documents is not None:
        runs = torch.stack([row.unique_consecutive(return_inverse=True)[1] for row in documents])
        seen = seen & (runs[:, :, None] == runs[:, None]) & (documents >= 0)[:, :, None]
    if spans is not None:
        seen = seen & (spans[..., :1] <= j) & (j < spans[..., 1:])
    return seen[:, None]


def plain(query, key, value, sinks=None, scale=None, softcap=None, keep=None, p=0.0, deterministic=False, **masks):
    return plain_ops.attention(query, key, value, visible(query, key, **masks), scale, softcap, keep, p, sinks)


def check(target, inputs, grad_layout=lambda grad: grad, **options):
    fused, pytorch = partial(ops.attention, **options), partial(plain, **options)
    return assert_accurate(target, ATTENTION, fused, pytorch, inputs, grad_layout=grad_layout)


def _lengths(target, length):
    return torch.tensor([length - 1, length // 3], device=target.device)


def _documents(target, length):
    """An id that comes back, a document of one token, and padding between and after."""
    ids = torch.zeros(BATCH, length, dtype=torch.int64)
    ids[0, length // 3], ids[0, -length // 5 :] = 7, -1
    ids[1, length // 7 :], ids[1, length // 2 : length // 2 + 3] = 3, -1
    return ids.to(target.device)


def _any_spans(target, length):
    """In no order: some are empty or reversed, and some reach outside the keys."""
    return (target.integers(length + 20, (BATCH, length, 2)) - torch.tensor([15, 0], device=target.device)).int()


MASKS = {
    "none": lambda target, length: {},
    "causal": lambda target, length: {"causal": True},
    "causal window": lambda target, length: {"causal": True, "window": length // 4},
    "two-sided window": lambda target, length: {"window": length // 5},
    "narrow window": lambda target, length: {"window": 2},
    "right padding": lambda target, length: {"key_lengths": _lengths(target, length)},
    "left padding": lambda target, length: {"key_lengths": _lengths(target, length), "padding": "left", "causal": True},
    "packed": lambda target, length: {"documents": _documents(target, length), "causal": True},
    "any spans": lambda target, length: {"spans": _any_spans(target, length)},
    "shared spans": lambda target, length: {"spans": _any_spans(target, length)[:1].long()},
    "all at once": lambda target, length: {
        "window": length // 4,
        "documents": _documents(target, length),
        "key_lengths": _lengths(target, length),
    },
}
