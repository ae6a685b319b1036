"""Takes Python's cost out of a fused block.

Run op by op, a block's autograd functions, views and argument handling take the host about 3 ms, more than a small
layer takes the GPU. So each graph is run once on the record, and from then on replayed as one autograd function that
only allocates and launches. Unlike a CUDA graph, a replay holds no memory and takes any addresses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._torch.checkpoint import Pass, pass_under
from mfuse.fusion import reentrant
from mfuse.fusion.graph import nodes
from mfuse.fusion.ledger import running
from mfuse.fusion.replay.program import Program, record
from mfuse.fusion.replay.shelf import Shelf
from mfuse.ops import _backend, _draws

_MOST_VARIANTS = 4
_MOST_RESULTS = 4  # each needs a backward pass of its own
_TRANSPARENT_MODULES = ("torch", "_operator", "operator", "math", "builtins", "mfuse")
_TRANSPARENT_NAMESPACES = ("aten", "prims", "mfuse")


def _is_transparent(node: fx.Node) -> bool:
    """Whether all that the node does passes the dispatcher or one of our launches."""
    if node.op in ("placeholder", "output"):
        return True
    if (
        nodes.FROZEN in node.meta
        or nodes.value(node) is None
        or isinstance(node.target, _torch.aten.HigherOrderOperator)
    ):
        return False
    # Another library's op may have a backward formula in Python, which can read values without the tape's knowing.
    if isinstance(node.target, _torch.aten.OpOverload | _torch.aten.OpOverloadPacket):
        return str(node.target).partition(".")[0] in _TRANSPARENT_NAMESPACES
    home = getattr(node.target, "__module__", None) or "torch"
    return node.op == "call_method" or (node.op == "call_function" and home.partition(".")[0] in _TRANSPARENT_MODULES)


def _ambient_settings() -> tuple[Any, ...]:
    """What steers PyTorch's choice of ops and is not among Dynamo's guards."""
    return (
        _torch.cuda.is_cudnn_sdpa_enabled(),
        _torch.cuda.is_flash_sdpa_enabled(),
        _torch.cuda.is_efficient_sdpa_enabled(),
    )


class _Replayer:
    def __init__(self, graph: Callable[..., Any], device: torch.device, varying: list[int]) -> None:
        self._graph, self._device, self._varying = graph, device, varying
        self._shelf = Shelf()
        self._is_checked = False
        self._can_record = True

    def _program_for(self, inputs: Sequence[Any], current: Pass, hooks: Any) -> Program | None:
        varying = (inputs[index] for index in self._varying)
        shapes = ((item.shape, item.stride()) if isinstance(item, Tensor) else item for item in varying)
        # Attention may run differently in the two passes of a reentrant checkpoint than outside one.
        key = reentrant.in_either_pass(), *_ambient_settings(), *shapes
        variants = self._shelf.programs_for(key, current is Pass.RECOMPUTED)
        if current is Pass.CHECKPOINTED:
            self._shelf.pin(key, hooks[0])
        if variants is None:
            return None
        for program in variants:
            if program.applies_to(inputs):
                return program
        if (
            not self._can_record
            or len(variants) == _MOST_VARIANTS
            or (self._device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        ):
            return None
        with reentrant.answer_held():
            recorded = record(self._graph, inputs, self._device, check=not self._is_checked)
        self._is_checked, self._can_record = True, recorded is not None
        if recorded is not None:
            variants.append(recorded)
        return recorded

    def __call__(self, *inputs: Any) -> Any:
        hooks = _torch.autograd.top_saved_tensors_hooks(True)
        current = Pass.PLAIN if hooks is None else pass_under(hooks[0])
        on_device = self._device.type == "cpu" or _torch.cuda.current_device() == self._device.index
        # Offloading and dispatch modes, selective checkpointing among them, are owed each op and each saved tensor.
        if current is None or not on_device or _torch.modes.dispatch_depth():
            return self._graph(*inputs)
        program = self._program_for(inputs, current, hooks)
        if program is None:
            return self._graph(*inputs)
        if running.scope is not None:
            running.scope.note_all(program.notes)
        if program.draws:
            _draws.note(program.draws)
        return program(inputs) if current is Pass.PLAIN else program.under_checkpoint(inputs, current)


def replayer_for(graph: fx.Graph) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """A wrapper for the graph's function, if the graph is a pure function of a training step."""
    (results,) = graph.output_node().args
    examples = [nodes.value(node) for node in graph.find_nodes(op="placeholder")]
    if not (
        isinstance(results, list | tuple) and 0 < len(results) <= _MOST_RESULTS and all(map(nodes.is_tensor, results))
    ):
        return None
    out, tensors = nodes.value(results[0]), [example for example in examples if isinstance(example, Tensor)]
    # Gradients may be off, as in the first pass of a reentrant checkpoint.
    if torch.is_inference_mode_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return None
    is_plain = all(type(t) is type(out) and t.device == out.device and t.numel() != 0 for t in tensors)
    if (
        not is_plain
        or _backend.device_choice(out.device).backend != "cuda"
        or not all(map(_is_transparent, graph.nodes))
    ):
        return None

    def is_fixed(example: Any) -> bool:
        return isinstance(example, Tensor) and all(
            isinstance(size, int) for size in (*example.shape, *example.stride())
        )

    device, varying = out.device, [index for index, example in enumerate(examples) if not is_fixed(example)]
    return lambda function: _Replayer(function, device, varying)
