"""What runs in the place of a short causal convolution, and what a first call compares that with."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.patterns.delta_net.library_conv import LibraryConv
from mfuse.ops._layout import working_dtype
from mfuse.ops.delta import conv

_CHECKED_TOKENS = 133
_FINEST = 2.0**-16  # the kernel approximates exp


class FusedConv(NamedTuple):
    spec: conv.Spec
    dtype: torch.dtype  # that the kernel reads and writes
    library: LibraryConv | None  # None for `conv1d`, which has no documents
    site: Site

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Sequence[Tensor]:
        x, positions = x.to(self.dtype), None
        if self.library is not None and documents is not None:
            if isinstance(found := self.library.positions(documents, x.shape[1]), str):
                self.site.skip(f"{self.library.spelling.title} keeps its own kernel: {found}")
                out = self.library.as_written(x, weight, bias, documents)
                return self._finished(out.to(working_dtype(x.dtype)), self.library.has_silu, x.dtype)
            positions = found
        outs, choice = conv.convolve(x, weight, bias, positions, self.spec)
        self.site.ran(choice)
        return outs

    def _finished(self, out: Tensor, has_silu: bool, dtype: torch.dtype) -> list[Tensor]:
        return conv.finish(F.silu(out) if self.spec.silu and not has_silu else out, self.spec, dtype)

    def _expected(self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> Sequence[Tensor]:
        """In fp64 on the CPU, for the start of the first row."""
        library, length = self.library, x.shape[1]
        # Only its name says what a library's function computes. But on a GPU, asking Triton's takes many seconds.
        if library is not None and (x.is_cpu or not library.spelling.is_compiled_on_first_use):
            if documents is not None:
                documents = documents[:1, :length] if documents.dim() == 2 else documents.clamp(max=length)
            out = library.as_written(x, weight, bias, documents)
            return self._finished(out.cpu().double(), library.has_silu, torch.float64)
        x, weight = x.cpu().double().mT, weight.cpu().double().reshape(x.shape[2], 1, -1)
        bias, edges = bias if bias is None else bias.cpu().double(), [] if documents is None else documents.tolist()
        pieces = (each for each in x.tensor_split(edges, 2) if each.numel())
        padding = weight.shape[2] - 1
        sums = [
            F.conv1d(each, weight, bias, padding=padding, groups=len(weight))[..., : each.shape[2]] for each in pieces
        ]
        return self._finished(torch.cat(sums, 2).mT, False, torch.float64)

    def gap(
        self, got: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None
    ) -> tuple[float, float, float]:
        """On the first sequence's first tokens: the error, one rounding, and nothing for its growth."""
        # A library writes no token outside the boundaries.
        first, end = (0, x.shape[1]) if documents is None or documents.dim() == 2 else documents[[0, -1]].tolist()
        rows = slice(first, min(end, _CHECKED_TOKENS))
        start = x[:1, :_CHECKED_TOKENS].to(self.dtype)
        expected = torch.cat(tuple(self._expected(start, weight, bias, documents)), -1)[:, rows]
        ours, counts = torch.cat([part[:1, rows].cpu() for part in got], -1), expected.to(self.dtype).isfinite()
        error = float((ours - expected)[counts].norm().nan_to_num(nan=torch.inf, posinf=torch.inf))
        limits = [torch.finfo(each) for each in (self.dtype, ours.dtype)]
        size = float(expected[counts].norm()) + max(each.tiny for each in limits) * expected.numel() ** 0.5
        return error / size, max(_FINEST, *(each.eps for each in limits)), 0
