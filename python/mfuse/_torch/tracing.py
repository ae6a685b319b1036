"""Steps in where Dynamo compiles a frame, and tells an `Observer` what the trace meets, as plain Python objects.

Dynamo compiles one frame at a time, under a lock. All that is changed here is changed under that lock, and put back.
"""

import contextlib
import functools
import inspect
import random
import re
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .modules import hook_tables
from .names import Reads, Table, find, on_first_use

_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_GRAPH_BUILDER = "torch._dynamo.output_graph:SubgraphTracer"
_LAZY = "torch._dynamo.variables.lazy:LazyVariableTracker"
_CONSTANT = "torch._dynamo.variables:ConstantVariable"
_GENERATOR = "torch._dynamo.variables.misc:RandomVariable"
_ATTRIBUTE = "torch._dynamo.source:AttrSource"
_TENSOR = "torch._dynamo.variables:TensorVariable"
_PATCHER = "torch._dynamo:config._make_closure_patcher"
_BREAK = "torch._dynamo.exc:unimplemented"
_GET_REFUSES_BREAKS = "torch._dynamo.utils:_get_error_on_graph_break"
_SET_REFUSES_BREAKS = "torch._dynamo.utils:_set_error_on_graph_break"
_PRESERVE_STATE = "torch._dynamo.convert_frame:preserve_global_state"
_OPTIMIZE = "torch._dynamo:optimize"
_FORGET_TENSORS = "torch._dynamo.convert_frame:_clear_fake_mode_weakrefs"
_FUNCTION = "torch._dynamo.variables.functions:UserFunctionVariable"
_FRAME_RESULT = "torch._dynamo.types:ConvertFrameReturn"
_STRATEGY = "torch._dynamo.types:FrameExecStrategy"
_SKIP = "torch._dynamo.types:FrameAction.SKIP"

NAMES: Table = {
    "lock": "torch._dynamo.convert_frame:compile_lock",
}
READS: Reads = {
    "compiled_with": [_OPTIMIZE, _FRAME_RESULT, _STRATEGY, _SKIP],
    "refusing_breaks": [_GET_REFUSES_BREAKS, _SET_REFUSES_BREAKS],
    "other_threads_draws_kept": [_PRESERVE_STATE],
    "observed": [
        f"{_TRANSLATOR}.step",
        f"{_TRANSLATOR}.call_function",
        f"{_FUNCTION}.call_function",
        f"{_GRAPH_BUILDER}.create_node",
        f"{_LAZY}.is_realized",
        f"{_CONSTANT}.create",
        _GENERATOR,
        _TENSOR,
        _PATCHER,
        "torch._dynamo.config:skip_no_tensor_aliasing_guards_on_parameters",
        "torch._dynamo.config:invalidate_compile_context_weakrefs",
        _FORGET_TENSORS,
        _ATTRIBUTE,
        _BREAK,
    ],
}
__getattr__ = on_first_use(globals(), NAMES)
_found = functools.cache(find)

_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_OUR_OPS = "mfuse.ops."  # how the names of their modules begin
_THROUGH_CHILDREN = re.compile(r"L\['\w+'\](\._modules\['[^']+'\])+")
UNKNOWN: Any = type("Unknown", (), {})()  # such as a tensor that the trace has computed
Compile = Callable[[], Any]
before_steps: list[Callable[[Any], None]] = []  # each is given the translator; see statements.py


class Untraceable(Exception):
    """An observer raises it to break the graph. The message says why."""


class Frame(NamedTuple):
    """One of the functions that are being traced, each inside the next."""

    code: types.CodeType
    line: int
    package: str
    managers: list[object]  # of the `with` blocks that are open, if they are written in Python


class Load(NamedTuple):
    """Of a variable or an attribute."""

    name: str
    is_from_outside: bool  # a global, or a closure's variable
    is_in_a_cell: bool
    kind: Callable[[], type | None]  # of its value; None for what the trace has made itself


class Observer(Protocol):
    def starts(self) -> None:
        """Dynamo may start over several times."""

    def has_run(self, code: types.CodeType, package: str, top: Sequence[Any]) -> None:
        """After each instruction, with the top two objects on the stack."""

    def has_read(self, code: types.CodeType, package: str, owner: Any, name: str, value: Any) -> None:
        """An attribute."""

    def has_loaded(self, code: types.CodeType, package: str, load: Load) -> None: ...

    def has_read_global(self, space: dict[str, Any], name: str) -> None:
        """If Dynamo has met its object before, among the locals, it guards only that other way there."""

    def calls(self, package: str, function: Any, call: "TracedCall") -> None:
        """It may leave the call alone."""

    def adds_an_op(self, frames: Iterator[Frame]) -> None: ...


def _is_of_our_ops(space: dict[str, Any]) -> bool:
    return str(space.get("__name__")).startswith(_OUR_OPS)


