"""Dynamo keeps each einops call as one node. This opens it into reshapes, permutations, expansions and einsums."""

import functools
import math
import re
import string
from types import FunctionType
from typing import Any

import torch
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.nodes import shape, value

_AXIS = re.compile(r"\(([^()]*)\)|([^\s()]+)")


def _axes(side: str, spanned: int, sizes: dict[str, Any]) -> list[list[str]]:
    """The names within each axis of a pattern's side. An ellipsis stands for `spanned` axes."""
    ellipsis = " ".join(f".{index}" for index in range(spanned))
    axes: list[list[str]] = []
    for group, single in _AXIS.findall(side.replace("...", ellipsis)):
        axes.append([])
        for name in (group or single).split():
            if not name.isdecimal():
                axes[-1].append(name)
            elif int(name) != 1:  # equal numbers are still different axes
                axes[-1].append(unique := f"#{len(sizes)}")
                sizes[unique] = int(name)
    return axes


def _open_rearrangement(editor: Editor, node: Node) -> None:
    if len(node.args) != 2:
        return
    x, pattern = node.args
    if not isinstance(x, Node) or not nodes.is_tensor(x) or not isinstance(pattern, str):
        return
    sizes = {name: value(size) for name, size in node.kwargs.items()}
    if not all(isinstance(size, int | torch.SymInt) for size in sizes.values()):
        return
    left, right = pattern.replace("…", "...").split("->")
    spanned = nodes.rank(x) - len(_AXIS.findall(left)) + 1
    given, wanted = _axes(left, spanned, sizes), _axes(right, spanned, sizes)
    for names, total in zip(given, shape(x), strict=True):
        unknown = names if len(names) == 1 else [name for name in names if name not in sizes]
        for name in unknown:  # einops allows at most one
            sizes[name] = total // math.prod(sizes[other] for other in names if other != name)
    if not editor.can_compute([*sizes.values(), *shape(node)]):
        return
    before, after = ([name for names in side for name in names] for side in (given, wanted))
    order = [before.index(name) for name in after if name in before]

    def rearrange(x: Any) -> Any:
        if any(len(names) != 1 for names in given):
            x = x.reshape([editor.size(sizes[name]) for name in before])
        if order != sorted(order):
            x = x.permute(order)
        if len(after) > len(before):
            for axis, name in enumerate(after):
                x = x if name in before else x.unsqueeze(axis)
            x = x.expand([editor.size(sizes[name]) for name in after])
        if any(len(names) != 1 for names in wanted):
            x = x.reshape([editor.size(size) for size in shape(node)])
        return x

    editor.respell(node, rearrange, x)


def _open_einsum(editor: Editor, node: Node) -> None:
    *operands, pattern = node.args
    if not isinstance(pattern, str) or "(" in pattern or not all(map(nodes.is_tensor, operands)):
        return
    names = dict.fromkeys(re.findall(r"\w+", pattern))
    letters = dict(zip(names, string.ascii_letters, strict=False))
    equation = re.sub(r"\w+", lambda name: letters[name[0]], pattern.replace("…", "...")).replace(" ", "")
    editor.respell(node, functools.partial(torch.einsum, equation), *operands)


def name_in_einops(function: Any) -> str | None:
    """The kind of op: "einsum", or "rearrange" for those that only move values."""
    home = function.__globals__.get("__name__") if type(function) is FunctionType else None
    kinds = {"rearrange": "rearrange", "repeat": "rearrange", "einsum": "einsum"}
    return kinds.get(function.__name__) if home == "einops.einops" else None


def expand_einops(editor: Editor) -> None:
    openers = {"rearrange": _open_rearrangement, "repeat": _open_rearrangement, "einsum": _open_einsum}
    for node in editor.each():
        if getattr(node.target, "__module__", None) != "einops.einops" or nodes.FROZEN in node.meta:
            continue
        if opener := openers.get(getattr(node.target, "__name__", "")):
            opener(editor, node)
