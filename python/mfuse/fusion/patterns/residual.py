"""`residual + dropout(linear(...) + bias)`: read for the norm that follows it, or fused on its own."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.patterns import linear
from mfuse.fusion.patterns.context import Context
from mfuse.ops import norm


class Residual(NamedTuple):
    addition: Node
    branch: Node
    stream: Node
    dropout: Node | None
    dropout_p: float
    takes_bias: bool
    added_bias: Node | None  # the bias, if it is not the linear layer's own

    @property
    def parts(self) -> list[str]:
        return ["bias"] * self.takes_bias + ["dropout"] * (self.dropout is not None) + ["add"]

    def take_bias(self) -> Node | None:
        return self.added_bias or (linear.take_bias(self.branch) if self.takes_bias else None)


def dropout_probability(node: Node) -> float | None:
    """The probability in force, if `node` is a dropout."""
    call = op(node)
    if call.name != "dropout" or not isinstance(call.p, int | float) or not isinstance(call.training, bool):
        return None
    return float(call.p) if call.training else 0.0


def added_bias(node: Node) -> tuple[Node, Node] | None:
    """The parts of `linear(x) + bias`. Under autocast that sum is wider than the GEMM, so it is no linear layer."""
    call = op(node)
    for gemm, bias in ((call.x, call.other), (call.other, call.x)) if call.name == "add" and call.alpha == 1 else ():
        is_bias = nodes.is_vector(bias, node) and nodes.rank(bias) == 1 and isinstance(value(bias), nn.Parameter)
        is_bare = linear.is_linear(gemm) and linear.bias_of(gemm) is None and len(gemm.users) == 1
        if is_bias and is_bare and nodes.same_shape(shape(gemm), shape(node)):
            return gemm, bias
    return None


def read_residual(addition: Node) -> Residual | None:
    call = op(addition)
    if call.name != "add" or call.alpha != 1 or call.x is call.other:
        return None
    if not all(
        nodes.is_float(term) and nodes.same_shape(shape(term), shape(addition)) for term in (call.x, call.other)
    ):
        return None

    def reading(branch: Node, stream: Node) -> Residual:
        p = dropout_probability(branch) if len(branch.users) == 1 else None
        dropout = None if p is None else branch
        branch = nodes.before_widening(branch if p is None else op(branch).x)
        is_private = len(branch.users) == 1
        branch, bias = (added_bias(branch) if is_private else None) or (branch, None)
        takes_bias = bias is not None or (is_private and linear.bias_of(branch) is not None)
        return Residual(addition, branch, stream, dropout, p or 0.0, takes_bias, bias)

    readings = reading(call.other, call.x), reading(call.x, call.other)
    return max(readings, key=lambda r: (r.dropout is not None, r.takes_bias, -nodes.dtype(r.branch).itemsize))


def fuse_dropout_adds(context: Context) -> None:
    for addition in context.each("add"):
        found = read_residual(addition) if nodes.is_float(addition) and nodes.rank(addition) >= 2 else None
        if found is None:
            continue
        # A plain sum of one dtype is already a single pass.
        branch = op(found.branch)
        is_gemm = branch.name == "linear" or (branch.name == "getitem" and nodes.CASTS in branch.x.meta)
        widens = is_gemm and nodes.dtype(found.branch) != nodes.dtype(found.stream)
        if found.dropout or found.takes_bias or widens:
            _replace(context, found)
    for dropout in context.each("dropout"):
        if dropout_probability(dropout) and linear.is_linear(op(dropout).x):
            context.cut("dropout-add", dropout, dropout)


def _replace(context: Context, found: Residual) -> None:
    addition, dtype = found.addition, nodes.dtype(found.addition)
    spec = norm.Spec(norm.Formula(), found.dropout_p, dtype, dtype, True)
    site = context.site("dropout-add", " + ".join(found.parts), addition)

    def fused_dropout_add(x: Tensor, bias: Tensor | None, stream: Tensor, spec: norm.Spec = spec) -> Tensor:
        _, total, choice = norm.add_norm(x, bias, stream, None, None, spec)
        site.ran(choice)
        return total

    arguments = found.branch, found.take_bias(), found.stream
    fused = context.call(addition, fused_dropout_add, arguments, value(addition), module=site.module)
    fused.meta[nodes.ROW_WISE] = nodes.RowWise((0, 2))
    if found.dropout_p:
        fused.meta[nodes.WITHOUT_DROPOUT] = lambda *given: fused_dropout_add(*given, spec=spec._replace(dropout_p=0.0))  # type: ignore[misc]
    context.replace_fused(addition, fused)
