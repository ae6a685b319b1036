"""Dynamo keeps `F.multi_head_attention_forward` as one node. This opens it into ops that the patterns can read."""

import inspect
import math
import operator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def _is_ordinary(node: Node, given: SimpleNamespace) -> bool:
    unusual = (given.bias_k, given.bias_v, given.static_k, given.static_v)
    weights_unused = all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)
    return (
        weights_unused
        and all(argument is None for argument in unusual)
        and not (given.add_zero_attn or given.use_separate_proj_weight)
        and nodes.rank(given.query) == 3
        and nodes.FROZEN not in node.meta
    )


def _expand(editor: Editor, node: Node, given: SimpleNamespace) -> Node:
    heads, width, dtype = given.num_heads, int(nodes.shape(given.query)[2]), nodes.dtype(given.query)
    masks = [mask for mask in (given.attn_mask, given.key_padding_mask) if mask is not None]
    hint_suffices = given.is_causal and given.key_padding_mask is None and not given.need_weights

    def attention(query: Any, key: Any, value: Any, weight: Any, bias: Any, out: Any, out_bias: Any, *rest: Any) -> Any:
        queries, batch = (editor.size(size) for size in nodes.shape(given.query)[:2])
        if given.query is given.key is given.value:
            parts = F.linear(query, weight, bias).split(width, -1)
            projected = [parts[index] for index in range(3)]
        else:
            weights, biases = weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3)
            projected = [F.linear(x, weights[index], biases[index]) for index, x in enumerate((query, key, value))]
        q, k, v = (x.unflatten(-1, (heads, width // heads)).permute(1, 2, 0, 3) for x in projected)

        total = None
        for source, mask in zip(masks, () if hint_suffices else rest, strict=False):
            if nodes.dtype(source) == torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
            if source is given.key_padding_mask:
                mask = mask[:, None, None, :]
            elif nodes.rank(source) == 3:
                mask = mask.unflatten(0, (-1, heads))
            total = mask if total is None else total + mask

        dropout = given.dropout_p if given.training else 0.0
        if given.need_weights:  # PyTorch's explicit form, which differs from SDPA on a fully masked row
            scores = q @ k.transpose(-2, -1) * (width // heads) ** -0.5
            mixed = F.dropout((scores if total is None else scores + total).softmax(-1), dropout) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, total, dropout, hint_suffices)
        return F.linear(mixed.permute(2, 0, 1, 3).reshape(queries, batch, width), out, out_bias)

    parameters = (given.in_proj_weight, given.in_proj_bias, given.out_proj_weight, given.out_proj_bias)
    result: Node = editor.splice(node, attention, given.query, given.key, given.value, *parameters, *masks)
    return result


def expand_multi_head_attention(editor: Editor) -> None:
    for node in editor.each():
        if node.target is not F.multi_head_attention_forward:
            continue
        bound = _SIGNATURE.bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = SimpleNamespace(**bound.arguments)
        if _is_ordinary(node, given) and editor.can_compute(nodes.shape(given.query)):
            result = _expand(editor, node, given)
            for user in list(node.users):
                editor.replace(user, result)
            editor.prune(node)