class _Callback:
    """What Dynamo's frame hook calls when it has no graph for a frame."""

    def __init__(self, theirs: Any, around: Callable[[types.CodeType, Compile], Any]) -> None:
        vars(self).update(vars(theirs))  # the hook tells whose graphs are whose by these
        self._theirs, self._around = theirs, around

    def __call__(self, frame: Any, *others: Any, **options: Any) -> Any:
        if _is_of_our_ops(frame.f_globals):  # it runs as written, with all that it calls, and only under our hook
            return _found(_FRAME_RESULT)(_found(_STRATEGY)(_found(_SKIP), _found(_SKIP)), apply_to_code=False)
        return self._around(frame.f_code, lambda: self._theirs(frame, *others, **options))


def compiled_with(
    function: Callable[..., Any], backend: Callable[..., Any], around: Callable[[types.CodeType, Compile], Any]
) -> Callable[..., Any]:
    """`around(code, compile)` is called for each frame that needs a graph, and must return what `compile()` does."""
    context = _found(_OPTIMIZE)(backend)
    if hasattr(context, "callback"):  # else TORCHDYNAMO_DISABLE is set
        context.callback = _Callback(context.callback, around)
    compiled: Callable[..., Any] = context(function)
    return compiled


def add_guard(compiled_frame: Any, guard: Callable[[Any], bool], description: str) -> bool:
    """It is asked last, when all others have passed. False if Dynamo has left the frame as it is."""
    if compiled_frame.guarded_code is None:
        return False
    compiled_frame.guarded_code.guard_manager.root.add_epilogue_lambda_guard(guard, [description], None)
    return True


@contextlib.contextmanager
def refusing_breaks(refuses: bool) -> Iterator[None]:
    before = _found(_GET_REFUSES_BREAKS)()
    _found(_SET_REFUSES_BREAKS)(refuses)
    try:
        yield
    finally:
        _found(_SET_REFUSES_BREAKS)(before)


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original before its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


_rewinding: set[int] = set()  # the threads whose next `random.setstate` is Dynamo's
_setstate = random.setstate


def _setstate_unless_dynamos(state: Any) -> None:
    if threading.get_ident() not in _rewinding:
        return _setstate(state)
    _rewinding.discard(threading.get_ident())
    if not _rewinding:
        random.setstate = _setstate
    return None


@contextlib.contextmanager
def other_threads_draws_kept() -> Iterator[None]:
    """After each frame, Dynamo rewinds the CPU's generators, so a loader's thread would draw its numbers again."""
    if threading.active_count() == 1:
        yield
        return
    ours = threading.get_ident()

    def set_rng_state(theirs: Any, state: Any) -> None:
        if threading.get_ident() != ours:
            theirs(state)

    _rewinding.add(ours)
    random.setstate = _setstate_unless_dynamos
    try:
        with replaced(torch.random, "set_rng_state", set_rng_state):
            yield
    finally:
        # Newer releases rewind Python's from C++, after this, and for every frame.
        if ours in _rewinding and "setstate" in _found(_PRESERVE_STATE)(print).__code__.co_names:
            _setstate_unless_dynamos(None)


def field_of(variable: Any, *names: str) -> Any:
    """Its properties are left alone: they compute."""
    for name in names:
        found = inspect.getattr_static(variable, name, UNKNOWN)
        if type(found) is types.MemberDescriptorType and name not in getattr(variable, "__dict__", ()):
            return getattr(variable, name, UNKNOWN)
        if found is not UNKNOWN and found is not getattr(type(variable), name, UNKNOWN):
            return found
    return UNKNOWN


def object_of(variable: Any) -> Any:
    """It must not make Dynamo look at an object that the code only passes on: that would add guards."""
    if _found(_LAZY) in type(variable).__mro__:
        return (
            object_of(variable.unwrap()) if variable.is_realized() else field_of(field_of(variable, "_cache"), "value")
        )
    if type(variable) is _found(_GENERATOR):
        return random.Random
    return field_of(variable, "wrapper_obj", "value", "fn", "fn_cls")


def _type_of(variable: Any, value: Any) -> type | None:
    if getattr(variable, "source", None) is None:
        return None
    try:
        return variable.python_type() if value is UNKNOWN else type(value)
    except NotImplementedError:
        return None


def _loads(translator: Any) -> Iterator[Load]:
    """Of the instruction that has just run. Some load two locals."""
    opname, names = translator.current_instruction.opname, translator.current_instruction.argval
    names = names if isinstance(names, tuple) else (names,)
    for name, variable in zip(names, translator.stack[-len(names) :], strict=False):
        is_in_a_cell = opname == "LOAD_DEREF" and name in translator.f_code.co_freevars
        kind = functools.partial(_type_of, variable, object_of(variable))
        yield Load(name, is_in_a_cell or opname == "LOAD_GLOBAL", is_in_a_cell, kind)


