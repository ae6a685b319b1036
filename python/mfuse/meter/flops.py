"""A model's FLOPs per token: traced once on a shadow, then scaled to the batch and the lengths of each call."""

import collections
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn

from mfuse import _torch
from mfuse._runtime import fork
from mfuse.meter import without_gpu, wrappers
from mfuse.meter.calls import Call, Extent
from mfuse.meter.matmuls import Matmul, MatmulRecorder
from mfuse.meter.shadow import Shadow

_MAX_FORMS = 16  # each costs a trace
_PATIENCE_S = 120


class _Term(NamedTuple):
    """Matmuls that grow alike."""

    extent: int  # whose tokens they work on
    keys: int | None
    key_length: tuple[int, int] | None  # the extent and the axis that `keys` follows
    window: int | None


class _Trace:
    def __init__(self, matmuls: list[Matmul], extents: tuple[Extent, ...]) -> None:
        self._extents = extents
        self._terms: dict[_Term, float] = collections.defaultdict(float)
        by_dtype: dict[torch.dtype, float] = collections.defaultdict(float)
        for matmul in matmuls:
            self._terms[self._term(matmul)] += matmul.flops
            by_dtype[matmul.dtype] += matmul.flops
        self.dtype = max(by_dtype, key=by_dtype.__getitem__)

    def _term(self, matmul: Matmul) -> _Term:
        sizes = [math.prod(extent) if matmul.keys is None else extent[1] for extent in self._extents]
        extent = sizes.index(matmul.rows) if matmul.rows in sizes else 0
        if matmul.keys is None:
            return _Term(extent, None, None, None)
        axes = ((i, axis) for axis in (1, 0) for i, each in enumerate(self._extents) if each[axis] == matmul.keys)
        # The model may drop the last token, or add some of its own. Fewer keys than that are a block of a fixed size.
        length = self._extents[0][1]
        key_length = next(axes, (0, 1) if 1 < length <= matmul.keys + 1 else None)
        return _Term(extent, matmul.keys, key_length if length > 1 or len(sizes) > 1 else None, matmul.window)

    def flops(self, extents: tuple[Extent, ...]) -> float:
        total = 0.0
        for term, flops in self._terms.items():
            flops *= math.prod(extents[term.extent]) / math.prod(self._extents[term.extent])
            if term.keys is not None and term.key_length is not None:
                index, axis = term.key_length
                keys = term.keys + extents[index][axis] - self._extents[index][axis]
                flops *= min(keys, term.window or keys) / term.keys
            total += flops
        return total


class FlopCounter:
    def __init__(self, model: nn.Module) -> None:
        self.traces = 0
        self.problem = ""  # why the latest count failed
        self._model = model
        self._by_form: dict[tuple[Any, ...], _Trace | None] = {}
        self._weights: list[nn.Parameter] = []
        self._trained: list[bool] = []

    def count(self, calls: list[Call]) -> tuple[float | None, torch.dtype | None]:
        """FLOPs per token over all the calls, and the dtype in which most of them are done."""
        if [weight.requires_grad for weight in self._weights] != self._trained:
            self._by_form.clear()
        flops, tokens, dtype = 0.0, 0, None
        for call in calls:
            if call.form not in self._by_form:
                if len(self._by_form) == _MAX_FORMS:
                    self.problem = f"it has been called with over {_MAX_FORMS} kinds of input"
                    return None, None
                self._by_form[call.form] = self._trace(call)
            if (trace := self._by_form[call.form]) is None:
                return None, None
            flops, tokens, dtype = flops + trace.flops(call.extents), tokens + math.prod(call.extents[0]), trace.dtype
        return flops / max(tokens, 1), dtype

    def _trace(self, call: Call) -> _Trace | None:
        self.traces += 1
        self._weights = list(self._model.parameters())
        self._trained = [weight.requires_grad for weight in self._weights]
        if call.arguments is None or not all(map(math.prod, call.extents)):
            self.problem = "its first batch was empty"
            return None
        try:
            trace = fork.in_a_fork(lambda: _count_on_a_shadow(self._model, call), _PATIENCE_S)
        except fork.ForkFailed as failure:  # in the model's own code, most likely; a Meter must not stop the training
            self.problem = f"when its forward ran without data, {failure}"
            return None
        if trace is None:
            self.problem = "its forward has no matmul"
        return trace


def _count_on_a_shadow(model: nn.Module, call: Call) -> _Trace | None:
    """Only in a forked process: the forward may store its fake tensors anywhere."""
    assert call.arguments is not None
    warnings.simplefilter("ignore")
    without_gpu.patch_pytorch()
    recorder, dtype = MatmulRecorder(tokens=math.prod(call.extents[0])), call.autocast or wrappers.own_autocast(model)
    with (
        torch.compiler.set_stance("force_eager"),
        torch.inference_mode(False),
        torch.enable_grad(),
        # A Triton or C++ kernel must get an exception when it asks for a fake tensor's address, and not a null pointer.
        _torch.fake.refusing_addresses(),
        _torch.fake.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
        torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False),
    ):
        shadow = Shadow(model, recorder)
        with without_gpu.OnTheCpu(recorder.add_weight):
            shadow.run(*call.arguments)
    return _Trace(recorder.matmuls, call.extents) if recorder.matmuls else None
