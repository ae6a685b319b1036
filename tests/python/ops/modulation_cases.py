"""Inputs for the adaptive norm and its gated residual, and the two ways to compute them."""

import torch.nn.functional as F
from op_target import BF16, FP16, FP32

from mfuse.ops import modulation, norm

KERNELS = ("modulation_forward", "modulation_backward")
PARTS = {
    "both": ("x", "x_bias", "gate", "residual", "scale", "shift"),
    "gate": ("x", "x_bias", "gate", "residual"),
    "norm": ("residual", "scale", "shift"),
    "ungated": ("x", "x_bias", "residual", "scale", "shift"),
}
FAST_DTYPES = [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, FP32), (FP32, FP32)]  # the branch's and the stream's
EPS = 1e-6


def draw(target, parts, shape, branch=BF16, stream=BF16, sample_axes=1):
    """The vectors are chunks of one projection, as in a model."""
    width, ones = shape[-1], [1] * (len(shape) - 1 - sample_axes)
    chunks = target.normal((*shape[:sample_axes], *ones, 3 * width), branch, std=0.5).chunk(3, -1)
    inputs = {
        "x": target.leaf(shape, branch),
        "x_bias": target.leaf((width,), branch),
        "residual": target.leaf(shape, stream, mean=1.0),
        **{name: chunk.requires_grad_() for name, chunk in zip(("gate", "scale", "shift"), chunks, strict=True)},
    }
    return {name: inputs[name] for name in PARTS[parts]}


def ours(residual, x=None, x_bias=None, gate=None, scale=None, shift=None, *, out_dtype=BF16, rms=False, sample_axes=1):
    kind = norm.NO_NORM if scale is None else norm.RMS_NORM if rms else norm.LAYER_NORM
    spec = modulation.Spec(norm.Formula(kind, EPS, weight_offset=1.0), sample_axes, residual.dtype, out_dtype, True)
    out, total, _ = modulation.modulate(x, x_bias, gate, residual, scale, shift, spec)
    return (total,) if scale is None else (out, total)


def plain(residual, x=None, x_bias=None, gate=None, scale=None, shift=None, *, out_dtype=BF16, rms=False):
    total = residual.clone()
    if x is not None:
        branch = x if x_bias is None else x + x_bias
        total = (total + (branch if gate is None else gate * branch)).to(residual.dtype)
    if scale is None:
        return (total,)
    out = (F.rms_norm if rms else F.layer_norm)(total, total.shape[-1:], eps=EPS) * (1 + scale)
    out = out if shift is None else out + shift
    return out if total.element_size() == 8 else out.to(out_dtype), total
