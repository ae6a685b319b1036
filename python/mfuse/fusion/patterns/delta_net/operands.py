"""Takes away the ops around a call of the rule that only copy, or only hide where an operand comes from."""

from typing import Any

import torch
from torch.fx import Node

from mfuse import _torch
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.editor import Editor, escapes
from mfuse.fusion.graph.nodes import op, shape, value

HEAD_AXIS = 2
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def is_plain(*tensors: Any) -> bool:
    """Whether all are of a type and a dtype that the kernels take. A DTensor is not."""
    return all(
        nodes.is_float(each) and type(value(each)) is _torch.fake.FakeTensor and nodes.dtype(each) in _DTYPES
        for each in tensors
    )


def _whole_behind(node: Node) -> Node | None:
    """For a piece that is all there is, as when code sets the last few tokens aside and there are none."""
    cut = op(op(node).x) if op(node).name == "getitem" and op(node).index == 0 else op(None)
    is_whole = cut.name in ("split", "tensor_split", "chunk") and nodes.same_shape(shape(cut.x), shape(node))
    return cut.x if is_whole else None


def drop_idle_cuts(editor: Editor, call: Node) -> None:
    """Also the `cat` of the result alone that goes with them."""
    for operand in call.all_input_nodes:
        if (whole := _whole_behind(operand)) is not None:
            editor.replace(operand, whole)
    for result in [call] if nodes.is_tensor(call) else list(call.users):
        joined = nodes.only_user(result)
        if joined and op(joined).name == "cat" and op(joined).parts in ([result], (result,)) and not escapes(joined):
            editor.replace(joined, result)


def repeated_heads(q: Node, k: Node) -> int:
    """How often both repeat each head of a tensor with fewer, which the rule can read instead. Else 1."""

    def count(node: Node) -> int:
        call = op(node)
        if call.name != "repeat_interleave" or type(call.repeats) is not int:
            return 1
        return call.repeats if call.dim in (HEAD_AXIS, HEAD_AXIS - nodes.rank(node)) else 1

    return count(q) if count(q) == count(k) else 1
