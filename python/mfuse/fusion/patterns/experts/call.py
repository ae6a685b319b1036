"""What runs in the step, in the place of a layer of experts."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import backend
from mfuse.fusion.explain.fusion_log import Site
from mfuse.ops.experts import layer, listed, lora
from mfuse.ops.experts.activation import Activation
from mfuse.ops.experts.operands import Operands, Spec
from mfuse.ops.experts.routing import Routing

_ONLY_ROUTING = backend.Choice("cuda", note="around PyTorch's grouped GEMM")
_NO_KERNEL = backend.Choice("reference", "mfuse's kernels do not take this call, so it ran on PyTorch's")


def as_result(out: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Tensor:
    """The model's result is no view. A write to one would drop the hook that FSDP puts on a module's output."""
    return _torch.aten.unsafe_view(out.to(dtype), shape or out.shape)  # type: ignore[no-any-return]


def _choice(spec: Spec, given: Operands) -> backend.Choice:
    if spec.gemms_in_kernels:
        return backend.KERNEL
    if spec.routes_in_kernels and given.routing_weights is not None:
        return _ONLY_ROUTING
    general = backend.choose(*given)
    return general if general.backend == "reference" else _NO_KERNEL


class Call(NamedTuple):
    """The dtype is that of the model's GEMMs. A grouped one ignores autocast, which our ops would obey."""

    site: Site
    dtype: torch.dtype
    activation: Activation
    parameters: Mapping[str, Tensor]  # by the op's keywords
    adapters: Mapping[str, lora.Adapter]  # by their weights'

    def _prepare(self, x: Tensor, weights: Tensor | None, rows: int) -> tuple[Spec, Operands]:
        given = Operands._make([x.to(self.dtype), weights, *map(self.parameters.get, Operands._fields[2:])])
        spec = layer.spec_for(self.dtype, self.activation, given, rows)
        self.site.ran(_choice(spec, given))
        return spec, given

    def _run(self, spec: Spec, routing: Routing, given: Operands) -> Tensor:
        return lora.run(spec, routing, given, self.adapters) if self.adapters else layer.run(spec, routing, given)

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        with _torch.modes.without_autocast():
            spec, given = self._prepare(x, weights, ids.numel())
            return self._run(spec, layer.routing_by_ids(spec, ids, given), given)

    def sorted(self, rows: Tensor, counts: Tensor) -> Tensor:
        with _torch.modes.without_autocast():
            spec, given = self._prepare(rows, None, len(rows))
            return self._run(spec, layer.routing_by_counts(spec, counts), given)

    def listed(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        members: Mapping[str, Sequence[Tensor]],
        transposed: Collection[str],
        skips_empty: bool,
    ) -> Tensor:
        """`routed`, for experts that each have their own parameters. This call's stand in for the stacks."""
        x, ids, weights = inputs
        with _torch.modes.without_autocast():
            spec, given = self._prepare(x, weights, ids.numel())
            routing = layer.routing_by_ids(spec, ids, given)
            members = listed.without_idle_gradients(members, routing) if skips_empty else members
            return listed.run(spec, routing, given.x, weights, members, transposed)
