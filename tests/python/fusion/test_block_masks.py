"""What is read from a traced `mask_mod` and a BlockMask's tables, against the dense mask that they stand for."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from mfuse._torch import attention_calls, inductor
from mfuse.fusion.calls.block_masks import BlockMaskReader
from mfuse.fusion.calls.key_intervals import Grid
from mfuse.fusion.patterns.library_attention.kept import Kept
from mfuse.fusion.patterns.library_attention.mask_mod import MaskMod
from mfuse.ops.attention.masks import KeyRanges

ROWS, QUERIES, KEYS, BLOCK = 2, 21, 26, 4


class Traced:
    """A `mask_mod(ids, b, h, q, k)`. The tensor `ids` is [rows, keys], and may be refilled."""

    def __init__(self, mask_mod, device):
        self.ids, self.grid = (
            torch.zeros(ROWS, KEYS, dtype=torch.long, device=device),
            Grid(ROWS, QUERIES, KEYS, device),
        )
        self.mask_mod = lambda b, h, q, k: mask_mod(self.ids, b, h, q, k)
        modules = []
        q, k = (torch.zeros(ROWS, 1, length, 16, device=device) for length in (QUERIES, KEYS))
        attend = flex.flex_attention

        def call(q, k, mask):
            return attend(q, k, k, block_mask=mask)

        call.__code__ = call.__code__.replace()  # Dynamo limits the graphs of one code object
        backend = lambda module, _: modules.append(module) or (lambda *_: [q])  # noqa: E731
        torch.compile(call, backend=backend, fullgraph=True, dynamic=False)(q, k, self.block_mask())
        (node,) = (each for each in modules[0].graph.nodes if inductor.is_flex_attention(each.target))
        found = attention_calls.read_flex(node)
        self.closed_over = [self.ids] * len(found.mask_inputs)
        self.reader = BlockMaskReader(MaskMod(getattr(modules[0], found.mask_mod).graph).intervals, 4, (BLOCK,) * 2, "")

    def block_mask(self, heads=1):
        return flex.create_block_mask(self.mask_mod, ROWS, heads, QUERIES, KEYS, self.ids.device, BLOCK)

    def dense(self):
        return flex.create_mask(self.mask_mod, ROWS, 1, QUERIES, KEYS, self.ids.device)

    def read(self, mask):
        tables = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        return self.reader.read(self.grid, [*tables, *self.closed_over])

    def visible(self, mask):
        """None where FlexAttention stays."""
        form, spans = self.read(mask)
        ranges = KeyRanges(form.causal, form.window, spans)
        return None if form.obstacle else ranges.visible(QUERIES, KEYS, self.ids.device).expand(ROWS, -1, -1, -1)


def causal(_ids, _b, _h, q, k):
    return q >= k


def documents(ids, b, _h, q, k):
    return (q >= k) & (ids[b, q] == ids[b][k])


MASKS = {
    "causal, from the bottom right": lambda ids, b, h, q, k: q + (KEYS - QUERIES) >= k,
    "window": lambda ids, b, h, q, k: (q - k < 5) & ~(k > q),
    "window on both sides": lambda ids, b, h, q, k: 3 >= abs(k - q - 1),  # noqa: SIM300
    "outside a window": lambda ids, b, h, q, k: ((q - k).abs() > 2) & (k != q) & (k <= q),
    "documents": documents,
    "padded documents": lambda ids, b, h, q, k: (ids[b, k] != 2) & (ids[b, k] == ids[b, q]) & (ids[b, q] > 0),
    "padding": lambda ids, b, h, q, k: q.new_ones((), dtype=torch.bool) & (k <= q) & (ids[b, k] > 0).to(q.device),
    "chunks": lambda ids, b, h, q, k: (k - ids[b, 0]) // 6 == torch.div(q - ids[b, 0], 6, rounding_mode="floor"),
    "causal in blocks": lambda ids, b, h, q, k: ids[b, q] >= ids[b, k],
    "later documents": lambda ids, b, h, q, k: ids[b, q] - ids[b, k] < -1,
    "prefix": lambda ids, b, h, q, k: q.new_zeros((), dtype=torch.bool) | (k < 3 * ids[b, -1]) | (k <= q),
    "images": lambda ids, b, h, q, k: torch.logical_or(k <= q, (ids[b, q] == ids[b, k]) & (ids[b, q] % 2 == 1)),
    "neither": lambda ids, b, h, q, k: ~((k > q + ids[b, q]) | (k + k < q)),
}


def is_intervals(dense):
    return bool((torch.diff(dense.int(), prepend=torch.zeros_like(dense[..., :1]).int()) == 1).sum(-1).le(1).all())


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_read_exactly_or_refused(name, device):
    traced, generator = Traced(MASKS[name], torch.device(device)), torch.Generator().manual_seed(0)
    for trial in range(12):
        runs = (torch.rand(ROWS, KEYS, generator=generator) < 0.15).cumsum(1)
        is_sorted = trial < 4
        shuffled = torch.randperm(KEYS, generator=generator)[runs] if trial < 8 else runs % 3
        traced.ids.copy_(runs if is_sorted else shuffled)
        dense, visible = traced.dense(), traced.visible(traced.block_mask())

        assert visible is None or torch.equal(visible, dense), trial
        assert visible is not None or not (is_sorted or (name == "documents" and trial < 8)), trial
        assert visible is None or is_intervals(dense)


@pytest.mark.parametrize(
    ("mask_mod", "expected"),
    [
        (causal, (True, 0, False)),
        (MASKS["window"], (True, 5, False)),
        (lambda ids, b, h, q, k: (q - k).abs() <= 3, (False, 4, False)),
        (lambda ids, b, h, q, k: q >= 0, (False, 0, False)),
    ],
)
def test_a_band_needs_no_spans(mask_mod, expected, device):
    traced = Traced(mask_mod, torch.device(device))
    assert traced.read(traced.block_mask()).form[:3] == expected


def test_the_tables_count_as_well_as_the_function(device):
    traced = Traced(documents, torch.device(device))
    blocks = torch.arange(KEYS, device=device) // BLOCK

    def with_full_blocks(change):
        mask = traced.block_mask(heads=2)
        change(mask.full_kv_num_blocks, mask.full_kv_indices)
        return traced.visible(mask)

    def nearest_only(counts, indexes):
        indexes[..., 0] = (counts - 1).clamp(min=0)
        counts.clamp_(max=1)

    rows = blocks[:QUERIES, None]
    is_near = (rows - blocks <= 1) | (rows == QUERIES // BLOCK)  # the last row of blocks is short, and has no full one
    assert torch.equal(with_full_blocks(nearest_only), traced.dense() & is_near)
    assert with_full_blocks(lambda counts, _: counts.clamp_(max=1)) is None  # which leaves a gap
    assert with_full_blocks(lambda counts, indexes: nearest_only(counts[:, 1], indexes[:, 1])) is None  # in one head
    assert with_full_blocks(lambda _, indexes: indexes[..., 3, 1].zero_()) is None  # a block counts twice
    assert with_full_blocks(lambda *_: traced.ids[:, 10:].add_(1)) is None  # full blocks ignore the new documents


@pytest.mark.parametrize(
    ("mask_mod", "phrase"),
    [
        (lambda ids, b, h, q, k: q >= k + h, "depends on the head"),
        (lambda ids, b, h, q, k: (q - k) % 2 == 0, "need not give an interval"),
        (lambda ids, b, h, q, k: ids[b, (q - k).abs()] > 0, "need not give an interval"),
        (lambda ids, b, h, q, k: q * 0.3 >= k, "uses mul"),
    ],
)
def test_other_functions_are_refused(mask_mod, phrase):
    with pytest.raises(Kept, match=phrase):
        Traced(mask_mod, torch.device("cpu"))
