"""Takes Python's cost out of a fused block, by recording it once and then replaying the record.

Why. Run op by op, a block's autograd functions, views and argument handling take the host about 3 ms, more than a small
layer takes the GPU. A CUDA graph would remove that too, but it fixes every address: it holds its memory between steps,
and each layer needs one of its own. A replay takes any addresses, so all layers share it, and it allocates from
PyTorch's allocator as eager code does.

How, for one graph and one set of shapes:

1. Trial (trials.py, recording.py). The graph runs forward and backward on detached inputs, and leaves no trace in the
   generators, a checkpoint or `explain`.
2. Tape (tape.py). A dispatch mode notes the trial's allocations and ATen calls, and our launchers report to it. Views
   leave no entry: each operand is a buffer, an offset and strides. An op that reads values on the host rules it out.
3. Lowering. The weights' casts become one launch (casts.py), and 16-bit GEMMs become cuBLASLt launches (gemms.py).
   Launches that follow each other form a run, which is one call into C++ with one scratch allocation (runs.py). What
   only launches save shares one allocation too (arena.py).
4. Code (codegen.py). Each pass becomes a straight-line Python function, which frees each buffer after its last use.
   MFUSE_LOG=replay prints it.
5. Program (program.py). One autograd function runs those passes. A graph's first program must agree with its trial.

Only a few shapes are recorded (program_cache.py). Their tapes show what any other shape's would be (family.py).

The graph runs op by op wherever something has to see each op: a dispatch mode, selective checkpointing, or a
saved-tensor hook. `explain` says why.

Three things make a replay behave as the ops would:

- A checkpoint stops its recomputation once all is saved, so the forward pass can be cut there (recomputation.py).
- The caller may overwrite what our ops save and PyTorch's would not (overwrites.py, saved_copies.py).
- A second derivative or a batched gradient runs the trial's autograd graph on the replay's buffers (trial_graph.py).
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from mfuse import _torch
from mfuse._runtime import backend, dropout_seeds, exception_origin, held_back
from mfuse._runtime.context import this_thread
from mfuse._torch.checkpoint import Pass, pass_under
from mfuse.fusion.checkpointing import reentrant
from mfuse.fusion.checkpointing.non_reentrant import as_in_first_pass
from mfuse.fusion.graph import nodes
from mfuse.fusion.graph.live_backward import checks_in
from mfuse.fusion.padding.packed_graph import PackedGraph
from mfuse.fusion.replay.family import Families, can_have_families, features_of
from mfuse.fusion.replay.overwrites import OverwriteGuard
from mfuse.fusion.replay.padding_skipper import PaddingSkipper
from mfuse.fusion.replay.program import Program
from mfuse.fusion.replay.program_cache import ProgramCache, Variants
from mfuse.fusion.replay.recording import record
from mfuse.fusion.replay.trials import computes_on_cpu, dry_run
from mfuse.ops.linear import cublaslt

_MAX_VARIANTS = 4
_MAX_RESULTS = 4  # each needs a backward pass of its own
_OBSERVED = "selective checkpointing, a dispatch mode or a saved-tensor hook has to see each of its ops"
_RARE = "its shapes keep changing, and only those that come often are recorded, because {}"
_UNLIKE = "too few of them could share a tape"
_CAPTURING = "it met new shapes or another kind of mask while a CUDA graph was being captured"
_MASKS = f"it has met more than {_MAX_VARIANTS} kinds of mask"


def obstacle_in(graph: fx.Graph) -> str | None:
    """Why the graph may do more than compute its results through the dispatcher and our launches, if it may."""
    for node in graph.nodes:
        if node.op in ("placeholder", "output", "get_attr") or node.target in _autocast_switches():
            continue
        # Another library's op may have a backward formula in Python, which can read values without the tape's knowing.
        is_operator = isinstance(node.target, _torch.aten.OpOverload | _torch.aten.OpOverloadPacket)
        home = str(node.target) if is_operator else getattr(node.target, "__module__", None) or ""
        if not (nodes.is_native(node) or home.partition(".")[0] == "mfuse"):
            return f"it calls {node.target if is_operator else nodes.name_of(node)}, whose work mfuse cannot record"
        if nodes.FROZEN in node.meta:
            return f"at {nodes.name_of(node)}, {node.meta[nodes.FROZEN] or 'it makes logits'}"
        if nodes.value(node) is None:
            return f"it calls {nodes.name_of(node)}, which mfuse cannot record"
    return None


def _autocast_switches() -> tuple[Any, ...]:
    """A tape holds the casts that they cause."""
    return _torch.modes.enter_autocast, _torch.modes.exit_autocast


def _ambient_settings() -> tuple[Any, ...]:
    """What steers PyTorch's choice of ops and is not among Dynamo's guards."""
    return (
        _torch.cuda.is_cudnn_sdpa_enabled(),
        _torch.cuda.is_flash_sdpa_enabled(),
        _torch.cuda.is_efficient_sdpa_enabled(),
        cublaslt.is_allowed(),
    )


@dataclasses.dataclass
class _NotReplayed:
    graph: Callable[..., Any]
    overwrite_guard: OverwriteGuard
    reason: str | None

    def __call__(self, *inputs: Any) -> Any:
        return _op_by_op(self.graph, self.overwrite_guard, self.reason, *inputs)


class _Replayer:
    def __init__(
        self,
        graph: Callable[..., Any],
        device: torch.device,
        varying: list[int],
        overwrite_guard: OverwriteGuard,
        uses_cpu: bool,
        stale_checks: Sequence[Callable[[], bool]],
        family_obstacle: str | None,
    ) -> None:
        self._stale_checks = stale_checks
        self._graph, self._device, self._varying, self.overwrite_guard = graph, device, varying, overwrite_guard
        self._uses_cpu, self._cache = uses_cpu, ProgramCache()
        self._families = Families(graph)
        if family_obstacle is not None:
            self._families.give_up(family_obstacle)
        self.skipper: PaddingSkipper | None = None
        self._is_checked = False
        self._refusal: str | None = None  # why nothing more is recorded

    def _record(self, inputs: Sequence[Any], times_gemms: bool) -> Program | str:
        try:
            with reentrant.answer_held():
                return record(
                    self._graph,
                    inputs,
                    self._device,
                    self.overwrite_guard,
                    uses_cpu=self._uses_cpu,
                    check=not self._is_checked,
                    times_gemms=times_gemms,
                )
        except Exception as error:  # a trial leaves no trace
            if exception_origin.is_from_a_signal(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            with reentrant.answer_held():
                # It raises if the fault is the graph's, and not the tape's.
                dry_run(self._graph, inputs, self._device, uses_cpu=self._uses_cpu)
            return f"recording it failed ({exception_origin.headline(error)})"

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _from_a_family(self, context: Hashable, inputs: Sequence[Any]) -> Program | None:
        if self._families.failure is not None or self._is_capturing():
            return None
        return self._families.program_for(context, features_of([inputs[at] for at in self._varying]), inputs)

    def _admitted(self, key: tuple[Any, ...], inputs: Sequence[Any]) -> Variants | None:
        """For rare shapes, if a family serves them or can learn from them."""
        if self._refusal is not None or self._cache.is_pinned(key):
            return None
        program = self._from_a_family(key[0], inputs)
        if program is None and not self._families.wants_a_sample:
            return None
        variants = self._cache.admit(key, is_frequent=False)
        variants.programs += [] if program is None else [program]
        return variants

    def _new_program(self, variants: Variants, context: Hashable, inputs: Sequence[Any]) -> Program | str:
        if not variants.is_frequent and (program := self._from_a_family(context, inputs)):
            return program
        recorded, self._is_checked = self._record(inputs, variants.is_frequent), True
        if isinstance(recorded, str):
            self._refusal = recorded
            return recorded
        recorded.stale_checks = self._stale_checks
        if self._varying:
            self._families.add(recorded, context, features_of([inputs[at] for at in self._varying]))
        return recorded

    def program_for(self, inputs: Sequence[Any], current: Pass = Pass.PLAIN, hooks: Any = None) -> Program | str:
        varying = (inputs[index] for index in self._varying)
        shapes = ((item.shape, item.stride()) if isinstance(item, Tensor) else item for item in varying)
        # Attention may run differently in the two passes of a reentrant checkpoint than outside one.
        key = (reentrant.in_either_pass(), *_ambient_settings()), *shapes
        variants = self._cache.variants_for(key, current is Pass.RECOMPUTED) or self._admitted(key, inputs)
        if current is Pass.CHECKPOINTED:
            self._cache.pin(key, hooks[0])
        if variants is None:
            return self._refusal or _RARE.format(self._families.failure or _UNLIKE)
        for program in variants.programs:
            if program.applies_to(inputs):
                return program
        if self._refusal is not None or len(variants.programs) == _MAX_VARIANTS:
            return self._refusal or _MASKS
        if self._is_capturing():
            return _CAPTURING
        found = self._new_program(variants, key[0], inputs)
        variants.programs += [] if isinstance(found, str) else [found]
        return found

    def _is_observed(self, current: Pass) -> bool:
        """By a mode, now or in the first pass. An outer graph's recorder is one, and is gone by a second derivative."""
        has_mode = _torch.modes.dispatch_depth() > 0
        return (current is not Pass.PLAIN and as_in_first_pass(("observed", id(self)), has_mode)) or has_mode

    def __call__(self, *inputs: Any) -> Any:
        hooks = _torch.autograd.top_saved_tensors_hooks(True)
        current = Pass.PLAIN if hooks is None else pass_under(hooks[0])
        # Offloading and dispatch modes, selective checkpointing among them, are owed each op and each saved tensor.
        if current is None or self._is_observed(current):
            return _op_by_op(self._graph, self.overwrite_guard, _OBSERVED, *inputs)
        program = self.program_for(inputs, current, hooks)
        if isinstance(program, str):
            return _op_by_op(self._graph, self.overwrite_guard, program, *inputs)
        if this_thread.scope is not None:
            this_thread.scope.note_all(program.notes)
            this_thread.scope.note_replay(None)
        if program.dropout_ops:
            dropout_seeds.note(program.dropout_ops)
        is_checkpointed = current is not Pass.PLAIN and torch.is_grad_enabled()
        if is_checkpointed and self.skipper is not None and (outs := self.skipper.run(program, inputs, current)):
            return outs
        if program.saves_an_output or (program.overwritable and current is not Pass.PLAIN):
            return self.overwrite_guard.run(functools.partial(_replayed, program, current), inputs, hooks, program.key)
        return program(inputs) if current is Pass.PLAIN else program.under_checkpoint(inputs, current)


