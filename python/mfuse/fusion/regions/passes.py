"""The forward and the backward pass of a region, as functions of tensors that can be traced or simply run.

The backward pass starts from the region's inputs, and computes the rest again, which costs little where memory is the
limit. So the forward pass is the same code with and without gradients, and PyTorch can take over any backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse.fusion.regions.variants import Variants, Varying

Flags = tuple[bool, ...]


class Needs(NamedTuple):
    inputs: Sequence[bool]  # those whose values the gradients depend on
    learning: Sequence[bool]  # the results that carry a gradient


def _apart(outs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """An autograd function's result must be one of its inputs, or have memory of its own."""
    seen, result = {_torch.tensors.storage_of(each) for each in inputs if isinstance(each, Tensor)}, []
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
    """For one setting of autocast, which is None where that is off."""

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        varying: tuple[Sequence[Varying], Sequence[Varying]],
        device_type: str,
        autocast: torch.dtype | None,
        *,
        keeps_results: bool,
    ) -> None:
        """`varying` describes the inputs and the results."""
        self._function, (self._inputs, self._outs), self.keeps_results = function, varying, keeps_results
        self._autocast = functools.partial(torch.autocast, device_type, autocast, cache_enabled=False)
        self._has_autocast = autocast is not None
        self.forward = Variants(self.values, self._inputs)
        self._backwards: dict[tuple[Flags, Flags], Variants] = {}
        self._needs: dict[Flags, Needs] = {}
        self._learning: Sequence[bool] = ()

    def values(self, *inputs: Any) -> list[Tensor]:
        with self._autocast(self._has_autocast):
            return _apart(self._function(*inputs), inputs)

    def gradients(self, wanted: Flags, inputs: Sequence[Any], out_grads: Sequence[Any]) -> list[Tensor | None]:
        """Of the `wanted` inputs, by PyTorch's autograd. They are differentiable if gradients are on."""
        is_nested = torch.is_grad_enabled()

        def start(x: Tensor) -> Tensor:
            return x.view_as(x) if is_nested and x.requires_grad else x.detach().requires_grad_()

        with torch.enable_grad(), self._autocast(self._has_autocast):
            inputs = [start(each) if is_wanted else each for each, is_wanted in zip(inputs, wanted, strict=True)]
            outs = self._function(*inputs)
        self._learning = [out.requires_grad for out in outs]
        ends = [
            (out, grad) for out, grad in zip(outs, out_grads, strict=True) if grad is not None and out.requires_grad
        ]
        starts = [each for each, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        if not ends:
            return [None] * len(starts)
        with self._autocast(False):
            outs, grads = zip(*ends, strict=True)
            return list(torch.autograd.grad(outs, starts, grads, create_graph=is_nested, allow_unused=True))

    def backward(self, wanted: Flags, live: Flags) -> Variants:
        """Takes the inputs, the gradients of the `live` results, and the results if they are kept."""
        if (wanted, live) not in self._backwards:

            def function(*arguments: Any) -> list[Tensor | None]:
                grads = iter(arguments[len(wanted) :])
                return self.gradients(
                    wanted, arguments[: len(wanted)], [next(grads) if each else None for each in live]
                )

            varying = [*self._inputs, *(each for each, is_live in zip(self._outs, live, strict=True) if is_live)]
            self._backwards[wanted, live] = (
                Variants(function, [*varying, *self._outs], functools.partial(_reuse_attention, count=len(live)))
                if self.keeps_results
                else Variants(function, varying)
            )
        return self._backwards[wanted, live]

    def needs(self, wanted: Flags, inputs: Sequence[Any], outs: Sequence[Tensor]) -> Needs:
        if wanted not in self._needs:
            backward = self.backward(wanted, (True,) * len(outs))
            read = backward.arguments_read([*inputs, *outs, *(outs if self.keeps_results else ())])
            self._needs[wanted] = Needs(read[: len(inputs)], self._learning)
        return self._needs[wanted]