def _package(translator: Any) -> str:
    return str(translator.f_globals.get("__name__")).partition(".")[0]


class TracedCall:
    def __init__(
        self,
        translator: Any,
        trace: Callable[..., None],
        function: Any,
        args: Any,
        kwargs: Any,
        outer: "TracedCall | None",
    ) -> None:
        self._translator, self._trace = translator, trace
        self._function, self._args, self._kwargs = function, args, kwargs
        self.file: str = translator.f_code.co_filename  # of the caller
        self.is_done = self._is_taken = False
        # Whether it is inside a call that the observer traces itself.
        self.is_in_a_taken_call: bool = outer is not None and (outer._is_taken or outer.is_in_a_taken_call)

    @property
    def parts(self) -> tuple[Any, Any, Any, Any]:
        """Dynamo's own objects: the translator, the function, and its positional and keyword arguments."""
        return self._translator, self._function, self._args, self._kwargs

    @property
    def receiver(self) -> Any:
        """The object whose method is called."""
        return object_of(field_of(self._function, "obj", "im_self"))

    @property
    def graph(self) -> Any:
        """The graph to which the call adds its ops."""
        return self._translator.output.graph

    @property
    def method_name(self) -> Any:
        """For a tensor's method."""
        return field_of(self._function, "name", "method_name")

    @property
    def repeats_a_tensor(self) -> bool:
        """One that takes a gradient."""
        given = [each.realize() for each in (*self._args, *self._kwargs.values())]
        nodes = [each.as_proxy().node for each in given if is_a_tensor(each) and each.requires_grad]
        return len(set(nodes)) < len(nodes)

    def constant_arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        if not all(each.is_python_constant() for each in (*self._args, *self._kwargs.values())):
            return None
        kwargs = {name: each.as_python_constant() for name, each in self._kwargs.items()}
        return [each.as_python_constant() for each in self._args], kwargs

    def trace(self) -> Any:
        """Traces the call as Dynamo would. Returns its result, if that is a constant."""
        self._is_taken = True
        self._trace(self._translator, self._function, self._args, self._kwargs)
        self.is_done, result = True, self._translator.stack[-1]
        return result.as_python_constant() if result.is_python_constant() else UNKNOWN

    def pop_examples(self) -> Any:
        """Takes back the traced result, a tensor or a tuple, and gives it with fake tensors."""
        result = self._translator.pop()
        if is_a_tensor(result):
            return result.as_proxy().node.meta["example_value"]
        items = [each.as_proxy().node.meta["example_value"] if is_a_tensor(each) else None for each in result.items]
        return getattr(result.python_type(), "_make", tuple)(items)

    def give(self, literal: Any) -> None:
        """Makes this the call's result."""
        if self.is_done:
            self._translator.pop()
        self._translator.push(_found(_CONSTANT).create(literal))
        self.is_done = True

    def guard_hooks(self, *, is_a_descendant: bool) -> None:
        """For a module's call. Dynamo's guards on hooks cover all modules, which costs a block 30 microseconds."""
        source = getattr(self._function, "source", None)
        if source is not None and not (is_a_descendant and _THROUGH_CHILDREN.fullmatch(source.name)):
            self._translator.output.guards.add(source.make_guard(_same_hooks))

    def guard_function(self) -> None:
        if (source := getattr(self._function, "source", None)) is not None:
            _guard_function(self._translator, source)


def is_a_tensor(variable: Any) -> bool:
    if _found(_LAZY) in type(variable).__mro__:
        return variable.is_realized() and is_a_tensor(variable.unwrap())
    return _found(_TENSOR) in type(variable).__mro__


def _guard_method(translator: Any, owner: Any, name: str) -> None:
    """Dynamo forgets where a bound method came from, if an instance holds it as an attribute."""
    with contextlib.suppress(AttributeError):
        held = object.__getattribute__(object_of(owner), "__dict__").get(name)
        if type(held) is types.MethodType and owner.source is not None:
            _guard_function(translator, _found(_ATTRIBUTE)(owner.source, name))


def _guard_function(translator: Any, source: Any) -> None:
    """Dynamo may take a function for the same though it has other globals, or is another method of one object."""
    translator.output.guards.add(source.make_guard(_same_function))


def _same_hooks(builder: Any, guard: Any) -> None:
    counts = list(map(len, hook_tables(builder.get(guard))))

    def has_same(module: Any) -> bool:
        return isinstance(module, torch.nn.Module) and list(map(len, hook_tables(module))) == counts

    builder.get_guard_manager(guard).add_lambda_guard(has_same, [f"{guard.name} has as many hooks"], None)