def _replayed(program: Program, current: Pass, *inputs: Any) -> tuple[Tensor, ...]:
    return program(inputs) if current is Pass.PLAIN else program.under_checkpoint(inputs, current)


def _op_by_op(graph: Callable[..., Any], overwrite_guard: OverwriteGuard, reason: str | None, *inputs: Any) -> Any:
    if this_thread.scope is not None and reason is not None:
        this_thread.scope.note_replay(reason)
    return overwrite_guard.run(graph, inputs, _torch.autograd.top_saved_tensors_hooks(True))


def _obstacle(graph: fx.Graph, tensors: Sequence[Tensor]) -> str | None:
    (results,) = graph.output_node().args
    if not (isinstance(results, list | tuple) and 0 < len(results) <= _MAX_RESULTS):
        return f"it has no result, or more than {_MAX_RESULTS}"
    if not all(map(nodes.is_tensor, results)):
        return "one of its results is no tensor"
    out = nodes.value(results[0])
    if not all(type(t) is type(out) and t.device == out.device and t.numel() != 0 for t in tensors):
        return "one of its tensors is empty, of a subclass such as DTensor, or on another device"
    return obstacle_in(graph)


def _family_obstacle(captured: fx.Graph, device: torch.device) -> str | None:
    if not held_back.allows(held_back.FAMILIES, device):
        return "deriving the others' tapes is not yet tested on a GPU"
    return None if can_have_families(captured) else "its code rounds or divides a size"


