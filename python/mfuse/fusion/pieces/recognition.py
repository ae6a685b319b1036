"""Takes the place of `tolist`, `split`, `zip`, SDPA and `cat` in a trace, where flow.py has found that chain."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available
from torch.fx import Node

from mfuse import _torch
from mfuse._torch.piece_calls import AnyCall
from mfuse._torch.tracing import UNKNOWN, TracedCall, Untraceable
from mfuse.fusion.calls.piecewise_attention import PiecewiseAttention
from mfuse.fusion.capture import direct_ops
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.delta_rule.source import definition_of_code
from mfuse.fusion.graph import nodes
from mfuse.fusion.pieces import flow, proof
from mfuse.fusion.pieces.flow import Step

_FUNCTIONS = {
    Step.SPLIT: (torch.split, torch.split_with_sizes),
    Step.ZIP: (zip,),
    Step.CAT: (torch.cat, torch.concat, torch.concatenate),
}
_SDPA = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
_OPERANDS = ("query", "key", "value")
_UNREAD = "its pieces are not those of tensors that it splits by one list of lengths"


def _is_plain(example: Any) -> bool:
    return type(example) is _torch.fake.FakeTensor and not example.is_nested


def _piece(axis: int, length: Any, whole: Tensor) -> Tensor:
    sizes = list(whole.shape)
    sizes[axis] = length
    return whole.new_empty(sizes)


def _attended(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, _lengths: Tensor) -> Tensor:
    """For fake tensors: it has the result's shape and strides, and depends on the operands."""
    rows = (q[..., :1] + (k.sum() + v.sum())).to(dtype).expand(*q.shape[:-1], v.shape[-1])
    return rows.transpose(-2, -3).contiguous().transpose(-2, -3)


def _common_dtype(operands: Sequence[Tensor]) -> torch.dtype | None:
    device, dtypes = operands[0].device.type, {each.dtype for each in operands}
    if is_autocast_available(device) and torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    return dtypes.pop() if len(dtypes) == 1 else None


