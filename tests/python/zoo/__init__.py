"""Tiny models for testing the fusion pass from outside, and the checks that compare them with eager PyTorch.

specimen = zoo.IN_HOUSE["plain_gpt"]
model = specimen.build("cpu")
loss = specimen.step(model, zoo.make_batch("cpu"))["loss"]
"""

from .batch import make_batch
from .hugging_face import HUGGING_FACE
from .in_house import IN_HOUSE

SPECIMENS = IN_HOUSE | HUGGING_FACE

__all__ = ["HUGGING_FACE", "IN_HOUSE", "SPECIMENS", "make_batch"]
