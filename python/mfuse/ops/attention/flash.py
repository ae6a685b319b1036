"""Attention without the score matrix: our kernel on Hopper, else whichever SDPA has."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mfuse import _torch
from mfuse._runtime import annotation, backend, dropout_seeds
from mfuse._runtime.backend import Choice
from mfuse.ops import _checks
from mfuse.ops._autograd import start_at
from mfuse.ops._fallback import lacks_kernels
from mfuse.ops._layout import gemm_dtype, without_autocast, working_dtype
from mfuse.ops.attention import kernel_choice, masks, sm90, unfused, window_blocks
from mfuse.ops.attention.masks import KeyRanges
from mfuse.ops.attention.sm90 import Settings
from mfuse.ops.attention.unfused import repeat_heads as repeat_heads

_WIDEST_COMMON_HEAD = 128  # that every SDPA kernel can also differentiate
_STEADY_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_NO_FUSED_KERNEL = Choice("reference", "SDPA has no fused kernel for this dtype, head size or mask")
_CHOICES = {
    SDPBackend.CUDNN_ATTENTION.value: Choice("cudnn"),
    SDPBackend.FLASH_ATTENTION.value: Choice("cuda", note="SDPA's FlashAttention-2"),
    SDPBackend.EFFICIENT_ATTENTION.value: Choice("cuda", note="SDPA's memory-efficient kernel"),
}


def kernel_obstacle(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """Why our kernel will not run on these, if it will not."""
    found = sm90.obstacle(query, key, value)
    return "our attention kernel is turned off" if found is None and kernel_choice.is_turned_off() else found


def reference(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, key_ranges: KeyRanges, how: Settings
) -> Tensor:
    scores = unfused.scores(query, key, how.scale, how.cap, query.dtype if lacks_kernels(query) else None)
    with without_autocast(query):
        weights = unfused.softmax(scores, key_ranges.visible(query.shape[2], key.shape[2], query.device), sinks)
    return unfused.mixed(F.dropout(weights, how.dropout_p), value)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Any, grouped: bool) -> Tensor:
    p, causal, scale = settings
    if torch.compiler.is_compiling() or not _torch.profiler.is_recording():
        return F.scaled_dot_product_attention(query, key, value, mask, p, causal, scale=scale, enable_gqa=grouped)
    with annotation.around(sm90.LABEL):
        return F.scaled_dot_product_attention(query, key, value, mask, p, causal, scale=scale, enable_gqa=grouped)


def through_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float | None
) -> tuple[Tensor, Choice]:
    """From checked arguments of one dtype. `mask` is SDPA's: additive, or true where a key is visible."""
    # For these, SDPA's choice of a kernel, and so of a dropout mask, can depend on whether gradients are wanted.
    may_change = dropout_p and (
        query.shape[-1] > _WIDEST_COMMON_HEAD or (mask is not None and mask.is_floating_point())
    )
    if may_change and query.is_cuda and not torch.compiler.is_compiling() and _torch.cuda.is_efficient_sdpa_enabled():
        with sdpa_kernel(_STEADY_KERNELS):
            return _through_sdpa(query, key, value, mask, dropout_p, causal, scale)
    return _through_sdpa(query, key, value, mask, dropout_p, causal, scale)


