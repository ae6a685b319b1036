"""Our flash attention for Hopper: its launchers and its autograd function."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, annotation, backend, by_size, kernels, launch, library, limits
from mfuse._runtime.context import this_thread
from mfuse._runtime.dropout_seeds import new_seed
from mfuse._runtime.launch import Flops, launcher
from mfuse.ops._autograd import fast_apply, keep_none_grads, with_pytorch_backward
from mfuse.ops._joint_gradient import GradSlot, claim, grad_slot_of
from mfuse.ops._layout import empty_heads, is_tma_addressable, tma_heads
from mfuse.ops.attention import unfused
from mfuse.ops.attention.dropout_mask import keeps_from_seed
from mfuse.ops.attention.masks import KeyRanges

LABEL = annotation.Label("attention", "attention")
TAKES = "bf16 and fp16, and heads of up to 512 columns, in multiples of 8"

_FORWARD = kernels.AttentionForward(LABEL, aligned=True)
_BACKWARD = kernels.AttentionBackward(LABEL, aligned=True)
_OPTIONAL = "Tensor? sinks, Tensor? spans, Tensor? seed"
_SETTINGS = "float p, bool causal, SymInt window, float scale, float cap, bool deterministic"


class Settings(NamedTuple):
    dropout_p: float
    causal: bool
    window: int
    scale: float  # positive
    cap: float  # 0 for none
    deterministic: bool


class _SharedFields(TypedDict):
    """What both passes put in mfuse_attention_args, besides their operands."""

    spans: Tensor | None
    workspace: Tensor | None
    dropout_seed: Tensor | None
    dropout_p: float
    key_heads: int
    keys: int
    value_size: int
    causal: bool
    window: int
    spans_stride: int
    deterministic: bool
    scale: float
    cap: float
    flops: Flops | None


def takes(dtype: torch.dtype, *widths: int) -> bool:
    fits = all(
        0 < width <= limits.ATTENTION_MAX_HEAD_SIZE and not width % limits.ATTENTION_HEAD_MULTIPLE for width in widths
    )
    return fits and dtype in limits.ATTENTION_DTYPES


def obstacle(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """Why the kernels cannot take these, if they cannot."""
    if not takes(query.dtype, query.shape[3], value.shape[3]):
        return f"our attention kernel takes {TAKES}"
    if not backend.has_hopper_kernels(query.device):
        return "our attention kernel needs a Hopper GPU"
    if key.shape[1] != value.shape[1] or key.numel() == 0:
        return "our attention kernel needs keys, and a value for each"
    return backend.choose(query, key, value).fallback_reason


@functools.lru_cache(maxsize=512)
def _workspace_bytes(
    device: torch.device,
    backward: bool,
    shape: Sequence[int],
    key_heads: int,
    keys: int,
    value_size: int,
    spans_stride: int,
    how: Settings,
) -> int:
    arguments = abi.AttentionArgs(
        size=_FORWARD.layout.size,
        shape=tuple(shape),
        dropout=abi.Dropout(p=how.dropout_p),
        key_heads=key_heads,
        keys=keys,
        value_size=value_size,
        causal=how.causal,
        window=how.window,
        spans_stride=spans_stride,
        deterministic=how.deterministic,
        scale=how.scale,
        cap=how.cap,
    )
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        size: int = library.load().mfuse_attention_workspace_bytes(ctypes.byref(arguments), backward)
    if size < 0:
        raise RuntimeError(f"mfuse_attention_workspace_bytes: {launch.last_error()}")
    return size


def _needs_room(*problem: Any) -> bool:
    return _workspace_bytes(*problem) > 0


def _executed_flops(per_key: int, queries: int, keys: int, causal: bool, window: int, backward: bool) -> int:
    return round(per_key * keys * KeyRanges(causal, window).density(queries, keys) * (2.5 if backward else 1))


def _model_flops(per_key: int, keys: int, causal: bool, window: int, backward: bool) -> int:
    """Of masks, they know only a window."""
    reach = window if causal else 2 * window - 1
    return per_key * (min(keys, reach) if window else keys) * (2 if backward else 1)


def _flops(query: Tensor, value: Tensor, settings: Settings, backward: bool) -> tuple[int, int]:
    """Executed and the model's, as `mfuse analyze` counts SDPA's."""
    (batch, heads, queries, width), (_, _, keys, value_width) = query.shape, value.shape
    per_key, shared = (
        2 * batch * heads * queries * (width + value_width),
        (keys, settings.causal, settings.window, backward),
    )
    is_recomputed = not backward and this_thread.recorder is None and annotation.in_backward()
    executed = by_size.number(_executed_flops, per_key, queries, *shared)
    return executed, 0 if is_recomputed else by_size.number(_model_flops, per_key, *shared)


def _shared_fields(
    query: Tensor, value: Tensor, spans: Tensor | None, seed: Tensor | None, how: Settings, *, backward: bool
) -> _SharedFields:
    _, key_heads, keys, value_size = value.shape
    spans_stride = 0 if spans is None or len(spans) == 1 else spans.shape[1]
    if torch.are_deterministic_algorithms_enabled():
        how = how._replace(deterministic=True)
    problem = query.device, backward, query.shape, key_heads, keys, value_size, spans_stride, how
    workspace = by_size.workspace(query, _workspace_bytes, *problem) if by_size.branch(_needs_room, *problem) else None
    is_watched = this_thread.recorder is not None or _torch.profiler.is_recording()
    if spans is not None and (not spans.is_contiguous() or spans.storage_offset() % 2):
        spans = spans.clone(memory_format=torch.contiguous_format)
    return {
        "spans": spans,
        "workspace": workspace,
        "dropout_seed": seed,
        "dropout_p": how.dropout_p,
        "key_heads": key_heads,
        "keys": keys,
        "value_size": value_size,
        "causal": how.causal,
        "window": how.window,
        "spans_stride": spans_stride,
        "deterministic": how.deterministic,
        "scale": how.scale,
        "cap": how.cap,
        "flops": _flops(query, value, how, backward) if is_watched else None,
    }


@launcher(f"(Tensor query, Tensor key, Tensor value, {_OPTIONAL}, {_SETTINGS}) -> (Tensor, Tensor)")
def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    """`sinks` are fp32, [batch, heads, queries, 1]."""
    out, log_sum = empty_heads(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)
    if not isinstance(query, _torch.fake.FakeTensor):
        query, key, value = tma_heads(query), tma_heads(key), tma_heads(value)
        shared = _shared_fields(query, value, spans, seed, Settings(*settings), backward=False)
        _FORWARD(query, query=query, key=key, value=value, sinks=sinks, out=out, log_sum=log_sum, **shared)
    return out, log_sum


@launcher(
    "(Tensor out_grad, Tensor out, Tensor log_sum, Tensor query, Tensor key, Tensor value,"
    f" {_OPTIONAL}, {_SETTINGS}) -> Tensor[]"
)
def attention_backward(
    out_grad: Tensor,
    out: Tensor,
    log_sum: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    *settings: Any,
    into: Sequence[Tensor | None] = (None, None, None),
) -> list[Tensor]:
    """The gradients of the query, key and value, and of the sinks if there are any."""
    pairs = zip((query, key, value), into, strict=True)
    query_grad, key_grad, value_grad = [empty_heads(like) if slot is None else slot for like, slot in pairs]
    sinks_grad = None if sinks is None else sinks.new_empty(sinks.shape)
    if not isinstance(query, _torch.fake.FakeTensor):
        query, key, value, out, out_grad = map(tma_heads, (query, key, value, out, out_grad))
        _BACKWARD(
            query,
            query=query,
            key=key,
            value=value,
            sinks=sinks,
            out=out,
            out_grad=out_grad,
            query_grad=query_grad,
            key_grad=key_grad,
            value_grad=value_grad,
            sinks_grad=sinks_grad,
            log_sum=log_sum.contiguous(),
            **_shared_fields(query, value, spans, seed, Settings(*settings), backward=True),
        )
    return [query_grad, key_grad, value_grad] + ([] if sinks_grad is None else [sinks_grad])


def _grad_slot_for(x: Tensor) -> GradSlot | None:
    slot = grad_slot_of(x)
    return slot if slot is not None and is_tma_addressable(x) else None


def _in_pytorch(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    (_, _, query, key, value, sinks, spans, seed), how = ctx.saved_tensors, ctx.how
    keeps = None
    if seed is not None:
        keeps = keeps_from_seed(
            lambda *probes: attention_forward(*probes, None, spans, seed, *how)[0], query, key, value
        )
    visible = KeyRanges(how.causal, how.window, spans).visible(query.shape[2], key.shape[2], query.device)
    operands, wanted = (query, key, value, sinks, visible), ctx.needs_input_grad[:5]
    return (
        *unfused.gradients(operands, wanted, out_grad, keeps, (how.dropout_p, how.scale, how.cap)),
        None,
        None,
    )


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Tensor | None,
        seed: Tensor | None,
        how: Settings,
    ) -> Tensor:
        seed = new_seed("flash attention", query, how.dropout_p) if seed is None else seed
        out, log_sum = attention_forward(query, key, value, sinks, spans, seed, *how)
        ctx.save_for_backward(out, log_sum, query, key, value, sinks, spans, seed)
        ctx.how = how
        keep_none_grads(ctx)
        ctx.grad_slots = [_grad_slot_for(x) for x in (query, key, value)]
        return out

    @staticmethod
    @with_pytorch_backward(_in_pytorch)
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, into = ctx.saved_tensors, [claim(slot) for slot in ctx.grad_slots]
        grads = attention_backward(out_grad, *saved, *ctx.how, into=into)
        return *grads, *[None] * (7 - len(grads))


attend = fast_apply(Attention)
