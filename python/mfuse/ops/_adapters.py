"""The low-rank half of LoRA, for linear layers that share an input. Tensors are matrices, and autocast is off."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse._runtime.dropout_seeds import new_seed
from mfuse.ops import linear, norm
from mfuse.ops._layout import even_rows
from mfuse.ops.projection import _stacked

PER_LAYER = 4  # parameters: the frozen weight, its bias or None, and the adapter's down and up weights
Dtypes = Sequence[torch.dtype | None]  # of gradients, and None where none is wanted


class Spec(NamedTuple):
    dtype: torch.dtype
    scale: float
    dropout_p: float
    in_fp8: bool = False  # the frozen layers, and not their adapters


def by_role(parameters: Sequence[Any]) -> list[Sequence[Any]]:
    return [parameters[role::PER_LAYER] for role in range(PER_LAYER)]


def _dropped(rows: Tensor, seed: Tensor, p: float, plus: Tensor | None = None) -> Tensor:
    """The seed alone decides the mask, so this serves the backward pass too."""
    kind, *constants = norm.Formula()
    total = norm._norm_forward(rows, None, plus, None, None, seed, p, kind, constants, rows.dtype, None)[1]
    assert total is not None
    return total


class Adapters(NamedTuple):
    spec: Spec
    down: Tensor  # all layers', stacked
    ups: Sequence[Tensor]
    seeds: Sequence[Tensor]  # one for each layer, or none

    @classmethod
    def drawn(cls, x: Tensor, spec: Spec, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> "Adapters":
        down, cast = _stacked(downs, spec.dtype), [up.to(spec.dtype) for up in ups]
        seeds: list[Any] = [new_seed("adapter", x, spec.dropout_p) for _ in downs if spec.dropout_p]
        return cls(spec, down, cast, seeds)

    @classmethod
    def taken(cls, spec: Spec, count: int, saved: list[Tensor]) -> "Adapters":
        """Takes what `tensors` gave off the front of `saved`."""
        down, *rest = (saved.pop(0) for _ in range(1 + count * (2 if spec.dropout_p else 1)))
        return cls(spec, down, rest[:count], rest[count:])

    def tensors(self) -> tuple[Tensor, ...]:
        return self.down, *self.ups, *self.seeds

    def parts(self, joined: Tensor, axis: int = 1) -> Sequence[Tensor]:
        return joined.split_with_sizes([up.shape[1] for up in self.ups], axis)

    def inputs(self, rows: Tensor) -> list[Tensor]:
        """With dropout, each adapter has an input of its own."""
        return [_dropped(rows, seed, self.spec.dropout_p) for seed in self.seeds] or [rows]

    def low_rank(self, inputs: Sequence[Tensor]) -> Tensor:
        """All adapters' side by side, and scaled."""
        downs = self.parts(self.down, 0) if self.seeds else [self.down]
        return linear.gemms_side_by_side(inputs, [down.t() for down in downs], self.spec.scale)

    def low_rank_grad(self, out_grads: Sequence[Tensor]) -> Tensor:
        """The gradient of the values before they were scaled."""
        return linear.gemms_side_by_side(out_grads, self.ups, self.spec.scale)

    def down_grads(self, low_rank_grad: Tensor, inputs: Sequence[Tensor], dtypes: Dtypes) -> list[Tensor | None]:
        widest = max(filter(None, dtypes), key=lambda each: each.itemsize, default=None)
        if widest is None:
            return [None] * len(dtypes)
        pairs = zip(self.parts(low_rank_grad) if self.seeds else [low_rank_grad], inputs, strict=True)
        found = [linear.weight_grad(grad, even_rows(x), widest) for grad, x in pairs]
        grads = found if self.seeds else self.parts(found[0], 0)
        return [grad if dtype else None for grad, dtype in zip(grads, dtypes, strict=True)]

    def up_grads(self, out_grads: Sequence[Tensor], low_rank: Tensor, dtypes: Dtypes) -> list[Tensor | None]:
        triples = zip(out_grads, self.parts(low_rank), dtypes, strict=True)
        return [linear.weight_grad(grad, part, dtype) if dtype else None for grad, part, dtype in triples]

    def input_grad(self, low_rank_grad: Tensor) -> Tensor:
        """The adapters' share of it, onto which the frozen layers' GEMMs can accumulate."""
        if not self.seeds:
            return linear.gemm(low_rank_grad, self.down)
        total = None
        for grad, down, seed in zip(self.parts(low_rank_grad), self.parts(self.down, 0), self.seeds, strict=True):
            total = _dropped(linear.gemm(grad, down), seed, self.spec.dropout_p, total)
        assert total is not None
        return total
