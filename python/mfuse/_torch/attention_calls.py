"""The arguments of the ops that Dynamo makes of `flex_attention` and `varlen_attn`."""

from typing import Any, NamedTuple

from torch import fx

_WHOLE_SEQUENCE = 1 << 30  # the size of the one block that stands for no block mask
_VARLEN = "torch_attn._varlen_attn"


class FlexArguments(NamedTuple):
    """It gives the result, each row's log-sum-exp to the base 2, and each row's maximum."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    scale: Any
    score_mod: str  # the name of a subgraph, which takes the score, the four indexes and what it closes over
    mask_mod: str  # takes the four indexes, and then `mask_inputs`
    mask_inputs: tuple[fx.Node, ...]
    tables: tuple[fx.Node, ...]  # kv_num_blocks and kv_indices, and then the full blocks' if there are any
    block_size: tuple[Any, Any]
    backend: str

    @property
    def has_block_mask(self) -> bool:
        return not all(type(size) is int and size == _WHOLE_SEQUENCE for size in self.block_size)


def read_flex(node: fx.Node) -> FlexArguments:
    arguments: Any = node.args
    query, key, value, score_mod, mask, scale, options, _, mask_inputs = arguments
    tables, (*block_size, mask_mod) = tuple(each for each in mask[2:6] if each is not None), mask[-3:]
    mods = score_mod.target, mask_mod.target, tuple(mask_inputs)
    return FlexArguments(query, key, value, scale, *mods, tables, tuple(block_size), options.get("BACKEND", "AUTO"))


def read_varlen(node: fx.Node) -> dict[str, Any] | None:
    """By the names of `varlen_attn`'s parameters, and `is_causal`. None for another op."""
    target: Any = node.target
    if node.op != "call_function" or str(target).removesuffix(".default") != _VARLEN:
        return None
    parameters = getattr(target, "default", target)._schema.arguments
    defaults = {each.name: each.default_value for each in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
