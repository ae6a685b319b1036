"""The shares of labelled tokens and of visible keys, which a recording notes beside its trace."""

import weakref

import pytest
import torch
from recordings import record
from torch import nn

from mfuse import profile

LENGTH = 64
DISTANCES = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
CAUSAL = (DISTANCES >= 0)[None, None]
WINDOW = CAUSAL & (DISTANCES < 16)
PADDED = CAUSAL & (torch.arange(LENGTH) < torch.tensor([32, 64]).view(2, 1, 1, 1))


class Block(nn.Module):
    def forward(self, x, attention_mask=None):
        return x + 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, masks=(), labels=None):
        x = torch.zeros(2)
        for block, mask in zip(self.blocks, masks, strict=False):
            x = block(x, attention_mask=mask)
        return x


def recorded(folder, **arguments):
    model = Model()
    return record(model, lambda: model(**arguments), folder, 1, warmup=0, steps=1, counters=False)


def share_of(mask):
    return pytest.approx(mask.float().mean().item(), abs=1e-4)


def test_labels_are_counted_over_all_recorded_steps(tmp_path):
    model, batches = Model(), iter([[1, 2, 3, 4], [0, -100, -100, -100], [5, 6, -1, -1]])
    trace = record(model, lambda: model(labels=torch.tensor(next(batches))), tmp_path, 3, warmup=1, steps=2)
    assert trace.metadata["labelled_share"] == 3 / 8


def test_each_mask_is_listed_with_the_modules_that_get_it(tmp_path):
    assert recorded(tmp_path, masks=[WINDOW, PADDED, WINDOW]).metadata["masks"] == [
        {"modules": ["blocks.0", "blocks.2"], "visible_share": share_of(WINDOW), "window": 16},
        {"modules": ["blocks.1"], "visible_share": share_of(PADDED)},
    ]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (torch.where(PADDED, 0, torch.finfo(torch.float32).min), [share_of(PADDED)]),
        (~CAUSAL, [share_of(CAUSAL)]),
        (CAUSAL & (DISTANCES % 2 == 0), [1]),
        (-DISTANCES.abs().float()[None, None], []),
    ],
    ids=["added", "true where hidden", "with holes", "a bias"],
)
def test_other_forms_of_masks(tmp_path, mask, expected):
    masks = recorded(tmp_path, masks=[mask]).metadata.get("masks", [])
    assert [each["visible_share"] for each in masks] == expected


def test_the_recorded_step_runs_no_op_for_it(tmp_path):
    trace = recorded(tmp_path, masks=[WINDOW], labels=torch.tensor([1, -100]))
    plain = recorded(tmp_path, masks=[None])
    assert [op["name"] for op in trace.events("cpu_op")] == [op["name"] for op in plain.events("cpu_op")]
    assert trace.metadata.keys() - plain.metadata.keys() == {"labelled_share", "masks"}


def test_a_mask_is_kept_only_until_the_next_batch(tmp_path):
    model, masks = Model(), []
    with profile(model, tmp_path, warmup=0, steps=2, counters=False, stacks=False) as recorder:
        for _ in range(2):
            mask = WINDOW.clone()
            masks.append(weakref.ref(mask))
            model([mask])
            del mask
            assert all(earlier() is None for earlier in masks[:-1])
            recorder.step()
    assert masks[-1]() is None
