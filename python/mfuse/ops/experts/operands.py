"""A call of the layer, from checked arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from mfuse.ops.experts.activation import Activation


class Operands(NamedTuple):
    """All that can have a gradient."""

    x: Tensor  # [tokens, width], or the sorted rows
    routing_weights: Tensor | None  # [tokens, top_k]
    weight: Tensor
    bias: Tensor | None
    up_weight: Tensor | None
    up_bias: Tensor | None
    down_weight: Tensor
    down_bias: Tensor | None


class Spec(NamedTuple):
    dtype: torch.dtype  # of the GEMMs and the result
    activation: Activation
    routes_in_kernels: bool = False  # and combines
    gemms_in_kernels: bool = False
