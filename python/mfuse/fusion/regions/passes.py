"""The forward and the backward pass of a region, as functions of tensors that can be traced or simply run.

The backward pass starts from the region's inputs, and computes the rest again, which costs little where memory is the
limit. So the forward pass is the same code with and without gradients, and PyTorch can take over any backward pass.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse.fusion.regions.autocast import Function
from mfuse.fusion.regions.variants import Variants, Varying
from mfuse.ops._autograd import gradients_by_rerun

Flags = tuple[bool, ...]
_INTEGERS = (torch.int64, torch.int32)


class Needs(NamedTuple):
    inputs: Sequence[bool]  # those whose values the gradients depend on
    kept_by_pytorch: Sequence[bool]  # the inputs that PyTorch's autograd would save too
    learning: Sequence[bool]  # the results that carry a gradient


class Unsaved(NamedTuple):
    """An input that the gradients do not depend on."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Unsaved":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def stand_in(self) -> Tensor:
        return _one(self.dtype, self.device).expand(self.shape)


@functools.cache
def _one(dtype: torch.dtype, device: torch.device) -> Tensor:
    with _torch.modes.without_dispatch_modes(), torch.inference_mode(False):
        return torch.ones((), dtype=dtype, device=device)


def _apart(outs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """An autograd function's result must be one of its inputs, or have memory of its own."""
    seen = {_torch.tensors.storage_of(each) for each in inputs if isinstance(each, Tensor)}
    result: list[Tensor] = []
    for out in outs:
        is_handed_on = any(out is each for each in inputs) and not any(out is each for each in result)
        result.append(out.clone() if _torch.tensors.storage_of(out) in seen and not is_handed_on else out)
        seen.add(_torch.tensors.storage_of(out))
    return result


def _reuse_attention(traced: fx.GraphModule, count: int) -> None:
    """FlexAttention is too costly to compute again, so its results are the backward pass's last arguments."""
    kept = traced.graph.find_nodes(op="placeholder")[-count:]
    for node in [node for node in traced.graph.nodes if _torch.inductor.is_flex_attention(node.target)]:
        for item in list(node.users):
            item.replace_all_uses_with(kept[item.args[1]])
            traced.graph.erase_node(item)
        traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    traced.recompile()


class Passes:
    def __init__(
        self,
        function: Function,
        inputs: Sequence[Varying],
        outs: Sequence[Varying],
        keeps_results: bool,
        also_needed: Sequence[int] = (),
    ) -> None:
        self._also_needed = also_needed
        self.function, self._inputs, self._outs, self.keeps_results = function, inputs, outs, keeps_results
        self.forward = Variants(self.values, inputs)
        self._backwards: dict[tuple[Flags, Flags], Variants] = {}
        self._needs: dict[Flags, Needs] = {}
        self._expected: set[Flags] = set()

    def values(self, *inputs: Any) -> list[Tensor]:
        return _apart(self.function(*inputs), inputs)

    def backward(self, wanted: Flags, live: Flags) -> Variants:
        """Takes the inputs, the gradients of the `live` results, and the results if they are kept."""
        if (wanted, live) not in self._backwards:

            def function(*arguments: Any) -> list[Tensor | None]:
                grads = iter(arguments[len(wanted) :])
                out_grads = [next(grads) if is_live else None for is_live in live]
                return gradients_by_rerun(self.function, arguments[: len(wanted)], wanted, out_grads)

            varying = [*self._inputs, *(each for each, is_live in zip(self._outs, live, strict=True) if is_live)]
            self._backwards[wanted, live] = (
                Variants(function, [*varying, *self._outs], functools.partial(_reuse_attention, count=len(live)))
                if self.keeps_results
                else Variants(function, varying)
            )
        return self._backwards[wanted, live]

    def expect_backward(self, wanted: Flags, inputs: Sequence[Any], outs: Sequence[Tensor]) -> None:
        """Its kernels take longest to build, which can happen during the rest of the first forward pass."""
        if wanted in self._expected:
            return
        self._expected.add(wanted)
        needs = self._needs[wanted]
        # Gradients are mostly laid out like their results, and attention's log-sums seldom get one.
        live = tuple(learns and not (index and self.keeps_results) for index, learns in enumerate(needs.learning))
        pairs = zip(inputs, needs.inputs, strict=True)
        given = [Unsaved.of(x).stand_in() if isinstance(x, Tensor) and not is_needed else x for x, is_needed in pairs]
        if any(live):
            kept = outs if self.keeps_results else ()
            self.backward(wanted, live).expect([*given, *itertools.compress(outs, live), *kept])

    def _find_needs(self, wanted: Flags, inputs: Sequence[Any]) -> Needs:
        kept: list[bool] = []
        outs: list[Tensor] = []

        def forward(*given: Any) -> list[Tensor]:
            saved: list[Any] = []

            def pack(tensor: Tensor) -> Tensor:
                saved.extend((tensor, _torch.tensors.base(tensor)))
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                outs.extend(self.function(*given))
            kept.extend(any(each is x for each in saved) for x in given)
            return outs

        def backward(*given: Any) -> list[Tensor | None]:
            grads = (torch.empty(out.shape, dtype=out.dtype, device=out.device) for out in outs)  # once there are any
            return gradients_by_rerun(forward, given, wanted, grads)

        read = Variants(backward, self._inputs).arguments_read(inputs)
        # No stand-in suits an integer, which may be an index or a divisor.
        needed = [
            is_read or (isinstance(x, Tensor) and x.dtype in _INTEGERS) for x, is_read in zip(inputs, read, strict=True)
        ]
        for index in self._also_needed:
            needed[index] = True
        return Needs(needed, kept, [out.requires_grad for out in outs])

    def needs(self, wanted: Flags, inputs: Sequence[Any]) -> Needs:
        if wanted not in self._needs:
            self._needs[wanted] = self._find_needs(wanted, inputs)
        return self._needs[wanted]
