"""Lets the caller overwrite, after a fused graph has run, whatever the captured graph would not have saved.

Our ops save other tensors than PyTorch's: a norm saves `x` where the model's code saves `x.float()`, and an activation
saves the bias before it. If such a tensor is an input or a result of the graph, autograd gets a copy in its place.

| The tensor | Its copy |
|---|---|
| a vector, on a tape | is made by one of the tape's launches (`program.py`) |
| the hidden states | is made on a write, and so usually never |
| any, under a checkpoint | is made in the recomputation, if the first pass has overwritten the tensor |
| any other | is made at once |
"""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime.backend import PLAIN_TYPES
from mfuse._torch.checkpoint import Pass, pass_under
from mfuse.fusion.graph import nodes
from mfuse.fusion.replay.saved_copies import Copy, Writes, is_hidden_state, real_copy

Path = tuple[int, ...]  # to a node: the index of a result, and then of one follower after the other
_MAX_ROUTES = 1024


def _is_plain(item: Any) -> bool:
    return type(item) in PLAIN_TYPES and item.layout == torch.strided


def _each(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _storages(items: Iterable[Any]) -> set[int]:
    return {_torch.tensors.storage_of(item) for item in items if _is_plain(item)}


def _is_versioned_with(saved: Tensor, tensors: Iterable[Any]) -> bool:
    """An op that saves `tensor.data` can do with any values in it, and so needs no copy."""
    before = _torch.tensors.version(saved)
    for each in tensors:
        if _storages([each]) == _storages([saved]) and not each.is_inference():
            with _torch.tensors.restoring_version(each):
                torch.autograd.graph.increment_version(each)
                if _torch.tensors.version(saved) != before:
                    return True
    return False


def _examples(node: Any) -> list[Tensor]:
    leaves = _torch.pytree.leaves(nodes.value(node)) if isinstance(node, fx.Node) else []
    return [leaf for leaf in leaves if isinstance(leaf, _torch.fake.FakeTensor) and leaf.layout == torch.strided]


def nodes_behind(starts: Iterable[tuple[Any, Path]], is_inside: Callable[[Any], bool]) -> Iterator[tuple[Any, Path]]:
    """Autograd's nodes, each with a shortest path to it."""
    pending, seen = collections.deque(starts), set()
    while pending:
        node, path = pending.popleft()
        if node is not None and node not in seen and is_inside(node):
            seen.add(node)
            yield node, path
            pending += ((follower, (*path, at)) for at, (follower, _) in enumerate(node.next_functions))


def _grad_fn(example: Tensor) -> Any:
    """PyTorch refuses to give that of a piece of a split whose base has since been written to. A view saves nothing."""
    try:
        return example.grad_fn
    except RuntimeError:
        return None


def _saved_by_pytorch(captured: fx.Graph) -> set[int]:
    """The examples have been through autograd, except inside an op that is not PyTorch's, which may save anything."""
    found: list[Any] = []
    for node in captured.nodes:
        if nodes.MAY_SAVE in node.meta:
            found += [example for at in node.meta[nodes.MAY_SAVE] for example in _examples(node.args[at])]
        elif node.op.startswith("call_") and not nodes.is_native(node):
            found += [example for each in (node, *node.all_input_nodes) for example in _examples(each)]
    starts = [(_grad_fn(example), ()) for node in captured.nodes for example in _examples(node)]
    for node, _ in nodes_behind(starts, lambda _: True):
        found += [slot.data for slot in _torch.autograd.saved_slots(node)]
    return {_torch.tensors.storage_of(each) for each in found if isinstance(each, Tensor) and not each.is_sparse}


class _Route(NamedTuple):
    """To a saved tensor."""

    path: Path
    kind: type  # of its node
    slot: int
    pack: Callable[[Tensor], Copy]


class OverwriteGuard:
    """That of one graph."""

    def __init__(self, captured: fx.Graph) -> None:
        saved, (results,) = _saved_by_pytorch(captured), captured.output_node().args

        def free_among(ends: Any) -> list[int]:
            storages = [set(map(_torch.tensors.storage_of, _examples(end))) for end in ends]
            return [index for index, own in enumerate(storages) if own and not own & saved]

        self.inputs = free_among(captured.find_nodes(op="placeholder"))
        self.results = free_among(_each(results))
        self.writes = Writes()
        # What was saved, by the tape or the number of autograd's nodes. Finding out takes long.
        self._routes: dict[Hashable, list[_Route]] = {}
        self._saved_ends: dict[Hashable, list[int]] = {}  # among the inputs and then the results
        self._knows_its_ends = False

    def run(self, function: Callable[..., Any], inputs: Sequence[Any], hooks: Any, tape: Hashable = None) -> Any:
        """`hooks` are the current saved-tensor hooks. Calls with the same `tape` save the same."""
        if not torch.is_grad_enabled():
            return function(*inputs)
        if hooks is None:
            first = _torch.autograd.next_sequence_number()
            results = function(*inputs)
            self._copy_saved(inputs, results, range(first, _torch.autograd.next_sequence_number()), tape)
            return results
        current = pass_under(hooks[0])
        if current is Pass.CHECKPOINTED:
            return self._watching(function, inputs, hooks, tape)
        if current is Pass.RECOMPUTED and self._knows_its_ends and not self.writes.look():
            return function(*inputs)
        return self._under_hooks(function, inputs, *hooks)[0]

    def _watching(self, function: Callable[..., Any], inputs: Sequence[Any], hooks: Any, tape: Hashable) -> Any:
        """A checkpoint's first pass keeps nothing, and shows what its recomputation will overwrite."""
        first = _torch.autograd.next_sequence_number()
        results, found = (
            (function(*inputs), None) if self._knows_its_ends else self._under_hooks(function, inputs, *hooks)
        )
        key = tape or _torch.autograd.next_sequence_number() - first
        if found is not None:
            self._saved_ends[key] = found
        self._knows_its_ends = key in self._saved_ends
        ends = *inputs, *_each(results)
        for index in self._saved_ends[key] if self._knows_its_ends else self._free_ends(len(inputs)):
            if type(ends[index]) is Tensor and not ends[index].is_inference():
                self.writes.watch(ends[index])
        return results

    def _free_ends(self, inputs: int) -> list[int]:
        return [*self.inputs, *(inputs + index for index in self.results)]

    def _free_inputs(self, inputs: Sequence[Any]) -> set[int]:
        others = (each for index, each in enumerate(inputs) if index not in self.inputs)
        return _storages(inputs[index] for index in self.inputs) - _storages(others)

    def _find_routes(self, inputs: Sequence[Any], results: Any, made: range) -> list[_Route]:
        free = self._free_inputs(inputs) | _storages(_each(results)[index] for index in self.results) - _storages(
            inputs
        )
        hidden = _storages(each for each in filter(_is_plain, inputs) if is_hidden_state(each))
        starts = [(out.grad_fn, (index,)) for index, out in enumerate(_each(results)) if type(out) is Tensor]
        return [
            _Route(path, type(node), index, functools.partial(Copy, self.writes, _storages([slot.data]) <= hidden))
            for node, path in nodes_behind(starts, lambda node: _torch.autograd.sequence_number_method(node)() in made)
            for index, slot in enumerate(_torch.autograd.saved_slots(node))
            if slot.unpack_hook is None and _storages([slot.data]) & free
            if not _storages([slot.data]) & _storages(inputs) or _is_versioned_with(slot.data, inputs)
        ]

    def _copy_saved(self, inputs: Sequence[Any], results: Any, made: range, tape: Hashable) -> None:
        key = tape or len(made)
        routes = self._routes.get(key)
        slots = None if routes is None else _slots_at(routes, results)
        if routes is None or slots is None:
            if len(self._routes) == _MAX_ROUTES:
                self._routes.clear()
            routes = self._routes[key] = self._find_routes(inputs, results, made)
            slots = _slots_at(routes, results) or []
        for route, slot in zip(routes, slots, strict=True):
            slot.register_hooks(route.pack, Copy.unpack)

    def _under_hooks(
        self, function: Callable[..., Any], inputs: Sequence[Any], pack: Any, unpack: Any
    ) -> tuple[Any, list[int]]:
        """Autograd checks no versions then, so an overwritten tensor would silently give a wrong gradient.

        Also gives the inputs and results that were saved, other than parameters.
        """
        free, saved = self._free_inputs(inputs), set[int]()

        @functools.wraps(pack)  # a checkpoint is known by its hooks
        def pack_a_copy(tensor: Tensor) -> Any:
            if not _is_plain(tensor):
                return pack(tensor)
            storage = _torch.tensors.storage_of(tensor)
            if storage in free and not _is_versioned_with(tensor, inputs):
                return pack(tensor)
            saved.add(storage)
            if storage in free:
                return pack(real_copy(tensor.detach()))
            # The hook must not hold a result itself, which may yet get other memory.
            return pack(tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach())

        with torch.autograd.graph.saved_tensors_hooks(pack_a_copy, unpack):
            results = function(*inputs)
        ends = *inputs, *_each(results)
        found = [
            at for at in self._free_ends(len(inputs)) if type(ends[at]) is Tensor and _storages([ends[at]]) & saved
        ]
        _move_out([_each(results)[index] for index in self.results], saved - _storages(inputs))
        return results, found


def _slots_at(routes: Iterable[_Route], results: Sequence[Any]) -> list[Any] | None:
    """None if the nodes are not those that the routes were found in."""
    slots = []
    try:
        for (result, *hops), kind, index, _ in routes:
            node = _each(results)[result].grad_fn
            for hop in hops:
                node = node.next_functions[hop][0]
            if type(node) is not kind:
                return None
            slots.append(_torch.autograd.saved_slots(node)[index])
    except (AttributeError, IndexError):
        return None
    return slots


def _move_out(results: Sequence[Any], storages: Collection[int]) -> None:
    """Gives the results that lie in these storages new memory, and leaves the old to those who have saved them."""
    copies: dict[int, torch.UntypedStorage] = {}
    with _torch.modes.without_dispatch_modes():
        for out in filter(_is_plain, results):
            if (storage := _torch.tensors.storage_of(out)) in storages:
                copy = copies[storage] if storage in copies else out.untyped_storage().clone()
                copies[storage] = copy
                out.data = out.new_empty(0).set_(copy, out.storage_offset(), out.shape, out.stride())
