"""Looks at each call that Dynamo is about to trace, and makes one node of the gated delta rule or its convolution."""

import math
from collections.abc import Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from mfuse import _torch
from mfuse._runtime import exception_origin
from mfuse._torch.opaque_calls import PythonCall
from mfuse._torch.tracing import TracedCall
from mfuse.fusion.capture.assumptions import is_literal
from mfuse.fusion.delta_rule import packing
from mfuse.fusion.delta_rule.interpreter import Unread
from mfuse.fusion.delta_rule.proof import Operand, prove
from mfuse.fusion.delta_rule.reads import Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.delta_rule.swap import KIND, SWAP, Arguments, Options, Results, Swap, TensorAt, as_written
from mfuse.fusion.explain.fusion_log import Scope, Site
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.patterns.delta_net import conv, library_conv
from mfuse.integrations import _fla
from mfuse.ops._layout import working_dtype
from mfuse.ops.delta import sm90
from mfuse.ops.delta.rule import gated_delta_rule

_OPERANDS = 5  # q, k, v, g and beta
_ADVICE = "If the change can be made to its operands, call mfuse.ops.gated_delta_rule"


class _Candidate(NamedTuple):
    """A call whose first tensors have the shapes of q, k, v, g and beta."""

    function: Any  # under any wrappers of Dynamo's or fla's
    tensors: list[Tensor]  # fake, in the order of the function's parameters
    shapes: list[tuple[int, ...]]
    values: list[Any]  # what the trace has for each tensor
    slots: list[Any]  # each one's position or keyword in the call


class _Verdict(NamedTuple):
    reads: Reads
    swap: Swap | None
    reason: str = ""
    source: str = ""


def _unwrapped(function: Any) -> Any:
    is_wrapper = _torch.dynamo.is_wrapper(function) or _fla.is_wrapper(function)
    return _unwrapped(function.__wrapped__) if is_wrapper else function


def _candidate(call: PythonCall) -> _Candidate | None:
    function = _unwrapped(call.function)
    if type(function) is not FunctionType or str(function.__globals__.get("__name__")).startswith(("mfuse.", "torch.")):
        return None
    code = function.__code__
    positional = code.co_varnames[call.receiver is not None : code.co_argcount]
    keyword_only = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
    declared = [at if at < len(call.args) else name for at, name in enumerate(positional)]
    slots = [each for each in (*declared, *keyword_only) if call.is_tensor(given.get(each))]
    if len(slots) < _OPERANDS:  # so a decorator is traced, up to its own call of the function
        return None
    slots += [each for each in given if each not in slots and call.is_tensor(given[each])]
    values = [given[each] for each in slots]
    tensors = list(map(call.example, values))
    if any(type(each) is not _torch.fake.FakeTensor or each.is_nested for each in tensors):
        return None
    shapes: list[Any] = [tuple(map(_torch.fake.hint, each.shape)) for each in tensors]
    q, k, v, *gates = shapes[:_OPERANDS]
    if not (len(q) == len(v) == 4 and q == k and q[:2] == v[:2] and all(q + v) and v[2] % q[2] == 0):
        return None
    if v[:3] not in gates or any(each not in (v[:3], (*v[:3], q[3])) for each in gates):
        return None
    is_alike = all(x.is_floating_point() and x.device == tensors[0].device for x in tensors[:_OPERANDS])
    return _Candidate(function, tensors, shapes, values, slots) if is_alike else None


def _arguments(call: PythonCall, candidate: _Candidate) -> Arguments:
    def described(slot: int | str, value: Any) -> Any:
        if slot in candidate.slots:
            return TensorAt(candidate.slots.index(slot))
        if not is_literal(constant := call.constant(value)):
            raise Unproved("it is given an object, or a number that changes from call to call")
        return constant

    positional = tuple(described(*each) for each in enumerate(call.args))
    return Arguments(positional, tuple((name, described(name, each)) for name, each in call.kwargs.items()))


def _initial_state(candidate: _Candidate) -> int | None:
    (batch, _, heads, v_dim), k_dim = candidate.shapes[2], candidate.shapes[0][3]
    others = range(_OPERANDS, len(candidate.shapes))
    fitting = (at for at in others if candidate.shapes[at] == (batch, heads, k_dim, v_dim))
    return next((at for at in fitting if candidate.tensors[at].is_floating_point()), None)


