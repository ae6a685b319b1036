"""What the demo trains on this machine."""

from dataclasses import dataclass

import torch

from mfuse.demo.gpt import GptConfig

GIB = 2**30

GPT2_SMALL = GptConfig(layers=12, width=768, heads=12, sequence_length=1024, vocabulary=50257, dropout=0.1)
# Dropout is off so that both runs compute the same numbers.
TINY_GPT = GptConfig(layers=2, width=128, heads=4, sequence_length=64, vocabulary=512, dropout=0.0)

# What unfused GPT2_SMALL needs, rounded up: weights, gradients and optimizer state, then activations.
FIXED_BYTES = 3 * GIB
BYTES_PER_SEQUENCE = 2 * GIB
LARGEST_BATCH = 32


@dataclass(frozen=True)
class Plan:
    config: GptConfig
    device: str
    batch: int
    steps: int
    learning_rate: float
    loss_tolerance: float  # The largest relative difference between the two runs' losses that counts as agreement.

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"


def why_no_gpu() -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"the kernels need an Ampere or newer GPU, and this is a {torch.cuda.get_device_name()}"
    return None


def for_cpu(steps: int) -> Plan:
    return Plan(TINY_GPT, "cpu", batch=4, steps=steps, learning_rate=1e-3, loss_tolerance=1e-4)


def for_gpu(steps: int, free_bytes: int) -> Plan:
    # A tenth is left for the allocator's fragmentation.
    fitting = int(0.9 * free_bytes - FIXED_BYTES) // BYTES_PER_SEQUENCE
    batch = max(1, min(fitting, LARGEST_BATCH))
    return Plan(GPT2_SMALL, "cuda", batch, steps=steps, learning_rate=1e-4, loss_tolerance=2e-3)
