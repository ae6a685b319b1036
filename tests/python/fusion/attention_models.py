"""A small model whose heads our attention kernel takes, around any spelling of attention."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfuse
from zoo.agreement import run_step
from zoo.bf16_rule import bf16_rule_violations

ROWS, LENGTH, WIDTH, HEADS, LAYERS = 2, 12, 128, 2, 3


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.qkv = attend, nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        # With fewer than three matrices, this would not be captured as a block of its own.
        self.out = nn.Sequential(nn.Linear(WIDTH, 16, bias=False), nn.Linear(16, WIDTH, bias=False))

    def forward(self, x, visible):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).split(WIDTH, -1))
        return x + self.out(self.attend(q, k, v, visible).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, attend, device, length=LENGTH):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.reentrant = nn.ModuleList(Block(attend) for _ in range(LAYERS)), None
        self.x = nn.Parameter(2 * torch.randn(ROWS, length, WIDTH))
        self.to(device)

    def forward(self, visible):
        x = self.x.clone()
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x, visible) if plain else checkpoint(block, x, visible, use_reentrant=self.reentrant)
        return x


def own_step(model, visible):
    return {"loss": model(visible).float().square().mean()}


def assert_within_rule(fused, eager, batch, step=own_step):
    """Returns how often the step launched our backward kernel."""
    before = mfuse.ops.launch_counts().get("attention_backward", 0)
    found = run_step(step, fused, batch, autocast=True).gradients
    bf16, fp32 = (run_step(step, eager, batch, autocast).gradients for autocast in (True, False))
    assert bf16_rule_violations(found, bf16, fp32) == {}
    return mfuse.ops.launch_counts().get("attention_backward", 0) - before


def assert_explained_as_ours(model):
    records = [record for record in mfuse.explain(model).fused if record.kind == "attention"]
    assert len(records) == LAYERS
    assert all(record.backend == "cuda" and record.detail.endswith("(our kernel)") for record in records)


def pair(attend, device):
    return mfuse.fuse(Model(attend, device)), Model(attend, device)
