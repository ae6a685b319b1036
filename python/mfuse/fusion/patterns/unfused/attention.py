"""Attention that is one call: FlexAttention, another library's kernel, or a call of SDPA that was left as it is."""

from torch.fx import Node

from mfuse.fusion.calls import flex_call
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.nodes import shape
from mfuse.fusion.graph.spellings import BATCHED_MATMULS
from mfuse.fusion.patterns.context import Context
from mfuse.fusion.patterns.library_attention import WHY_KEPT
from mfuse.fusion.patterns.unfused import calls

_SDPA = "scaled_dot_product_attention"
_WORDS = frozenset(("attention", "attn", "sageattn", "flashattn", "fmha", "mha", "sdpa", "flash", "xformers"))
# Attention's libraries also hold ops for these, which take queries, keys and values too.
_OTHER_WORDS = frozenset(("rope", "rotary", "norm", "linear", "delta", "recurrent", "scan", "ssm", "wkv", "gla", "fla"))


def _have_heads_alike(query: Node, key: Node, value: Node) -> bool:
    """In any layout, with or without a batch axis, and with fewer heads for keys and values."""
    if not 3 <= nodes.rank(query) == nodes.rank(key) == nodes.rank(value):
        return False
    return nodes.equal(shape(query)[-1], shape(key)[-1]) and nodes.same_shape(shape(key)[:-1], shape(value)[:-1])


def _has_packed_operand(operands: list[Node]) -> bool:
    """Q, K and V in one tensor, or K and V after Q, as [..., 3 or 2, heads, width]."""
    counts = zip(operands, (3, 2), strict=False)
    return any(nodes.rank(operand) >= 4 and nodes.equal(shape(operand)[-3], count) for operand, count in counts)


def _gives_a_row_for_each_query(node: Node, query: Node) -> bool:
    return any(nodes.same_shape(result.shape[:-1], shape(query)[:-1]) for result in calls.results_of(node))


def _is_split_into_heads(operand: Node) -> bool:
    *views, origin = calls.lineage(operand)
    return calls.is_linear_layer(origin) and any(
        nodes.is_tensor(view) and nodes.rank(view) < nodes.rank(operand) for view in (*views, origin)
    )


def _computes_attention(body: list[Node]) -> bool:
    names = [calls.name_of(node) for node in body]
    return bool({"softmax", "exp", "exp2"}.intersection(names)) and sum(n in BATCHED_MATMULS for n in names) >= 2


def _is_attention(node: Node) -> bool:
    words, body = calls.words_of(node), calls.body_of(node)
    is_named = bool(words & _WORDS) or _computes_attention(body)
    if not (is_named or any(map(calls.is_foreign, (node, *body)))):
        return False
    if words & _OTHER_WORDS and not _computes_attention(body):
        return False
    operands = [each for each in calls.operands_of(node) if nodes.is_float(each) and not calls.is_parameter(each)]
    has_three = len(operands) >= 3 and _have_heads_alike(*operands[:3])
    if is_named:
        return has_three or _has_packed_operand(operands)
    # With no name to go by: a fourth operand would be linear attention's gate, and V is split from a projection.
    is_alone = has_three and len(operands) == 3 and _gives_a_row_for_each_query(node, operands[0])
    return is_alone and _is_split_into_heads(operands[2])


def _why_sdpa_is_left(node: Node) -> str:
    operands = calls.operands_of(node)[:3]
    if node.meta.get(nodes.FROZEN):
        why = node.meta[nodes.FROZEN]
    elif any(nodes.rank(operand) != 4 for operand in operands):
        why = "its query, key and value are not all [batch, heads, tokens, width]"
    elif not all(map(nodes.is_tensor, node.all_input_nodes)):
        why = "its dropout, scale or is_causal is not a constant"
    else:
        why = "its query, key or value is broadcast over the batch or the heads"
    return f"PyTorch's {_SDPA} runs as written: {why}"


def report_attention(context: Context) -> None:
    for node in context.each():
        name, why = calls.name_of(node), f": {node.meta[WHY_KEPT]}" if WHY_KEPT in node.meta else ""
        if name == _SDPA:
            context.skip("attention", node, _why_sdpa_is_left(node))
        elif name == "flex_attention":
            context.skip("attention", node, flex_call.KEPT + why)
        elif why or (name and _is_attention(node)):
            context.skip("attention", node, f"it runs in {calls.title_of(node)}, which mfuse leaves as it is{why}")
