"""Where an op under test runs, and seeded inputs for it."""

import collections
import contextlib

import pytest
import torch

from mfuse import ops

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64

NORM = ("norm_forward", "norm_backward")
ACTIVATION = ("activation_forward", "activation_backward")
OUTPUT_GATE = ("output_gate_forward", "output_gate_backward")
MLP = ("mlp_forward", "mlp_backward")
SOFTMAX = ("softmax_forward", "softmax_backward")
ATTENTION = ("attention_forward", "attention_backward")
ROPE = ("rope",)
LOSS = ("cross_entropy",)
HEAD_LOSS = ("head_loss",)
LOG_PROBS = ("log_probs_forward", "log_probs_backward")
JOIN = ("join_columns",)
CLIPPED_ADAMW = ("gradient_norm", "adamw")


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


every_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=dtype_name)
# The row kernels have one variant for 16-bit operands, and another wherever one is fp32.
both_sizes = pytest.mark.parametrize("dtype", [BF16, FP32], ids=dtype_name)


class Target:
    def __init__(self, device, runs_kernels):
        self.device, self.runs_kernels = device, runs_kernels
        self.reseed(0)

    def reseed(self, seed):
        torch.manual_seed(seed)
        # On the CPU, so that the GPU sees the same inputs as the emulator.
        self._generator = torch.Generator().manual_seed(seed)

    def rows(self, few):
        """More on a GPU: the largest of a few errors is mostly luck, but the emulator has no time for many."""
        return 32 * few if self.device == "cuda" else few

    def normal(self, shape, dtype, mean=0.0, std=1.0):
        return (torch.randn(shape, generator=self._generator) * std + mean).to(self.device, dtype)

    def leaf(self, shape, dtype, mean=0.0, std=1.0):
        return self.normal(shape, dtype, mean, std).requires_grad_()

    def integers(self, high, shape):
        return torch.randint(high, shape, generator=self._generator).to(self.device)

    @contextlib.contextmanager
    def launching(self, kernels):
        """Asserts that the block runs these kernels and never falls back. The references must run none."""
        counts, fallbacks = collections.Counter(ops.launch_counts()), ops.fallbacks()
        yield
        launched = set(collections.Counter(ops.launch_counts()) - counts)
        assert ops.fallbacks() == fallbacks
        assert launched >= set(kernels) if self.runs_kernels else not launched, f"launched {launched or 'nothing'}"

    @contextlib.contextmanager
    def falling_back(self, op, reason):
        """Asserts that the block records a fallback of `op`, and no other, whose reason has these words."""
        before = collections.Counter(ops.fallbacks())
        yield
        recorded = list(collections.Counter(ops.fallbacks()) - before)
        assert [(name, reason in text) for name, text in recorded] == [(op, True)], recorded
