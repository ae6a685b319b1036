"""Masks are data. This finds out, on their real values, whether flash attention computes the same thing."""

import enum
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, value
from mfuse.fusion.patterns.scores import FACTORS, Step
from mfuse.ops import _backend

# A score lowered this far has no weight. -10000, a common choice, is -9984 in bf16.
HIDDEN = -9000.0
_AUDIT_EVERY = 64
_MOST_VERDICTS = 1024
_COSTLY = frozenset("linear matmul einsum addmm baddbmm dropout softmax scaled_dot_product_attention".split())


class Verdict(enum.Enum):
    NOTHING_HIDDEN = enum.auto()
    CAUSAL = enum.auto()
    BOOLEAN = enum.auto()
    BIAS = enum.auto()
    EMPTY_ROW = "a row of its mask hides every key, and flash attention would change that row's result"
    MILD_FILL = f"it fills masked scores with a value above {HIDDEN:.0f}, so they keep some weight"
    UNREADABLE = "its mask cannot be inspected while a CUDA graph is being captured"


class Mask(NamedTuple):
    """`(hidden ? fill : scores) + bias`: the form that the softmax kernel takes."""

    hidden: Tensor | None
    fill: float
    bias: Tensor | None

    def on_zeros(self) -> Tensor:
        """What it makes of scores of 0."""
        if self.hidden is None:
            assert self.bias is not None
            return self.bias
        filled = torch.where(self.hidden, self.fill, 0.0)
        return filled if self.bias is None else filled + self.bias


def total_scale(steps: Sequence[Step]) -> float:
    return float(math.prod(step.amount for step in steps if step.kind == "scale"))


def combine(steps: Sequence[Step], operands: Sequence[Tensor]) -> Mask:
    """`operands` are the tensors of the steps that have one."""
    mask, remaining = Mask(None, 0.0, None), iter(operands)
    for step in steps:
        hidden, fill, bias = mask
        if step.kind == "scale":
            mask = Mask(hidden, fill * step.amount, None if bias is None else bias * step.amount)
        elif step.kind in FACTORS:
            factor = next(remaining)
            mask = Mask(hidden, 0.0, mask.on_zeros() * factor if step.kind == "times" else mask.on_zeros() / factor)
        elif step.kind == "add":
            added = next(remaining)
            added = added if added.is_floating_point() else added.float()
            added = added if step.amount == 1 else added * step.amount
            mask = Mask(hidden, fill, added if bias is None else bias + added)
        elif bias is None and (hidden is None or fill == step.amount):
            mask = Mask(next(remaining) if hidden is None else hidden | next(remaining), step.amount, None)
        else:
            more = next(remaining)
            mask = Mask(more if hidden is None else hidden | more, 0.0, torch.where(more, step.amount, mask.on_zeros().float()))
    return mask


def _facts(mask: Mask, queries: int, keys: int) -> Tensor:
    with torch.no_grad():
        result = mask.on_zeros()
        result = result.expand(*result.shape[:-2], queries, keys)
        hidden = result <= HIDDEN
        future = torch.ones(queries, keys, dtype=torch.bool, device=result.device).triu(1)
        mild = hidden.new_zeros(()) if mask.hidden is None else (mask.hidden & ~hidden).any()
        binary = (hidden | (result == 0)).all()
        return torch.stack((mild, hidden.all(-1).any(), binary, hidden.any(), (hidden == future).all()))


def _verdict(facts: list[bool], learned: bool) -> Verdict:
    mild, empty_row, binary, hides, causal = facts
    if mild or empty_row:
        return Verdict.MILD_FILL if mild else Verdict.EMPTY_ROW
    if learned or not binary:
        return Verdict.BIAS
    return Verdict.NOTHING_HIDDEN if not hides else Verdict.CAUSAL if causal else Verdict.BOOLEAN


@dataclass
class _Known:
    verdict: Verdict
    sources: list["weakref.ref[Tensor]"]
    uses: int = 0
    audit: Callable[[], list[bool] | None] | None = None


def _read_later(facts: Tensor) -> Callable[[], list[bool] | None]:
    copy = facts.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(facts.device).record_event() if facts.is_cuda else None
    return lambda: copy.tolist() if done is None or done.query() else None


class MaskRecipe:
    """The part of a graph that builds a mask, cut out so that it runs only when its result is needed.

    Reading a verdict waits for the GPU, so it is remembered for as long as the tensors that the mask is built from
    keep their identity and version.
    """

    def __init__(self, operands: Sequence[Node]) -> None:
        def is_inside(node: Node) -> bool:
            is_cheap = op(node).name not in _COSTLY and bool(op(node).name)
            return is_cheap and not (nodes.is_tensor(node) and value(node).requires_grad)

        members = nodes.reachable(operands, lambda node: node.all_input_nodes if is_inside(node) else ())
        self.sources = [node for node in members if not is_inside(node)]
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"source_{index}") for index, node in enumerate(self.sources)}
        for node in filter(is_inside, members):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[operand] for operand in operands])
        self.operands: Callable[..., list[Tensor]] = fx.GraphModule(torch.nn.Module(), graph).forward
        self._learned = any(nodes.is_tensor(operand) and value(operand).requires_grad for operand in operands)
        self._from_buffers = all(not nodes.is_tensor(n) or "_buffers_" in str(n.target) for n in self.sources)
        self._known: dict[tuple[Any, ...], _Known] = {}

    def verdict(self, sources: Sequence[Any], query: Tensor, keys: int, build: Callable[[], Mask]) -> Verdict:
        queries = query.shape[-2]
        tensors = [source for source in sources if isinstance(source, Tensor)]
        plain = all(isinstance(source, Tensor | int | float) for source in sources)
        capturing = query.is_cuda and torch.cuda.is_current_stream_capturing()
        key = None
        # On the CPU a fresh look costs no wait.
        if plain and _backend.device_choice(query.device).backend == "cuda" and not any(t.is_inference() for t in tensors):
            key = queries, keys, *((id(s), s._version, s.data_ptr()) if isinstance(s, Tensor) else s for s in sources)
        known = self._known.get(key) if key else None
        if known is not None and any(alive() is None for alive in known.sources):
            known = None  # a new tensor has taken a dead one's place
        if capturing:  # the replay may be given other inputs
            return known.verdict if known and self._from_buffers else Verdict.UNREADABLE
        if known is None:
            known = _Known(_verdict(_facts(build(), queries, keys).tolist(), self._learned), [*map(weakref.ref, tensors)])
            if len(self._known) >= _MOST_VERDICTS:
                self._known = {k: v for k, v in self._known.items() if all(alive() is not None for alive in v.sources)}
                self._known = self._known if len(self._known) < _MOST_VERDICTS // 2 else {}
            if key:
                self._known[key] = known
        elif tensors:
            self._audit(known, lambda: _facts(build(), queries, keys))
        return known.verdict

    def _audit(self, known: _Known, facts: Callable[[], Tensor]) -> None:
        """A write through `.data` leaves no trace, so now and then the mask is read again, without waiting for it."""
        known.uses += 1
        if known.audit is None and known.uses % _AUDIT_EVERY == 0:
            known.audit = _read_later(facts())
        if known.audit is not None and (read := known.audit()) is not None:
            known.audit = None
            if _verdict(read, self._learned) is not known.verdict:
                self._known.clear()
                raise RuntimeError(
                    "an attention mask was changed through .data, which mfuse cannot see at once: up to"
                    f" {_AUDIT_EVERY} steps may have used the old mask. Change it with copy_() or replace the tensor."
                )
