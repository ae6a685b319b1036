"""Rewrites equivalent spellings into one, so that each pattern is written once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import evaluate, nodes
from mfuse.fusion.graph.editor import Editor
from mfuse.fusion.graph.einops_calls import expand_einops
from mfuse.fusion.graph.grad_modes import settle_grad_modes
from mfuse.fusion.graph.multi_head import expand_multi_head_attention
from mfuse.fusion.graph.mutation import settle_mutations
from mfuse.fusion.graph.nodes import op, shape, value
from mfuse.fusion.graph.quantized import settle_quantized_layers
from mfuse.fusion.graph.rare_ops import respell_rare_ops
from mfuse.fusion.graph.spellings import RESHAPES, linear_einsum

_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1, "full_like": None, "new_full": None}


def _copies(cast: Node) -> bool:
    """Whether it may, even where it keeps the dtype and the device."""
    return bool(op(cast).keywords.keys() & {"copy", "memory_format"}) or any(given is True for given in op(cast).rest)


def _detach_metadata(editor: Editor) -> None:
    """A tensor that only lends its shape or dtype is not a use of its values, and must not stop a fusion."""
    for node in editor.each():
        example, call = value(node), op(node)
        if nodes.FROZEN in node.meta or node.op in ("placeholder", "output"):
            continue
        reads_size = node.target in ("size", "numel") or (node.target is getattr and node.args[1] == "shape")
        if reads_size:
            sizes = example if isinstance(example, tuple) else (example,)
            if example is not None and editor.can_compute(sizes):
                computed = editor.splice(node, lambda sizes=sizes: tuple(editor.size(size) for size in sizes))
                replacement = computed if isinstance(example, tuple) else computed[0]
                if isinstance(replacement, tuple):
                    # As numbers, the sizes can be inputs of a compiled region.
                    _substitute(node, replacement, [u for u in node.users if op(u).name in ("reshape", "expand")])
                    replacement = editor.call(node, torch.Size, (replacement,), example)
                _substitute(node, replacement, list(node.users))
                editor.graph.erase_node(node)
        elif call.name == "type_as" or (call.name == "to" and len(node.all_input_nodes) > 1 and not _copies(node)):
            editor.replace(node, editor.splice(node, lambda x, e=example: x.to(e.device, e.dtype), call.x))
        elif call.name in ("view_as", "expand_as") and editor.can_compute(example.shape):
            method = "reshape" if call.name == "view_as" else "expand"
            sizes = editor.splice(node, lambda e=example: [editor.size(size) for size in e.shape])
            editor.replace(node, editor.splice(node, lambda x, s, m=method: getattr(x, m)(s), call.x, sizes))
        else:
            _detach_factory(editor, node)


def _detach_factory(editor: Editor, node: Node) -> None:
    name = op(node).name or node.target
    if name not in _FILLS or not editor.can_compute(shape(node)) or value(node).requires_grad:
        return
    fill = _FILLS[name]
    if fill is None:
        fill = node.kwargs.get("fill_value", node.args[-1])  # type: ignore[assignment]
    if isinstance(fill, int | float):
        sizes = editor.splice(node, lambda: [editor.size(size) for size in shape(node)])
        node.op, node.target, node.args = "call_function", torch.full, (sizes, fill)
        node.kwargs = {"dtype": nodes.dtype(node), "device": value(node).device}


def _substitute(node: Node, replacement: Any, users: list[Node]) -> None:
    for user in users:
        user.args, user.kwargs = torch.fx.node.map_arg(
            (user.args, user.kwargs), lambda argument: replacement if argument is node else argument
        )


def _drop_no_ops(editor: Editor) -> None:
    for node in list(editor.graph.find_nodes(op="call_function", target=_torch.fx.log_usage)):
        editor.graph.erase_node(node)  # as from `ACT2FN[name](x)`; it would rule out a replay
    for node in editor.each("to"):
        source = op(node).x
        keeps_dtype = value(source) is value(node) or (nodes.is_cast(node) and nodes.dtype(source) == nodes.dtype(node))
        if keeps_dtype and not _copies(node):
            editor.replace(node, source)
    # An idle dropout or a needless `contiguous` returns its very input, so that tensor is returned; see exposure.py.
    for node in editor.graph.output_node().all_input_nodes:
        source = node
        while op(source).name in ("dropout", "contiguous") and value(op(source).x) is value(node):
            source = op(source).x
            if len(source.users) > 1:
                editor.replace(node, source)
                node = source
    # A router widens its operands, and autocast narrows them again.
    for node in editor.each("linear"):
        for operand in filter(nodes.is_cast, node.all_input_nodes):
            if nodes.dtype(op(operand).x) == nodes.dtype(node) and nodes.dtype(operand) == torch.float32:
                editor.redirect(operand, op(operand).x, [node])
    for node in reversed(list(editor.each())):
        if not _torch.fx.is_erased(node) and op(node).name and not node.users:
            editor.prune(node)


def _is_weight(node: Any) -> bool:
    while op(node).name in ("to", "t", "T", "mT", "transpose", "permute", "contiguous"):
        node = op(node).x
    return nodes.is_float(node) and nodes.rank(node) == 2 and isinstance(value(node), torch.nn.Parameter)


def _as_linear(node: Node) -> tuple[Node, Node, bool, Node | None] | None:
    """(x, matrix, whether it is laid out [in, out], bias) for a GEMM with a weight."""
    call = op(node)
    if call.name == "matmul" and _is_weight(call.other):
        return call.x, call.other, True, None
    if call.name == "addmm" and call.alpha == call.beta == 1 and nodes.is_vector(call.bias, node):
        return (call.x, call.other, True, call.bias) if nodes.rank(call.bias) == 1 else None
    if call.name == "einsum" and (transposed := linear_einsum(call.x)) is not None:
        operands = call.rest[0] if len(call.rest) == 1 else call.rest
        if not isinstance(operands, Node) and _is_weight(operands[1]):
            return operands[0], operands[1], transposed, None
    return None


def _without_unit_axes(vector: Node) -> Node:
    """`bias` for `bias[None, None]` or `bias.view(1, 1, -1)`."""
    call = op(vector)
    if call.name == "getitem" and nodes.is_tensor(call.x):
        items = call.index if isinstance(call.index, tuple) else (call.index,)
        return _without_unit_axes(call.x) if all(item in (None, Ellipsis, slice(None)) for item in items) else vector
    return _without_unit_axes(call.x) if call.name in RESHAPES else vector


def _spell_linears(editor: Editor) -> None:
    for node in editor.each("matmul", "addmm", "einsum"):
        found = _as_linear(node)
        if found is None or not nodes.is_float(node) or nodes.rank(found[0]) < 2:
            continue
        x, weight, transposed, bias = found
        if transposed:
            undone = nodes.permutation(weight) == [1, 0]
            weight = op(weight).x if undone else editor.splice(node, lambda matrix: matrix.t(), weight)
        _swap_in_linear(editor, node, x, weight, bias)

    for node in editor.each("linear"):
        call, user = op(node), nodes.only_user(node)
        # linear(x.view(-1, width)).view(..., width)
        if user and op(user).name in RESHAPES and op(call.x).name in RESHAPES:
            x = op(call.x).x
            if nodes.same_shape(shape(x)[:-1], shape(user)[:-1]) and nodes.equal(shape(x)[-1], shape(call.x)[-1]):
                node = _swap_in_linear(editor, user, x, call.weight, call.bias, like=node)
                call, user = op(node), nodes.only_user(node)
        # linear(x) + bias
        addition = op(user)
        if user and call.bias is None and addition.name == "add" and addition.alpha == 1:
            bias = addition.other if addition.x is node else addition.x
            if nodes.is_vector(bias, node):
                bias = _without_unit_axes(bias)
            is_bias = nodes.is_vector(bias, node) and isinstance(value(bias), torch.nn.Parameter)
            is_bias = is_bias and nodes.FROZEN not in bias.meta
            # Under autocast the GEMM would round the bias, which the model does only if the sum goes into another.
            is_rounded = nodes.needed_dtype(user) == nodes.dtype(node)
            if is_bias and is_rounded and nodes.rank(bias) == 1 and nodes.dtype(bias) == nodes.dtype(call.weight):
                _swap_in_linear(editor, user, call.x, call.weight, bias, like=node)


def _swap_in_linear(
    editor: Editor, old: Node, x: Node, weight: Node, bias: Node | None, like: Node | None = None
) -> Node:
    """`like` is the original GEMM: the new one goes beside it, under the same autocast."""
    like = like or old
    with editor.graph.inserting_before(like):
        linear = editor.graph.call_function(F.linear, (x, weight, bias))
    linear.meta.update(like.meta, example_value=value(old).to(nodes.dtype(like)))
    same_dtype = nodes.dtype(old) == nodes.dtype(like)
    editor.replace(old, linear if same_dtype else editor.splice(old, lambda y: y.to(nodes.dtype(old)), linear))
    return linear


def _row_maximum_of(node: Any) -> Node | None:
    if op(node).name == "detach":
        node = op(node).x
    if op(node).name == "getitem" and op(node).index == 0 and op(op(node).x).name == "max":
        node = op(node).x
    call = op(node)
    if call.name in ("max", "amax") and call.keepdim and nodes.is_last_axis(call.dim, call.x):
        return op(call.x).x if op(call.x).name == "detach" else call.x  # type: ignore[no-any-return]
    return None


def _without_shift(node: Node) -> Node:
    """`x` for `x - x.max(-1)`, which softmax does not notice."""
    call = op(node)
    shifted = call.name == "sub" and call.alpha == 1 and _row_maximum_of(call.other) is call.x
    return call.x if shifted else node


def _spell_softmaxes(editor: Editor) -> None:
    for node in editor.each("div"):
        weights, total = op(node).x, op(op(node).other)
        sums_rows = total.name == "sum" and total.x is weights and total.keepdim
        if op(weights).name == "exp" and sums_rows and nodes.is_last_axis(total.dim, node):
            dtype = nodes.dtype(node)
            editor.replace(node, editor.splice(node, lambda x, d=dtype: x.softmax(-1, dtype=d), op(weights).x))
    for node in editor.each("exp"):
        difference = op(op(node).x)
        if difference.name != "sub" or difference.alpha != 1 or len(op(node).x.users) > 1:
            continue
        total = op(difference.other)
        if (
            total.name == "logsumexp"
            and total.x is difference.x
            and total.keepdim
            and nodes.is_last_axis(total.dim, node)
        ):
            dtype = nodes.dtype(node)
            editor.replace(node, editor.splice(node, lambda x, d=dtype: x.softmax(-1, dtype=d), difference.x))
    for node in editor.each("softmax"):
        scores = op(node).x
        if nodes.is_last_axis(op(node).dim, node) and _without_shift(scores) is not scores:
            editor.redirect(scores, _without_shift(scores), [node])
            editor.prune(scores)


def _spell_masked_fills(editor: Editor) -> None:
    for node in editor.each("where"):
        call = op(node)
        for kept, filler, inverted in ((call.x, call.other, True), (call.other, call.x, False)):
            fill = evaluate.constant(filler)
            if fill is None or evaluate.constant(kept) is not None or not nodes.is_float(kept):
                continue
            is_like = nodes.same_shape(shape(kept), shape(node)) and nodes.dtype(kept) == nodes.dtype(node)
            if is_like and nodes.is_tensor(call.condition) and nodes.dtype(call.condition) == torch.bool:
                fill = float(evaluate.probe(fill).to(nodes.dtype(node)))

                def fill_where(x: Any, mask: Any, fill: float = fill, inverted: bool = inverted) -> Any:
                    return x.masked_fill(~mask if inverted else mask, fill)

                editor.replace(node, editor.splice(node, fill_where, kept, call.condition))
                break


def _relax_views(editor: Editor) -> None:
    """Fused results may have other strides, which `view` could refuse."""
    for node in editor.each("view"):
        if nodes.dtype(node) == nodes.dtype(op(node).x) and not any(isinstance(r, torch.dtype) for r in node.args):
            shape_keyword = tuple(node.kwargs.values())
            node.op, node.target, node.args, node.kwargs = "call_method", "reshape", (*node.args, *shape_keyword), {}
        else:
            node.meta[nodes.FROZEN] = "a view reinterprets its values as another dtype"


def _freeze_transformed(editor: Editor) -> None:
    """FlexAttention's masks, for one, are built under vmap."""
    for node in editor.each():
        leaves = _torch.pytree.leaves([value(each) for each in (node, *node.all_input_nodes)])
        if any(isinstance(leaf, torch.Tensor) and _torch.tensors.is_transformed(leaf) for leaf in leaves):
            node.meta[nodes.FROZEN] = "it runs under vmap, or another transform of torch.func"


def normalize(editor: Editor) -> None:
    _freeze_transformed(editor)
    settle_grad_modes(editor)
    expand_multi_head_attention(editor)
    expand_einops(editor)
    settle_mutations(editor)
    _relax_views(editor)
    _detach_metadata(editor)
    _drop_no_ops(editor)
    respell_rare_ops(editor)
    _spell_linears(editor)
    settle_quantized_layers(editor)
    _spell_softmaxes(editor)
    _spell_masked_fills(editor)
