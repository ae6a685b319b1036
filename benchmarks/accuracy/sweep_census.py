"""Counts the attentions, RoPEs, norms, dense MLPs and routed experts of an unfused model, without asking mfuse.

It watches one forward pass, and goes by the names of classes, attributes and functions, which mfuse never reads.
"""

import collections
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

KINDS = ("attention", "rope", "norm", "mlp", "loss", "experts")
Census = dict[str, collections.Counter[str]]  # for each kind, how many instances each module holds

_ATTENTION = re.compile(r"attention|attn|mla$", re.IGNORECASE)
_ROTATION = re.compile(r"rotary|rope(?!r)|rotate", re.IGNORECASE)
_NORM = re.compile(r"(?<!Batch)(?<!Group)Norm(?!al)")
_MLP = re.compile(r"MLP|Mlp|FeedForward(?!Output)|FFN|Intermediate$|GLU$|DenseGated")
_MLP_ATTRIBUTES = ("mlp", "ffn", "feed_forward", "shared_expert", "shared_experts")
_ROUTED = re.compile(r"(?<!shared_)experts\b|router")


def is_within(path: str, scope: str) -> bool:
    return not scope or f"{path}.".startswith(f"{scope}.")


def _kind_of(path: str, module: nn.Module) -> str | None:
    name, children = type(module).__name__, dict(module.named_children())
    if _NORM.search(name) and not any(isinstance(inner, nn.Linear) for inner in children.values()):
        return "norm"
    if name.endswith("Experts") and "shared" not in path.rpartition(".")[2]:
        return "experts"
    if _ROUTED.search(path) or any(_ROUTED.search(child) for child in children):
        return None
    is_named_so = _MLP.search(name) or path.rpartition(".")[2] in _MLP_ATTRIBUTES
    is_mixture = re.search("moe", name, re.IGNORECASE) and not _MLP.search(name)
    return "mlp" if (is_named_so and not is_mixture) or {"fc1", "fc2"} <= children.keys() else None


class _Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.census: Census = {kind: collections.Counter() for kind in KINDS} | {"loss": collections.Counter([""])}
        self.running: list[tuple[str, nn.Module]] = []
        self._rotation: Any = None
        self._rotations: dict[tuple[str, str, int], int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if not self.running:
            return result
        path, module = self.running[-1]
        if name in ("softmax", "logsumexp", "scaled_dot_product_attention") and result.dim() >= 3:
            path, module = self.running[-2 if isinstance(module, nn.Softmax) else -1]
            if _ATTENTION.search(type(module).__name__):
                self.census["attention"][path] = 1
        elif name in ("layer_norm", "rms_norm"):
            self.census["norm"][path] = 1
        return result

    def trace(self, frame: Any, event: str, result: Any) -> None:
        """Each tensor that an outermost rotating function returns is one RoPE. Tables have no gradient."""
        if event == "call" and self._rotation is None and _ROTATION.search(frame.f_code.co_name):
            self._rotation = frame
        elif event == "return" and frame is self._rotation:
            self._rotation, path = None, self.running[-1][0]
            count = sum(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in tree_leaves(result))
            self._rotations[path, frame.f_back.f_code.co_name, frame.f_back.f_lineno] = count
            self.census["rope"][path] = sum(n for place, n in self._rotations.items() if place[0] == path)


@contextlib.contextmanager
def take_census(model: nn.Module) -> Iterator[Census]:
    """The census is complete once the block, which runs the model, has ended."""
    observer, paths = _Observer(), {module: path for path, module in model.named_modules()}

    def enter(module: nn.Module, _inputs: Any) -> None:
        observer.running.append((paths[module], module))
        if kind := _kind_of(paths[module], module):
            observer.census[kind][paths[module]] = 1

    def leave(*_: Any) -> None:
        observer.running.pop()

    with contextlib.ExitStack() as stack:
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(observer)
        sys.setprofile(observer.trace)
        stack.callback(sys.setprofile, None)
        yield observer.census
    for kind, found in observer.census.items():
        wrappers = [path for path in found if any(other != path and is_within(other, path) for other in found)]
        for path in [path for path in found if not found[path] or (kind in ("norm", "mlp") and path in wrappers)]:
            del found[path]


def unfused(census: Census, report: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, int]]:
    """How many instances in each module `explain` does not account for. One that it also skipped is not fused."""
    left = {kind: collections.Counter(found) for kind, found in census.items()}
    for outcome in ("fused", "skipped"):
        for record in report[outcome]:
            if owners := [path for path in census.get(record["kind"], ()) if is_within(record["module"], path)]:
                counts, owner = left[record["kind"]], max(owners, key=len)
                counts[owner] = counts[owner] - 1 if outcome == "fused" else max(counts[owner], 1)
    return {kind: dict(+found) for kind, found in left.items()}