def replayer_for(
    graph: fx.Graph, device: torch.device, obstacle: str | None, captured: fx.Graph
) -> Callable[[Callable[..., Any], PackedGraph | None], Callable[..., Any]] | None:
    """A wrapper for the graph's function, which replays it or says why not. None where nothing has a gradient.

    The wrapped function has the graph's `overwrite_guard`.
    """
    inputs = graph.find_nodes(op="placeholder")
    examples = list(map(nodes.value, inputs))
    tensors = [example for example in examples if isinstance(example, Tensor)]
    # Gradients may be off, as in the first pass of a reentrant checkpoint.
    if torch.is_inference_mode_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return None
    overwrite_guard = OverwriteGuard(captured)
    if device.type != "cuda" and backend.device_choice(device).backend != "cuda":
        return lambda function, _: _NotReplayed(function, overwrite_guard, None)
    if reason := obstacle or _torch.probe.missing("replay") or _obstacle(graph, tensors):
        return lambda function, _: _NotReplayed(function, overwrite_guard, reason)

    def is_fixed(example: Any) -> bool:
        return isinstance(example, Tensor) and all(
            isinstance(size, int) for size in (*example.shape, *example.stride())
        )

    # A number that only a replaced call took, such as flash_attn's max_seqlen, is no reason for another tape.
    counts = [nodes.is_tensor(node) or bool(node.users) for node in inputs]
    varying = [index for index, example in enumerate(examples) if counts[index] and not is_fixed(example)]
    settings = overwrite_guard, computes_on_cpu(graph), checks_in(captured), _family_obstacle(captured, device)

    count = len(inputs)

    def wrap(function: Callable[..., Any], packed: PackedGraph | None) -> _Replayer:
        replayer = _Replayer(function, device, varying, *settings)
        if packed is not None:
            for_packed = _Replayer(packed.function, device, [*varying, count, count + 1], *settings)
            replayer.skipper = PaddingSkipper(function, packed, for_packed.program_for)
        return replayer

    return wrap