def _same_function(builder: Any, guard: Any) -> None:
    try:
        function = builder.get(guard)
    except Exception:  # Dynamo has made up the function, and has no use for its source
        return
    # A global function and a class's `forward` are found by their names.
    is_function = isinstance(function, types.FunctionType) and function.__name__ != "forward"
    if "L[" not in guard.name or not (is_function or isinstance(function, types.MethodType)):
        return
    code, scope = getattr(function, "__code__", None), id(getattr(function, "__globals__", None))

    def is_same(other: Any) -> bool:
        return getattr(other, "__code__", None) is code and id(getattr(other, "__globals__", None)) == scope

    builder.get_guard_manager(guard).add_lambda_guard(is_same, [f"{guard.name} is the same function"], None)


def _frames(translator: Any) -> Iterator[Frame]:
    while translator is not None:
        managers = [each.cm_obj for each in translator.active_generic_context_managers]
        yield Frame(translator.f_code, translator.lineno, _package(translator), managers)
        translator = getattr(translator, "parent", None)


@contextlib.contextmanager
def _as_graph_break() -> Iterator[None]:
    try:
        yield
    except Untraceable as refusal:
        _found(_BREAK)(gb_type=str(refusal), context="", explanation="It runs as written", hints=[])


@contextlib.contextmanager
def observed(code: types.CodeType, observer: Observer) -> Iterator[None]:
    """Other frames are compiled on the way, as for FlexAttention. The observer hears only of this code's."""
    latest = None
    open_calls: list[TracedCall] = []

    def is_ours(output: Any) -> bool:
        nonlocal latest
        if output.root_tx is None or output.root_tx.f_code is not code:
            return False
        if output.root_tx is not latest:
            latest = output.root_tx
            changes.callback(_found(_FORGET_TENSORS), output.fake_mode)  # torch 2.11 omits that if the trace fails
            observer.starts()
        return True

    def step(theirs: Any, translator: Any) -> Any:
        if not is_ours(translator.output):
            return theirs(translator)
        for before_step in before_steps if translator.instruction_pointer is not None else ():
            before_step(translator)
        operands = translator.stack[-2:]
        goes_on = theirs(translator)
        top = [object_of(each) for each in translator.stack[-2:]]
        instruction = translator.current_instruction
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name, owner = instruction.argval, operands[-1]
            _guard_method(translator, owner, name)
            with _as_graph_break():
                observer.has_read(translator.f_code, _package(translator), object_of(owner), name, top[-1])
        elif instruction.opname == "IS_OP" and all(map(is_a_tensor, operands)):
            changes.callback(_found(_PATCHER)(skip_no_tensor_aliasing_guards_on_parameters=False)())  # as for tied ones
        elif instruction.opname == "LOAD_GLOBAL":
            observer.has_read_global(translator.f_globals, instruction.argval)
        if instruction.opname.startswith(_LOADS) and translator.stack:
            with _as_graph_break():
                for load in _loads(translator):
                    observer.has_loaded(translator.f_code, _package(translator), load)
        observer.has_run(translator.f_code, _package(translator), top)
        return goes_on

    def call_function(theirs: Any, translator: Any, function: Any, args: Any, kwargs: Any) -> None:
        call = TracedCall(translator, theirs, function.realize(), args, kwargs, open_calls[-1] if open_calls else None)
        open_calls.append(call)
        try:
            if is_ours(translator.output):
                with _as_graph_break():
                    observer.calls(_package(translator), object_of(function), call)
            if not call.is_done:
                theirs(translator, function, args, kwargs)
        finally:
            open_calls.pop()

    def inline(theirs: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """The observer also hears of an op that a partial, `map` or a checkpoint calls. Dynamo may pass keywords."""
        is_heard = bool(open_calls) and (open_calls[-1].parts[1] is function or open_calls[-1].is_in_a_taken_call)
        if is_heard or not _is_of_our_ops(getattr(object_of(function), "__globals__", {})) or not is_ours(tx.output):
            return theirs(function, tx, args, kwargs)
        tx.call_function(function, list(args), dict(kwargs))
        return tx.pop()

    def create_node(theirs: Any, builder: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        output = builder.output_graph
        if kind.startswith("call_") and is_ours(output) and not output.should_exit:
            with _as_graph_break():
                observer.adds_an_op(_frames(output.current_tx))
        return theirs(builder, kind, *args, **kwargs)

    with (
        contextlib.ExitStack() as changes,
        replaced(_found(_TRANSLATOR), "step", step),
        replaced(_found(_TRANSLATOR), "call_function", call_function),
        replaced(_found(_FUNCTION), "call_function", inline),
        replaced(_found(_GRAPH_BUILDER), "create_node", create_node),
    ):
        # `torch.utils.swap_tensors`, which `Module.to` may use, refuses a parameter that has a weak reference.
        changes.callback(_found(_PATCHER)(invalidate_compile_context_weakrefs=True)())
        try:
            yield
        finally:
            latest = None
