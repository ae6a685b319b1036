"""Records a graph's passes on a trial run, and checks the replay against that run."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfuse import _torch
from mfuse._runtime import dropout_seeds
from mfuse._runtime.launch import DTYPE_CODES
from mfuse.fusion.replay.casts import merge_casts
from mfuse.fusion.replay.overwrites import OverwriteGuard, nodes_behind
from mfuse.fusion.replay.program import Program
from mfuse.fusion.replay.runs import span_of
from mfuse.fusion.replay.saved_copies import is_hidden_state
from mfuse.fusion.replay.tape import Backward, Memory, Recorder, Tape, View, buffers_in
from mfuse.fusion.replay.trial_graph import TrialGraph
from mfuse.fusion.replay.trials import input_gradients, may_be_written, some_gradient, stand_ins_for, trial
from mfuse.ops import projection
from mfuse.ops.linear.cublaslt import FP8_CODES

# Attention's backward pass adds with atomics, so two runs differ by a few roundings. A faulty tape is not near at all.
_AGREEMENT = 0.02
_AGREEMENT_IN_FP8 = 0.2  # there such a difference may move a scale, and so change every rounding
FAILED_CHECK = "its replay failed the self-check: the results differed from those op by op, or were not finite"
_UNRECORDABLE = "it has an op that a replay cannot hold, such as one that reads a tensor's values on the host"
_TRACED_FUNCTION = "its checkpoint calls an autograd.Function, whose saved tensors mfuse cannot record"
_WRITES = "it writes to one of its inputs"
_SHARED = "one of its results shares memory with another tensor"


def _overlap(first: View, second: View) -> bool:
    ends = [view.offset + span_of(view.size, view.stride) for view in (first, second)]
    return first.buffer == second.buffer and max(first.offset, second.offset) < min(ends)


def _apart(recorder: Recorder, grads: list[Tensor | None]) -> list[Tensor | None]:
    """Autograd keeps a dense gradient as a parameter's `.grad`, so two different ones must not share memory."""
    result, dense = [], set[View]()
    for grad in grads:
        if grad is not None and _torch.fake.is_dense(grad):
            view = recorder.view_of(grad)
            if any(view != other and _overlap(view, other) for other in dense):
                grad = grad.clone()
            else:
                dense.add(view)
        result.append(grad)
    return result


def _agree(first: Sequence[Tensor | None], second: Sequence[Tensor | None], tolerance: float) -> bool:
    pairs = ((a.float(), b.float()) for a, b in zip(first, second, strict=True) if a is not None and b is not None)
    errors, sizes = torch.stack([torch.stack(((a - b).norm(), a.norm())) for a, b in pairs]).T
    # The second term admits gradients that are zero but for rounding, as a key bias's is.
    return bool((errors <= tolerance * sizes + 1e-4 * sizes.max()).all())


def _is_own(recorder: Recorder, outs: list[View], first_own: int) -> bool:
    """Whether each output is a tensor of its own, which the tape makes."""
    buffers = buffers_in(outs)
    return len(buffers) == len(outs) and min(buffers) >= first_own and not buffers & recorder.constants.keys()


def _copy_vectors(recorder: Recorder, tensors: Sequence[Tensor]) -> dict[int, View]:
    """Has the tape copy the vectors among them, several in a launch. Gives the copies by the originals' buffers."""
    by_dtype, copies = collections.defaultdict(list), {}
    for each in tensors if recorder.has_kernels else ():
        if each.stride() == (1,) and each.dtype in DTYPE_CODES and each.is_floating_point():
            by_dtype[each.dtype].append(each.detach())
    for vectors in by_dtype.values():
        for start in range(0, len(vectors), projection.MAX_OUTPUTS):
            parts = vectors[start : start + projection.MAX_OUTPUTS]
            with recorder:
                joined = parts[0].new_empty((1, sum(map(len, parts))))
                projection.copy_columns([part[None] for part in parts], joined)
            for part, copy in zip(parts, joined[0].split(list(map(len, parts))), strict=True):
                copies[recorder.view_of(part).buffer] = recorder.view_of(copy)
    return copies


