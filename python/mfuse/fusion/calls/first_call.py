"""Checks a fused graph against the model's own ops, on the real inputs of each layer's first call.

The patterns prove formulas. This is the net under them, for a fault in a pattern or a kernel, and for values on which
the same formula behaves differently. The fused graph's forward pass is run once more, to no effect and without dropout.
After each fused op, a few rows of its result are computed again by the ops that it replaced, from the same operands.

The two may differ by a few roundings of the coarsest dtype among those ops. If they differ by more, the model's ops are
run again with each result disturbed by one rounding, to see how much these values amplify that: a softmax of large
scores does, or a norm of rows with a large mean. Only a difference well beyond that is a mismatch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from mfuse import _torch
from mfuse._runtime import exception_origin, log
from mfuse._runtime.context import this_thread
from mfuse.fusion.checkpointing import reentrant
from mfuse.fusion.explain.fusion_log import Notes
from mfuse.fusion.graph import boxes, effects, nodes, routing_ops
from mfuse.fusion.graph.editor import as_target
from mfuse.fusion.graph.excerpt import Excerpt, resolution
from mfuse.fusion.graph.nodes import op, value
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.fp8 import IN_FP8
from mfuse.fusion.replay.trials import trial

_ROWS = 4
_ROUNDINGS = 4
_DISTURBED_RUNS = 3


class Mismatch(Exception):
    pass


def _ran_as_written() -> bool:
    """Whether an op has fallen back on the model's own code, dropout included, since this was last asked."""
    assert isinstance(this_thread.scope, Notes)
    notes, this_thread.scope.taken = this_thread.scope.taken, []
    return any(isinstance(outcome, str) for _, outcome in notes)


class _Comparison(NamedTuple):
    """Of one fused result. Its nodes are those of the graph as it was before the patterns."""

    result: Node
    resolution: float  # the coarsest among the ops that were replaced
    operands: list[Node]
    sizes: list[Node]  # the graph's inputs that are symbolic sizes
    source: str

    def _gap(self, got: Tensor, known: dict[Node, Any]) -> tuple[float, float]:
        """The error and the most that is allowed, relative to the model's own result."""
        symbols = {value(node).node.expr: known[node] for node in self.sizes}
        box = boxes.some_rows(got.shape, _ROWS)
        expected = Excerpt(known, symbols, None).of(self.result, box).double()
        counts = expected.isfinite()

        def distance(other: Tensor) -> float:
            return float((other.double() - expected)[counts].norm().nan_to_num(nan=torch.inf, posinf=torch.inf))

        size = float(expected[counts].norm()) + torch.finfo(got.dtype).tiny * expected.numel() ** 0.5
        coarsest = max(torch.finfo(got.dtype).eps, self.resolution)
        error, allowed = distance(boxes.cut(got, box).cpu()), _ROUNDINGS * coarsest * size
        if error > allowed:
            noise = torch.Generator().manual_seed(0)
            disturbed = (Excerpt(known, symbols, noise).of(self.result, box) for _ in range(_DISTURBED_RUNS))
            allowed += _ROUNDINGS * max(map(distance, disturbed))
        return error / size, allowed / size

    def compare(self, got: Tensor, *given: Any) -> None:
        if _ran_as_written():
            return
        # A subclass may compute its values only when they are read, and take note of that.
        if any(isinstance(each, Tensor) and type(each) is not Tensor for each in (got, *given)):
            return
        with torch.no_grad(), _torch.modes.without_autocast(), _inconclusive_on_failure(self.source):
            error, allowed = self._gap(got, dict(zip([*self.operands, *self.sizes], given, strict=True)))
            _judge(error, allowed, self.source)


def _compare_by(gap: Callable[..., tuple[float, float, float]], source: str, *given: Any) -> None:
    """For an op that stands for one opaque call. `gap` gives the error, one rounding, and what a rounding may do."""
    with torch.no_grad(), _torch.modes.without_autocast(), _inconclusive_on_failure(source):
        error, rounding, amplified = gap(*given)
        _judge(error, _ROUNDINGS * (rounding + amplified), source)


def _judge(error: float, allowed: float, source: str) -> None:
    log.show("graph", f"the check at {source}", lambda: f"off by {error:.2g}, {allowed:.2g} is allowed")
    if error > allowed:
        raise Mismatch(f"on a first call, a fused op differed from the model's own code at {source}")


