"""Layers of experts, whose GEMMs run as the model wrote them. Each layer is listed once."""

from collections.abc import Iterator, Mapping

from torch import nn
from torch.fx import Node

from mfuse.fusion.explain.fusion_log import Site
from mfuse.fusion.graph import nodes, spellings
from mfuse.fusion.graph.nodes import shape
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.experts.near_miss import WHY_UNFUSED
from mfuse.fusion.patterns.unfused import calls

GROUPED = "its grouped GEMMs run as written"
_CURE = "use `F.grouped_mm`, as most of Transformers' models do after `set_experts_implementation('grouped_mm')`"
ONE_BY_ONE = f"its experts run as written, in a loop or in batched GEMMs; {_CURE}"
_GATHERED = f"its experts' weights are gathered for each token, as written; {_CURE}"
_CHOICES = ("topk", "argmax", "max", "sort", "argsort")


def site_of_layer(module: str) -> Site:
    """It has no source line, so that a layer whose router and GEMMs are in different graphs still has one record."""
    return Site("experts", module, "")


def _is_stack(node: Node) -> bool:
    """A matrix for each expert."""
    origin = calls.origin_of(node)
    if origin.op != "placeholder" or not nodes.is_float(node) or nodes.rank(node) != 3:
        return False
    return calls.is_parameter(node) and not any(nodes.equal(size, 1) for size in shape(node)[1:])


def is_grouped_gemm(node: Node) -> bool:
    words = calls.words_of(node)
    if "gmm" in words or ("grouped" in words and words & {"mm", "gemm", "matmul", "linear"}):
        return True
    # A kernel of any other name takes a stack of weights, and the rows' experts or counts.
    if not any(map(calls.is_foreign, (node, *calls.body_of(node)))):
        return False
    operands = calls.operands_of(node)
    return any(map(_is_stack, operands)) and not all(map(nodes.is_float, operands))


def _is_gathered(operand: Node) -> bool:
    """Matrices that a tensor of indexes has picked from a stack."""
    *steps, origin = calls.lineage(operand)
    picks = [step for step in steps if len(calls.operands_of(step)) > 1]
    return bool(picks) and nodes.is_tensor(origin) and _is_stack(origin)


def _why_unfused(node: Node) -> str | None:
    if calls.name_of(node) in spellings.MATMULS:
        if WHY_UNFUSED in node.meta:
            return f"its batched GEMMs run as written: {node.meta[WHY_UNFUSED]}"
        gathered = [operand for operand in calls.operands_of(node) if _is_gathered(operand)]
        return None if not gathered else _GATHERED if nodes.rank(gathered[0]) > 2 else ONE_BY_ONE
    if not is_grouped_gemm(node):
        return None
    why = node.meta.get(WHY_UNFUSED) or node.meta.get(nodes.FROZEN) or f"mfuse does not read {calls.title_of(node)}"
    return f"{GROUPED}: {why}"


def _layer_of(path: str, counts: Mapping[str, int]) -> str:
    """Sibling modules with one GEMM or one stack of weights each are the projections of one layer."""
    parent, _, name = path.rpartition(".")
    siblings = [other for other, count in counts.items() if count == 1 and other.rpartition(".")[0] == parent]
    return parent if path in siblings and len(siblings) > 1 and not name.isdigit() else path


def _router_of(choice: Node) -> Node | None:
    """The linear layer whose outputs `choice` ranks."""
    ranked = calls.operands_of(choice)[:1]
    if not ranked or not nodes.is_float(ranked[0]) or not nodes.rank(ranked[0]):
        return None
    width = shape(ranked[0])[-1]

    def scores_behind(node: Node) -> list[Node]:
        if calls.is_linear_layer(calls.origin_of(node)):
            return []
        floats = filter(nodes.is_float, node.all_input_nodes)
        return [source for source in floats if nodes.rank(source) and nodes.equal(shape(source)[-1], width)]

    behind = nodes.reachable(ranked, scores_behind)
    return next((node for node in behind if calls.is_linear_layer(calls.origin_of(node))), None)


def _count_stacks(module: nn.Module, experts: int) -> int:
    """Some models keep a stack as one tall matrix. A linear layer has only one matrix, and an expert needs two."""
    weights = list(module.parameters(recurse=False))
    tall = sum(each.dim() == 2 and len(each) > experts and len(each) % experts == 0 for each in weights)
    return sum(each.dim() == 3 and len(each) == experts for each in weights) + (tall if tall > 1 else 0)


def _holders(owner: nn.Module, prefix: str, count: int) -> Iterator[str]:
    """The paths of the modules that hold `count` experts, as stacks of weights or as a list of modules."""
    modules = dict(owner.named_modules(prefix=prefix))
    stacks = {path: _count_stacks(module, count) for path, module in modules.items()}
    for path, module in modules.items():
        members = list(module.children()) if isinstance(module, nn.ModuleList | nn.ModuleDict) else []
        if stacks[path]:
            yield _layer_of(path, stacks)
        elif len(members) == count and all(any(p.dim() == 2 for p in each.parameters()) for each in members):
            yield path


def _routed_experts(context: Context, choice: Node) -> str | None:
    """A loop over experts is in no graph, as it branches on the routing. The router that comes before it is."""
    root, router = context.surroundings.module, _router_of(choice)
    if root is None or router is None or not isinstance(count := shape(router)[-1], int) or count < 2:
        return None
    modules = dict(root.named_modules())
    path = context.module_of(choice)
    for owner in (path, path.rpartition(".")[0]):
        for holder in _holders(modules[owner], owner, count) if owner in modules else ():
            if not (isinstance(modules.get(holder), nn.ModuleList) and f"{path}.".startswith(f"{holder}.")):
                return holder
    return None


def report_experts(context: Context) -> None:
    gemms: dict[str, list[tuple[Node, str]]] = {}
    for node in context.each():
        if reason := _why_unfused(node):
            gemms.setdefault(context.module_of(node), []).append((node, reason))
    counts = {path: len(found) for path, found in gemms.items()}
    # A layer's last GEMM is its down projection, at which the pattern got furthest.
    layers = {_layer_of(path, counts): found[-1] for path, found in gemms.items()}
    for layer, (node, reason) in sorted(layers.items(), key=lambda entry: entry[1][0]):
        context.skips.append((site_of_layer(layer), f"{reason} ({context.source_of(node)})"))
    for choice in () if layers else context.each():
        if calls.name_of(choice) in _CHOICES and (holder := _routed_experts(context, choice)) is not None:
            context.suspects.append((site_of_layer(holder), f"{ONE_BY_ONE} ({context.source_of(choice)})"))
