"""Computes a few rows of a node of a captured graph, from no more of its inputs than they depend on.

A graph's sizes are fixed, so it cannot be run on a smaller batch. Instead each op is asked for a box of its result, and
asks its operands for theirs. The work is done on the CPU, where it needs no GPU memory and no kernel to be loaded.
Only a GEMM with weights goes to where they are. Each result is rounded to the dtype that it has in the graph.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from mfuse.fusion.graph import boxes, evaluate, nodes, routing_ops, spellings
from mfuse.fusion.graph.boxes import Box
from mfuse.fusion.graph.low_rank import low_rank_sum
from mfuse.fusion.graph.spellings import Op

_MAX_ELEMENTS = 1 << 22  # of any one value: a head's keys, up to 32k of them
_KEPT = frozenset(("to", "contiguous", "clone", "detach", "exposed", "dropout", "expand"))  # dropout is neutralised
_POINTWISE = evaluate.ELEMENTWISE.keys() | {
    *("log", "sin", "cos", "floor", "floordiv", "mod", "maximum", "minimum", "clamp", "clamp_min", "complex"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "logical_not", "logical_and", "logical_or"),
    *("masked_fill", "where", "real", "imag", "softplus"),
}
_ALONG_AN_AXIS = spellings.SPLITS | {
    *("softmax", "log_softmax", "logsumexp", "mean", "sum", "max", "amax", "any", "all", "var", "std", "norm"),
    *("normalize", "cat", "stack", "narrow", "select", "index_select", "roll", "flip"),
}
_BLANKS = frozenset(("full", "zeros", "ones", "zeros_like", "new_zeros", "empty_like", "new_empty"))
_VIEWS = spellings.PERMUTATIONS | spellings.SPLITS | {"getitem", "narrow", "select", "expand", "unsqueeze"}
_EXACT = (
    spellings.REARRANGEMENTS | _BLANKS | {"masked_fill", "where", "cat", "stack", "assign", "tril", "triu", "histc"}
)
_MATMULS = spellings.MATMULS | {"scaled_dot_product_attention", "grouped_mm"}
_MAX_ROUTED_ROWS = 256  # that are followed one at a time through a gather or a scatter
_OP = "mfuse_op"
_FINEST = 2.0**-16  # fp32 kernels sum thousands of terms, and approximate exp and tanh
_REDUCED_PRECISIONS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


class TooLarge(Exception):
    pass


def _op(node: Node) -> Op:
    """These nodes are never edited, and are read again for each layer."""
    if _OP not in node.meta:
        node.meta[_OP] = routing_ops.read(node)
    return node.meta[_OP]  # type: ignore[no-any-return]


def resolution(node: Node) -> float:
    """The relative error that one op may leave in its result."""
    if not nodes.is_float(node):
        return 0.0
    own = max(torch.finfo(nodes.dtype(node)).eps, _FINEST)
    if _op(node).name not in _MATMULS:
        return own
    libraries: list[Any] = [torch.backends.mkldnn, *[torch.backends.cuda] * nodes.value(node).is_cuda]
    return max(own, *(_REDUCED_PRECISIONS.get(library.matmul.fp32_precision, 0) for library in libraries))


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).float() if dtype.is_floating_point and dtype.itemsize < 4 else tensor.to(dtype)


def _as_operand(matmul: Node, source: Node, block: Tensor) -> Tensor:
    """Autocast narrows it."""
    return block if nodes.dtype(source) == nodes.dtype(matmul) else _rounded(block, nodes.dtype(matmul))


def _call(node: Node, get: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), get)
    kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    target: Any = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)


def _flat(axes: Any) -> list[Any]:
    return [axis for item in axes for axis in _flat(item)] if isinstance(axes, list | tuple) else [axes]


def _untouched_axes(node: Node, call: Op) -> int:
    """How many leading axes the op only passes through."""
    if call.name in ("layer_norm", "rms_norm"):
        return nodes.rank(node) - len(call.shape)
    if call.name in ("view_as_complex", "view_as_real"):
        return min(nodes.rank(node), nodes.rank(call.x))
    if call.name in _ALONG_AN_AXIS:
        given = call.keywords.get("dims", call.rest) if call.name == "flip" else getattr(call, "dim", None)
        axes, rank = _flat(call.dims if call.name == "roll" else given), nodes.rank(getattr(call, "x", node))
        return min(axis % rank for axis in axes) if axes and all(type(axis) is int for axis in axes) else 0
    if call.name not in ("getitem", "assign"):
        return 0
    items = list(call.index) if isinstance(call.index, tuple) else [call.index]
    lists = [item for item in items if nodes.is_tensor(item) or isinstance(item, list)]
    if len(lists) > 1 or any(nodes.is_tensor(item) and nodes.dtype(item) == torch.bool for item in lists):
        return 0
    if call.name == "assign" and nodes.is_tensor(call.value) and nodes.rank(call.value) != nodes.rank(node):
        return 0
    if Ellipsis in items:
        spanned = nodes.rank(call.x) - sum(item is not None for item in items) + 1
        items[items.index(Ellipsis) : items.index(Ellipsis) + 1] = [slice(None)] * spanned
    return next((axis for axis, item in enumerate(items) if item != slice(None)), len(items))


class Excerpt:
    def __init__(self, known: Mapping[Node, Any], symbols: Mapping[Any, int], noise: torch.Generator | None) -> None:
        """`known` has real values, on any device. With `noise`, each op errs at random by its `resolution`."""
        self._known, self._symbols, self._noise = known, symbols, noise
        self._done: dict[tuple[Node, Box], Tensor] = {}

    def shape(self, node: Node) -> list[int]:
        return list(map(self._number, nodes.value(node).shape))

    def _number(self, size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.expr.xreplace(self._symbols))

    def of(self, node: Node, box: Box) -> Tensor:
        """On the CPU. A 16-bit result comes in fp32."""
        if (node, box) not in self._done:
            if math.prod(boxes.lengths(box)) > _MAX_ELEMENTS:
                raise TooLarge
            if (view := self._view(node)) is not None:
                result = boxes.cut(view, box).cpu()
            else:
                result = self._disturbed(node, box, self._compute(node, _op(node), box))
            self._done[node, box] = _rounded(result, nodes.dtype(node)).expand(boxes.lengths(box))
        return self._done[node, box]

    def _view(self, node: Node) -> Any:
        """Its whole value, if that costs nothing."""
        if node in self._known:
            return self._known[node]
        call = _op(node)
        if call.name not in _VIEWS or any(nodes.is_tensor(each) for each in node.all_input_nodes if each is not call.x):
            return None
        source = self._view(call.x)
        return None if source is None else _call(node, lambda each: source if each is call.x else self._whole(each))

    def _whole(self, node: Node) -> Any:
        if nodes.is_tensor(node):
            return self.of(node, boxes.whole(self.shape(node)))
        if isinstance(nodes.value(node), torch.SymInt):
            return self._number(nodes.value(node))
        return self._known[node] if node in self._known else _call(node, self._whole)

    def _broadcast(self, node: Node, box: Box) -> Any:
        return (
            self.of(node, boxes.before_broadcast(box, self.shape(node))) if nodes.is_tensor(node) else self._whole(node)
        )

    def _disturbed(self, node: Node, box: Box, result: Tensor) -> Tensor:
        name = _op(node).name
        if self._noise is None or name in _EXACT or not nodes.is_float(node):
            return result
        errors = torch.randn(result.shape, generator=self._noise, device="cpu") * resolution(node)
        if name in ("sigmoid", "gelu", "silu"):  # a gate that is computed through tanh is as coarse near 0 as near 1
            return result + errors * (1 if name == "sigmoid" else self.of(_op(node).x, box))
        return torch.where(result == 1, result, result * (1 + errors))  # the ones of a mask are exact

    def _compute(self, node: Node, call: Op, box: Box) -> Any:
        if call.name in _KEPT:
            return self._broadcast(call.x, box)
        if call.name in _POINTWISE:
            return _call(node, lambda each: self._broadcast(each, box))
        if call.name in _BLANKS:
            fill = (
                self._whole(call.value) if isinstance(getattr(call, "value", None), Node) else evaluate.constant(node)
            )
            return evaluate.probe(0 if fill is None else fill)
        if call.name in spellings.RESHAPES:
            source = boxes.before_reshape(box, self.shape(node), self.shape(call.x))
            block = self.of(call.x, source.box).contiguous()
            return block.as_strided(boxes.lengths(box), source.strides, block.storage_offset() + source.offset)
        if order := nodes.permutation(node):
            return self.of(call.x, tuple(box[order.index(axis)] for axis in range(len(box)))).permute(order)
        if call.name in ("tril", "triu") and isinstance(call.diagonal, int):
            return getattr(self.of(call.x, box), call.name)(call.diagonal + box[-2].start - box[-1].start)
        if call.name == "repeat_interleave" and isinstance(call.repeats, int) and isinstance(call.dim, int):
            return self._repeated(call.x, box, call.dim % len(box), call.repeats)
        if call.name == "linear":
            return self._linear(node, call, box)
        if call.name == "scaled_dot_product_attention":
            return self._attention(node, call, box)
        if call.name in spellings.MATMULS:
            return self._matmul(node, call, box)
        if call.name == "histc":  # noise in the ids would move rows to other experts
            ids = Excerpt(self._known, self._symbols, None)._whole(call.x)
            return boxes.cut(ids.double().histc(call.bins, call.min, call.max), box)
        if call.name == "grouped_mm":
            return torch.cat([self._grouped_row(node, call, row, box[1]) for row in box[0]])
        if len(box) == 2 and len(box[0]) <= _MAX_ROUTED_ROWS and (rows := self._routed(node, call, box)):
            return torch.cat(rows)
        return self._by_leading_axes(node, call, box)

    def _routed(self, node: Node, call: Op, box: Box) -> list[Tensor] | None:
        """The rows of a gather or a scatter, whose source may be far too large to be computed whole."""

        def row(source: Node, at: int) -> Tensor:
            return self.of(source, (range(at, at + 1), box[1]))

        def sent_to(at: int) -> list[int]:
            return (self._whole(call.index) % self.shape(node)[0] == at).nonzero()[:, 0].tolist()  # type: ignore[no-any-return]

        if (gathered := routing_ops.gathered_rows(node)) and nodes.rank(call.x) == 2:
            return [row(call.x, at % self.shape(call.x)[0]) for at in self.of(gathered[1], box[:1]).tolist()]
        if scattered := routing_ops.scattered_rows(node):
            return [row(scattered[2], sent[-1]) if (sent := sent_to(at)) else row(call.x, at) for at in box[0]]
        if call.name == "index_add" and (call.dim, call.alpha) == (0, 1):
            return [sum((row(call.source, each) for each in sent_to(at)), row(call.x, at)) for at in box[0]]
        return None

    def _matrix(self, stack: Node, expert: int) -> Any:
        """One expert's, where the weights are."""
        if (whole := self._view(stack)) is not None or (terms := low_rank_sum(stack)) is None:
            return whole[expert]
        base, left, right = (self._view(each)[expert].to(nodes.dtype(stack)) for each in terms[:3])
        return base.addmm(left, right, alpha=terms.scale)

    def _grouped_row(self, node: Node, call: Op, row: int, columns: range) -> Tensor:
        stack, is_transposed = routing_ops.stack_of(call.weight, dtype := nodes.dtype(node))
        expert = int((self._whole(call.offs) <= row).sum())
        if expert == self.shape(stack)[0]:  # no GEMM writes this row, so it has no value to be held to
            return torch.full((1, len(columns)), math.nan, device="cpu")
        matrix = self._matrix(stack, expert)
        weight = boxes.cut(matrix.t() if is_transposed else matrix, (columns,))
        x = self.of(call.x, (range(row, row + 1), range(weight.shape[1])))
        return F.linear(x.to(dtype).to(weight.device), weight.to(dtype)).cpu()

    def _by_leading_axes(self, node: Node, call: Op, box: Box) -> Tensor:
        is_item = call.name == "getitem" and not nodes.is_tensor(call.x)
        maker = call.x if is_item else node
        making = _op(maker)
        leading = _untouched_axes(maker, making)
        aligned = getattr(making, "parts", None) or [getattr(making, name, None) for name in ("x", "value")]

        def get(each: Node) -> Any:
            if each not in aligned or not nodes.is_tensor(each):
                return self._whole(each)
            return self.of(each, boxes.with_whole_tail(box, self.shape(each), leading))

        result = _call(maker, get)[call.index] if is_item else _call(maker, get)
        return boxes.cut(result, (*boxes.whole(boxes.lengths(box[:leading])), *box[leading:]))

    def _repeated(self, node: Node, box: Box, axis: int, repeats: int) -> Tensor:
        own = range(box[axis][0] // repeats, box[axis][-1] // repeats + 1)
        block = self.of(node, (*box[:axis], own, *box[axis + 1 :]))
        if len(own) == 1:  # it broadcasts
            return block
        return block.repeat_interleave(repeats, axis).narrow(axis, box[axis][0] % repeats, len(box[axis]))

    def _linear(self, node: Node, call: Op, box: Box) -> Tensor:
        weight, dtype = self._view(call.weight), nodes.dtype(node)
        weight = self._whole(call.weight) if weight is None else weight
        x = self.of(call.x, boxes.with_whole_tail(box, self.shape(call.x), len(box) - 1))
        bias = None if call.bias is None else self._broadcast(call.bias, box).to(dtype).to(weight.device)
        return F.linear(x.to(dtype).to(weight.device), boxes.cut(weight, box[-1:]).to(dtype), bias).cpu()

    def _matmul(self, node: Node, call: Op, box: Box) -> Tensor:
        if call.name == "einsum":
            equation, operands = call.x, _flat(call.rest)
        else:
            equation, operands = "...ij,...jk->...ik", [call.x, call.other]
        parts = boxes.before_matmul(equation, box, list(map(self.shape, operands)))
        blocks = [_as_operand(node, each, self.of(each, part)) for each, part in zip(operands, parts, strict=True)]
        result = torch.einsum(equation, *blocks) if call.name == "einsum" else blocks[0] @ blocks[1]
        if call.name in ("einsum", "matmul"):
            return result
        bias = _as_operand(node, call.bias, self._broadcast(call.bias, box)) * call.beta if call.beta else 0
        return result * call.alpha + bias  # type: ignore[no-any-return]

    def _attention(self, node: Node, call: Op, box: Box) -> Tensor:
        (count, width), rows, heads = self.shape(call.key)[-2:], box[-2], self.shape(node)[-3]
        keys = range(min(count, rows.stop) if call.is_causal else count)

        def grouped(source: Node, columns: range) -> Tensor:
            block = self._repeated(source, (*box[:-2], keys, columns), len(box) - 3, heads // self.shape(source)[-3])
            return _as_operand(node, source, block)

        q = _as_operand(node, call.query, self._broadcast(call.query, (*box[:-1], range(width))))
        scores = q @ grouped(call.key, range(width)).mT * (width**-0.5 if call.scale is None else call.scale)
        if call.is_causal:
            scores = scores + torch.full_like(scores, -math.inf).triu(rows.start + 1)
        if call.attn_mask is not None:
            mask = self._broadcast(call.attn_mask, (*box[:-1], keys))
            scores = scores + (
                mask.float().log() if mask.dtype == torch.bool else _as_operand(node, call.attn_mask, mask)
            )
        # SDPA's kernels differ on a row whose keys are all hidden, so it has no value to be held to.
        scores = scores.masked_fill(scores.amax(-1, keepdim=True) < -1e3, math.nan)
        return scores.softmax(-1) @ grouped(call.value, box[-1])  # type: ignore[no-any-return]