def _through_sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, causal: bool, scale: float | None
) -> tuple[Tensor, Choice]:
    heads = query.shape[1]
    grouped = key.shape[1] != heads or value.shape[1] != heads
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled(query.device.type):
        mask = mask.to(query.dtype)  # as autocast would, but before asking which kernel takes it
    choice = backend.CPU_REFERENCE
    if heads == 0 or (query.is_cuda and len(query) == 0):  # SDPA would divide by zero, or under cuDNN return None
        key, value = (repeat_heads(each, heads) if heads else each[:, :0] for each in (key, value))
        return query @ key.mT @ value, backend.choose_for("attention", query)
    if query.is_cuda and not torch.compiler.is_compiling():
        query, key, value = (t if t.stride(-1) == 1 else t.contiguous() for t in (query, key, value))
        mask = mask if mask is None or mask.stride(-1) == 1 else mask.contiguous()

        def pick() -> Choice:
            code = _torch.aten.sdpa_choice(query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)
            return _CHOICES.get(code, _NO_FUSED_KERNEL)

        choice = pick()
        if grouped and choice is _NO_FUSED_KERNEL:  # the only kernel for fp32 wants a key head for each query head
            key, value, grouped = repeat_heads(key, heads), repeat_heads(value, heads), False
            choice = pick()
    backend.counted("attention", choice)
    if dropout_p and choice.backend != "reference":
        dropout_seeds.note([choice.note or "cuDNN's attention"])
    settings = dropout_p, causal, scale
    is_written_out = choice is _NO_FUSED_KERNEL or (dropout_p and query.is_cpu)  # by SDPA's math backend
    learns = (
        query.requires_grad or key.requires_grad or value.requires_grad or (mask is not None and mask.requires_grad)
    )
    if is_written_out or not (learns and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return _sdpa(query, key, value, mask, settings, grouped), choice
    value = start_at(value) if dropout_p else value
    out = _sdpa(query, key, value, mask, settings, grouped)
    return unfused.with_double_backward(out, query, key, value, mask, settings), choice


def _without_kernel(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, key_ranges: KeyRanges, how: Settings, why: str
) -> tuple[Tensor, Choice]:
    on_gpu = backend.device_choice(query.device) != backend.CPU_REFERENCE
    lacks = "soft cap" if how.cap else "sinks" if sinks is not None else None
    if how.deterministic and query.is_cuda and not torch.are_deterministic_algorithms_enabled():
        lacks = lacks or "deterministic mode other than torch.use_deterministic_algorithms"
    if lacks:
        choice = backend.counted(
            "attention", Choice("reference", f"{why}, and SDPA has no {lacks}" if on_gpu else None)
        )
        return reference(query, key, value, sinks, key_ranges, how), choice
    if not key_ranges.window and key_ranges.spans is None:
        return through_sdpa(query, key, value, None, how.dropout_p, key_ranges.causal, how.scale)
    if key_ranges.spans is None and window_blocks.applies(query, key, value, key_ranges.causal, key_ranges.window):
        sdpa = functools.partial(through_sdpa, dropout_p=how.dropout_p, causal=False, scale=how.scale)
        return window_blocks.attend(sdpa, query, key, value, key_ranges.window)
    # SDPA's kernels disagree on a row that sees no key, so they are given none.
    visible = key_ranges.visible(query.shape[2], key.shape[2], query.device)
    blind = ~visible.any(-1, keepdim=True)
    out, choice = through_sdpa(query, key, value, visible | blind, how.dropout_p, False, how.scale)
    return out.masked_fill(blind, 0), choice


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_ranges: KeyRanges,
    dropout_p: float,
    scale: float | None,
    cap: float = 0.0,
    deterministic: bool = False,
    seed: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Choice]:
    """`attention` from checked arguments of one dtype. Our kernel draws a dropout seed unless it is given one.

    `sinks` are [heads], or [batch, heads, queries, 1].
    """
    if sinks is not None and sinks.dim() == 1:
        sinks = sinks.to(working_dtype(query.dtype))[:, None, None].expand(*query.shape[:3], 1)
    scale = max(query.shape[3], 1) ** -0.5 if scale is None else scale
    if scale <= 0:  # the kernels look for the largest score before they scale it
        query, scale = query * scale, 1.0
    how = Settings(dropout_p, key_ranges.causal, key_ranges.window, scale, cap, deterministic)
    why = kernel_obstacle(query, key, value)
    if why:
        choice = None
    elif sinks is not None:
        choice = kernel_choice.OURS
    else:
        choice = kernel_choice.choose(query, key, value, key_ranges.spans is not None, how)
    if choice is not None and choice.backend == "cuda":
        return sm90.attend(query, key, value, sinks, key_ranges.spans, seed, how), choice
    out, ran = _without_kernel(query, key, value, sinks, key_ranges, how, why or "")
    return out, choice if choice is not None and choice.backend == ran.backend else ran  # `choice` has the times


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _checks.floats(name, tensor, query)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must be [batch, heads, positions, head_dim], not {tuple(tensor.shape)}")
    heads_fit = key.shape[1] > 0 and query.shape[1] % key.shape[1] == 0
    if key.shape[0] != query.shape[0] or key.shape[3] != query.shape[3] or not heads_fit:
        raise ValueError(f"key has shape {tuple(key.shape)}, which does not fit the query's {tuple(query.shape)}")
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(f"value has shape {tuple(value.shape)}, which does not fit the key's {tuple(key.shape)}")


