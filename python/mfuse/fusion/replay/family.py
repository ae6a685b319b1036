"""Gives a new shape a program without recording it, from the tapes of earlier shapes.

Why. With padded batches each step has a length of its own. Recording it would take the host as long as running all the
layers op by op does.

How. Tapes that differ only in their numbers (skeleton.py) form a family. Once a few of them show how each number
follows from the shapes (fit.py), one tape with symbols in those places (symbols.py) is lowered to a program. A new
shape then costs only the symbols' values: sizes, offsets into scratch memory, and cuBLASLt's plans.

That is the tape which a recording would give, because of who can make it depend on a size:

- The model's code. Its branches are Dynamo's guards, and a graph that rounds or divides a size has no families.
- Our ops. They declare each rounding and each limit (_runtime/by_size.py), and those are computed for every shape.
- ATen's ops. Some pad their results. A tape with an op that is not known to be free of that serves only shapes between
  its samples, where a step would have shown in them. That also covers our ops' fallbacks that work in chunks.

A shape that no family vouches for is recorded, and becomes a sample. So each doubling of the length is checked again.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime import exception_origin
from mfuse.fusion.graph import nodes
from mfuse.fusion.replay import skeleton
from mfuse.fusion.replay.blank_trial import BlankTrial
from mfuse.fusion.replay.fit import Fit, Misfit, Sample
from mfuse.fusion.replay.gemms import NoPlan
from mfuse.fusion.replay.program import Program
from mfuse.fusion.replay.symbols import Sizes, Symbol
from mfuse.fusion.replay.tape import Call, Tape

_NEVER_PADDING = _torch.aten.SOFTMAX_AND_CAST_NAMES | {
    *("mm", "addmm", "cat", "stack", "sum", "cumsum", "sort", "topk", "gather", "scatter", "index_select", "clone"),
    *("embedding", "embedding_dense_backward", "slice_backward", "select_backward", "copy_", "fill_", "zero_"),
    *("zeros", "zeros_like", "new_zeros", "full", "scalar_tensor", "random_"),
}
_REACH = 4  # in rows x length, and so 2 in the length
_MAX_FAMILIES = 8
# A sample is paid for with one credit, which four shapes that are served earn back.
_MAX_CREDITS = 32
_CREDIT_FOR_SERVING = 0.25


def can_have_families(captured: fx.Graph) -> bool:
    """Whether each number that the graph or its subgraphs compute from sizes is a polynomial."""
    owner = captured.owning_module
    graphs = [each.graph for each in owner.modules() if isinstance(each, fx.GraphModule)] if owner else [captured]
    values = _torch.pytree.leaves([nodes.value(node) for graph in graphs for node in graph.nodes])
    numbers = (number for each in values for number in (each.shape if isinstance(each, Tensor) else (each,)))
    return all(map(_torch.fake.is_polynomial, numbers))


def features_of(varying: Sequence[Any]) -> list[int]:
    """What a tape's numbers are made of: its inputs' sizes and strides, their rows, and attention's scores."""
    features = [1]
    for each in varying:
        if isinstance(each, Tensor):
            rows = list(itertools.accumulate(each.shape, operator.mul))
            features += *each.shape, *each.stride(), *rows, *([rows[1] * each.shape[1]] if each.dim() == 3 else ())
        else:
            features.append(each)
    return features


def _never_pads(tape: Tape) -> bool:
    entries = itertools.chain(tape.entries, *(each.entries for each in tape.backwards.values()))
    calls = (entry.function for entry in entries if isinstance(entry, Call))
    return all(torch.Tag.pointwise in call.tags or call.overloadpacket.__name__ in _NEVER_PADDING for call in calls)


class _Family:
    def __init__(self, first: Program, context: Hashable, bones: list[Any]) -> None:
        self._first_tape, self.context, self.bones = first.tape, context, bones
        self._samples: list[Sample] = []
        self._reach = _REACH if _never_pads(first.tape) else 1
        self._fit: Fit | None = None
        self._symbols: dict[int, Symbol] = {}  # by term
        self._template: Program | None = None
        self._latest = first

    def add(self, program: Program, sample: Sample) -> None:
        self._latest = program
        if all(each.features != sample.features for each in self._samples):
            self._samples.append(sample)
            self._fit, self._template = Fit.of(self._samples), None

    def _lower(self, fit: Fit, terms: Sequence[int]) -> Program:
        """The first shape that is served is the example, by which runs and the arena are cut."""
        self._symbols = {at: Symbol(terms[at]) for at in fit.number_terms if at is not None}
        constants = next(each for each in self._samples if fit.terms_for(each.features, 1)).numbers
        numbers = (
            own if at is None else self._symbols[at] for at, own in zip(fit.number_terms, constants, strict=True)
        )
        return self._latest.for_tape(skeleton.with_numbers(self._first_tape, numbers))

    def program_for(self, features: Sequence[int], inputs: Sequence[Any], graph: Callable[..., Any]) -> Program | None:
        terms = None if self._fit is None else self._fit.terms_for(features, self._reach)
        if self._fit is None or terms is None:
            return None
        self._template = template = self._template or self._lower(self._fit, terms)
        sizes = Sizes({symbol: terms[at] for at, symbol in self._symbols.items()})
        if any(function(*given) != outcome for function, given, outcome in sizes.value_of(template.tape.branches)):
            return None
        if any(decide(inputs) is not outcome for decide, outcome in sizes.value_of(template.decisions)):
            return None
        return template.with_sizes(sizes, BlankTrial(graph, template.tape, sizes, inputs).run)


class Families:
    """Those of one graph. A `context` is all that decides a tape, but for the shapes and its own decisions."""

    def __init__(self, graph: Callable[..., Any]) -> None:
        self._graph, self._families, self._credits = graph, list[_Family](), float(_MAX_CREDITS)
        self.failure: str | None = None  # why there are none, and will be none

    @property
    def wants_a_sample(self) -> bool:
        return self.failure is None and self._credits >= 1

    def give_up(self, why: str) -> None:
        self._families, self.failure = [], why

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Misfit:
            self.give_up("one of its ops rounds a size")
        except NoPlan:
            pass
        except Exception as error:
            if exception_origin.is_from_a_signal(error):
                raise
            self.give_up(f"making one tape for all of them failed ({exception_origin.headline(error)})")

    def add(self, program: Program, context: Hashable, features: Sequence[int]) -> None:
        if not self.wants_a_sample:
            return
        self._credits -= 1
        with self._giving_up_on_failure():
            bones, numbers = skeleton.split(program.tape)
            family = next((each for each in self._families if each.context == context and each.bones == bones), None)
            if family is None:
                self._families.append(family := _Family(program, context, bones))
            family.add(program, Sample(features, numbers))
        if len(self._families) > _MAX_FAMILIES:
            self.give_up("each shape takes other ops")

    def program_for(self, context: Hashable, features: Sequence[int], inputs: Sequence[Any]) -> Program | None:
        for family in self._families:
            with self._giving_up_on_failure():
                if family.context == context and (program := family.program_for(features, inputs, self._graph)):
                    self._credits = min(self._credits + _CREDIT_FOR_SERVING, _MAX_CREDITS)
                    return program
        return None