def _proved(call: PythonCall, candidate: _Candidate, arguments: Arguments, reads: Reads) -> Swap:
    initial = _initial_state(candidate)
    positions = [*range(_OPERANDS), *([] if initial is None else [initial])]
    operands = [Operand(candidate.shapes[at][1 + (at < _OPERANDS) :], candidate.tensors[at].dtype) for at in positions]
    function = call.function if call.receiver is None else reads.read(call.receiver, "", _constantly(call.function))

    def arrange(fakes: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        known = dict(zip(positions, fakes, strict=True))
        args, kwargs = arguments.filled([known.get(at, Unread()) for at in range(len(candidate.tensors))])
        return [call.receiver] * (call.receiver is not None) + args, kwargs

    options, results = prove(function, arrange, operands, candidate.tensors[0].device, reads)
    order = tuple(None if at is None else positions[at] for at in options.order)
    return Swap(options._replace(order=order), results)


def _constantly(value: Any) -> Any:
    return lambda _: value


def _verdict(call: PythonCall, candidate: _Candidate, arguments: Arguments) -> _Verdict:
    reads = Reads(call.root)
    try:
        return _Verdict(reads, _proved(call, candidate, arguments, reads))
    except Unproved as refusal:
        return _Verdict(reads, None, str(refusal), refusal.source)
    except Exception as error:
        if exception_origin.is_from_a_signal(error):
            raise
        return _Verdict(reads, None, f"mfuse failed to read it: {exception_origin.headline(error)}")
    finally:
        reads.seal()


def _swap_for_fla(candidate: _Candidate, arguments: Arguments) -> Swap:
    given = _fla.read_arguments(candidate.function, arguments.positional, dict(arguments.named))
    if isinstance(given, str):
        raise Unproved(given)
    *order, boundaries = (getattr(given[name], "position", None) for name in (*_fla.OPERANDS, _fla.BOUNDARIES))
    if order[:_OPERANDS] != list(range(_OPERANDS)) or any(len(each) != 3 for each in candidate.shapes[3:_OPERANDS]):
        raise Unproved("its operands are not those of our op")
    if any(
        type(each) is not TensorAt or candidate.shapes[each.position] != candidate.shapes[3][2:]
        for each in given["decay"]
    ):
        raise Unproved("its A_log or dt_bias is not one number for each head")
    gates = tuple(each.position for each in given["decay"]), given["beta_limit"]
    options = Options(tuple(order), given["scale"], bool(given["use_qk_l2norm_in_kernel"]), boundaries, *gates)
    q, k, v, *_ = candidate.tensors
    if not q.is_cpu and (obstacle := sm90.obstacle_in_form(q, k, v)):  # fla's kernels are faster than PyTorch's ops
        raise Unproved(obstacle)
    dtypes = (q.dtype, working_dtype(q.dtype))[: 1 + bool(given["output_final_state"])]
    return Swap(options, Results(True, dtypes, ((0, 1, 2, 3),) * len(dtypes)))


def _guard_sizes(candidate: _Candidate, swap: Swap) -> None:
    """The proof is for these heads and sizes, at any batch size and length. Asking about a size makes a guard."""
    q, k, v, g, beta, initial = swap.options.operands(candidate.tensors)
    (batch, length), (key_heads, k_dim), (heads, v_dim) = q.shape[:2], candidate.shapes[0][2:], candidate.shapes[2][2:]
    keys, gates = (batch, length, key_heads, k_dim), (batch, length, heads)
    wanted = [(q, keys), (k, keys), (v, (*gates, v_dim)), (g, gates), (beta, gates)]
    if initial is not None:
        wanted.append((initial, (batch, heads, k_dim, v_dim)))
    for tensor, shape in wanted:
        for size, expected in zip(tensor.shape, shape, strict=True):
            bool(size == expected)


class DeltaRules:
    """What is known of the candidates that one kind of module calls."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, list[_Verdict]] = {}
        self._left: dict[Site, str] = {}  # as written, and why
        self._swaps = 0  # and the model's own calls of the op
        self._leak: str | None = None  # the latest graph's warning for packed rows, until a call has been looked at
        self._convolved = 0  # the length of the latest convolution's input, unless it was given boundaries

    def _verdict_on(self, call: PythonCall, candidate: _Candidate, arguments: Arguments) -> _Verdict:
        device, initial = candidate.tensors[0].device, _initial_state(candidate)
        autocast = is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        forms = candidate.shapes[0][2:], candidate.shapes[2][2:], initial, *(x.dtype for x in candidate.tensors)
        settings = device, autocast and torch.get_autocast_dtype(device.type), torch.get_default_dtype()
        known = self._verdicts.setdefault((candidate.function, repr(arguments), forms, settings), [])
        if (verdict := next((each for each in known if each.reads.hold_for(call.root)), None)) is None:
            known.append(verdict := _verdict(call, candidate, arguments))
        return verdict

    def _leave(self, traced: TracedCall, site: Site, why: str) -> None:
        swaps = self._swaps
        self._left.setdefault(site, why)
        traced.guard_function()
        try:
            traced.trace()
        finally:
            if self._swaps != swaps:  # it only leads to the rule
                self._left.pop(site, None)

    def _take_flas(self, traced: TracedCall, call: PythonCall, candidate: _Candidate, site: Site) -> None:
        if _fla.BOUNDARIES not in candidate.slots:
            self._leak = packing.LEAK
        else:
            is_packed = math.prod(candidate.shapes[candidate.slots.index(_fla.BOUNDARIES)]) > 2
            is_leaking = is_packed and packing.is_over_the_row(self._convolved, candidate.shapes[0][1])
            self._leak = packing.CONVOLUTION_LEAK if is_leaking else None
        try:
            arguments = _arguments(call, candidate)
            swap = _swap_for_fla(candidate, arguments)
        except Unproved as refusal:
            self._leave(
                traced, site, f"flash-linear-attention's chunk_gated_delta_rule keeps its own kernels: {refusal}"
            )
            return
        call.guard_callee()
        node = call.make_opaque(swap.with_the_op, candidate.values)
        # On a GPU, one call of fla's would compile its Triton kernels for minutes. So there the first call's check is
        # against the node as it stands: our op, in fp32.
        if candidate.tensors[0].is_cpu:
            node.target = as_written(call.function, call.receiver, arguments)
        node.meta[SWAP] = swap
        self._swaps += 1

    def take_convolution(self, function: Any, traced: TracedCall, module_paths: Mapping[int, str]) -> bool:
        """Whether the call is a library's convolution. It has then been traced, as one node or as it is written."""
        if function is torch.conv1d and (given := traced.parts[2]) and PythonCall.is_tensor(given[0]):
            self._convolved = _torch.fake.hint(PythonCall.example(given[0]).shape[-1]) or 0
        call = PythonCall.of(traced, 2)
        if call is None or (spelling := library_conv.spelling_of(call.function)) is None:
            return False
        self._convolved = library_conv.length_without_documents(call, spelling)
        if refusal := library_conv.take(call, spelling):
            code = _unwrapped(call.function).__code__
            site = Site(
                conv.KIND, module_paths.get(call.module_id, ""), source_line([(code.co_filename, code.co_firstlineno)])
            )
            self._leave(traced, site, f"{spelling.title} keeps its own kernel: {refusal}")
        return True

    def take(self, traced: TracedCall, module_paths: Mapping[int, str]) -> bool:
        """Whether the call is a candidate's. It has then been traced, as one node or as it is written."""
        call = PythonCall.of(traced, _OPERANDS)
        self._swaps += call is not None and call.function is gated_delta_rule
        if call is None or (candidate := _candidate(call)) is None:
            return False
        code, module = candidate.function.__code__, module_paths.get(call.module_id, "")
        start = source_line([(code.co_filename, code.co_firstlineno)])
        if _fla.is_the_rule(candidate.function):
            # As an input of the graph, a copy of the boundaries on the CPU would rule out a replay.
            call.kwargs = {name: each for name, each in call.kwargs.items() if name not in _fla.TENSOR_HINTS}
            self._take_flas(traced, call, _candidate(call) or candidate, Site(KIND, module, start))
            return True
        try:
            if any(len(shape) == 4 for shape in candidate.shapes[3:_OPERANDS]):
                raise Unproved("it has a decay or a beta for each channel, and the op has one for each head")
            arguments = _arguments(call, candidate)
            reads, swap, reason, source = self._verdict_on(call, candidate, arguments)
        except Unproved as refusal:
            swap, reason, source = None, str(refusal), ""
        if swap is None:
            why = f"{code.co_name} runs as written: {reason} ({source or start}). {_ADVICE}"
            self._leave(traced, Site(KIND, module, source or start), why)
            return True
        _guard_sizes(candidate, swap)
        call.guard_root(reads.hold_for)
        node = call.make_opaque(swap.with_the_op, candidate.values)
        node.target, node.meta[SWAP] = as_written(call.function, call.receiver, arguments), swap
        self._swaps += 1
        self._leak = packing.LEAK
        return True

    def report(self, scope: Scope, keywords: Mapping[str, Any]) -> None:
        """After a call of the module. No graph reports a loop that is left as written, as it is seldom captured."""
        for site, reason in list(self._left.items()):
            scope.note(site, reason)
        leak, self._leak = self._leak, None
        if leak and (leak == packing.CONVOLUTION_LEAK or packing.is_packed(keywords)):
            scope.fusion_log.warn(leak)