def _has_written(inputs: Sequence[Any], stand_ins: Sequence[Any]) -> bool:
    pairs = [pair for pair in zip(inputs, stand_ins, strict=True) if may_be_written(pair[0])]
    return bool(pairs) and not torch.stack([((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs]).all()


def record(
    graph: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    device: torch.device,
    overwrite_guard: OverwriteGuard,
    *,
    uses_cpu: bool,
    check: bool,
    times_gemms: bool,
) -> Program | str:
    """Or why there is none: the graph does what a tape cannot hold, or, with `check`, a replay disagrees with it.

    A backward pass is recorded from each output, and from all together: a cache's entries seldom get a gradient.
    """
    stand_ins, trial_graph = stand_ins_for(inputs), TrialGraph()
    recorder = Recorder(inputs, stand_ins, device, times_gemms=times_gemms)
    views = recorder.take_inputs()
    first_own, backwards, trials = len(recorder.buffers), {}, {}
    with trial(device, uses_cpu=uses_cpu) as notes:
        with recorder, dropout_seeds.logged() as dropout_ops, trial_graph.collecting(recorder):
            outs = graph(*stand_ins)
        if not recorder.is_replayable:
            return _UNRECORDABLE
        if not all(type(out) is Tensor and out.is_contiguous() for out in outs):
            return "one of its results is not a plain, contiguous tensor"
        behind = nodes_behind([(out.grad_fn, ()) for out in outs], lambda _: True)
        if any(_torch.autograd.is_of_a_traced_function(node) for node, _ in behind):
            return _TRACED_FUNCTION
        forward, out_views = recorder.entries, [recorder.view_of(out) for out in outs]
        saved = buffers_in(trial_graph.saved_views)
        at_risk = [index for index in overwrite_guard.inputs if buffers_in(views[index]) & saved]
        copies = _copy_vectors(recorder, [stand_ins[index] for index in at_risk])
        learning = tuple(index for index, out in enumerate(outs) if out.requires_grad)
        recorder.in_backward = True
        for sources in [(index,) for index in learning] + [learning] * (len(learning) > 1):
            out_grads = [some_gradient(outs[index]) for index in sources]
            recorder.entries, out_grad_views = [], [recorder.new_buffer(grad) for grad in out_grads]
            with recorder:
                grads = input_gradients([outs[index] for index in sources], stand_ins, out_grads, retain=True)
                grads = _apart(recorder, grads)
            grad_views = [None if grad is None else recorder.view_of(grad) for grad in grads]
            backwards[sources] = Backward(recorder.entries, out_grad_views, grad_views)
            trials[sources] = out_grads, grads
    if not recorder.is_replayable:
        return _UNRECORDABLE
    if not _is_own(recorder, out_views, first_own):
        return _SHARED
    if check and _has_written(inputs, stand_ins):
        return _WRITES
    tape = Tape(
        Memory(device, recorder.buffers, recorder.constants, recorder.has_kernels),
        views,
        wants_gradient=[isinstance(each, Tensor) and each.requires_grad for each in inputs],
        is_parameter=[isinstance(each, torch.nn.Parameter) for each in inputs],
        entries=merge_casts(forward, buffers_in(views)) if recorder.has_kernels else forward,
        outs=out_views,
        saved=trial_graph.saved_views,
        backwards=backwards,
        decisions=recorder.decisions,
        branches=recorder.branches,
        copies=copies,
        overwritable={index: is_hidden_state(inputs[index]) for index in at_risk},
        saves_an_output=any(out_views[index].buffer in saved for index in overwrite_guard.results),
    )
    program = Program(tape, lambda: trial_graph)
    program.notes, program.dropout_ops = notes, dropout_ops
    trial_graph.forget_saved(outs)
    if any(out.buffer in program.saved and out != recorder.buffers[out.buffer] for out in out_views):
        return _SHARED  # autograd would not notice a later change to the output
    if check:
        tolerance = _AGREEMENT_IN_FP8 if any(view.dtype in FP8_CODES for view in recorder.buffers) else _AGREEMENT
        with trial(device, uses_cpu=uses_cpu):
            replayed = program(stand_ins)
            if not all(_agree([out], [again], tolerance) for out, again in zip(outs, replayed, strict=True)):
                return FAILED_CHECK
            for sources, (out_grads, grads) in trials.items():
                starts = [replayed[index] for index in sources]
                again = input_gradients(starts, stand_ins, out_grads, retain=sources != learning)
                if not _agree(grads, again, tolerance):
                    return FAILED_CHECK
    trial_graph.forget_inputs(stand_ins)
    program.writes = overwrite_guard.writes if program.overwritable and not program.saves_an_output else None
    return program