@contextlib.contextmanager
def _inconclusive_on_failure(subject: str) -> Iterator[None]:
    """What cannot be compared is no mismatch. If the fused graph itself fails, it will do so again in the real call."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Mismatch) or exception_origin.is_from_a_signal(error):
            raise
        cause = exception_origin.headline(error)
        log.show("graph", f"the check at {subject}", lambda: f"it could not be made: {cause}")


def _may_run_twice(node: Node) -> bool:
    if node.op == "placeholder":
        return True
    leaves = _torch.pytree.leaves([value(each) for each in (node, *node.all_input_nodes)])
    if any(isinstance(leaf, Tensor) and not isinstance(leaf, _torch.fake.FakeTensor) for leaf in leaves):
        return False  # a DTensor, whose ops may wait for other ranks
    is_known = nodes.CASTS in node.meta or bool(op(node).name) or nodes.is_native(node)
    return is_known and nodes.FROZEN not in node.meta and value(node) is not None


def _repeatable_start(graph: fx.Graph) -> list[Node]:
    """The nodes before the first that may have a side effect, without an autocast context that they would not leave."""
    found: list[Node] = []
    depth = length = 0
    for node in graph.nodes:
        step = (node.target is _torch.modes.enter_autocast) - (node.target is _torch.modes.exit_autocast)
        if not step and not _may_run_twice(node):
            break
        found.append(node)
        depth += step
        length = length if depth else len(found)
    return found[:length]


def _drops(node: Node) -> bool:
    call = op(node)
    if call.name == "scaled_dot_product_attention":
        return bool(call.dropout_p)
    return call.name == "dropout" and effects.input_of_idle_dropout(node) is None


def _comparison(context: Context, fused: Node, known: dict[Node, Node]) -> _Comparison | None:
    """`known` gives the node of the fused graph that has the value of an original one."""
    result = context.original_of(fused)
    if result is None or result in known or not nodes.is_float(result) or not nodes.rank(result):
        return None
    replaced = nodes.reachable([result], lambda node: (each for each in node.all_input_nodes if each not in known))
    tensors = list(filter(nodes.is_tensor, replaced))
    if not all(routing_ops.read(node).name for node in tensors):
        return None
    if all(op(node).name == "linear" or nodes.is_rearrangement(node) for node in tensors):
        return None  # GEMMs that were only joined
    makers = nodes.reachable([fused], lambda node: (n for n in node.all_input_nodes if not context.original_of(n)))
    if any(IN_FP8 in node.meta for node in makers):
        return None  # it is meant to differ
    if sum(map(_drops, replaced)) > sum(nodes.WITHOUT_DROPOUT in node.meta for node in makers):
        return None
    operands = list(dict.fromkeys(each for node in replaced for each in node.all_input_nodes if each in known))
    sizes = [node for node in known if node.op == "placeholder" and isinstance(value(node), torch.SymInt)]
    return _Comparison(result, max(map(resolution, tensors)), operands, sizes, context.source_of(result))


def _comparing_graph(context: Context) -> fx.Graph | None:
    graph, copies, known, last = fx.Graph(), dict[Node, Node](), dict[Node, Node](), None
    for node in context.graph.find_nodes(op="placeholder"):
        copies[node] = graph.placeholder(node.name)
    for node in _repeatable_start(context.graph):
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = node.meta.get(nodes.WITHOUT_DROPOUT, node.target)
            copies[node].meta.clear()
        if nodes.GAP in node.meta:
            compare = functools.partial(_compare_by, *node.meta[nodes.GAP])
            last = graph.call_function(as_target(compare), (copies[node], *copies[node].args))
        elif node in context.matched and (found := _comparison(context, node, known)):
            given = (copies[known[each]] for each in (*found.operands, *found.sizes))
            last = graph.call_function(as_target(found.compare), (copies[node], *given))
        # What is only returned, as attention's probabilities are, may be computed on demand.
        is_used = node.op == "placeholder" or any(user.op != "output" for user in node.users)
        if is_used and (original := context.original_of(node)):
            known.setdefault(original, node)
    if last is None:
        return None
    for node in reversed(graph.nodes):
        if node is last or node.target is _torch.modes.exit_autocast:
            break
        graph.erase_node(node)
    graph.output(None)
    return graph


def checker(
    context: Context, device: torch.device, *, uses_cpu: bool
) -> Callable[[Sequence[Any]], Mismatch | None] | None:
    """A function of the graph's inputs that has no side effects. None if there is nothing to check."""
    graph = _comparing_graph(context)
    if graph is None:
        return None
    run = fx.GraphModule(torch.nn.Module(), graph).forward

    def check(inputs: Sequence[Any]) -> Mismatch | None:
        stand_ins = [
            each.detach().requires_grad_(each.requires_grad)
            if isinstance(each, Tensor) and (each.requires_grad or isinstance(each, torch.nn.Parameter))
            else each
            for each in inputs
        ]
        try:
            with (
                reentrant.answer_held(),
                _torch.modes.without_dispatch_modes(),
                trial(device, uses_cpu=uses_cpu),
                # With gradients on, the ops take the way that they will take. No backward pass follows.
                torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing),
                _inconclusive_on_failure("a graph's first call"),
            ):
                run(*stand_ins)
        except Mismatch as mismatch:
            return Mismatch(str(mismatch))  # without the traceback, which holds the trial's tensors
        return None

    return check
