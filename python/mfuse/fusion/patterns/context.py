"""What a pattern works with: the graph's editor, and the means to say what it fused or had to leave."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import fx, nn
from torch.fx import Node

from mfuse._runtime import backend
from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.explain.report import GraphBreak
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.graph import frame, nodes
from mfuse.fusion.graph.editor import Editor


class Surroundings(NamedTuple):
    """What is known about a graph apart from its nodes."""

    module_paths: Mapping[str, str]  # by the id of the module, as text
    vocab_sizes: frozenset[int] | None  # None inside a block, where no GEMM is an output head
    break_before: GraphBreak | None
    break_after: GraphBreak | None
    is_whole_forward: bool  # its outputs go back to plain Python, not on to other captured code
    verdicts: dict[tuple[str, ...], bool]  # on whether regions are compiled, shared by the graphs of one code
    runs_once: bool  # in a step, beside blocks that run many times
    module: nn.Module | None = None  # the one that `module_paths` are relative to; only for its structure
    is_selective: Callable[[], bool] = backend.is_selectively_checkpointed  # asking may add a guard to the graph
    in_fp8: bool = False


def _arity(node: Node) -> int:
    return len(node.all_input_nodes)


class Context(Editor):
    def __init__(self, graph: fx.Graph, surroundings: Surroundings) -> None:
        super().__init__(graph)
        self.surroundings = surroundings
        self.exposes_results = False
        self.failures: list[str] = []  # of mfuse itself
        self.skips: list[tuple[Site, str]] = []
        self.suspects: list[tuple[Site, str]] = []  # skips, unless another graph has a record of the same layer
        self.costs: dict[GraphBreak, list[str]] = collections.defaultdict(list)
        self._owner = surroundings.module_paths.get(str(id(frame.owner())), "")
        self._ordinals: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self.matched: set[Node] = set()  # what the patterns have put in place of the model's nodes
        self._originals: dict[Node, Node] = {}

    def keep_originals(self) -> None:
        """Copies the graph as it is now. Through later edits, `original_of` tells which node has which one's value."""
        fx.Graph().graph_copy(self.graph, self._originals)
        for copy in self._originals.values():
            copy.meta = {key: copy.meta[key] for key in ("example_value", "stack_trace") if key in copy.meta}

    def original_of(self, node: Node) -> Node | None:
        original = self._originals.get(node)
        # A linear layer may have handed its bias on.
        is_changed = original and node.target == original.target and _arity(node) != _arity(original)
        return None if is_changed else original

    def forget_originals(self, changed: Iterable[Node]) -> None:
        """For nodes that a rewrite keeps, but that compute other values from now on."""
        for node in changed:
            self._originals.pop(node, None)

    def redirect(self, old: Node, new: Node, users: Iterable[Node]) -> None:
        if original := self.original_of(old):
            self._originals.setdefault(new, original)
        super().redirect(old, new, users)

    def replace(self, old: Node, new: Node) -> None:
        self.matched.add(new)
        super().replace(old, new)

    def module_of(self, *members: Node) -> str:
        """The innermost module that holds all these nodes."""
        paths = []
        for node in members:
            path = self._owner
            for key, (spelled, _) in (node.meta.get("nn_module_stack") or {}).items():
                guessed = spelled.removeprefix("L['module'].") if spelled.startswith("L['module'].") else path
                path = self.surroundings.module_paths.get(key.split("@")[0], guessed)
            paths.append(path.split("."))
        shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        return ".".join(names[0] for names in shared)

    @staticmethod
    def source_of(node: Node) -> str:
        return source_line(nodes.frames_in(node.meta.get("stack_trace") or ""))

    def site(self, kind: str, detail: str, anchor: Node, *others: Node) -> Site:
        key = kind, self.module_of(anchor, *others), self.source_of(anchor)
        self._ordinals[key] += 1
        return Site(*key, detail, self._ordinals[key])

    def skip(self, kind: str, anchor: Node, reason: str) -> None:
        self.skips.append((self.site(kind, "", anchor), reason))

    def cut(self, kind: str, anchor: Node, edge: Node) -> bool:
        """If `edge` crosses a graph break, records that the break cost this fusion."""
        enters = edge.op == "placeholder"
        leaves = any(user.op == "output" for user, _ in nodes.consumers(edge, nodes.is_rearrangement))
        found = self.surroundings.break_before if enters else self.surroundings.break_after if leaves else None
        if found is not None:
            self.costs[found].append(kind)
            self.skip(kind, anchor, f"the graph break at {found.source} cuts it")
        return found is not None
