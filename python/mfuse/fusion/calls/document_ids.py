"""Turns an id for each token into its position in its document, once for all the layers of a forward pass.

The convolution's kernel takes documents that are runs of tokens. Only the values tell whether they are, so each pass
waits for the GPU once. Nothing is kept for the next, as a loader may refill the tensor through `.data` or NumPy.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import abi, annotation
from mfuse._runtime.context import this_thread
from mfuse.fusion.explain.fusion_log import Notes

_IRREGULAR = "a document's id is negative, or comes back after a few tokens of another"
_UNREADABLE = "its documents' ids cannot be inspected while a CUDA graph is being captured"


def _positions_or_obstacle(ids: Tensor) -> Tensor | str:
    # A selective checkpoint would expect the same ops again, and a later pass may have to save the result.
    with _torch.modes.without_dispatch_modes(), torch.inference_mode(False):
        tokens = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
        is_first = F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))
        positions = (tokens - (tokens * is_first).cummax(1).values).contiguous()
        faults = [(ids[:, lag:] == ids[:, :-lag]) & (positions[:, lag:] < lag) for lag in range(2, abi.MOST_CONV_TAPS)]
        return _IRREGULAR if torch.cat([ids < 0, *faults], 1).any() else positions


@dataclass
class _Reading:
    ids: weakref.ref[Tensor]
    stamp: tuple[int, int]  # the tensor's version, and the model's calls
    outcome: Tensor | str
    starts: dict[int, int] = field(default_factory=dict)  # of the layers that have used it, by their scopes' ids


_readings: dict[int, _Reading] = {}  # by the tensor's id


def _read(sources: Sequence[Tensor]) -> Tensor | str:
    (ids,), scope = sources, this_thread.scope
    if ids.is_cuda and torch.cuda.is_current_stream_capturing():
        return _UNREADABLE
    while isinstance(scope, Notes):
        scope = scope.stands_for
    if scope is None:
        return _positions_or_obstacle(ids)
    key, stamp = id(ids), (0 if ids.is_inference() else _torch.tensors.version(ids), scope.fusion_log.model_calls)
    known = _readings.get(key)
    # The code around the layers may not be fused, so a pass has also ended when a layer is called again.
    if known is not None and not annotation.in_backward():
        known = known if known.starts.setdefault(id(scope), scope.starts) == scope.starts else None
    if known is None or known.stamp != stamp:
        reference = weakref.ref(ids, lambda _, forget=_readings.pop: forget(key, None))  # type: ignore[misc]
        known = _readings[key] = _Reading(reference, stamp, _positions_or_obstacle(ids), {id(scope): scope.starts})
    return known.outcome


def _obstacle(sources: Sequence[Tensor]) -> str | None:
    return outcome if isinstance(outcome := _read(sources), str) else None


def positions_of(ids: Tensor) -> Tensor | str:
    """Contiguous int32, [batch, length] as `ids` are. Or why positions cannot stand for them."""
    if (recorder := this_thread.recorder) is None:
        return _read([ids])
    return recorder.decided([ids], _obstacle) or recorder.looked_up([ids], _read)  # type: ignore[arg-type]
