"""Looks at each statement that Dynamo is about to trace, and makes one node of a loop over experts."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.autocast_mode import is_autocast_available

from mfuse._runtime import backend, exception_origin
from mfuse._runtime.context import this_thread
from mfuse._torch.statements import Position
from mfuse.fusion.delta_rule.reads import Reads
from mfuse.fusion.delta_rule.refusal import Unproved
from mfuse.fusion.expert_loops.interpreter import LoopInterpreter
from mfuse.fusion.expert_loops.loop import LOOP, Loop, positions_of
from mfuse.fusion.expert_loops.outside import Outside, filled
from mfuse.fusion.expert_loops.proof import prove
from mfuse.fusion.expert_loops.statements import Run, runs_in, stored_names
from mfuse.fusion.expert_loops.tensor_ops import Write
from mfuse.fusion.explain.fusion_log import FusionLog, Scope
from mfuse.fusion.explain.source_lines import source_line
from mfuse.fusion.graph import nodes
from mfuse.fusion.patterns.unfused.experts import site_of_layer


class _Guard:
    def __init__(self, of_object: Reads, of_globals: Reads, function: Any) -> None:
        self._of_object, self._of_globals, self._function = of_object, of_globals, function

    def holds_for(self, root: Any) -> bool:
        return self._of_object.hold_for(root) and self._of_globals.hold_for(self._function)


class _Findings:
    """Of one model."""

    def __init__(self) -> None:
        self.guards: list[_Guard] = []  # Dynamo never frees a guard, and so holds these weakly
        self.refusals: dict[type, tuple[int, str]] = {}  # by the module's class: how far the proof got, and why
        self.tried: set[Hashable] = set()  # in vain, in this forward pass; a graph break makes Dynamo come again


_findings: weakref.WeakKeyDictionary[FusionLog, _Findings] = weakref.WeakKeyDictionary()


def report(model: nn.Module, scope: Scope) -> None:
    """Call after a forward pass. Only one layer is traced, and a loop that is left as written is in no graph."""
    found = _findings.get(scope.fusion_log)
    if found is None or not found.tried:
        return
    found.tried.clear()
    fused = {each.module for each in scope.fusion_log.fused.values() if each.kind == "experts"}
    for path, module in model.named_modules():
        if type(module) in found.refusals and scope.path_of(path) not in fused:
            scope.note(site_of_layer(path), f"its loop over experts runs as written: {found.refusals[type(module)][1]}")


def _as_written(run: Run, position: Position, outside: Outside, name: str, like: Tensor) -> Callable[..., Tensor]:
    """A function of the node's operands, which changes none of them."""
    outlines, device = dict(outside.outlines), like.device.type
    function = run.as_function(list(outlines), name, position.code.co_filename, position.globals)
    autocast: Any = contextlib.nullcontext
    if is_autocast_available(device) and torch.is_autocast_enabled(device):
        autocast = functools.partial(torch.autocast, device, torch.get_autocast_dtype(device))

    def loop_over_experts(*operands: Any) -> Tensor:
        given = {key: filled(each, operands) for key, each in outlines.items()}
        if name in given:
            given[name] = given[name].clone()
        with autocast():
            return function(**given)  # type: ignore[no-any-return]

    return loop_over_experts


def _result_name(interpreter: LoopInterpreter, run: Run, position: Position, loop_at: int) -> str:
    """The variable that holds the result. No other that the statements set may be read after them."""
    write, code = interpreter.tensors.writes[0], position.code
    own, stored = interpreter.variables.maps[0], stored_names(run.statements)
    made = (name for name, each in own.items() if each is write.target)
    name = write.target.path[0] if write.target.path else next(made, "")
    if not name or write.rebinds not in (None, name) or own.get(name, write.target) is not write.target:
        raise Unproved("its result goes by several names")
    shared = {*code.co_cellvars, *code.co_freevars} | (stored - set(code.co_varnames))
    if others := stored & ((position.live_after(loop_at) - {name}) | shared):
        raise Unproved(f"{min(others)} is used after the loop")
    return name


def _proved(interpreter: LoopInterpreter, outside: Outside, run: Run, position: Position, at: int) -> tuple[Loop, str]:
    """Also gives the result's name."""
    interpreter.run_statements(run.statements)
    loop, like = prove(interpreter.terms, outside), interpreter.tensors.writes[0].target.whole
    if backend.device_choice(like.device).fallback_reason or not outside.roots or like.numel() == 0:
        raise Unproved("mfuse takes only a module's loop, with tokens, on a device that its kernels run on")
    return loop, _result_name(interpreter, run, position, at)


def _replace(run: Run, position: Position, at: int, outside: Outside, write: Write, loop: Loop, name: str) -> None:
    like, operands = write.target.whole, list(outside.operands.values())

    def example(*given: Any) -> Tensor:
        learns = any(isinstance(each, Tensor) and each.requires_grad for each in given)
        return like.new_empty(like.shape, requires_grad=learns).clone()

    result = position.skip_to_end_of(at, example, operands)
    node: Any = position.node_of(result)
    node.target, node.meta[LOOP] = _as_written(run, position, outside, name, like), loop
    node.meta[nodes.MAY_SAVE] = positions_of(loop.parameters)
    if loop.target is None or write.rebinds:
        position.assign(name, result)
    else:
        position.overwrite(operands[loop.target], result)


def _has_experts(module: nn.Module) -> bool:
    """Other loops select by ids too."""
    has_list = any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in module.modules())
    return has_list or any(each.dim() == 3 for each in module.parameters())


def _reason(error: Exception, start: str) -> str:
    if isinstance(error, Unproved):
        return f"{error} ({error.source or start})"
    return f"mfuse failed to read it: {exception_origin.headline(error)} ({start})"


def recognise(position: Position) -> None:
    """Most positions start no such loop. A loop has several, and the first from which it is proved counts."""
    runs, scope, attempt = runs_in(position.code, position.globals), this_thread.scope, this_thread.capture
    if not runs or scope is None or attempt is None or (run := runs.get(position.instruction)) is None:
        return
    root, findings = attempt.call.module, _findings.setdefault(scope.fusion_log, _Findings())
    owner = next((each for each in root.modules() if id(each) == position.module_id), root)
    key = id(owner), position.code, position.instruction
    if key in findings.tried or (at := position.loop_at(run.header)) is None:
        return
    interpreter = LoopInterpreter(outside := Outside(position))
    try:
        loop, name = _proved(interpreter, outside, run, position, at)
    except Exception as error:
        if exception_origin.is_from_a_signal(error):
            raise
        findings.tried.add(key)
        tensors = interpreter.tensors
        progress = tensors.selections and tensors.selections + len(tensors.rows.graph.nodes)
        if _has_experts(owner) and progress > findings.refusals.get(type(owner), (0, ""))[0]:
            start = source_line([(position.code.co_filename, run.header.start)])
            findings.refusals[type(owner)] = progress, _reason(error, start)
        return
    finally:
        outside.seal()
    for variable, reads in outside.roots.values():
        findings.guards.append(_Guard(reads, outside.of_globals, outside.function))
        position.guard(variable, findings.guards[-1].holds_for)
    _replace(run, position, at, outside, interpreter.tensors.writes[0], loop, name)
