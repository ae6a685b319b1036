"""Lets Dynamo pass over a run of statements that ends in a `for` loop, and puts one node in their place."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from . import tracing
from .modules import BUFFERS, CHILDREN, PARAMETERS
from .names import Reads, find
from .opaque_calls import InTrace
from .tracing import UNKNOWN, is_a_tensor, object_of

_WRAP = "torch._dynamo.variables.builder:wrap_fx_proxy"
_CONSTANT = "torch._dynamo.variables:ConstantVariable"
_SIZE = "torch._dynamo.variables:SymNodeVariable"
_BUILD = "torch._dynamo.variables:VariableTracker.build"
_LIVE = "torch._dynamo.bytecode_analysis:livevars_analysis"
_RESUMED = "torch._dynamo.resume_execution:ContinueExecutionCache.generated_code_metadata"

READS: Reads = {"offer_to": [_WRAP, _CONSTANT, _SIZE, _BUILD, _LIVE, _RESUMED]}
_found = functools.cache(find)


class Position(InTrace):
    """Where a trace stands, before an instruction. Its variables are Dynamo's, which the methods here can read."""

    def __init__(self, translator: Any) -> None:
        self._translator = translator
        resumed = _found(_RESUMED).get(translator.f_code)
        self.code: types.CodeType = translator.f_code if resumed is None else resumed.code
        self.globals: dict[str, Any] = translator.f_globals

    @property
    def instruction(self) -> tuple[str, Any]:
        """Its name, and its positions in the source."""
        found = self._translator.instructions[self._translator.instruction_pointer]
        return found.opname, found.positions

    @property
    def fake_mode(self) -> Any:
        return self._translator.output.fake_mode

    def loop_at(self, lines: range) -> int | None:
        """The instruction that starts the next loop whose header is on these lines."""
        instructions = self._translator.instructions
        for at in range(self._translator.instruction_pointer, len(instructions) - 1):
            first, second = instructions[at : at + 2]
            if (first.opname, second.opname) == ("GET_ITER", "FOR_ITER") and second.positions.lineno in lines:
                return at
        return None

    def live_after(self, loop: int) -> set[str]:
        """The variables that may be read after the loop."""
        instructions = self._translator.instructions
        return set(_found(_LIVE)(instructions, instructions[loop + 1].target))

    def variable(self, name: str) -> Any:
        """One of the function's own, or of its closure. None if it has no value."""
        translator, instruction = self._translator, types.SimpleNamespace(argval=name)
        if name in translator.cell_and_freevars():
            translator.LOAD_DEREF(instruction)
            return translator.pop().realize()
        found = translator.symbolic_locals.get(name)
        return None if found is None else found.realize()

    def attribute(self, variable: Any, names: Sequence[str]) -> Any:
        get = _found(_BUILD)(self._translator, getattr)
        for name in names:
            variable = get.call_function(self._translator, [variable, _found(_CONSTANT).create(name)], {}).realize()
        return variable

    @staticmethod
    def node_of(variable: Any) -> fx.Node | None:
        """For a tensor or a symbolic size."""
        is_traced = is_a_tensor(variable) or _found(_SIZE) in type(variable).__mro__
        return variable.as_proxy().node if is_traced else None

    @staticmethod
    def object_behind(variable: Any) -> Any:
        """Unless the trace has made it, and so no guard can fetch it."""
        return UNKNOWN if variable.source is None else object_of(variable)

    def has_changed(self, owner: Any, name: str) -> bool:
        """Whether the trace has set this attribute or global, which the real object does not show yet."""
        effects = self._translator.output.side_effects
        if owner is self.globals and name in self._translator.symbolic_globals:
            return True
        state: Mapping[str, Any] = vars(owner) if isinstance(owner, torch.nn.Module) else {}
        tables = [state[each] for each in (PARAMETERS, BUFFERS) if name in state.get(each, ())]
        tables += [state[CHILDREN]] if CHILDREN in state else []
        if any(each in effects and effects.is_modified(effects[each]) for each in tables):
            return True
        return owner in effects and bool(effects.has_pending_mutation_of_attr(effects[owner], name))

    def guard(self, variable: Any, method: Callable[[Any], bool]) -> None:
        self._guard(variable.source, method)

    def skip_to_end_of(self, loop: int, target: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """Gives the variable for `target(*operands)`. The trace goes on at the loop, and finds nothing to loop over."""
        translator, proxies = self._translator, tuple(each.as_proxy() for each in operands)
        translator.current_instruction = translator.instructions[loop]
        translator.starts_line(translator.current_instruction.positions.lineno)
        proxy = translator.output.create_proxy("call_function", lambda *given: target(*given), proxies, {})
        result = _found(_WRAP)(translator, proxy)
        translator.push(_found(_CONSTANT).create(()))
        translator.instruction_pointer = loop
        return result

    def assign(self, name: str, variable: Any) -> None:
        self._translator.symbolic_locals[name] = variable

    def overwrite(self, tensor: Any, values: Any) -> None:
        tensor.call_method(self._translator, "copy_", [values], {})


def offer_to(reader: Callable[[Position], None]) -> None:
    """It is called before each instruction of mfuse's own traces."""
    tracing.before_steps.append(lambda translator: reader(Position(translator)))
