"""A list of experts looks like a list of blocks, around which nothing is captured. Their loop has to be."""

import types
from collections.abc import Iterable, Iterator

from torch import nn

from mfuse.fusion.expert_loops.statements import runs_in
from mfuse.fusion.explain.fusion_log import is_within
from mfuse.fusion.install.plan import Role

_MOST_MATRICES = 3  # of an MLP


def _is_list_of_mlps(module: nn.Module) -> bool:
    counts = (sum(each.dim() >= 2 for each in member.parameters()) for member in module.children())
    return isinstance(module, nn.ModuleList) and {*counts} == {_MOST_MATRICES}


def _may_loop_over_experts(module: nn.Module) -> bool:
    methods = (
        each for kind in type(module).__mro__ for each in vars(kind).values() if type(each) is types.FunctionType
    )
    has_mlps = any(map(_is_list_of_mlps, module.children()))
    return has_mlps and any(runs_in(each.__code__, each.__globals__) for each in methods)


def with_loops_captured(roles: Iterable[tuple[str, nn.Module, Role]]) -> Iterator[tuple[str, nn.Module, Role]]:
    """A module comes before its descendants."""
    captured = None
    for path, module, role in roles:
        if captured is not None and is_within(path, captured):
            continue
        if role is Role.WATCHED and _may_loop_over_experts(module):
            captured, role = path, Role.CAPTURED
        yield path, module, role
