"""Chooses between our attention kernel and SDPA, for a call that both can take.

What changes results is settled by rule, so that it repeats from run to run: the two draw different dropout masks. Only
plain attention is timed. A shape keeps its first choice, as the two passes of a checkpoint must save the same tensors.
"""

import collections
import os
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from mfuse import _torch
from mfuse._runtime import backend, by_size, launch
from mfuse._runtime.backend import Choice
from mfuse._runtime.context import this_thread
from mfuse.ops.attention import sm90
from mfuse.ops.attention.sm90 import Settings

VARIABLE = "MFUSE_ATTENTION"
OURS = Choice("cuda", note="our kernel")
_UNTIMED = Choice("cuda", note="our kernel, not timed against cuDNN")
_MAX_TIMED_SHAPES = 4  # of one layer. Beyond them the lengths keep changing, and cuDNN would build a plan for each
_NEAR_TIE = 1.05  # ours costs the host less, and saves the copy that joins the gradients
_MAX_ROUNDS = 5
_ENOUGH_MICROSECONDS = 100_000  # long sequences need fewer rounds
_TILE_ELEMENTS = 8192  # of queries. For each tile that is begun, the backward pass keeps about 35 KB
_MAX_SPARSE_TILES = 32768  # about 1 GiB
_DELAY_CYCLES = 2_000_000  # about 1 ms, in which the host queues both passes

_choices: dict[tuple[Any, ...], dict[tuple[int, ...], Choice]] = collections.defaultdict(dict)


@_torch.dynamo.mark_constant
def preference() -> str:
    setting = os.environ.get(VARIABLE) or "auto"
    if setting not in ("auto", "mfuse", "sdpa"):
        raise ValueError(f"{VARIABLE} must be auto, mfuse or sdpa, not {setting!r}")
    return setting


@_torch.dynamo.mark_constant
def is_turned_off() -> bool:
    """By the variable, or by an `sdpa_kernel` context that allows no flash attention."""
    return preference() == "sdpa" or not (_torch.cuda.is_flash_sdpa_enabled() or _torch.cuda.is_cudnn_sdpa_enabled())


def _our_passes(query: Tensor, key: Tensor, value: Tensor, how: Settings) -> None:
    out, log_sum = sm90.attention_forward(query, key, value, None, None, None, *how)
    sm90.attention_backward(out, out, log_sum, query, key, value, None, None, None, *how)


def _cudnn_passes(query: Tensor, key: Tensor, value: Tensor, how: Settings) -> None:
    """Below autograd, so that no checkpoint and no hook sees what is saved."""
    out, log_sum, *lengths, seed, offset, _ = _torch.aten.cudnn_attention(
        query, key, value, None, True, 0.0, how.causal, False, scale=how.scale
    )
    _torch.aten.cudnn_attention_backward(
        out, query, key, value, out, log_sum, seed, offset, None, *lengths, 0.0, how.causal, scale=how.scale
    )


def _gpu_microseconds(passes: Callable[..., None], *arguments: Any) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _torch.cuda.sleep(_DELAY_CYCLES)
    start.record()
    passes(*arguments)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _in_turns(*arguments: Any) -> list[list[float]]:
    """The two take turns, as the clock drifts under load."""

    def turn() -> list[float]:
        return [_gpu_microseconds(passes, *arguments) for passes in (_our_passes, _cudnn_passes)]

    turn()  # loads the kernels and builds cuDNN's plans
    turns = [turn()]
    while len(turns) < _MAX_ROUNDS and sum(map(sum, turns)) < _ENOUGH_MICROSECONDS:
        turns.append(turn())
    return turns


def _times(query: Tensor, key: Tensor, value: Tensor, how: Settings) -> tuple[float, float] | None:
    """Ours and cuDNN's, forward + backward. None where cuDNN does not run, or timing would be seen."""
    if not query.is_cuda or _torch.profiler.is_recording() or torch.cuda.is_current_stream_capturing():
        return None
    recorder, launches = this_thread.recorder, launch.launches.copy()
    this_thread.recorder = None
    try:
        with (
            _torch.modes.without_dispatch_modes(),
            torch.no_grad(),
            _torch.modes.without_autocast(),
            torch.cuda.device(query.device),
        ):
            code = _torch.aten.sdpa_choice(query, key, value, None, 0.0, how.causal, scale=how.scale, enable_gqa=True)
            if code != SDPBackend.CUDNN_ATTENTION.value:
                return None
            turns = _in_turns(query, key, value, how)
    except RuntimeError:  # out of memory, or cuDNN has no plan. A fault of our kernel shows again in the real call
        return None
    finally:
        this_thread.recorder = recorder
        launch.launches.clear()
        launch.launches.update(launches)
    ours, cudnn = map(statistics.median, zip(*turns, strict=True))
    return ours, cudnn


def _timed_choice(query: Tensor, key: Tensor, value: Tensor, how: Settings) -> Choice:
    times = _times(query, key, value, how)
    if times is None:
        return _UNTIMED
    ours, cudnn = times
    if ours <= _NEAR_TIE * cudnn:
        return Choice("cuda", note=f"our kernel: {ours:.0f} us against cuDNN's {cudnn:.0f}")
    return Choice("cudnn", note=f"cuDNN: {cudnn:.0f} us against our kernel's {ours:.0f}")


def _wastes_memory(batch: int, heads: int, queries: int, width: int) -> bool:
    """Very many very short sequences, as in attention along a video's frames, leave most of each tile empty."""
    return batch * heads > _MAX_SPARSE_TILES and 4 * queries * (64 if width <= 64 else 128) <= _TILE_ELEMENTS


def _chosen_backend(layer: tuple[Any, ...], sizes: tuple[int, ...]) -> str:
    return _choices[layer].get(sizes, _UNTIMED).backend


def choose(query: Tensor, key: Tensor, value: Tensor, has_spans: bool, how: Settings) -> Choice | None:
    """Backend `cuda` is ours. None leaves the choice to SDPA."""
    if how.cap or how.deterministic or torch.are_deterministic_algorithms_enabled() or preference() == "mfuse":
        return OURS
    if by_size.branch(_wastes_memory, *query.shape):
        return None
    if has_spans or how.dropout_p or how.window:
        return OURS
    batch, heads, queries, width = query.shape
    if queries == 1:  # decoding, for which SDPA has kernels that split the keys
        return None
    if torch.compiler.is_compiling():
        return OURS
    if backend.is_selectively_checkpointed():
        return None
    if not _torch.cuda.is_cudnn_sdpa_enabled():
        return OURS
    layer = query.device, query.dtype, heads, key.shape[1], width, value.shape[3], how.causal
    known, sizes = _choices[layer], (batch, queries, key.shape[2])
    if sizes not in known and len(known) < _MAX_TIMED_SHAPES:
        known[sizes] = _timed_choice(query, key, value, how)
    by_size.branch(_chosen_backend, layer, sizes)
    return known.get(sizes, _UNTIMED)
