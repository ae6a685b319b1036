"""Fuse a Transformer's training step with one call."""

from mfuse import ops
from mfuse.optimizer import AdamW

__all__ = ["AdamW", "ops"]
