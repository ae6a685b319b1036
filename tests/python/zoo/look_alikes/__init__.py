"""Computations that resemble a fusible one and differ from it. The pass may skip or fuse them, but not change them.

Each file has a `Genuine` module, which must be fused, and subclasses that each alter one step of it.
"""

from . import attention, loss, mlp, norm, rope

FAMILIES = {
    "attention": attention.Genuine,
    "loss": loss.Genuine,
    "mlp": mlp.Genuine,
    "norm": norm.Genuine,
    "rope": rope.Genuine,
}
