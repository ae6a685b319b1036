"""Runs a genuine pattern and all its look-alikes as one model, so that they cost one capture."""

import torch
from torch import nn

from ..agreement import StepResult, gradients_of
from ..specimen import build_randomised

# Every axis has this length, so shapes alone cannot tell a right axis from a wrong one.
SIZE = 16


def members_of(genuine):
    return {member.__name__: member for member in (genuine, *genuine.__subclasses__())}


class Lineup(nn.Module):
    """All members start from the same weights and get equal inputs."""

    def __init__(self, genuine, device):
        super().__init__()
        members = members_of(genuine)
        self.members = nn.ModuleDict({name: build_randomised(member, device) for name, member in members.items()})

    def forward(self, inputs):
        return {name: member(inputs[name]) for name, member in self.members.items()}


def run_lineup(lineup):
    """Returns each member's output, and the gradients of its input and parameters."""
    device = next(lineup.parameters()).device
    x, upstream = torch.randn(2, SIZE, SIZE, SIZE, generator=torch.Generator().manual_seed(2)).to(device)
    inputs = {name: x.clone().requires_grad_() for name in lineup.members}
    outputs = lineup(inputs)
    sum((output * upstream).sum() if output.dim() else 3 * output for output in outputs.values()).backward()
    return {
        name: StepResult({"output": outputs[name].detach()}, gradients_of(member) | {"input": inputs[name].grad})
        for name, member in lineup.members.items()
    }
