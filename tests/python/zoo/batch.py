"""The sizes that all zoo models share, and seeded batches of that size."""

from dataclasses import dataclass

import torch

LAYERS = 2
WIDTH = 64
VOCAB = 101  # Odd, so a head that pads its vocabulary has padding to keep out of the softmax.
MAX_SEQ = 48
ROWS = 3
IGNORED = -100


@dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    labels: torch.Tensor  # IGNORED on padding
    is_real: torch.Tensor  # False on the padding that ends each row but the first
    positions: torch.Tensor  # differ between rows by more than a shift, which RoPE would not notice


def make_batch(device, seq=24, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(VOCAB, (2, ROWS, seq), generator=generator)
    labels[0, -1] = VOCAB - 1
    steps, rows = torch.arange(seq), torch.arange(ROWS)[:, None]
    is_real = steps < seq - rows * (1 + seed % 2)
    positions = steps % (seq - 2 * rows)
    fields = (tokens.clone(), labels.masked_fill(~is_real, IGNORED), is_real, positions)
    return Batch(*(field.to(device) for field in fields))
