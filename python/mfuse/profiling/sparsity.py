"""How many labels count, and how many keys the masks show. Fused ops skip the rest, and a trace holds no values.

A recorded step only keeps the tensors that modules are called with. They are read once the profiler has stopped.
"""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_BATCHES = 64  # of labels
_MAX_MASKS = 4  # a model has one for each kind of layer, and each may be large
_SAMPLED_QUERIES = 128
_HIDDEN_BELOW = -1e3  # of a mask that is added to the scores


def _is_mask(name: str, tensor: Tensor) -> bool:
    is_square = tensor.dim() == 4 and tensor.shape[1] == 1 and tensor.shape[2] == tensor.shape[3] > 1
    return is_square and not tensor.requires_grad and (tensor.dtype == torch.bool or "mask" in name)


def _is_labels(name: str, tensor: Tensor) -> bool:
    return name in ("labels", "targets") and tensor.dtype in (torch.int64, torch.int32)


def _describe(mask: Tensor) -> dict[str, float] | None:
    """None for a bias or a factor, which hides nothing."""
    keys = mask.shape[-1]
    queries = torch.linspace(0, keys - 1, min(keys, _SAMPLED_QUERIES), device=mask.device).round().long()
    rows = mask[:, 0, queries]
    if not rows.is_floating_point():
        shown = rows != 0
    elif (shown := rows > _HIDDEN_BELOW).all():
        return None
    if not shown[:, torch.arange(len(queries), device=mask.device), queries].any():
        shown = ~shown  # as for `masked_fill`: some query always sees itself
    starts = shown[..., 0] + (shown[..., 1:] & ~shown[..., :-1]).sum(-1)
    if starts.max() > 1:
        return {"visible_share": 1.0}  # keys are skipped only where each query sees one interval of them
    counts = shown.sum(-1)
    found, window = {"visible_share": round(counts.float().mean().item() / keys, 4)}, int(counts.max())
    distances = queries[:, None] - torch.arange(keys, device=mask.device)
    if 0 < window < keys and (shown == ((distances >= 0) & (distances < window))).all():
        found["window"] = window
    return found


class Sparsity:
    def __init__(self) -> None:
        self._labels: collections.deque[Tensor] = collections.deque(maxlen=_MAX_BATCHES)
        self._masks: dict[int, tuple[Tensor, set[str]]] = {}  # by id, with the paths of the modules that got it

    def note_call(self, path: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not path:
            self._masks.clear()  # so that no batch's masks lie beside the next one's activations
        for name, value in (*(("", each) for each in args), *kwargs.items()):
            if type(value) is not Tensor or value.is_nested or not value.numel():
                continue
            if not path and _is_labels(name, value):
                self._labels.append(value)
            elif _is_mask(name, value) and (id(value) in self._masks or len(self._masks) < _MAX_MASKS):
                self._masks.setdefault(id(value), (value, set()))[1].add(path)

    def read(self) -> dict[str, Any]:
        """As keys of the trace's metadata. It waits for the GPU."""
        found: dict[str, Any] = {}
        with contextlib.suppress(RuntimeError):  # such as a lack of memory, which must not cost the trace
            if self._labels:
                labelled = sum(int((labels >= 0).sum()) for labels in self._labels)
                found["labelled_share"] = round(labelled / sum(labels.numel() for labels in self._labels), 4)
            for mask, paths in self._masks.values():
                if described := _describe(mask):
                    found.setdefault("masks", []).append({"modules": sorted(paths), **described})
        return found

    def clear(self) -> None:
        self._labels.clear()
        self._masks.clear()
