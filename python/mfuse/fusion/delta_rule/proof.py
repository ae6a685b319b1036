"""Proves that a function, given some arguments, is `ops.gated_delta_rule`, and finds that op's options."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import exception_origin
from mfuse.fusion.checkpointing.non_reentrant import hooks_put_aside
from mfuse.fusion.delta_rule.decisions import Decisions
from mfuse.fusion.delta_rule.formula import MAX_OPS, Formula, TooLong, Tracer
from mfuse.fusion.delta_rule.interpreter import Interpreter
from mfuse.fusion.delta_rule.reads import Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.delta_rule.swap import Options, Results
from mfuse.ops._layout import working_dtype
from mfuse.ops.delta.rule import gated_delta_rule

# Batch sizes and lengths. Each round is for longer chunks than the last, and is taken only if a decision needs it.
_ROUNDS = (((2, 7), (1, 1)), ((1, 64), (1, 133)), ((1, 128), (1, 261)))
_TOLERANCE = 1e-10
_MAX_STATE = 1 << 21  # elements for one sequence: 128 heads of 128 by 128
_DIFFERS = "what it computes is not the gated delta rule"


class Operand(NamedTuple):
    """One of q, k, v, g, beta and the initial state."""

    sizes: tuple[int, ...]  # after the batch and the length
    dtype: torch.dtype


Arrange = Callable[[Sequence[Tensor]], tuple[Sequence[Any], dict[str, Any]]]  # the call's arguments, from its operands


class _Trace(NamedTuple):
    shapes: list[tuple[int, ...]]
    formula: Formula
    results: Results


def _results_of(returned: Any, tracer: Tracer, shapes: list[tuple[int, ...]]) -> tuple[Formula, Results]:
    is_pair = type(returned) is tuple and len(returned) == 2
    out, final = returned if is_pair else (returned, None)
    tensors = [out] if final is None else [out, final]
    (batch, _, heads, v_dim), k_dim = shapes[2], shapes[0][3]
    wanted = shapes[2], (batch, heads, k_dim, v_dim)
    if not all(isinstance(x, Tensor) and x.shape == shape for x, shape in zip(tensors, wanted, strict=False)):
        raise Unproved("it returns something other than the output, or that and the final state")
    orders = tuple(tuple(each.dim_order()) for each in tensors)
    return tracer.formula(tensors), Results(is_pair, tuple(each.dtype for each in tensors), orders)


def _traces(
    function: FunctionType, arrange: Arrange, operands: Sequence[Operand], device: torch.device, reads: Reads
) -> list[_Trace]:
    decisions, traces, source = Decisions(), [], None
    with _torch.fake.FakeTensorMode(), torch.no_grad(), contextlib.suppress(TooLong):
        for sizes in _ROUNDS:
            for batch, length in sizes:
                shapes = [(batch, *[length] * (at < 5), *each.sizes) for at, each in enumerate(operands)]
                fakes = [torch.empty(s, dtype=x.dtype, device=device) for s, x in zip(shapes, operands, strict=True)]
                tracer = Tracer(fakes, working_dtype(operands[0].dtype))
                decisions.start_trace(length)
                returned = Interpreter(tracer, reads, decisions).run(function, *arrange(fakes))
                traces.append(_Trace(shapes, *_results_of(returned, tracer, shapes)))
            if (source := decisions.uncovered()) is None:
                return traces
            counts = [len(each.formula.steps) for each in traces]
            if counts[0] - counts[1] > MAX_OPS // 32:  # a loop over tokens, which the next round would not finish
                break
    if source is None:
        raise Unproved("it has too many ops for a few tokens")
    refusal = Unproved(
        "it may do something else for long sequences or large batches, as with a reset or chunks over 128"
    )
    refusal.source = source
    raise refusal


def _point(shapes: list[tuple[int, ...]], generator: torch.Generator) -> list[Tensor]:
    """Keys of up to unit length keep the recurrence stable, short ones show an epsilon, and the state lasts."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float64)

    q, k, v, g, beta, *initial = (uniform(*shape) for shape in shapes)
    q, k = ((2 * x - 1) * 1e-3 ** uniform(*x.shape[:-1], 1).square() / math.sqrt(x.shape[-1]) for x in (q, k))
    return [q, k, 2 * v - 1, -g / shapes[0][1], beta, *(2 * each - 1 for each in initial)]


def _agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(first, second, strict=True))


def _op(point: Sequence[Tensor], options: Options, count: int) -> list[Tensor]:
    q, k, v, g, beta, initial = options.operands(point)
    results = gated_delta_rule(
        q, k, v, g, beta, options.scale, initial, count > 1, use_qk_l2norm_in_kernel=options.normalize
    )
    return [each for each in results if each is not None]


def _fitted_options(trace: _Trace, generator: torch.Generator) -> Options:
    """A guess, which is yet to be tested. The output is linear in the scale."""
    drawn = _point(trace.shapes, generator)
    for gates, normalize in itertools.product(((3, 4), (4, 3)), (True, False)):
        order = (0, 1, 2, *gates, 5 if len(drawn) > 5 else None)
        point = [drawn[order.index(at)] for at in range(len(drawn))]
        theirs, (ours,) = trace.formula(*point)[0], _op(point, Options(order, 1.0, normalize), 1)
        scale = float((theirs * ours).sum() / ours.square().sum())
        if _agree([ours * scale], [theirs]):
            is_usual = math.isclose(scale, trace.shapes[0][3] ** -0.5, rel_tol=_TOLERANCE / 100)
            return Options(order, None if is_usual else scale, normalize)
    raise Unproved(_DIFFERS)


def _test(trace: _Trace, options: Options, generator: torch.Generator, *, with_gradients: bool) -> None:
    drawn = _point(trace.shapes, generator)
    point = [drawn[options.order.index(at)].requires_grad_(with_gradients) for at in range(len(drawn))]
    theirs = trace.formula(*point)
    ours = _op(point, options, len(theirs))
    if not _agree(ours, theirs):
        raise Unproved(_DIFFERS)
    if with_gradients:
        grads = [torch.rand(x.shape, generator=generator, device="cpu", dtype=x.dtype) - 0.5 for x in theirs]
        if not _agree(*(torch.autograd.grad(each, point, grads) for each in (ours, theirs))):
            raise Unproved("its gradients are not those of the gated delta rule")


@contextlib.contextmanager
def _apart_from_the_step() -> Iterator[None]:
    with (
        _torch.fake.unset_temporarily(),
        _torch.modes.without_dispatch_modes(),
        hooks_put_aside(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def prove(
    function: FunctionType, arrange: Arrange, operands: Sequence[Operand], device: torch.device, reads: Reads
) -> tuple[Options, Results]:
    """Or raises `Unproved`. The options' `order` counts in `operands`, where g and beta may be either way round."""
    if math.prod(operands[2].sizes) * operands[0].sizes[1] > _MAX_STATE:
        raise Unproved("its operands are not [batch, length, heads, size], or its state is too large to test")
    with _apart_from_the_step():
        first, *others = _traces(function, arrange, operands, device, reads)
        if any(each.results[:2] != first.results[:2] for each in others):
            raise Unproved("the dtypes or the number of its results depend on the length")
        generator = torch.Generator().manual_seed(0)
        try:
            with _torch.modes.without_autocast():
                options = _fitted_options(first, generator)
                # Equal values imply equal gradients here, so only the cheap trace has those compared too.
                for trace in (first, *others):
                    _test(trace, options, generator, with_gradients=trace is first)
        except RuntimeError as error:
            raise Unproved(f"its trace fails in fp64 with {exception_origin.headline(error)}") from None
    return options, first.results