class Pieces:
    """Of one trace of a whole block. While it `is_open`, the graph does not compute what the code does."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, flow.End], Step] = {}
        self._lengths: Any = None  # its variable, and those below are variables too
        self._version = 0
        self._splits: list[list[Any]] = []
        self._unknown: Any = None  # the second piece's length
        self._before: set[Node] | None = None  # the graph's nodes, once the loop has started
        self._exits = contextlib.ExitStack()

    @property
    def is_open(self) -> bool:
        return self._lengths is not None

    def close(self) -> None:
        self._exits.close()
        self._steps, self._lengths, self._splits, self._unknown, self._before = {}, None, [], None, None

    def take(self, function: Any, traced: TracedCall) -> bool:
        """Whether the call has been given a result."""
        if traced.method_name == "tolist":
            return self._tolist(AnyCall(traced))
        if not self.is_open:
            return False
        call = AnyCall(traced)
        if function is F.scaled_dot_product_attention and self._before is not None:
            self._attend(call)
        elif (step := self._steps.get((traced.file, call.end))) is not None:
            is_a_method = step is Step.SPLIT and traced.method_name in step.value and call.has_a_tensor_as_receiver
            if not is_a_method and not any(function is each for each in _FUNCTIONS[step]):
                raise Untraceable(_UNREAD)
            {Step.SPLIT: self._split, Step.ZIP: self._zip, Step.CAT: self._cat}[step](call)
        return traced.is_done

    def _tolist(self, call: AnyCall) -> bool:
        if not call.has_a_tensor_as_receiver or len(call.args) != 1 or self._before is not None:
            return False
        lengths, (code, space) = call.example(call.args[0]), call.function_around
        if not _is_plain(lengths) or lengths.dim() != 1 or lengths.dtype not in (torch.int32, torch.int64):
            return False
        try:
            steps = flow.steps_after(definition_of_code(code, space), call.end)
        except Unproved:
            return False
        if not steps:
            return False
        if not self.is_open:
            self._lengths, self._version = call.args[0], _torch.tensors.version(lengths)
        elif call.node(call.args[0]) is not call.node(self._lengths):
            raise Untraceable(_UNREAD)
        self._steps |= {(code.co_filename, end): step for end, step in steps.items()}
        call.give(call.args[0])  # only a split will see it
        return True

    def _split(self, call: AnyCall) -> None:
        whole, sizes, *rest = [*call.args, *(each for name, each in call.kwargs.items() if name != "dim"), None, None]
        axis = (
            call.constant(call.kwargs["dim"])
            if "dim" in call.kwargs
            else 0
            if rest[0] is None
            else call.constant(rest[0])
        )
        if not (call.is_tensor(whole) and _is_plain(call.example(whole)) and call.is_tensor(sizes)):
            raise Untraceable(_UNREAD)
        rank = call.example(whole).dim()
        if call.node(sizes) is not call.node(self._lengths) or type(axis) is not int or not -rank <= axis < rank:
            raise Untraceable(_UNREAD)
        self._unknown = call.unknown_size(at_least=2) if self._unknown is None else self._unknown
        pieces = [call.opaque(functools.partial(_piece, axis, length), [whole]) for length in (1, self._unknown)]
        self._splits.append([*pieces, whole])
        call.give_tuple(self._splits[-1])

    def _zip(self, call: AnyCall) -> None:
        known = [call.node(each[0]) for each in self._splits]
        given = [call.items(each) for each in call.args]
        if not all(each and call.is_tensor(each[0]) and call.node(each[0]) in known for each in given):
            raise Untraceable(_UNREAD)
        self._before = set(call.graph.nodes)
        self._exits.enter_context(call.refusing_side_effects())

    def _attend(self, call: AnyCall) -> None:
        given = dict(zip((*_OPERANDS, *_SDPA), call.args, strict=False)) | call.kwargs
        operands = [given.pop(name, None) for name in _OPERANDS]
        options = _SDPA | {name: call.settled(each) for name, each in given.items()}
        if options.keys() != _SDPA.keys() or any(each is UNKNOWN for each in options.values()) or options["dropout_p"]:
            raise Untraceable("its attention has a mask, dropout, or a setting that is not a constant")
        examples = [call.example(each) for each in operands if call.is_tensor(each)]
        if len(examples) != 3 or not all(map(_is_plain, examples)) or (dtype := _common_dtype(examples)) is None:
            raise Untraceable("its attention's operands differ in their dtypes")
        # [batch, heads, tokens, width], but for the heads and the width
        q, k, v = ((*each.shape[:-3], each.shape[-2]) if each.dim() in (3, 4) else () for each in examples)
        is_grouped = options["enable_gqa"] or nodes.guard_same_shape(examples[0].shape[:-2], examples[1].shape[:-2])
        if not (q and nodes.guard_same_shape(q, k) and nodes.guard_same_shape(q, v) and is_grouped):
            raise Untraceable("its attention's operands differ in their shapes")
        attention = PiecewiseAttention(bool(options["is_causal"]), options["scale"], bool(options["enable_gqa"]))
        result = call.opaque(functools.partial(_attended, dtype), [*operands, self._lengths])
        node = call.node(result)
        node.target, node.meta[proof.ATTENTION] = attention.as_target(), attention
        call.give(result)

    def _cat(self, call: AnyCall) -> None:
        results, *rest = [*call.args, *call.kwargs.values()]
        results, axis = call.items(results), call.constant(rest[0]) if rest else 0
        if self._before is None or len(results) != 3 or not all(map(call.is_tensor, results)) or len(rest) > 1:
            raise Untraceable(_UNREAD)
        rank = call.example(results[1]).dim()
        is_changed = _torch.tensors.version(call.example(self._lengths)) != self._version
        if type(axis) is not int or not -rank <= axis < rank or is_changed:
            raise Untraceable(_UNREAD)
        loop = {node for node in call.graph.nodes if node not in self._before and node.op != "placeholder"}
        pieces = {call.node(general): call.node(single) for single, general, _ in self._splits}
        proof.check(list(map(call.node, results)), axis, loop, pieces, self._unknown)
        direct_ops.mark_replaced([*loop, *pieces, *pieces.values()])
        self.close()
        call.give_contiguous(results[2])
