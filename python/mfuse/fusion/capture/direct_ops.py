"""Where a model calls `mfuse.ops` itself, its graph calls the same function.

Dynamo would keep only the kernels of the op's backward pass, which give no second derivative and no batched gradient.
It still traces the call, for its guards and the layout of its results, and those nodes are then dropped.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from mfuse import _torch, ops
from mfuse._torch.opaque_calls import PythonCall
from mfuse._torch.tracing import UNKNOWN, TracedCall
from mfuse.fusion.graph import nodes

_REPLACED = "mfuse_dropped_if_unused"  # in the meta of the traced nodes
_OPS = [getattr(ops, name) for name in ops.__all__]


def _with_constants(function: Callable[..., Any], constants: list[Any], names: list[str]) -> Callable[..., Any]:
    """`constants` has a place for each argument, and the last ones have `names`."""

    def mfuse_op(*operands: Any) -> Any:
        rest = iter(operands)
        values = [next(rest) if each is UNKNOWN else each for each in constants]
        count = len(values) - len(names)
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return mfuse_op


def mark_replaced(traced: Iterable[fx.Node]) -> None:
    """They are dropped when the trace has ended, unless something uses them."""
    for node in traced:
        node.meta[_REPLACED] = True


def take(function: Any, traced: TracedCall) -> bool:
    """Whether the call is one of an op. It has then been traced."""
    if not any(function is each for each in _OPS) or (call := PythonCall.of(traced, 1)) is None:
        return False
    arguments = [*call.args, *call.kwargs.values()]
    if any(type(call.example(each)) is not _torch.fake.FakeTensor for each in arguments if call.is_tensor(each)):
        return False  # a subclass gets PyTorch's ops
    earlier = set(traced.graph.nodes)
    traced.trace()
    mark_replaced(node for node in traced.graph.nodes if node not in earlier and node.op != "placeholder")
    examples = traced.pop_examples()
    constants = [UNKNOWN if call.is_tensor(each) else call.constant(each) for each in arguments]
    operands = [each for each, constant in zip(arguments, constants, strict=True) if constant is UNKNOWN]
    node = call.make_opaque(lambda *_: examples, operands)
    node.target = _with_constants(function, constants, list(call.kwargs))
    node.meta[nodes.FROZEN] = f"the model calls mfuse.ops.{function.__name__} itself"
    return True


def drop_replaced_nodes(root: fx.GraphModule) -> None:
    """Call when the trace has ended. Until then Dynamo may use them again, as for a size."""
    for module in [each for each in root.modules() if isinstance(each, fx.GraphModule)]:
        replaced = [node for node in module.graph.nodes if _REPLACED in node.meta]
        for node in reversed(replaced):
            if not node.users:
                module.graph.erase_node(node)
        if replaced:
            module.recompile()