def _spans(
    query: Tensor, keys: int, key_lengths: Tensor | None, padding: str, documents: Tensor | None, spans: Tensor | None
) -> Tensor | None:
    batch, _, queries, _ = query.shape
    found = []
    _checks.one_of("padding", padding, ("right", "left"))
    if key_lengths is not None:
        _checks.integers("key_lengths", key_lengths, {"batch": batch}, query)
        found.append(masks.padding_spans(key_lengths, queries, keys, padding == "left"))
    if documents is not None:
        _checks.integers("documents", documents, {"batch": batch, "positions": queries}, query)
        if keys != queries:
            raise ValueError(f"documents needs as many keys as queries, not {keys} and {queries}")
        found.append(masks.document_spans(documents))
    if spans is not None:
        rows = 1 if isinstance(spans, Tensor) and spans.shape[:1] == (1,) else batch
        _checks.integers("spans", spans, {"batch": rows, "queries": queries, "first and end": 2}, query)
        is_ready = spans.dtype == torch.int32
        found.append(spans if is_ready else spans.clamp(0, keys).to(torch.int32))
    while len(found) > 1:
        found.append(masks.intersect(found.pop(), found.pop()))
    return found[0] if found else None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    training: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    padding: str = "right",
    documents: Tensor | None = None,
    spans: Tensor | None = None,
    deterministic: bool = False,
) -> Tensor:
    """`dropout(softmax(scale * query @ key.mT)) @ value` on `[batch, heads, positions, head_dim]`.

    Keys and values may have fewer heads, each shared by a group of adjacent query heads. `scale` defaults to
    `head_dim ** -0.5`. With `softcap`, a scaled score `z` becomes `softcap * tanh(z / softcap)`. `sinks`,
    `[heads]`, are one more score in each softmax, with a value of zero.

    Query `i` sees the keys `j` that all of these allow, and gives zeros if there is none:

    - `causal`: `j <= i`.
    - `window`: `abs(i - j) < window`.
    - `key_lengths`, `[batch]`: so many keys of each row are real, and the `padding` is on their "right" or "left".
    - `documents`, `[batch, positions]`: `i` and `j` are in one run of equal ids. A negative id marks padding.
    - `spans`, `[batch or 1, queries, 2]`: `first <= j < end`. `document_spans` makes them once for all layers.

    With `deterministic`, or under `torch.use_deterministic_algorithms`, the gradients repeat to the bit.
    """
    _check_operands(query, key, value)
    if scale is not None:
        _checks.number("scale", scale)
    if window is not None and (not isinstance(window, int | torch.SymInt) or isinstance(window, bool) or window < 1):
        raise ValueError(f"window must be a whole number of at least 1, not {window!r}")
    if softcap is not None:
        _checks.number("softcap", softcap)
        if not 0 < softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, not {softcap}")
    if sinks is not None:
        _checks.floats("sinks", sinks, query)
        if sinks.shape != query.shape[1:2]:
            raise ValueError(
                f"sinks must have an entry for each of {query.shape[1]} heads, not shape {tuple(sinks.shape)}"
            )
    spans = _spans(query, key.shape[2], key_lengths, padding, documents, spans)
    key_ranges = KeyRanges(bool(causal), min(window or 0, 2**30), spans)
    dtype, p = gemm_dtype(query), _checks.dropout("dropout_p", dropout_p, training)
    operands = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = scale if scale is None else float(scale)
    return attend(*operands, key_ranges, p, scale, softcap or 0.0, bool(deterministic), sinks=sinks)[0]
